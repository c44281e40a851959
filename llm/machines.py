"""Where a plan runs: as kernels on a GPU or in the simulator, or as their numpy references."""

import copy
import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

import ptxgen
from ptxgen import FORMATS, Device, Gpu, Kernel, UsageError
from ptxgen.llm.gguf_file import Array, Tensor
from ptxgen.llm.model import Model

Launch = Callable[[], object]

_NUMPY_TYPES = {"f16": np.float16, "f32": np.float32, "s32": np.int32, "s64": np.int64}
_MOST_DECODED_BYTES = 2 << 30
_ALIGNMENT = 256
"""In elements."""


def find_machine(device: str | Device) -> "Kernels | References":
    name = device if isinstance(device, Device) else device.strip().lower()
    if name == "auto":
        try:
            return Kernels(ptxgen.resolve_device("cuda"))
        except ptxgen.DeviceError:
            return References()
    if name == "reference":
        return References()
    try:
        return Kernels(ptxgen.resolve_device(name))
    except UsageError as error:
        raise UsageError(f"{error} A model also runs on: reference.") from None


class Kernels:
    def __init__(self, device: Device) -> None:
        self.device, self.name, self.target = device, device.name, ptxgen.native_target(device).name
        self.queues = isinstance(device, Gpu)
        """Whether a launch returns before its work is done."""

    def adapt(self, model: Model) -> Model:
        return model

    def weights(self, tensors: dict[str, Array]) -> dict[str, Any]:
        """Those of a type share an allocation, since the driver rounds each large one up to 2 MiB."""
        placed = {}
        for dtype in dict.fromkeys(data.dtype for data in tensors.values()):
            alike = {name: data for name, data in tensors.items() if data.dtype == dtype}
            starts = [0, *accumulate(data.size + -data.size % _ALIGNMENT for data in alike.values())]
            pool = ptxgen.empty(starts.pop(), dtype, self.device, constant=True)
            for (name, data), start in zip(alike.items(), starts, strict=True):
                placed[name] = pool[start : start + data.size].reshape(data.shape)
                placed[name].copy_from(data)
        return placed

    def buffer(self, shape: list[int], dtype: str, constant: bool) -> Any:
        return ptxgen.empty(shape, dtype, self.device, constant=constant)

    def write(self, array: Any, values: Any) -> None:
        array[: len(values)].copy_from(np.array(values, array.dtype))

    def read(self, array: Any) -> Any:
        return array.numpy()

    def bind(self, kernel: Kernel, arrays: dict[str, Any]) -> Launch:
        return kernel.bind(device=self.device, **arrays)

    def record(self, run: Launch) -> Launch:
        """On a GPU, all of `run`'s launches as one."""
        if not self.queues:
            return run
        with ptxgen.capture(self.device) as graph:
            run()
        return graph.replay


class References:
    name, target, queues = "reference", "sm_80", False

    def adapt(self, model: Model) -> Model:
        """A small model's weights are decoded once, and not for each token."""
        if 8 * sum(math.prod(tensor.shape) for tensor in model.tensors.values()) > _MOST_DECODED_BYTES:
            return model
        decoded = copy.copy(model)
        decoded.tensors = {
            name: Tensor("f32", tensor.shape, FORMATS[tensor.format].decode(tensor.data).astype(np.float64))
            for name, tensor in model.tensors.items()
        }
        return decoded

    def weights(self, tensors: dict[str, Array]) -> dict[str, Any]:
        return tensors

    def buffer(self, shape: list[int], dtype: str, constant: bool) -> Any:
        return np.zeros(shape, _NUMPY_TYPES[dtype])

    def write(self, array: Any, values: Any) -> None:
        array[: len(values)] = values

    def read(self, array: Any) -> Any:
        return array.copy()

    def bind(self, kernel: Kernel, arrays: dict[str, Any]) -> Launch:
        directions = {name: buffer.direction for name, buffer in kernel.program.declared.buffers.items()}
        inputs = {name: array for name, array in arrays.items() if directions[name] != "out"}
        outputs = [name for name in arrays if directions[name] != "in"]

        def launch() -> None:
            results = kernel.reference(**inputs)
            for name in outputs:
                arrays[name][...] = getattr(results, name) if len(outputs) > 1 else results

        return launch

    def record(self, run: Launch) -> Launch:
        return run
