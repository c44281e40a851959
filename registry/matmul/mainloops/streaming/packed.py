"""The streaming loop's consumers for `PackedRows`, on `mma.sync`.

A window of x is one k-tile. Each warp owns an eighth of it, and holds that part of x in registers while a
panel of tiles goes by. It adds to its own accumulators in shared memory, which are added up at a panel's end.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.register_tile import ColumnValues, Fragments, RegisterTile
from ptxgen.blocks.row_stream import ROWS
from ptxgen.blocks.tile_copy import commit_copies, copy_chunk, wait_for_copies
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile, load_matrices
from ptxgen.blocks.tma import TmaDescriptor, finish_reads
from ptxgen.dtypes import DType, f32, s32, u8, u32
from ptxgen.ptx import Builder, Index, Pointer, Value, minimum, select, shuffle_xor
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.mainloops.streaming.frame import PANEL_TILES, KTiles, StreamingCta
from ptxgen.registry.matmul.mainloops.streaming.plan import packed_plan
from ptxgen.registry.matmul.mainloops.tiled import fits_shared, lane_columns, load_x_scales, ones, scaled
from ptxgen.registry.matmul.operands.base import Rules
from ptxgen.registry.matmul.operands.dense import to_tf32
from ptxgen.registry.matmul.operands.packed import PackedDecoder, PackedRows
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.stages import BARRIER_BYTES, Entries
from ptxgen.targets import Target

WARPS = PANEL_TILES
"""Each finishes one tile of a panel."""
_LINE = 128
"""The bytes of a swizzled line of x."""


def rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    w, own = p.w, c.tile_k // WARPS
    yield isinstance(w, PackedRows) and w.k_major, "mma with swap needs rows of weights that run along k"
    assert isinstance(w, PackedRows)
    yield target.sm >= 80, "mma with swap needs sm_80"
    yield c.tile_m in (8, 16) and c.tile_n == ROWS, f"mma with swap has a tile of 8 or 16 x {ROWS}"
    least = max(8 * _LINE // w.mma_bits, w.slice_columns) * WARPS
    depths = [depth for depth in (256, 512, 1024, 2048, 4096, 8192) if least <= depth <= 32768 // w.mma_bits]
    yield c.tile_k in depths, f"tile_k is one of {depths}"
    yield w.k % own == 0, f"mma with swap needs a multiple of {own} for k"
    is_aligned = w.codes.alignment == p.x.values.alignment == CHUNK_BYTES
    yield is_aligned, "mma with swap needs rows of whole 16 bytes"
    yield p.result != s32 and not p.f16_accumulators, "mma with swap adds up in f32"
    arrays = sum(dtype.bytes * math.prod(shape) for dtype, shape in _arrays(w, c).values())
    needed = c.stages * ROWS * _k_tiles(w, c).pitch + arrays + BARRIER_BYTES + p.rows.shared_bytes
    yield fits_shared(needed, target)


def _k_tiles(w: PackedRows, c: GemmConfig) -> KTiles:
    return KTiles(w.k, c.tile_k, c.tile_k * w.bits // 8, w.row_bytes)


def _arrays(w: PackedRows, c: GemmConfig) -> dict[str, tuple[DType, tuple[int, ...]]]:
    """What the consumers keep in shared memory.

    A row of x has a line to spare, so that eight rows are swizzled in eight ways and lie in different banks.
    A table has two halves, of which the next window's arrives in one.
    """
    groups = max(c.tile_k // WARPS // w.group, 1) if w.group else 1
    return {
        "x": (u8, (c.tile_m, c.tile_k * w.mma_bits // 8 // _LINE + 1, _LINE)),
        "acc": (f32, (WARPS, PANEL_TILES, c.tile_m // 8, 32, 4)),
        **{name: (t.dtype, (WARPS, 2, PANEL_TILES, groups, ROWS)) for name, t in w.tables.items()},
    }


def emit(b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
    w = p.w
    assert isinstance(w, PackedRows)
    cta = StreamingCta(b, p, c, inputs, packed_plan(p, c, _k_tiles(w, c)))
    b.comment(f"Configuration: {c}")
    cta.run(_PackedConsumers(cta, w).emit)


class _WindowOfX:
    """x on its way through shared memory to the warps' registers.

    Every CTA reads the same bytes at once, and all else waits for them. By TMA they come several times sooner
    than by `cp.async` or plain bulk copies. TMA is slow to fill in what lies outside the array, so each row
    of x is a box of its own, and a last window in part is read from further back.
    """

    def __init__(self, cta: StreamingCta, shape: tuple[int, ...]) -> None:
        b, p, name = cta.b, cta.p, cta.p.x.values.name
        buffer, (rows, self.lines_each, _) = cta.inputs.x[name], shape
        self.b, self.cta, self.rows, self.dtype, self.depth = b, cta, rows, buffer.dtype, p.x.values.depth
        self.line = _LINE // self.dtype.bytes
        self.window = (self.lines_each - 1) * self.line
        self.length = min(self.depth, self.window)
        """Like the two before it, in elements of the buffer."""
        memory = b.shared("x", u8, shape, 1024)
        self.lines = SharedTile.over(memory, self.dtype, rows * self.lines_each, self.line)
        self.map = None
        if b.target.sm in (90, 100) and not p.rows.gathered and p.rows.kind != "routed":
            in_lines = (*buffer.shape[:-1], self.depth // self.line, self.line)
            folded = replace(buffer, shape=in_lines, strides=(*buffer.strides[:-1], self.line, 1))
            self.map = TmaDescriptor.declare(b, "x_map", folded, self.lines, self.length // self.line)
            self.map.prefetch(where=b.thread.x == 0)
            self.arrived, self.phase = MBarrier.array(b, "x_arrived", 1, arrivals=1), b.var(u32, 0)

    def _first(self, window: Value) -> Value:
        first = window * self.window
        return minimum(first, self.depth - self.length) if self.depth % self.window else first

    def _count(self) -> Value:
        """Of the rows that exist."""
        _, row, end = self.cta.tile_row
        return minimum(self.b.value(end) - row, self.rows)

    def fetch(self, window: Value) -> None:
        b, cta, first, (matrix, top, end) = self.b, self.cta, self._first(window), self.cta.tile_row
        if self.map:
            own, count = b.lane * WARPS + cta.warp, self._count()
            self.arrived.arrive_expecting(count * (self.length * self.dtype.bytes), b.thread.x == 0)
            box = self.lines.row_slice(own * self.lines_each, self.map.box_rows)
            corner = [*[matrix] * cta.p.rows.x_has_leading_axis, own + top, first // self.line, 0]
            self.map.load(box, corner, self.arrived, where=own < count)
            return
        x, own = cta.inputs.x_of(cta.p.x.values.name, matrix), b.thread.x * self.lines.chunk_columns
        with b.when(own < self.length):
            for row in range(self.rows):
                source, exists = cta.inputs.rows.source(x, b.value(top + row), end)
                offset = self.lines.offset_of(own // self.line + row * self.lines_each, own % self.line)
                copy_chunk(b, self.lines.at(offset), x[source] + (first + own), exists, None)

    def take(self, window: Value, warp: Value) -> list[Fragments]:
        """The `b` of each of a warp's MMAs. Wait for `cp.async` first.

        The last row of x stands in for those beyond it, whose results are dropped at the end.
        """
        b, tile, lines = self.b, self.lines, (self.lines_each - 1) // WARPS
        if self.map:
            self.arrived.wait(self.phase)
            self.phase.set(self.phase ^ 1)
        else:
            self.cta.consumers.sync()
        line, words = (window * self.window - self._first(window)) // self.line + warp * lines, {}
        for first in range(0, self.rows, 8):
            start = minimum(b.lane % 8 + first, self._count() - 1) * self.lines_each + line
            offsets = [tile.offset_of(start + i, b.lane // 8 * tile.chunk_columns) for i in range(lines)]
            pointers = [tile.at(offset, 0, half * self.line // 2) for offset in offsets for half in (0, 1)]
            words[first] = [word for pointer in pointers for word in load_matrices(pointer)]
        if self.map:
            finish_reads(b)
        self.cta.consumers.sync()
        keys, firsts = [(row, half) for row in words for half in (0, 1)], range(0, len(words[0]), 2)
        return [Fragments({(row, half): words[row][i + half] for row, half in keys}) for i in firsts]


class _StreamDecoder(PackedDecoder):
    """A warp's columns of one stage. All its codes are read at once, so that the stage is soon free again."""

    def __init__(self, cta: StreamingCta, w: PackedRows, tables: dict[str, Pointer]) -> None:
        super().__init__(cta.b, w, cta.inputs.w_of(cta.tile_row.matrix), ROWS)
        self.cta, self.tables = cta, tables

    def begin(self, own: Pointer, half: Value) -> None:
        """Turn to a window: this lane's `ldmatrix` address in the first stage, and the tables' half."""
        self._own, self._half = own, half

    def take(self, stage: Index, k_tile: Value, peeked: Fragments | None = None) -> None:
        """Here `stage` counts bytes, and `k_tile` is the tile's position in its panel."""
        self._stage, self._words, self._groups = self._own + stage, {}, {}
        self.read_ahead(self.cta.config.tile_k // WARPS)
        self._entries = {name: t[self._half, k_tile, 0, self.b.lane // 4] for name, t in self.tables.items()}

    def read_words(self, byte: int) -> Fragments:
        is_last = byte + CHUNK_BYTES == self.cta.config.tile_k // WARPS * self.w.bits // 8
        offset = byte - self.b.lane // 16 * CHUNK_BYTES if is_last else byte
        return Fragments.load({0: self._stage + offset}, "a")

    def find_entries(self, table: str, k: int) -> Entries:
        group = k // self.w.group if self.w.group else 0
        return {row: self._entries[table] + (group * ROWS + row) for row in self.rows}


class _PackedConsumers:
    def __init__(self, cta: StreamingCta, w: PackedRows) -> None:
        b, c = cta.b, cta.config
        self.b, self.p, self.cta, self.w, self.atom = b, cta.p, cta, w, cta.p.warp_atom(b.target)
        self.tiles, self.windows = cta.matrices[0].tiles, cta.plan.window.count
        self.columns = c.tile_k // WARPS
        self.spans = range(0, self.columns, cta.p.promotion_span(self.columns))
        arrays = _arrays(w, c)
        self.x = _WindowOfX(cta, arrays.pop("x")[1])
        self.shared = {name: b.shared(name, *array) for name, array in arrays.items()}

    def emit(self) -> None:
        b, cta, is_early = self.b, self.cta, self.p.constant_weights
        tables = {name: self.shared[name][cta.warp] for name in self.w.tables}
        self.decoder = _StreamDecoder(cta, self.w, tables)
        half, start = b.var(u32, 0), b.value(0)
        cta.stream.start_consuming()
        if is_early:
            self._fetch_tables(0, b.block.x, start)
        b.wait_for_previous_kernel()
        self.x.fetch(start)
        if not is_early:
            self._fetch_tables(0, b.block.x, start)
        for panel in b.range(b.block.x, self.tiles, b.grid.x * PANEL_TILES, name="panel"):
            for window in b.range(self.windows, name="window"):
                b.comment("Take this window's x into registers, and send for the next one's")
                commit_copies(b)
                wait_for_copies(b)
                fragments = self.x.take(window, self._within_k(window, cta.warp))
                x = [self._masked(window, each) for each in fragments]
                self._fetch_next(panel, window, half ^ 1)
                self._multiply_window(panel, window, x, half)
                half ^= 1
            self._finish(panel + cta.warp * b.grid.x)

    def _first_column(self, window: Value) -> Value:
        return (window * WARPS + self.cta.warp) * self.columns

    def _within_k(self, window: Value, value: Value) -> Value:
        """Or else 0: a warp past k reads the window's first columns, and takes zeros for their x."""
        is_whole = self.w.k % self.cta.config.tile_k == 0
        return value if is_whole else select(self._first_column(window) < self.w.k, value, 0)

    def _masked(self, window: Value, x: Fragments) -> Fragments:
        return x.map(lambda word: self._within_k(window, to_tf32(word) if self.atom.bits == 32 else word))

    def _fetch_next(self, panel: Value, window: Value, half: Value) -> None:
        b, is_last = self.b, window == self.windows - 1
        next_panel = panel + select(is_last, b.grid.x * PANEL_TILES, 0)
        next_window = select(is_last, 0, window + 1)
        with b.when(next_panel < self.tiles):
            self.x.fetch(next_window)
            self._fetch_tables(half, next_panel, next_window)

    def _fetch_tables(self, half: Index, panel: Value, window: Value) -> None:
        """This warp's entries for a panel and a window."""
        b, first_group = self.b, self._first_column(window) // self.w.group if self.w.group else 0
        for name, halves in self.decoder.tables.items():
            table, groups = self.decoder.buffers[name], halves.shape[2]
            assert isinstance(groups, int)
            each, tile_entries = CHUNK_BYTES // table.dtype.bytes, groups * ROWS
            for first in range(0, PANEL_TILES * tile_entries, 32 * each):
                index = b.lane * each + first
                position, group = index // tile_entries, index // ROWS % groups + first_group
                column = (panel + position * b.grid.x) * ROWS + index % ROWS
                exists = (column < table.shape[1]) & (group < table.shape[0])
                with b.when(position < PANEL_TILES if 32 * each > PANEL_TILES * tile_entries else None):
                    copy_chunk(b, halves[half] + index, table[group, column], exists, None)

    def _multiply_window(self, panel: Value, window: Value, x: list[Fragments], half: Value) -> None:
        b, cta, decoder = self.b, self.cta, self.decoder
        shifted = self.spans if self.w.has_shifts else ()
        x_sums = {k: self._product(x, k, lambda _: ones(b, self.atom)) for k in shifted}
        x_scales = {k: self._x_group_scales(window, k) for k in self.spans if self.p.x.group}
        byte = self._within_k(window, cta.warp * (self.columns * self.w.bits // 8))
        decoder.begin(cta.stream.ring[0, b.lane % 16, b.lane // 16 * CHUNK_BYTES + byte], half)
        for position in b.range(minimum((self.tiles - 1 - panel) // b.grid.x + 1, PANEL_TILES), name="tile"):
            b.comment("Multiply a stage")
            decoder.take(cta.stream.wait_for_stage(), position)
            cta.stream.release_stage()
            promoted = self._load_acc(cta.warp, position, window > 0)
            for k in self.spans:
                acc = self._product(x, k, decoder.decode)
                promoted = scaled(acc, decoder.factors(k), x_sums.get(k), x_scales.get(k), promoted)
            for i, pointer in enumerate(self._acc_pointers(cta.warp, position)):
                pointer.store(promoted.registers[4 * i : 4 * i + 4])

    def _product(self, x: list[Fragments], first: int, weights: Callable[[int], Fragments]) -> RegisterTile:
        """Over the span that starts at this warp's column `first`."""
        acc, mma_k = RegisterTile.zeros(self.b, self.atom.sums, ROWS, self.x.rows), self.columns // len(x)
        for k in range(first, first + self.spans.step, mma_k):
            acc.mma(self.atom, weights(k), x[k // mma_k])
        return acc

    def _x_group_scales(self, window: Value, k: int) -> ColumnValues:
        group = self._within_k(window, self._first_column(window) + k) // self.p.x.group
        return load_x_scales(self.b, self.p, self.cta.inputs, self.cta.tile_row, self.x.rows, group)

    def _acc_pointers(self, warp: Index, position: Value) -> list[Pointer]:
        """To a lane's four accumulators for each eight rows of x."""
        return [self.shared["acc"][warp, position, i, self.b.lane] for i in range(self.x.rows // 8)]

    def _load_acc(self, warp: Index, position: Value, where: Value) -> RegisterTile:
        fours = [pointer.load_vector(4, where) for pointer in self._acc_pointers(warp, position)]
        return RegisterTile.of(ROWS, self.x.rows, lambda row, column: fours[column // 8][row // 4 :][:2])

    def _finish(self, tile: Value) -> None:
        """`tile` is this warp's. The next window's x makes the warps meet before they store more."""
        b, p, cta, epilogue = self.b, self.p, self.cta, self.cta.matrices[0].epilogue
        b.comment("Add up the warps, and finish a tile in each")
        tile_row, is_gated = cta.tile_row, epilogue.graph.span > 1
        first_row, first_column = b.lane % 4 * 2 + tile_row.row, tile * ROWS + b.lane // 4
        column, where = (first_column // 2 * 2, (b.lane & 4) == 0) if is_gated else (first_column, None)
        patch = epilogue.patch(first_row, column, where=where, **cta.inputs.rows.bounds(tile_row))
        runs = {(row, token): patch.run(token, row) for token in lane_columns(self.x.rows) for row in (0, 8)}
        x_scales = p.x.scales and not p.x.group and load_x_scales(b, p, cta.inputs, tile_row, self.x.rows)
        cta.consumers.sync()
        first, *others = (self._load_acc(warp, cta.warp, tile < self.tiles) for warp in range(WARPS))
        acc = self.decoder.finish(first.map(lambda *values: tree_reduce(values), *others), x_scales or None)
        for element, run in runs.items():
            # Gate and up are neighbouring rows of weights, which lie four lanes apart.
            run.finish([acc[element], shuffle_xor(acc[element], 4)] if is_gated else [acc[element]])
