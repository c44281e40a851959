"""Swizzled matrices in shared memory, and the instructions that move fragments in and out of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ptxgen.dtypes import DType, u8, u32
from ptxgen.ptx import Builder, Index, Pointer, Value
from ptxgen.ptx.origin import mistake

CHUNK_BYTES = 16
"""The unit that swizzling moves: one row of an 8 x 8 matrix, one `cp.async`."""


@dataclass(frozen=True)
class SharedTile:
    """A `rows` x `columns` matrix, laid out as TMA writes it and as `wgmma` and `ldmatrix` read it.

    It is cut into panels `panel_bytes` wide, stored one after another. Within a panel the 16-byte chunks of
    a row are permuted by the row's number, so that a column of chunks touches every bank.
    """

    start: Pointer
    """The tile's address, as a pointer to bytes."""
    dtype: DType
    rows: int
    columns: int
    panel_bytes: int
    panel_stride: int

    @staticmethod
    def declare(
        b: Builder, name: str, dtype: DType, rows: int, columns: int, stages: int = 1, panel_bytes: int = 128
    ) -> SharedTile:
        """The first of `stages` tiles. Panels are the widest up to `panel_bytes` that divide a row."""
        memory = b.shared(name, u8, (stages * rows * columns * dtype.bytes,), align=8 * panel_bytes)
        return SharedTile.over(memory, dtype, rows, columns, panel_bytes)

    @staticmethod
    def over(memory: Pointer, dtype: DType, rows: int, columns: int, panel_bytes: int = 128) -> SharedTile:
        """A tile in memory that is declared already, aligned to 8 rows of a panel."""
        row_bytes = columns * dtype.bytes
        if rows % 8 or row_bytes % CHUNK_BYTES:
            raise mistake(
                f"a tile needs a multiple of 8 rows of a multiple of 16 bytes, not {rows} of {row_bytes}."
            )
        width = min(panel_bytes, row_bytes & -row_bytes)
        return SharedTile(memory.cast(u8), dtype, rows, columns, width, rows * width)

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * self.dtype.bytes

    @property
    def panel_columns(self) -> int:
        return self.panel_bytes // self.dtype.bytes

    @property
    def chunk_columns(self) -> int:
        return CHUNK_BYTES // self.dtype.bytes

    def stage(self, index: Index) -> SharedTile:
        """The tile `index` stages further on in a ring. Take the stage first, and any `row_slice` after."""
        return replace(self, start=self.start + index * self.nbytes)

    def row_slice(self, first: Index, rows: int) -> SharedTile:
        """`rows` rows from `first`, a multiple of 8."""
        return replace(self, start=self.start + first * self.panel_bytes, rows=rows)

    def panels(self, first: Index, columns: int) -> SharedTile:
        """`columns` columns from the panel numbered `first`."""
        return replace(self, start=self.start + first * self.panel_stride, columns=columns)

    def offset_of(self, row: Value, column: Value | int = 0) -> Value:
        """An element's swizzled byte offset, for `at`. It serves every stage, so compute it only once."""
        byte = column * self.dtype.bytes
        linear = row * self.panel_bytes + byte % self.panel_bytes
        swizzled = linear ^ (linear >> 3 & self.panel_bytes - CHUNK_BYTES)
        if self.columns > self.panel_columns:
            swizzled = swizzled + byte // self.panel_bytes * self.panel_stride
        return swizzled.multiple_of(CHUNK_BYTES if isinstance(byte, int) and not byte % 16 else _power(byte))

    def at(self, offset: Value, rows: int = 0, columns: int = 0) -> Pointer:
        """The element `rows` (a multiple of 8) and `columns` on from `offset`.

        Within a panel, `columns` must share no bit with the column of `offset`: they are joined by xor.
        """
        if rows % 8:
            raise mistake(f"the swizzle repeats every 8 rows, so an offset cannot move by {rows}.")
        panel, byte = divmod(columns * self.dtype.bytes, self.panel_bytes)
        moved = (offset ^ byte).multiple_of(min(offset.residue.alignment, _power(byte)))
        pointer = self.start.at(self.start.base + moved) + self.start.offset
        return (pointer + (rows * self.panel_bytes + panel * self.panel_stride)).cast(self.dtype)

    def ldmatrix_offset(
        self,
        lane: Value,
        order: Literal["column_major", "row_major"],
        row: Value | int = 0,
        column: Value | int = 0,
    ) -> Value:
        """This lane's `offset` for moving a square of four matrices: 16 rows of 32 bytes at `row`, `column`.

        `order` is that of the four: "column_major" has the second below the first, "row_major" beside it.

        | fragment                      | the tile is | order          | transposed |
        |-------------------------------|-------------|----------------|------------|
        | a, or a narrowed 16 x 16 acc  | [m, k]      | "column_major" | no         |
        | a                             | [k, m]      | "row_major"    | yes        |
        | b, for two atoms side by side | [n, k]      | "row_major"    | no         |
        | b, for two atoms side by side | [k, n]      | "column_major" | yes        |
        """
        row_offset, chunk = (
            (lane % 16, lane // 16) if order == "column_major" else (lane % 8 + lane // 16 * 8, lane // 8 % 2)
        )
        return self.offset_of(row_offset + row, chunk * self.chunk_columns + column)


def _power(byte: Value | int) -> int:
    """The largest power of two up to a chunk that certainly divides `byte`."""
    low_bit = byte.residue.alignment if isinstance(byte, Value) else byte & -byte
    return min(low_bit or CHUNK_BYTES, CHUNK_BYTES)


def load_matrices(row: Pointer, *, transposed: bool = False) -> list[Value]:
    """Four matrices of 8 rows of 16 bytes, one a register. Lanes 8i to 8i + 7 give the rows of the ith."""
    opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return row.base.code.asm(opcode, row, returns=[u32] * 4)


def store_matrices(row: Pointer, matrices: Sequence[Value], *, transposed: bool = False) -> None:
    """The reverse of `load_matrices` (sm_90)."""
    opcode = f"stmatrix.sync.aligned.m8n8.x{len(matrices)}{'.trans' * transposed}.shared.b16"
    row.base.code.asm(opcode, row, list(matrices))
