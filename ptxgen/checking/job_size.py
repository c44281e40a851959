"""Telling from a kernel's shapes alone that checking it in the simulator would take too long."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol

from ptxgen.checking.samples import sample_sizes
from ptxgen.device import Device
from ptxgen.errors import UsageError
from ptxgen.expr import leaves
from ptxgen.runtime import Gpu, Program
from ptxgen.runtime.shapes import evaluate

# A job at either limit keeps the simulator busy for minutes.
MAX_BYTES = 512 << 20
MAX_FLOPS = 10**11


class Job(Protocol):
    """What this module reads of a `Kernel`, which imports it."""

    name: str

    @property
    def program(self) -> Program: ...

    @property
    def manifest(self) -> dict[str, Any]: ...

    @property
    def flops(self) -> int | None: ...


def refuse_if_too_large(kernel: Job, given: Mapping[str, Any], device: Device | None) -> None:
    if device is not None and not isinstance(device, Gpu) and (reason := too_large(kernel, given)):
        raise UsageError(
            f"{kernel.name} is too large to simulate at this size: {reason}. "
            "Check it at a smaller size, or on a GPU."
        )


def too_large(kernel: Job, given: Mapping[str, Any]) -> str | None:
    """The limit that a launch on `given`, and on seeded inputs for the rest, would pass."""
    declared = kernel.program.declared
    chosen = {name: given[name] for name in declared.shaping & given.keys()} | sample_sizes(
        kernel.manifest, given
    )
    sizes = defaultdict(lambda: 1, {name: int(size) for name, size in chosen.items()})
    nbytes = sum(
        math.prod(evaluate(extent, sizes) for extent in buffer.shape) * buffer.dtype.bytes
        for buffer in declared.buffers.values()
    )
    if nbytes > MAX_BYTES:
        return f"its buffers take {-(-nbytes >> 20):,} MiB, and the limit is {MAX_BYTES >> 20} MiB"

    # `flops` is for the max rows. With fewer, attention's work falls fastest: as their square.
    extents = [extent for name in declared.outputs for extent in declared.buffers[name].shape]
    axes = {leaf.name for extent in extents for leaf in leaves(extent) if leaf.op == "arg"}
    share = math.prod(sizes[name] / max(declared.scalars[name].high, 1) for name in axes)
    if (flops := (kernel.flops or 0) * share**2) > MAX_FLOPS:
        return f"it takes {flops:.1e} floating-point operations, and the limit is {MAX_FLOPS:.0e}"
    return None
