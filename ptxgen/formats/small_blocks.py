"""Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0: blocks of 32 weights with one f16 scale."""

from typing import ClassVar

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.formats.base import Group, QuantizedFormat
from ptxgen.formats.fetch import bits_at, every_byte, fetch_half, fetch_words, merged
from ptxgen.formats.host import extreme, join_bits, rounded, scaled, split_bits
from ptxgen.ptx import Pointer, Value


class Nibbles(QuantizedFormat):
    """`qs` has weights 0 to 15 in its low nibbles and the rest in its high ones.

    Bit i of `qh`, if there is one, is weight i's fifth bit. `m`, if there is one, is added to every weight.
    """

    block = 32
    bits: ClassVar[int]

    @property
    def has_minimum(self) -> bool:
        return self.zero == 0

    def decode_blocks(self, blocks: Array) -> Array:
        codes = split_bits(blocks["qs"], 4, run=16)
        if self.bits == 5:
            codes = codes | split_bits(blocks["qh"], 1, run=1) << 4
        weights = scaled(codes, blocks["d"], self.zero)
        return weights + blocks["m"].astype(np.float32)[:, None, None] if self.has_minimum else weights

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        top = 2**self.bits - 1
        fields = {}
        if self.has_minimum:
            fields["m"] = weights.min(-1, keepdims=True).astype(np.float16)
            weights = weights - fields["m"]
        fields["d"] = (extreme(weights) / (-self.zero or top)).astype(np.float16)
        codes = rounded(weights, fields["d"], -self.zero, top - self.zero) + self.zero
        fields["qs"] = join_bits(codes, 4, run=16)
        if self.bits == 5:
            fields["qh"] = join_bits(codes >> 4, 1, run=1)
        return fields

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        if self.bits == 5:
            qh, *qs = fetch_words(self.field(block, "qh"), 5)
        else:
            qs = fetch_words(self.field(block, "qs"), 4)
        codes = bits_at(qs, 0, 4) + bits_at(qs, 4, 4)
        if self.bits == 5:
            # The product copies four bits to bit 4 of four bytes.
            codes = merged(codes, [(qh >> 4 * i & 15) * 0x02040810 & every_byte(0x10) for i in range(8)])
        offset = fetch_half(self.field(block, "m")) if self.has_minimum else None
        return [Group(0, codes, fetch_half(self.field(block, "d")), offset)]


class Q4_0(Nibbles):
    name = "q4_0"
    layout = np.dtype([("d", "<f2"), ("qs", "u1", 16)])
    bits, zero = 4, 8


class Q4_1(Nibbles):
    name = "q4_1"
    layout = np.dtype([("d", "<f2"), ("m", "<f2"), ("qs", "u1", 16)])
    bits = 4


class Q5_0(Nibbles):
    name = "q5_0"
    layout = np.dtype([("d", "<f2"), ("qh", "u1", 4), ("qs", "u1", 16)])
    bits, zero = 5, 16


class Q5_1(Nibbles):
    name = "q5_1"
    layout = np.dtype([("d", "<f2"), ("m", "<f2"), ("qh", "u1", 4), ("qs", "u1", 16)])
    bits = 5


class Q8_0(QuantizedFormat):
    name = "q8_0"
    layout = np.dtype([("d", "<f2"), ("qs", "i1", 32)])
    block, zero = 32, 128

    def decode_blocks(self, blocks: Array) -> Array:
        return scaled(blocks["qs"], blocks["d"])

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        d = (np.abs(weights).max(-1, keepdims=True) / 127).astype(np.float16)
        return {"d": d, "qs": rounded(weights, d, -127, 127)}

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        codes = [word ^ every_byte(0x80) for word in fetch_words(self.field(block, "qs"), 8)]
        return [Group(0, codes, fetch_half(self.field(block, "d")))]
