"""Typed registers. Each operator emits one instruction, with its rounding spelt out."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self, TypeAlias, Union, get_args

from ptxgen.dtypes import DType, bf16, f32, pred, u32
from ptxgen.expr import Expr
from ptxgen.ptx.operands import check_magnitude
from ptxgen.ptx.origin import mistake
from ptxgen.ptx.residue import Residue

if TYPE_CHECKING:
    from ptxgen.ptx.code import Code

Operand: TypeAlias = Union["Value", Expr, int, float]
"""A register, a run-time size or a Python number."""
Rounding: TypeAlias = Literal["rn", "rz", "rm", "rp"]

_RESIDUES: dict[str, Callable[[Residue, Residue], Residue]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
}
_UNKNOWN = Residue()
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0}


@dataclass(eq=False)
class Scope:
    """A loop, a branch or a whole entry. Values made inside one cannot be used after it."""

    kind: str
    origin: str = "its `b.launch`"


def residue_of(operand: Value | int | float) -> Residue:
    if isinstance(operand, Value):
        return operand.residue
    return Residue.of(operand) if isinstance(operand, int) else _UNKNOWN


def select_opcode(dtype: DType) -> str:
    if dtype == pred:
        raise mistake("PTX cannot select a predicate; combine them with `&`, `|` and `~`.")
    return f"selp.{dtype}" if dtype.name in ("f32", "f64") else f"selp.b{dtype.bits}"


class Value:
    """A typed register that is written once. `Var` is the kind that can be assigned again.

    Each operator emits one instruction, and takes a register of the same type, a size or a Python number.

    | operators | on |
    |---|---|
    | `+ - *`, unary `-`, `abs` | numbers. Floats round to nearest even, and are never fused |
    | `/` | f32 and f64, correctly rounded |
    | `// % << >>` | integers. Signed division rounds towards zero, as in C |
    | `& ^ ~` and bitwise or | integers and predicates |
    | `< <= > >= == !=` | numbers, giving a predicate |
    """

    __array_ufunc__ = None  # This makes `numpy_scalar * value` call our `__rmul__`.

    def __init__(
        self,
        code: Code,
        dtype: DType,
        name: str,
        scope: Scope | None,
        residue: Residue | None = None,
        loaded_by: tuple[str, ...] = (),
    ) -> None:
        self.code = code
        self.dtype = dtype
        """The register's type."""
        self.name = name
        self.scope = scope
        """None for a register that `loaded_by` fills on entry, which is usable everywhere."""
        self.residue = residue or _UNKNOWN
        self.loaded_by = loaded_by

    def view(self, dtype: DType) -> Value:
        """The same bits as another type. It emits nothing."""
        if dtype.bits != self.dtype.bits:
            raise mistake(
                f"a {self.dtype} cannot be viewed as a {dtype}, which has another width; use `.to`."
            )
        return Value(self.code, dtype, self.name, self.scope, self.residue, self.loaded_by)

    def known(self, residue: Residue) -> Value:
        return Value(self.code, self.dtype, self.name, self.scope, residue, self.loaded_by)

    def multiple_of(self, factor: int) -> Value:
        """The same register, with the author's promise that it is a multiple of `factor`."""
        return self.known(Residue.multiple_of(factor))

    def to(self, dtype: DType, rounding: Rounding = "rn") -> Value:
        """Convert. Floats round to nearest even, to integers too.

        `rounding` may instead be "rz", "rm" or "rp": towards zero, down or up.
        """
        source = self.dtype
        if dtype == source:
            return self
        if rounding not in get_args(Rounding):
            raise mistake(f"a rounding is one of {', '.join(get_args(Rounding))}, not {rounding!r}.")
        if dtype == pred:
            raise mistake("a number becomes a predicate by a comparison, such as `!= 0`.")
        if source == pred:
            one, zero = self.code.operand(1, dtype), self.code.operand(0, dtype)
            return self.code.asm(select_opcode(dtype), one, zero, self, returns=dtype)
        if source.is_integer and dtype.is_integer:
            if dtype.bits == source.bits:
                return self.view(dtype)
            return self.code.asm(f"cvt.{dtype}.{source}", self, returns=dtype).known(self.residue)
        if bf16 in (source, dtype):
            return self._convert_bf16(dtype, rounding)
        widens = source.is_float and dtype.is_float and dtype.bits > source.bits
        mode = "" if widens else f".{rounding}i" if dtype.is_integer else f".{rounding}"
        return self.code.asm(f"cvt{mode}.{dtype}.{source}", self, returns=dtype)

    def _convert_bf16(self, dtype: DType, rounding: Rounding) -> Value:
        """Convert to or from bf16 by way of f32, of which a bf16 is the upper half."""
        code = self.code
        if self.dtype == bf16:
            return (code.asm("cvt.u32.u16", self, returns=u32) << 16).view(f32).to(dtype, rounding)
        wide = self.to(f32, rounding)
        if code.supports("cvt.rn.bf16.f32") or rounding != "rn":
            return code.asm(f"cvt.{rounding}.bf16.f32", wide, returns=bf16)
        bits = wide.view(u32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return code.asm(
            "cvt.u16.u32", code.asm("selp.u32", 0x7FFF, nearest_even, wide != wide, returns=u32), returns=bf16
        )

    def _opcode(self, mnemonic: str) -> str:
        dtype = self.dtype
        if mnemonic in ("and", "or", "xor", "not", "shl"):
            if dtype.is_float:
                raise mistake(
                    f"`{mnemonic}` works on bits, not on a {dtype}; use `.view(u{dtype.bits})` first."
                )
            return f"{mnemonic}.pred" if dtype == pred else f"{mnemonic}.b{dtype.bits}"
        if dtype == pred:
            raise mistake("a predicate has no arithmetic; use `&`, `|`, `~`, `select` or `.to`.")
        if mnemonic == "div" and dtype.is_float and dtype.lane_bits < 32:
            raise mistake(f"PTX has no division of {dtype}; convert with `.to(f32)` first.")
        if dtype.is_float and mnemonic in ("add", "sub", "mul", "div"):
            return f"{mnemonic}.rn.{dtype}"
        return f"mul.lo.{dtype}" if mnemonic == "mul" else f"{mnemonic}.{dtype}"

    def _binary(self, mnemonic: str, other: Operand, reflected: bool = False) -> Value:
        second = self.code.operand(other, self.dtype)
        changes_nothing = isinstance(second, int) and _IDENTITIES.get(mnemonic) == second and not reflected
        if changes_nothing and not isinstance(self, Var):
            return self
        a, b = (second, self) if reflected else (self, second)
        result = self.code.asm(self._opcode(mnemonic), a, b, returns=self.dtype)
        if self.dtype.is_integer and mnemonic in _RESIDUES:
            return result.known(_RESIDUES[mnemonic](residue_of(a), residue_of(b)))
        return result

    def _compare(self, relation: str, other: Operand) -> Value:
        if relation not in ("eq", "ne"):
            check_magnitude(other, self.dtype)
        second = self.code.operand(other, self.dtype)
        return self.code.asm(self._opcode(f"setp.{relation}"), self, second, returns=pred)

    def _shift(self, mnemonic: str, amount: Operand) -> Value:
        self._expect_integer(mnemonic)
        if isinstance(amount, int) and amount == 0 and not isinstance(self, Var):
            return self
        return self.code.asm(self._opcode(mnemonic), self, self.code.operand(amount, u32), returns=self.dtype)

    def _expect_integer(self, what: str) -> None:
        if not self.dtype.is_integer:
            raise mistake(f"`{what}` needs an integer, not a {self.dtype}.")

    def _check_divisor(self, what: str, divisor: Operand) -> None:
        self._expect_integer(what)
        if isinstance(divisor, int) and divisor == 0:
            raise mistake(f"`{what}` divides by zero.")
        check_magnitude(divisor, self.dtype)

    def _divides_by_shifting(self, number: Operand) -> bool:
        return self.dtype.kind == "unsigned" and isinstance(number, int) and number.bit_count() == 1

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", other)

    def __rsub__(self, other: Operand) -> Value:
        return self._binary("sub", other, reflected=True)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        if not self.dtype.is_float:
            raise mistake(f"`/` needs floats; use `//` on a {self.dtype}.")
        return self._binary("div", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.code.value(other, self.dtype) / self

    def __floordiv__(self, other: Operand) -> Value:
        """Signed integers round towards zero, as in PTX and C."""
        self._check_divisor("//", other)
        if isinstance(other, int) and self._divides_by_shifting(other):
            return self >> other.bit_length() - 1
        return self._binary("div", other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return self.code.value(other, self.dtype) // self

    def __mod__(self, other: Operand) -> Value:
        self._check_divisor("%", other)
        if isinstance(other, int) and self._divides_by_shifting(other):
            return self & other - 1
        return self._binary("rem", other)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, amount: Operand) -> Value:
        factor = Residue.of(1 << amount) if isinstance(amount, int) else _UNKNOWN
        return self._shift("shl", amount).known(self.residue * factor)

    def __rlshift__(self, other: Operand) -> Value:
        return self.code.value(other, self.dtype) << self

    def __rshift__(self, amount: Operand) -> Value:
        return self._shift("shr", amount)

    def __rrshift__(self, other: Operand) -> Value:
        return self.code.value(other, self.dtype) >> self

    def __neg__(self) -> Value:
        if self.dtype.kind == "unsigned":
            return 0 - self
        return self.code.asm(self._opcode("neg"), self, returns=self.dtype)

    def __abs__(self) -> Value:
        if self.dtype.kind == "unsigned":
            raise mistake(
                f"a {self.dtype} is never negative; `.view(s{self.dtype.bits})` a difference first."
            )
        return self.code.asm(self._opcode("abs"), self, returns=self.dtype)

    def __invert__(self) -> Value:
        return self.code.asm(self._opcode("not"), self, returns=self.dtype)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("ge", other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("eq", other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("neu" if self.dtype.is_float else "ne", other)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__
    __hash__ = object.__hash__

    def _update(self, mnemonic: str, other: Operand) -> Value:
        """Augmented assignment makes a new register, which the loop's next iteration would never see."""
        scopes = self.code.scopes
        entered_since = scopes[scopes.index(self.scope) + 1 :] if self.scope in scopes else scopes
        if any(scope.kind == "loop" for scope in entered_since):
            raise mistake(
                "this value was made before the loop, so updating it here has no effect; use `b.var`."
            )
        return self._binary(mnemonic, other)

    def __iadd__(self, other: Operand) -> Value:
        return self._update("add", other)

    def __isub__(self, other: Operand) -> Value:
        return self._update("sub", other)

    def __imul__(self, other: Operand) -> Value:
        return self._update("mul", other)

    def __iand__(self, other: Operand) -> Value:
        return self._update("and", other)

    def __ior__(self, other: Operand) -> Value:
        return self._update("or", other)

    def __ixor__(self, other: Operand) -> Value:
        return self._update("xor", other)

    def __bool__(self) -> bool:
        raise mistake("a register has no truth value in Python; use `b.when`, `select`, `&`, `|` or `~`.")

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}"


class Var(Value):
    """A register that `+=`, `-=`, `*=`, `&=`, `|=`, `^=` and `set` change in place."""

    def set(self, source: Operand, where: Value | None = None) -> None:
        """Assign, in the threads where `where` holds or in all."""
        self.code.move(self, source, where)

    def copy(self) -> Value:
        """The present value, which later assignments leave alone."""
        result = self.code.fresh(self.dtype)
        self.code.move(result, self)
        return result

    def _assign(self, mnemonic: str, other: Operand) -> Self:
        self.code.asm(self._opcode(mnemonic), self, self, self.code.operand(other, self.dtype))
        return self

    def __iadd__(self, other: Operand) -> Self:
        return self._assign("add", other)

    def __isub__(self, other: Operand) -> Self:
        return self._assign("sub", other)

    def __imul__(self, other: Operand) -> Self:
        return self._assign("mul", other)

    def __iand__(self, other: Operand) -> Self:
        return self._assign("and", other)

    def __ior__(self, other: Operand) -> Self:
        return self._assign("or", other)

    def __ixor__(self, other: Operand) -> Self:
        return self._assign("xor", other)
