"""What every prefill schedule shares: the arguments, the order of query tiles, the masks and the epilogue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ptxgen.blocks.online_softmax import Partial, RowSoftmax
from ptxgen.blocks.register_tile import RegisterTile, RowValues
from ptxgen.blocks.vectors import narrow, store_floats, store_words
from ptxgen.dtypes import f32, s32, u32
from ptxgen.expr import Size, at_most, ceil_div
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum, select, shuffle_xor
from ptxgen.registry.attention.buffers import (
    MAX_LENGTH,
    Caches,
    cache_scales,
    clamped,
    declare_caches,
    declare_indices,
    run_time_strides,
)
from ptxgen.registry.attention.parameters import Prefill
from ptxgen.registry.common.indices import load_index

RASTER_KV_HEADS = 8
"""The KV heads in a raster group. Tiles run one group at a time, so that the keys they share stay in L2."""


@dataclass(frozen=True)
class QueryTile:
    """One tile of one head's queries. Keys count from the start of their sequence."""

    sequence: Index
    head: Value
    kv_head: Value
    first_row: Value
    """Along the token axis of `q` and `y`."""
    rows: Value
    """How many queries the sequence has from there on. A varlen batch has some tiles with none."""
    key_offset: Index
    """Where the sequence starts along the token axis of packed keys."""
    first_key: Index
    end_key: Value
    """The tile's queries see the keys from `first_key` up to, but not including, this one."""
    diagonal: Value
    """As an s32, the last key that the tile's first query sees under a causal mask."""


class PrefillTiles:
    """A prefill kernel's arguments, which the constructor declares, and their division into query tiles.

    In every layout, arrays appear here as [outer, heads, tokens, head_dim]. `packed` holds for both varlen
    layouts, whose sequences lie end to end along the token axis.
    """

    def __init__(self, b: Builder, p: Prefill, tile_q: int, tile_k: int) -> None:
        self.b, self.p, self.tile_q, self.tile_k = b, p, tile_q, tile_k
        self.align = 16 if p.tensor_cores else 0
        self.packed = p.layout != "dense"
        if p.layout == "packed":
            self._offset_count: Size = b.size("offset_count", min(p.batch_size, MAX_LENGTH) + 1)
            self.batch = self._offset_count - 1
        else:
            self.batch = 1 if p.plain else b.size("batch", p.batch_size)
            self._offset_count = self.batch + 1
        self.tokens = b.size("tokens" if self.packed else "seq_len", min(p.seq_len, MAX_LENGTH))
        self.q = self._declare_heads("q", p.n_heads, self.tokens)
        self.q_offsets = declare_indices(b, p, "q_offsets", (self._offset_count,)) if self.packed else None
        self._declare_keys()
        self.k_scale, self.v_scale = cache_scales(b, p)
        self.y = self._declare_heads("y", p.n_heads, self.tokens)
        lse_shape = (self.tokens, p.n_heads) if self.packed else (self.batch, p.n_heads, self.tokens)
        self.lse = b.output("lse", f32, lse_shape) if p.lse else None

        if self.packed:
            # The lengths are on the device, so the grid is an upper bound. Sequence i owns the tiles from
            # offsets[i] // tile_q + i on, which is enough even if every sequence ends in a partial tile. The
            # padding after the last offset counts as one more sequence, with no keys.
            self._q_tiles = self.tokens // tile_q + self._offset_count
            self.count = self._q_tiles * p.n_heads * at_most(self._offset_count, 1)
        else:
            self._q_tiles = ceil_div(self.tokens, tile_q)
            self.count = self._q_tiles * p.n_heads * self.batch

    def _declare_heads(self, name: str, heads: int, tokens: Size) -> Pointer:
        b, p = self.b, self.p
        declare = b.output if name == "y" else b.input
        if p.plain:
            shape = (tokens, p.head_dim) if p.single_head else (heads, tokens, p.head_dim)
            return declare(name, p.dtype, shape, align=self.align).cast(
                p.dtype, (1, heads, tokens, p.head_dim)
            )
        if not self.packed:
            strides = run_time_strides(b, name, ("batch", "head", "token"), p.dtype, self.align)
            return declare(
                name, p.dtype, (self.batch, heads, tokens, p.head_dim), strides=strides, align=self.align
            )
        token, head, _ = strides = run_time_strides(b, name, ("token", "head"), p.dtype, self.align)
        array = declare(name, p.dtype, (tokens, heads, p.head_dim), strides=strides, align=self.align)
        return replace(array, shape=(1, heads, tokens, p.head_dim), strides=(token, head, token, 1))

    def _declare_keys(self) -> None:
        b, p = self.b, self.p
        if p.layout == "cache":
            self.caches = declare_caches(b, p, self.batch, min(self.align, 8 * p.kv_dtype.bytes), MAX_LENGTH)
            self.key_counts = declare_indices(b, p, "seq_len", (self.batch,))
            return
        keys = self.tokens if p.plain else b.size("kv_tokens" if self.packed else "kv_len", MAX_LENGTH)
        self.caches = Caches(b, *(self._declare_heads(name, p.n_kv_heads, keys) for name in "kv"))
        if self.packed:
            self.key_counts = declare_indices(b, p, "kv_offsets", (self._offset_count,))

    def work(self, index: Value) -> QueryTile:
        """Tile `index`, below `count`. Late queries come first: under a causal mask they take longest."""
        b, p = self.b, self.p
        raster_heads = p.group * max(n for n in range(1, RASTER_KV_HEADS + 1) if p.n_kv_heads % n == 0)
        q_tiles, groups = b.value(self._q_tiles), p.n_heads // raster_heads
        raster_group = index // raster_heads // q_tiles
        q_tile = index // raster_heads - raster_group * q_tiles
        head, sequence = raster_group % groups * raster_heads + index % raster_heads, raster_group // groups
        start: Index = 0
        queries = b.value(self.tokens)
        if self.q_offsets:
            sequence = self._sequence_of(q_tile, self.q_offsets)
            start, queries = self._span(self.q_offsets, sequence, self.tokens, after_last=MAX_LENGTH)
            q_tile = q_tile - (start // self.tile_q + sequence)
        key_offset, keys = self._keys_of(sequence)

        tiles = (queries + (self.tile_q - 1)) // self.tile_q
        before = select(q_tile < tiles, tiles - 1 - q_tile, tiles) * self.tile_q
        rows = maximum(queries, before) - before
        diagonal = (keys - rows).view(s32)
        end_key = clamped(diagonal + self.tile_q, keys) if p.causal else keys
        first_key = clamped(diagonal - (min(p.window, MAX_LENGTH) - 1), keys) if p.window else 0
        end_key = select(rows == 0, 0, end_key) if self.packed else end_key
        return QueryTile(
            sequence, head, head // p.group, before + start, rows, key_offset, first_key, end_key, diagonal
        )

    def _sequence_of(self, q_tile: Value, offsets: Pointer) -> Value:
        """Binary search for the sequence that owns `q_tile`: the last whose tiles start at or before it."""
        low, high = self.b.var(u32, 0), self.b.var(u32, self._offset_count)
        with self.b.loop("search") as leave:
            leave(high - low <= 1)
            middle = (low + high) // 2
            reached = clamped(load_index(offsets[middle]), self.tokens) // self.tile_q + middle <= q_tile
            low.set(middle, where=reached)
            high.set(middle, where=~reached)
        return low

    def _span(
        self, offsets: Pointer, sequence: Value, tokens: Size, after_last: int = 0
    ) -> tuple[Value, Value]:
        """A sequence's start and length, clamped so that bad offsets cannot reach outside the array."""
        start = clamped(load_index(offsets[sequence]), tokens)
        end = clamped(load_index(offsets[sequence] + 1, sequence < self.batch, after_last), tokens)
        return start, maximum(start, end) - start

    def _keys_of(self, sequence: Value) -> tuple[Index, Value]:
        """Where a sequence's keys start along the token axis, and how many it has."""
        if self.p.layout == "cache":
            return 0, clamped(
                load_index(self.key_counts[sequence], sequence < self.batch), self.caches.capacity()
            )
        if self.p.layout == "packed":
            return self._span(self.key_counts, sequence, self.caches.page_size)
        return 0, self.b.value(self.caches.page_size)

    def first_tile_key(self, work: QueryTile) -> Index:
        """The loop over keys runs from here to `work.end_key`, in steps of `tile_k`."""
        return work.first_key // self.tile_k * self.tile_k

    def outer(self, work: QueryTile) -> Index:
        """The first index of `q` and `y`."""
        return 0 if self.packed or self.p.plain else work.sequence

    def page(self, work: QueryTile, key: Value, where: Value | None = None) -> Index:
        """The first index of the keys and values."""
        return (
            self.caches.listed_page(work.sequence, key, where)
            if self.p.layout == "cache"
            else self.outer(work)
        )

    def key_row(self, cache: Pointer, work: QueryTile, key: Value) -> tuple[Pointer, Value]:
        """A key's row, and whether it may be read: one that no query of the tile sees may hold NaN."""
        seen = key < work.end_key
        if self.p.window:
            seen = seen & (key >= work.first_key)
        page = self.caches.within_pool(self.page(work, key, seen))
        return cache[page, work.kv_head, self.caches.row(key) + work.key_offset], seen

    def query_row(self, array: Pointer, work: QueryTile, row: Value) -> tuple[Pointer, Value]:
        """A row of the tile in `q` or `y`, and whether it exists."""
        return array[self.outer(work), work.head, work.first_row + row], row < work.rows

    def mask(
        self,
        work: QueryTile,
        key: Value,
        rows: Sequence[Value],
        scores: Sequence[Sequence[Value]],
        columns: "Columns",
    ) -> None:
        """In place, give -inf to the scores that a query must not see, in the tile that starts at `key`."""
        b, p, start = self.b, self.p, key.view(s32)
        end, window = work.end_key.view(s32), min(p.window, MAX_LENGTH)
        crosses = start + self.tile_k > (minimum(end, work.diagonal + 1) if p.causal else end)
        if window:
            crosses = crosses | (start < work.diagonal + self.tile_q - window)
        with b.when(crosses, "unmasked"):
            own = start + columns.first.view(s32)
            for row, row_scores in zip(rows, scores, strict=True):
                after = work.diagonal + row.view(s32) + 1
                high, low = (minimum(end, after) if p.causal else end) - own, after - window - own
                for offset, score in zip(columns.offsets, row_scores, strict=True):
                    hidden = (high <= offset) | (low > offset) if window else high <= offset
                    b.move(score, -math.inf, where=hidden)

    def mask_tile(self, work: QueryTile, key: Value, rows: RowValues, s: RegisterTile) -> None:
        """`mask` for a register tile. `rows` says which row of the query tile each of the lane's rows is."""
        columns = Columns(self.b.lane % 4 * 2, s.columns)
        self.mask(work, key, list(rows.values()), [s.row(row) for row in rows], columns)

    def store_lse(self, work: QueryTile, row: Value, result: Partial, where: Value) -> None:
        if self.lse:
            token = work.first_row + row
            at = self.lse[token, work.head] if self.packed else self.lse[work.sequence, work.head, token]
            at.store(result.log_sum_exp(), where=where & (row < work.rows))

    def store_tile(self, work: QueryTile, rows: RowValues, softmax: RowSoftmax, acc: RegisterTile) -> None:
        """The epilogue on tensor cores: normalise the accumulators, and write them and the LSE."""
        for row, in_tile in rows.items():
            self._store_row(work, in_tile, softmax.partial(row, acc))

    def _store_row(self, work: QueryTile, row: Value, result: Partial) -> None:
        """Four lanes, a quad, share the row. Each holds two of every eight columns."""
        p, in_quad = self.p, self.b.lane % 4
        values = result.normalised(self.v_scale)[: p.head_dim // 4]
        y, exists = self.query_row(self.y, work, row)
        self.store_lse(work, row, result, in_quad == 0)
        if p.dtype == f32:
            for i in range(0, len(values), 2):
                store_floats(y + in_quad * 2 + 4 * i, values[i : i + 2], exists)
            return
        words, mine = narrow(values, p.dtype), y + in_quad * 8
        for i in range(0, len(words), 4):
            four = words[i : i + 4]
            where = exists if len(four) == 4 else exists & (in_quad < len(four))
            store_words(mine + 8 * i, _transposed_in_quad((four * 4)[:4], in_quad), where)


@dataclass(frozen=True)
class Columns:
    """The keys of a tile that a thread has scores for: `first` plus each of `offsets`."""

    first: Value
    offsets: Sequence[int]


def _transposed_in_quad(words: Sequence[Value], in_quad: Value) -> list[Value]:
    """Lane t of a quad gets word t of each of the four lanes, so that it can store 16 contiguous bytes."""
    result = list(words)
    for bit in (1, 2):
        odd = (in_quad & bit) != 0
        for low in (i for i in range(4) if not i & bit):
            got = shuffle_xor(select(odd, result[low], result[low | bit]), bit)
            result[low], result[low | bit] = (
                select(odd, got, result[low]),
                select(odd, result[low | bit], got),
            )
    return result
