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
"""Of the threads that stand at a step, gives those that may take it now. The others wait there."""


@dataclass(frozen=True)
class Carry:
    """How a step that only moves values passes on the fact that nothing wrote them."""

    sources: tuple[int | None, ...]
    """The slots moved from, with None for a constant."""
    results: tuple[int, ...]
    written: Callable[[Machine, Threads, list[Array]], Array]
    """From whether each source was written, to whether the results are."""

    @staticmethod
    def dropping(sources: Iterable[int | None]) -> Carry:
        """For a step that moves values to where they are not tracked."""
        return Carry(tuple(sources), (), lambda m, t, each: each[0])


@dataclass(slots=True, eq=False)
class Step(Site):
    """An instruction, or one phase of an instruction that waits in the middle."""

    run: Action | None = None
    guard: Reader | None = None
    gate: Gate | None = None
    targets: tuple[int, ...] = ()
    """Where a branch may go."""
    choice: Reader | None = None
    """Picks among several targets."""
    returns: bool = False
    """The targets are calls, and the threads go on at the last step of theirs."""
    exits: bool = False
    polls: bool = False
    """Reads what another block may change."""
    counted: bool = True
    """False for an instruction's later phases."""
    guard_slot: int | None = None
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    carry: Carry | None = None
    accumulators: tuple[int, ...] = ()
    """Slots that a `wgmma` goes on changing until its wait."""
    ignored_unless: Reader | None = None
    """The predicate without which the accumulators' old values are not used."""
    borrowed: tuple[int, ...] = ()
    """Slots that a `wgmma` goes on reading until its wait."""

    def precede(self, check: Action) -> None:
        run = self.run

        def checked(m: Machine, t: Threads) -> None:
            check(m, t)
            if run:
                run(m, t)

        self.run = checked
