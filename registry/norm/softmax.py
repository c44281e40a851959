"""Softmax along rows of any length. It is an online softmax: one reduction finds both the max and the sum."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ptxgen import options
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.reduction_group import State, reduce_lanes
from ptxgen.blocks.row_tile import RowLaunch, RowVectors
from ptxgen.dtypes import Array
from ptxgen.ptx import Builder, Value, exp2, log, maximum, reciprocal
from ptxgen.registry.common.row_options import MAX_ROW_LENGTH, ElementsPerThread, RowBuffers, RowOptions
from ptxgen.variant import Family

_PER_THREAD = ElementsPerThread(small_m=8, large_m=32, limit=64)
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Softmax(RowOptions):
    dim: int = options.count(4096, "The elements in a row.", at_most=MAX_ROW_LENGTH)
    log: bool = False


def softmax(b: Builder, p: Softmax) -> None:
    buffers = RowBuffers(b, p, p.dim)
    x, y = buffers.input("x"), buffers.output("y", may_alias=["x"])
    rows = RowLaunch(b, p.schedule(b, p.dim, _PER_THREAD), buffers.rows.count)
    index = buffers.rows.index(rows.index)
    row = rows.load(x[index])

    @cache  # if the row stays in registers, its exponentials are computed only once
    def exponentials(vectors: RowVectors) -> tuple[Value, list[list[Value]]]:
        """Give this thread's max, and exp(x - max). The max is finite, so -inf gives 0 and not NaN."""
        runs = [vector.padded(row, -math.inf) for vector in vectors]
        local_max = maximum(tree_reduce([v for run in runs for v in run], maximum), _LOWEST)
        return local_max, [[_exp(v - local_max) for v in run] for run in runs]

    def summarise(vectors: RowVectors) -> State:
        local_max, weights = exponentials(vectors)
        return local_max, tree_reduce([weight for run in weights for weight in run])

    b.comment("Find the row max, and the sum of exp(x - max)")
    row_max, row_sum = rows.reduce(summarise, _merge)

    b.comment("Normalise and store")
    if p.log:
        log_sum = log(row_sum)
        rows.store((y[index], row.map(lambda v: v - row_max - log_sum)))
        return
    scale, result = reciprocal(row_sum), y[index]
    for vectors in rows.spans("store"):
        local_max, weights = exponentials(vectors)
        factor = _exp(local_max - row_max) * scale
        for vector, run in zip(vectors, weights, strict=True):
            vector.store(result, [weight * factor for weight in run])


def _exp(x: Value) -> Value:
    return exp2(x * math.log2(math.e))


def _merge(states: Sequence[State], lanes: int) -> State:
    row_max = reduce_lanes([local_max for local_max, _ in states], maximum, lanes)
    return row_max, reduce_lanes(
        [row_sum * _exp(local_max - row_max) for local_max, row_sum in states], operator.add, lanes
    )


def reference(p: Softmax, x: Array, **strides: int) -> Array:
    shifted = x - x.max(axis=-1, keepdims=True)
    total = np.exp(shifted).sum(axis=-1, keepdims=True)
    result: Array = shifted - np.log(total) if p.log else np.exp(shifted) / total
    return result


SOFTMAX = Family(Softmax, softmax, reference, sample=lambda p, rng: p.sample_sizes)
