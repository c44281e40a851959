"""The GEMM on CUDA cores, in f32 throughout: a thread for each output, or for a block of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ptxgen import epilogue as ep
from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import f32, s32, u32, u64
from ptxgen.epilogue.elements import Fetched, fetch
from ptxgen.ptx import Builder, Index, Value, Var, fma, minimum
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.operands import Operand
from ptxgen.registry.gemm.partials import Partials
from ptxgen.registry.gemm.problem import Gemm
from ptxgen.registry.gemm.scheduler import Schedule, Work

PADDING = 4
"""Floats after each row of a shared tile, which spread a transposing store over the banks."""

_NAIVE_THREADS = 256


def naive(b: Builder, p: Gemm) -> None:
    m = b.size("m", at_most=p.m)
    left, right = b.input("a", p.dtype, (m, p.k)), b.input("b", p.dtype, (p.k, p.n))
    c = b.output("c", p.result, (m, p.n))
    blocks_across = -(-p.n // _NAIVE_THREADS)
    b.launch(m * blocks_across, min(_NAIVE_THREADS, p.n + -p.n % 32))
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    row, column = b.block.x // blocks_across, fma(b.block.x % blocks_across, _NAIVE_THREADS, b.thread.x)
    b.exit(column >= p.n)
    b.comment("One dot product")
    total = b.var(f32, 0.0)
    for k in b.range(p.k, unroll=True):
        total.set(fma(left[row, k].load().to(f32), right[k, column].load().to(f32), total))
    store_floats(c[row, column], [total])


def run_width(part: int) -> int:
    """A thread's rows, and its columns, come in runs that one load from shared memory fetches."""
    return math.gcd(part, 4)


class _Share(NamedTuple):
    """The rows, or the columns, of a tile that a thread sums."""

    first: Value
    runs: range
    """Counted from `first`."""
    width: int

    @staticmethod
    def of(position: Value, side: int, part: int) -> "_Share":
        width = run_width(part)
        return _Share(position * width, range(0, side, side // part * width), width)

    @property
    def offsets(self) -> list[int]:
        return [run + i for run in self.runs for i in range(self.width)]


def tiled(b: Builder, schedule: Schedule, operands: Sequence[Operand], depth: int, tail: ep.Tail) -> None:
    """The whole kernel, after its launch."""
    c, partials = schedule.config, Partials(b, schedule)
    down, across = _thread_position(b.thread.x, c)
    shares = _Share.of(down, c.tile_m, c.part_m), _Share.of(across, c.tile_n, c.part_n)
    sides = [_Side(b, c, operand, share, depth) for operand, share in zip(operands, shares, strict=True)]
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    schedule.start()
    for work in schedule.works():
        sums = _multiply_tile(b, c, sides, work)
        with partials.joined(work, b.thread.x // 32, [total for row in sums for total in row]):
            b.comment("Epilogue")
            rows, columns = shares
            corner = work.row + rows.first, work.column + columns.first
            patch = tail.patch(*corner, **schedule.bounds(work))
            for offset, row in zip(rows.offsets, sums, strict=True):
                for i, run in enumerate([patch.run(offset, run) for run in columns.runs]):
                    run.finish(row[i * columns.width : (i + 1) * columns.width])
            patch.reduce()


def _thread_position(thread: Value, c: GemmConfig) -> tuple[Value, Value]:
    """Where it can, a warp takes 4 x 8 threads' parts, so that each of its loads is one line at most."""
    down, across = c.tile_m // c.part_m, c.tile_n // c.part_n
    if down % 4 or across % 8 or c.part_n == 1:
        return thread // across, thread % across
    warp, warps_across = thread // 32, across // 8
    return warp // warps_across * 4 + thread // 8 % 4, warp % warps_across * 8 + thread % 8


def _multiply_tile(b: Builder, c: GemmConfig, sides: Sequence["_Side"], work: Work) -> list[list[Var]]:
    """Each step's operands travel through registers into one stage while the other is multiplied."""
    b.comment("Load the first step")
    for side in sides:
        side.begin(work)
    for side, fetched in [(side, side.fetch_next()) for side in sides]:
        side.put(0, fetched)
    sums = [[b.var(f32, 0.0) for _ in range(c.part_n)] for _ in range(c.part_m)]
    stage = b.var(u32, 0)
    b.barrier()
    carried = [[b.var(f32, value) for value in side.values(0, 0)] for side in sides]

    b.comment("Multiply one step while the next is loaded")
    for _ in b.range(work.first_step, work.end_step, name="steps"):
        under_way = [side.fetch_next() for side in sides]
        present: list[Sequence[Value]] = list(carried)
        for k in range(c.tile_k):
            if k == c.tile_k - 1:
                stage ^= 1
                for side, fetched in zip(sides, under_way, strict=True):
                    side.put(stage, fetched)
                b.barrier()
            following: list[Sequence[Value]] = [side.values(stage, (k + 1) % c.tile_k) for side in sides]
            for turn, (row, x) in enumerate(zip(sums, present[0], strict=True)):
                for total, y in list(zip(row, present[1], strict=True))[:: -1 if turn % 2 else 1]:
                    b.asm("fma.rn.f32", total, x, y, total)
            present = following
        for variables, values in zip(carried, present, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.set(value)
    if c.scheduler == "stream_k":
        b.barrier()
    return sums


class _Side:
    """An operand's two stages, which hold f32 as [k, outer] however the operand is stored."""

    def __init__(self, b: Builder, c: GemmConfig, operand: Operand, share: _Share, depth: int) -> None:
        self.b, self.operand, self.share, self.depth, self.tile_k = b, operand, share, depth, c.tile_k
        self.side = c.tile_m if operand.is_a else c.tile_n
        self.stages = b.shared(operand.buffer.name, f32, (2, c.tile_k, self.side + PADDING))
        self.rows, columns = operand.stored(self.side, c.tile_k)
        length = operand.buffer.shape[-1]
        aligned = operand.buffer.alignment // operand.buffer.dtype.bytes
        self.vector = math.gcd(4, columns, aligned, length if isinstance(length, int) else 1)
        across = math.gcd(columns // self.vector, b.threads)
        self.row, self.column = b.thread.x // across, b.thread.x % across * self.vector
        downs, acrosses = range(0, self.rows, b.threads // across), range(0, columns, across * self.vector)
        self.offsets = [(down, right) for down in downs for right in acrosses]
        self._has_last = self.row < self.rows - downs[-1] if self.rows % downs.step else None

    def begin(self, work: Work) -> None:
        b, operand = self.b, self.operand
        origin, end, k = operand.origin(work), operand.outer_end(work), work.first_step * self.tile_k
        own_outer, own_k = operand.stored(self.row, self.column)
        is_whole = isinstance(end, int) and end % self.side == 0
        self._outer_left = None if is_whole else (b.value(end) - origin - own_outer).view(s32)
        k_end = self.depth if work.split is None else minimum(work.end_step * self.tile_k, self.depth)
        self._k_left = b.var(s32, (k_end - k - own_k).view(s32))
        matrix, (row, column) = operand.matrix(work), operand.stored(origin, k)
        self._stride = matrix.strides[0]
        self._start = matrix[self.row + row] + (self.column + column).multiple_of(self.vector)
        self._cursor = b.var(u64, self._start.address)

    def fetch_next(self) -> list[Fetched]:
        """Start the loads of the next step. Past the work's end they give zeros."""
        start, fetched = self._start.at(self._cursor.multiple_of(self._start.alignment)), []
        for down, across in self.offsets:
            outer, k = self.operand.stored(down, across)
            where = self._k_left > k
            for condition in (
                None if self._outer_left is None else self._outer_left > outer,
                self._has(down),
            ):
                where = where if condition is None else where & condition
            fetched.append(fetch(start + down * self._stride + across, self.vector, where))
        step = self.tile_k if self.operand.along_k else self.tile_k * self._stride
        self._cursor += step * start.dtype.bytes
        self._k_left -= self.tile_k
        return fetched

    def put(self, stage: Index, fetched: Sequence[Fetched]) -> None:
        own_outer, own_k = self.operand.stored(self.row, self.column)
        corner, pitch = self.stages[stage, own_k] + own_outer, self.side + PADDING
        for (down, across), run in zip(self.offsets, fetched, strict=True):
            outer, k = self.operand.stored(down, across)
            first = corner + (k * pitch + outer)
            if self.operand.along_k:
                for i, value in enumerate(run.floats()):
                    (first + i * pitch).store(value, self._has(down))
            else:
                store_floats(first, run.floats(), self._has(down))

    def values(self, stage: Index, k: int) -> list[Value]:
        """This thread's part of one k."""
        first = self.stages[stage, k] + self.share.first
        return [value for run in self.share.runs for value in load_floats(first + run, self.share.width)]

    def _has(self, down: int) -> Value | None:
        """Whether this thread's row is in the tile."""
        return self._has_last if down == self.offsets[-1][0] else None
