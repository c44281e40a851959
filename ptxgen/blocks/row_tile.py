"""A row of a matrix, spread over a reduction group of threads.

    rows = RowLaunch(b, schedule, count)
    x = rows.load(x_pointer)
    scale = rsqrt(x.sum_of_squares() / length)
    rows.store((y_pointer, x.map(lambda v: v * scale)))

A row that fits in its group's registers is read once. A longer one is read again, in a loop, by each
reduction and store; the kernel's own code is the same for both.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeAlias

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.reduction_group import WARP, Merge, ReductionGroup, State, merge_each
from ptxgen.blocks.vectors import access_width, load_floats, load_words, store_floats, widen
from ptxgen.expr import Size, ceil_div
from ptxgen.ptx import Builder, Pointer, Value, fma, select

_SHARED_CTA_THREADS = 128
"""Groups of up to a warp share a CTA of this size."""
_CHAIN = 4
"""How many FMAs of a sum of squares form one dependent chain."""


@dataclass(frozen=True)
class RowSchedule:
    length: int
    width: int
    """The elements of one access. It divides the length."""
    threads: int
    """How many threads of one CTA share a row. It is a power of two."""
    ctas: int
    """How many CTAs share a row. If there are several, they form a cluster."""
    vectors: int
    """How many vectors of `width` elements a thread holds at once."""

    @property
    def span(self) -> int:
        """The columns that the group holds at once."""
        return self.threads * self.ctas * self.vectors * self.width


@dataclass(eq=False)
class RowVector:
    """A thread's `width` neighbouring columns, from `base + offset`."""

    base: Value
    offset: int
    inside: Value | None
    """Whether they are part of the row. None if they certainly are."""
    pointers: dict[Pointer, Pointer]
    """Each row's pointer plus `base`, cached so that a thread's vectors share one address register."""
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


RowVectors: TypeAlias = tuple[RowVector, ...]
"""The vectors that a thread holds at once."""
Summarise: TypeAlias = Callable[[RowVectors], State]


class RowLaunch:
    """Launches a reduction group for each of `count` rows. `index` is this thread's row.

    With `length_of`, a row may be shorter than the schedule says, by whole vectors. It must fit the span.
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
        threads, ctas = schedule.threads, schedule.ctas
        groups = _SHARED_CTA_THREADS // threads if threads <= WARP and ctas == 1 else 1
        grid, cluster = ceil_div(count, groups) * ctas, ctas if ctas > 1 else None
        b.launch(grid, threads * groups, cluster=cluster, resident_blocks=resident_blocks)
        b.release_next_kernel()
        self.b, self.schedule, self.group = b, schedule, ReductionGroup(b, threads)
        self.index = b.block.x * groups + b.thread.x // threads if groups > 1 else b.block.x // ctas
        self._exists = self.index < count if groups > 1 else None
        self._length = length_of(self.index) if length_of else None
        self._first = self.group.rank * schedule.width
        self._looped = (schedule.length - 1) // schedule.span * schedule.span
        """The columns before the last span."""
        self._held = None if self._looped else self._vectors(0)
        b.wait_for_previous_kernel()

    @property
    def leader(self) -> Value:
        """True in one thread for each row."""
        first = self.group.rank == 0
        return first if self._exists is None else first & self._exists

    def load(self, row: Pointer, in_order: bool = False) -> "RowTile":
        """A row of f32, f16 or bf16, as f32.

        ptxas puts a load off until shortly before its use, and so may wait for memory twice. It leaves those
        that are `in_order` as they were written.
        """
        width, hint = self.schedule.width, "relaxed.cta" * (in_order and self._held is not None)
        nbytes = width * row.dtype.bytes
        if self._held is None or access_width(row, nbytes) < 4:
            tile = RowTile(self, lambda vector: load_floats(vector.of(row), width, vector.inside, hint))
            for vector in self._held or ():
                vector.values(tile)
            return tile
        words = {
            vector: load_words(vector.of(row), nbytes // 4, vector.inside, hint) for vector in self._held
        }
        return RowTile(self, lambda vector: [v for word in words[vector] for v in widen(word, row.dtype)])

    def store(self, *results: tuple[Pointer, "RowTile"]) -> None:
        """Several results go in one call, so that each may overwrite a row that another is made from."""
        for vectors in self.spans("store"):
            stores = [(vector, row, vector.values(tile)) for vector in vectors for row, tile in results]
            for vector, row, values in stores:
                vector.store(row, values)

    def reduce(self, summarise: Summarise, merge: Merge) -> State:
        """`summarise` makes a state of the vectors that a thread holds at once."""
        state = summarise(self._last())
        if self._looped:
            state = running = [self.b.var(value.dtype, value) for value in state]
            for vectors in self._loop("reduce"):
                for variable, value in zip(running, merge([running, summarise(vectors)], 1), strict=True):
                    variable.set(value)
        return self.group.reduce(state, merge)

    def spans(self, name: str) -> Iterator[RowVectors]:
        """A pass over the row. If the row is held, every pass gets the very same vectors."""
        yield from self._loop(name)
        yield self._last()

    def _loop(self, name: str) -> Iterator[RowVectors]:
        if self._looped:
            for start in self.b.range(0, self._looped, self.schedule.span, name=name):
                yield self._vectors(start)

    def _last(self) -> RowVectors:
        return self._held or self._vectors(self._looped)

    def _vectors(self, start: Value | int) -> RowVectors:
        step, base = self.group.size * self.schedule.width, self._first + start
        left = self.schedule.length - start if isinstance(start, int) else self.schedule.span
        vectors: list[RowVector] = []
        pointers: dict[Pointer, Pointer] = {}
        for offset in range(0, left, step):
            conditions = [] if self._exists is None else [self._exists]
            if self._length is not None:
                conditions.append(base + offset < self._length)
            elif offset + step > left:
                conditions.append(self._first < left - offset)
            inside = tree_reduce(conditions, operator.and_) if conditions else None
            vectors.append(RowVector(base, offset, inside, pointers))
        return tuple(vectors)


@dataclass(frozen=True, eq=False)
class RowTile:
    """A row of f32 values. They are worked out where they are first needed."""

    rows: RowLaunch
    compute: Callable[[RowVector], Sequence[Value]]

    def map(self, function: Callable[..., Value], *others: "RowTile") -> "RowTile":
        def compute(vector: RowVector) -> list[Value]:
            columns = zip(*(vector.values(tile) for tile in (self, *others)), strict=True)
            return [function(*values) for values in columns]

        return RowTile(self.rows, compute)

    def reduce(self, summarise: Callable[[list[Value]], State], merge: Merge, padding: float = 0.0) -> State:
        """`summarise` gets the values that a thread holds at once, with `padding` past the row's end."""
        return self.rows.reduce(
            lambda vectors: summarise(
                [value for vector in vectors for value in vector.padded(self, padding)]
            ),
            merge,
        )

    def sum(self) -> Value:
        return self.reduce(lambda values: [tree_reduce(values)], merge_each(operator.add))[0]

    def sum_of_squares(self) -> Value:
        return self.reduce(lambda values: [sum_of_squares(values)], merge_each(operator.add))[0]


def sum_of_squares(values: Sequence[Value]) -> Value:
    """One thread's share of a sum of squares."""
    chains = [values[start : start + _CHAIN] for start in range(0, len(values), _CHAIN)]
    return tree_reduce([reduce(lambda acc, v: fma(v, v, acc), c[1:], c[0] * c[0]) for c in chains])
