"""What `atom` and `red` leave in memory."""

from functools import cache
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import SimulatorError
from ptxgen.sim.alu import find
from ptxgen.sim.alu.floating import FLOATS, HALVES
from ptxgen.sim.alu.form import UNTYPED, Function

_INTEGERS = ("u32", "s32", "u64", "s64")
_TYPES = {
    "add": _INTEGERS + FLOATS,
    **dict.fromkeys(("min", "max"), _INTEGERS + HALVES),
    **dict.fromkeys(("and", "or", "xor", "exch"), ("b32", "b64")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    "cas": UNTYPED,
}
_ONLY_ATOMIC: dict[str, Function] = {
    "exch": lambda old, new: np.broadcast_arrays(old, new)[1].copy(),
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@cache
def _function(op: str, type: str, shared: bool) -> Function:
    if type not in _TYPES.get(op, ()):
        raise SimulatorError(f"cannot simulate an atomic .{op} of .{type}")
    flushes = (op, type) == ("add", "f32") and not shared
    operation = find(f"{op}.ftz.{type}" if flushes else f"{op}.{type}")
    return _ONLY_ATOMIC[op] if operation is None else lambda *operands: operation.run(*operands)[0]


def combine(op: str, type: str, old: Array, *operands: Array, shared: bool = False) -> Any:
    """The bits that replace `old`. An f32 sum flushes subnormals, except in `shared` memory."""
    return _function(op, type, shared)(old, *operands)
