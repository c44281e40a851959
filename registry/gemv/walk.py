"""The loops over a block's tiles and their chunks, which producers and consumers walk alike."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ptxgen.ptx import Builder, Index, Value, minimum
from ptxgen.registry.gemv.chunks import Chunks
from ptxgen.registry.gemv.engine import Window

PANEL_TILES = 8
"""If x takes several windows, each serves this many tiles, whose totals wait in shared memory."""


class Turn(NamedTuple):
    """A few of the block's tiles at one window of x: from `first` up to `end`, a grid apart."""

    first: Value
    end: Index
    window: Index
    place: Index
    """The first tile's, in its panel."""


class Walk:
    def __init__(self, b: Builder, window: Window) -> None:
        self.b, self.window, self._dealt = b, window, 0

    def turns(self, tiles: int, on_window: Callable[[Index], None] = lambda _: None) -> Iterator[Turn]:
        """For the next matrix. If there are several windows, `on_window` is called at the start of each."""
        b, blocks = self.b, self.b.grid.x
        # Each matrix starts with the block at which the one before it stopped.
        own = (b.block.x + blocks - b.value(self._dealt) % blocks) % blocks if self._dealt else b.block.x
        self._dealt += tiles
        if self.window.count == 1:
            for first in b.range(own, tiles, blocks * self.window.turn_tiles, name="turn"):
                yield Turn(first, tiles, 0, 0)
            return
        for panel in b.range(own, tiles, blocks * PANEL_TILES, name="panel"):
            for window in b.range(self.window.count, name="window"):
                on_window(window)
                for place in b.range(0, PANEL_TILES, self.window.turn_tiles, name="turn"):
                    first = panel + place * blocks
                    with b.when(first < tiles):
                        yield Turn(first, tiles, window, place)

    def tiles(self, turn: Turn) -> Iterator[Value]:
        blocks = self.b.grid.x
        end = minimum(turn.first + blocks * self.window.turn_tiles, turn.end)
        return self.b.range(turn.first, end, blocks, name="tile")

    def chunks(self, chunks: Chunks, turn: Turn) -> Iterator[tuple[Value, Value]]:
        """Each of a tile's: its number in the row, and its first column in the window."""
        b, each = self.b, self.window.columns // chunks.columns
        before = turn.window * each
        count = chunks.count if self.window.count == 1 else minimum(chunks.count - b.value(before), each)
        for chunk in b.range(count, name="chunk"):
            yield chunk + before, chunk * chunks.columns
