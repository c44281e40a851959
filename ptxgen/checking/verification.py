"""Running a program on poisoned, guarded buffers, and reporting all that it got wrong."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ptxgen.checking.comparison import Comparison, Report, compare
from ptxgen.checking.shifting import Shifted
from ptxgen.device import Device
from ptxgen.dtypes import Array, DType
from ptxgen.errors import DeviceError, SimulatorError, UsageError
from ptxgen.runtime import Gpu, Program, resolve_device
from ptxgen.runtime.devices import DeviceLike, device_name
from ptxgen.runtime.manifest import Workspace

_GUARD_BYTES = 4096


def check(
    program: Program,
    inputs: Mapping[str, Any],
    expected: Mapping[str, Array],
    limits: Mapping[str, float],
    device: DeviceLike = "auto",
) -> Report:
    """Run a program on numpy `inputs`, which stay as they are, and compare every output with `expected`.

    An output that is not among the inputs starts as poison. To check a kernel in place, give the output
    the very array of the input that it may be.
    """
    declared, resolved = program.declared, resolve_device(device)
    for name in declared.outputs:
        if name not in expected or name not in limits:
            raise UsageError(
                f"checking {declared.kernel} needs a reference and a limit for its output {name}."
            )
    if unknown := sorted(expected.keys() - declared.outputs):
        raise UsageError(
            f"{declared.kernel} has no output {unknown[0]}; it has {', '.join(declared.outputs)}."
        )

    # A second launch shows whether the first left its counters ready.
    launches = 2 if any(workspace.zeroed for workspace in declared.of_kind(Workspace).values()) else 1
    faults: list[str] = []
    for repeat in range(launches):
        outputs, faults = _trial(program, inputs, expected, limits, resolved)
        if faults or not all(outputs.values()):
            faults += ["right once, but wrong when launched again on the same workspace"] * repeat
            break
    return Report(declared.kernel, str(declared.target), device_name(resolved), outputs, tuple(faults))


def faults_when_shifted(
    program: Program,
    inputs: Mapping[str, Any],
    expected: Mapping[str, Array],
    limits: Mapping[str, float],
    device: Device,
    shifted: Collection[str],
) -> list[str]:
    """What goes wrong when these buffers start at an odd multiple of the alignment in the manifest."""
    declared = program.declared
    try:
        with _unprofiled(device):
            outputs, faults = _trial(program, inputs, expected, limits, device, shifted)
    except (SimulatorError, DeviceError) as error:
        outputs, faults = {}, [str(error)]
    faults = [f"{name} {comparison}" for name, comparison in outputs.items() if not comparison] + faults
    claims = ", ".join(f"{name} at {declared.alignment(declared.buffers[name])}" for name in shifted)
    return [f"wrong at the least alignment that the manifest allows ({claims} bytes): {f}" for f in faults]


@contextmanager
def _unprofiled(device: Any) -> Iterator[None]:
    """Pause a simulator's profile, since it should describe only the usual launch."""
    if (profile := getattr(device, "profile", None)) is None:
        yield
        return
    device.profile = None
    try:
        yield
    finally:
        device.profile = profile


def _trial(
    program: Program,
    inputs: Mapping[str, Any],
    expected: Mapping[str, Array],
    limits: Mapping[str, float],
    device: Device,
    shifted: Collection[str] = (),
) -> tuple[dict[str, Comparison], list[str]]:
    """Launch once, and report how each output compares and what the kernel did besides."""
    arguments = _fresh_arguments(program, inputs, expected)
    # The simulator needs no guard bytes: it stops at the first access outside an allocation.
    guard = _GUARD_BYTES if isinstance(device, Gpu) else 0
    staged = (
        Shifted(program, device, arguments, guard, shifted)
        if shifted
        else program.stage(device, arguments, guard)
    )
    staged()
    outputs = {
        name: compare(arguments[name], expected[name], limits[name]) for name in program.declared.outputs
    }
    return outputs, [
        f"wrote outside {name}" if name in outputs else f"wrote in or around the input {name}"
        for name in staged.damaged()
    ]


def _fresh_arguments(
    program: Program, inputs: Mapping[str, Any], expected: Mapping[str, Array]
) -> dict[str, Any]:
    outputs, buffers = program.declared.outputs, program.declared.buffers
    copies = {id(inputs[name]): np.array(inputs[name]) for name in outputs if name in inputs}
    arguments = {name: copies.get(id(value), value) for name, value in inputs.items()}
    for name in outputs:
        if buffers[name].direction == "out" and name not in inputs:
            arguments[name] = _poison(np.asarray(expected[name]), buffers[name].dtype)
    return arguments


def _poison(ref: Array, dtype: DType) -> Array:
    """An array that is wrong in every element, whatever the reference holds."""
    if dtype.is_integer:
        return np.asarray(~ref.astype(dtype.numpy))
    poison = np.full(ref.shape, np.nan, dtype.numpy)
    poison[ref != ref] = 0
    return poison
