"""Reductions over registers and over the lanes of a warp, always in a fixed order."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ptxgen.ptx import Value, select, shuffle, shuffle_xor

Combine: TypeAlias = Callable[[Value, Value], Value]


def tree_reduce(values: Sequence[Value], combine: Combine = operator.add) -> Value:
    """Pairwise, which keeps both the chain of dependent instructions and the rounding error short."""
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    return combine(tree_reduce(values[:middle], combine), tree_reduce(values[middle:], combine))


def warp_reduce(value: Value, combine: Combine = operator.add, lanes: int = 32, stride: int = 1) -> Value:
    """Over each group of `lanes` lanes that are `stride` apart, both powers of two; all get the result.

    The whole warp must take part.
    """
    for step in reversed(range(lanes.bit_length() - 1)):
        value = combine(value, shuffle_xor(value, stride << step))
    return value


def warp_scan(value: Value, lane: Value, combine: Combine = operator.add) -> Value:
    """Over each lane and those below it. The whole warp must take part."""
    for distance in (1, 2, 4, 8, 16):
        value = select(lane >= distance, combine(shuffle(value, (lane - distance) & 31), value), value)
    return value
