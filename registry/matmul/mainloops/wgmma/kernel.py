"""The kernel's outline: which warps produce and which consume, and the consumers' loop over tiles."""

from collections.abc import Iterator

from ptxgen.blocks import tma, wgmma
from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.mma import WARPGROUP
from ptxgen.blocks.pipeline import publish_barriers, sync_cluster
from ptxgen.blocks.register_tile import RegisterTile
from ptxgen.dtypes import pred, u32
from ptxgen.ptx import Builder, Index, Value, minimum
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.mainloops.tiled import TiledLoop
from ptxgen.registry.matmul.mainloops.wgmma.decoded import DecodedProduct
from ptxgen.registry.matmul.mainloops.wgmma.direct import DirectProduct
from ptxgen.registry.matmul.mainloops.wgmma.producer import Producer, Roles
from ptxgen.registry.matmul.mainloops.wgmma.product import TileProduct
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.scheduler import DynamicScheduler, Work
from ptxgen.registry.matmul.split_k import Partials
from ptxgen.registry.matmul.stages import BARRIER_BYTES

_REGISTERS = {False: (40, 232), True: (56, 224)}
"""The `setmaxnreg` counts of producers and consumers, by whether the producers also copy without TMA."""


def emit(b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
    WarpSpecialised(b, p, c, inputs).emit()


class WarpSpecialised(TiledLoop):
    def __init__(self, b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
        warp_tile = (c.heights.step, 16) if c.swap else (16, c.tile_n)
        roles = Roles.of(p.stages(c, b.target), c)
        super().__init__(b, p, c, inputs, warp_tile, WARPGROUP * c.consumers + roles.threads)
        self.producer = Producer(self, roles)
        self.partials = Partials(b, self.schedule)
        warps = 4 * c.consumers
        used = b.entry.shared_bytes + BARRIER_BYTES + p.rows.shared_bytes
        self.output.stage_by_tma(warps, b.target.shared_bytes_each(c.blocks) - used)
        self.producer.declare_rings()
        self.order = MBarrier.array(b, "order", 2, 4) if c.pingpong else None
        """Under ping-pong, each warpgroup waits here until the other has left its main loop."""
        self.dynamic = DynamicScheduler(b, self.schedule, warps + 1) if c.scheduler == "dynamic" else None

    def emit(self) -> None:
        b, c, producer = self.b, self.config, self.producer
        warp, first_producer = b.warp_index(), 4 * c.consumers
        few, many = _REGISTERS[not self.stages.takes_tma]
        hands_over = c.consumers > 1 and c.blocks == 1 and producer.roles.threads == WARPGROUP
        producer.prefetch_maps(warp == first_producer)
        publish_barriers(b)
        self.schedule.start(lambda: producer.prefetch_weights(warp == first_producer))
        with b.when(warp >= first_producer):
            if hands_over:
                wgmma.set_registers(b, few, more=False)
            producer.run(warp == first_producer, lambda: self._works(whole_warp=False))
            if self.dynamic:
                with b.when(warp == first_producer + 1), b.when(tma.elect(b)):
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

    def _consume(self, warp: Value) -> None:
        b, c = self.b, self.config
        b.comment("Consumers: multiply a tile, then write it")
        self.consumer, self.slots = warp // 4, self.producer.slots()
        first = self.consumer * (c.sides[0] // 2) if c.math_threads > WARPGROUP else 0
        if c.pingpong:
            is_mine, self.order_phase = b.var(pred, self.consumer == 0), b.var(u32, self.consumer ^ 1)
            for work in self._works(whole_warp=True):
                with b.when(is_mine):
                    self._tile(work, warp, first)
                with b.otherwise():
                    self.slots[0].skip(work.end_k_tile - work.first_k_tile)
                is_mine.set(~is_mine)
        else:
            for work in self._works(whole_warp=True):
                self._tile(work, warp, first)
        self.output.finish()

    def _tile(self, work: Work, warp: Value, first: Index) -> None:
        """Multiply and write a tile. Under `trim`, branch to the narrowest main loop that holds its rows."""
        c, kind = self.config, DirectProduct if self.p.is_direct(self.config) else DecodedProduct
        steps = minimum(work.row_end - work.row - 1, c.tile_m - 1) // c.heights.step if c.trim else None
        for index, height in enumerate(c.heights):
            with self.b.when(None if steps is None else steps == index):
                tile = kind(self.producer, self.slots, first, height if c.swap else c.tile_n)
                self._multiply_and_write(work, warp, tile)

    def _multiply_and_write(self, work: Work, warp: Value, tile: TileProduct) -> None:
        """Start the loads of the epilogue's inputs, run the main loop, and then the epilogue."""
        c = self.config
        own = warp % 4 * 16 + tile.first
        corners = RegisterTile.of(*tile.shape, lambda *_: ()).blocks
        row, column = (work.row, work.column + own) if c.swap else (work.row + own, work.column)
        blocks = [(j, i) if c.swap else (i, j) for i, j in corners]
        self.output.begin(work, warp, row, column, blocks)
        if self.order is not None:
            self.order[self.consumer].wait(self.order_phase)
            self.order_phase.set(self.order_phase ^ 1)
        if is_summed := self.p.rows.kind == "summed":
            acc = self.weighted_sum(work, (row, column), blocks, lambda part: self._as_y(tile.multiply(part)))
        else:
            acc = tile.multiply(work)
        if self.order is not None:
            self.order[self.consumer ^ 1].arrive(self.b.lane == 0)
        with self.partials.reduced(work, warp % (c.math_threads // 32), acc.registers):
            self.output.write(work, warp, row, column, acc if is_summed else self._as_y(acc))

    def _as_y(self, acc: RegisterTile) -> RegisterTile:
        return self.p.w.by_rows_of_x(acc) if self.config.swap else acc
