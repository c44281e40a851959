"""Filling a shared tile with the threads' own copies: `cp.async` where possible, else loads and stores."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile
from ptxgen.blocks.vectors import load_words, store_words
from ptxgen.dtypes import s32, u8, u16, u32
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum, select

_SKIPPING_COPIES = (7, 5)
"""The PTX version in which a predicate can make `cp.async` write zeros."""


class TileCopy:
    """One thread's share of copying tiles of one shape: a 16-byte chunk of every panel, in each of `rows`.

    Make it before the loop. Whatever lies outside the source arrives as zeros and is never read.
    """

    def __init__(self, b: Builder, tile: SharedTile, thread: Value, threads: int) -> None:
        chunks_per_row = tile.panel_bytes // CHUNK_BYTES
        self.b = b
        self.row, self.column = thread // chunks_per_row, thread % chunks_per_row * tile.chunk_columns
        self.rows = range(0, tile.rows, threads // chunks_per_row)
        """The rows that this thread copies, as offsets from `row`."""
        self._offsets = {
            first: tile.offset_of(self.row + first, self.column)
            for first in sorted({row % 8 for row in self.rows})
        }
        self._has_last = self.row < tile.rows - self.rows[-1] if tile.rows % self.rows.step else None

    def rows_within(self, count: Index | None) -> list[Value | None]:
        """Whether each of this thread's rows is among the first `count`."""
        left = None if count is None else (self.b.value(count) - self.row).view(s32)
        return [None if left is None else left > first for first in self.rows]

    def chunk(self, tile: SharedTile, row: int, column: int = 0) -> Pointer:
        """This thread's chunk in one of its `rows`, in the panel that starts at `column`."""
        return tile.at(self._offsets[row % 8], row - row % 8, column)

    def start_rows(
        self,
        tile: SharedTile,
        starts: Sequence[Pointer],
        exist: Sequence[Value | None],
        columns: Index | None = None,
        among: range | None = None,
    ) -> None:
        """Copy rows that may lie anywhere. `starts` point to `column` in each of this thread's `rows`.

        Leave `columns` out if it is at least the tile's. It is signed: a negative count copies nothing.
        With `among`, only those of the `rows` that are in it are copied.
        """
        left = None if columns is None else (self.b.value(columns) - self.column) * tile.dtype.bytes
        for panel in range(0, tile.columns, tile.panel_columns):
            nbytes = None if left is None else left - panel * tile.dtype.bytes
            for first, start, exists in zip(self.rows, starts, exist, strict=True):
                if among is not None and first not in among:
                    continue
                with self.b.when(self._has_last if first == self.rows[-1] else None):
                    copy_chunk(self.b, self.chunk(tile, first, panel), start + panel, exists, nbytes)


def copy_chunk(b: Builder, to: Pointer, source: Pointer, exists: Value | None, nbytes: Value | None) -> None:
    """`nbytes` is how much of the source's row is left; it may be negative, or more than a chunk."""
    to, source = to.cast(u8), source.cast(u8)
    width = min(source.alignment, CHUNK_BYTES)
    if width < 4 or not b.supports("cp.async"):
        copy_chunk_now(to, source, exists, nbytes)
        return
    opcode = "cp.async.cg.shared.global.L2::128B" if width == 16 else "cp.async.ca.shared.global"
    b.ptx_version = max(b.ptx_version, _SKIPPING_COPIES)
    for offset in range(0, CHUNK_BYTES, width):
        if nbytes is None or nbytes.residue.alignment >= width:
            where = _wanted(offset, exists, nbytes)
            rest = [] if where is None else [~where]
        else:
            size = minimum(maximum(nbytes.view(s32) - offset, 0), width).view(u32)
            rest = [size if exists is None else select(exists, size, 0)]
        b.asm(opcode, to + offset, source + offset, width, *rest)


def copy_chunk_now(to: Pointer, source: Pointer, exists: Value | None, nbytes: Value | None) -> None:
    """`copy_chunk` by synchronous loads and stores. Both pointers point to bytes."""
    width = min(source.alignment, CHUNK_BYTES, CHUNK_BYTES if nbytes is None else nbytes.residue.alignment)
    words: list[Value] = []
    for offset in range(0, CHUNK_BYTES, width):
        if width >= 4:
            words += load_words(source + offset, width // 4, _wanted(offset, exists, nbytes))
            continue
        element = (source + offset).cast(u16 if width == 2 else u8).load(_wanted(offset, exists, nbytes))
        words.append(words.pop() | element << 8 * (offset % 4) if offset % 4 else element)
    store_words(to, words)


def _wanted(offset: int, exists: Value | None, nbytes: Value | None) -> Value | None:
    conditions = [exists, None if nbytes is None else nbytes.view(s32) > offset]
    known = [condition for condition in conditions if condition is not None]
    return reduce(and_, known) if known else None


def commit_copies(b: Builder) -> None:
    """Close a group of this thread's copies."""
    if b.supports("cp.async"):
        b.asm("cp.async.commit_group")


def wait_for_copies(b: Builder, pending: int = 0) -> None:
    """Wait until at most `pending` of this thread's groups are in flight. Others then need a barrier."""
    if b.supports("cp.async"):
        b.asm("cp.async.wait_group", pending)
