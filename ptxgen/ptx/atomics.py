"""Atomic read-modify-write operations on an element of global or shared memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from ptxgen.dtypes import DType, f32, s32, u32
from ptxgen.ptx.origin import mistake
from ptxgen.ptx.values import Operand, Value

if TYPE_CHECKING:
    from ptxgen.ptx.pointers import Pointer

Operation: TypeAlias = Literal["add", "min", "max", "and", "or", "xor", "exchange"]
Order: TypeAlias = Literal["relaxed", "acquire", "release", "acq_rel"]

_INTEGERS = ("u32", "s32", "u64", "s64")
_TYPES = {
    "add": (*_INTEGERS, "f16", "bf16", "f16x2", "bf16x2", "f32", "f64"),
    **dict.fromkeys(("min", "max"), (*_INTEGERS, "f32")),
    **dict.fromkeys(("and", "or", "xor"), _INTEGERS),
    **dict.fromkeys(("exchange", "cas"), (*_INTEGERS, "f32", "f64")),
}


def update(pointer: Pointer, operation: str, value: Operand, where: Value | None, order: Order) -> Value:
    if operation not in get_args(Operation):
        raise mistake(f"an atomic operation is one of {', '.join(get_args(Operation))}, not {operation!r}.")
    code, dtype = pointer.base.code, pointer.dtype
    prefix = _checked_prefix(pointer, operation, order)
    operand, old = code.value(value, dtype), _result(pointer, where)
    if dtype != f32 or operation not in ("min", "max"):
        code.asm(f"{prefix}.{_suffix(operation, dtype)}", old, pointer, operand, where=where)
        return old
    # PTX has no such atomic on floats. But positive floats are ordered as their bits are when signed, and
    # negative ones in the reverse order of their bits when unsigned.
    is_negative, reverse = operand.view(s32) < 0, "min" if operation == "max" else "max"
    for name, kind, applies in (operation, s32, ~is_negative), (reverse, u32, is_negative):
        guard = applies if where is None else applies & where
        code.asm(f"{prefix}.{name}.{kind}", old.view(kind), pointer, operand.view(kind), where=guard)
    return old


def compare_and_swap(
    pointer: Pointer, expected: Operand, desired: Operand, where: Value | None, order: Order
) -> Value:
    code, dtype = pointer.base.code, pointer.dtype
    prefix = _checked_prefix(pointer, "cas", order)
    operands, old = [code.value(each, dtype) for each in (expected, desired)], _result(pointer, where)
    code.asm(f"{prefix}.cas.b{dtype.bits}", old, pointer, *operands, where=where)
    return old


def _checked_prefix(pointer: Pointer, operation: str, order: Order) -> str:
    if order not in get_args(Order):
        raise mistake(f"a memory order is one of {', '.join(get_args(Order))}, not {order!r}.")
    if pointer.dtype.name not in _TYPES[operation]:
        raise mistake(f"an atomic {operation} works on {', '.join(_TYPES[operation])}, not {pointer.dtype}.")
    return f"atom.{order}.{'gpu' if pointer.space == 'global' else 'cta'}.{pointer.space}"


def _suffix(operation: str, dtype: DType) -> str:
    if operation == "add" and dtype.is_integer:
        return f"add.u{dtype.bits}"
    if operation == "add":
        return f"add.noftz.{dtype}" if dtype.lane_bits == 16 else f"add.{dtype}"
    if operation in ("min", "max"):
        return f"{operation}.{dtype}"
    return f"{'exch' if operation == 'exchange' else operation}.b{dtype.bits}"


def _result(pointer: Pointer, where: Value | None) -> Value:
    code = pointer.base.code
    return code.fresh(pointer.dtype) if where is None else code.value(0, pointer.dtype)
