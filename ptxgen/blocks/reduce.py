"""Reductions over registers and over the lanes of a warp, always in a fixed order."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ptxgen.dtypes import u32
from ptxgen.ptx import Builder, Value, select, shuffle, shuffle_xor
from ptxgen.ptx.functions import WHOLE_WARP

Combine: TypeAlias = Callable[[Value, Value], Value]


def tree_reduce(values: Sequence[Value], combine: Combine = operator.add) -> Value:
    """Reduce pairwise, which keeps the chain of dependent instructions short and the rounding error small."""
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    return combine(tree_reduce(values[:middle], combine), tree_reduce(values[middle:], combine))


def warp_reduce(value: Value, combine: Combine = operator.add, lanes: int = 32, stride: int = 1) -> Value:
    """Reduce over each group of `lanes` lanes that are `stride` apart. Every lane gets the result.

    Both numbers are powers of two. The whole warp must take part.
    """
    for step in reversed(range(lanes.bit_length() - 1)):
        value = combine(value, shuffle_xor(value, stride << step))
    return value


def warp_scan(value: Value, lane: Value, combine: Combine = operator.add, stride: int = 1) -> Value:
    """An inclusive prefix scan over the lanes that are `stride` apart. The whole warp must take part."""
    for distance in (1, 2, 4, 8, 16)[stride.bit_length() - 1 :]:
        value = select(lane >= distance, combine(shuffle(value, (lane - distance) & 31), value), value)
    return value


def count_lanes(b: Builder, condition: Value) -> tuple[Value, Value]:
    """Count the lanes below this one where a condition holds, and all such. The whole warp must take part."""
    lanes = b.asm("vote.sync.ballot.b32", condition, WHOLE_WARP, returns=u32)
    lower = lanes & b.special("lanemask_lt")
    return b.asm("popc.b32", lower, returns=u32), b.asm("popc.b32", lanes, returns=u32)
