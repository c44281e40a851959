"""Integers that are known only at launch: grids, shapes and workspace sizes.

They are small trees over a kernel's run-time arguments and the device's counts. A manifest holds them
as JSON, so that a launcher in any language can work them out.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ptxgen.errors import EmitError, UsageError

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "ceil_div": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


@dataclass(frozen=True, repr=False)
class Expr:
    """`op` is "arg" or "device" with a `name`, or one of `OPERATIONS` with two `operands`."""

    op: str
    name: str = ""
    operands: tuple[Size, ...] = ()

    def __add__(self, other: Size) -> Size:
        return _combine("add", self, other)

    def __sub__(self, other: Size) -> Size:
        return _combine("sub", self, other)

    def __rsub__(self, other: Size) -> Size:
        return _combine("sub", other, self)

    def __mul__(self, other: Size) -> Size:
        return _combine("mul", self, other)

    def __floordiv__(self, other: Size) -> Size:
        return _combine("div", self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _combine("div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __bool__(self) -> bool:
        raise EmitError(f"`{self}` is known only at launch, so Python cannot branch on it; use `b.when`.")

    def __repr__(self) -> str:
        if self.name:
            return self.name
        a, b = self.operands
        return f"({a} {_SYMBOLS[self.op]} {b})" if self.op in _SYMBOLS else f"{self.op}({a}, {b})"


Size: TypeAlias = int | Expr

MULTIPROCESSORS = Expr("device", "multiprocessors")
"""The number of SMs."""
RESIDENT_CLUSTERS = Expr("device", "resident_clusters")
"""How many of the launch's clusters (or CTAs, if it has no clusters) the device holds at once."""


def ceil_div(a: Size, b: Size) -> Size:
    return _combine("ceil_div", a, b)


def at_most(a: Size, b: Size) -> Size:
    return _combine("min", a, b)


def at_least(a: Size, b: Size) -> Size:
    return _combine("max", a, b)


def _combine(op: str, a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return OPERATIONS[op](a, b)
    if not isinstance(a, int | Expr) or not isinstance(b, int | Expr):
        return NotImplemented  # a register: its own operator takes over
    if (op, b) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1), ("ceil_div", 1)):
        return a
    return Expr(op, operands=(a, b))


def leaves(size: Size) -> Iterator[Expr]:
    """The run-time arguments and the device's counts that `size` is made of."""
    if isinstance(size, Expr):
        if not size.operands:
            yield size
        for operand in size.operands:
            yield from leaves(operand)


def to_json(size: Size) -> Any:
    if isinstance(size, int):
        return size
    if size.name:
        return {size.op: size.name}
    return {"op": size.op, "args": [to_json(operand) for operand in size.operands]}


def from_json(tree: Any) -> Size:
    match tree:
        case int():
            return tree
        case float() if tree.is_integer():
            return int(tree)
        case {"arg": str(name)}:
            return Expr("arg", name)
        case {"device": str(name)}:
            return Expr("device", name)
        case {"op": str(op), "args": [a, b]} if op in OPERATIONS:
            return Expr(op, operands=(from_json(a), from_json(b)))
    raise UsageError(f"{str(tree)[:80]} is not a size expression.")


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """`values` holds the run-time arguments and the device's counts, by name."""
    if isinstance(size, int):
        return size
    if size.name:
        return values[size.name]
    a, b = size.operands
    return OPERATIONS[size.op](evaluate(a, values), evaluate(b, values))
