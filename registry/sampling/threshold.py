"""Finding where a row's k largest elements end, by counting those that reach one trial after another.

The search gallops down from the row max and then bisects, so it spends no steps on the sign and the exponent.
Its trials are round numbers, and it counts both what reaches a trial and what exceeds it. So it stops as
soon as it meets a tie among values of few bits, which logits from bf16 are full of.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.reduction_group import State, merge_each
from ptxgen.blocks.row_tile import RowTile
from ptxgen.dtypes import f32, pred, s32, s64, u32
from ptxgen.ptx import Builder, Operand, Value, maximum, select

_FIRST_STEP = 1 << 22
"""The search's first step, in ordinals: half of the floats that share an exponent."""
_SIGN = -(1 << 31)


def to_ordinal(value: Value) -> Value:
    """Map an f32 to an s32 of the same order and trailing zeros. -0 equals +0, and NaN is the largest."""
    bits = (value + 0.0).view(s32)  # an addition gives every NaN the bits 0x7FFFFFFF
    return select(bits < 0, _SIGN - bits, bits)


def from_ordinal(ordinal: Value) -> Value:
    return select(ordinal < 0, _SIGN - ordinal, ordinal).view(f32)


class Threshold(NamedTuple):
    ordinal: Value
    reaching: Value
    exceeding: Value
    """How many of the row's elements are at least that, and how many are larger."""


def find_threshold(
    row: RowTile,
    counts: tuple[Operand, Operand],
    ordinals: tuple[Value, Value],
    padding: float,
    decode: Callable[[Value], Value] = lambda ordinal: ordinal,
) -> Threshold:
    """Find a threshold that at least `counts[0]` elements reach, and at most `counts[1]` exceed.

    `ordinals` bound the search: the lowest threshold allowed, which is taken even if too few elements reach
    it, and the row max. `decode` turns an ordinal into a value like those of `row`. `padding` must be below
    every threshold.
    """
    b, (min_count, max_count), (lowest, row_max) = row.rows.b, counts, ordinals
    step, is_bracketed = b.var(s64, _FIRST_STEP), b.var(pred, False)
    too_high = b.var(s64, (row_max.to(s64) & -_FIRST_STEP) + _FIRST_STEP)
    found = Threshold(ordinal := b.var(s32, 0), reaching := b.var(u32, 0), exceeding := b.var(u32, 0))
    with b.loop("search") as leave:
        trial = too_high - step
        ordinal.set(maximum(trial, lowest.to(s64)).to(s32))
        bound = decode(ordinal)
        both = row.reduce(lambda values: _count(b, values, bound), merge_each(operator.add), padding)
        reaching.set(both[0])
        exceeding.set(both[1])
        is_enough = (reaching >= min_count) | (ordinal == lowest)
        leave(is_enough & (exceeding <= max_count))
        too_high.set(trial, where=~is_enough)
        is_bracketed |= is_enough
        step.set(select(is_bracketed, step >> 1, step << 1))
    return found


def _count(b: Builder, values: list[Value], bound: Value) -> State:
    reaching, exceeding = b.var(u32, 0), b.var(u32, 0)
    with b.when(tree_reduce(values, maximum) >= bound, "all_below"):
        for count, compare in ((reaching, operator.ge), (exceeding, operator.gt)):
            count.set(tree_reduce([compare(value, bound).to(f32) for value in values]).to(u32))
    return reaching, exceeding
