"""Reading JSON by the rules of `manifest.schema.json`, which is their only statement.

This is no general validator. It knows the keywords that the schema uses, and checks a field when it is read.
People write manifests too, so a rule may have a looser one, `whenRead`, which validators ignore.
"""

import json
import math
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ptxgen.errors import UsageError

Rule = Mapping[str, Any]

# Each JSON type: its Python types, and its name for one value and for several.
_TYPES: dict[str, tuple[tuple[type, ...], str, str]] = {
    "null": ((type(None),), "null", "nulls"),
    "boolean": ((bool,), "true or false", "flags"),
    "integer": ((int,), "an integer", "integers"),
    "number": ((int, float), "a number", "numbers"),
    "string": ((str,), "a name", "names"),
    "array": ((list, tuple), "a list", "lists"),
    "object": ((Mapping,), "a JSON object", "JSON objects"),
}


@cache
def definitions() -> dict[str, Rule]:
    schema = json.loads((Path(__file__).parents[1] / "manifest.schema.json").read_text("utf-8"))
    return dict(schema["$defs"])


@cache
def rule_of(definition: str, key: str) -> Rule:
    return as_read(definitions()[definition]["properties"][key])


def alternatives(definition: str) -> list[str]:
    """The names of the definitions that this one is `oneOf`."""
    return [rule["$ref"].rpartition("/")[2] for rule in definitions()[definition]["oneOf"]]


class Fields:
    """One JSON object, read as the schema's `definition`. Errors name it as `where`."""

    def __init__(self, fields: object, definition: str, where: str) -> None:
        if not isinstance(fields, Mapping):
            raise UsageError(f"{where} must be a JSON object, not {type(fields).__name__}.")
        self.fields, self.definition, self.where = fields, definition, where

    def __getitem__(self, key: str) -> Any:
        """The checked value, with a list as a tuple. A field that is left out has its default, or None."""
        rule, value = rule_of(self.definition, key), self.fields.get(key)
        if rule.get("type") != "number":
            value = [_whole(each) for each in value] if isinstance(value, list) else _whole(value)
        if value is None and ("default" in rule or key not in definitions()[self.definition]["required"]):
            value = rule.get("default")
        elif not _fits(value, rule):
            raise self.refusal(key, _wanted(rule))
        return tuple(value) if isinstance(value, list) else value

    def refusal(self, key: str, wanted: str) -> UsageError:
        return UsageError(f'{self.where} needs "{key}" to be {wanted}, not {self.fields.get(key)!r:.80}.')


def format_version() -> int:
    return int(rule_of("kernel", "version")["const"])


def check_version(f: Fields) -> None:
    if type(version := f.fields.get("version")) not in (int, float):
        raise f.refusal("version", "an integer")
    if version != format_version():
        raise UsageError(
            f"{f.where} has format version {version}; this ptxgen reads {format_version()}. Upgrade it."
        )


def as_read(rule: Rule) -> Rule:
    """The rule that a reader follows, with any reference looked up."""
    own = dict(rule.get("whenRead", rule))
    if "default" in rule:
        own["default"] = rule["default"]
    reference = own.pop("$ref", None)
    return {**as_read(definitions()[reference.rpartition("/")[2]]), **own} if reference else own


def _whole(value: Any) -> Any:
    """JSON does not tell 1e6 from 1000000."""
    return int(value) if type(value) is float and value.is_integer() else value


def _fits(value: Any, rule: Rule) -> bool:
    """The fields of a nested object are left to the `Fields` that reads it."""
    if "enum" in rule:
        return any(type(value) is type(choice) and value == choice for choice in rule["enum"])
    if "type" not in rule:
        return any(_fits(value, as_read(choice)) for choice in rule["oneOf"])
    if isinstance(kind := rule["type"], list):
        return any(_fits(value, {**rule, "type": each}) for each in kind)
    if not issubclass(type(value), _TYPES[kind][0]) or (type(value) is bool) != (kind == "boolean"):
        return False
    match kind:
        case "integer" | "number":
            return not (value < rule.get("minimum", -math.inf) or value > rule.get("maximum", math.inf))
        case "string" if "pattern" in rule:
            return bool(re.fullmatch(rule["pattern"], value))
        case "string":
            return bool(len(value) >= rule.get("minLength", 0))
        case "array":
            item = as_read(rule["items"])
            is_nested = item.get("type", "object") == "object"  # Its own reader says more of what is wrong.
            is_sized = rule.get("minItems", 0) <= len(value) <= rule.get("maxItems", math.inf)
            return is_sized and (is_nested or all(_fits(each, item) for each in value))
    return True


def _wanted(rule: Rule, plural: bool = False) -> str:
    """What `_fits` asks for, in words."""
    if "enum" in rule:
        return f"one of {', '.join(map(str, rule['enum']))}"
    if "type" not in rule:
        return "items" if plural else " or ".join(_wanted(as_read(choice)) for choice in rule["oneOf"])
    if rule["type"] == "array":
        low, high = rule.get("minItems", 0), rule.get("maxItems")
        count = f"{low} " if low == high else f"{low} to {high} " if high else f"{low} or more " * (low > 0)
        return f"a list of {count}{_wanted(as_read(rule['items']), plural=True)}"
    _, one, several = _TYPES[rule["type"][0] if isinstance(rule["type"], list) else rule["type"]]
    words = several if plural else one
    if "pattern" in rule:
        return f"{words} of the form {rule['pattern']}"
    if "maximum" in rule:
        return f"{words} from {rule['minimum']} to {rule['maximum']}"
    return f"{words} of at least {rule['minimum']}" if "minimum" in rule else words
