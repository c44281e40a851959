"""What a main loop asks of the weights.

An operand owns its buffers, what a stage of it holds, its decoding and its numpy reference. It knows nothing
of pipelines or row layouts, so each one runs on every main loop.

Decoded weights are always the MMA's `a`, so their accumulators are transposed: a lane has two rows of weights
in each 16, and needs only their scales. An operand applies those in one of two ways:

- **before the MMA**, as it decodes. The weights are then rounded to the MMA's type, unless that is exact.
- **after it**. The MMA sees the bare codes, and at the end of each group its accumulators are scaled and
  added to f32 ones, which is called *promotion*. Nothing is rounded, but small groups cost many FMAs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from ptxgen.blocks.register_tile import ColumnValues, Fragments, RegisterTile, RowValues
from ptxgen.dtypes import Array
from ptxgen.expr import Size
from ptxgen.formats.base import WeightRun
from ptxgen.ptx import Builder, Index, Pointer, Value
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.converted import ConvertedRows
from ptxgen.registry.matmul.inputs import Activations
from ptxgen.registry.matmul.rows import RowLayout, Rows
from ptxgen.registry.matmul.scheduler import Work
from ptxgen.registry.matmul.stages import Plane, Stages, TilePlane, Tiles

Rules: TypeAlias = Iterator[tuple[object, str]]
"""Whether each rule holds, and the rule. A rule may rely on those before it."""

RowReader: TypeAlias = Callable[[Value], Iterator[WeightRun]]
"""Gives the f32 weights of one slice of a row, in runs whose columns count from the row's start."""


class WarpTile(NamedTuple):
    """A warp's part of a CTA's tile: `n` rows of weights from `first_n`, and `m` rows of x from `first_m`."""

    work: Work
    first_n: Value
    n: int
    first_m: Index
    m: int


class Factors(NamedTuple):
    """For each of a lane's rows of weights, a weight is `(decoded + shift) * scale`."""

    scales: RowValues | None = None
    shifts: RowValues | None = None


class WeightDecoder(ABC):
    """One warp's way through the weights of one tile."""

    def peek(self, stage: Index) -> Fragments:
        """The first words of a stage, for the `mma` loop to read early and to hand to `take`."""
        return Fragments({})

    @abstractmethod
    def take(self, stage: Index, k_tile: Value, peeked: Fragments | None = None) -> None:
        """Turn to the next k-tile, which has arrived in `stage`."""

    def read_ahead(self, columns: int) -> None:  # noqa: B027
        """Read the k-tile's first `columns` from shared memory now, if `take` has not."""

    @abstractmethod
    def decode(self, k: int) -> Fragments:
        """One MMA's weights, from column `k` of the k-tile. The calls come in the order of k."""

    def rescale(self, acc: RegisterTile) -> None:  # noqa: B027
        """If the operand `rescales`, this follows each `take`, while no MMA is under way."""

    def factors(self, k: int) -> Factors:
        """What is applied after the MMA to the group that column `k` of the k-tile is in."""
        return Factors()

    @abstractmethod
    def finish(self, acc: RegisterTile, x_scales: ColumnValues | None) -> RegisterTile:
        """The true products, from the f32 accumulators at the end of k and any scales of whole rows of x."""


@dataclass(frozen=True)
class WeightOperand(ABC):
    n: int
    """The rows of a matrix, which are the accumulator's columns."""
    k: int

    is_direct: ClassVar[bool] = False
    """Whether the MMA takes the stage as it is, so that the tiled loops need no `WeightDecoder`."""
    rescales: ClassVar[bool] = False
    """Whether the decoder may change the accumulators between k-tiles."""

    @abstractmethod
    def declare(self, b: Builder, matrices: Sequence[Size], read_early: bool) -> dict[str, Pointer]:
        """The buffers, each with `matrices` as its leading axes."""

    def declare_workspaces(self, b: Builder, rows: Rows, c: GemmConfig) -> dict[str, Pointer]:
        return {}

    @property
    @abstractmethod
    def mma_type(self) -> str:
        """What the weights are decoded to, as the matrix instructions spell it."""

    def x_mma_type(self, x: Activations) -> str:
        return x.mma_type

    @property
    def k_major(self) -> bool:
        """Whether a row's weights are neighbours in memory."""
        return True

    @property
    def promotion_group(self) -> int:
        """The columns after which the factors change; 0 if they never do."""
        return 0

    @property
    def has_shifts(self) -> bool:
        """Whether the factors have shifts. Those need the sums of x, which take one more MMA."""
        return False

    @property
    def has_zero_points(self) -> bool:
        """Whether anything but a constant comes off the codes, by a shift or as they are decoded."""
        return self.has_shifts

    @property
    def rounds(self) -> bool:
        """Whether decoding may round a weight or an activation to 16 bits."""
        return False

    @property
    @abstractmethod
    def row_bytes(self) -> int:
        """What a row's codes take."""

    @property
    def decode_cycles(self) -> float:
        """For the cost model: about how long an SM takes to decode 64 rows of 256 weights."""
        return 0 if self.is_direct else 500

    @abstractmethod
    def rules(self, c: GemmConfig) -> Rules:
        """What the operand asks of a configuration for the `mma` or the `wgmma` loop."""

    def x_plane(self, x: Activations, c: GemmConfig, layout: RowLayout) -> TilePlane:
        if x.codes:
            return ConvertedRows(x, c)
        return Tiles(x.values, c, x.bits, is_x=True, gathered=layout.gathered)

    @abstractmethod
    def planes(self, c: GemmConfig) -> list[Plane]: ...

    @abstractmethod
    def decoder(self, b: Builder, stages: Stages, tile: WarpTile) -> WeightDecoder:
        """`stages.w` are the `planes`."""

    def by_rows_of_x(self, acc: RegisterTile) -> RegisterTile:
        """From accumulators whose rows are the weights' to the layout of y. The whole warp takes part."""
        return acc.transposed()

    @property
    @abstractmethod
    def slice_columns(self) -> int:
        """How many weights a thread decodes at a time on CUDA cores."""

    @abstractmethod
    def row_reader(self, buffers: Mapping[str, Pointer], row: Value) -> RowReader:
        """Straight from global memory. `buffers` are one matrix's. Runs may reach past k, by whole runs."""

    @abstractmethod
    def dequantize(self, buffers: Mapping[str, Any]) -> Array:
        """One matrix's weights `[n, k]` in numpy."""

    def multiply(self, x: Array, buffers: Mapping[str, Any]) -> Array:
        product: Array = x @ self.dequantize(buffers).astype(np.float64, copy=False).T
        return product

    def sample(self, rng: np.random.Generator, matrices: tuple[int, ...]) -> dict[str, Array]:
        """The buffers at random, with these leading axes. Any that are left out are drawn by the caller."""
        return {}

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """Of the buffers."""
