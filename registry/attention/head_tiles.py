"""The plain schedule: a tile is one head's queries with all their keys, and its number says which."""

from collections.abc import Iterator

from ptxgen.dtypes import u32
from ptxgen.expr import MULTIPROCESSORS, at_most, ceil_div
from ptxgen.ptx import Builder, Pointer, Value, minimum, select
from ptxgen.registry.attention.buffers import clamped
from ptxgen.registry.attention.parameters import Prefill
from ptxgen.registry.attention.prefill_tiles import PrefillTiles, QueryTile
from ptxgen.registry.common.indices import load_index


class Pairing:
    """Under a causal mask, a head's ith longest tile and its ith shortest always add up to the same work.

    With several raster groups, the tiles' costs fall and rise again, and reversed waves no longer even them
    out. So two waves hold whole pairs, folded so that a CTA gets both tiles of one. With an odd number of
    tiles, the longest is paired with an empty one. A single raster group does better with no pairs.
    """

    def __init__(self, b: Builder, q_tiles: Value, heads: Value, raster_heads: int) -> None:
        self.b, self.is_on = b, (heads > raster_heads) & (q_tiles > 1) & (heads * q_tiles > b.grid.x)
        self.per_head = select(self.is_on, (q_tiles + 1) // 2, q_tiles)
        """How many pairs a head has, or with no pairing how many tiles."""
        self.count = select(self.is_on, 2, 1) * self.per_head * heads

    def pair_at(self, index: Value) -> tuple[Value, Value]:
        """The pair that a place in the waves belongs to, and whether that is its second tile."""
        place = index % (2 * self.b.grid.x)
        before = (index - place) // 2
        pairs = minimum(self.count // 2 - before, self.b.grid.x)
        is_second = self.is_on & (place >= pairs)
        first = select(self.is_on, before + place, index)
        return select(is_second, before + 2 * pairs - 1 - place, first), is_second


class HeadTiles(PrefillTiles):
    def __init__(self, b: Builder, p: Prefill, tile_q: int, tile_k: int) -> None:
        super().__init__(b, p, tile_q, tile_k)
        if self.q_offsets:
            # The lengths are on the device, so the grid is an upper bound. Sequence i owns the tiles from
            # offsets[i] // tile_q + i on, which is enough even if every sequence ends in a partial tile.
            self._q_tiles = self.tokens // tile_q + self.offset_count
            self._count = self._q_tiles * p.n_heads * at_most(self.offset_count, 1)
        else:
            self._q_tiles = 1 if self.packed else ceil_div(self.tokens, tile_q)
            self._count = self._q_tiles * p.n_heads * self.batch

    def launch(self, threads: int, is_persistent: bool) -> None:
        if is_persistent:
            self.b.launch(at_most(self._count, MULTIPROCESSORS), threads, resident_blocks=1)
        else:
            self.b.launch(self._count, threads)

    def works(self, whole_cta: bool) -> Iterator[QueryTile]:
        """Later tiles are cheaper, so a persistent kernel takes every other wave in reverse order."""
        b = self.b
        if whole_cta:
            work = self._work(b.block.x)
            b.exit(where=work.tokens == 0)
            yield work
            return
        count, in_wave, pairing = b.value(self._count), b.var(u32, b.block.x), None
        if self.p.causal and not self.packed:
            pairing = Pairing(
                b, b.value(self._q_tiles), b.value(self.batch * self.p.n_heads), self.raster_heads
            )
            count = pairing.count
        for first in b.range(0, count, b.grid.x, name="tiles"):
            index = first + in_wave
            in_wave.set(b.grid.x - 1 - in_wave)
            with b.when(index < count):
                yield self._work(index, pairing)

    def _work(self, index: Value, pairing: Pairing | None = None) -> QueryTile:
        q_tiles, groups = self.b.value(self._q_tiles), self.p.n_heads // self.raster_heads
        if pairing:
            (index, is_second), q_tiles = pairing.pair_at(index), pairing.per_head
        raster_group = index // self.raster_heads // q_tiles
        q_tile = index // self.raster_heads - raster_group * q_tiles
        head = raster_group % groups * self.raster_heads + index % self.raster_heads
        if pairing:
            q_tile = select(is_second, 2 * q_tiles - 1 - q_tile, q_tile)
        if not self.q_offsets:
            return self.tile_of(self.extents(raster_group // groups), q_tile, head)
        extents = self.extents(self._sequence_of(q_tile, self.q_offsets))
        return self.tile_of(extents, q_tile - (extents.first_token // self.tile_q + extents.sequence), head)

    def _sequence_of(self, q_tile: Value, offsets: Pointer) -> Value:
        """Binary search for the sequence that owns `q_tile`: the last whose tiles start at or before it."""
        low, high = self.b.var(u32, 0), self.b.var(u32, self.offset_count)
        with self.b.loop("search") as leave:
            leave(high - low <= 1)
            middle = (low + high) // 2
            reached = clamped(load_index(offsets[middle]), self.tokens) // self.tile_q + middle <= q_tile
            low.set(middle, where=reached)
            high.set(middle, where=~reached)
        return low
