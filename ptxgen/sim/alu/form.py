"""An opcode split into its mnemonic and suffixes, and the operation that it stands for."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import SimulatorError

BITS = {
    "pred": 1,
    "b1": 1,
    **dict.fromkeys(("u2", "s2"), 2),
    **dict.fromkeys(("u4", "s4", "e2m1"), 4),
    **dict.fromkeys(("e2m3", "e3m2"), 6),
    **dict.fromkeys(("b8", "u8", "s8", "e4m3", "e5m2", "ue4m3", "ue8m0"), 8),
    **dict.fromkeys(("b16", "u16", "s16", "f16", "bf16", "e4m3x2", "e5m2x2"), 16),
    **dict.fromkeys(("b32", "u32", "s32", "f32", "tf32", "f16x2", "bf16x2", "u16x2", "s16x2"), 32),
    **dict.fromkeys(("b64", "u64", "s64", "f64", "f32x2"), 64),
}
"""The width of every type that an opcode may name."""

UNTYPED = ("b16", "b32", "b64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = ("u16", "u32", "u64", *SIGNED)

Function: TypeAlias = Callable[..., Any]
"""Maps arrays, or numpy scalars, to one array."""


@dataclass(frozen=True)
class Operation:
    """Registers are arrays of raw bits: unsigned integers of the type's width, or bools for predicates."""

    results: tuple[str, ...]
    """One type for each register written. The text may leave out trailing ones."""
    operands: tuple[str, ...]
    run: Callable[..., tuple[Array, ...]]
    """Computes the results. It never raises on a value, since inactive lanes hold garbage."""
    warp: bool = False
    """Whether lanes exchange values. Arrays are then [warps, 32], and otherwise any shapes that broadcast."""
    selectors: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """The index of each operand that only some values are defined for, and those values."""


class Form:
    """An opcode's suffixes. A decoder takes those that it understands, and any left over are refused."""

    def __init__(self, opcode: str, inputs: int = 0) -> None:
        self.opcode = opcode
        self.inputs = inputs
        self.mnemonic, *self._suffixes = opcode.split(".")

    def mentions(self, types: Collection[str]) -> bool:
        return any(lane_type(suffix) in types for suffix in self._suffixes)

    def optional(self, options: Collection[str]) -> str | None:
        found = next((suffix for suffix in self._suffixes if suffix in options), None)
        if found is not None:
            self._suffixes.remove(found)
        return found

    def flag(self, name: str) -> bool:
        return self.optional((name,)) is not None

    def choice(self, options: Collection[str]) -> str:
        found = self.optional(options)
        if found is None:
            raise self.refusal(f"it needs {_alternatives(options)}")
        return found

    def type(self, allowed: Collection[str]) -> str:
        """The next type, from left to right."""
        found = self.optional(BITS)
        if found is None or found not in allowed:
            instead = f" in place of .{found}" if found else ""
            raise self.refusal(f"it needs {_alternatives(allowed)}{instead}")
        return found

    def finish(self) -> None:
        if self._suffixes:
            raise self.refusal(f".{self._suffixes[0]} is unknown or does not apply here")

    def refusal(self, reason: str) -> SimulatorError:
        return SimulatorError(f"cannot simulate {self.opcode}: {reason}")


FormDecoder: TypeAlias = Callable[[Form], Operation]


def _alternatives(options: Collection[str]) -> str:
    return " or ".join(f".{option}" for option in options)


def single(result: str, operands: tuple[str, ...], function: Function) -> Operation:
    """An elementwise operation with one result."""
    return Operation((result,), operands, lambda *values: (function(*values),))


def raw(type: str) -> np.dtype[Any]:
    """The numpy type that holds a register's bits."""
    return np.dtype(np.bool_ if type == "pred" else f"u{BITS[type] // 8}")


def integer(type: str) -> np.dtype[Any]:
    """The numpy type through which an integer register's bits read as its value."""
    return np.dtype(f"i{BITS[type] // 8}") if type[0] == "s" else raw(type)


def lane_type(type: str) -> str:
    return type.removesuffix("x2")


def split(bits: Array) -> tuple[Array, Array]:
    """The low and high halves."""
    half = f"u{bits.itemsize // 2}"
    return bits.astype(half), (bits >> 4 * bits.itemsize).astype(half)


def join(low: Array, high: Array) -> Array:
    whole: Array = high.astype(f"u{high.itemsize * 2}") << 8 * high.itemsize | low
    return whole


def per_lane(type: str, function: Function) -> Function:
    """Applies a function of one lane to both lanes of a packed type."""
    if type == lane_type(type):
        return function

    def both(*operands: Array) -> Array:
        lows, highs = zip(*map(split, operands), strict=True)
        return join(function(*lows), function(*highs))

    return both
