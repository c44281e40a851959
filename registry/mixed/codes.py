"""Turning packed weights into operands of a matrix instruction, exactly but for a power of two.

A word holds a few fields for each element of a register. Masking one field out of every element gives a whole
register at once, and the packer has ordered the weights to suit.
"""

from collections.abc import Sequence

import numpy as np

from ptxgen.blocks.vectors import load_floats, narrow
from ptxgen.dtypes import bf16x2, f16, f16x2, f32, s8, u8, u32
from ptxgen.ptx import Pointer, Value, fma, maximum
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import NUMBERS, Number

_F32 = Number(32, "f32", f32, 23)
_LEAST_E8M0 = 0x00400000
"""2 ** -127, which f32 holds as a subnormal."""


class Codes:
    def __init__(self, layer: Layer) -> None:
        x, w = layer.x, layer.w
        self.source = w
        self.operand = w if w.bits == x.bits else NUMBERS["e4m3"] if layer.has_fp8_x else x
        self.fields = x.bits // w.bits
        """How many registers a word makes."""
        placed, half = self._placed_unit(), (1 << w.bits - 1) * layer.stores_unsigned
        self._gain, self._pair = 1.0, f16x2 if x.stored == f16 else bf16x2
        if x.bits == 16:  # as near to 1 as one multiplication gets, which leaves f16 sums room either way
            peak = 2.0 ** (w.bias + 2 if w.mantissa else w.bits - 1)
            self._gain = min(max(1 / (placed * peak), 1), 2.0**x.bias)
        self.unit = placed * self._gain
        """What a weight of 1 comes out as."""
        self._addend = -half * self.unit if x.bits == 16 else 0
        self.excess = 0 if x.bits == 16 else half
        """What every weight comes out too large by, since FP8 has no arithmetic to take it off."""

    def _placed_unit(self) -> float:
        """An integer in a float's lowest bits counts in subnormals; a float only changes its bias."""
        source, operand = self.source, self.operand
        if not operand.mantissa:
            return 2.0 ** (operand.bits - source.bits)
        return 2.0 ** ((source.bias if source.mantissa else 1 - operand.mantissa) - operand.bias)

    @property
    def ones(self) -> int:
        """A register of integer weights that are all 1."""
        if self.operand.bits == 4:
            return _in_each(1, self.operand)
        return int(np.full(32 // self.operand.bits, self.unit, self.operand.stored.numpy).view(np.uint32)[0])

    def decode(self, word: Value, field: int, addend: Value | float | None = None) -> Value:
        source, operand, at = self.source, self.operand, field * self.source.bits
        if self.fields == 1:
            return word
        gain = self._gain
        if source.mantissa:
            placed = _widen_floats(word, at, source, operand)
        elif operand.bits == 16:  # it counts in subnormals anywhere in the low byte, which spares a shift
            placed, gain = _move(word, at, source.bits, at % 8, operand), gain / 2 ** (at % 8)
        else:
            placed = _move(
                word, at, source.bits, 0 if operand.mantissa else operand.bits - source.bits, operand
            )
        if self._gain == 1:
            return placed
        addend = self._addend if addend is None else addend
        return fma(placed.view(self._pair), gain, addend).view(u32)

    def fragment(self, words: Sequence[Value], index: int, addends: Sequence[Value | float]) -> list[Value]:
        """The 16-row operand of the `index`th instruction along k.

        `words` has the upper row's and the lower row's for each 16 bytes, and `addends` one for each row.
        """
        places = [divmod(2 * index + chunk, self.fields) for chunk in (0, 1)]
        return [self.decode(words[2 * word + i], field, addends[i]) for word, field in places for i in (0, 1)]

    def addend(self, zero: Value | None) -> Value | float:
        """For `decode` to take an integer zero point off 16-bit weights, which it does exactly."""
        if zero is None:
            return self._addend
        return narrow([fma(zero, -self.unit, self._addend)] * 2, self.operand.stored)[0].view(self._pair)


def load_scales(pointer: Pointer, count: int, stored_as: str) -> list[Value]:
    """Neighbouring scales or zero points, as f32."""
    if pointer.dtype.bits > 8:
        return load_floats(pointer, count)
    stored = pointer.cast(s8 if pointer.dtype == s8 else u8).load_vector(count)
    if stored_as == "e8m0":
        return [maximum(byte << _F32.mantissa, _LEAST_E8M0).view(f32) for byte in stored]
    if stored_as == "e4m3":
        fp8 = NUMBERS["e4m3"]
        return [
            _widen_floats(byte, 0, fp8, _F32).view(f32) * 2.0 ** (_F32.bias - fp8.bias) for byte in stored
        ]
    return [byte.to(f32) for byte in stored]


def _widen_floats(word: Value, at: int, source: Number, wider: Number) -> Value:
    """The float at bit `at` of each element, with its sign and mantissa where `wider` has them."""
    size = source.bits - 1
    sign = _move(word, at + size, 1, wider.bits - 1, wider)
    return sign | _move(word, at, size, wider.mantissa - source.mantissa, wider)


def _move(word: Value, at: int, size: int, to: int, element: Number) -> Value:
    """Keep `size` bits of each element, and move them from bit `at` to bit `to`."""
    return (word << to - at if to > at else word >> at - to) & _in_each((1 << size) - 1 << to, element)


def _in_each(bits: int, element: Number) -> int:
    return sum(bits << at for at in range(0, 32, element.bits))
