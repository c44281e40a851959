"""A window of x, on its way through shared memory to the warps' registers.

Every block reads the same bytes at once, and all else waits for them. Through a tensor map they come several
times sooner than by `cp.async` or plain bulk copies. It is slow to fill in what lies outside the array, so
each row of x is a box of its own, and a last window in part is read from further back.
"""

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.tile_copy import copy_chunk
from ptxgen.blocks.tiles import SharedTile, load_matrices
from ptxgen.blocks.tma import TensorMap, finish_reads
from ptxgen.dtypes import u32
from ptxgen.ptx import Builder, Pointer, Value, minimum
from ptxgen.registry.mixed.few_rows.layout import LINE, WARP_COLUMNS, WARPS, WINDOW, X_LINES, meet_consumers


class Activations:
    """Make it before the block's barriers are published."""

    def __init__(self, b: Builder, buffer: Pointer, k: int, rows: int) -> None:
        self.b, self.buffer, self.k, self.rows, self.m = b, buffer, k, rows, b.value(buffer.shape[0])
        self.columns = min(k, WINDOW)
        self.lines = SharedTile.declare(b, "x", buffer.dtype, rows * X_LINES, LINE)
        self.map = None
        if b.target.sm in (90, 100):
            folded = buffer.cast(buffer.dtype, (buffer.shape[0], k // LINE, LINE))
            self.map = TensorMap.declare(b, "x_map", folded, self.lines, self.columns // LINE)
            self.map.prefetch(where=b.thread.x == 0)
            self.arrived, self.parity = MBarrier.array(b, "x_arrived", 1, arrivals=1), b.var(u32, 0)

    def _first_column(self, window: Value) -> Value:
        return minimum(window * WINDOW, self.k - self.columns) if self.k % WINDOW else window * WINDOW

    def fetch(self, window: Value, warp: Value) -> None:
        b, first = self.b, self._first_column(window)
        if self.map:
            self.arrived.arrive_expecting(self.m * (self.columns * self.buffer.dtype.bytes), b.thread.x == 0)
            mine = b.lane * WARPS + warp
            box = self.lines.band(mine * X_LINES, self.map.box_rows)
            self.map.load(box, [mine, first // LINE, 0], self.arrived, where=mine < self.m)
            return
        own = b.thread.x * self.lines.chunk_columns
        source = self.buffer[0, first + own]
        for row in range(self.rows):
            to = self.lines.at(self.lines.place(own // LINE + row * X_LINES, own % LINE))
            copy_chunk(b, to, source + row * self.k, (self.m > row) & (own < self.columns), None)

    def take(self, window: Value, column: Value) -> list[list[Value]]:
        """For each eight rows, the `b` of all of a warp's instructions in turn. Wait for `cp.async` first.

        The last row of x stands in for those beyond it, whose sums are dropped at the end.
        """
        if self.map:
            self.arrived.wait(self.parity)
            self.parity.set(self.parity ^ 1)
        else:
            meet_consumers(self.b)
        line = (column - self._first_column(window)) // LINE
        rows = (minimum(self.b.lane % 8 + first, self.m - 1) for first in range(0, self.rows, 8))
        x = [self._fragments(row * X_LINES + line) for row in rows]
        if self.map:
            finish_reads(self.b)
        meet_consumers(self.b)
        return x

    def _fragments(self, first_line: Value) -> list[Value]:
        tile, chunk = self.lines, self.lines.chunk_columns
        places = (tile.place(first_line + i, self.b.lane // 8 * chunk) for i in range(WARP_COLUMNS // LINE))
        rows = [tile.at(place, 0, column) for place in places for column in range(0, LINE, 4 * chunk)]
        return [word for row in rows for word in load_matrices(row)]
