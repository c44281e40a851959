"""The engine for Q4_K and Q5_K with several rows of x, which keeps their two levels of factors apart.

A weight is d * scale * code - dmin * minimum. A code times its group's scale has at most 11 bits, so one
multiplication gives it exactly in f16. A warp takes one super-block of each row, and applies d to the
accumulators. The minima meet each group's sum of x in one more MMA. So no weight is rounded, and a stage
takes 256 instructions where `HalfEngine`'s takes 420.
"""

from collections.abc import Sequence
from itertools import product

from ptxgen.blocks.vectors import narrow, widen
from ptxgen.dtypes import f16, f16x2, u32
from ptxgen.formats import WeightFormat
from ptxgen.formats.base import PART_COLUMNS
from ptxgen.formats.k_quants import Q4_K, Codes
from ptxgen.ptx import Index, Value, Var, fma, permute_bytes, select
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.mainloops.streaming.engine import VECTOR_COLUMNS, Arrays, FullStage, Segment
from ptxgen.registry.matmul.mainloops.streaming.float_engines import HalfEngine
from ptxgen.registry.matmul.mainloops.streaming.frame import Window
from ptxgen.registry.matmul.problem import Matmul

_GROUP = Q4_K.group
_MAGIC, _MAGIC_VALUE = 0x78, 2.0**15
"""Under this high byte, a low byte n makes the f16 2^15 + 32 n."""
_PRODUCT_UNIT = _GROUP * 2.0**-24
"""A code is a subnormal f16, and its scale comes times 32."""
_AVERAGING = 0x28002800
"""1/32 in both halves. A group's sum of x might overflow an f16, but its mean cannot."""


class LevelsEngine(HalfEngine):
    decoding, spreads = 0.6, False

    @staticmethod
    def takes(format: WeightFormat) -> bool:
        return isinstance(format, Q4_K) and format.has_levels

    @classmethod
    def arrays(cls, p: Matmul, window: Window) -> Arrays:
        """For each super-block and MMA, a lane has its two groups' means, and their rounding errors."""
        means = u32, (window.columns // Q4_K.block, cdiv(p.m, 8), 32, 2)
        return super().arrays(p, window) | {"x_means": means}

    def store(self, token: Index, segments: Sequence[Segment]) -> None:
        """A mask takes alternate bytes of a word of codes, so x has each four columns in that order."""
        order = 0, 2, 1, 3, 4, 6, 5, 7
        super().store(token, [Segment(column, [values[i] for i in order]) for column, values, _ in segments])

    def finish_window(self) -> None:
        """The means are of x as it was rounded, or the minima would not cancel in weights near zero.

        x is the MMA's 16-row operand, and the other one gives each lane the means of its own columns. That
        lane alone reads them again, so no barrier follows.
        """
        b, means = self.b, self.shared["x_means"]
        b.comment("Take each group's mean of x")
        averaging = [select(self.row == 2 * self.quarter, _AVERAGING, 0)] * (VECTOR_COLUMNS // 4)
        for first in b.range(0, self.window.columns, self.window.warps * Q4_K.block, name="x_means"):
            block = b.thread.x // 32 + first // Q4_K.block
            for index, token in enumerate(self.first_tokens):
                groups = [self.atom.zeros(b) for _ in range(2)]
                for start in range(0, PART_COLUMNS, VECTOR_COLUMNS):
                    x = self.read_vector(token, self.share * PART_COLUMNS + start, first)
                    self.multiply(groups[start // _GROUP], [x[::2], x[1::2]], averaging)
                exact = [acc[0] + acc[2] for acc in groups]
                (rounded,) = narrow(exact, f16)
                rest = [mean - kept for mean, kept in zip(exact, widen(rounded, f16), strict=True)]
                means[block, index, b.lane].store([rounded, *narrow(rest, f16)])

    def accumulate(self, acc: list[Var], stage: FullStage) -> None:
        format, ((blocks, part, column),) = stage.k_tiles.format, stage.parts
        assert isinstance(format, Q4_K)
        levels = [format.read_levels(block, part) for block in blocks]
        codes = [[*map(format.read_codes(block, part), range(2))] for block in blocks]
        stage.release()
        chains, offsets = [self.zeros() for _ in range(2)], self.zeros()
        for group in range(2):
            scales = [_times_32(row.integers, group, group, codes[0][group].shift) for row in levels]
            for step in range(_GROUP // VECTOR_COLUMNS):
                pairs = [_pairs(row[group], step) for row in codes]
                rows = [[pair * scale for pair in row] for row, scale in zip(pairs, scales, strict=True)]
                start = column + part * PART_COLUMNS + (group * _GROUP + step * VECTOR_COLUMNS)
                self.multiply_vector(chains[step], rows, start, stage.first)
        minima = [[_times_32(row.integers, 2, 3)] * 2 for row in levels]
        means = self.shared["x_means"][(column + stage.first) // format.block]
        for index in range(len(self.first_tokens)):
            self.multiply(
                offsets[4 * index : 4 * index + 4], minima, means[index, self.b.lane].load_vector(2)
            )
        for i, (accumulator, first, second, offset) in enumerate(zip(acc, *chains, offsets, strict=True)):
            d, dmin, _ = levels[i // 2 % 2]
            own = fma(first + second, d * (1 / _PRODUCT_UNIT), offset * -dmin)
            accumulator.set(fma(own, self.x_scale(stage, i), accumulator))


def _times_32(integers: Value, low: int, high: int, shift: int = 0) -> Value:
    """Two of a word's bytes as a pair of f16, times 32 and over 2^shift."""
    pair = permute_bytes(integers, _MAGIC, 0x4040 + (high << 8) + low).view(f16x2)
    return fma(pair, 2.0**-shift, -_MAGIC_VALUE * 2.0**-shift) if shift else pair - _MAGIC_VALUE


def _pairs(codes: Codes, vector: int) -> list[Value]:
    """A vector's codes as pairs of subnormal f16: of each word the even bytes, and then the odd ones."""
    pairs = []
    for word, is_odd in product(codes.words[4 * vector : 4 * vector + 4], (False, True)):
        pair = permute_bytes(word, 0, 0x4341) if is_odd else word
        pairs.append(pair if is_odd and codes.bits == 8 else pair & codes.mask * 0x00010001)
    return [pair.view(f16x2) for pair in pairs]
