"""IQ4_NL, IQ4_XS and MXFP4: nibbles that pick from a table of sixteen small integers."""

from typing import ClassVar

import numpy as np

from ptxgen.blocks.vectors import widen
from ptxgen.dtypes import Array, f16, f32, s32
from ptxgen.formats.base import Group, QuantizedFormat
from ptxgen.formats.fetch import fetch_half, fetch_words
from ptxgen.formats.host import extreme, join_bits, ratio, scaled, split_bits, times, two_levels
from ptxgen.ptx import Pointer, Value, permute_bytes, select

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class TableFormat(QuantizedFormat):
    """Each 16 bytes of `qs` are a group: weights 0 to 15 in the low nibbles and the rest in the high ones."""

    table: ClassVar[tuple[int, ...]]

    def entries(self, blocks: Array) -> Array:
        picked: Array = np.array(self.table, np.int8)[split_bits(blocks["qs"], 4, run=16)]
        return picked

    def nearest(self, weights: Array, scales: Array) -> Array:
        distances = np.abs(ratio(weights, scales)[..., None] - np.array(self.table, np.float32))
        return join_bits(distances.argmin(-1), 4, run=16)

    def read_codes(self, qs: Pointer) -> list[Value]:
        """`prmt` looks up four nibbles in eight bytes, so it tries both halves of the table and picks."""
        biased = np.array([entry + self.zero for entry in self.table], np.uint8).view("<u4")
        quarters = [qs.base.code.value(int(word)) for word in biased]
        low, high = [], []
        for word in fetch_words(qs, 4):
            indices, halves = word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210
            pairs = []
            for shift in (0, 16):
                first, second = (
                    permute_bytes(quarters[i], quarters[i + 1], indices >> shift) for i in (0, 2)
                )
                pairs.append(permute_bytes(first, second, halves >> shift))
            low.append(permute_bytes(pairs[0], pairs[1], 0x6420))
            high.append(permute_bytes(pairs[0], pairs[1], 0x7531))
        return low + high


class IQ4_NL(TableFormat):
    name = "iq4_nl"
    layout = np.dtype([("d", "<f2"), ("qs", "u1", 16)])
    block, table, zero = 32, _NON_LINEAR, 128

    def decode_blocks(self, blocks: Array) -> Array:
        return scaled(self.entries(blocks), blocks["d"])

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        d = (extreme(weights) / self.table[0]).astype(np.float16)
        return {"d": d, "qs": self.nearest(weights, d)}

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        return [Group(0, self.read_codes(self.field(block, "qs")), fetch_half(self.field(block, "d")))]


class IQ4_XS(TableFormat):
    """weight = d * (scale - 32) * entry, with a 6-bit scale for each of eight groups."""

    name = "iq4_xs"
    layout = np.dtype([("d", "<f2"), ("scales_high", "u1", 2), ("scales_low", "u1", 4), ("qs", "u1", 128)])
    block, table, zero = 256, _NON_LINEAR, 128

    def decode_blocks(self, blocks: Array) -> Array:
        scales = split_bits(blocks["scales_low"], 4, run=1) | split_bits(blocks["scales_high"], 2, run=1) << 4
        return scaled(self.entries(blocks), times(blocks["d"], scales.astype(np.int8) - 32))

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        d, scales, steps = two_levels(extreme(weights) / self.table[0], -32, 31)
        return {
            "d": d,
            "scales_high": join_bits(scales + 32 >> 4, 2, run=1),
            "scales_low": join_bits(scales + 32, 4, run=1),
            "qs": self.nearest(weights, steps),
        }

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        head, lows = fetch_words(block, 2)
        d, qs = widen(head, f16)[0], self.field(block, "qs") + 32 * part
        groups = []
        for i in range(2):
            index = 2 * part + i
            scale = (lows >> 4 * index & 15 | head >> 12 + 2 * index & 0x30).view(s32) - 32
            groups.append(Group(32 * index, self.read_codes(qs + 16 * i), d * scale.to(f32)))
        return groups


class MXFP4(TableFormat):
    """weight = 2^(e - 127) * an e2m1 number. The table holds those doubled, so the scale is halved."""

    name = "mxfp4"
    layout = np.dtype([("e", "u1"), ("qs", "u1", 16)])
    block, table, zero = 32, _DOUBLED_E2M1, 16

    def decode_blocks(self, blocks: Array) -> Array:
        return scaled(self.entries(blocks), self._scales(blocks["e"]))

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        e = np.clip(np.frexp(extreme(weights))[1] + 124, 0, 254)
        return {"e": e, "qs": self.nearest(weights, self._scales(e))}

    def draw_scales(self, rng: "np.random.Generator", blocks: Array) -> None:
        blocks["e"] = rng.integers(118, 123, len(blocks))

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        e = self.field(block, "e").load()
        subnormal = 0x00200000 << e
        scale = select(e < 2, subnormal, e - 1 << 23).view(f32)
        return [Group(0, self.read_codes(self.field(block, "qs")), scale)]

    @staticmethod
    def _scales(e: Array) -> Array:
        scales: Array = np.ldexp(np.float32(1), e.astype(np.int32) - 128)
        return scales
