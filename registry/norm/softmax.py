"""Softmax along rows of any length, with one reduction."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ptxgen import options
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.row_tile import Rows
from ptxgen.blocks.team import State, across
from ptxgen.dtypes import Array
from ptxgen.ptx import Builder, Value, exp2, maximum, reciprocal
from ptxgen.registry.row_options import LONGEST_ROW, Appetite, Buffers, RowOptions
from ptxgen.variant import Family

_APPETITE = Appetite(few_rows=8, many_rows=32, at_most=64)
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Softmax(RowOptions):
    dim: int = options.count(4096, "The elements in a row.", at_most=LONGEST_ROW)


def softmax(b: Builder, p: Softmax) -> None:
    buffers = Buffers(b, p, p.dim)
    x, y = buffers.input("x"), buffers.output("y", may_alias=["x"])
    rows = Rows(b, p.schedule(b, p.dim, _APPETITE), buffers.rows)

    b.comment("Find the row's peak, and the sum of its exponentials below that peak")
    row = rows.load(x[rows.index])
    peak, total = row.reduce(_summarise, _merge, padding=-math.inf)

    b.comment("Normalise and store")
    scale = reciprocal(total)
    rows.store((y[rows.index], row.map(lambda v: _exp(v - peak) * scale)))


def _exp(x: Value) -> Value:
    return exp2(x * math.log2(math.e))


def _summarise(values: list[Value]) -> State:
    """The peak is never -inf, so that a thread that holds nothing else sums zeros and no NaN."""
    peak = maximum(tree_reduce(values, maximum), _LOWEST)
    return peak, tree_reduce([_exp(v - peak) for v in values])


def _merge(states: Sequence[State], lanes: int) -> State:
    peak = across([own for own, _ in states], maximum, lanes)
    return peak, across([total * _exp(own - peak) for own, total in states], operator.add, lanes)


def reference(p: Softmax, x: Array, **strides: int) -> Array:
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    result: Array = weights / weights.sum(axis=1, keepdims=True)
    return result


SOFTMAX = Family(Softmax, softmax, reference, sample=lambda p, rng: {"rows": p.batch_size})
