"""What the builder emits, judged by running it."""

import operator

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptxgen import Builder, Program
from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import bf16, f16, f32, s32, u32
from ptxgen.errors import DeviceError
from ptxgen.expr import ceil_div
from ptxgen.ptx.module import finish
from ptxgen.ptx.residue import Residue
from ptxgen.sim import Finding
from ptxgen.targets import target_for

COUNT = 64


def mapped(function, x, dtype, result, device, target="sm_80"):
    """`function(b, element)` in one thread for each element of `x`."""
    b = Builder(target)
    source, out = b.input("x", dtype, (len(x),)), b.output("y", result, (len(x),))
    b.launch(1, len(x))
    out[b.thread.x].store(function(b, source[b.thread.x].load()))
    module = finish(b, "Map", "map", {})
    return Program(module.ptx, module.manifest, module.origins)(x=x, device=device)


INTEGER = [
    lambda x: (x + 7) * 3 - 5,
    lambda x: 1000 - x,
    lambda x: x // 8 + x % 8,
    lambda x: x // 7 + x % 7,
    lambda x: (x << 3 | x >> 5) ^ 0xABCD,
    lambda x: ~x & 0xFFFF0000,
    lambda x: 1 << x % 32,
    lambda x: -x,
]


@pytest.mark.parametrize("function", INTEGER)
def test_unsigned_operators_agree_with_numpy(function, device):
    x = np.random.default_rng(0).integers(0, 2**32, COUNT, np.uint32)
    np.testing.assert_array_equal(mapped(lambda _, v: function(v), x, u32, u32, device), function(x))


@pytest.mark.parametrize("function", [lambda x: x * x + 0.1, lambda x: 3 / abs(x) - x / 7, lambda x: 1 - -x])
def test_float_operators_round_once_each(function, device):
    x = np.random.default_rng(1).standard_normal(COUNT, np.float32)
    np.testing.assert_array_equal(mapped(lambda _, v: function(v), x, f32, f32, device), function(x))


@pytest.mark.parametrize("relation", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_comparisons_treat_nan_as_python_does(relation, device):
    x, compare = np.array([0, 1, 2, np.nan], np.float32), getattr(operator, relation)
    assert mapped(lambda _, v: compare(v, 1).to(s32), x, f32, s32, device).tolist() == compare(x, 1).tolist()


@pytest.mark.parametrize("dtype", [f16, bf16])
@pytest.mark.parametrize("target", ["sm_75", "sm_80"])
def test_narrowing_rounds_to_even_with_or_without_the_instruction(dtype, target, device):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 3.4e38, -np.inf, np.nan, 1e-40, -0.0]
    x = np.concatenate([np.random.default_rng(2).standard_normal(COUNT), ties]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = x.astype({f16: np.float16, bf16: ml_dtypes.bfloat16}[dtype]).astype(np.float32)
    y = mapped(lambda _, v: v.to(dtype).to(f32), x, f32, f32, device, target)
    np.testing.assert_array_equal(y, expected)


def test_loops_and_branches_with_run_time_bounds(device):
    def odd_minus_even(b, limit):
        total = b.var(s32, 0)
        for i in b.range(3, limit, 3):
            with b.when(i % 2 == 1):
                total += i
            with b.otherwise():
                total -= i
        return total

    x = np.arange(-4, COUNT, dtype=np.int32)
    expected = [sum(i if i % 2 else -i for i in range(3, limit, 3)) for limit in x]
    assert mapped(odd_minus_even, x, s32, s32, device).tolist() == expected


def test_an_open_loop_ends_where_it_is_left(device):
    def bit_length(b, number):
        rest, bits = b.var(u32, number), b.var(u32, 0)
        with b.loop() as leave:
            leave(rest == 0)
            rest.set(rest >> 1)
            bits += 1
        return bits

    x = np.arange(COUNT, dtype=np.uint32) ** 3
    assert mapped(bit_length, x, u32, u32, device).tolist() == [int(v).bit_length() for v in x]


def test_hoisting_moves_only_what_does_not_change(device):
    def series(b, x):
        total = b.var(u32, 1)
        with b.hoisting():
            for i in b.range(5):
                invariant = x * 3 + b.lane
                total += invariant * i + total * 2
            return total + invariant  # usable here only because it has left the loop

    x = np.arange(32, dtype=np.uint32)
    total = np.ones_like(x)
    for i in range(5):
        total += 4 * x * i + total * 2
    np.testing.assert_array_equal(mapped(series, x, u32, u32, device), total + 4 * x)


def test_two_launches_share_a_workspace_and_run_time_rows(device):
    b = Builder()
    rows = b.size("rows")
    x, y = b.input("x", f32, (rows,)), b.output("y", f32, (rows,))
    gain, middle = b.scalar("gain", f32, default=2.0), b.workspace("middle", f32, (rows,))
    for name, source, destination in ("", x, middle), ("back", middle, y):
        b.launch(ceil_div(rows, 32), 32, name=name)
        i = b.block.x * 32 + b.thread.x
        with b.when(i < rows):
            destination[rows - 1 - i].store(source[i].load() * gain)
    module = finish(b, "Twice", "twice", {})
    values = np.arange(70, dtype=np.float32)
    np.testing.assert_array_equal(Program(module.ptx, module.manifest)(x=values, device=device), 4 * values)


def test_text_cannot_leave_its_comment():
    b = Builder()
    b.launch(1, 32)
    b.comment("naïve\ntrap;")
    module = finish(b, "Quiet", "quiet", {"note": "\r\ntrap;"})
    assert module.ptx.isascii()
    assert all(line.strip().startswith("//") for line in module.ptx.splitlines() if "trap" in line)


@pytest.mark.parametrize(
    "target, opcode, version",
    [("sm_75", "bar.sync", "6.3"), ("sm_75", "ldmatrix.x4", "6.5"), ("sm_90", "elect.sync", "8.0")],
)
def test_the_version_is_the_lowest_that_the_text_needs(target, opcode, version):
    b = Builder(target)
    b.launch(1, 32)
    b.require(opcode)
    assert finish(b, "Test", "test", {}).manifest["ptx_version"] == version


@pytest.mark.parametrize(
    "capability, name",
    [((7, 5), "sm_75"), ((8, 7), "sm_86"), ((9, 0), "sm_90a"), ((10, 0), "sm_100"), ((11, 0), "sm_100")]
    + [(later, "sm_120") for later in ((12, 0), (12, 1), (13, 0))],
)
def test_a_gpu_gets_the_highest_target_that_it_runs(capability, name):
    assert target_for(capability).name == name


def test_a_gpu_that_is_too_old_is_told_so():
    with pytest.raises(DeviceError, match=r"needs 7\.5"):
        target_for((7, 0))


@st.composite
def known_integers(draw):
    number, modulus = draw(st.integers(0, 2**20)), 1 << draw(st.integers(0, 10))
    return number, Residue(modulus, number % modulus)


@given(known_integers(), known_integers())
def test_what_is_known_of_low_bits_is_true(first, second):
    (a, of_a), (b, of_b) = first, second
    claims = [(op(a, b), op(of_a, of_b)) for op in (operator.add, operator.sub, operator.mul, operator.and_)]
    for number, residue in [*claims, (a, of_a.either(of_b)), (b, of_a.either(of_b))]:
        assert number % residue.modulus == residue.remainder and number % residue.alignment == 0


def test_a_finding_names_the_kernels_line_and_then_the_building_blocks():
    def overrun(b, value):
        return load_floats(b.shared("s", f32, (4,))[b.thread.x + 4], 1)[0]

    with pytest.raises(Finding) as raised:
        mapped(overrun, np.ones(1, np.float32), f32, f32, "sim")
    own, block = raised.value.origin.split(" via ")
    assert own == f"{__file__}:{overrun.__code__.co_firstlineno + 1}" and "vectors.py:" in block
