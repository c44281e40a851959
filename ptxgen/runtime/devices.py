"""Choosing where kernels run."""

import functools
import re
import sys
from typing import TypeAlias

from ptxgen.device import Device
from ptxgen.errors import UsageError
from ptxgen.runtime import driver
from ptxgen.runtime.gpu import Gpu
from ptxgen.targets import Target, target_for

DeviceLike: TypeAlias = str | Device

_gpus: dict[int, Gpu] = {}


def resolve_device(device: DeviceLike = "auto") -> Device:
    """The device that "auto", "cuda", "cuda:N" or "sim" names. Only "auto" falls back to the simulator."""
    if isinstance(device, Device):
        return device
    name = device_name(device)
    if name == "auto":
        return _automatic()
    if name == "sim":
        return _simulator()
    if found := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name):
        return gpu_at(int(found[1] or 0))
    raise UsageError(f"unknown device {name[:80]!r}. Choose from: auto, cuda, cuda:N, sim.")


def device_name(device: object) -> str:
    if isinstance(device, Device) and not isinstance(device, Gpu):
        return "sim"
    return str(device).strip().lower()


def native_target(device: DeviceLike = "auto") -> Target:
    """The best target for a device."""
    return target_for(resolve_device(device).capability)


def gpu_at(ordinal: int) -> Gpu:
    driver.api()
    return _gpus.get(ordinal) or _gpus.setdefault(ordinal, Gpu(ordinal))


def require_gpu(device: DeviceLike, feature: str) -> Gpu:
    resolved = resolve_device("cuda" if device == "auto" else device)
    if not isinstance(resolved, Gpu):
        raise UsageError(f"{feature} needs a GPU; the simulator has none. Use the device 'cuda'.")
    return resolved


@functools.cache
def _simulator() -> Device:
    from ptxgen.sim import Simulator

    return Simulator(multiprocessors=3)


@functools.cache
def _automatic() -> Device:
    try:
        return gpu_at(0)
    except driver.NoGpuError as error:
        reason = str(error).split(". ")[0]
        print(f"ptxgen: using the simulator, because {reason}.", file=sys.stderr)
        return _simulator()
