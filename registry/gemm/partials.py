"""Joining the sums of a tile that several blocks share, in a fixed order and with nobody waiting.

Each warp leaves its sums in a workspace and counts itself in. The warp that comes last adds all the parts up,
first to last, and goes on to the epilogue.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ptxgen.dtypes import pred, u32
from ptxgen.ptx import Builder, Pointer, Value, shuffle
from ptxgen.registry.gemm.scheduler import Schedule, Split, Work

_VECTOR = 4


class Partials:
    def __init__(self, b: Builder, schedule: Schedule) -> None:
        self.b, self.schedule = b, schedule
        c = schedule.config
        if c.splits:
            warps = (c.cluster, c.summing_threads // 32)
            self._counters = b.workspace("arrivals", u32, (schedule.split_counters, *warps), zeroed=True)
            self._slots = b.workspace("partials", u32, (schedule.split_slots, *warps, 32 * c.sums_per_thread))

    @contextmanager
    def joined(self, work: Work, warp: Value, sums: Sequence[Value]) -> Iterator[None]:
        """Run the block in the one warp that ends up with the whole tile's `sums`, which change in place."""
        b, split = self.b, work.split
        if split is None:
            yield
            return
        finishes = b.var(pred, 1)
        with b.when(split.parts > 1):
            b.comment("Join the parts of the tile")
            finishes.set(self._join(split, warp, sums))
        with b.when(finishes):
            yield

    def _join(self, split: Split, warp: Value, sums: Sequence[Value]) -> Value:
        b, rank, leads = self.b, self.schedule.rank, self.b.lane == 0
        counter, others = self._counters[split.counter, rank, warp], split.parts - 1
        vectors = {32 * i: sums[i : i + _VECTOR] for i in range(0, len(sums), _VECTOR)}

        def slot(part: Value | int) -> Pointer:
            return (self._slots[split.first_slot + part, rank, warp] + b.lane * _VECTOR).cast(sums[0].dtype)

        # The first part's sums need not leave their registers if it finds the others done.
        arrived = shuffle(counter.load(leads & (split.part == 0), hint="acquire.gpu"), 0)
        is_last, next_part = b.var(pred, arrived == others), b.var(u32, 1)
        with b.when(~is_last):
            own = slot(split.part)
            for start, vector in vectors.items():
                (own + start).store(vector, hint="cg")
            b.sync_warp()
            before = b.var(u32, 0)
            b.asm("atom.acq_rel.gpu.global.add.u32", before, counter, 1, where=leads)
            is_last.set(shuffle(before, 0) == others)
            next_part.set(0)
            for total in sums:
                b.move(total, 0)
        b.sync_warp()
        with b.when(is_last):
            counter.store(0, leads)
            for part in b.range(next_part, split.parts, name="parts"):
                theirs = slot(part)
                for start, vector in vectors.items():
                    for total, value in zip(
                        vector, (theirs + start).load_vector(_VECTOR, hint="cg"), strict=True
                    ):
                        b.move(total, total + value)
        return is_last
