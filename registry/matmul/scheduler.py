"""The tile scheduler: which CTA multiplies which k-tiles of which output tile.

The work is a list of items. *Workers*, which are clusters or else single CTAs, take them round-robin, or from
an atomic counter (`DynamicScheduler`). Nothing here knows of operands or instructions.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ptxgen.blocks.pipeline import Ring, arrive_remote
from ptxgen.dtypes import u32
from ptxgen.expr import MULTIPROCESSORS, RESIDENT_CLUSTERS, Size, at_most
from ptxgen.ptx import Builder, Index, Value, maximum, minimum, select
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.rows import Rows, SummedRows, TileRow

MIN_STREAM_K_TILES = 4
"""Stream-K leaves workers idle rather than give them fewer k-tiles."""
SMS_IN_CLUSTERS = {1: 132, 2: 132, 3: 114, 4: 120, 8: 120}
"""How many SMs of an H100 or H200 clusters of each size are sure to fill. A cluster cannot span two GPCs."""
_GPCS = (8, *[16] * 7)
"""The SMs that each GPC is sure to have for clusters of more than two CTAs."""


def resident_ctas(cluster: int, blocks: int) -> int:
    """How many CTAs are sure to run at once on an H100 or H200, in such clusters, with `blocks` on an SM."""
    groups = _GPCS if cluster > 2 else [SMS_IN_CLUSTERS[1]]
    return sum(sms * blocks // cluster * cluster for sms in groups)


class Split(NamedTuple):
    """An item is split `own` of its tile's `total`. Split i leaves its partials in slot `first_slot + i`."""

    counter: Value
    first_slot: Value
    own: Value
    total: Value | int


@dataclass(frozen=True)
class Work:
    """One item, as this CTA sees it. It has at least one k-tile; its tile may lie past the last row.

    With summed rows its k-tiles count through all the chosen matrices, and only its `parts` are like that.
    """

    matrix: Index
    row: Value
    row_end: Index
    column: Value
    first_k_tile: Index
    end_k_tile: Index
    split: Split | None

    def k_tiles(self, b: Builder, name: str) -> Iterator[Value]:
        return b.range(self.first_k_tile, self.end_k_tile, name=name)


class Schedule:
    def __init__(self, b: Builder, config: GemmConfig, rows: Rows, n: int, k: int) -> None:
        self.b, self.config, self.rows = b, config, rows
        self.k_tiles = cdiv(k, config.tile_k)
        self._height, self._width = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        self._tile_columns = cdiv(n, self._width)
        self._overhangs = n % self._width != 0
        self._is_stream_k = config.scheduler == "stream_k"
        owns_its_tile = not config.is_warp_specialised or config.scheduler == "in_cluster"
        self._is_persistent = self._is_stream_k or not owns_its_tile
        max_tiles = rows.max_tile_rows(self._height) * self._tile_columns
        items = max_tiles * config.split_k
        resident: Size = RESIDENT_CLUSTERS
        if rows.layout.is_unsorted:  # Any room beyond `blocks` is left for the next launch to start in.
            resident = at_most(resident, MULTIPROCESSORS * config.blocks)
        resident = resident if self._is_stream_k else at_most(resident, items)
        self.grid: Size = (resident if self._is_persistent else items) * config.cluster
        self.split_counters: Size = RESIDENT_CLUSTERS if self._is_stream_k else max_tiles
        self.split_slots: Size = self.split_counters * (2 if self._is_stream_k else config.split_k)

    def start(self, prefetch: Callable[[], None] = lambda: None) -> None:
        """The whole CTA calls this. It lets the next kernel start, and waits for earlier ones (PDL).

        If the work is known before that wait, `prefetch` is called then.
        """
        b, layout = self.b, self.rows.layout
        if layout.settled or layout.kind in ("dense", "batched"):
            b.release_next_kernel()
            self._count_items()
            prefetch()
            b.wait_for_previous_kernel()
        else:
            self.rows.wait_for_routing()
            self._count_items()

    def _count_items(self) -> None:
        b, c = self.b, self.config
        self.worker, self.workers = b.block.x // c.cluster, b.grid.x // c.cluster
        self.rank = b.block.x % c.cluster if c.cluster > 1 else 0
        """Ranks count down a cluster's first column of tiles, then its next."""
        self._tile_rows = self.rows.count_tile_rows(self._height)
        tiles = self._tile_rows * self._tile_columns
        self.items, self._depth = tiles * c.split_k, self._matrices() * self.k_tiles
        if self._is_stream_k:
            left_over = tiles % self.workers
            self._whole_tiles, self._shared_k_tiles = tiles - left_over, left_over * self._depth
            even = (self._shared_k_tiles + (self.workers - 1)) // self.workers
            self._share = maximum(even, min(MIN_STREAM_K_TILES, self.k_tiles))
            self.items = self._whole_tiles + 2 * self.workers

    def _matrices(self) -> Index:
        """How many lie end to end along k. Where none was chosen, a tile must still be written."""
        return maximum(self.rows.chosen.count, 1) if isinstance(self.rows, SummedRows) else 1

    def works(self, items: Iterable[Value] | None = None) -> Iterator[Work]:
        """A run-time loop over this CTA's work: the given items, or by default its round-robin share."""
        for item in self._round_robin() if items is None else items:
            if self._is_stream_k:
                yield from self._stream_k(item)
            elif (splits := self.config.split_k) > 1:
                tile, own = item // splits, item % splits
                first, end = own * self._depth // splits, (own + 1) * self._depth // splits
                yield self._work(tile, first, end, Split(tile, item - own, own, splits))
            else:
                yield self._work(item, 0, self._depth, None)

    def parts(self, work: Work) -> Iterator[Work]:
        """The work's k-tiles in each matrix. For summed rows this is a run-time loop, which may be empty."""
        b, each = self.b, self.k_tiles
        if not isinstance(self.rows, SummedRows):
            yield work
            return
        done, end = b.var(u32, work.first_k_tile), minimum(self.rows.chosen.count * each, work.end_k_tile)
        with b.loop("matrices") as leave:
            leave(done >= end)
            first = done % each
            last = minimum(first + (end - done), each)
            yield replace(work, matrix=self.rows.chosen[done // each], first_k_tile=first, end_k_tile=last)
            done += last - first

    def bounds(self, work: Work) -> dict[str, Any]:
        """What an epilogue's `patch` needs to know of the work."""
        return self.rows.bounds(TileRow(work.matrix, work.row, work.row_end)) | {
            "check_columns": self._overhangs
        }

    def _round_robin(self) -> Iterator[Value]:
        if self._is_persistent:
            yield from self.b.range(self.worker, self.items, self.workers, name="tiles")
        else:
            with self.b.when(self.worker < self.items if self.rows.layout.has_unused_tiles else None):
                yield self.worker

    def _stream_k(self, item: Value) -> Iterator[Work]:
        """Whole tiles while every worker gets one. Then its share of k-tiles, which may span two tiles."""
        each, share, is_whole = self._depth, self._share, item < self._whole_tiles
        begin = self.worker * share
        tile = begin // each + select(item >= self._whole_tiles + self.workers, 1, 0)
        origin = tile * each
        first = maximum(begin, origin)
        end = minimum(minimum(begin + share, self._shared_k_tiles), origin + each)
        with self.b.when(is_whole | (first < end)):
            first_worker = origin // share
            splits = select(is_whole, 1, (origin + (each - 1)) // share - first_worker + 1)
            yield self._work(
                select(is_whole, item, self._whole_tiles + tile),
                select(is_whole, 0, first - origin),
                select(is_whole, each, end - origin),
                Split(tile, first_worker + tile, self.worker - first_worker, splits),
            )

    def _work(self, tile: Value, first_k_tile: Index, end_k_tile: Index, split: Split | None) -> Work:
        """Rasterise: go down each column of a raster group before the next column."""
        c = self.config
        group, index = tile // (c.band * self._tile_columns), tile % (c.band * self._tile_columns)
        top = group * c.band
        height = minimum(self._tile_rows - top, c.band)
        tile_column = index // height
        matrix, row, row_end = self.rows.find(top + (index - tile_column * height))
        # Every other group runs backwards, to start on the columns that the last one left in L2.
        column = select((group & 1) == 0, tile_column, self._tile_columns - 1 - tile_column) * self._width
        row = self.b.value(row) + self.rank % c.cluster_m * c.tile_m
        column += self.rank // c.cluster_m * c.tile_n
        return Work(matrix, row, row_end, column, first_k_tile, end_k_tile, split)


class DynamicScheduler:
    """One thread of a cluster draws items from an atomic counter, and passes them to all its CTAs.

    A worker's first item is its own number. It draws once after each item, so there are `items` draws.
    """

    def __init__(self, b: Builder, schedule: Schedule, readers: int) -> None:
        """Each CTA has `readers` warps or lone threads that go through `items`."""
        self.b, self.schedule = b, schedule
        config = schedule.config
        ahead = 2 if config.pingpong else 1
        self._counter = b.workspace("next_item", u32, (1,), zeroed=True)
        self._ring = Ring.declare(b, "items", ahead, consumers=readers * config.cluster)
        self._drawn = b.shared("items", u32, (ahead,))

    def serve(self) -> None:
        """For one thread of each CTA."""
        b, schedule = self.b, self.schedule
        b.comment("Draw the items; the last draw of the launch takes the counter back to zero")
        with b.when(schedule.rank == 0):
            item, slot = b.var(u32, schedule.worker), self._ring.slot()
            with b.loop("draw") as leave:
                leave(item >= schedule.items)
                slot.wait_empty()
                b.asm("fence.acq_rel.cluster")
                drawn = b.asm("atom.global.inc.u32", self._counter, schedule.items - 1, returns=u32)
                item.set(drawn + schedule.workers)
                for rank in range(schedule.config.cluster):
                    here = self._drawn[slot.stage].address
                    there = b.asm("mapa.shared::cluster.u32", here, rank, returns=u32)
                    b.asm("st.shared::cluster.u32", (there,), item)
                    arrive_remote(slot.full, rank, release=True)
                slot.advance()

    def items(self, whole_warp: bool) -> Iterator[Value]:
        """A run-time loop over this worker's items."""
        b = self.b
        item, slot = b.var(u32, self.schedule.worker), self._ring.slot()
        with b.loop("tiles") as leave:
            leave(item >= self.schedule.items)
            yield item.copy()
            slot.wait_full()
            b.asm("fence.acq_rel.cluster")
            item.set(self._drawn[slot.stage].load())
            if whole_warp:
                b.sync_warp()
            arrive_remote(slot.empty, 0, b.lane == 0 if whole_warp else None, release=True)
            slot.advance()
