"""Flash-decoding: attention of one query a sequence over its cached keys, with split-KV, in one launch.

Along x, a CTA takes one KV head of one sequence, with the query heads that share it (its GQA group). A group
too large for the registers takes several CTAs. Along y, the KV splits and their warps take tiles of keys
round-robin. The length is read on the device, so the splits that a short sequence does not need exit at once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from ptxgen.blocks.online_softmax import EMPTY_MAX, Partial
from ptxgen.blocks.reduce import warp_reduce
from ptxgen.blocks.vectors import store_floats
from ptxgen.dtypes import f32, s32, u32
from ptxgen.expr import MULTIPROCESSORS, Size, at_least, at_most
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum, select
from ptxgen.registry.attention.buffers import (
    MAX_LENGTH,
    CacheScales,
    clamped,
    declare_caches,
    declare_indices,
    run_time_strides,
)
from ptxgen.registry.attention.decode_merge import Merge
from ptxgen.registry.attention.decode_warps import Rows, choose_warp
from ptxgen.registry.attention.masks import Masks
from ptxgen.registry.attention.new_tokens import HeadInWarp, as_f32, declare_positions, declare_transform
from ptxgen.registry.attention.parameters import Decode
from ptxgen.registry.attention.scores import Scores, dot
from ptxgen.registry.common.indices import load_index

T = TypeVar("T")

MAX_SPLITS = 64
MAX_UNSPLIT_ITERATIONS = 2
"""Up to this many tiles a warp, one CTA alone is done sooner than several splits could be merged."""


class Keys(NamedTuple):
    """The cached keys that the query sees, from `first` up to `end`."""

    first: Index
    end: Value


class DecodeKernel:
    def __init__(self, b: Builder, p: Decode) -> None:
        self.b, self.p, self.warp = b, p, choose_warp(b, p)
        self.ctas_per_group = math.ceil(p.group / self.warp.max_heads)
        self.heads = math.ceil(p.group / self.ctas_per_group)
        """How many query heads a CTA takes."""
        # The merge needs a partial result a warp in shared memory, beside the new token's and the queries.
        self.warps = p.warps or (8 if 10 * self.heads * (p.head_dim + 2) * 4 <= b.target.shared_bytes else 4)
        grid_x = self._declare() * (p.n_kv_heads * self.ctas_per_group)
        splits = p.splits or at_least(at_most(MULTIPROCESSORS // at_least(grid_x, 1), MAX_SPLITS), 1)
        b.launch((grid_x, splits), 32 * self.warps, resident_blocks=1)
        max_ctas = grid_x * p.splits if p.splits else MULTIPROCESSORS
        self.merge = Merge(b, max_ctas, self.warps + p.append, self.heads, p.head_dim)
        self.queries = b.shared("queries", f32, (self.heads, p.head_dim))

        cta, self.warp_index = b.block.x, b.warp_index()
        self.sequence = 0 if p.plain else cta // (p.n_kv_heads * self.ctas_per_group)
        self.kv_head = cta // self.ctas_per_group % p.n_kv_heads
        self.first_in_group = cta % self.ctas_per_group * self.heads
        self.head_in_warp = HeadInWarp(b, p)

    def _declare(self) -> Size:
        """Declare the arguments, and give the size of the batch."""
        b, p = self.b, self.p
        batch: Size = 1 if p.plain else b.size("batch", p.batch_size)

        def per_head(declare: Callable[..., Pointer], name: str, heads: int) -> Pointer:
            shape = (batch, heads, p.head_dim)
            if p.plain:
                return declare(name, p.dtype, shape[1:]).cast(p.dtype, shape)
            strides = run_time_strides(b, name, ("batch", "head"), p.dtype, 0)
            return declare(name, p.dtype, shape, strides=strides)

        self.q = per_head(b.input, "q", p.n_heads)
        self.new = [per_head(b.input, name, p.n_kv_heads) for name in "kv" if p.append]
        max_length, early = min(p.max_seq_len, MAX_LENGTH), p.constant_cache
        self.caches = declare_caches(b, p, batch, self.warp.align, max_length, written=p.append, early=early)
        self.seq_len = (
            declare_indices(b, p, "seq_len", (batch,), early) if p.indirect else b.scalar("seq_len", s32)
        )
        positions = declare_positions(b, p, shape=(batch,), read_early=early) if p.positions else None
        self.transform = declare_transform(b, p, queries=True, early=early, positions=positions)
        self.scales, self.masks = CacheScales(b, p), Masks(b, p, batch, early)
        self.y = per_head(b.output, "y", p.n_heads)
        self.lse = b.output("lse", f32, (batch, p.n_heads)) if p.lse else None
        return batch

    def emit(self) -> None:
        b, p, warp = self.b, self.p, self.warp
        warp.start(self.heads)
        b.release_next_kernel()
        if not p.constant_cache:
            b.wait_for_previous_kernel()
        b.comment("Find this warp's keys, and start to load the first tile.")
        given = load_index(self.seq_len[self.sequence]) if isinstance(self.seq_len, Pointer) else self.seq_len
        keys, appended = self._visible_keys(given)
        first_key, step, active_splits = self._split_keys(keys)
        page = self._page(first_key, keys)
        with b.when(first_key < keys.end):
            warp.load_keys(self._rows(self.caches.k, page, first_key, keys))
            warp.load_values(self._rows(self.caches.v, page, first_key, keys))
        next_page = b.var(u32, self._page(first_key + step, keys))
        position = maximum(given, 1) - 1
        for_queries, for_keys = self.transform.at(self.head_in_warp, position, [self.sequence])
        if p.constant_cache:
            b.wait_for_previous_kernel()

        b.comment("Queries: prepare each head in one warp, and pass it to the others in shared memory.")
        self.merge.count_started(active_splits)
        self.k_scale, self.v_scale = (self.scales.of(name, self.kv_head) for name in "kv")
        self.scores = Scores(p, self.k_scale)
        queries, new = self._fetch_token()
        queries = [for_queries(query) for query in queries]
        for head, query in self._own_heads(queries):
            self.head_in_warp.store(self.queries[head], query)
        if new:
            self._append(queries, for_keys(new[0]), as_f32(new[1]), appended, position.view(u32), keys)
        b.barrier()
        warp.load_queries(self.queries)

        b.comment("Mainloop: a tile's loads start as soon as the tile before it has freed the registers.")
        for key in b.range(first_key, keys.end, step, name="tiles"):
            warp.multiply_keys(partial(self._exponent, keys, key))
            next_key, page = key + step, next_page.copy()
            with b.when(next_key < keys.end):
                warp.load_keys(self._rows(self.caches.k, page, next_key, keys))
            warp.multiply_values()
            with b.when(next_key < keys.end):
                warp.load_values(self._rows(self.caches.v, page, next_key, keys))
                next_page.set(self._page(next_key + step, keys))
        warp.store(self.merge.partials(self.warp_index))
        self.merge.finish(self._write)

    def _fetch_token(self) -> tuple[list[list[Value]], list[list[Value]]]:
        """The query heads that this warp prepares for the CTA, and the new key and value, if any."""
        heads = [self._query_head(self.warp_index + first) for first in range(0, self.heads, self.warps)]
        load = self.head_in_warp.load
        queries = [load(self.q[self.sequence, head]) for head in heads]
        return queries, [load(new[self.sequence, self.kv_head]) for new in self.new]

    def _own_heads(self, prepared: Sequence[T]) -> Iterator[tuple[Value, T]]:
        """Yield each head that this warp prepares, inside a branch that skips one past the CTA's last."""
        for i, item in enumerate(prepared):
            head = self.warp_index + i * self.warps
            with self.b.when(head < self.heads):
                yield head, item

    def _query_head(self, in_cta: Value) -> Value:
        """The index in `q` of one of the CTA's heads. Any past the GQA group's end repeat its last."""
        return self.kv_head * self.p.group + minimum(self.first_in_group + in_cta, self.p.group - 1)

    def _visible_keys(self, given: Value) -> tuple[Keys, Value]:
        """The cached keys that a query at length `given` sees, and whether the new token fits the cache."""
        p, length = self.p, clamped(given, self.caches.capacity())
        first: Index = 0
        if p.hides_early_keys:
            first = self.masks.first_key(length.view(s32) - 1, self.masks.start(self.sequence)).view(u32)
        appended = (given > 0) & (given.view(u32) == length)
        end = length - appended.to(u32) if p.append else length
        return Keys(first, select(end > first, end, 0) if p.hides_early_keys else end), appended

    def _split_keys(self, keys: Keys) -> tuple[Value, Value, Value]:
        """This warp's first key, the step to its next, and how many splits have keys. The others exit."""
        b, tile = self.b, self.warp.tile
        start, cta_keys = keys.first // tile * tile, self.warps * tile
        iterations = (maximum(keys.end, start) - start + (cta_keys - 1)) // cta_keys
        active = select(iterations <= MAX_UNSPLIT_ITERATIONS, 1, minimum(iterations, b.grid.y))
        b.exit(where=b.block.y >= active)
        return (b.block.y * self.warps + self.warp_index) * tile + start, active * cta_keys, active

    def _page(self, key: Value, keys: Keys) -> Index:
        return self.caches.listed_page(self.sequence, key, where=key < keys.end)

    def _rows(self, cache: Pointer, page: Index, key: Value, keys: Keys) -> Rows:
        """A key that the query does not see may hold NaN, so the nearest visible one is read instead."""
        rows = cache[self.caches.within_pool(page), self.kv_head]

        def row(offset: Index) -> Pointer:
            seen = minimum(key + offset, keys.end - 1)
            return rows[self.caches.row(maximum(seen, keys.first) if self.p.hides_early_keys else seen)]

        return row

    def _exponent(self, keys: Keys, key: Value, product: Value, offset: Index) -> Value:
        seen = key + offset - keys.first < keys.end - keys.first
        return select(seen, self.scores.exponent(product), -math.inf)

    def _append(
        self,
        queries: list[list[Value]],
        key: list[Value],
        value: list[Value],
        appended: Value,
        position: Value,
        keys: Keys,
    ) -> None:
        b, caches, lanes = self.b, self.caches, self.head_in_warp
        b.comment("Append the new token to the cache. In split 0 it is merged as one more partial result.")
        key, value = lanes.as_cached(key, self.k_scale), lanes.as_cached(value, self.v_scale)
        stores = appended & (b.block.y == 0)
        attended = stores & (position >= keys.first) if self.p.key_start else stores
        partials = self.merge.partials(self.warps)
        for head, product in self._own_heads([warp_reduce(dot(query, key)) for query in queries]):
            lanes.store(partials.acc[head], [select(attended, x, 0.0) for x in value])
            row_max = select(attended, self.scores.exponent(product), EMPTY_MAX)
            partials.stats[head].store([row_max, attended.to(f32)], where=b.lane == 0)
        with b.when(stores & (self.first_in_group == 0) & (self.warp_index == self.warps - 1)):
            page = caches.listed_page(self.sequence, position)
            with b.when(None if caches.table is None else b.value(page) < caches.k.shape[0]):
                for cache, row in ((caches.k, key), (caches.v, value)):
                    lanes.store(cache[page, self.kv_head, caches.row(position)], row)

    def _write(self, result: Partial, in_cta: Value, column: Value) -> None:
        p, head = self.p, self._query_head(in_cta)
        result = self.masks.with_sink(result, head)
        with self.b.when(self.first_in_group + in_cta < p.group if p.group % self.heads else None):
            store_floats(self.y[self.sequence, head] + column, result.normalised(self.v_scale))
            if self.lse:
                self.lse[self.sequence, head].store(result.log_sum_exp(), where=column == 0)
