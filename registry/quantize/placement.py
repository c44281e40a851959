"""Moving the arrays of a weight between the host, ptxgen's device arrays and torch."""

import sys
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.registry.quantize.packing import numbers
from ptxgen.runtime import DeviceArray, resolve_device, to_device
from ptxgen.runtime.devices import device_name
from ptxgen.runtime.frameworks import CUPY, TORCH, framework_of
from ptxgen.runtime.plan import inspect


def on_host(name: str, array: Any) -> Array:
    """Give the array as a numpy array. One that is on the host already is not copied."""
    if isinstance(array, DeviceArray):
        return array.numpy()
    return numbers(name, array.get() if framework_of(array) is CUPY else array)


def placement_of(array: Any) -> Any:
    """Give the `device` for which `moved` puts another array beside this one."""
    if framework_of(array) is TORCH:
        return array.device
    return (framework_of(array) and inspect("the weights", array)[1].device) or "cpu"


def moved(array: Any, device: Any) -> Any:
    """Move an array. A `torch.device` gives a tensor, and a tensor stays one wherever torch can hold it."""
    torch = sys.modules.get("torch")
    is_tensor, name = framework_of(array) is TORCH, device_name(device)
    if torch and isinstance(device, torch.device):
        return (array if is_tensor else _as_tensor(on_host("the weights", array))).to(device)
    if name == "cpu":
        return array.cpu() if is_tensor else on_host("the weights", array)
    resolved = resolve_device(device)
    if is_tensor and device_name(resolved) != "sim":
        return array.to(device_name(resolved))
    if isinstance(array, DeviceArray) and array.device is resolved:
        return array
    return to_device(on_host("the weights", array), resolved, constant=True)


def _as_tensor(array: Array) -> Any:
    """Copy into a tensor, since a GGUF file's arrays are read-only. bf16 and FP8 are passed as bits."""
    torch = sys.modules["torch"]
    bits = np.array(array, order="C").view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))
