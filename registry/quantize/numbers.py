"""The number types of weights, activations, scales and zero points."""

from typing import NamedTuple

from ptxgen.dtypes import DType, bf16, e4m3, e5m2, f16, f32, s8, u8


class Number(NamedTuple):
    """A type of weights or activations."""

    bits: int
    operand: str
    """The type's name as `mma` spells it."""
    stored: DType
    """The element of a buffer that holds them."""
    mantissa: int = 0
    """The bits of the mantissa. An integer has none."""

    @property
    def bias(self) -> int:
        """The bias of a float's exponent."""
        return (1 << self.bits - self.mantissa - 2) - 1


NUMBERS = {
    "f16": Number(16, "f16", f16, 10),
    "bf16": Number(16, "bf16", bf16, 7),
    "e4m3": Number(8, "e4m3", e4m3, 3),
    "e5m2": Number(8, "e5m2", e5m2, 2),
    "e2m1": Number(4, "e2m1", u8, 1),
    "int8": Number(8, "s8", s8),
    "int4": Number(4, "s4", u8),
}
FLOATS = {"f32": f32, "f16": f16, "bf16": bf16}
SCALE_TYPES = {**FLOATS, "e4m3": e4m3, "e8m0": u8, "uint8": u8}
ZERO_TYPES = {"int8": s8, **FLOATS}
LARGEST = {"f16": 65504, "e4m3": 448, "e5m2": 57344, "e2m1": 6, "int8": 127, "int4": 7, "uint8": 255}
"""The largest finite value of each type."""
