"""The register-blocked main loop on CUDA cores, for plain operands: double-buffered f32 tiles, and FMAs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import f32, s32, u32, u64
from ptxgen.epilogue.elements import Fetched, fetch
from ptxgen.ptx import Builder, Index, Value, Var, minimum
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import GlobalMatrix, Inputs
from ptxgen.registry.matmul.mainloops.tiled import fits_shared, max_registers
from ptxgen.registry.matmul.operands.base import Rules
from ptxgen.registry.matmul.operands.dense import DenseWeights
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.scheduler import Schedule, Work
from ptxgen.registry.matmul.split_k import Partials
from ptxgen.registry.matmul.stages import locate
from ptxgen.targets import MAX_BLOCK_THREADS, Target

_PADDING = 4
"""The floats of padding after each row of a shared tile, which spread a transposing store over the banks."""


def rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    yield p.w.is_direct and not p.rows.gathered, "fma with a part takes plain weights, and gathers no rows"
    for axis, tile, part in (("m", c.tile_m, c.part_m), ("n", c.tile_n, c.part_n)):
        yield 1 <= part <= 16 and tile % part == 0, f"part_{axis} is 1 to 16, and divides tile_{axis}"
    threads = c.math_threads
    yield threads <= MAX_BLOCK_THREADS, f"a CTA has at most {MAX_BLOCK_THREADS} threads, not {threads}"
    yield c.stages == 2 and c.blocks == 1, "fma has 2 stages, and takes no blocks"
    yield c.tile_k <= 32, "tile_k is at most 32"
    loads = cdiv((c.tile_m + c.tile_n) * c.tile_k, threads)
    wanted = c.accumulators + 2 * (c.part_m + c.part_n) + loads + 20
    available = max_registers(threads)
    yield wanted <= available, f"a thread would need {wanted} registers, and has {available}"
    yield fits_shared(shared_bytes(p, c), target)


def shared_bytes(p: Matmul, c: GemmConfig) -> int:
    floats = sum(math.prod(_stage_shape(c, side)) for side in (c.tile_m, c.tile_n))
    return floats * f32.bytes + 16 + p.rows.shared_bytes


def _stage_shape(c: GemmConfig, side: int) -> tuple[int, int, int]:
    return 2, c.tile_k, side + _PADDING


class _ThreadAxis(NamedTuple):
    """The rows or the columns of a thread tile. They come in runs of `width`, one shared load each."""

    first: Value
    runs: range
    """The offset of each run from `first`."""
    width: int

    @staticmethod
    def of(position: Value, side: int, part: int) -> "_ThreadAxis":
        width = math.gcd(part, 4)
        return _ThreadAxis(position * width, range(0, side, side // part * width), width)


def emit(b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
    assert isinstance(p.w, DenseWeights)
    schedule = Schedule(b, c, inputs.rows, p.w.n, p.w.k)
    epilogue = p.epilogue.declare(b, width=math.gcd(c.part_n, 4), align=p.alignment, **p.frame(inputs))
    b.launch(schedule.grid, c.math_threads)
    b.comment(f"Configuration: {c}")
    partials, (thread_m, thread_n) = Partials(b, schedule), _thread_position(b.thread.x, c)
    rows = _ThreadAxis.of(thread_m, c.tile_m, c.part_m)
    columns = _ThreadAxis.of(thread_n, c.tile_n, c.part_n)
    x = _Operand(b, c, inputs, p.x.values, rows, is_x=True)
    w = _Operand(b, c, inputs, p.w.matrix, columns, is_x=False)
    schedule.start()
    for work in schedule.works():
        acc = _multiply_tile(b, c, [x, w], work)
        with partials.reduced(work, b.thread.x // 32, [value for row in acc for value in row]):
            b.comment("Epilogue")
            corner = work.row + rows.first, work.column + columns.first
            patch = epilogue.patch(*corner, **schedule.bounds(work))
            offsets = [run + i for run in rows.runs for i in range(rows.width)]
            for offset, row in zip(offsets, acc, strict=True):
                for i, run in enumerate([patch.run(offset, run) for run in columns.runs]):
                    run.finish(row[i * columns.width : (i + 1) * columns.width])
            patch.reduce()
    epilogue.finish_reductions()


def _thread_position(thread: Value, c: GemmConfig) -> tuple[Value, Value]:
    """Find a thread's tile. Where it can, a warp takes 4 x 8 of them, so a load touches at most one line."""
    threads_m, threads_n = c.tile_m // c.part_m, c.tile_n // c.part_n
    if threads_m % 4 or threads_n % 8 or c.part_n == 1:
        return thread // threads_n, thread % threads_n
    warp, warps_n = thread // 32, threads_n // 8
    return warp // warps_n * 4 + thread // 8 % 4, warp % warps_n * 8 + thread % 8


def _multiply_tile(b: Builder, c: GemmConfig, operands: Sequence["_Operand"], work: Work) -> list[list[Var]]:
    """Each k-tile travels through registers into one stage while the other is multiplied."""
    b.comment("Load the first k-tile")
    for operand in operands:
        operand.begin(work)
    for operand, fetched in [(operand, operand.fetch_next()) for operand in operands]:
        operand.put(0, fetched)
    acc = [[b.var(f32, 0.0) for _ in range(c.part_n)] for _ in range(c.part_m)]
    stage = b.var(u32, 0)
    b.barrier()
    carried = [[b.var(f32, value) for value in operand.values(0, 0)] for operand in operands]

    b.comment("Multiply one k-tile while the next is loaded")
    for _ in work.k_tiles(b, "k_tiles"):
        in_flight = [operand.fetch_next() for operand in operands]
        present: list[Sequence[Value]] = list(carried)
        for k in range(c.tile_k):
            if k == c.tile_k - 1:
                stage ^= 1
                for operand, fetched in zip(operands, in_flight, strict=True):
                    operand.put(stage, fetched)
                b.barrier()
            following: list[Sequence[Value]] = [
                operand.values(stage, (k + 1) % c.tile_k) for operand in operands
            ]
            for index, (row, x) in enumerate(zip(acc, present[0], strict=True)):
                # A serpentine order lets each FMA reuse an operand of the one before it.
                for accumulator, y in list(zip(row, present[1], strict=True))[:: -1 if index % 2 else 1]:
                    b.asm("fma.rn.f32", accumulator, x, y, accumulator)
            present = following
        for variables, values in zip(carried, present, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.set(value)
    if c.scheduler == "stream_k":
        b.barrier()
    return acc


class _Operand:
    """An operand's two stages, which hold f32 as [k, outer] however the operand is stored."""

    def __init__(
        self, b: Builder, c: GemmConfig, inputs: Inputs, matrix: GlobalMatrix, own: _ThreadAxis, is_x: bool
    ) -> None:
        self.b, self.inputs, self.matrix, self.own, self.is_x = b, inputs, matrix, own, is_x
        self.side, self.tile_k = c.tile_m if is_x else c.tile_n, c.tile_k
        self.stages = b.shared(matrix.name, f32, _stage_shape(c, self.side))
        self.rows, columns = matrix.stored(self.side, c.tile_k)
        length = (inputs.x if is_x else inputs.w)[matrix.name].shape[-1]
        aligned = matrix.alignment // matrix.dtype.bytes
        self.vector = math.gcd(4, columns, aligned, length if isinstance(length, int) else 1)
        per_row = math.gcd(columns // self.vector, b.threads)
        self.row, self.column = b.thread.x // per_row, b.thread.x % per_row * self.vector
        rows = range(0, self.rows, b.threads // per_row)
        self.offsets = [(row, column) for row in rows for column in range(0, columns, per_row * self.vector)]
        self._has_last = self.row < self.rows - rows[-1] if self.rows % rows.step else None

    def begin(self, work: Work) -> None:
        b, matrix, k = self.b, self.matrix, work.first_k_tile * self.tile_k
        source, origin, end = locate(self.inputs, matrix, work, self.is_x)
        own_outer, own_k = matrix.stored(self.row, self.column)
        is_whole = isinstance(end, int) and end % self.side == 0
        self._outer_left = None if is_whole else (b.value(end) - origin - own_outer).view(s32)
        k_end = matrix.depth if work.split is None else minimum(work.end_k_tile * self.tile_k, matrix.depth)
        self._k_left = b.var(s32, (k_end - k - own_k).view(s32))
        row, column = matrix.stored(origin, k)
        self._stride = source.strides[0]
        self._start = source[self.row + row] + (self.column + column).multiple_of(self.vector)
        self._cursor = b.var(u64, self._start.address)

    def fetch_next(self) -> list[Fetched]:
        """Start the loads of the next k-tile. Past the work's end they give zeros."""
        start, fetched = self._start.at(self._cursor.multiple_of(self._start.alignment)), []
        for row, column in self.offsets:
            outer, k = self.matrix.stored(row, column)
            where = self._k_left > k
            for condition in (None if self._outer_left is None else self._outer_left > outer, self._has(row)):
                where = where if condition is None else where & condition
            fetched.append(fetch(start + row * self._stride + column, self.vector, where))
        elements = self.tile_k if self.matrix.k_major else self.tile_k * self._stride
        self._cursor += elements * start.dtype.bytes
        self._k_left -= self.tile_k
        return fetched

    def put(self, stage: Index, fetched: Sequence[Fetched]) -> None:
        own_outer, own_k = self.matrix.stored(self.row, self.column)
        corner, pitch = self.stages[stage, own_k] + own_outer, self.side + _PADDING
        for (row, column), run in zip(self.offsets, fetched, strict=True):
            outer, k = self.matrix.stored(row, column)
            first = corner + (k * pitch + outer)
            if self.matrix.k_major:
                for i, value in enumerate(run.floats()):
                    (first + i * pitch).store(value, self._has(row))
            else:
                store_floats(first, run.floats(), self._has(row))

    def values(self, stage: Index, k: int) -> list[Value]:
        """Load this thread's elements of the operand at one k."""
        first = self.stages[stage, k] + self.own.first
        return [value for run in self.own.runs for value in load_floats(first + run, self.own.width)]

    def _has(self, row: int) -> Value | None:
        """Whether this thread's row is in the tile."""
        return self._has_last if row == self.offsets[-1][0] else None
