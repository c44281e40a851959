"""The activations for GGUF blocks, which a first launch converts to f16 in a workspace.

Each row is scaled by a power of two, so that none overflows or vanishes. Its columns are put in the order in
which the lanes decode the weights, so that no weight has to change lanes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.reduction_group import ReductionGroup, merge_each
from ptxgen.blocks.register_tile import ColumnValues
from ptxgen.blocks.tile_copy import copy_chunk
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile
from ptxgen.blocks.vectors import load_floats, narrow, store_words
from ptxgen.dtypes import f16, f32, u8, u32
from ptxgen.expr import Size, ceil_div
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.halves import powers_of_two
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum
from ptxgen.registry.common.sizes import next_power_of_two, round_up
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import GlobalMatrix, Inputs
from ptxgen.registry.matmul.rows import Rows
from ptxgen.registry.matmul.scheduler import Work
from ptxgen.registry.matmul.stages import TilePlane, Tiles

K_TILE = 256
"""How many columns are decoded together: 64 for each of the four lanes that share a row of weights."""
_PART = 64
"""The columns of x in one stage: 16 of each lane's. A whole k-tile of x would be too large for one."""
_PARTS = K_TILE // _PART
_ROW_BYTES = _PART * f16.bytes
_MMA_K = 16
"""A thread narrows the columns of one MMA at a time: four of each lane's."""
_MAX_THREADS = 512
_MAX_HELD = 4
"""Up to this many of a thread's fragments stay in registers between the two passes over a row."""
_BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"

_Fragment: TypeAlias = tuple[Value, list[list[Value]]]
"""The number of an MMA along a row, and its values."""


class _Narrowing:
    """The launch that converts x, with a CTA for each of `rows`."""

    def __init__(self, b: Builder, rows: Size, k: int, format: QuantizedFormat) -> None:
        self.b, self.k, self.format, self.fragments = b, k, format, _padded(k) // _MMA_K
        b.launch(rows, min(max(next_power_of_two(self.fragments), 32), _MAX_THREADS))
        self.group = ReductionGroup(b, b.threads)
        b.release_next_kernel()
        b.wait_for_previous_kernel()

    def chunks(self, row: Pointer, exists: Value, scale: Pointer) -> Iterator[tuple[Value, Sequence[Value]]]:
        """Store the row's `scale`, and give each 16 bytes of the result with their number in the row."""
        b = self.b
        b.comment("Find the row's amax")
        amax = b.var(u32, 0)
        held = self._read_all(row, exists)
        for _, fours in held or self._read_in_turn(row, exists, "measure"):
            sizes = [abs(x) for four in fours for x in four]
            amax.set(maximum(amax, tree_reduce(sizes, maximum).view(u32)))
        up, down = powers_of_two(self.group.reduce([amax], merge_each(maximum))[0])
        scale.store(down, where=b.thread.x == 0)

        b.comment("Scale it and narrow it")
        for fragment, fours in held or self._read_in_turn(row, exists, "narrow"):
            lanes = [narrow([x * up for x in four], f16) for four in fours]
            with b.when(fragment < self.fragments if held and self.fragments % b.threads else None):
                for half, chunk in enumerate(zip(*lanes, strict=True)):
                    yield fragment * 2 + half, chunk

    def _read_all(self, row: Pointer, exists: Value) -> list[_Fragment]:
        """Load all of this thread's fragments at once, or none if the row is too long for that."""
        b = self.b
        if self.fragments > _MAX_HELD * b.threads:
            return []
        own = [b.thread.x + first for first in range(0, self.fragments, b.threads)]
        wanted = [exists & (i < self.fragments) if self.fragments % b.threads else exists for i in own]
        return [(i, self._read(row, ok, i)) for i, ok in zip(own, wanted, strict=True)]

    def _read_in_turn(self, row: Pointer, exists: Value, name: str) -> Iterator[_Fragment]:
        for fragment in self.b.range(self.b.thread.x, self.fragments, self.b.threads, name=name):
            yield fragment, self._read(row, exists, fragment)

    def _read(self, row: Pointer, exists: Value, fragment: Value) -> list[list[Value]]:
        """Load, for each of a row's four lanes, the four columns that it decodes for this MMA."""
        first = fragment // (K_TILE // _MMA_K) * K_TILE + fragment % 4 * 4
        columns = [first + self.format.run_column(lane, fragment // 4 % _PARTS) for lane in range(4)]
        return [
            load_floats(row + c, 4, exists & (c < self.k) if self.k % K_TILE else exists) for c in columns
        ]


def _padded(k: int) -> int:
    return round_up(k, K_TILE)


class NarrowedTiles(TilePlane):
    """x in a workspace of whole tiles, already swizzled. `load` and `copy` count parts, not k-tiles."""

    takes_tma = True

    def __init__(self, x: GlobalMatrix, tile_m: int, format: QuantizedFormat, whole: bool) -> None:
        """If `whole`, a stage holds a whole k-tile."""
        self.x, self.tile_m, self.format = x, tile_m, format
        self.parts = 1 if whole else _PARTS
        self.stage_bytes = tile_m * K_TILE // self.parts * f16.bytes

    @staticmethod
    def declare(b: Builder, rows: Rows, tile_m: int, k: int) -> dict[str, Pointer]:
        """Declare the workspaces. Where rows come in groups, each group starts a new tile."""
        tiles = rows.max_tile_rows(tile_m)
        return {
            "x_halves": b.workspace("x_halves", u8, (tiles, _padded(k) // _PART, tile_m * _ROW_BYTES)),
            "x_scales": b.workspace("x_scales", f32, (tiles, tile_m)),
        }

    def launch_first(self, b: Builder, inputs: Inputs) -> None:
        """Convert x with a CTA for each row of each tile. Rows that do not exist become zeros."""
        self.b, self.inputs, rows = b, inputs, inputs.rows
        narrowing = _Narrowing(b, rows.max_tile_rows(self.tile_m) * self.tile_m, self.x.depth, self.format)
        local_row = b.block.x % self.tile_m
        matrix, top, end = rows.take(b.block.x // self.tile_m, self.tile_m)
        x, tile = inputs.x_of(self.x.name, matrix), self._tile(matrix, b.value(top))
        source, exists = rows.source(x, local_row + top, end)
        for index, chunk in narrowing.chunks(
            x[source], exists, inputs.workspaces["x_scales"][tile, local_row]
        ):
            start = inputs.workspaces["x_halves"][tile, index // 8, local_row * _ROW_BYTES]
            store_words(start + (index % 8 ^ local_row % 8) * CHUNK_BYTES, chunk)

    def _tile(self, matrix: Index, top: Value) -> Value:
        """Find a tile's index in the workspace. Two groups may share a tile of x, so each group adds one."""
        rows = self.inputs.rows
        each = self.b.value(ceil_div(rows.count, self.tile_m)) if rows.layout.x_has_leading_axis else 1
        return top // self.tile_m + matrix * each

    def allocate(self, stages: int) -> None:
        self.tiles = SharedTile.declare(self.b, "x", f16, self.tile_m, K_TILE // self.parts, stages)

    def begin(self, work: Work) -> None:
        self._parts = self._parts_of(work)

    def _parts_of(self, work: Work) -> Pointer:
        return self.inputs.workspaces["x_halves"][self._tile(work.matrix, work.row)]

    def load(self, work: Work, k_tile: Value, stage: Value, full: MBarrier) -> None:
        to, source = self.tiles.stage(stage).start, self._parts_of(work)[k_tile * (_PARTS // self.parts)]
        self.b.asm(_BULK_COPY, to, source, self.stage_bytes, full.pointer)

    def copy(self, work: Work, k_tile: Value, stage: Index) -> None:
        own, together = self.thread * CHUNK_BYTES, self.threads * CHUNK_BYTES
        to, source = self.tiles.stage(stage).start + own, self._parts[k_tile] + own
        with self.b.when(own < self.stage_bytes if together > self.stage_bytes else None):
            for offset in range(0, self.stage_bytes, together):
                copy_chunk(self.b, to + offset, source + offset, None, None)

    def row_scales(self, work: Work, first: Index, count: int) -> ColumnValues:
        """Load the factors that undo the scaling of this lane's rows of x, among `count` from `first`."""
        scales = self.inputs.workspaces["x_scales"]
        own = scales[self._tile(work.matrix, work.row), self.b.lane % 4 * 2 + first]
        pairs = {row: (own + row).load_vector(2) for row in range(0, count, 8)}
        return ColumnValues({row + i: scale for row, pair in pairs.items() for i, scale in enumerate(pair)})


class NarrowedRows(Tiles):
    """x in a workspace of plain rows, so a row that several experts gather is converted only once."""

    def __init__(self, x: GlobalMatrix, c: GemmConfig, format: QuantizedFormat, gathered: bool, whole: bool):
        """If `whole`, a stage holds a whole k-tile."""
        self.parts = 1 if whole else _PARTS
        halves, stage = GlobalMatrix("x_halves", f16, _padded(x.depth)), K_TILE // self.parts
        super().__init__(halves, replace(c, tile_k=stage), f16.bits, is_x=True, gathered=gathered)
        self.x, self.format, self.takes_tma = x, format, False

    @staticmethod
    def declare(b: Builder, rows: Rows, tile_m: int, k: int) -> dict[str, Pointer]:
        return {
            "x_halves": b.workspace("x_halves", f16, (rows.x_rows, _padded(k))),
            "x_scales": b.workspace("x_scales", f32, (rows.x_rows,)),
        }

    def launch_first(self, b: Builder, inputs: Inputs) -> None:
        narrowing, row = _Narrowing(b, inputs.rows.x_rows, self.x.depth, self.format), b.block.x
        x, scale = inputs.x[self.x.name], inputs.workspaces["x_scales"][row]
        for index, chunk in narrowing.chunks(x[row], row < inputs.rows.x_rows, scale):
            store_words(inputs.workspaces["x_halves"][row, index * (CHUNK_BYTES // f16.bytes)], chunk)

    def begin(self, work: Work) -> None:
        first, end = work.first_k_tile * self.parts, work.end_k_tile * self.parts
        super().begin(replace(work, first_k_tile=first, end_k_tile=end))

    def row_scales(self, work: Work, first: Index, count: int) -> ColumnValues:
        scales, own = self.inputs.workspaces["x_scales"], work.row + self.b.lane % 4 * 2 + first
        rows = [top + i for top in range(0, count, 8) for i in (0, 1)]
        found = {row: self.inputs.rows.source(scales, own + row, work.row_end) for row in rows}
        return ColumnValues(
            {row: scales[index].load(exists, otherwise=1.0) for row, (index, exists) in found.items()}
        )
