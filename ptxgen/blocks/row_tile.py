"""A row of a matrix, spread over a team of threads.

    rows = Rows(b, schedule, count)
    x = rows.load(x_pointer)
    scale = rsqrt(x.sum_of_squares() / length)
    rows.store((y_pointer, x.map(lambda v: v * scale)))

A row that fits in its team's registers is read once. A longer one is read again, in a loop, by each reduction
and store; the kernel's own code is the same for both.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeAlias

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.team import WARP, Merge, State, Team, each
from ptxgen.blocks.vectors import access_width, load_floats, load_words, store_floats, widen
from ptxgen.expr import Size, ceil_div
from ptxgen.ptx import Builder, Pointer, Value, fma, select

_SHARED_BLOCK_THREADS = 128
"""Teams of up to a warp share a block of this size."""
_CHAIN = 4
"""Multiply-adds that wait for each other."""


@dataclass(frozen=True)
class RowSchedule:
    length: int
    width: int
    """The elements of one access. It divides the length."""
    threads: int
    """For one row in one block: a power of two."""
    blocks: int
    """For one row: a cluster, if there are several."""
    pieces: int
    """The accesses that a thread holds at once."""

    @property
    def span(self) -> int:
        """The columns that the team holds at once."""
        return self.threads * self.blocks * self.pieces * self.width


@dataclass(eq=False)
class Piece:
    """A thread's `width` neighbouring columns, from `base + offset`."""

    base: Value
    offset: int
    inside: Value | None
    """Whether they are part of the row. None if they certainly are."""
    pointers: dict[Pointer, Pointer]
    """Rows, advanced to `base`."""
    known: dict["RowTile", Sequence[Value]] = field(default_factory=dict)

    def of(self, row: Pointer) -> Pointer:
        if row not in self.pointers:
            self.pointers[row] = row + self.base
        return self.pointers[row] + self.offset

    def values(self, tile: "RowTile") -> Sequence[Value]:
        if tile not in self.known:
            self.known[tile] = tile.compute(self)
        return self.known[tile]

    def padded(self, tile: "RowTile", padding: float) -> Sequence[Value]:
        inside, values = self.inside, self.values(tile)
        return values if inside is None else [select(inside, value, padding) for value in values]

    def store(self, row: Pointer, values: Sequence[Value]) -> None:
        store_floats(self.of(row), values, self.inside)


Pieces: TypeAlias = tuple[Piece, ...]
"""Those that a thread holds at once."""
Summarise: TypeAlias = Callable[[Pieces], State]


class Rows:
    """Launches a team for each of `count` rows. `index` is this thread's row.

    With `length_of`, a row may be shorter than the schedule says, by whole accesses; it must fit the span.
    `resident_blocks` goes to `b.launch`.
    """

    def __init__(
        self,
        b: Builder,
        schedule: RowSchedule,
        count: Size,
        length_of: Callable[[Value], Value] | None = None,
        resident_blocks: int | None = None,
    ) -> None:
        threads, blocks = schedule.threads, schedule.blocks
        teams = _SHARED_BLOCK_THREADS // threads if threads <= WARP and blocks == 1 else 1
        grid, cluster = ceil_div(count, teams) * blocks, blocks if blocks > 1 else None
        b.launch(grid, threads * teams, cluster=cluster, resident_blocks=resident_blocks)
        b.release_next_kernel()
        self.b, self.schedule, self.team = b, schedule, Team(b, threads)
        self.index = b.block.x * teams + b.thread.x // threads if teams > 1 else b.block.x // blocks
        self._exists = self.index < count if teams > 1 else None
        self._length = length_of(self.index) if length_of else None
        self._first = self.team.member * schedule.width
        self._looped = (schedule.length - 1) // schedule.span * schedule.span
        """The columns before the last span."""
        self._held = None if self._looped else self._pieces(0)
        b.wait_for_previous_kernel()

    @property
    def leader(self) -> Value:
        """True in one thread for each row."""
        first = self.team.member == 0
        return first if self._exists is None else first & self._exists

    def load(self, row: Pointer, in_order: bool = False) -> "RowTile":
        """A row of f32, f16 or bf16, as f32.

        ptxas puts a load off until shortly before its use, and so may wait for memory twice. It leaves those
        that are `in_order` as they were written.
        """
        width, hint = self.schedule.width, "relaxed.cta" * (in_order and self._held is not None)
        nbytes = width * row.dtype.bytes
        if self._held is None or access_width(row, nbytes) < 4:
            tile = RowTile(self, lambda piece: load_floats(piece.of(row), width, piece.inside, hint))
            for piece in self._held or ():
                piece.values(tile)
            return tile
        words = {piece: load_words(piece.of(row), nbytes // 4, piece.inside, hint) for piece in self._held}
        return RowTile(self, lambda piece: [v for word in words[piece] for v in widen(word, row.dtype)])

    def store(self, *results: tuple[Pointer, "RowTile"]) -> None:
        """Several results go in one call, so that each may overwrite a row that another is made from."""
        for pieces in self.spans("store"):
            stores = [(piece, row, piece.values(tile)) for piece in pieces for row, tile in results]
            for piece, row, values in stores:
                piece.store(row, values)

    def reduce(self, summarise: Summarise, merge: Merge) -> State:
        """`summarise` makes a state of the pieces that a thread holds at once."""
        state = summarise(self._last())
        if self._looped:
            state = running = [self.b.var(value.dtype, value) for value in state]
            for pieces in self._loop("reduce"):
                for variable, value in zip(running, merge([running, summarise(pieces)], 1), strict=True):
                    variable.set(value)
        return self.team.reduce(state, merge)

    def spans(self, name: str) -> Iterator[Pieces]:
        """A pass over the row. If the row is held, every pass gets the very same pieces."""
        yield from self._loop(name)
        yield self._last()

    def _loop(self, name: str) -> Iterator[Pieces]:
        if self._looped:
            for start in self.b.range(0, self._looped, self.schedule.span, name=name):
                yield self._pieces(start)

    def _last(self) -> Pieces:
        return self._held or self._pieces(self._looped)

    def _pieces(self, start: Value | int) -> Pieces:
        step, base = self.team.size * self.schedule.width, self._first + start
        left = self.schedule.length - start if isinstance(start, int) else self.schedule.span
        pieces: list[Piece] = []
        pointers: dict[Pointer, Pointer] = {}
        for offset in range(0, left, step):
            conditions = [] if self._exists is None else [self._exists]
            if self._length is not None:
                conditions.append(base + offset < self._length)
            elif offset + step > left:
                conditions.append(self._first < left - offset)
            inside = tree_reduce(conditions, operator.and_) if conditions else None
            pieces.append(Piece(base, offset, inside, pointers))
        return tuple(pieces)


@dataclass(frozen=True, eq=False)
class RowTile:
    """A row of f32 values. They are worked out where they are first needed."""

    rows: Rows
    compute: Callable[[Piece], Sequence[Value]]

    def map(self, function: Callable[..., Value], *others: "RowTile") -> "RowTile":
        def compute(piece: Piece) -> list[Value]:
            columns = zip(*(piece.values(tile) for tile in (self, *others)), strict=True)
            return [function(*values) for values in columns]

        return RowTile(self.rows, compute)

    def reduce(self, summarise: Callable[[list[Value]], State], merge: Merge, padding: float = 0.0) -> State:
        """`summarise` gets the values that a thread holds at once, with `padding` past the row's end."""
        return self.rows.reduce(
            lambda pieces: summarise([value for piece in pieces for value in piece.padded(self, padding)]),
            merge,
        )

    def sum(self) -> Value:
        return self.reduce(lambda values: [tree_reduce(values)], each(operator.add))[0]

    def sum_of_squares(self) -> Value:
        def summarise(values: list[Value]) -> State:
            chains = [values[start : start + _CHAIN] for start in range(0, len(values), _CHAIN)]
            return [
                tree_reduce([reduce(lambda total, v: fma(v, v, total), c[1:], c[0] * c[0]) for c in chains])
            ]

        return self.reduce(summarise, each(operator.add))[0]
