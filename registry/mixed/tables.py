"""Scales and zero points, which travel through shared memory beside the operands of the `mma` loop.

A table whose entries change along k has a ring of its own, a slot longer than the operands'. So a step's slot
may still be read after the barrier that frees its stage.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from ptxgen.blocks.tiles import CHUNK_BYTES
from ptxgen.blocks.vectors import load_words, store_words
from ptxgen.dtypes import f32, u32
from ptxgen.ptx import Builder, Pointer, Value, select
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.operands import Operand
from ptxgen.registry.gemm.scheduler import Work
from ptxgen.registry.mixed.codes import load_scales


def table_shape(c: GemmConfig, group: int, side: int) -> tuple[int, int, int]:
    """Slots, groups in a step, and entries for each."""
    return (c.stages + 1, max(c.tile_k // group, 1), side) if group else (1, 1, side)


class _Piece(NamedTuple):
    """What one thread copies with one instruction."""

    entry: Value
    """Its first, within a slot."""
    source: Pointer
    """In the first group."""
    exists: Value


class Table(ABC):
    _piece_bytes: int

    def __init__(self, b: Builder, c: GemmConfig, buffer: Pointer, group: int, side: int, axis: int) -> None:
        """`axis` is the one of `buffer` that counts the groups."""
        self.b, self.tile_k, self.buffer, self.group, self.side = b, c.tile_k, buffer, group, side
        self._slots, self._rows, _ = shape = table_shape(c, group, side)
        self._groups, self._stride = buffer.shape[axis], buffer.strides[axis]
        self._memory = b.shared(buffer.name, buffer.dtype, shape)

    def begin(self, work: Work, first: Value) -> None:
        b, each = self.b, self._piece_bytes // self.buffer.dtype.bytes
        indices = [b.thread.x * each + start for start in range(0, self._rows * self.side, b.threads * each)]
        self._pieces = [_Piece(index, *self._locate(work, index % self.side)) for index in indices]
        self._own = self._lane_place(first)
        if self.group:
            self._step, self._writing, self._reading = (
                b.var(u32, work.first_step),
                b.var(u32, 0),
                b.var(u32, 0),
            )
        else:
            self._copy(self._memory[0], 0)

    def copy_next(self) -> None:
        if self.group:
            self._copy(
                self._memory[self._writing], self._step * self._rows // max(self.group // self.tile_k, 1)
            )
            self._step += 1
            self._writing.set(self._following(self._writing))

    def end_step(self) -> None:
        if self.group:
            self._reading.set(self._following(self._reading))

    def _following(self, slot: Value) -> Value:
        return select(slot == self._slots - 1, 0, slot + 1)

    def _entries(self, k: int, count: int) -> Iterator[tuple[int, Pointer]]:
        """This lane's, in each eight of `count`, for the weights or activations at `k` in the step."""
        row = self._memory[self._reading, k // self.group] if self.group else self._memory
        own = row + self._own
        return ((offset, own + offset) for offset in range(0, count, 8))

    def _copy(self, slot: Pointer, first_group: Value | int) -> None:
        b, nbytes = self.b, self._piece_bytes
        for piece in self._pieces:
            group = piece.entry // self.side + first_group
            source, exists = piece.source + group * self._stride, piece.exists & (group < self._groups)
            to, takes_part = slot + piece.entry, piece.entry < self._rows * self.side
            if b.supports("cp.async"):
                b.asm(
                    "cp.async.ca.shared.global",
                    to,
                    source,
                    nbytes,
                    select(exists, nbytes, 0),
                    where=takes_part,
                )
            else:
                store_words(to, load_words(source, nbytes // 4, exists & takes_part), takes_part)

    @abstractmethod
    def _locate(self, work: Work, entry: Value) -> tuple[Pointer, Value]:
        """Where the first group's entry for a row or column of the tile is, and whether it exists."""

    @abstractmethod
    def _lane_place(self, first: Value) -> Value:
        """The entry for this lane's first sum, in a warp that starts at `first`."""


class ColumnTable(Table):
    """Of the weights: `[groups, padded_n]` for each matrix."""

    _piece_bytes = CHUNK_BYTES

    def __init__(self, b: Builder, c: GemmConfig, buffer: Pointer, group: int, stored_as: str) -> None:
        super().__init__(b, c, buffer, group, c.tile_n, axis=-2)
        self._stored_as, self._part = stored_as, c.part_n

    def read(self, k: int) -> dict[int, list[Value]]:
        """For this lane's two columns in each eight of the warp's."""
        return {
            across: load_scales(pointer, 2, self._stored_as)
            for across, pointer in self._entries(k, self._part)
        }

    def _locate(self, work: Work, entry: Value) -> tuple[Pointer, Value]:
        matrix = self.buffer[work.matrix] if len(self.buffer.shape) == 3 else self.buffer
        column = work.column + entry
        return matrix + column, column < matrix.shape[1]

    def _lane_place(self, first: Value) -> Value:
        return first + self.b.lane % 4 * 2


class RowTable(Table):
    """Of the activations: f32, `[rows, groups]`, and gathered as they are."""

    _piece_bytes = f32.bytes

    def __init__(self, b: Builder, c: GemmConfig, scales: Operand, group: int) -> None:
        super().__init__(b, c, scales.buffer, group, c.tile_m, axis=-1)
        self._scales, self._part = scales, c.part_m

    def read(self, k: int) -> dict[int, Value]:
        """For this lane's row in each eight of the warp's."""
        return {down: pointer.load() for down, pointer in self._entries(k, self._part)}

    def _locate(self, work: Work, entry: Value) -> tuple[Pointer, Value]:
        matrix, row = self._scales.matrix(work), work.row + entry
        if self._scales.indices is None:
            return matrix[row], row < work.row_end
        source = self._scales.indices[row].load(row < work.row_end, otherwise=-1).view(u32)
        return matrix[source], source < matrix.shape[0]

    def _lane_place(self, first: Value) -> Value:
        return first + self.b.lane // 4
