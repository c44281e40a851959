"""A kernel's manifest as launchers use it. `manifest_reader` makes one from JSON."""

import math
import numbers
import operator
from collections import namedtuple
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ptxgen import expr
from ptxgen.device import TENSOR_MAP_BYTES, Launch
from ptxgen.dtypes import DType
from ptxgen.errors import UsageError
from ptxgen.expr import Size, leaves
from ptxgen.targets import Target

_MAPPED_ALIGNMENT = 16
_INTEGER_CODES = {8: "b", 16: "h", 32: "i", 64: "q"}
_FLOAT_CODES = {"f32": "f", "f64": "d"}

T = TypeVar("T")


@dataclass(frozen=True)
class Argument:
    name: str
    offset: int | None
    """None for an array that the kernel reaches only through a tensor map."""

    @property
    def code(self) -> str:
        """The argument's format for the module `struct`."""
        return "Q"


@dataclass(frozen=True)
class Buffer(Argument):
    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    direction: str
    alignment: int = 1
    may_alias: tuple[str, ...] = ()
    read_early: bool = False

    @property
    def written(self) -> bool:
        return self.direction != "in"


@dataclass(frozen=True)
class ScalarArgument(Argument):
    """A `size` or a `scalar`."""

    dtype: DType
    low: float
    high: float
    multiple_of: int = 1
    default: float | None = None

    @property
    def code(self) -> str:
        if self.dtype.is_float:
            return _FLOAT_CODES.get(self.dtype.name, f"{self.dtype.bytes}s")
        code = _INTEGER_CODES[self.dtype.bits]
        return code if self.dtype.kind == "signed" else code.upper()

    @cached_property
    def _largest_float(self) -> float | None:
        if not self.dtype.is_float:
            return None
        if np.issubdtype(self.dtype.numpy, np.floating):
            return float(np.finfo(self.dtype.numpy).max)
        import ml_dtypes  # numpy's `finfo` does not know bf16 and FP8.

        limits: Any = ml_dtypes.finfo
        return float(limits(self.dtype.numpy).max)

    def check(self, value: Any) -> Any:
        """The value, ready to be packed."""
        if (largest := self._largest_float) is not None:
            ordinary = type(value) is float and self.low <= value <= self.high and abs(value) <= largest
            return value if ordinary and self.dtype.bits >= 32 else self._check_float(value, largest)
        if type(value) is not int:
            if not isinstance(value, numbers.Integral):
                raise UsageError(f"{self.name} must be an integer, not {type(value).__name__}.")
            value = int(value)
        if not self.low <= value <= self.high:
            raise self._out_of_range(value)
        if value % self.multiple_of:
            raise UsageError(f"{self.name} is {value}, but must be a multiple of {self.multiple_of}.")
        return value

    def _check_float(self, value: Any, largest: float) -> float | bytes:
        if type(value) is not float and not isinstance(value, numbers.Real | self.dtype.numpy.type):
            raise UsageError(f"{self.name} must be a number, not {type(value).__name__}.")
        number = value if isinstance(value, int) else float(value)
        if largest < abs(number) < math.inf:
            raise UsageError(f"{self.name} is too large for {self.dtype}, which ends at {largest:g}.")
        if not self.low <= number <= self.high and (self.low, self.high) != (-math.inf, math.inf):
            raise self._out_of_range(number)
        return float(number) if self.dtype.name in _FLOAT_CODES else self.dtype.numpy.type(number).tobytes()

    def _out_of_range(self, value: float) -> UsageError:
        shown = value if abs(value) < 1e30 or isinstance(value, float) else "huge"
        return UsageError(f"{self.name} is {shown}, but this kernel takes {self.low} to {self.high}.")


@dataclass(frozen=True)
class Constant(Argument):
    """Bytes that are the same in every call. Only `launch` makes these."""

    data: bytes

    @property
    def code(self) -> str:
        return f"{len(self.data)}s"


@dataclass(frozen=True)
class Workspace(Argument):
    bytes: Size
    zeroed: bool


@dataclass(frozen=True)
class Tiling(Argument):
    """A `tensor_map`."""

    buffer: str
    dtype: DType
    dims: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[int, ...]
    swizzle: Any

    @property
    def code(self) -> str:
        return f"{TENSOR_MAP_BYTES}s"


@dataclass(frozen=True)
class Step:
    """One of the `launches`. The grid of `launch` is a placeholder, until `grid` can be worked out."""

    entry: str
    grid: tuple[Size, ...]
    launch: Launch


@dataclass(frozen=True)
class Manifest:
    kernel: str
    target: Target | None
    arguments: tuple[Argument, ...]
    parameter_bytes: int
    steps: tuple[Step, ...]

    def of_kind(self, kind: type[T]) -> dict[str, T]:
        return {argument.name: argument for argument in self.arguments if isinstance(argument, kind)}

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        return self.of_kind(Buffer)

    @cached_property
    def scalars(self) -> dict[str, ScalarArgument]:
        return self.of_kind(ScalarArgument)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(name for name, buffer in self.buffers.items() if buffer.written)

    @cached_property
    def shaping(self) -> frozenset[str]:
        """The arguments on which some shape, grid or size depends."""
        sizes = [size for step in self.steps for size in step.grid]
        sizes += [workspace.bytes for workspace in self.of_kind(Workspace).values()]
        sizes += [size for b in self.buffers.values() for size in b.shape + b.strides]
        sizes += [size for t in self.of_kind(Tiling).values() for size in t.dims + t.strides]
        return frozenset(leaf.name for size in sizes for leaf in leaves(size) if leaf.op == "arg")

    @cached_property
    def persistent_step(self) -> int:
        """The position of the step whose count of resident clusters sizes the workspaces."""
        counting = (i for i, step in enumerate(self.steps) if expr.RESIDENT_CLUSTERS in leaves(step.grid[0]))
        return next(counting, 0)

    def alignment(self, buffer: Buffer) -> int:
        """What must divide the buffer's address, also for any tensor map over it."""
        is_mapped = any(tiling.buffer == buffer.name for tiling in self.of_kind(Tiling).values())
        return math.lcm(buffer.alignment, buffer.dtype.bytes, _MAPPED_ALIGNMENT if is_mapped else 1)

    def result_picker(self) -> Callable[[dict[str, Any]], Any]:
        """A function from a call's arrays to its result: the one output, or a named tuple of them."""
        if not self.outputs:
            return lambda arrays: None
        pick = operator.itemgetter(*self.outputs)
        if len(self.outputs) == 1:
            return pick
        kind: Any = namedtuple("Outputs", self.outputs, rename=True)  # type: ignore[misc]
        return lambda arrays: kind._make(pick(arrays))


def holds_constants(buffers: Sequence[Buffer]) -> bool:
    """Whether the simulator may take the memory that these buffers share for constant, as weights are."""
    return any(b.read_early for b in buffers) and all(b.read_early for b in buffers if b.written)


def scalar_range(dtype: DType) -> tuple[float, float]:
    if dtype.is_float:
        return -math.inf, math.inf
    return int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)
