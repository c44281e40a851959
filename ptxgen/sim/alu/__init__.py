"""What the instructions that touch only registers compute, as numpy functions over raw bits."""

from functools import cache

from ptxgen.sim.alu import bitwise, compare, convert, floating, integer, matrix, warp
from ptxgen.sim.alu.form import BITS, Form, Operation
from ptxgen.sim.alu.rounding import FORMATS

__all__ = ["BITS", "Operation", "find"]

_DECODERS = {
    **floating.DECODERS,
    **integer.DECODERS,
    **bitwise.DECODERS,
    **compare.DECODERS,
    **convert.DECODERS,
    **warp.DECODERS,
    **matrix.DECODERS,
}


@cache
def find(opcode: str, inputs: int = 0) -> Operation | None:
    """The operation for a full opcode such as "fma.rn.f32", or None if it is not a register-only one.

    `inputs` tells forms with one opcode apart, such as `max.f32` of two and of three.
    Raises `SimulatorError` for a type or a modifier that is not modelled.
    """
    form = Form(opcode, inputs)
    decode = _DECODERS.get(form.mnemonic)
    if form.mentions(FORMATS):  # add, mul, min and others exist for both integers and floats
        decode = floating.DECODERS.get(form.mnemonic, decode)
    if decode is None:
        return None
    operation = decode(form)
    form.finish()
    return operation
