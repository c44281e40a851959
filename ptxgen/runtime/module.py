"""PTX text as a launcher sees it: its version, and the parameters of each entry."""

import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ptxgen.device import Device
from ptxgen.errors import UsageError
from ptxgen.utils.names import look_up

_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^()]*)\))?")
_PARAMETER = re.compile(
    r"\s*\.param\s*(?:\.align\s+(?P<align>[1-9]\d{0,3})\s*)?\.(?P<kind>[busf])(?P<bits>8|16|32|64|128)\b"
    r"(?:\s*\.(?:ptr|global|const|local|shared|align\s+\d+))*"
    r"\s*(?P<name>[\w$%]+)\s*(?:\[\s*(?P<count>\d{1,5})\s*\]\s*)?"
)


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    """As declared: "u32", or "b8[128]" for an array."""
    offset: int
    size: int


def parse_entries(ptx: str) -> dict[str, tuple[Parameter, ...]]:
    """Each entry's parameters, laid out at their natural alignments."""
    entries = {}
    for entry, declarations in _ENTRY.findall(_COMMENT.sub(" ", ptx)):
        parameters, end = [], 0
        for declaration in filter(str.strip, declarations.split(",")):
            found = _PARAMETER.fullmatch(declaration)
            if not found:
                raise UsageError(f"cannot read the parameter `{declaration.strip()[:80]}` of {entry}.")
            width, count = int(found["bits"]) // 8, found["count"]
            offset = end + -end % int(found["align"] or width)
            end = offset + width * int(count or 1)
            spelling = found["kind"] + found["bits"] + (f"[{count}]" if count else "")
            parameters.append(Parameter(found["name"], spelling, offset, end - offset))
        entries[entry] = tuple(parameters)
    return entries


def cuda_needed(ptx: str) -> tuple[int, int]:
    """The first CUDA release that reads this text's `.version`."""
    found = re.search(r"^\s*\.version\s+(\d{1,3})\.(\d{1,3})", ptx, re.MULTILINE)
    major, minor = (int(found[1]), int(found[2])) if found else (0, 0)
    return major + 4, minor + (major == 8 and minor >= 6)  # CUDA 12.6 brought no new PTX


class Module:
    """PTX text, loaded on each device when first needed there."""

    def __init__(self, ptx: str, origins: Mapping[int, str] | None = None) -> None:
        if not isinstance(ptx, str):
            raise UsageError(f"PTX must be given as text, not as {type(ptx).__name__}.")
        self.ptx = ptx.removeprefix("\ufeff")
        self._origins = origins
        self._loaded: dict[Device, Mapping[str, Any]] = {}
        self._lock = threading.Lock()

    @cached_property
    def _entries(self) -> dict[str, tuple[Parameter, ...]]:
        return parse_entries(self.ptx)

    def parameters(self, entry: str) -> tuple[Parameter, ...]:
        if not self._entries:
            raise UsageError("this PTX has no `.entry`. Pass the text itself, not the name of its file.")
        if entry not in self._entries:
            look_up("entry", entry, self._entries)
            raise UsageError(f"unknown entry {entry!r}. Spell it exactly as the PTX does.")
        return self._entries[entry]

    def function(self, device: Device, entry: str) -> Any:
        with self._lock:
            if device not in self._loaded:
                self._loaded[device] = device.load(self.ptx, self._origins)
            return self._loaded[device][entry]
