"""Q4_K and Q5_K: 256 weights in eight groups, each with a 6-bit scale and a 6-bit minimum."""

import numpy as np

from ptxgen.blocks.vectors import widen
from ptxgen.dtypes import Array, f16, f32
from ptxgen.formats.base import Group, QuantizedFormat
from ptxgen.formats.fetch import bits_at, byte_of, every_byte, fetch_words, merged
from ptxgen.formats.host import join_bits, scaled, split_bits, times, with_minima
from ptxgen.ptx import Pointer, Value, permute_bytes, select

_HEADER = [("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12)]


class Q4_K(QuantizedFormat):
    """weight = d * scale * code - dmin * minimum. Each 32 bytes of `qs` hold two groups, a nibble each.

    Bytes 0 to 3 of `scales` have the first four scales in their low six bits, and bytes 4 to 7 the first four
    minima. The last four of each have their low nibbles in bytes 8 to 11, and their top bits above those six.
    """

    name = "q4_k"
    layout = np.dtype([*_HEADER, ("qs", "u1", 128)])
    block = 256
    top_code = 15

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
        qs = fetch_words(self.field(block, "qs") + 32 * part, 8)
        (low_scale, low_offset), (high_scale, high_offset) = self.read_factors(block, part)
        return [
            Group(64 * part, bits_at(qs, 0, 4), low_scale, low_offset),
            # The high nibbles stay where they are, and their scale makes up for it.
            Group(64 * part + 32, bits_at(qs, 4, 4, to=4), high_scale * (1 / 16), high_offset),
        ]

    def read_factors(self, block: Pointer, part: Value) -> list[tuple[Value, Value]]:
        """The scale and the offset of the part's two groups."""
        halves, scales, minima, nibbles = fetch_words(block, 4)
        d, dmin = widen(halves, f16)
        is_first = part < 2
        pair = select(part % 2 == 0, 0x5410, 0x7632)
        six_bits = permute_bytes(scales, minima, pair) >> select(is_first, 0, 2)
        four_bits = permute_bytes(nibbles, nibbles >> 4, pair)
        packed = six_bits & select(is_first, every_byte(0x3F), every_byte(0x30))
        packed |= four_bits & select(is_first, 0, every_byte(0x0F))
        return [(d * byte_of(packed, i).to(f32), -dmin * byte_of(packed, i + 2).to(f32)) for i in range(2)]


class Q5_K(Q4_K):
    """Bit g of `qh[i]` is the fifth bit of weight i in group g."""

    name = "q5_k"
    layout = np.dtype([*_HEADER, ("qh", "u1", 32), ("qs", "u1", 128)])
    top_code = 31

    def codes(self, blocks: Array) -> Array:
        return np.asarray(super().codes(blocks) | split_bits(blocks["qh"], 1, run=32) << 4)

    def code_fields(self, codes: Array) -> dict[str, Array]:
        return {**super().code_fields(codes), "qh": join_bits(codes >> 4, 1, run=32)}

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        qs = fetch_words(self.field(block, "qs") + 32 * part, 8)
        qh = [word >> 2 * part for word in fetch_words(self.field(block, "qh"), 8)]
        return [
            Group(64 * part + 32 * i, merged(bits_at(qs, 4 * i, 4), bits_at(qh, i, 1, to=4)), scale, offset)
            for i, (scale, offset) in enumerate(self.read_factors(block, part))
        ]
