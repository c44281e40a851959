"""The engine that narrows nothing: f32 multiply-adds, on weights of any format."""

from collections.abc import Sequence

from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import f32
from ptxgen.formats import WeightFormat
from ptxgen.ptx import Builder, Index, Value, Var, fma
from ptxgen.registry.gemv.chunks import Slice
from ptxgen.registry.gemv.engine import CELL_COLUMNS, Engine, Piece, Window, cell_of
from ptxgen.registry.gemv.parameters import Gemv


class FloatEngine(Engine):
    def __init__(self, b: Builder, p: Gemv, window: Window, warp: Value) -> None:
        super().__init__(b, p, window, warp)
        self.cells = b.shared("x", f32, (p.m, window.columns // CELL_COLUMNS, CELL_COLUMNS))

    @classmethod
    def shared_bytes(cls, p: Gemv, window: Window) -> int:
        return 4 * p.m * window.columns

    def store(self, token: Index, pieces: Sequence[Piece]) -> None:
        for column, values, _ in pieces:
            store_floats(self.cells[token, cell_of(column)[0], column % CELL_COLUMNS], values)

    def accumulate(self, sums: list[Var], format: WeightFormat, slices: list[Slice], first: Value) -> None:
        for blocks, part, column in slices:
            for pair in zip(*(format.read_weights(block, part) for block in blocks), strict=True):
                start, count = column + pair[0].column, len(pair[0].weights)
                own, chunk = cell_of(start, first)
                place = self.cells[0, own, (start % CELL_COLUMNS).multiple_of(count)] + chunk * CELL_COLUMNS
                for token in range(self.p.m):
                    x = load_floats(place + token * self.window.columns, count)
                    for total, run in zip(sums[2 * token : 2 * token + 2], pair, strict=True):
                        running: Value = total
                        for weight, value in zip(run.weights, x, strict=True):
                            running = fma(weight, value, running)
                        total.set(running)
