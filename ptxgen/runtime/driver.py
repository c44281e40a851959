"""The CUDA driver: started on first use, with its status codes turned into errors."""

import functools
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ptxgen.errors import DeviceError, PtxgenError

_NOT_INITIALIZED = 3
_FAULTS = {700, 702, 710, 714, 715, 716, 717, 718, 719}
"""A kernel's fault is reported by whichever call comes next, and by every call after that."""
_CURES = {
    2: "Free some GPU memory.",
    701: "The CTA needs more registers than an SM has: use fewer threads.",
    720: "A cooperative launch must fit on the GPU at once: use a smaller grid.",
    900: "This cannot be done while a CUDA graph is being captured: do it before the capture.",
    901: "An earlier call spoiled the capture of this CUDA graph.",
}
_FORKED = (
    "CUDA does not work in a process forked after its parent used the GPU. "
    'Start processes with the "spawn" method, or fork before the first launch.'
)
_LINUX_DRIVERS = {(12, 0): 525, (12, 1): 530, (12, 2): 535, (12, 3): 545, (12, 4): 550, (12, 5): 555}
_LINUX_DRIVERS |= {(12, 7): 565, (12, 8): 570, (12, 9): 575, (13, 0): 580}

started = False
forked = False


class NoGpuError(DeviceError):
    """This machine has no GPU that ptxgen can use."""


def _after_fork() -> None:
    global forked
    forked = started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def api() -> Any:
    """The module `cuda.bindings.driver`, initialised."""
    if forked:
        raise DeviceError(_FORKED)
    return _start()


@functools.cache
def _start() -> Any:
    global started
    bindings = _import_bindings()
    try:
        have = _split(bindings.cuDriverGetVersion()[1] or 0)
    except (RuntimeError, OSError) as error:
        raise NoGpuError("no NVIDIA driver was found. Install one, or use the device 'sim'.") from error
    if have < (12, 0):
        raise NoGpuError(too_old("ptxgen", (12, 0), have))
    if have < (line := (_split(bindings.CUDA_VERSION)[0], 0)):
        cure = f'Or keep the driver and run `pip install "cuda-python=={have[0]}.*"`.'
        raise NoGpuError(f"{too_old(f'cuda-python {line[0]}', line, have)} {cure}")
    (status,) = bindings.cuInit(0)
    if status == _NOT_INITIALIZED:  # another library had started CUDA in the parent
        raise DeviceError(_FORKED)
    if status:
        raise NoGpuError(f"the NVIDIA driver found no usable GPU ({status.name}). Use the device 'sim'.")
    started = True
    return bindings


def _import_bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise NoGpuError(
            "a GPU needs `pip install cuda-python`. Without one, use the device 'sim'."
        ) from error
    return driver


def _split(version: int) -> tuple[int, int]:
    return version // 1000, version % 1000 // 10


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    return _split(call("cuDriverGetVersion"))


def too_old(what: str, need: tuple[int, int], have: tuple[int, int]) -> str:
    release = f" (release {_LINUX_DRIVERS[need]} or later)" if need in _LINUX_DRIVERS else ""
    return (
        f"{what} needs a driver for CUDA {need[0]}.{need[1]}{release}, "
        f"but this one is for CUDA {have[0]}.{have[1]}. Update the NVIDIA driver."
    )


def call(name: str, *arguments: Any) -> Any:
    """What a driver function gives: nothing, one value, or a list of them."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else results


def failure(doing: str, status: Any) -> DeviceError:
    code = f"{status.name}, {int(status)}"
    if status in _FAULTS:
        return DeviceError(
            f"an earlier kernel launch faulted ({code}); {doing} only reports it. The process cannot use "
            "this GPU again. Run that kernel on the device 'sim' to find the faulty line."
        )
    return DeviceError(f"{doing} failed ({code}). {_CURES.get(int(status), '')}".rstrip())


def release_with(owner: object, release: Callable[..., object], *arguments: object) -> None:
    """Call `release` once `owner` is gone. After a fault, a fork or an exit there is nothing to release."""

    def quietly() -> None:
        with suppress(PtxgenError):
            release(*arguments)

    weakref.finalize(owner, quietly).atexit = False
