"""The engine that narrows nothing: f32 multiply-adds, on weights of any format."""

from collections.abc import Sequence

from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import f32
from ptxgen.ptx import Index, Value, Var, fma
from ptxgen.registry.gemv.chunks import Chunks, Slice
from ptxgen.registry.gemv.engine import CELL_COLUMNS, Engine, Piece, Release, Window, cell_of
from ptxgen.registry.gemv.parameters import Gemv


class FloatEngine(Engine):
    quarter_stride = 8
    """Shared memory serves neighbours that read the same x in half the time."""

    def declare(self) -> None:
        b, p, window = self.b, self.p, self.window
        self.cells = b.shared("x", f32, (p.m, window.columns // CELL_COLUMNS, CELL_COLUMNS))

    @classmethod
    def shared_bytes(cls, p: Gemv, window: Window) -> int:
        return 4 * p.m * window.columns

    def store(self, token: Index, pieces: Sequence[Piece]) -> None:
        for column, values, _ in pieces:
            store_floats(self.cells[token, cell_of(column)[0], column % CELL_COLUMNS], values)

    def accumulate(
        self, sums: list[Var], chunks: Chunks, slices: list[Slice], first: Index, release: Release
    ) -> None:
        for blocks, part, column in slices:
            for pair in zip(*(chunks.format.read_weights(block, part) for block in blocks), strict=True):
                start, count = column + pair[0].column, len(pair[0].weights)
                own, chunk = cell_of(start, self.b.value(first))
                place = self.cells[0, own, (start % CELL_COLUMNS).multiple_of(count)] + chunk * CELL_COLUMNS
                for token in range(self.p.m):
                    x = load_floats(place + token * self.window.columns, count)
                    for total, run in zip(sums[2 * token : 2 * token + 2], pair, strict=True):
                        running: Value = total
                        for weight, value in zip(run.weights, x, strict=True):
                            running = fma(weight, value, running)
                        total.set(running)
        release()
