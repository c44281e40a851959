"""The f64 arithmetic that numpy lacks, fused or with directed rounding. It is done in exact fractions."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu.form import Function
from ptxgen.sim.alu.rounding import step

_EXACT: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda a: 1 / a,
    "fma": lambda a, b, c: a * b + c,
}
_NEGATED: dict[str, Function] = {
    "add": lambda a, b: (-a, -b),
    "sub": lambda a, b: (-a, -b),
    "fma": lambda a, b, c: (-a, b, -c),
}
"""The operands that give the opposite result, for the operations that can cancel."""


def _sign(value: Fraction) -> int:
    return (value > 0) - (value < 0)


def _nearest_and_error(name: str, estimate: float, *operands: float) -> tuple[float, int]:
    """`estimate` is numpy's answer, which is right for zeros, infinities and NaNs."""
    if not all(map(math.isfinite, operands)):
        if name == "fma" and math.isfinite(operands[0]) and math.isfinite(operands[1]):
            return operands[2], 0  # The estimate's product may have overflowed, unlike the exact one.
        return estimate, 0
    if name == "sqrt":
        return estimate, _sign(Fraction(operands[0]) - Fraction(estimate) ** 2) if estimate > 0 else 0
    if name in ("div", "rcp") and operands[-1] == 0:
        return estimate, 0
    exact = _EXACT[name](*map(Fraction, operands))
    if exact == 0:
        return estimate, 0
    try:
        nearest = float(exact)
    except OverflowError:
        return math.inf * _sign(exact), -_sign(exact)
    return nearest, _sign(exact - Fraction(nearest))


def rounded(name: str, mode: str, estimate: Function) -> Callable[..., Array]:
    """The operation `name` on f64 values, rounded once in `mode`."""
    if mode == "rm" and name in _NEGATED:  # Only in this mode does a sum that cancels give -0.
        upward = rounded(name, "rp", estimate)
        return lambda *operands: -upward(*_NEGATED[name](*operands))

    def compute(*operands: Array) -> Any:
        each = np.frompyfunc(lambda *values: _nearest_and_error(name, *values), len(operands) + 1, 2)
        nearest, error = (np.asarray(part, np.float64) for part in each(estimate(*operands), *operands))
        return step(nearest, error, mode)

    return compute
