"""Rounding activations to MXFP8, MXFP4 and NVFP4, in integer and f32 arithmetic that every target has.

An MX scale is the least power of two that brings its block into range, so nothing is clipped. An NVFP4 scale
is the e4m3 nearest to what would bring the block's amax to 6, but never zero. A block that is not finite
gets a scale of NaN.
"""

from collections.abc import Callable

import numpy as np

from ptxgen.dtypes import Array, e4m3, f32, u32
from ptxgen.ptx import Value, maximum, minimum, select
from ptxgen.registry.quantize.numbers import F32_EXPONENT, LARGEST, NUMBERS
from ptxgen.registry.quantize.packing import E8M0_BIAS, pack_nibbles

_MANTISSA = 23
_NAN = {"e8m0": 0xFF, "e4m3": 0x7F}
_MIN_E4M3 = 2.0**-9


def scaling(to: str, amax: Value, tensor_scale: Value | None) -> tuple[Value, Callable[[Value], Value]]:
    """From the bits of a block's amax, give its scale as a byte, and a function that applies it."""
    number = NUMBERS[to]
    largest = np.float32(LARGEST[number.operand])
    if tensor_scale is None:
        # The difference of two floats' bits, rounded up to a whole exponent, is the ceiling of a logarithm.
        offset = int(largest.view(np.uint32)) - (E8M0_BIAS << _MANTISSA)
        byte = maximum(amax + ((1 << _MANTISSA) - 1), offset) - offset >> _MANTISSA
        inverse = (2 * E8M0_BIAS - byte << _MANTISSA).view(f32)
    else:
        scale = _rounded(maximum(amax.view(f32) / (tensor_scale * float(largest)), _MIN_E4M3), "e4m3")
        byte, inverse = _bits(scale, "e4m3"), 1 / (scale * tensor_scale)
    return select(amax < F32_EXPONENT, byte, _NAN[number.scales]), lambda value: value * inverse


def e2m1_code(value: Value) -> Value:
    return _bits(_rounded(abs(value), "e2m1"), "e2m1") | value.view(u32) >> 31 << 3


def _rounded(size: Value, to: str) -> Value:
    """Round a magnitude to a narrow float, ties to even, by adding and subtracting a large power of two."""
    number, size = NUMBERS[to], minimum(size, float(LARGEST[to]))
    exponent = maximum(size.view(u32) & F32_EXPONENT, E8M0_BIAS + 1 - number.bias << _MANTISSA)
    large = (exponent + (_MANTISSA - number.mantissa << _MANTISSA)).view(f32)
    return size + large - large


def _bits(size: Value, to: str) -> Value:
    """Encode a magnitude that the narrow float holds exactly. Changing the bias lines up the subnormals."""
    number = NUMBERS[to]
    return (size * 2.0 ** (number.bias - E8M0_BIAS)).view(u32) >> _MANTISSA - number.mantissa


def reference_scaling(to: str, amax: Array, tensor_scale: float) -> tuple[Array, Array]:
    """The scales as they are stored, and the f32 factors that bring the values into range."""
    number, common = NUMBERS[to], np.float32(tensor_scale)
    largest, finite = np.float32(LARGEST[number.operand]), np.isfinite(amax)
    amax = np.where(finite, amax, 0)
    if number.scales == "e4m3":
        scales = (amax / (common * largest)).clip(_MIN_E4M3, LARGEST["e4m3"]).astype(e4m3.numpy)
        return np.where(finite, scales, scales.dtype.type("nan")), 1 / (scales.astype(np.float32) * common)
    exponents = np.ceil(np.log2(np.maximum(amax.astype(np.float64) / largest, 2.0**-E8M0_BIAS)))
    stored = np.where(finite, exponents + E8M0_BIAS, _NAN["e8m0"]).astype(np.uint8)
    return stored, np.exp2(-exponents).astype(np.float32)


def reference_e2m1(ratios: Array) -> Array:
    """Round to e2m1 codes, two to a byte, with the first in the low bits."""
    import ml_dtypes  # imported late, since that takes longer than emitting a kernel

    codes = ratios.clip(-LARGEST["e2m1"], LARGEST["e2m1"]).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return pack_nibbles(codes)
