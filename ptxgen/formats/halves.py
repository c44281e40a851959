"""Decoding any format's groups to pairs of f16, for the matrix instructions.

A format's scales span more than an f16 does, so the weights are first multiplied by a power of two, which
the kernel takes out of its f32 sums again.
"""

from collections.abc import Iterator, Sequence

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.vectors import narrow
from ptxgen.dtypes import f16, f16x2, f32, u32
from ptxgen.formats.base import Group
from ptxgen.ptx import Value, fma, maximum, permute_bytes, reciprocal

CODE_UNIT = 2.0**-24
"""A code in the low byte of an f16 is a subnormal: the code times this."""

_ROUNDER = 2.0**23
"""Adding this leaves a small number, rounded, in a float's low bits."""
_TOP_EXPONENT = 14
"""Values are scaled so that the largest has this exponent, one short of the f16's last."""


def peak_scale(groups: Sequence[Group]) -> Value:
    """The largest scale among the four lanes of a row. An offset counts as a scale of the largest code."""
    sizes = [abs(group.scale) for group in groups]
    sizes += [abs(group.offset) * (1 / 256) for group in groups if group.offset is not None]
    return warp_reduce(tree_reduce(sizes, maximum), maximum, lanes=4)


def powers_of_two(largest: Value) -> tuple[Value, Value]:
    """The one that brings `largest` to the top of an f16's range, and its inverse."""
    exponent = maximum(largest.view(u32) & 0x7F800000, _TOP_EXPONENT + 1 << 23)
    return ((254 + _TOP_EXPONENT << 23) - exponent).view(f32), (exponent - (_TOP_EXPONENT << 23)).view(f32)


def decode_halves(group: Group, zero: int, up: Value) -> Iterator[Value]:
    """The weights times `up` times `CODE_UNIT`, in pairs. Each is emitted when it is asked for."""
    pairs = (permute_bytes(word, 0, pick).view(f16x2) for word in group.codes for pick in (0x4140, 0x4342))
    scale = _twice(group.scale * up)
    if group.offset is None:
        offset = scale * (-zero * CODE_UNIT)  # exact, as zero points are powers of two
        yield from (fma(pair, scale, offset) for pair in pairs)
        return
    # Rounding a whole offset to f16 would swamp the weights near zero, which outliers of x then magnify.
    # So the code nearest to zero is subtracted first, exactly, and only the rest of the offset is rounded.
    share = _clamped_product(group.offset * (1 / 256), -reciprocal(group.scale), zero / 256)
    rounded = fma(share, 256, _ROUNDER)
    rest = _twice(fma(rounded - (_ROUNDER + zero), group.scale, group.offset) * (up * CODE_UNIT))
    centre = permute_bytes(rounded.view(u32), 0, 0x1010).view(f16x2)
    yield from (fma(pair - centre, scale, rest) for pair in pairs)


def _clamped_product(a: Value, b: Value, addend: float) -> Value:
    """a * b + addend, kept between 0 and 1. NaN gives 0."""
    return a.code.asm("fma.rn.sat.f32", a, b, addend, returns=f32)


def _twice(value: Value) -> Value:
    return narrow([value, value], f16)[0].view(f16x2)
