"""The producer warps, and the rings of stages that they fill."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ptxgen.blocks import tma
from ptxgen.blocks.mma import WARPGROUP
from ptxgen.blocks.pipeline import Ring, Slot
from ptxgen.blocks.tile_copy import commit_copies, wait_for_copies
from ptxgen.dtypes import pred, u32
from ptxgen.ptx import Index, Value
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.converted import ConvertedRows
from ptxgen.registry.matmul.mainloops.tiled import TiledLoop
from ptxgen.registry.matmul.operands.narrowed import NarrowedRows
from ptxgen.registry.matmul.scheduler import Work
from ptxgen.registry.matmul.stages import Plane, Stages

_PREFETCH_BYTES = 96_000
"""How many bytes an SM prefetches to L2 while it waits for earlier kernels."""
_WARP_COPIES = 8192
"""One warp is enough to copy a stage of up to this many bytes."""


class Roles(NamedTuple):
    """How the producer's `threads` are used."""

    threads: int
    copiers: int
    """How many threads together fill those planes of a stage that do not come by TMA."""
    rotation: int = 1
    """How many such sets of threads take the k-tiles round-robin. They are the CTA's last threads."""

    @staticmethod
    def of(stages: Stages, c: GemmConfig) -> "Roles":
        """A lone warp leaves room for more CTAs, but only a warpgroup can hand over its registers."""
        if isinstance(stages.x, ConvertedRows):  # It waits for its loads, so TMA gets a warp of its own.
            # Most experts have one token, so it is k-tiles that the warps share out. A warp that skipped
            # more than a ring's length could not tell a barrier's phases apart, and a wide tile needs
            # the registers.
            warps = 4 if c.stages >= 4 and c.consumers == 1 else 2
            return Roles(32 + 32 * warps, 32, warps)
        # Beside GGUF blocks, four producer warps would leave the consumers too few registers.
        is_x_alone = isinstance(stages.x, NarrowedRows) and stages.copied_bytes == stages.x.stage_bytes
        is_light = stages.copied_bytes <= _WARP_COPIES * (2 if is_x_alone else 1)
        threads = 32 if c.blocks > 1 and is_light else WARPGROUP
        return Roles(threads, threads)


class Producer:
    def __init__(self, loop: TiledLoop, roles: Roles) -> None:
        """Declare the tensor maps, and sort the planes by whether TMA or the threads fill them."""
        self.b, self.p, self.config, self.roles = loop.b, loop.p, loop.config, roles
        self.schedule, self.stages = loop.schedule, loop.stages
        planes = self.stages.planes
        self._maps = [each for plane in planes if plane.takes_tma for each in plane.use_tma(self.schedule)]
        in_ring = self.stages.with_w if self.stages.x.parts > 1 else planes
        self.loaded = [plane for plane in in_ring if plane.takes_tma]
        self.copied = [plane for plane in in_ring if not plane.takes_tma]

    def declare_rings(self) -> None:
        """Declare the ring of stages. If x takes several stages for a k-tile, it gets a ring of its own."""
        b, c, x, copiers = self.b, self.config, self.stages.x, self.roles.copiers
        consumers, producers = c.math_threads // 32, bool(self.loaded) + 2 * copiers * bool(self.copied)
        self.ring = Ring.declare(b, "ring", c.stages, consumers=consumers * c.cluster, producers=producers)
        self.x_ring = self.ring
        if x.parts > 1:
            stages, producers = self.stages.x_stages, 1 if x.takes_tma else copiers
            self.x_ring = Ring.declare(b, "x_ring", stages, consumers=consumers, producers=producers)

    def slots(self) -> tuple[Slot, Slot]:
        """Make a position in the weights' ring, and one in x's. With a single ring they are one object."""
        slot = self.ring.slot()
        return slot, slot if self.x_ring is self.ring else self.x_ring.slot()

    def prefetch_maps(self, is_first_warp: Value) -> None:
        with self.b.when(is_first_warp), self.b.when(tma.elect(self.b)):
            for tensor_map in self._maps:
                tensor_map.prefetch()

    def prefetch_weights(self, is_first_warp: Value) -> None:
        """Prefetch the first weights to L2, which is safe even while earlier kernels are writing them."""
        b, planes = self.b, [plane for plane in self.stages.w if plane.takes_tma]
        count = _PREFETCH_BYTES // (self.config.blocks * sum(plane.stage_bytes for plane in self.stages.w))
        if not (planes and count and self.p.rows.settled):
            return
        with b.when(is_first_warp), b.when(tma.elect(b)):
            left = b.var(u32, count)
            with b.loop("prefetch") as leave:
                for work in self._parts(self.schedule.works()):
                    for k_tile in work.k_tiles(b, "prefetch"):
                        for plane in planes:
                            plane.prefetch(work, k_tile)
                        left -= 1
                        leave(left == 0)
                leave(b.value(1, pred))

    def run(self, is_first_warp: Value, works: Callable[[], Iterator[Work]]) -> None:
        """Run the producer's side of the pipeline. All the producer warps call this."""
        b, (threads, copiers, rotation) = self.b, self.roles
        copier = b.thread.x - (b.threads - copiers * rotation)
        if not self.stages.takes_tma and copiers == threads:
            self._produce(works(), self.loaded, self.copied, copier)
            return
        if self.loaded:
            with b.when(is_first_warp), b.when(tma.elect(b)):
                self._produce(works(), self.loaded, [])
        if self.copied:
            with b.when(~is_first_warp):
                self._convert(works(), copier // 32)

    def expect(self, slot: Slot, nbytes: Index) -> None:
        slot.full.arrive_expecting(nbytes)

    def _parts(self, works: Iterator[Work]) -> Iterator[Work]:
        return (part for work in works for part in self.schedule.parts(work))

    def _produce(
        self, works: Iterator[Work], loaded: list[Plane], copied: list[Plane], thread: Value | None = None
    ) -> None:
        """Fill the ring. One thread issues TMA for the `loaded` planes, and all copy the others."""
        b, x, leads = self.b, self.stages.x, None if thread is None else thread == 0
        b.comment("Producer: keep the ring full")
        slot, x_slot = self.slots()
        copiers = copied + [x] * (x_slot is not slot and not x.takes_tma)
        for plane in copiers:
            assert thread is not None
            plane.use_copies(thread, self.roles.copiers)
        for work in self._parts(works):
            for plane in copied + [x] * (x_slot is not slot):
                plane.begin(work)
            for k_tile in work.k_tiles(b, "load"):
                slot.wait_empty()
                if loaded:
                    with b.when(leads):
                        self.expect(slot, sum(plane.arriving_bytes(work) for plane in loaded))
                        for plane in loaded:
                            plane.load(work, k_tile, slot.stage, slot.full)
                if copied:
                    self._copy(work, k_tile, slot)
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

    def _convert(self, works: Iterator[Work], warp: Value) -> None:
        """Convert x for one k-tile in every `rotation`.

        The slot always points at this warp's next k-tile, which is `ahead` k-tiles past the next work's
        first.
        """
        b, slot, rotation = self.b, self.ring.slot(), self.roles.rotation
        b.comment("Converters: each warp fills x for one k-tile in a few")
        for plane in self.copied:
            plane.use_copies(b.lane, 32)
        ahead = b.var(u32, warp)
        slot.skip(warp)
        for work in self._parts(works):
            first = ahead + work.first_k_tile
            with b.when(first < work.end_k_tile):
                for plane in self.copied:
                    plane.begin(work)
                for k_tile in b.range(first, work.end_k_tile, rotation, name="convert"):
                    slot.wait_empty()
                    self._copy(work, k_tile, slot)
                    slot.skip(rotation)
            ahead.set((first - work.end_k_tile) % rotation)
        commit_copies(b)
        wait_for_copies(b)

    def _copy(self, work: Work, k_tile: Value, slot: Slot) -> None:
        for plane in self.copied:
            plane.copy(work, k_tile, slot.stage)
        # One arrival waits for this thread's `cp.async`s, and the other publishes its stores.
        slot.full.arrive_after_copies()
        slot.full.arrive()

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
