"""Emitting lowered steps for the neighbouring columns that one thread holds."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ptxgen.dtypes import f32, pred
from ptxgen.epilogue.elements import rounded
from ptxgen.epilogue.terms import CONDITIONS, HALVES, Term
from ptxgen.ptx import Value, select
from ptxgen.ptx.code import Code

Number: TypeAlias = Value | float

_OPCODES = {
    **{op: f"{op}.rn.f32" for op in ("add", "sub", "mul", "fma")},
    **{op: f"setp.{op}.f32" for op in ("lt", "le", "gt", "ge", "eq")},
    **{op: f"{op}.pred" for op in ("and", "or", "not")},
    "ne": "setp.neu.f32",
    "neg": "neg.f32",
    "abs": "abs.f32",
    "div": "div.full.f32",
    "sqrt": "sqrt.approx.f32",
    "rsqrt": "rsqrt.approx.f32",
    "exp2": "ex2.approx.ftz.f32",
    "log2": "lg2.approx.f32",
    "rcp": "rcp.approx.ftz.f32",
    "quick_tanh": "tanh.approx.f32",
}


def extreme(code: Code, mnemonic: str, a: Number, b: Number) -> Value:
    """`min` or `max` as numpy and torch have them: NaN if either operand is."""
    if code.supports(f"{mnemonic}.NaN.f32"):
        return code.asm(f"{mnemonic}.NaN.f32", a, b, returns=f32)
    either_is_nan = code.asm("setp.nan.f32", a, b, returns=pred)
    return select(either_is_nan, math.nan, code.asm(f"{mnemonic}.f32", a, b, returns=f32))


def compute(
    code: Code, steps: Sequence[Term], read: Callable[[Term], Sequence[Value]]
) -> dict[Term, Sequence[Number]]:
    """Each step's value in each column, or its one value if it is the same in all."""
    values: dict[Term, Sequence[Number]] = {}
    for step in steps:
        operands = [values[operand] for operand in step.operands]
        if step.op == "constant":
            values[step] = [step.detail]
        elif not operands:
            values[step] = read(step)
        elif step.op in HALVES:
            values[step] = operands[0][HALVES.index(step.op) :: 2] or operands[0]
        else:
            columns = range(max(map(len, operands)))
            values[step] = [_emit(code, step, [each[i % len(each)] for each in operands]) for i in columns]
    return values


def _emit(code: Code, step: Term, operands: list[Number]) -> Value:
    if not any(isinstance(operand, Value) for operand in operands):
        operands[0] = code.value(operands[0], f32)
    if step.op == "cast":
        return rounded(code.value(operands[0], f32), step.detail)
    if step.op == "select":
        return code.asm("selp.f32", *operands[1:], operands[0], returns=f32)
    if step.op in ("minimum", "maximum"):
        return extreme(code, step.op[:3], *operands)
    return code.asm(_OPCODES[step.op], *operands, returns=pred if step.op in CONDITIONS else f32)
