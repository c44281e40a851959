"""The schedule for a serving step: any mix of decodes, drafts and prompt chunks, dealt out evenly.

A tile holds all the query heads of a KV head for each of its tokens, so they share one read of the keys.
Every CTA works out the same plan from the lengths, and then draws *items* from an atomic counter:

- A sequence with many queries has an item for each tile. Its tiles run side by side, and share keys in L2.
- The other sequences' tiles are *streamed*, as in stream-K: their keys lie end to end on a line, which is cut
  into equal *ranges*, each an item. A tile that a cut splits leaves partial results, which a second launch
  merges in the order of the keys. So the bits do not depend on which CTA drew what.

A *gang* of items takes the same range at the same time, and so shares it in L2. Its members have the query
heads that do not fit in one tile, or neighbouring KV heads whose short rows lie in the same lines of memory.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ptxgen.blocks.online_softmax import Partial
from ptxgen.blocks.reduce import warp_scan
from ptxgen.dtypes import s32, u32
from ptxgen.expr import MULTIPROCESSORS, at_least
from ptxgen.ptx import Builder, Pointer, Value, maximum, minimum, select, shuffle
from ptxgen.registry.attention.buffers import clamped
from ptxgen.registry.attention.parameters import Prefill, ServingStep
from ptxgen.registry.attention.prefill_tiles import RASTER_KV_HEADS, WHOLE, Extents, PrefillTiles, QueryTile
from ptxgen.registry.attention.splits import Header, Splits

_START_COST = 2
"""What starting and ending a tile takes, in key tiles."""
_RASTER_BYTES = 20 << 20
"""Each half of an H100's L2 has 25 MB, and keeps its own copy of what its SMs read."""
_LONG_ROW_BYTES = 256
_NEIGHBOURS = 4
"""Up to so many KV heads form a gang, if their rows are shorter than `_LONG_ROW_BYTES`."""
_CTAS_PER_SM = 2
"""The kernels on `mma.sync` and on CUDA cores need two CTAs to fill an SM."""


class SequenceWork(NamedTuple):
    """A sequence's part in the plan."""

    tiles: Value
    """How many query tiles it has for each set of heads."""
    first_key_tile: Value
    key_tiles: Value
    """What each of its tiles takes of the line, beside `_START_COST`."""
    is_streamed: Value


class BalancedTiles(PrefillTiles):
    def __init__(self, b: Builder, p: Prefill, tile_q: int, tile_k: int) -> None:
        super().__init__(b, p, tile_q, tile_k)
        assert isinstance(p, ServingStep)
        self.heads = max(n for n in range(1, max(tile_q // p.draft, 1) + 1) if p.group % n == 0)
        has_short_rows = p.head_dim * p.kv_dtype.bytes < _LONG_ROW_BYTES
        self._gang_kv_heads = math.gcd(p.n_kv_heads, _NEIGHBOURS) if has_short_rows else 1
        self.gang = self._gang_kv_heads * p.group // self.heads
        self._sequences = self.offset_count if self.packed else self.batch
        """The padding of a packed batch counts as one."""

    def launch(self, threads: int, is_persistent: bool) -> None:
        b, per_sm = self.b, 1 if is_persistent else _CTAS_PER_SM
        self._ranges = at_least(MULTIPROCESSORS * per_sm // self.gang, 1)
        self._counter = b.workspace("next_item", u32, (1,), zeroed=True)
        self.splits = Splits(self, self._ranges * self.gang, self.gang)
        b.launch(self._ranges * self.gang, threads, resident_blocks=1)

    def launch_last(self) -> None:
        self.splits.merge()

    def _measure(self, extents: Extents) -> SequenceWork:
        """Streamed tiles all count as long as the sequence's longest, so it must have few queries."""
        b, tiles, keys = self.b, self.tile_count(extents), extents.keys
        first = self.masks.first_key((keys - extents.queries).view(s32), extents.key_start)
        first_tile = clamped(first, keys) // self.tile_k
        key_tiles = maximum((keys + (self.tile_k - 1)) // self.tile_k - first_tile, 1)
        leaves_sms_idle = 4 * tiles * (self.p.n_heads // self.heads) <= 3 * b.grid.x
        is_streamed = (tiles == 1) | leaves_sms_idle & (4 * extents.queries <= key_tiles * self.tile_k)
        return SequenceWork(tiles, first_tile, key_tiles, is_streamed)

    def plan(self) -> None:
        """Find for each sequence the whole tiles before it, and the length of the line before it."""
        b, p, count = self.b, self.p, self.b.value(self._sequences)
        self._table = b.shared("plan", u32, (p.batch_size + 2, 2), align=8)
        b.comment("Plan: measure each sequence, and add them up.")
        for sequence in b.range(b.thread.x, count, b.threads, name="measure"):
            load = self._measure(self.extents(sequence))
            length = load.tiles * (p.n_kv_heads // self._gang_kv_heads) * (load.key_tiles + _START_COST)
            whole = select(load.is_streamed, 0, load.tiles * (p.n_heads // self.heads))
            self._table[sequence].store([whole, select(load.is_streamed, length, 0)])
        b.barrier()
        with b.when(b.thread.x < 32):
            totals = [b.var(u32, 0), b.var(u32, 0)]
            for first in b.range(0, count + 1, 32, name="add_up"):
                entry, exists = self._table[first + b.lane], first + b.lane <= count
                own = entry.load_vector(2, first + b.lane < count)
                so_far = [warp_scan(value, b.lane) + total for value, total in zip(own, totals, strict=True)]
                entry.store([after - value for after, value in zip(so_far, own, strict=True)], exists)
                for total, after in zip(totals, so_far, strict=True):
                    total.set(shuffle(after, 31))
        b.barrier()

    def works(self, whole_cta: bool) -> Iterator[QueryTile]:
        """A CTA's first item is its own number. It draws once after each, so the counter wraps to zero."""
        b, leads = self.b, self.b.thread.x == 0 if whole_cta else self.b.lane == 0
        drawn = b.shared("drawn", u32, (1,)) if whole_cta else None
        whole_tiles, length = self._table[self._sequences].load_vector(2)
        items, ranges, item = whole_tiles + b.grid.x, b.grid.x // self.gang, b.var(u32, b.block.x)
        share = maximum((length + ranges - 1) // ranges, 1)
        with b.loop("items") as leave:
            leave(item >= items)
            is_whole, worker = item < whole_tiles, item - whole_tiles
            self.splits.clear(worker, leads & ~is_whole)
            at = b.var(u32, select(is_whole, item, worker // self.gang * share))
            end = select(is_whole, item + 1, minimum(at + share, length))
            with b.loop("tiles") as next_item:
                next_item(at >= end)
                work, has_keys, following = self._work(is_whole, worker, at, end, share, leads)
                at.set(following)
                with b.when(has_keys):
                    yield work
            number = b.var(u32, 0)
            b.asm("atom.global.inc.u32", number, self._counter, items - 1, where=leads)
            if drawn is None:
                item.set(shuffle(number, 0) + b.grid.x)
            else:
                b.barrier()
                drawn.store(number, leads)
                b.barrier()
                item.set(drawn.load() + b.grid.x)

    def _sequence_at(self, at: Value, column: Value) -> tuple[Value, Value]:
        """The last sequence that starts at or before `at` in a column of the plan, and where it starts."""
        b = self.b
        low, high = b.var(u32, 0), b.var(u32, self._sequences)
        with b.loop("search") as leave:
            leave(high - low <= 1)
            middle = (low + high) // 2
            reached = self._table[middle, column].load() <= at
            low.set(middle, where=reached)
            high.set(middle, where=~reached)
        return low, self._table[low, column].load()

    def _raster_kv_heads(self, extents: Extents) -> Value:
        """A raster group has as many KV heads as leave its keys and values in L2."""
        p, chosen = self.p, self.b.value(1)
        row_bytes = (p.head_dim + p.value_size * (not p.latent)) * p.kv_dtype.bytes
        for heads in range(2, RASTER_KV_HEADS + 1):
            if p.n_kv_heads % heads == 0:
                chosen = select(extents.keys <= _RASTER_BYTES // (heads * row_bytes), heads, chosen)
        return chosen

    def _work(
        self, is_whole: Value, worker: Value, at: Value, end: Value, share: Value, leads: Value
    ) -> tuple[QueryTile, Value, Value]:
        """The whole tile `at`, or the part of a range from `at` that lies in one tile.

        It also gives whether that part has any of the tile's key tiles, and where the next tile starts.
        """
        p, (sequence, start) = self.p, self._sequence_at(at, select(is_whole, 0, 1))
        extents = self.extents(sequence)
        load = self._measure(extents)
        raster = select(is_whole, self._raster_kv_heads(extents) * (p.group // self.heads), 1)
        each = select(is_whole, 1, load.key_tiles + _START_COST)
        index = (at - start) // each
        raster_group = index // (raster * load.tiles)
        q_tile = index // raster - raster_group * load.tiles
        streamed_head = (raster_group * self.gang + worker % self.gang) * self.heads
        head = select(is_whole, (raster_group * raster + index % raster) * self.heads, streamed_head)
        work = self.tile_of(extents, q_tile, head)

        following = start + (index + 1) * each
        origin = following - load.key_tiles
        first_range, own_range = origin // share, worker // self.gang
        count = (following - 1) // share - first_range + 1
        has_keys, is_split = is_whole | (origin < end), ~is_whole & (count > 1)
        slot = select(is_split, 2 * worker + (own_range == first_range).to(u32), WHOLE)
        header = Header(sequence, work.first_token, work.tokens, head, own_range - first_range, count)
        self.splits.announce(slot, header, leads & is_split & has_keys)

        def key_at(place: Value) -> Value:
            return (load.first_key_tile + minimum(maximum(place, origin), following) - origin) * self.tile_k

        first_key = maximum(select(is_split, key_at(at), 0), work.first_key)
        end_key = minimum(select(is_split, key_at(end), work.end_key), work.end_key)
        end_key = select(first_key < end_key, end_key, 0)
        return replace(work, slot=slot, first_key=first_key, end_key=end_key), has_keys, following

    def results(
        self, work: QueryTile, row: Value, result: Partial, leads: Value
    ) -> Iterator[tuple[Pointer, Value, list[Value]]]:
        slot = self.b.value(work.slot)
        with self.b.when(slot == WHOLE):
            yield from super().results(work, row, result, leads)
        with self.b.otherwise():
            exists = row // self.heads < work.tokens
            result = self.masks.with_sink(result, work.head + row % self.heads, slot % 2 == 1)
            self.splits.lse[slot, row].store(result.log_sum_exp(), leads & exists)
            yield (
                self.splits.values[slot, row],
                exists,
                result.normalised(self.scales.of("v", self.kv_head(work))),
            )
