"""Checks each access to shared memory against the earlier accesses to the same bytes."""

from collections.abc import Callable

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.context import Access, Context
from ptxgen.sim.findings import Finding, Kind
from ptxgen.sim.ordering import FENCED, PLAIN
from ptxgen.sim.threads import WARP

# A stamp packs an access's logical time and its agent (see ordering.py) into one integer.
_AGENT_BITS = 20
_AGENT_MASK = (1 << _AGENT_BITS) - 1
_NEVER = 1 << 60
_MAX_GRANULE_BYTES = 16


class ShadowMemory:
    """Shadow memory: for each *granule*, the stamps of its last write and of each warp's last read since.

    A granule is as large as the smallest store so far, so two stores either share it or do not overlap.
    """

    def __init__(self, m: Context, nbytes: int, finding: Callable[[Kind, str, int, int], Finding]) -> None:
        """`finding` builds a `Finding` from its kind, its message, a thread and a shared memory offset."""
        self._finding_at = finding
        self.m = m
        self.granule_bytes = _MAX_GRANULE_BYTES
        self.writes = np.full(nbytes // _MAX_GRANULE_BYTES, _NEVER, np.int64)
        self.reads = np.zeros((len(self.writes), m.batch.cta_warps), np.int64)
        self.warp_in_cta = m.batch.thread // WARP

    def check(self, ids: Array, offsets: Array, size: int, access: Access, agents: Array | None) -> None:
        """Check and record that each thread, or the agent that it started, touches `size` bytes."""
        m = self.m
        if access.writes and size < self.granule_bytes:
            self._refine(size)
        stamps = (m.tick() << _AGENT_BITS) + (m.ordering.agent.take(ids) if agents is None else agents)
        granules = offsets >> (self.granule_bytes.bit_length() - 1)
        if size > self.granule_bytes:
            each = size // self.granule_bytes
            granules = (granules[:, None] + np.arange(each)).ravel()
            ids, stamps = ids.repeat(each), stamps.repeat(each)

        written = self.writes.take(granules)
        if not access.reads or "uninitialized" in m.environment.ignored:
            written[written == _NEVER] = 0
        self._require_order(ids, granules, written, access, "write")
        if access.writes:
            self._require_reads_done(ids, granules, access)
        if access.async_proxy:
            self._require_fence(ids, granules, written, access, "write")
        if access.writes:
            self.writes[granules] = stamps
            return
        self.reads.reshape(-1)[granules * self.reads.shape[1] + self.warp_in_cta.take(ids)] = stamps

    def _refine(self, granule_bytes: int) -> None:
        factor = self.granule_bytes // granule_bytes
        self.granule_bytes = granule_bytes
        self.writes = self.writes.repeat(factor)
        if self.reads.any():
            self.reads = self.reads.repeat(factor, axis=0)
        else:
            self.reads = np.zeros((len(self.writes), self.reads.shape[1]), np.int64)

    def _require_reads_done(self, ids: Array, granules: Array, access: Access) -> None:
        reads = self.reads.take(granules, axis=0).ravel()
        found = np.flatnonzero(reads != 0)
        if found.size:
            rows = found // self.reads.shape[1]
            earlier = ids.take(rows), granules.take(rows), reads.take(found)
            self._require_order(*earlier, access, "read")
            if access.async_proxy:
                self._require_fence(*earlier, access, "read")
            self.reads[granules] = 0

    def _require_order(
        self, ids: Array, granules: Array, stamps: Array, access: Access, earlier: str
    ) -> None:
        m = self.m
        agents, times = stamps & _AGENT_MASK, stamps >> _AGENT_BITS
        unordered = m.ordering.known(ids, agents, PLAIN) < times
        if not np.count_nonzero(unordered):
            return
        unordered &= ~m.ordering.is_own(ids, agents, times) | (stamps == _NEVER)
        if access.strong:
            for time in np.unique(times[unordered & (stamps != _NEVER)]).tolist():
                unordered &= (times != time) | (not m.history[time].strong)
        if "race" in m.environment.ignored:
            unordered &= (agents >= m.ordering.thread_agents) | (stamps == _NEVER)
        if "async" in m.environment.ignored:
            unordered &= (agents < m.ordering.thread_agents) | (stamps == _NEVER)
        if unordered.any():
            at = unordered.argmax()
            raise self._conflict(int(ids[at]), int(granules[at]), int(stamps[at]), access, earlier)

    def _require_fence(
        self, ids: Array, granules: Array, stamps: Array, access: Access, earlier: str
    ) -> None:
        ordering = self.m.ordering
        agents = stamps & _AGENT_MASK
        # A thread's copy agent writes for `cp.async`, in the generic proxy, and reads for bulk copies.
        generic = agents < (ordering.thread_agents if earlier == "read" else ordering.first_mbarrier)
        generic &= stamps != 0
        if not np.count_nonzero(generic):
            return
        unfenced = generic & (ordering.known(ids, agents, FENCED) < stamps >> _AGENT_BITS)
        if unfenced.any():
            at = unfenced.argmax()
            problem = (
                f"this {access.noun}s by the asynchronous proxy after "
                f"{self._describe(int(stamps[at]), earlier)} with no fence.proxy.async between them. "
                f"Put one after the {earlier}, before the barrier."
            )
            self.m.report(self._finding("proxy-fence", problem, int(ids[at]), int(granules[at])))

    def _conflict(self, thread: int, granule: int, stamp: int, access: Access, earlier: str) -> Finding:
        if stamp == _NEVER:
            return self._finding(
                "uninitialized", "this reads shared memory that nothing wrote.", thread, granule
            )
        start = f"this {access.noun} of shared memory is not ordered after {self._describe(stamp, earlier)}"
        if stamp & _AGENT_MASK < self.m.ordering.thread_agents:
            return self._finding("race", f"{start}. Put a barrier between them.", thread, granule)
        cure = "Wait for it first; if another thread waits, put a barrier after that wait."
        return self._finding("async", f"{start}, which is asynchronous. {cure}", thread, granule)

    def _describe(self, stamp: int, noun: str) -> str:
        m = self.m
        text = f"the {noun} at {m.cite(m.history[stamp >> _AGENT_BITS])}"
        agent = stamp & _AGENT_MASK
        if agent >= m.ordering.first_mbarrier:
            return text
        rank, thread = divmod(agent % m.ordering.thread_agents, m.batch.cta_warps * WARP)
        return f"{text} by thread {thread}" + (f" of rank {rank}" if m.batch.cluster_size > 1 else "")

    def _finding(self, kind: Kind, problem: str, thread: int, granule: int) -> Finding:
        return self._finding_at(kind, problem, thread, granule * self.granule_bytes)
