"""From q.k to the base-2 exponent that the softmax takes: the scale and the soft cap."""

import math
from collections.abc import Sequence
from functools import reduce

from ptxgen.dtypes import f32
from ptxgen.epilogue.lowering import TANH_SERIES, TANH_SERIES_REACH
from ptxgen.ptx import Value, exp2, fma, reciprocal, select
from ptxgen.registry.attention.parameters import Scoring

LOG2_E = math.log2(math.e)

_LARGEST_QUICK_CAP = 64
"""The quick tanh has an absolute error of about 1e-7, which the cap multiplies.
It serves 16-bit results up to this cap; Gemma 2's is 50."""


class Scores:
    """The exponent of a product q.k is `capped(product) * scale`.

    The two are kept apart because the online softmax can apply `scale` for free, in the FMA that subtracts
    the row max.
    """

    def __init__(self, p: Scoring, k_scale: Value | float = 1.0) -> None:
        self._is_quick = p.soft_cap <= _LARGEST_QUICK_CAP and p.dtype != f32
        self._inside_cap = k_scale * (2 * LOG2_E * p.score_scale / p.soft_cap) if p.soft_cap else None
        self.scale = p.soft_cap * LOG2_E if p.soft_cap else k_scale * (p.score_scale * LOG2_E)
        # The softmax subtracts the rounded row max from unrounded exponents. Where these are huge, that
        # rounding error alone overflows a weight, so a scale that enlarges them is applied here instead.
        self._early_scale = None
        if p.score_scale > 1 and not p.soft_cap:
            self._early_scale, self.scale = self.scale, 1.0

    def capped(self, product: Value) -> Value:
        if self._inside_cap is None:
            return product if self._early_scale is None else product * self._early_scale
        # tanh x = 1 - 2 / (1 + e^2x). The `tanh` instruction is too rough to be multiplied by a cap of 50.
        exponent = product * self._inside_cap
        tanh = fma(reciprocal(exp2(exponent) + 1.0), -2.0, 1.0)
        if self._is_quick:
            return tanh
        # That difference cancels near 0, where a large cap puts every score. The series does not.
        x = exponent * (1 / (2 * LOG2_E))
        square, (highest, *rest) = x * x, TANH_SERIES
        series = reduce(lambda acc, term: fma(acc, square, term), rest, x.code.value(highest, f32))
        return select(abs(x) < TANH_SERIES_REACH, x * series, tanh)

    def exponent(self, product: Value) -> Value:
        return self.capped(product) * self.scale


def dot(left: Sequence[Value], right: Sequence[Value], acc: Value | None = None) -> Value:
    """A dot product by FMAs, added to `acc` if there is one."""
    for x, y in zip(left, right, strict=True):
        acc = x * y if acc is None else fma(x, y, acc)
    assert acc is not None
    return acc
