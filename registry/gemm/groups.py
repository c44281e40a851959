"""Rows that come in groups of unequal size, given by offsets on the device. No tile spans two groups."""

from typing import NamedTuple

from ptxgen.blocks.reduce import warp_scan
from ptxgen.dtypes import DType, s32, u32
from ptxgen.expr import Size, ceil_div
from ptxgen.ptx import Builder, Index, Value, maximum, minimum, select, shuffle
from ptxgen.registry.indices import load_index


class TileRow(NamedTuple):
    """A row of tiles."""

    matrix: Index
    """Its place in the batch, or its group."""
    row: Value
    row_end: Index


def table_bytes(groups: int) -> int:
    return 8 * (groups + 1)


class Groups:
    """Offsets are clamped to the rows and to the offsets before them, so no value is unsafe."""

    def __init__(self, b: Builder, count: int, rows: Size, dtype: DType = s32) -> None:
        self.b, self.count, self.rows = b, count, rows
        self._offsets = b.input("offsets", dtype, (count + 1,))

    def most_tile_rows(self, height: int) -> Size:
        return ceil_div(self.rows, height) + (self.count - 1)

    def tabulate(self, height: int) -> Value:
        """Note each group's first row and first row of tiles, and count those rows. For the whole block."""
        b = self.b
        self._height, self._table = height, b.shared("groups", u32, (self.count + 1, 2), align=8)
        b.comment("One warp works out where each group's tiles start")
        with b.when(b.thread.x < 32):
            row, tiles = b.var(s32, 0), b.var(u32, 0)
            for first in b.range(0, self.count + 1, 32, name="groups"):
                group = first + b.lane
                start, end = self._bounds(group, row)
                own = ((end - start).view(u32) + (height - 1)) // height
                so_far = warp_scan(own, b.lane) + tiles
                self._table[group].store([start.view(u32), so_far - own], group <= self.count)
                row.set(shuffle(end, 31))
                tiles.set(shuffle(so_far, 31))
        b.barrier()
        return self._table[self.count, 1].load()

    def _bounds(self, group: Value, taken: Value) -> tuple[Value, Value]:
        """Each lane's group's first row and its end, when the groups before lane 0's end at `taken`."""
        last_row = self.b.value(self.rows).view(s32)
        first, end = (
            minimum(load_index(self._offsets[g], g <= self.count), last_row) for g in (group, group + 1)
        )
        start = warp_scan(maximum(first, taken), self.b.lane, maximum)
        return start, maximum(end, start)

    def find(self, tile_row: Value) -> TileRow:
        """By bisection: the last group whose tiles start at `tile_row` or before."""
        group = self.b.value(0)
        for bit in reversed(range((self.count - 1).bit_length())):
            further = minimum(group + (1 << bit), self.count)
            group = select(self._table[further, 1].load() <= tile_row, further, group)
        entry = self._table[group]
        start, first_tile = entry.load_vector(2)
        return TileRow(group, start + (tile_row - first_tile) * self._height, (entry + 2).load())


class MaskedGroups(Groups):
    """Each group has a matrix of `rows` rows to itself, of which the first `counts[group]` are in use."""

    def __init__(self, b: Builder, count: int, rows: Size) -> None:
        self.b, self.count, self.rows = b, count, rows
        self._counts = b.input("counts", s32, (count,))

    def most_tile_rows(self, height: int) -> Size:
        return ceil_div(self.rows, height) * self.count

    def find(self, tile_row: Value) -> TileRow:
        group, row, row_end = super().find(tile_row)
        start = self._table[group, 0].load()
        return TileRow(group, row - start, row_end - start)

    def _bounds(self, group: Value, taken: Value) -> tuple[Value, Value]:
        """As if the rows in use lay end to end."""
        given = self._counts[group].load(group < self.count)
        used = minimum(maximum(given, 0), self.b.value(self.rows).view(s32))
        end = warp_scan(used, self.b.lane) + taken
        return end - used, end
