"""The place of a row's largest value, as `numpy.argmax` gives it: the first, and a NaN beats every number."""

import math
import operator
from collections.abc import Sequence
from itertools import zip_longest

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.row_tile import Piece, RowTile
from ptxgen.blocks.team import State, across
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
    key, column = row.rows.reduce(lambda pieces: _summarise(row, pieces), merge_best)
    return from_key(key), column


def merge_best(states: Sequence[State], lanes: int) -> State:
    """A state is a key and a column. The largest key wins, and then the lowest column."""
    best = across([key for key, _ in states], maximum, lanes)
    return best, across([select(key == best, column, _LAST) for key, column in states], minimum, lanes)


def _summarise(row: RowTile, pieces: Sequence[Piece]) -> State:
    """Padding is -inf, and loses a tie by its column."""
    b = row.rows.b
    cells = [(p.offset + i, v) for p in pieces for i, v in enumerate(p.padded(row, -math.inf))]
    values = [value for _, value in cells]
    peak = tree_reduce(values, maximum)
    key, offset = b.var(u32, to_key(peak)), b.var(u32, cells[-1][0])
    for place, value in reversed(cells[:-1]):
        offset.set(place, where=value == peak)
    pairs = zip_longest(values[::2], values[1::2], fillvalue=peak)
    nans = [b.asm("setp.nan.f32", *pair, returns=pred) for pair in pairs]
    with b.when(tree_reduce(nans, operator.or_), "no_nan"):
        key.set(_LAST)
        for place, value in reversed(cells):
            offset.set(place, where=value != value)
    return key, pieces[0].base + offset
