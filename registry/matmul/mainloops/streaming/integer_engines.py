"""The integer engines: the weights' codes times int8 or int16 activations, scaled afterwards in f32.

An int16 is kept as two planes of signed bytes, 256 * high + low, with a scale for each 32 columns. Beside
them lies each group's sum, which turns a format's zero point or offset into one more multiply-add.
"""

from collections.abc import Sequence
from itertools import product
from typing import ClassVar, NamedTuple

from ptxgen.blocks import q8
from ptxgen.blocks.mma import find_atom
from ptxgen.blocks.reduce import warp_reduce
from ptxgen.blocks.vectors import load_words, store_words
from ptxgen.dtypes import f32, s32, u8, u32
from ptxgen.formats import Group, QuantizedFormat
from ptxgen.formats.fetch import every_byte
from ptxgen.ptx import Index, Pointer, Value, Var, fma, permute_bytes, reciprocal, select
from ptxgen.registry.matmul.mainloops.streaming.engine import (
    LANE_COLUMNS,
    VECTOR_COLUMNS,
    Arrays,
    BlockKTiles,
    Engine,
    FullStage,
    Segment,
    amax,
    formats,
    vector_of,
)
from ptxgen.registry.matmul.mainloops.streaming.frame import Window
from ptxgen.registry.matmul.problem import Matmul

_LARGEST_INT16 = 127 * 256
_SMALLEST_SCALE = 2.0**-125
"""Added to each scale, so that a block of zeros has a reciprocal."""
_ROUNDER = 1.5 * 2**23 + 128
"""Adding this leaves round(x) + 128 in a float's low bits."""


def _group_sizes(p: Matmul) -> list[int]:
    return sorted({format.group for format in formats(p) if isinstance(format, QuantizedFormat)})


def _dot(kinds: str, left: list[Value], right: Sequence[Value | int], acc: Value | int) -> Value:
    """Of words of four bytes, by a chain of dp4as."""
    for a, b in zip(left, right, strict=True):
        acc = a.code.asm(f"dp4a.{kinds}", a, b, acc, returns=s32)
    return left[0].code.value(acc, s32)


def _join_planes(planes: Sequence[Value]) -> Value:
    return (fma(planes[0], 256, planes[1]) if len(planes) == 2 else planes[0]).to(f32)


class _GroupOfX(NamedTuple):
    words: list[Value]
    scale: Value
    sum: Value


class Dp4aEngine(Engine):
    """Q8 activations, by dp4a."""

    planes: ClassVar[int] = 1
    x_words: ClassVar[int] = 16
    """The registers that a lane's 64 columns of x take."""

    @classmethod
    def arrays(cls, p: Matmul, window: Window) -> Arrays:
        """For each size of group, its factors are its scale and its sum."""
        factors = {f"x_factors_{size}": (f32, (p.m, window.columns // size, 2)) for size in _group_sizes(p)}
        return {"x": (u8, (p.m, window.columns // VECTOR_COLUMNS, cls.planes, VECTOR_COLUMNS)), **factors}

    def prepare(self) -> None:
        self.factors = {size: self.shared[f"x_factors_{size}"] for size in _group_sizes(self.p)}
        self._held: dict[tuple[Index, int, int], _GroupOfX] = {}

    def store(self, token: Index, segments: Sequence[Segment]) -> None:
        for column, values, given_scale in segments:
            planes, scale = self.quantise(values) if given_scale is None else ([values], given_scale)
            vector = vector_of(column)[0]
            own = self.x[token, vector, 0, column % VECTOR_COLUMNS]
            sums = []
            for i, words in enumerate(planes):
                store_words(own + i * VECTOR_COLUMNS, words)
                sums.append(_dot("s32.s32", words, [every_byte(1)] * len(words), 0))
            own_sum = _join_planes(sums)
            for size, factors in self.factors.items():
                lanes = size // LANE_COLUMNS
                group_sum = warp_reduce(own_sum, lanes=lanes) * scale
                entry = factors[token, vector // (size // VECTOR_COLUMNS)]
                entry.store([scale, group_sum], self.b.lane % lanes == 0)

    def quantise(self, values: list[Value]) -> tuple[list[list[Value]], Value]:
        integers, scale = q8.quantise(values)
        return [q8.pack_bytes(integers)], scale

    def hold_x(self, k_tiles: BlockKTiles, registers: int) -> bool:
        groups, self._held = len(self._group_vectors(k_tiles)), {}
        if self.p.m * k_tiles.count * (self.x_words + 2 * groups) <= registers:
            self.b.comment("Take this lane's part of x into registers")
            wanted = product([first for _, first in k_tiles.listed()], range(self.p.m), range(groups))
            self._held = {key: self._read_x(k_tiles, *key) for key in wanted}
        return bool(self._held)

    def accumulate(self, acc: list[Var], stage: FullStage) -> None:
        k_tiles, parts, first, release = stage
        format = k_tiles.format
        assert isinstance(format, QuantizedFormat)
        pairs: list[tuple[Group, ...]] = []
        for blocks, part, _ in parts:
            pairs += zip(*(format.read_groups(block, part) for block in blocks), strict=True)
        release()
        for (index, pair), token in product(enumerate(pairs), range(self.p.m)):
            x = self._held[first, token, index] if self._held else self._read_x(k_tiles, first, token, index)
            for half, planes in enumerate(self.dots(pair, x.words)):
                dot, accumulator, group = _join_planes(planes), acc[2 * token + half], pair[half]
                scaled = fma(dot, x.scale, x.sum * -format.zero) if format.zero else dot * x.scale
                accumulator.set(fma(scaled, group.scale, accumulator))
                if group.offset is not None:
                    accumulator.set(fma(x.sum, group.offset, accumulator))

    def _group_vectors(self, k_tiles: BlockKTiles) -> list[list[Value]]:
        """For each of the lane's groups, the columns at which its vectors start."""
        assert isinstance(k_tiles.format, QuantizedFormat)
        starts, each = k_tiles.vectors(self.share), k_tiles.format.group // VECTOR_COLUMNS
        return [starts[i : i + each] for i in range(0, len(starts), each)]

    def _read_x(self, k_tiles: BlockKTiles, first: Index, token: int, group: int) -> _GroupOfX:
        vectors = [vector_of(column, self.b.value(first)) for column in self._group_vectors(k_tiles)[group]]
        (own, before), each = vectors[0], len(vectors)
        factors = self.factors[each * VECTOR_COLUMNS][token, own // each] + before // each * 2
        scale, group_sum = factors.load_vector(2)
        return _GroupOfX(self.read_vectors(token, vectors), scale, group_sum)

    def read_vectors(self, token: int, vectors: list[tuple[Value, Value | int]]) -> list[Value]:
        """The words of the first plane, then those of the second."""
        sources = [self.x[token, own] + before * (self.planes * VECTOR_COLUMNS) for own, before in vectors]
        return _words([source + i * VECTOR_COLUMNS for i in range(self.planes) for source in sources])

    def dots(self, pair: Sequence[Group], x: list[Value]) -> list[list[Value]]:
        """For each of the lane's two rows, the group's codes times each plane of x."""
        each = len(x) // self.planes
        planes = [x[i : i + each] for i in range(0, len(x), each)]
        return [[_dot("u32.s32", g.codes, plane, self.b.value(0, s32)) for plane in planes] for g in pair]


def _words(vectors: list[Pointer]) -> list[Value]:
    return [word for vector in vectors for word in load_words(vector, 4)]


class Int16Dp4aEngine(Dp4aEngine):
    """int16 activations, by a dp4a for each plane. They err by under 1e-3 where int8 errs by 1 to 5%."""

    planes, x_words = 2, 32

    def quantise(self, values: list[Value]) -> tuple[list[list[Value]], Value]:
        scale = fma(amax(values, lanes=q8.BLOCK // LANE_COLUMNS), 1 / _LARGEST_INT16, _SMALLEST_SCALE)
        inverse = reciprocal(scale)
        biased = [fma(value, inverse, _ROUNDER).view(u32) for value in values]
        pairs = [permute_bytes(a, b, 0x5140) for a, b in zip(biased[::2], biased[1::2], strict=True)]
        fours = list(zip(pairs[::2], pairs[1::2], strict=True))
        high = [permute_bytes(a, b, 0x7632) for a, b in fours]
        low = [permute_bytes(a, b, 0x5410) ^ every_byte(0x80) for a, b in fours]
        return [high, low], scale


class Int16MmaEngine(Int16Dp4aEngine):
    """The same dot products, with one matrix instruction in place of eight dp4as.

    The weights are the 16-row operand. Columns 2t and 2t + 1 of the other hold the two planes of x at the
    columns that lane t of a row supplies, and zeros elsewhere. So the four lanes are not mixed, and
    each gets back the dot products of its own codes, to which it applies its own scales.
    """

    x_words = 16

    @classmethod
    def arrays(cls, p: Matmul, window: Window) -> Arrays:
        return super().arrays(p, window) | {"blank": (u32, (4,))}

    def prepare(self) -> None:
        super().prepare()
        self.blank = self.shared["blank"]
        self.blank.store([0] * 4, where=self.b.thread.x == 0)
        self.supplies_x = self.row // 2 == self.quarter

    def read_vectors(self, token: int, vectors: list[tuple[Value, Value | int]]) -> list[Value]:
        blank, step = self.blank.cast(u8), select(self.supplies_x, 2 * VECTOR_COLUMNS, 0)
        sources = [(self.x[token, own, self.row % 2], before) for own, before in vectors]
        return _words([blank.unless(self.supplies_x, source) + step * before for source, before in sources])

    def dots(self, pair: Sequence[Group], x: list[Value]) -> list[list[Value]]:
        atom, (upper, lower) = find_atom("m16n8k32", "u8", "s8"), (group.codes for group in pair)
        acc = [self.b.value(0, s32)] * 4
        for i in range(0, len(x), 2):
            acc = atom.multiply([upper[i], lower[i], upper[i + 1], lower[i + 1]], x[i : i + 2], acc)
        return [acc[:2], acc[2:]]
