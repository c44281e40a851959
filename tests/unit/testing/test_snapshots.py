"""The masked diff, the digest, and `assert_snapshot`."""

import codecs
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ptxgen
from ptxgen.checking.ptx_diff import diff
from ptxgen.checking.ptx_text import digest
from ptxgen.ptx import code
from ptxgen.testing import assert_snapshot

TEXT = """\
.version 8.0
.visible .entry first(.param .u32 n)
{
    .reg .pred %p<2>;
    .reg .b32 %r<4>, count;
    ld.param.u32 count, [n];
    // Count down.
    mov.u32 %r1, %tid.x;
    mov.u32 %r2, %tid.y;
    again:
    sub.u32 %r3, %r1, %r2;
    setp.lt.u32 %p1, %r3, count;
    @%p1 bra $done;
    bra again;
    $done:
    ret;
}
"""


def changed_lines(shown):
    return [" ".join(line.split()) for line in shown.split("\n")[2:] if line[0] in "+-"]


def attention(added_at=None):
    """FlashAttention's text, with a second copy of its `added_at`-th f32 instruction."""
    seen, asm = [], code.Code.asm

    def asm_twice(self, opcode, *operands, **more):
        if more.get("returns") is ptxgen.dtypes.f32:
            seen.append(opcode)
            if len(seen) == added_at:
                asm(self, opcode, *operands, **more)
        return asm(self, opcode, *operands, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(code.Code, "asm", asm_twice)
        variant = ptxgen.find_variant("FlashAttention")
        return ptxgen.Kernel(variant, ptxgen.TARGETS["sm_90a"], {"seq_len": 150, "head_dim": 64}).ptx, len(
            seen
        )


def test_one_instruction_added_to_flash_attention_shows_as_one_line():
    old, count = attention()
    for position in [1, *random.Random(0).sample(range(2, count), 5)]:
        shown = diff(old, attention(position)[0])
        assert [line[0] for line in changed_lines(shown)] == ["+"] and shown.count("\n") < 9, shown


def test_a_line_added_to_a_run_of_like_ones_shows_where_it_is():
    def text(sources):
        made = [f"mov.b32 %a{i}, {i};" for i in range(8)]
        run = [f"neg.s32 %b{i}, %a{source};" for i, source in enumerate(sources)]
        used = [f"st.global.b32 [{s}], %b{sources.index(s)};" for s in range(7)]
        return "\n".join(["{", ".reg .b32 %a<8>, %b<9>;", *made, *run, *used, "}"])

    assert changed_lines(diff(text(range(7)), text([0, 1, 2, 7, 3, 4, 5, 6]))) == ["+neg.s32 %b3, %a7;"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("%r3, %r1, %r2", "%r3, %r2, %r1"),
        ("%r3, %r1, %r2", "%r3, %r1, %r1"),
        ("%r3, count", "%r1, count"),
        ("%tid.y", "%ntid.y"),
        ("bra again", "bra $done"),
        ("@%p1", "@!%p1"),
        ("setp.lt", "setp.le"),
        (".reg .b32", ".reg .b64"),
        ("%r<4>", "%r<3>"),
        ("entry first", "entry second"),
    ],
)
def test_a_real_change_shows_whatever_is_renamed_besides(old, new):
    edited = TEXT.replace(old, new).replace("%r", "%loop_r")
    assert changed_lines(diff(TEXT, edited)) and digest(edited) != digest(TEXT)


def test_the_diff_gives_real_line_numbers_and_the_section():
    assert diff(TEXT, TEXT.replace("setp.lt", "setp.le").replace("%r", "%x"), "k.ptx").split("\n") == [
        "--- k.ptx",
        "+++ emitted now",
        "@@ -11,3 +11,3 @@ // Count down.",
        "     sub.u32 %x3, %x1, %x2;",
        "-    setp.lt.u32 %p1, %x3, count;",
        "+    setp.le.u32 %p1, %x3, count;",
        "     @%p1 bra $done;",
    ]


def test_texts_that_differ_in_names_alone_are_said_to():
    swapped = re.sub("%r([12])", lambda found: f"%r{3 - int(found[1])}", TEXT)
    renamed = swapped.replace("count", "%n").replace("again", "$L1").replace("%r<4>", "%r<9>")
    assert "differ only in the names" in diff(TEXT, renamed) and digest(renamed) == digest(TEXT)
    assert diff(TEXT, TEXT) == diff("\ufeff" + TEXT.replace("\n", "\r\n"), TEXT) == ""


def test_a_shared_array_may_be_renamed_but_not_resized_or_mistaken_for_another():
    arrays = ".shared .align 16 .b8 sums[64];\n.shared .align 16 .b8 tile[64];\nmov.u32 %r1, sums;"
    old = TEXT.replace("mov.u32 %r1, %tid.x;", arrays)
    assert digest(old.replace("sums", "acc")) == digest(old)
    for edited in (old.replace("sums[64]", "sums[32]"), old.replace("%r1, sums", "%r1, tile")):
        assert digest(edited) != digest(old) and changed_lines(diff(old, edited))


def test_each_entry_has_names_of_its_own():
    second = TEXT.replace("first", "second")
    old, new = TEXT + second, TEXT + second.replace("%r", "%other")
    assert "differ only in the names" in diff(old, new) and digest(old) == digest(new)


def test_comments_count_in_the_diff_but_not_in_the_digest():
    edited = TEXT.replace("Count down.", "Count { %r1 up.")
    assert changed_lines(diff(TEXT, edited)) == ["- // Count down.", "+ // Count { %r1 up."]
    assert digest(edited) == digest(TEXT.replace("ret;", "/* a\n} */ ret;  // end")) == digest(TEXT)


def test_text_from_nvcc_and_text_that_is_no_ptx():
    compiled = (Path(__file__).parents[1] / "sim/compiled/kernels.ptx").read_text()
    assert "differ only in the names" in diff(compiled, compiled.replace("%rd", "%wide").replace("$L__", "L"))
    assert changed_lines(diff("", "}\0 .reg")) == ["+}\\0 .reg"]
    assert len(changed_lines(diff(TEXT, ""))) == 15


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.delenv("PTXGEN_UPDATE_SNAPSHOTS", raising=False)
    return ptxgen.build("Silu", n=64)


def test_a_missing_snapshot_fails_until_it_is_made(kernel, tmp_path, monkeypatch):
    path = tmp_path / "new folder" / "silu.ptx"
    for setting in ("", "0"):
        monkeypatch.setenv("PTXGEN_UPDATE_SNAPSHOTS", setting)
        with pytest.raises(AssertionError, match=r"no snapshot of Silu at .*silu.ptx.*UPDATE_SNAPSHOTS=1"):
            assert_snapshot(kernel, path)
    monkeypatch.setenv("PTXGEN_UPDATE_SNAPSHOTS", "1")
    with pytest.raises(AssertionError, match="no snapshot"):
        assert_snapshot(kernel, path, update=False)
    assert_snapshot(kernel, path)
    assert path.read_bytes() == kernel.ptx.encode()


def test_a_stale_snapshot_fails_with_the_diff_and_stays(kernel, tmp_path):
    path, stale = tmp_path / "silu.ptx", kernel.ptx.replace("ret;", "exit;")
    path.write_text(stale)
    with pytest.raises(AssertionError, match=r"(?s)differs from its snapshot.*- +exit;\n\+ +ret;.*If that"):
        assert_snapshot(kernel, path)
    assert path.read_text() == stale
    assert_snapshot(kernel, path, update=True)
    assert_snapshot(kernel, str(path))


def test_a_snapshot_checked_out_on_windows_is_clean(kernel, tmp_path):
    path, saved = tmp_path / "silu.ptx", codecs.BOM_UTF8 + kernel.ptx.replace("\n", "\r\n").encode()
    path.write_bytes(saved)
    assert_snapshot(kernel, path)
    assert_snapshot(kernel, path, update=True)
    assert path.read_bytes() == saved


def test_white_space_that_an_editor_changed_does_not_count(kernel, tmp_path):
    path = tmp_path / "silu.ptx"
    for saved in (kernel.ptx.rstrip(), kernel.ptx + "\n \n", kernel.ptx.replace("\n", " \n")):
        path.write_text(saved)
        assert_snapshot(kernel, path, update=True)
        assert path.read_text() == saved


def test_the_module_needs_no_pytest():
    script = "import sys, ptxgen.testing; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
