"""Weights whose rows are codes of one width, with any scales and zero points in tables of their own.

A subclass says how wide a code is, which tables there are, and how a code becomes a number. Its buffers, its
stages and its way through every main loop follow from that.

The codes are `w[n, bytes]`, in runs of the fewest 16-byte chunks that hold a whole number of them: one, or
three for codes of 3 or 6 bits, and so on. A chunk has `each` elements as wide as the MMA's. Element `e` of
the run's chunks, read in turn from the lowest bit, holds the weights `e`, `each + e`, `2 * each + e` and so
on: its `fields`. So a lane, which gets one 32-bit word of each chunk, masks a whole register for the MMA out
of one word, or out of two where a field straddles chunks. A table is `[groups, padded n]`.
"""

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ptxgen.blocks.register_tile import ColumnValues, Fragments, RegisterTile, RowValues
from ptxgen.blocks.tiles import CHUNK_BYTES
from ptxgen.blocks.vectors import load_words
from ptxgen.dtypes import DType, u8
from ptxgen.expr import Size
from ptxgen.formats.base import WeightRun
from ptxgen.ptx import Builder, Index, Pointer, Value, minimum
from ptxgen.registry.common.sizes import cdiv, round_up
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import GlobalMatrix, Side
from ptxgen.registry.matmul.operands.base import (
    Factors,
    RowReader,
    Rules,
    WarpTile,
    WeightDecoder,
    WeightOperand,
)
from ptxgen.registry.matmul.stages import Entries, Plane, Stages, TablePlane, Tiles

T = TypeVar("T")

FRAGMENT_BYTES = 2 * CHUNK_BYTES
"""The bytes that one MMA takes of each row, which is also what one `ldmatrix` reads of it."""
LOW_TILE = 32
"""A `wgmma` tile of up to this many rows has room for deeper k-tiles, which read longer runs of each row."""


class TableType(NamedTuple):
    dtype: DType
    load: Callable[[Pointer], Value]
    """Reads an entry as f32."""


class Unpacking(NamedTuple):
    """How to decode one group of a lane's rows for the MMA, and the factors to apply after it."""

    register: Callable[[Value, int, int], Value]
    """Makes an MMA's register from a word of codes, the field's first bit in each element, and the row."""
    factors: Factors = Factors()


@dataclass(frozen=True)
class PackedRows(WeightOperand):
    side: Side = field(default=Side(), kw_only=True)
    """"gate" or "up" is appended to the kernel's buffer names. The methods here use the plain `names`."""

    @property
    @abstractmethod
    def bits(self) -> int:
        """The bits of a code."""

    @property
    @abstractmethod
    def mma_bits(self) -> int:
        """The bits of a decoded weight, which are also those of an activation."""

    @property
    def tables(self) -> Mapping[str, TableType]:
        return {}

    @property
    def group(self) -> int:
        """The weights of a row that share an entry of each table: a power of two, or 0 for all."""
        return 0

    @property
    def uniform_rows(self) -> int:
        """How many neighbouring rows have the same entries, in blocks that start at multiples of this."""
        return 1

    @abstractmethod
    def unpack(self, entries: Mapping[str, RowValues], b: Builder, rows: Sequence[int]) -> Unpacking:
        """Prepare to decode a group for the tensor cores. `entries` holds its entry from each table."""

    @abstractmethod
    def value(self, code: Value, entries: Mapping[str, Value]) -> Value:
        """Decode one code to an f32 weight for CUDA cores. `final_scale` is not applied."""

    def final_scale(self, buffers: Mapping[str, Pointer], on_tensor_cores: bool) -> Value | float:
        """What every product of one matrix is multiplied by in the end."""
        return 1.0

    @property
    def promotion_group(self) -> int:
        return self.group

    @property
    def fields(self) -> int:
        return self.slice_columns * self.mma_bits // (8 * CHUNK_BYTES)

    @property
    def row_bytes(self) -> int:
        return self.k * self.bits // 8

    @property
    def codes(self) -> GlobalMatrix:
        return GlobalMatrix("w", u8, round_up(self.k, self.slice_columns) * self.bits // 8)

    @property
    def names(self) -> Sequence[str]:
        return [self.codes.name, *self.tables]

    def table(self, name: str) -> GlobalMatrix:
        groups = cdiv(self.k, self.group) if self.group else 1
        return GlobalMatrix(name, self.tables[name].dtype, groups, k_major=False)

    def declare(self, b: Builder, matrices: Sequence[Size], read_early: bool) -> dict[str, Pointer]:
        rows = {self.codes: self.n} | {self.table(name): round_up(self.n, 16) for name in self.tables}
        return {m.name: self.side.of(m).declare(b, matrices, n, read_early) for m, n in rows.items()}

    def own(self, buffers: Mapping[str, T]) -> dict[str, T]:
        """Pick this side's buffers out of a kernel's, under their plain names."""
        return {name: buffers[self.side.named(name)] for name in self.names}

    def rules(self, c: GemmConfig) -> Rules:
        mma_k = 8 * FRAGMENT_BYTES // self.mma_bits
        min_depth = max(2 * mma_k, self.slice_columns, min(8 * FRAGMENT_BYTES // self.bits, 64))
        max_depth = max(min_depth, mma_k * (16 if c.engine == "wgmma" and c.tile_m <= LOW_TILE else 8))
        depths = [min_depth << i for i in range(4) if min_depth << i <= max_depth]
        yield c.tile_k in depths, f"tile_k is one of {depths}"

    def planes(self, c: GemmConfig) -> list[Plane]:
        staged = self.tables if self.group else ()
        tables = [TablePlane(self.side.of(self.table(name)), c, self.group, is_x=False) for name in staged]
        return [Tiles(self.side.of(self.codes), c, self.bits, is_x=False), *tables]

    def decoder(self, b: Builder, stages: Stages, tile: WarpTile) -> WeightDecoder:
        return TileDecoder(b, [self], stages, tile)

    @property
    def slice_columns(self) -> int:
        return math.lcm(self.bits, 8 * CHUNK_BYTES) // self.bits

    def field(self, index: int, word_of: Callable[[int], Value]) -> tuple[Value, int]:
        """Give a word that holds field `index` of each element, and the bit at which it starts.

        `word_of` gives the lane's word of a chunk, by the chunk's number.
        """
        chunk, at = divmod(index * self.bits, self.mma_bits)
        if (left := self.mma_bits - at) >= self.bits:
            return word_of(chunk), at
        low = sum((1 << left) - 1 << start for start in range(0, 32, self.mma_bits))
        return word_of(chunk) >> at & low | word_of(chunk + 1) << left & (low ^ 0xFFFFFFFF), 0

    def row_reader(self, buffers: Mapping[str, Pointer], row: Value) -> RowReader:
        start, each = buffers[self.codes.name][row], self.slice_columns // self.fields
        length, scale = math.gcd(self.k, 16), self.final_scale(buffers, on_tensor_cores=False)
        nbytes = self.slice_columns * self.bits // 8

        def read(index: Value) -> Iterator[WeightRun]:
            run = start + index * nbytes
            words = [word for at in range(0, nbytes, CHUNK_BYTES) for word in load_words(run + at, 4)]

            def code(column: int) -> Value:
                lane, element_at = divmod(column % each * self.mma_bits, 32)
                word, at = self.field(column // each, lambda chunk: words[4 * chunk + lane])
                return word >> element_at + at & (1 << self.bits) - 1

            for first in range(0, self.slice_columns, length):
                column = index * self.slice_columns + first
                if first % (self.group or self.slice_columns) == 0:
                    group = minimum(column, self.k - 1) // self.group if self.group else 0
                    entries = {name: t.load(buffers[name][group, row]) for name, t in self.tables.items()}
                codes = [code(j) for j in range(first, first + length)]
                yield WeightRun(column, [_scaled(self.value(code, entries), scale) for code in codes])

        return read


def _scaled(value: Value, scale: Value | float) -> Value:
    return value if isinstance(scale, float) and scale == 1 else value * scale


class PackedDecoder(WeightDecoder):
    """A subclass says where the codes and the tables' entries are. Each is read when it is first needed."""

    def __init__(self, b: Builder, w: PackedRows, buffers: Mapping[str, Pointer], rows: int) -> None:
        self.b, self.w, self.buffers, self.rows = b, w, buffers, range(0, rows, 8)
        self._words: dict[int, Fragments] = {}
        self._groups: dict[int, Unpacking] = {}

    @abstractmethod
    def read_words(self, byte: int) -> Fragments:
        """Read 32 bytes of each row of the k-tile. If only 16 are left, both halves hold those."""

    @abstractmethod
    def find_entries(self, table: str, k: int) -> Entries:
        """Point at a table's entry for column `k` in each of the lane's rows."""

    def words(self, byte: int) -> Fragments:
        if byte not in self._words:
            self._words[byte] = self.read_words(byte)
        return self._words[byte]

    def read_ahead(self, columns: int) -> None:
        for byte in range(0, columns * self.w.bits // 8, FRAGMENT_BYTES):
            self.words(byte)

    def unpacking(self, k: int) -> Unpacking:
        w, group = self.w, k // self.w.group if self.w.group else 0
        if group not in self._groups:
            entries = {
                name: RowValues({row: t.load(entry) for row, entry in self.find_entries(name, k).items()})
                for name, t in w.tables.items()
            }
            self._groups[group] = w.unpack(entries, self.b, self.rows)
        return self._groups[group]

    def decode(self, k: int) -> Fragments:
        w, unpacking = self.w, self.unpacking(k)
        first = k * w.mma_bits // (8 * CHUNK_BYTES)

        def register(row: int, half: int) -> Value:
            word, at = w.field(first + half, lambda i: self.words(i // 2 * FRAGMENT_BYTES)[row, i % 2])
            return unpacking.register(word, at, row)

        return Fragments.of(self.rows.stop, register)

    def factors(self, k: int) -> Factors:
        return self.unpacking(k).factors

    def final_scale(self, row: int) -> Value | float:
        return self.w.final_scale(self.buffers, on_tensor_cores=True)

    def finish(self, acc: RegisterTile, x_scales: ColumnValues | None) -> RegisterTile:
        scales = {row: self.final_scale(row) for row in acc.rows}
        acc = RegisterTile({at: [_scaled(v, scales[at[0]]) for v in pair] for at, pair in acc.blocks.items()})
        return acc.map(operator.mul, x_scales) if x_scales else acc


class TileDecoder(PackedDecoder):
    """The decoder of the tiled loops. Entries that are constant along k come from global memory.

    With two sides, each 16 rows are eight of the first and eight of the second. Each eight come in the order
    0, 4, 1, 5 and so on, so that transposing them leaves lane j with the rows j and 4 + j of both.
    """

    def __init__(self, b: Builder, sides: Sequence[PackedRows], stages: Stages, tile: WarpTile) -> None:
        self._span, matrix = len(sides), stages.inputs.w_of(tile.work.matrix)
        self._sides = [(w.side, w.own(matrix)) for w in sides]
        super().__init__(b, sides[0], self._sides[0][1], tile.n)
        codes = [plane.tiles for plane in stages.w if isinstance(plane, Tiles)]
        self._tables = {t.table.name: t for t in stages.w if isinstance(t, TablePlane)}
        self._tiles = codes[0]
        self._column = tile.work.column // self._span
        first = tile.first_n // self._span
        self._own = first + self._in_order(b.lane // 4)
        row, further = first + self._in_order(b.lane % (16 // self._span)), b.value(0)
        if self._span > 1:
            further = (codes[1].start.address - codes[0].start.address) * (b.lane // 8 % 2)

        def offset(column: Value | int) -> Value:
            return (self._tiles.offset_of(row, column) + further).multiple_of(CHUNK_BYTES)

        self._two_chunks = offset(b.lane // 16 * self._tiles.chunk_columns)
        if self._tiles.panel_bytes == CHUNK_BYTES:
            self._last_chunk = offset(0)
        if not self.w.group:
            self.unpacking(0)
        self._final_scales = [self.w.final_scale(own, on_tensor_cores=True) for _, own in self._sides]

    def _in_order(self, row: Value) -> Value:
        return row if self._span == 1 else row % 2 * 4 + row // 2

    def _locate(self, row: int) -> tuple[int, int]:
        """Find which side one of the lane's rows is in, and its offset from the lane's first row there."""
        return row // 8 % self._span, row // (8 * self._span) * 8

    def peek(self, stage: Index) -> Fragments:
        return self._read(stage, 0)

    def _read(self, stage: Index, byte: int) -> Fragments:
        tile, column = self._tiles.stage(stage), byte // self._tiles.dtype.bytes
        offset = self._two_chunks if column + tile.chunk_columns < tile.columns else self._last_chunk
        return Fragments.load({r: tile.at(offset, r // self._span, column) for r in self.rows[::2]}, "a")

    def take(self, stage: Index, k_tile: Value, peeked: Fragments | None = None) -> None:
        self._stage, self._k_tile, self._words = stage, k_tile, {0: peeked} if peeked else {}
        if self.w.group:
            self._groups = {}

    def read_words(self, byte: int) -> Fragments:
        return self._read(self._stage, byte)

    def find_entries(self, table: str, k: int) -> Entries:
        offsets, by_side = range(0, self.rows.stop // self._span, 8), []
        for side, buffers in self._sides:
            if self.w.group:
                plane = self._tables[side.named(table)]
                by_side.append(plane.entries(self._stage, self._k_tile, k, self._own, offsets))
            else:
                own = self._column + self._own
                by_side.append({i: buffers[table] + minimum(own + i, self.w.n - 1) for i in offsets})
        return {row: by_side[side][offset] for row in self.rows for side, offset in [self._locate(row)]}

    def final_scale(self, row: int) -> Value | float:
        return self._final_scales[self._locate(row)[0]]
