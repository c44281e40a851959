"""The PTX builder: one typed way to write an instruction, with Python as the macro language."""

from ptxgen.ptx.builder import Builder
from ptxgen.ptx.functions import (
    exp,
    exp2,
    fma,
    log,
    log2,
    maximum,
    minimum,
    pack,
    permute_bytes,
    reciprocal,
    rsqrt,
    select,
    shuffle,
    shuffle_xor,
    sigmoid,
    sqrt,
    tanh,
    unpack,
)
from ptxgen.ptx.pointers import Index, Pointer
from ptxgen.ptx.values import Operand, Value, Var

__all__ = [
    "Builder",
    "Index",
    "Operand",
    "Pointer",
    "Value",
    "Var",
    "exp",
    "exp2",
    "fma",
    "log",
    "log2",
    "maximum",
    "minimum",
    "pack",
    "permute_bytes",
    "reciprocal",
    "rsqrt",
    "select",
    "shuffle",
    "shuffle_xor",
    "sigmoid",
    "sqrt",
    "tanh",
    "unpack",
]
