"""Barriers of a warp, of a CTA (the sixteen named ones) and of a cluster."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.decoder import StepDecoder, spread
from ptxgen.sim.instructions import convergence
from ptxgen.sim.machine import Machine
from ptxgen.sim.steps import DecodedStep, Reader
from ptxgen.sim.threads import WARP, Threads

NAMED_BARRIERS = 16
_REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "popc": lambda true, threads: true.astype(np.uint32),
    "and": lambda true, threads: true == threads,
    "or": lambda true, threads: true > 0,
}


@dataclass
class _OpenBarrier:
    """A named barrier that some warps have reached."""

    expected: int
    clock: Array
    arrived: list[int] = field(default_factory=list)
    waiting: list[int] = field(default_factory=list)
    true: int = 0
    threads: int = 0


class _NamedBarriers:
    def __init__(self, m: Machine) -> None:
        self.m = m
        self.open: dict[tuple[int, int], _OpenBarrier] = {}
        """The barriers that still await warps, keyed by CTA and barrier number."""
        self.held = np.zeros(m.batch.warps, np.bool_)
        self.tally = np.zeros((2, m.batch.warps), np.int64)
        """For `bar.red`: the true predicates and the threads that each warp's last barrier counted."""

    def arrive(
        self, t: Threads, names: Array, counts: Array | None, votes: Array | None, waits: bool
    ) -> None:
        m, batch = self.m, self.m.batch
        m.changes += 1
        m.require(names < NAMED_BARRIERS, t.ids, "invalid", f"barriers are numbered below {NAMED_BARRIERS}.")
        if counts is None:
            if votes is None and t.count == len(t.ctas) * batch.cta_threads and (names == names[0]).all():
                m.ordering.sync_ctas(t)
                return
            problem = "this barrier is for the whole CTA, and some lanes of this warp have exited."
            m.require((t.lanes == batch.all.lanes).take(t.warp), t.ids, "barrier", problem)
            counts = np.full(t.count, batch.cta_warps * WARP)
        problem = f"a barrier's thread count must be a positive multiple of {WARP}."
        m.require((counts % WARP == 0) & (counts > 0), t.ids, "invalid", problem)
        m.ordering.sync_warps(t)
        firsts = np.searchsorted(t.warp, t.warps)
        sizes = np.diff(firsts, append=t.count)
        trues = sizes if votes is None else np.add.reduceat(votes.astype(np.int64), firsts)
        columns = (t.ids[firsts], names[firsts], counts[firsts] // WARP, trues, sizes)
        for thread, name, expected, true, size in zip(*(column.tolist() for column in columns), strict=True):
            key = thread // WARP % batch.ctas, name
            barrier = self.open.get(key) or self.open.setdefault(
                key, _OpenBarrier(expected, m.ordering.blank())
            )
            barrier.true += true
            barrier.threads += size
            self._join(barrier, thread, expected, waits)
            if len(barrier.arrived) == expected:
                self._release(self.open.pop(key))

    def _join(self, barrier: _OpenBarrier, thread: int, expected: int, waits: bool) -> None:
        warp = thread // WARP
        if barrier.expected != expected:
            problem = (
                f"this expects {expected * WARP} threads, and others there expect {barrier.expected * WARP}."
            )
            raise self.m.finding("barrier", problem, thread)
        if warp in barrier.arrived:
            raise self.m.finding(
                "barrier", "this warp arrives again before the barrier has completed.", thread
            )
        np.maximum(barrier.clock, self.m.ordering.clocks[warp], out=barrier.clock)
        barrier.arrived.append(warp)
        if waits:
            barrier.waiting.append(warp)
            self.held[warp] = True

    def _release(self, barrier: _OpenBarrier) -> None:
        self.m.ordering.clocks[barrier.waiting] = barrier.clock
        self.held[barrier.waiting] = False
        self.tally[:, barrier.waiting] = [[barrier.true], [barrier.threads]]


def _released(m: Machine, t: Threads) -> Threads:
    return t.where(~m.unit(_NamedBarriers).held.take(t.warp))


def _named(d: StepDecoder) -> None:
    d.ignore(("cta", "aligned"))
    mode = d.need(("sync", "arrive", "red"))
    reduces = mode == "red"
    operands = d.operands(3, 4) if reduces else d.operands(1 + (mode == "arrive"), 2)
    name, *rest = operands[1:-1] if reduces else operands
    names, counts = d.numbers(name), d.numbers(rest[0]) if rest else None
    votes: Reader | None = d.source(operands[-1], "pred") if reduces else None

    def arrive(m: Machine, t: Threads) -> None:
        given = counts(m, t) if counts else None, spread(votes(m, t), t) if votes else None
        m.unit(_NamedBarriers).arrive(t, names(m, t), *given, waits=mode != "arrive")

    d.emit(arrive, gate=convergence.live_lanes)
    if reduces:
        reduce, write = _REDUCTIONS[d.need(_REDUCTIONS)], d.result(operands[0], d.need(("u32", "pred")))
        d.emit(lambda m, t: write(m, t, reduce(*m.unit(_NamedBarriers).tally[:, t.warp])), gate=_released)
    elif mode == "sync":
        d.emit(gate=_released)


def _warp_sync(d: StepDecoder) -> None:
    gate = convergence.members(d.source(d.operands(1)[0], "b32"))
    d.emit(lambda m, t: m.ordering.sync_warps(t), gate=gate)


class _ClusterBarriers:
    def __init__(self, m: Machine) -> None:
        self.m = m
        self.arrivals = np.zeros(m.batch.size, np.int64)
        self.owes_wait = np.zeros(m.batch.size, np.bool_)
        # A thread is at most one phase ahead of another, so two clocks are enough.
        self.clocks = [(m.ordering.blank(), m.ordering.blank()) for _ in range(m.batch.clusters)]

    def arrive(self, t: Threads) -> None:
        m = self.m
        m.require(
            ~self.owes_wait[t.index], t.ids, "barrier", "this thread arrives twice with no wait between."
        )
        self.arrivals[t.index] += 1
        self.owes_wait[t.index] = True
        m.changes += 1
        for cluster, ids in t.by_cluster:
            m.ordering.release(ids, self.clocks[cluster][self.arrivals[ids].min() % 2])

    def complete(self, t: Threads) -> Threads:
        m = self.m
        m.require(self.owes_wait[t.index], t.ids, "barrier", "this thread waits without having arrived.")
        phases = np.zeros(m.batch.clusters, np.int64)
        for cluster, ids in m.live.by_cluster:
            phases[cluster] = self.arrivals[ids].min()
        return t.where(phases[m.batch.cta[t.index] // m.batch.cluster_size] >= self.arrivals[t.index])

    def leave(self, t: Threads) -> None:
        self.owes_wait[t.index] = False
        for cluster, ids in t.by_cluster:
            self.m.ordering.acquire(
                np.unique(ids // WARP), self.clocks[cluster][self.arrivals[ids].min() % 2]
            )


def _cluster_arrive(d: StepDecoder) -> None:
    d.operands(0)
    d.ignore(("release", "relaxed"))
    gate = convergence.live_lanes if d.flag("aligned") else None
    d.emit(lambda m, t: m.unit(_ClusterBarriers).arrive(t), gate=gate)


def _cluster_wait(d: StepDecoder) -> None:
    d.operands(0)
    d.ignore(("acquire", "aligned"))
    d.emit(
        lambda m, t: m.unit(_ClusterBarriers).leave(t), gate=lambda m, t: m.unit(_ClusterBarriers).complete(t)
    )


def explain_wait(m: Machine, step: DecodedStep, t: Threads) -> tuple[int, str]:
    """One of the threads that wait for ever at a step, and why."""
    for (_, name), barrier in m.unit(_NamedBarriers).open.items():
        if step.gate is _released and (warps := set(barrier.waiting).intersection(t.warps.tolist())):
            counts = f"{len(barrier.arrived) * WARP} of the {barrier.expected * WARP} threads"
            return min(warps) * WARP, f"only {counts} that barrier {name} expects reach it."
    if step.opcode.startswith("setmaxnreg"):
        return t.ids[0], "the whole warpgroup must reach this, and other warps must give up enough registers."
    if step.opcode.startswith(("tcgen05.alloc", "tcgen05.dealloc")):
        needs = "a whole warp, a warp of the peer CTA if it is a pair's, and enough free columns to allocate"
        return t.ids[0], f"this needs {needs}."
    return t.ids[0], "not all threads that must run this instruction together reach it."


DECODERS = {
    "bar": _named,
    "barrier": _named,
    "bar.warp.sync": _warp_sync,
    "barrier.cluster.arrive": _cluster_arrive,
    "barrier.cluster.wait": _cluster_wait,
}
