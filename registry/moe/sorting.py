"""The kernels around a layer of experts: sorting the choices, and combining the results.

A *pair* is a token with one of its experts. Pairs are numbered token by token.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxgen.blocks.reduce import count_lanes, warp_reduce
from ptxgen.blocks.vectors import VECTOR_BYTES, load_floats, store_floats
from ptxgen.dtypes import Array, DType, f32, s32, s64, u32
from ptxgen.expr import ceil_div
from ptxgen.options import choice, count, element_type, flag, optional_type
from ptxgen.ptx import Builder, Value, fma, minimum, select
from ptxgen.registry.common.indices import load_index
from ptxgen.registry.common.strides import row_strides, strided_option
from ptxgen.registry.matmul.choices import id_of_pair
from ptxgen.registry.moe.router import MAX_TOP_K
from ptxgen.registry.quantize.layer import MAX_MATRICES
from ptxgen.variant import Family

_THREADS = 256
_LOADS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Sorting:
    """`top_k` may exceed `experts`: under expert parallelism most ids belong to other ranks."""

    experts: int = count(8, "the number of experts", at_most=MAX_MATRICES)
    top_k: int = count(2, "the experts that each token is routed to", at_most=MAX_TOP_K)
    index_dtype: DType = element_type(s32, "the type of ids", (s32, s64))
    strided: bool = strided_option("the input")
    warps: int = choice(8, "those of a CTA, which share out the ids", (8, 32))


def sort(b: Builder, p: Sorting) -> None:
    """A CTA for each expert, and one more for the ids out of range, which go last."""
    tokens = b.size("tokens", at_most=(2**31 - 1) // MAX_TOP_K)
    ids = b.input("ids", p.index_dtype, (tokens, p.top_k), strides=row_strides(b, "ids", p.strided))
    pairs = tokens * p.top_k
    offsets, indices = b.output("offsets", s32, (p.experts + 1,)), b.output("indices", s32, (pairs,))
    places = b.output("places", s32, (tokens, p.top_k))
    b.launch(p.experts + 1, 32 * p.warps)
    b.release_next_kernel()
    expert, warp, each = b.block.x, b.thread.x // 32, b.value(ceil_div(pairs, b.threads)) * 32
    end = minimum(warp * each + each, pairs)
    b.wait_for_previous_kernel()

    def own_pairs(name: str) -> Iterator[tuple[Value, Value]]:
        """A warp takes a run of pairs, 32 at a time. One past the end counts as no expert's."""
        for first in b.range(warp * each, end, 32 * _LOADS_IN_FLIGHT, name=name):
            own = [first + b.lane + 32 * i for i in range(_LOADS_IN_FLIGHT)]
            found = [load_index(id_of_pair(ids, pair), pair < end).view(u32) for pair in own]
            for pair, wanted in zip(own, found, strict=True):
                yield pair, select(pair < end, minimum(wanted, p.experts), p.experts + 1)

    b.comment("Count the pairs of earlier experts, and those of this expert")
    earlier, found = b.var(u32, 0), b.var(u32, 0)
    for _, wanted in own_pairs("count"):
        earlier += (wanted < expert).to(u32)
        found += (wanted == expert).to(u32)
    counts = b.shared("counts", u32, (p.warps, 2))
    counts[warp].store([warp_reduce(earlier), warp_reduce(found)], where=b.lane == 0)
    b.barrier()
    theirs = counts[b.lane % p.warps].load_vector(2)
    start = warp_reduce(theirs[0], lanes=p.warps)
    row = b.var(u32, start + warp_reduce(select(b.lane % p.warps < warp, theirs[1], 0), lanes=p.warps))
    offsets[expert].store(start.view(s32), where=b.thread.x == 0)

    b.comment("Give each of this expert's pairs its sorted row")
    for pair, wanted in own_pairs("scatter"):
        before, total = count_lanes(b, wanted == expert)
        own = row + before
        indices[own].store((pair // p.top_k).view(s32), wanted == expert)
        (places + pair).store(select(expert < p.experts, own.view(s32), -1), wanted == expert)
        row += total


def _sort_reference(p: Sorting, ids: Array) -> dict[str, Array]:
    experts = np.where((ids >= 0) & (ids < p.experts), ids, p.experts)
    order = np.argsort(experts, axis=None, kind="stable")
    return {
        "offsets": np.searchsorted(np.sort(experts, axis=None), range(p.experts + 1)).astype(np.int32),
        "indices": (order // p.top_k).astype(np.int32),
        "places": np.where(experts < p.experts, np.argsort(order).reshape(ids.shape), -1).astype(np.int32),
    }


def _sort_sample(p: Sorting, rng: "np.random.Generator") -> dict[str, Any]:
    return {"ids": rng.integers(-1, p.experts + 1, (300, p.top_k), np.int32).astype(p.index_dtype.numpy)}


@dataclass(frozen=True)
class Combination:
    n: int = count(4096, "the length of a row", at_most=2**24)
    top_k: int = count(2, "the experts that each token was routed to", at_most=MAX_TOP_K)
    sorted: bool = flag(
        True, "places says which row of x each pair has; otherwise the rows are in their order"
    )
    dtype: DType = element_type(f32, "the type of x and y")
    x_dtype: DType | None = optional_type("the type of x, if it differs from that of y")
    strided: bool = strided_option("weights, of residual and of y")
    residual: DType | None = optional_type("the type of a residual[tokens, n] that is added, if there is one")


def combine(b: Builder, p: Combination) -> None:
    """A pair whose row in `places` is out of range adds nothing."""
    tokens, width = b.size("tokens", at_most=(2**31 - 1) // MAX_TOP_K), math.gcd(p.n, 4)
    weights = b.input("weights", f32, (tokens, p.top_k), strides=row_strides(b, "weights", p.strided))
    places = b.input("places", s32, (tokens, p.top_k)) if p.sorted else None
    rows = b.size("rows")
    x = b.input("x", p.x_dtype or p.dtype, (rows, p.n), align=VECTOR_BYTES)

    def layout(name: str, dtype: DType) -> dict[str, Any]:
        strides = row_strides(b, name, p.strided, multiple_of=width)
        return {"shape": (tokens, p.n), "strides": strides, "align": width * dtype.bytes}

    residual = p.residual and b.input("residual", p.residual, **layout("residual", p.residual))
    y = b.output("y", p.dtype, may_alias=["residual"] * (p.residual == p.dtype), **layout("y", p.dtype))
    b.launch((tokens, ceil_div(p.n, _THREADS * width)), _THREADS)
    b.release_next_kernel()
    token, column = b.block.x, (b.block.y * _THREADS + b.thread.x) * width
    b.wait_for_previous_kernel()
    b.exit(where=column >= p.n)

    acc = load_floats(residual[token, column], width) if residual else [b.value(0.0, f32)] * width
    for rank in range(p.top_k):
        row = places[token, rank].load().view(u32) if places else token * p.top_k + rank
        exists = row < rows
        weight, values = weights[token, rank].load(exists), load_floats(x[row, column], width, exists)
        acc = [fma(weight, value, old) for value, old in zip(values, acc, strict=True)]
    store_floats(y[token, column], acc)


def _combine_reference(
    p: Combination, x: Array, weights: Array, places: Array | None = None, residual: Array | None = None
) -> Array:
    rows = np.arange(weights.size).reshape(weights.shape) if places is None else places
    exists = (rows >= 0) & (rows < len(x))
    picked = np.vstack([x, np.zeros(p.n)])[np.where(exists, rows, -1)]
    combined: Array = np.einsum("tk,tkn->tn", np.where(exists, weights, 0), picked)
    return combined if residual is None else combined + residual


def _combine_sample(p: Combination, rng: "np.random.Generator") -> dict[str, Any]:
    tokens = 5
    places = rng.permutation(tokens * p.top_k).reshape(tokens, p.top_k).astype(np.int32) - 1
    return {"tokens": tokens, "rows": places.size} | ({"places": places} if p.sorted else {})


SORT = Family(Sorting, sort, _sort_reference, _sort_sample)
COMBINE = Family(Combination, combine, _combine_reference, _combine_sample)
