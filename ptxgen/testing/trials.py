"""The runs behind `assert_correct`: a kernel on its sample inputs, and on cases that kernels get wrong."""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ptxgen.checking import Report
from ptxgen.checking.job_size import too_large
from ptxgen.checking.references import call_shapes
from ptxgen.checking.verification import check, faults_when_shifted
from ptxgen.device import Device
from ptxgen.dtypes import Array
from ptxgen.errors import SimulatorError, UsageError
from ptxgen.expr import leaves
from ptxgen.kernel import Kernel
from ptxgen.runtime import Gpu, Program, resolve_device
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.manifest import Manifest
from ptxgen.runtime.shapes import evaluate
from ptxgen.utils.names import look_up

SM_COUNTS = (1, 3)


class WrongResult(Exception):
    """Which run went wrong, and how."""


class Trials:
    def __init__(self, kernel: Kernel, device: DeviceLike, seed: int, given: Mapping[str, Any]) -> None:
        if not isinstance(kernel, Kernel):
            raise UsageError(f"expected a kernel from `ptxgen.build`, not {kernel!r:.60}.")
        self._kernel, self._program, self._device = kernel, kernel.program, resolve_device(device)
        self._inputs = kernel._sample_inputs(seed, given, self._device)
        self._expected = kernel._expected(self._inputs)

    def run(self, names: Collection[str] | None) -> Report:
        buffers = list(self._program.declared.buffers)
        checks: dict[str, Callable[[], None]] = {
            "fewer_rows": lambda: self._fewer_rows(lambda rows: (rows + 1) // 2),
            "no_rows": lambda: self._fewer_rows(lambda rows: 0),
            "shifted": lambda: self._shifted([buffers]),
            "shifted_singly": lambda: self._shifted([[name] for name in buffers]),
            "sm_counts": self._sm_counts,
        }
        wanted = checks if names is None else [names] if isinstance(names, str) else names
        chosen = [look_up("check", name, checks) for name in wanted]
        report = self._right("on the sample inputs", self._inputs, self._expected, self._device)
        for each in chosen:
            each()
        return report

    def _right(
        self, case: str, inputs: Mapping[str, Any], expected: Mapping[str, Array], device: Device
    ) -> Report:
        try:
            report = check(self._program, inputs, expected, self._kernel.limits, device)
        except SimulatorError as finding:
            raise WrongResult(f"{case}: {finding}") from finding
        if not report:
            raise WrongResult(f"{case}: {report}")
        return report

    def _fewer_rows(self, shrink: Callable[[int], int]) -> None:
        declared, sizes = self._program.declared, call_shapes(self._program, self._inputs).sizes
        for name in row_counts(declared):
            scalar = declared.scalars[name]
            rows = shrink(sizes[name] // scalar.multiple_of) * scalar.multiple_of
            if scalar.low <= rows < sizes[name]:
                inputs = with_rows(self._program, self._inputs, name, rows)
                layouts = call_shapes(self._program, inputs).layouts
                expected = {output: layouts[output].shape for output in declared.outputs}
                # Empty outputs need no reference, and many correct references cannot take empty arrays.
                if all(0 in shape for shape in expected.values()):
                    results = {output: np.empty(shape) for output, shape in expected.items()}
                else:
                    results = self._kernel._expected(inputs)
                self._right(f"with {name} = {rows}", inputs, results, self._device)

    def _shifted(self, groups: list[list[str]]) -> None:
        case = (self._program, self._inputs, self._expected, self._kernel.limits, self._device)
        for group in groups:
            if faults := faults_when_shifted(*case, group):
                raise WrongResult("; ".join(faults))

    def _sm_counts(self) -> None:
        """With few SMs a persistent CTA takes several tiles. Only the simulator can vary their number."""
        from ptxgen.sim import Simulator

        device = self._device
        if not _depends_on_sms(self._kernel) or (
            isinstance(device, Gpu) and too_large(self._kernel, self._inputs)
        ):
            return
        for count in SM_COUNTS:
            if isinstance(device, Simulator):
                if count == device.multiprocessors:
                    continue
                simulator = copy.copy(device)
                simulator.multiprocessors, simulator.profile = count, None
            else:
                simulator = Simulator(count)
            self._right(f"on {count} SM{'s' * (count > 1)}", self._inputs, self._expected, simulator)


def _depends_on_sms(kernel: Kernel) -> bool:
    grids = [extent for step in kernel.program.declared.steps for extent in step.grid]
    in_a_grid = any(leaf.op == "device" for extent in grids for leaf in leaves(extent))
    return in_a_grid or re.search(r"%n?smid\b", kernel.ptx) is not None


def row_counts(declared: Manifest) -> list[str]:
    """The run-time sizes in the shapes of the outputs, or else in the first axes of the other buffers."""
    for direction, axes in (("out", slice(None)), ("in", slice(1)), ("inout", slice(1))):
        extents = [e for b in declared.buffers.values() if b.direction == direction for e in b.shape[axes]]
        if names := {leaf.name for extent in extents for leaf in leaves(extent) if leaf.op == "arg"}:
            return sorted(names)
    return []


def with_rows(program: Program, inputs: Mapping[str, Any], size: str, rows: int) -> dict[str, Any]:
    """The inputs, cut along every axis that depends on `size`. Arrays that were one stay one."""
    sizes = call_shapes(program, inputs).sizes | {size: rows}
    fewer = {name: rows if name == size else value for name, value in inputs.items()}
    cut: dict[int, Array] = {}
    for name, buffer in program.declared.buffers.items():
        if inputs.get(name) is not None and any(
            leaf.name == size for e in buffer.shape for leaf in leaves(e)
        ):
            array = np.array(inputs[name], copy=None, ndmin=len(buffer.shape))
            kept = array[tuple(slice(evaluate(extent, sizes)) for extent in buffer.shape)].copy()
            fewer[name] = cut.setdefault(id(inputs[name]), kept)
    return fewer
