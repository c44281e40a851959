"""The instruction stream. Every instruction, from an operator or from `asm`, is checked here."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from ptxgen.dtypes import DType, pred, u32
from ptxgen.errors import EmitError, UnsupportedError
from ptxgen.expr import Expr
from ptxgen.ptx import isa
from ptxgen.ptx.functions import maximum, minimum
from ptxgen.ptx.operands import (
    access_alignment,
    access_bytes,
    check_register_type,
    comment_text,
    has_one_type,
    identifier,
    instruction_type,
    spell_number,
)
from ptxgen.ptx.origin import CallSites, mistake
from ptxgen.ptx.pointers import Pointer
from ptxgen.ptx.residue import Residue
from ptxgen.ptx.values import Operand, Scope, Value, Var
from ptxgen.targets import Target

REGISTER_CLASSES = {"p": "pred", "h": "b16", "r": "b32", "f": "b32", "rd": "b64"}

_PREFIXES = {1: "p", 16: "h", 32: "r", 64: "rd"}
_PURE = re.compile("add|sub|mul|mad|div|rem|min|max|and|or|xor|not|shl|shr|setp|selp|cvt")

_EXPR_OPERATIONS: dict[str, Any] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a // b,
    "ceil_div": lambda a, b: (a + (b - 1)) // b,
    "min": minimum,
    "max": maximum,
}


class Line(NamedTuple):
    text: str
    origin: str = ""
    site: Hashable = None
    """Equal for the lines that the same chain of Python calls emitted."""
    heading: str | None = None
    """The title of the section that starts here."""


@dataclass
class Body:
    """The text of one entry."""

    lines: list[Line] = field(default_factory=list)
    registers: Counter[str] = field(default_factory=Counter)
    named: dict[str, Value] = field(default_factory=dict)
    """The registers that are loaded on entry (arguments, thread indices), in order of first use."""
    labels: Counter[str] = field(default_factory=Counter)
    variables: set[str] = field(default_factory=set)

    @property
    def made(self) -> set[str]:
        """The numbered registers so far."""
        return {f"%{prefix}{i + 1}" for prefix, count in self.registers.items() for i in range(count)}


@dataclass
class Hoist:
    """The position to which `hoisting` moves instructions, and the results that are there already."""

    scopes: list[Scope]
    position: int
    registers: set[str]
    """The registers that already hold their final value at `position`."""
    results: dict[tuple[Any, ...], Value] = field(default_factory=dict)

    def takes(self, opcode: str, operands: Sequence[Any]) -> bool:
        return _PURE.fullmatch(opcode.split(".")[0]) is not None and all(
            x.scope is None or x.name in self.registers
            if isinstance(x, Value)
            else isinstance(x, int | float)
            for x in operands
        )


_Self = TypeVar("_Self", bound="Code")
_Given = TypeVar("_Given")
_Rest = ParamSpec("_Rest")


def opens_block(
    method: Callable[Concatenate[_Self, _Rest], Iterator[_Given]],
) -> Callable[Concatenate[_Self, _Rest], Iterator[_Given]]:
    """Make it an error to call a generator and never run it, as `b.when(p)` without `with` does."""
    call = f"b.{method.__name__}(...)"
    statement = f"for i in {call}:" if method.__name__ == "range" else f"with {call}:"

    @wraps(method)
    def call_method(code: _Self, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> Iterator[_Given]:
        def run() -> Iterator[_Given]:
            del code.unentered[key]
            yield from method(code, *args, **kwargs)

        key = object()
        code.unentered[key] = mistake(f"`{call}` does nothing by itself; write `{statement}`.")
        return run()

    return call_method


class Code:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.ptx_version = target.ptx_version
        self.body = Body()
        self.scopes = [Scope("kernel")]
        self._hoist: Hoist | None = None
        self._sites = CallSites()
        self._checked_opcodes: set[str] = set()
        self.integers: dict[str, Value] = {}
        """The registers of the run-time sizes, which an `Expr` refers to by name."""
        self.sizes: dict[str, dict[str, Any]] = {}
        """The manifest's entries of the run-time sizes, by name."""
        self.unentered: dict[object, EmitError] = {}
        """For each `b.when` or the like that was called but not yet entered, the error if it never is."""

    def supports(self, opcode: str) -> bool:
        """Whether the target has this instruction, as in `b.supports("cp.async.commit_group")`."""
        return isa.needs(opcode).unmet_by(self.target) is None

    def require(self, opcode: str) -> None:
        """Refuse the target if it lacks `opcode`, and raise the text's PTX version to one that has it."""
        needs = isa.needs(opcode)
        if wanted := needs.unmet_by(self.target):
            raise mistake(f"`{opcode}` needs {wanted}, but the target is {self.target}.", UnsupportedError)
        self.ptx_version = max(self.ptx_version, needs.ptx_version)

    @overload
    def asm(self, opcode: str, *operands: Any, where: Value | None = None) -> None: ...
    @overload
    def asm(self, opcode: str, *operands: Any, returns: DType) -> Value: ...
    @overload
    def asm(self, opcode: str, *operands: Any, returns: Sequence[DType]) -> list[Value]: ...

    def asm(
        self,
        opcode: str,
        *operands: Any,
        returns: DType | Sequence[DType] | None = None,
        where: Value | None = None,
    ) -> Value | list[Value] | None:
        """Emit any PTX instruction.

        An operand is a register, a number, a size, a pointer (`[p]`), a list (`{a, b}`), a tuple (`[map,
        {x, y}]`) or a word such as `_`. `returns` makes a fresh register, or a vector of them, and puts it
        first. To write in place, pass a `Var` instead; only then can `where` guard the instruction.
        """
        if opcode not in self._checked_opcodes:
            if not isa.is_opcode(opcode):
                raise mistake(f"{opcode!r} is not a PTX instruction.")
            self.require(opcode)
            self._checked_opcodes.add(opcode)
        if self._hoist and isinstance(returns, DType) and self._hoist.takes(opcode, operands):
            return self._hoisted(self._hoist, opcode, operands, returns)
        if returns is not None and where is not None:
            raise mistake("a guarded instruction may leave a fresh register unset; write to a `Var` instead.")
        results: Value | list[Value] | None = None
        if returns is not None:
            results = self.fresh(returns) if isinstance(returns, DType) else [self.fresh(t) for t in returns]
            operands = (results, *operands)
        decimals = []
        for position, operand in enumerate(operands):
            if isinstance(operand, float):
                decimals.append(f"{operand:.7g}")
            elif isinstance(operand, Pointer):
                if has_one_type(opcode) or opcode.startswith(("mov.", "cvt.", "shfl.", "mma.")):
                    raise operand.not_loaded()
                operand.check_access(access_bytes(opcode), opcode)
                operand.check_alignment(access_alignment(opcode, operands, position))
        guard = "" if where is None else f"@{self._spell(self.value(where, pred), '')} "
        text = f"{guard}{opcode} {', '.join([self._spell(each, opcode) for each in operands])}".rstrip()
        self.write(f"{text};  // {', '.join(decimals)}" if decimals else f"{text};")
        return results

    @contextmanager
    @opens_block
    def hoisting(self) -> Iterator[None]:
        """Move invariant arithmetic to the start of this `with` block, and emit each such instruction once.

        ptxas leaves a lane's address arithmetic inside a loop. This takes it out, at the cost of registers.
        """
        outer = self._hoist
        self._hoist = Hoist(list(self.scopes), len(self.body.lines), self.body.made - self.body.variables)
        yield
        self._hoist = outer

    def comment(self, text: str) -> None:
        """Head the next section of the kernel. Its first word goes into the names of its registers."""
        self.body.lines.append(Line("", heading=text))
        self.write(f"// {comment_text(text)}")

    def var(self, dtype: DType, initial: Operand) -> Var:
        """A register that can be assigned again, to carry a value around a loop or out of a branch."""
        variable = Var(self, dtype, self.fresh(dtype).name, self.scopes[-1])
        self.body.variables.add(variable.name)
        variable.set(initial)
        return variable

    def value(self, operand: Operand, dtype: DType = u32) -> Value:
        """`operand` as a register of type `dtype`."""
        if isinstance(operand, Value):
            if operand.dtype != dtype:
                raise mistake(
                    f"mixed types {dtype} and {operand.dtype}; convert with `.to`, or `.view` the bits."
                )
            return operand
        if isinstance(operand, Expr):
            return self._evaluate(operand, dtype)
        result = self.fresh(dtype)
        self.move(result, operand)
        return result.known(Residue.of(operand)) if isinstance(operand, int) and dtype.is_integer else result

    def operand(self, operand: Operand, dtype: DType) -> Value | int | float:
        """`operand` as an instruction of type `dtype` takes it: an immediate where PTX allows one."""
        if isinstance(operand, Value | Expr) or dtype.bits == 1 or (dtype.lane_bits < 32 and dtype.is_float):
            return self.value(operand, dtype)
        return _number(operand, dtype)

    def move(self, destination: Value, source: Operand, where: Value | None = None) -> None:
        dtype = destination.dtype
        if isinstance(source, Value | Expr):
            source = self.value(source, dtype)
        elif dtype.is_float and dtype.lane_bits == 16:
            lanes = np.full(dtype.lanes, _number(source, dtype), dtype.numpy)
            source = int.from_bytes(lanes.tobytes(), "little")
        else:
            source = _number(source, dtype)
        kind = dtype.name if dtype.bits == 1 or isinstance(source, float) else f"b{dtype.bits}"
        self.asm(f"mov.{kind}", destination, source, where=where)

    def fresh(self, dtype: DType) -> Value:
        if dtype.bits == 8:
            raise mistake(f"PTX has no {dtype} registers; keep such values in a u32.")
        prefix, counts = "f" if dtype.name == "f32" else _PREFIXES[dtype.bits], self.body.registers
        counts[prefix] = number = counts[prefix] + 1
        return Value(self, dtype, f"%{prefix}{number}", self.scopes[-1])

    def label(self, name: str) -> str:
        self.body.labels[identifier(name)] += 1
        return f"${name}_{self.body.labels[name]}"

    def write(self, text: str) -> None:
        self.body.lines.append(Line("    " * len(self.scopes) + text, *self._sites.here()))

    def _hoisted(self, hoist: Hoist, opcode: str, operands: Sequence[Any], dtype: DType) -> Value:
        key = (opcode, dtype, *(x.name if isinstance(x, Value) else repr(x) for x in operands))
        if key not in hoist.results:
            scopes, self.scopes, self._hoist = self.scopes, hoist.scopes, None
            hoist.results[key] = result = self.asm(opcode, *operands, returns=dtype)
            self.scopes, self._hoist = scopes, hoist
            hoist.registers.add(result.name)
            self.body.lines.insert(hoist.position, self.body.lines.pop())
            hoist.position += 1
        return hoist.results[key]

    def _evaluate(self, size: Expr, dtype: DType) -> Value:
        if size.op == "device":
            raise mistake(f"`{size}` is known only to the launcher; in the kernel, use `b.grid`.")
        if size.op == "arg":
            return self.integers[size.name].to(dtype)
        a, b = (self._evaluate(part, dtype) if isinstance(part, Expr) else part for part in size.operands)
        result: Value = _EXPR_OPERATIONS[size.op](a, b)
        return result

    def _spell(self, operand: Any, opcode: str) -> str:
        if isinstance(operand, Value):  # This is most operands, and `match` is slower to find them.
            self._check_in_scope(operand)
            check_register_type(opcode, operand.dtype)
            return operand.name
        match operand:
            case Pointer():
                offset = f"+{operand.offset}" if operand.offset else ""
                return f"[{self._spell(operand.base, '')}{offset}]"
            case int() if has_one_type(opcode) and instruction_type(opcode) in ("f32", "f64"):
                return spell_number(float(operand), opcode)
            case int() | float():
                return spell_number(operand, opcode)
            case Expr():
                return self._spell(self.value(operand), opcode)
            case list():
                for element in operand:
                    if isinstance(element, Pointer):
                        raise element.not_loaded()
                return "{" + ", ".join(self._spell(element, opcode) for element in operand) + "}"
            case tuple():
                return "[" + ", ".join(self._spell(element, "") for element in operand) + "]"
            case str() if re.fullmatch(r"[\w%$.]+", operand, re.ASCII):
                return operand
        raise mistake(f"{operand!r} cannot be an operand of `{opcode}`.")

    def _check_in_scope(self, value: Value) -> None:
        if value.code is not self:
            raise mistake("this register belongs to another kernel's builder.")
        if value.scope is None:
            self.body.named.setdefault(value.name, value)
        elif value.scope not in self.scopes:
            raise mistake(
                f"this value was made inside the {value.scope.kind} at {value.scope.origin}, which has "
                "ended. To carry a value out, make a `b.var` before it and assign with `+=` or `.set`."
            )


def _number(number: object, dtype: DType) -> int | float:
    if isinstance(number, Pointer):
        raise number.not_loaded()
    if not isinstance(number, int | float | np.integer | np.floating):
        raise mistake(f"{number!r} is neither a register nor a number.")
    if dtype.is_float:
        return float(number)
    if not isinstance(number, int | np.integer):
        raise mistake(f"mixed types: {number} is no {dtype}; convert the register with `.to` first.")
    if not -(1 << dtype.bits - 1) <= number < 1 << dtype.bits:
        raise mistake(f"{number} does not fit in a {dtype}.")
    return int(number)
