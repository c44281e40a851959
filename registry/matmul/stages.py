"""What the tiled main loops keep in shared memory, and how it gets there.

Each buffer has a *plane*: its own ring of stages. A plane knows its size before anything is emitted, so the
rules and the kernel cannot disagree. It is filled by TMA where it can be, and else by the threads' copies.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from ptxgen.blocks import tma, wgmma
from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.tile_copy import TileCopy
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile
from ptxgen.blocks.vectors import load_words, store_words
from ptxgen.dtypes import u8, u32, u64
from ptxgen.ptx import Builder, Index, Pointer, Value, minimum, select
from ptxgen.registry.common.sizes import round_up
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import GlobalMatrix, Inputs
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.scheduler import Schedule, Work
from ptxgen.registry.matmul.split_k import inbox_shape
from ptxgen.registry.matmul.staging import STAGING_BYTES
from ptxgen.targets import Target

BARRIER_BYTES = 1024
"""The shared memory for the mbarriers, and for the padding that aligns the planes."""
BOX_ALIGNMENT = 128
_MIN_X_PARTS = 3

Entries: TypeAlias = dict[int, Pointer]


class Plane(ABC):
    """One buffer's stages in shared memory, and the copies that fill them."""

    b: Builder
    inputs: Inputs
    stage_bytes: int
    """The bytes that arrive for one stage."""
    takes_tma: bool
    fixed_bytes = 0
    """The shared memory that it takes beside its stages."""
    stage_alignment = 1

    @property
    def pitch(self) -> int:
        """The shared memory that one stage takes."""
        return round_up(self.stage_bytes, self.stage_alignment)

    @abstractmethod
    def allocate(self, stages: int) -> None:
        """Declare `stages * pitch + fixed_bytes` bytes. `b` and `inputs` have been set."""

    def allocate_rest(self) -> None:  # noqa: B027
        """Declare the arrays that need little alignment. This runs after every plane's `allocate`."""

    def arriving_bytes(self, work: Work) -> Index:
        """The bytes that `load` brings for one stage, which its mbarrier must expect."""
        return self.stage_bytes

    def use_tma(self, schedule: Schedule) -> Sequence[tma.TmaDescriptor]:
        """Prepare for `load`, and give any tensor maps that it needs."""
        return []

    def load(self, work: Work, k_tile: Value, stage: Value, full: MBarrier) -> None:
        """Start filling a stage by TMA, from one thread. The mbarrier `full` counts the bytes."""
        raise AssertionError("this plane does not come by TMA.")

    def prefetch(self, work: Work, k_tile: Value) -> None:  # noqa: B027
        """Bring what `load` would copy as far as L2, if this plane can."""

    def use_copies(self, thread: Value, threads: int) -> None:
        """Prepare for `begin` and `copy`, which `threads` threads will call together."""
        self.thread, self.threads = thread, threads

    def begin(self, work: Work) -> None:  # noqa: B027
        """Move on to a new tile, whose k-tiles are then copied in order."""

    @abstractmethod
    def copy(self, work: Work, k_tile: Value, stage: Index) -> None:
        """Start this thread's share of filling a stage. What lies outside the buffer arrives as zeros.

        Unless x comes in parts, the `mma` loop also copies k-tiles past the work's end, but never reads them.
        """


class TilePlane(Plane):
    """A swizzled tile, as `ldmatrix` and `wgmma` read it."""

    tiles: SharedTile
    parts = 1
    """How many stages one k-tile takes."""

    def launch_first(self, b: Builder, inputs: Inputs) -> None:
        """Emit any launch that must come before the product's."""


class Tiles(TilePlane):
    """The tiles of a matrix, as it is stored."""

    def __init__(self, matrix: GlobalMatrix, c: GemmConfig, bits: int, is_x: bool, gathered: bool = False):
        """`bits` is the size of one value. An element of the buffer may hold several."""
        self.matrix, self.config, self.is_x = matrix, c, is_x
        self.sharers = c.cluster_n if is_x else c.cluster_m
        """The CTAs of a cluster that need the same tile. Each copies a slice of it to all, by multicast."""
        self.outer = c.tile_m if is_x else c.tile_n // matrix.span
        self._is_halved = c.pair and self.sharers == 2
        """A pair's MMA reads both CTAs' shared memory, so each holds only half of such a tile."""
        if self._is_halved:
            self.outer, self.sharers = self.outer // 2, 1
        self.depth = c.tile_k * bits // matrix.dtype.bits
        self.stage_bytes = self.outer * self.depth * matrix.dtype.bytes
        self.takes_tma = matrix.alignment == CHUNK_BYTES and not gathered
        self._step = c.heights.step if is_x and c.trim else 0
        """Under `trim`, x is copied in slices of this many rows, and slices past its last row are skipped."""

    def allocate(self, stages: int) -> None:
        matrix = self.matrix
        self._buffer = ({**self.inputs.workspaces, **self.inputs.x} if self.is_x else self.inputs.w)[
            matrix.name
        ]
        shape = matrix.stored(self.outer, self.depth)
        self.tiles = SharedTile.declare(self.b, matrix.name, matrix.dtype, *shape, stages)

    def descriptor(self, first: Index = 0) -> wgmma.Descriptor:
        """Make a `wgmma` descriptor of stage 0, from `first` on the outer axis, a multiple of 64."""
        tile = self.tiles
        if self.matrix.k_major:
            return wgmma.Descriptor.of(tile.row_slice(first, tile.rows))
        return wgmma.Descriptor.of(tile.panels(first // tile.panel_columns, tile.columns), transposed=True)

    def use_tma(self, schedule: Schedule) -> list[tma.TmaDescriptor]:
        tiles, buffer, self._schedule = self.tiles, self._buffer, schedule
        self._by_panels = tiles.columns // tiles.panel_columns % self.sharers == 0
        box_rows = self._step or tiles.rows // (1 if self._by_panels else self.sharers)
        self._map = tma.TmaDescriptor.declare(self.b, f"{buffer.name}_map", buffer, tiles, box_rows)
        return [self._map]

    def arriving_bytes(self, work: Work) -> Index:
        if not self._step:
            return self.stage_bytes
        slices = (minimum(work.row_end - work.row, self.outer) + (self._step - 1)) // self._step
        return slices * (self.stage_bytes * self._step // self.outer)

    def prefetch(self, work: Work, k_tile: Value) -> None:
        self._map.prefetch_to_l2(self.tiles, self._own_corner(work, k_tile))

    def _own_corner(self, work: Work, k_tile: Value) -> list[Index]:
        corner = _corner(self._buffer, self.matrix, work, self.is_x, k_tile * self.depth)
        if self._is_halved:
            axis = -2 if self.matrix.k_major else -1
            corner[axis] = corner[axis] + self._schedule.rank * self.outer
        return corner

    def load(self, work: Work, k_tile: Value, stage: Value, full: MBarrier) -> None:
        c, rank, tile = self.config, self._schedule.rank, self.tiles.stage(stage)
        corner = self._own_corner(work, k_tile)
        if self._step:
            for first in range(0, tile.rows, self._step):
                own, row = tile.row_slice(first, self._step), work.row + first
                self._map.load(own, [*corner[:-2], row, corner[-1]], full, where=row < work.row_end)
            return
        if self.sharers == 1:
            self._map.load(tile, corner, full, paired=c.pair)
            return
        rank_m, rank_n = rank % c.cluster_m, rank // c.cluster_m
        if self.is_x:
            index, mask = rank_n, sum(1 << i * c.cluster_m for i in range(c.cluster_n)) << rank_m
        else:
            index, mask = rank_m, (1 << c.cluster_m) - 1 << rank_n * c.cluster_m
        if self._by_panels:
            columns = tile.columns // self.sharers
            tile = tile.panels(index * (columns // tile.panel_columns), columns)
            corner[-1] = corner[-1] + index * columns
        else:
            tile = tile.row_slice(index * self._map.box_rows, self._map.box_rows)
            corner[-2] = corner[-2] + index * self._map.box_rows
        self._map.load(tile, corner, full, multicast=mask)

    def use_copies(self, thread: Value, threads: int) -> None:
        self._copy = TileCopy(self.b, self.tiles, thread, threads)

    def begin(self, work: Work) -> None:
        b, matrix, copy, rows = self.b, self.matrix, self._copy, self.inputs.rows
        source, origin, end = locate(self.inputs, matrix, work, self.is_x)
        self._outer_left = None if isinstance(end, int) and end % self.outer == 0 else b.value(end) - origin
        k = work.first_k_tile * self.depth
        k_end = matrix.depth if work.split is None else minimum(work.end_k_tile * self.depth, matrix.depth)
        self._k_left = b.var(u32, k_end - k)
        row, column = matrix.stored(origin, k)
        self._stride, self._indices, first = source.strides[0], None, copy.row + row
        if self.is_x and rows.layout.gathered:
            self._indices = [rows.source(source, first + offset, end)[0] for offset in copy.rows]
            first, self._x_rows = b.value(0), source.shape[0]
        self._start = source[first] + (copy.column + column)
        self._cursor = b.var(u64, self._start.address)

    def copy(self, work: Work, k_tile: Value, stage: Index) -> None:
        self.copy_next(stage)

    def copy_next(self, stage: Index) -> None:
        """Copy the next k-tile into a stage. Past the work's last k-tile, this writes zeros."""
        matrix, copy, tile = self.matrix, self._copy, self.tiles.stage(stage)
        k_left = self._k_left.multiple_of(math.gcd(matrix.depth, self.depth))
        rows, columns = matrix.stored(self._outer_left, k_left)
        start = self._start.at(self._cursor.multiple_of(self._start.alignment))
        each_row = [start + row * self._stride for row in self._indices or copy.rows]
        exist = [i < self._x_rows for i in self._indices] if self._indices else copy.rows_within(rows)
        step = max(self._step, copy.rows.step) if self._step else tile.rows
        for first in range(0, tile.rows, step):
            with self.b.when(rows > first if rows is not None and first else None):
                copy.start_rows(tile, each_row, exist, columns, among=range(first, first + step))
        self._cursor += (self.depth if matrix.k_major else self.depth * self._stride) * matrix.dtype.bytes
        self._k_left -= self.depth


def locate(inputs: Inputs, matrix: GlobalMatrix, work: Work, is_x: bool) -> tuple[Pointer, Value, Index]:
    """Find a tile's matrix, and where the tile starts and the matrix ends on the outer axis."""
    if is_x:
        return inputs.x_of(matrix.name, work.matrix), work.row, work.row_end
    source = inputs.w_of(work.matrix)[matrix.name]
    return source, work.column // matrix.span, source.shape[0 if matrix.k_major else 1]


def _corner(buffer: Pointer, matrix: GlobalMatrix, work: Work, is_x: bool, k: Value) -> list[Index]:
    """A box's coordinates, for TMA."""
    within = matrix.stored(work.row if is_x else work.column // matrix.span, k)
    return [*[work.matrix] * (len(buffer.shape) - 2), *within]


def unswizzled(start: Pointer, rows: int, columns: int) -> SharedTile:
    """A plain box, for TMA to fill with one copy."""
    return SharedTile(start.cast(u8), start.dtype, rows, columns, columns * start.dtype.bytes, 0)


class TablePlane(Plane):
    """A plain box of scales or zero points: `[groups, tile_n]` for weights, `[tile_m, groups]` for x."""

    stage_alignment = BOX_ALIGNMENT

    def __init__(self, table: GlobalMatrix, c: GemmConfig, group: int, is_x: bool, gathered: bool = False):
        self.table, self.tile_k, self.group, self.is_x = table, c.tile_k, group, is_x
        self._copy_bytes = CHUNK_BYTES if not is_x else 4 if table.alignment >= 4 else 1
        least = CHUNK_BYTES // table.dtype.bytes if is_x and c.engine == "wgmma" and not gathered else 1
        self.groups = max(c.tile_k // group, least)
        """A row of a TMA box has at least 16 bytes, so several k-tiles may each load the same groups."""
        self.shape = table.stored(c.tile_m if is_x else c.tile_n // table.span, self.groups)
        self.stage_bytes = math.prod(self.shape) * table.dtype.bytes
        self.takes_tma = table.alignment == CHUNK_BYTES and not gathered

    def allocate(self, stages: int) -> None:
        name, dtype = self.table.name, self.table.dtype
        self._buffer = (self.inputs.x if self.is_x else self.inputs.w)[name]
        self._memory = self.b.shared(name, dtype, (stages, self.pitch // dtype.bytes), BOX_ALIGNMENT)

    def entries(self, stage: Index, k_tile: Value, k: int, first: Value, offsets: Iterable[int]) -> Entries:
        """Point at the entries for column `k` of the k-tile, at these offsets from outer index `first`."""
        outer_stride, group_stride = self.table.stored(self.shape[1], 1)
        group: Index = k // self.group
        if self.groups > 1 and self.groups * self.group > self.tile_k:
            group = (k_tile * self.tile_k + k) // self.group % self.groups
        own = self._memory[stage] + first * outer_stride + group * group_stride
        return {offset: own + offset * outer_stride for offset in offsets}

    def entry(self, stage: Index, outer: Index, group: Index) -> Pointer:
        """Point at one entry. The k-tile must hold whole groups, and `group` counts from its first."""
        row, column = self.table.stored(outer, group)
        return self._memory[stage] + row * self.shape[1] + column

    def use_tma(self, schedule: Schedule) -> list[tma.TmaDescriptor]:
        b, buffer = self.b, self._buffer
        strides = [stride * buffer.dtype.bytes for stride in buffer.strides[-2::-1]]
        box = [*self.shape[::-1], *[1] * (len(buffer.shape) - 2)]
        address = b.tensor_map(f"{buffer.name}_map", buffer, buffer.shape[::-1], strides, box)
        self._map = tma.TmaDescriptor(b, address, self.shape[0])
        return [self._map]

    def prefetch(self, work: Work, k_tile: Value) -> None:
        corner = _corner(self._buffer, self.table, work, self.is_x, self._first_group(k_tile))
        self._map.prefetch_to_l2(unswizzled(self._memory[0], *self.shape), corner)

    def load(self, work: Work, k_tile: Value, stage: Value, full: MBarrier) -> None:
        corner = _corner(self._buffer, self.table, work, self.is_x, self._first_group(k_tile))
        self._map.load(unswizzled(self._memory[stage], *self.shape), corner, full)

    def begin(self, work: Work) -> None:
        matrix, origin, end = locate(self.inputs, self.table, work, self.is_x)
        each, self._own = self._copy_bytes // self.table.dtype.bytes, []
        outer_stride, self._group_stride = self.table.stored(*matrix.strides)
        for first in range(0, math.prod(self.shape), self.threads * each):
            entry = self.thread * each + first
            outer, group = self.table.stored(entry // self.shape[1], entry % self.shape[1])
            index = origin + outer
            index, exists = self.inputs.rows.source(matrix, index, end) if self.is_x else (index, index < end)
            self._own.append((entry, matrix + index * outer_stride, exists, group))

    def copy(self, work: Work, k_tile: Value, stage: Index) -> None:
        b, nbytes, first_group = self.b, self._copy_bytes, self._first_group(k_tile)
        for entry, start, exists, own_group in self._own:
            group = own_group + first_group
            source, wanted = start + group * self._group_stride, exists & (group < self.table.depth)
            to, takes_part = self._memory[stage] + entry, entry < math.prod(self.shape)
            if nbytes == 1:
                to.cast(u8).store(source.cast(u8).load(wanted & takes_part), takes_part)
            elif b.supports("cp.async"):
                size = select(wanted, nbytes, 0)
                b.asm("cp.async.ca.shared.global", to, source, nbytes, size, where=takes_part)
            else:
                store_words(to, load_words(source, nbytes // 4, wanted & takes_part), takes_part)

    def _first_group(self, k_tile: Value) -> Value:
        return k_tile // (self.groups * self.group // self.tile_k) * self.groups


class Stages:
    """All the planes of one kernel, and how deep each one's ring is.

    Where x takes several stages for a k-tile, the weights go whole into registers at its start. The `mma`
    loop then needs one stage of them, and the `wgmma` loop gives x all the room that they leave.
    """

    def __init__(
        self,
        x: TilePlane,
        x_scales: TablePlane | None,
        w: Sequence[Plane],
        c: GemmConfig,
        layout: RowLayout,
        target: Target,
    ) -> None:
        self.x, self.x_scales, self.w = x, x_scales, w
        self.with_w = [*filter(None, [x_scales]), *w]
        """The planes that move in step with the weights: all but x's."""
        self.planes = [x, *self.with_w]
        self.takes_tma = all(plane.takes_tma for plane in self.planes)
        self.copied_bytes = sum(plane.stage_bytes for plane in self.planes if not plane.takes_tma)
        w_bytes = sum(plane.stage_bytes for plane in w if not isinstance(plane, TablePlane))
        self.tile_bytes = x.parts * x.stage_bytes + w_bytes
        """The bytes that arrive for one k-tile, not counting the tables."""
        is_wgmma = c.engine == "wgmma"
        self.x_stages, self.w_stages = c.stages, 1 if x.parts > 1 and not is_wgmma else c.stages
        rest = self.w_stages * sum(plane.pitch for plane in self.with_w) + BARRIER_BYTES + layout.shared_bytes
        rest += sum(plane.fixed_bytes for plane in w)
        if c.is_warp_specialised and c.blocks == 1:
            rest += 4 * c.consumers * STAGING_BYTES
        if c.scheduler == "in_cluster":
            rest += math.prod(inbox_shape(c)) * u32.bytes
        if x.parts > 1 and is_wgmma:
            fitting = (target.shared_bytes_each(c.blocks) - rest) // x.pitch
            self.x_stages = max(min(x.parts * c.stages, fitting), _MIN_X_PARTS)
        self.shared_bytes = rest + self.x_stages * x.pitch
        """The min shared memory that the kernel needs, with the mbarriers and the epilogue's staging."""

    def allocate(self, b: Builder, inputs: Inputs) -> None:
        """Declare every plane. The swizzled ones come first, since they need the most alignment."""
        self.inputs = inputs
        for plane in sorted(self.planes, key=lambda plane: not isinstance(plane, TilePlane)):
            plane.b, plane.inputs = b, inputs
            plane.allocate(self.x_stages if plane is self.x else self.w_stages)
        self.x.allocate_rest()
