"""What a GPU and the simulator have in common. Launchers are written against this alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ptxgen.dtypes import Array, DType

Dim3: TypeAlias = tuple[int, int, int]

TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class Launch:
    grid: Dim3
    block: Dim3
    shared_bytes: int = 0
    """Dynamic shared memory."""
    cluster: Dim3 | None = None
    dependent: bool = False
    """PDL: the kernel may start before the previous one ends, and waits for it with `griddepcontrol.wait`."""
    cooperative: bool = False
    """All CTAs are resident at once, so they may wait on each other."""


@dataclass(frozen=True)
class TensorMap:
    """A tiled view of global memory for TMA. Axes are innermost first, as the driver has them."""

    address: int
    dtype: DType
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides in bytes, for every axis but the innermost."""
    box: tuple[int, ...]
    swizzle: Literal[0, 32, 64, 128] = 0


class Device(ABC):
    """Memory is named by plain integer addresses, and a stream by its handle (0 for the default)."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int

    @abstractmethod
    def allocate(self, nbytes: int, label: str = "", *, constant: bool = False) -> int:
        """Memory aligned to 256 bytes. `label` names it in the simulator's findings, and `constant`
        tells the simulator that kernels may read it before `griddepcontrol.wait`."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, data: Array, stream: int = 0) -> None:
        """Copy a contiguous array's bytes to the device."""

    @abstractmethod
    def download(self, address: int, out: Array, stream: int = 0) -> None:
        """Fill a contiguous array from the device, once the stream's earlier work is done."""

    @abstractmethod
    def load(self, ptx: str, origins: Mapping[int, str] | None = None) -> Mapping[str, Any]:
        """The module's functions by entry name; it stays loaded while any of them is referenced.

        `origins` maps PTX line numbers (from 1) to the Python "file:line" that emitted them.
        """

    @abstractmethod
    def launch(self, function: Any, launch: Launch, parameters: bytes, stream: int = 0) -> None:
        """`parameters` is the entry's parameter block, each at its natural alignment."""

    @abstractmethod
    def resident_clusters(self, function: Any, launch: Launch) -> int:
        """How many clusters (or CTAs, without clusters) fit on the device at once. Ignores the grid."""

    @abstractmethod
    def encode(self, tensor_map: TensorMap) -> bytes:
        """The opaque `TENSOR_MAP_BYTES` that a kernel takes as a parameter."""
