"""W4A16 for up to 16 rows of x, at the speed of memory: tiles of 16 rows of weights, streamed as in the GEMV.

The other main loops take tiles of 64 or 128 rows, which leaves multiprocessors idle, and they wait for each
step's sums. Here each warp owns two groups of a *window* of columns and holds their x in registers, while a
*panel* of tiles goes by. It adds to its own sums in shared memory, so the warps meet only at a panel's end.
"""

from collections.abc import Iterator
from typing import Any

from ptxgen.blocks import row_stream
from ptxgen.blocks.mma import find_atom
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.row_stream import ROWS, RowStream
from ptxgen.blocks.tile_copy import commit_copies, copy_chunk, wait_for_copies
from ptxgen.blocks.tiles import CHUNK_BYTES, load_matrices
from ptxgen.dtypes import f32, u8, u32, u64
from ptxgen.expr import MULTIPROCESSORS, Size, at_most
from ptxgen.ptx import Builder, Index, Pointer, Value, fma, minimum, select
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.mixed.codes import load_scales
from ptxgen.registry.mixed.inputs import Inputs
from ptxgen.registry.mixed.problem import SCALE_TYPES, ZERO_TYPES, Layer, MixedGemm

GROUP = 128
WARP_COLUMNS = 2 * GROUP
WINDOW = 2048

_WARPS = WINDOW // WARP_COLUMNS
_PANEL = _WARPS
"""Tiles; each warp finishes one."""
_PITCH = row_stream.pitch(WINDOW // 2, aligned=True)
_X_PITCH = row_stream.pitch(2 * WARP_COLUMNS, aligned=True)
_STAGES_IN_FLIGHT = 3
_CONSUMERS = 1
"""The named barrier."""
_MASK_THEN_OR = 0xEA
"""(a & b) | c, as `lop3` spells it."""

_CODES = {"f16": (0, 2.0**-24, 8), "bf16": (0x4300, 1.0, 136)}
"""A stored code becomes a float with no arithmetic: these bits above it make it a subnormal f16, or a bf16
from 128 up. Then follow what a step of the code is worth, and how many steps a weight of zero is."""


def shared_bytes(layer: Layer, rows: int, stages: int) -> int:
    entry = sum(dtype.bytes for dtype in (SCALE_TYPES[layer.scales], ZERO_TYPES.get(layer.zeros)) if dtype)
    each_warp = rows * _X_PITCH + _PANEL * ROWS * (rows * f32.bytes + 4 * entry)
    return stages * ROWS * _PITCH + _WARPS * each_warp


class _Table:
    """A warp's scales or zero points for a panel and a window. The next ones arrive in a second half."""

    def __init__(self, b: Builder, buffer: Pointer, stored_as: str, warp: Value) -> None:
        self.b, self.buffer, self.stored_as = b, buffer, stored_as
        self.halves = b.shared(buffer.name, buffer.dtype, (_WARPS, 2, _PANEL, 2, ROWS))[warp]

    def fetch(self, half: Index, panel: Value, first_group: Value) -> None:
        b, each = self.b, CHUNK_BYTES // self.buffer.dtype.bytes
        for first in range(0, 2 * _PANEL * ROWS, 32 * each):
            index = b.lane * each + first
            place, group, row = index // (2 * ROWS), index // ROWS % 2, index % ROWS
            column = (panel + place * b.grid.x) * ROWS + row
            exists = (column < self.buffer.shape[1]) & (first_group < self.buffer.shape[0])
            with b.when(place < _PANEL if 32 * each > 2 * _PANEL * ROWS else None):
                copy_chunk(
                    b, self.halves[half] + index, self.buffer[first_group + group, column], exists, None
                )

    def read(self, half: Value, place: Value, group: int) -> list[Value]:
        """For the lane's two rows."""
        own = self.halves[half, place, 0, self.b.lane // 4]
        return [load_scales(own + (group * ROWS + down), 1, self.stored_as)[0] for down in (0, 8)]


class FewRows:
    def __init__(self, b: Builder, p: MixedGemm, c: GemmConfig, inputs: Inputs, m: Size) -> None:
        self.b, self.p, self.layer, self.rows, self.inputs, self.m = b, p, p.layer, c.tile_m, inputs, m
        self.tail = p.tail.declare(b, rows=m, columns=p.layer.n, dtype=p.layer.result)
        self.tiles, self.windows = -(-p.layer.n // ROWS), -(-p.layer.k // WINDOW)
        self.atom, self.eights = find_atom("m16n8k16", p.layer.activations), range(c.tile_m // 8)

        transport = RowStream.kind(b.target)
        threads = 32 * (_WARPS + transport.producer_warps)
        b.launch(at_most(self.tiles, MULTIPROCESSORS), threads, resident_blocks=1)
        b.comment(f"Configuration: {c}")
        b.release_next_kernel()
        self.stream = transport(b, c.stages, ROWS, _PITCH, _WARPS)
        self.warp = b.warp_index()

    def emit(self) -> None:
        b = self.b
        with b.when(self.warp >= _WARPS, "consumers"):
            b.comment("Producers: stream the weights")
            if not self.p.constant_weights:
                b.wait_for_previous_kernel()
            self._produce()
        with b.otherwise(), b.hoisting():
            b.comment("Consumers")
            self._consume()

    def _panels(self) -> Iterator[Value]:
        """The first tile of each. The others follow a grid apart."""
        return self.b.range(self.b.block.x, self.tiles, self.b.grid.x * _PANEL, name="panel")

    def _places(self, panel: Value) -> Iterator[Value]:
        blocks = self.b.grid.x
        return self.b.range(minimum((self.tiles - 1 - panel) // blocks + 1, _PANEL), name="tile")

    def _produce(self) -> None:
        b, n, row_bytes, whole = self.b, self.layer.n, self.layer.k // 2, WINDOW // 2
        with self.stream.producing(_STAGES_IN_FLIGHT):
            for panel in self._panels():
                for first in b.range(0, row_bytes, whole, name="window"):
                    nbytes = minimum(row_bytes - first, whole) if row_bytes % whole else whole
                    for place in self._places(panel):
                        row = minimum((panel + place * b.grid.x) * ROWS + self.stream.row(), n - 1)
                        offset = row.to(u64) * row_bytes + first.to(u64)
                        self.stream.fill(self.inputs.w.buffer, n * row_bytes, offset, nbytes)

    def _consume(self) -> None:
        b, inputs, layer = self.b, self.inputs, self.layer
        self.x = b.shared("x", u8, (_WARPS, self.rows, _X_PITCH))[self.warp]
        self.sums = b.shared("sums", f32, (_WARPS, _PANEL, len(self.eights), 32, 4))
        stored = (inputs.scales, layer.scales), (inputs.zeros, layer.zeros)
        self.tables = [_Table(b, buffer, stored_as, self.warp) for buffer, stored_as in stored if buffer]
        half, start = b.var(u32, 0), b.value(0)
        self.stream.start_consuming()
        if self.p.constant_weights:
            self._fetch_tables(0, b.block.x, start)
        b.wait_for_previous_kernel()
        self._fetch_x(start)
        if not self.p.constant_weights:
            self._fetch_tables(0, b.block.x, start)
        for panel in self._panels():
            for place in range(_PANEL):
                for eight in self.eights:
                    self.sums[self.warp, place, eight, b.lane].store([0.0] * 4)
            for window in b.range(self.windows, name="window"):
                x = self._take_x()
                is_last = window == self.windows - 1
                next_panel = panel + select(is_last, b.grid.x * _PANEL, 0)
                next_window = select(is_last, 0, window + 1)
                with b.when(next_panel < self.tiles):
                    self._fetch_x(next_window)
                    self._fetch_tables(half ^ 1, next_panel, next_window)
                self._multiply_window(panel, window, x, half)
                half ^= 1
            self._finish(panel)

    def _column(self, window: Value) -> Value:
        """This warp's first. It may lie past k, and then meets zeros in x and in the scales."""
        return window * WINDOW + self.warp * WARP_COLUMNS

    def _fetch_tables(self, half: Index, panel: Value, window: Value) -> None:
        for table in self.tables:
            table.fetch(half, panel, self._column(window) // GROUP)

    def _fetch_x(self, window: Value) -> None:
        b, column = self.b, self._column(window)
        source, inside = self.inputs.x.buffer[0, column + b.lane * 8], column < self.layer.k
        for row in range(self.rows):
            exists = inside & (b.value(self.m) > row)
            copy_chunk(b, self.x[row, b.lane * CHUNK_BYTES], source + row * self.layer.k, exists, None)

    def _take_x(self) -> list[list[Value]]:
        """For each eight rows, the `b` of all the warp's instructions in turn."""
        b = self.b
        b.comment("Take this window's x into registers, and send for the next one's")
        commit_copies(b)
        wait_for_copies(b)
        b.sync_warp()
        own = self.x[b.lane % 8, b.lane // 8 * CHUNK_BYTES]
        rows = [own + 8 * eight * _X_PITCH for eight in self.eights]
        steps = range(0, 2 * WARP_COLUMNS, 4 * CHUNK_BYTES)
        x = [[word for step in steps for word in load_matrices(row + step)] for row in rows]
        b.sync_warp()
        return x

    def _multiply_window(self, panel: Value, window: Value, x: list[list[Value]], half: Value) -> None:
        b, (above, _, zero) = self.b, _CODES[self.layer.activations]
        b.comment("Work out what weights of zero would add, for each group's sums to start from minus that")
        minus_zero = b.value((0x8000 | above | 8) * 0x10001)
        starts = [self._group_sums([[minus_zero] * 4] * 8, x, group, [0] * len(x)) for group in range(2)]
        byte = select(self._column(window) < self.layer.k, self.warp * (WARP_COLUMNS // 2), 0)
        own = self.stream.ring[0, b.lane % 16, b.lane // 16 * CHUNK_BYTES + byte]
        for place in self._places(panel):
            b.comment("Multiply a stage")
            stage = own + self.stream.wait_for_stage()
            words = [load_matrices(stage + step) for step in range(0, WARP_COLUMNS // 2, 2 * CHUNK_BYTES)]
            self.stream.release_stage()
            homes = [self.sums[self.warp, place, eight, b.lane] for eight in self.eights]
            totals = [home.load_vector(4) for home in homes]
            for group, start in enumerate(starts):
                weights = self._decode(words[2 * group : 2 * group + 2], above)
                sums = self._group_sums(weights, x, group, start)
                scales, *zeros = (table.read(half, place, group) for table in self.tables)
                for eight, (four, before) in enumerate(zip(sums, start, strict=True)):
                    for i, value in enumerate(four):
                        shifted = fma(before[i], zeros[0][i // 2] * (1 / zero), value) if zeros else value
                        totals[eight][i] = fma(shifted, scales[i // 2], totals[eight][i])
            for home, four in zip(homes, totals, strict=True):
                home.store(four)

    def _decode(self, words: list[list[Value]], above: int) -> list[list[Value]]:
        """The `a` of each of a group's instructions. The words come in pairs, of two rows eight apart."""
        b, high_bits = self.b, self.b.value(above * 0x10001)
        pairs = [four[i : i + 2] for four in words for i in (0, 2)]
        return [
            [
                b.asm("lop3.b32", word >> 4 * field, 0x000F000F, high_bits, _MASK_THEN_OR, returns=u32)
                for field in (first, first + 1)
                for word in pair
            ]
            for pair in pairs
            for first in (0, 2)
        ]

    def _group_sums(
        self, weights: list[list[Value]], x: list[list[Value]], group: int, starts: list[Any]
    ) -> list[list[Value]]:
        sums = list(starts)
        for step, a in enumerate(weights, group * len(weights)):
            sums = [
                self.atom.multiply(a, own[2 * step : 2 * step + 2], four)
                for own, four in zip(x, sums, strict=True)
            ]
        return sums

    def _finish(self, panel: Value) -> None:
        b, unit = self.b, _CODES[self.layer.activations][1]
        b.comment("Add up the warps, and finish a tile in each")
        top, places = (panel + self.warp * b.grid.x) * ROWS, range(4 * len(self.eights))
        runs = [
            self.tail.run(token, top + row) for row, token in (self.atom.sum_place(b.lane, i) for i in places)
        ]
        factor = self.inputs.common_scale(b, 0, unit)
        b.barrier(_CONSUMERS, 32 * _WARPS)
        for eight in self.eights:
            parts = [self.sums[warp, self.warp, eight, b.lane].load_vector(4) for warp in range(_WARPS)]
            for run, values in zip(runs[4 * eight :], zip(*parts, strict=True), strict=False):
                run.finish([tree_reduce(values) * factor])
        b.barrier(_CONSUMERS, 32 * _WARPS)
