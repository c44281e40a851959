"""Catching `total = total + x` in a run-time loop.

Python runs a loop's body once, so that line reads the same old register in every iteration. If the sum
is used after the loop, the check of scopes finds that. If it is used only inside, the only sign is that the
Python name was rebound, which is what this module looks for.
"""

import re
from collections.abc import Iterable, Sequence

from ptxgen.ptx.code import Line
from ptxgen.ptx.origin import author_frame
from ptxgen.ptx.pointers import Pointer
from ptxgen.ptx.values import Value

_ASSIGNMENT = re.compile(r"\s*(?:@\S+ )?[\w.:]+ (\{[^}]*\}|%\w+), (.*)")
_REGISTER = re.compile(r"%\w+")


class Names:
    """What the author's local names hold as a loop begins."""

    def __init__(self) -> None:
        self._frame = author_frame()
        self._before = dict(self._frame.f_locals)

    def carried(self, body: Sequence[Line]) -> str | None:
        """A Python name that `body` rebound to a value computed from its old one, if there is such a name."""
        for name, new in self._frame.f_locals.items():
            if _comes_from(new, self._before.get(name), body):
                return name
        return None


def _comes_from(new: object, old: object, body: Sequence[Line]) -> bool:
    if isinstance(new, Value) and isinstance(old, Value):
        return new.name != old.name and new.name in _derived(old.name, body)
    if isinstance(new, Pointer) and isinstance(old, Pointer):
        return new.stepped_from is old or _comes_from(new.stepped_from, old, body)
    return False


def _derived(register: str, lines: Iterable[Line]) -> set[str]:
    derived = {register}
    for line in lines:
        if (match := _ASSIGNMENT.match(line.text)) and not derived.isdisjoint(_REGISTER.findall(match[2])):
            derived.update(_REGISTER.findall(match[1]))
    return derived
