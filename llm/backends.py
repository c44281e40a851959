"""Where a plan runs: as kernels on a GPU or in the simulator, or as their numpy references."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import ptxgen
from ptxgen import FORMATS, TARGETS, Device, Gpu, Kernel, UsageError
from ptxgen.llm.gguf_file import Array, Tensor
from ptxgen.llm.model import Model

Launch = Callable[[], object]
Reader = Callable[[], Callable[[], Any]]
Shapes = Mapping[str, Sequence[int]]

_NUMPY_TYPES = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32, "s32": np.int32, "s64": np.int64}
_MAX_DECODED_BYTES = 2 << 30
_ALIGNMENT = 256
"""Each tensor in a shared allocation starts at a multiple of this many elements."""


def find_backend(device: str | Device) -> "KernelBackend | ReferenceBackend":
    name = device if isinstance(device, Device) else device.strip().lower()
    if name == "auto":
        try:
            return KernelBackend(ptxgen.resolve_device("cuda"))
        except ptxgen.DeviceError:
            return ReferenceBackend()
    if name == "reference":
        return ReferenceBackend()
    try:
        return KernelBackend(ptxgen.resolve_device(name))
    except UsageError as error:
        raise UsageError(f"{error} A model also runs on: reference.") from None


class KernelBackend:
    """Launches the PTX, on a GPU or in the simulator."""

    def __init__(self, device: Device) -> None:
        self.device, self.name, self.target = device, device.name, ptxgen.native_target(device).name
        self.is_async = isinstance(device, Gpu)
        """Whether a launch returns before its work is done."""
        self.activations = "bf16" if self.is_async and TARGETS[self.target].sm >= 80 else "f32"
        self._zeros: dict[Any, Any] = {}

    def adapt(self, model: Model) -> Model:
        return model

    def room_for(self, tensors: dict[str, Array]) -> dict[str, Any]:
        placed: dict[str, Any] = {}
        for dtype in dict.fromkeys(data.dtype for data in tensors.values()):
            alike = {name: data.shape for name, data in tensors.items() if data.dtype == dtype}
            placed |= self.buffers(alike, dtype, constant=True)
        return placed

    def upload(
        self, arrays: dict[str, Any], tensors: dict[str, Array], report: Callable[[int], object]
    ) -> None:
        for name, data in tensors.items():
            arrays[name].copy_from(data)
            report(data.nbytes)

    def buffers(self, shapes: Shapes, dtype: Any, constant: bool) -> dict[str, Any]:
        """They share one allocation, since the driver pads each large one to 2 MiB."""
        sizes = list(map(math.prod, shapes.values()))
        starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        pool = ptxgen.empty(starts.pop(), dtype, self.device, constant=constant)
        parts = zip(shapes.items(), starts, sizes, strict=True)
        return {name: pool[start : start + size].reshape(shape) for (name, shape), start, size in parts}

    def write(self, array: Any, values: Any) -> None:
        array[: len(values)].copy_from(np.array(values, array.dtype))

    def clear(self, array: Any) -> None:
        """Zeros from the host would take as long as a prompt of 4096 tokens."""
        if array.signature not in self._zeros:
            self._zeros[array.signature] = ptxgen.to_device(np.zeros(array.shape, array.dtype), self.device)
        array.copy_from(self._zeros[array.signature])

    def read(self, array: Any) -> Any:
        return array.numpy()

    def reader(self, array: Any) -> Reader:
        """Each call takes the array as earlier launches leave it, and gives a function that waits for that.

        Later launches, which may overwrite the array, do not delay it.
        """
        if not self.is_async:
            return lambda: array.numpy().copy
        kept, taken = ptxgen.empty(array.shape, array.dtype, self.device), ptxgen.Event(self.device)
        aside = ptxgen.Stream(self.device, independent=True)

        def take() -> Callable[[], Any]:
            kept.copy_from(array)
            aside.wait(taken.record())
            return lambda: kept.numpy(aside)

        return take

    def bind(self, kernel: Kernel, arrays: dict[str, Any]) -> Launch:
        return kernel.bind(device=self.device, **arrays)

    def capture(self, run: Launch) -> Launch:
        """On a GPU, capture the launches of `run` in a CUDA graph, and return its replay."""
        if not self.is_async:
            return run
        with ptxgen.capture(self.device) as graph:
            run()
        return graph.replay


class ReferenceBackend:
    """Has the methods of `KernelBackend`, but calls each kernel's numpy reference on host arrays."""

    name, target, is_async, activations = "reference", "sm_80", False, "f32"

    def adapt(self, model: Model) -> Model:
        """Dequantise a small model's weights once. A large one's are dequantised again for each token."""
        if 8 * sum(math.prod(tensor.shape) for tensor in model.tensors.values()) > _MAX_DECODED_BYTES:
            return model
        decoded = copy.copy(model)
        decoded.tensors = {
            name: Tensor("f32", tensor.shape, FORMATS[tensor.format].decode(tensor.data).astype(np.float64))
            for name, tensor in model.tensors.items()
        }
        return decoded

    def room_for(self, tensors: dict[str, Array]) -> dict[str, Any]:
        return dict(tensors)

    def upload(
        self, arrays: dict[str, Any], tensors: dict[str, Array], report: Callable[[int], object]
    ) -> None:
        """The tensors are used where they lie."""

    def buffers(self, shapes: Shapes, dtype: str, constant: bool) -> dict[str, Any]:
        return {name: np.zeros(shape, _NUMPY_TYPES[dtype]) for name, shape in shapes.items()}

    def write(self, array: Any, values: Any) -> None:
        array[: len(values)] = values

    def clear(self, array: Any) -> None:
        array[...] = 0

    def read(self, array: Any) -> Any:
        return array.copy()

    def reader(self, array: Any) -> Reader:
        return lambda: array.copy().copy

    def bind(self, kernel: Kernel, arrays: dict[str, Any]) -> Launch:
        directions = {name: buffer.direction for name, buffer in kernel.program.declared.buffers.items()}
        inputs = {name: array for name, array in arrays.items() if directions[name] != "out"}
        outputs = [name for name in arrays if directions[name] != "in"]

        def launch() -> None:
            results = kernel.reference(**inputs)
            for name in outputs:
                arrays[name][...] = getattr(results, name) if len(outputs) > 1 else results

        return launch

    def capture(self, run: Launch) -> Launch:
        return run
