"""Matching the names that people type, whatever their case, dashes and underscores."""

import difflib
from collections.abc import Mapping
from typing import TypeVar

from ptxgen.errors import UsageError

T = TypeVar("T")

_MOST_LISTED = 20


def fold(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")


def look_up(what: str, name: object, choices: Mapping[str, T]) -> T:
    """The choice that `name` means. A near miss is refused with a suggestion."""
    spellings = {fold(key): key for key in choices}
    wanted = fold(str(name))
    if wanted in spellings:
        return choices[spellings[wanted]]
    message = f"unknown {what} {str(name)[:80]!r}."
    if near := difflib.get_close_matches(wanted[:80], spellings, n=1):
        message += f" Did you mean {spellings[near[0]]}?"
    if 0 < len(choices) <= _MOST_LISTED:
        message += f" Choose from: {', '.join(choices)}."
    raise UsageError(message)
