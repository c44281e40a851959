"""Softmax over scores that arrive a tile at a time, and the merging of such partial results.

Everything is f32 and in base 2: a weight is 2^(score * scale - peak).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.dtypes import f32, pred
from ptxgen.ptx import Builder, Operand, Value, Var, exp2, fma, log2, maximum, minimum, reciprocal, select
from ptxgen.ptx.functions import WHOLE_WARP

NO_PEAK = -3e38
"""The peak before any score. It is finite, so that a tile of nothing but -inf makes no NaN."""
SLACK = 8.0
"""A lazy softmax's weights reach 2^8, which f16 holds easily."""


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

    For each tile: `raise_peak`, multiply the row's sums by the correction, and add what `weigh` weighs.
    A row is spread over `lanes` lanes that are `stride` apart. `scale` is positive.

    With `lazy`, a peak stays where it is until a score passes it by `SLACK`. Most corrections are then
    exactly 1, and `needs_correcting` tells when to skip them.
    """

    def __init__(
        self, b: Builder, rows: int, scale: Operand = 1.0, lanes: int = 1, stride: int = 1, lazy: bool = False
    ) -> None:
        self.scale, self.lanes, self.stride, self.lazy = scale, lanes, stride, lazy
        self.peaks = [b.var(f32, NO_PEAK) for _ in range(rows)]
        self.totals = [b.var(f32, 0.0) for _ in range(rows)]
        """Each thread's own share, which is added up only at the end."""

    def raise_peak(self, row: int, scores: Sequence[Value]) -> Value:
        """Gives the correction of the row's sums. The whole warp must take part."""
        peak = self.peaks[row]
        highest = warp_reduce(tree_reduce(scores, maximum), maximum, self.lanes, self.stride) * self.scale
        raised = select(highest > peak + SLACK, highest, peak) if self.lazy else maximum(highest, peak)
        correction = exp2(peak - raised)
        peak.set(raised)
        self.totals[row] *= correction
        return correction

    def weigh(self, row: int, scores: Sequence[Value]) -> list[Value]:
        """The weights of the scores that `raise_peak` just saw. That of -inf is 0."""
        below = -self.peaks[row]
        weights = [exp2(fma(score, self.scale, below)) for score in scores]
        self.totals[row] += tree_reduce(weights)
        return weights

    def partial(self, row: int, sums: Sequence[Value]) -> Partial:
        """The row's result so far. The whole warp must take part."""
        total = warp_reduce(self.totals[row], lanes=self.lanes, stride=self.stride)
        return Partial(self.peaks[row], total, sums)


def needs_correcting(corrections: Sequence[Value]) -> Value:
    """Whether any thread of the warp has a correction other than 1."""
    mine = tree_reduce(corrections, minimum) < 1.0
    return mine.code.asm("vote.sync.any.pred", mine, WHOLE_WARP, returns=pred)


def correct(rows: Sequence[Sequence[Var]], corrections: Sequence[Value]) -> None:
    for sums, correction in zip(rows, corrections, strict=True):
        for register in sums:
            register *= correction
