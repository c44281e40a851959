"""Finds reads of registers that nothing wrote.

A dataflow analysis (definite assignment) proves that most reads follow a write on every path. Only the
remaining registers, the *tracked* ones, are checked at run time. Moving an unwritten value with `mov`,
`selp` or `shfl` is no fault; using it is.
"""

import heapq

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.machine import Machine
from ptxgen.sim.steps import DecodedStep
from ptxgen.sim.threads import Threads

_WRITTEN = np.ones(1, np.bool_)


def _require_written(m: Machine, t: Threads, slot: int) -> None:
    written = m.written[slot][t.index]
    if np.count_nonzero(written) < t.count:
        problem = (
            f"this reads {m.resources.registers.names[slot]}, which holds no value that this thread wrote."
        )
        m.report(m.finding("uninitialized", problem, t.ids[written.argmin()]))


def watch_registers(steps: list[DecodedStep]) -> set[int]:
    """Add checks to the steps that need them, and return the tracked slots."""
    unproved = _unproved_reads(steps)
    tracked = set().union(*unproved.values())
    for step in steps:
        reads = unproved.get(step, set())
        if reads or not tracked.isdisjoint(step.writes):
            _watch(step, reads, [slot for slot in step.writes if slot in tracked])
    return tracked


def _unproved_reads(steps: list[DecodedStep]) -> dict[DecodedStep, set[int]]:
    """For each step, the slots that it reads and that some path to it leaves unwritten."""
    joins = {target for step in steps for target in step.targets}
    written_at = {0: 0}  # For each step reached, a bit for each slot that every path to it has written.
    pending = [0]
    unproved: dict[DecodedStep, set[int]] = {}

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
            moved = step.move.results if step.move and not missing.isdisjoint(step.move.sources) else ()
            for slot in step.writes:
                if slot in moved:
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


def _watch(step: DecodedStep, reads: set[int], writes: list[int]) -> None:
    guard, guard_slot = step.guard, step.guard_slot
    if guard and guard_slot is not None and guard_slot in reads:

        def checked_guard(m: Machine, t: Threads) -> Array:
            m.step = step
            _require_written(m, t, guard_slot)
            return guard(m, t)

        step.guard = checked_guard

    move = step.move if step.move and not reads.isdisjoint(step.move.sources) else None
    used = sorted(reads.difference(move.sources if move else ()))

    accumulators = set(step.accumulators)

    def check(m: Machine, t: Threads) -> None:
        adding = t.where(step.scale_d(m, t)) if step.scale_d else t
        for slot in used:
            _require_written(m, adding if slot in accumulators else t, slot)
        moved = _WRITTEN
        if move:
            sources = [
                _WRITTEN if s is None or s not in reads else m.written[s][t.index] for s in move.sources
            ]
            moved = move.written(m, t, sources)
        for slot in writes:
            m.written[slot][t.index] = moved if move and slot in move.results else True

    step.precede(check)
