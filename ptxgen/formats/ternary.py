"""TQ1_0 and TQ2_0: 256 weights that are -d, 0 or d."""

from abc import abstractmethod

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.formats.base import Group, QuantizedFormat
from ptxgen.formats.fetch import bits_at, fetch_half, fetch_words
from ptxgen.formats.host import join_bits, ratio, rounded, scaled, split_bits
from ptxgen.ptx import Pointer, Value, permute_bytes, select

_THRESHOLD = 0.7
"""A weight below this share of the mean magnitude becomes zero. As in ternary weight networks, the
scale d is the mean of the other magnitudes."""


class Ternary(QuantizedFormat):
    block, zero = 256, 1

    @abstractmethod
    def codes(self, blocks: Array) -> Array:
        """The code of each weight, 0, 1 or 2, as `[blocks, 256]`."""

    @abstractmethod
    def pack(self, codes: Array) -> Array:
        """The inverse of `codes`: the bytes of `qs`."""

    @abstractmethod
    def read_codes(self, qs: Pointer, part: Value) -> list[Value]:
        """Emit the reading of a part's 64 codes, as 16 words with a code in each byte."""

    def decode_blocks(self, blocks: Array) -> Array:
        return scaled(self.codes(blocks), blocks["d"], self.zero).reshape(-1, 8, self.group)

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        """Weights that are ternary already come back as they were."""
        weights = weights.reshape(-1, self.block)
        sizes = np.abs(weights)
        kept = sizes > _THRESHOLD * sizes.mean(-1, keepdims=True)
        d = ratio((sizes * kept).sum(-1, keepdims=True), kept.sum(-1, keepdims=True)).astype(np.float16)
        return {"d": d, "qs": self.pack(rounded(weights, d, -1, 1) + self.zero)}

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        codes, d = self.read_codes(self.field(block, "qs"), part), fetch_half(self.field(block, "d"))
        return [Group(64 * part + 32 * i, codes[8 * i : 8 * i + 8], d) for i in range(2)]


class TQ2_0(Ternary):
    """Each 32 bytes hold four rows of 32 weights, in two bits each."""

    name = "tq2_0"
    layout = np.dtype([("qs", "u1", 64), ("d", "<f2")])

    def codes(self, blocks: Array) -> Array:
        return split_bits(blocks["qs"], 2, run=32)

    def pack(self, codes: Array) -> Array:
        return join_bits(codes, 2, run=32)

    def read_codes(self, qs: Pointer, part: Value) -> list[Value]:
        words = [word >> 4 * (part % 2) for word in fetch_words(qs + 32 * (part // 2), 8)]
        return bits_at(words, 0, 2) + bits_at(words, 2, 2)


_RUNS = (0, 32, 5), (32, 16, 5), (48, 4, 4)
"""TQ1_0's runs of bytes: the first, how many, and how many rows of weights they hold."""
_BYTES = np.concatenate([np.tile(first + np.arange(count), rows) for first, count, rows in _RUNS])
_POWERS = np.concatenate([np.repeat(3 ** np.arange(rows), count) for _, count, rows in _RUNS])
"""For each weight, the byte that it is in, and the power of three that makes it that byte's first digit."""


class TQ1_0(Ternary):
    """A byte is a fraction of 256, whose first five digits in base 3 are weights of five rows."""

    name = "tq1_0"
    layout = np.dtype([("qs", "u1", 52), ("d", "<f2")])

    def codes(self, blocks: Array) -> Array:
        digits: Array = (blocks["qs"][:, _BYTES] * _POWERS.astype(np.uint8)).astype(np.uint16) * 3 >> 8
        return digits

    def pack(self, codes: Array) -> Array:
        terms = codes * (81 // _POWERS)
        numbers = np.stack([terms[:, byte == _BYTES].sum(-1) for byte in range(52)], axis=-1)
        return np.asarray(-(-numbers * 256 // 243))

    def read_codes(self, qs: Pointer, part: Value) -> list[Value]:
        def of_part(table: Array, column: int) -> Value:
            """The table's entry for this column of the lane's part."""
            entries = int.from_bytes(bytes(table[column::64].tolist()), "little")
            return permute_bytes(part.code.value(entries), 0, part + 0x4440)

        codes, (last,) = [], fetch_words(qs + 48, 1)
        for column in range(0, 64, 16):
            # The last 16 weights all come from one word, which replaces what is read for them here.
            words = fetch_words(qs + of_part(np.minimum(_BYTES, 32), column).multiple_of(16), 4)
            for i, word in enumerate(words):
                is_last = column == 48
                power = of_part(_POWERS, column + 4 * i * is_last)
                codes.append(_digits(select(part == 3, last, word) if is_last else word, power))
        return codes


def _digits(word: Value, power: Value) -> Value:
    """Multiply each byte by `power`, modulo 256, and give the first base-3 digit of each product.

    The bytes go two at a time, so that each has 16 bits in which to grow.
    """
    even, odd = (
        (pair * power & 0x00FF00FF) * 3 for pair in (word & 0x00FF00FF, permute_bytes(word, 0, 0x4341))
    )
    return permute_bytes(even, odd, 0x7351)
