"""What `direct.py` and `decoded.py` share: a tile's shape, and the consumers' side of the rings."""

from abc import ABC, abstractmethod

from ptxgen.blocks import tma
from ptxgen.blocks.mma import WARPGROUP, Atom, find_atom
from ptxgen.blocks.pipeline import Ring, Slot, arrive_remote
from ptxgen.blocks.register_tile import RegisterTile
from ptxgen.ptx import Index, Value
from ptxgen.registry.matmul.mainloops.wgmma.producer import Producer
from ptxgen.registry.matmul.scheduler import Work
from ptxgen.registry.matmul.stages import TilePlane


class TileProduct(ABC):
    def __init__(self, producer: Producer, slots: tuple[Slot, Slot], first: Index, width: int) -> None:
        """The warpgroup's rows of `wgmma`'s `a` start at `first`, and its `b` is `width` wide."""
        self.b, self.p, self.config, self.stages = producer.b, producer.p, producer.config, producer.stages
        self.ring, self.x_ring, self._copied = producer.ring, producer.x_ring, producer.copied
        (self.slot, self.x_slot), self.first, c = slots, first, producer.config
        self.shape = range(0, c.accumulators * WARPGROUP // c.sides[1], 64), width
        """A warp's accumulators as `wgmma` sees them: the first row of each 64, and the width."""

    def wgmma_atom(self, width: int) -> Atom:
        p, bits = self.p, self.p.warp_atom(self.b.target).bits
        return find_atom(f"m64n{width}k{256 // bits}", p.w.mma_type, p.w.x_mma_type(p.x))

    @abstractmethod
    def multiply(self, work: Work) -> RegisterTile: ...

    def wait_full(self) -> None:
        """Wait for a stage. `wgmma` reads by the async proxy, so it needs a fence to see threads' copies."""
        self.slot.wait_full()
        if any(isinstance(plane, TilePlane) for plane in self._copied):
            tma.publish_writes(self.b)

    def finish_reads(self) -> None:
        tma.finish_reads(self.b)
        self.b.sync_warp()

    def release(self, ring: Ring, stage: Value, where: Value | None = None) -> None:
        """Hand a stage back. Any CTA of the cluster may multicast into it next, so a lane tells each."""
        lane, cluster = self.b.lane, self.config.cluster
        tells = lane < cluster if cluster > 1 else lane == 0
        tells = tells if where is None else tells & where
        if cluster > 1:
            arrive_remote(ring.empty[stage], lane % cluster, tells)
        else:
            ring.empty[stage].arrive(tells)

    def never(self, work: Work, k_tile: Value) -> Value:
        """Make a predicate that is always false, which ptxas cannot prove.

        Given a constant for `wgmma`'s scale-d, ptxas gives each slab registers of its own, and spills.
        """
        return k_tile == work.end_k_tile + 1
