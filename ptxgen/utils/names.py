"""Matching the names that people type, whatever their case, dashes and underscores."""

import difflib
import itertools
import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from ptxgen.errors import UsageError

T = TypeVar("T")

_MAX_LISTED = 20
_MAX_REORDERED_WORDS = 4


def fold(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")


def look_up(what: str, name: object, choices: Mapping[str, T]) -> T:
    """The choice that `name` means. A near miss is refused with a suggestion."""
    spellings = {fold(key): key for key in choices}
    wanted = fold(str(name))
    if wanted in spellings:
        return choices[spellings[wanted]]
    message = f"unknown {what} {str(name)[:80]!r}."
    if near := _nearest(str(name)[:80], spellings):
        message += f" Did you mean {spellings[near]}?"
    if 0 < len(choices) <= _MAX_LISTED:
        message += f" Choose from: {', '.join(choices)}."
    raise UsageError(message)


def _nearest(name: str, folded: Collection[str]) -> str | None:
    """The folded name that is most like `name`, whose words may be in any order."""
    words = [fold(word) for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name) if word]
    typed = "".join(words)
    # The same letters show the same words, even where nothing marks the ends of those.
    if same_letters := [choice for choice in folded if sorted(choice) == sorted(typed)]:
        return difflib.get_close_matches(typed, same_letters, n=1, cutoff=0)[0]
    orders = itertools.permutations(words) if len(words) <= _MAX_REORDERED_WORDS else [words]
    scores = [
        (difflib.SequenceMatcher(None, choice, text).ratio(), choice)
        for text in map("".join, orders)
        for choice in difflib.get_close_matches(text, folded, n=1)
    ]
    return max(scores, key=lambda score: score[0])[1] if scores else None
