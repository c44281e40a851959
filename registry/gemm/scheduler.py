"""Which block sums which steps of which tile. It knows nothing of operands or instructions.

The work is a list of items, which *workers* (clusters, or blocks if there are none) take in turn.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ptxgen.expr import RESIDENT_CLUSTERS, Size, at_most, ceil_div
from ptxgen.ptx import Builder, Index, Value, maximum, minimum, select
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.groups import Groups, TileRow

FEWEST_STREAMED_STEPS = 4
"""Stream-K leaves workers idle rather than give them less."""


class Split(NamedTuple):
    """An item's place among those that add to one tile. Part i leaves its sums in slot `first_slot + i`."""

    counter: Value
    first_slot: Value
    part: Value
    parts: Value | int


@dataclass(frozen=True)
class Work:
    """One item, as this block sees it. It has at least one step; its tile may lie past the last row."""

    matrix: Index
    row: Value
    row_end: Index
    column: Value
    first_step: Index
    end_step: Index
    split: Split | None


class Schedule:
    def __init__(
        self,
        b: Builder,
        config: GemmConfig,
        *,
        rows: Size,
        columns: int,
        depth: int,
        batch: Size | None = None,
        groups: Groups | None = None,
    ) -> None:
        self.b, self.config, self.rows, self.batch, self.groups = b, config, rows, batch, groups
        self.steps = -(-depth // config.tile_k)
        self._height, self._width = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        self._tile_columns = -(-columns // self._width)
        self._overhangs = columns % self._width != 0
        self._streams = config.scheduler == "stream_k"
        self._persistent = self._streams or config.engine == "wgmma"
        each = groups.most_tile_rows(self._height) if groups else ceil_div(rows, self._height)
        self._most_tile_rows = each if batch is None else each * batch
        self._most_tiles = self._most_tile_rows * self._tile_columns

    @property
    def grid(self) -> Size:
        items = self._most_tiles * self.config.split_k
        resident = RESIDENT_CLUSTERS if self._streams else at_most(RESIDENT_CLUSTERS, items)
        return (resident if self._persistent else items) * self.config.cluster

    @property
    def split_counters(self) -> Size:
        return RESIDENT_CLUSTERS if self._streams else self._most_tiles

    @property
    def split_slots(self) -> Size:
        return self.split_counters * (2 if self._streams else self.config.split_k)

    def start(self) -> None:
        """The whole block calls this, after `wait_for_previous_kernel`."""
        b, c = self.b, self.config
        self.worker, self.workers = b.block.x // c.cluster, b.grid.x // c.cluster
        self.rank = b.block.x % c.cluster if c.cluster > 1 else 0
        """Ranks count down a cluster's first column of tiles, then its next."""
        self._tile_rows = self.groups.tabulate(self._height) if self.groups else b.value(self._most_tile_rows)
        tiles = self._tile_rows * self._tile_columns
        self.items = tiles * c.split_k
        if self._streams:
            left_over = tiles % self.workers
            self._whole_tiles, self._streamed_steps = tiles - left_over, left_over * self.steps
            even = (self._streamed_steps + (self.workers - 1)) // self.workers
            self._share = maximum(even, min(FEWEST_STREAMED_STEPS, self.steps))
            self.items = self._whole_tiles + 2 * self.workers

    def works(self, items: Iterable[Value] | None = None) -> Iterator[Work]:
        """A run-time loop over this block's work: the given items, or by default those of its turn."""
        for item in self._items_in_turn() if items is None else items:
            if self._streams:
                yield from self._streamed(item)
            elif (parts := self.config.split_k) > 1:
                tile, part = item // parts, item % parts
                first, end = part * self.steps // parts, (part + 1) * self.steps // parts
                yield self._work(tile, first, end, Split(tile, item - part, part, parts))
            else:
                yield self._work(item, 0, self.steps, None)

    def bounds(self, work: Work) -> dict[str, Any]:
        """What an epilogue's `patch` needs to know of the work."""
        matrix = {"group": work.matrix, "batch": work.matrix}  # the epilogue's frame has one of the two
        return {"row_end": work.row_end, "check_columns": self._overhangs, **matrix}

    def _items_in_turn(self) -> Iterator[Value]:
        if self._persistent:
            yield from self.b.range(self.worker, self.items, self.workers, name="tiles")
        else:
            with self.b.when(self.worker < self.items if self.groups else None):
                yield self.worker

    def _streamed(self, item: Value) -> Iterator[Work]:
        """Whole tiles while every worker gets one. Then its share of steps: in one tile, and the next."""
        steps, share, is_whole = self.steps, self._share, item < self._whole_tiles
        begin = self.worker * share
        tile = begin // steps + select(item >= self._whole_tiles + self.workers, 1, 0)
        origin = tile * steps
        first, end = (
            maximum(begin, origin),
            minimum(minimum(begin + share, self._streamed_steps), origin + steps),
        )
        with self.b.when(is_whole | (first < end)):
            first_worker = origin // share
            parts = select(is_whole, 1, (origin + (steps - 1)) // share - first_worker + 1)
            yield self._work(
                select(is_whole, item, self._whole_tiles + tile),
                select(is_whole, 0, first - origin),
                select(is_whole, steps, end - origin),
                Split(tile, first_worker + tile, self.worker - first_worker, parts),
            )

    def _work(self, tile: Value, first_step: Index, end_step: Index, split: Split | None) -> Work:
        c = self.config
        band, place = tile // (c.band * self._tile_columns), tile % (c.band * self._tile_columns)
        top = band * c.band
        height = minimum(self._tile_rows - top, c.band)
        across = place // height
        matrix, row, row_end = self._tile_row(top + (place - across * height))
        # Every other band runs backwards, to start on the columns that the last one left in L2.
        column = select((band & 1) == 0, across, self._tile_columns - 1 - across) * self._width
        row += self.rank % c.cluster_m * c.tile_m
        column += self.rank // c.cluster_m * c.tile_n
        return Work(matrix, row, row_end, column, first_step, end_step, split)

    def _tile_row(self, index: Value) -> TileRow:
        if self.groups:
            return self.groups.find(index)
        if self.batch is None:
            return TileRow(0, index * self._height, self.rows)
        each = self.b.value(ceil_div(self.rows, self._height))
        return TileRow(index // each, index % each * self._height, self.rows)
