"""The column of a row's max, as `numpy.argmax` gives it: the first wins a tie, and NaN beats any number."""

import math
import operator
from collections.abc import Sequence
from itertools import zip_longest

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.reduction_group import State, reduce_lanes
from ptxgen.blocks.row_tile import RowTile, RowVector
from ptxgen.dtypes import f32, pred, s32, u32
from ptxgen.ptx import Value, maximum, minimum, select

_SIGN = 0x80000000
_LAST = 0xFFFFFFFF


def to_key(value: Value) -> Value:
    """An unsigned integer that sorts as the f32 does, with -0 as +0."""
    bits = (value + 0.0).view(s32)
    return bits.view(u32) ^ ((bits >> 31).view(u32) | _SIGN)


def from_key(key: Value) -> Value:
    return (key ^ select(key >= _SIGN, _SIGN, _LAST)).view(f32)


def argmax(row: RowTile) -> tuple[Value, Value]:
    """The largest value and its column."""
    key, column = row.rows.reduce(lambda vectors: _summarise(row, vectors), merge_best)
    return from_key(key), column


def merge_best(states: Sequence[State], lanes: int) -> State:
    """A state is a key and a column. The largest key wins, and then the lowest column."""
    best = reduce_lanes([key for key, _ in states], maximum, lanes)
    return best, reduce_lanes([select(key == best, column, _LAST) for key, column in states], minimum, lanes)


def _summarise(row: RowTile, vectors: Sequence[RowVector]) -> State:
    """This thread's best key and column. Padding is -inf and has the highest columns, so it loses ties."""
    b = row.rows.b
    elements = [(p.offset + i, v) for p in vectors for i, v in enumerate(p.padded(row, -math.inf))]
    values = [value for _, value in elements]
    local_max = tree_reduce(values, maximum)
    key, offset = b.var(u32, to_key(local_max)), b.var(u32, elements[-1][0])
    for position, value in reversed(elements[:-1]):
        offset.set(position, where=value == local_max)
    pairs = zip_longest(values[::2], values[1::2], fillvalue=local_max)
    nans = [b.asm("setp.nan.f32", *pair, returns=pred) for pair in pairs]
    with b.when(tree_reduce(nans, operator.or_), "no_nan"):
        key.set(_LAST)
        for position, value in reversed(elements):
            offset.set(position, where=value != value)
    return key, vectors[0].base + offset
