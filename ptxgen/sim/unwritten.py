"""Finds reads of registers that nothing wrote.

Most reads follow a write on every path, which is proved once. Only the other registers, the *tracked*
ones, are tracked while running. Moving an unwritten value (`mov`, `selp`, `shfl`) is no fault; using it is.
"""

import heapq

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.machine import Machine
from ptxgen.sim.steps import Step
from ptxgen.sim.threads import Threads

_WRITTEN = np.ones(1, np.bool_)


def _require_written(m: Machine, t: Threads, slot: int) -> None:
    written = m.written[slot][t.index]
    if np.count_nonzero(written) < t.count:
        problem = (
            f"this reads {m.resources.registers.names[slot]}, which holds no value that this thread wrote."
        )
        m.report(m.finding("uninitialized", problem, t.ids[written.argmin()]))


def watch_registers(steps: list[Step]) -> set[int]:
    """Add checks to the steps that need them, and return the tracked slots."""
    unproved = _unproved_reads(steps)
    tracked = set().union(*unproved.values())
    for step in steps:
        reads = unproved.get(step, set())
        if reads or not tracked.isdisjoint(step.writes):
            _watch(step, reads, [slot for slot in step.writes if slot in tracked])
    return tracked


def _unproved_reads(steps: list[Step]) -> dict[Step, set[int]]:
    """For each step, the slots that it reads and that some path to it leaves unwritten."""
    joins = {target for step in steps for target in step.targets}
    written_at = {0: 0}  # as a bit for each slot
    pending = [0]
    unproved: dict[Step, set[int]] = {}

    def reach(pc: int, written: int) -> None:
        merged = written_at.get(pc, written) & written
        if merged != written_at.get(pc):
            written_at[pc] = merged
            if pc not in pending:
                heapq.heappush(pending, pc)

    while pending:
        pc = heapq.heappop(pending)
        written = written_at[pc]
        while True:
            step = steps[pc]
            reads = step.reads if step.guard_slot is None else [*step.reads, step.guard_slot]
            if missing := {slot for slot in reads if not written & 1 << slot}:
                unproved[step] = missing
            carried = step.carry.results if step.carry and not missing.isdisjoint(step.carry.sources) else ()
            for slot in step.writes:
                if slot in carried:
                    written &= ~(1 << slot)
                elif not step.guard:
                    written |= 1 << slot
            for target in step.targets:
                reach(target, written)
            pc += 1
            if (step.targets or step.exits) and not step.guard:
                break
            if pc in joins:
                reach(pc, written)
                break
    return unproved


def _watch(step: Step, reads: set[int], writes: list[int]) -> None:
    guard, guard_slot = step.guard, step.guard_slot
    if guard and guard_slot is not None and guard_slot in reads:

        def checked_guard(m: Machine, t: Threads) -> Array:
            m.step = step
            _require_written(m, t, guard_slot)
            return guard(m, t)

        step.guard = checked_guard

    carry = step.carry if step.carry and not reads.isdisjoint(step.carry.sources) else None
    used = sorted(reads.difference(carry.sources if carry else ()))

    accumulators = set(step.accumulators)

    def check(m: Machine, t: Threads) -> None:
        adding = t.where(step.ignored_unless(m, t)) if step.ignored_unless else t
        for slot in used:
            _require_written(m, adding if slot in accumulators else t, slot)
        carried = _WRITTEN
        if carry:
            sources = [
                _WRITTEN if s is None or s not in reads else m.written[s][t.index] for s in carry.sources
            ]
            carried = carry.written(m, t, sources)
        for slot in writes:
            m.written[slot][t.index] = carried if carry and slot in carry.results else True

    step.precede(check)
