"""The tensor cores' arithmetic, and the warp-wide instructions `mma` and `movmatrix`.

Products are exact, and each instruction truncates its accumulators to f32 once, as the hardware does.
The hardware also drops the low bits of each small term, so the last bits of a float result may differ.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ptxgen.dtypes import Array, numpy_type
from ptxgen.sim.alu.form import BITS, Form, FormDecoder, Operation, integer, raw
from ptxgen.sim.alu.integer import saturate
from ptxgen.sim.alu.rounding import FORMATS, reader, writer

_FAMILIES = (
    # Each row has the types of A and B, the accumulator types, and the shapes.
    (("f16",), ("f16", "f32"), ((16, 8, 8), (16, 8, 16))),
    (("bf16",), ("f32",), ((16, 8, 8), (16, 8, 16))),
    (("tf32",), ("f32",), ((16, 8, 4), (16, 8, 8))),
    (("e4m3", "e5m2"), ("f16", "f32"), ((16, 8, 16), (16, 8, 32))),
    (("f64",), ("f64",), ((8, 8, 4), (16, 8, 4), (16, 8, 8), (16, 8, 16))),
    (("s8", "u8"), ("s32",), ((8, 8, 16), (16, 8, 16), (16, 8, 32))),
    (("s4", "u4"), ("s32",), ((8, 8, 32), (16, 8, 32), (16, 8, 64))),
)
_FAMILY_OF = {type: family for family in _FAMILIES for type in family[0]}
_NARROW = ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
SCALINGS: dict[str, dict[int, tuple[str, ...]]] = {
    "kind::mxf8f6f4": {1: ("ue8m0",)},
    "kind::mxf4": {2: ("ue8m0",)},
    "kind::mxf4nvf4": {2: ("ue8m0",), 4: ("ue8m0", "ue4m3")},
}
"""For each block-scaled kind: how many scales a row of one MMA may have, and then their types."""
_IN_A_BYTE = {
    # Each has the name of its numpy type, and the bits of a byte that hold it.
    "e2m1": ("float4_e2m1fn", 0x3C),
    "e2m3": ("float6_e2m3fn", 0x3F),
    "e3m2": ("float6_e3m2fn", 0x3F),
    "e4m3": ("float8_e4m3fn", 0xFF),
    "e5m2": ("float8_e5m2", 0xFF),
    "ue4m3": ("float8_e4m3fn", 0x7F),
    "ue8m0": ("float8_e8m0fnu", 0xFF),
}
_F32_DIGITS = np.uint64(2**64 - 2**29)
_TF32_DIGITS = np.uint32(2**32 - 2**13)


@cache
def _byte_table(type: str) -> Array:
    """The value of every byte that holds one float and, if that is narrower, padding."""
    name, mask = _IN_A_BYTE[type]
    codes = ((np.arange(256) & mask) // (mask & -mask)).astype(np.uint8)
    with np.errstate(invalid="ignore"):
        return np.array(codes.view(numpy_type(name)), np.float64)


@cache
def _table(type: str) -> Array:
    """The value of every element of at most 16 bits; for the 4-bit types, the two values of every byte."""
    if BITS[type] == 4:
        nibbles = np.arange(256)[:, None] >> np.array([0, 4]) & 15
        if type == "e2m1":
            return np.asarray(_byte_table(type).take(nibbles << 2))
        return np.array((nibbles ^ 8) - 8 if type == "s4" else nibbles, np.float32)
    with np.errstate(invalid="ignore"):
        return np.array(reader(type)(np.arange(1 << BITS[type])), np.float64)


def decode(bits: Array, type: str) -> Array:
    """The values of the elements packed along the last axis of any unsigned array, low bits first.

    They are f64, or f32 for integers of at most 8 bits, of which f32 can sum 256 products exactly.
    """
    elements = np.ascontiguousarray(bits).view(np.uint8 if BITS[type] == 4 else raw(type))
    if type in FORMATS and BITS[type] >= 32:
        elements = elements & _TF32_DIGITS if type == "tf32" else elements
        return elements.view(FORMATS[type].numpy).astype(np.float64)
    if type in FORMATS or BITS[type] == 4:
        return _table(type).take(elements, axis=0).reshape(*bits.shape[:-1], -1)
    return elements.view(integer(type)).astype(np.float32 if BITS[type] == 8 else np.float64)


def scaled(values: Array, scales: Array, type: str) -> Array:
    """Each row of `values` in equal blocks, times the bytes of `scales`, which has one for each block."""
    blocks = values.reshape(*scales.shape, -1) * _byte_table(type).take(scales)[..., None]
    return np.asarray(blocks.reshape(values.shape))


def multiply_accumulate(a: Array, b: Array, c: Array | None, type: str, *, satfinite: bool = False) -> Array:
    """The bits of a @ b + c in the accumulator's `type`, from stacks of `decode`d matrices."""
    acc = a @ b if c is None else a @ b + c
    if type == "s32":
        exact = acc.astype(np.int64)
        bits: Array = saturate(exact, type) if satfinite else exact.astype(np.uint32)
    else:
        bits = writer(type)((acc.view(np.uint64) & _F32_DIGITS).view(np.float64) if type == "f32" else acc)
    return bits


def _stack(registers: Sequence[Array], warps: int) -> Array:
    stacked = np.empty((len(registers), warps, 32), registers[0].dtype)
    for index, register in enumerate(registers):
        stacked[index] = register
    return stacked


def _operand(registers: Sequence[Array], warps: int, rows: int, type: str, padded: bool = False) -> Array:
    """An A or B fragment as [warps, rows, columns]. Registers are 8-row tiles in column-major order."""
    tiles = _stack(registers, warps).reshape(-1, rows // 8, warps, 8, 4)
    words = np.ascontiguousarray(tiles.transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1))
    return _byte_table(type).take(words.view(np.uint8)) if padded else decode(words, type)


def _scales(operands: Sequence[Array], warps: int, rows: int, count: int) -> Array:
    """The bytes [warps, rows, count], from a register of scales and its selectors of a byte and a thread.

    Quad q of a warp serves the rows q and 8 + q. The selector names one of its lanes for B, and two for A.
    """
    words, byte, thread = _stack([np.asarray(each, np.uint32) for each in operands], warps)
    row = np.arange(rows)
    lanes = row % 8 * 4 + (thread[:, :1] * (rows // 8) + row // 8) % 4
    selected = np.take_along_axis(words >> 8 * byte, lanes, axis=1)
    return np.asarray(selected[..., None] >> 8 * np.arange(count) & 0xFF)


def _accumulator(registers: Sequence[Array], warps: int, rows: int, type: str) -> Array:
    """A C fragment as [warps, rows, 8]. A lane holds two adjacent columns, in one register or in two."""
    tiles = _stack(registers, warps).reshape(rows // 8, -1, warps, 8, 4)
    return decode(tiles.transpose(2, 0, 3, 4, 1).reshape(warps, rows, -1), type)


def _registers(accumulator: Array) -> tuple[Array, ...]:
    warps, rows, _ = accumulator.shape
    words = accumulator.view(np.uint32) if accumulator.itemsize < 4 else accumulator
    return tuple(words.reshape(warps, rows // 8, 32, -1).transpose(1, 3, 0, 2).reshape(-1, warps, 32))


def _fragment(type: str, elements: int) -> tuple[str, ...]:
    """The types of the registers in a lane's fragment of a matrix with this many elements."""
    register = type if type in ("f32", "f64", "s32") else "b32"
    return (register,) * (elements * BITS[type] // (32 * BITS[register]))


def _mma(form: Form) -> Operation:
    for required in ("sync", "aligned", "row", "col"):
        form.choice((required,))
    if kind := form.optional(("kind::f8f6f4", *SCALINGS)):
        return _narrow_mma(form, kind)
    d_type, a_type = form.type(("f16", "f32", "f64", "s32")), form.type(_FAMILY_OF)
    inputs, acc_types, shapes = _FAMILY_OF[a_type]
    b_type, c_type = form.type(inputs), form.type(acc_types)
    if d_type != c_type:
        raise form.refusal("the accumulators D and C must have the same type")
    named = {f"m{m}n{n}k{k}": (m, n, k) for m, n, k in shapes}
    m, n, k = named[form.choice(named)]
    satfinite = d_type == "s32" and form.flag("satfinite")
    a, b, c = _fragment(a_type, m * k), _fragment(b_type, k * n), _fragment(c_type, m * n)
    b_start, c_start = len(a), len(a) + len(b)

    def run(*registers: Array) -> tuple[Array, ...]:
        warps = max(register.size for register in registers) // 32
        left = _operand(registers[:b_start], warps, m, a_type)
        right = _operand(registers[b_start:c_start], warps, n, b_type).swapaxes(1, 2)
        addend = _accumulator(registers[c_start:], warps, m, c_type)
        return _registers(multiply_accumulate(left, right, addend, d_type, satfinite=satfinite))

    return Operation(c, a + b + c, run, warp=True)


def _narrow_mma(form: Form, kind: str) -> Operation:
    """The MMAs of sm_120a, on floats of 8, 6 and 4 bits. Where k is 32, each element takes a byte."""
    padded, scalings = kind.endswith("f8f6f4"), SCALINGS.get(kind, {})
    form.choice(("m16n8k32" if padded else "m16n8k64",))
    acc_type = form.type(("f32",) if scalings else ("f16", "f32"))
    a_type, b_type = (form.type(_NARROW if padded else ("e2m1",)) for _ in range(2))
    c, count, scale_type = _fragment(form.type((acc_type,)), 16 * 8), 0, ""
    if scalings:
        form.choice(("block_scale",))
        sizes = {f"scale_vec::{each}X": each for each in scalings}
        size = form.choice(sizes) if len(sizes) > 1 else form.optional(sizes) or min(sizes)
        count, scale_type = sizes[size], form.type(scalings[sizes[size]])

    def run(*registers: Array) -> tuple[Array, ...]:
        warps = max(register.size for register in registers) // 32
        left = _operand(registers[:4], warps, 16, a_type, padded)
        right = _operand(registers[4:6], warps, 8, b_type, padded)
        if count:
            left = scaled(left, _scales(registers[10:13], warps, 16, count), scale_type)
            right = scaled(right, _scales(registers[13:], warps, 8, count), scale_type)
        addend = _accumulator(registers[6 : 6 + len(c)], warps, 16, acc_type)
        return _registers(multiply_accumulate(left, right.swapaxes(1, 2), addend, acc_type))

    if not count:
        return Operation(c, ("b32",) * 6 + c, run, warp=True)
    starts = tuple(range(0, 4, count))
    selectors = (11, starts), (12, (0, 1)), (14, starts), (15, (0, 1, 2, 3))
    return Operation(c, ("b32",) * 6 + c + ("b32", "u16", "u16") * 2, run, warp=True, selectors=selectors)


def _movmatrix(form: Form) -> Operation:
    for required in ("sync", "aligned", "m8n8", "trans", "b16"):
        form.choice((required,))

    def transpose(words: Array) -> Any:
        rows = np.ascontiguousarray(words).view(np.uint16).reshape(-1, 8, 8)
        return (rows.swapaxes(1, 2).reshape(-1, 64).view(np.uint32),)

    return Operation(("b32",), ("b32",), transpose, warp=True)


DECODERS: dict[str, FormDecoder] = {"mma": _mma, "movmatrix": _movmatrix}
