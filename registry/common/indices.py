"""Arrays of int32 or int64 indices, which kernels read alike."""

from ptxgen.dtypes import s32
from ptxgen.ptx import Pointer, Value


def load_index(pointer: Pointer, where: Value | None = None, otherwise: int = 0) -> Value:
    """Load an index as an s32. An int64 saturates, so that one out of range stays out of range."""
    index = pointer.load(where, otherwise)
    return index if index.dtype == s32 else index.code.asm("cvt.sat.s32.s64", index, returns=s32)
