"""Softmax over scores that arrive a tile at a time, and the merging of such partial results.

Everything is f32 and in base 2: a weight is 2^(score * scale - peak).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.dtypes import f32
from ptxgen.ptx import Builder, Operand, Value, exp2, fma, log2, maximum, reciprocal, select

NO_PEAK = -3e38
"""The peak before any score. It is finite, so that a tile of nothing but -inf makes no NaN."""


class Partial(NamedTuple):
    """A weighted sum over some of a row's scores, not yet divided by the weights' total."""

    peak: Value
    total: Value
    sums: Sequence[Value]

    def mean(self, factor: Operand = 1.0) -> list[Value]:
        """The softmax-weighted mean, times `factor`. It is zero for a row that had no score."""
        inverse = select(self.total == 0.0, 0.0, reciprocal(self.total))
        if not isinstance(factor, float) or factor != 1.0:
            inverse = inverse * factor
        return [value * inverse for value in self.sums]

    def log_sum_exp(self) -> Value:
        """In base e. It is -inf for a row that had no score."""
        return (self.peak + log2(self.total)) * math.log(2)


def merge(parts: Sequence[Partial]) -> Partial:
    """Always in the order given."""
    peak = tree_reduce([part.peak for part in parts], maximum)
    factors = [exp2(part.peak - peak) for part in parts]

    def weighted(values: Sequence[Value]) -> Value:
        result = values[0] * factors[0]
        for value, factor in zip(values[1:], factors[1:], strict=True):
            result = fma(value, factor, result)
        return result

    columns = zip(*(part.sums for part in parts), strict=True)
    return Partial(peak, weighted([part.total for part in parts]), [weighted(column) for column in columns])


class OnlineSoftmax:
    """The running state of the `rows` rows that a thread has a share in.

    A row is spread over `lanes` lanes that are `stride` apart. With `slack`, a row's peak stays where it is
    until a score passes it by that much, so that weights reach 2^slack and most corrections are exactly 1.
    """

    def __init__(self, b: Builder, rows: int, lanes: int = 1, stride: int = 1, slack: float = 0.0) -> None:
        self.lanes, self.stride, self.slack = lanes, stride, slack
        self.peaks = [b.var(f32, NO_PEAK) for _ in range(rows)]
        self.totals = [b.var(f32, 0.0) for _ in range(rows)]
        """Each thread's own share, which is added up only at the end."""

    def update(self, row: int, scores: Sequence[Value], scale: Operand = 1.0) -> tuple[list[Value], Value]:
        """The weights of these scores, and the correction that the row's sums so far must be multiplied by.

        `scale` is positive. A score of -inf gets the weight 0.
        """
        peak, total = self.peaks[row], self.totals[row]
        highest = warp_reduce(tree_reduce(scores, maximum), maximum, self.lanes, self.stride) * scale
        new_peak = (
            select(highest > peak + self.slack, highest, peak) if self.slack else maximum(highest, peak)
        )
        correction, below = exp2(peak - new_peak), -new_peak
        weights = [exp2(fma(score, scale, below)) for score in scores]
        total.set(fma(total, correction, tree_reduce(weights)))
        peak.set(new_peak)
        return weights, correction

    def partial(self, row: int, sums: Sequence[Value]) -> Partial:
        """The row's result so far. The whole warp must take part."""
        total = warp_reduce(self.totals[row], lanes=self.lanes, stride=self.stride)
        return Partial(self.peaks[row], total, sums)
