"""The matrix products, and the way from q.k to the base-2 exponent that the softmax takes."""

import math
from collections.abc import Sequence
from functools import reduce

from ptxgen.blocks.mma import Atom
from ptxgen.dtypes import f32
from ptxgen.epilogue.lowering import TANH_SERIES, TANH_SERIES_REACH
from ptxgen.ptx import Value, Var, exp2, fma, reciprocal, select
from ptxgen.registry.attention.parameters import Scoring

LOG2_E = math.log2(math.e)

_LARGEST_QUICK_CAP = 64
"""The quick tanh has an absolute error of about 1e-7, which the cap multiplies.
It serves 16-bit results up to this cap; Gemma 2's is 50."""


class Scores:
    """A product's exponent is `capped(product) * scale`. The softmax folds that factor into its own work."""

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
        series = reduce(lambda total, term: fma(total, square, term), rest, x.code.value(highest, f32))
        return select(abs(x) < TANH_SERIES_REACH, x * series, tanh)

    def exponent(self, product: Value) -> Value:
        return self.capped(product) * self.scale


def accumulate(atom: Atom, sums: Sequence[Var], a: Sequence[Value], b: Sequence[Value]) -> None:
    """sums += a . b for fragments 16 deep, which take two instructions on sm_75."""
    for step in range(16 // atom.k):
        atom.accumulate(
            sums,
            a[step * atom.a_registers :][: atom.a_registers],
            b[step * atom.b_registers :][: atom.b_registers],
        )


def dot(left: Sequence[Value], right: Sequence[Value], total: Value | None = None) -> Value:
    """On CUDA cores, added to `total` if there is one."""
    for x, y in zip(left, right, strict=True):
        total = x * y if total is None else fma(x, y, total)
    assert total is not None
    return total
