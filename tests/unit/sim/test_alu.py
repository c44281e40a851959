"""What the differential test cannot show: refusals, the shapes that callers may pass, and rare roundings."""

import operator
from fractions import Fraction

import numpy as np
import pytest

from ptxgen.errors import SimulatorError
from ptxgen.sim.alu import atomics, find, matrix
from ptxgen.sim.alu.form import raw
from tests.differential.case import recorded
from tests.differential.cases_alu import CASES, INSTRUCTIONS


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def run(opcode, *operands):
    operation = find(opcode)
    bits = [np.array(value, raw(type)) for value, type in zip(operands, operation.operands, strict=True)]
    return operation.run(*bits)[0].tolist()


def f32(value):
    return np.float32(value).view(np.uint32).tolist()


@pytest.mark.parametrize(
    "opcode", ["ld.global.f32", "mov.b32", "bar.sync", "bra", "wgmma.fence.sync.aligned"]
)
def test_other_instructions_are_left_to_the_caller(opcode):
    assert find(opcode) is None


@pytest.mark.parametrize(
    ("opcode", "complaint"),
    [
        ("add", "it needs .u16 or"),
        ("add.b32", "in place of .b32"),
        ("add.cc.u32", ".cc is unknown"),
        ("add.sat.u32", ".sat is unknown"),
        ("add.rn.rz.f32", ".rz is unknown"),
        ("add.rz.f16", ".rz is unknown"),
        ("add.ftz.f64", ".ftz is unknown"),
        ("mul.s32", "it needs .lo or .hi or .wide"),
        ("fma.f32", "it needs .rn or"),
        ("ex2.f32", "it needs .approx"),
        ("and.f32", "in place of .f32"),
        ("setp.ltu.s32", "it needs .eq or"),
        ("set.eq.f16x2.f32", "cannot give .f16x2"),
        ("cvt.f16.f32", "it needs .rn or"),
        ("cvt.rn.e4m3x2.f32", "it needs .satfinite"),
        ("cvt.rn.s32.f32", "it needs .rni or"),
        ("shfl.bfly.b32", "it needs .sync"),
        ("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32", "it needs .m16n8k8 or .m16n8k16"),
        ("mma.sync.aligned.m16n8k16.row.col.f32.f16.bf16.f32", "in place of .bf16"),
        ("mma.sp.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", ".sp is unknown"),
    ],
)
def test_a_form_that_is_not_modelled_is_refused(opcode, complaint):
    with pytest.raises(SimulatorError) as caught:
        find(opcode)
    assert opcode in str(caught.value)
    assert complaint in str(caught.value)


@pytest.mark.parametrize("group", INSTRUCTIONS)
def test_no_form_ignores_an_unknown_modifier(group):
    for instruction in INSTRUCTIONS[group]:
        with pytest.raises(SimulatorError, match="bogus"):
            find(f"{instruction.opcode}.bogus")


@pytest.mark.parametrize(
    "group", [name for name, group in INSTRUCTIONS.items() if not group[0].operation.warp]
)
def test_any_operand_may_be_a_scalar_and_results_are_fresh(group):
    for instruction in INSTRUCTIONS[group]:
        operation = instruction.operation
        columns = [np.resize(operand, 2048)[::-171].reshape(3, 4) for operand in instruction.operands()]
        for scalars in [{position} for position in range(len(columns))] + [set(range(len(columns)))]:
            given = [
                column[0, 0] if position in scalars else column for position, column in enumerate(columns)
            ]
            expected = operation.run(*(np.full((3, 4), operand) for operand in given))
            for result, full, type in zip(operation.run(*given), expected, operation.results, strict=True):
                assert result.dtype == raw(type), instruction.line
                assert np.all(result == full), instruction.line
                assert not any(np.shares_memory(result, column) for column in columns), instruction.line


def test_lop3_follows_every_truth_table():
    for table in range(256):
        assert run("lop3.b32", 0xF0F0F0F0, 0xCCCCCCCC, 0xAAAAAAAA, table) == table * 0x01010101


@pytest.mark.parametrize(
    ("a", "b", "c", "fused"),
    [
        (1 + 2**-12, 1 + 2**-12, -1, 2**-11 + 2**-24),
        # Rounded to f64 first, each of these would land on a tie and then go the wrong way.
        (1 + 2**-12, 1 + 2**-12, 2**-80, 1 + 2**-11 + 2**-23),
        (2**-24 + 2**-47, 1 - 2**-23, 1 + 2**-23, 1 + 2**-23),
        (2**-75 + 2**-98, 2**-75 - 2**-98, 2**-127 + 2**-149, 2**-127 + 2**-149),
    ],
)
def test_fma_rounds_once(a, b, c, fused):
    assert run("fma.rn.f32", f32(a), f32(b), f32(c)) == f32(fused)


def test_bf16_fma_rounds_once():
    a, b, c, fused = (f32(value) >> 16 for value in (1 + 2**-4, 1 + 2**-4, 2**-100, 1 + 2**-3 + 2**-7))
    assert run("fma.rn.bf16", a, b, c) == fused


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_directed_roundings_are_neighbours_around_the_exact_result(name):
    random = np.random.default_rng(0)
    a, b = np.ldexp(random.normal(size=(2, 200)), random.integers(-60, 60, (2, 200))).astype(np.float32)
    down, up = (
        np.uint32(run(f"{name}.{mode}.f32", f32(a), f32(b))).view(np.float32) for mode in ("rm", "rp")
    )
    assert np.all(up <= np.nextafter(down, np.float32(np.inf)))
    function = getattr(operator, name.replace("div", "truediv"))
    for x, y, low, high in zip(a.tolist(), b.tolist(), down.tolist(), up.tolist(), strict=True):
        exact = function(Fraction(x), Fraction(y))
        assert low < exact < high or low == exact == high


@pytest.mark.parametrize(
    ("op", "type", "old", "operands", "new"),
    [
        ("add", "u32", 2**32 - 1, [2], 1),
        ("add", "f32", f32(1.5), [f32(2)], f32(3.5)),
        ("add", "f16x2", 0x3C00_0001, [0x4000_0001], 0x4200_0002),
        ("min", "s32", 5, [2**32 - 1], 2**32 - 1),
        ("max", "u64", 5, [2**63], 2**63),
        ("xor", "b32", 6, [3], 5),
        ("exch", "b64", 6, [3], 3),
        ("cas", "b16", 6, [6, 9], 9),
        ("cas", "b32", 6, [7, 9], 6),
        ("inc", "u32", 3, [4], 4),
        ("inc", "u32", 4, [4], 0),
        ("dec", "u32", 4, [4], 3),
        ("dec", "u32", 0, [4], 4),
        ("dec", "u32", 9, [4], 4),
    ],
)
def test_atomic_arithmetic(op, type, old, operands, new):
    result = atomics.combine(op, type, np.full(2, old, raw(type)), *map(raw(type).type, operands))
    assert result.dtype == raw(type)
    assert result.tolist() == [new, new]


def test_an_atomic_f32_sum_flushes_subnormals_in_global_memory_alone():
    tiny = np.uint32([1])
    assert atomics.combine("add", "f32", tiny, tiny) == 0
    assert atomics.combine("add", "f32", tiny, tiny, shared=True) == 2


def test_an_atomic_that_does_not_exist_is_refused():
    with pytest.raises(SimulatorError, match=r"\.min of \.f32"):
        atomics.combine("min", "f32", np.uint32([0]), np.uint32([0]))


def test_matrix_elements_are_unpacked_low_bits_first():
    word = np.uint32([[0xC0003C81]])
    assert matrix.decode(word, "s4").tolist() == [[1, -8, -4, 3, 0, 0, 0, -4]]
    assert matrix.decode(word, "u8").tolist() == [[0x81, 0x3C, 0, 0xC0]]
    assert matrix.decode(word, "f16").tolist() == [[1 + 0x81 / 1024, -2]]
    assert matrix.decode(word, "tf32").tolist() == [[-2 - 2**-9]]


def test_tensor_core_accumulators_are_truncated():
    a, b = np.array([[1, 1.75 * 2**-23], [-1, -1.75 * 2**-23]]), np.ones((2, 1))
    assert matrix.multiply_accumulate(a, b, None, "f32").tolist() == f32([[1 + 2**-23], [-1 - 2**-23]])


@pytest.mark.parametrize("name", ["integer", "approximate", "inexact matrix"])
def test_the_record_tells_wrong_answers_from_right_ones(name):
    case = next(case for case in CASES if case.name == name)
    answers = case.run("sim")
    for line, answer in answers.items():
        if line in case.close:
            answer *= answer.dtype.type(1.03)
        else:
            answer[-1] ^= 1
    assert len(case.disagreements(answers, recorded("alu")[name])) == len(answers)
