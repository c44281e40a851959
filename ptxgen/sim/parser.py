"""PTX text to a `Module`. Whatever the text, the only error is a `Finding` with a line."""

import functools
import math
import re
from collections.abc import Callable
from typing import NoReturn

from ptxgen.sim.findings import Finding
from ptxgen.sim.syntax import (
    TYPE_BYTES,
    Address,
    Entry,
    Instruction,
    Module,
    Name,
    Number,
    Operand,
    Scope,
    Variable,
    Vector,
)

MAX_VARIABLE_BYTES = 1 << 30

_ID = r"[A-Za-z_$%][\w$]*"
_COUNT = r"\d{1,10}"


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.ASCII)


_COMMENT = _pattern(r'"[^"\n]*"|//[^\n]*|/\*[\s\S]*?\*/')
_SPACE = _pattern(r"\s*")
_DIRECTIVE = _pattern(r"\.(\w+)")
_LABEL = _pattern(rf"({_ID})\s*:(?!:)")
_INSTRUCTION = _pattern(rf"(?:@\s*(!?)\s*({_ID})\s+)?([a-z]\w*(?:(?:\.|::)\w+)*)([^;]*);")
_ATTRIBUTE = _pattern(rf"\.(\w+)((?:\s*,?\s*{_COUNT})*)")
_REST = _pattern(r"([^;]*);")
_QUALIFIERS = _pattern(rf"\s*(?:\.align\s+({_COUNT})|\.(\w+))")
_DECLARATOR = _pattern(rf"\s*({_ID})\s*((?:\[\s*(?:{_COUNT}\s*)?\]\s*)*)(?:=([\s\S]+))?$")
_REGISTER = _pattern(rf"\s*({_ID})\s*(?:<\s*({_COUNT})\s*>\s*)?$")
_NAME = _pattern(rf"(!?)\s*({_ID}(?:\.[xyzw])?)\s*(?:([+-])\s*(\S.*))?$")
_INTEGER = _pattern(r"(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?$")
_FLOAT_BITS = _pattern(r"0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))$")
_DECIMAL = _pattern(r"(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][+-]?\d+)?$")
_OPERAND = _pattern(r"((?:[^,{}\[\]]|\{[^{}]*\}|\[[^\[\]]*\])+)(,|$)")

_ENTRY_ATTRIBUTES = {
    *("maxntid", "reqntid", "minnctapersm", "maxnreg"),
    *("reqnctapercluster", "explicitcluster", "maxclusterrank"),
}


def parse(text: str) -> Module:
    return _Parser(text).parse()


def _number(text: str) -> Number:
    digits = text.removeprefix("-").strip()
    sign = -1 if text.startswith("-") else 1
    if integer := _INTEGER.match(digits):
        return Number(sign * int(integer[1], 8 if integer[1][0] == "0" and integer[1].isdigit() else 0))
    if bits := _FLOAT_BITS.match(digits):
        nbytes = 4 if bits[1] else 8
        return Number(int(bits[1] or bits[2], 16) ^ (sign < 0) << (8 * nbytes - 1), nbytes)
    if _DECIMAL.match(digits):
        return Number(sign * float(digits))
    raise Finding("malformed", f"cannot read the operand {text!r}.")


@functools.lru_cache(maxsize=1 << 14)
def _scalar(text: str) -> Name | Number:
    text = text.strip()
    name = _NAME.match(text)
    if not name:
        return _number(text)
    offset = _number(name[4].strip()).value if name[3] else 0
    if not isinstance(offset, int):
        raise Finding("malformed", f"the offset in {text!r} is not an integer.")
    return Name(name[2], bool(name[1]), -offset if name[3] == "-" else offset)


def _operand(text: str) -> Operand:
    text = text.strip()
    if text.startswith("{") and text.endswith("}"):
        return Vector(tuple(map(_scalar, text[1:-1].split(","))))
    if text.startswith("[") and text.endswith("]"):
        base, comma, rest = text[1:-1].partition(",")
        return Address(_scalar(base), tuple(map(_scalar, rest.strip("{} \t\n").split(","))) if comma else ())
    return Vector(tuple(map(_scalar, text.split("|")))) if "|" in text else _scalar(text)


def _operands(text: str) -> tuple[Operand, ...]:
    operands, position, more = [], 0, bool(text)
    while more:
        found = _OPERAND.match(text, position)
        if not found:
            raise Finding("malformed", f"cannot read the operands {text[:80]!r}; is a ';' missing?")
        operands.append(_operand(found[1]))
        position, more = found.end(), bool(found[2])
    return tuple(operands)


def _blank_comment(found: re.Match[str]) -> str:
    return found[0] if found[0][0] == '"' else " " + "\n" * found[0].count("\n")


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = _COMMENT.sub(_blank_comment, text.removeprefix("\ufeff"))
        self.position = 0
        self.line = 1
        self.counted = 0
        self.module = Module()
        self.scope = Scope()
        self.entry: Entry | None = None
        self.versioned = False
        self.files: dict[str, str] = {}
        self.location: tuple[str, str] | None = None
        self.locations: dict[int, tuple[str, str]] = {}
        self.directives: dict[str, Callable[[], object]] = {
            **dict.fromkeys(("visible", "extern", "weak", "common"), lambda: None),
            **{
                space: functools.partial(self.variable, space)
                for space in ("global", "const", "shared", "local")
            },
            "version": self.version,
            "target": self.target,
            "address_size": lambda: self.expect(r"64\b", "64: addresses of 32 bits are not supported"),
            "file": self.file,
            "loc": self.loc,
            "pragma": lambda: self.expect(_REST, "';'"),
            "section": lambda: self.expect(r"[^{]*\{[^}]*\}", "a section's body"),
            "reg": self.registers,
            "entry": self.open_entry,
        }

    def parse(self) -> Module:
        try:
            while self.more():
                self.statement()
            if self.entry:
                self.fail(f"the body of {self.entry.name} has no closing '}}'.")
            if not (self.versioned and self.module.target):
                self.fail("a module starts with .version and .target.")
        except Finding as finding:
            finding.line = self.line
            raise
        for line, (file, number) in self.locations.items():
            self.module.origins[line] = f"{self.files.get(file, file)}:{number}"
        return self.module

    def fail(self, problem: str) -> NoReturn:
        raise Finding("malformed", problem)

    def more(self) -> bool:
        """Skip blanks, note the line, and tell whether any text is left."""
        self.accept(_SPACE)
        if self.position == len(self.text):
            return False
        self.line += self.text.count("\n", self.counted, self.position)
        self.counted = self.position
        return True

    def accept(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def expect(self, pattern: re.Pattern[str] | str, what: str) -> re.Match[str]:
        self.more()
        found = self.accept(_pattern(pattern) if isinstance(pattern, str) else pattern)
        return found or self.fail(f"expected {what}.")

    def statement(self) -> None:
        first = self.text[self.position]
        if first == ".":
            name = self.expect(_DIRECTIVE, "a directive")[1]
            if name not in self.directives:
                cure = ": inline every function" if name in ("func", "param") else ""
                raise Finding("unsupported", f"the simulator does not know .{name} here{cure}.")
            self.directives[name]()
        elif not self.entry:
            self.fail("expected a directive; instructions belong in an .entry.")
        elif first == "{":
            self.position += 1
            self.scope = Scope(self.scope)
        elif first == "}":
            self.position += 1
            self.scope = self.scope.chain()[1]
            if not self.scope.parent:
                self.entry = None
        elif label := self.accept(_LABEL):
            self.label(self.entry, label[1])
        else:
            self.instruction(self.entry)

    def version(self) -> None:
        self.expect(r"\d+\.\d+", "a version such as 8.0")
        self.versioned = True

    def target(self) -> None:
        self.module.target = self.expect(r"(sm_\d{2,3}[af]?)\b(?:\s*,\s*\w+)*", "a target such as sm_80")[1]

    def file(self) -> None:
        found = self.expect(r'(\d+)\s+"([^"\n]*)"[^\n]*', "a number and a file name")
        self.files[found[1]] = found[2]

    def loc(self) -> None:
        found = self.expect(r"(\d+)[ \t]+(\d+)[^\n]*", "a file number and a line")
        self.location = found[1], found[2]

    def open_entry(self) -> None:
        if self.entry or not (self.versioned and self.module.target):
            self.fail("an .entry stands outside other entries, after .version and .target.")
        entry = Entry(self.expect(_ID, "the entry's name")[0], self.line)
        self.scope = Scope(self.scope)
        if self.more() and self.accept(_pattern(r"\(")) and not self.accept(_pattern(r"\s*\)")):
            while True:
                found = self.expect(r"\.param\b([^,()]*)([,)])", "a .param and then ',' or ')'")
                entry.parameters.append(self.declare("param", found[1]))
                if found[2] == ")":
                    break
        while self.more() and (attribute := self.accept(_ATTRIBUTE)):
            values = tuple(map(int, attribute[2].replace(",", " ").split()))
            if attribute[1] == "pragma":
                self.expect(_REST, "';'")
            elif attribute[1] in _ENTRY_ATTRIBUTES and len(values) <= 3 and all(values):
                entry.attributes[attribute[1]] = values
            else:
                raise Finding("unsupported", f"the simulator does not know the attribute {attribute[0]}.")
        self.expect(r"\{", "'{'")
        self.entry, self.location = entry, None
        self.module.entries.append(entry)

    def variable(self, space: str) -> None:
        variable = self.declare(space, self.expect(_REST, "';'")[1])
        (self.entry or self.module).variables.append(variable)

    def declare(self, space: str, text: str) -> Variable:
        alignment, kind, lanes, position, pointer = 0, "", 1, 0, False
        while qualifier := _QUALIFIERS.match(text, position):
            position = qualifier.end()
            # What follows .ptr describes the memory pointed at, not the parameter.
            pointer = pointer or qualifier[2] == "ptr"
            if pointer:
                continue
            if qualifier[1]:
                alignment = int(qualifier[1])
            elif qualifier[2] in ("v2", "v4"):
                lanes = int(qualifier[2][1])
            else:
                kind = qualifier[2]
        found = _DECLARATOR.match(text, position)
        if not found or kind not in TYPE_BYTES or alignment & (alignment - 1) or alignment > 1 << 16:
            self.fail(f"cannot read the declaration .{space} {text.strip()[:80]}")
        values = _operands(re.sub(r"[{}]", " ", found[3]).strip()) if found[3] else ()
        counts = [int(count.strip() or len(values)) for count in re.findall(r"\[([^\]]*)\]", found[2])]
        element = TYPE_BYTES[kind] * lanes
        nbytes = element * math.prod(counts)
        if nbytes > MAX_VARIABLE_BYTES or len(values) * TYPE_BYTES[kind] > nbytes:
            self.fail(f"{found[1]} is over {MAX_VARIABLE_BYTES} bytes, or has too many initial values.")
        variable = Variable(found[1], space, kind, nbytes, alignment or element, self.line, values)
        self.scope.variables[variable.name] = variable
        return variable

    def registers(self) -> None:
        kind = self.expect(_DIRECTIVE, "a type")[1]
        if kind != "pred" and kind not in TYPE_BYTES:
            raise Finding("unsupported", f"the simulator has no .{kind} registers.")
        for text in self.expect(_REST, "';'")[1].split(","):
            found = _REGISTER.match(text) or self.fail(f"cannot read the register {text.strip()[:80]!r}.")
            if found[2]:
                self.scope.families[found[1]] = kind, int(found[2])
            else:
                self.scope.registers[found[1]] = kind

    def label(self, entry: Entry, name: str) -> None:
        if name in self.scope.labels:
            self.fail(f"the label {name} is defined twice.")
        if table := self.accept(_pattern(r"\s*\.branchtargets([^;]*);")):
            self.scope.branch_tables[name] = tuple(label.strip() for label in table[1].split(","))
        else:
            self.scope.labels[name] = len(entry.instructions)

    def instruction(self, entry: Entry) -> None:
        found = self.accept(_INSTRUCTION) or self.fail("expected an instruction that ends with ';'.")
        negated, guard, opcode, operands = found.groups()
        predicate = Name(guard, bool(negated)) if guard else None
        entry.instructions.append(
            Instruction(opcode, _operands(operands.strip()), predicate, self.line, self.scope)
        )
        if self.location:
            self.locations[self.line] = self.location
