"""The GEMM for sm_90a: persistent blocks, in which one thread feeds warpgroups through a ring of stages.

`WarpSpecialised` is the frame: roles, registers, barriers and the way out through the epilogue. What a stage
holds and how it is multiplied is a `MainLoop`; `DenseLoop` is the one for plain operands.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Protocol

from ptxgen.blocks import tma, wgmma
from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.mma import WARPGROUP, Atom, find_atom
from ptxgen.blocks.pipeline import Ring, Slot, arrive_in_block, publish_barriers, sync_cluster
from ptxgen.blocks.tiles import SharedTile
from ptxgen.dtypes import pred, u32
from ptxgen.ptx import Builder, Index, Value
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.groups import table_bytes
from ptxgen.registry.gemm.long_sums import sum_in_runs
from ptxgen.registry.gemm.operands import Operand
from ptxgen.registry.gemm.output import Output, Sums, transposed
from ptxgen.registry.gemm.partials import Partials
from ptxgen.registry.gemm.problem import Gemm
from ptxgen.registry.gemm.scheduler import Schedule, Work
from ptxgen.registry.gemm.space import BARRIER_BYTES
from ptxgen.registry.gemm.tickets import Tickets

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


class MainLoop(Protocol):
    def prefetch(self) -> None:
        """One thread fetches the tensor maps."""

    def load(self, work: Work, step: Value, slot: Slot) -> None:
        """One thread arrives at `slot.full` and starts the copies that fill the stage."""

    def multiply(
        self, work: Work, slot: Slot, first_row: Index, release: Callable[[Value], None]
    ) -> list[list[Value]]:
        """A warpgroup goes through the work's steps, and calls `release` on each stage that it is done with.

        It returns the sums of an atom for each 64 rows of its own, from `first_row` of `config.sides[0]`.
        """


def warp_rectangle(config: GemmConfig) -> tuple[int, int]:
    """The rows and columns of c that a warp holds for each atom."""
    return (config.tile_m, 16) if config.swap else (16, config.tile_n)


def launch(b: Builder, schedule: Schedule) -> None:
    c = schedule.config
    cluster = c.cluster if c.cluster > 1 else None
    b.launch(schedule.grid, WARPGROUP * (c.consumers + 1), cluster=cluster, resident_blocks=1)


class WarpSpecialised:
    """Call `launch` first, then declare the main loop's tiles, then make this and `emit` it."""

    def __init__(self, b: Builder, schedule: Schedule, loop: MainLoop, output: Output) -> None:
        self.b, self.schedule, self.loop, self.output = b, schedule, loop, output
        c = self.config = schedule.config
        warps = 4 * c.consumers
        table = table_bytes(schedule.groups.count) + 8 if schedule.groups else 0
        output.stage_by_tma(warps, b.target.shared_bytes - b.entry.shared_bytes - BARRIER_BYTES - table)
        self.partials = Partials(b, schedule)
        self.ring = Ring.declare(b, "ring", c.stages, consumers=c.summing_threads // 32 * c.cluster)
        self.turns = MBarrier.array(b, "turns", 2, 4) if c.pingpong else None
        self.tickets = Tickets(b, schedule, warps + 1) if c.scheduler == "dynamic" else None

    def emit(self) -> None:
        b, c = self.b, self.config
        warp = b.warp_index()
        producer = 4 * c.consumers
        with b.when(warp == producer), b.when(tma.elect(b)):
            self.loop.prefetch()
        publish_barriers(b)
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        self.schedule.start()
        with b.when(warp >= producer):
            if c.consumers > 1:
                wgmma.set_registers(b, _PRODUCER_REGISTERS, more=False)
            with b.when(warp == producer), b.when(tma.elect(b)):
                self._produce()
            if self.tickets:
                with b.when(warp == producer + 1), b.when(tma.elect(b)):
                    self.tickets.serve()
        with b.otherwise():
            if c.consumers > 1:
                wgmma.set_registers(b, _CONSUMER_REGISTERS, more=True)
            self._consume(warp)
        if self.tickets and c.cluster > 1:
            b.comment("Stay until the cluster's other blocks have handed their tickets back")
            sync_cluster(b)

    def _works(self, whole_warp: bool) -> Iterator[Work]:
        return self.schedule.works(self.tickets.items(whole_warp) if self.tickets else None)

    def _produce(self) -> None:
        b = self.b
        b.comment("Producer: keep the ring full")
        slot = self.ring.slot()
        for work in self._works(whole_warp=False):
            for step in b.range(work.first_step, work.end_step, name="load"):
                slot.wait_empty()
                self.loop.load(work, step, slot)
                slot.advance()
        if self.config.cluster > 1:
            b.comment("Stay until the cluster's other blocks have stopped arriving at our barriers")
            for _ in b.range(self.config.stages, name="drain"):
                slot.wait_empty()
                slot.advance()

    def _consume(self, warp: Value) -> None:
        b, c = self.b, self.config
        b.comment("Consumers: multiply a tile, then write it")
        consumer, slot = warp // 4, self.ring.slot()
        first_row = consumer * (c.sides[0] // 2) if c.summing_threads > WARPGROUP else 0
        if self.turns is None:
            for work in self._works(whole_warp=True):
                with self._tile(work, warp, first_row) as sums:
                    sums += chain(*self.loop.multiply(work, slot, first_row, self._release))
        else:
            is_mine, parity = b.var(pred, consumer == 0), b.var(u32, consumer ^ 1)
            for work in self._works(whole_warp=True):
                with b.when(is_mine), self._tile(work, warp, first_row) as sums:
                    self.turns[consumer].wait(parity)
                    parity ^= 1
                    sums += chain(*self.loop.multiply(work, slot, first_row, self._release))
                    self.turns[consumer ^ 1].arrive(b.lane == 0)
                with b.otherwise():
                    slot.skip(work.end_step - work.first_step)
                is_mine.set(~is_mine)
        self.output.finish()

    def _release(self, stage: Value) -> None:
        """Any block of the cluster may be the next to copy into this stage, so a lane tells each."""
        lane, cluster = self.b.lane, self.config.cluster
        if cluster > 1:
            arrive_in_block(self.ring.empty[stage], lane % cluster, lane < cluster)
        else:
            self.ring.empty[stage].arrive(lane == 0)

    @contextmanager
    def _tile(self, work: Work, warp: Value, first_row: Index) -> Iterator[list[Value]]:
        """Gives a list for the block to put its sums in. The epilogue's inputs set out before it runs."""
        c, own = self.config, warp % 4 * 16 + first_row
        atoms = range(0, c.sums_per_thread * WARPGROUP // c.sides[1], 64)
        offsets = [
            (top + down, across) for top in atoms for across in range(0, c.sides[1], 8) for down in (0, 8)
        ]
        if c.swap:
            row, column, offsets = work.row, work.column + own, [(across, down) for down, across in offsets]
        else:
            row, column = work.row + own, work.column
        self.output.begin(work, warp, row, column, offsets)
        sums: list[Value] = []
        yield sums
        with self.partials.joined(work, warp % (c.summing_threads // 32), sums):
            pairs = [sums[i : i + 2] for i in range(0, len(sums), 2)]
            blocks = dict(zip(offsets, map(transposed, pairs) if c.swap else pairs, strict=True))
            self.output.write(work, warp, Sums(row, column, blocks))


class TmaOperand:
    """An operand's stages. Blocks of a cluster that need the same tile each copy a slice of it to all."""

    def __init__(self, b: Builder, schedule: Schedule, operand: Operand) -> None:
        c = schedule.config
        self.schedule, self.operand = schedule, operand
        self.tiles = operand.declare_tiles(b, c.tile_m if operand.is_a else c.tile_n, c.tile_k, c.stages)
        self._sharers = c.cluster_n if operand.is_a else c.cluster_m
        self._by_panels = self.tiles.columns // self.tiles.panel_columns % self._sharers == 0
        box_rows = self.tiles.rows // (1 if self._by_panels else self._sharers)
        self.map = tma.TensorMap.declare(
            b, f"{operand.buffer.name}_map", operand.buffer, self.tiles, box_rows
        )

    def load(self, work: Work, step: Value, slot: Slot) -> None:
        c, operand, rank = self.schedule.config, self.operand, self.schedule.rank
        tile = self.tiles.stage(slot.stage)
        corner = operand.corner(work, operand.origin(work), step * c.tile_k)
        if self._sharers == 1:
            self.map.load(tile, corner, slot.full)
            return
        down, across = rank % c.cluster_m, rank // c.cluster_m
        if operand.is_a:
            index, blocks = across, sum(1 << i * c.cluster_m for i in range(c.cluster_n)) << down
        else:
            index, blocks = down, (1 << c.cluster_m) - 1 << across * c.cluster_m
        if self._by_panels:
            columns = tile.columns // self._sharers
            tile = tile.panels(index * (columns // tile.panel_columns), columns)
            corner[-1] = corner[-1] + index * columns
        else:
            tile = tile.band(index * self.map.box_rows, self.map.box_rows)
            corner[-2] = corner[-2] + index * self.map.box_rows
        self.map.load(tile, corner, slot.full, multicast=blocks)

    def descriptor(self, first: Index = 0) -> wgmma.Descriptor:
        """Of stage 0, from `first`, a multiple of 64, along the outer axis."""
        tile: SharedTile = self.tiles
        if self.operand.along_k:
            return wgmma.Descriptor.of(tile.band(first, tile.rows))
        return wgmma.Descriptor.of(tile.panels(first // tile.panel_columns, tile.columns), transposed=True)


class DenseLoop:
    """Both operands come by TMA, and `wgmma` reads both from shared memory."""

    def __init__(self, b: Builder, schedule: Schedule, operands: Sequence[Operand], p: Gemm) -> None:
        self.b, self.schedule, self.config, self.in_runs = b, schedule, schedule.config, p.sums_in_runs
        self.operands = [TmaOperand(b, schedule, operand) for operand in operands]
        depth = 32 // operands[0].buffer.dtype.bytes
        self.atom: Atom = find_atom(f"m64n{self.config.sides[1]}k{depth}", p.operand_name)

    def prefetch(self) -> None:
        for operand in self.operands:
            operand.map.prefetch()

    def load(self, work: Work, step: Value, slot: Slot) -> None:
        slot.full.arrive_expecting(sum(operand.tiles.nbytes for operand in self.operands))
        for operand in self.operands:
            operand.load(work, step, slot)

    def multiply(
        self, work: Work, slot: Slot, first_row: Index, release: Callable[[Value], None]
    ) -> list[list[Value]]:
        def multiply_run(run: Work) -> list[Value]:
            return list(chain(*self._multiply(run, slot, first_row, release)))

        sums = sum_in_runs(self.schedule, work, multiply_run) if self.in_runs else multiply_run(work)
        each = self.atom.sum_registers
        return [list(sums[first : first + each]) for first in range(0, len(sums), each)]

    def _multiply(
        self, work: Work, slot: Slot, first_row: Index, release: Callable[[Value], None]
    ) -> list[list[Value]]:
        b, c, atom = self.b, self.config, self.atom
        left, right = self.operands[::-1] if c.swap else self.operands
        descriptors = left.descriptor(first_row), right.descriptor()
        count = c.sums_per_thread // atom.sum_registers
        sums = [[b.fresh(atom.sums) for _ in range(atom.sum_registers)] for _ in range(count)]

        def start_step(is_first: bool) -> None:
            rows, columns = (descriptor.stage(slot.stage) for descriptor in descriptors)
            slot.wait_full()
            wgmma.fence(b)
            for k in range(0, c.tile_k, atom.k):
                for index, own in enumerate(sums):
                    adds = k > 0 or not is_first
                    wgmma.multiply(atom, own, rows.at(64 * index, k), columns.at(0, k), accumulate=adds)
            wgmma.commit(b)

        start_step(is_first=True)
        in_use = b.var(u32, slot.stage)
        slot.advance()
        for _ in b.range(work.first_step + 1, work.end_step, name="multiply"):
            start_step(is_first=False)
            wgmma.wait(b, pending=1)
            release(in_use)
            in_use.set(slot.stage)
            slot.advance()
        wgmma.wait(b)
        release(in_use)
        return sums
