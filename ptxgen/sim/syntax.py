"""A PTX module as the parser gives it: declarations and instructions, with no meaning attached yet."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from ptxgen.sim.findings import Finding

TYPE_BYTES = {
    **dict.fromkeys(("b8", "u8", "s8"), 1),
    **dict.fromkeys(("b16", "u16", "s16", "f16", "bf16"), 2),
    **dict.fromkeys(("b32", "u32", "s32", "f32", "f16x2", "bf16x2"), 4),
    **dict.fromkeys(("b64", "u64", "s64", "f64"), 8),
}


@dataclass(frozen=True, slots=True)
class Identifier:
    """A register, a variable or a label, as in `%r1`, `!%p1` or `table+16`."""

    text: str
    negated: bool = False
    offset: int = 0
    generic: bool = False
    """Whether it was written `generic(table)`, as in an initialiser."""


@dataclass(frozen=True, slots=True)
class Immediate:
    value: int | float
    float_bytes: int = 0
    """4 or 8 if `value` holds the bits of a float, as after `0f` or `0d`."""


@dataclass(frozen=True, slots=True)
class Vector:
    """`{a, b}`, the pair `a|b`, or a call's `(a, b)`."""

    items: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Address:
    """`[base+offset]`, or `[map, {x, y}]` for a tensor."""

    base: Identifier | Immediate
    coordinates: tuple[Operand, ...] = ()


Operand: TypeAlias = Identifier | Immediate | Vector | Address


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    type: str
    nbytes: int
    """The size, or zero for dynamic shared memory."""
    alignment: int
    line: int
    values: tuple[tuple[int, Identifier | Immediate], ...] = ()
    """The index and the value of each element that has an initialiser."""
    problem: Finding | None = None
    """Why it cannot be used. This stops only the entries that use it."""


@dataclass(eq=False)
class NameScope:
    parent: NameScope | None = None
    registers: dict[str, str] = field(default_factory=dict)
    """The PTX type of each register that is declared by name."""
    families: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The type and count of each declaration of the form `%r<count>`, keyed by its prefix."""
    variables: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    """For each label, the index of the instruction that follows it."""
    branch_tables: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def chain(self) -> list[NameScope]:
        """This scope and those around it, innermost first."""
        scopes = [self]
        while scopes[-1].parent:
            scopes.append(scopes[-1].parent)
        return scopes

    def register_type(self, name: str) -> str | None:
        if name in self.registers:
            return self.registers[name]
        if digits := name[len(name.rstrip("0123456789")) :][-9:]:
            number = digits.lstrip("0") or "0"  # Leading zeros belong to the prefix.
            kind, count = self.families.get(name.removesuffix(number), ("", 0))
            if int(number) < count:
                return kind
        return None


@dataclass(slots=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    guard: Identifier | None
    line: int
    scope: NameScope

    @property
    def is_call(self) -> bool:
        """A call's operands are a `Vector` of results, the callee's name and a `Vector` of arguments."""
        return self.opcode.partition(".")[0] == "call"


@dataclass(eq=False)
class Routine:
    """An `.entry` or a `.func`. The `.param` variables of calls and functions lie in local memory."""

    name: str
    line: int
    scope: NameScope
    results: list[Identifier] = field(default_factory=list)
    parameters: list[Identifier] = field(default_factory=list)
    attributes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The directives before its body, such as {"maxntid": (128, 1, 1)}."""
    variables: list[Variable] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    problem: Finding | None = None
    """Why its text cannot be read. This stops only the entries that reach it."""

    def names(self) -> set[str]:
        """Every name that an instruction other than a call mentions."""
        pending = [operand for each in self.instructions if not each.is_call for operand in each.operands]
        names = set()
        for operand in pending:
            if isinstance(operand, Identifier):
                names.add(operand.text)
            elif isinstance(operand, Vector):
                pending += operand.items
            elif isinstance(operand, Address):
                pending += [operand.base, *operand.coordinates]
        return names


@dataclass
class ParsedModule:
    target: str = ""
    variables: list[Variable] = field(default_factory=list)
    entries: dict[str, Routine] = field(default_factory=dict)
    functions: dict[str, Routine] = field(default_factory=dict)
    """The functions that have a body, and not only a prototype."""
    origins: dict[int, str] = field(default_factory=dict)
    """The "file:line" of each PTX line, from `.loc`."""
