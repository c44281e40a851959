"""The GGUF k-quants, Q2_K to Q6_K: super-blocks of 256 weights, whose groups have quantised scales."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from ptxgen.blocks.vectors import widen
from ptxgen.dtypes import Array, f16, f32, s8, s32
from ptxgen.formats.base import Group, QuantizedFormat
from ptxgen.formats.fetch import bits_at, byte_of, every_byte, fetch_half, fetch_words, merged
from ptxgen.formats.host import (
    extreme,
    join_bits,
    rounded,
    scaled,
    split_bits,
    times,
    two_levels,
    with_minima,
)
from ptxgen.ptx import Pointer, Value, permute_bytes, select

_HEADER = [("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12)]


class Codes(NamedTuple):
    """A group's codes in column order, one in each byte of `words`, where they take `bits` from `shift`."""

    words: list[Value]
    shift: int = 0
    bits: int = 8

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1 << self.shift


class Levels(NamedTuple):
    """The two levels of a part's factors, before they are multiplied out."""

    d: Value
    dmin: Value
    integers: Value
    """Four bytes: the scales of the part's two groups, and then their minima."""


class Q4_K(QuantizedFormat):
    """Eight groups of 32 weights, each with a 6-bit scale and a 6-bit minimum.

    weight = d * scale * code - dmin * minimum. Each 32 bytes of `qs` hold two groups, a nibble each.
    Bytes 0 to 3 of `scales` have the first four scales in their low six bits, and bytes 4 to 7 the first four
    minima. The last four of each have their low nibbles in bytes 8 to 11, and their top bits above those six.
    """

    name = "q4_k"
    layout = np.dtype([*_HEADER, ("qs", "u1", 128)])
    block = 256
    top_code = 15
    has_levels: ClassVar[bool] = True
    """Whether its blocks have the header that `read_levels` reads."""

    def decode_blocks(self, blocks: Array) -> Array:
        scales, minima = self.factors(blocks)
        weights: Array = scaled(self.codes(blocks), scales) - minima[..., None]
        return weights

    @staticmethod
    def factors(blocks: Array) -> tuple[Array, Array]:
        """Each group's d * scale and dmin * minimum."""
        first = blocks["scales"][:, :8]
        last = split_bits(blocks["scales"][:, 8:], 4, run=4) | first >> 6 << 4
        scales, minima = (np.hstack([first[:, i : i + 4] & 63, last[:, i : i + 4]]) for i in (0, 4))
        return times(blocks["d"], scales), times(blocks["dmin"], minima)

    def codes(self, blocks: Array) -> Array:
        return split_bits(blocks["qs"], 4, run=32)

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        d, scales, dmin, minima, codes = with_minima(weights, self.top_code, 63)
        first, last = (np.hstack([scales[:, i : i + 4], minima[:, i : i + 4]]) for i in (0, 4))
        packed = np.hstack([first | last >> 4 << 6, join_bits(last, 4, run=4)])
        return {"d": d, "dmin": dmin, "scales": packed, **self.code_fields(codes)}

    def code_fields(self, codes: Array) -> dict[str, Array]:
        return {"qs": join_bits(codes, 4, run=32)}

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        groups, read = [], self.read_codes(block, part)
        for i, (scale, offset) in enumerate(self.read_factors(block, part)):
            column, codes = 64 * part + 32 * i, read(i)
            # The codes stay where they are in their bytes, and the scale makes up for it.
            words = (
                codes.words if codes.bits == 8 else [word & every_byte(codes.mask) for word in codes.words]
            )
            groups.append(Group(column, words, scale * 2.0**-codes.shift if codes.shift else scale, offset))
        return groups

    def read_codes(self, block: Pointer, part: Value) -> Callable[[int], Codes]:
        """Load a part's codes. The result unpacks those of its first or second group."""
        qs = fetch_words(self.field(block, "qs") + 32 * part, 8)
        return lambda group: Codes(qs, 4 * group, 4)

    def read_factors(self, block: Pointer, part: Value) -> list[tuple[Value, Value]]:
        """The scale and the offset of the part's two groups."""
        d, dmin, packed = self.read_levels(block, part)
        return [(d * byte_of(packed, i).to(f32), -dmin * byte_of(packed, i + 2).to(f32)) for i in range(2)]

    def read_levels(self, block: Pointer, part: Value) -> Levels:
        halves, scales, minima, nibbles = fetch_words(block, 4)
        d, dmin = widen(halves, f16)
        is_first = part < 2
        pair = select(part % 2 == 0, 0x5410, 0x7632)
        six_bits = permute_bytes(scales, minima, pair) >> select(is_first, 0, 2)
        four_bits = permute_bytes(nibbles, nibbles >> 4, pair)
        packed = six_bits & select(is_first, every_byte(0x3F), every_byte(0x30))
        packed |= four_bits & select(is_first, 0, every_byte(0x0F))
        return Levels(d, dmin, packed)


class Q5_K(Q4_K):
    """Bit g of `qh[i]` is the fifth bit of weight i in group g."""

    name = "q5_k"
    layout = np.dtype([*_HEADER, ("qh", "u1", 32), ("qs", "u1", 128)])
    top_code = 31

    def codes(self, blocks: Array) -> Array:
        return np.asarray(super().codes(blocks) | split_bits(blocks["qh"], 1, run=32) << 4)

    def code_fields(self, codes: Array) -> dict[str, Array]:
        return {**super().code_fields(codes), "qh": join_bits(codes >> 4, 1, run=32)}

    def read_codes(self, block: Pointer, part: Value) -> Callable[[int], Codes]:
        qs = fetch_words(self.field(block, "qs") + 32 * part, 8)
        qh = [word >> 2 * part for word in fetch_words(self.field(block, "qh"), 8)]
        return lambda group: Codes(merged(bits_at(qs, 4 * group, 4), bits_at(qh, group, 1, to=4)))


class KQuantGroup16(QuantizedFormat):
    """Q2_K, Q3_K and Q6_K, whose blocks have 16 groups of 16 weights.

    Each half of a block is four rows of 32 weights, whose bit fields share bytes down the columns. A thread's
    part is therefore the left or right 16 columns of all four rows of one half.
    """

    block, group = 256, 16

    @staticmethod
    def locate(part: Value) -> tuple[Value, Value, list[Value]]:
        """The part's half (0 or 1), its side (0 or 1) and the columns of its four groups."""
        half, side = part // 2, part % 2
        return half, side, [128 * half + 16 * side + 32 * row for row in range(4)]

    def run_column(self, part: Value | int, run: Value | int) -> Value | int:
        return 32 * run + (128 * (part // 2) + 16 * (part % 2))

    def centred(self, weights: Array, scale_bits: int) -> tuple[Array, Array, Array]:
        """Weights as d * scale * (code - zero) with signed scales: gives d, scales and codes."""
        limit = 1 << scale_bits - 1
        d, scales, steps = two_levels(extreme(weights) / -self.zero, -limit, limit - 1)
        return d, scales, rounded(weights, steps, -self.zero, self.zero - 1) + self.zero


class Q2_K(KQuantGroup16):
    """weight = d * scale * code - dmin * minimum, with the scale and the minimum in the nibbles of a byte."""

    name = "q2_k"
    layout = np.dtype([("scales", "u1", 16), ("qs", "u1", 64), ("d", "<f2"), ("dmin", "<f2")])

    def decode_blocks(self, blocks: Array) -> Array:
        weights = scaled(split_bits(blocks["qs"], 2, run=32), times(blocks["d"], blocks["scales"] & 15))
        return weights - times(blocks["dmin"], blocks["scales"] >> 4)[..., None]

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        d, scales, dmin, minima, codes = with_minima(weights, 3, 15)
        return {"scales": scales | minima << 4, "qs": join_bits(codes, 2, run=32), "d": d, "dmin": dmin}

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        half, side, columns = self.locate(part)
        qs = fetch_words(self.field(block, "qs") + (32 * half + 16 * side), 4)
        d, dmin = widen(fetch_words(self.field(block, "d"), 1)[0], f16)
        pairs = [word >> 8 * side for word in fetch_words(self.field(block, "scales") + 8 * half, 2)]
        groups = []
        for row, column in enumerate(columns):
            factors = pairs[row // 2] >> 16 * (row % 2)
            # The codes stay where they are in their bytes, and the scale makes up for it.
            scale = d * 4.0**-row * (factors & 15).to(f32)
            offset = -dmin * (factors >> 4 & 15).to(f32)
            groups.append(Group(column, bits_at(qs, 2 * row, 2, to=2 * row), scale, offset))
        return groups


class Q3_K(KQuantGroup16):
    """weight = d * (scale - 32) * (code - 4). `scales` has 16 low nibbles, then 16 high pairs of bits."""

    name = "q3_k"
    layout = np.dtype([("qh", "u1", 32), ("qs", "u1", 64), ("scales", "u1", 12), ("d", "<f2")])
    zero = 4

    def decode_blocks(self, blocks: Array) -> Array:
        packed = blocks["scales"]
        scales = split_bits(packed[:, :8], 4, run=8) | split_bits(packed[:, 8:], 2, run=4) << 4
        codes = split_bits(blocks["qs"], 2, run=32) | split_bits(blocks["qh"], 1, run=32) << 2
        return scaled(codes, times(blocks["d"], scales.astype(np.int8) - 32), self.zero)

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        d, scales, codes = self.centred(weights, scale_bits=6)
        packed = np.hstack([join_bits(scales + 32, 4, run=8), join_bits(scales + 32 >> 4, 2, run=4)])
        return {
            "qh": join_bits(codes >> 2, 1, run=32),
            "qs": join_bits(codes, 2, run=32),
            "scales": packed,
            "d": d,
        }

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        half, side, columns = self.locate(part)
        qs = fetch_words(self.field(block, "qs") + (32 * half + 16 * side), 4)
        qh = [word >> 4 * half for word in fetch_words(self.field(block, "qh") + 16 * side, 4)]
        *lows, highs = (word >> 8 * side + 4 * half for word in fetch_words(self.field(block, "scales"), 3))
        pairs = [(low & 0x000F000F) | (highs << 4 - 2 * i & 0x00300030) for i, low in enumerate(lows)]
        d = fetch_half(self.field(block, "d"))
        groups = []
        for row, column in enumerate(columns):
            scale = (pairs[row // 2] >> 16 * (row % 2) & 63).view(s32) - 32
            codes = merged(bits_at(qs, 2 * row, 2), bits_at(qh, row, 1, to=2))
            groups.append(Group(column, codes, d * scale.to(f32)))
        return groups


class Q6_K(KQuantGroup16):
    """weight = d * scale * (code - 32), with the codes' low nibbles in `ql` and their high bits in `qh`."""

    name = "q6_k"
    layout = np.dtype([("ql", "u1", 128), ("qh", "u1", 64), ("scales", "i1", 16), ("d", "<f2")])
    zero = 32

    def decode_blocks(self, blocks: Array) -> Array:
        codes = split_bits(blocks["ql"], 4, run=64) | split_bits(blocks["qh"], 2, run=32) << 4
        return scaled(codes, times(blocks["d"], blocks["scales"]), self.zero)

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        d, scales, codes = self.centred(weights, scale_bits=8)
        return {
            "ql": join_bits(codes, 4, run=64),
            "qh": join_bits(codes >> 4, 2, run=32),
            "scales": scales,
            "d": d,
        }

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        half, side, columns = self.locate(part)
        lows = self.field(block, "ql") + (64 * half + 16 * side)
        ql = [fetch_words(lows + 32 * i, 4) for i in range(2)]
        qh = fetch_words(self.field(block, "qh") + (32 * half + 16 * side), 4)
        scales = self.field(block, "scales").cast(s8) + (8 * half + side)
        d = fetch_half(self.field(block, "d"))
        groups = []
        for row, column in enumerate(columns):
            codes = merged(bits_at(ql[row % 2], 4 * (row // 2), 4), bits_at(qh, 2 * row, 2, to=4))
            groups.append(Group(column, codes, d * scales[2 * row].load().to(f32)))
        return groups
