"""The happens-before order of accesses to shared memory, kept in vector clocks.

An *agent* is whatever touches memory: a thread, a thread's asynchronous copies, the copies that signal
one mbarrier, a warpgroup's `wgmma`, or a warp's `tcgen05` instructions. Each access gets the next logical
*time*. Each warp has a *clock*, which holds for every agent of its cluster the time up to which that agent's
accesses happened before the warp's next instruction. Barriers merge clocks. An access is safe if the warp's
clock covers the earlier accesses that conflict with it, in whatever order the simulator happened to run them.

In kernels that use the async proxy, a clock has a second row, `FENCED`. It covers only the accesses that
also have a `fence.proxy.async` between them and the warp's next instruction.
"""

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.threads import WARP, Batch, Threads

PLAIN, FENCED = 0, -1

_MBARRIER_AGENTS = 64
"""Each CTA has this many. Any further mbarriers share them, which can hide a race but not invent one."""
_WARPGROUP_AGENTS = 8
_TENSOR_AGENTS = 6
"""How many agents each warp has for its accesses to tensor memory: see tensor_memory.py."""
_GROUPS_KEPT = 64


class Ordering:
    def __init__(self, batch: Batch, *, copies: bool, async_proxy: bool, tensor_memory: bool) -> None:
        self.batch = batch
        self.now = 0
        self.thread_agents = batch.cluster_size * batch.cta_warps * WARP
        self.agent = batch.rank * batch.cta_warps * WARP + batch.thread
        """Each thread's own agent. Adding `thread_agents` gives the agent of its asynchronous copies."""
        self._copies = copies
        self.first_mbarrier = self.thread_agents * (2 if copies else 1)
        self.first_warpgroup = self.first_mbarrier + async_proxy * batch.cluster_size * _MBARRIER_AGENTS
        self._first_tensor = self.first_warpgroup + async_proxy * batch.cluster_size * _WARPGROUP_AGENTS
        self.earlier_grids = self._first_tensor + tensor_memory * self.thread_agents // WARP * _TENSOR_AGENTS
        """One agent for all kernels launched before: any of them may run until `griddepcontrol.wait`."""
        self.clocks = np.zeros((batch.warps, 1 + async_proxy, self.earlier_grids + 1), np.int32)
        self.copied = np.zeros(batch.size, np.int32)
        """The time up to which each thread has waited for its own copies."""
        self.released_early = np.zeros(batch.ctas, np.bool_)
        """The CTAs that let the next grid start before they had waited for the earlier ones."""
        self._mbarriers: dict[int, int] = {}

    def blank(self) -> Array:
        return np.zeros(self.clocks.shape[1:], np.int32)

    def copy_agent(self, ids: Array) -> Array:
        return self.agent.take(ids) + self.thread_agents

    def mbarrier_agent(self, rank: int, offset: int) -> int:
        number = self._mbarriers.setdefault(offset, len(self._mbarriers)) % _MBARRIER_AGENTS
        return self.first_mbarrier + rank * _MBARRIER_AGENTS + number

    def warpgroup_agent(self, ids: Array) -> Array:
        group = self.batch.rank.take(ids) * _WARPGROUP_AGENTS + self.batch.thread.take(ids) // (4 * WARP)
        return group + self.first_warpgroup

    def tensor_agent(self, ids: Array | int) -> Array:
        """The first of the agents that a thread's warp has for `tcgen05`."""
        return np.asarray(self.agent.take(ids) // WARP * _TENSOR_AGENTS + self._first_tensor)

    def propagate(self, ids: Array, into: Array) -> None:
        """Merge the clocks of these threads' warps, which are in one cluster, into another clock."""
        first, last = ids[0] // WARP, ids[-1] // WARP
        known = self.clocks[first] if first == last else self.clocks[np.unique(ids // WARP)].max(axis=0)
        np.maximum(into, known, out=into)

    def release(self, ids: Array, into: Array) -> None:
        """Merge these threads' clocks and their own accesses so far into another clock."""
        self.propagate(ids, into)
        own, plain = self.agent.take(ids), into[PLAIN]
        plain[own] = self.now
        if self._copies:
            own += self.thread_agents
            plain[own] = np.maximum(plain.take(own), self.copied.take(ids))

    def acquire(self, warps: Array | list[int], clock: Array) -> None:
        self.clocks[warps] = np.maximum(self.clocks[warps], clock)

    def sync_warps(self, t: Threads, row: int = PLAIN) -> None:
        """Order the accesses so far of the lanes in `t` before all that their warps do next."""
        clocks, own = self.clocks[:, row], self.agent[t.index]
        clocks[t.warp, own] = self.now
        if self._copies:
            own = own + self.thread_agents
            clocks[t.warp, own] = np.maximum(clocks[t.warp, own], self.copied[t.index])

    def sync_ctas(self, t: Threads) -> None:
        """A barrier for all threads of the CTAs in `t`."""
        self.sync_warps(t)
        by_cta = self.clocks.reshape(self.batch.cta_warps, self.batch.ctas, -1)
        ctas = slice(None) if len(t.ctas) == self.batch.ctas else t.ctas
        by_cta[:, ctas] = by_cta[:, ctas].max(axis=0)

    def fence_proxy(self, t: Threads) -> None:
        if self.clocks.shape[1] > 1:
            # Other lanes' fences may have put more in the second row than the first one holds.
            self.clocks[t.warps, FENCED] = self.clocks[t.warps].max(axis=1)
            self.sync_warps(t, FENCED)

    def advance(self, t: Threads, agents: Array | int, times: Array | int) -> None:
        """Advance the clocks of `t`'s warps to cover these agents' accesses up to these times."""
        clocks = self.clocks[:, PLAIN]
        clocks[t.warp, agents] = np.maximum(clocks[t.warp, agents], times)

    def known(self, ids: Array, agents: Array, row: int = PLAIN) -> Array:
        """For each pair of a thread and an agent, that agent's time in the clock of the thread's warp."""
        _, rows, width = self.clocks.shape
        times: Array = self.clocks.take(ids // WARP * (rows * width) + row % rows * width + agents)
        return times

    def waited_for_grids(self, ids: Array) -> Array:
        """For each thread, whether it is ordered after a `griddepcontrol.wait`."""
        return np.asarray(self.clocks[:, PLAIN, self.earlier_grids].take(ids // WARP) != 0)

    def release_next_grid(self, t: Threads) -> None:
        self.released_early[self.batch.cta[t.index][~self.waited_for_grids(t.ids)]] = True

    def holds_next_grid_back(self) -> bool:
        """Whether some CTA ran `griddepcontrol.wait` before it let the next grid start."""
        waited = self.clocks[:, PLAIN, self.earlier_grids].reshape(-1, self.batch.ctas).any(axis=0)
        return bool((waited & ~self.released_early).any())

    def is_own(self, ids: Array, agents: Array, times: Array) -> Array:
        """Whether each access is the thread's own, or that of a copy that it has waited for."""
        own = agents == self.agent.take(ids)
        if self._copies:
            own |= (agents == self.copy_agent(ids)) & (times <= self.copied.take(ids))
        return np.asarray(own)


class CommitGroups:
    """The times at which each thread committed its groups of asynchronous operations."""

    def __init__(self, threads: int) -> None:
        self._times = np.zeros((_GROUPS_KEPT, threads), np.int32)
        self._count = np.zeros(threads, np.int64)

    def commit(self, t: Threads, now: int) -> None:
        self._times[self._count[t.index] % _GROUPS_KEPT, t.ids] = now
        self._count[t.index] += 1

    def wait(self, t: Threads, pending: int) -> Array:
        """The time up to which each thread's operations are done once only `pending` groups are left."""
        last = self._count[t.index] - 1 - min(pending, _GROUPS_KEPT - 1)
        return np.where(last >= 0, self._times[last % _GROUPS_KEPT, t.ids], 0)
