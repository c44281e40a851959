"""mbarriers, which lie in shared memory and count arrivals and asynchronously copied bytes (sm_80 on)."""

from dataclasses import dataclass

from ptxgen.dtypes import pred, u64
from ptxgen.ptx import Builder, Index, Operand, Pointer, Value


@dataclass(frozen=True)
class MBarrier:
    """One barrier, or an array of them to index."""

    b: Builder
    pointer: Pointer

    @staticmethod
    def array(b: Builder, name: str, count: int, arrivals: int) -> "MBarrier":
        """Declare `count` barriers and set them up. A CTA-wide barrier must come before their first use."""
        barriers = b.shared(name, u64, (count,), align=8)
        # One thread initialises them all, because compute-sanitizer's synccheck loses count if several do.
        with b.when(b.thread.x == 0):
            for index in range(count):
                b.asm("mbarrier.init.shared.b64", barriers[index], arrivals)
        return MBarrier(b, barriers)

    def __getitem__(self, index: Index) -> "MBarrier":
        return MBarrier(self.b, self.pointer[index])

    def arrive(self, where: Value | None = None) -> None:
        self.b.asm("mbarrier.arrive.shared.b64", self.b.fresh(u64), self.pointer, where=where)

    def arrive_expecting(self, nbytes: Operand, where: Value | None = None) -> None:
        """Arrive, and hold the phase open until bulk copies have delivered `nbytes` more (sm_90)."""
        self.b.asm("mbarrier.arrive.expect_tx.shared.b64", "_", self.pointer, nbytes, where=where)

    def arrive_after_copies(self) -> None:
        """Arrive once all of this thread's `cp.async` copies so far have landed."""
        self.b.asm("cp.async.mbarrier.arrive.noinc.shared.b64", self.pointer)

    def wait(self, parity: Operand) -> None:
        """Wait for the phase of that parity to end. On a new barrier, parity 1 counts as ended."""
        test = "try_wait" if self.b.supports("mbarrier.try_wait") else "test_wait"
        opcode = f"mbarrier.{test}.parity.shared.b64"
        self.b.spin_until(lambda: self.b.asm(opcode, self.pointer, parity, returns=pred))
