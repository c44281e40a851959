"""A small edit to a kernel makes a small diff of its text."""

import functools
import shutil
import subprocess
import sys

import pytest

import ptxgen
from ptxgen import Builder, Program
from ptxgen.checking.ptx_diff import diff
from ptxgen.dtypes import DType, f32, u32
from ptxgen.ptx.code import Code
from ptxgen.ptx.module import finish
from ptxgen.ptx.origin import caller

MAIN_LOOPS = {
    "mma-sm_75": {"target": "sm_75"},
    "mma": {"target": "sm_80"},
    "wgmma": {"target": "sm_90a"},
    "simt": {"target": "sm_80", "tensor_cores": False},
}
ASM = Code.asm
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


def unread(b, opcode, operands, result):
    ASM(b, "add.u32", b.thread.x, 12345, returns=u32)
    return result


def repeated(b, opcode, operands, result):
    """The same instruction again is the hardest to tell from its neighbours. Later code reads the new one."""
    return ASM(b, opcode, *operands, returns=result.dtype)


def spliced(b, opcode, operands, result):
    if result.dtype not in (u32, f32):
        return unread(b, opcode, operands, result)
    return ASM(b, f"add.{result.dtype}", result, result, returns=result.dtype)


def edited(main_loop, edit=None, at=None):
    """FlashAttention with `edit` after its instruction number `at`, and each instruction's line of Python."""
    lines = []

    def asm(b, opcode, *operands, returns=None, where=None):
        inner = sys._getframe(1).f_code.co_name == "_hoisted"
        result = ASM(b, opcode, *operands, returns=returns, where=where)
        if inner or not isinstance(returns, DType):
            return result
        lines.append(caller((sys.modules[Code.__module__].__file__.removesuffix("code.py"), __file__)))
        return edit(b, opcode, operands, result) if at == len(lines) - 1 else result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Code, "asm", asm)
        return ptxgen.build("FlashAttention", **MAIN_LOOPS[main_loop]).ptx.splitlines(), lines


@functools.cache
def original(main_loop):
    return edited(main_loop)


def changed(before, after, folder):
    """The lines that git adds and removes, as shares of the text."""
    for name, lines in ("before", before), ("after", after):
        (folder / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    command = ["git", "diff", "--no-index", "--numstat", "before", "after"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    added, removed = map(int, done.stdout.split()[:2])
    assert added > removed
    return added / len(before), removed / len(before)


@needs_git
@pytest.mark.parametrize("edit", [unread, repeated, spliced])
@pytest.mark.parametrize("main_loop", ["mma", "wgmma"])
def test_one_more_instruction_changes_few_lines(main_loop, edit, tmp_path):
    before, lines = original(main_loop)
    for at in 0, len(lines) // 3, 2 * len(lines) // 3:
        after = edited(main_loop, edit, at)[0]
        assert sum(changed(before, after, tmp_path)) < 0.05, at
        masked = diff("\n".join(before), "\n".join(after))
        assert 0 < sum(line[0] in "+-" for line in masked.splitlines()[2:]) < 10, masked


@needs_git
@pytest.mark.slow
@pytest.mark.parametrize("edit", [repeated, spliced])
@pytest.mark.parametrize("main_loop", MAIN_LOOPS)
def test_so_does_one_after_any_line_of_the_source(main_loop, edit, tmp_path):
    before, lines = original(main_loop)
    for line in dict.fromkeys(lines):
        after = edited(main_loop, edit, lines.index(line))[0]
        assert max(changed(before, after, tmp_path)) < 0.05, line


def two_sections(extra):
    b = Builder()
    y = b.output("y", u32, (32,))
    b.launch(1, 32)
    total = b.var(u32, 0)
    for heading in "The first sum.", "The second sum.":
        b.comment(heading)
        for i in b.range(extra if "first" in heading else 0):
            total += i + 1
        for _ in range(extra if "first" in heading else 0):
            with b.when(b.lane + 1 > 2):
                total += b.lane + 2
        with b.when(b.lane + 3 > 4):
            total += b.lane + 5
    y[b.lane].store(total)
    return finish(b, "Sums", "sums", {}).ptx


def test_an_edit_leaves_the_other_sections_alone():
    before, after = (two_sections(extra).partition("// The second sum.")[2] for extra in (0, 3))
    assert before == after
    assert "%second_add_r" in after and "$second_skip_1:" in after


def test_headings_cannot_make_names_collide(device):
    """Not with each other, nor with the registers of arguments and thread indices."""
    b = Builder()
    y, step = b.output("y", u32, (32,)), b.scalar("add_r1", u32)
    b.launch(1, 32)
    total = b.lane + step
    headings = ["arg", "var", "Sum", "", "2 + 2", "日本", "sum again", "%r1 $loop_1"]
    for heading in headings:
        b.comment(heading)
        total = (total + step) + (total + 0x10) - total
    y[b.lane].store(total)
    module = finish(b, "Sums", "sums", {})
    assert "// %r1 $loop_1" in module.ptx
    result = Program(module.ptx, module.manifest)(add_r1=1, device=device)
    assert result.tolist() == [lane + 1 + 17 * len(headings) for lane in range(32)]


def test_a_fresh_process_gives_the_same_text():
    """Python respecialises the code that it has run often, which must not show in the names."""
    script = "import ptxgen; print(ptxgen.build('FlashAttention', target='sm_80').ptx, end='')"
    cold = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert cold.splitlines() == original("mma")[0] == edited("mma")[0]
