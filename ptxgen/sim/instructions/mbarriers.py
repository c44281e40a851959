"""mbarriers: objects in shared memory that count arrivals and the bytes of asynchronous copies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.heap import WINDOW_STARTS
from ptxgen.sim.instructions.control import SCOPES
from ptxgen.sim.instructions.loads import take_space
from ptxgen.sim.machine import Machine
from ptxgen.sim.ordering import PLAIN
from ptxgen.sim.steps import Reader
from ptxgen.sim.syntax import Operand
from ptxgen.sim.threads import WARP, Threads

_BYTES = 8
_COUNT_LIMIT = 1 << 20


@dataclass
class MBarrierState:
    offset: int
    expected: int
    pending: int
    agent: int
    """The agent to which the copies that signal this mbarrier belong."""
    initializer: int
    """The agent that ran `mbarrier.init`."""
    initialized_at: int
    arrived_clock: Array
    """The merged clocks of all arrivals so far."""
    completed_clock: Array
    """The merged clocks of the arrivals in completed phases, which a successful wait acquires."""
    phase: int = 0
    pending_bytes: int = 0

    def signal(self, arrivals: int, nbytes: int) -> None:
        self.pending -= arrivals
        self.pending_bytes += nbytes
        if self.pending == 0 == self.pending_bytes:
            self.phase += 1
            self.pending = self.expected
            self.completed_clock = self.arrived_clock.copy()


class MBarriers:
    def __init__(self, m: Machine) -> None:
        self.m = m
        self._by_offset: dict[int, MBarrierState] = {}

    def initialize(self, ids: Array, addresses: Array, counts: Array) -> None:
        m, ordering, shared = self.m, self.m.ordering, self.m.memory.shared
        m.require(
            (counts > 0) & (counts < _COUNT_LIMIT), ids, "invalid", "a count must be from 1 to 2^20 - 1."
        )
        offsets, now = shared.offsets(ids, addresses, _BYTES, remote=False), m.tick()
        for thread, offset, count in zip(ids.tolist(), offsets.tolist(), counts.tolist(), strict=True):
            agent = ordering.mbarrier_agent(int(m.batch.rank[thread]), offset % shared.stride)
            clocks = ordering.blank(), ordering.blank()
            self._by_offset[offset] = MBarrierState(
                offset, count, count, agent, ordering.agent[thread], now, *clocks
            )

    def invalidate(self, ids: Array, addresses: Array) -> None:
        for barrier, _ in list(self.find(ids, addresses, remote=False)):
            del self._by_offset[barrier.offset]

    def find(self, ids: Array, addresses: Array, *, remote: bool) -> Iterator[tuple[MBarrierState, Array]]:
        """Each barrier that some of these threads name, with their positions in `ids`."""
        m = self.m
        offsets = m.memory.shared.offsets(ids, addresses, _BYTES, remote=remote)
        for offset in sorted(set(offsets.tolist())):
            positions = np.flatnonzero(offsets == offset)
            barrier = self._by_offset.get(offset)
            if barrier is None:
                problem = "no mbarrier.init has made an mbarrier here."
                raise m.memory.shared.finding("uninitialized", problem, ids[positions[0]], offset)
            self._require_visible(barrier, ids.take(positions))
            yield barrier, positions

    def _require_visible(self, barrier: MBarrierState, ids: Array) -> None:
        m, ordering = self.m, self.m.ordering
        late = ordering.clocks[:, PLAIN, barrier.initializer].take(ids // WARP) < barrier.initialized_at
        if (
            np.count_nonzero(late)
            and (late := late & (ordering.agent.take(ids) != barrier.initializer)).any()
        ):
            init = m.cite(m.history[barrier.initialized_at])
            problem = f"this is not ordered after the mbarrier.init at {init}. Put a barrier between them."
            m.report(m.memory.shared.finding("race", problem, ids[late.argmax()], barrier.offset))

    def signal(self, barrier: MBarrierState, ids: Array, arrivals: list[int], nbytes: list[int]) -> list[int]:
        """Count each thread's arrivals and expected bytes in order, and return the phase that each saw."""
        self.m.changes += 1
        phases = []
        for position, (count, size) in enumerate(zip(arrivals, nbytes, strict=True)):
            if count > barrier.pending or abs(barrier.pending_bytes + size) >= _COUNT_LIMIT:
                problem = (
                    f"this brings {count} arrivals and {size} bytes to an mbarrier whose phase still awaits "
                    f"{barrier.pending} arrivals and {barrier.pending_bytes} bytes."
                )
                raise self.m.memory.shared.finding("barrier", problem, ids[position], barrier.offset)
            phases.append(barrier.phase)
            barrier.signal(count, size)
        return phases

    def describe(self, ids: Array, addresses: Array) -> str:
        barrier, _ = next(self.find(ids, addresses, remote=False))
        name, byte = self.m.layout.shared_variable(barrier.offset % self.m.memory.shared.stride)
        return (
            f"The mbarrier at byte {byte} of {name} is in phase {barrier.phase}, which awaits "
            f"{barrier.pending} of {barrier.expected} arrivals and {barrier.pending_bytes} bytes."
        )


def _address(d: StepDecoder, operand: Operand) -> tuple[Reader, bool]:
    """A barrier's shared address, and whether it may be in another CTA."""
    d.ignore((*SCOPES, "release", "acquire", "relaxed"))
    d.need_all("b64")
    space = take_space(d)
    address = d.address(operand, space)
    if space == "generic":
        return lambda m, t: address(m, t) - WINDOW_STARTS["shared"], True
    return address, space == "cluster"


def _init(d: StepDecoder) -> None:
    location, count = d.operands(2)
    (address, _), counts = _address(d, location), d.numbers(count)
    d.emit(lambda m, t: m.unit(MBarriers).initialize(t.ids, address(m, t), counts(m, t)))


def _inval(d: StepDecoder) -> None:
    address, _ = _address(d, d.operands(1)[0])
    d.emit(lambda m, t: m.unit(MBarriers).invalidate(t.ids, address(m, t)))


def _arrive(d: StepDecoder) -> None:
    expects, drops = d.flag("expect_tx"), "arrive_drop" in d.opcode
    d.flag("noComplete")
    target, location, *rest = d.operands(2 + expects, 3)
    (address, remote), given = _address(d, location), d.numbers(rest[0]) if rest else None
    write = d.result(target, "b64")

    def run(m: Machine, t: Threads) -> None:
        barriers, states = m.unit(MBarriers), np.empty(t.count, np.uint64)
        numbers = given(m, t) if given else None
        for barrier, positions in barriers.find(t.ids, address(m, t), remote=remote):
            ids, ones = t.ids.take(positions), [1] * len(positions)
            mine = ones if numbers is None else numbers.take(positions).tolist()
            arrivals, nbytes = (ones, mine) if expects else (mine, [0] * len(positions))
            m.ordering.release(ids, barrier.arrived_clock)
            barrier.expected -= drops * sum(arrivals)
            states[positions] = barriers.signal(barrier, ids, arrivals, nbytes)
        write(m, t, states)

    d.emit(run)


def _transaction(sign: int) -> Callable[[StepDecoder], None]:
    def decode(d: StepDecoder) -> None:
        location, count = d.operands(2)
        (address, remote), nbytes = _address(d, location), d.numbers(count)

        def run(m: Machine, t: Threads) -> None:
            barriers, sizes = m.unit(MBarriers), sign * nbytes(m, t)
            for barrier, positions in barriers.find(t.ids, address(m, t), remote=remote):
                barriers.signal(barrier, t.ids[positions], [0] * len(positions), sizes[positions].tolist())

        d.emit(run)

    return decode


def _test(d: StepDecoder) -> None:
    """`test_wait` and `try_wait`. The latter may time out at any moment, so here neither blocks."""
    parity = d.flag("parity")
    target, location, token, *time_hint = d.operands(3, 3 + ("try_wait" in d.opcode))
    (address, _), tokens = _address(d, location), d.numbers(token, "u32" if parity else "u64")
    for operand in time_hint:
        d.source(operand, "u32")
    write = d.result(target, "pred")

    def run(m: Machine, t: Threads) -> None:
        done, awaited, addresses = np.empty(t.count, np.bool_), tokens(m, t), address(m, t)
        for barrier, positions in m.unit(MBarriers).find(t.ids, addresses, remote=False):
            mine = awaited.take(positions)
            done[positions] = passed = (mine & 1 != barrier.phase & 1) if parity else mine < barrier.phase
            if warps := set(t.warp.take(positions[passed]).tolist()):
                m.ordering.acquire(list(warps), barrier.completed_clock)
        write(m, t, done)
        if failed := t.where(~done):
            m.polling |= failed.bits
            m.last_failed_wait = (
                m.step,
                failed.ids[0],
                lambda: m.unit(MBarriers).describe(failed.ids[:1], addresses[~done][:1]),
            )

    d.emit(run)


def _arrive_after_copies(d: StepDecoder) -> None:
    counts = int(d.flag("noinc"))
    address, _ = _address(d, d.operands(1)[0])

    def run(m: Machine, t: Threads) -> None:
        barriers = m.unit(MBarriers)
        for barrier, positions in barriers.find(t.ids, address(m, t), remote=False):
            ids = t.ids.take(positions)
            # This releases the copies and what their threads had acquired, but not the threads' own stores.
            m.ordering.propagate(ids, barrier.arrived_clock)
            barrier.arrived_clock[PLAIN, m.ordering.copy_agent(ids)] = m.ordering.now
            barriers.signal(barrier, ids, [counts] * len(ids), [0] * len(ids))

    d.emit(run)


DECODERS = {
    "mbarrier.init": _init,
    "mbarrier.inval": _inval,
    "mbarrier.arrive": _arrive,
    "mbarrier.arrive_drop": _arrive,
    "mbarrier.expect_tx": _transaction(+1),
    "mbarrier.complete_tx": _transaction(-1),
    "mbarrier.test_wait": _test,
    "mbarrier.try_wait": _test,
    "cp.async.mbarrier.arrive": _arrive_after_copies,
}
