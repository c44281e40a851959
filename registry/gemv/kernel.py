"""The GEMV: y = x · wᵀ for a few rows of x, at the speed at which memory gives up w.

Each multiprocessor runs one block, and the blocks take tiles of 16 rows of weights in turn. Producer warps
stream a tile through a ring in shared memory, a chunk of columns to a stage. The consumer warps first bring
x into shared memory; then they split each stage's columns, and add up their sums at the tile's end.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

from ptxgen.blocks.row_stream import ROWS, UNIT, RowStream, skewed
from ptxgen.dtypes import u8, u32, u64
from ptxgen.epilogue import Tail
from ptxgen.expr import MULTIPROCESSORS, Expr, at_most, ceil_div
from ptxgen.ptx import Builder, Index, Pointer, Value, minimum
from ptxgen.registry.gemv.activations import Activations
from ptxgen.registry.gemv.chunks import Chunks
from ptxgen.registry.gemv.engine import Engine, Window
from ptxgen.registry.gemv.parameters import PASS_ROWS, Gemv, Projection
from ptxgen.registry.gemv.plan import make_plan
from ptxgen.registry.gemv.totals import PANEL_TILES, Totals, Turn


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
    b.launch(
        grid=(at_most(tiles, MULTIPROCESSORS), 1 if rows is None else ceil_div(rows, p.m)),
        block=32 * (warps + transport.producer_warps),
        resident_blocks=plan.resident_blocks,
    )
    b.release_next_kernel()
    stream = transport(b, plan.stages, p.outputs_per_block, plan.pitch, warps)
    warp = b.warp_index()
    with b.when(warp >= warps, "consumers"):
        b.comment("Producers: stream the weights")
        if not p.constant_weights:
            b.wait_for_previous_kernel()
        _produce(b, plan.window, matrices, stream)
    with b.otherwise():
        b.comment("Consumers")
        with b.hoisting() if warps <= 8 else nullcontext():  # more warps have no registers to spare
            _consume(b, plan.engine(b, p, plan.window, warp), matrices, stream, x)
    for matrix in matrices:
        matrix.tail.finish_reductions()


def _declare(b: Builder, p: Gemv, projection: Projection, chunks: Chunks, rows: Expr | None) -> Matrix:
    format, n, span = projection.format, projection.n, len(projection.weights)
    buffers = [
        b.input(name, format.storage, format.shape(n, p.k), align=UNIT, read_early=p.constant_weights)
        for name in projection.weights
    ]
    tail = projection.epilogue.declare(b, rows=rows, columns=n * span, dtype=p.dtype)
    return Matrix([buffer.cast(u8) for buffer in buffers], n, p.outputs_per_block // span, chunks, tail)


def _produce(b: Builder, window: Window, matrices: list[Matrix], stream: RowStream) -> None:
    with stream.producing():
        place = minimum(stream.row(), stream.rows - 1)
        for matrix, turn in _turns(b, matrices, window):
            chunks, buffer = matrix.chunks, matrix.buffer(place)
            start = matrix.row(turn.tile, place).to(u64) * chunks.row_bytes
            for chunk, _ in _chunks(b, chunks, window, turn):
                offset = start + (chunk * chunks.nbytes).to(u64)
                stream.fill(buffer, matrix.n * chunks.row_bytes, offset, chunks.nbytes_of(chunk))


def _consume(b: Builder, engine: Engine, matrices: list[Matrix], stream: RowStream, x: Activations) -> None:
    window, totals = engine.window, Totals(engine, x.first_row())
    places = [engine.row, engine.row + 8]
    homes = [stream.ring[0, engine.row] + half * stream.pitch for half in (0, 8)]
    if stream.rows < ROWS:
        places = [minimum(place, stream.rows - 1) for place in places]
        homes = [stream.ring[0, place] for place in places]
    stream.start_consuming()
    b.wait_for_previous_kernel()

    def bring_x(part: Index) -> None:
        b.comment("Bring x into shared memory")
        if window.count > 1:
            totals.meet()
        x.stage(engine, totals, part)
        totals.meet()

    for matrix, turn in _turns(b, matrices, window, bring_x):
        chunks = matrix.chunks
        with totals.tile(matrix.tail, turn) as sums:
            starts = [matrix.row(turn.tile, place) * chunks.row_bytes for place in places]
            for chunk, first in _chunks(b, chunks, window, turn):
                b.comment(f"Multiply a stage of {chunks.format} weights")
                rows = [skewed(h, s + chunk * chunks.nbytes) for h, s in zip(homes, starts, strict=True)]
                with stream.stage() as stage:
                    engine.accumulate(sums, chunks.format, chunks.slices(b, rows, chunk, stage), first)


def _turns(
    b: Builder, matrices: list[Matrix], window: Window, on_window: Callable[[Index], None] = lambda _: None
) -> Iterator[tuple[Matrix, Turn]]:
    """Emit the loops over this block's tiles, which producers and consumers walk alike."""
    blocks, dealt = b.grid.x, 0
    if window.count == 1:
        on_window(0)
    for matrix in matrices:
        # Each matrix starts with the block at which the one before it stopped.
        first = (b.block.x + blocks - b.value(dealt) % blocks) % blocks if dealt else b.block.x
        dealt += matrix.tiles
        if window.count == 1:
            for tile in b.range(first, matrix.tiles, blocks, name="tile"):
                yield matrix, Turn(tile, 0, 0)
            continue
        for panel in b.range(first, matrix.tiles, blocks * PANEL_TILES, name="panel"):
            end = minimum(panel + blocks * PANEL_TILES, matrix.tiles)
            for part in b.range(window.count, name="window"):
                on_window(part)
                place = b.var(u32, 0)
                for tile in b.range(panel, end, blocks, name="tile"):
                    yield matrix, Turn(tile, part, place)
                    place += 1


def _chunks(b: Builder, chunks: Chunks, window: Window, turn: Turn) -> Iterator[tuple[Value, Value]]:
    """Emit the loop over a turn's chunks. It gives each one's number in the row and column in the window."""
    each = window.columns // chunks.columns
    before = turn.window * each
    count = chunks.count if window.count == 1 else minimum(chunks.count - b.value(before), each)
    for chunk in b.range(count, name="chunk"):
        yield chunk + before, chunk * chunks.columns
