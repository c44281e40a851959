"""A few rows of x that the kernel itself narrows or quantises, on their way into shared memory.

Each CTA repeats that work, which for a few rows costs less than a launch of its own. The codes are those that
`Quantize` gives. Each stage holds their scales too.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.tiles import SharedTile
from ptxgen.blocks.vectors import load_floats, narrow
from ptxgen.dtypes import f16, f32, pred, u32
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.halves import powers_of_two
from ptxgen.ptx import Index, Pointer, Value, maximum
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Activations
from ptxgen.registry.matmul.scheduler import Work
from ptxgen.registry.matmul.stages import Entries, TilePlane
from ptxgen.registry.quantize.activations import scaling, store_codes, thread_amax
from ptxgen.registry.quantize.numbers import NUMBERS

MAX_ROWS = 32
MAX_GROUP = 128

_VECTOR = 8
_LANES = 8
"""So many lanes share a row, and each takes a vector of every step."""
_STEP = _LANES * _VECTOR
_STEPS_IN_FLIGHT = 16


class ConvertedRows(TilePlane):
    takes_tma = False

    def __init__(self, x: Activations, c: GemmConfig, order: QuantizedFormat | None = None) -> None:
        """With an `order`, the columns are put as that format's lanes decode their weights."""
        assert x.codes
        self.x, self.to, self.config, self.order = x, x.codes, c, order
        self.groups = c.tile_k // x.group if x.group else 1
        self.stage_bytes = c.tile_m * c.tile_k * x.bits // 8
        self._scale_bytes = c.tile_m * self.groups * f32.bytes

    @property
    def pitch(self) -> int:
        return self.stage_bytes + self._scale_bytes

    def allocate(self, stages: int) -> None:
        c, stored = self.config, NUMBERS[self.to].stored
        self.tiles = SharedTile.declare(
            self.b, "x", stored, c.tile_m, c.tile_k * self.x.bits // stored.bits, stages
        )
        self._stages = stages

    def allocate_rest(self) -> None:
        self._scales = self.b.shared("x_scales", f32, (self._stages, self.config.tile_m, self.groups))

    def entries(self, stage: Index, k_tile: Value, k: int, first: Value, offsets: Iterable[int]) -> Entries:
        """The scales for column `k` of the k-tile, at these offsets from row `first`."""
        own = self._scales[stage, first, k // self.x.group if self.x.group else 0]
        return {offset: own + offset * self.groups for offset in offsets}

    def use_copies(self, thread: Value, threads: int) -> None:
        b, self._lane, height = self.b, thread % _LANES, self.config.tile_m
        self._rows = [thread // _LANES + first for first in range(0, height, threads // _LANES)]
        self._takes_part = self._rows[-1] < height if height % (threads // _LANES) else None
        self._amax, self._is_stale = [b.var(u32, 0) for _ in self._rows], b.var(pred, 1)

    def begin(self, work: Work) -> None:
        """A scale for the whole row needs a pass over it first."""
        b, x = self.b, self.inputs.x_of(self.x.values.name, work.matrix)
        self._sources = [(x[row], row < work.row_end) for row in self._rows]
        if self.x.group:
            return
        with b.when(self._is_stale):
            b.comment("Find each row's amax")
            steps = -(-self.x.values.depth // _STEP)
            together = -(-steps // -(-steps * len(self._rows) * x.dtype.bytes // (2 * _STEPS_IN_FLIGHT)))
            for amax in self._amax:
                amax.set(0)
            for first in b.range(0, steps * _STEP, together * _STEP, name="measure"):
                columns = [first + self._lane * _VECTOR + i * _STEP for i in range(together)]
                for amax, source in zip(self._amax, self._sources, strict=True):
                    amax.set(maximum(amax, thread_amax([v for c in columns for v in self._read(*source, c)])))
            for amax in self._amax:
                amax.set(warp_reduce(amax, maximum, _LANES))
            if not self.inputs.rows.layout.x_has_leading_axis:
                self._is_stale.set(0)

    def _read(self, row: Pointer, exists: Value, column: Value) -> list[Value]:
        k = self.x.values.depth
        each = math.gcd(k, _VECTOR)
        vectors = (
            load_floats(row + column + i, each, exists & (column + i < k)) for i in range(0, _VECTOR, each)
        )
        return [value for vector in vectors for value in vector]

    def copy(self, work: Work, k_tile: Value, stage: Index) -> None:
        columns = [k_tile * self.config.tile_k + column for column in self._columns()]
        for row, source, amax in zip(self._rows, self._sources, self._amax, strict=True):
            with self.b.when(self._takes_part if row is self._rows[-1] else None):
                self._convert(stage, row, [self._read(*source, column) for column in columns], amax)

    def _columns(self) -> Iterator[Value]:
        """Where in a k-tile each of this lane's vectors starts."""
        for step in range(self.config.tile_k // _STEP):
            if self.order:
                yield self.order.run_column(self._lane % 4, step) + self._lane // 4 * _VECTOR
            else:
                yield self._lane * _VECTOR + step * _STEP

    def _convert(self, stage: Index, row: Value, vectors: list[list[Value]], amax: Value) -> None:
        size, tile = self.x.group or self.config.tile_k, self.tiles.stage(stage)
        steps, lanes = max(size // _STEP, 1), min(size // _VECTOR, _LANES)
        for first in range(0, len(vectors), steps):
            own = vectors[first : first + steps]
            if self.x.group:
                amax = warp_reduce(tree_reduce([thread_amax(each) for each in own], maximum), maximum, lanes)
            scale, ratio = _as_for_blocks(amax) if self.order else scaling(self.to, amax)
            group = (first * _STEP + self._lane * _VECTOR) // size
            self._scales[stage, row, group].store(scale, self._lane % lanes == 0)
            for step, values in enumerate(own, first):
                self._store(tile, row, step, [ratio(value) for value in values])

    def _store(self, tile: SharedTile, row: Value, step: int, ratios: list[Value]) -> None:
        each = _VECTOR * self.x.bits // tile.dtype.bits
        if not self.order:
            store_codes(
                tile.at(tile.offset_of(row, self._lane * each), 0, step * _LANES * each), self.to, ratios
            )
            return
        # Each pair is one register of an MMA's x, and goes where `ldmatrix` gives it to the lane that wants it.
        offset = tile.offset_of(row, self._lane // 4 * (4 * _VECTOR) + self._lane % 4 * 2)
        for chunk, word in enumerate(narrow(ratios, f16)):
            tile.at(offset, 0, step * _STEP + chunk * _VECTOR).cast(u32).store(word)


def _as_for_blocks(amax: Value) -> tuple[Value, Callable[[Value], Value]]:
    up, down = powers_of_two(amax)
    return down, lambda value: value * up
