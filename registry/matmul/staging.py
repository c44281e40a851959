"""An epilogue's tensors pass through shared memory, so that they come and go in whole lines.

A warp cuts its accumulators into subtiles, and has slots of its own for a few subtiles of each tensor. So
warps never wait for each other. With TMA, the first subtiles of an input arrive while the main loop runs, and
the rest are brought as far as L2.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ptxgen.blocks import tma
from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.register_tile import Block
from ptxgen.blocks.tile_copy import TileCopy
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile, store_matrices
from ptxgen.blocks.vectors import store_words
from ptxgen.dtypes import s32, u32
from ptxgen.epilogue import Tail, elements
from ptxgen.ptx import Pointer, Value
from ptxgen.registry.matmul.scheduler import Schedule, Work

STAGING_BYTES = 4096
"""The shared memory that every configuration leaves for each warp."""

_SUBTILE_BYTES = STAGING_BYTES // 2
_WIDEST_ROW = 128
_BARRIER_BYTES = 8


@dataclass(frozen=True)
class StagingPlan:
    """Which tensors are staged, in subtiles of what shape, and how many slots each has."""

    rows: int
    columns: int
    inputs: Collection[str]
    input_slots: int
    outputs: Collection[str]
    output_slots: int
    warp_bytes: int
    """The shared memory that one warp's slots take."""


def plan_staging(
    epilogue: Tail, warp_tile: Block, warp_tiles: int, room: int, fetches: bool
) -> StagingPlan | None:
    """Find the largest subtiles that fit in a warp's `room`. If none do, stage only the outputs."""
    if any(side % 16 for side in warp_tile):
        return None
    outputs = _stageable(epilogue, epilogue.outputs, warp_tile[1])
    inputs = _stageable(epilogue, epilogue.tensors, warp_tile[1]) if fetches else {}
    for rows, columns in _subtile_shapes(warp_tile, [*inputs.values(), *outputs.values()]):
        each_input = sum(int(rows * columns * density) for density in inputs.values())
        each_output = sum(int(rows * columns * density) for density in outputs.values())
        subtiles = warp_tiles * math.prod(warp_tile) // (rows * columns)
        for input_slots in (count for count in range(subtiles, 0, -1) if subtiles % count == 0):
            for output_slots in range(min(subtiles, 2), 0, -1):
                nbytes = input_slots * each_input + output_slots * each_output
                if nbytes + input_slots * len(inputs) * _BARRIER_BYTES <= room:
                    return StagingPlan(rows, columns, inputs, input_slots, outputs, output_slots, nbytes)
    return plan_staging(epilogue, warp_tile, warp_tiles, room, fetches=False) if inputs else None


def _stageable(epilogue: Tail, buffers: Mapping[str, Pointer], columns: int) -> dict[str, float]:
    """Pick the buffers whose rows are multiples of 16 bytes, with their bytes per accumulator column."""
    densities = {name: buffer.dtype.bytes / epilogue.spans[name] for name, buffer in buffers.items()}
    return {
        name: density
        for name, density in densities.items()
        if buffers[name].alignment >= CHUNK_BYTES
        and buffers[name].dtype != s32
        and math.gcd(epilogue.frame.columns, columns, 32) * density % CHUNK_BYTES == 0
    }


def _subtile_shapes(warp_tile: Block, densities: Sequence[float]) -> Iterator[Block]:
    if not densities:
        return
    columns = math.gcd(warp_tile[1], int(_WIDEST_ROW / max(densities)))
    rows = math.gcd(warp_tile[0], int(_SUBTILE_BYTES / (columns * max(densities))))
    while columns >= 16 and columns * min(densities) >= CHUNK_BYTES:
        yield rows, columns
        rows, columns = (rows // 2, columns) if rows > 16 else (rows, columns // 2)


@dataclass(frozen=True)
class WarpOutput:
    """Where one warp's accumulators are: its corner, and those of its subtiles counted from there."""

    work: Work
    warp: Value
    row: Value
    column: Value
    subtiles: Sequence[Block]


class _Slots:
    """Every warp's slots for one tensor."""

    def __init__(self, staging: "Staging", name: str, memory: Pointer, count: int) -> None:
        self.b, self.epilogue, self.schedule = staging.b, staging.epilogue, staging.schedule
        self.name, self.count, plan = name, count, staging.plan
        self.buffer, self.span = self.epilogue.buffers[name], self.epilogue.spans[name]
        self.first = SharedTile.over(memory, self.buffer.dtype, plan.rows, plan.columns // self.span)

    def tile(self, own: WarpOutput, index: int) -> SharedTile:
        return self.first.stage(own.warp * self.count).stage(index % self.count)

    def lane_offset(self) -> Value:
        """Where this lane's two elements of an 8 x 8 block lie in a slot."""
        return self.first.offset_of(self.b.lane // 4, self.b.lane % 4 * (2 // self.span))

    def corner(self, own: WarpOutput, index: int) -> list[Value]:
        """A subtile's coordinates in the tensor."""
        batch = [self.b.value(own.work.matrix)] if self.schedule.rows.layout.y_has_leading_axis else []
        top, left = own.subtiles[index]
        return [*batch, own.row + top, (own.column + left) // self.span]


class _StagedInput(_Slots):
    def __init__(self, staging: "Staging", name: str, memory: Pointer) -> None:
        super().__init__(staging, name, memory, staging.plan.input_slots)
        self.map = tma.TmaDescriptor.declare(self.b, f"{name}_input_map", self.buffer, self.first)
        self.full = MBarrier.array(self.b, f"{name}_full", staging.warps * self.count, 1)
        self.parity = self.b.var(u32, 0)

    def start(self, own: WarpOutput) -> None:
        with self.b.when(self.epilogue.is_read(self.name)), self.b.when(tma.elect(self.b)):
            for index in range(len(own.subtiles)):
                if index < self.count:
                    self._load(own, index)
                else:
                    self.map.prefetch_to_l2(self.first, self.corner(own, index))

    def take(self, own: WarpOutput, index: int, blocks: Sequence[Block]) -> dict[Block, elements.Fetched]:
        """Read a subtile into registers, and let a later one have its slot."""
        b, is_read = self.b, self.epilogue.is_read(self.name)
        with b.when(is_read):
            self._barrier(own, index).wait(self.parity)
        if (index + 1) % self.count == 0:
            self.parity ^= 1
        tile, offset = self.tile(own, index), self.lane_offset()
        taken = {
            (row, column): elements.fetch(tile.at(offset, row, column // self.span), 2 // self.span, is_read)
            for row, column in blocks
        }
        tma.finish_reads(b)
        b.sync_warp()
        if index + self.count < len(own.subtiles):
            with b.when(is_read), b.when(tma.elect(b)):
                self._load(own, index + self.count)
        return taken

    def _barrier(self, own: WarpOutput, index: int) -> MBarrier:
        return self.full[own.warp * self.count][index % self.count]

    def _load(self, own: WarpOutput, index: int) -> None:
        full = self._barrier(own, index)
        full.arrive_expecting(self.first.nbytes)
        self.map.load(self.tile(own, index), self.corner(own, index), full)


class _StagedOutput(_Slots):
    def __init__(self, staging: "Staging", name: str, memory: Pointer) -> None:
        super().__init__(staging, name, memory, staging.plan.output_slots)
        self.map = None
        if staging.by_tma:
            self.map = tma.TmaDescriptor.declare(self.b, f"{name}_map", self.buffer, self.first)

    def fill(self, own: WarpOutput, index: int, blocks: Mapping[Block, Sequence[Value]]) -> None:
        tile = self.tile(own, index)
        if (tile.dtype.bits, self.span) == (16, 1) and self.b.supports("stmatrix"):
            offset = tile.ldmatrix_offset(self.b.lane, "column_major")
            for row, column in blocks:
                if row % 16 == column % 16 == 0:
                    square = [value for j in (0, 8) for i in (0, 8) for value in blocks[row + i, column + j]]
                    store_matrices(tile.at(offset, row, column), elements.to_words(square, tile.dtype))
        else:
            offset = self.lane_offset()
            for (row, column), values in blocks.items():
                elements.store(tile.at(offset, row, column // self.span), values)

    def send(self, own: WarpOutput, index: int) -> None:
        """Copy a subtile to global memory. With TMA one lane calls this, and otherwise the whole warp."""
        tile = self.tile(own, index)
        if self.map:
            self.map.store(tile, self.corner(own, index))
            return
        lanes, (top, left) = TileCopy(self.b, tile, self.b.lane, 32), own.subtiles[index]
        corner = own.row + top + lanes.row, own.column + left + lanes.column * self.span
        width = tile.chunk_columns * self.span
        patch = self.epilogue.patch(*corner, width=width, **self.schedule.bounds(own.work))
        with self.b.when(lanes.row < tile.rows if lanes.rows.step > tile.rows else None):
            for row in lanes.rows:
                chunk = lanes.chunk(tile, row).cast(u32).load_vector(4)
                store_words(patch.pointer(self.name, row, 0), chunk, patch.inside(row, 0))


class Staging:
    """A CTA's slots for all the staged inputs and outputs."""

    def __init__(
        self, epilogue: Tail, schedule: Schedule, plan: StagingPlan, memory: Pointer, warps: int, by_tma: bool
    ) -> None:
        """`memory` holds `plan.warp_bytes` for each warp, and is aligned to 1024 bytes."""
        self.b, self.epilogue, self.schedule = epilogue.b, epilogue, schedule
        self.plan, self.warps, self.by_tma = plan, warps, by_tma
        streams = [(name, True) for name in plan.inputs] + [(name, False) for name in plan.outputs]
        # The widest rows come first, because their swizzle needs the most alignment.
        streams.sort(key=lambda stream: epilogue.spans[stream[0]] / epilogue.buffers[stream[0]].dtype.bytes)
        slots = []
        for name, is_input in streams:
            slots.append((_StagedInput if is_input else _StagedOutput)(self, name, memory))
            memory = slots[-1].first.stage(warps * slots[-1].count).start
        self.inputs = [each for each in slots if isinstance(each, _StagedInput)]
        self.outputs = [each for each in slots if isinstance(each, _StagedOutput)]

    def send(
        self, own: WarpOutput, index: int, results: Mapping[Block, Mapping[str, Sequence[Value]]]
    ) -> None:
        """Send off one subtile of every staged output. `results` is by block within the subtile."""
        b, count = self.b, self.plan.output_slots
        if not self.outputs:
            return
        if index == 0 or index >= count:  # The first waits for the tile before, whose stores are long gone.
            if self.by_tma:
                tma.wait_for_stores(b, count - 1 if index else 0)
            b.sync_warp()
        for output in self.outputs:
            output.fill(own, index, {block: named[output.name] for block, named in results.items()})
        if self.by_tma:
            tma.publish_writes(b)
        b.sync_warp()
        with b.when(tma.elect(b) if self.by_tma else None):
            for output in self.outputs:
                output.send(own, index)
            if self.by_tma:
                tma.commit_stores(b)
