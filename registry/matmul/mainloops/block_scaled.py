"""Multiplying a k-tile of MXFP8, MXFP4 or NVFP4 in the `mma` loop, with x as the MMA's `a`.

On sm_120a, the MMA takes the codes and the bytes of their scales as they are. Elsewhere, both operands are
widened to bf16 and scaled in registers, which is exact. The stages are the same for both.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from ptxgen.blocks.mma import Atom, ScaledAtom, ScaleWord
from ptxgen.blocks.register_tile import FragmentReader, Fragments, RegisterTile, Role
from ptxgen.dtypes import bf16x2, u8, u32
from ptxgen.ptx import Builder, Index, Value, fma, maximum, permute_bytes, select
from ptxgen.registry.matmul.operands.base import WarpTile
from ptxgen.registry.matmul.operands.codes import widen_floats
from ptxgen.registry.matmul.operands.packed import FRAGMENT_BYTES
from ptxgen.registry.matmul.stages import Stages, TablePlane, Tiles
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import NUMBERS, Number

_BF16 = NUMBERS["bf16"]
_WORD_ROWS = 32
"""One register, across a warp, holds the scales of this many rows."""
_FP4_IN_BYTES = 0x3C3C3C3C
"""Beside FP8, the MMA wants each FP4 code in the middle of a byte."""
_BF16_NAN = 0x7FC0


class _ScaledRows:
    """A warp's rows of x or of the weights."""

    def __init__(
        self, b: Builder, codes: Tiles, scales: TablePlane, number: Number, x: Number, first: Index, rows: int
    ) -> None:
        role: Role = "a" if codes.is_x else "b"
        self.b, self.tiles, self.scales, self.number, self.x = b, codes.tiles, scales, number, x
        self.first, self.rows, self.mma_k = first, rows, 8 * FRAGMENT_BYTES // x.bits
        self._reader = FragmentReader(b, self.tiles, role, rows, first)

    def fragments(self, stage: Index) -> Iterator[Fragments]:
        """Yield the codes' fragments for each of a k-tile's MMAs."""
        for byte in range(0, self.tiles.columns, FRAGMENT_BYTES):
            words = self._reader.read(self.tiles.stage(stage), byte)
            if self.number.bits == self.x.bits:
                yield words
            else:  # A chunk's low nibbles are an MMA's first 16 weights, and its high ones the others.
                yield from (Fragments.of(self.rows, partial(_in_bytes, words, chunk)) for chunk in (0, 1))

    def scale_words(self, stage: Index) -> Iterator[dict[int, ScaleWord]]:
        """Yield the scale operands for each of a k-tile's MMAs, keyed by the first row of each fragment."""
        lane, count = self.b.lane, self.mma_k // self.x.block
        own = (lane % 4 * 8 + lane // 4) % min(self.rows, _WORD_ROWS) + self.first
        # A row of x has its scales side by side. Those of the weights lie apart, so no more are joined than
        # one MMA takes.
        each = 4 if self.scales.is_x else count
        for group in range(0, self.scales.groups, each):
            tops = range(0, self.rows, _WORD_ROWS)
            words = [self._word(stage, own + top, group, each) for top in tops]
            for byte in range(0, each, count):
                rows = range(0, self.rows, 8)
                yield {row: ScaleWord(words[row // _WORD_ROWS], row % _WORD_ROWS, byte) for row in rows}

    def _word(self, stage: Index, row: Value, group: int, count: int) -> Value:
        if self.scales.is_x:
            return self.scales.entry(stage, row, group).cast(u32).load()
        parts = [self.scales.entry(stage, row, group + i).cast(u8).load() for i in range(count)]
        for selector in (0x0040, 0x5410)[: count // 2]:
            parts = [
                permute_bytes(low, high, selector) for low, high in zip(parts[::2], parts[1::2], strict=True)
            ]
        return parts[0]

    def widened(self, stage: Index, k: int, codes: Fragments) -> Iterator[Fragments]:
        """Yield scaled operands for the bf16 MMAs that emulate one. x and the weights permute k alike."""
        lane, block, number = self.b.lane, self.x.block, self.number
        own, group = lane // 4 + self.first, lane % 4 * (self.mma_k // 8) // block if block < 32 else 0
        groups = [(k + half * self.mma_k // 2) // block for half in (0, 1)]
        scales = {
            (row, first): _as_pair(self.scales.entry(stage, own + row, group + first).cast(u8).load(), self.x)
            for row in codes.rows
            for first in dict.fromkeys(groups)
        }

        def register(at: int, row: int, half: int) -> Value:
            pair = widen_floats(codes[row, half], at, number, _BF16).view(bf16x2)
            exact = fma(pair, 2.0 ** (_BF16.bias - number.bias), -0.0)
            return fma(exact, scales[row, groups[half]], -0.0).view(u32)

        for at in range((self.x.bits - number.bits) // 2, _BF16.bits, self.x.bits):
            yield Fragments.of(self.rows, partial(register, at))


def _in_bytes(words: Fragments, chunk: int, row: int, half: int) -> Value:
    return (words[row, chunk] >> 2 if half else words[row, chunk] << 2) & _FP4_IN_BYTES


def _as_pair(byte: Value, x: Number) -> Value:
    """Turn a scale's byte into a pair of bf16. The smallest e8m0, 2^-127, is a subnormal there."""
    if x.scales == "e8m0":
        bits = select(byte == 0xFF, _BF16_NAN, maximum(byte << _BF16.mantissa, 1 << _BF16.mantissa - 1))
        return (bits * 0x10001).view(bf16x2)
    size, e4m3 = byte & 0x7F, NUMBERS["e4m3"]
    bits = select(size == 0x7F, _BF16_NAN, size << _BF16.mantissa - e4m3.mantissa)
    return fma((bits * 0x10001).view(bf16x2), 2.0 ** (_BF16.bias - e4m3.bias), -0.0)


class BlockScaledProduct:
    def __init__(self, b: Builder, layer: Layer, stages: Stages, atom: Atom, tile: WarpTile) -> None:
        x, x_scales, w, w_scales = stages.planes
        assert isinstance(x, Tiles) and isinstance(x_scales, TablePlane)
        assert isinstance(w, Tiles) and isinstance(w_scales, TablePlane)
        self.atom, self.acc = atom, RegisterTile.zeros(b, atom.sums, tile.m, tile.n)
        self._x = _ScaledRows(b, x, x_scales, layer.x, layer.x, tile.first_m, tile.m)
        self._w = _ScaledRows(b, w, w_scales, layer.w, layer.x, tile.first_n, tile.n)

    def multiply(self, stage: Index) -> None:
        x, w, atom = self._x, self._w, self.atom
        codes = zip(x.fragments(stage), w.fragments(stage), strict=True)
        if isinstance(atom, ScaledAtom):
            for (a, b), *scales in zip(codes, x.scale_words(stage), w.scale_words(stage), strict=True):
                self._multiply_scaled(atom, a, b, scales)
            return
        for index, (a, b) in enumerate(codes):
            k = index * x.mma_k
            for pair in zip(x.widened(stage, k, a), w.widened(stage, k, b), strict=True):
                self.acc.mma(atom, *pair)

    def _multiply_scaled(
        self, atom: ScaledAtom, a: Fragments, b: Fragments, scales: Sequence[dict[int, ScaleWord]]
    ) -> None:
        for column in b.rows:
            for top in a.rows[::2]:
                atom.accumulate_scaled(
                    [register for row in (top, top + 8) for register in self.acc.blocks[row, column]],
                    [a[row, half] for half in (0, 1) for row in (top, top + 8)],
                    [b[column, half] for half in (0, 1)],
                    scales[0][top],
                    scales[1][column],
                )
