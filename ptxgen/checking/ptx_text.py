"""Reading any PTX text as lines whose registers and labels are known apart from what they are called."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

_NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT = r'"[^"\n]*"|//[^\n]*|/\*(?s:.*?)\*/'
_TOKEN = re.compile(
    rf"{_COMMENT}"
    rf"|\.reg\b(?P<type>(?:\s*\.\w+)+)(?P<declared>[^;(){{}}./]*);"
    rf"|(?<!\w)\.shared(?:\s+(?:\.\w+|\d+))+\s+(?=(?P<array>{_NAME}))"
    rf"|(?P<brace>[{{}}])"
    rf"|(?<![\w.:$%])(?P<name>{_NAME})(?P<label>[ \t]*:(?!:))?"
)
_HOLE = "\0"


class Name(NamedTuple):
    """A register, a label or a shared array. Each entry, and each `{ }` block, has its own."""

    scope: int
    spelling: str
    kind: str
    """The register's type, or "label" or "shared"."""


class TextLine(NamedTuple):
    number: int
    indent: str
    form: str
    """The text with a hole for each name."""
    names: tuple[Name, ...]

    def spelt(self, spellings: Mapping[Name, str]) -> str:
        first, *rest = self.form.split(_HOLE)
        return first + "".join(spellings[name] + text for name, text in zip(self.names, rest, strict=True))


@dataclass
class _Scope:
    number: int
    outer: "_Scope | None" = None
    kinds: dict[str, str] = field(default_factory=dict)
    found: dict[str, Name | None] = field(default_factory=dict)

    def find(self, word: str) -> Name | None:
        if word not in self.found:
            if word in self.kinds:
                self.found[word] = Name(self.number, word, self.kinds[word])
            else:
                self.found[word] = self.outer.find(word) if self.outer else None
        return self.found[word]


def read_lines(text: str) -> list[TextLine]:
    """Every line but the blank ones and the declarations of registers."""
    text = text.replace(_HOLE, "\\0")
    pieces: list[str] = []
    names: list[Name] = []
    done = 0
    for token, scope in list(_scoped_tokens(text)):  # a label is used before it is defined
        if token["type"]:
            pieces += text[done : token.start()], "\n" * token[0].count("\n")
            done = token.end()
        elif name := scope.find(token["name"]):
            pieces += text[done : token.start()], _HOLE
            names.append(name)
            done = token.end("name")
    lines, used = [], 0
    for number, line in enumerate("".join([*pieces, text[done:]]).split("\n"), 1):
        if form := line.strip():
            holes = form.count(_HOLE)
            lines.append(TextLine(number, line[: line.index(form)], form, tuple(names[used : used + holes])))
            used += holes
    return lines


def _scoped_tokens(text: str) -> Iterator[tuple[re.Match[str], _Scope]]:
    """The declarations of registers, and the words that may be names. It fills in the scopes as it goes."""
    scope = _Scope(0)
    for token in _TOKEN.finditer(text):
        if token["name"]:
            if token["label"]:
                scope.kinds[token["name"]] = "label"
            yield token, scope
        elif token["type"]:
            kind = "".join(token["type"].split())
            for stem, count in re.findall(rf"({_NAME})\s*(?:<\s*(\d{{1,6}})\s*>)?", token["declared"]):
                declared = [f"{stem}{i}" for i in range(int(count))] if count else [stem]
                scope.kinds |= dict.fromkeys(declared, kind)
            yield token, scope
        elif token["array"]:
            scope.kinds[token["array"]] = "shared"
        elif token["brace"] == "{":
            scope = _Scope(token.end(), scope)
        elif token["brace"]:
            scope = scope.outer or scope


def without_comments(text: str) -> str:
    """The text with its comments blanked, so that every line keeps its number."""
    return re.sub(
        _COMMENT, lambda found: found[0] if found[0][0] == '"' else "\n" * found[0].count("\n"), text
    )


def digest(text: str) -> str:
    """Twelve hex digits, the same for texts that differ only in comments, layout, and what their registers,
    labels and shared arrays are called."""
    numbers: dict[Name, str] = {}
    hashed = hashlib.sha256()
    for line in read_lines(without_comments(text)):
        for name in line.names:
            if name not in numbers:
                numbers[name] = f"<{len(numbers)}{name.kind}>"
        hashed.update(f"{' '.join(line.spelt(numbers).split())}\n".encode())
    return hashed.hexdigest()[:12]
