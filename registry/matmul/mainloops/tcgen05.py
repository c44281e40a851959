"""The main loop for sm_100a: persistent CTAs, whose accumulators are double-buffered in tensor memory.

Three roles meet at two rings. A producer thread fills the ring of stages by TMA, as in the `wgmma` loop. An
issuer thread multiplies each stage into one of two buffers of accumulators. Eight epilogue warps each take
16 rows of a finished buffer into registers, hand it back, and write while the next tile is multiplied.

With `pair`, a cluster's two CTAs share each MMA, of 256 rows. Each loads its own rows of the MMA's `a` and
half of its `b`. The even CTA issues for both, so its barriers count both CTAs' bytes and warps.
"""

from ptxgen.blocks import tcgen05, tma, wgmma
from ptxgen.blocks.mma import WARPGROUP, find_atom
from ptxgen.blocks.pipeline import Ring, Slot, arrive_remote, publish_barriers, sync_cluster
from ptxgen.blocks.register_tile import RegisterTile
from ptxgen.ptx import Builder, Index, Value
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.mainloops.tiled import TiledLoop, in_runs, runs, tiled_rules
from ptxgen.registry.matmul.mainloops.wgmma.direct import scaled_at_the_end
from ptxgen.registry.matmul.mainloops.wgmma.limits import takes_codes_directly, tile_rules
from ptxgen.registry.matmul.mainloops.wgmma.producer import Producer, Roles
from ptxgen.registry.matmul.operands.base import Rules
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.scheduler import Work
from ptxgen.registry.matmul.split_k import Partials
from ptxgen.registry.matmul.stages import BARRIER_BYTES, Tiles
from ptxgen.targets import Target

_EPILOGUE_WARPS = 8
_PRODUCER, _ISSUER = _EPILOGUE_WARPS, _EPILOGUE_WARPS + 1
_BUFFERS = 2
_FEW_REGISTERS, _MANY_REGISTERS = 40, 232


def rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    (side, width), (first, second) = c.sides, ("tile_n", "tile_m") if c.swap else ("tile_m", "tile_n")
    is_plain = not (c.part_m or c.part_n or c.pingpong) and c.blocks == 1
    yield (
        is_plain and c.scheduler in ("static", "stream_k"),
        "tcgen05 takes no part, pingpong, blocks, dynamic or in_cluster",
    )
    takes_codes = not (c.swap or p.promotes) and takes_codes_directly(p, c)
    yield p.w.is_direct or takes_codes, "tcgen05 takes plain weights, or FP8 with no groups and no swap"
    yield not p.rows.is_unsorted, "tcgen05 takes no unsorted rows"
    yield side == tcgen05.LANES, f"{first} is {tcgen05.LANES}; for an MMA of twice that, say pair"
    step = 32 if c.pair else 16
    yield width <= 256 and width % step == 0, f"{second} is a multiple of {step} up to 256"
    yield c.cluster in (1, 2, 4), "a cluster has 1, 2 or 4 CTAs"
    along = c.cluster_n if c.swap else c.cluster_m
    yield not c.pair or along == c.cluster == 2, "pair needs cluster=2x1, or with swap cluster=1x2"
    yield from tiled_rules(p, c, target)
    yield (
        p.stages(c, target).takes_tma,
        "tcgen05 needs TMA, which takes no gathered rows, and only rows of whole 16 bytes",
    )
    yield from tile_rules(p.stages(c, target))


def emit(b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
    TensorMemoryLoop(b, p, c, inputs).emit()


class _CommittedProducer(Producer):
    """A producer whose stages are freed by `tcgen05.commit`, and not by consumer warps."""

    def declare_rings(self) -> None:
        c = self.config
        self.ring = self.x_ring = Ring.declare(self.b, "ring", c.stages, consumers=1 if c.pair else c.cluster)

    def expect(self, slot: Slot, nbytes: Index) -> None:
        if self.config.pair:
            slot.full.arrive_expecting(2 * nbytes, where=self.b.value(self.schedule.rank) == 0)
        else:
            super().expect(slot, nbytes)


class TensorMemoryLoop(TiledLoop):
    def __init__(self, b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
        self.width, self.ctas = c.sides[1], 1 + c.pair
        warp_tile = (self.width, 16) if c.swap else (16, self.width)
        super().__init__(b, p, c, inputs, warp_tile, 32 * _EPILOGUE_WARPS + WARPGROUP)
        shape = f"m{self.ctas * tcgen05.LANES}n{self.width}k{256 // p.x.bits}"
        types = [p.x.mma_type, p.w.mma_type]
        self.atom = find_atom(shape, *(types[::-1] if c.swap else types))
        self.producer = _CommittedProducer(self, Roles(WARPGROUP, WARPGROUP))
        self.partials = Partials(b, self.schedule)
        used = b.entry.shared_bytes + BARRIER_BYTES + p.rows.shared_bytes
        self.output.stage_by_tma(_EPILOGUE_WARPS, b.target.shared_bytes - used)
        self.producer.declare_rings()
        self.buffers = Ring.declare(b, "acc", _BUFFERS, consumers=_EPILOGUE_WARPS * self.ctas)
        self.memory = tcgen05.TensorMemoryColumns.declare(b, _BUFFERS * self.width, self.ctas)

    def emit(self) -> None:
        b, producer, warp = self.b, self.producer, self.b.warp_index()
        producer.prefetch_maps(warp == _PRODUCER)
        publish_barriers(b)
        b.comment(
            "Allocate tensor memory before the next kernel may start, or that one could hold it and wait"
        )
        with b.when(warp == _ISSUER):
            self.memory.allocate()
        self._sync()
        self.schedule.start(lambda: producer.prefetch_weights(warp == _PRODUCER))
        with b.when(warp >= _EPILOGUE_WARPS):
            wgmma.set_registers(b, _FEW_REGISTERS, more=False)
            producer.run(warp == _PRODUCER, self.schedule.works)
            issues = (warp == _ISSUER) & (self.schedule.rank == 0) if self.config.pair else warp == _ISSUER
            with b.when(issues), b.when(tma.elect(b)):
                self._issue()
            b.sync_warp()
        with b.otherwise():
            wgmma.set_registers(b, _MANY_REGISTERS, more=True)
            self._write_tiles(warp)
        b.comment("Free tensor memory, once no warp of the cluster needs it or this CTA's barriers")
        self._sync()
        with b.when(warp == _ISSUER):
            self.memory.free()
        self.output.epilogue.finish_reductions()

    def _sync(self) -> None:
        tcgen05.before_sync(self.b)
        if self.config.cluster > 1:
            sync_cluster(self.b)
        else:
            self.b.barrier()
        tcgen05.after_sync(self.b)

    def _issue(self) -> None:
        b, c, (x, w) = self.b, self.config, self.stages.planes
        assert isinstance(x, Tiles) and isinstance(w, Tiles)
        b.comment("Issuer: multiply each tile into the buffer that the epilogue has left")
        descriptors = [plane.descriptor() for plane in ((w, x) if c.swap else (x, w))]
        slot, buffer, first = self.producer.ring.slot(), self.buffers.slot(), self.memory.address()
        for work in self.schedule.works():
            for run in runs(b, self.p, c, work):
                buffer.wait_empty()
                acc = first + buffer.stage * self.width
                for k_tile in run.k_tiles(b, "multiply"):
                    left, right = (descriptor.stage(slot.stage) for descriptor in descriptors)
                    slot.wait_full()
                    tcgen05.after_sync(b)
                    for k in range(0, c.tile_k, self.atom.k):
                        adds = k > 0 or k_tile != run.first_k_tile
                        tcgen05.multiply(self.atom, acc, left.at(0, k), right.at(0, k), adds)
                    tcgen05.commit(slot.empty, self.ctas, multicast=c.cluster)
                    slot.advance()
                tcgen05.commit(buffer.full, self.ctas, multicast=self.ctas)
                buffer.advance()

    def _write_tiles(self, warp: Value) -> None:
        """The epilogue warps. Two of them can reach each 32 lanes of tensor memory, and they take 16 each."""
        b, c, shape = self.b, self.config, (16, self.width)
        b.comment("Epilogue warps: take a tile's accumulators, then write it")
        buffer, first, own = self.buffers.slot(), self.memory.address(), warp % 4 * 32 + warp // 4 * 16
        blocks = [(j, i) if c.swap else (i, j) for i, j in RegisterTile.of(*shape, lambda *_: ()).blocks]

        def take(run: Work) -> RegisterTile:
            buffer.wait_full()
            tcgen05.after_sync(b)
            acc = tcgen05.load(first + buffer.stage * self.width, own, self.width, self.atom.sums)
            tcgen05.before_sync(b)
            b.sync_warp()
            if c.pair:
                arrive_remote(buffer.empty, 0, b.lane == 0)
            else:
                buffer.empty.arrive(b.lane == 0)
            buffer.advance()
            return acc

        for work in self.schedule.works():
            corner = (work.row, work.column + own) if c.swap else (work.row + own, work.column)
            self.output.begin(work, warp, *corner, blocks)
            acc = in_runs(b, self.p, c, work, shape, take)
            acc = scaled_at_the_end(self.p, self.stages.inputs, work, lambda: own + b.lane // 4, acc)
            with self.partials.reduced(work, warp, acc.registers):
                self.output.write(work, warp, *corner, acc.transposed() if c.swap else acc)
        self.output.finish()
