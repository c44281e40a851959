"""Tensor memory (TMEM) of sm_100: its allocation, and a check of each access against the earlier ones.

A CTA has 128 lanes of 512 columns of 32-bit *cells*. Every access is asynchronous, and belongs to one of a
warp's three *queues*: its loads, its stores, or what it gives the tensor cores (`mma` and `cp`). A queue has
two agents in the vector clocks (see ordering.py). The first tells up to when its accesses have completed.
The second tells up to when they stand before a `tcgen05.fence::before_thread_sync`, and counts for a warp
only from its own next `tcgen05.fence::after_thread_sync`.
"""

from collections import defaultdict
from collections.abc import Hashable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.machine import Machine
from ptxgen.sim.ordering import PLAIN
from ptxgen.sim.threads import WARP, Threads

LANES, COLUMNS = 128, 512
LANE_SHIFT = 16
"""An address has the lane above this bit, and the column below."""
COPY = "cp"
"""The pipeline of `tcgen05.cp`, after which any `tcgen05.mma` runs in order."""
_NAME = "tensor memory"


class Queue(IntEnum):
    """A warp's queues. The value of each is the position of its first agent among the warp's agents."""

    TENSOR_CORES = 0
    LOADS = 2
    STORES = 4


_CURES = {
    Queue.TENSOR_CORES: "Commit it to an mbarrier with tcgen05.commit, and wait for that",
    Queue.LOADS: "Wait for it with tcgen05.wait::ld",
    Queue.STORES: "Wait for it with tcgen05.wait::st",
}


class Issue(NamedTuple):
    """One warp's run of one instruction."""

    thread: int
    queue: Queue
    agent: int
    time: int
    pipeline: Hashable
    """`COPY`, or an MMA's accumulator and shape. MMAs with equal ones run in order."""


class _Bank:
    """The tensor memory of one CTA."""

    def __init__(self) -> None:
        self.cells = np.full(LANES * COLUMNS, 0xFFFFFFFF, np.uint32)
        self.writes = np.zeros(LANES * COLUMNS, np.int32)
        """The time of each cell's last write."""
        self.reads: dict[int, Array] = defaultdict(lambda: np.zeros(LANES * COLUMNS, np.int32))
        """For each agent, the time of its last read of each cell since then."""
        self.allocated = np.zeros(COLUMNS, np.bool_)
        self.allocations: dict[int, tuple[int, int]] = {}
        """By an allocation's first column: how many columns it has, and the time of its `tcgen05.alloc`."""
        self.max_columns = COLUMNS
        """An allocation may be no larger than the last. This is 0 once the CTA has given up its permit."""


class TensorMemory:
    def __init__(self, m: Machine) -> None:
        self.m = m
        self._banks: dict[int, _Bank] = defaultdict(_Bank)
        self._issues: dict[int, Issue] = {}
        self._given = np.zeros(m.batch.size, np.int32)
        """The time up to which each thread has given work to the tensor cores."""
        self._acquired = np.zeros_like(m.ordering.clocks[:, PLAIN])
        """Each warp's clock at its last `tcgen05.fence::after_thread_sync`."""
        m.exit_checks.append(self._require_freed)

    def free_column(self, thread: int, count: int) -> int | None:
        """Where an allocation would start, if there is room. It is the highest, since 0 is not promised."""
        m, bank = self.m, self._banks[self.m.batch.cta[thread]]
        if count not in (32, 64, 128, 256, 512):
            raise m.finding("invalid", f"{count} columns are not a power of two from 32 to 512.", thread)
        if not bank.max_columns:
            raise m.finding("invalid", "this CTA has run tcgen05.relinquish_alloc_permit.", thread)
        if count > bank.max_columns:
            problem = f"this allocates {count} columns after only {bank.max_columns}. Put the larger first."
            raise m.finding("invalid", problem, thread)
        free = np.flatnonzero(~bank.allocated.reshape(-1, count).any(axis=1))
        return int(free[-1]) * count if free.size else None

    def allocate(self, thread: int, count: int) -> int:
        bank, first = self._banks[self.m.batch.cta[thread]], self.free_column(thread, count)
        if first is None:
            raise self.m.finding("deadlock", f"there are no {count} free columns to allocate.", thread, _NAME)
        bank.allocated[first : first + count] = True
        bank.allocations[first], bank.max_columns = (count, self.m.tick()), count
        return first

    def relinquish(self, thread: int) -> None:
        self._banks[self.m.batch.cta[thread]].max_columns = 0

    def free(self, thread: int, address: int, count: int, ctas: list[int]) -> None:
        """No access to these columns may still be under way in any of `ctas`."""
        bank = self._banks[self.m.batch.cta[thread]]
        if bank.allocations.pop(address, (0, 0))[0] != count:
            problem = f"no allocation of {count} columns starts at {address:#x}."
            raise self.m.finding("invalid", problem, thread, _NAME)
        cells = (np.arange(LANES)[:, None] * COLUMNS + np.arange(address, address + count)).ravel()
        for other in (self._banks[cta] for cta in ctas):
            for noun, times in (("write", other.writes), *(("read", each) for each in other.reads.values())):
                for earlier in self._issued_at(times.take(cells)):
                    self._require_complete(thread, "deallocation", earlier, noun)
        for times in (bank.writes, *bank.reads.values()):
            times[cells] = 0
        bank.allocated[address : address + count] = False
        self.m.changes += 1

    def _require_freed(self, t: Threads) -> None:
        m = self.m
        for cta in np.setdiff1d(t.ctas, m.live.ctas).tolist():
            for count, time in self._banks[cta].allocations.values():
                problem = (
                    f"this CTA exits with the {count} columns allocated at {m.cite(m.history[time])}. "
                    "Free them with tcgen05.dealloc."
                )
                raise m.finding("invalid", problem, t.ids[m.batch.cta[t.index] == cta][0], _NAME)

    def issue(self, thread: int, queue: Queue, pipeline: Hashable = None) -> Issue:
        agent, time = int(self.m.ordering.tensor_agent(thread)) + queue, self.m.tick()
        self._issues[time] = Issue(thread, queue, agent, time, pipeline)
        return self._issues[time]

    def cells(self, thread: int, cta: int, address: int, lanes: Array, columns: Array) -> Array:
        """The cells at these offsets from an address, which broadcast together. All must be allocated."""
        lane, column = divmod(address, 1 << LANE_SHIFT)
        lanes, columns, allocated = lanes + lane, columns + column, self._banks[cta].allocated
        if lanes.max() >= LANES or columns.max() >= COLUMNS or not allocated.take(columns).all():
            problem = (
                f"this touches the lanes {lanes.min()} to {lanes.max()} and the columns {columns.min()} to "
                f"{columns.max()} of tensor memory, which are not all allocated."
            )
            raise self.m.finding("out-of-bounds", problem, thread, _NAME)
        return np.asarray(lanes * COLUMNS + columns)

    def read(self, issue: Issue, cta: int, cells: Array) -> Array:
        bank = self._banks[cta]
        written = bank.writes.take(cells)
        if not written.all():
            lane, column = divmod(int(cells.flat[written.argmin()]), COLUMNS)
            problem = f"this reads lane {lane}, column {column} of tensor memory, which nothing wrote."
            self.m.report(self.m.finding("uninitialized", problem, issue.thread, _NAME))
        self._require_order(issue, "read", written, "write")
        bank.reads[issue.agent].put(cells, issue.time)
        return bank.cells.take(cells)

    def write(self, issue: Issue, cta: int, cells: Array, words: Array) -> None:
        bank = self._banks[cta]
        self._require_order(issue, "write", bank.writes.take(cells), "write")
        for times in bank.reads.values():
            self._require_order(issue, "write", times.take(cells), "read")
            times.put(cells, 0)
        bank.writes.put(cells, issue.time)
        bank.cells[cells] = words
        if issue.queue == Queue.TENSOR_CORES:  # Its reads of shared memory, before this, took further ticks.
            self._given[issue.thread] = self.m.ordering.now

    def wait(self, t: Threads, queue: Queue) -> None:
        ordering = self.m.ordering
        ordering.advance(t, ordering.tensor_agent(t.ids) + queue, ordering.now)

    def commit(self, thread: int, into: Array) -> None:
        """Let a clock cover what this thread has given the tensor cores. That implies the fence, too."""
        agent, time = self.m.ordering.tensor_agent(thread), self._given[thread]
        into[PLAIN, agent : agent + 2] = np.maximum(into[PLAIN, agent : agent + 2], time)

    def fence_before_sync(self, t: Threads) -> None:
        clocks, agents = self.m.ordering.clocks[:, PLAIN], self.m.ordering.tensor_agent(t.ids)
        np.maximum.at(clocks, (t.warp, agents + 1), self._given[t.index])
        for queue in (Queue.LOADS, Queue.STORES):
            clocks[t.warp, agents + queue + 1] = clocks[t.warp, agents + queue]

    def fence_after_sync(self, t: Threads) -> None:
        self._acquired[t.warps] = self.m.ordering.clocks[t.warps, PLAIN]

    def _issued_at(self, times: Array) -> list[Issue]:
        distinct = [int(times.flat[0])] if times.min() == times.max() else np.unique(times).tolist()
        return [self._issues[time] for time in distinct if time]

    def _require_order(self, issue: Issue, noun: str, times: Array, earlier_noun: str) -> None:
        m, warp = self.m, issue.thread // WARP
        for earlier in self._issued_at(times):
            is_mma = issue.pipeline not in (None, COPY)
            is_pipelined = earlier is issue or (is_mma and earlier.pipeline in (COPY, issue.pipeline))
            if is_pipelined and earlier.thread == issue.thread:
                continue
            completed, released = m.ordering.clocks[warp, PLAIN, earlier.agent :][:2] >= earlier.time
            is_own = earlier.queue != Queue.TENSOR_CORES and earlier.thread // WARP == warp
            if not (completed or (is_pipelined and released)):
                self._require_complete(issue.thread, noun, earlier, earlier_noun)
            elif not is_own and self._acquired[warp, earlier.agent + 1] < earlier.time:
                missing = "after_thread_sync behind" if released else "before_thread_sync ahead of"
                problem = (
                    f"this {noun} of tensor memory follows the {earlier_noun} at "
                    f"{m.cite(m.history[earlier.time])} with no tcgen05.fence::{missing} "
                    "the barrier between them."
                )
                m.report(m.finding("thread-fence", problem, issue.thread, _NAME))

    def _require_complete(self, thread: int, noun: str, earlier: Issue, earlier_noun: str) -> None:
        m = self.m
        if m.ordering.clocks[thread // WARP, PLAIN, earlier.agent] < earlier.time:
            problem = (
                f"this {noun} of tensor memory is not ordered after the {earlier_noun} at "
                f"{m.cite(m.history[earlier.time])}, which is asynchronous. {_CURES[earlier.queue]}; "
                "if another warp waits, put a barrier after that wait."
            )
            m.report(m.finding("async", problem, thread, _NAME))
