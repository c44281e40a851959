"""Adding up the warps' sums for a few tiles of rows, and handing each total to the epilogue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.row_stream import ROWS
from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import f32, u32
from ptxgen.epilogue import Tail
from ptxgen.ptx import Index, Value, Var, rsqrt
from ptxgen.registry.gemv.engine import PIECE_COLUMNS, Engine, Window
from ptxgen.registry.gemv.parameters import Gemv
from ptxgen.registry.gemv.walk import PANEL_TILES, Turn

_PITCH = ROWS + 4
"""Floats for each row of x, padded so that the lanes of a matrix instruction store to different banks."""
_CONSUMERS = 1
"""The named barrier."""


class Totals:
    def __init__(self, engine: Engine, first_row: Value | int) -> None:
        b, p = engine.b, engine.p
        self.b, self.p, self.engine, self.window, self.first_row = b, p, engine, engine.window, first_row
        self.by_warp = b.shared("warp_sums", f32, (self.window.turn_tiles, self.window.warps, p.m, _PITCH))
        if self.window.count > 1:
            self.carried = b.shared("carried_sums", f32, (PANEL_TILES, p.m, ROWS))
        if p.norm:
            self.runs = self.window.columns // (engine.run_pieces * PIECE_COLUMNS)
            self.squares = b.shared("squares", f32, (p.m, self.runs))

    @staticmethod
    def shared_bytes(p: Gemv, window: Window) -> int:
        squares = window.columns // PIECE_COLUMNS * p.norm
        by_warp, carried = window.turn_tiles * window.warps * _PITCH, PANEL_TILES * ROWS * (window.count > 1)
        return 4 * p.m * (by_warp + carried + squares)

    def add_squares(self, token: Index, run: Value, window: Index, squares: Value) -> None:
        """For the norm. The same warp takes a run in every window, so it can add to its own entry."""
        entry, leads = self.squares[token, run], self.b.lane == 0
        if self.window.count > 1:
            squares += entry.load(where=leads & (self.b.value(window) > 0))
        entry.store(squares, where=leads)

    def meet(self) -> None:
        self.b.barrier(_CONSUMERS, 32 * self.window.warps)

    @contextmanager
    def adding_up(self, tail: Tail, turn: Turn) -> Iterator[Callable[[list[Var]], None]]:
        """Gives what takes each tile's sums in turn. The epilogue's loads go out first, to be in time."""
        b, m, span, tiles = self.b, self.p.m, tail.graph.span, self.window.turn_tiles
        outputs, threads = self.p.outputs_per_block // span, 32 * self.window.warps
        is_last = None if self.window.count == 1 else b.value(turn.window) == self.window.count - 1
        shares = []
        for first in range(0, tiles * m * outputs, threads):
            index = b.thread.x + first
            place, token, row = index // (m * outputs), index // outputs % m, index % outputs
            tile = turn.first + place * b.grid.x
            exists = (place < tiles) & (tile < turn.end)
            where = exists if is_last is None else exists & is_last
            run = tail.run(token + self.first_row, (tile * outputs + row) * span, where=where)
            shares.append((place, token, row, exists, run))
        published = b.var(u32, 0)

        def publish(sums: list[Var]) -> None:
            self.engine.publish(sums, self.by_warp[published, b.thread.x // 32])
            published.set(published + 1)

        yield publish
        b.comment("Add up the warps, and finish the tiles")
        self.meet()
        for place, token, row, exists, run in shares:
            with b.when(exists):
                totals = [self._total(turn, place, token, row + i * outputs) for i in range(span)]
                with b.when(is_last):
                    run.finish(self._normalised(totals, token) if self.p.norm else totals)
        self.meet()

    def _total(self, turn: Turn, place: Value, token: Value, row: Value) -> Value:
        first, step = self.by_warp[place, 0, token, row], self.by_warp.strides[1]
        total = tree_reduce([(first + warp * step).load() for warp in range(self.window.warps)])
        if self.window.count > 1:
            carried = self.carried[place + turn.place, token, row]
            total += carried.load(where=self.b.value(turn.window) > 0)
            carried.store(total)
        return total

    def _normalised(self, totals: list[Value], token: Value) -> list[Value]:
        squares = tree_reduce(load_floats(self.squares[token], self.runs))
        scale = rsqrt(squares * (1 / self.p.k) + self.p.epsilon)
        return [total * scale for total in totals]
