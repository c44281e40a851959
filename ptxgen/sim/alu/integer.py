"""Integer arithmetic."""

import operator
from functools import partial
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu.form import (
    BITS,
    INTEGERS,
    SIGNED,
    Form,
    FormDecoder,
    Function,
    Operation,
    integer,
    lane_type,
    per_lane,
    raw,
    single,
)

_WORDS = ("u32", "s32")
_PACKED = ("u16x2", "s16x2")


def on_values(type: str, function: Function) -> Function:
    """Turns a function of signed or unsigned values into a function of their bits."""
    value, bits = integer(type), raw(type)
    if value == bits:
        return function
    return lambda *operands: function(*(operand.view(value) for operand in operands)).view(bits)


def saturate(values: Array, type: str) -> Any:
    """The bits of the nearest value that `type` can hold."""
    source, target = np.iinfo(values.dtype), np.iinfo(integer(type))
    return np.clip(values, max(source.min, target.min), min(source.max, target.max)).astype(raw(type))


def _exact(word: Array) -> Array:
    return word.view(np.int32).astype(np.int64)


def _add(function: Function, form: Form) -> Operation:
    type = form.type(INTEGERS + _PACKED)
    if type == "s32" and form.flag("sat"):
        return single(type, (type, type), lambda a, b: saturate(function(_exact(a), _exact(b)), type))
    return single(type, (type, type), per_lane(type, function))


def _whole_product(type: str) -> Function:
    value = integer(type)
    double = np.dtype(f"{value.kind}{2 * value.itemsize}")
    bits = np.dtype(f"u{double.itemsize}")
    return lambda a, b: np.multiply(a.view(value), b.view(value), dtype=double).view(bits)


def _high_product_64(signed: bool, a: Array, b: Array) -> Any:
    a0, a1, b0, b1 = a & 0xFFFFFFFF, a >> 32, b & 0xFFFFFFFF, b >> 32
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)
    return high - (a >> 63) * b - (b >> 63) * a if signed else high


def _product(type: str, part: str) -> Function:
    if part == "lo":
        return operator.mul
    if BITS[type] == 64:
        return partial(_high_product_64, type == "s64")
    whole, bits = _whole_product(type), raw(type)
    return whole if part == "wide" else lambda a, b: (whole(a, b) >> BITS[type]).astype(bits)


def _product_24(type: str, part: str) -> Function:
    value, shift = integer(type), 16 if part == "hi" else 0

    def low_24(word: Array) -> Any:
        return (word << 8).view(value) >> 8

    return lambda a, b: (np.multiply(low_24(a), low_24(b), dtype=np.int64) >> shift).astype(np.uint32)


def _multiply(form: Form) -> Operation:
    """mul, mad, mul24 and mad24."""
    narrow = form.mnemonic.endswith("24")
    type = form.type(_WORDS if narrow else INTEGERS)
    part = form.choice(("lo", "hi") if narrow or BITS[type] == 64 else ("lo", "hi", "wide"))
    product = (_product_24 if narrow else _product)(type, part)
    result = f"{type[0]}{2 * BITS[type]}" if part == "wide" else type
    if form.mnemonic.startswith("mul"):
        return single(result, (type, type), product)
    operands = (type, type, result)
    if (part, type) == ("hi", "s32") and form.flag("sat"):
        return single(result, operands, lambda a, b, c: saturate(_exact(product(a, b)) + _exact(c), type))
    return Operation((result,), operands, lambda a, b, c: (product(a, b) + c,))


def _quotient(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b


def _divide(function: Function, form: Form) -> Operation:
    """The ISA leaves division by zero open; the hardware gives all ones."""
    type = form.type(INTEGERS)
    divide, ones = on_values(type, function), ~raw(type).type(0)
    return single(type, (type, type), lambda a, b: np.where(b == 0, ones, divide(a, b)))


def _sign(function: Function, form: Form) -> Operation:
    type = form.type(SIGNED)
    return single(type, (type,), on_values(type, function))


def _extreme(function: Function, form: Form) -> Operation:
    type = form.type(INTEGERS + _PACKED)
    relu = type in ("s32", "s16x2") and form.flag("relu")
    choose = (lambda a, b: np.maximum(function(a, b), 0)) if relu else function
    return single(type, (type, type), per_lane(type, on_values(lane_type(type), choose)))


def _sad(form: Form) -> Operation:
    type = form.type(INTEGERS)
    return single(type, (type,) * 3, on_values(type, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c))


def _elements(word: Array, type: str) -> Array:
    """A word's narrow integers along a new last axis."""
    return np.ascontiguousarray(word)[..., None].view(integer(type))


def _dp4a(form: Form) -> Operation:
    types = form.type(_WORDS), form.type(_WORDS)
    a_byte, b_byte = (f"{type[0]}8" for type in types)

    def run(a: Array, b: Array, c: Array) -> tuple[Array]:
        if a.shape != b.shape:  # Broadcasting first is faster, since the inner axis has only four elements.
            a, b = np.broadcast_arrays(a, b)
        terms = np.multiply(_elements(a, a_byte), _elements(b, b_byte), dtype=np.int32).view(np.uint32)
        return (terms[..., 0] + terms[..., 1] + terms[..., 2] + terms[..., 3] + c,)

    result = "s32" if "s32" in types else "u32"
    return Operation((result,), (*types, result), run)


def _dp2a(form: Form) -> Operation:
    pair = slice(0, 2) if form.choice(("lo", "hi")) == "lo" else slice(2, 4)
    types = form.type(_WORDS), form.type(_WORDS)

    def dot(a: Array, b: Array, c: Array) -> Any:
        halves, quarters = _elements(a, f"{types[0][0]}16"), _elements(b, f"{types[1][0]}8")
        terms = np.multiply(halves, quarters[..., pair], dtype=np.int32).view(np.uint32)
        return terms[..., 0] + terms[..., 1] + c

    result = "s32" if "s32" in types else "u32"
    return single(result, (*types, result), dot)


def _vabsdiff4(form: Form) -> Operation:
    """The one video instruction that compilers still write; `.add` sums the four differences onto c."""
    types = form.type(_WORDS), form.type(_WORDS), form.type(_WORDS)
    summed = form.flag("add")

    def differ(a: Array, b: Array, c: Array) -> Any:
        left, right = _elements(a, f"{types[1][0]}8"), _elements(b, f"{types[2][0]}8")
        distances = np.abs(np.subtract(left, right, dtype=np.int32))
        if summed:
            return distances.sum(axis=-1, dtype=np.uint32) + c
        return distances.astype(np.uint8).view(np.uint32)[..., 0]

    return single(types[0], (*types[1:], types[0]), differ)


DECODERS: dict[str, FormDecoder] = {
    "add": partial(_add, operator.add),
    "sub": partial(_add, operator.sub),
    **dict.fromkeys(("mul", "mad", "mul24", "mad24"), _multiply),
    "div": partial(_divide, _quotient),
    "rem": partial(_divide, np.fmod),
    "abs": partial(_sign, np.abs),
    "neg": partial(_sign, np.negative),
    "min": partial(_extreme, np.minimum),
    "max": partial(_extreme, np.maximum),
    "sad": _sad,
    "vabsdiff4": _vabsdiff4,
    "dp4a": _dp4a,
    "dp2a": _dp2a,
}
