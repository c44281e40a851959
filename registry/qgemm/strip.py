"""Sixteen rows of weights in one warp's registers, and their sums with some rows of x.

The weights are the matrix instruction's `a`, for `mma` and `wgmma` alike, so the sums come out transposed.
Each row is scaled by the power of two that suits its largest scale so far. As in an online softmax, the sums
are rescaled when a larger one turns up.
"""

from collections.abc import Sequence
from itertools import chain

from ptxgen.dtypes import f32, pred
from ptxgen.formats import Group, QuantizedFormat
from ptxgen.formats.halves import RowScaling, peak_scale
from ptxgen.ptx import Builder, Value, maximum
from ptxgen.ptx.functions import WHOLE_WARP


class Strip:
    def __init__(self, b: Builder, format: QuantizedFormat, width: int) -> None:
        """`width` counts the rows of x."""
        self.b, self.format = b, format
        self.sums = [b.var(f32, 0) for _ in range(width // 2)]
        """For each eight rows of x: two in the lane's upper row of weights, then two in its lower one."""
        self._peaks = [b.var(f32, 0) for _ in range(2)]

    def take(self, upper: Sequence[Group], lower: Sequence[Group]) -> None:
        """Turn to a new step. `rescale` must follow before it is multiplied."""
        self._ratios, self._pairs = [], []
        for groups, peak in zip((upper, lower), self._peaks, strict=True):
            so_far = RowScaling(self.format, peak)
            peak.set(maximum(peak, peak_scale(groups)))
            scaling = RowScaling(self.format, peak)
            self._ratios.append(scaling.ratio_to(so_far))
            self._pairs.append(chain(*map(scaling.decode, groups)))

    def rescale(self) -> None:
        """No multiply may be under way."""
        upper, lower = self._ratios
        changed = self.b.asm("vote.sync.any.pred", upper * lower != 1, WHOLE_WARP, returns=pred)
        with self.b.when(changed, "same_scale"):
            for i, total in enumerate(self.sums):
                total *= self._ratios[i // 2 % 2]

    def decode(self) -> list[Value]:
        """The `a` of the next 16 columns."""
        return [next(pairs) for _ in range(2) for pairs in self._pairs]

    def unscaled(self, x_scales: Sequence[Sequence[Value]]) -> list[Value]:
        """The true sums."""
        rows = [RowScaling(self.format, peak) for peak in self._peaks]
        return [rows[i // 2 % 2].unscale(acc, x_scales[i // 4][i % 2]) for i, acc in enumerate(self.sums)]
