"""The state of a batch of running blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.findings import Finding, Kind
from ptxgen.sim.heap import Buffer
from ptxgen.sim.memory import Memory
from ptxgen.sim.ordering import Ordering
from ptxgen.sim.threads import Batch, Threads

if TYPE_CHECKING:
    from ptxgen.sim.profile import Profile
    from ptxgen.sim.program import Program
    from ptxgen.sim.steps import Step

_State = TypeVar("_State", covariant=True)


class Unit(Protocol[_State]):
    """A class that holds the state of one family of instructions, such as the mbarriers."""

    def __call__(self, m: Machine, /) -> _State: ...


class Machine:
    def __init__(
        self,
        program: Program,
        batch: Batch,
        buffers: dict[int, Buffer],
        parameters: Buffer,
        multiprocessors: int,
        profile: Profile | None,
    ) -> None:
        self.program: Program = program
        self.batch = batch
        self.multiprocessors = multiprocessors
        self.profile = profile
        self.registers = program.registers.allocate(batch.size)
        self.written: dict[int, Array] = {slot: np.zeros(batch.size, np.bool_) for slot in program.doubtful}
        """For the registers that may be read too early, which threads have written them."""
        self.live: Threads = batch.all
        self.step: Step = program.steps[0]
        self.history: list[Step] = [self.step]
        """The step that ran at each time."""
        self.changes = 0
        """Counts whatever could let a waiting thread go on."""
        self.polling = 0
        """The bits of the threads that may be spinning, and so should let others run."""
        self.last_failed_wait: tuple[Step, int, Callable[[], str]] | None = None
        """Where a thread last found an mbarrier's phase unfinished, its id, and words for the mbarrier."""
        self.exit_checks: list[Callable[[Threads], None]] = []
        self.ordering = Ordering(
            batch,
            copies=program.uses("cp."),
            proxy=program.uses("cp.async.bulk", "cp.reduce", "wgmma", "st.async"),
        )
        self.memory = Memory(self, buffers, parameters)
        self._units: dict[object, Any] = {}

    def unit(self, kind: Unit[_State]) -> _State:
        """This machine's instance of a unit, made on first use."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        found: _State = self._units[kind]
        return found

    def tick(self) -> int:
        """The time of an access that the current step makes."""
        self.ordering.now = len(self.history)
        self.history.append(self.step)
        return self.ordering.now

    def cite(self, step: Step) -> str:
        origin = self.program.source.origins.get(step.line)
        return f"PTX line {step.line}" + (f" ({origin})" if origin else "")

    def finding(self, kind: Kind, problem: str, thread: int, buffer: str | None = None) -> Finding:
        """A fault of the current step in the thread with this id."""
        finding = Finding(kind, problem, self.step.line)
        finding.block, finding.thread = self.batch.place(thread)
        finding.buffer = buffer
        return self.program.source.annotate(finding)

    def require(self, holds: Array, ids: Array, kind: Kind, problem: str) -> None:
        """Raise a finding in the first of these threads for which a condition is false."""
        if np.count_nonzero(holds) < holds.size:
            raise self.finding(kind, problem, ids[np.argmin(holds)])

    def close(self) -> None:
        """Drop the big arrays now, since the cycles through this object would keep them for long."""
        vars(self).clear()
