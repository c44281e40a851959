"""The GEMV: y = x · wᵀ for a few rows of x, at the speed at which memory gives up w.

Each multiprocessor runs one block, and the blocks take tiles of 16 rows of weights in turn. Producer warps
stream a tile through a ring in shared memory, a chunk of columns to a stage. The consumer warps first bring
x into shared memory; then they split each stage's columns, and add up their sums after every few tiles.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace

from ptxgen.blocks.row_stream import ROWS, UNIT, RowStream, skewed
from ptxgen.dtypes import u8, u64
from ptxgen.epilogue import Tail
from ptxgen.expr import MULTIPROCESSORS, RESIDENT_CLUSTERS, Expr, at_most, ceil_div
from ptxgen.ptx import Builder, Index, Pointer, Value, Var, minimum
from ptxgen.registry.gemv.activations import Activations
from ptxgen.registry.gemv.chunks import Chunks
from ptxgen.registry.gemv.engine import Engine
from ptxgen.registry.gemv.parameters import PASS_ROWS, Gemv, Projection
from ptxgen.registry.gemv.partner import Partner
from ptxgen.registry.gemv.plan import Plan, make_plan
from ptxgen.registry.gemv.totals import Totals
from ptxgen.registry.gemv.walk import Turn, Walk

_MOST_UNROLLED_CHUNKS = 2


@dataclass(frozen=True)
class Matrix:
    """A projection, declared. A gated one's tile is half rows of gate and half rows of up."""

    buffers: list[Pointer]
    n: int
    tile_outputs: int
    chunks: Chunks
    tail: Tail

    @property
    def tiles(self) -> int:
        return -(-self.n // self.tile_outputs)

    def row(self, tile: Value, place: Value) -> Value:
        """The row of its buffer at a place in a tile. The last row stands in for any beyond it."""
        row = tile * self.tile_outputs + (place % self.tile_outputs if len(self.buffers) > 1 else place)
        return minimum(row, self.n - 1) if self.n % self.tile_outputs or self.tile_outputs < 8 else row

    def buffer(self, place: Value) -> Pointer:
        first, last = self.buffers[0], self.buffers[-1]
        return first if first is last else first.unless(place >= self.tile_outputs, last)


def gemv(b: Builder, p: Gemv) -> None:
    rows = b.size("rows", at_most=p.m) if p.has_row_axis else None
    in_passes, p = p.m > PASS_ROWS, replace(p, m=min(p.m, PASS_ROWS))
    plan = make_plan(p, b.target)
    x = Activations(b, p, rows, in_passes)
    matrices = [_declare(b, p, *pair, rows) for pair in zip(p.projections, plan.chunks, strict=True)]

    transport, warps = RowStream.kind(b.target), plan.window.warps
    tiles = sum(matrix.tiles for matrix in matrices)
    blocks = (
        2 * at_most(-(-tiles // 2), RESIDENT_CLUSTERS) if plan.paired else at_most(tiles, MULTIPROCESSORS)
    )
    b.launch(
        grid=(blocks, 1 if rows is None else ceil_div(rows, p.m)),
        block=32 * (warps + transport.producer_warps),
        cluster=2 if plan.paired else None,
        resident_blocks=plan.resident_blocks,
    )
    b.release_next_kernel()
    partner = Partner(b) if plan.paired else None
    stream = transport(b, plan.stages, p.outputs_per_block, plan.pitch, warps)
    warp = b.warp_index()
    with b.when(warp >= warps, "consumers"):
        b.comment("Producers: stream the weights")
        if not p.constant_weights:
            b.wait_for_previous_kernel()
        _produce(Walk(b, plan.window), plan, matrices, stream)
    with b.otherwise():
        b.comment("Consumers")
        with b.hoisting() if plan.hoists else nullcontext():
            _Consumers(plan.engine(b, p, plan.window, warp, partner), plan, stream, x).emit(matrices)
    for matrix in matrices:
        matrix.tail.finish_reductions()


def _declare(b: Builder, p: Gemv, projection: Projection, chunks: Chunks, rows: Expr | None) -> Matrix:
    format, n, span = projection.format, projection.n, len(projection.weights)
    buffers = [
        b.input(name, format.storage, format.shape(n, p.k), align=UNIT, read_early=p.constant_weights)
        for name in projection.weights
    ]
    tail = projection.epilogue.declare(b, rows=rows, columns=n * span, dtype=p.dtype, row_strides=p.strided)
    return Matrix([buffer.cast(u8) for buffer in buffers], n, p.outputs_per_block // span, chunks, tail)


def _produce(walk: Walk, plan: Plan, matrices: list[Matrix], stream: RowStream) -> None:
    with stream.producing(plan.stages_in_flight):
        place = minimum(stream.row(), stream.rows - 1)
        for matrix in matrices:
            chunks, buffer = matrix.chunks, matrix.buffer(place)
            for turn in walk.turns(matrix.tiles):
                for tile in walk.tiles(turn):
                    start = matrix.row(tile, place).to(u64) * chunks.row_bytes
                    for chunk, _ in walk.chunks(chunks, turn):
                        offset = start + (chunk * chunks.nbytes).to(u64)
                        stream.fill(buffer, matrix.n * chunks.row_bytes, offset, chunks.nbytes_of(chunk))


class _Consumers:
    def __init__(self, engine: Engine, plan: Plan, stream: RowStream, x: Activations) -> None:
        self.b, self.engine, self.plan, self.stream, self.x = engine.b, engine, plan, stream, x
        self.totals = Totals(engine, x.first_row())
        self.walk = Walk(self.b, plan.window)
        self.places = [engine.row, engine.row + 8]
        """The lane's two rows of a tile."""
        self.homes = [stream.ring[0, engine.row] + half * stream.pitch for half in (0, 8)]
        """Where they lie in the ring's first stage."""
        if stream.rows < ROWS:
            self.places = [minimum(place, stream.rows - 1) for place in self.places]
            self.homes = [stream.ring[0, place] for place in self.places]

    def emit(self, matrices: list[Matrix]) -> None:
        is_whole = self.plan.window.count == 1
        self.stream.start_consuming()
        self.b.wait_for_previous_kernel()
        if is_whole:
            self._bring_x(0)
        for matrix in matrices:
            self._consume(matrix, is_whole)

    def _consume(self, matrix: Matrix, is_whole: bool) -> None:
        holds_x = is_whole and self.engine.hold_x(matrix.chunks, self.plan.spare_registers)
        unrolled = holds_x or (is_whole and matrix.chunks.count <= _MOST_UNROLLED_CHUNKS)
        for turn in self.walk.turns(matrix.tiles, self._bring_x):
            with self.totals.adding_up(matrix.tail, turn) as publish:
                for tile in self.walk.tiles(turn):
                    publish(self._multiply(matrix, turn, tile, unrolled))

    def _bring_x(self, window: Index) -> None:
        self.b.comment("Bring x into shared memory")
        self.x.stage(self.engine, self.totals, window)
        self.totals.meet()

    def _multiply(self, matrix: Matrix, turn: Turn, tile: Value, unrolled: bool) -> list[Var]:
        b, engine, stream, chunks = self.b, self.engine, self.stream, matrix.chunks
        sums = engine.zeros()
        starts = [matrix.row(tile, place) * chunks.row_bytes for place in self.places]
        for chunk, first in chunks.listed() if unrolled else self.walk.chunks(chunks, turn):
            b.comment(f"Multiply a stage of {chunks.format} weights")
            rows = [skewed(h, s + chunk * chunks.nbytes) for h, s in zip(self.homes, starts, strict=True)]
            slices = chunks.slices(engine.seat, rows, b.value(chunk), stream.wait_for_stage())
            engine.accumulate(sums, chunks, slices, first, stream.release_stage)
        return sums
