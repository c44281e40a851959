"""Dynamic scheduling: one thread of a cluster draws items from an atomic counter, and passes them round."""

from collections.abc import Iterator

from ptxgen.blocks.pipeline import Ring, arrive_in_block
from ptxgen.dtypes import u32
from ptxgen.ptx import Builder, Value
from ptxgen.registry.gemm.scheduler import Schedule


class Tickets:
    """A worker's first item is its own number. It draws once after each item, so there are `items` draws."""

    def __init__(self, b: Builder, schedule: Schedule, readers: int) -> None:
        """Each block has `readers` warps or lone threads that go through `items`."""
        self.b, self.schedule = b, schedule
        config = schedule.config
        ahead = 2 if config.pingpong else 1
        self._counter = b.workspace("next_item", u32, (1,), zeroed=True)
        self._ring = Ring.declare(b, "tickets", ahead, consumers=readers * config.cluster)
        self._drawn = b.shared("tickets", u32, (ahead,))

    def serve(self) -> None:
        """For one thread of each block."""
        b, schedule = self.b, self.schedule
        b.comment("Draw the items; the last draw of the launch takes the counter back to zero")
        with b.when(schedule.rank == 0):
            item, slot = b.var(u32, schedule.worker), self._ring.slot()
            with b.loop("draw") as leave:
                leave(item >= schedule.items)
                slot.wait_empty()
                b.asm("fence.acq_rel.cluster")
                drawn = b.asm("atom.global.inc.u32", self._counter, schedule.items - 1, returns=u32)
                item.set(drawn + schedule.workers)
                for rank in range(schedule.config.cluster):
                    there = b.asm(
                        "mapa.shared::cluster.u32", self._drawn[slot.stage].address, rank, returns=u32
                    )
                    b.asm("st.shared::cluster.u32", (there,), item)
                    arrive_in_block(slot.full, rank, release=True)
                slot.advance()

    def items(self, whole_warp: bool) -> Iterator[Value]:
        """A run-time loop over this worker's items."""
        b = self.b
        item, slot = b.var(u32, self.schedule.worker), self._ring.slot()
        with b.loop("tiles") as leave:
            leave(item >= self.schedule.items)
            yield item.copy()
            slot.wait_full()
            b.asm("fence.acq_rel.cluster")
            item.set(self._drawn[slot.stage].load())
            if whole_warp:
                b.sync_warp()
            arrive_in_block(slot.empty, 0, b.lane == 0 if whole_warp else None, release=True)
            slot.advance()
