"""Turns an instruction's operands into functions that read and write them, ahead of the run."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.findings import Finding
from ptxgen.sim.layout import RANK_SHIFT, EntryLayout
from ptxgen.sim.linker import DEPTH, CallGraph
from ptxgen.sim.machine import Machine
from ptxgen.sim.special import FIXED, TIMERS, UNMODELLED, SpecialRegisters
from ptxgen.sim.steps import Action, DecodedStep, Reader, Writer
from ptxgen.sim.syntax import (
    TYPE_BYTES,
    Address,
    Identifier,
    Immediate,
    NameScope,
    Operand,
    Routine,
    Variable,
    Vector,
)
from ptxgen.sim.threads import Threads
from ptxgen.sim.values import RAW, Registers, constant_bits

_SINK = Identifier("_")


def flatten(operands: Sequence[Operand]) -> list[Operand]:
    items: list[Operand] = []
    for each in operands:
        items += each.items if isinstance(each, Vector) else (each,)
    return items


def spread(values: Array, t: Threads) -> Array:
    """Broadcast an operand to one element for each thread, if it is a single constant."""
    return values if len(values) == t.count else values.repeat(t.count)


@functools.cache
def _slot_reader(slot: int) -> Reader:
    return lambda m, t: m.registers[slot][t.index]


@functools.cache
def _slot_writer(slot: int) -> Writer:
    def write(m: Machine, t: Threads, values: Array) -> None:
        m.registers[slot][t.index] = values

    return write


class StepDecoder:
    """Decodes one instruction. Its family's function takes the modifiers that it knows, then calls `emit`."""

    def __init__(self, graph: CallGraph, position: int, registers: Registers, layout: EntryLayout) -> None:
        self.graph = graph
        self.position = position
        self.routine, self.instruction = graph.instructions[position]
        self.opcode = self.instruction.opcode
        self.guard = self.instruction.guard
        self.scope = self.instruction.scope
        """The scope in which names are looked up."""
        self.modifiers: list[str] = []
        """The modifiers not taken yet. Any that are left at the end make the instruction unsupported."""
        self.registers = registers
        self.layout = layout
        self.steps: list[DecodedStep] = []
        self._reads: list[int] = []
        self._writes: list[int] = []

    def malformed(self, problem: str) -> NoReturn:
        raise Finding("malformed", problem)

    def unsupported(self, problem: str) -> NoReturn:
        raise Finding("unsupported", f"the simulator cannot run {self.opcode}: {problem}.")

    def take(self, choices: Collection[str]) -> str | None:
        """Remove and return the first modifier that is among these."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, choices: Collection[str]) -> str:
        return self.take(choices) or self.unsupported("it needs one of ." + ", .".join(choices))

    def need_all(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.need((modifier,))

    def flag(self, modifier: str) -> bool:
        return self.take((modifier,)) is not None

    def ignore(self, choices: Collection[str]) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in choices]

    def operands(self, min_count: int, max_count: int | None = None) -> tuple[Operand, ...]:
        operands, max_count = self.instruction.operands, max_count or min_count
        if not min_count <= len(operands) <= max_count:
            count = min_count if min_count == max_count else f"{min_count} to {max_count}"
            self.malformed(f"{self.opcode} takes {count} operands, not {len(operands)}.")
        return operands

    def vector(self, operand: Operand, count: int) -> list[Operand]:
        items = flatten([operand])
        if len(items) != count:
            self.malformed(f"{self.opcode} takes a vector of {count} here, not of {len(items)}.")
        return items

    def integer(self, operand: Operand) -> int:
        if not (
            isinstance(operand, Immediate) and isinstance(operand.value, int) and 0 <= operand.value < 2**32
        ):
            self.malformed(f"{self.opcode} takes a small constant integer here.")
        return operand.value

    @contextlib.contextmanager
    def within(self, scope: NameScope) -> Iterator[None]:
        """Look names up in another scope, such as that of a function that this instruction calls."""
        outer, self.scope = self.scope, scope
        yield
        self.scope = outer

    def label(self, name: str) -> int:
        for scope in self.scope.chain():
            if name in scope.labels:
                return self.graph.starts[self.routine] + scope.labels[name]
        self.malformed(f"there is no label {name}.")

    def slot(self, operand: Operand) -> int | None:
        """The slot of an operand that is a register."""
        return self.registers.slot(self.scope, operand.text) if isinstance(operand, Identifier) else None

    def variable(self, operand: Operand) -> Variable | None:
        if isinstance(operand, Identifier) and self.slot(operand) is None:
            for scope in self.scope.chain():
                if operand.text in scope.variables:
                    return scope.variables[operand.text]
        return None

    def source(self, operand: Operand, kind: str) -> Reader:
        raw = RAW[kind]
        if isinstance(operand, Immediate):
            bits = constant_bits(operand, kind)
            return lambda m, t: bits
        if not isinstance(operand, Identifier):
            self.malformed(f"{self.opcode} takes a register or a constant here.")
        slot, name = self.slot(operand), operand.text
        if slot is not None and not operand.offset:
            self._reads.append(slot)
            held = self._held(slot, kind)
            if operand.negated:
                return lambda m, t: ~m.registers[slot][t.index].astype(raw, copy=False)
            return _slot_reader(slot) if held == raw else lambda m, t: m.registers[slot][t.index].astype(raw)
        if name in FIXED or name in TIMERS:
            return lambda m, t: m.unit(SpecialRegisters).read(name)[t.index].astype(raw)
        if UNMODELLED.fullmatch(name):
            self.unsupported(f"it has no {name}")
        if name in self.layout.module.functions and not self.variable(operand):
            return self.source(Immediate(self.layout.module.functions[name]), kind)
        address = self._location(operand, "")
        return lambda m, t: address(m, t).astype(raw)

    def numbers(self, operand: Operand, kind: str = "u32") -> Reader:
        """An integer operand's value, as an int64 for each thread."""
        read, dtype = self.source(operand, kind), f"{'i' if kind[0] == 's' else 'u'}{TYPE_BYTES[kind]}"
        return lambda m, t: spread(read(m, t).view(dtype).astype(np.int64), t)

    def result(self, operand: Operand, kind: str) -> Writer:
        slot = self.slot(operand)
        if slot is None:
            if operand == _SINK:
                return lambda m, t, values: None
            name = operand.text if isinstance(operand, Identifier) else "this result"
            self.malformed(f"{name} is not a declared register.")
        self._writes.append(slot)
        write = _slot_writer(slot)
        if self._held(slot, kind) == RAW[kind] or kind[0] != "s":
            return write
        signed = np.dtype(f"i{TYPE_BYTES[kind]}")
        return lambda m, t, values: write(m, t, values.view(signed))

    def _held(self, slot: int, kind: str) -> np.dtype[Any]:
        """The type of a register's array, which may be wider than the type that it is used as."""
        held, raw = self.registers.dtypes[slot], RAW[kind]
        if held != raw and (held.itemsize < raw.itemsize or "b" in (held.kind, raw.kind)):
            self.malformed(f"{self.registers.names[slot]} cannot hold a .{kind}.")
        return held

    def address(self, operand: Operand, space: str) -> Reader:
        """The address in `[...]`, as an int64 for each thread. For "param" and "const" it is made generic."""
        if not isinstance(operand, Address):
            self.malformed(f"{self.opcode} takes an address in brackets here.")
        if isinstance(operand.base, Immediate):
            address = self.numbers(operand.base, "s64")
        else:
            address = self._location(operand.base, space)
        if space in ("param", "const"):
            return lambda m, t: m.layout.to_generic(space, address(m, t))
        return address

    def _location(self, name: Identifier, space: str) -> Reader:
        if abs(name.offset) >= 2**32:
            self.malformed(f"the offset {name.offset} does not fit in 32 bits.")
        slot = self.slot(name)
        if slot is not None:
            self._reads.append(slot)
            read, wide = _slot_reader(slot), self._held(slot, "b32").itemsize == 8
            if not wide and space in ("global", "generic"):
                self.malformed(f"a {space} address needs a 64-bit register, and {name.text} is not one.")
            if wide and space not in ("shared", "cluster"):
                offset = name.offset
                return lambda m, t: read(m, t).view(np.int64) + offset
            # Shared addresses wrap at 32 bits, also in a wider register.
            step = np.uint32(name.offset % 2**32)
            return lambda m, t: (read(m, t) + step).astype(np.int32).astype(np.int64)
        variable = self.variable(name) or self.malformed(f"{name.text} is not declared.")
        start = self.layout.addresses[variable] + name.offset
        if space in ("generic", "global"):
            start = int(self.layout.to_generic(variable.space, np.array(start)))
        if variable.space == "shared":
            return lambda m, t: (m.batch.rank[t.index] << RANK_SHIFT) + start
        if variable in self.layout.stacked:
            function, stride = self.layout.stacked[variable]
            depth = _slot_reader(self.hidden_slot(function, DEPTH))
            return lambda m, t: (depth(m, t).astype(np.int64) - 1) * stride + start
        return lambda m, t: np.full(t.count, start)

    def hidden_slot(self, function: Routine, name: str) -> int:
        """The slot of a function's `DEPTH` or `CALL_SITE` register."""
        slot = self.registers.slot(function.scope, name)
        assert slot is not None
        return slot

    def emit(self, run: Action | None = None, **fields: Any) -> DecodedStep:
        """Add a step that reads and writes the operands decoded since the previous step."""
        step = DecodedStep(self.opcode, self.instruction.line, run, counted=not self.steps, **fields)
        step.reads, step.writes = self._reads, self._writes
        self._reads, self._writes = [], []
        if guard := self.guard:
            step.guard, step.guard_slot = self.source(guard, "pred"), self.slot(guard)
            self._reads = []
        self.steps.append(step)
        return step
