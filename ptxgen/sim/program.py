"""A module's entries, each decoded into steps when it is first asked for."""

from collections.abc import Iterator, Mapping

from ptxgen.errors import SimulatorError
from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.findings import Finding
from ptxgen.sim.heap import Heap
from ptxgen.sim.instructions import decode
from ptxgen.sim.instructions.wgmma import watch_accumulators
from ptxgen.sim.layout import EntryLayout
from ptxgen.sim.linker import CallGraph
from ptxgen.sim.machine import EntryResources
from ptxgen.sim.source import SourceText
from ptxgen.sim.steps import DecodedStep
from ptxgen.sim.syntax import ParsedModule
from ptxgen.sim.unwritten import watch_registers
from ptxgen.sim.values import Registers
from ptxgen.sim.variables import ModuleVariables
from ptxgen.targets import TARGETS, Target


class DecodedEntry:
    """An entry and the functions that it calls, ready to run."""

    def __init__(
        self, graph: CallGraph, variables: ModuleVariables, source: SourceText, target: Target
    ) -> None:
        self.name = graph.entry.name
        self.attributes = graph.entry.attributes
        self.target = target
        self.layout = EntryLayout(graph, variables)
        registers = Registers()
        self.steps = _decode(graph, registers, self.layout)
        tracked = watch_registers(self.steps)
        watch_accumulators(self.steps)
        self.polls = any(step.polls for step in self.steps)
        opcodes = {step.opcode for step in self.steps}
        self.resources = EntryResources(source, self.attributes, self.layout, registers, tracked, opcodes)


class LoadedModule(Mapping[str, DecodedEntry]):
    """Decodes entries on demand, so an entry that the simulator cannot run does not stop the others."""

    def __init__(self, module: ParsedModule, source: SourceText, heap: Heap) -> None:
        self._module, self._source = module, source
        self._variables = ModuleVariables(module, heap)
        self._decoded: dict[str, DecodedEntry] = {}
        if len(module.entries) == 1:  # A lone entry is sure to be used, so report its errors now.
            self[next(iter(module.entries))]

    def __getitem__(self, name: str) -> DecodedEntry:
        if name not in self._decoded:
            try:
                graph = CallGraph(self._module, self._module.entries[name])
                target = _limits(self._module.target)
                self._decoded[name] = DecodedEntry(graph, self._variables, self._source, target)
            except Finding as finding:
                raise self._source.annotate(finding) from None
        return self._decoded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._module.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._module.entries)

    def __len__(self) -> int:
        return len(self._module.entries)


def _limits(name: str) -> Target:
    """The known target whose limits apply to a `.target`: itself, or else the nearest older one."""
    sm = int(name.removeprefix("sm_").rstrip("af"))
    return TARGETS.get(name) or [TARGETS["sm_75"], *(t for t in TARGETS.values() if t.sm <= sm)][-1]


def _decode(graph: CallGraph, registers: Registers, layout: EntryLayout) -> list[DecodedStep]:
    start = graph.starts[graph.entry]
    # Running begins at step 0, and any functions come before the entry.
    steps = [DecodedStep("bra", graph.entry.line, targets=(start,), counted=False)] if start else []
    first_step = []
    for position, (_, instruction) in enumerate(graph.instructions):
        first_step.append(len(steps))
        try:
            steps += decode(StepDecoder(graph, position, registers, layout))
        except Finding as finding:
            finding.line = instruction.line
            raise
        except SimulatorError as error:
            raise Finding("unsupported", str(error), instruction.line) from None
    for step in steps:
        if step.returns:
            step.targets = tuple(first_step[call + 1] - 1 for call in step.targets)
        elif step.targets:
            step.targets = tuple(first_step[target] for target in step.targets)
    return steps
