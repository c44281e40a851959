"""Dynamic quantisation of activations: a scale for each row, or for each group of a row, and the codes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxgen import options
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.reduction_group import merge_each
from ptxgen.blocks.row_tile import RowLaunch, RowSchedule, RowTile
from ptxgen.dtypes import Array, f32, s32, u8, u16, u32
from ptxgen.epilogue.elements import store
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer, Value, fma, maximum, minimum, select
from ptxgen.registry.common.row_axes import RowAxes
from ptxgen.registry.common.row_options import MAX_ROW_LENGTH, Buffers, ElementsPerThread, RowOptions
from ptxgen.registry.quantize.numbers import LARGEST, NUMBERS
from ptxgen.variant import Family

CODE_TYPES = ("e4m3", "e5m2", "int8", "int4")

_PER_THREAD = ElementsPerThread(small_m=8, large_m=32, limit=32)
_LANES_PER_GROUP = 8
"""With fewer, a warp's accesses to small groups would cover only parts of their cache lines."""
_TINY = 2.0**-64
"""Below this, a scale's reciprocal could overflow, or a remainder underflow."""
_EXPONENT = 0x7F800000
_F16_POWER = 2.0**-14
"""An amax whose exponent is 0 gets this scale, which brings it just under the top of f16's range."""


@dataclass(frozen=True)
class Quantize(RowOptions):
    k: int = options.count(4096, "The elements in a row.", at_most=MAX_ROW_LENGTH)
    to: str = options.choice(
        "int8", "The type of the codes. int4 comes two a byte; f16 gets a power of two.", [*CODE_TYPES, "f16"]
    )
    group: int = options.count(0, "The elements that share a scale; 0 for a whole row.", 0, MAX_ROW_LENGTH)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.to == "int4" and (self.k % 2 or self.length % 2):
            raise UsageError("int4 codes come two a byte, so a row and a group must have even lengths.")

    @property
    def length(self) -> int:
        """The length of a group. The last of a row may be shorter."""
        return min(self.group or self.k, self.k)

    @property
    def groups(self) -> int:
        return -(-self.k // self.length)

    @property
    def per_element(self) -> int:
        """How many codes one element of the buffer holds."""
        return 2 if self.to == "int4" else 1

    def width(self, length: int) -> int:
        """An access stays within one group, and gives whole bytes of codes."""
        return max(super().width(math.gcd(self.k, self.length)), self.per_element)


def quantize(b: Builder, p: Quantize) -> None:
    axes = RowAxes(b, p.row_axes, at_most=options.LARGEST_COUNT // p.groups)
    x, stored = Buffers(b, p, p.k, axes).input("x"), NUMBERS[p.to].stored
    row_codes, align = p.k // p.per_element, p.width(p.k) * stored.bytes // p.per_element
    codes = b.output("codes", stored, (*axes.shape, row_codes), align=align)
    scales = b.output("scales", f32, (*axes.shape, p.groups))

    def length_of(group: Value) -> Value:
        return minimum(p.k - group % p.groups * p.length, p.length)

    # To `RowLaunch`, each group is a row of its own.
    rows = RowLaunch(b, _schedule(b, p), axes.count * p.groups, length_of if p.k % p.length else None)
    row, group = rows.index // p.groups, rows.index % p.groups

    b.comment("Load the group")
    values = rows.load(x[axes.index(row)] + group * p.length, in_order=p.small_m)

    b.comment("Find its amax")
    amax = _amax(values)
    if p.to == "f16":
        scale = maximum((amax.view(u32) & _EXPONENT).view(f32) * _F16_POWER, 2.0**-126)
        inverse = 1 / scale
        ratios = values.map(lambda v: v * inverse)
    else:
        scale = amax / LARGEST[p.to]
        ratios = _divide(values, select(scale == 0, 1.0, scale))
    (scales + rows.index).store(scale, rows.leader)

    b.comment("Round and store")
    first = codes.cast(stored, (axes.count, row_codes))[row] + group * (p.length // p.per_element)
    for vectors in rows.spans("store"):
        for vector in vectors:
            if p.to == "int4":
                pairs = first + (vector.base >> 1).multiple_of(align) + vector.offset // 2
                _store_int4(pairs, vector.values(ratios), vector.inside)
            else:
                store(vector.of(first), vector.values(ratios), vector.inside)


def _schedule(b: Builder, p: Quantize) -> RowSchedule:
    lanes = min(_LANES_PER_GROUP, 1 << (p.length // p.width(p.k)).bit_length() - 1)
    schedule = p.schedule(b, p.length, _PER_THREAD, min_threads=1 if p.threads else lanes)
    if p.k % p.length and schedule.span < p.length:
        raise UsageError(f"a group as long as {p.length} must divide the row's {p.k} elements.")
    return schedule


def _amax(x: RowTile) -> Value:
    """As integers, magnitudes keep their order and a NaN is the largest, so it reaches the scale."""

    def summarise(values: list[Value]) -> list[Value]:
        return [tree_reduce([value.view(u32) & 0x7FFFFFFF for value in values], maximum)]

    return x.reduce(summarise, merge_each(maximum))[0].view(f32)


def _divide(x: RowTile, scale: Value) -> RowTile:
    """One reciprocal serves the group. Markstein's correction makes it round as a division does."""
    boost = select(scale < _TINY, 1 / _TINY, 1.0)
    divisor = scale * boost
    inverse = 1 / divisor

    def divide(value: Value) -> Value:
        dividend = value * boost
        estimate = dividend * inverse
        return fma(-fma(estimate, divisor, -dividend), inverse, estimate)

    return x.map(divide)


def _store_int4(pointer: Pointer, values: Sequence[Value], where: Value | None) -> None:
    """Two, four or eight values, the first in the lowest bits."""
    fields = [minimum(maximum(value, -8.0), 7.0).to(s32).view(u32) & 15 for value in values]
    word = tree_reduce([field << 4 * i for i, field in enumerate(fields)], lambda low, high: low | high)
    pointer.cast({2: u8, 4: u16, 8: u32}[len(values)]).store(word, where)


def reference(p: Quantize, x: Array, **strides: int) -> dict[str, Array]:
    """This computes in f32, as the kernel does, so that the two agree in every bit."""
    x, dtype = x.astype(np.float32), NUMBERS[p.to].stored.numpy
    amax = np.maximum.reduceat(np.abs(x), range(0, p.k, p.length), axis=-1)
    if p.to == "f16":
        scales = np.maximum((amax.view(np.uint32) & _EXPONENT).view(np.float32) * _F16_POWER, 2.0**-126)
    else:
        scales = amax / np.float32(LARGEST[p.to])
    ratios = x / np.where(scales == 0, np.float32(1), scales)[..., np.arange(p.k) // p.length]
    if NUMBERS[p.to].mantissa:
        return {"codes": ratios.clip(-LARGEST[p.to], LARGEST[p.to]).astype(dtype), "scales": scales}
    codes = np.rint(ratios).clip(-LARGEST[p.to] - 1, LARGEST[p.to]).astype(np.int8)
    if p.to == "int4":
        codes = codes.view(np.uint8)[..., ::2] & 15 | codes.view(np.uint8)[..., 1::2] << 4
    return {"codes": codes, "scales": scales}


def _sample(p: Quantize, rng: "np.random.Generator") -> dict[str, Any]:
    return dict(p.sample_sizes)


QUANTIZE = Family(Quantize, quantize, reference, _sample, limit=lambda p: 0.0)
