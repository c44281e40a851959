"""The warps' sums for a panel, and adding them up."""

from ptxgen.blocks.mma import Atom
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.row_stream import ROWS
from ptxgen.dtypes import f32
from ptxgen.epilogue import Tail
from ptxgen.ptx import Builder, Index, Pointer, Value
from ptxgen.registry.mixed.few_rows.layout import PANEL, WARPS, meet_consumers


class Totals:
    def __init__(self, b: Builder, rows: int, warp: Value) -> None:
        self.b, self.eights, self.warp = b, rows // 8, warp
        self.sums = b.shared("sums", f32, (WARPS, PANEL, self.eights, 32, 4))

    def _homes(self, warp: Index, place: Value) -> list[Pointer]:
        """Of a lane's four sums, for each eight rows of x."""
        return [self.sums[warp, place, eight, self.b.lane] for eight in range(self.eights)]

    def so_far(self, place: Value, window: Value) -> list[list[Value]]:
        """This warp's sums for a tile of the panel, from the windows before this one."""
        return [home.load_vector(4, window > 0) for home in self._homes(self.warp, place)]

    def keep(self, place: Value, sums: list[list[Value]]) -> None:
        for home, four in zip(self._homes(self.warp, place), sums, strict=True):
            home.store(four)

    def finish(self, tail: Tail, atom: Atom, tile: Value, exists: Value, factor: Value) -> None:
        """`tile` is this warp's. The next window's x makes the warps meet before they keep more sums."""
        b = self.b
        places = (atom.sum_place(b.lane, i) for i in range(4 * self.eights))
        runs = [tail.run(token, tile * ROWS + row) for row, token in places]
        meet_consumers(b)
        parts = [
            [value for home in self._homes(warp, self.warp) for value in home.load_vector(4, exists)]
            for warp in range(WARPS)
        ]
        for run, values in zip(runs, zip(*parts, strict=True), strict=True):
            run.finish([tree_reduce(values) * factor])
