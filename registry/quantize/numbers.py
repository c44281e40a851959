"""The number types of weights, activations, scales and zero points."""

import math
from typing import NamedTuple

from ptxgen.dtypes import DType, bf16, e4m3, e5m2, f16, f32, s8, u8


class Number(NamedTuple):
    """A type of weights or activations."""

    bits: int
    operand: str
    """The type's name as `mma` spells it."""
    stored: DType
    """The element type of a buffer that holds such numbers."""
    mantissa: int = 0
    """The bits of the mantissa. An integer has none."""
    scales: str = "f32"
    """How the scales of such activations are stored."""
    block: int = 0
    """For a block-scaled format, how many values share a scale."""

    @property
    def run(self) -> int:
        """The min values that fill a multiple of 16 bytes. Weights are packed in runs of this length."""
        return math.lcm(self.bits, 128) // self.bits

    @property
    def bias(self) -> int:
        """The bias of a float's exponent."""
        return (1 << self.bits - self.mantissa - 2) - 1


INTEGERS = {f"int{bits}": Number(bits, f"s{bits}", s8 if bits == 8 else u8) for bits in range(1, 9)}
BLOCK_SCALED = {
    "mxfp8": Number(8, "e4m3", e4m3, 3, "e8m0", 32),
    "mxfp4": Number(4, "e2m1", u8, 1, "e8m0", 32),
    "nvfp4": Number(4, "e2m1", u8, 1, "e4m3", 16),
}
NUMBERS = {
    "f16": Number(16, "f16", f16, 10),
    "bf16": Number(16, "bf16", bf16, 7),
    "e4m3": Number(8, "e4m3", e4m3, 3),
    "e5m2": Number(8, "e5m2", e5m2, 2),
    "e2m1": Number(4, "e2m1", u8, 1),
    **INTEGERS,
    **BLOCK_SCALED,
}
FLOATS = {"f32": f32, "f16": f16, "bf16": bf16}
SCALE_TYPES = {**FLOATS, "e4m3": e4m3, "e8m0": u8, "uint8": u8}
ZERO_TYPES = {"int8": s8, **FLOATS}
LARGEST = {"f16": 65504, "e4m3": 448, "e5m2": 57344, "e2m1": 6, "uint8": 255}
LARGEST |= {name: (1 << number.bits - 1) - 1 for name, number in INTEGERS.items()}
"""The largest finite value of each type."""
F32_EXPONENT = 0x7F800000
"""The mask of an f32's exponent bits."""
