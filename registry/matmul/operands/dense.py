"""Plain weights, of the same type as x and stored either way round."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ptxgen.blocks.register_tile import RowValues
from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import Array, f32, u32
from ptxgen.formats.base import WeightRun
from ptxgen.ptx import Builder, Pointer, Value
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import GlobalMatrix
from ptxgen.registry.matmul.operands.base import RowReader, Rules
from ptxgen.registry.matmul.operands.packed import PackedRows, Unpacking


@dataclass(frozen=True)
class DenseWeights(PackedRows):
    matrix: GlobalMatrix

    is_direct = True

    @property
    def codes(self) -> GlobalMatrix:
        return self.matrix

    @property
    def k_major(self) -> bool:
        return self.matrix.k_major

    @property
    def bits(self) -> int:
        return self.matrix.dtype.bits

    mma_bits = bits

    @property
    def mma_type(self) -> str:
        return "tf32" if self.matrix.dtype == f32 else self.matrix.dtype.name

    def rules(self, c: GemmConfig) -> Rules:
        spans = (64, 128, 256) if c.is_warp_specialised else (64, 128)
        yield c.tile_k * self.bits // 8 in spans, f"tile_k spans {' or '.join(map(str, spans))} bytes"

    def unpack(self, entries: Mapping[str, RowValues], b: Builder, rows: Sequence[int]) -> Unpacking:
        return Unpacking(lambda word, *_: to_tf32(word) if self.bits == 32 else word)

    def value(self, code: Value, entries: Mapping[str, Value]) -> Value:
        raise AssertionError("`row_reader` loads these weights as floats.")

    @property
    def slice_columns(self) -> int:
        return math.gcd(self.k, 16) if self.matrix.k_major else 1

    def row_reader(self, buffers: Mapping[str, Pointer], row: Value) -> RowReader:
        def read(index: Value) -> Iterator[WeightRun]:
            column = index * self.slice_columns
            start = buffers[self.matrix.name][self.matrix.stored(row, column)]
            yield WeightRun(column, load_floats(start, self.slice_columns))

        return read

    def dequantize(self, buffers: Mapping[str, Any]) -> Array:
        w: Array = buffers[self.matrix.name]
        return w if self.matrix.k_major else w.T


@dataclass(frozen=True)
class RegisterWeights(DenseWeights):
    """Plain weights that reach the MMA through registers, as decoded ones do, so that x may have scales."""

    is_direct = False


def to_tf32(word: Value) -> Value:
    """Round an f32 to tf32. `mma.sync` itself would truncate it."""
    return word.code.asm("cvt.rna.tf32.f32", word, returns=u32)
