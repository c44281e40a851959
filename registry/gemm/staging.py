"""An epilogue's tensors pass through shared memory, so that they come and go in whole lines.

A warp cuts its sums into pieces, and has slots of its own for a few pieces of each tensor. So warps never
wait for each other. With TMA, the first pieces of an input arrive while the main loop runs, and the rest are
brought as far as L2.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ptxgen import epilogue as ep
from ptxgen.blocks import tma
from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.tile_copy import TileCopy
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile, store_matrices
from ptxgen.blocks.vectors import store_words
from ptxgen.dtypes import s32, u32
from ptxgen.epilogue import elements
from ptxgen.ptx import Pointer, Value
from ptxgen.registry.gemm.scheduler import Schedule, Work

Offset: TypeAlias = tuple[int, int]
"""Rows down and accumulator's columns across."""

STAGING_BYTES = 4096
"""The shared memory that every configuration leaves for each warp."""

_PIECE_BYTES = STAGING_BYTES // 2
_WIDEST_ROW = 128
_BARRIER_BYTES = 8


@dataclass(frozen=True)
class Plan:
    """Which tensors are staged, in pieces of what shape, and how many slots each has."""

    rows: int
    columns: int
    inputs: Sequence[str]
    input_slots: int
    outputs: Sequence[str]
    output_slots: int
    tile_bytes: int
    """Of one warp's slots."""


def plan(tail: ep.Tail, rectangle: Offset, rectangles: int, room: int, fetches: bool) -> Plan | None:
    """The largest pieces that fit in a warp's `room`. If there are none, the inputs are left out."""
    if any(side % 16 for side in rectangle):
        return None
    outputs = _stageable(tail, tail.outputs, rectangle[1])
    inputs = _stageable(tail, tail.tensors, rectangle[1]) if fetches else {}
    for rows, columns in _piece_shapes(rectangle, [*inputs.values(), *outputs.values()]):
        each_input = sum(int(rows * columns * density) for density in inputs.values())
        each_output = sum(int(rows * columns * density) for density in outputs.values())
        pieces = rectangles * math.prod(rectangle) // (rows * columns)
        for input_slots in (count for count in range(pieces, 0, -1) if pieces % count == 0):
            for output_slots in range(min(pieces, 2), 0, -1):
                nbytes = input_slots * each_input + output_slots * each_output
                if nbytes + input_slots * len(inputs) * _BARRIER_BYTES <= room:
                    return Plan(rows, columns, [*inputs], input_slots, [*outputs], output_slots, nbytes)
    return plan(tail, rectangle, rectangles, room, fetches=False) if inputs else None


def _stageable(tail: ep.Tail, buffers: Mapping[str, Pointer], columns: int) -> dict[str, float]:
    """Those whose rows are whole chunks, with the bytes that each has for a column of the accumulator."""
    densities = {name: buffer.dtype.bytes / tail.spans[name] for name, buffer in buffers.items()}
    return {
        name: density
        for name, density in densities.items()
        if buffers[name].alignment >= CHUNK_BYTES
        and buffers[name].dtype != s32
        and math.gcd(tail.frame.columns, columns, 32) * density % CHUNK_BYTES == 0
    }


def _piece_shapes(rectangle: Offset, densities: Sequence[float]) -> Iterator[Offset]:
    if not densities:
        return
    columns = math.gcd(rectangle[1], int(_WIDEST_ROW / max(densities)))
    rows = math.gcd(rectangle[0], int(_PIECE_BYTES / (columns * max(densities))))
    while columns >= 16 and columns * min(densities) >= CHUNK_BYTES:
        yield rows, columns
        rows, columns = (rows // 2, columns) if rows > 16 else (rows, columns // 2)


@dataclass(frozen=True)
class Place:
    """Where one warp's sums are: its corner, and those of its pieces counted from there."""

    work: Work
    warp: Value
    row: Value
    column: Value
    pieces: Sequence[Offset]


class _Slots:
    """Every warp's slots for one tensor."""

    def __init__(self, tail: ep.Tail, schedule: Schedule, name: str, first: SharedTile, count: int) -> None:
        self.b, self.tail, self.schedule = tail.b, tail, schedule
        self.name, self.span, self.first, self.count = name, tail.spans[name], first, count

    def tile(self, place: Place, index: int) -> SharedTile:
        return self.first.stage(place.warp * self.count).stage(index % self.count)

    def lane_place(self) -> Value:
        """Of this lane's part of an 8 x 8 block of sums."""
        return self.first.place(self.b.lane // 4, self.b.lane % 4 * (2 // self.span))

    def corner(self, place: Place, index: int) -> list[Value]:
        """A piece's coordinates in the tensor."""
        batch = [] if self.schedule.batch is None else [self.b.value(place.work.matrix)]
        top, left = place.pieces[index]
        return [*batch, place.row + top, (place.column + left) // self.span]


class _Incoming(_Slots):
    def __init__(
        self, tail: ep.Tail, schedule: Schedule, name: str, first: SharedTile, count: int, warps: int
    ):
        super().__init__(tail, schedule, name, first, count)
        self.map = tma.TensorMap.declare(self.b, f"{name}_input_map", tail.buffers[name], first)
        self.full = MBarrier.array(self.b, f"{name}_full", warps * count, 1)
        self.parity = self.b.var(u32, 0)

    def start(self, place: Place) -> None:
        with self.b.when(self.tail.is_read(self.name)), self.b.when(tma.elect(self.b)):
            for index in range(len(place.pieces)):
                if index < self.count:
                    self._load(place, index)
                else:
                    self.map.bring_near(self.first, self.corner(place, index))

    def take(self, place: Place, index: int, blocks: Sequence[Offset]) -> dict[Offset, elements.Fetched]:
        """Read a piece into registers, and let a later one have its slot."""
        b, is_read = self.b, self.tail.is_read(self.name)
        with b.when(is_read):
            self._barrier(place, index).wait(self.parity)
        if (index + 1) % self.count == 0:
            self.parity ^= 1
        tile, mine = self.tile(place, index), self.lane_place()
        taken = {
            (down, across): elements.fetch(tile.at(mine, down, across // self.span), 2 // self.span, is_read)
            for down, across in blocks
        }
        tma.finish_reads(b)
        b.sync_warp()
        if index + self.count < len(place.pieces):
            with b.when(is_read), b.when(tma.elect(b)):
                self._load(place, index + self.count)
        return taken

    def _barrier(self, place: Place, index: int) -> MBarrier:
        return self.full[place.warp * self.count][index % self.count]

    def _load(self, place: Place, index: int) -> None:
        full = self._barrier(place, index)
        full.arrive_expecting(self.first.nbytes)
        self.map.load(self.tile(place, index), self.corner(place, index), full)


class _Outgoing(_Slots):
    def __init__(
        self, tail: ep.Tail, schedule: Schedule, name: str, first: SharedTile, count: int, by_tma: bool
    ):
        super().__init__(tail, schedule, name, first, count)
        self.map = tma.TensorMap.declare(self.b, f"{name}_map", tail.buffers[name], first) if by_tma else None

    def fill(self, place: Place, index: int, blocks: Mapping[Offset, Sequence[Value]]) -> None:
        tile = self.tile(place, index)
        if (tile.dtype.bits, self.span) == (16, 1) and self.b.supports("stmatrix"):
            mine = tile.matrix_place(self.b.lane, "down")
            for down, across in blocks:
                if down % 16 == across % 16 == 0:
                    square = [value for j in (0, 8) for i in (0, 8) for value in blocks[down + i, across + j]]
                    store_matrices(tile.at(mine, down, across), elements.to_words(square, tile.dtype))
        else:
            mine = self.lane_place()
            for (down, across), values in blocks.items():
                elements.store(tile.at(mine, down, across // self.span), values)

    def send(self, place: Place, index: int) -> None:
        """With TMA, one lane calls this. Without, the whole warp does."""
        tile = self.tile(place, index)
        if self.map:
            self.map.store(tile, self.corner(place, index))
            return
        lanes, (top, left) = TileCopy(self.b, tile, self.b.lane, 32), place.pieces[index]
        corner = place.row + top + lanes.row, place.column + left + lanes.column * self.span
        patch = self.tail.patch(
            *corner, width=tile.chunk_columns * self.span, **self.schedule.bounds(place.work)
        )
        with self.b.when(lanes.row < tile.rows if lanes.rows.step > tile.rows else None):
            for down in lanes.rows:
                chunk = lanes.chunk(tile, down).cast(u32).load_vector(4)
                store_words(patch.pointer(self.name, down, 0), chunk, patch.inside(down, 0))


class Staging:
    def __init__(
        self, tail: ep.Tail, schedule: Schedule, plan: Plan, memory: Pointer, warps: int, by_tma: bool
    ) -> None:
        """`memory` holds `plan.tile_bytes` for each warp, and is aligned to 1024 bytes."""
        self.b, self.plan, self.by_tma = tail.b, plan, by_tma
        self.inputs: list[_Incoming] = []
        self.outputs: list[_Outgoing] = []
        streams = [(name, True) for name in plan.inputs] + [(name, False) for name in plan.outputs]
        # The widest rows come first, because their swizzle needs the most alignment.
        streams.sort(key=lambda stream: tail.spans[stream[0]] / tail.buffers[stream[0]].dtype.bytes)
        for name, is_input in streams:
            first = SharedTile.over(
                memory, tail.buffers[name].dtype, plan.rows, plan.columns // tail.spans[name]
            )
            count = plan.input_slots if is_input else plan.output_slots
            if is_input:
                self.inputs.append(_Incoming(tail, schedule, name, first, count, warps))
            else:
                self.outputs.append(_Outgoing(tail, schedule, name, first, count, by_tma))
            memory = first.stage(warps * count).start

    def send(self, place: Place, index: int, results: Mapping[Offset, Mapping[str, Sequence[Value]]]) -> None:
        """Send off one piece of every staged output. `results` is by offset within the piece."""
        b, count = self.b, self.plan.output_slots
        if not self.outputs:
            return
        if index == 0 or index >= count:  # the first waits for all of the tile before, which are long gone
            if self.by_tma:
                tma.wait_for_stores(b, count - 1 if index else 0)
            b.sync_warp()
        for output in self.outputs:
            output.fill(place, index, {offset: block[output.name] for offset, block in results.items()})
        if self.by_tma:
            tma.publish_writes(b)
        b.sync_warp()
        with b.when(tma.elect(b) if self.by_tma else None):
            for output in self.outputs:
                output.send(place, index)
            if self.by_tma:
                tma.commit_stores(b)
