"""Instructions in the form that the scheduler runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from ptxgen.dtypes import Array
from ptxgen.sim.machine import Machine
from ptxgen.sim.source import Site
from ptxgen.sim.threads import Threads

Reader: TypeAlias = Callable[[Machine, Threads], Array]
"""Gives an operand's raw bits for each thread, or one element for all. The array must not be changed."""
Writer: TypeAlias = Callable[[Machine, Threads, Array], None]
Action: TypeAlias = Callable[[Machine, Threads], None]
Gate: TypeAlias = Callable[[Machine, Threads], Threads]
"""Given the threads that have reached a step, returns those that may run it now. The others wait there."""


@dataclass(frozen=True)
class ValueMove:
    """Marks a step that only moves values. An uninitialized source is no fault, but taints the results."""

    sources: tuple[int | None, ...]
    """The slots moved from, with None for a constant."""
    results: tuple[int, ...]
    written: Callable[[Machine, Threads, list[Array]], Array]
    """Given which threads have written each source, returns those for which the results count as written."""

    @staticmethod
    def untracked(sources: Iterable[int | None]) -> ValueMove:
        """A move to a destination that is not tracked, such as a function's parameter."""
        return ValueMove(tuple(sources), (), lambda m, t, each: each[0])


@dataclass(slots=True, eq=False)
class DecodedStep(Site):
    """An instruction, or one phase of an instruction that waits in the middle."""

    run: Action | None = None
    guard: Reader | None = None
    gate: Gate | None = None
    targets: tuple[int, ...] = ()
    """The steps that a branch may jump to."""
    choice: Reader | None = None
    """Gives each thread's index into `targets`, if there are several."""
    returns: bool = False
    """Whether it is a function's `ret`. Its targets are then call sites, and it jumps to their last steps."""
    exits: bool = False
    polls: bool = False
    """Whether it reads memory that another CTA may change, as a spin loop does."""
    counted: bool = True
    """Whether the profile counts it. Only the first step of an instruction is counted."""
    guard_slot: int | None = None
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    move: ValueMove | None = None
    accumulators: tuple[int, ...] = ()
    """Slots that a `wgmma` goes on changing until its wait."""
    scale_d: Reader | None = None
    """A `wgmma`'s scale-d predicate. Where it is false, the accumulators' old values are not read."""
    a_fragment: tuple[int, ...] = ()
    """The slots of an A operand in registers, which a `wgmma` goes on reading until its wait."""

    def precede(self, check: Action) -> None:
        run = self.run

        def checked(m: Machine, t: Threads) -> None:
            check(m, t)
            if run:
                run(m, t)

        self.run = checked
