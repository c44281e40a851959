"""The matrix products, and the way from q.k to the base-2 exponent that the softmax takes."""

import math
from collections.abc import Sequence

from ptxgen.blocks.mma import Atom
from ptxgen.ptx import Value, Var, exp2, fma, reciprocal
from ptxgen.registry.attention.parameters import Scoring

LOG2_E = math.log2(math.e)


class Scores:
    """A product's exponent is `capped(product) * scale`. The softmax folds that factor into its own work."""

    def __init__(self, p: Scoring, k_scale: Value | float = 1.0) -> None:
        self._inside_cap = k_scale * (2 * LOG2_E * p.score_scale / p.soft_cap) if p.soft_cap else None
        self.scale = p.soft_cap * LOG2_E if p.soft_cap else k_scale * (p.score_scale * LOG2_E)

    def capped(self, product: Value) -> Value:
        if self._inside_cap is None:
            return product
        # tanh x = 1 - 2 / (1 + e^2x). The `tanh` instruction is too rough to be multiplied by a cap of 50.
        return fma(reciprocal(exp2(product * self._inside_cap) + 1.0), -2.0, 1.0)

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
