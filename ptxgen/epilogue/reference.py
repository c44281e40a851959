"""What a graph means, in numpy and float64. It shares no formula with the device side."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ptxgen.dtypes import Array, DType
from ptxgen.epilogue.graph import TermGraph
from ptxgen.epilogue.terms import REDUCTIONS, Input, Scalar, Term

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_SATURATES_AT = {"e4m3": 448.0, "e5m2": 57344.0}
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(x: Array) -> Any:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def _gelu_gate(x: Array) -> Any:
    """(1 + tanh(u)) / 2, in a form that does not cancel where u is negative."""
    return _sigmoid(2 * _GELU_SCALE * (x + _GELU_CUBIC * x**3))


def _normal_cdf(x: Array) -> Any:
    return _erfc(-x / math.sqrt(2)) / 2


def _logsumexp(x: Array, axis: int) -> Any:
    return np.logaddexp.reduce(x, axis, initial=-np.inf)


def _mean(x: Array, axis: int) -> Any:
    return x.sum(axis) / x.shape[axis]


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "neg": np.negative,
    "abs": np.abs,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "select": np.where,
    "exp": np.exp,
    "log": np.log,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "scaled": lambda factor, x: np.where(factor == 0, 0.0, factor * x),
    "even": lambda x: x[..., ::2],
    "odd": lambda x: x[..., 1::2] if x.shape[-1] > 1 else x,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "squared_relu": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x * _sigmoid(x),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "gelu": lambda x: x * _gelu_gate(x),
    "gelu_erf": lambda x: x * _normal_cdf(x),
}
_DERIVATIVES: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.where(x > 0, 1.0, 0.0),
    "leaky_relu": lambda x, slope: np.where(x > 0, 1.0, slope),
    "squared_relu": lambda x: 2 * np.maximum(x, 0),
    "tanh": lambda x: np.cosh(x) ** -2,
    "sigmoid": lambda x: _sigmoid(x) * _sigmoid(-x),
    "silu": lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x)),
    "hardswish": lambda x: np.where(x <= -3, 0.0, np.where(x >= 3, 1.0, (2 * x + 3) / 6)),
    "gelu": lambda x: _gelu_gate(x) * (1 + _gelu_gate(-x) * 2 * _GELU_SCALE * (x + 3 * _GELU_CUBIC * x**3)),
    "gelu_erf": lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
}
_REDUCTIONS: dict[str, Callable[[Array, int], Any]] = {
    "sum": np.sum,
    "amax": lambda x, axis: x.max(axis, initial=-np.inf),
    "amin": lambda x, axis: x.min(axis, initial=np.inf),
    "logsumexp": _logsumexp,
    "mean": _mean,
    "variance": lambda x, axis: _mean((x - np.expand_dims(_mean(x, axis), axis)) ** 2, axis),
}


def evaluate(
    graph: TermGraph, acc: Array, inputs: Mapping[str, Any], groups: Array | None
) -> dict[str, Array]:
    """`acc` is [n], [m, n] or [batch, m, n]. `groups` holds each row's group."""
    matrix = np.atleast_2d(np.asarray(acc, np.float64))
    values: dict[Term, Array] = {}
    results = {}
    with np.errstate(all="ignore"):
        for term in graph.terms:
            if term.op == "input":
                values[term] = _spread(term.detail, inputs[term.detail.name], groups)
            elif term.op not in (*REDUCTIONS, "add_into"):
                values[term] = matrix if term.op == "acc" else _compute(term, values)
        for name, output in graph.outputs.items():
            shape = (*matrix.shape[:-1], matrix.shape[-1] // output.span)
            result = np.broadcast_to(values[output.value], shape)
            if output.reduction:
                results[name] = _REDUCTIONS[output.reduction](result, output.axis - 2)
                continue
            result = result + np.asarray(inputs[name], np.float64) if output.adds else result.copy()
            if output.dtype and output.dtype.bits == 8:
                result = _rounded(result, output.dtype)
            results[name] = result[0] if np.ndim(acc) == 1 else result
    return results


def _spread(source: Input, given: Any, groups: Array | None) -> Array:
    """An input with a row axis and a column axis, of length one where it has none."""
    if source.kind is Scalar:
        return np.full((1, 1), np.float32(given), np.float64)
    array, axes = np.asarray(given, np.float64), source.kind.axes
    if groups is not None and "m" not in axes:
        return array[groups] if axes else array[groups, None]
    if axes:
        return {"m": array[..., None], "n": array[..., None, :], "mn": np.atleast_2d(array)}[axes]
    return array[:, None, None] if array.size > 1 else array.reshape(1, 1)


def _compute(term: Term, values: Mapping[Term, Array]) -> Any:
    if term.op == "constant":
        return np.full((1, 1), term.detail)
    if term.op == "cast":
        return _rounded(values[term.operands[0]], term.detail)
    if term.op == "derivative":
        activated = term.operands[0]
        return _DERIVATIVES[activated.op](*(values[operand] for operand in activated.operands))
    return _OPERATIONS[term.op](*(values[operand] for operand in term.operands))


def _rounded(x: Array, dtype: DType) -> Any:
    if dtype.is_integer:
        return np.clip(np.rint(np.nan_to_num(x)), -128, 127)
    largest = _SATURATES_AT.get(dtype.name, np.inf)
    return np.clip(x, -largest, largest).astype(dtype.numpy).astype(np.float64)
