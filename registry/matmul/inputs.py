"""A product's inputs in global memory: how x is described, and the buffers of a kernel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from ptxgen.blocks.tiles import CHUNK_BYTES
from ptxgen.dtypes import DType
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Index, Pointer
from ptxgen.ptx.pointers import dense_strides
from ptxgen.registry.matmul.rows import Rows
from ptxgen.registry.quantize.numbers import NUMBERS

T = TypeVar("T")


@dataclass(frozen=True)
class GlobalMatrix:
    """A buffer with an axis along k. Its other, *outer* axis is m or n."""

    name: str
    dtype: DType
    depth: int
    """Its extent along k, in elements of `dtype`."""
    alignment: int = CHUNK_BYTES
    """The alignment, in bytes, of every stored row."""
    strided: bool = False
    """Whether the strides of its rows and matrices are arguments."""
    k_major: bool = True
    """Whether neighbours in memory are neighbours along k."""
    span: int = 1
    """How many of the accumulator's columns each outer index spans: 2 for the gate or the up of a pair."""
    is_half: bool = False
    """Whether it is half of an array whose outer axis is twice as long."""

    @staticmethod
    def of_rows(name: str, dtype: DType, nbytes: int, strided: bool = False) -> "GlobalMatrix":
        """Describe rows of `nbytes` along k, with the alignment that they have when they are dense."""
        return GlobalMatrix(name, dtype, nbytes // dtype.bytes, math.gcd(nbytes, CHUNK_BYTES), strided)

    def stored(self, outer: T, k: T) -> tuple[T, T]:
        """Put an outer and a k coordinate in the order in which the buffer stores them: row, then column."""
        return (outer, k) if self.k_major else (k, outer)

    def declare(self, b: Builder, matrices: Sequence[Size], outer: Size, read_early: bool = False) -> Pointer:
        shape = [*matrices, *self.stored(outer, self.depth)]
        whole = [*matrices, *self.stored(2 * outer if self.is_half else outer, self.depth)]
        strides, align = list(dense_strides(whole)), self.alignment
        if self.strided:
            each = align // self.dtype.bytes
            axes = ("matrix_stride", "stride")[1 - len(matrices) :]
            strides[:-1] = [b.size(f"{self.name}_{axis}", multiple_of=each) for axis in axes]
        return b.input(self.name, self.dtype, shape, strides=strides, align=align, read_early=read_early)


class Side(NamedTuple):
    """Marks weights as the "gate" or the "up" of a pair, and names their buffers. Others have no name."""

    name: str = ""
    is_half: bool = False

    def named(self, buffer: str) -> str:
        return f"{buffer}_{self.name}" if self.name else buffer

    def of(self, matrix: GlobalMatrix) -> GlobalMatrix:
        span = 2 if self.name else 1
        return replace(matrix, name=self.named(matrix.name), span=span, is_half=self.is_half)


class FusedNorm(NamedTuple):
    """RMSNorm of each row of x, with the weights `gamma`."""

    epsilon: float
    dtype: DType


@dataclass(frozen=True)
class Activations:
    """Describes x. Below 16 bits it may come with scales: in f32, or a byte each if it is block-scaled."""

    values: GlobalMatrix
    mma_type: str
    """Its type as the MMA spells it. f32 is "tf32" only where that was asked for."""
    scales: GlobalMatrix | None = None
    group: int = 0
    """The columns that share a scale; 0 for a whole row."""
    norm: FusedNorm | None = None
    codes: str | None = None
    """If this is set, the kernel itself quantises the values to this type, and finds their scales."""

    @property
    def bits(self) -> int:
        """The bits of one value as the MMA takes it."""
        if self.codes:
            return NUMBERS[self.codes].bits
        return 4 if self.mma_type in ("s4", "e2m1") else self.values.dtype.bits

    @property
    def is_fp8(self) -> bool:
        return self.mma_type in ("e4m3", "e5m2")

    @property
    def is_block_scaled(self) -> bool:
        return self.scales is not None and self.scales.dtype.bits == 8

    def declare(self, b: Builder, rows: Rows) -> dict[str, Pointer]:
        arrays = [self.values, *filter(None, [self.scales])]
        if rows.layout.size_name is None:
            vectors = [b.input(a.name, a.dtype, (a.depth,), align=a.alignment) for a in arrays]
            buffers = [vector.cast(vector.dtype, (1, *vector.shape)) for vector in vectors]
        else:
            count = rows.declare_x_rows(self.values.name)
            buffers = [a.declare(b, rows.matrices * rows.layout.x_has_leading_axis, count) for a in arrays]
        if self.norm:
            buffers.append(b.input("gamma", self.norm.dtype, (self.values.depth,), align=CHUNK_BYTES))
        return {buffer.name: buffer for buffer in buffers}


@dataclass(frozen=True)
class Inputs:
    """A kernel's buffers, by name."""

    rows: Rows
    x: Mapping[str, Pointer]
    w: Mapping[str, Pointer]
    workspaces: Mapping[str, Pointer]

    def x_of(self, name: str, matrix: Index) -> Pointer:
        """Point at x or its scales. If it has a leading axis, point at the part for this matrix."""
        x = self.x[name] if name in self.x else self.workspaces[name]
        return x[matrix] if self.rows.layout.x_has_leading_axis else x

    def w_of(self, matrix: Index) -> dict[str, Pointer]:
        """One matrix's part of each buffer of the weights."""
        return {name: w[matrix] if self.rows.matrices else w for name, w in self.w.items()}
