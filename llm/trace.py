"""Recording a forward pass: names for arrays, and the steps that would launch kernels on them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from ptxgen import FORMATS, UsageError
from ptxgen.llm.gguf_file import Array, Tensor
from ptxgen.llm.metadata import ModelSizes

Shape: TypeAlias = tuple[int | str, ...]
""""rows" stands for the number of tokens in a chunk, and "context" for the KV cache's capacity."""


def sized(shape: Shape, rows: int, context: int) -> list[int]:
    return [size if isinstance(size, int) else rows if size == "rows" else context for size in shape]


class PlanBuffer(NamedTuple):
    dtype: str
    shape: Shape
    constant: bool = False
    """Whether attention may read it before `griddepcontrol.wait`, while any earlier kernel may still run."""

    def nbytes(self, rows: int, context: int) -> int:
        return math.prod(sized(self.shape, rows, context)) * int(self.dtype[-2:]) // 8


@dataclass(frozen=True)
class PlanStep:
    kernel: str
    """A key of `Plan.kernels`."""
    arguments: dict[str, str]
    """Maps each of the kernel's buffers to the name of a tensor, a buffer, a constant or a view."""


class Ref(NamedTuple):
    """An array, or a view of it: reshaped, then cut along one axis, then with its first two axes swapped."""

    of: str
    dtype: str
    """For weights, their format."""
    whole: Shape
    reshaped: bool = False
    cut: tuple[int, int, int] | None = None
    """The axis, the start and the stop."""
    swapped: bool = False

    def size(self, axis: int = -1) -> int:
        is_cut = self.cut and self.cut[0] == axis % len(self.whole)
        return self.cut[2] - self.cut[1] if self.cut and is_cut else int(self.whole[axis])

    def by_head(self, head_dim: int) -> Self:
        return self._replace(whole=(self.whole[0], self.size() // head_dim, head_dim), reshaped=True)

    def split(self, *sizes: int, axis: int = -1) -> list[Self]:
        axis %= len(self.whole)
        return [self._replace(cut=(axis, sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(len(sizes))]

    def heads_first(self) -> Self:
        return self._replace(swapped=True)


class Trace:
    """One of these records both of a plan's passes, so that they share buffers and kernels."""

    def __init__(self, model: ModelSizes, context: int, chunk: int, activations: str) -> None:
        self.model, self.keys, self.context, self.chunk = model, model.keys, context, chunk
        self.activations = activations
        self.kernels: dict[str, tuple[str, dict[str, Any]]] = {}
        self.buffers: dict[str, PlanBuffer] = {}
        self.constants: dict[str, Array] = {}
        self.views: dict[Ref, str] = {}
        self.states: set[str] = set()
        self.rewind: float = math.inf
        self.used: set[str] = set()
        self.faults: list[str] = []
        """Tensors that are missing or have the wrong shape."""

    def begin(self, is_decode: bool) -> None:
        self.is_decode, self.rows = is_decode, 1 if is_decode else self.chunk
        self.dtype = "f32" if is_decode else self.activations
        """Of activations that only feed a product. The residual stream would overflow f16, and is f32."""
        self.steps: list[PlanStep] = []
        self.prefix, self.kept_steps = "", 0
        """How many steps come up to the last that leaves something for later tokens."""

    def blocks(self) -> Iterator[int]:
        """Within this loop, names are those of one layer. No model has more layers than tensors."""
        for index in range(min(self.model.layers, len(self.model.tensors))):
            self.prefix = f"blk.{index}."
            yield index
        self.prefix = ""

    def has(self, name: str) -> bool:
        return self.prefix + name in self.model.tensors

    def tensor(self, name: str, *shape: int) -> Ref:
        self.used.add(name := self.prefix + name)
        if (tensor := self.model.tensors.get(name)) is None:
            self.faults.append(f"the model has no {name}. Convert it again.")
        elif shape not in (tensor.shape, (1, *tensor.shape)):  # Writers may drop a leading axis of 1.
            self.faults.append(f"{name} has shape {tensor.shape}, but the model's sizes need {shape}.")
        return Ref(name, tensor.format if tensor else "f32", shape)

    def floats(self, name: str, *shape: int) -> Ref:
        """A small tensor, which kernels take as f32."""
        ref, tensors = self.tensor(name, *shape), self.model.tensors
        if ref.dtype != "f32":
            stored = tensors[ref.of]
            tensors[ref.of] = Tensor("f32", stored.shape, FORMATS[ref.dtype].decode(stored.data))
        return ref._replace(dtype="f32")

    def values(self, ref: Ref, otherwise: float = 1) -> Array:
        """Those of `floats`. Once a tensor is at fault, nothing will run, and any value will do."""
        return np.full(1, otherwise) if self.faults else self.model.tensors[ref.of].data

    def constant(self, name: str, values: Array) -> Ref:
        if not np.isfinite(values).all():
            raise UsageError(f"the model's numbers give no finite {name}. Convert it again.")
        self.constants[name] = values
        return Ref(name, "f32" if values.dtype == np.float32 else "s32", values.shape)

    def array(self, name: str, dtype: str, *shape: int | str, constant: bool = False) -> Ref:
        self.buffers[name] = PlanBuffer(dtype, shape, constant)
        return Ref(name, dtype, shape)

    def scratch(self, role: str, *row: int, dtype: str = "") -> Ref:
        """An array with a row for each token. All layers share it, so the role's next use overwrites it."""
        dtype = dtype or self.dtype
        stem = role if dtype in ("f32", "s32") else f"{role}_{dtype}"
        for name in _numbered(stem):
            buffer = self.buffers.setdefault(name, PlanBuffer(dtype, (1 if self.is_decode else "rows", *row)))
            if buffer.shape[1:] == row:
                break
        return Ref(name, dtype, buffer.shape)

    def step(self, id: str, variant: str, arguments: Mapping[str, Ref | None], **options: Any) -> None:
        """Arguments that are None are left out."""
        kernel = variant, options
        id = next(name for name in _numbered(id) if self.kernels.setdefault(name, kernel) == kernel)
        self.steps.append(PlanStep(id, {key: self._name(ref) for key, ref in arguments.items() if ref}))

    def _name(self, ref: Ref) -> str:
        if not (ref.reshaped or ref.cut or ref.swapped):
            return ref.of
        return self.views.setdefault(ref, f"{ref.of}#{len(self.views)}")


def _numbered(stem: str) -> Iterator[str]:
    return (f"{stem}-{number}" if number > 1 else stem for number in count(1))
