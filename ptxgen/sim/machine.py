"""The state of a batch of running CTAs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.context import Context, Environment
from ptxgen.sim.layout import EntryLayout
from ptxgen.sim.memory import MemorySystem
from ptxgen.sim.ordering import Ordering
from ptxgen.sim.source import Site, SourceText
from ptxgen.sim.threads import Batch, Threads
from ptxgen.sim.values import Registers

_State = TypeVar("_State", covariant=True)


class Unit(Protocol[_State]):
    """A class that holds the state of one family of instructions, such as the mbarriers."""

    def __call__(self, m: Machine, /) -> _State: ...


@dataclass(frozen=True)
class EntryResources:
    """What an entry needs from the machine that runs it."""

    source: SourceText
    attributes: dict[str, tuple[int, ...]]
    layout: EntryLayout
    registers: Registers
    tracked: set[int]
    """The slots of the registers that may be read before they are written."""
    opcodes: set[str]

    def uses(self, *prefixes: str) -> bool:
        return any(opcode.startswith(prefixes) for opcode in self.opcodes)


class Machine(Context):
    def __init__(self, environment: Environment, resources: EntryResources, batch: Batch) -> None:
        ordering = Ordering(
            batch,
            copies=resources.uses("cp."),
            async_proxy=resources.uses("cp.async.bulk", "cp.reduce", "wgmma", "st.async", "tcgen05"),
            tensor_memory=resources.uses("tcgen05"),
        )
        super().__init__(environment, resources.source, resources.layout, batch, ordering)
        self.resources = resources
        self.registers = resources.registers.allocate(batch.size)
        self.written: dict[int, Array] = {slot: np.zeros(batch.size, np.bool_) for slot in resources.tracked}
        """For each tracked register, which threads have written it."""
        self.polling = 0
        """A bit for each thread that may be spinning, and so should let others run."""
        self.last_failed_wait: tuple[Site, int, Callable[[], str]] | None = None
        """The last failed wait on an mbarrier: its step, its thread, and how to describe the mbarrier."""
        self.exit_checks: list[Callable[[Threads], None]] = []
        self.memory = MemorySystem(self)
        self._units: dict[object, Any] = {}

    def unit(self, kind: Unit[_State]) -> _State:
        """This machine's instance of a unit, made on first use."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        found: _State = self._units[kind]
        return found

    def close(self) -> None:
        """Free the big arrays now. Reference cycles would keep them until the garbage collector runs."""
        vars(self).clear()
