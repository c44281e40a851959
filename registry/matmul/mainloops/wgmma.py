"""The main loop for sm_90a: persistent, warp-specialised CTAs, in which a producer feeds a ring of stages.

One or two consumer warpgroups multiply with `wgmma`. Plain weights are read from shared memory, as x is.
Others are decoded into registers, while the tensor cores work on the columns before.
"""

import math
import operator
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from ptxgen.blocks import tma, wgmma
from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.mma import WARPGROUP, find_atom
from ptxgen.blocks.pipeline import Ring, Slot, arrive_remote, publish_barriers, sync_cluster
from ptxgen.blocks.register_tile import ColumnValues, Fragments, RegisterTile, RowValues
from ptxgen.blocks.tile_copy import commit_copies, wait_for_copies
from ptxgen.blocks.tiles import load_matrices
from ptxgen.dtypes import f32, pred, u32
from ptxgen.ptx import Builder, Index, Value, minimum
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.converted import ConvertedRows
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.mainloops.tiled import Accumulators, TiledLoop, multiply_add, tiled_rules
from ptxgen.registry.matmul.operands.base import Rules, WarpTile
from ptxgen.registry.matmul.operands.packed import PackedRows
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.scheduler import DynamicScheduler, Work
from ptxgen.registry.matmul.split_k import Partials
from ptxgen.registry.matmul.stages import BARRIER_BYTES, Plane, Stages, TablePlane, TilePlane, Tiles
from ptxgen.targets import Target

_REGISTERS = {False: (40, 232), True: (56, 224)}
"""Of a producer's thread and of a consumer's, by whether the producers make copies of their own."""
_PREFETCH_BYTES = 96_000
"""What an SM brings into L2 while it waits for earlier kernels."""
_WARP_COPIES = 8192
"""The most bytes of a stage that one warp copies by itself."""
_CONVERTERS = 128
_LATE = True
_BATCH = 4
"""The MMAs whose weights are decoded together, while those of the batch before are multiplied."""
_SLAB = 128
"""The most columns that are promoted at a time, where both operands are in shared memory."""


def rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    (side, width), (first, second) = c.sides, ("tile_n", "tile_m") if c.swap else ("tile_m", "tile_n")
    yield c.part_m == c.part_n == 0, "part is for mma and fma"
    yield not p.f16_accumulators, "f16_sums is for mma"
    if not p.is_direct(c):
        yield side == 64 or (side == 128 and not c.pingpong), "tile_n is 64, or 128 without pingpong"
    elif not p.w.is_direct:
        yield _takes_codes_directly(p, c), "decoded weights are wgmma's 64-row operand, so say swap"
    yield side in (64, 128, 256), f"{first} is 64, 128 or 256"
    yield width <= 256 and (width % 16 == 0 or width == 8), f"{second} is 8, or a multiple of 16 up to 256"
    held, room = c.accumulators, 192
    if not p.is_direct(c):
        held, room = c.accumulators * (1 + p.promotes + p.w.has_shifts), 128
        if is_in_slabs(p, c):
            held, room = c.accumulators * 3 // 2, 192
            yield (
                c.tile_k * p.x.bits <= 1024,
                "a k-tile that is promoted in slabs has 128 bytes of each row of x",
            )
    room = room if c.blocks == 1 else 32 * (3 - c.consumers)
    yield held <= room, f"a thread has registers for {room} accumulators, not {held}"
    yield c.cluster in (1, 2, 4), "a cluster has 1, 2 or 4 CTAs"
    max_blocks = (
        1 if c.scheduler == "dynamic" else 6 // c.consumers if p.rows.is_unsorted else 4 - c.consumers
    )
    yield c.blocks <= max_blocks, "that is too many blocks"
    if c.scheduler == "in_cluster":
        is_valid = 2 <= c.split_k <= 8 and c.cluster == 1 and not c.pingpong
        yield is_valid, "in_cluster takes a split_k from 2 to 8, and neither cluster nor pingpong"
    yield from tiled_rules(p, c, target)
    stages = p.stages(c, target)
    yield (
        stages.takes_tma or (c.cluster == 1 and c.scheduler != "dynamic"),
        "cluster and dynamic need TMA, which takes no gathered rows, and only rows of whole 16 bytes",
    )
    for plane in stages.planes:
        if isinstance(plane, Tiles):
            name, (rows, _) = plane.matrix.name, plane.matrix.stored(plane.outer, plane.depth)
            is_whole = plane.matrix.k_major or plane.outer % 16 == 0
            yield is_whole, f"with k down its rows, {name}'s tile is a multiple of 16 wide"
            is_even = rows % (8 * plane.sharers) == 0
            yield is_even, f"each of {plane.sharers} CTAs copies a multiple of 8 of {name}'s {rows} rows"


def is_in_slabs(p: Matmul, c: GemmConfig) -> bool:
    """Whether decoded weights meet the tile's rows in two turns, which leaves registers to promote so many."""
    is_wide = c.engine == "wgmma" and c.swap and c.tile_m > _SLAB and not c.pingpong
    return is_wide and p.promotes and not p.is_direct(c) and not p.w.has_shifts


def _takes_codes_directly(p: Matmul, c: GemmConfig) -> bool:
    """FP8 needs no decoding, if a k-tile has one scale for each row of x and one for 32 rows of weights."""
    w = p.w
    if not (isinstance(w, PackedRows) and p.x.is_fp8 and w.fields == 1 and not w.has_zero_points):
        return False
    is_uniform = not w.group or math.gcd(w.uniform_rows, c.tile_n) % 32 == 0
    return is_uniform and p.promotion_span(c.tile_k) == c.tile_k


def emit(b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
    WarpSpecialised(b, p, c, inputs).emit()


class Producers(NamedTuple):
    threads: int
    copiers: int
    """Those of them, the last ones, that fill the planes which do not come by TMA."""

    @staticmethod
    def of(stages: Stages, c: GemmConfig) -> "Producers":
        """A lone warp leaves room for more CTAs, but only a warpgroup can hand over its registers."""
        if isinstance(stages.x, ConvertedRows):  # It waits for its loads, so TMA gets a warp of its own.
            return Producers(32 + _CONVERTERS, _CONVERTERS)
        threads = 32 if c.blocks > 1 and stages.copied_bytes <= _WARP_COPIES else WARPGROUP
        return Producers(threads, threads)


class _GroupScales:
    """Those of a lane's few rows of x, from global memory a k-tile ahead. TMA is slow on such short rows."""

    def __init__(
        self, p: Matmul, inputs: Inputs, work: Work, own: Value, rows: list[int], tile_k: int
    ) -> None:
        self._end, self._rows, self._each = work.end_k_tile, {}, p.x.group // tile_k
        if p.x.group and p.x.scales:
            table = inputs.x_of(p.x.scales.name, work.matrix)
            found = {row: inputs.rows.source(table, work.row + own + row, work.row_end) for row in rows}
            self._rows = {row: (table[index], exists) for row, (index, exists) in found.items()}
        b = inputs.rows.b
        self._next = {row: b.var(f32, scale) for row, scale in self._load(b.value(work.first_k_tile)).items()}

    def _load(self, k_tile: Value) -> dict[int, Value]:
        return {
            row: at[k_tile // self._each].load(ok & (k_tile < self._end))
            for row, (at, ok) in self._rows.items()
        }

    def take(self, k_tile: Value) -> dict[int, Value]:
        scales = {row: variable.copy() for row, variable in self._next.items()}
        for row, scale in self._load(k_tile + 1).items():
            self._next[row].set(scale)
        return scales


class WarpSpecialised(TiledLoop):
    def __init__(self, b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
        warp_tile = (c.heights.step, 16) if c.swap else (16, c.tile_n)
        self.roles = Producers.of(p.stages(c, b.target), c)
        super().__init__(b, p, c, inputs, warp_tile, WARPGROUP * c.consumers + self.roles.threads)
        stages, warps = self.stages, 4 * c.consumers
        self.maps = [m for plane in stages.planes if plane.takes_tma for m in plane.use_tma(self.schedule)]
        in_ring = stages.with_w if stages.x.parts > 1 else stages.planes
        self.loaded = [plane for plane in in_ring if plane.takes_tma]
        self.copied = [plane for plane in in_ring if not plane.takes_tma]
        self.partials = Partials(b, self.schedule)
        used = b.entry.shared_bytes + BARRIER_BYTES + p.rows.shared_bytes
        self.output.stage_by_tma(warps, b.target.shared_bytes_each(c.blocks) - used)
        consumers, producers = (
            c.math_threads // 32,
            bool(self.loaded) + 2 * self.roles.copiers * bool(self.copied),
        )
        self.ring = Ring.declare(b, "ring", c.stages, consumers=consumers * c.cluster, producers=producers)
        self.x_ring = self.ring
        if stages.x.parts > 1:
            producers = 1 if stages.x.takes_tma else self.roles.copiers
            self.x_ring = Ring.declare(b, "x_ring", stages.x_stages, consumers=consumers, producers=producers)
        self.order = MBarrier.array(b, "order", 2, 4) if c.pingpong else None
        """Under ping-pong, each warpgroup waits here until the other has left its main loop."""
        self.dynamic = DynamicScheduler(b, self.schedule, warps + 1) if c.scheduler == "dynamic" else None

    def emit(self) -> None:
        b, c = self.b, self.config
        warp, producer = b.warp_index(), 4 * c.consumers
        few, many = _REGISTERS[not self.stages.takes_tma]
        with b.when(warp == producer), b.when(tma.elect(b)):
            for tensor_map in self.maps:
                tensor_map.prefetch()
        publish_barriers(b)
        self.schedule.start(lambda: self._prefetch(warp))
        hands_over = c.consumers > 1 and c.blocks == 1 and self.roles.threads == WARPGROUP
        with b.when(warp >= producer):
            if hands_over:
                wgmma.set_registers(b, few, more=False)
            copier = b.thread.x - (b.threads - self.roles.copiers)
            if not self.stages.takes_tma and self.roles.copiers == self.roles.threads:
                self._produce(self.loaded, self.copied, copier)
            else:
                with b.when(warp == producer):
                    if self.loaded:
                        with b.when(tma.elect(b)):
                            self._produce(self.loaded, [])
                if self.copied:
                    with b.when(warp > producer):
                        self._produce([], self.copied, copier)
            if self.dynamic:
                with b.when(warp == producer + 1), b.when(tma.elect(b)):
                    self.dynamic.serve()
        with b.otherwise():
            if hands_over:
                wgmma.set_registers(b, many, more=True)
            self._consume(warp)
        if self.dynamic and c.cluster > 1:
            b.comment("Stay until the cluster's other CTAs have read their last item")
            sync_cluster(b)
        self.output.epilogue.finish_reductions()

    def _works(self, whole_warp: bool) -> Iterator[Work]:
        return self.schedule.works(self.dynamic.items(whole_warp) if self.dynamic else None)

    def _parts(self, works: Iterator[Work]) -> Iterator[Work]:
        return (part for work in works for part in self.schedule.parts(work))

    def _prefetch(self, warp: Value) -> None:
        """Earlier kernels may yet be writing the weights, so the first of them come only as far as L2."""
        b, planes = self.b, [plane for plane in self.stages.w if plane.takes_tma]
        count = _PREFETCH_BYTES // (self.config.blocks * sum(plane.stage_bytes for plane in self.stages.w))
        if not (planes and count and self.p.rows.settled):
            return
        with b.when(warp == 4 * self.config.consumers), b.when(tma.elect(b)):
            left = b.var(u32, count)
            with b.loop("prefetch") as leave:
                for work in self._parts(self.schedule.works()):
                    for k_tile in work.k_tiles(b, "prefetch"):
                        for plane in planes:
                            plane.prefetch(work, k_tile)
                        left -= 1
                        leave(left == 0)
                leave(b.value(1, pred))

    def _slots(self) -> tuple[Slot, Slot]:
        """A new position in the ring, and in x's, which may be the same."""
        slot = self.ring.slot()
        return slot, slot if self.x_ring is self.ring else self.x_ring.slot()

    def _produce(self, loaded: list[Plane], copied: list[Plane], thread: Value | None = None) -> None:
        """One thread does this for the planes that come by TMA, and each `thread` for those that do not."""
        b, x, leads = self.b, self.stages.x, None if thread is None else thread == 0
        b.comment("Producer: keep the ring full")
        slot, x_slot = self._slots()
        copiers = copied + [x] * (x_slot is not slot and not x.takes_tma)
        for plane in copiers:
            assert thread is not None
            plane.use_copies(thread, self.roles.copiers)
        for work in self._parts(self._works(whole_warp=False)):
            for plane in copied + [x] * (x_slot is not slot):
                plane.begin(work)
            for k_tile in work.k_tiles(b, "load"):
                slot.wait_empty()
                if loaded:
                    with b.when(leads):
                        if _LATE and self.config.cluster == 1 and not self.p.w.is_direct:
                            tma.finish_reads(b)
                        slot.full.arrive_expecting(sum(plane.arriving_bytes(work) for plane in loaded))
                        for plane in loaded:
                            plane.load(work, k_tile, slot.stage, slot.full)
                if copied:
                    for plane in copied:
                        plane.copy(work, k_tile, slot.stage)
                    # One arrival waits for this thread's `cp.async`s, and the other publishes its stores.
                    slot.full.arrive_after_copies()
                    slot.full.arrive()
                slot.advance()
                if x_slot is not slot:
                    with b.when(leads if x.takes_tma else None):
                        self._bring_x_parts(work, k_tile, x_slot)
        if copiers:
            commit_copies(b)
            wait_for_copies(b)
        if self.config.cluster > 1:
            b.comment("Stay until the cluster's other CTAs have stopped arriving at our barriers")
            for _ in b.range(self.config.stages, name="drain"):
                slot.wait_empty()
                slot.advance()

    def _bring_x_parts(self, work: Work, k_tile: Value, slot: Slot) -> None:
        x = self.stages.x
        for part in range(x.parts):
            slot.wait_empty()
            if x.takes_tma:
                slot.full.arrive_expecting(x.stage_bytes)
                x.load(work, k_tile * x.parts + part, slot.stage, slot.full)
            else:
                x.copy(work, k_tile * x.parts + part, slot.stage)
                slot.full.arrive_after_copies()
            slot.advance()

    def _consume(self, warp: Value) -> None:
        b, c = self.b, self.config
        b.comment("Consumers: multiply a tile, then write it")
        self.consumer, (self.slot, self.x_slot) = warp // 4, self._slots()
        first = self.consumer * (c.sides[0] // 2) if c.math_threads > WARPGROUP else 0
        if c.pingpong:
            is_mine, self.order_phase = b.var(pred, self.consumer == 0), b.var(u32, self.consumer ^ 1)
            for work in self._works(whole_warp=True):
                with b.when(is_mine):
                    self._tile(work, warp, first)
                with b.otherwise():
                    self.slot.skip(work.end_k_tile - work.first_k_tile)
                is_mine.set(~is_mine)
        else:
            for work in self._works(whole_warp=True):
                self._tile(work, warp, first)
        self.output.finish()

    def _tile(self, work: Work, warp: Value, first: Index) -> None:
        """With the least height that holds the tile's rows."""
        b, c, w, like = self.b, self.config, self.p.w, self.p.warp_atom(self.b.target)
        steps = minimum(work.row_end - work.row - 1, c.tile_m - 1) // c.heights.step if c.trim else None
        for index, height in enumerate(c.heights):
            width = height if c.swap else c.tile_n
            taken = width // 2 if width > _SLAB and is_in_slabs(self.p, c) else width
            self.atom = find_atom(f"m64n{taken}k{256 // like.bits}", w.mma_type, w.x_mma_type(self.p.x))
            if self._suits_mma_sync(width):
                self.atom = like
            self._shape = range(0, c.accumulators * WARPGROUP // c.sides[1], 64), width
            """Of a warp's accumulators, as `wgmma` sees them: 16 rows of each 64."""
            with b.when(None if steps is None else steps == index):
                self._multiply_and_write(work, warp, first)

    def _suits_mma_sync(self, width: int) -> bool:
        """A warpgroup starts a `wgmma` on registers only every 60 cycles, however few rows of x it takes."""
        is_decoded = self.p.x.bits == 16 and not self.p.is_direct(self.config) and self.x_ring is self.ring
        return is_decoded and width <= (8 if self.p.promotes else 16)

    def _multiply_and_write(self, work: Work, warp: Value, first: Index) -> None:
        """The warpgroup's rows of `wgmma`'s `a` start at `first`. The epilogue's inputs set out early."""
        c, own = self.config, warp % 4 * 16 + first
        row, column = (work.row, work.column + own) if c.swap else (work.row + own, work.column)
        blocks = [
            (j, i) if c.swap else (i, j) for i, j in RegisterTile.of(*self._shape, lambda *_: ()).blocks
        ]
        self.output.begin(work, warp, row, column, blocks)
        if self.order is not None:
            self.order[self.consumer].wait(self.order_phase)
            self.order_phase.set(self.order_phase ^ 1)
        if is_summed := self.p.rows.kind == "summed":
            acc = self.over_matrices(
                work, (row, column), blocks, lambda w: self._as_y(self._multiply(w, first))
            )
        else:
            acc = self._multiply(work, first)
        if self.order is not None:
            self.order[self.consumer ^ 1].arrive(self.b.lane == 0)
        with self.partials.reduced(work, warp % (c.math_threads // 32), acc.registers):
            self.output.write(work, warp, row, column, acc if is_summed else self._as_y(acc))

    def _as_y(self, acc: RegisterTile) -> RegisterTile:
        return self.p.w.by_rows_of_x(acc) if self.config.swap else acc

    def _multiply(self, work: Work, first: Index) -> RegisterTile:
        promotes = self.p.promotes_with(self.config)
        if self.p.is_direct(self.config) and promotes:
            return self._scale_direct(work, first, self._multiply_slabs(work, first))
        if self.p.w.is_direct:
            return self.in_runs(work, self._shape, lambda run: self._multiply_direct(run, first))
        if self.p.is_direct(self.config):
            return self._scale_direct(work, first, self._multiply_direct(work, first))
        b = self.b
        tile = WarpTile(work, b.thread.x // 32 % 4 * 16 + first, 16, 0, self._shape[1])
        accumulators = Accumulators(b, self.p, self.stages, self.atom, tile, promotes)
        accumulators.clear()
        if self.atom.m < 64:
            self._multiply_by_warps(work, accumulators)
        else:
            (self._multiply_promoting if promotes else self._multiply_pipelined)(work, accumulators)
        return accumulators.result()

    def _multiply_direct(self, work: Work, first: Index) -> RegisterTile:
        """Both operands are read from shared memory. One k-tile's MMAs stay in flight behind the next."""
        b, c, atom, slot = self.b, self.config, self.atom, self.slot
        descriptors, acc = self._descriptors(first), RegisterTile.unset(b, atom.sums, *self._shape)

        def start_k_tile(is_first: bool) -> None:
            rows, columns = (descriptor.stage(slot.stage) for descriptor in descriptors)
            self._wait_full()
            wgmma.fence(b)
            for k in range(0, c.tile_k, atom.k):
                acc.wgmma(atom, rows.at(0, k), columns.at(0, k), accumulate=k > 0 or not is_first)
            wgmma.commit(b)

        start_k_tile(is_first=True)
        in_use = b.var(u32, slot.stage)
        slot.advance()
        for _ in b.range(work.first_k_tile + 1, work.end_k_tile, name="multiply"):
            start_k_tile(is_first=False)
            wgmma.wait(b, pending=1)
            self._release(self.ring, in_use)
            in_use.set(slot.stage)
            slot.advance()
        wgmma.wait(b)
        self._release(self.ring, in_use)
        return acc

    def _descriptors(self, first: Index) -> tuple[wgmma.Descriptor, wgmma.Descriptor]:
        x, w = self.stages.x, self.stages.w[0]
        assert isinstance(x, Tiles) and isinstance(w, Tiles)
        left, right = (w, x) if self.config.swap else (x, w)
        return left.descriptor(first), right.descriptor()

    def _multiply_slabs(self, work: Work, first: Index) -> RegisterTile:
        """FP8 from shared memory, promoted at each k-tile. A slab at a time leaves room for a large tile."""
        b, c, slot, stages, (tops, width) = self.b, self.config, self.slot, self.stages, self._shape
        room = 2 * max(192 - c.accumulators, 8)
        columns = max(n for n in range(8, min(width, room) + 1, 8) if width % n == 0)
        atom = find_atom(f"m64n{columns}k{self.atom.k}", self.atom.a, self.atom.b)
        descriptors, promoted = self._descriptors(first), RegisterTile.zeros(b, f32, tops, width)
        acc, slabs = RegisterTile.zeros(b, f32, 16, columns), list(product(tops, range(0, width, columns)))
        x_scales = _GroupScales(self.p, stages.inputs, work, self._own_row(first), promoted.rows, c.tile_k)
        alike = math.gcd(self.p.w.uniform_rows, width) if isinstance(self.p.w, PackedRows) else width
        for k_tile in work.k_tiles(b, "multiply"):
            self._wait_full()
            x, w = (descriptor.stage(slot.stage) for descriptor in descriptors)
            never = self._never(work, k_tile) if len(slabs) > 1 else False
            for top, left in slabs:
                wgmma.fence(b)
                for k in range(0, c.tile_k, atom.k):
                    acc.wgmma(atom, x.at(top, k), w.at(left, k), accumulate=k > 0 or never)
                wgmma.commit(b)
                if (top, left) == slabs[0]:
                    if w_scales := self._w_scales(k_tile, range(0, width, alike)):
                        self._finish_reads()
                    scales = x_scales.take(k_tile)
                wgmma.wait(b)
                if (top, left) == slabs[-1]:
                    self._release(self.ring, slot.stage)
                for (row, column), pair in acc.blocks.items():
                    factor = w_scales.get((left + column) // alike * alike)
                    factor = multiply_add(scales[top + row], factor, None) if scales else factor
                    for value, variable in zip(pair, promoted.blocks[top + row, left + column], strict=True):
                        b.move(variable, multiply_add(value, factor, variable))
            slot.advance()
        return promoted

    def _never(self, work: Work, k_tile: Value) -> Value:
        """False, but not to ptxas. With a constant it would give each slab registers of its own, and spill."""
        return k_tile == work.end_k_tile + 1

    def _own_row(self, first: Index) -> Value:
        """This lane's first row of `wgmma`'s `a`."""
        return self.b.thread.x // 32 % 4 * 16 + self.b.lane // 4 + first

    def _w_scales(self, k_tile: Value, rows: range) -> dict[int, Value]:
        w, (_, *tables) = self.p.w, self.stages.w
        if not tables:
            return {}
        assert isinstance(w, PackedRows) and isinstance(tables[0], TablePlane)
        entries = tables[0].entries(self.slot.stage, k_tile, 0, self.b.value(0), rows)
        return {row: w.tables["scales"].load(entry) for row, entry in entries.items()}

    def _scale_direct(self, work: Work, first: Index, acc: RegisterTile) -> RegisterTile:
        """Apply the scales that are the same all along k. Here the weights' rows are the columns."""
        p, w, inputs = self.p, self.p.w, self.stages.inputs
        if w.is_direct:
            return acc
        assert isinstance(w, PackedRows) and p.x.scales
        buffers, rows = inputs.w_of(work.matrix), RowValues()
        if p.x.group and w.group and "tensor_scale" not in buffers:
            return acc
        common = self.b.value(w.final_scale(buffers, on_tensor_cores=True), f32)
        own = self._own_row(first) + work.row
        for row in acc.rows:
            table = inputs.x_of(p.x.scales.name, work.matrix)
            index, exists = inputs.rows.source(table, own + row, work.row_end)
            rows[row] = common if p.x.group else table[index].load(exists) * common
        if "scales" in w.tables and not w.group:
            own = work.column + self.b.lane % 4 * 2
            entries = {column: buffers["scales"] + minimum(own + column, w.n - 1) for column in acc.columns}
            scales = ColumnValues({c: w.tables["scales"].load(entry) for c, entry in entries.items()})
            acc = acc.map(operator.mul, scales)
        return acc.map(operator.mul, rows)

    def _multiply_pipelined(self, work: Work, accumulators: Accumulators) -> None:
        """Each batch is decoded while the one before is multiplied, so a k-tile has at least two of them."""
        b, c, slot, x_slot = self.b, self.config, self.slot, self.x_slot
        part, batch = c.tile_k // self.stages.x.parts, min(_BATCH * self.atom.k, c.tile_k // 2)
        in_use = b.var(u32, 0)
        for k_tile in work.k_tiles(b, "multiply"):
            self._wait_full()
            accumulators.take(slot.stage, k_tile)
            if x_slot is not slot:
                self._finish_reads()
                self._release(self.ring, slot.stage)
                slot.advance()
            for k in range(0, c.tile_k, batch):
                b.comment("Decode a batch, and multiply it")
                x = wgmma.Descriptor.of(self.stages.x.tiles).stage(x_slot.stage)
                start = accumulators.wgmma(range(k, k + batch, self.atom.k), k - k % part)
                follows = None if k else k_tile != work.first_k_tile
                if drains := k == 0 and self.p.w.rescales:
                    wgmma.wait(b)
                    self._release(self.x_ring, in_use, follows)
                    accumulators.decoder.rescale(accumulators.acc)
                if k % part == 0 and x_slot is not slot:
                    x_slot.wait_full()
                    if not self.stages.x.takes_tma:
                        tma.publish_writes(b)
                start(x)
                if not drains:
                    wgmma.wait(b, pending=1)
                    if k % part == 0:
                        self._release(self.x_ring, in_use, follows)
                if (k + batch) % part == 0:
                    if x_slot is slot:
                        self._finish_reads()
                    in_use.set(x_slot.stage)
                    x_slot.advance()
        wgmma.wait(b)
        self._release(self.x_ring, in_use)

    def _multiply_promoting(self, work: Work, accumulators: Accumulators) -> None:
        """A warpgroup waits for each group's MMAs. The other one keeps the tensor cores busy meanwhile."""
        b, c, slot, batch = self.b, self.config, self.slot, _BATCH * self.atom.k
        span = self.p.promotion_span(c.tile_k)
        for k_tile in work.k_tiles(b, "multiply"):
            self._wait_full()
            accumulators.take(slot.stage, k_tile)
            accumulators.decoder.read_ahead(c.tile_k)
            x = wgmma.Descriptor.of(self.stages.x.tiles).stage(slot.stage)
            lefts = range(0, self._shape[1], accumulators.slab)
            never = self._never(work, k_tile) if len(lefts) > 1 else False
            for first in range(0, c.tile_k, span):
                starts: dict[int, Callable[..., None]] = {}
                for left in lefts:
                    for k in range(first, first + span, batch):
                        if not left:
                            starts[k] = accumulators.wgmma(range(k, k + min(batch, span), self.atom.k), 0)
                        starts[k](x, left, adds_first=k > first or never)
                    wgmma.wait(b)
                    accumulators.promotion(slot.stage, k_tile, first, left)()
            self._finish_reads()
            self._release(self.ring, slot.stage)
            slot.advance()

    def _multiply_by_warps(self, work: Work, accumulators: Accumulators) -> None:
        """With `mma.sync`, for which each warp reads all of x."""
        b, c, p, slot, decoder, x = (
            self.b,
            self.config,
            self.p,
            self.slot,
            accumulators.decoder,
            self.stages.x.tiles,
        )
        span, step = p.promotion_span(c.tile_k), 2 * self.atom.k
        offset = x.offset_of(b.lane % 8, b.lane // 8 * x.chunk_columns)
        for k_tile in work.k_tiles(b, "multiply"):
            slot.wait_full()
            accumulators.take(slot.stage, k_tile)
            decoder.rescale(accumulators.acc)
            for first in range(0, c.tile_k, step):
                tops = range(0, self._shape[1], 8)
                words = {top: load_matrices(x.stage(slot.stage).at(offset, top, first)) for top in tops}
                for i, k in enumerate(range(first, first + step, self.atom.k)):
                    if p.promotes and k % span == 0:
                        accumulators.clear()
                    rows = Fragments(
                        {(top, half): words[top][2 * i + half] for top in tops for half in (0, 1)}
                    )
                    accumulators.mma(decoder.decode(k), rows)
                    if p.promotes and (k + self.atom.k) % span == 0:
                        accumulators.promotion(slot.stage, k_tile, k)()
            self._finish_reads()
            self._release(self.ring, slot.stage)
            slot.advance()

    def _wait_full(self) -> None:
        """`wgmma` reads through the async proxy, which needs a fence to see the threads' own copies."""
        self.slot.wait_full()
        if any(isinstance(plane, TilePlane) for plane in self.copied):
            tma.publish_writes(self.b)

    def _finish_reads(self) -> None:
        """The proxy fence stalls a warp, so the producer makes it, unless other CTAs write here too."""
        if self.config.cluster > 1 or not _LATE:
            tma.finish_reads(self.b)
        self.b.sync_warp()

    def _release(self, ring: Ring, stage: Value, where: Value | None = None) -> None:
        """Any CTA of the cluster may be the next to copy into this stage, so a lane tells each."""
        lane, cluster = self.b.lane, self.config.cluster
        tells = lane < cluster if cluster > 1 else lane == 0
        tells = tells if where is None else tells & where
        if cluster > 1:
            arrive_remote(ring.empty[stage], lane % cluster, tells)
        else:
            ring.empty[stage].arrive(tells)
