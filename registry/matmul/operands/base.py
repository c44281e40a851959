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
"""Yields whether each rule holds, with its text. A rule may assume that those before it hold."""

RowReader: TypeAlias = Callable[[Value], Iterator[WeightRun]]
"""Gives the f32 weights of one slice of a row, in runs whose columns count from the row's start."""


class WarpTile(NamedTuple):
    """A warp tile: `n` rows of weights from `first_n`, and `m` rows of x from `first_m`."""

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
    """Decodes one warp's weights of a tile into MMA fragments, a k-tile at a time."""

    def peek(self, stage: Index) -> Fragments:
        """Read a stage's first words ahead of time. The `mma` loop later hands them to `take`."""
        return Fragments({})

    @abstractmethod
    def take(self, stage: Index, k_tile: Value, peeked: Fragments | None = None) -> None:
        """Move on to the next k-tile, which has arrived in `stage`."""

    def read_ahead(self, columns: int) -> None:  # noqa: B027
        """Read the k-tile's first `columns` from shared memory now, if `take` has not."""

    @abstractmethod
    def decode(self, k: int) -> Fragments:
        """Decode one MMA's weights, from column `k` of the k-tile. The calls come in the order of k."""

    def rescale(self, acc: RegisterTile) -> None:  # noqa: B027
        """Rescale the accumulators after each `take`, if the operand `rescales`. No MMA is in flight."""

    def factors(self, k: int) -> Factors:
        """Give the factors to apply after the MMA, for the group that column `k` of the k-tile is in."""
        return Factors()

    @abstractmethod
    def finish(self, acc: RegisterTile, x_scales: ColumnValues | None) -> RegisterTile:
        """Apply the remaining scales to the f32 accumulators, including any of whole rows of x."""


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
        """Declare the buffers, each with `matrices` as its leading axes."""

    def declare_workspaces(self, b: Builder, rows: Rows, c: GemmConfig) -> dict[str, Pointer]:
        return {}

    @property
    @abstractmethod
    def mma_type(self) -> str:
        """The type that the weights are decoded to, as the MMA spells it."""

    def x_mma_type(self, x: Activations) -> str:
        return x.mma_type

    @property
    def k_major(self) -> bool:
        """Whether a row's weights are neighbours in memory."""
        return True

    @property
    def promotion_group(self) -> int:
        """How many columns share their `Factors`, or 0 if a whole row does."""
        return 0

    @property
    def has_shifts(self) -> bool:
        """Whether the factors have shifts. Those need the sums of x, which take one more MMA."""
        return False

    @property
    def has_zero_points(self) -> bool:
        """Whether a row has zero points, be they subtracted in decoding or applied as shifts."""
        return self.has_shifts

    @property
    def rounds(self) -> bool:
        """Whether decoding may round a weight or an activation to 16 bits."""
        return False

    @property
    @abstractmethod
    def row_bytes(self) -> int:
        """The bytes that one row's codes take."""

    @property
    def decode_cycles(self) -> float:
        """For the cost model: about how long an SM takes to decode 64 rows of 256 weights."""
        return 0 if self.is_direct else 500

    @abstractmethod
    def rules(self, c: GemmConfig) -> Rules:
        """What the operand asks of a configuration for the `mma` or the `wgmma` loop."""

    def x_planes(self, x: Activations, c: GemmConfig, layout: RowLayout) -> list[TilePlane]:
        """The forms that x may take in shared memory, the faster first. The first that fits is used."""
        if x.codes:
            return [ConvertedRows(x, c)]
        return [Tiles(x.values, c, x.bits, is_x=True, gathered=layout.gathered)]

    @abstractmethod
    def planes(self, c: GemmConfig) -> list[Plane]: ...

    @abstractmethod
    def decoder(self, b: Builder, stages: Stages, tile: WarpTile) -> WeightDecoder:
        """Make a warp's decoder. `stages.w` holds what `planes` gave."""

    def by_rows_of_x(self, acc: RegisterTile) -> RegisterTile:
        """Turn accumulators whose rows are the weights' into the layout of y. The whole warp calls this."""
        return acc.transposed()

    @property
    @abstractmethod
    def slice_columns(self) -> int:
        """How many weights a thread decodes at a time on CUDA cores."""

    @abstractmethod
    def row_reader(self, buffers: Mapping[str, Pointer], row: Value) -> RowReader:
        """Read a row straight from global memory, for CUDA cores. `buffers` are those of one matrix.

        A slice may have runs that lie wholly past k, but no run straddles k.
        """

    @abstractmethod
    def dequantize(self, buffers: Mapping[str, Any]) -> Array:
        """One matrix's weights `[n, k]` in numpy."""

    def multiply(self, x: Array, buffers: Mapping[str, Any]) -> Array:
        product: Array = x @ self.dequantize(buffers).astype(np.float64, copy=False).T
        return product

    def sample(self, rng: np.random.Generator, matrices: tuple[int, ...]) -> dict[str, Array]:
        """Draw random buffers with these leading axes. The caller draws any that are left out."""
        return {}

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """The names of the buffers."""
