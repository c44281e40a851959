"""The streaming loop's consumers for `BlockWeights`: the GEMV on GGUF's formats.

They bring a window of x into shared memory, through the norm if there is one and into the engine's form. Then
the engine multiplies each stage, and after every round the warps' accumulators are added up.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ptxgen.blocks import q8
from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.pipeline import store_remote
from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.row_stream import ROWS, skewed
from ptxgen.blocks.tile_copy import wait_for_copies
from ptxgen.blocks.vectors import load_floats, load_words
from ptxgen.dtypes import f16, f32, u32
from ptxgen.epilogue.patch import Run
from ptxgen.ptx import Builder, Index, Pointer, Value, Var, fma, minimum, rsqrt
from ptxgen.registry.matmul.choices import weighted
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.mainloops.streaming.engine import (
    LANE_COLUMNS,
    SEGMENT_COLUMNS,
    BlockKTiles,
    Engine,
    FullStage,
    Partner,
    Segment,
    formats,
)
from ptxgen.registry.matmul.mainloops.streaming.frame import Round, StreamedMatrix, StreamingCta, Walk
from ptxgen.registry.matmul.mainloops.streaming.plan import WARP_COLUMNS, choose_engine, find_plan, make_plan
from ptxgen.registry.matmul.operands.base import Rules
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rows import SummedRows
from ptxgen.targets import Target

MAX_ROWS = 16
"""The rows of x that one pass over the weights serves."""
MAX_WARPS = 16
MAX_RESIDENT_WARPS = 20
"""Of all the CTAs on an SM, with their two producer warps each. It leaves a thread 96 registers."""
MAX_SUMMED = 8
"""The largest cluster that every GPU with clusters can launch."""

_MAX_UNROLLED_K_TILES = 2
_GAMMA_SEGMENTS = 4


def config(rows: int, tile_n: int = ROWS, warps: int = 8) -> GemmConfig:
    return GemmConfig("mma", min(rows, MAX_ROWS), tile_n, warps * WARP_COLUMNS, stages=16, swap=True)


def rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    assert isinstance(p.w, BlockWeights)
    yield not p.w.interleaved, "mma with swap reads whole rows, so no interleaved weights"
    yield c.tile_m <= MAX_ROWS and c.tile_n <= ROWS, f"mma with swap has a tile of up to {MAX_ROWS} x {ROWS}"
    yield c.tile_n % p.epilogue.span == 0, "a gated epilogue needs an even tile_n"
    is_whole = c.tile_k % WARP_COLUMNS == 0 and c.tile_k <= MAX_WARPS * WARP_COLUMNS
    yield is_whole, f"tile_k is {WARP_COLUMNS} for each of up to {MAX_WARPS} warps"
    if p.rows.kind == "summed":
        yield (
            target.sm >= 90 and p.rows.top_k <= MAX_SUMMED,
            f"it sums up to {MAX_SUMMED} experts, from sm_90 on",
        )
        yield (c.tile_m, c.tile_n) == (1, ROWS), f"it sums in tiles of 1 x {ROWS}"
    if c.blocks > 1:
        has_registers = c.blocks * (c.tile_k // WARP_COLUMNS + 2) <= MAX_RESIDENT_WARPS
        yield target.sm >= 90 and c.tile_m == 1, "several blocks take a tile_m of 1, from sm_90 on"
        yield has_registers, f"that is too many blocks: an SM holds {MAX_RESIDENT_WARPS} of their warps"
    if p.rows.kind == "summed" or c.blocks > 1:
        one_pass = replace(p, m=1)
        yield find_plan(one_pass, c, choose_engine(one_pass, target), target), "x must fit in shared memory"


def emit(b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
    one_pass = replace(p, m=c.tile_m)
    engine = choose_engine(one_pass, b.target)
    plan = make_plan(one_pass, c, engine, b.target)
    cta = StreamingCta(b, p, c, inputs, plan)
    partner = Partner(b) if plan.paired else None
    arrived = MBarrier.array(b, "inbox_arrived", 2, arrivals=1) if plan.window.splits > 1 else None
    cta.run(lambda: _BlockConsumers(cta, engine(b, one_pass, plan.window, cta.warp, partner), arrived).emit())


class _Share(NamedTuple):
    """An output that a thread adds up at the end of a round."""

    position: Value
    """Its tile's, in the round."""
    token: Value
    row: Value
    exists: Value
    run: Run
    matrix_bias: Value | None


class _BlockConsumers:
    def __init__(self, cta: StreamingCta, engine: Engine, arrived: MBarrier | None) -> None:
        b, stream, window = cta.b, cta.stream, cta.plan.window
        self.arrived, self.rounds = arrived, b.var(u32, 0) if arrived else None
        self.b, self.p, self.cta, self.engine, self.window = b, engine.p, cta, engine, window
        self.tile_row, self.walk, self.shared = cta.tile_row, Walk(b, window), engine.shared
        self.runs = engine.runs(self.p, window)
        self.summed = cta.inputs.rows if isinstance(cta.inputs.rows, SummedRows) else None
        self.slots = [engine.row, engine.row + 8]
        """The lane's two rows of a tile."""
        self.rows = [stream.ring[0, engine.row] + half * stream.pitch for half in (0, 8)]
        """Where they lie in the ring's first stage."""
        if stream.rows < ROWS:
            self.slots = [minimum(slot, stream.rows - 1) for slot in self.slots]
            self.rows = [stream.ring[0, slot] for slot in self.slots]

    def emit(self) -> None:
        is_whole, plan = self.window.count == 1, self.cta.plan
        spare_registers = 0 if self.window.warps > 8 else 80 // min(plan.resident_ctas, 2)
        used = dict.fromkeys(format for format in formats(self.p) if format.codebook_bytes)
        self.with_codebooks = {f: f.with_shared_codebook(self.b, 32 * self.window.warps) for f in used}
        self.cta.stream.start_consuming()
        self.b.wait_for_previous_kernel()
        if self.summed:
            own = self.summed.weights[self.b.value(self.tile_row.row), self.walk.rank]
            self.routing_weight = own.load(self.summed.is_routed)
        if not self.window.loops:
            self._bring_x(self.walk.own_window)
        for matrix in self.cta.matrices:
            k_tiles = matrix.k_tiles
            assert isinstance(k_tiles, BlockKTiles)
            k_tiles = replace(k_tiles, format=self.with_codebooks.get(k_tiles.format, k_tiles.format))
            holds_x = is_whole and self.engine.hold_x(k_tiles, spare_registers)
            unrolled = holds_x or (is_whole and k_tiles.count <= _MAX_UNROLLED_K_TILES)
            for round in self.walk.rounds(self.cta.tiles(matrix), self._bring_x):
                with self._adding_up(matrix, round) as publish:
                    for tile in self.walk.tiles(round):
                        publish(self._multiply(matrix, k_tiles, round, tile, unrolled))

    def _multiply(
        self, matrix: StreamedMatrix, k_tiles: BlockKTiles, round: Round, tile: Value, unrolled: bool
    ) -> list[Var]:
        b, engine, stream, acc = self.b, self.engine, self.cta.stream, self.engine.zeros()
        tile_row, tile = self.cta.locate(matrix, tile)
        starts = [matrix.start(tile_row.matrix, tile, slot, wide=False) for slot in self.slots]
        for k_tile, first in k_tiles.listed() if unrolled else self.walk.k_tiles(k_tiles, round):
            b.comment(f"Multiply a stage of {k_tiles.format} weights")
            rows = [skewed(r, s + k_tile * k_tiles.nbytes) for r, s in zip(self.rows, starts, strict=True)]
            parts = k_tiles.parts(engine.share, rows, b.value(k_tile), stream.wait_for_stage())
            engine.accumulate(acc, FullStage(k_tiles, parts, first, stream.release_stage))
        return acc

    @contextmanager
    def _adding_up(self, matrix: StreamedMatrix, round: Round) -> Iterator[Callable[[list[Var]], None]]:
        """Gives a function to call with each tile's accumulators. The epilogue's loads go out first."""
        b, m, window, span, outputs = self.b, self.p.m, self.window, matrix.span, matrix.tile_outputs
        is_last = b.value(round.window) == window.count - 1 if window.loops else None
        shares = []
        for first in range(0, window.round_tiles * m * outputs, 32 * window.warps):
            index = b.thread.x + first
            position, token, row = index // (m * outputs), index // outputs % m, index % outputs
            tile = round.first + position * self.walk.workers
            exists = (position < window.round_tiles) & (tile < round.end)
            finishes = row % window.splits == self.walk.rank if self.arrived else is_last
            where = exists if finishes is None else exists & finishes
            tile_row, tile = self.cta.locate(matrix, tile)
            corner = token + tile_row.row, (tile * outputs + row) * span
            bounds = self.cta.inputs.rows.bounds(tile_row) if self.p.rows.matrices else {}
            run, bias = matrix.epilogue.run(*corner, where=where, **bounds), None
            if self.summed and self.summed.bias:
                bias = self.summed.bias[tile_row.matrix, corner[1]].load(exists & (corner[1] < matrix.n))
            shares.append(_Share(position, token, row, exists, run, bias))
        published = b.var(u32, 0)

        def publish(acc: list[Var]) -> None:
            self.engine.publish(acc, self.shared["warp_acc"][published, b.thread.x // 32])
            published.set(published + 1)

        yield publish
        b.comment("Add up the warps, and finish the tiles")
        self.cta.consumers.sync()
        if self.arrived:
            self._finish_split(matrix, round, published, shares)
        else:
            for position, token, row, exists, run, _ in shares:
                with b.when(exists):
                    acc = [self._sum_of_warps(round, position, token, row + i * outputs) for i in range(span)]
                    with b.when(is_last):
                        run.finish(self._normalised(acc, token))
        self.cta.consumers.sync()

    def _finish_split(self, matrix: StreamedMatrix, round: Round, tiles: Value, shares: list[_Share]) -> None:
        """Each CTA finishes every `splits`th row, and gets all the CTAs' partials of those, its own too.

        Rounds take the inbox's two halves in turn. No CTA can be two rounds ahead, since each waits for all.
        """
        b, splits, (outputs, span) = self.b, self.window.splits, (matrix.tile_outputs, matrix.span)
        assert self.arrived and self.rounds is not None
        inbox, arrived = self.shared["inbox"][self.rounds % 2], self.arrived[self.rounds % 2]
        arrived.arrive_expecting(tiles * (self.p.m * outputs * span * f32.bytes), b.thread.x == 0)
        for position, token, row, exists, _, bias in shares:
            with b.when(exists):
                for i in range(span):
                    own = inbox[position, token, (row + i * outputs) // splits * splits + self.walk.rank]
                    partial = self._sum_of_warps(round, position, token, row + i * outputs)
                    if self.summed:
                        partial = weighted(
                            partial if bias is None else partial + bias.to(f32), self.routing_weight
                        )
                    store_remote(own, [partial], arrived, row % splits)
        arrived.wait(self.rounds // 2 % 2)
        self.rounds += 1
        for position, token, row, exists, run, _ in shares:
            with b.when(exists):
                first = inbox[position, token, (row // splits * splits).multiple_of(splits)]
                run.finish([tree_reduce(load_floats(first + i * outputs, splits)) for i in range(span)])

    def _sum_of_warps(self, round: Round, position: Value, token: Value, row: Value) -> Value:
        by_warp = self.shared["warp_acc"]
        first, step = by_warp[position, 0, token, row], by_warp.strides[1]
        acc = tree_reduce([(first + warp * step).load() for warp in range(self.window.warps)])
        if self.window.loops:
            carried = self.shared["carried_acc"][position + round.position, token, row]
            acc += carried.load(where=self.b.value(round.window) > 0)
            carried.store(acc)
        return acc

    def _normalised(self, acc: list[Value], token: Value) -> list[Value]:
        """The norm's divisor can wait until now, since the product is linear in x."""
        if not self.p.x.norm:
            return acc
        squares = tree_reduce(load_floats(self.shared["squares"][token], self.runs))
        scale = rsqrt(squares * (1 / self.p.w.k) + self.p.x.norm.epsilon)
        return [value * scale for value in acc]

    def _bring_x(self, window: Index) -> None:
        """The warps share out a window in runs. All else waits for it, so a run's loads go out at once."""
        b, m, engine, shape, runs = self.b, self.p.m, self.engine, self.window, self.runs
        b.comment("Bring x into shared memory")
        for index in self._own_runs(m * runs):
            token, run = (index // runs, index % runs) if m > 1 else (0, index)
            own = run * engine.run_columns + b.lane * LANE_COLUMNS
            start = own + window * shape.columns
            columns = [own + i for i in range(0, engine.run_columns, SEGMENT_COLUMNS)]
            segments = self._load(token, columns, start)
            if self.p.x.norm:
                segments, squares = self._weigh(segments, start)
                # The same warp takes a run in every window, so it can add to its own entry.
                entry, leads = self.shared["squares"][token, run], b.lane == 0
                if shape.count > 1:
                    squares += entry.load(where=leads & (b.value(window) > 0))
                entry.store(squares, where=leads)
            engine.store(token, segments)
        if engine.partner:
            engine.partner.receive(m // 2 * runs * (engine.run_columns * f16.bytes + f32.bytes))
        if self.with_codebooks:
            wait_for_copies(b)
        self.cta.consumers.sync()
        engine.finish_window()

    def _own_runs(self, total: int) -> Iterable[Value]:
        b, warp, warps, partner = self.b, self.engine.warp, self.window.warps, self.engine.partner
        count, worker = (total // 2, b.block.x // 2) if partner else (total, b.block.x)
        first = partner.rank * count if partner else 0
        if count == warps:
            return [warp + first]
        # Each CTA starts elsewhere, so that they do not all wait for the same cache lines.
        return ((i + worker * warps) % count + first for i in b.range(warp, count, warps, name="convert_x"))

    def _load(self, token: Index, columns: list[Value], start: Value) -> list[Segment]:
        p, inputs, (matrix, top, end) = self.p, self.cta.inputs, self.tile_row
        x, padded = inputs.x_of(p.x.values.name, matrix), self.window.count * self.window.columns
        row, exists = top + token, self.summed.is_routed if self.summed else None
        if p.m > 1 or p.rows.gathered or p.rows.kind == "routed":
            row, exists = inputs.rows.source(x, self.b.value(row), end)
        source, segments = x[row, start], []
        for i, column in enumerate(columns):
            step = i * SEGMENT_COLUMNS
            if not p.x.scales:
                segments.append(Segment(column, self._floats(source, start, step, exists, padded)))
                continue
            where, scales = self._inside(start, step, exists, padded), inputs.x_of(p.x.scales.name, matrix)
            scale = (scales[row, start // q8.BLOCK] + step // q8.BLOCK).load(where)
            segments.append(Segment(column, load_words(source + step, LANE_COLUMNS // 4, where), scale))
        return segments

    def _weigh(self, segments: list[Segment], start: Value) -> tuple[list[Segment], Value]:
        """x times gamma, and its sum of squares."""
        weighed, squares = [], []
        for i, (column, values, _) in enumerate(segments):
            if i == _GAMMA_SEGMENTS and self.window.count > 1 and self.p.more:
                self.b.sync_warp()  # ptxas moves no load across this, so gamma takes half the registers.
            gamma = self._floats(self.cta.inputs.x["gamma"][start], start, i * SEGMENT_COLUMNS, None, None)
            weighed.append(Segment(column, [x * g for x, g in zip(values, gamma, strict=True)]))
            pairs = zip(values[::2], values[1::2], strict=True)
            squares.append(tree_reduce([fma(x, x, y * y) for x, y in pairs]))
        return weighed, warp_reduce(tree_reduce(squares))

    def _floats(
        self, source: Pointer, start: Value, step: int, exists: Value | None, padded: int | None
    ) -> list[Value]:
        each = math.gcd(self.p.w.k, LANE_COLUMNS)
        steps = range(step, step + LANE_COLUMNS, each)
        vectors = [load_floats(source + i, each, self._inside(start, i, exists, padded)) for i in steps]
        return [value for vector in vectors for value in vector]

    def _inside(self, start: Value, step: int, exists: Value | None, padded: int | None) -> Value | None:
        if padded == self.p.w.k:
            return exists
        inside = start < max(self.p.w.k - step, 0)
        return inside if exists is None else inside & exists
