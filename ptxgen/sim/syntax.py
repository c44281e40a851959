"""A PTX module as the parser gives it: declarations and instructions, with no meaning attached yet."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TypeAlias

TYPE_BYTES = {
    **dict.fromkeys(("b8", "u8", "s8"), 1),
    **dict.fromkeys(("b16", "u16", "s16", "f16", "bf16"), 2),
    **dict.fromkeys(("b32", "u32", "s32", "f32", "f16x2", "bf16x2"), 4),
    **dict.fromkeys(("b64", "u64", "s64", "f64"), 8),
}


@dataclass(frozen=True, slots=True)
class Name:
    """A register, a variable or a label, as in `%r1`, `!%p1` or `table+16`."""

    text: str
    negated: bool = False
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Number:
    value: int | float
    float_bytes: int = 0
    """4 or 8 if `value` holds the bits of a float, as after `0f` or `0d`."""


@dataclass(frozen=True, slots=True)
class Vector:
    """`{a, b}`, or the pair `a|b`."""

    items: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Address:
    """`[base+offset]`, or `[map, {x, y}]` for a tensor."""

    base: Name | Number
    coordinates: tuple[Operand, ...] = ()


Operand: TypeAlias = Name | Number | Vector | Address


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    type: str
    nbytes: int
    """Zero for dynamic shared memory."""
    alignment: int
    line: int
    values: tuple[Operand, ...] = ()


_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,8})$")


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    registers: dict[str, str] = field(default_factory=dict)
    """The type of each."""
    families: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The type and count of each `%r<count>`."""
    variables: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    """The index of the instruction that follows each."""
    branch_tables: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def chain(self) -> list[Scope]:
        """This scope and those around it, innermost first."""
        scopes = [self]
        while scopes[-1].parent:
            scopes.append(scopes[-1].parent)
        return scopes

    def register_type(self, name: str) -> str | None:
        if name in self.registers:
            return self.registers[name]
        if numbered := _NUMBERED.match(name):
            kind, count = self.families.get(numbered[1], ("", 0))
            if int(numbered[2]) < count:
                return kind
        return None


@dataclass(frozen=True, slots=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    guard: Name | None
    line: int
    scope: Scope


@dataclass
class Entry:
    name: str
    line: int
    parameters: list[Variable] = field(default_factory=list)
    attributes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Such as {"maxntid": (128, 1, 1)}."""
    variables: list[Variable] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)


@dataclass
class Module:
    target: str = ""
    variables: list[Variable] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    origins: dict[int, str] = field(default_factory=dict)
    """The "file:line" of each PTX line, from `.loc`."""
