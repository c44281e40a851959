"""Any text either loads or gets a finding with its line."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptxgen.sim import Finding, Simulator
from tests.differential.cases_memory import CASES
from tests.unit.sim.scaffold import kernel, run, store_registers

COMPILED = (Path(__file__).parent / "compiled" / "kernels.ptx").read_text()
CALLS = (Path(__file__).parent / "compiled" / "calls.ptx").read_text()
TOKEN = re.compile(r"\s+|[\w%$]+|.")
SAMPLES = [TOKEN.findall(text) for text in (COMPILED, CALLS, *(case.ptx for case in CASES[::4]))]
STRAYS = [*'{}[]()<>,;:.|!@+-="_0é\0', "/*", "//", "-1", "1.5", "1e999", "0f7FC00000", "9" * 30, "%p0", "%d0"]


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [
        ("frobnicate.u32 %r0, %r1;", "unsupported", "frobnicate"),
        ("tcgen05.shift.cta_group::1.down [%r0];", "unsupported", "tcgen05"),
        ("ld.global.sideways.b32 %r0, [%x];", "unsupported", ".sideways"),
        ("add.rn.u32 %r0, %r1, %r2;", "unsupported", "add.rn.u32"),
        ("atom.global.inc.f32 %r0, [%x], %r1;", "unsupported", ".inc"),
        ("call elsewhere, (%r0);", "unsupported", "does not define elsewhere"),
        ("mov.u64 %d0, %gridid;", "unsupported", "%gridid"),
        ("mov.v4.u32 {%r0, %r1, %r2, %r3}, %tid;", "unsupported", "mov.v4"),
        ("add.u32 %r0, %t, (1 << 4) + 2;", "unsupported", "(1 << 4)"),
        ("ld.global.b32 %r0, [%x + 4 * 8];", "unsupported", "4 * 8"),
        ("ld.shared.b64 %d0, signals[1];", "unsupported", "signals[1]"),
        ("ld.global.b32 %r0, [%x].unified;", "unsupported", ".unified"),
        ("vadd.u32.u32.u32 %r0, %t.h0, %t.b1;", "unsupported", "%t.h0"),
        ("red.async.relaxed.cluster.add.u32 [%d0], %t, [%d1];", "unsupported", ".async"),
        ("tex.1d.v4.f32.s32 {%r0, %r1, %r2, %r3}, [%d0, %d1, {%t}];", "unsupported", "%d1"),
        (".local .b128 wide;", "unsupported", ".b128"),
        (".local .b8 sized[4 * 4];", "unsupported", "4 * 4"),
        ("call vprintf, (%x);", "malformed", "do not match"),
        (".global .u32 short[1] = {1, 2};", "malformed", "2 initial values"),
        ("add.u32 %r0, %r1;", "malformed", "2 operands"),
        ("add.u32 %r0, %r1, %r2 add.u32 %r0, %r1, %r2;", "malformed", "cannot read"),
        ("add.u32 %r0, %r1, %r160;", "malformed", "%r160 is not declared"),
        ("add.u64 %d0, %r1, 1;", "malformed", "%r1 cannot hold a .u64"),
        ("add.u32 %r0, %r1, 1.5;", "malformed", "float"),
        ("ld.global.b32 %r0, [%r1];", "malformed", "64-bit register"),
        ("ld.global.v4.b32 {%r0, %r1}, [%x];", "malformed", "vector of 4"),
        ("@%r0 ret;", "malformed", "cannot hold a .pred"),
        ("bra NOWHERE;", "malformed", "no label NOWHERE"),
        ("{ INNER: } bra INNER;", "malformed", "no label INNER"),
        ("TWICE: TWICE:", "malformed", "defined twice"),
        (".shared .b8 huge[4000000000];", "malformed", "huge"),
    ],
)
def test_bad_text_is_refused_with_its_line(statement, kind, words):
    ptx = kernel(f"/* two\nlines */\n{statement}")
    with pytest.raises(Finding, match=re.escape(words)) as raised:
        Simulator().load(ptx)
    assert (raised.value.kind, raised.value.text) == (kind, statement)
    assert ptx.splitlines()[raised.value.line - 1] == statement


def loads_or_is_refused(text):
    try:
        dict(Simulator().load(text))
    except Finding as finding:
        assert 1 <= finding.line <= text.count("\n") + 1


@given(st.text())
def test_any_text(text):
    loads_or_is_refused(text)
    loads_or_is_refused(kernel(text))


@settings(max_examples=300)
@given(st.randoms(use_true_random=False))
def test_damaged_programs(random):
    tokens = list(random.choice(SAMPLES))
    for _ in range(random.randint(1, 2)):
        at = len(tokens) - 1 - random.randrange(len(tokens))
        replacement = random.choice(random.choice((tokens, STRAYS, [""])))
        tokens[at : at + random.randint(0, 4)] = [replacement]
    loads_or_is_refused("".join(tokens))


def test_every_spelling_of_a_constant(device):
    spellings = {
        "u32": {"0x1F": 31, "017": 15, "0b101": 5, "7U": 7, "-1": 2**32 - 1, "WARP_SZ": 32},
        "f32": {
            "0f3FC00000": 0x3FC00000,
            "0d3FF8000000000000": 0x3FC00000,
            "-1.5": 0xBFC00000,
            "2e0": 1 << 30,
        },
    }
    moves = [(kind, text, bits) for kind, each in spellings.items() for text, bits in each.items()]
    body = "".join(f"mov.{kind} %r{at}, {text};" for at, (kind, text, _) in enumerate(moves))
    y = np.zeros(len(moves), np.uint32)
    run(kernel(body + store_registers(len(moves)), "sm_75"), None, y, block=1, device=device)
    assert y.tolist() == [bits for _, _, bits in moves]


def test_inner_scopes_hide_outer_names_and_branch_tables_work(device):
    body = """
        mov.u32 %r0, 1;
        { .reg .b32 %r0; mov.u32 %r0, 100; bra ON; ON: }
        TABLE: .branchtargets ZERO, ON, TWO;
        rem.u32 %r1, %t, 3;
        brx.idx %r1, TABLE;
        ZERO: add.u32 %r0, %r0, 1;
        ON: add.u32 %r0, %r0, 1;
        TWO: st.global.b32 [%yword], %r0;
        """
    y = np.zeros(6, np.uint32)
    run(kernel(body, "sm_75"), None, y, block=6, device=device)
    assert y.tolist() == [3, 2, 1] * 2


def test_windows_line_ends_and_a_byte_order_mark():
    ptx = kernel("trap;")
    simulator = Simulator()
    with pytest.raises(Finding) as raised:
        run("\ufeff" + ptx.replace("\n", "\r\n"), None, None, device=simulator)
    assert (raised.value.line, raised.value.text) == (ptx.splitlines().index("trap;") + 1, "trap;")


def test_line_information_becomes_the_origin():
    with pytest.raises(Finding) as raised:
        run(kernel(".loc 1 42 7\ntrap;") + '.file 1 "src//kernel.cu"\n', None, None)
    assert raised.value.origin == "src//kernel.cu:42"
