"""Turns an instruction's operands into functions that read and write them, ahead of the run."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.findings import Finding
from ptxgen.sim.heap import LOCAL_WINDOW, SHARED_WINDOW, WINDOW_BITS
from ptxgen.sim.layout import RANK_SHIFT, Layout
from ptxgen.sim.machine import Machine
from ptxgen.sim.special import FIXED, TIMERS, SpecialRegisters
from ptxgen.sim.steps import Action, Reader, Step, Writer
from ptxgen.sim.syntax import TYPE_BYTES, Address, Instruction, Name, Number, Operand, Scope, Variable, Vector
from ptxgen.sim.threads import Threads

RAW: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(np.bool_),
    **{kind: np.dtype(f"u{size}") for kind, size in TYPE_BYTES.items()},
}
"""The numpy type that holds the bits of each PTX type."""

WINDOW_STARTS = {"shared": SHARED_WINDOW << WINDOW_BITS, "local": LOCAL_WINDOW << WINDOW_BITS}
"""What `cvta` adds. Addresses in the other spaces are generic already."""

_FLOATS: dict[str, Any] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}
_SINK = Name("_")


def constant_bits(number: Number, kind: str) -> Array:
    """A constant as one element of a type."""
    raw, value = RAW[kind], number.value
    if kind == "pred":
        return np.array([value != 0])
    if number.float_bytes and number.float_bytes != raw.itemsize:
        value = float(np.array(value, f"u{number.float_bytes}").view(f"f{number.float_bytes}"))
    if isinstance(value, float) or (kind in _FLOATS and not number.float_bytes):
        floating = _FLOATS.get(kind.replace("b", "f") if kind in ("b32", "b64") else kind)
        if floating is None:
            raise Finding("malformed", f"a .{kind} operand cannot be the float {value}.")
        with np.errstate(all="ignore"):
            return np.array([float(value)]).astype(floating).view(raw)
    return np.array([value % (1 << 8 * raw.itemsize)], raw)


def flatten(operands: Sequence[Operand]) -> list[Operand]:
    return [item for each in operands for item in (each.items if isinstance(each, Vector) else (each,))]


def spread(values: Array, t: Threads) -> Array:
    """An operand with an element for each thread, even if it is a constant."""
    return values if len(values) == t.count else values.repeat(t.count)


class Registers:
    """Gives each register that an entry uses a *slot*: its position in the machine's list of arrays."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.dtypes: list[np.dtype[Any]] = []
        self._slots: dict[tuple[Scope, str], int] = {}

    def slot(self, scope: Scope, name: str) -> int | None:
        if (scope, name) not in self._slots:
            for owner in scope.chain():
                if kind := owner.register_type(name):
                    if (owner, name) not in self._slots:
                        self._slots[owner, name] = len(self.names)
                        self.names.append(name)
                        self.dtypes.append(RAW[kind])
                    self._slots[scope, name] = self._slots[owner, name]
                    break
        return self._slots.get((scope, name))

    @property
    def thread_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.dtypes)

    def allocate(self, threads: int) -> list[Array]:
        return [np.zeros(threads, dtype) for dtype in self.dtypes]


@functools.cache
def _slot_reader(slot: int) -> Reader:
    return lambda m, t: m.registers[slot][t.index]


@functools.cache
def _slot_writer(slot: int) -> Writer:
    def write(m: Machine, t: Threads, values: Array) -> None:
        m.registers[slot][t.index] = values

    return write


class Decoder:
    """One instruction on its way to steps. Its family takes the modifiers that it knows, and emits."""

    def __init__(self, instruction: Instruction, registers: Registers, layout: Layout) -> None:
        self.instruction = instruction
        self.opcode = instruction.opcode
        self.modifiers: list[str] = []
        """Those not taken yet. Any left at the end make the instruction unsupported."""
        self.registers = registers
        self.layout = layout
        self.steps: list[Step] = []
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

    def flag(self, modifier: str) -> bool:
        return self.take((modifier,)) is not None

    def ignore(self, choices: Collection[str]) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in choices]

    def operands(self, least: int, most: int | None = None) -> tuple[Operand, ...]:
        operands, most = self.instruction.operands, most or least
        if not least <= len(operands) <= most:
            count = least if least == most else f"{least} to {most}"
            self.malformed(f"{self.opcode} takes {count} operands, not {len(operands)}.")
        return operands

    def vector(self, operand: Operand, count: int) -> list[Operand]:
        items = flatten([operand])
        if len(items) != count:
            self.malformed(f"{self.opcode} takes a vector of {count} here, not of {len(items)}.")
        return items

    def integer(self, operand: Operand) -> int:
        if not (
            isinstance(operand, Number) and isinstance(operand.value, int) and 0 <= operand.value < 2**32
        ):
            self.malformed(f"{self.opcode} takes a small constant integer here.")
        return operand.value

    def label(self, name: str) -> int:
        for scope in self.instruction.scope.chain():
            if name in scope.labels:
                return scope.labels[name]
        self.malformed(f"there is no label {name}.")

    def slot(self, operand: Operand) -> int | None:
        """The slot of an operand that is a register."""
        return (
            self.registers.slot(self.instruction.scope, operand.text) if isinstance(operand, Name) else None
        )

    def variable(self, operand: Operand) -> Variable | None:
        if isinstance(operand, Name) and self.slot(operand) is None:
            for scope in self.instruction.scope.chain():
                if operand.text in scope.variables:
                    return scope.variables[operand.text]
        return None

    def source(self, operand: Operand, kind: str) -> Reader:
        raw = RAW[kind]
        if isinstance(operand, Number):
            bits = constant_bits(operand, kind)
            return lambda m, t: bits
        if not isinstance(operand, Name):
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
        address = self._location(operand, "")
        return lambda m, t: address(m, t).astype(raw)

    def numbers(self, operand: Operand, kind: str = "u32") -> Reader:
        """An integer operand's value, as an int64 for each thread."""
        read, dtype = self.source(operand, kind), f"{'i' if kind[0] == 's' else 'u'}{TYPE_BYTES[kind]}"
        return lambda m, t: spread(read(m, t).view(dtype).astype(np.int64), t)

    def result(self, operand: Operand, kind: str) -> Writer:
        if operand == _SINK:
            return lambda m, t, values: None
        slot = self.slot(operand)
        if slot is None:
            name = operand.text if isinstance(operand, Name) else "this result"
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
        """The address in `[...]`, as an int64 for each thread."""
        if not isinstance(operand, Address):
            self.malformed(f"{self.opcode} takes an address in brackets here.")
        if isinstance(operand.base, Number):
            return self.numbers(operand.base, "s64")
        return self._location(operand.base, space)

    def _location(self, name: Name, space: str) -> Reader:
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
        if space == "generic":
            start += WINDOW_STARTS.get(variable.space, 0)
        if variable.space == "shared":
            return lambda m, t: (m.batch.rank[t.index] << RANK_SHIFT) + start
        return lambda m, t: np.full(t.count, start)

    def emit(self, run: Action | None = None, **fields: Any) -> Step:
        """Add a step that reads and writes the operands decoded since the last."""
        step = Step(self.opcode, self.instruction.line, run, counted=not self.steps, **fields)
        step.reads, step.writes = self._reads, self._writes
        self._reads, self._writes = [], []
        if guard := self.instruction.guard:
            step.guard, step.guard_slot = self.source(guard, "pred"), self.slot(guard)
            self._reads = []
        self.steps.append(step)
        return step
