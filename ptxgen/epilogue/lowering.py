"""Rewriting a graph into steps of about one instruction each.

The steps are terms too, so whatever two formulas have in common is computed once.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from ptxgen.epilogue.functions import clamp, maximum, select
from ptxgen.epilogue.graph import TermGraph
from ptxgen.epilogue.terms import REDUCTIONS, Input, Operand, Tensor, Term, apply

LOG2_E = math.log2(math.e)

# GELU's tanh form is x * sigmoid(x * (_LINEAR + _CUBIC * x^2)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR

# The normal distribution's tail beyond a is t * P(t) * exp(-a^2 / 2), with t = 1 / (1 + _TAIL_SCALE * a).
# P is a minimax fit, highest power first, within 1.4e-6 of the tail's own size up to a = 13.
_TAIL_SCALE = 0.35
_TAIL = (0.0431459978, -0.179940017, 0.205937249, 0.0116229957, 0.142549037, 0.136904204, 0.139779868)

TANH_SERIES = (-17 / 315, 2 / 15, -1 / 3, 1.0)
TANH_SERIES_REACH = 0.25

LOG_SERIES = (2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)
"""log(1 + x) / z as a series in z², where z = x / (2 + x). It is enough for f32 from x = -1/2 to 1."""


def _fma(a: Operand, b: Operand, c: Operand) -> Term:
    return apply("fma", a, b, c)


def _polynomial(coefficients: Sequence[Operand], x: Term) -> Operand:
    return reduce(lambda acc, coefficient: _fma(acc, x, coefficient), coefficients)


class _Formulas:
    """Formulas that keep a small relative error for any argument, and never divide inf by inf."""

    def logistic(self, argument: Callable[[float], Term]) -> Term:
        """`argument(c)` gives c times the argument, so that c can join a formula's own constants."""
        return apply("rcp", 1 + apply("exp2", argument(-LOG2_E)))

    def gate(self, x: Term, argument: Callable[[float], Term]) -> Term:
        return x * self.logistic(argument)

    def exp(self, x: Term) -> Term:
        return apply("exp2", x * LOG2_E)

    def log(self, x: Term) -> Term:
        """The hardware's error is absolute, so near 1 it would swamp the result."""
        return select(abs(x - 1) < 0.5, _log1p(x - 1), apply("log2", x) * math.log(2))

    def softplus(self, x: Term) -> Term:
        return self.relu(x) + _log1p(self.exp(-abs(x)))

    def scaled(self, factor: Term, x: Term) -> Term:
        return select(factor == 0, 0, factor * x)

    def relu(self, x: Term) -> Term:
        return maximum(x, 0)

    def relu_slope(self, x: Term) -> Term:
        return select(x > 0, 1, 0)

    def leaky_relu(self, x: Term, slope: Term) -> Term:
        return select(x > 0, x, slope * x)

    def leaky_relu_slope(self, x: Term, slope: Term) -> Term:
        return select(x > 0, 1, slope)

    def squared_relu(self, x: Term) -> Term:
        return self.relu(x) ** 2

    def squared_relu_slope(self, x: Term) -> Term:
        return 2 * self.relu(x)

    def tanh(self, x: Term) -> Term:
        near_zero = x * _polynomial(TANH_SERIES, x * x)
        return select(abs(x) < TANH_SERIES_REACH, near_zero, _fma(self._sigmoid_of(x, 2), 2, -1))

    def tanh_slope(self, x: Term) -> Term:
        return 4 * self._sigmoid_of(x, 2) * self._sigmoid_of(x, -2)

    def sigmoid(self, x: Term) -> Term:
        return self._sigmoid_of(x, 1)

    def sigmoid_slope(self, x: Term) -> Term:
        return self._sigmoid_of(x, 1) * self._sigmoid_of(x, -1)

    def silu(self, x: Term) -> Term:
        return self.gate(x, lambda c: x * c)

    def silu_slope(self, x: Term) -> Term:
        return _fma(self.silu(x), 1 - self.sigmoid(x), self.sigmoid(x))

    def hardswish(self, x: Term) -> Term:
        return x * (1 / 6) * clamp(x + 3, 0, 6)

    def hardswish_slope(self, x: Term) -> Term:
        return select(x <= -3, 0, select(x >= 3, 1, _fma(x, 1 / 3, 0.5)))

    def gelu(self, x: Term) -> Term:
        return self.gate(x, _gelu_argument(x))

    def gelu_slope(self, x: Term) -> Term:
        share = self.logistic(_gelu_argument(x))
        steepness = _fma(x * x, 3 * _CUBIC, _LINEAR)
        return _fma(self.gelu(x) * (1 - share), steepness, share)

    def gelu_erf(self, x: Term) -> Term:
        return x * _normal_cdf(x)

    def gelu_erf_slope(self, x: Term) -> Term:
        return _fma(x * (1 / math.sqrt(2 * math.pi)), _bell(x), _normal_cdf(x))

    def _sigmoid_of(self, x: Term, factor: float) -> Term:
        return self.logistic(lambda c: x * (c * factor))


class _QuickFormulas(_Formulas):
    """Formulas that use `tanh.approx`. They halve the SFU's work, and are accurate enough for 16 bits."""

    def tanh(self, x: Term) -> Term:
        return apply("quick_tanh", x)

    def gate(self, x: Term, argument: Callable[[float], Term]) -> Term:
        return _fma(x * 0.5, self.tanh(argument(0.5)), x * 0.5)


def _gelu_argument(x: Term) -> Callable[[float], Term]:
    return lambda c: x * _fma(x * x, c * _CUBIC, c * _LINEAR)


def _log1p(x: Term) -> Term:
    z = x * apply("rcp", x + 2)
    return z * _polynomial(LOG_SERIES, z * z)


def _bell(x: Term) -> Term:
    return apply("exp2", x * x * (-LOG2_E / 2))


def _normal_cdf(x: Term) -> Term:
    t = apply("rcp", _fma(abs(x), _TAIL_SCALE, 1))
    tail = t * _polynomial(_TAIL, t) * _bell(x)
    return select(x < 0, tail, 1 - tail)


def lower(graph: TermGraph, quick: bool) -> dict[str, Term]:
    """For each output, the steps that give what is stored or reduced."""
    # A derivative shares the accurate formula's steps, so the quick one would only add work.
    quick = quick and not any(term.op == "derivative" for term in graph.terms)
    formulas = _QuickFormulas() if quick else _Formulas()
    steps: dict[Term, Term] = {}
    for term in graph.terms:
        operands = [steps[operand] for operand in term.operands]
        if term.op == "derivative":
            activated = term.operands[0]
            steps[term] = getattr(formulas, f"{activated.op}_slope")(*map(steps.get, activated.operands))
        elif hasattr(formulas, term.op):
            steps[term] = getattr(formulas, term.op)(*operands)
        elif term.op == "add" and (products := [o for o in term.operands if _fuses(o, graph)]):
            addend = operands[1] if products[0] is term.operands[0] else operands[0]
            steps[term] = apply("fma", *steps[products[0]].operands, addend)
        elif term.op not in (*REDUCTIONS, "add_into"):
            steps[term] = apply(term.op, *operands, detail=term.detail)
    return {
        name: steps[output.value] + apply("input", detail=Input(name, Tensor))
        if output.adds
        else steps[output.value]
        for name, output in graph.outputs.items()
    }


def _fuses(term: Term, graph: TermGraph) -> bool:
    return term.op == "mul" and graph.uses[term] == 1
