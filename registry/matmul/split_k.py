"""The fix-up of split-K and stream-K: adding up a tile that several CTAs share.

Nobody waits: each warp leaves its accumulators in a workspace and counts itself in. The warp that comes last
adds all the splits, always from first to last so that the bits repeat, and goes on to the epilogue.

Within a cluster they need no workspace. Each warp tile is finished by one of the CTAs, to which the
others send theirs through distributed shared memory. That is sooner done, but the finishing warp waits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.pipeline import store_remote
from ptxgen.dtypes import pred, u32
from ptxgen.ptx import Builder, Pointer, Value, shuffle
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.scheduler import Schedule, Split, Work

_VECTOR = 4
_LOADS_IN_FLIGHT = 40
"""How many registers the loads of partials may fill. With few accumulators, several splits load at once."""


def inbox_shape(c: GemmConfig) -> tuple[int, int, int]:
    """Give the shape of a CTA's inbox: the warps that it finishes, the other splits, and a warp's values."""
    return cdiv(c.math_threads, 32 * c.split_k), c.split_k - 1, 32 * c.accumulators


class Partials:
    """Adds up the splits of a tile, through a workspace or through a cluster's shared memory."""

    def __init__(self, b: Builder, schedule: Schedule) -> None:
        self.b, self.schedule = b, schedule
        c = schedule.config
        if c.scheduler == "in_cluster":
            self._inbox = b.shared("inbox", u32, inbox_shape(c))
            self._arrived = MBarrier.array(b, "inbox_arrived", inbox_shape(c)[0], arrivals=1)
        elif c.splits:
            warps = (c.cluster, c.math_threads // 32)
            self._counters = b.workspace("arrivals", u32, (schedule.split_counters, *warps), zeroed=True)
            self._slots = b.workspace("partials", u32, (schedule.split_slots, *warps, 32 * c.accumulators))

    @contextmanager
    def reduced(self, work: Work, warp: Value, acc: Sequence[Value]) -> Iterator[None]:
        """Run the block in the one warp that ends up with the whole tile's `acc`, which changes in place."""
        b, split = self.b, work.split
        if split is None:
            yield
            return
        if self.schedule.config.scheduler == "in_cluster":
            with b.when(self._send(split, warp, acc)):
                self._receive(warp, acc)
                yield
            return
        finishes = b.var(pred, 1)
        with b.when(split.total > 1):
            b.comment("Add up the tile's splits")
            finishes.set(self._reduce(split, warp, acc))
        with b.when(finishes):
            yield

    def _send(self, split: Split, warp: Value, acc: Sequence[Value]) -> Value:
        """Send `acc` to the CTA that finishes this warp tile, and give whether that is this CTA."""
        b, splits = self.b, self.schedule.config.split_k
        b.comment("Add up the tile's splits within the cluster")
        rank, index = warp % splits, warp // splits
        with b.when(split.own != rank):
            own = self._inbox[index, (split.own + (splits - 1) - rank) % splits, b.lane * _VECTOR]
            for i in range(0, len(acc), _VECTOR):
                store_remote(own + 32 * i, acc[i : i + _VECTOR], self._arrived[index], rank)
        return split.own == rank

    def _receive(self, warp: Value, acc: Sequence[Value]) -> None:
        b, senders = self.b, self.schedule.config.split_k - 1
        index = warp // (senders + 1)
        self._arrived[index].arrive_expecting(senders * 32 * len(acc) * u32.bytes, where=b.lane == 0)
        self._arrived[index].wait(0)
        own = self._inbox[index, 0, b.lane * _VECTOR].cast(acc[0].dtype)
        for first in range(0, senders * len(acc), _VECTOR):
            for i, value in enumerate((own + 32 * first).load_vector(_VECTOR), first % len(acc)):
                b.move(acc[i], acc[i] + value)

    def _reduce(self, split: Split, warp: Value, acc: Sequence[Value]) -> Value:
        b, rank, leads = self.b, self.schedule.rank, self.b.lane == 0
        counter, others = self._counters[split.counter, rank, warp], split.total - 1
        vectors = {32 * i: acc[i : i + _VECTOR] for i in range(0, len(acc), _VECTOR)}

        def slot(index: Value | int) -> Pointer:
            return (self._slots[split.first_slot + index, rank, warp] + b.lane * _VECTOR).cast(acc[0].dtype)

        # The first split's accumulators need not leave their registers if it finds the others done.
        arrived = shuffle(counter.load(leads & (split.own == 0), hint="acquire.gpu"), 0)
        is_last, first_to_add = b.var(pred, arrived == others), b.var(u32, 1)
        with b.when(~is_last):
            own = slot(split.own)
            for start, vector in vectors.items():
                (own + start).store(vector, hint="cg")
            b.sync_warp()
            before = b.var(u32, 0)
            b.asm("atom.acq_rel.gpu.global.add.u32", before, counter, 1, where=leads)
            is_last.set(shuffle(before, 0) == others)
            first_to_add.set(0)
            for register in acc:
                b.move(register, 0)
        b.sync_warp()
        with b.when(is_last):
            counter.store(0, leads)
            together = max(_LOADS_IN_FLIGHT // len(acc), 1)
            for index in b.range(first_to_add, split.total, together, name="splits"):
                theirs = [(slot(index + i), index + i < split.total if i else None) for i in range(together)]
                loads = [
                    (vector, (first + start).load_vector(_VECTOR, exists, hint="cg"))
                    for first, exists in theirs
                    for start, vector in vectors.items()
                ]
                for vector, loaded in loads:
                    for register, value in zip(vector, loaded, strict=True):
                        b.move(register, register + value)
        return is_last
