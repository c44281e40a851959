"""QK-norm and RoPE of a new token's heads, one warp a head, and the kernel that writes the KV cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.rotary import Angles, Rotation
from ptxgen.dtypes import DType, f32, s32, s64, u32
from ptxgen.epilogue import elements
from ptxgen.expr import ceil_div
from ptxgen.ptx import Builder, Index, Operand, Pointer, Value, fma, maximum, minimum, rsqrt, select
from ptxgen.registry.attention.buffers import (
    Caches,
    CacheScales,
    declare_cache_arrays,
    declare_indices,
    run_time_strides,
)
from ptxgen.registry.attention.parameters import CacheWrite, NewTokens
from ptxgen.registry.common.indices import load_index
from ptxgen.registry.common.row_axes import RowAxes
from ptxgen.registry.rope.parameters import Positions

HeadFunction: TypeAlias = Callable[[Sequence[Value]], list[Value]]

WARPS = 4


def as_f32(head: Sequence[Value]) -> list[Value]:
    return [element.to(f32) for element in head]


class HeadInWarp:
    """A head spread over a warp so that each RoPE pair lies in one lane.

    Lane i holds pairs i, i + 32 and so on, as a list with each pair's two elements side by side.
    Past `rotary_size`, a pair is two neighbours.
    """

    def __init__(self, b: Builder, p: NewTokens, size: int = 0) -> None:
        """With a `size`, it is a head of values of that many elements, which never rotate."""
        self.b, self.p, self._is_neox = b, p, p.rope == "neox" and not size
        size = size or p.head_dim
        count = math.ceil(size / 2)
        self.pairs = [b.lane + first for first in range(0, count, 32)]
        self.columns: list[tuple[Value, Value | None]] = []
        """Each element's column, and whether the head has it."""
        for i, pair in enumerate(self.pairs):
            for column in self._columns(i):
                exists = None if size % 64 == 0 else (pair < count) & (column < size)
                self.columns.append((column, exists))

    def _columns(self, i: int) -> Sequence[Value]:
        pair, half = self.pairs[i], self.p.rotated_pairs
        if not self._is_neox or 32 * i >= half:
            return pair * 2, pair * 2 + 1
        if (rotates := self.rotates(i)) is None:
            return pair, pair + half
        return select(rotates, pair, pair * 2), select(rotates, pair + half, pair * 2 + 1)

    def rotates(self, i: int) -> Value | None:
        """Whether a lane's ith pair rotates, where `rotary_size` ends among the warp's ith pairs."""
        half = self.p.rotated_pairs
        return self.pairs[i] < half if half < min(32 * i + 32, self.p.head_dim // 2) else None

    def load(self, head: Pointer) -> list[Value]:
        """The elements stay in the head's own type, because converting them would wait for the loads."""
        return [(head + column).load(exists) for column, exists in self.columns]

    def store(self, head: Pointer, values: Sequence[Value]) -> None:
        for (column, exists), value in zip(self.columns, values, strict=True):
            elements.store(head + column, [value], exists)

    def as_cached(self, values: Sequence[Value], scale: Operand) -> list[Value]:
        """Scale and round as the cache will, so that a new token counts the same now and in later steps."""
        return [elements.rounded(x / scale if self.p.scaled_cache else x, self.p.kv_dtype) for x in values]


class Transform(NamedTuple):
    """The buffers of QK-norm and of RoPE. Those that are turned off are None."""

    q_gamma: Pointer | None
    k_gamma: Pointer | None
    factors: Pointer | None
    positions: Positions | None = None

    def at(
        self, lanes: HeadInWarp, position: Operand, token: Sequence[Index] = ()
    ) -> tuple[HeadFunction, HeadFunction]:
        """Functions that transform a query head and a key head. All their loads are issued by this call.

        They rotate by the entry of `token` in the buffer of positions, or without one by `position`.
        """
        p, rotations = lanes.p, []
        if p.rotates:
            rotary = p.rotary(p.head_dim, p.dtype, p.rope == "neox")
            given = [load_index(at) for at in self.positions.of(*token)] if self.positions else [position]
            for i, pair in enumerate(lanes.pairs[: math.ceil(p.rotated_pairs / 32)]):
                angles = Angles(rotary, minimum(pair, p.rotated_pairs - 1))
                (rotation,) = angles.at([lanes.b.value(at, s32) for at in given], self.factors)
                rotations.append((rotation, lanes.rotates(i)))

        def function(gamma: Pointer | None) -> HeadFunction:
            weights = lanes.load(gamma) if gamma else None
            return lambda head: _rotated(_normalised(as_f32(head), weights, p), rotations)

        return function(self.q_gamma), function(self.k_gamma)


def declare_positions(b: Builder, p: NewTokens, **layout: Any) -> Positions:
    return Positions(b, p, "positions", s64 if "positions" in p.int64 else s32, **layout)


def declare_transform(
    b: Builder, p: NewTokens, queries: bool, early: bool = False, positions: Positions | None = None
) -> Transform:
    def weights(name: str, dtype: DType, count: int, wanted: bool) -> Pointer | None:
        return b.input(name, dtype, (count,), read_early=early) if wanted else None

    return Transform(
        weights("q_gamma", p.gamma_dtype, p.head_dim, p.qk_norm and queries),
        weights("k_gamma", p.gamma_dtype, p.head_dim, p.qk_norm),
        weights("factors", f32, p.rotated_pairs, p.rope_factors),
        positions,
    )


def _normalised(head: list[Value], gamma: Sequence[Value] | None, p: NewTokens) -> list[Value]:
    if gamma is None:
        return head
    scale = rsqrt(fma(warp_reduce(tree_reduce([x * x for x in head])), 1 / p.head_dim, p.epsilon))
    return [x * scale * weight for x, weight in zip(head, as_f32(gamma), strict=True)]


def _rotated(head: list[Value], rotations: Sequence[tuple[Rotation, Value | None]]) -> list[Value]:
    """Rotate a lane's first pairs, each where its predicate holds."""
    result = list(head)
    for i, (rotation, where) in enumerate(rotations):
        for j, rotated in enumerate(rotation.apply(head[2 * i], head[2 * i + 1]), 2 * i):
            result[j] = rotated if where is None else select(where, rotated, head[j])
    return result


def cache_write(b: Builder, p: CacheWrite) -> None:
    """A warp takes one KV head of one token, and the query heads of its GQA group."""
    tokens = RowAxes(b, p.row_axes, "tokens", p.tokens)

    def heads(name: str, count: int, size: int = p.head_dim) -> dict[str, Any]:
        along_tokens = tokens.strides(name) if p.row_axes else [b.size(f"{name}_token_stride")]
        strides = [*along_tokens, *run_time_strides(b, name, ("head",), p.dtype, 0)]
        return {"shape": (*tokens.shape, count, size), "strides": strides}

    k = b.input("k", p.dtype, **heads("k", p.n_kv_heads))
    v = None if p.latent else b.input("v", p.dtype, **heads("v", p.n_kv_heads, p.value_size))
    q = b.input("q", p.dtype, **heads("q", p.n_heads)) if p.queries else None
    name = "slots" if p.appends == "none" else "seq_len"
    places = b.input(name, s64 if name in p.int64 else s32, **tokens.layout(name))
    positions = declare_positions(b, p, **tokens.layout("positions")) if p.has_positions else None
    transform, scales = declare_transform(b, p, p.queries, positions=positions), CacheScales(b, p)
    pages = tokens.count if p.appends == "contiguous" else b.size("pages")
    arrays, table = declare_cache_arrays(b, p, pages, b.size("page_size"), b.inout, 0), None
    if p.appends == "paged":
        table = declare_indices(b, p, "block_table", (tokens.count, b.size("table_width")))
    caches = Caches(b, *arrays, table)
    q_out = None
    if q:
        layout = heads("q_out", p.n_heads) if p.row_axes else {"shape": q.shape}
        q_out = b.output("q_out", p.q_out_dtype or p.dtype, **layout)

    b.launch(ceil_div(tokens.count * p.n_kv_heads, WARPS), 32 * WARPS)
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    warp, lanes = b.block.x * WARPS + b.thread.x // 32, HeadInWarp(b, p)
    number, kv_head = warp // p.n_kv_heads, warp % p.n_kv_heads
    b.exit(where=number >= tokens.count)
    token = tokens.index(number)
    place, key = load_index(places[token]), lanes.load(k[*token, kv_head])
    value_lanes = HeadInWarp(b, p, p.value_dim) if p.value_dim else lanes
    value = value_lanes.load(v[*token, kv_head]) if v else []
    for_queries, for_keys = transform.at(lanes, 0 if p.own_positions else maximum(place, 1) - 1, token)

    if q and q_out:
        b.comment("The queries, a few heads at a time, so that their loads overlap.")
        together = math.gcd(p.group, 4)
        for first in b.range(kv_head * p.group, (kv_head + 1) * p.group, together, name="heads"):
            for i, head in enumerate([lanes.load(q[*token, first + i]) for i in range(together)]):
                lanes.store(q_out[*token, first + i], for_queries(head))

    b.comment("The key and the value. A slot outside the cache, such as -1, is padding.")
    slot = place if p.appends == "none" else maximum(place, 0) - 1
    b.exit(where=(slot < 0) | (b.value(caches.page_size) == 0))
    if p.appends == "none":
        page, row = slot.view(u32) // caches.page_size, slot.view(u32) % caches.page_size
        page = page % maximum(b.value(pages), 1) if p.ring else page
    else:
        b.exit(where=slot.view(u32) >= caches.capacity())
        page, row = b.value(caches.listed_page(number, slot.view(u32))), caches.row(slot.view(u32))
    b.exit(where=page >= pages)
    lanes.store(caches.k[page, kv_head, row], lanes.as_cached(for_keys(key), scales.of("k", kv_head)))
    if v:
        value_lanes.store(
            caches.v[page, kv_head, row], lanes.as_cached(as_f32(value), scales.of("v", kv_head))
        )
