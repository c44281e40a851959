"""Loads and stores in every state space, checked. Each call serves many threads, given by their ids."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.context import Access, Context
from ptxgen.sim.findings import Finding, Kind
from ptxgen.sim.heap import (
    LOCAL_WINDOW,
    PARAMETER_WINDOW,
    SHARED_WINDOW,
    WINDOW_BITS,
    HeapBuffer,
    fresh_bytes,
)
from ptxgen.sim.layout import RANK_SHIFT, round_up
from ptxgen.sim.ordering import PLAIN
from ptxgen.sim.races import ShadowMemory

_WINDOW_MASK = (1 << WINDOW_BITS) - 1
_UNITS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16", 32: "V32"}


@dataclass(frozen=True, slots=True)
class _Resolved:
    """The accesses of one instruction that fall in one array. `pick` selects them among all its accesses."""

    pick: slice | Array
    data: Array
    offsets: Array

    def units(self, size: int) -> tuple[Array, Array]:
        """The array as elements of `size` bytes, and the index of each access in it."""
        return self.data.view(_UNITS[size]), self.offsets >> (size.bit_length() - 1)


def _extent(values: Array) -> tuple[int, int]:
    return int(values[values.argmin()]), int(values[values.argmax()])


class SharedMemory:
    """The shared memory of all CTAs of a batch in one array, so an *offset* into it also tells the CTA."""

    def __init__(self, m: Context) -> None:
        self.m = m
        layout, dynamic_bytes = m.layout, m.batch.launch.shared_bytes
        sizes = [*(variable.nbytes for variable in layout.static), dynamic_bytes]
        self.starts = layout.shared_starts
        self.ends = [0, *(start + size for start, size in zip(self.starts, sizes, strict=True))]
        """Where each variable ends, after a leading 0 for the addresses below the first variable."""
        self.stride = round_up(self.ends[-1], 128)
        self.data = fresh_bytes(self.stride * m.batch.ctas)
        self.base = m.batch.cta * self.stride
        self.shadow = ShadowMemory(m, len(self.data), self.finding)

    def finding(self, kind: Kind, problem: str, thread: int, offset: int) -> Finding:
        name, byte = self.m.layout.shared_variable(offset % self.stride)
        return self.m.finding(kind, f"{problem} (At byte {byte} of {name}.)", thread, name)

    def offsets(self, ids: Array, addresses: Array, size: int, *, remote: bool) -> Array:
        """Check that shared addresses are aligned and within a variable, and return their offsets."""
        m, base = self.m, self.base.take(ids)
        if m.batch.cluster_size > 1:
            ranks, own = addresses >> RANK_SHIFT, m.batch.rank.take(ids)
            allowed = (ranks >= 0) & (ranks < m.batch.cluster_size) if remote else ranks == own
            if not allowed.all():
                at = allowed.argmin()
                where = "outside the cluster" if remote else "not in this CTA, as .shared::cta needs"
                raise m.finding(
                    "out-of-bounds", f"the shared address {addresses[at]:#x} is {where}.", ids[at]
                )
            addresses = addresses - (ranks << RANK_SHIFT)
            base += (ranks - own) * self.stride
            if remote:
                self._require_running(ids, base // self.stride)
        low, high = _extent(addresses)
        if high + size > self.ends[bisect.bisect_right(self.starts, low)]:
            self._require_inside(ids, addresses, size)
        if size > 1 and np.bitwise_or.reduce(addresses) & (size - 1):
            at = (addresses % size).argmax()
            problem = f"this needs a shared address that is a multiple of {size}."
            raise self.finding("misaligned", problem, ids[at], int(addresses[at]))
        return np.asarray(base + addresses)

    def _require_inside(self, ids: Array, addresses: Array, size: int) -> None:
        outside = addresses > np.take(self.ends, np.searchsorted(self.starts, addresses, "right")) - size
        outside |= addresses < 0
        if outside.any():
            at = outside.argmax()
            name, byte = self.m.layout.shared_variable(int(addresses[at]))
            index = self.starts.index(int(addresses[at]) - byte)
            nbytes = self.ends[index + 1] - self.starts[index]
            problem = (
                f"this touches {size} bytes at byte {byte} of {name}, which has {nbytes} of shared memory."
            )
            raise self.m.finding("out-of-bounds", problem, ids[at], name)

    def _require_running(self, ids: Array, ctas: Array) -> None:
        running = np.zeros(self.m.batch.ctas, np.bool_)
        running[self.m.live.ctas] = True
        if not running[ctas].all():
            problem = "this touches the shared memory of a CTA that has exited. End with a cluster barrier."
            raise self.m.finding("out-of-bounds", problem, ids[running[ctas].argmin()])

    def locate(self, ids: Array, addresses: Array, size: int, access: Access, agents: Array | None) -> Array:
        m = self.m
        offsets = self.offsets(ids, addresses, size, remote=access.space != "shared")
        self.shadow.check(ids, offsets, size, access, agents)
        if m.profile and not access.async_proxy:
            m.profile.count_shared(m.step, ids, offsets, size)
        return offsets


class MemorySystem:
    def __init__(self, m: Context) -> None:
        self.m = m
        self.buffers = m.environment.heap.buffers
        self.parameters = m.environment.parameters
        self.shared = SharedMemory(m)
        self._frame_bytes = round_up(m.layout.local_bytes, 32)
        self._local = fresh_bytes(self._frame_bytes * m.batch.size)
        self.frames = self._local.reshape(m.batch.size, self._frame_bytes)
        """A row of local memory for each thread, for unchecked access."""
        self._early = m.batch.launch.dependent
        """Whether this is a PDL launch in which some warp has not yet passed `griddepcontrol.wait`."""

    def load(
        self, access: Access, ids: Array, addresses: Array, size: int, agents: Array | None = None
    ) -> Array:
        """An opaque element of `size` bytes for each address. Asynchronous accesses name their `agents`."""
        values = np.empty(len(ids), _UNITS[size])
        for resolved in self._resolve(access, ids, addresses, size, agents):
            units, index = resolved.units(size)
            if isinstance(resolved.pick, slice):
                return units.take(index)
            values[resolved.pick] = units.take(index)
        return values

    def store(
        self, access: Access, ids: Array, addresses: Array, data: Array, agents: Array | None = None
    ) -> None:
        """`data` is contiguous, with an equal share of its bytes for each address."""
        size = data.nbytes // len(ids)
        values = data.reshape(-1).view(_UNITS[size])
        self.m.changes += 1
        for resolved in self._resolve(access, ids, addresses, size, agents):
            units, index = resolved.units(size)
            mine = values[resolved.pick]
            units.put(index, mine)
            # Lanes that store the same value to one address are harmless, so only unequal values are a race.
            if resolved.data is self.shared.data and not access.strong:
                kept = units.take(index)
                if kept.tobytes() != mine.tobytes():
                    at = (kept != mine).argmax()
                    problem = "several threads write different values to the same shared memory here."
                    self.m.report(
                        self.shared.finding(
                            "race", problem, ids[resolved.pick][at], int(resolved.offsets[at])
                        )
                    )

    def update(
        self, access: Access, ids: Array, addresses: Array, size: int, new: Callable[[Array, Array], Array]
    ) -> Array:
        """Atomically replace each element by `new(old, positions in ids)`, and return the old ones."""
        olds = np.empty(len(ids), _UNITS[size])
        for resolved in self._resolve(access, ids, addresses, size, None):
            units, index = resolved.units(size)
            positions = np.arange(len(ids))[resolved.pick]
            for iteration in _serialize(index):
                old = olds[positions[iteration]] = units.take(index[iteration])
                units[index[iteration]] = result = new(old, positions[iteration])
                self.m.changes += old.tobytes() != result.tobytes()
        return olds

    def _resolve(
        self, access: Access, ids: Array, addresses: Array, size: int, agents: Array | None
    ) -> Iterator[_Resolved]:
        everything = slice(None)
        if access.space in ("shared", "cluster"):
            yield _Resolved(
                everything, self.shared.data, self.shared.locate(ids, addresses, size, access, agents)
            )
        elif access.space == "local":
            yield _Resolved(everything, self._local, self._locate_local(ids, addresses, size))
        else:
            low, high = _extent(addresses)
            if low >> WINDOW_BITS == high >> WINDOW_BITS:
                yield _Resolved(everything, *self._locate(access, ids, addresses, size, low, high))
                return
            windows = addresses >> WINDOW_BITS
            for window in np.unique(windows):
                pick = np.flatnonzero(windows == window)
                some = addresses[pick]
                yield _Resolved(pick, *self._locate(access, ids[pick], some, size, *_extent(some)))

    def _locate(
        self, access: Access, ids: Array, addresses: Array, size: int, low: int, high: int
    ) -> tuple[Array, Array]:
        """The array and the offsets in it for generic or global addresses within one window."""
        m, window = self.m, low >> WINDOW_BITS
        if access.space == "generic" and window == SHARED_WINDOW:
            return self.shared.data, self.shared.locate(ids, addresses & _WINDOW_MASK, size, access, None)
        if access.space == "generic" and window == LOCAL_WINDOW:
            return self._local, self._locate_local(ids, addresses & _WINDOW_MASK, size)
        buffer = self.parameters if window == PARAMETER_WINDOW else self.buffers.get(window)
        if buffer is None:
            raise m.finding("out-of-bounds", f"no buffer is near the address {addresses[0]:#x}.", ids[0])
        offsets = addresses - buffer.address
        if low < buffer.address or high + size > buffer.address + buffer.nbytes:
            at = ((offsets < 0) | (offsets + size > buffer.nbytes)).argmax()
            problem = (
                f"this {access.noun}s {size} bytes at byte {offsets[at]} of {buffer.label}, "
                f"which has {buffer.nbytes}."
            )
            raise m.finding("out-of-bounds", problem, ids[at], buffer.label)
        self._require_aligned(ids, offsets, size, buffer.label)
        if access.writes and not buffer.writable:
            raise m.finding("invalid", f"{buffer.label} is read-only.", ids[0], buffer.label)
        if self._early:
            self._require_grid_wait(ids, access, buffer, offsets, size)
        m.environment.chain.note(buffer, access.writes)
        if access.writes and buffer.constant:
            m.environment.chain.record(buffer, offsets, size)
        if m.profile and buffer.writable:
            m.profile.count_global(m.step, ids, offsets, size)
        return buffer.data, offsets

    def _locate_local(self, ids: Array, addresses: Array, size: int) -> Array:
        nbytes = self.m.layout.local_bytes
        outside = (addresses < 0) | (addresses > nbytes - size)
        if outside.any():
            at = outside.argmax()
            problem = (
                f"this touches {size} bytes at byte {addresses[at]} of local memory, which has {nbytes}."
            )
            raise self.m.finding("out-of-bounds", problem, ids[at], "local memory")
        self._require_aligned(ids, addresses, size, "local memory")
        return np.asarray(ids * self._frame_bytes + addresses)

    def _require_aligned(self, ids: Array, offsets: Array, size: int, label: str) -> None:
        if size > 1 and np.bitwise_or.reduce(offsets) & (size - 1):
            at = (offsets % size != 0).argmax()
            problem = f"this touches {size} bytes at byte {offsets[at]} of {label}, not a multiple of {size}."
            raise self.m.finding("misaligned", problem, ids[at], label)

    def _require_grid_wait(
        self, ids: Array, access: Access, buffer: HeapBuffer, offsets: Array, size: int
    ) -> None:
        m, ordering = self.m, self.m.ordering
        if access.writes or not (buffer.constant or buffer.address in m.environment.chain.settled):
            waited = ordering.waited_for_grids(ids)
            if not waited.all():
                problem = (
                    f"this {access.noun}s {buffer.label} before griddepcontrol.wait, while any earlier "
                    "kernel of the stream, not only the last, may still be running. Only a buffer declared "
                    "constant, which none of them writes, may be read that early."
                )
                m.report(m.finding("grid-dependency", problem, ids[waited.argmin()], buffer.label))
            self._early = not ordering.clocks[:, PLAIN, ordering.earlier_grids].all()
            return
        for entry, overlaps in m.environment.chain.writers(buffer, offsets, size).items():
            early = overlaps & ~ordering.waited_for_grids(ids)
            if early.any():
                at = early.argmax()
                problem = (
                    f"this reads byte {offsets[at]} of {buffer.label} before griddepcontrol.wait, but an "
                    f"earlier launch of {entry} wrote it and may still be running: no kernel since then has "
                    "waited before it let the next one start."
                )
                m.report(m.finding("grid-dependency", problem, ids[at], buffer.label))


def _serialize(index: Array) -> list[Array]:
    """Split the positions of atomics into iterations, in each of which no address occurs twice."""
    order = np.argsort(index, kind="stable")
    ordered = index[order]
    iteration = np.arange(len(index)) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(iteration, kind="stable")], np.cumsum(np.bincount(iteration))[:-1])
