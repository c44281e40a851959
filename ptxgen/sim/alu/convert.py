"""`cvt` in all its forms."""

from functools import partial
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu.form import (
    BITS,
    INTEGERS,
    Form,
    FormDecoder,
    Function,
    Operation,
    integer,
    join,
    lane_type,
    per_lane,
    raw,
    single,
)
from ptxgen.sim.alu.integer import saturate
from ptxgen.sim.alu.rounding import FORMATS, MODES, TO_INTEGER, reader, step, two_sum, writer

_INTEGERS = ("u8", "s8", *INTEGERS)
_SCALARS = (*_INTEGERS, "f16", "bf16", "f32", "f64")
_FP8_PAIRS = ("e4m3x2", "e5m2x2")
_INTEGER_MODES = {f"{mode}i": TO_INTEGER[mode] for mode in MODES}

_SOURCES = {
    **dict.fromkeys(_SCALARS, _SCALARS),
    "tf32": ("f32",),
    "f16x2": ("f32", *_FP8_PAIRS),
    "bf16x2": ("f32",),
    **dict.fromkeys(_FP8_PAIRS, ("f32", "f16x2")),
}
"""The source types from which `cvt` can make each result type."""

_WIDENING = {("f16", "f32"), ("f16", "f64"), ("bf16", "f32"), ("bf16", "f64"), ("f32", "f64")}

_MOVES: dict[tuple[str, str], Function] = {
    ("f32", "f32"): np.copy,
    ("f64", "f64"): np.copy,
    ("bf16", "f32"): lambda bits: bits.astype(np.uint32) << 16,
}
"""Conversions that only move bits, and so leave a NaN as it is."""


def _integer_to_integer(form: Form, result: str, source: str) -> Function:
    value, bits = integer(source), raw(result)
    if form.flag("sat"):
        return lambda a: saturate(a.view(value), result)
    return lambda a: a.view(value).astype(bits)


def _integer_to_float(form: Form, result: str, source: str) -> Function:
    mode, value = form.choice(MODES), integer(source)
    ftz = result == "f32" and form.flag("ftz")
    write = writer(result, "rn" if result == "f64" else mode, ftz, form.optional(("sat",)))
    if BITS[source] < 64:
        return lambda a: write(a.view(value).astype(np.float64))

    def convert(a: Array) -> Any:
        high, low = (a.view(value) >> 32) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64)
        return write(step(*two_sum(high, low), mode if result == "f64" else "odd"))

    return convert


def _float_to_integer(form: Form, result: str, source: str) -> Function:
    to_integer = _INTEGER_MODES[form.choice(_INTEGER_MODES)]
    read = reader(source, source == "f32" and form.flag("ftz"))
    form.flag("sat")  # These conversions saturate with or without .sat.
    value, bits = integer(result), raw(result)
    lowest, highest = np.iinfo(value).min, np.iinfo(value).max
    from_nan = bits.type(1 << BITS[result] - 1 if source == "f64" or BITS[result] == 64 else 0)

    def convert(a: Array) -> Any:
        whole = to_integer(read(a))
        inside = np.maximum(whole, lowest).astype(value).view(bits)
        return np.where(
            np.isnan(whole), from_nan, np.where(whole >= highest + 1.0, bits.type(highest), inside)
        )

    return convert


def _clamp(form: Form, result: str, source: str) -> str | None:
    """The modifiers that limit the result, as `writer` names them."""
    if result in _SCALARS and form.flag("sat"):
        return "sat"
    if result in ("f32", "f64") or source not in ("f32", "f16x2", *_FP8_PAIRS):
        return None
    clamp = ".".join(name for name in ("relu", "satfinite") if form.flag(name))
    if result in _FP8_PAIRS and "satfinite" not in clamp:
        raise form.refusal("it needs .satfinite")
    return clamp or None


def _tf32_ties_away(satfinite: bool, bits: Array) -> Any:
    """`cvt.rna.tf32.f32`, which the hardware does in integer arithmetic, even on NaNs."""
    exponent, unit = 0x7F800000, 1 << 13
    rounded = np.where(bits & exponent == exponent, bits, bits + unit // 2) >> 13 << 13
    return np.where(rounded & exponent == exponent, rounded - unit, rounded) if satfinite else rounded


def _keeping_payloads(result: str, convert: Function) -> Function:
    """A NaN narrowed from f64 keeps its sign and the top of its payload, and becomes quiet."""
    format = FORMATS[result]
    payload = (1 << format.fraction_bits - 1) - 1

    def narrow(bits: Array) -> Any:
        kept = bits >> 63 << BITS[result] - 1 | bits >> 52 - format.fraction_bits & payload
        nan = kept.astype(raw(result)) | format.nan & ~payload
        return np.where(np.isnan(bits.view(np.float64)), nan, convert(bits))

    return narrow


def _float_mode(form: Form, result: str, source: str) -> str:
    if result == source or (source, result) in _WIDENING:
        return "rn"
    if {result, source} == {"f16", "bf16"}:
        return form.optional(MODES) or "rn"
    return form.choice(MODES if result in _SCALARS else ("rn", "rz"))


def _float_to_float(form: Form, result: str, source: str) -> Function:
    """The conversion of one lane."""
    if result == "tf32" and form.flag("rna"):
        return partial(_tf32_ties_away, form.flag("satfinite"))
    mode, clamp = _float_mode(form, result, source), _clamp(form, result, source)
    ftz = "f32" in (result, source) and form.flag("ftz")
    # On their way to f16 the hardware leaves subnormals as they are, even with .ftz.
    read = reader(lane_type(source), ftz and source == "f32" and result != "f16")
    write = writer(lane_type(result), mode, ftz and result == "f32", clamp)
    if result == source and (whole := form.optional(_INTEGER_MODES)):
        return lambda a: write(_INTEGER_MODES[whole](read(a)))
    if (source, result) in _MOVES and not (ftz or clamp):
        return _MOVES[source, result]
    if source == "f64" and not clamp:
        return _keeping_payloads(result, lambda a: write(read(a)))
    return lambda a: write(read(a))


def _pack(form: Form) -> Operation:
    """`cvt.pack`: two saturated integers in the low bits, with any third operand shifted in above them."""
    form.choice(("sat",))
    type, source = form.type(("u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2")), form.type(("s32",))
    width = BITS[type]
    mask = (1 << width) - 1
    lowest = -(1 << width - 1) if type[0] == "s" else 0

    def pair(a: Array, b: Array) -> Any:
        high, low = (np.clip(x.view(np.int32), lowest, lowest + mask).view(np.uint32) & mask for x in (a, b))
        return high << width | low

    if width == 16:
        return single("u32", (source, source), pair)
    return single("u32", (source, source, form.type(("b32",))), lambda a, b, c: c << 2 * width | pair(a, b))


def _cvt(form: Form) -> Operation:
    if form.flag("pack"):
        return _pack(form)
    result = form.type(_SOURCES)
    source = form.type(_SOURCES[result])
    convert = {
        (True, True): _integer_to_integer,
        (True, False): _integer_to_float,
        (False, True): _float_to_integer,
        (False, False): _float_to_float,
    }[source in _INTEGERS, result in _INTEGERS](form, result, source)
    if source == "f32" and result != lane_type(result):
        return single(result, (source, source), lambda high, low: join(convert(low), convert(high)))
    return single(result, (source,), per_lane(source, convert))


DECODERS: dict[str, FormDecoder] = {"cvt": _cvt}
