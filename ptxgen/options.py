"""Kernel parameters as people give them: in Python, on the command line or in a spec."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ptxgen.dtypes import DType, bf16, f16, f32, parse_dtype
from ptxgen.errors import UsageError
from ptxgen.utils.names import fold, look_up

T = TypeVar("T")

LARGEST_COUNT = 2**31 - 1

_TRUTH = {
    "true": True,
    "false": False,
    "yes": True,
    "no": False,
    "on": True,
    "off": False,
    "1": True,
    "0": False,
}


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    help: str
    parse: Callable[[Any], Any]
    """Takes the value itself or its spelling. Raises `UsageError` with what it expects."""
    choices: tuple[str, ...] = ()

    @property
    def spelt_default(self) -> Any:
        """The default as JSON holds it."""
        return spell(self.default)

    def read(self, given: object) -> Any:
        try:
            return self.parse(given)
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None


def spell(value: Any) -> Any:
    """A parameter's value as JSON holds it, and as its option reads it back."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return ",".join(str(spell(part)) for part in value) if isinstance(value, tuple) else str(value)


def options_of(parameters: type) -> dict[str, Option]:
    """The fields of a dataclass that were declared with the functions below."""
    return {
        field.name: Option(field.name, field.default, **field.metadata)
        for field in dataclasses.fields(parameters)
        if field.metadata
    }


def parsed(default: T, help: str, parse: Callable[[Any], T], choices: Sequence[str] = ()) -> T:
    """A dataclass field that users may set, read by a function of your own. `str` must spell its values."""
    return dataclasses.field(
        default=default, metadata={"help": help, "parse": parse, "choices": tuple(choices)}
    )


def count(default: int, help: str, at_least: int = 1, at_most: int = LARGEST_COUNT) -> int:
    def parse(given: object) -> int:
        number = _number(given, "a whole number")
        if number != int(number) or not at_least <= number <= at_most:
            raise UsageError(f"expected a whole number from {at_least} to {at_most}, not {_shown(given)}.")
        return int(number)

    return parsed(default, help, parse)


def real(default: float, help: str, at_least: float = 0.0, at_most: float = 3e38) -> float:
    def parse(given: object) -> float:
        number = _number(given, "a number")
        if not at_least <= number <= at_most:
            raise UsageError(f"expected a number from {at_least:g} to {at_most:g}, not {_shown(given)}.")
        return number

    return parsed(default, help, parse)


def flag(default: bool, help: str) -> bool:
    def parse(given: object) -> bool:
        truth = _TRUTH.get(str(given).strip().lower())
        if truth is None:
            raise UsageError(f"expected true or false, not {_shown(given)}.")
        return truth

    return parsed(default, help, parse)


def choice(default: T, help: str, choices: Mapping[str, T] | Sequence[T]) -> T:
    named = choices if isinstance(choices, Mapping) else {str(value): value for value in choices}
    return parsed(default, help, lambda given: look_up("value", given, named), list(named))


def element_type(default: DType, help: str, among: Sequence[DType] = (f32, f16, bf16)) -> DType:
    return parsed(default, help, lambda given: _type_among(given, among), [dtype.name for dtype in among])


def optional_type(help: str) -> DType | None:
    """The type of an array of floats that a kernel may do without."""
    floats = f32, f16, bf16

    def parse(given: object) -> DType | None:
        return None if given is None or fold(str(given)) == "none" else _type_among(given, floats)

    return parsed(None, help, parse, ["none", *(dtype.name for dtype in floats)])


def _type_among(given: object, among: Sequence[DType]) -> DType:
    dtype = parse_dtype(given)
    if dtype not in among:
        raise UsageError(f"expected one of {', '.join(map(str, among))}, not {dtype}.")
    return dtype


def _number(given: object, expected: str) -> float:
    try:
        number = (
            float(given)
            if isinstance(given, str | numbers.Real) and not isinstance(given, bool)
            else math.nan
        )
    except (ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"expected {expected}, not {_shown(given)}.")
    return number


def _shown(given: object) -> str:
    return repr(given)[:60]
