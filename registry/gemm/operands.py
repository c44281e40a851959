"""The two operands in global memory, and where a tile of either lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ptxgen.blocks.tiles import SharedTile
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Index, Pointer
from ptxgen.ptx.pointers import dense_strides
from ptxgen.registry.gemm.problem import Gemm
from ptxgen.registry.gemm.scheduler import Work

T = TypeVar("T")


@dataclass(frozen=True)
class Operand:
    """`a` or `b`. Its outer axis is the one that is not k: m for `a`, n for `b`."""

    buffer: Pointer
    is_a: bool
    along_k: bool
    """Whether neighbours in memory are neighbours along k."""
    indices: Pointer | None = None
    """The rows to gather."""

    def stored(self, outer: T, k: T) -> tuple[T, T]:
        """As row and column."""
        return (outer, k) if self.along_k else (k, outer)

    def origin(self, work: Work) -> Index:
        """Where the tile starts on the outer axis."""
        return work.row if self.is_a else work.column

    def corner(self, work: Work, outer: Index, k: Index) -> list[Index]:
        """An element's coordinates in the buffer."""
        return [*[work.matrix] * (len(self.buffer.shape) - 2), *self.stored(outer, k)]

    def matrix(self, work: Work) -> Pointer:
        return self.buffer[work.matrix] if len(self.buffer.shape) == 3 else self.buffer

    def outer_end(self, work: Work) -> Index:
        return work.row_end if self.is_a else self.buffer.shape[-2 if self.along_k else -1]

    def declare_tiles(self, b: Builder, outer: int, k: int, stages: int) -> SharedTile:
        return SharedTile.declare(b, self.buffer.name, self.buffer.dtype, *self.stored(outer, k), stages)


def declare_operands(b: Builder, p: Gemm, m: Size, batch: Size | None) -> tuple[Operand, Operand]:
    batched = [] if batch is None else [batch]
    rows = b.size("a_rows") if p.gather else m
    a_shape = [*batched, *((p.k, m) if p.transpose_a else (rows, p.k))]
    b_shape = [*([p.groups] if p.groups else batched), *((p.n, p.k) if p.transpose_b else (p.k, p.n))]
    left = _declare(b, p, "a", a_shape, p.a_alignment, p.strided or p.transpose_a)
    right = _declare(b, p, "b", b_shape, p.b_alignment, p.strided)
    indices = b.input("indices", p.index_dtype, (m,)) if p.gather else None
    return Operand(left, True, not p.transpose_a, indices), Operand(right, False, p.transpose_b)


def _declare(b: Builder, p: Gemm, name: str, shape: Sequence[Size], align: int, strided: bool) -> Pointer:
    strides = list(dense_strides(shape))
    if strided:
        axes = ("matrix_stride", "stride")[3 - len(shape) :]
        strides[:-1] = [b.size(f"{name}_{axis}", multiple_of=align // p.dtype.bytes) for axis in axes]
    return b.input(name, p.dtype, shape, strides=strides, align=align)
