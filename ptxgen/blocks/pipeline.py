"""A ring of stages between producers and consumers, with a full and an empty barrier for each.

ring = Ring.declare(b, "ring", stages=4, consumers=8)
publish_barriers(b)
# the producer                                 # a consumer
slot = ring.slot()                             slot = ring.slot()
for ...:                                       for ...:
    slot.wait_empty()                              slot.wait_full()
    slot.full.arrive_expecting(nbytes)             ...  # read tile.stage(slot.stage)
    ...  # copy to tile.stage(slot.stage)          slot.empty.arrive(where=b.lane == 0)
    slot.advance()                                 slot.advance()
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.dtypes import u32
from ptxgen.ptx import Builder, Index, Pointer, Value, Var


@dataclass(frozen=True)
class Ring:
    b: Builder
    stages: int
    full: MBarrier
    empty: MBarrier

    @staticmethod
    def declare(b: Builder, name: str, stages: int, *, consumers: int, producers: int = 1) -> Ring:
        """`producers` arrivals fill a stage, and `consumers` arrivals free it."""
        full = MBarrier.array(b, f"{name}_full", stages, producers)
        return Ring(b, stages, full, MBarrier.array(b, f"{name}_empty", stages, consumers))

    def slot(self, behind: int = 0) -> Slot:
        """A new position at the ring's start, or `behind` stages before it. Those stages count as full."""
        return Slot(self, self.b.var(u32, -behind % self.stages), self.b.var(u32, int(behind > 0)))


@dataclass(frozen=True)
class Slot:
    """One producer's or consumer's position in a ring, which CUTLASS calls a pipeline state."""

    ring: Ring
    stage: Var
    phase: Var
    """The parity of the mbarrier phase to wait for. It flips each time `stage` wraps around."""

    @property
    def full(self) -> MBarrier:
        return self.ring.full[self.stage]

    @property
    def empty(self) -> MBarrier:
        return self.ring.empty[self.stage]

    def wait_full(self) -> None:
        self.full.wait(self.phase)

    def wait_empty(self) -> None:
        """Every stage starts out empty, so on the first pass through the ring this returns at once."""
        self.empty.wait(self.phase ^ 1)

    def advance(self) -> None:
        self.stage.set(self.stage + 1)
        wrapped = self.stage == self.ring.stages
        self.stage.set(0, where=wrapped)
        self.phase.set(self.phase ^ 1, where=wrapped)

    def skip(self, stages: Index) -> None:
        """Advance past stages that another producer or consumer handles."""
        position = self.stage + stages
        self.phase.set(self.phase ^ (position // self.ring.stages & 1))
        self.stage.set(position % self.ring.stages)


def publish_barriers(b: Builder) -> None:
    """Let every thread of the CTA, or of the cluster if there is one, see the barriers just declared."""
    if b.supports("fence.mbarrier_init"):
        b.asm("fence.mbarrier_init.release.cluster")
    if b.entry.cluster is None:
        b.barrier()
    else:
        b.asm("barrier.cluster.arrive.relaxed")  # releasing would cost a fence across the whole GPU
        b.asm("barrier.cluster.wait")


def sync_cluster(b: Builder) -> None:
    """Wait for every thread of the cluster that has not exited."""
    b.asm("barrier.cluster.arrive")
    b.asm("barrier.cluster.wait")


def arrive_remote(barrier: MBarrier, rank: Index, where: Value | None = None, release: bool = False) -> None:
    """Arrive at the same barrier of the cluster's CTA `rank`, which must not have exited.

    `release` makes this thread's earlier writes visible to that CTA, at the cost of a fence.
    """
    b = barrier.b
    remote = b.asm("mapa.shared::cluster.u32", barrier.pointer.address, rank, returns=u32)
    b.asm(f"mbarrier.arrive{'.release.cluster' * release}.shared::cluster.b64", "_", (remote,), where=where)


def store_remote(
    destination: Pointer, words: Sequence[Value], barrier: MBarrier, rank: Index, where: Value | None = None
) -> None:
    """Store 1, 2 or 4 words at the same address in the cluster's CTA `rank`, whose barrier counts them."""
    b, source = barrier.b, [word.view(u32) for word in words]
    remote, signal = (
        b.asm("mapa.shared::cluster.u32", pointer.address, rank, returns=u32)
        for pointer in (destination, barrier.pointer)
    )
    opcode = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
    vector = f".v{len(words)}" * (len(words) > 1)
    b.asm(f"{opcode}{vector}.b32", (remote,), source if vector else source[0], (signal,), where=where)
