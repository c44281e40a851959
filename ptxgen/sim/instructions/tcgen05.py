"""The `tcgen05` instructions other than the MMA: allocating tensor memory, moving its data, and waiting."""

from collections.abc import Callable, Iterator

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.context import Access
from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.heap import WINDOW_STARTS
from ptxgen.sim.instructions import convergence
from ptxgen.sim.instructions.copies import check_multicast
from ptxgen.sim.instructions.descriptors import chunk_addresses
from ptxgen.sim.instructions.loads import gather, take_space
from ptxgen.sim.instructions.mbarriers import MBarriers
from ptxgen.sim.layout import RANK_SHIFT
from ptxgen.sim.machine import Machine
from ptxgen.sim.steps import Reader
from ptxgen.sim.syntax import Operand
from ptxgen.sim.tensor_memory import COPY, LANE_SHIFT, LANES, Issue, Queue, TensorMemory
from ptxgen.sim.threads import WARP, Threads

_GROUPS = {"cta_group::1": 1, "cta_group::2": 2}
_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}
_FIXED_BITS, _FIXED_VALUE = 0x7 << 46 | 0xFF << 53, 1 << 46
_READ = Access("cluster", reads=True, async_proxy=True)

_SHAPES: dict[str, tuple[int, Callable[[Array, Array], tuple[Array, Array]]]] = {
    "32x32b": (1, lambda t, r: (t, r)),
    "16x32bx2": (1, lambda t, r: (t % 16, r)),
    "16x64b": (1, lambda t, r: (t // 4 + t % 2 * 8, t // 2 % 2 + r * 2)),
    "16x128b": (2, lambda t, r: (t // 4 + r % 2 * 8, t % 4 + r // 2 * 4)),
    "16x256b": (4, lambda t, r: (t // 4 + r // 2 % 2 * 8, t % 4 * 2 + r % 2 + r // 4 * 8)),
}
"""For each shape of a load or a store: how many registers `.x1` moves, and a function that gives the lane
and the column of tensor memory that register `r` of thread `t` stands for."""
_COPIES = {"128x256b": (128, 2), "128x128b": (128, 1), "32x128b": (32, 1)}
"""For each shape of `tcgen05.cp`: how many rows it copies, and how many 16-byte chunks a row has."""


def take_group(d: StepDecoder) -> int:
    """How many CTAs the instruction serves."""
    group = d.need(_GROUPS)
    (other,) = _GROUPS.keys() - {group}
    if any(each.opcode.startswith("tcgen05") and other in each.opcode for _, each in d.graph.instructions):
        d.malformed("all tcgen05 instructions of a kernel must have the same .cta_group.")
    return _GROUPS[group]


def ctas_of(m: Machine, thread: int, group: int) -> list[int]:
    """The thread's CTA, or the even and the odd CTA of its pair."""
    if m.batch.cluster_size % group:
        raise m.finding("invalid", ".cta_group::2 needs a cluster of an even number of CTAs.", thread)
    first = int(m.batch.cta[thread]) // group * group
    return list(range(first, first + group))


def read_chunks(
    m: Machine,
    issue: Issue,
    cta: int,
    descriptor: int,
    shape: tuple[int, int],
    transposed: bool,
    size: int = 16,
) -> Array:
    """The first `size` bytes of each chunk of a matrix in a CTA's shared memory, a line to each row."""
    mode = descriptor >> 61
    if mode == 1 or descriptor >> 52 & 1:
        problem = "the simulator has neither the swizzle of 32-byte atoms nor absolute leading addresses."
        raise m.finding("unsupported", problem, issue.thread)
    if mode not in _SWIZZLES or descriptor & _FIXED_BITS != _FIXED_VALUE:
        problem = (
            f"{descriptor:#018x} is no matrix descriptor of tcgen05, which has 1 in the bits 46 to 48, "
            "0 in 53 to 60, and a swizzle of 0, 1, 2, 4 or 6 above them."
        )
        raise m.finding("invalid", problem, issue.thread)
    addresses = chunk_addresses(descriptor, _SWIZZLES[mode], *shape, transposed).ravel()
    addresses = addresses + (cta % m.batch.cluster_size << RANK_SHIFT)
    ids, agents = np.full(len(addresses), issue.thread), np.full(len(addresses), issue.agent)
    return m.memory.load(_READ, ids, addresses, size, agents).view(np.uint8).reshape(shape[0], -1)


def _by_warp(m: Machine, t: Threads, *operands: Reader) -> Iterator[tuple[int, ...]]:
    """Each warp's first thread and its operands, on which all its lanes must agree."""
    columns = [read(m, t).reshape(-1, WARP) for read in operands]
    for values in columns:
        problem = "all lanes of a warp must give the same address and count."
        m.require((values == values[:, :1]).ravel(), t.ids, "invalid", problem)
    return zip(t.ids[::WARP].tolist(), *(values[:, 0].tolist() for values in columns), strict=True)


def _shared_address(d: StepDecoder, operand: Operand) -> Reader:
    space = take_space(d)
    address = d.address(operand, space)
    return (lambda m, t: address(m, t) - WINDOW_STARTS["shared"]) if space == "generic" else address


class _Pairs:
    """How many collective instructions a warp of each CTA has reached."""

    def __init__(self, m: Machine) -> None:
        self.reached = np.zeros(m.batch.ctas, np.int64)


def _collective(d: StepDecoder) -> int:
    """Emit the wait for a warp of the peer CTA, if the instruction is a pair's, and give the `.cta_group`."""
    d.need_all("sync", "aligned")
    group = take_group(d)

    def arrive(m: Machine, t: Threads) -> None:
        ctas_of(m, t.ids[0], group)
        m.unit(_Pairs).reached[t.ctas] += 1
        m.changes += 1

    def met(m: Machine, t: Threads) -> Threads:
        reached, ctas = m.unit(_Pairs).reached, m.batch.cta[t.index]
        return t.where(reached[ctas ^ 1] >= reached[ctas])

    if group == 2:
        d.emit(arrive, gate=convergence.all_lanes)
        d.emit(gate=met)
    return group


def _alloc(d: StepDecoder) -> None:
    _collective(d)
    d.need_all("b32")
    location, columns = d.operands(2)
    address, count = _shared_address(d, location), d.numbers(columns)

    def has_room(m: Machine, t: Threads) -> Threads:
        t, memory = convergence.all_lanes(m, t), m.unit(TensorMemory)
        found = [memory.free_column(*each) is not None for each in _by_warp(m, t, count)] if t else []
        return t.where(np.repeat(found, WARP))

    def run(m: Machine, t: Threads) -> None:
        firsts = np.array([m.unit(TensorMemory).allocate(*each) for each in _by_warp(m, t, count)], np.uint32)
        m.memory.store(Access("shared", writes=True), t.ids[::WARP], address(m, t)[::WARP], firsts)
        m.ordering.sync_warps(t)

    d.emit(run, gate=has_room)


def _dealloc(d: StepDecoder) -> None:
    group = _collective(d)
    d.need_all("b32")
    address, count = map(d.numbers, d.operands(2))

    def run(m: Machine, t: Threads) -> None:
        for thread, first, columns in _by_warp(m, t, address, count):
            m.unit(TensorMemory).free(thread, first, columns, ctas_of(m, thread, group))

    d.emit(run, gate=convergence.all_lanes)


def _relinquish(d: StepDecoder) -> None:
    take_group(d)

    def run(m: Machine, t: Threads) -> None:
        for (thread,) in _by_warp(m, t):
            m.unit(TensorMemory).relinquish(thread)

    convergence.emit_aligned(d, run)


class _Transfer:
    """The operands of a load or a store, and the cells that a warp's registers stand for."""

    def __init__(self, d: StepDecoder, queue: Queue) -> None:
        d.need_all("sync", "aligned", "b32")
        is_load, shape = queue == Queue.LOADS, d.need(_SHAPES)
        each, cell_of = _SHAPES[shape]
        count = each * int(d.need([f"x{1 << i}" for i in range(8) if each << i <= 128])[1:])
        self.queue, self.halves = queue, d.flag("pack::16b" if is_load else "unpack::16b")
        """With `halves`, a register holds the low 16 bits of two neighbouring cells."""
        operands = d.operands(2 + (shape == "16x32bx2"))
        registers, location, *split = operands if is_load else (operands[-1], *operands[:-1])
        self.registers, self._address = d.vector(registers, count), d.address(location, "shared")
        thread, register, half = np.ogrid[:WARP, :count, : 1 + self.halves]
        self._lanes, columns = cell_of(thread, register)
        self._columns = columns * (1 + self.halves) + half + thread // 16 * sum(map(d.integer, split))

    def accesses(self, m: Machine, t: Threads) -> Iterator[tuple[Issue, int, Array]]:
        """For each warp: its CTA, and its cells as [lanes, registers, halves]."""
        memory, height = m.unit(TensorMemory), int(self._lanes.max()) + 1
        for thread, address in _by_warp(m, t, self._address):
            cta, first, lane = m.batch.cta[thread], m.batch.thread[thread] % LANES, address >> LANE_SHIFT
            if not first <= lane <= first + WARP - height:
                problem = (
                    f"this touches the lanes {lane} to {lane + height - 1} of tensor memory, and "
                    f"warp {first // WARP} of a warpgroup reaches only {first} to {first + WARP - 1}."
                )
                raise m.finding("out-of-bounds", problem, thread)
            cells = memory.cells(thread, cta, address, self._lanes, self._columns)
            yield memory.issue(thread, self.queue), cta, cells


def _load(d: StepDecoder) -> None:
    """The ISA lets the registers be used at once. Only the cells are in use until the wait."""
    fragment = _Transfer(d, Queue.LOADS)
    results = [d.result(each, "b32") for each in fragment.registers]

    def run(m: Machine, t: Threads) -> None:
        cells = np.concatenate([m.unit(TensorMemory).read(*each) for each in fragment.accesses(m, t)])
        words = cells.astype(np.uint16, order="C").view(np.uint32) if fragment.halves else cells
        for register, write in enumerate(results):
            write(m, t, words[:, register, 0])

    d.emit(run, gate=convergence.all_lanes)


def _store(d: StepDecoder) -> None:
    fragment = _Transfer(d, Queue.STORES)
    sources = gather([d.source(each, "b32") for each in fragment.registers], "b32")

    def run(m: Machine, t: Threads) -> None:
        words = sources(m, t).view(np.uint16 if fragment.halves else np.uint32).reshape(len(t.warps), -1)
        for (issue, cta, cells), own in zip(fragment.accesses(m, t), words, strict=True):
            m.unit(TensorMemory).write(issue, cta, cells, own.reshape(cells.shape))

    d.emit(run, gate=convergence.all_lanes)


def _copy(d: StepDecoder) -> None:
    if take_group(d) == 2:
        d.unsupported("it has no copy for a pair of CTAs")
    rows, chunks = _COPIES[d.need(_COPIES)]
    if rows < LANES:
        d.need_all("warpx4")
    target, source = d.operands(2)
    address, descriptor = d.address(target, "shared"), d.numbers(source, "u64")
    lanes, columns = np.ogrid[:LANES, : 4 * chunks]

    def run(m: Machine, t: Threads) -> None:
        memory, descriptors = m.unit(TensorMemory), descriptor(m, t).view(np.uint64)
        for thread, to, matrix in zip(
            *(each.tolist() for each in (t.ids, address(m, t), descriptors)), strict=True
        ):
            issue, cta = memory.issue(thread, Queue.TENSOR_CORES, COPY), m.batch.cta[thread]
            words = read_chunks(m, issue, cta, matrix, (rows, chunks), transposed=False).view(np.uint32)
            memory.write(issue, cta, memory.cells(thread, cta, to, lanes, columns), words[lanes[:, 0] % rows])

    d.emit(run)


def _commit(d: StepDecoder) -> None:
    take_group(d)
    d.need_all("mbarrier::arrive::one", "b64")
    location, *rest = d.operands(1 + d.flag("multicast::cluster"))
    address, masks = _shared_address(d, location), d.numbers(rest[0], "u16") if rest else None

    def run(m: Machine, t: Threads) -> None:
        barriers, ids, addresses = m.unit(MBarriers), t.ids, address(m, t)
        if masks:
            check_multicast(m, masks(m, t), ids)
            owners, ranks = np.nonzero(masks(m, t)[:, None] >> np.arange(m.batch.cluster_size) & 1)
            ids, addresses = ids[owners], addresses[owners] % (1 << RANK_SHIFT) | ranks << RANK_SHIFT
        for barrier, positions in barriers.find(ids, addresses, remote=True):
            m.ordering.propagate(ids[positions], barrier.arrived_clock)
            for thread in ids[positions].tolist():
                m.unit(TensorMemory).commit(thread, barrier.arrived_clock)
            barriers.signal(barrier, ids[positions], [1] * len(positions), [0] * len(positions))

    d.emit(run)


def _wait(queue: Queue) -> Callable[[StepDecoder], None]:
    return lambda d: convergence.emit_aligned(d, lambda m, t: m.unit(TensorMemory).wait(t, queue))


def _fence(order: Callable[[TensorMemory, Threads], None]) -> Callable[[StepDecoder], None]:
    def decode(d: StepDecoder) -> None:
        d.operands(0)
        d.emit(lambda m, t: order(m.unit(TensorMemory), t))

    return decode


DECODERS = {
    "tcgen05.alloc": _alloc,
    "tcgen05.dealloc": _dealloc,
    "tcgen05.relinquish_alloc_permit": _relinquish,
    "tcgen05.ld": _load,
    "tcgen05.st": _store,
    "tcgen05.cp": _copy,
    "tcgen05.commit": _commit,
    "tcgen05.wait::ld": _wait(Queue.LOADS),
    "tcgen05.wait::st": _wait(Queue.STORES),
    "tcgen05.fence::before_thread_sync": _fence(TensorMemory.fence_before_sync),
    "tcgen05.fence::after_thread_sync": _fence(TensorMemory.fence_after_sync),
}
