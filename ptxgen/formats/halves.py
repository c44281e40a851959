"""Decoding any format's groups to pairs of f16, for the matrix instructions.

A format's scales span more than an f16 does, so the weights are first multiplied by a power of two, which
the kernel takes out of its f32 accumulators again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.vectors import narrow
from ptxgen.dtypes import f16, f16x2, f32, s32, u32
from ptxgen.formats.base import Group, QuantizedFormat
from ptxgen.ptx import Value, fma, maximum, minimum, permute_bytes, reciprocal

_CODE_UNIT = 2.0**-24
"""A code in the low byte of an f16 is a subnormal: the code times this."""

_ROUNDER = 2.0**23
"""Adding this leaves a small number, rounded, in a float's low bits."""
_TOP_EXPONENT = 14
"""Values are scaled so that the largest has this exponent, one below f16's largest."""
_EXPONENT_BITS, _ONE, _MODERATE = 0x7F800000, 127 << 23, 60 << 23


def max_scale(groups: Sequence[Group]) -> Value:
    """The largest scale among the four lanes of a row. An offset counts as a scale of the largest code."""
    sizes = [abs(group.scale) for group in groups]
    sizes += [abs(group.offset) * (1 / 256) for group in groups if group.offset is not None]
    return warp_reduce(tree_reduce(sizes, maximum), maximum, lanes=4)


def powers_of_two(largest: Value) -> tuple[Value, Value]:
    """The power of two that brings `largest` to the top of an f16's range, and its inverse."""
    exponent = maximum(largest.view(u32) & _EXPONENT_BITS, _TOP_EXPONENT + 1 << 23)
    return ((254 + _TOP_EXPONENT << 23) - exponent).view(f32), (exponent - (_TOP_EXPONENT << 23)).view(f32)


class RowScaling:
    """The power of two that brings one row's largest scale to the top of an f16's range.

    With wide scales, that factor or its inverse may not fit in an f32. It is then applied in two steps:
    `_excess` is whatever lies beyond 2^-60 to 2^60, and comes off first and goes back on last. So no
    intermediate overflows or vanishes unless the result does.
    """

    def __init__(self, format: QuantizedFormat, amax: Value) -> None:
        self._zero, self._excess = format.zero, None
        if format.has_wide_scales:
            exponent = amax.view(u32) & _EXPONENT_BITS
            moderate = minimum(maximum(exponent, _ONE - _MODERATE), _ONE + _MODERATE)
            amax, self._excess = moderate.view(f32), exponent - moderate
        self._up, self._down = powers_of_two(amax)

    def decode(self, group: Group) -> Iterator[Value]:
        """The scaled weights, in pairs. Each is emitted when it is asked for."""
        if self._excess is not None:
            inverse = (_ONE - self._excess).view(f32)
            offset = None if group.offset is None else group.offset * inverse
            group = replace(group, scale=group.scale * inverse, offset=offset)
        return _decode_halves(group, self._zero, self._up)

    def ratio_to(self, earlier: "RowScaling") -> Value:
        """The factor that converts accumulators from the scaling `earlier`, of a smaller amax, to this."""
        ratio = self._up * earlier._down
        if self._excess is None or earlier._excess is None:
            return ratio
        return ratio * maximum((_ONE + earlier._excess - self._excess).view(s32), 0).view(f32)

    def unscale(self, acc: Value, x_scale: Value, addend: Value | None = None) -> Value:
        """The true value of an accumulator whose row of x must be multiplied by `x_scale`, plus `addend`."""
        down, excess = self._inverses
        acc, last = (acc * down, x_scale) if excess is None else (acc * down * x_scale, excess)
        return acc * last if addend is None else fma(acc, last, addend)

    @cached_property
    def _inverses(self) -> tuple[Value, Value | None]:
        excess = None if self._excess is None else (_ONE + self._excess).view(f32)
        return self._down * (1 / _CODE_UNIT), excess


def _decode_halves(group: Group, zero: int, up: Value) -> Iterator[Value]:
    """The weights times `up` times `_CODE_UNIT`."""
    pairs = (permute_bytes(word, 0, pick).view(f16x2) for word in group.codes for pick in (0x4140, 0x4342))
    scale = _twice(group.scale * up)
    if group.offset is None:
        offset = scale * (-zero * _CODE_UNIT)  # exact, as zero points are powers of two
        yield from (fma(pair, scale, offset) for pair in pairs)
        return
    # Rounding a whole offset to f16 would swamp the weights near zero, which outliers of x then magnify.
    # So the code nearest to zero is subtracted first, exactly, and only the rest of the offset is rounded.
    share = _clamped_product(group.offset * (1 / 256), -reciprocal(group.scale), zero / 256)
    rounded = fma(share, 256, _ROUNDER)
    rest = _twice(fma(rounded - (_ROUNDER + zero), group.scale, group.offset) * (up * _CODE_UNIT))
    centre = permute_bytes(rounded.view(u32), 0, 0x1010).view(f16x2)
    yield from (fma(pair - centre, scale, rest) for pair in pairs)


def _clamped_product(a: Value, b: Value, addend: float) -> Value:
    """a * b + addend, kept between 0 and 1. NaN gives 0."""
    return a.code.asm("fma.rn.sat.f32", a, b, addend, returns=f32)


def _twice(value: Value) -> Value:
    return narrow([value, value], f16)[0].view(f16x2)
