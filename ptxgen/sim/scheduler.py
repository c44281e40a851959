"""Runs a batch's threads to their end.

All threads at the same step run it together, whatever their warp or CTA. The earliest step goes first
(min-PC scheduling), so that threads which diverged reconverge. Threads that wait or spin are deferred
until no other thread can run, which ends a *round*.
"""

import zlib

from ptxgen.sim.findings import Finding
from ptxgen.sim.instructions.barriers import explain_wait
from ptxgen.sim.machine import Machine
from ptxgen.sim.steps import DecodedStep
from ptxgen.sim.threads import Threads

_IDLE_ROUNDS = 4
"""Look for a deadlock after this many rounds that change no memory, then after twice as many, and so on."""


def _add(queue: dict[int, Threads], pc: int, threads: Threads) -> None:
    if threads.count:
        queue[pc] = queue[pc] | threads if pc in queue else threads


class Scheduler:
    def __init__(self, m: Machine, steps: list[DecodedStep], step_limit: int) -> None:
        self.m = m
        self.steps = steps
        self.step_limit = step_limit
        self.taken = 0
        self.ready = {0: m.live}
        self.waiting: dict[int, Threads] = {}
        """The threads that a step's gate holds back, keyed by the step's index."""
        self.spinning: dict[int, Threads] = {}

    def run(self) -> None:
        idle, next_look, seen = 0, _IDLE_ROUNDS, None
        while self.ready:
            changes, self.m.last_failed_wait = self.m.changes, None
            while self.ready:
                pc = min(self.ready)
                self._advance(pc, self.ready.pop(pc))
            if self.m.changes != changes:
                idle, next_look, seen = 0, _IDLE_ROUNDS, None
            elif (idle := idle + 1) == next_look:
                state = self._state()
                if state == seen:
                    raise self._deadlock()
                next_look, seen = 2 * next_look, state
            self.ready, self.spinning = self.spinning, {}
            while self.waiting:
                _add(self.ready, *self.waiting.popitem())

    def _advance(self, pc: int, threads: Threads) -> None:
        """Run threads in a straight line, picking up any others on the way, until they branch or stop."""
        m, steps, ready, profile = self.m, self.steps, self.ready, self.m.profile
        while threads.count:
            if pc in ready:
                threads |= ready.pop(pc)
            m.step = step = steps[pc]
            self.taken += 1
            active = threads.where(step.guard(m, threads)) if step.guard else threads
            if step.gate and active.count:
                if pc in self.waiting:
                    earlier = self.waiting.pop(pc)
                    threads, active = threads | earlier, active | earlier
                passing = step.gate(m, active)
                if passing.count < active.count:
                    self.waiting[pc] = held = active - passing
                    threads, active = threads - held, passing
            if active.count:
                if profile and step.counted:
                    profile.count_instruction(step, len(active.warps))
                if step.run:
                    step.run(m, active)
                if step.exits:
                    threads -= active
                elif step.targets:
                    self._branch(pc, step, active)
                    _add(ready, pc + 1, threads - active)
                    return
            pc += 1

    def _branch(self, pc: int, step: DecodedStep, threads: Threads) -> None:
        m = self.m
        if self.taken > self.step_limit:
            problem = (
                f"the kernel is still running after {self.step_limit} steps. "
                "If this loop does end, raise the simulator's step_limit."
            )
            raise m.finding("step-limit", problem, threads.ids[0])
        choice = step.choice(m, threads) if step.choice else None
        for index, target in enumerate(step.targets):
            going = threads if choice is None else threads.where(choice == index)
            if target <= pc and going.bits & m.polling:
                m.polling &= ~going.bits
                _add(self.spinning, target, going)
            else:
                _add(self.ready, target, going)

    def _state(self) -> object:
        """A digest of all registers and PCs. If it repeats while memory is unchanged, that is a deadlock."""
        digest = 0
        for register in self.m.registers:
            digest = zlib.crc32(register.data, digest)
        return digest, [{pc: t.bits for pc, t in queue.items()} for queue in (self.waiting, self.spinning)]

    def _deadlock(self) -> Finding:
        m = self.m
        stuck = sorted(self.waiting.items()) + sorted(self.spinning.items())
        locations = "; ".join(f"{threads.count} at {m.cite(self.steps[pc])}" for pc, threads in stuck[:8])
        if self.spinning:
            pc, threads = min(self.spinning.items())
            m.step, thread, describe = m.last_failed_wait or (self.steps[pc], threads.ids[0], str)
            return m.finding(
                "deadlock", f"no thread can go on. Threads waiting: {locations}. {describe()}", thread
            )
        pc, threads = stuck[0]
        m.step = self.steps[pc]
        thread, problem = explain_wait(m, self.steps[pc], threads)
        return m.finding("barrier", f"{problem} Threads waiting: {locations}.", thread)
