"""A few rows of x that the kernel itself narrows or quantises, on their way into shared memory.

Each CTA repeats that work, but only for the tokens that chose its matrix, so it costs less than a launch of
its own. The codes are those that `Quantize` gives. Each stage holds their scales too.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from ptxgen.blocks.reduce import count_lanes, tree_reduce, warp_reduce
from ptxgen.blocks.reduction_group import reduce_lanes
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile
from ptxgen.blocks.vectors import load_floats, load_words, narrow, store_words, widen
from ptxgen.dtypes import f16, f32, u8, u32
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.halves import powers_of_two
from ptxgen.ptx import Index, Pointer, Value, maximum, select, shuffle
from ptxgen.ptx.functions import WHOLE_WARP
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Activations
from ptxgen.registry.matmul.rows import ChosenRows
from ptxgen.registry.matmul.scheduler import Work
from ptxgen.registry.matmul.stages import Entries, TilePlane
from ptxgen.registry.quantize.activations import scaling, store_codes, thread_amax
from ptxgen.registry.quantize.numbers import NUMBERS

MAX_GROUP = 128

_VECTOR = 8
_STEP = 32 * _VECTOR
"""How many columns a warp converts at a time."""
_LOADS_IN_FLIGHT, _MAX_BATCH = 8, 4


class ConvertedRows(TilePlane):
    """The plane for x that threads fill by converting rows, in place of a copy."""

    takes_tma = False

    def __init__(self, x: Activations, c: GemmConfig, order: QuantizedFormat | None = None) -> None:
        """With an `order`, the columns are permuted to match how that format's lanes decode the weights."""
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
        """Rows that are never converted still go through the MMA, so they start as zeros."""
        b = self.b
        self._scales = b.shared("x_scales", f32, (self._stages, self.config.tile_m, self.groups))
        for start, nbytes in (self.tiles.start, self.stage_bytes), (self._scales, self._scale_bytes):
            for at in b.range(
                b.thread.x * CHUNK_BYTES, self._stages * nbytes, b.threads * CHUNK_BYTES, name="clear"
            ):
                store_words(start.cast(u8) + at.multiple_of(CHUNK_BYTES), [b.value(0)] * 4)

    def entries(self, stage: Index, k_tile: Value, k: int, first: Value, offsets: Iterable[int]) -> Entries:
        """Point at the scales for column `k` of the k-tile, at these offsets from row `first`."""
        own = self._scales[stage, first, k // self.x.group if self.x.group else 0]
        return {offset: own + offset * self.groups for offset in offsets}

    def use_copies(self, thread: Value, threads: int) -> None:
        """In each warp, lane i holds the amax of row i once bit i of `_measured` is set."""
        self._warp, self._warps = thread // 32, threads // 32
        self._amax, self._measured = self.b.var(u32, 0), self.b.var(u32, 0)

    def begin(self, work: Work) -> None:
        """Deal the matrix's tokens out to the warps. If a row has one scale, find its amax first."""
        b, rows = self.b, self.inputs.rows
        assert isinstance(rows, ChosenRows)
        self._x = self.inputs.x_of(self.x.values.name, work.matrix)
        is_shared = not rows.layout.x_has_leading_axis
        is_live = (rows.chosen.tokens(work.matrix) >> b.lane & 1) != 0
        rank = b.lane if is_shared else count_lanes(b, is_live)[0] + work.matrix
        self._own = b.asm(
            "vote.sync.ballot.b32", is_live & (rank % self._warps == self._warp), WHOLE_WARP, returns=u32
        )
        if self.x.group:
            return
        self._measure(self._own & ~self._measured)
        if is_shared:
            self._measured |= self._own

    def _measure(self, rows: Value) -> None:
        b, k, start = self.b, self.x.values.depth, self._x[self.b.lane]
        b.comment("Find each row's amax")
        each = min(start.alignment // start.dtype.bytes, k & -k)
        steps = cdiv(k, 32 * each)
        together = cdiv(steps, cdiv(steps, _LOADS_IN_FLIGHT))
        for batch in self._batches(rows, _LOADS_IN_FLIGHT // together):
            amaxes = [b.var(u32, 0) for _ in batch]
            for first in b.range(b.lane * each, k, together * 32 * each, name="measure"):
                columns = [first.multiple_of(each) + i * 32 * each for i in range(together)]
                for row, amax in zip(batch, amaxes, strict=True):
                    amax.set(maximum(amax, _amax_of(self._x[row], columns, each, k)))
            for row, amax in zip(batch, amaxes, strict=True):
                self._amax.set(reduce_lanes([amax], maximum, 32), where=b.lane == row)

    def _batches(self, rows: Value, size: int) -> Iterator[list[Value]]:
        """Loop at run time over the rows whose bits are set, several at once so that their loads overlap.

        Otherwise an expert that every token chose would wait for L2 once for each. A last batch that is not
        full repeats a row.
        """
        b, left = self.b, self.b.var(u32, rows)
        with b.loop("rows") as leave:
            leave(left == 0)
            batch: list[Value] = []
            for _ in range(min(size, _MAX_BATCH, self.inputs.rows.max_m)):
                row = b.asm("bfind.u32", left, returns=u32)
                batch.append(select(left != 0, row, batch[-1]) if batch else row)
                left &= ~(b.value(1) << batch[-1])
            yield batch

    def _read(self, row: Value, column: Value) -> list[Value]:
        k, start = self.x.values.depth, self._x[row, column]
        each = math.gcd(k, _VECTOR)
        return [v for i in range(0, _VECTOR, each) for v in load_floats(start + i, each, column + i < k)]

    def copy(self, work: Work, k_tile: Value, stage: Index) -> None:
        b, depth = self.b, self.config.tile_k
        # Beside a shallow k-tile the upper lanes repeat the work of the lower ones, and store nothing.
        lane, stores = (
            (b.lane, None) if depth >= _STEP else (b.lane % (depth // _VECTOR), b.lane < depth // _VECTOR)
        )
        own = (
            self.order.run_column(lane % 4, lane // 8) + lane // 4 % 2 * _VECTOR
            if self.order
            else lane * _VECTOR
        )
        firsts = range(0, depth, _STEP)
        for batch in self._batches(self._own, max(_MAX_BATCH // len(firsts), 1)):
            read = [[self._read(row, k_tile * depth + own + first) for first in firsts] for row in batch]
            for i, (row, vectors) in enumerate(zip(batch, read, strict=True)):
                with b.when(row != batch[i - 1] if i else None):
                    for first, values in zip(firsts, vectors, strict=True):
                        self._convert(stage, row, lane * _VECTOR + first, values, stores)

    def _convert(
        self, stage: Index, row: Value, column: Value, values: list[Value], stores: Value | None
    ) -> None:
        size = self.x.group or self.config.tile_k
        if self.x.group:
            amax = warp_reduce(thread_amax(values), maximum, size // _VECTOR)
        else:
            amax = shuffle(self._amax, row)
        scale, ratio = _as_for_blocks(amax) if self.order else scaling(self.to, amax)
        with self.b.when(stores):
            self._scales[stage, row, column // size].store(scale, column % size == 0)
            self._store(self.tiles.stage(stage), row, column, [ratio(value) for value in values])

    def _store(self, tile: SharedTile, row: Value, column: Value, ratios: list[Value]) -> None:
        if not self.order:
            store_codes(
                tile.at(tile.offset_of(row, column // (tile.dtype.bits // self.x.bits))), self.to, ratios
            )
            return
        # Each pair is a register of an MMA's x, and goes where the lane that decodes its weights finds it.
        offset = tile.offset_of(row, column // 32 * 32 + column // _VECTOR % 4 * 2)
        for chunk, word in enumerate(narrow(ratios, f16)):
            tile.at(offset, 0, chunk * _VECTOR).cast(u32).store(word)


def _amax_of(row: Pointer, columns: list[Value], each: int, k: int) -> Value:
    """A thread's own, over `each` values from each of these columns."""
    if row.dtype.bits == 32 or each == 1:
        return thread_amax([value for c in columns for value in load_floats(row + c, each, c < k)])
    # As integers, magnitudes keep their order, two to a word.
    words = [w & 0x7FFF7FFF for c in columns for w in load_words(row + c, each // 2, c < k)]
    high, low = tree_reduce(words, maximum), tree_reduce([w & 0xFFFF for w in words], maximum)
    return thread_amax(widen(high & 0xFFFF0000 | low, row.dtype))


def _as_for_blocks(amax: Value) -> tuple[Value, Callable[[Value], Value]]:
    """Scale by a power of two, as `narrowed.py` does for x beside GGUF blocks."""
    up, down = powers_of_two(amax)
    return down, lambda value: value * up
