"""Attention of one query a sequence over its cached keys, in one launch.

A unit is one KV head of one sequence, with the query heads that share it. Its tiles of keys are dealt out to
the warps of as many blocks as the length, read on the device, is worth. The warps' partial results meet in
shared memory and the blocks' in a workspace, where the last block to finish merges them in a fixed order.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ptxgen.blocks.online_softmax import NO_PEAK, Partial, merge
from ptxgen.blocks.reduce import warp_reduce
from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import f32, pred, s32, u32
from ptxgen.expr import MULTIPROCESSORS, Size, at_least, at_most
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum, select
from ptxgen.registry.attention.buffers import (
    LONGEST,
    cache_scales,
    clamped,
    declare_caches,
    declare_indices,
    load_index,
    run_time_strides,
)
from ptxgen.registry.attention.decode_warps import HeadSlots, Rows, choose_warp
from ptxgen.registry.attention.new_tokens import HeadInWarp, as_f32, declare_transform
from ptxgen.registry.attention.parameters import Decode
from ptxgen.registry.attention.scores import Scores, dot

MOST_SPLITS = 64
RESIDENT = 8
AHEAD = 0
UNSPLIT_TURNS = 2
"""Up to this many tiles a warp, one block is done sooner than several could merge."""
MERGED_AT_ONCE = 16
"""How many blocks' results the last one loads before it waits for any."""


class Keys(NamedTuple):
    """The cached keys that the query sees, from `first` up to `end`."""

    first: Index
    end: Value


class DecodeKernel:
    def __init__(self, b: Builder, p: Decode) -> None:
        self.b, self.p, self.warp = b, p, choose_warp(b, p)
        self.blocks_per_head = math.ceil(p.group / self.warp.most_heads)
        self.heads = math.ceil(p.group / self.blocks_per_head)
        """The query heads of a unit."""
        roomy = 10 * self.heads * (p.head_dim + 2) * f32.bytes <= b.target.shared_bytes
        self.warps = p.warps or (8 if roomy else 4)
        self._declare()

    def _declare(self) -> None:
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
        longest, early = min(p.max_seq_len, LONGEST), p.constant_cache
        self.caches = declare_caches(b, p, batch, self.warp.align, longest, written=p.append, early=early)
        self.seq_len = (
            declare_indices(b, p, "seq_len", (batch,), early) if p.indirect else b.scalar("seq_len", s32)
        )
        self.transform = declare_transform(b, p, queries=True, early=early)
        self.k_scale, self.v_scale = cache_scales(b, p)
        self.y = per_head(b.output, "y", p.n_heads)
        self.lse = b.output("lse", f32, (batch, p.n_heads)) if p.lse else None

        units = batch * (p.n_kv_heads * self.blocks_per_head)
        splits = p.splits or at_least(at_most(MULTIPROCESSORS // at_least(units, 1), MOST_SPLITS), 1)
        split_units = units * at_most(splits - 1, 1)
        rows = split_units * splits
        self.partial_sums = b.workspace("partial_sums", f32, (rows, self.heads, p.head_dim))
        self.partial_stats = b.workspace("partial_stats", f32, (rows, self.heads, 2))
        self.finished = b.workspace("finished", u32, (split_units,), zeroed=True)
        b.launch((units, splits), 32 * self.warps, resident_blocks=max(1, RESIDENT // self.warps))

    def emit(self) -> None:
        b, p, warp = self.b, self.p, self.warp
        unit, self.warp_index = b.block.x, b.warp_index()
        self.sequence = 0 if p.plain else unit // (p.n_kv_heads * self.blocks_per_head)
        self.kv_head = unit // self.blocks_per_head % p.n_kv_heads
        self.first_in_group = unit % self.blocks_per_head * self.heads
        slots = self.warps + p.append
        self.queries = b.shared("queries", f32, (self.heads, p.head_dim))
        self.sums = b.shared("sums", f32, (slots, self.heads, p.head_dim))
        self.stats = b.shared("stats", f32, (slots, self.heads, 2))
        self.scores, self.head_in_warp = Scores(p, self.k_scale), HeadInWarp(b, p)
        warp.start(self.heads)

        b.release_next_kernel()
        if not p.constant_cache:
            b.wait_for_previous_kernel()
        b.comment("Find this warp's keys, and start to load the first tile.")
        given = load_index(self.seq_len[self.sequence]) if isinstance(self.seq_len, Pointer) else self.seq_len
        keys, appended = self._visible_keys(given)
        first_key, step, active = self._deal_tiles(keys)
        page = self._page(first_key, keys)
        with b.when(first_key < keys.end):
            warp.load_keys(self._rows(self.caches.k, page, first_key, keys))
            warp.load_values(self._rows(self.caches.v, page, first_key, keys))
        for i in range(AHEAD):
            self._prefetch(first_key + step * (i + 1), keys)
        next_page = b.var(u32, self._page(first_key + step, keys))
        position = maximum(given, 1) - 1
        for_queries, for_keys = self.transform.at(self.head_in_warp, position)
        if p.constant_cache:
            b.wait_for_previous_kernel()

        b.comment("Share the queries.")
        fetched = self._fetch_token()
        queries = [for_queries(row) for row in fetched[: len(fetched) - len(self.new)]]
        for turn, query in enumerate(queries):
            head = self.warp_index + turn * self.warps
            with b.when(head < self.heads):
                self.head_in_warp.store(self.queries[head], query)
        if p.append:
            self._append(queries, for_keys(fetched[-2]), as_f32(fetched[-1]), appended, position.view(u32))
        b.barrier()
        warp.load_queries(self.queries)

        b.comment("Each tile's loads start as soon as the tile before it has freed the registers.")
        for key in b.range(first_key, keys.end, step, name="tiles"):
            exponents = warp.exponents(lambda product, place: self._exponent(product, key + place, keys))  # noqa: B023
            next_key, page = key + step, next_page.copy()
            with b.when(next_key < keys.end):
                warp.load_keys(self._rows(self.caches.k, page, next_key, keys))
            warp.add_values(exponents)
            with b.when(next_key < keys.end):
                warp.load_values(self._rows(self.caches.v, page, next_key, keys))
                next_page.set(self._page(next_key + step, keys))
                if AHEAD:
                    self._prefetch(next_key + step * AHEAD, keys)
        warp.store(HeadSlots(self.sums[self.warp_index], self.stats[self.warp_index]))
        b.barrier()
        self._merge(active)

    def _prefetch(self, key: Value, keys: Keys) -> None:
        b = self.b
        with b.when(key + 16 <= keys.end):
            for cache in (self.caches.k, self.caches.v):
                b.asm(
                    "prefetch.global.L2",
                    cache[self.sequence, self.kv_head, key + b.lane // 2] + b.lane % 2 * 64,
                )

    def _fetch_token(self) -> list[list[Value]]:
        """This warp's query heads, and then the new key and value, if any."""
        heads = [self._query_head(self.warp_index + first) for first in range(0, self.heads, self.warps)]
        rows = [self.q[self.sequence, head] for head in heads]
        return [
            self.head_in_warp.load(row)
            for row in rows + [new[self.sequence, self.kv_head] for new in self.new]
        ]

    def _query_head(self, in_unit: Value) -> Value:
        """A place past the group's end repeats its last head."""
        return self.kv_head * self.p.group + minimum(self.first_in_group + in_unit, self.p.group - 1)

    def _visible_keys(self, given: Value) -> tuple[Keys, Value]:
        """And whether the new token has a place in the cache."""
        p, length = self.p, clamped(given, self.caches.capacity())
        first = maximum(length, p.window) - p.window if p.window else 0
        appended = (given > 0) & (given.view(u32) == length)
        end = length - appended.to(u32) if p.append else length
        return Keys(first, select(end > first, end, 0) if p.window else end), appended

    def _deal_tiles(self, keys: Keys) -> tuple[Value, Value, Value]:
        """This warp's first key, the step to its next, and how many blocks take part. The others end here."""
        b, tile = self.b, self.warp.tile
        start, block_keys = keys.first // tile * tile, self.warps * tile
        turns = (maximum(keys.end, start) - start + (block_keys - 1)) // block_keys
        active = select(turns <= UNSPLIT_TURNS, 1, minimum(turns, b.grid.y))
        b.exit(where=b.block.y >= active)
        return (b.block.y * self.warps + self.warp_index) * tile + start, active * block_keys, active

    def _page(self, key: Value, keys: Keys) -> Index:
        return self.caches.listed_page(self.sequence, key, where=key < keys.end)

    def _rows(self, cache: Pointer, page: Index, key: Value, keys: Keys) -> Rows:
        """A key that the query does not see may hold NaN, so the nearest one that it sees stands in."""
        rows = cache[self.caches.within_pool(page), self.kv_head]

        def row(place: Index) -> Pointer:
            seen = minimum(key + place, keys.end - 1)
            return rows[self.caches.row(maximum(seen, keys.first) if self.p.window else seen)]

        return row

    def _exponent(self, product: Value, key: Value, keys: Keys) -> Value:
        return select(key - keys.first < keys.end - keys.first, self.scores.exponent(product), -math.inf)

    def _append(
        self,
        queries: list[list[Value]],
        key: list[Value],
        value: list[Value],
        appended: Value,
        position: Value,
    ) -> None:
        b, caches, lanes = self.b, self.caches, self.head_in_warp
        b.comment("The new token joins the first block's merge as a part of its own, and goes to the cache.")
        key, value = lanes.as_cached(key, self.k_scale), lanes.as_cached(value, self.v_scale)
        counts = appended & (b.block.y == 0)
        for turn, query in enumerate(queries):
            exponent, head = (
                self.scores.exponent(warp_reduce(dot(query, key))),
                self.warp_index + turn * self.warps,
            )
            with b.when(head < self.heads):
                lanes.store(self.sums[self.warps, head], [select(counts, x, 0.0) for x in value])
                stats = [select(counts, exponent, NO_PEAK), counts.to(f32)]
                self.stats[self.warps, head].store(stats, where=b.lane == 0)
        with b.when(counts & (self.first_in_group == 0) & (self.warp_index == self.warps - 1)):
            page = caches.listed_page(self.sequence, position)
            with b.when(None if caches.table is None else b.value(page) < caches.k.shape[0]):
                for cache, row in ((caches.k, key), (caches.v, value)):
                    lanes.store(cache[page, self.kv_head, caches.row(position)], row)

    def _merge(self, active: Value) -> None:
        """Each thread merges runs of `run` elements of a head."""
        b, p = self.b, self.p
        fitting = [run for run in (1, 2, 4) if p.head_dim % run == 0]
        run = next((run for run in fitting if self.heads * p.head_dim <= run * b.threads), fitting[-1])
        per_head = p.head_dim // run
        first_row = b.block.x * b.grid.y

        def load(
            sums: Pointer, stats: Pointer, head: Value, column: Value, where: Value | None = None
        ) -> Partial:
            peak, total = stats[head].load_vector(2, where)
            sums_of_run = load_floats(sums[head] + column, run, where)
            return Partial(peak if where is None else select(where, peak, NO_PEAK), total, sums_of_run)

        b.comment("Merge the warps.")
        for item in b.range(b.thread.x, self.heads * per_head, b.threads, name="warps"):
            head, column = item // per_head, item % per_head * run
            parts = [load(self.sums[i], self.stats[i], head, column) for i in range(self.warps + p.append)]
            merged = merge(parts)
            with b.when(active == 1):
                self._write(merged, head, column)
            with b.otherwise():
                row = first_row + b.block.y
                store_floats(self.partial_sums[row, head] + column, merged.sums)
                self.partial_stats[row, head].store([merged.peak, merged.total], where=column == 0)
        b.exit(where=active == 1)

        b.comment("The last block to finish merges the blocks. Its count wraps to zero for the next launch.")
        b.barrier()
        is_last = b.var(pred, 0)
        with b.when(b.thread.x == 0):
            before = b.asm(
                "atom.acq_rel.gpu.global.inc.u32", self.finished[b.block.x], active - 1, returns=u32
            )
            is_last.set(before == active - 1)
        b.exit(where=~b.asm("bar.red.or.pred", 0, is_last, returns=pred))
        for item in b.range(b.thread.x, self.heads * per_head, b.threads, name="blocks"):
            head, column = item // per_head, item % per_head * run
            state = [b.var(f32, NO_PEAK), *(b.var(f32, 0.0) for _ in range(1 + run))]
            so_far = Partial(state[0], state[1], state[2:])
            for split in b.range(0, active, MERGED_AT_ONCE, name="splits"):
                sums, stats = self.partial_sums[first_row + split], self.partial_stats[first_row + split]
                sums, stats = (each.cast(f32, (MERGED_AT_ONCE, *each.shape)) for each in (sums, stats))
                parts = [
                    load(sums[i], stats[i], head, column, split + i < active) for i in range(MERGED_AT_ONCE)
                ]
                merged = merge([so_far, *parts])
                for register, value in zip(state, (merged.peak, merged.total, *merged.sums), strict=True):
                    register.set(value)
            self._write(so_far, head, column)

    def _write(self, result: Partial, in_unit: Value, column: Value) -> None:
        p, head = self.p, self._query_head(in_unit)
        with self.b.when(self.first_in_group + in_unit < p.group if p.group % self.heads else None):
            store_floats(self.y[self.sequence, head] + column, result.mean(self.v_scale))
            if self.lse:
                self.lse[self.sequence, head].store(result.log_sum_exp(), where=column == 0)
