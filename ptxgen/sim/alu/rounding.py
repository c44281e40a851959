"""Floating-point formats: from bits to values, and from values back to bits in every rounding mode.

A result narrower than f64 is computed in f64, where products are exact and sums can be *rounded to odd*.
That keeps enough of what was lost for a second rounding to come out as a single one would have.
"""

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ptxgen import dtypes
from ptxgen.dtypes import Array
from ptxgen.sim.alu.form import Function, raw

MODES = ("rn", "rz", "rm", "rp")

TO_INTEGER: dict[str, Function] = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}


@dataclass(frozen=True)
class Format:
    name: str
    stored: dtypes.DType
    """The type whose bits hold a value: its own, but for tf32."""
    fraction_bits: int
    min_exponent: int
    """The exponent of the smallest normal value."""
    largest: float
    nan: int
    """The bits of the NaN that arithmetic produces."""

    @property
    def numpy(self) -> np.dtype[Any]:
        return self.stored.numpy

    @property
    def sign(self) -> Any:
        return raw(self.name).type(1 << self.stored.bits - 1)


FORMATS = {
    format.name: format
    for format in (
        Format("e4m3", dtypes.e4m3, 3, -6, 448, 0x7F),
        Format("e5m2", dtypes.e5m2, 2, -14, 57344, 0x7F),
        Format("f16", dtypes.f16, 10, -14, 65504, 0x7FFF),
        Format("bf16", dtypes.bf16, 7, -126, 2.0**128 - 2.0**120, 0x7FFF),
        Format("tf32", dtypes.f32, 10, -126, 2.0**128 - 2.0**117, 0x7FFFE000),
        Format("f32", dtypes.f32, 23, -126, 2.0**128 - 2.0**104, 0x7FFFFFFF),
        Format("f64", dtypes.f64, 52, -1022, sys.float_info.max, 0xFFF8000000000000),
    )
}


def flusher(type: str) -> Function:
    """Turns the bits of subnormals into those of zero with the same sign."""
    format = FORMATS[type]
    sign = format.sign
    exponent = sign - (1 << format.fraction_bits)
    return lambda bits: np.where(bits & exponent, bits, bits & sign)


@cache
def reader(type: str, ftz: bool = False) -> Function:
    """Turns bits into values: f64 for f64, and f32 for all the others."""
    numpy = FORMATS[type].numpy
    if ftz:
        read, flush = reader(type), flusher(type)
        return lambda bits: read(flush(bits))
    if numpy.itemsize >= 4:
        return lambda bits: bits.view(numpy)
    with np.errstate(invalid="ignore"):
        table = np.arange(256**numpy.itemsize, dtype=raw(type)).view(numpy).astype(np.float32)
    return table.take


def _round(values: Array, format: Format, mode: str) -> Any:
    """Round values to the format's precision, or to infinity, and return them as f64."""
    values = values.astype(np.float64)
    scale = np.maximum(np.frexp(values)[1] - 1, format.min_exponent) - format.fraction_bits
    rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -scale)), scale)
    largest = format.largest
    lowest = -largest if mode in ("rz", "rp") else -np.inf
    highest = largest if mode in ("rz", "rm") else np.inf
    rounded = np.where(rounded > largest, highest, np.where(rounded < -largest, lowest, rounded))
    return np.where(np.isinf(values), values, rounded)


@cache
def writer(type: str, mode: str = "rn", ftz: bool = False, clamp: str | None = None) -> Function:
    """Turns f32 or f64 values into bits. `clamp` is "sat", "relu", "satfinite" or "relu.satfinite"."""
    format, bits = FORMATS[type], raw(type)
    nan = bits.type(format.nan)
    if clamp:
        write, limit = writer(type, mode, ftz), _clamp(format, clamp)
        return lambda values: write(limit(values))
    if ftz:
        return _flushing_writer(format, mode)
    # numpy rounds to its own types to nearest. ml_dtypes does too, but it takes f64 through f32.
    cast_rounds_from = {"f64": 8, "f32": 8, "f16": 8, "tf32": 0}.get(type, 4) if mode == "rn" else 0

    def encode(values: Array) -> Any:
        rounded = values if values.itemsize <= cast_rounds_from else _round(values, format, mode)
        result = rounded.astype(format.numpy, copy=False).view(bits)
        invalid = np.isnan(values)
        return np.where(invalid, nan, result) if np.count_nonzero(invalid) else result

    return encode


def _flushing_writer(format: Format, mode: str) -> Function:
    """The hardware rounds as if exponents had no lower limit, and then flushes what is too small."""
    write, flush = writer(format.name, mode), flusher(format.name)
    sign, smallest_normal = format.sign, 1 << format.fraction_bits

    def encode(values: Array) -> Any:
        bits = flush(write(values))
        # A result may have reached the smallest normal only because subnormals round more coarsely.
        if np.count_nonzero(bits & ~sign == smallest_normal):
            return np.where(write(values * 2) & ~sign < 2 * smallest_normal, bits & sign, bits)
        return bits

    return encode


def _clamp(format: Format, clamp: str) -> Function:
    if clamp == "sat":
        return lambda values: np.where(values > 0, np.minimum(values, 1), 0)
    limit = format.largest if "satfinite" in clamp else np.inf
    if "relu" in clamp:
        return lambda values: np.where(values <= 0, 0, np.minimum(values, limit))
    return lambda values: np.clip(values, -limit, limit)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's TwoSum: the nearest f64 to a + b, and its exact rounding error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def step(nearest: Array, error: Array, mode: str) -> Any:
    """Rounds `nearest + error` to f64, in a mode of `MODES` or to "odd". Only the error's sign matters."""
    above, below = error > 0, error < 0
    if mode == "odd":
        move = (above | below) & (nearest.view(np.uint64) & 1 == 0)
    else:
        inward = np.where(np.signbit(nearest), above, below)
        move = {"rn": np.False_, "rp": above, "rm": below, "rz": inward}[mode]
    return np.where(move, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


def sum_for(mode: str, a: Array, b: Array) -> Any:
    """a + b, ready to be rounded in `mode` to a format narrower than f64."""
    if mode == "rm":  # Only in this mode does a sum that cancels give -0.
        return -sum_for("rp", -a, -b)
    return step(*two_sum(a.astype(np.float64), b.astype(np.float64)), "odd")
