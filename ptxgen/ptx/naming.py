"""The final names of registers and labels, chosen so that a small edit to a kernel makes a small diff.

While emitting, registers are numbered in order: `%r1`, `%r2`. In the text, that would let one new instruction
renumber all that follow. So each gets its section, the instruction that first writes it, and a number that
counts only the registers with the same stem: `%scores_fma_f12`.

Among those, the registers of a repeated call site (an unrolled loop) are numbered first, in a row. A register
that has a call site to itself is numbered after them, by a hash of its instruction. One more instruction is
one more call site, so it takes a free number and seldom moves another. Call sites are only told apart and
counted: where they are, and what their functions are called, does not reach the text.
"""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from ptxgen.ptx.code import REGISTER_CLASSES, Body, Line

# A comment matches whole, so that nothing in it is renamed.
_TOKEN = re.compile(r"(//.*|%(?:rd|[phrf])\d+\b|\$\w+_\d+(?=_end\b|\b))")
_MNEMONIC = re.compile(r"\s*(?:@\S+ )?([a-z0-9]*)")
_WORD = re.compile("[a-z][a-z0-9]*")
_SECTION_LETTERS = 10
_HASHED_NUMBERS = 50
# Words that never name a section. The last three are the prefixes of the registers loaded on entry.
_SKIPPED_WORDS = frozenset({"a", "an", "the", "this", "each", "every", "its", "of", "arg", "my", "shared"})


class Named(NamedTuple):
    declarations: list[str]
    lines: list[Line]


class _Definition(NamedTuple):
    """The first mention of a register or label."""

    name: str
    site: Hashable
    tokens: list[str]
    """The line that defines it, split so that the odd items are names or a comment."""


def with_final_names(body: Body) -> Named:
    tokens = [_TOKEN.split(line.text) for line in body.lines]
    mentions = Counter(token for parts in tokens for token in parts[1::2])
    final: dict[str, str] = {}
    declared: dict[tuple[str, str], list[str]] = defaultdict(list)
    for stem, (section, defs) in _by_stem(body, tokens).items():
        numbers = _numbers(defs, mentions) if stem.startswith("%") else _consecutive(defs)
        final |= {name: f"{stem}{number}" for name, number in numbers.items()}
        if stem.startswith("%"):
            declared[section, stem.rpartition("_")[2]].append(f"{stem}<{max(numbers.values()) + 1}>")
    lines = []
    for line, parts in zip(body.lines, tokens, strict=True):
        parts[1::2] = [final.get(token, token) for token in parts[1::2]]
        lines.append(Line("".join(parts), line.origin))
    declarations = [
        f".reg .{kind} {', '.join(sorted(declared[section, prefix]))};"
        for section in dict.fromkeys(section for section, _ in declared)
        for prefix, kind in REGISTER_CLASSES.items()
        if (section, prefix) in declared
    ]
    return Named(declarations, lines)


def _by_stem(body: Body, tokens: list[list[str]]) -> dict[str, tuple[str, list[_Definition]]]:
    """For each stem (a name without its number): the section, and the registers or labels that have it."""
    stems: dict[str, tuple[str, list[_Definition]]] = {}
    unseen = body.made | {f"${name}_{i + 1}" for name, count in body.labels.items() for i in range(count)}
    section = ""
    for line, parts in zip(body.lines, tokens, strict=True):
        if line.heading is not None:
            section = _section_prefix(line.heading)
        for name in parts[1::2]:
            if name not in unseen:
                continue
            unseen.remove(name)
            kind = name[1:].rstrip("0123456789")
            role = "" if name[0] == "$" else "var_" if name in body.variables else f"{_mnemonic(line)}_"
            _, defs = stems.setdefault(f"{name[0]}{section}{role}{kind}", (section, []))
            defs.append(_Definition(name, line.site, parts))
    return stems


def _consecutive(defs: list[_Definition]) -> dict[str, int]:
    return {each.name: number for number, each in enumerate(defs, 1)}


def _numbers(defs: list[_Definition], mentions: Counter[str]) -> dict[str, int]:
    sites: dict[Hashable, list[_Definition]] = defaultdict(list)
    for each in defs:
        sites[each.site].append(each)
    largest_first = sorted(sites.values(), key=len, reverse=True)
    numbers = _consecutive([each for own in largest_first if len(own) > 1 for each in own])
    # Rounding up leaves room for an instruction that is added to an unrolled loop.
    first, taken = 1 + len(numbers) + -len(numbers) % _HASHED_NUMBERS, set[int]()
    # Where two hashes collide, the register that more lines mention keeps its number.
    for each in sorted((own[0] for own in sites.values() if len(own) == 1), key=lambda x: -mentions[x.name]):
        number = first + zlib.crc32("".join(each.tokens[::2]).strip().encode()) % _HASHED_NUMBERS
        while number in taken:
            number += 1
        taken.add(number)
        numbers[each.name] = number
    return numbers


def _mnemonic(line: Line) -> str:
    match = _MNEMONIC.match(line.text)
    return match[1] if match else ""


def _section_prefix(heading: str) -> str:
    """The first word of a heading, skipping articles and the like."""
    words = (word for word in _WORD.findall(heading.lower()) if word not in _SKIPPED_WORDS)
    return f"{next(words, 'section')[:_SECTION_LETTERS]}_"
