"""Online softmax, over scores that arrive a tile at a time, and the merge of such partial results.

For each tile of scores s, with the names of the FlashAttention papers:

    m' = max(m, max(s))         correction = 2^(m - m')         p = 2^(s - m')
    l = l * correction + sum(p)                                 o = o * correction + p @ v

The result is o / l. Here m is `row_max`, l is `row_sum` and o is `acc`. All are f32, and scores are in base 2
once they are multiplied by the softmax's `scale`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.register_tile import ColumnValues, RegisterTile, RowValues
from ptxgen.dtypes import f32, pred
from ptxgen.ptx import Builder, Operand, Value, Var, exp2, fma, log2, maximum, minimum, reciprocal, select
from ptxgen.ptx.functions import WHOLE_WARP

EMPTY_MAX = -3e38
"""The row max before any score. It is finite, so that a tile of nothing but -inf makes no NaN."""
RESCALE_THRESHOLD = 8.0
"""How far a score may exceed a lazy softmax's row max. Weights then reach 2^8, which f16 holds easily."""


class Partial(NamedTuple):
    """A row's result over some of its keys, not yet divided by the sum of the weights."""

    row_max: Value
    row_sum: Value
    acc: Sequence[Value]

    @staticmethod
    def empty(b: Builder, columns: int) -> "Partial":
        """The result of no keys, in variables that `set` can change."""
        return Partial(b.var(f32, EMPTY_MAX), b.var(f32, 0.0), [b.var(f32, 0.0) for _ in range(columns)])

    @property
    def registers(self) -> list[Value]:
        return [self.row_max, self.row_sum, *self.acc]

    def set(self, other: "Partial") -> None:
        for variable, value in zip(self.registers, other.registers, strict=True):
            assert isinstance(variable, Var), "only a partial result from `empty` can be changed in place"
            variable.set(value)

    def normalised(self, factor: Operand = 1.0) -> list[Value]:
        """acc / row_sum, times `factor`. It is zero for a row that had no score."""
        inverse = select(self.row_sum == 0.0, 0.0, reciprocal(self.row_sum))
        if not isinstance(factor, float) or factor != 1.0:
            inverse = inverse * factor
        return [value * inverse for value in self.acc]

    def log_sum_exp(self) -> Value:
        """The row's LSE, in base e. It is -inf for a row that had no score."""
        return (self.row_max + log2(self.row_sum)) * math.log(2)


def merge(partials: Sequence[Partial]) -> Partial:
    """Combine one row's results over disjoint keys. They are always added in the order given."""
    row_max = tree_reduce([partial.row_max for partial in partials], maximum)
    corrections = [exp2(partial.row_max - row_max) for partial in partials]

    def rescaled_sum(values: Sequence[Value]) -> Value:
        result = values[0] * corrections[0]
        for value, correction in zip(values[1:], corrections[1:], strict=True):
            result = fma(value, correction, result)
        return result

    row_sum = rescaled_sum([partial.row_sum for partial in partials])
    columns = zip(*(partial.acc for partial in partials), strict=True)
    return Partial(row_max, row_sum, [rescaled_sum(column) for column in columns])


class OnlineSoftmax:
    """The running max and sum of each of a thread's `rows`, for scores in any layout.

    For each tile, call `update_max`, multiply the row's accumulators by the correction, and add the values
    times the `weights`. A row is spread over `lanes` lanes that are `stride` apart. `scale` is positive.

    With `lazy`, a row's max stays where it is until a score exceeds it by `RESCALE_THRESHOLD`. Most
    corrections are then exactly 1, and `rescale` skips them.
    """

    def __init__(
        self,
        b: Builder,
        rows: Sequence[int],
        scale: Operand = 1.0,
        lanes: int = 1,
        stride: int = 1,
        lazy: bool = False,
    ) -> None:
        self.scale, self.lanes, self.stride, self.lazy = scale, lanes, stride, lazy
        self.row_max = {row: b.var(f32, EMPTY_MAX) for row in rows}
        self.row_sum = {row: b.var(f32, 0.0) for row in rows}
        """Each thread sums only its own weights. The lanes of a row add theirs up once, in `partial`."""

    def update_max(self, row: int, scores: Sequence[Value]) -> Value:
        """Take in a tile's scores, and give the row's correction. The whole warp must take part."""
        old_max = self.row_max[row]
        tile_max = warp_reduce(tree_reduce(scores, maximum), maximum, self.lanes, self.stride) * self.scale
        if self.lazy:
            new_max = select(tile_max > old_max + RESCALE_THRESHOLD, tile_max, old_max)
        else:
            new_max = maximum(tile_max, old_max)
        correction = exp2(old_max - new_max)
        old_max.set(new_max)
        self.row_sum[row] *= correction
        return correction

    def weights(self, row: int, scores: Sequence[Value]) -> list[Value]:
        """2^(score - max) of the scores that `update_max` just saw. They are added to the row's sum."""
        minus_max = -self.row_max[row]
        weights = [exp2(fma(score, self.scale, minus_max)) for score in scores]
        self.row_sum[row] += tree_reduce(weights)
        return weights

    def partial(self, row: int, acc: Sequence[Value]) -> Partial:
        """The row's result so far. The whole warp must take part."""
        row_sum = warp_reduce(self.row_sum[row], lanes=self.lanes, stride=self.stride)
        return Partial(self.row_max[row], row_sum, acc)


class RowSoftmax:
    """A lazy `OnlineSoftmax` along the rows of register tiles, for s = q @ k.T and acc = p @ v."""

    def __init__(self, b: Builder, rows: int, scale: Operand = 1.0) -> None:
        self._rows = OnlineSoftmax(b, range(0, rows, 8), scale, lanes=4, lazy=True)

    @property
    def state(self) -> list[Var]:
        """All that this thread keeps from tile to tile."""
        return [*self._rows.row_max.values(), *self._rows.row_sum.values()]

    def update_max(self, s: RegisterTile) -> RowValues:
        return RowValues({row: self._rows.update_max(row, s.row(row)) for row in s.rows})

    def weights(self, s: RegisterTile) -> RegisterTile:
        return s.map_rows(self._rows.weights)

    def partial(self, row: int, acc: RegisterTile) -> Partial:
        return self._rows.partial(row, acc.row(row))


class ColumnSoftmax:
    """An `OnlineSoftmax` down the 8 columns of register tiles, for s = k @ q.T and acc = v.T @ p."""

    def __init__(self, b: Builder) -> None:
        self._columns = OnlineSoftmax(b, (0, 1), lanes=8, stride=4)

    def update_max(self, s: RegisterTile) -> ColumnValues:
        return ColumnValues(
            {column: self._columns.update_max(column, s.column(column)) for column in s.columns}
        )

    def weights(self, s: RegisterTile) -> RegisterTile:
        return s.map_columns(self._columns.weights)

    def partial(self, column: int, acc: RegisterTile) -> Partial:
        return self._columns.partial(column, acc.column(column))


def rescale(b: Builder, acc: RegisterTile, corrections: RowValues) -> None:
    """Multiply a lazy softmax's accumulators by their corrections, in a branch that most warps skip."""
    changes = tree_reduce(list(corrections.values()), minimum) < 1.0
    with b.when(b.asm("vote.sync.any.pred", changes, WHOLE_WARP, returns=pred), "unchanged"):
        acc *= corrections
