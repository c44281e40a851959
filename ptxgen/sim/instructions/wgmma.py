"""`wgmma`, a warpgroup's MMA. It is computed at once, but using its operands before the wait is a fault."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu import BITS, matrix
from ptxgen.sim.context import Access
from ptxgen.sim.decoder import StepDecoder, spread
from ptxgen.sim.instructions import convergence
from ptxgen.sim.instructions.convergence import WARPGROUP
from ptxgen.sim.instructions.descriptors import K_BYTES, chunk_addresses
from ptxgen.sim.layout import RANK_SHIFT
from ptxgen.sim.machine import Machine
from ptxgen.sim.ordering import CommitGroups
from ptxgen.sim.source import Site
from ptxgen.sim.steps import DecodedStep, Reader
from ptxgen.sim.syntax import Immediate, Operand, Vector
from ptxgen.sim.threads import WARP, Threads

_M = 64
_SWIZZLES = (0, 128, 64, 32)
_READ = Access("shared", reads=True, async_proxy=True)


@dataclass(frozen=True)
class _Family:
    inputs: tuple[str, ...]
    accumulators: tuple[str, ...]
    negates: bool = True
    transposes: bool = False


_FAMILIES = {
    kind: family
    for family in (
        _Family(("f16",), ("f16", "f32"), transposes=True),
        _Family(("bf16",), ("f32",), transposes=True),
        _Family(("tf32",), ("f32",)),
        _Family(("e4m3", "e5m2"), ("f16", "f32")),
        _Family(("s8", "u8"), ("s32",), negates=False),
    )
    for kind in family.inputs
}


class _WgmmaGroups(CommitGroups):
    def __init__(self, m: Machine) -> None:
        super().__init__(m.batch.size)
        self.issued: dict[Site, Array] = defaultdict(lambda: np.zeros(m.batch.warps, np.int32))
        """When each warp last ran each `wgmma`."""
        self.finished = np.zeros(m.batch.warps, np.int32)
        """The time up to which each warp has waited."""
        self.fenced = np.zeros(m.batch.warps, np.bool_)


def _from_fragments(registers: Array, pair: int) -> Array:
    """Reshape [registers, warpgroups, 128] to [warpgroups, 64, words]. Lanes hold runs of `pair` words."""
    groups = registers.shape[1]
    split = registers.reshape(-1, 2, pair, groups, 4, 8, 4)
    return split.transpose(3, 4, 1, 5, 0, 6, 2).reshape(groups, _M, -1)


def _to_fragments(words: Array, pair: int) -> Array:
    split = words.reshape(len(words), 4, 2, 8, -1, 4, pair)
    return split.transpose(4, 2, 6, 0, 1, 3, 5).reshape(-1, len(words) * WARPGROUP)


_Matrix = Callable[[Machine, Threads, Array], Array]
"""Gives a matrix for each warpgroup, from the positions in `t` of each one's threads."""


def _in_registers(sources: list[Reader], kind: str, pair: int) -> _Matrix:
    def read(m: Machine, t: Threads, groups: Array) -> Array:
        registers = np.array([spread(source(m, t), t) for source in sources])
        return matrix.decode(_from_fragments(registers.take(groups, axis=1), pair), kind)

    return read


def _in_shared(descriptor: Reader, kind: str, rows: int, transposed: bool, *, by_warp: bool) -> _Matrix:
    """With `by_warp`, each warp reads its own quarter of the rows."""
    quarter = np.arange(rows // 8)[None, :] // 2 if transposed else np.arange(rows)[:, None] // 16
    shape = (16, rows // 8) if transposed else (rows, 2)
    readers = np.broadcast_to(quarter * WARP * by_warp, shape).ravel()

    def read(m: Machine, t: Threads, groups: Array) -> Array:
        descriptors = spread(descriptor(m, t), t).take(groups)
        problem = "all threads of a warpgroup must give the same descriptor."
        m.require((descriptors == descriptors[:, :1]).ravel(), t.ids.take(groups.ravel()), "invalid", problem)
        ids = t.ids.take(groups.take(readers, axis=1).ravel())
        addresses = np.concatenate(
            [
                chunk_addresses(each, _SWIZZLES[each >> 62], *shape, transposed)
                for each in descriptors[:, 0].tolist()
            ]
        )
        addresses = addresses.ravel() + (m.batch.rank.take(ids) << RANK_SHIFT)
        data = m.memory.load(_READ, ids, addresses, 16, m.ordering.warpgroup_agent(ids)).view(np.uint8)
        values = matrix.decode(data.reshape(len(groups), 16 if transposed else rows, -1), kind)
        return values.swapaxes(1, 2) if transposed else values

    return read


def _options(
    d: StepDecoder, operands: tuple[Operand, ...], family: _Family, a_shared: bool
) -> tuple[int, bool, bool]:
    """The sign of the product, and whether A and B are transposed."""
    allowed = [(1, -1)] * 2 * family.negates + [(0, 1)] * (1 + a_shared) * family.transposes
    values = [each.value if isinstance(each, Immediate) else None for each in operands]
    if len(values) != len(allowed) or any(
        value not in each for value, each in zip(values, allowed, strict=True)
    ):
        d.malformed(f"after its predicate, {d.opcode} takes constants from {allowed}.")
    sign = -1 if values[:2].count(-1) == 1 else 1
    return sign, family.transposes and a_shared and values[-2] == 1, family.transposes and values[-1] == 1


def _form(d: StepDecoder) -> tuple[int, str, str, str]:
    """From the modifiers: n, and the types of the accumulators, of A and of B."""
    shape = re.fullmatch(r"m64n(\d{1,3})k(\d\d?)", d.modifiers.pop(0) if d.modifiers else "")
    acc_type, a_type = d.need(("f16", "f32", "s32")), d.need(_FAMILIES)
    family = _FAMILIES[a_type]
    b_type = d.need(family.inputs)
    n = int(shape[1]) if shape and int(shape[2]) * BITS[a_type] == 8 * K_BYTES else 0
    if n not in range(8, 257, 8) or acc_type not in family.accumulators:
        d.unsupported("there is no such shape with these types")
    return n, acc_type, a_type, b_type


def _multiply(d: StepDecoder) -> None:
    d.ignore(("sync", "aligned"))
    n, acc_type, a_type, b_type = _form(d)
    family, saturates = _FAMILIES[a_type], acc_type == "s32" and d.flag("satfinite")
    target, a, b, scale, *options = d.operands(4, 8)
    sign, a_transposed, b_transposed = _options(d, tuple(options), family, not isinstance(a, Vector))

    pair = BITS[acc_type] // 16
    a_registers = d.vector(a, 4) if isinstance(a, Vector) else []
    left = (
        _in_registers([d.source(each, "b32") for each in a_registers], a_type, 1)
        if a_registers
        else _in_shared(d.source(a, "b64"), a_type, _M, a_transposed, by_warp=True)
    )
    right = _in_shared(d.source(b, "b64"), b_type, n, b_transposed, by_warp=False)
    adds, accumulators = d.source(scale, "pred"), d.vector(target, n // 4 * pair)
    addend = _in_registers([d.source(each, "b32") for each in accumulators], acc_type, pair)
    results = [d.result(each, "b32") for each in accumulators]

    def run(m: Machine, t: Threads) -> None:
        flight = m.unit(_WgmmaGroups)
        m.require(
            flight.fenced.take(t.warp), t.ids, "async", "a wgmma.fence must come before the first wgmma."
        )
        order = np.argsort(t.warps % m.batch.ctas, kind="stable")
        groups = (order[:, None] * WARP + np.arange(WARP)).reshape(-1, WARPGROUP)
        adding = spread(adds(m, t), t).take(groups[:, 0])
        c = addend(m, t, groups) if adding.any() else None
        if c is not None:
            c[~adding] = 0
        factors = sign * left(m, t, groups), right(m, t, groups).swapaxes(1, 2)
        acc = matrix.multiply_accumulate(*factors, c, acc_type, satfinite=saturates)
        registers = _to_fragments(np.ascontiguousarray(acc).view(np.uint32), pair)
        for write, values in zip(results, registers.take(np.argsort(groups, axis=None), axis=1), strict=True):
            write(m, t, values)
        flight.issued[m.step][t.warps] = m.ordering.now

    step = d.emit(run, gate=convergence.all_warps_of_group)
    step.accumulators = tuple(step.writes)
    step.a_fragment = tuple(slot for slot in map(d.slot, a_registers) if slot is not None)
    step.scale_d = adds


def _fence(d: StepDecoder) -> None:
    convergence.emit_aligned(d, lambda m, t: m.unit(_WgmmaGroups).fenced.put(t.warps, True))


def _commit(d: StepDecoder) -> None:
    convergence.emit_aligned(d, lambda m, t: m.unit(_WgmmaGroups).commit(t, m.ordering.now))


def _wait(d: StepDecoder) -> None:
    pending = d.integer(d.operands(1)[0])

    def run(m: Machine, t: Threads) -> None:
        flight = m.unit(_WgmmaGroups)
        times = flight.wait(t, pending)
        flight.finished[t.warps] = np.maximum(flight.finished[t.warps], times[::WARP])
        m.ordering.advance(t, m.ordering.warpgroup_agent(t.ids), times)

    convergence.emit_aligned(d, run, operands=1)


def watch_accumulators(steps: list[DecodedStep]) -> None:
    """Make each step that touches a `wgmma`'s registers check that the `wgmma` has been waited for."""
    changing, reading = defaultdict(set), defaultdict(set)
    for step in steps:
        for slot in step.accumulators:
            changing[slot].add(step)
        for slot in step.a_fragment:
            reading[slot].add(step)
    for step in steps if changing else ():
        used = step.a_fragment if step.accumulators else step.reads + step.writes
        users = {user: slot for slot in used for user in changing.get(slot, ())}
        users |= {user: slot for slot in step.writes for user in reading.get(slot, ())}
        if users:
            step.precede(functools.partial(_require_finished, users=users))


def _require_finished(m: Machine, t: Threads, users: dict[DecodedStep, int]) -> None:
    flight = m.unit(_WgmmaGroups)
    for user, slot in users.items():
        running = flight.issued[user] > flight.finished
        if np.count_nonzero(running) and (late := running.take(t.warp)).any():
            problem = (
                f"this uses {m.resources.registers.names[slot]} while the wgmma at {m.cite(user)} may "
                "still be running. Commit it and wait with wgmma.wait_group first."
            )
            m.report(m.finding("async", problem, t.ids[late.argmax()]))


DECODERS = {
    "wgmma.mma_async": _multiply,
    "wgmma.fence": _fence,
    "wgmma.commit_group": _commit,
    "wgmma.wait_group": _wait,
}
