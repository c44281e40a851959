"""Loads, stores and atomics."""

from collections.abc import Callable

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu import atomics
from ptxgen.sim.context import Access
from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.instructions.control import SCOPES
from ptxgen.sim.machine import Machine
from ptxgen.sim.steps import Action, Reader, ValueMove
from ptxgen.sim.syntax import TYPE_BYTES, Address, Identifier, Operand
from ptxgen.sim.threads import WARP, Threads
from ptxgen.sim.values import RAW

SPACES = {
    **dict.fromkeys(("global", "const", "param", "param::entry", "param::func"), "global"),
    **dict.fromkeys(("shared", "shared::cta"), "shared"),
    "shared::cluster": "cluster",
    "local": "local",
}
ATOMIC_OPERATIONS = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")

_ORDERS = ("volatile", "relaxed", "acquire", "release", "acq_rel")
_VECTORS = {"v2": 2, "v4": 4, "v8": 8}
_EVICTIONS = ("normal", "unchanged", "first", "last")
_HINTS = {
    *("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"),
    *("L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"L{level}::evict_{priority}" for level in (1, 2) for priority in _EVICTIONS),
}


def without_hints(d: StepDecoder, min_count: int, max_count: int | None = None) -> tuple[Operand, ...]:
    """An instruction's operands without its cache policy. Hints change no result."""
    d.ignore(_HINTS)
    if not d.flag("L2::cache_hint"):
        return d.operands(min_count, max_count)
    *operands, policy = d.operands(min_count + 1, (max_count or min_count) + 1)
    d.source(policy, "b64")
    return tuple(operands)


def take_space(d: StepDecoder) -> str:
    return SPACES.get(d.take(SPACES) or "", "generic")


def take_vector(d: StepDecoder) -> tuple[str, int]:
    """Take an access's element type and vector length from its modifiers."""
    kind, count = d.need(TYPE_BYTES), _VECTORS.get(d.take(_VECTORS) or "", 1)
    if TYPE_BYTES[kind] * count > 32:
        d.malformed("a vector has at most 32 bytes.")
    return kind, count


def gather(sources: list[Reader], kind: str) -> Reader:
    """A reader that gives each thread's values of all the sources as one row."""

    def read(m: Machine, t: Threads) -> Array:
        rows = np.empty((t.count, len(sources)), RAW[kind])
        for column, source in enumerate(sources):
            rows[:, column] = source(m, t)
        return rows

    return read


class _SharedFlags:
    """A clock for each cluster, for threads that signal each other through words of shared memory.

    One clock serves all such words, so this may hide a race but cannot invent one.
    """

    def __init__(self, m: Machine) -> None:
        self.m = m
        self.clocks = [m.ordering.blank() for _ in range(m.batch.clusters)]
        self.fenced = m.resources.uses("membar", "fence.sc", "fence.acq", "fence.rel", "fence.c", "fence.gpu")

    def propagate(self, t: Threads, access: Access, order: str) -> None:
        if order == "relaxed" and not self.fenced:
            return
        for cluster, ids in t.by_cluster:
            if access.reads:
                self.m.ordering.acquire(np.unique(ids // WARP), self.clocks[cluster])
            if access.writes:
                self.m.ordering.release(ids, self.clocks[cluster])


def _emit(d: StepDecoder, run: Action, access: Access, order: str | None) -> None:
    def ordered(m: Machine, t: Threads) -> None:
        run(m, t)
        if access.reads:
            m.polling |= t.bits
        if order and access.space in ("shared", "cluster", "generic"):
            m.unit(_SharedFlags).propagate(t, access, order)

    d.ignore(SCOPES)
    d.emit(ordered if order else run, strong=access.strong, polls=access.strong and access.reads)


def _parameter(d: StepDecoder, location: Operand, size: int) -> int | None:
    """The offset of a kernel parameter that is read by name, in bounds and aligned; else None."""
    if isinstance(location, Address) and isinstance(name := location.base, Identifier):
        variable = d.variable(name)
        if variable and variable.space == "param" and 0 <= name.offset <= variable.nbytes - size:
            offset = d.layout.addresses[variable] + name.offset
            return None if offset % size else offset
    return None


def _space_and_address(d: StepDecoder, named: str | None, location: Operand) -> tuple[str, Reader]:
    """The space that a load or a store touches and its address there, given the space that it names."""
    if named and named.startswith("param"):
        variable = d.variable(location.base) if isinstance(location, Address) else None
        in_function = named != "param::entry" and d.routine is not d.graph.entry
        named = "local" if (variable.space == "local" if variable else in_function) else "param"
    space = SPACES.get(named or "", "generic")
    return space, d.address(location, named if named in ("param", "const") else space)


def _load(d: StepDecoder) -> None:
    # .cv and .cg bypass L1, so kernels spin on such loads. Other threads must get to run meanwhile.
    uncached = "cv" in d.modifiers or "cg" in d.modifiers
    order, named, (kind, count) = d.take(_ORDERS), d.take(SPACES), take_vector(d)
    target, location = without_hints(d, 2)
    space, address = _space_and_address(d, named, location)
    access, raw, size = Access(space, reads=True, strong=bool(order)), RAW[kind], TYPE_BYTES[kind] * count
    parameter = _parameter(d, location, size)
    results = [d.result(operand, kind) for operand in d.vector(target, count)]

    def run(m: Machine, t: Threads) -> None:
        if parameter is None:
            values = m.memory.load(access, t.ids, address(m, t), size).view(raw)
        else:
            values = m.memory.parameters.data[parameter : parameter + size].view(raw)
        for column, write in enumerate(results):
            write(m, t, values[column::count])
        if uncached:
            m.polling |= t.bits

    _emit(d, run, access, order)


def _store(d: StepDecoder) -> None:
    order, named, (kind, count) = d.take(_ORDERS), d.take(SPACES), take_vector(d)
    location, src = without_hints(d, 2)
    space, address = _space_and_address(d, named, location)
    access = Access(space, writes=True, strong=bool(order))
    values = gather([d.source(operand, kind) for operand in d.vector(src, count)], kind)
    _emit(d, lambda m, t: m.memory.store(access, t.ids, address(m, t), values(m, t)), access, order)
    if named and named.startswith("param"):  # Compilers pass a struct's padding without writing it.
        d.steps[-1].move = ValueMove.untracked(map(d.slot, d.vector(src, count)))


def combiner(
    operation: str, kind: str, operands: list[Array], *, shared: bool
) -> Callable[[Array, Array], Array]:
    """An atomic's arithmetic for `MemorySystem.update`. Each operand has a row for each access."""

    def new(old: Array, positions: Array) -> Array:
        elements = old.view(RAW[kind]).reshape(len(old), -1)
        combined = atomics.combine(
            operation, kind, elements, *(each[positions] for each in operands), shared=shared
        )
        return np.ascontiguousarray(combined, RAW[kind]).reshape(-1).view(old.dtype)

    return new


def _atomic(d: StepDecoder) -> None:
    order, space, (kind, count) = d.take(_ORDERS) or "relaxed", take_space(d), take_vector(d)
    operation, returns = d.need(ATOMIC_OPERATIONS), d.opcode.startswith("atom")
    d.flag("noftz")
    operands = without_hints(d, 2 + returns + (operation == "cas"))
    access, address = Access(space, reads=True, writes=True, strong=True), d.address(operands[returns], space)
    sources = [
        gather([d.source(x, kind) for x in d.vector(each, count)], kind) for each in operands[returns + 1 :]
    ]
    results = [d.result(operand, kind) for operand in d.vector(operands[0], count)] if returns else []
    nothing = np.zeros(0, RAW[kind])
    # A trial on no elements refuses an unsupported type now, and not in the middle of a launch.
    atomics.combine(operation, kind, nothing, *(nothing for _ in sources))

    def run(m: Machine, t: Threads) -> None:
        new = combiner(
            operation, kind, [read(m, t) for read in sources], shared=space in ("shared", "cluster")
        )
        old = m.memory.update(access, t.ids, address(m, t), TYPE_BYTES[kind] * count, new)
        for column, write in enumerate(results):
            write(m, t, old.view(RAW[kind])[column::count])

    _emit(d, run, access, order)


DECODERS = {"ld": _load, "ldu": _load, "st": _store, "atom": _atomic, "red": _atomic}
