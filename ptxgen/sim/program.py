"""An entry of a module, decoded and ready to run."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from ptxgen.errors import SimulatorError
from ptxgen.sim.decoder import Decoder, Registers
from ptxgen.sim.findings import Finding
from ptxgen.sim.instructions import decode
from ptxgen.sim.instructions.wgmma import watch_accumulators
from ptxgen.sim.layout import Layout
from ptxgen.sim.steps import Step
from ptxgen.sim.syntax import Entry, Instruction, Module, Name, Scope, Variable
from ptxgen.sim.unwritten import watch_registers
from ptxgen.targets import Target


@dataclass
class Source:
    """A module's text, for the findings in it."""

    lines: list[str]
    origins: dict[int, str]

    def annotate(self, finding: Finding) -> Finding:
        if finding.line is not None:
            finding.text = " ".join(self.lines[finding.line - 1].split())[:200]
            finding.origin = self.origins.get(finding.line)
        return finding


class Program:
    def __init__(
        self, module: Module, entry: Entry, source: Source, target: Target, addresses: Mapping[Variable, int]
    ) -> None:
        self.name = entry.name
        self.attributes = entry.attributes
        self.source = source
        self.target = target
        self.layout: Layout = Layout(
            [*entry.parameters, *_used(module.variables, entry), *entry.variables], addresses
        )
        self.registers = Registers()
        self.steps = self._decode(entry)
        self.doubtful = watch_registers(self.steps)
        watch_accumulators(self.steps)
        self.polls = any(step.polls for step in self.steps)
        self._opcodes = {step.opcode for step in self.steps}

    def uses(self, *prefixes: str) -> bool:
        return any(opcode.startswith(prefixes) for opcode in self._opcodes)

    def _decode(self, entry: Entry) -> list[Step]:
        last = (
            entry.instructions[-1] if entry.instructions else Instruction("", (), None, entry.line, Scope())
        )
        falling_off_the_end = dataclasses.replace(last, opcode="exit", operands=(), guard=None)
        steps: list[Step] = []
        first_step = []
        for instruction in [*entry.instructions, falling_off_the_end]:
            first_step.append(len(steps))
            try:
                steps += decode(Decoder(instruction, self.registers, self.layout))
            except Finding as finding:
                finding.line = instruction.line
                raise
            except SimulatorError as error:
                raise Finding("unsupported", str(error), instruction.line) from None
        for step in steps:
            if step.targets:
                step.targets = tuple(first_step[target] for target in step.targets)
        return steps


def _used(variables: list[Variable], entry: Entry) -> list[Variable]:
    """Those of a module's variables that an entry names: only they take up its shared memory."""
    if not variables:
        return []
    operands = (getattr(operand, "base", operand) for each in entry.instructions for operand in each.operands)
    names = {operand.text for operand in operands if isinstance(operand, Name)}
    return [variable for variable in variables if variable.name in names]
