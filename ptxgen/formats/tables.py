"""IQ4_NL, IQ4_XS, MXFP4 and NVFP4: nibbles that pick from a table of sixteen small integers."""

from typing import ClassVar

import numpy as np

from ptxgen.blocks.vectors import widen
from ptxgen.dtypes import Array, f16, f32, s32
from ptxgen.formats.base import Group, QuantizedFormat
from ptxgen.formats.fetch import (
    every_byte,
    fetch_half,
    fetch_words,
    in_register,
    look_up_nibbles,
    top_bit_masks,
)
from ptxgen.formats.host import extreme, join_bits, ratio, scaled, split_bits, times, two_levels
from ptxgen.ptx import Pointer, Value, permute_bytes, select

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_E4M3_TO_HALVED = 2.0 ** (127 - 7 - 1)
"""An e4m3's bits, moved to an f32's exponent and fraction, are half its value when multiplied by this."""


class TableFormat(QuantizedFormat):
    """A group's bytes of `qs` have its first half in their low nibbles, and the rest in their high ones."""

    table: ClassVar[tuple[int, ...]]

    def entries(self, blocks: Array) -> Array:
        picked: Array = np.array(self.table, np.int8)[split_bits(blocks["qs"], 4, run=self.group // 2)]
        return picked

    def nearest(self, weights: Array, scales: Array) -> Array:
        distances = np.abs(ratio(weights, scales)[..., None] - np.array(self.table, np.float32))
        return join_bits(distances.argmin(-1), 4, run=self.group // 2)

    def read_codes(self, qs: Pointer) -> list[Value]:
        """`prmt` looks up nibbles in eight bytes, so each half of the table is tried, and the results added.

        Where a nibble's top bit is set, `prmt` gives the sign of the byte instead, as 0 or 255. So with codes
        under 128, the wrong half gives 0. If the upper half's are larger, the lower half is stored with 128
        added and the upper one with 127 taken off. Either way round, the sum is then the code plus 128.
        """
        codes = np.array(self.table) + self.zero
        excess = 128 * bool(codes.max() >= 128)
        stored = np.concatenate([codes[:8] + excess, codes[8:] - max(excess - 1, 0)])
        quarters = stored.astype(np.uint8).view("<u4").tolist()
        first_quarter, third_quarter = (in_register(qs.base.code, word) for word in quarters[::2])
        low, high = [], []
        for word in fetch_words(qs, self.group // 8):
            lower = look_up_nibbles(first_quarter, quarters[1], word)
            upper = look_up_nibbles(third_quarter, quarters[3], word ^ 0x88888888)
            first, second = (a + b - every_byte(excess) for a, b in zip(lower, upper, strict=True))
            low.append(permute_bytes(first, second, 0x6420))
            high.append(permute_bytes(first, second, 0x7531))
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


class NVFP4(TableFormat):
    """weight = scale * an e2m1 number, with an unsigned e4m3 scale for each 16 weights.

    The scale is halved as in MXFP4. Its top bit is ignored, and the byte 0x7F, which would be NaN, means 0.
    """

    name = "nvfp4"
    layout = np.dtype([("scales", "u1", 4), ("qs", "u1", 32)])
    block, group, table, zero, has_wide_scales = 64, 16, _DOUBLED_E2M1, 16, False

    def decode_blocks(self, blocks: Array) -> Array:
        return scaled(self.entries(blocks), self._scales(blocks["scales"]))

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        """Takes the smallest scale that clips nothing."""
        steps = np.append(self._scales(np.arange(0x7F)), np.inf)
        scales = np.searchsorted(steps[:-1], np.abs(extreme(weights)) / max(self.table))
        self.require_finite(steps[scales])
        return {"scales": scales, "qs": self.nearest(weights, steps[scales])}

    def draw_scales(self, rng: "np.random.Generator", blocks: Array) -> None:
        blocks["scales"] = rng.integers(1, 24, blocks["scales"].shape)

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        (word,) = fetch_words(self.field(block, "scales"), 1)
        sevens = word & every_byte(0x7F)
        scales = sevens & ~top_bit_masks(sevens + every_byte(1) & ~word)
        qs, groups = self.field(block, "qs"), []
        for i in range(4):
            scale = (permute_bytes(scales, 0, 0x4440 + i) << 20).view(f32) * _E4M3_TO_HALVED
            groups.append(Group(16 * i, self.read_codes(qs + 8 * i), scale))
        return groups

    @staticmethod
    def _scales(stored: Array) -> Array:
        bits = np.where(stored == 0x7F, 0, stored & 0x7F).astype(np.uint32) << 20
        scales: Array = bits.view(np.float32) * np.float32(_E4M3_TO_HALVED)
        return scales
