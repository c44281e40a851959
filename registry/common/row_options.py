"""The parameters that kernels over rows share, and the schedule that follows from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptxgen import options
from ptxgen.blocks.reduction_group import WARP
from ptxgen.blocks.row_tile import RowSchedule
from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import DType, f32
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer
from ptxgen.registry.common.row_axes import RowAxes, row_axes_option, sample_sizes
from ptxgen.registry.common.sizes import cdiv, next_power_of_two
from ptxgen.registry.common.strides import row_strides

MAX_ROW_LENGTH = 1 << 30
LAYOUT = ("dtype", "strided", "alignment", "threads", "cluster", "row_axes")
"""The parameters that every row kernel's variant takes."""
BATCH_CLASSES = (128, 4096)
"""A batch size for each schedule: the lowest latency at small M, and the highest bandwidth at large M."""

_MAX_CLUSTER_CTAS = 8
_MAX_THREADS = 512
_MAX_ACCESSES = 32


@dataclass(frozen=True)
class ElementsPerThread:
    """How many of a row's elements each thread of a kernel should hold, at small and at large M (rows)."""

    small_m: int
    large_m: int
    limit: int
    """With more elements than this, a thread would spill registers."""
    rereads: bool = True
    """Whether the kernel passes over a row more than once, so that holding it saves reading it again."""


@dataclass(frozen=True)
class RowOptions:
    batch_size: int = options.count(1, "The count of rows that the schedule suits. Any count works.")
    dtype: DType = options.element_type(f32, "The type of the rows' elements.")
    strided: bool = options.flag(False, "Take each matrix's row stride at run time.")
    alignment: int = options.choice(16, "The max alignment asked of addresses, in bytes.", (2, 4, 8, 16))
    threads: int = options.count(0, "A CTA's threads for one row, a power of two; 0 chooses.", 0, 512)
    cluster: int = options.count(0, "CTAs for one row (sm_90), a power of two; 0 chooses.", 0, 8)
    row_axes: int = row_axes_option()

    def __post_init__(self) -> None:
        for name in ("threads", "cluster"):
            if getattr(self, name).bit_count() > 1:
                raise UsageError(f"{name} must be a power of two, or 0, not {getattr(self, name)}.")
        if self.cluster > 1 and 0 < self.threads < WARP:
            raise UsageError(f"a cluster needs at least 32 threads in each CTA, not {self.threads}.")

    @property
    def small_m(self) -> bool:
        return self.batch_size <= BATCH_CLASSES[0]

    @property
    def sample_sizes(self) -> dict[str, int]:
        """The counts of rows that `verify` tries."""
        return sample_sizes(self.row_axes, self.batch_size)

    def width(self, length: int) -> int:
        """The elements in one vector load or store, for rows of this length."""
        return math.gcd(length, max(1, self.alignment // self.dtype.bytes))

    def schedule(
        self, b: Builder, length: int, per_thread: ElementsPerThread, min_threads: int = 1, width: int = 0
    ) -> RowSchedule:
        """Choose the threads and CTAs that share a row, and how many vectors each thread holds.

        A `width` sets the elements of a vector, which may then take several loads.
        """
        if 0 < self.threads < min_threads:
            raise UsageError(f"this kernel needs at least {min_threads} threads, not {self.threads}.")
        width = width or self.width(length)
        limit = min(per_thread.limit, _MAX_ACCESSES * width)
        wanted = min(per_thread.small_m if self.small_m else per_thread.large_m, limit)
        group_size = next_power_of_two(cdiv(length, wanted))
        threads = self.threads or min(max(group_size, min_threads, WARP * (self.cluster > 1)), _MAX_THREADS)
        ctas = self.cluster or (
            self._cluster_size(group_size // threads, per_thread)
            if threads >= WARP and b.supports("mapa")
            else 1
        )
        full = threads * ctas == _MAX_THREADS * _MAX_CLUSTER_CTAS
        if full and not (self.threads or self.small_m) and 2 * length <= threads * ctas * limit:
            threads //= 2  # an SM then holds three CTAs instead of two, which hides more latency
        vectors = cdiv(length, width * threads * ctas)
        if vectors * width > limit:
            vectors = limit // width // 2
        return RowSchedule(length, width, threads, ctas, vectors)

    def _cluster_size(self, wanted: int, per_thread: ElementsPerThread) -> int:
        """A cluster's barrier is slow, so use one only to save much of a row's time, or a second read."""
        pays = wanted >= _MAX_CLUSTER_CTAS if self.small_m else wanted > 1 and per_thread.rereads
        return min(wanted, _MAX_CLUSTER_CTAS) if pays else 1


class RowBuffers:
    """Declares a kernel's count of rows, and its arrays with rows of `length` elements."""

    def __init__(self, b: Builder, p: RowOptions, length: int, rows: RowAxes | None = None) -> None:
        self.b, self.p, self.length = b, p, length
        self.rows = rows or RowAxes(b, p.row_axes)

    def input(self, name: str) -> Pointer:
        return self.b.input(name, self.p.dtype, align=self._align(self.p.dtype), **self._own_layout(name))

    def output(self, name: str, may_alias: Sequence[str], dtype: DType | None = None) -> Pointer:
        dtype = dtype or self.p.dtype
        return self.b.output(
            name, dtype, may_alias=may_alias, align=self._align(dtype), **self._own_layout(name)
        )

    def per_column(self, name: str, dtype: DType) -> Pointer:
        """Declare a vector that all rows share, such as a norm's weights."""
        return self.b.input(name, dtype, (self.length,), align=self._align(dtype))

    def layout(self, name: str, length: int, multiple_of: int = 1) -> dict[str, Any]:
        """The shape and strides of an array that has `length` elements for each of the kernel's rows."""
        layout = self.rows.layout(name, (length,), multiple_of)
        if not self.p.row_axes:
            layout["strides"] = row_strides(self.b, name, self.p.strided, multiple_of)
        return layout

    def _own_layout(self, name: str) -> dict[str, Any]:
        return self.layout(name, self.length, self.p.width(self.length))

    def _align(self, dtype: DType) -> int:
        return min(self.p.width(self.length) * dtype.bytes, self.p.alignment, VECTOR_BYTES)
