"""The producers' and the consumers' loops."""

from collections.abc import Iterator, Sequence

from ptxgen.blocks.mma import find_atom
from ptxgen.blocks.row_stream import ROWS, RowStream
from ptxgen.blocks.tile_copy import commit_copies, wait_for_copies
from ptxgen.blocks.tiles import CHUNK_BYTES, load_matrices
from ptxgen.dtypes import f32, u32, u64
from ptxgen.expr import MULTIPROCESSORS, Size, at_most
from ptxgen.ptx import Builder, Index, Value, fma, minimum, select
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.mixed.codes import Codes
from ptxgen.registry.mixed.few_rows.activations import Activations
from ptxgen.registry.mixed.few_rows.layout import (
    GROUP,
    PANEL,
    PITCH,
    WARP_COLUMNS,
    WARP_GROUPS,
    WARPS,
    WINDOW,
)
from ptxgen.registry.mixed.few_rows.tables import Table
from ptxgen.registry.mixed.few_rows.totals import Totals
from ptxgen.registry.mixed.inputs import Inputs
from ptxgen.registry.mixed.problem import MixedGemm

_STAGES_IN_FLIGHT = 3
_GROUP_STEPS = GROUP // 16
"""The instructions along k."""


class FewRows:
    def __init__(self, b: Builder, p: MixedGemm, c: GemmConfig, inputs: Inputs, m: Size) -> None:
        self.b, self.p, self.layer, self.inputs = b, p, p.layer, inputs
        self.tail = p.tail.declare(b, rows=m, columns=p.layer.n, dtype=p.layer.result)
        self.tiles, self.windows = -(-p.layer.n // ROWS), -(-p.layer.k // WINDOW)
        self.atom, self.codes = find_atom("m16n8k16", p.layer.activations), Codes(p.layer)

        transport = RowStream.kind(b.target)
        threads = 32 * (WARPS + transport.producer_warps)
        b.launch(at_most(self.tiles, MULTIPROCESSORS), threads, resident_blocks=1)
        b.comment(f"Configuration: {c}")
        b.release_next_kernel()
        self.x = Activations(b, inputs.x.buffer, p.layer.k, c.tile_m)
        self.stream = transport(b, c.stages, ROWS, PITCH, WARPS)
        self.warp = b.warp_index()
        self.totals = Totals(b, c.tile_m, self.warp)

    def emit(self) -> None:
        b = self.b
        with b.when(self.warp >= WARPS, "consumers"):
            b.comment("Producers: stream the weights")
            if not self.p.constant_weights:
                b.wait_for_previous_kernel()
            self._produce()
        with b.otherwise(), b.hoisting():
            b.comment("Consumers")
            self._consume()

    def _panels(self) -> Iterator[Value]:
        """The first tile of each. The others follow a grid apart."""
        return self.b.range(self.b.block.x, self.tiles, self.b.grid.x * PANEL, name="panel")

    def _places(self, panel: Value) -> Iterator[Value]:
        blocks = self.b.grid.x
        return self.b.range(minimum((self.tiles - 1 - panel) // blocks + 1, PANEL), name="tile")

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
        stored = (inputs.scales, layer.scales), (inputs.zeros, layer.zeros)
        self.tables = [Table(b, buffer, stored_as, self.warp) for buffer, stored_as in stored if buffer]
        half, start = b.var(u32, 0), b.value(0)
        self.stream.start_consuming()
        if self.p.constant_weights:
            self._fetch_tables(0, b.block.x, start)
        b.wait_for_previous_kernel()
        self.x.fetch(start, self.warp)
        if not self.p.constant_weights:
            self._fetch_tables(0, b.block.x, start)
        for panel in self._panels():
            for window in b.range(self.windows, name="window"):
                b.comment("Take this window's x into registers, and send for the next one's")
                x = self._take_x(window)
                self._fetch_next(panel, window, half ^ 1)
                self._multiply_window(panel, window, x, half)
                half ^= 1
            b.comment("Add up the warps, and finish a tile in each")
            tile, factor = panel + self.warp * b.grid.x, inputs.common_scale(b, 0, self.codes.unit)
            self.totals.finish(self.tail, self.atom, tile, tile < self.tiles, factor)

    def _column(self, window: Value) -> Value:
        """This warp's first."""
        return window * WINDOW + self.warp * WARP_COLUMNS

    def _within_k(self, window: Value, value: Value) -> Value:
        """Or else 0: a warp past k reads the window's first columns, and takes zeros for their x."""
        return select(self._column(window) < self.layer.k, value, 0) if self.layer.k % WINDOW else value

    def _fetch_next(self, panel: Value, window: Value, half: Value) -> None:
        b, is_last = self.b, window == self.windows - 1
        next_panel, next_window = panel + select(is_last, b.grid.x * PANEL, 0), select(is_last, 0, window + 1)
        with b.when(next_panel < self.tiles):
            self.x.fetch(next_window, self.warp)
            self._fetch_tables(half, next_panel, next_window)

    def _fetch_tables(self, half: Index, panel: Value, window: Value) -> None:
        for table in self.tables:
            table.fetch(half, panel, self._column(window) // GROUP)

    def _take_x(self, window: Value) -> list[list[Value]]:
        commit_copies(self.b)
        wait_for_copies(self.b)
        x = self.x.take(window, window * WINDOW + self._within_k(window, self.warp * WARP_COLUMNS))
        return [[self._within_k(window, word) for word in words] for words in x]

    def _multiply_window(self, panel: Value, window: Value, x: list[list[Value]], half: Value) -> None:
        b, nbytes = self.b, WARP_COLUMNS // 2
        x_sums = self._x_sums(x)
        byte = self._within_k(window, self.warp * nbytes)
        own = self.stream.ring[0, b.lane % 16, b.lane // 16 * CHUNK_BYTES + byte]
        for place in self._places(panel):
            b.comment("Multiply a stage")
            stage = own + self.stream.wait_for_stage()
            words = [
                word for step in range(0, nbytes, 2 * CHUNK_BYTES) for word in load_matrices(stage + step)
            ]
            self.stream.release_stage()
            totals = self.totals.so_far(place, window)
            for group in range(WARP_GROUPS):
                scales, *zeros = (table.read(half, place, group) for table in self.tables)
                weights = self._decode(words, group, zeros[0] if zeros and not x_sums else (None, None))
                for eight, four in enumerate(self._group_sums(weights, x, group)):
                    for i, value in enumerate(four):
                        shifted = fma(x_sums[group][eight][i], -zeros[0][i // 2], value) if x_sums else value
                        totals[eight][i] = fma(shifted, scales[i // 2], totals[eight][i])
            self.totals.keep(place, totals)

    def _x_sums(self, x: list[list[Value]]) -> list[list[list[Value]]]:
        """Of each group, for float zero points to come off its sums. Integers come off the weights."""
        if self.layer.zeros in ("none", "int8"):
            return []
        ones = [[self.b.value(self.codes.ones)] * 4] * _GROUP_STEPS
        return [self._group_sums(ones, x, group) for group in range(WARP_GROUPS)]

    def _decode(self, words: list[Value], group: int, zeros: Sequence[Value | None]) -> list[list[Value]]:
        """The `a` of each of a group's instructions."""
        addends = [self.codes.addend(zero) for zero in zeros]
        steps = range(group * _GROUP_STEPS, (group + 1) * _GROUP_STEPS)
        return [self.codes.fragment(words, step, addends) for step in steps]

    def _group_sums(self, weights: list[list[Value]], x: list[list[Value]], group: int) -> list[list[Value]]:
        sums = [[self.b.value(0, f32)] * 4 for _ in x]
        for step, a in enumerate(weights, group * _GROUP_STEPS):
            sums = [
                self.atom.multiply(a, own[2 * step : 2 * step + 2], four)
                for own, four in zip(x, sums, strict=True)
            ]
        return sums
