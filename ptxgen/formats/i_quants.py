"""The GGUF i-quants, IQ1_S to IQ3_S: each index stands for a vector of four or eight weights from a grid.

A block has 256 weights. Each group of them has a small scale s, and a weight is d * (2s + 1) * `unit` times
an integer. In IQ2 and IQ3 that integer is an element of the grid, with a sign bit of its own. In IQ1 it is
eight times an element, plus or minus one.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from ptxgen.dtypes import Array, f16, f32, u16
from ptxgen.formats import grids
from ptxgen.formats.base import Group
from ptxgen.formats.codebook import CodebookFormat
from ptxgen.formats.fetch import (
    bits_at,
    dot_byte,
    every_byte,
    fetch_half,
    fetch_words,
    in_register,
    look_up_nibbles,
    spread_fields,
    top_bit_masks,
)
from ptxgen.formats.host import join_fields, ratio, scaled, split_fields, times
from ptxgen.ptx import Pointer, Value, fma, permute_bytes, select

_FITTING_ROUNDS = 2


class GridFields(NamedTuple):
    """Blocks with their bit fields apart. All but `d` are `[blocks, count]`."""

    d: Array
    scales: Array
    indices: Array
    signs: Array
    """Bits: one for each weight, or in IQ1 for each shift. A set bit is a minus."""


class GridFormat(CodebookFormat):
    block = 256
    grid: ClassVar[grids.Grid]
    unit: ClassVar[float]
    scale_bits: ClassVar[int] = 4

    @abstractmethod
    def unpack(self, blocks: Array) -> GridFields: ...

    @abstractmethod
    def pack(self, fields: GridFields) -> dict[str, Array]: ...

    @abstractmethod
    def integers(self, indices: Array, signs: Array) -> Array:
        """What the scales multiply, as f32 `[blocks, 256]`."""

    @abstractmethod
    def nearest(self, targets: Array) -> tuple[Array, Array]:
        """The indices and signs whose `integers` are near `targets[blocks, 256]`."""

    @property
    def typical_integer(self) -> float:
        return float(np.sqrt((self.grid.vectors**2).mean()))

    def decode_blocks(self, blocks: Array) -> Array:
        d, scales, indices, signs = self.unpack(blocks)
        return scaled(self.integers(indices, signs), self._steps(d, scales))

    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        """Picks the nearest vectors and fits each group's step to them in turn, then rounds the steps."""

        def search(steps: Array) -> tuple[Array, Array]:
            return self.nearest(ratio(weights, steps[..., None]).reshape(-1, self.block))

        steps, top = np.sqrt((weights**2).mean(-1)) / self.typical_integer, 2**self.scale_bits - 1
        for _ in range(_FITTING_ROUNDS):
            integers = self.integers(*search(steps)).reshape(weights.shape)
            steps = np.abs(ratio((weights * integers).sum(-1), (integers**2).sum(-1)))
        d = (steps.max(-1) / ((2 * top + 1) * self.unit)).astype(np.float16)
        self.require_finite(d)
        odd = ratio(steps / self.unit, d[:, None])
        scales = np.clip(np.rint((odd - 1) / 2), 0, top).astype(np.uint8)
        return self.pack(GridFields(d, scales, *search(self._steps(d, scales))))

    def _steps(self, d: Array, scales: Array) -> Array:
        return times(d, (2 * scales + 1) * self.unit)

    def read_d(self, block: Pointer) -> Value:
        return fetch_half(self.field(block, "d"))

    def groups(
        self, block: Pointer, part: Value, codes: list[Value], scales: Sequence[tuple[Value, int]]
    ) -> list[Group]:
        """Make a part's groups from its 16 words of `codes`. `scales` has each scale's word and first bit."""
        d, mask, each = self.read_d(block) * self.unit, (1 << self.scale_bits) - 1, self.group // 4
        groups = []
        for i, (word, shift) in enumerate(scales):
            odd = fma((word & mask << shift).to(f32), 2.0 ** (1 - shift), 1)
            groups.append(Group(64 * part + self.group * i, codes[each * i :][:each], d * odd))
        return groups


class ShiftedGrid(GridFormat):
    """IQ1. An entry of the codebook has a nibble for each weight, which picks one of three shifted codes."""

    grid, unit, scale_bits, zero = grids.IQ1, 1 / 8, 3, 16
    shifted_together: ClassVar[int]
    """The weights that share the sign of their shift."""

    @property
    def typical_integer(self) -> float:
        return 8 * super().typical_integer

    def integers(self, indices: Array, signs: Array) -> Array:
        integers: Array = 8 * self.grid.vectors[indices].reshape(-1, self.block) + self._shifts(signs)
        return integers

    def nearest(self, targets: Array) -> tuple[Array, Array]:
        signs = targets.reshape(-1, self.block // self.shifted_together, self.shifted_together).sum(-1) < 0
        return self.grid.nearest((targets - self._shifts(signs)).reshape(-1, 32, 8) / 8), signs

    def _shifts(self, signs: Array) -> Array:
        return np.repeat(1 - 2 * signs.astype(np.float32), self.shifted_together, axis=-1)

    def make_codebook(self) -> Array:
        return join_fields(self.grid.digits, 4, 8)[:, 0]

    def read_codes(self, entries: Sequence[Value], word: Value, sign_bit: int) -> list[Value]:
        up, down = (_word([self.zero + 8 * level + shift for level in self.grid.levels]) for shift in (1, -1))
        codes = select(word & 1 << sign_bit == 0, up, down)
        return [four for entry in entries for four in look_up_nibbles(codes, 0, entry)]


class IQ1_S(ShiftedGrid):
    """Each of `qh` serves 32 weights: three more bits for each of four indices, the scale, and the sign."""

    name = "iq1_s"
    layout = np.dtype([("d", "<f2"), ("qs", "u1", 32), ("qh", "<u2", 8)])
    shifted_together = 32

    def unpack(self, blocks: Array) -> GridFields:
        qh = blocks["qh"]
        return GridFields(blocks["d"], qh >> 12 & 7, blocks["qs"] | split_fields(qh, 3, 4) << 8, qh >> 15)

    def pack(self, fields: GridFields) -> dict[str, Array]:
        d, scales, indices, signs = fields
        return {
            "d": d,
            "qs": indices,
            "qh": join_fields(indices >> 8, 3, 4) | (scales + 8 * signs.astype(int)) << 12,
        }

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        codes, scales = [], []
        for i, qs in enumerate(fetch_words(self.field(block, "qs") + 8 * part, 2)):
            qh = (self.field(block, "qh").cast(u16) + 2 * part + i).load()
            codes += self.read_codes(self.look_up(qs, spread_fields(qh, 3)), qh, 15)
            scales.append((qh, 12))
        return self.groups(block, part, codes, scales)


class IQ1_M(ShiftedGrid):
    """A nibble of `qh` has three more bits of an index, and the sign.

    Each of `scales` has four scales, and above them a nibble of the f16 d.
    """

    name = "iq1_m"
    layout = np.dtype([("qs", "u1", 32), ("qh", "u1", 16), ("scales", "<u2", 4)])
    group, shifted_together, has_wide_scales = 16, 8, False

    def unpack(self, blocks: Array) -> GridFields:
        qh, scales = split_fields(blocks["qh"], 4, 2), blocks["scales"]
        d = join_fields(scales >> 12, 4, 4)[:, 0].astype(np.uint16).view(np.float16)
        return GridFields(d, split_fields(scales, 3, 4), blocks["qs"] | (qh & 7) << 8, qh >> 3)

    def pack(self, fields: GridFields) -> dict[str, Array]:
        d, scales, indices, signs = fields
        return {
            "qs": indices,
            "qh": join_fields(indices >> 8 | signs << 3, 4, 2),
            "scales": join_fields(scales, 3, 4) | split_fields(d.view(np.uint16)[:, None], 4, 4) << 12,
        }

    def draw_scales(self, rng: "np.random.Generator", blocks: Array) -> None:
        d = self.random_scales(rng, len(blocks)).astype(np.float16)
        blocks["scales"] = self.pack(self.unpack(blocks)._replace(d=d))["scales"]

    def read_d(self, block: Pointer) -> Value:
        low, high = fetch_words(self.field(block, "scales"), 2)
        nibbles = permute_bytes(low, high, 0x7531)
        pairs = nibbles >> 4 & 0x000F000F | nibbles >> 8 & 0x00F000F0
        return permute_bytes(pairs, 0, 0x4420).to(u16).view(f16).to(f32)

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        (qh,) = fetch_words(self.field(block, "qh") + 4 * part, 1)
        (even,), (odd,) = bits_at([qh], 0, 3), bits_at([qh], 4, 3)
        entries = []
        for qs, pick in zip(
            fetch_words(self.field(block, "qs") + 8 * part, 2), (0x5140, 0x7362), strict=True
        ):
            entries += self.look_up(qs, permute_bytes(even, odd, pick))
        codes = [word for i, entry in enumerate(entries) for word in self.read_codes([entry], qh, 4 * i + 3)]
        scales = (self.field(block, "scales").cast(u16) + part).load()
        return self.groups(block, part, codes, [(scales, 3 * i) for i in range(4)])


class SignedGrid(GridFormat):
    """IQ2 and IQ3, whose grids hold magnitudes."""

    zero = 64
    has_parity: ClassVar[bool]
    """Whether only seven signs in eight are stored. The eighth makes the number of minuses even."""

    def integers(self, indices: Array, signs: Array) -> Array:
        magnitudes = self.grid.vectors[indices].reshape(-1, self.block)
        return np.where(signs, -magnitudes, magnitudes)

    def nearest(self, targets: Array) -> tuple[Array, Array]:
        eights = targets.reshape(-1, 8)
        signs = eights < 0
        if self.has_parity:  # Where the count is odd, the smallest weight takes the wrong sign.
            signs[np.arange(len(signs)), np.abs(eights).argmin(-1)] ^= signs.sum(-1) % 2 == 1
        vectors = np.where(signs, -eights, eights).reshape(-1, self.block // self.grid.width, self.grid.width)
        return self.grid.nearest(vectors), signs.reshape(-1, self.block)


def _with_parity(sevens: Array) -> Array:
    """Expand `[blocks, count]` fields of seven signs to `[blocks, 8 * count]` bits, adding their parity."""
    bits = split_fields(sevens[..., None], 1, 8)
    bits[..., 7] = bits.sum(-1) % 2
    return bits.reshape(len(sevens), 8 * sevens.shape[1])


def _unpack_scales_and_signs(words: Array) -> tuple[Array, Array]:
    """In the XXS formats, one word for 32 weights has four fields of seven signs, and then the scale."""
    return words >> 28, _with_parity(split_fields(words, 7, 4))


def _pack_scales_and_signs(fields: GridFields) -> Array:
    words: Array = join_fields(join_fields(fields.signs, 1, 8), 7, 4) | fields.scales.astype(np.uint32) << 28
    return words


class ThreeLevels(SignedGrid):
    """IQ2. The codebook has the grid's vectors, and then each pattern of signs, with a nibble for a weight.

    The sum of two such entries picks each weight's code from the three positive and three negative ones.
    """

    unit = 1 / 8

    def make_codebook(self) -> Array:
        patterns = np.arange(128 if self.has_parity else 256)[:, None]
        signs = _with_parity(patterns) if self.has_parity else split_fields(patterns, 1, 8)
        return join_fields(np.vstack([self.grid.digits, 4 * signs]), 4, 8)[:, 0]

    @property
    def first_pattern(self) -> int:
        return len(self.grid.digits)

    def read_codes(self, vectors: Sequence[Value], signs: Sequence[Value]) -> list[Value]:
        plus, minus = (_word([self.zero + sign * level for level in self.grid.levels]) for sign in (1, -1))
        positive = in_register(vectors[0].code, plus)
        pairs = zip(vectors, signs, strict=True)
        return [four for vector, sign in pairs for four in look_up_nibbles(positive, minus, vector + sign)]


class IQ2_XXS(ThreeLevels):
    name = "iq2_xxs"
    layout = np.dtype([("d", "<f2"), ("groups", "<u4", (8, 2))])
    grid, has_parity = grids.IQ2_XXS, True

    def unpack(self, blocks: Array) -> GridFields:
        scales, signs = _unpack_scales_and_signs(blocks["groups"][..., 1])
        return GridFields(blocks["d"], scales, split_fields(blocks["groups"][..., 0], 8, 4), signs)

    def pack(self, fields: GridFields) -> dict[str, Array]:
        words = join_fields(fields.indices, 8, 4), _pack_scales_and_signs(fields)
        return {"d": fields.d, "groups": np.stack(words, axis=-1)}

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        words, codes = fetch_words(self.field(block, "groups") + 16 * part, 4), []
        for qs, rest in zip(words[::2], words[1::2], strict=True):
            signs = self.look_up(spread_fields(rest, 7), first=self.first_pattern)
            codes += self.read_codes(self.look_up(qs), signs)
        return self.groups(block, part, codes, [(word, 28) for word in words[1::2]])


class IQ2_XS(ThreeLevels):
    """Each of `qs` has an index of nine bits, and then seven signs."""

    name = "iq2_xs"
    layout = np.dtype([("d", "<f2"), ("qs", "<u2", 32), ("scales", "u1", 8)])
    grid, group, has_parity = grids.IQ2_XS, 16, True

    def unpack(self, blocks: Array) -> GridFields:
        qs = blocks["qs"]
        return GridFields(blocks["d"], split_fields(blocks["scales"], 4, 2), qs & 511, _with_parity(qs >> 9))

    def pack(self, fields: GridFields) -> dict[str, Array]:
        d, scales, indices, signs = fields
        qs = indices | (join_fields(signs, 1, 8) & 127) << 9
        return {"d": d, "qs": qs, "scales": join_fields(scales, 4, 2)}

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        qs = fetch_words(self.field(block, "qs") + 16 * part, 4)
        vectors = self.look_up_halves([word & 0x01FF01FF for word in qs])
        sevens = bits_at([permute_bytes(qs[i], qs[i + 1], 0x7531) for i in (0, 2)], 1, 7)
        signs = [sign for word in sevens for sign in self.look_up(word, first=self.first_pattern)]
        scales = (self.field(block, "scales").cast(u16) + part).load()
        return self.groups(block, part, self.read_codes(vectors, signs), [(scales, 4 * i) for i in range(4)])


class IQ2_S(ThreeLevels):
    """`qh` has two more bits for each index."""

    name = "iq2_s"
    layout = np.dtype(
        [("d", "<f2"), ("qs", "u1", 32), ("signs", "u1", 32), ("qh", "u1", 8), ("scales", "u1", 8)]
    )
    grid, group, has_parity = grids.IQ2_S, 16, False

    def unpack(self, blocks: Array) -> GridFields:
        scales, signs = split_fields(blocks["scales"], 4, 2), split_fields(blocks["signs"], 1, 8)
        return GridFields(blocks["d"], scales, blocks["qs"] | split_fields(blocks["qh"], 2, 4) << 8, signs)

    def pack(self, fields: GridFields) -> dict[str, Array]:
        return _pack_apart(fields, high_bits=2)

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        qs, signs = (fetch_words(self.field(block, name) + 8 * part, 2) for name in ("qs", "signs"))
        qh, scales = ((self.field(block, name).cast(u16) + part).load() for name in ("qh", "scales"))
        codes = []
        for i in range(2):
            vectors = self.look_up(qs[i], spread_fields(qh >> 8 * i, 2))
            codes += self.read_codes(vectors, self.look_up(signs[i], first=self.first_pattern))
        return self.groups(block, part, codes, [(scales, 4 * i) for i in range(4)])


def _pack_apart(fields: GridFields, high_bits: int) -> dict[str, Array]:
    """IQ2_S and IQ3_S keep each kind of field in an array of its own."""
    d, scales, indices, signs = fields
    return {
        "d": d,
        "qs": indices,
        "qh": join_fields(indices >> 8, high_bits, 8 // high_bits),
        "signs": join_fields(signs, 1, 8),
        "scales": join_fields(scales, 4, 2),
    }


class EightLevels(SignedGrid):
    """IQ3. An entry of the codebook is the four codes of a vector whose signs are all plus.

    Those lookups keep shared memory busy enough, so the signs are applied by arithmetic.
    """

    def make_codebook(self) -> Array:
        return join_fields(self.grid.vectors + self.zero, 8, 4)[:, 0]


_SIGNS_TO_TOP_BITS = 0x10204080
"""A product with this has bits 0 to 3 of a number under 128 in the top bits of its bytes."""


class IQ3_XXS(EightLevels):
    name = "iq3_xxs"
    layout = np.dtype([("d", "<f2"), ("qs", "u1", 64), ("rest", "<u4", 8)])
    grid, unit, has_parity = grids.IQ3_XXS, 1 / 4, True

    def unpack(self, blocks: Array) -> GridFields:
        scales, signs = _unpack_scales_and_signs(blocks["rest"])
        return GridFields(blocks["d"], scales, blocks["qs"], signs)

    def pack(self, fields: GridFields) -> dict[str, Array]:
        return {"d": fields.d, "qs": fields.indices, "rest": _pack_scales_and_signs(fields)}

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        qs = fetch_words(self.field(block, "qs") + 16 * part, 4)
        rest, signs = fetch_words(self.field(block, "rest") + 8 * part, 2), []
        for seven in (word >> 7 * i & 127 for word in rest for i in range(4)):
            parity = seven.code.asm("popc.b32", seven, returns=seven.dtype) << 31
            signs += [seven * _SIGNS_TO_TOP_BITS, fma(seven, _SIGNS_TO_TOP_BITS >> 4, parity)]
        vectors = [vector for word in qs for vector in self.look_up(word)]
        codes = [
            fma(vector & top_bit_masks(top_bits) & every_byte(self.zero - 1), -2 % 2**32, vector)
            for vector, top_bits in zip(vectors, signs, strict=True)
        ]
        return self.groups(block, part, codes, [(word, 28) for word in rest])


class IQ3_S(EightLevels):
    """`qh` has one more bit for each index."""

    name = "iq3_s"
    layout = np.dtype(
        [("d", "<f2"), ("qs", "u1", 64), ("qh", "u1", 8), ("signs", "u1", 32), ("scales", "u1", 4)]
    )
    grid, unit, has_parity = grids.IQ3_S, 1, False

    def unpack(self, blocks: Array) -> GridFields:
        scales, signs = split_fields(blocks["scales"], 4, 2), split_fields(blocks["signs"], 1, 8)
        return GridFields(blocks["d"], scales, blocks["qs"] | split_fields(blocks["qh"], 1, 8) << 8, signs)

    def pack(self, fields: GridFields) -> dict[str, Array]:
        return _pack_apart(fields, high_bits=1)

    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        qs = fetch_words(self.field(block, "qs") + 16 * part, 4)
        qh = (self.field(block, "qh").cast(u16) + part).load()
        words = fetch_words(self.field(block, "signs") + 8 * part, 2)
        vectors = [v for i in range(4) for v in self.look_up(qs[i], spread_fields(qh >> 4 * i, 1))]
        nibbles = list(zip(bits_at(words, 0, 4), bits_at(words, 4, 4), strict=True))
        signs = [
            dot_byte(word, i) * _SIGNS_TO_TOP_BITS for pair in nibbles for i in range(4) for word in pair
        ]
        # The magnitudes are odd, so negating one flips all the bits of its code but the lowest.
        flips = [top_bit_masks(top_bits) & every_byte(2 * self.zero - 2) for top_bits in signs]
        codes = [vector ^ flip for vector, flip in zip(vectors, flips, strict=True)]
        scales = (self.field(block, "scales") + part).load()
        return self.groups(block, part, codes, [(scales, 0), (scales, 4)])


def _word(codes: Sequence[int]) -> int:
    return int.from_bytes(bytes(codes), "little")
