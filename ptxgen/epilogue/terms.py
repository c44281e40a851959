"""The symbolic values that an epilogue function computes with, and the kinds of input that it may name."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias, Union
from weakref import WeakValueDictionary

import numpy as np

from ptxgen.dtypes import DType, bf16, e4m3, e5m2, f16, f32, parse_dtype, s8
from ptxgen.errors import UsageError

Operand: TypeAlias = Union["Term", float]

ELEMENT_TYPES = (f32, f16, bf16, s8, e4m3, e5m2)
REDUCTIONS = ("sum", "amax", "amin", "logsumexp", "mean", "variance")
CONDITIONS = ("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not")
HALVES = ("even", "odd")
MAX_POWER = 8

_TERMS: WeakValueDictionary[tuple[Any, ...], Term] = WeakValueDictionary()


class EpilogueError(UsageError):
    """An epilogue that cannot be fused. The message starts with the line that wrote or used it."""

    def __init__(self, cause: str, location: str | None = None) -> None:
        location = location or users_line()
        super().__init__(f"{location}: {cause}" if location else cause)
        self.cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return UsageError, self.args


def users_line() -> str:
    """The nearest caller outside ptxgen. The command line has none."""
    frame = sys._getframe(1)
    while frame.f_back and (module := frame.f_globals.get("__name__", "")).startswith("ptxgen."):
        if module.startswith("ptxgen.cli"):
            return ""
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Term:
    """A value at every row and column. Equal terms are one object, so each is computed once."""

    __array_ufunc__ = None  # numpy scalars then leave `scalar * term` to us

    def __init__(self, op: str, operands: tuple[Term, ...], detail: Any) -> None:
        self.op = op
        self.operands = operands
        self.detail = detail
        """A constant's value, an `Input`, a cast's type or a reduction's axis."""
        self.depth: int = max((operand.depth + 1 for operand in operands), default=0)
        self.span: int = _span(op, operands)
        """How many of the accumulator's columns make one value: 1, 2, or 0 if it does not depend on them."""

    def __add__(self, other: Operand) -> Term:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Term:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Term:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Term:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Term:
        return apply("div", other, self)

    def __pow__(self, power: int) -> Term:
        if not isinstance(power, int | float) or power not in range(1, MAX_POWER + 1):
            raise EpilogueError(f"`**` takes a whole number from 1 to {MAX_POWER}; see also `sqrt`.")
        if power == 1:
            return self
        root = self ** (int(power) // 2)
        return root * root * self if power % 2 else root * root

    def __neg__(self) -> Term:
        return as_term(-self.detail) if self.op == "constant" else apply("neg", self)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Term:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Term:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Term:
        return apply("gt", self, other)

    def __ge__(self, other: Operand) -> Term:
        return apply("ge", self, other)

    def __eq__(self, other: Operand) -> Term:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Term:  # type: ignore[override]
        return apply("ne", self, other)

    def __and__(self, other: Term) -> Term:
        return apply("and", self, other)

    def __or__(self, other: Term) -> Term:
        return apply("or", self, other)

    def __invert__(self) -> Term:
        return apply("not", self)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise EpilogueError(
            "Python cannot branch on an epilogue's value; use `select`, `maximum` or `clamp`."
        )


class Kind(Term):
    """The annotations of an epilogue's inputs. `PerColumn[f32]` also gives the element type."""

    axes = ""

    def __class_getitem__(cls, dtype: object) -> Input:
        return Input("", cls, element_type(dtype))


class Scalar(Kind):
    """A number, passed by value."""


class DeviceScalar(Kind):
    """A number in device memory: an array of one, or of one for each batch or group."""


class PerRow(Kind):
    """A vector with a value for each row."""

    axes = "m"


class PerColumn(Kind):
    """A vector with a value for each column."""

    axes = "n"


class Tensor(Kind):
    """An array with a value for each row and column."""

    axes = "mn"


KINDS = {kind.__name__: kind for kind in (Scalar, DeviceScalar, PerRow, PerColumn, Tensor)}


class Input(NamedTuple):
    name: str
    kind: type[Kind]
    dtype: DType | None = None
    """None stands for the type that the kernel gives its results."""


def apply(op: str, *operands: Operand, detail: Any = None) -> Term:
    """The one term that is `op` of these operands."""
    terms = tuple(map(as_term, operands))
    for position, term in enumerate(terms):
        _check_operand(op, position, term)
    key = (op, repr(detail), *map(id, terms))
    return _TERMS.setdefault(key, Term(op, terms, detail))


def as_term(operand: object) -> Term:
    if isinstance(operand, Term):
        return operand
    if not isinstance(operand, numbers.Real) or isinstance(operand, bool):
        raise EpilogueError(
            f"a {type(operand).__name__} is neither a number nor an epilogue's value; "
            "an array comes in as an annotated parameter, such as `gain: PerRow`."
        )
    magnitude: Any = abs(operand)
    if not (magnitude < float(np.finfo(np.float32).max) or magnitude == math.inf):
        raise EpilogueError("a constant must be a number that f32 can hold.")
    return apply("constant", detail=float(operand))


def element_type(spelling: object) -> DType:
    try:
        dtype = parse_dtype(spelling)
    except UsageError as error:
        raise EpilogueError(str(error)) from None
    if dtype not in ELEMENT_TYPES:
        raise EpilogueError(
            f"an epilogue reads and writes {', '.join(map(str, ELEMENT_TYPES))}, not {dtype}."
        )
    return dtype


def in_order(roots: Iterable[Term]) -> list[Term]:
    """Every term that `roots` depend on, once, after its operands."""
    seen: dict[Term, None] = {}
    pending = list(roots)[::-1]
    while pending:
        if missing := [operand for operand in pending[-1].operands if operand not in seen]:
            pending += missing[::-1]
        else:
            seen[pending.pop()] = None
    return list(seen)


def _check_operand(op: str, position: int, term: Term) -> None:
    if term.op in REDUCTIONS:
        raise EpilogueError(
            f"`{term.op}` is known only once the whole kernel has run, so nothing can be fused after it; "
            "return it as an output of its own."
        )
    if term.op == "add_into":
        raise EpilogueError("`add_into` must be the last step of an output.")
    wants_condition = op in ("and", "or", "not") or (op == "select" and position == 0)
    if wants_condition and term.op not in CONDITIONS:
        raise EpilogueError("`select`, `&`, `|` and `~` take comparisons, such as `(acc > 0)`.")
    if term.op in CONDITIONS and not wants_condition:
        raise EpilogueError("a comparison is not a number; write `select(condition, 1, 0)`.")


def _span(op: str, operands: tuple[Term, ...]) -> int:
    spans = {operand.span for operand in operands} - {0}
    if op in HALVES and 2 in spans:
        raise EpilogueError("these columns are paired already, and cannot be paired again.")
    if len(spans) > 1:
        raise EpilogueError(
            "a gated value has half the accumulator's columns, so the two cannot be combined."
        )
    return 1 if op == "acc" else 2 if op in HALVES else max(spans, default=0)


ACCUMULATOR = apply("acc")
