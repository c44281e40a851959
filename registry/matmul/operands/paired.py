"""Gate and up as one operand, when they are two matrices or the halves of one.

The accumulator's columns take a row of each in turn, which is what a gated epilogue expects. Each side has
stages of its own, and an MMA's 16 rows of weights are eight of the gate's and the same eight of the up's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ptxgen.blocks.register_tile import RegisterTile
from ptxgen.dtypes import Array
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Pointer, Value
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Side
from ptxgen.registry.matmul.operands.base import RowReader, Rules, WarpTile, WeightDecoder, WeightOperand
from ptxgen.registry.matmul.operands.packed import PackedRows, TileDecoder
from ptxgen.registry.matmul.stages import Plane, Stages

_LDMATRIX_CYCLES = 100


@dataclass(frozen=True)
class Paired(WeightOperand):
    each: PackedRows
    """The operand that describes both the gate and the up."""
    halves: bool = False
    """Whether the two lie in one array of twice the rows."""

    @staticmethod
    def of(each: PackedRows, halves: bool) -> "Paired":
        return Paired(2 * each.n, each.k, each, halves)

    @cached_property
    def sides(self) -> list[PackedRows]:
        return [replace(self.each, side=Side(name, self.halves)) for name in ("gate", "up")]

    @property
    def names(self) -> Sequence[str]:
        return [w.side.named(name) for w in self.sides for name in w.names]

    @property
    def mma_type(self) -> str:
        return self.each.mma_type

    @property
    def promotion_group(self) -> int:
        return self.each.promotion_group

    @property
    def has_shifts(self) -> bool:
        return self.each.has_shifts

    @property
    def has_zero_points(self) -> bool:
        return self.each.has_zero_points

    @property
    def rounds(self) -> bool:
        return self.each.rounds

    @property
    def row_bytes(self) -> int:
        return self.each.row_bytes

    @property
    def decode_cycles(self) -> float:
        return self.each.decode_cycles + _LDMATRIX_CYCLES * self.each.is_direct

    @property
    def slice_columns(self) -> int:
        return self.each.slice_columns

    def declare(self, b: Builder, matrices: Sequence[Size], read_early: bool) -> dict[str, Pointer]:
        buffers = (buffer for w in self.sides for buffer in w.declare(b, matrices, read_early).values())
        return {buffer.name: buffer for buffer in buffers}

    def rules(self, c: GemmConfig) -> Rules:
        yield c.tile_n % 32 == 0, "gate and up each take a multiple of 16 rows of a tile"
        yield c.cluster_m == 1, "gate and up are not multicast"
        yield from self.each.rules(c)

    def planes(self, c: GemmConfig) -> list[Plane]:
        return [plane for w in self.sides for plane in w.planes(c)]

    def decoder(self, b: Builder, stages: Stages, tile: WarpTile) -> WeightDecoder:
        return TileDecoder(b, self.sides, stages, tile)

    def by_rows_of_x(self, acc: RegisterTile) -> RegisterTile:
        """Transpose so that a lane holds both the gate and the up of its outputs: see `TileDecoder`."""
        blocks = acc.transposed().blocks
        return RegisterTile(
            {
                (row, column): [blocks[row, column // 16 * 16 + side][column // 8 % 2] for side in (0, 8)]
                for row, column in blocks
            }
        )

    def row_reader(self, buffers: Mapping[str, Pointer], row: Value) -> RowReader:
        gate, up = (w.own(buffers) for w in self.sides)
        return self.each.row_reader(
            {name: gate[name].unless(row % 2 == 1, up[name]) for name in gate}, row // 2
        )

    def dequantize(self, buffers: Mapping[str, Any]) -> Array:
        return np.stack([w.dequantize(w.own(buffers)) for w in self.sides], axis=1).reshape(self.n, self.k)

    def sample(self, rng: np.random.Generator, matrices: tuple[int, ...]) -> dict[str, Array]:
        return {w.side.named(name): a for w in self.sides for name, a in w.sample(rng, matrices).items()}
