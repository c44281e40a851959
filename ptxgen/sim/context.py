"""What every check needs: the live threads, the current instruction, and the logical time."""

from dataclasses import dataclass

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.findings import Finding, Kind
from ptxgen.sim.heap import Heap, HeapBuffer
from ptxgen.sim.layout import EntryLayout
from ptxgen.sim.ordering import Ordering
from ptxgen.sim.pdl import GridChain
from ptxgen.sim.profile import Profile
from ptxgen.sim.source import Site, SourceText
from ptxgen.sim.threads import Batch, Threads


@dataclass(frozen=True)
class Access:
    space: str
    """"global", "shared", "cluster" (distributed shared memory), "local" or "generic"."""
    reads: bool = False
    writes: bool = False
    strong: bool = False
    """Whether it is atomic, volatile or has a memory order. Two strong accesses do not race."""
    async_proxy: bool = False
    """Whether TMA or an MMA makes it. Only a proxy fence orders those after the generic proxy's accesses."""

    @property
    def noun(self) -> str:
        return "write" if self.writes else "read"


@dataclass(frozen=True)
class Environment:
    """What all batches of one launch share."""

    heap: Heap
    parameters: HeapBuffer
    grid_barrier: int
    """The address of the driver's workspace for `grid.sync()`, or 0 unless the launch is cooperative."""
    chain: GridChain
    sm_count: int
    ignored: frozenset[str]
    profile: Profile | None


class Context:
    """The part of a `Machine` that the memory system uses."""

    def __init__(
        self,
        environment: Environment,
        source: SourceText,
        layout: EntryLayout,
        batch: Batch,
        ordering: Ordering,
    ) -> None:
        self.environment = environment
        self.profile = environment.profile
        self.source = source
        self.layout = layout
        self.batch = batch
        self.ordering = ordering
        self.live: Threads = batch.all
        self.step = Site("", 1)
        self.history = [self.step]
        """The step that ran at each time."""
        self.changes = 0
        """Counts the events that could unblock a thread, such as stores and arrivals, to detect deadlocks."""

    def tick(self) -> int:
        """Advance the logical time for an access by the current step, and return it."""
        self.ordering.now = len(self.history)
        self.history.append(self.step)
        return self.ordering.now

    def cite(self, step: Site) -> str:
        origin = self.source.origins.get(step.line)
        return f"PTX line {step.line}" + (f" ({origin})" if origin else "")

    def finding(self, kind: Kind, problem: str, thread: int, buffer: str | None = None) -> Finding:
        """A fault of the current step in the thread with this id."""
        finding = Finding(kind, problem, self.step.line)
        finding.block, finding.thread = self.batch.coordinates(thread)
        finding.buffer = buffer
        return self.source.annotate(finding)

    def report(self, finding: Finding) -> None:
        """Raise a finding, unless its kind is turned off."""
        if finding.kind not in self.environment.ignored:
            raise finding

    def require(self, holds: Array, ids: Array, kind: Kind, problem: str) -> None:
        """Raise a finding in the first of these threads for which a condition is false."""
        if np.count_nonzero(holds) < holds.size:
            self.report(self.finding(kind, problem, ids[np.argmin(holds)]))
