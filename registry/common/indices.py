"""Arrays of int32 or int64 indices, which kernels read alike."""

from ptxgen.dtypes import s32
from ptxgen.ptx import Pointer, Value


def load_index(pointer: Pointer, where: Value | None = None, otherwise: int = 0) -> Value:
    """As an s32, saturated."""
    index = pointer.load(where, otherwise)
    return index if index.dtype == s32 else index.code.asm("cvt.sat.s32.s64", index, returns=s32)
