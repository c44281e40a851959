"""What every loop over query tiles shares: the arguments, a tile's rows and keys, masks and the epilogue."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ptxgen.blocks.online_softmax import Partial, RowSoftmax
from ptxgen.blocks.register_tile import RegisterTile, RowValues
from ptxgen.blocks.vectors import narrow, store_floats, store_words
from ptxgen.dtypes import f32, s32, u8
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum, select, shuffle_xor
from ptxgen.registry.attention.buffers import (
    MAX_LENGTH,
    Caches,
    CacheScales,
    clamped,
    declare_caches,
    declare_indices,
    run_time_strides,
)
from ptxgen.registry.attention.masks import Masks
from ptxgen.registry.attention.parameters import Prefill
from ptxgen.registry.common.indices import load_index

RASTER_KV_HEADS = 8
"""The KV heads in a raster group. Tiles run one group at a time, so that the keys they share stay in L2."""
WHOLE = 0xFFFFFFFF
"""The slot of a tile that has all of its keys."""


class Extents(NamedTuple):
    """Where a sequence's queries and keys lie."""

    sequence: Index
    first_token: Index
    queries: Value
    key_offset: Index
    """Where the sequence starts along the token axis of packed keys."""
    keys: Value
    key_start: Index


@dataclass(frozen=True)
class QueryTile:
    """A tile's rows are some tokens' queries, with `heads` for each. Keys count within their sequence."""

    sequence: Index
    head: Value
    """The first of the tile's query heads."""
    first_token: Value
    """Where the tile starts along the token axis of `q` and `y`."""
    tokens: Value
    """A varlen batch has some tiles with none."""
    key_offset: Index
    first_key: Index
    end_key: Value
    """The tile's queries see the keys from `first_key` up to, but not including, this one."""
    diagonal: Value
    """As an s32, the position of the tile's first query: the last key that it sees under a causal mask."""
    key_start: Index
    first_new_key: Index
    """As an s32, the position of the sequence's first query. A tree mask's columns count from here."""
    slot: Index = WHOLE
    """Where a split of the tile's keys leaves its partial result. The first split's slot is odd."""


@dataclass(frozen=True)
class Columns:
    """The keys of a tile that a thread has scores for: `first` plus each of `offsets`."""

    first: Value
    offsets: Sequence[int]


class PrefillTiles(ABC):
    """A kernel's arguments, which the constructor declares. A subclass deals the tiles out to the CTAs.

    In every layout, arrays appear here as [outer, heads, tokens, head_dim]. `packed` holds for the varlen
    layouts, whose sequences lie end to end along the token axis.
    """

    heads = 1
    """How many query heads a tile has. They all have the same KV head."""

    def __init__(self, b: Builder, p: Prefill, tile_q: int, tile_k: int) -> None:
        self.b, self.p, self.tile_q, self.tile_k = b, p, tile_q, tile_k
        self.align = 16 if p.tensor_cores else 0
        self.packed = p.layout != "dense"
        if p.layout == "packed":
            self.offset_count: Size = b.size("offset_count", min(p.batch_size, MAX_LENGTH) + 1)
            self.batch = self.offset_count - 1
        else:
            self.batch = 1 if p.plain else b.size("batch", p.batch_size)
            self.offset_count = self.batch + 1
        self.tokens = self.batch
        if p.layout != "decode":
            self.tokens = b.size("tokens" if self.packed else "seq_len", min(p.seq_len, MAX_LENGTH))
        self.q = self._declare_heads("q", p.n_heads, self.tokens, p.head_dim)
        self.q_offsets = declare_indices(b, p, "q_offsets", (self.offset_count,)) if p.has_offsets else None
        self._declare_keys()
        self.scales, self.masks, self._tree = CacheScales(b, p), Masks(b, p, self.batch), None
        if p.mask:
            tokens = (self.tokens,) if self.packed else (self.batch, self.tokens)
            self._tree = b.input("mask", u8, (*tokens, b.size("mask_width", MAX_LENGTH)))
        self.y = self._declare_heads("y", p.n_heads, self.tokens, p.value_size)
        lse_shape = (self.tokens, p.n_heads) if self.packed else (self.batch, p.n_heads, self.tokens)
        self.lse = b.output("lse", f32, lse_shape) if p.lse else None

    def _declare_heads(self, name: str, heads: int, tokens: Size, size: int) -> Pointer:
        b, p = self.b, self.p
        declare = b.output if name == "y" else b.input
        if p.plain:
            shape = (tokens, size) if p.single_head else (heads, tokens, size)
            return declare(name, p.dtype, shape, align=self.align).cast(p.dtype, (1, heads, tokens, size))
        if not self.packed:
            strides = run_time_strides(b, name, ("batch", "head", "token"), p.dtype, self.align)
            return declare(
                name, p.dtype, (self.batch, heads, tokens, size), strides=strides, align=self.align
            )
        token, head, _ = strides = run_time_strides(b, name, ("token", "head"), p.dtype, self.align)
        array = declare(name, p.dtype, (tokens, heads, size), strides=strides, align=self.align)
        return replace(array, shape=(1, heads, tokens, size), strides=(token, head, token, 1))

    def _declare_keys(self) -> None:
        b, p = self.b, self.p
        if p.has_caches:
            self.caches = declare_caches(b, p, self.batch, min(self.align, 8 * p.kv_dtype.bytes), MAX_LENGTH)
            self._key_counts = declare_indices(b, p, "seq_len", (self.batch,))
            return
        keys = self.tokens if p.plain else b.size("kv_tokens" if self.packed else "kv_len", MAX_LENGTH)
        k = self._declare_heads("k", p.n_kv_heads, keys, p.head_dim)
        self.caches = Caches(
            b, k, k if p.latent else self._declare_heads("v", p.n_kv_heads, keys, p.value_size)
        )
        if self.packed:
            self._key_counts = declare_indices(b, p, "kv_offsets", (self.offset_count,))
        elif p.lengths:
            self._key_counts = declare_indices(b, p, "lengths", (self.batch,))

    @abstractmethod
    def launch(self, threads: int, is_persistent: bool) -> None:
        """A persistent kernel has one CTA on each SM."""

    def plan(self) -> None:  # noqa: B027
        """The whole CTA calls this first, once earlier kernels have finished."""

    @abstractmethod
    def works(self, whole_cta: bool) -> Iterator[QueryTile]:
        """A run-time loop over this CTA's tiles, for all of its threads or else for one warp."""

    def launch_last(self) -> None:  # noqa: B027
        """Emit any launch that must follow."""

    @property
    def tile_tokens(self) -> int:
        return self.tile_q // self.heads

    @property
    def raster_heads(self) -> int:
        p = self.p
        return p.group * max(n for n in range(1, RASTER_KV_HEADS + 1) if p.n_kv_heads % n == 0)

    def extents(self, sequence: Value) -> Extents:
        """The padding after the last offset counts as one more sequence, with no keys."""
        b, p, exists = self.b, self.p, sequence < self.batch if self.packed else None
        first_token: Index = 0
        key_offset: Index = 0
        queries, keys = b.value(self.tokens), b.value(self.caches.page_size)
        if self.q_offsets:
            first_token, queries = self._span(self.q_offsets, sequence, self.tokens, after_last=MAX_LENGTH)
        elif self.packed:
            first_token, queries = sequence, select(sequence < self.batch, 1, 0)
        if p.layout == "packed":
            key_offset, keys = self._span(self._key_counts, sequence, self.caches.page_size)
        elif p.has_caches or p.lengths:
            keys = clamped(load_index(self._key_counts[sequence], exists), self.caches.capacity())
        return Extents(sequence, first_token, queries, key_offset, keys, self.masks.start(sequence, exists))

    def _span(
        self, offsets: Pointer, sequence: Value, tokens: Size, after_last: int = 0
    ) -> tuple[Value, Value]:
        """A sequence's start and length, clamped so that bad offsets cannot reach outside the array."""
        start = clamped(load_index(offsets[sequence]), tokens)
        end = clamped(load_index(offsets[sequence] + 1, sequence < self.batch, after_last), tokens)
        return start, maximum(start, end) - start

    def tile_count(self, extents: Extents) -> Value:
        """How many tiles a sequence has for each set of `heads`."""
        return (extents.queries + (self.tile_tokens - 1)) // self.tile_tokens

    def tile_of(self, extents: Extents, index: Value, head: Value) -> QueryTile:
        """Late queries come first, as under a causal mask they take longest. One past the last is empty."""
        p, (sequence, first_token, queries, key_offset, keys, start) = self.p, extents
        tiles = self.tile_count(extents)
        before = select(index < tiles, tiles - 1 - index, tiles) * self.tile_tokens
        left = maximum(queries, before) - before
        diagonal, tokens = (keys - left).view(s32), minimum(left, self.tile_tokens)
        end_key = clamped(diagonal + self.tile_tokens, keys) if p.causal else keys
        first_key: Index = 0
        if p.hides_early_keys:
            first_key = clamped(self.masks.first_key(diagonal, start), keys)
            end_key = select(first_key < end_key, end_key, 0)
        end_key = select(left == 0, 0, end_key) if self.packed or p.causal else end_key
        first_new_key = (keys - queries).view(s32) if p.mask else 0
        keys_seen = key_offset, first_key, end_key, diagonal, start, first_new_key
        return QueryTile(sequence, head, before + first_token, tokens, *keys_seen)

    def first_tile_key(self, work: QueryTile) -> Value:
        """The loop over keys runs from here to `work.end_key`, in steps of `tile_k`."""
        return self.b.value(work.first_key // self.tile_k * self.tile_k)

    def kv_head(self, work: QueryTile) -> Value:
        return work.head // self.p.group

    def outer(self, work: QueryTile) -> Index:
        """The first index of `q` and `y`."""
        return 0 if self.packed or self.p.plain else work.sequence

    def page(self, work: QueryTile, key: Value, where: Value | None = None) -> Index:
        """The first index of the keys and values."""
        return self.caches.listed_page(work.sequence, key, where) if self.p.has_caches else self.outer(work)

    def key_row(self, cache: Pointer, work: QueryTile, key: Value) -> tuple[Pointer, Value]:
        """A key's row, and whether it may be read: one that no query of the tile sees may hold NaN."""
        seen = key < work.end_key
        if self.p.hides_early_keys:
            seen = seen & (key >= work.first_key)
        page = self.caches.within_pool(self.page(work, key, seen))
        return cache[page, self.kv_head(work), self.caches.row(key) + work.key_offset], seen

    def query_row(self, array: Pointer, work: QueryTile, row: Value) -> tuple[Pointer, Value]:
        """A row of the tile in `q` or `y`, and whether it exists."""
        token = row // self.heads
        head = work.head + row % self.heads
        return array[self.outer(work), head, work.first_token + token], token < work.tokens

    def mask(
        self,
        work: QueryTile,
        key: Value,
        rows: Sequence[Value],
        scores: Sequence[Sequence[Value]],
        columns: Columns,
    ) -> None:
        """In place, give -inf to the scores that a query must not see, in the tile that starts at `key`."""
        b, p, start, end = self.b, self.p, key.view(s32), work.end_key.view(s32)
        crosses = start + self.tile_k > (minimum(end, work.diagonal + 1) if p.causal else end)
        if p.hides_early_keys:
            last = work.diagonal + work.tokens.view(s32) - 1
            crosses = crosses | (start < self.masks.first_key(last, work.key_start))
        with b.when(crosses, "unmasked"):
            own = start + columns.first.view(s32)
            for row, row_scores in zip(rows, scores, strict=True):
                position = work.diagonal + (row // self.heads).view(s32)
                high = (minimum(end, position + 1) if p.causal else end) - own
                low = self.masks.first_key(position, work.key_start) - own if p.hides_early_keys else None
                for offset, score in zip(columns.offsets, row_scores, strict=True):
                    b.move(
                        score,
                        -math.inf,
                        where=high <= offset if low is None else (high <= offset) | (low > offset),
                    )
        if self._tree is None:
            return
        with b.when(start + self.tile_k > work.first_new_key, "older_keys"):
            own, width = start + columns.first.view(s32) - work.first_new_key, b.value(self._tree.shape[-1])
            for row, row_scores in zip(rows, scores, strict=True):
                token = row // self.heads
                listed = select(token < work.tokens, width, 0)
                entries = (self._tree if self.packed else self._tree[work.sequence])[work.first_token + token]
                for offset, score in zip(columns.offsets, row_scores, strict=True):
                    column = (own + offset).view(width.dtype)
                    b.move(score, -math.inf, where=entries[column].load(column < listed, otherwise=1) == 0)

    def mask_tile(self, work: QueryTile, key: Value, rows: RowValues, s: RegisterTile) -> None:
        """`mask` for a register tile. `rows` says which row of the query tile each of the lane's rows is."""
        columns = Columns(self.b.lane % 4 * 2, s.columns)
        self.mask(work, key, list(rows.values()), [s.row(row) for row in rows], columns)

    def results(
        self, work: QueryTile, row: Value, result: Partial, leads: Value
    ) -> Iterator[tuple[Pointer, Value, list[Value]]]:
        """Finish a row. This gives the array for its values, whether it exists, and this lane's values.

        The lane that `leads` writes the LSE. A subclass may give the choice of two arrays, each in a branch.
        """
        head, (y, exists) = work.head + row % self.heads, self.query_row(self.y, work, row)
        result = self.masks.with_sink(result, head)
        self.store_lse(work, row, result.log_sum_exp, leads & exists)
        yield y, exists, result.normalised(self.scales.of("v", self.kv_head(work)))

    def store_lse(self, work: QueryTile, row: Value, lse: Callable[[], Value], where: Value) -> None:
        if self.lse:
            token, head = work.first_token + row // self.heads, work.head + row % self.heads
            entry = self.lse[token, head] if self.packed else self.lse[work.sequence, head, token]
            entry.store(lse(), where)

    def store_tile(
        self, work: QueryTile, rows: RowValues, softmax: RowSoftmax, acc: RegisterTile, left: Index = 0
    ) -> None:
        """The epilogue on tensor cores, for accumulators that start at column `left`.

        Four lanes, a quad, share a row. Each holds two of every eight columns.
        """
        in_quad, size = self.b.lane % 4, self.p.value_size
        for row, in_tile in rows.items():
            result = softmax.partial(row, acc)
            for y, exists, values in self.results(work, in_tile, result, in_quad + left == 0):
                if y.dtype == f32:
                    for i in range(0, min(len(values), size // 4), 2):
                        store_floats(y + left + in_quad * 2 + 4 * i, values[i : i + 2], exists)
                    continue
                words, mine = narrow(values[: size // 4], y.dtype), y + left + in_quad * 8
                for i in range(0, len(words), 4):
                    four = words[i : i + 4]
                    where = exists if len(four) == 4 else exists & (in_quad < len(four))
                    store_words(mine + 8 * i, _transposed_in_quad((four * 4)[:4], in_quad), where)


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
