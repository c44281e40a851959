"""Finding a kernel's fastest configuration by measuring."""

import statistics
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ptxgen.checking import Report, check
from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.kernel import Kernel
from ptxgen.options import spell
from ptxgen.registry.export.request import Request, located
from ptxgen.registry.tuning.winners import Winner
from ptxgen.runtime.devices import DeviceLike, require_gpu
from ptxgen.runtime.timing import Copies
from ptxgen.targets import parse_target

_FINALISTS, _FINAL_ROUNDS = 3, 3


@dataclass(frozen=True)
class Trial:
    config: str
    kernel: Kernel
    report: Report
    microseconds: float | None
    """This is None if the kernel's results are wrong."""


class Tuner:
    """Call `measure` on as many of `candidates` as there is time for, then `winner`."""

    def __init__(self, request: Request, device: DeviceLike = "cuda") -> None:
        variant, self.request = request.variant, request
        with located(request.where):
            configurations, options = variant.family.configurations, variant.read_options(request.options)
            if configurations is None or not self.can_tune(request):
                raise UsageError(f"{request} leaves no `config` to choose, so there is nothing to tune.")
            self._gpu = require_gpu(device, "tuning")
            ranked = configurations(variant.parameters(options), parse_target(request.target))
        self.candidates = [str(config) for config in ranked]
        """Every configuration, the cost model's favourites first."""
        self.trials: list[Trial] = []
        self._parameters = {
            name: spell(value) for name, value in options.items() if value != variant.options[name].default
        }

    @staticmethod
    def can_tune(request: Request) -> bool:
        options = request.variant.read_options(request.options)
        return request.variant.family.configurations is not None and options.get("config", "") is None

    def measure(self, config: str) -> Trial:
        """Check a configuration's numbers, and if they are right, time it on the same inputs."""
        kernel = replace(self.request, options={**self.request.options, "config": config}).build()
        report = check(kernel.program, self._inputs, self._expected, kernel.limits, self._gpu)
        self.trials.append(Trial(config, kernel, report, self._time(kernel) if report else None))
        return self.trials[-1]

    def winner(self) -> Winner | None:
        """Pick the winner. The fastest few are timed again, interleaved, since a card slows as it warms."""
        timed = sorted((t for t in self.trials if t.microseconds), key=lambda t: t.microseconds or 0)
        if not (finalists := timed[:_FINALISTS]):
            return None
        rounds = [[self._time(trial.kernel) for trial in finalists] for _ in range(_FINAL_ROUNDS)]
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        best = finalists[medians.index(min(medians))]
        kernel, microseconds = best.kernel, round(min(medians), 2)
        return Winner(self._gpu.name, kernel.target, kernel.name, self._parameters, best.config, microseconds)

    def _time(self, kernel: Kernel) -> float:
        return self._copies.time(kernel.program).microseconds

    @cached_property
    def _untuned(self) -> Kernel:
        return self.request.build()

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        return self._untuned.sample_inputs()

    @cached_property
    def _expected(self) -> dict[str, Array]:
        outputs, results = self._untuned.program.declared.outputs, self._untuned.reference(**self._inputs)
        return dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True))

    @cached_property
    def _copies(self) -> Copies:
        return Copies(self._untuned.program, self._inputs, self._gpu)
