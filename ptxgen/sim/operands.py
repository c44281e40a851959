"""Parses the inside of a PTX statement: operands, declarations and initialisers."""

import functools
import math
import re
from dataclasses import replace
from typing import NoReturn

from ptxgen.sim.findings import Finding
from ptxgen.sim.syntax import TYPE_BYTES, Address, Identifier, Immediate, Operand, Variable, Vector

MAX_VARIABLE_BYTES = 1 << 30
ID = r"[A-Za-z_$%][\w$]*"
COUNT = r"\d{1,10}"


def pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.ASCII)


_NAME = pattern(rf"(!?)\s*({ID}(?:\.[xyzw])?)\s*(?:([+-])\s*(\S.*))?$")
_INTEGER = pattern(r"(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?$")
_FLOAT_BITS = pattern(r"0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))$")
_DECIMAL = pattern(r"(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][+-]?\d+)?$")
_OPERAND = pattern(r"((?:[^,{}\[\]]|\{[^{}]*\}|\[[^\[\]]*\])+)(,|$)")
_GROUPING = pattern(r"[][{}|]")
_CALL = pattern(rf"(?:\(([^()]*)\)\s*,)?\s*({ID})\s*(?:,\s*\(([^()]*)\)\s*)?(?:,\s*{ID})?$")
_QUALIFIER = pattern(rf"\s*(?:\.align\s+({COUNT})|\.attribute\s*\(\s*\.managed\s*\)|\.(\w+))")
_DECLARATOR = pattern(rf"\s*({ID})\s*((?:\[\s*(?:{COUNT}\s*)?\]\s*)*)(?:=([\s\S]+))?$")
_GENERIC = pattern(rf"generic\s*\(\s*({ID})\s*\)")
_EXPRESSION = pattern(r"[-+*/%<>=!~^&|?:()\[\]{},.\w$\s]+")
_OPERATOR = pattern(r"[-+*/<>~^&|?(\[]|[=!]=|\s%\s|[\w\]]\.[a-z]")
_ADJACENT_WORDS = pattern(r"[\w\]}]\s+%?[\w$]")


def _refuse(text: str) -> NoReturn:
    """Raise "unsupported" for what looks like an expression, an index or a selector, else "malformed"."""
    if _EXPRESSION.fullmatch(text) and _OPERATOR.search(text) and not _ADJACENT_WORDS.search(text):
        raise Finding("unsupported", f"the simulator cannot read an operand such as {text[:80]!r}.")
    raise Finding("malformed", f"cannot read {text[:80]!r} as an operand; is a ';' missing?")


def _number(text: str) -> Immediate | None:
    digits = text.removeprefix("-").strip()
    sign = -1 if text.startswith("-") else 1
    if integer := _INTEGER.match(digits):
        return Immediate(sign * int(integer[1], 8 if integer[1][0] == "0" and integer[1].isdigit() else 0))
    if bits := _FLOAT_BITS.match(digits):
        nbytes = 4 if bits[1] else 8
        return Immediate(int(bits[1] or bits[2], 16) ^ (sign < 0) << (8 * nbytes - 1), nbytes)
    if _DECIMAL.match(digits):
        return Immediate(sign * float(digits))
    return None


@functools.lru_cache(maxsize=1 << 14)
def _scalar(text: str) -> Identifier | Immediate:
    text = text.strip()
    name = _NAME.match(text)
    if not name:
        return _number(text) or _refuse(text)
    offset = (_number(name[4].strip()) or _refuse(text)).value if name[3] else 0
    if not isinstance(offset, int):
        raise Finding("malformed", f"the offset in {text!r} is not an integer.")
    return Identifier(name[2], bool(name[1]), -offset if name[3] == "-" else offset)


def _operand(text: str) -> Operand:
    text = text.strip()
    if text.startswith("{") and text.endswith("}"):
        return Vector(tuple(map(_scalar, text[1:-1].split(","))))
    if text.startswith("[") and text.endswith("]"):
        base, comma, rest = text[1:-1].partition(",")
        if comma and not rest.lstrip().startswith("{") and "{" in rest:
            _refuse(text)  # This is a texture with a sampler.
        return Address(_scalar(base), tuple(map(_scalar, rest.strip("{} \t\n").split(","))) if comma else ())
    return Vector(tuple(map(_scalar, text.split("|")))) if "|" in text else _scalar(text)


def parse_operands(text: str) -> tuple[Operand, ...]:
    if not _GROUPING.search(text) and all(items := text.split(",")):  # the usual case: plain operands
        return tuple(map(_scalar, items))
    operands, position, more = [], 0, bool(text)
    while more:
        found = _OPERAND.match(text, position)
        if not found:
            _refuse(text)
        operands.append(_operand(found[1]))
        position, more = found.end(), bool(found[2])
    return tuple(operands)


def parse_call(text: str) -> tuple[Operand, ...]:
    """The results, the function and the arguments. The prototype of an indirect call is not needed."""
    found = _CALL.match(text) or _refuse(text)
    results, arguments = (
        Vector(tuple(map(_scalar, found[group].split(","))) if (found[group] or "").strip() else ())
        for group in (1, 3)
    )
    return results, Identifier(found[2]), arguments


def _split(text: str) -> list[str]:
    """Split at the commas that are outside all braces."""
    if "{" not in text:
        return text.split(",")
    items, depth, start = [], 0, 0
    for mark in re.finditer("[{},]", text):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if mark[0] == "," and not depth:
            items.append(text[start : mark.start()])
            start = mark.end()
    return [*items, text[start:]]


def _rows(initialiser: str) -> list[str]:
    text = initialiser.strip()
    if not (text.startswith("{") and text.endswith("}")):
        raise Finding("malformed", f"expected a list in braces, not {text[:80]!r}.")
    return _split(text[1:-1]) if text[1:-1].strip() else []


def _initial_values(text: str, shape: list[int], first: int = 0) -> list[tuple[int, Identifier | Immediate]]:
    """The index and value of each element. A short list leaves the rest of its own row zero."""
    if not shape:
        plain, generic = _GENERIC.subn(r"\1", text) if "(" in text else (text, 0)
        value = _scalar(plain)
        return [(first, replace(value, generic=True) if generic and isinstance(value, Identifier) else value)]
    rows, row_size = _rows(text), math.prod(shape[1:])
    if len(rows) > shape[0]:
        raise Finding("malformed", f"there are {len(rows)} initial values for {shape[0]} elements.")
    return [
        pair for at, row in enumerate(rows) for pair in _initial_values(row, shape[1:], first + at * row_size)
    ]


def parse_variables(space: str, text: str, line: int) -> list[Variable]:
    """The variables of one declaration. One that cannot be simulated has the reason as its `problem`."""
    alignment, kind, lanes, position, pointer = 0, "", 1, 0, False
    while qualifier := _QUALIFIER.match(text, position):
        position = qualifier.end()
        # What follows .ptr describes the memory pointed at, not the parameter.
        pointer = pointer or qualifier[2] == "ptr"
        if pointer:
            continue
        if qualifier[1]:
            alignment = int(qualifier[1])
        elif qualifier[2] in ("v2", "v4"):
            lanes = int(qualifier[2][1])
        elif qualifier[2]:
            kind = qualifier[2]
    if kind == "attribute":
        raise Finding("unsupported", "the simulator knows no attribute of a variable but .managed.")
    variables = []
    for declarator in _split(text[position:]):
        name = re.match(rf"\s*({ID})", declarator)
        if not name or not kind or alignment & (alignment - 1) or alignment > 1 << 16:
            raise Finding("malformed", f"cannot read the declaration .{space} {text.strip()[:80]}")
        blank = Variable(name[1], space, kind, 0, alignment or TYPE_BYTES.get(kind, 1) * lanes, line)
        try:
            variables.append(_sized(blank, declarator, lanes))
        except Finding as finding:
            finding.line = line
            variables.append(replace(blank, problem=finding))
    return variables


def _sized(variable: Variable, declarator: str, lanes: int) -> Variable:
    if variable.type not in TYPE_BYTES:
        raise Finding("unsupported", f"the simulator has no .{variable.type} variables.")
    found = _DECLARATOR.match(declarator) or _refuse(declarator.strip())
    counts, initialiser = re.findall(r"\[\s*(\d*)", found[2]), found[3]
    shape = [int(count or (len(_rows(initialiser)) if initialiser else 0)) for count in counts]
    shape += [lanes] * (lanes > 1)
    nbytes = TYPE_BYTES[variable.type] * math.prod(shape)
    if nbytes > MAX_VARIABLE_BYTES or len(shape) > 32:
        raise Finding("malformed", f"{variable.name} is over {MAX_VARIABLE_BYTES} bytes or 32 axes.")
    values = _initial_values(initialiser, shape) if initialiser else ()
    return replace(variable, nbytes=nbytes, values=tuple(values))
