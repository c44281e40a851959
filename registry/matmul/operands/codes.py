"""A `Layer`'s weights: integers of 1 to 8 bits, FP4 or FP8, with scales and zero points in other tensors.

Codes are widened to the activations' width, exactly but for a power of two, and scaled after the MMA or,
with `scale_first`, before it. Masking one field out of every element of a word gives a whole register at
once; the packer orders the weights to suit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ptxgen.blocks.register_tile import RowValues
from ptxgen.blocks.vectors import narrow
from ptxgen.dtypes import Array, bf16, bf16x2, f16, f16x2, f32, s8, s32, u8, u32
from ptxgen.errors import UsageError
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Pointer, Value, fma, maximum, permute_bytes
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.operands.base import Factors, Rules
from ptxgen.registry.matmul.operands.packed import PackedRows, TableType, Unpacking
from ptxgen.registry.quantize import reference
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import NUMBERS, SCALE_TYPES, ZERO_TYPES, Number
from ptxgen.registry.quantize.packing import pack

_F32 = Number(32, "f32", f32, 23)
_SCALE_GAIN = 110
_MIN_E8M0 = 0x00400000
"""2 ** -127, which f32 holds as a subnormal."""


@dataclass(frozen=True)
class ScaledCodes(PackedRows):
    layer: Layer
    """The layer, reduced to one matrix with no bias."""
    scale_first: bool = False

    @staticmethod
    def of(layer: Layer, scale_first: bool = False) -> "ScaledCodes":
        if layer.x.block:
            raise UsageError(f"{layer.activations} activations are only for MixedGemm and `ops.linear`.")
        return ScaledCodes(layer.n, layer.k, replace(layer, experts=0, bias=False), scale_first)

    @property
    def bits(self) -> int:
        return self.layer.w.bits

    @property
    def mma_bits(self) -> int:
        return self.layer.x.bits

    @property
    def mma_type(self) -> str:
        return self._widening.operand.operand

    @property
    def group(self) -> int:
        return self.layer.group

    @cached_property
    def tables(self) -> Mapping[str, TableType]:
        kinds = {"scales": (SCALE_TYPES, self.layer.scales), "zeros": (ZERO_TYPES, self.layer.zeros)}
        return {
            name: TableType(
                types[kind], partial(_load_entry, kind=kind, flushes=self._widening.moves_exponents)
            )
            for name, (types, kind) in kinds.items()
            if kind != "none"
        }

    @property
    def names(self) -> Sequence[str]:
        return [*super().names, *["tensor_scale"] * self.layer.tensor_scale]

    @property
    def has_shifts(self) -> bool:
        return self.layer.zeros != "none" and not (self._subtracts_zeros or self.scale_first)

    @property
    def promotion_group(self) -> int:
        return 0 if self.scale_first else self.group

    @property
    def rounds(self) -> bool:
        """Scaling first rounds, except where a float code times an FP8 scale or a power of two is exact."""
        layer = self.layer
        is_exact = layer.scales == "e8m0" or (layer.weights, layer.scales) == ("e2m1", "e4m3")
        return self.scale_first and not (is_exact and layer.zeros == "none")

    @property
    def decode_cycles(self) -> float:
        of_integers = 320 if self.mma_bits == 16 else 460
        if self._widening.moves_exponents:
            return 460
        widening = 255 if self.fields == 1 else 500 if self.layer.w.mantissa else of_integers
        return widening + (10 if self.scale_first else 50) * max(256 // (self.group or 256) - 2, 0)

    @property
    def uniform_rows(self) -> int:
        return self.layer.block

    @property
    def has_zero_points(self) -> bool:
        return self.layer.shifts_weights

    @property
    def _subtracts_zeros(self) -> bool:
        """Integer zero points come off 16-bit weights exactly, and for free, as they are decoded."""
        return self.layer.zeros == "int8" and self.mma_bits == 16

    @cached_property
    def _widening(self) -> "_Widening":
        return _Widening(self.layer, self.scale_first)

    def declare(self, b: Builder, matrices: Sequence[Size], read_early: bool) -> dict[str, Pointer]:
        buffers = super().declare(b, matrices, read_early)
        if self.layer.tensor_scale:
            buffers["tensor_scale"] = b.input(self.side.named("tensor_scale"), f32, matrices or (1,))
        return buffers

    def unpack(self, entries: Mapping[str, RowValues], b: Builder, rows: Sequence[int]) -> Unpacking:
        widening, zeros, shifts = self._widening, entries.get("zeros", RowValues()), None
        addends = {row: widening.addend(zeros[row] if self._subtracts_zeros else None) for row in rows}
        if self.scale_first:
            given, left_over = entries["scales"], {} if self._subtracts_zeros else zeros
            scales = {row: widening.gained(scale) for row, scale in given.items()}
            offsets = {row: widening.twice(-zero * given[row]) for row, zero in left_over.items()}

            def register(word: Value, at: int, row: int) -> Value:
                pair = widening.register(word, at, addends[row]).view(scales[row].dtype)
                return fma(pair, scales[row], offsets.get(row, -0.0)).view(u32)

            return Unpacking(register)
        if self.has_shifts:
            unit, base = widening.unit, -widening.excess * widening.unit
            shifts = RowValues({r: fma(zeros[r], -unit, base) for r in rows})
        factors = Factors(entries.get("scales"), shifts)
        return Unpacking(lambda word, at, row: widening.register(word, at, addends[row]), factors)

    def value(self, code: Value, entries: Mapping[str, Value]) -> Value:
        w, half = self.layer.w, 1 << self.bits - 1
        if w.mantissa:
            weight = widen_floats(code, 0, w, _F32).view(f32) * 2.0 ** (_F32.bias - w.bias)
        else:
            weight = ((code if self.layer.stores_unsigned else code ^ half).view(s32) - half).to(f32)
        if "zeros" in entries:
            weight = weight - entries["zeros"]
        return weight * entries["scales"] if "scales" in entries else weight

    def final_scale(self, buffers: Mapping[str, Pointer], on_tensor_cores: bool) -> Value | float:
        unit = self._widening.unit * (self._widening.scale_gain if self.scale_first else 1)
        inverse = 1 / unit if on_tensor_cores else 1.0
        return buffers["tensor_scale"].load() * inverse if self.layer.tensor_scale else inverse

    def dequantize(self, buffers: Mapping[str, Any]) -> Array:
        return reference.dequantize(self.layer, buffers)

    def sample(self, rng: np.random.Generator, matrices: tuple[int, ...]) -> dict[str, Array]:
        layer = replace(self.layer, experts=sum(matrices))
        return pack(layer, **reference.plain_arrays(layer, rng))


@dataclass(frozen=True)
class BlockScaledCodes(ScaledCodes):
    """Weights for block-scaled activations, whose scales the MMA applies: see `mainloops/block_scaled.py`."""

    @staticmethod
    def beside(layer: Layer) -> "BlockScaledCodes":
        return BlockScaledCodes(layer.n, layer.k, replace(layer, experts=0, bias=False))

    @property
    def mma_type(self) -> str:
        return self.layer.w.operand

    @property
    def promotion_group(self) -> int:
        return 0

    def rules(self, c: GemmConfig) -> Rules:
        yield c.tile_k in (128, 256), "tile_k is 128 or 256"

    def final_scale(self, buffers: Mapping[str, Pointer], on_tensor_cores: bool) -> Value | float:
        return super().final_scale(buffers, on_tensor_cores=False)


class _Widening:
    """Turns a word of codes into registers of the MMA's type, exactly but for a power of two."""

    def __init__(self, layer: Layer, scale_first: bool) -> None:
        x, w = layer.x, layer.w
        self.source = w
        self.operand = w if w.bits == x.bits else NUMBERS["e4m3"] if layer.has_fp8_x else x
        placed, half = self._placed_unit(), (1 << w.bits - 1) * layer.stores_unsigned
        self._gain, self._pair = 1.0, f16x2 if x.stored == f16 else bf16x2
        if x.bits == 16:
            # One multiply brings the largest code near 1, which leaves f16 accumulators room either way.
            largest = 1 if scale_first else 2.0 ** (w.bias + 2 if w.mantissa else w.bits - 1)
            self._gain = min(max(1 / (placed * largest), 1), 2.0**x.bias)
        self.scale_gain = 1 / (placed * self._gain)
        """What a scale is multiplied by, if it is applied before the MMA."""
        has_room = layer.scales in ("e4m3", "f16", "uint8") or layer.modest_scales
        if scale_first and w.mantissa and x.stored == bf16 and has_room:
            # These scales leave room in a bf16 for most of the gain, which spares each weight a multiply.
            self._gain, self.scale_gain = 1, 2.0**_SCALE_GAIN
        self.moves_exponents = layer.modest_scales and self.scale_gain == 2.0**_SCALE_GAIN
        self.unit = placed * self._gain
        """The value that a weight of 1 is decoded to. It is a power of two, which is undone after the MMA."""
        self._addend = -half * self.unit if x.bits == 16 else 0
        self.excess = half if x.bits < 16 and layer.zeros != "none" else 0
        """The offset that decoding leaves in every weight. FP8 cannot subtract it, so the shift does."""
        self._to_sign_and_magnitude = x.bits < 16 and half and not self.excess

    def _placed_unit(self) -> float:
        """Give the value of a weight of 1 once its bits are moved into the operand, before any multiply.

        An integer in a float's lowest bits counts in subnormals. A float only changes its exponent's bias.
        """
        source, operand = self.source, self.operand
        if not operand.mantissa:
            return 2.0 ** (operand.bits - source.bits)
        return 2.0 ** ((source.bias if source.mantissa else 1 - operand.mantissa) - operand.bias)

    def register(self, word: Value, at: int, addend: Value | float) -> Value:
        source, operand, gain = self.source, self.operand, self._gain
        if source.bits == operand.bits:
            return word
        if self._to_sign_and_magnitude:
            # An int4 code c stands for c - 8. Below 8 its magnitude is (c ^ 7) + 1, and from 8 on c & 7.
            size = source.bits - 1
            is_negative = _move(~word, at + size, 1, 0, operand)
            return (_move(word, at, size, 0, operand) ^ is_negative * (0x7F + (1 << size))) + is_negative
        if (source.operand, operand.operand) == ("e2m1", "bf16"):
            # One multiplication puts a copy of the code at the sign, and another at the exponent's low bits.
            copies = (word >> at // 8 * 8 & 0x000F000F << at % 8) * (0x1040 >> at % 8)
            placed = copies & 0x81C081C0
        elif source.mantissa:
            placed = widen_floats(word, at, source, operand)
        elif operand.bits == 16:
            # A code counts in subnormals anywhere in the low byte, which spares a shift.
            to = at % 8 if at % 8 + source.bits <= 8 else 0
            placed, gain = _move(word, at, source.bits, to, operand), gain / 2**to
        else:
            to = 0 if operand.mantissa else operand.bits - source.bits
            placed = _move(word, at, source.bits, to, operand)
        return placed if self._gain == 1 else fma(placed.view(self._pair), gain, addend).view(u32)

    def addend(self, zero: Value | None) -> Value | float:
        """Give what `register` adds, to undo the packer's offset and any integer zero point."""
        return self._addend if zero is None else self.twice(fma(zero, -self.unit, self._addend))

    def gained(self, scale: Value) -> Value:
        """Turn a scale into the 16-bit pair applied before the MMA. Modest e8m0 needs only an add."""
        if self.moves_exponents:
            bits = scale.view(u32) + (_SCALE_GAIN << _F32.mantissa)
            return permute_bytes(bits, 0, 0x3232).view(self._pair)
        return self.twice(scale * self.scale_gain)

    def twice(self, value: Value) -> Value:
        return narrow([value] * 2, self.operand.stored)[0].view(self._pair)


def _load_entry(pointer: Pointer, kind: str, flushes: bool) -> Value:
    """Load a scale or a zero point as f32. With `flushes`, 2^-127 may become zero."""
    if pointer.dtype.bits > 8 or pointer.dtype == s8:
        return pointer.load().to(f32)
    if kind == "e4m3":
        # Loaded as a signed byte, its sign is in every high bit, so one shift serves both fields.
        return (pointer.cast(s8).load().view(u32) << 20 & 0x87F00000).view(f32) * 2.0**120
    byte = pointer.cast(u8).load()
    if kind == "e8m0":
        return (byte << _F32.mantissa if flushes else maximum(byte << _F32.mantissa, _MIN_E8M0)).view(f32)
    return byte.to(f32)


def widen_floats(word: Value, at: int, source: Number, wider: Number) -> Value:
    """Widen the float at bit `at` of each element by moving its fields. The exponent keeps its old bias."""
    size = source.bits - 1
    sign = _move(word, at + size, 1, wider.bits - 1, wider)
    return sign | _move(word, at, size, wider.mantissa - source.mantissa, wider)


def _move(word: Value, at: int, size: int, to: int, element: Number) -> Value:
    """Keep `size` bits of each element, and move them from bit `at` to bit `to`."""
    mask = sum((1 << size) - 1 << to + start for start in range(0, 32, element.bits))
    return (word << to - at if to > at else word >> at - to) & mask
