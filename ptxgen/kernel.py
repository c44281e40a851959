"""A variant, built for one choice of parameters and one target."""

from __future__ import annotations

import copy
from collections import namedtuple
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Never

import numpy as np

from ptxgen.checking.samples import complete_inputs
from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.options import spell
from ptxgen.ptx import Builder
from ptxgen.ptx.module import finish
from ptxgen.targets import Target
from ptxgen.utils.dynamo import graph_break
from ptxgen.utils.files import write_file
from ptxgen.variant import Variant

if TYPE_CHECKING:
    from pathlib import Path

    from ptxgen.checking import Report
    from ptxgen.checking.measurement import Measurement
    from ptxgen.device import Device
    from ptxgen.runtime import Program


class Kernel:
    """Get one from `ptxgen.build`. Making it emits the text and touches no driver."""

    def __init__(self, variant: Variant, target: Target, options: Mapping[str, Any]) -> None:
        chosen = variant.read_options(options)
        self.variant = variant
        self.name = variant.name
        self.target = target.name
        self.parameters = {name: spell(value) for name, value in chosen.items()}
        """Every option of the variant, as JSON would hold it."""
        self._p = variant.parameters(chosen)
        builder = Builder(target)
        variant.family.build(builder, self._p)
        self._module = finish(builder, self.name, variant.slug, self.parameters, variant.maths)

    @property
    def ptx(self) -> str:
        return self._module.ptx

    @property
    def manifest(self) -> dict[str, Any]:
        """All that a program in any language needs to launch `ptx`."""
        return copy.deepcopy(self._module.manifest)

    @property
    def flops(self) -> int | None:
        """The arithmetic of one full-sized launch, for the kernels that are compute-bound."""
        count = self.variant.family.flops
        return count(self._p) if count else None

    @cached_property
    @graph_break
    def program(self) -> Program:
        """The launcher, which knows the text and the manifest and nothing else."""
        from ptxgen.runtime import Program

        return Program(self.ptx, self.manifest, self._module.origins)

    def __call__(self, *unnamed: Never, **arguments: Any) -> Any:
        """Run on buffers and run-time scalars given by name. `device` and `stream` say where."""
        if unnamed:
            raise self._needs_names()
        return self.program(**arguments)

    def bind(self, *unnamed: Never, **arguments: Any) -> Callable[[], Any]:
        """Check the arguments once, for a call that is repeated."""
        if unnamed:
            raise self._needs_names()
        return self.program.bind(**arguments)

    def save(self, path: str | Path) -> None:
        """Write `ptx` to a file, in one step: after a failure the old file is intact."""
        write_file(path, self.ptx)

    def prepare(self, w: Array) -> Array:
        """Weights as GGUF stores them, in the layout that this kernel takes. For most that is the same."""
        repack = self.variant.family.prepare
        return repack(self._p, w) if repack else w

    def reference(self, *unnamed: Never, **inputs: Any) -> Any:
        """What a call should return, worked out by numpy in float64."""
        if unnamed:
            raise self._needs_names()
        outputs = self._expected(inputs)
        if len(outputs) == 1:
            return next(iter(outputs.values()))
        return namedtuple("Outputs", outputs)(**outputs)

    def sample_inputs(self, seed: int = 0, **given: Any) -> dict[str, Any]:
        """Seeded inputs. Those given by name are kept, and so is a run-time size such as `rows`."""
        return self._sample_inputs(seed, given)

    def _sample_inputs(
        self, seed: int, given: Mapping[str, Any], device: Device | None = None
    ) -> dict[str, Any]:
        """A job that is too large for `device` is refused before its arrays are drawn."""
        from ptxgen.checking.job_size import refuse_if_too_large

        if not isinstance(seed, int | np.integer) or seed < 0:
            raise UsageError(f"a seed is a whole number, 0 or more, not {seed!r:.60}.")
        given, declared = self.program.respell(given), self.program.declared
        for name in declared.shaping & given.keys():
            declared.scalars[name].check(given[name])
        rng, sample = np.random.default_rng(seed), self.variant.family.sample
        refuse_if_too_large(self, given, device)
        chosen = {**(sample(self._p, rng) if sample else {}), **given}
        refuse_if_too_large(self, chosen, device)  # the family's sample may have set sizes
        return complete_inputs(self._module.manifest, chosen, rng)

    def verify(
        self, device: str | Device = "auto", seed: int = 0, *, program: Program | None = None, **given: Any
    ) -> Report:
        """Run on `sample_inputs(seed, **given)` and compare with the reference.

        It runs again with every buffer at the least alignment that the manifest allows. `program` runs in
        the kernel's place, to check text that was exported earlier.
        """
        from ptxgen.checking.verification import check, faults_when_shifted
        from ptxgen.runtime import resolve_device

        program, resolved = program or self.program, resolve_device(device)
        inputs = self._sample_inputs(seed, given, resolved)
        case = program, inputs, self._expected(inputs), self.limits, resolved
        if not (report := check(*case)):
            return report
        return replace(report, faults=tuple(faults_when_shifted(*case, program.declared.buffers)))

    def measure(self, device: str | Device = "cuda", **given: Any) -> Measurement:
        """Verify on `sample_inputs(**given)`, then time the kernel on the same inputs. It needs a GPU."""
        from ptxgen.checking.measurement import Measurement
        from ptxgen.runtime.devices import require_gpu
        from ptxgen.runtime.timing import Copies

        gpu = require_gpu(device, "timing")
        inputs = self.sample_inputs(**given)
        report = self.verify(gpu, **inputs)
        if not report:
            return Measurement(report, None, 0, self.flops)
        copies = Copies(self.program, inputs, gpu)
        return Measurement(report, copies.time(self.program), copies.nbytes, self.flops)

    @property
    def limits(self) -> dict[str, float]:
        """The relative error that `verify` allows in each row of each output; 0 means exact."""
        from ptxgen.checking import limit_for

        limit = self.variant.family.limit
        stated = limit(self._p) if limit else {}
        outputs, buffers = self.program.declared.outputs, self.program.declared.buffers
        if not isinstance(stated, Mapping):
            return dict.fromkeys(outputs, stated)
        return {name: stated[name] if name in stated else limit_for(buffers[name].dtype) for name in outputs}

    def _needs_names(self) -> UsageError:
        inputs = [name for name, buffer in self.program.declared.buffers.items() if buffer.direction != "out"]
        return UsageError(f"{self.name} takes its arguments by name: {', '.join(f'{n}=' for n in inputs)}.")

    def _expected(self, given: Mapping[str, Any]) -> dict[str, Array]:
        from ptxgen.checking.references import expected_outputs

        return expected_outputs(self.program, partial(self.variant.family.reference, self._p), given)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds only the request, so another process builds the kernel again by name."""
        from ptxgen import build

        given = {name: value for name, value in self.parameters.items() if value is not None}
        return partial(build, self.name, target=self.target, **given), ()

    def __deepcopy__(self, memo: object) -> Kernel:
        """A kernel is immutable, and could not be rebuilt if its variant has no registered name."""
        return self

    def __copy__(self) -> Kernel:
        return self

    def __repr__(self) -> str:
        options = "".join(f"{name}={value!r}, " for name, value in self.parameters.items())
        return f"{self.name}({options}target={self.target!r})"
