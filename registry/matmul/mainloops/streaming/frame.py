"""The streaming loop's launch, its producers, and the order in which both they and the consumers go."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from ptxgen.blocks import row_stream
from ptxgen.blocks.row_stream import UNIT, RowStream
from ptxgen.blocks.tma import prefetch_bytes
from ptxgen.dtypes import u8, u64
from ptxgen.epilogue import Epilogue, Tail
from ptxgen.expr import MULTIPROCESSORS, RESIDENT_CLUSTERS, Size, at_least, at_most
from ptxgen.ptx import Builder, Index, Pointer, Value, minimum
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.choices import ChosenMatrices
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.operands.base import WeightOperand
from ptxgen.registry.matmul.operands.packed import PackedRows
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rows import ChosenRows, SummedRows, TileRow

PANEL_TILES = 8
"""Each of several windows of x serves a *panel* of so many tiles. Shared memory holds their partials."""


@dataclass(frozen=True)
class KTiles:
    """How a row of weights is cut into stages."""

    k: int
    columns: int
    nbytes: int
    """Of one row's whole k-tile."""
    row_bytes: int

    @property
    def count(self) -> int:
        return cdiv(self.k, self.columns)

    @property
    def pitch(self) -> int:
        aligned = self.nbytes % UNIT == 0 and self.row_bytes % UNIT == 0
        return row_stream.pitch(min(self.nbytes, self.row_bytes), aligned)

    def nbytes_of(self, k_tile: Value) -> Value | int:
        if self.k % self.columns == 0:
            return self.nbytes
        return minimum(self.row_bytes - k_tile * self.nbytes, self.nbytes)


@dataclass(frozen=True)
class Window:
    """The part of x that a CTA has at once. Zeros pad the last one."""

    columns: int
    count: int
    warps: int
    round_tiles: int
    """How many tiles make a *round*, after which the warps must meet to add up their accumulators."""
    splits: int = 1
    """Above 1, a cluster's CTAs all take the same tiles, each for its own window (split-K) or expert."""

    @property
    def loops(self) -> bool:
        """Whether a CTA goes through several windows."""
        return self.count > self.splits


@dataclass(frozen=True, kw_only=True)
class StreamPlan:
    k_tiles: Sequence[KTiles]
    """For each projection."""
    window: Window
    stages: int
    stages_in_flight: int
    prefetch_bytes: int
    resident_ctas: int = 1
    """Two for one row on small weights, so that the next launch loads nearly all of its own while this one
    runs. For others one, with a ring so deep that it goes on filling until x has come."""
    paired: bool = False
    """Whether the CTAs come in clusters of two, which share the conversion of x."""
    hoists: bool = True
    """Whether a consumer has the registers to hold its addresses from the start."""


@dataclass(frozen=True)
class StreamedMatrix:
    """A projection, declared. With a `span` of 2, a tile is half rows of gate and then half rows of up."""

    buffers: list[Pointer]
    n: int
    """Its outputs."""
    span: int
    tile_outputs: int
    k_tiles: KTiles
    epilogue: Tail

    @property
    def tiles(self) -> int:
        return cdiv(self.n, self.tile_outputs)

    def start(self, matrix: Index, tile: Value, slot: Value, wide: bool) -> Value:
        """How many bytes into its buffer row `slot` of a tile starts; unless `wide`, the low 32 bits.

        The matrix's last row stands in for any beyond it.
        """
        row = tile * self.tile_outputs + (slot % self.tile_outputs if self.span > 1 else slot)
        row = minimum(row, self.n - 1) if self.n % self.tile_outputs or self.tile_outputs < 8 else row
        if self.span > len(self.buffers):
            row = 2 * row + slot // self.tile_outputs
        buffer, code = self.buffers[0], tile.code
        terms = []
        for index, stride in zip((row, matrix), buffer.strides[-2::-1], strict=False):
            count = code.value(index).to(u64) if wide else code.value(index)
            if isinstance(stride, int):
                nbytes = stride * buffer.dtype.bytes
                terms.append(count * (nbytes if wide else nbytes % 2**32))
            else:
                terms.append(count * code.value(stride).to(count.dtype) * buffer.dtype.bytes)
        return sum(terms[1:], terms[0])

    def buffer(self, slot: Value) -> Pointer:
        first, last = self.buffers[0].cast(u8), self.buffers[-1].cast(u8)
        return first if len(self.buffers) == 1 else first.unless(slot >= self.tile_outputs, last)

    @property
    def nbytes(self) -> int:
        """Of a buffer, if it may end inside a unit. A batch, whose size is an argument, has aligned rows."""
        buffer = self.buffers[0]
        axes = zip(buffer.shape, buffer.strides, strict=True)
        reaches = [
            (extent - 1) * step for extent, step in axes if isinstance(extent, int) and isinstance(step, int)
        ]
        return (sum(reaches) + 1) * buffer.dtype.bytes


class Round(NamedTuple):
    """A few of the CTA's tiles at one window of x: from `first` up to `end`, a grid apart."""

    first: Value
    end: Index
    window: Index
    position: Index
    """The first tile's, in its panel."""


class Walk:
    """The loops over a CTA's tiles and their k-tiles."""

    def __init__(self, b: Builder, window: Window) -> None:
        self.b, self.window, self._dealt = b, window, 0
        self.worker, self.workers = b.block.x // window.splits, b.grid.x // window.splits
        self.rank: Index = b.block.x % window.splits if window.splits > 1 else 0
        self.own_window: Index = self.rank if window.count > 1 else 0

    def rounds(self, tiles: Index, on_window: Callable[[Index], None] = lambda _: None) -> Iterator[Round]:
        """For the next matrix. If there are several windows, `on_window` is called at the start of each."""
        b, ctas, each = self.b, self.workers, self.window.round_tiles
        # Each matrix starts with the CTA at which the one before it stopped.
        own = (self.worker + ctas - b.value(self._dealt) % ctas) % ctas if self._dealt else self.worker
        self._dealt += tiles if isinstance(tiles, int) else 0
        if not self.window.loops:
            for first in b.range(own, tiles, ctas * each, name="round"):
                yield Round(first, tiles, self.own_window, 0)
            return
        for panel in b.range(own, tiles, ctas * PANEL_TILES, name="panel"):
            for window in b.range(self.window.count, name="window"):
                on_window(window)
                for position in b.range(0, PANEL_TILES, each, name="round"):
                    first = panel + position * ctas
                    with b.when(first < tiles):
                        yield Round(first, tiles, window, position)

    def tiles(self, round: Round) -> Iterator[Value]:
        ctas = self.workers
        end = minimum(round.first + ctas * self.window.round_tiles, round.end)
        return self.b.range(round.first, end, ctas, name="tile")

    def k_tiles(self, k_tiles: KTiles, round: Round) -> Iterator[tuple[Value, Value]]:
        """Each of a tile's: its number in the row, and its first column in the window."""
        b, each = self.b, self.window.columns // k_tiles.columns
        before = round.window * each
        count = k_tiles.count if self.window.count == 1 else minimum(k_tiles.count - b.value(before), each)
        for k_tile in b.range(count, name="k_tile"):
            yield k_tile + before, k_tile * k_tiles.columns


class StreamingCta:
    """Make it, then any mbarriers of the consumers' own, and then `run` it."""

    def __init__(self, b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs, plan: StreamPlan) -> None:
        self.b, self.p, self.config, self.inputs, self.plan = b, p, c, inputs, plan
        self.matrices = [self._declare(*each, k) for each, k in zip(p.projections, plan.k_tiles, strict=True)]
        self._transport, warps = RowStream.kind(b.target), plan.window.warps
        cluster = 2 if plan.paired else plan.window.splits
        threads = 32 * (warps + self._transport.producer_warps)
        b.launch(
            self._grid(cluster),
            threads,
            cluster=cluster if cluster > 1 else None,
            resident_blocks=plan.resident_ctas,
        )
        self.consumers = b.named_barrier(32 * warps)
        if p.rows.kind == "dense" or (p.rows.kind == "summed" and p.rows.settled):
            b.release_next_kernel()
        else:
            inputs.rows.wait_for_routing()
        self._found = None if p.rows.kind == "dense" else self._find_rows()

    def _grid(self, cluster: int) -> tuple[Size, Size]:
        p, c, rows = self.p, self.config, self.inputs.rows
        tiles = sum(matrix.tiles for matrix in self.matrices)
        resident = RESIDENT_CLUSTERS if cluster > 1 else MULTIPROCESSORS * c.blocks
        if p.rows.kind == "chosen":
            tiles *= p.rows.max_tile_rows(min(p.m, c.tile_m), c.tile_m)
        if p.rows.kind == "summed":
            resident = at_most(resident, MULTIPROCESSORS * c.blocks // cluster)
        passes = 1 if p.rows.is_unsorted else rows.max_tile_rows(c.tile_m)
        if p.rows.is_unsorted and c.tile_m == 1:  # The tokens' passes share the SMs, and run side by side.
            resident, passes = at_least(resident // at_least(rows.count, 1), 1), rows.count
        return cluster * at_most(cdiv(tiles, 1 + self.plan.paired), resident), passes

    def _find_rows(self) -> TileRow:
        b, rows, height = self.b, self.inputs.rows, self.config.tile_m
        if isinstance(rows, SummedRows):
            return rows.take_choice(b.block.y, b.block.x % self.plan.window.splits)
        if not isinstance(rows, ChosenRows):
            return rows.take(b.block.y, height)
        if height == 1:
            return rows.take_token(b.block.y)
        rows.count_tile_rows(height)
        return TileRow(0, 0, rows.count)

    def _declare(self, w: WeightOperand, epilogue: Epilogue, k_tiles: KTiles) -> StreamedMatrix:
        """Packed rows stream only their codes, in which gate and up stay neighbours."""
        buffers = self.inputs.w if w is self.p.w else w.declare(self.b, (), self.p.constant_weights)
        tail = epilogue.declare(self.b, **self.p.frame(self.inputs) | {"columns": w.n})
        names, span = ([w.codes.name], 1) if isinstance(w, PackedRows) else (w.names, epilogue.span)
        streamed = [buffers[name] for name in names]
        return StreamedMatrix(streamed, w.n // span, span, self.config.tile_n // span, k_tiles, tail)

    @property
    def tile_row(self) -> TileRow:
        """The rows of x that this CTA serves."""
        first = self.b.block.y * self.config.tile_m if self.p.m > self.config.tile_m else 0
        return self._found or TileRow(0, first, self.inputs.rows.count)

    def tiles(self, matrix: StreamedMatrix) -> Index:
        """With chosen rows they count through all the chosen matrices, so the stream never stops between."""
        return self._chosen.count * matrix.tiles if self._chosen else matrix.tiles

    def locate(self, matrix: StreamedMatrix, tile: Value) -> tuple[TileRow, Value]:
        """For one of those: what it meets, and which of its own matrix's tiles it is."""
        if not (chosen := self._chosen):
            return self.tile_row, tile
        own = chosen[minimum(tile // matrix.tiles, chosen.count - 1)]
        return self.tile_row._replace(matrix=own), tile % matrix.tiles

    @property
    def _chosen(self) -> ChosenMatrices | None:
        rows = self.inputs.rows
        return rows.chosen if isinstance(rows, ChosenRows) and rows.layout.kind == "chosen" else None

    def run(self, consume: Callable[[], None]) -> None:
        b, plan, warps = self.b, self.plan, self.plan.window.warps
        pitch = max(k_tiles.pitch for k_tiles in plan.k_tiles)
        self.stream = self._transport(b, plan.stages, self.config.tile_n, pitch, warps)
        self.warp = b.warp_index()
        with b.when(self.warp >= warps, "consumers"):
            b.comment("Producers: stream the weights")
            if not self.p.constant_weights:
                if b.target.sm >= 90 and not self._found:
                    self._prefetch()
                b.wait_for_previous_kernel()
            self._produce()
        with b.otherwise():
            b.comment("Consumers")
            with b.hoisting() if plan.hoists else nullcontext():
                consume()
        for matrix in self.matrices:
            matrix.epilogue.finish_reductions()

    def _prefetch(self) -> None:
        """Weights that earlier kernels may be writing cannot be read yet, but they can come as far as L2."""
        b, matrix, slot, walk = self.b, self.matrices[0], self.stream.row(), Walk(self.b, self.plan.window)
        k_tiles, each = matrix.k_tiles, self.plan.prefetch_bytes // self.stream.rows
        window_bytes = min(walk.window.columns // k_tiles.columns * k_tiles.nbytes, k_tiles.row_bytes)
        first = b.value(walk.own_window) * window_bytes
        nbytes = minimum(k_tiles.row_bytes - first, min(each, window_bytes))
        end = minimum(walk.worker + max(round(each / window_bytes), 1) * walk.workers, matrix.tiles)
        with b.when(slot < self.stream.rows):
            for tile in b.range(walk.worker, end, walk.workers, name="prefetch"):
                buffer, start = matrix.buffer(slot), matrix.start(0, tile, slot, wide=True)
                prefetch_bytes(buffer, start + first.to(u64), nbytes)

    def _produce(self) -> None:
        stream, walk = self.stream, Walk(self.b, self.plan.window)
        with stream.producing(self.plan.stages_in_flight):
            slot = minimum(stream.row(), stream.rows - 1)
            for matrix in self.matrices:
                k_tiles, buffer = matrix.k_tiles, matrix.buffer(slot)
                for round in walk.rounds(self.tiles(matrix)):
                    for tile in walk.tiles(round):
                        tile_row, own = self.locate(matrix, tile)
                        start = matrix.start(tile_row.matrix, own, slot, wide=True)
                        for k_tile, _ in walk.k_tiles(k_tiles, round):
                            offset = start + (k_tile * k_tiles.nbytes).to(u64)
                            stream.fill(buffer, matrix.nbytes, offset, k_tiles.nbytes_of(k_tile))
