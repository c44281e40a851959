"""Asynchronous copies of ranges of bytes: `cp.async`, TMA's bulk copies, and `st.async`.

Each copy moves its data at once. What makes it asynchronous is that its accesses belong to an agent
of their own, which no thread's clock covers until the matching wait.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.context import Access
from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.instructions.loads import (
    ATOMIC_OPERATIONS,
    SPACES,
    combiner,
    gather,
    take_space,
    take_vector,
    without_hints,
)
from ptxgen.sim.instructions.mbarriers import MBarriers
from ptxgen.sim.layout import RANK_SHIFT
from ptxgen.sim.machine import Machine
from ptxgen.sim.ordering import PLAIN, CommitGroups
from ptxgen.sim.syntax import TYPE_BYTES
from ptxgen.sim.threads import Threads
from ptxgen.sim.values import RAW

CHUNK = 16
"""TMA moves aligned chunks of this many bytes."""
COMPLETE_TX = "mbarrier::complete_tx::bytes"

READ_GLOBAL = Access("global", reads=True)
WRITE_GLOBAL = Access("global", writes=True)
_UPDATE_GLOBAL = Access("global", reads=True, writes=True, strong=True)
_WRITE_SHARED = Access("shared", writes=True)
_TMA_READ = Access("shared", reads=True, async_proxy=True)
_TMA_WRITE = Access("cluster", writes=True, async_proxy=True)
_WRITE_CLUSTER = Access("cluster", writes=True)


def load_prefixes(m: Machine, ids: Array, addresses: Array, size: int, lengths: Array) -> Array:
    """A row of `size` bytes for each global address: the first `lengths` are read, and the rest are zero."""
    whole = lengths == size
    if whole.all():
        return m.memory.load(READ_GLOBAL, ids, addresses, size).view(np.uint8).reshape(-1, size)
    rows = np.zeros((len(ids), size), np.uint8)
    if whole.any():
        rows[whole] = (
            m.memory.load(READ_GLOBAL, ids[whole], addresses[whole], size).view(np.uint8).reshape(-1, size)
        )
    row, byte = np.nonzero(np.arange(size) < np.where(whole, 0, lengths)[:, None])
    if row.size:
        rows[row, byte] = m.memory.load(READ_GLOBAL, ids[row], addresses[row] + byte, 1)
        m.require(
            addresses[row] % size == 0, ids[row], "misaligned", f"the source must be a multiple of {size}."
        )
    return rows


def _copy(d: StepDecoder) -> None:
    sizes = (16,) if d.need(("ca", "cg")) == "cg" else (4, 8, 16)
    d.need(("shared", "shared::cta"))
    d.need_all("global")
    dst, src, count, *rest = without_hints(d, 3, 4)
    size = d.integer(count)
    if size not in sizes:
        d.malformed(f"{d.opcode} copies {' or '.join(map(str, sizes))} bytes.")
    target, source = d.address(dst, "shared"), d.address(src, "global")
    slot = d.slot(rest[0]) if rest else None
    skips = (
        d.source(rest[0], "pred") if slot is not None and d.registers.dtypes[slot] == RAW["pred"] else None
    )
    given = d.numbers(rest[0] if rest and not skips else count)

    def run(m: Machine, t: Threads) -> None:
        lengths = np.where(skips(m, t), 0, size) if skips else given(m, t)
        m.require(lengths <= size, t.ids, "invalid", f"the source size is more than the {size} bytes copied.")
        rows = load_prefixes(m, t.ids, source(m, t), size, lengths)
        m.memory.store(_WRITE_SHARED, t.ids, target(m, t), rows, m.ordering.copy_agent(t.ids))

    d.emit(run)


class _CopyGroups(CommitGroups):
    def __init__(self, m: Machine) -> None:
        super().__init__(m.batch.size)


class _BulkGroups(CommitGroups):
    def __init__(self, m: Machine) -> None:
        super().__init__(m.batch.size)
        self.m = m
        self.last_read = np.zeros(m.batch.size, np.int32)
        """The time at which each thread's latest bulk store read shared memory."""
        m.exit_checks.append(self._require_done)

    def _require_done(self, t: Threads) -> None:
        m = self.m
        unfinished = self.last_read[t.index] > m.ordering.copied[t.index]
        if unfinished.any():
            thread = t.ids[unfinished.argmax()]
            problem = (
                f"this thread exits while its copy at {m.cite(m.history[self.last_read[thread]])} may be "
                "reading shared memory. Commit it and wait with cp.async.bulk.wait_group.read."
            )
            m.report(m.finding("async", problem, thread))


def _groups(d: StepDecoder) -> None:
    kind = _BulkGroups if ".bulk." in d.opcode else _CopyGroups
    commits, waits = "wait_group" not in d.opcode, "commit_group" not in d.opcode
    if kind is _BulkGroups and waits:
        d.flag("read")
    pending = sum(map(d.integer, d.operands(0 if commits else 1)))

    def run(m: Machine, t: Threads) -> None:
        groups, copied = m.unit(kind), m.ordering.copied
        if commits:
            groups.commit(t, m.ordering.now)
        if waits:
            copied[t.index] = np.maximum(copied[t.index], groups.wait(t, pending))

    d.emit(run)


@dataclass(frozen=True)
class AsyncStore:
    """Vectors of one size on their way to shared memory, and the mbarriers that count their bytes."""

    ids: Array
    barriers: Array
    """The address of the mbarrier that each of the threads `ids` signals."""
    owners: Array
    """For each vector, the position in `ids` of the thread that sends it."""
    addresses: Array
    data: Array
    access: Access = _TMA_WRITE
    paired: bool = False
    """With `.cta_group::2`, the mbarrier may be in either CTA of the pair that gets the data."""

    def send(self, m: Machine, masks: Array | None = None) -> None:
        """Store the data. With `masks`, multicast it to the same offset in each CTA that a mask names."""
        if masks is None:
            self._write(m)
            return
        check_multicast(m, masks, self.ids)
        within = (1 << RANK_SHIFT) - 1
        for rank in range(m.batch.cluster_size):
            selected = np.flatnonzero(masks[self.owners] >> rank & 1)
            if selected.size:
                addresses = self.addresses[selected] & within | rank << RANK_SHIFT
                # In each pair it is the even or the odd CTA that is signalled, as the given address says.
                signalled = rank & ~1 | self.barriers >> RANK_SHIFT & 1 if self.paired else rank
                barriers = self.barriers & within | signalled << RANK_SHIFT
                data = self.data.reshape(len(self.owners), -1)[selected]
                dataclasses.replace(
                    self, barriers=barriers, owners=self.owners[selected], addresses=addresses, data=data
                )._write(m)

    def _write(self, m: Machine) -> None:
        barriers, senders = m.unit(MBarriers), self.ids.take(self.owners)
        if m.batch.cluster_size > 1:
            together = (self.addresses ^ self.barriers.take(self.owners)) >> RANK_SHIFT + self.paired == 0
            m.require(together, senders, "invalid", "the mbarrier must be in the CTA that gets the data.")
        agents = np.empty(len(self.ids), np.int64)
        signalled = list(barriers.find(self.ids, self.barriers, remote=True))
        for barrier, positions in signalled:
            agents[positions] = barrier.agent
        m.memory.store(self.access, senders, self.addresses, self.data, agents.take(self.owners))
        nbytes = np.bincount(self.owners, minlength=len(self.ids)) * (self.data.nbytes // len(senders))
        for barrier, positions in signalled:
            if total := int(nbytes.take(positions).sum()):
                m.ordering.propagate(self.ids.take(positions), barrier.arrived_clock)
                barrier.arrived_clock[PLAIN, barrier.agent] = m.ordering.now
                barriers.signal(barrier, self.ids.take(positions), [0], [-total])


def read_for_group(m: Machine, ids: Array, addresses: Array, size: int) -> Array:
    """TMA's read of shared memory for a store, which lasts until its bulk group is waited for."""
    data = m.memory.load(_TMA_READ, ids, addresses, size, m.ordering.copy_agent(ids))
    m.unit(_BulkGroups).last_read[ids] = m.ordering.now
    return data


def write_out(
    m: Machine, ids: Array, addresses: Array, data: Array, reduction: tuple[str, str] | None
) -> None:
    """Store vectors to global memory, or combine them with it by an atomic's operation and type."""
    if reduction is None:
        m.memory.store(WRITE_GLOBAL, ids, addresses, data)
        return
    operation, kind = reduction
    new = combiner(operation, kind, [data.view(RAW[kind]).reshape(len(ids), -1)], shared=False)
    m.memory.update(_UPDATE_GLOBAL, ids, addresses, data.nbytes // len(ids), new)


def _chunks(m: Machine, t: Threads, nbytes: Array) -> tuple[Array, Array]:
    """For each chunk of the threads' copies, its thread's position and its offset."""
    m.require(nbytes % CHUNK == 0, t.ids, "misaligned", f"a bulk copy's size must be a multiple of {CHUNK}.")
    m.require(
        nbytes <= m.memory.shared.stride, t.ids, "out-of-bounds", "this copies more than all shared memory."
    )
    counts = nbytes // CHUNK
    owners = np.arange(t.count).repeat(counts)
    return owners, (np.arange(len(owners)) - (counts.cumsum() - counts).take(owners)) * CHUNK


def _bulk(d: StepDecoder) -> None:
    to_space, from_space = SPACES[d.need(SPACES)], SPACES[d.need(SPACES)]
    if to_space == "global" and from_space == "shared":
        _bulk_store(d)
    elif (
        to_space in ("shared", "cluster") and from_space in ("global", "shared") and "reduce" not in d.opcode
    ):
        _bulk_load(d, from_space)
    else:
        d.unsupported("it has no such copy between these spaces")


def check_multicast(m: Machine, masks: Array, ids: Array) -> None:
    problem = "the multicast mask must name some CTAs of this cluster, and no others."
    m.require((masks > 0) & (masks < 1 << m.batch.cluster_size), ids, "invalid", problem)


def _bulk_load(d: StepDecoder, space: str) -> None:
    d.need_all(COMPLETE_TX)
    dst, src, size, signal, *mask = without_hints(d, 4 + d.flag("multicast::cluster"))
    target, source, nbytes = d.address(dst, "shared"), d.address(src, space), d.numbers(size)
    barrier, masks = d.address(signal, "shared"), d.numbers(mask[0], "u16") if mask else None

    def run(m: Machine, t: Threads) -> None:
        owners, offsets = _chunks(m, t, nbytes(m, t))
        if not owners.size:
            return
        ids, sources, barriers = t.ids.take(owners), source(m, t).take(owners) + offsets, barrier(m, t)
        if space == "global":
            data = m.memory.load(READ_GLOBAL, ids, sources, CHUNK)
        else:  # The read lasts until the destination's mbarrier has counted the bytes.
            agents = np.empty(t.count, np.int64)
            for found, positions in m.unit(MBarriers).find(t.ids, barriers, remote=True):
                agents[positions] = found.agent
            data = m.memory.load(_TMA_READ, ids, sources, CHUNK, agents.take(owners))
        store = AsyncStore(t.ids, barriers, owners, target(m, t).take(owners) + offsets, data)
        store.send(m, masks(m, t) if masks else None)

    d.emit(run)


def _bulk_store(d: StepDecoder) -> None:
    d.need_all("bulk_group")
    d.flag("noftz")
    reduction = (d.need(ATOMIC_OPERATIONS), d.need(TYPE_BYTES)) if "reduce" in d.opcode else None
    dst, src, size = without_hints(d, 3)
    target, source, nbytes = d.address(dst, "global"), d.address(src, "shared"), d.numbers(size)

    def run(m: Machine, t: Threads) -> None:
        owners, offsets = _chunks(m, t, nbytes(m, t))
        if owners.size:
            ids = t.ids.take(owners)
            data = read_for_group(m, ids, source(m, t).take(owners) + offsets, CHUNK)
            write_out(m, ids, target(m, t).take(owners) + offsets, data, reduction)

    d.emit(run)


def _bulk_prefetch(d: StepDecoder) -> None:
    d.ignore(("L2", "global"))
    location, size = without_hints(d, 2)
    address, nbytes = d.address(location, "global"), d.numbers(size)
    problem = f"a bulk prefetch's address and size must be multiples of {CHUNK}."
    d.emit(lambda m, t: m.require((address(m, t) | nbytes(m, t)) % CHUNK == 0, t.ids, "misaligned", problem))


def _store_async(d: StepDecoder) -> None:
    d.ignore(("weak", "cluster"))
    d.need_all(COMPLETE_TX)
    if take_space(d) != "cluster":
        d.unsupported("it needs .shared::cluster")
    (kind, count), (dst, src, signal) = take_vector(d), d.operands(3)
    target, barrier = d.address(dst, "cluster"), d.address(signal, "cluster")
    values = gather([d.source(operand, kind) for operand in d.vector(src, count)], kind)

    def run(m: Machine, t: Threads) -> None:
        owners = np.arange(t.count)
        AsyncStore(t.ids, barrier(m, t), owners, target(m, t), values(m, t), _WRITE_CLUSTER).send(m)

    d.emit(run)


DECODERS = {
    "cp.async": _copy,
    "cp.async.commit_group": _groups,
    "cp.async.wait_group": _groups,
    "cp.async.wait_all": _groups,
    "cp.async.bulk": _bulk,
    "cp.reduce.async.bulk": _bulk,
    "cp.async.bulk.commit_group": _groups,
    "cp.async.bulk.wait_group": _groups,
    "cp.async.bulk.prefetch": _bulk_prefetch,
    "st.async": _store_async,
}
