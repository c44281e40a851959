"""The parameters that kernels over rows share, and the schedule that follows from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptxgen import options
from ptxgen.blocks.row_tile import RowSchedule
from ptxgen.blocks.team import WARP
from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import DType, f32
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer
from ptxgen.registry.row_axes import RowAxes, row_axes_option, sample_sizes

LONGEST_ROW = 1 << 30
LAYOUT = ("dtype", "strided", "alignment", "threads", "cluster", "row_axes")
"""What every variant takes."""
BATCH_CLASSES = (128, 4096)
"""A batch size for each schedule: the shortest wait for a few rows, and the most bytes a second."""

_MOST_CLUSTER_BLOCKS = 8
_MOST_THREADS = 512
_MOST_ACCESSES = 32


@dataclass(frozen=True)
class Appetite:
    """How many of a row's elements a thread of some kernel holds."""

    few_rows: int
    many_rows: int
    at_most: int
    """Past this, registers would spill."""
    rereads: bool = True
    """Whether the kernel passes over a row more than once, so that holding it saves reading it again."""


@dataclass(frozen=True)
class RowOptions:
    batch_size: int = options.count(1, "The count of rows that the schedule suits. Any count works.")
    dtype: DType = options.element_type(f32, "The type of the rows' elements.")
    strided: bool = options.flag(False, "Take each matrix's row stride at run time.")
    alignment: int = options.choice(16, "The most bytes that addresses must be multiples of.", (2, 4, 8, 16))
    threads: int = options.count(0, "A block's threads for one row, a power of two; 0 chooses.", 0, 512)
    cluster: int = options.count(0, "Blocks for one row (sm_90), a power of two; 0 chooses.", 0, 8)
    row_axes: int = row_axes_option()

    def __post_init__(self) -> None:
        for name in ("threads", "cluster"):
            if getattr(self, name).bit_count() > 1:
                raise UsageError(f"{name} must be a power of two, or 0, not {getattr(self, name)}.")
        if self.cluster > 1 and 0 < self.threads < WARP:
            raise UsageError(f"a cluster needs at least 32 threads in each block, not {self.threads}.")

    @property
    def few_rows(self) -> bool:
        return self.batch_size <= BATCH_CLASSES[0]

    @property
    def sample_sizes(self) -> dict[str, int]:
        """The rows that `verify` tries."""
        return sample_sizes(self.row_axes, self.batch_size)

    def width(self, length: int) -> int:
        """The elements of one access."""
        return math.gcd(length, max(1, self.alignment // self.dtype.bytes))

    def schedule(self, b: Builder, length: int, appetite: Appetite, fewest_threads: int = 1) -> RowSchedule:
        if 0 < self.threads < fewest_threads:
            raise UsageError(f"this kernel needs at least {fewest_threads} threads, not {self.threads}.")
        width = self.width(length)
        most = min(appetite.at_most, _MOST_ACCESSES * width)
        team = _power_of_two(length / min(appetite.few_rows if self.few_rows else appetite.many_rows, most))
        threads = self.threads or min(max(team, fewest_threads, WARP * (self.cluster > 1)), _MOST_THREADS)
        blocks = self.cluster or (
            self._blocks(team // threads, appetite) if threads >= WARP and b.supports("mapa") else 1
        )
        full = threads * blocks == _MOST_THREADS * _MOST_CLUSTER_BLOCKS
        if full and not (self.threads or self.few_rows) and 2 * length <= threads * blocks * most:
            threads //= 2  # a multiprocessor then holds three blocks, not two, and fewer are waiting at once
        pieces = -(-length // (width * threads * blocks))
        if pieces * width > most:
            pieces = most // width // 2
        return RowSchedule(length, width, threads, blocks, pieces)

    def _blocks(self, wanted: int, appetite: Appetite) -> int:
        """A cluster's barrier is slow. It pays if it saves much of a row's time, or a second read."""
        pays = wanted >= _MOST_CLUSTER_BLOCKS if self.few_rows else wanted > 1 and appetite.rereads
        return min(wanted, _MOST_CLUSTER_BLOCKS) if pays else 1


class Buffers:
    """Declares the count of rows, and arrays that have the same columns."""

    def __init__(self, b: Builder, p: RowOptions, length: int, rows: RowAxes | None = None) -> None:
        self.b, self.p, self.length = b, p, length
        self.rows = rows or RowAxes(b, p.row_axes)

    def input(self, name: str) -> Pointer:
        return self.b.input(name, self.p.dtype, **self._layout(name))

    def output(self, name: str, may_alias: Sequence[str]) -> Pointer:
        return self.b.output(name, self.p.dtype, may_alias=may_alias, **self._layout(name))

    def per_column(self, name: str, dtype: DType) -> Pointer:
        return self.b.input(name, dtype, (self.length,), align=self._align(dtype))

    def _align(self, dtype: DType) -> int:
        return min(self.p.width(self.length) * dtype.bytes, self.p.alignment, VECTOR_BYTES)

    def _layout(self, name: str) -> dict[str, Any]:
        width = self.p.width(self.length)
        layout = self.rows.layout(name, (self.length,), width)
        if self.p.strided and not self.p.row_axes:
            layout["strides"] = self.b.size(f"{name}_stride", multiple_of=width), 1
        return layout | {"align": self._align(self.p.dtype)}


def _power_of_two(at_least: float) -> int:
    return 1 << (math.ceil(at_least) - 1).bit_length()
