"""Two blocks of a cluster that each convert half the rows of x, and send them to the other."""

from collections.abc import Sequence

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.pipeline import store_in_block
from ptxgen.ptx import Builder, Pointer, Value


class Partner:
    """Make it before the block's barriers are published."""

    def __init__(self, b: Builder) -> None:
        self.b, self.rank = b, b.special("cluster_ctarank")
        self._arrived = MBarrier.array(b, "x_arrived", 1, arrivals=1)

    def send(self, place: Pointer, words: Sequence[Value], where: Value | None = None) -> None:
        store_in_block(place, words, self._arrived, self.rank ^ 1, where)

    def receive(self, nbytes: int) -> None:
        """Wait for all that the other block sends, so that this one cannot end before it has come."""
        self._arrived.arrive_expecting(nbytes, where=self.b.thread.x == 0)
        self._arrived.wait(0)
