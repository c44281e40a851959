"""A warp's scales or zero points for a panel and a window. The next ones arrive in a second half."""

from ptxgen.blocks.row_stream import ROWS
from ptxgen.blocks.tile_copy import copy_chunk
from ptxgen.blocks.tiles import CHUNK_BYTES
from ptxgen.ptx import Builder, Index, Pointer, Value
from ptxgen.registry.mixed.codes import load_scales
from ptxgen.registry.mixed.few_rows.layout import PANEL, WARP_GROUPS, WARPS


class Table:
    def __init__(self, b: Builder, buffer: Pointer, stored_as: str, warp: Value) -> None:
        self.b, self.buffer, self.stored_as = b, buffer, stored_as
        self.halves = b.shared(buffer.name, buffer.dtype, (WARPS, 2, PANEL, WARP_GROUPS, ROWS))[warp]

    def fetch(self, half: Index, panel: Value, first_group: Value) -> None:
        b, each, tile_entries = self.b, CHUNK_BYTES // self.buffer.dtype.bytes, WARP_GROUPS * ROWS
        for first in range(0, PANEL * tile_entries, 32 * each):
            index = b.lane * each + first
            place, group, row = index // tile_entries, index // ROWS % WARP_GROUPS, index % ROWS
            column = (panel + place * b.grid.x) * ROWS + row
            exists = (column < self.buffer.shape[1]) & (first_group < self.buffer.shape[0])
            with b.when(place < PANEL if 32 * each > PANEL * tile_entries else None):
                source = self.buffer[first_group + group, column]
                copy_chunk(b, self.halves[half] + index, source, exists, None)

    def read(self, half: Value, place: Value, group: int) -> list[Value]:
        """For the lane's two rows."""
        own = self.halves[half, place, 0, self.b.lane // 4]
        return [load_scales(own + (group * ROWS + down), 1, self.stored_as)[0] for down in (0, 8)]
