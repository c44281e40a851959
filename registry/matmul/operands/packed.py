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
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ptxgen.blocks.register_tile import FragmentReader, Fragments, RegisterTile, RowValues
from ptxgen.blocks.tiles import CHUNK_BYTES
from ptxgen.blocks.vectors import load_words
from ptxgen.dtypes import DType, u8
from ptxgen.expr import Size
from ptxgen.formats.base import WeightRun
from ptxgen.ptx import Builder, Index, Pointer, Value, minimum
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import GlobalMatrix
from ptxgen.registry.matmul.operands.base import (
    Factors,
    RowReader,
    Rules,
    WarpTile,
    WeightDecoder,
    WeightOperand,
)
from ptxgen.registry.matmul.stages import Entries, Plane, Stages, TablePlane, Tiles

FRAGMENT_BYTES = 2 * CHUNK_BYTES
"""What one MMA takes of each row, and what one `ldmatrix` reads of it."""
LOW_TILE = 32
"""A `wgmma` tile of no more rows has the room for deeper k-tiles, which read longer runs of each row."""


class TableType(NamedTuple):
    dtype: DType
    load: Callable[[Pointer], Value]
    """Reads an entry as f32."""


class Unpacking(NamedTuple):
    """How one group of each of a lane's rows reaches the MMA, and what is left to apply after it."""

    register: Callable[[Value, int, int], Value]
    """From a word of codes, the bit of each element at which the field starts, and the row."""
    factors: Factors = Factors()


@dataclass(frozen=True)
class PackedRows(WeightOperand):
    @property
    @abstractmethod
    def bits(self) -> int:
        """Of a code."""

    @property
    @abstractmethod
    def mma_bits(self) -> int:
        """Of a decoded weight, and of an activation."""

    @property
    def tables(self) -> Mapping[str, TableType]:
        return {}

    @property
    def group(self) -> int:
        """The weights of a row that share an entry of each table: a power of two, or 0 for all."""
        return 0

    @property
    def uniform_rows(self) -> int:
        """The rows, from any multiple of this, that have the same entries."""
        return 1

    @abstractmethod
    def unpack(self, entries: Mapping[str, RowValues], b: Builder, rows: Sequence[int]) -> Unpacking:
        """For the tensor cores. `entries` has each table's for this group."""

    @abstractmethod
    def value(self, code: Value, entries: Mapping[str, Value]) -> Value:
        """For CUDA cores: the f32 weight that a code stands for, but for `final_scale`."""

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
        return GlobalMatrix("w", u8, -(-self.k // self.slice_columns) * self.slice_columns * self.bits // 8)

    @property
    def names(self) -> Sequence[str]:
        return [self.codes.name, *self.tables]

    def table(self, name: str) -> GlobalMatrix:
        groups = -(-self.k // self.group) if self.group else 1
        return GlobalMatrix(name, self.tables[name].dtype, groups, k_major=False)

    def declare(self, b: Builder, matrices: Sequence[Size], read_early: bool) -> dict[str, Pointer]:
        buffers, padded = [self.codes.declare(b, matrices, self.n, read_early)], self.n + -self.n % 16
        buffers += [self.table(name).declare(b, matrices, padded, read_early) for name in self.tables]
        return {buffer.name: buffer for buffer in buffers}

    def rules(self, c: GemmConfig) -> Rules:
        mma_k = 8 * FRAGMENT_BYTES // self.mma_bits
        least = max(2 * mma_k, self.slice_columns, min(8 * FRAGMENT_BYTES // self.bits, 64))
        most = max(least, mma_k * (16 if c.engine == "wgmma" and c.tile_m <= LOW_TILE else 8))
        depths = [least << i for i in range(4) if least << i <= most]
        yield c.tile_k in depths, f"tile_k is one of {depths}"

    def planes(self, c: GemmConfig) -> list[Plane]:
        staged = self.tables if self.group else ()
        tables = [TablePlane(self.table(name), c, self.group, is_x=False) for name in staged]
        return [Tiles(self.codes, c, self.bits, is_x=False), *tables]

    def decoder(self, b: Builder, stages: Stages, tile: WarpTile) -> WeightDecoder:
        return _TileDecoder(b, self, stages, tile)

    @property
    def slice_columns(self) -> int:
        return math.lcm(self.bits, 8 * CHUNK_BYTES) // self.bits

    def field(self, index: int, word_of: Callable[[int], Value]) -> tuple[Value, int]:
        """A word that has this field of each element, and at which bit. `word_of` takes a chunk's number."""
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
        """32 bytes of each row of the k-tile. If only 16 are left, both halves are those."""

    @abstractmethod
    def find_entries(self, table: str, k: int) -> Entries:
        """For each of the lane's rows."""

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

    def finish(self, acc: RegisterTile) -> RegisterTile:
        return acc.map(_scaled, self.w.final_scale(self.buffers, on_tensor_cores=True))


class _TileDecoder(PackedDecoder):
    """For the tiled loops. Entries that are the same all along k come straight from global memory."""

    def __init__(self, b: Builder, w: PackedRows, stages: Stages, tile: WarpTile) -> None:
        super().__init__(b, w, stages.inputs.w_of(tile.work.matrix), tile.n)
        codes, *tables = stages.w
        assert isinstance(codes, Tiles)
        self._tiles, self._reader = codes.tiles, FragmentReader(b, codes.tiles, "a", tile.n, tile.first_n)
        self._tables = {t.table.name: t for t in tables if isinstance(t, TablePlane)}
        self._work, self._own = tile.work, tile.first_n + b.lane // 4
        if self._tiles.panel_bytes == CHUNK_BYTES:
            self._last_chunk = self._tiles.offset_of(tile.first_n + b.lane % 16)
        if not w.group:
            self.unpacking(0)

    def peek(self, stage: Index) -> Fragments:
        return self._read(stage, 0)

    def _read(self, stage: Index, byte: int) -> Fragments:
        tile, column = self._tiles.stage(stage), byte // self._tiles.dtype.bytes
        if column + tile.chunk_columns < tile.columns:
            return self._reader.read(tile, column)
        return Fragments.load({row: tile.at(self._last_chunk, row, column) for row in self.rows[::2]}, "a")

    def take(self, stage: Index, k_tile: Value, peeked: Fragments | None = None) -> None:
        self._stage, self._k_tile, self._words = stage, k_tile, {0: peeked} if peeked else {}
        if self.w.group:
            self._groups = {}

    def read_words(self, byte: int) -> Fragments:
        return self._read(self._stage, byte)

    def find_entries(self, table: str, k: int) -> Entries:
        if self.w.group:
            return self._tables[table].entries(self._stage, self._k_tile, k, self._own, self.rows)
        own = self._work.column + self._own
        return {row: self.buffers[table] + minimum(own + row, self.w.n - 1) for row in self.rows}
