"""The types of registers and array elements, with their PTX and numpy names."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxgen.utils.names import look_up

Array: TypeAlias = NDArray[Any]


def numpy_type(name: str) -> np.dtype[Any]:
    """The type of this name in numpy or, for the narrow floats that numpy lacks, in ml_dtypes."""
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # This takes longer than emitting and simulating a small kernel, so it waits till now.

    scalar: type[Any] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


@dataclass(frozen=True, repr=False)
class DType:
    name: str
    """The type's name as PTX spells it."""
    bits: int
    kind: Literal["unsigned", "signed", "float", "predicate"]
    numpy_name: str
    lanes: int = 1
    """Two for the packed types, whose `numpy` is that of one lane."""

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_type(self.numpy_name)

    @property
    def lane_bits(self) -> int:
        return self.bits // self.lanes

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_integer(self) -> bool:
        return self.kind in ("unsigned", "signed")

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    def __repr__(self) -> str:
        return self.name


pred = DType("pred", 1, "predicate", "bool")
u8 = DType("u8", 8, "unsigned", "uint8")
u16 = DType("u16", 16, "unsigned", "uint16")
u32 = DType("u32", 32, "unsigned", "uint32")
u64 = DType("u64", 64, "unsigned", "uint64")
s8 = DType("s8", 8, "signed", "int8")
s16 = DType("s16", 16, "signed", "int16")
s32 = DType("s32", 32, "signed", "int32")
s64 = DType("s64", 64, "signed", "int64")
e4m3 = DType("e4m3", 8, "float", "float8_e4m3fn")
e5m2 = DType("e5m2", 8, "float", "float8_e5m2")
f16 = DType("f16", 16, "float", "float16")
bf16 = DType("bf16", 16, "float", "bfloat16")
f32 = DType("f32", 32, "float", "float32")
f64 = DType("f64", 64, "float", "float64")
f16x2 = DType("f16x2", 32, "float", f16.numpy_name, lanes=2)
bf16x2 = DType("bf16x2", 32, "float", bf16.numpy_name, lanes=2)

ELEMENT_TYPES = {
    dtype.name: dtype for dtype in (u8, u16, u32, u64, s8, s16, s32, s64, e4m3, e5m2, f16, bf16, f32, f64)
}

_ALIASES = {
    **{dtype.numpy_name: dtype for dtype in ELEMENT_TYPES.values()},
    "i8": s8,
    "i16": s16,
    "i32": s32,
    "i64": s64,
    "fp16": f16,
    "half": f16,
    "fp32": f32,
    "float": f32,
}


def parse_dtype(spelling: object) -> DType:
    """The type that a PTX name, a numpy type or a torch type stands for."""
    if isinstance(spelling, DType):
        return spelling
    name = spelling.__name__ if isinstance(spelling, type) else str(spelling).removeprefix("torch.")
    return _ALIASES.get(name.lower()) or look_up("dtype", name, ELEMENT_TYPES)
