"""Threads that reduce together: some lanes of a warp, a CTA, or a cluster of CTAs."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.pipeline import publish_barriers, store_remote, sync_cluster
from ptxgen.blocks.reduce import Combine, tree_reduce, warp_reduce
from ptxgen.dtypes import u32
from ptxgen.ptx import Builder, Pointer, Value, maximum, minimum
from ptxgen.ptx.functions import WHOLE_WARP

State: TypeAlias = Sequence[Value]
"""A partial result of a reduction: one or two 32-bit registers."""
Merge: TypeAlias = Callable[[Sequence[State], int], State]
"""`merge(states, lanes)` makes one state of all that each group of `lanes` lanes holds, in any order."""

WARP = 32

_REDUX: dict[Combine, str] = {operator.add: "add", maximum: "max", minimum: "min"}


def reduce_lanes(values: Sequence[Value], combine: Combine, lanes: int) -> Value:
    """Reduce this thread's `values` and those of the others in its group of `lanes`. A `Merge` uses this."""
    value = tree_reduce(values, combine)
    if lanes == WARP and value.dtype == u32 and combine in _REDUX and value.code.supports("redux"):
        return value.code.asm(f"redux.sync.{_REDUX[combine]}.u32", value, WHOLE_WARP, returns=u32)
    return warp_reduce(value, combine, lanes)


def merge_each(combine: Combine) -> Merge:
    """The merge that reduces each register of a state on its own."""
    return lambda states, lanes: [
        reduce_lanes(values, combine, lanes) for values in zip(*states, strict=True)
    ]


class ReductionGroup:
    """`threads` neighbouring threads in each CTA of a cluster. More than a warp must be the whole CTA.

    Make it where every thread passes, before any loop. All of its threads must join each reduction.

    The scratch memory is double-buffered, so no reduction can race with another, in a loop or out of one.
    A warp writes a buffer again only after the reduction in between, which every warp joined after it had
    read that buffer. Each reduction costs one barrier.
    """

    def __init__(self, b: Builder, threads: int, words: int = 2) -> None:
        """A state has at most `words` registers: 2 or 4."""
        self._words = words
        self.b, self.ctas = b, b.entry.cluster[0] if b.entry.cluster else 1
        self.size = threads * self.ctas
        self.rank = b.thread.x % threads if threads < b.threads else b.thread.x
        """This thread's index in the group."""
        self._warps = self.size // WARP
        if self.ctas > 1:
            self.rank = b.special("cluster_ctarank") * threads + self.rank
            self._arrivals = MBarrier.array(b, "arrivals", 2, arrivals=1)
            publish_barriers(b)
        if self._warps > 1:
            self._scratch = b.shared("partials", u32, (2, self._warps, words))
            self._iteration = b.var(u32, 0)

    def reduce(self, state: State, merge: Merge) -> State:
        """Every thread gets the same bits, merged in the same order on every run."""
        assert len(state) <= self._words
        state = merge([state], min(self.size, WARP))
        if self._warps <= 1:
            return state
        area = self._scratch[self._iteration & 1]
        share = self._share_in_cluster if self.ctas > 1 else self._share_in_cta
        share(area[self.rank // WARP], [value.view(u32) for value in state])
        self._iteration += 1
        lanes = min(self._warps, WARP)
        mine = area[self.b.lane % lanes].cast(u32)
        slots = [mine[i * self._words].load_vector(len(state)) for i in range(0, self._warps, lanes)]
        return merge([[w.view(v.dtype) for w, v in zip(slot, state, strict=True)] for slot in slots], lanes)

    def sum(self, value: Value) -> Value:
        return self.reduce([value], merge_each(operator.add))[0]

    def sync(self) -> None:
        """Order each thread's accesses so far before the others' later ones."""
        if self.ctas > 1:
            sync_cluster(self.b)
        elif self._warps > 1:
            self.b.barrier()
        else:
            self.b.sync_warp()

    def _share_in_cta(self, slot: Pointer, words: list[Value]) -> None:
        slot.store(words, where=self.b.lane == 0)
        self.b.barrier()

    def _share_in_cluster(self, slot: Pointer, words: list[Value]) -> None:
        """Lane i of each warp sends to CTA i. A CTA waits for all its data, so it cannot exit early."""
        b, arrivals = self.b, self._arrivals[self._iteration & 1]
        b.sync_warp()
        arrivals.arrive_expecting(4 * len(words) * self._warps, where=b.thread.x == 0)
        store_remote(slot, words, arrivals, b.lane % self.ctas, where=b.lane < self.ctas)
        arrivals.wait(self._iteration >> 1 & 1)
