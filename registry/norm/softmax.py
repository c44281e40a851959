"""Softmax along rows of any length, with one reduction."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ptxgen import options
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.row_tile import Pieces, Rows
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
    rows = Rows(b, p.schedule(b, p.dim, _APPETITE), buffers.rows.count)
    index = buffers.rows.index(rows.index)
    row = rows.load(x[index])

    @cache  # a row that stays in registers is weighed once
    def weigh(pieces: Pieces) -> tuple[Value, list[list[Value]]]:
        """This thread's own peak is never -inf, so that a thread with nothing else gets zeros and no NaN."""
        runs = [piece.padded(row, -math.inf) for piece in pieces]
        own = maximum(tree_reduce([v for run in runs for v in run], maximum), _LOWEST)
        return own, [[_exp(v - own) for v in run] for run in runs]

    def summarise(pieces: Pieces) -> State:
        own, weights = weigh(pieces)
        return own, tree_reduce([weight for run in weights for weight in run])

    b.comment("Find the row's peak, and the sum of its exponentials below that peak")
    peak, total = rows.reduce(summarise, _merge)

    b.comment("Normalise and store")
    scale, result = reciprocal(total), y[index]
    for pieces in rows.spans("store"):
        own, weights = weigh(pieces)
        factor = _exp(own - peak) * scale
        for piece, run in zip(pieces, weights, strict=True):
            piece.store(result, [weight * factor for weight in run])


def _exp(x: Value) -> Value:
    return exp2(x * math.log2(math.e))


def _merge(states: Sequence[State], lanes: int) -> State:
    peak = across([own for own, _ in states], maximum, lanes)
    return peak, across([total * _exp(own - peak) for own, total in states], operator.add, lanes)


def reference(p: Softmax, x: Array, **strides: int) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    result: Array = weights / weights.sum(axis=-1, keepdims=True)
    return result


SOFTMAX = Family(Softmax, softmax, reference, sample=lambda p, rng: p.sample_sizes)
