"""Parses PTX text into a `ParsedModule`. Whatever the text, the only error is a `Finding` with a line."""

import functools
import re
from collections.abc import Callable
from typing import NoReturn

from ptxgen.sim.findings import Finding
from ptxgen.sim.operands import COUNT, ID, parse_call, parse_operands, parse_variables, pattern
from ptxgen.sim.syntax import TYPE_BYTES, Identifier, Instruction, NameScope, ParsedModule, Routine

_COMMENT = pattern(r'"[^"\n]*"|//[^\n]*|/\*[\s\S]*?\*/')
_NOT_SPACE = pattern(r"\S")
_DIRECTIVE = pattern(r"\.(\w+)")
_LABEL = pattern(rf"({ID})\s*:(?!:)")
_INSTRUCTION = pattern(rf"(?:@\s*(!?)\s*({ID})\s+)?([a-z]\w*(?:(?:\.|::)\w+)*)([^;]*);")
_ATTRIBUTE = pattern(rf"\.(\w+)((?:\s*,?\s*{COUNT})*)")
_REST = pattern(r"([^;]*);")
_REGISTER = pattern(rf"\s*({ID})\s*(?:<\s*({COUNT})\s*>\s*)?$")
_TYPED_REGISTER = pattern(rf"\s*\.([\w. ]+?)\s+({ID})\s*$")
_HEADER = pattern(rf"(?:\.attribute\s*\([^()]*\([^()]*\)\s*\)\s*)?(?:\(([^()]*)\))?\s*({ID})")
_PROTOTYPE = pattern(r"(?:\s*\([^()]*\))?[\s\w.,]*;")
_PARENTHESES = pattern(r"\(([^()]*)\)")
_FORMAL = pattern(r"\s*\.(param|reg)\b([\s\S]*)")
_CALL_TARGETS = pattern(r"\s*\.call(?:prototype|targets)[^;]*;")
_BRACE = pattern("[{}]")

_ATTRIBUTES = {
    *("noreturn", "abi_preserve", "abi_preserve_control"),
    *("maxntid", "reqntid", "minnctapersm", "maxnreg"),
    *("reqnctapercluster", "explicitcluster", "maxclusterrank"),
}


def parse(text: str) -> ParsedModule:
    return _Parser(text).parse()


def _register_type(kind: str) -> str:
    if kind != "pred" and kind not in TYPE_BYTES:
        raise Finding("unsupported", f"the simulator has no .{kind} registers.")
    return kind


def _blank_comment(found: re.Match[str]) -> str:
    return found[0] if found[0][0] == '"' else " " + "\n" * found[0].count("\n")


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = _COMMENT.sub(_blank_comment, text.removeprefix("\ufeff"))
        self.position = 0
        self.line = 1
        self.counted = 0
        self.module = ParsedModule()
        self.scope = NameScope()
        self.routine: Routine | None = None
        self.versioned = False
        self.aliases: dict[str, str] = {}
        self.files: dict[str, str] = {}
        self.location: tuple[str, str] | None = None
        self.locations: dict[int, tuple[str, str]] = {}
        self.directives: dict[str, Callable[[], object]] = {
            **dict.fromkeys(("visible", "extern", "weak", "common"), lambda: None),
            **{
                space: functools.partial(self.variable, space)
                for space in ("global", "const", "shared", "local", "param")
            },
            "version": self.version,
            "target": self.target,
            "address_size": self.address_size,
            "file": self.file,
            "loc": self.loc,
            "pragma": lambda: self.expect(_REST, "';'"),
            "section": lambda: self.expect(r"[^{]*\{[^}]*\}", "a section's body"),
            "reg": self.registers,
            "entry": functools.partial(self.definition, self.module.entries),
            "func": functools.partial(self.definition, self.module.functions),
            "alias": self.alias,
        }

    def parse(self) -> ParsedModule:
        try:
            while self.more():
                self.statement()
            if not (self.versioned and self.module.target):
                self.fail("a module starts with .version and .target.")
        except Finding as finding:
            finding.line = self.line
            raise
        for alias, name in self.aliases.items():
            if name in self.module.functions:
                self.module.functions[alias] = self.module.functions[name]
        for line, (file, number) in self.locations.items():
            self.module.origins[line] = f"{self.files.get(file, file)}:{number}"
        return self.module

    def fail(self, problem: str) -> NoReturn:
        raise Finding("malformed", problem)

    def more(self) -> bool:
        """Skip blanks, note the line, and tell whether any text is left."""
        if not (found := _NOT_SPACE.search(self.text, self.position)):
            self.position = len(self.text)
            return False
        self.position = found.start()
        self.line += self.text.count("\n", self.counted, self.position)
        self.counted = self.position
        return True

    def accept(self, wanted: re.Pattern[str]) -> re.Match[str] | None:
        if found := wanted.match(self.text, self.position):
            self.position = found.end()
        return found

    def expect(self, wanted: re.Pattern[str] | str, what: str) -> re.Match[str]:
        self.more()
        found = self.accept(pattern(wanted) if isinstance(wanted, str) else wanted)
        return found or self.fail(f"expected {what}.")

    def statement(self) -> None:
        first = self.text[self.position]
        if first == ".":
            name = self.expect(_DIRECTIVE, "a directive")[1]
            if name not in self.directives:
                raise Finding("unsupported", f"the simulator does not know .{name} here.")
            self.directives[name]()
        elif first == "#":
            raise Finding("unsupported", "the simulator has no preprocessor.")
        elif not self.routine:
            self.fail("expected a directive; instructions belong in an .entry or a .func.")
        elif first == "{":
            self.position += 1
            self.scope = NameScope(self.scope)
        elif first == "}":
            self.position += 1
            self.scope = self.scope.chain()[1]
            if not self.scope.parent:
                self.routine = None
        elif label := self.accept(_LABEL):
            self.label(self.routine, label[1])
        else:
            self.instruction(self.routine)

    def address_size(self) -> None:
        if self.expect(r"(32|64)\b", "32 or 64")[0] == "32":
            raise Finding("unsupported", "the simulator has no 32-bit addresses.")

    def alias(self) -> None:
        found = self.expect(rf"({ID})\s*,\s*({ID})\s*;", "two functions' names")
        self.aliases[found[1]] = found[2]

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

    def definition(self, routines: dict[str, Routine]) -> None:
        """Parse an entry or a function. An error in it is stored, and raised only if a launch reaches it."""
        if self.routine or not (self.versioned and self.module.target):
            self.fail("an .entry or a .func stands outside the others, after .version and .target.")
        line, outer = self.line, self.scope
        header = self.expect(_HEADER, "a name")
        start = self.position
        if self.accept(_PROTOTYPE):
            return
        self.scope = NameScope(outer)
        self.routine = routine = routines[header[2]] = Routine(header[2], line, self.scope)
        space, self.location = "param" if routines is self.module.entries else "local", None
        try:
            routine.results = self.formals(space, header[1] or "")
            if self.more() and (parameters := self.accept(_PARENTHESES)):
                routine.parameters = self.formals(space, parameters[1])
            self.attributes(routine)
            self.expect(r"\{", "'{'")
            while self.routine and self.more():
                self.statement()
            if self.routine:
                self.fail(f"the body of {routine.name} has no closing '}}'.")
        except Finding as finding:
            finding.line, routine.problem = self.line, finding
            self.position = max(self.position, self.end_of_body(start, finding))
            self.routine, self.scope = None, outer

    def end_of_body(self, start: int, otherwise: Finding) -> int:
        depth = 0
        for brace in _BRACE.finditer(self.text, start):
            depth += 1 if brace[0] == "{" else -1
            if depth <= 0:
                return brace.end()
        raise otherwise

    def formals(self, space: str, text: str) -> list[Identifier]:
        names = []
        for declaration in text.split(",") if text.strip() else ():
            found = _FORMAL.match(declaration) or self.fail("expected a .param and then ',' or ')'.")
            if found[1] == "reg" and space == "local":
                register = _TYPED_REGISTER.match(found[2]) or self.fail("expected a type and a register.")
                self.scope.registers[register[2]] = _register_type(register[1])
                names.append(Identifier(register[2]))
            else:
                names += self.declare(space, found[2])
        return names

    def attributes(self, routine: Routine) -> None:
        while self.more() and (attribute := self.accept(_ATTRIBUTE)):
            values = tuple(map(int, attribute[2].replace(",", " ").split()))
            if attribute[1] == "pragma":
                self.expect(_REST, "';'")
            elif attribute[1] in _ATTRIBUTES and len(values) <= 3 and all(values):
                routine.attributes[attribute[1]] = values
            else:
                raise Finding("unsupported", f"the simulator does not know the attribute {attribute[0]}.")

    def variable(self, space: str) -> None:
        self.declare("local" if space == "param" else space, self.expect(_REST, "';'")[1])

    def declare(self, space: str, text: str) -> list[Identifier]:
        variables = parse_variables(space, text, self.line)
        (self.routine or self.module).variables.extend(variables)
        self.scope.variables.update((variable.name, variable) for variable in variables)
        return [Identifier(variable.name) for variable in variables]

    def registers(self) -> None:
        kind = _register_type(self.expect(_DIRECTIVE, "a type")[1])
        for text in self.expect(_REST, "';'")[1].split(","):
            found = _REGISTER.match(text) or self.fail(f"cannot read the register {text.strip()[:80]!r}.")
            if found[2]:
                self.scope.families[found[1]] = kind, int(found[2])
            else:
                self.scope.registers[found[1]] = kind

    def label(self, routine: Routine, name: str) -> None:
        if name in self.scope.labels:
            self.fail(f"the label {name} is defined twice.")
        if table := self.accept(pattern(r"\s*\.branchtargets([^;]*);")):
            self.scope.branch_tables[name] = tuple(label.strip() for label in table[1].split(","))
        elif not self.accept(_CALL_TARGETS):
            self.scope.labels[name] = len(routine.instructions)

    def instruction(self, routine: Routine) -> None:
        found = self.accept(_INSTRUCTION) or self.fail("expected an instruction that ends with ';'.")
        negated, guard, opcode, operands = found.groups()
        predicate = Identifier(guard, bool(negated)) if guard else None
        read = parse_call if opcode.partition(".")[0] == "call" else parse_operands
        routine.instructions.append(
            Instruction(opcode, read(operands.strip()), predicate, self.line, self.scope)
        )
        if self.location:
            self.locations[self.line] = self.location
