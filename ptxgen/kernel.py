"""A variant, built for one choice of parameters and one target."""

from __future__ import annotations

import copy
from collections import namedtuple
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ptxgen.dtypes import Array, parse_dtype
from ptxgen.errors import UsageError
from ptxgen.options import spell
from ptxgen.ptx import Builder
from ptxgen.ptx.module import finish
from ptxgen.samples import complete_inputs
from ptxgen.targets import Target
from ptxgen.variant import Variant

if TYPE_CHECKING:
    from ptxgen.checking import Report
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
        """The arithmetic of one full-sized launch, for the kernels whose speed it sets."""
        count = self.variant.family.flops
        return count(self._p) if count else None

    @cached_property
    def program(self) -> Program:
        """The launcher, which knows the text and the manifest and nothing else."""
        from ptxgen.runtime import Program

        return Program(self.ptx, self.manifest, self._module.origins)

    def __call__(self, **arguments: Any) -> Any:
        """Run on buffers and run-time scalars given by name. `device` and `stream` say where."""
        return self.program(**arguments)

    def bind(self, **arguments: Any) -> Callable[[], Any]:
        """Check the arguments once, for a call that is repeated."""
        return self.program.bind(**arguments)

    def prepare(self, w: Array) -> Array:
        """Weights as GGUF stores them, in the layout that this kernel takes. For most that is the same."""
        repack = self.variant.family.prepare
        return repack(self._p, w) if repack else w

    def reference(self, **inputs: Any) -> Any:
        """What a call should return, worked out by numpy in float64."""
        outputs = self._expected(inputs)
        if len(outputs) == 1:
            return next(iter(outputs.values()))
        return namedtuple("Outputs", outputs)(**outputs)

    def sample_inputs(self, seed: int = 0, **given: Any) -> dict[str, Any]:
        """Seeded inputs. Those given by name are kept, and so is a run-time size such as `rows`."""
        rng, sample = np.random.default_rng(seed), self.variant.family.sample
        drawn = sample(self._p, rng) if sample else {}
        return complete_inputs(self._module.manifest, {**drawn, **given}, rng)

    def verify(
        self, device: str | Device = "auto", seed: int = 0, *, program: Program | None = None, **given: Any
    ) -> Report:
        """Run on `sample_inputs(seed, **given)` and compare with the reference.

        `program` runs in the kernel's place, to check text that was exported earlier.
        """
        from ptxgen.checking import check

        inputs = self.sample_inputs(seed, **given)
        return check(program or self.program, inputs, self._expected(inputs), self.limits, device)

    @property
    def limits(self) -> dict[str, float]:
        """The relative error that `verify` allows in each row of each output; 0 means exact."""
        from ptxgen.checking import limit_for

        limit = self.variant.family.limit
        stated = limit(self._p) if limit else {}
        outputs = self._buffers("out", "inout")
        if not isinstance(stated, Mapping):
            return dict.fromkeys(outputs, stated)
        return {
            name: stated[name] if name in stated else limit_for(parse_dtype(output["type"]))
            for name, output in outputs.items()
        }

    def _buffers(self, *directions: str) -> dict[str, dict[str, Any]]:
        arguments = self._module.manifest["arguments"]
        return {
            argument["name"]: argument for argument in arguments if argument.get("direction") in directions
        }

    def _expected(self, given: Mapping[str, Any]) -> dict[str, Array]:
        arguments = {argument["name"]: argument for argument in self._module.manifest["arguments"]}
        inputs = {name: a["default"] for name, a in arguments.items() if "default" in a} | dict(given)
        buffers = self._buffers("in", "inout")
        needed = [name for name, a in arguments.items() if name in buffers or a["kind"] == "scalar"]
        if wrong := [name for name in needed if name not in inputs] + [
            n for n in inputs if n not in arguments
        ]:
            raise UsageError(f"the reference of {self.name} takes {', '.join(needed)}; check `{wrong[0]}`.")
        omitted_axes = []
        for name, buffer in buffers.items():
            array = np.asarray(inputs[name])
            if array.ndim == len(buffer["shape"]) - 1 and not isinstance(buffer["shape"][0], int):
                omitted_axes.append(buffer["shape"][0])
                array = array[None]
            _check_shape(name, array, buffer["shape"])
            if parse_dtype(buffer["type"]).is_float:
                array = array.astype(np.float64, copy=buffer["direction"] == "inout")
            inputs[name] = array
        with np.errstate(all="ignore"):
            results = self.variant.family.reference(self._p, **inputs)
        outputs = self._buffers("out", "inout")
        named = results if isinstance(results, Mapping) else {next(iter(outputs)): results}
        return {
            name: named[name][0] if o["shape"][0] in omitted_axes else named[name]
            for name, o in outputs.items()
        }

    def __repr__(self) -> str:
        options = "".join(f"{name}={value!r}, " for name, value in self.parameters.items())
        return f"{self.name}({options}target={self.target!r})"


def _check_shape(name: str, array: Array, declared: list[Any]) -> None:
    wanted = tuple(extent if isinstance(extent, int) else "any" for extent in declared)
    if array.ndim != len(wanted) or any(
        w not in ("any", got) for w, got in zip(wanted, array.shape, strict=True)
    ):
        raise UsageError(f"`{name}` has shape {array.shape}, but the kernel was built for {wanted}.")
