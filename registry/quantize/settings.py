"""The base of `Layer`, `Computation` and `MixedConfig`, which are checked, spelt and stored as JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ptxgen.errors import UsageError
from ptxgen.options import options_of, spell
from ptxgen.utils.names import look_up

_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class Settings:
    """A frozen dataclass with fields from `ptxgen.options`, each of which may be given in any spelling."""

    def __post_init__(self) -> None:
        for name, option in options_of(type(self)).items():
            object.__setattr__(self, name, option.read(getattr(self, name)))
        for reason, broken in self._refusals().items():
            if broken:
                raise UsageError(reason)

    def _refusals(self) -> Mapping[str, object]:
        """Map each error message to whether it applies. The first that applies is raised."""
        return {}

    def to_json(self) -> str:
        return json.dumps({name: spell(getattr(self, name)) for name in options_of(type(self))})

    @classmethod
    def parse(cls, given: object) -> Self:
        """Read a mapping, its JSON, or the text that `str` gives. What is left out has its default."""
        if isinstance(given, cls):
            return given
        if isinstance(given, Mapping):
            pairs = list(given.items())
        elif isinstance(given, str) and len(given) <= _LONGEST_TEXT:
            text = given.removeprefix("\ufeff").strip()
            pairs = _json_pairs(text) if text.startswith("{") else cls._pairs(text)
        else:
            raise UsageError(f"expected a {cls.__name__}, its JSON, or name=value pairs, not {given!r:.60}.")
        chosen: dict[str, Any] = {}
        for spelling, value in pairs:
            name = look_up(f"{cls.__name__} setting", spelling, options_of(cls)).name
            if name in chosen:
                raise UsageError(f"{name} is given twice.")
            chosen[name] = value
        return cls(**chosen)

    @classmethod
    def _pairs(cls, text: str) -> list[tuple[str, Any]]:
        """Split text into names and values. A name on its own switches a flag on."""
        words = [word.partition("=") for word in re.findall(r"[^\s,]+", re.sub(r"\s*=\s*", "=", text))]
        return [(name, value if equals else True) for name, equals, value in words]

    def __str__(self) -> str:
        first, *others = options_of(type(self)).values()
        shown = [first, *(option for option in others if getattr(self, option.name) != option.default)]
        values = {option.name: getattr(self, option.name) for option in shown}
        return ",".join(name if value is True else f"{name}={value}" for name, value in values.items())


def _json_pairs(text: str) -> list[tuple[str, Any]]:
    try:
        return list(json.loads(text, object_pairs_hook=list))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"this is not valid JSON: {error}.") from None
