"""The GEMM on `mma.sync`, for every target: all warps copy some steps ahead, and all multiply.

`run_steps` is the pipeline. Where a side's fragments come from is a `Source`; `DenseSource` is the one
for a plain operand.
"""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Protocol, TypeAlias

from ptxgen.blocks.mma import Atom
from ptxgen.blocks.tile_copy import TileCopy, commit_copies, wait_for_copies
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile, load_matrices
from ptxgen.dtypes import f32, u8, u32, u64
from ptxgen.ptx import Builder, Index, Value, Var, minimum, permute_bytes, select
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.long_sums import sum_in_runs
from ptxgen.registry.gemm.operands import Operand
from ptxgen.registry.gemm.output import Output, Sums
from ptxgen.registry.gemm.partials import Partials
from ptxgen.registry.gemm.scheduler import Schedule, Work
from ptxgen.registry.indices import load_index

SLICE_BYTES = 2 * CHUNK_BYTES
"""How much of k the warps hold in registers at a time."""

Fragments: TypeAlias = Mapping[tuple[int, int], Value]
"""One slice of a side: a register for each 8 of the outer axis (0, 8, ...) and each of two chunks of k."""


class Source(Protocol):
    def begin(self, work: Work, first: Value) -> None:
        """Turn to a new tile, of which this warp multiplies from `first` on along the outer axis."""

    def copy_next(self, stage: Index) -> None:
        """Start copying the next step. Past the work's end, the stage must still be written."""

    def fragments(self, stage: Index, index: int) -> Fragments:
        """This warp's part of the step's `index`th slice."""


def emit(
    b: Builder,
    schedule: Schedule,
    atom: Atom,
    left: Source,
    right: Source,
    output: Output,
    *,
    in_runs: bool = False,
) -> None:
    """The whole kernel, after its launch and the sources' tiles have been declared."""
    c, partials = schedule.config, Partials(b, schedule)
    warp, warps_down = b.thread.x // 32, c.tile_m // c.part_m
    down, across = warp % warps_down * c.part_m, warp // warps_down * c.part_n

    def multiply(run: Work) -> list[Value]:
        left.begin(run, down)
        right.begin(run, across)
        return list(chain(*multiply_tile(b, c, atom, left, right, run.end_step - run.first_step).values()))

    b.release_next_kernel()
    b.wait_for_previous_kernel()
    schedule.start()
    for work in schedule.works():
        sums = sum_in_runs(schedule, work, multiply) if in_runs else multiply(work)
        blocks = {offset: sums[2 * i : 2 * i + 2] for i, offset in enumerate(_blocks(c))}
        with partials.joined(work, warp, sums):
            output.write(work, warp, Sums(work.row + down, work.column + across, blocks))
        if c.scheduler == "stream_k":
            b.barrier()


def _blocks(c: GemmConfig) -> list[tuple[int, int]]:
    """A warp's 8 x 8 blocks of sums. An atom's two stay neighbours, as its registers must be."""
    tops, columns = range(0, c.part_m, 16), range(0, c.part_n, 8)
    return [(down, across) for top in tops for across in columns for down in (top, top + 8)]


def multiply_tile(
    b: Builder, c: GemmConfig, atom: Atom, left: Source, right: Source, steps: Index
) -> dict[tuple[int, int], list[Var]]:
    """A warp's sums."""
    slices = c.tile_k * atom.bits // (8 * SLICE_BYTES)
    sums = {offset: [b.var(atom.sums, 0), b.var(atom.sums, 0)] for offset in _blocks(c)}
    run_steps(b, c, slices, left, right, steps, lambda _, x, y: multiply_slice(atom, sums, x, y))
    return sums


def run_steps(
    b: Builder,
    c: GemmConfig,
    slices: int,
    left: Source,
    right: Source,
    steps: Index,
    multiply: Callable[[int, Fragments, Fragments], None],
) -> None:
    """Hand each of a step's `slices` to `multiply`, with its index, while the next one's fragments load."""

    def copy_next(stage: Index) -> None:
        left.copy_next(stage)
        right.copy_next(stage)
        commit_copies(b)

    b.comment("Fill all stages but one")
    for stage in range(c.stages - 1):
        copy_next(stage)
    reading, writing = b.var(u32, 0), b.var(u32, c.stages - 1)
    wait_for_copies(b, c.stages - 2)
    b.barrier()
    carried = [{key: b.var(u32, x) for key, x in side.fragments(0, 0).items()} for side in (left, right)]

    b.comment("Multiply one step, and refill the stage of the step before")
    for _ in b.range(steps, name="steps"):
        present: list[Fragments] = list(carried)
        for index in range(slices):
            if index == slices - 1:
                wait_for_copies(b, c.stages - 2)
                b.barrier()
                writing.set(reading)
                reading.set(select(reading == c.stages - 1, 0, reading + 1))
            following = [side.fragments(reading, (index + 1) % slices) for side in (left, right)]
            if index == 0:
                copy_next(writing)
            multiply(index, *present)
            present = following
        for variables, fragments in zip(carried, present, strict=True):
            for key, variable in variables.items():
                variable.set(fragments[key])
    wait_for_copies(b)
    b.barrier()


def multiply_slice(atom: Atom, sums: Mapping[tuple[int, int], list[Var]], a: Fragments, b: Fragments) -> None:
    rows, columns = sorted({down for down, _ in a})[:: atom.m // 8], sorted({across for across, _ in b})
    for first in range(0, 2, atom.b_registers):
        chunks = range(first, first + atom.b_registers)
        for turn, across in enumerate(columns):
            for top in rows[::-1] if turn % 2 else rows:  # to and fro, so that neighbours share an operand
                downs = range(top, top + atom.m, 8)
                atom.accumulate(
                    [value for down in downs for value in sums[down, across]],
                    [a[down, chunk] for chunk in chunks for down in downs],
                    [b[across, chunk] for chunk in chunks],
                )


class DenseSource:
    def __init__(self, b: Builder, config: GemmConfig, operand: Operand, depth: int) -> None:
        self.b, self.config, self.operand, self.depth = b, config, operand, depth
        self._side = config.tile_m if operand.is_a else config.tile_n
        self._part = config.part_m if operand.is_a else config.part_n
        self.tiles = operand.declare_tiles(b, self._side, config.tile_k, config.stages)
        self._copy = TileCopy(b, self.tiles, b.thread.x, b.threads)

    def begin(self, work: Work, first: Value) -> None:
        b, operand, copy, tile_k = self.b, self.operand, self._copy, self.config.tile_k
        origin, end, k = operand.origin(work), operand.outer_end(work), work.first_step * tile_k
        self._outer_left = None if isinstance(end, int) and end % self._side == 0 else b.value(end) - origin
        k_end = self.depth if work.split is None else minimum(work.end_step * tile_k, self.depth)
        self._k_left = b.var(u32, k_end - k)
        matrix, (row, column) = operand.matrix(work), operand.stored(origin, k)
        self._stride, self._exist = matrix.strides[0], None
        rows = [copy.row + row]
        if operand.indices is not None:
            wanted = [rows[0] + down for down in copy.rows]
            rows = [load_index(operand.indices[i], i < work.row_end, otherwise=-1).view(u32) for i in wanted]
            self._exist = [source < matrix.shape[0] for source in rows]
        starts = [matrix[source] + (copy.column + column) for source in rows]
        self._cursors = [(start, b.var(u64, start.address)) for start in starts]
        self._places = self._fragment_places(first)

    def copy_next(self, stage: Index) -> None:
        copy, tile_k = self._copy, self.config.tile_k
        k_left = self._k_left.multiple_of(math.gcd(self.depth, tile_k))
        rows, columns = self.operand.stored(self._outer_left, k_left)
        starts = [start.at(cursor.multiple_of(start.alignment)) for start, cursor in self._cursors]
        each_row = starts if self._exist else [starts[0] + down * self._stride for down in copy.rows]
        copy.start_rows(self.tiles.stage(stage), each_row, self._exist or copy.rows_within(rows), columns)
        step = (tile_k if self.operand.along_k else tile_k * self._stride) * self.tiles.dtype.bytes
        for _, cursor in self._cursors:
            cursor += step
        self._k_left -= tile_k

    def fragments(self, stage: Index, index: int) -> Fragments:
        tile, operand = self.tiles.stage(stage), self.operand
        k = 2 * index * tile.chunk_columns
        if not self._by_ldmatrix:
            keys = [(outer, chunk) for outer in range(0, self._part, 8) for chunk in (0, 1)]
            registers = {key: self._gather_register(tile, key[0], k, key[1]) for key in keys}
        else:
            order = [(0, 0), (8, 0), (0, 1), (8, 1)] if operand.is_a else [(0, 0), (0, 1), (8, 0), (8, 1)]
            registers = {}
            for first in range(0, self._part, 16):
                row = tile.at(self._places[0], *operand.stored(first, k))
                loaded = load_matrices(row, transposed=not operand.along_k)
                registers |= {(first + i, chunk): x for (i, chunk), x in zip(order, loaded, strict=True)}
        if tile.dtype == f32:
            return {key: self.b.asm("cvt.rna.tf32.f32", x, returns=u32) for key, x in registers.items()}
        return registers

    @property
    def _by_ldmatrix(self) -> bool:
        """It transposes only 16-bit elements."""
        return self.operand.along_k or self.tiles.dtype.bits == 16

    def _fragment_places(self, first: Value) -> list[Value]:
        tile, lane, operand = self.tiles, self.b.lane, self.operand
        if self._by_ldmatrix:
            down = operand.is_a == operand.along_k
            corner: tuple[Value | int, Value | int] = operand.stored(first, 0)
            return [tile.matrix_place(lane, "down" if down else "across", *corner)]
        rows = [lane % 4, lane % 4 + 4] if tile.dtype == f32 else [lane % 4 * 4 + i for i in range(4)]
        return [tile.place(row, first + lane // 4) for row in rows]

    def _gather_register(self, tile: SharedTile, outer: int, k: int, chunk: int) -> Value:
        """From a tile whose rows run along k, an element at a time."""
        if tile.dtype == f32:
            return tile.at(self._places[chunk], k, outer).cast(u32).load()
        x, y, z, w = (tile.at(place, k + 16 * chunk, outer).cast(u8).load() for place in self._places)
        return permute_bytes(permute_bytes(x, y, 0x40), permute_bytes(z, w, 0x40), 0x5410)
