"""Adding up the warps' sums for a tile of rows, and handing each total to the epilogue."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.row_stream import ROWS
from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import f32, u32
from ptxgen.epilogue import Tail
from ptxgen.ptx import Index, Pointer, Value, Var, rsqrt
from ptxgen.registry.gemv.engine import PIECE_COLUMNS, Engine, Window
from ptxgen.registry.gemv.parameters import Gemv

PANEL_TILES = 8
"""If x takes several windows, each serves this many tiles, whose totals wait in shared memory."""

_PITCH = ROWS + 4
"""Floats for each row of x, padded so that the lanes of a matrix instruction store to different banks."""
_CONSUMERS = 1
"""The named barrier."""


class Turn(NamedTuple):
    """A tile's turn at one window of x."""

    tile: Value
    window: Index
    place: Index
    """The tile's, in its panel."""


class Totals:
    def __init__(self, engine: Engine, first_row: Value | int) -> None:
        b, p = engine.b, engine.p
        self.b, self.p, self.engine, self.window, self.first_row = b, p, engine, engine.window, first_row
        self.by_warp = b.shared("warp_sums", f32, (2, self.window.warps, p.m, _PITCH))
        self.side = b.var(u32, 0)
        """Tiles take the two halves of `by_warp` in turn, so that one barrier a tile is enough."""
        if self.window.count > 1:
            self.carried = b.shared("carried_sums", f32, (PANEL_TILES, p.m, ROWS))
        if p.norm:
            self.runs = self.window.count * self.window.columns // (engine.run_pieces * PIECE_COLUMNS)
            self.squares = b.shared("squares", f32, (p.m, self.runs))

    @staticmethod
    def shared_bytes(p: Gemv, window: Window) -> int:
        squares = window.count * window.columns // PIECE_COLUMNS * p.norm
        return 4 * p.m * (2 * window.warps * _PITCH + PANEL_TILES * ROWS * (window.count > 1) + squares)

    def meet(self) -> None:
        self.b.barrier(_CONSUMERS, 32 * self.window.warps)

    @contextmanager
    def tile(self, tail: Tail, turn: Turn) -> Iterator[list[Var]]:
        """Gives the sums to add a tile's stages to. The epilogue's loads go out first, to be in time."""
        b, span = self.b, tail.graph.span
        outputs, threads = self.p.outputs_per_block // span, 32 * self.window.warps
        is_last = None if self.window.count == 1 else b.value(turn.window) == self.window.count - 1
        shares = []
        for first in range(0, self.p.m * outputs, threads):
            index = b.thread.x + first
            token, row, exists = index // outputs, index % outputs, index < self.p.m * outputs
            column = (turn.tile * outputs + row) * span
            run = tail.run(
                token + self.first_row, column, where=exists if is_last is None else exists & is_last
            )
            shares.append((token, row, exists, run))
        sums = self.engine.zeros()
        yield sums

        b.comment("Add up the warps, and finish the tile")
        by_warp = self.by_warp[self.side]
        self.engine.publish(sums, by_warp[b.thread.x // 32])
        self.meet()
        for token, row, exists, run in shares:
            with b.when(exists):
                totals = [self._total(by_warp, turn, token, row + i * outputs) for i in range(span)]
                with b.when(is_last):
                    run.finish(self._normalised(totals, token) if self.p.norm else totals)
        self.side ^= 1

    def _total(self, by_warp: Pointer, turn: Turn, token: Value, row: Value) -> Value:
        first = by_warp[0, token, row]
        total = tree_reduce([(first + warp * by_warp.strides[0]).load() for warp in range(self.window.warps)])
        if self.window.count > 1:
            carried = self.carried[turn.place, token, row]
            total += carried.load(where=self.b.value(turn.window) > 0)
            carried.store(total)
        return total

    def _normalised(self, totals: list[Value], token: Value) -> list[Value]:
        squares = tree_reduce(load_floats(self.squares[token], self.runs))
        scale = rsqrt(squares * (1 / self.p.k) + self.p.epsilon)
        return [total * scale for total in totals]
