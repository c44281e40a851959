"""Instructions that touch only registers: moves, address conversions, and all that `alu` computes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim import alu
from ptxgen.sim.decoder import StepDecoder, flatten
from ptxgen.sim.heap import PARAMETER_WINDOW, WINDOW_BITS
from ptxgen.sim.instructions import convergence
from ptxgen.sim.layout import RANK_SHIFT
from ptxgen.sim.machine import Machine
from ptxgen.sim.steps import Action, Reader, ValueMove, Writer
from ptxgen.sim.syntax import Immediate, Operand, Vector
from ptxgen.sim.threads import WARP, Threads
from ptxgen.sim.values import RAW, constant_bits

_WITH_MEMBER_MASK = ("shfl", "vote", "redux", "match", "elect")
_SPACES = ("global", "const", "param", "param::entry", "local", "shared", "shared::cta", "shared::cluster")
_RANK_MASK = 0xFF << RANK_SHIFT


@functools.cache
def _register_type(kind: str) -> str:
    return kind if kind in RAW else f"b{max(alu.BITS[kind], 8)}"


def _source(d: StepDecoder, operand: Operand, kind: str) -> Reader:
    """Constants go to `alu` as scalars, which it has fast paths for."""
    if not isinstance(operand, Immediate):
        return d.source(operand, _register_type(kind))
    scalar: Any = constant_bits(operand, _register_type(kind))[0]
    return lambda m, t: scalar


def arithmetic(d: StepDecoder) -> None:
    operation = alu.find(d.opcode, len(d.instruction.operands) - 1)
    operation = operation or d.unsupported("it does not know this instruction")
    first, *rest = d.operands(2, 8)
    outputs, inputs = flatten([first]), flatten(rest)
    if len(inputs) != len(operation.operands) or not (
        len(outputs) == len(operation.results) or (len(outputs) == 1 and operation.results[1:] == ("pred",))
    ):
        d.malformed(
            f"{d.opcode} makes {len(operation.results)} results of {len(operation.operands)} operands."
        )
    sources = list(map(functools.partial(_source, d), inputs, operation.operands))
    results = list(map(d.result, outputs, map(_register_type, operation.results)))
    mnemonic = d.opcode.partition(".")[0]
    if not operation.warp:
        step = d.emit(_elementwise(operation.run, sources, results))
    elif mnemonic in _WITH_MEMBER_MASK:
        gate = convergence.members(d.source(inputs[-1], "b32"))
        step = d.emit(_cross_lane(operation.run, sources, results, masked=True), gate=gate)
    else:
        step = d.emit(_cross_lane(operation.run, sources, results, masked=False), gate=convergence.all_lanes)

    for index, values in operation.selectors:
        step.precede(functools.partial(_require_among, read=d.numbers(inputs[index], "u16"), values=values))
    if mnemonic == "selp":
        moved = d.slot(inputs[0]), d.slot(inputs[1])
        step.move = ValueMove(moved, tuple(step.writes), lambda m, t, each: np.where(sources[2](m, t), *each))
    elif mnemonic == "shfl":
        step.move = ValueMove(
            (d.slot(inputs[0]),), tuple(step.writes[:1]), _shuffled(operation.run, sources[1:])
        )


def _require_among(m: Machine, t: Threads, read: Reader, values: tuple[int, ...]) -> None:
    holds = (read(m, t)[:, None] == values).any(axis=1)
    m.require(holds, t.ids, "invalid", f"this selector of scales must be one of {values}.")


def _elementwise(compute: Callable[..., Any], sources: list[Reader], results: list[Writer]) -> Action:
    match results, sources:  # The usual forms are spelt out, since they run faster without loops.
        case [write], [a]:
            return lambda m, t: write(m, t, compute(a(m, t))[0])
        case [write], [a, b]:
            return lambda m, t: write(m, t, compute(a(m, t), b(m, t))[0])
        case [write], [a, b, c]:
            return lambda m, t: write(m, t, compute(a(m, t), b(m, t), c(m, t))[0])

    def run(m: Machine, t: Threads) -> None:
        for write, values in zip(results, compute(*[read(m, t) for read in sources]), strict=False):
            write(m, t, values)

    return run


def _by_warp(values: Array) -> Array:
    return values.reshape(-1, WARP) if values.ndim else values


def _by_thread(values: Array, t: Threads) -> Array:
    """Given an element for each lane of `t`'s warps, keep those of the threads in `t`."""
    shape = len(t.warps), WARP
    flat = (values if values.shape == shape else np.broadcast_to(values, shape)).reshape(-1)
    return flat if t.whole_warps else flat[t.lane_mask]


def _cross_lane(
    compute: Callable[..., Any], sources: list[Reader], results: list[Writer], *, masked: bool
) -> Action:
    def run(m: Machine, t: Threads) -> None:
        wide = t if t.whole_warps else t.widened
        operands = [_by_warp(read(m, wide)) for read in sources]
        if masked and not t.whole_warps:
            operands[-1] = operands[-1] & t.lanes[t.warps, None].repeat(WARP, axis=1)
        elif not any(operand.ndim for operand in operands):
            operands[0] = np.full((len(t.warps), WARP), operands[0])
        for write, values in zip(results, compute(*operands), strict=False):
            write(m, t, _by_thread(values, t))

    return run


def _shuffled(compute: Callable[..., Any], controls: list[Reader]) -> Callable[..., Array]:
    def written(m: Machine, t: Threads, each: list[Array]) -> Array:
        flags = np.zeros(len(t.warps) * WARP, np.uint32)
        flags[t.lane_mask] = each[0]
        moved = compute(_by_warp(flags), *(_by_warp(read(m, t.widened)) for read in controls))[0]
        return np.asarray(_by_thread(moved, t) != 0)

    return written


def _mov(d: StepDecoder) -> None:
    kind = d.need(RAW)
    target, src = d.operands(2)
    outputs, inputs = flatten([target]), flatten([src])
    count = len(outputs) * len(inputs)
    element = kind if count == 1 else f"b{8 * RAW[kind].itemsize // count}"
    if (
        element not in RAW
        or count not in (1, 2, 4)
        or (isinstance(target, Vector) and isinstance(src, Vector))
    ):
        d.malformed(f"a .{kind} cannot be split into {count} elements.")
    sources = [d.source(operand, kind if len(inputs) == 1 else element) for operand in inputs]
    results = [d.result(operand, kind if len(outputs) == 1 else element) for operand in outputs]
    read, write = sources[0], results[0]

    def pack(m: Machine, t: Threads) -> None:
        elements = np.empty((t.count, count), RAW[element])
        for column, read in enumerate(sources):
            elements[:, column] = read(m, t)
        write(m, t, elements.view(RAW[kind])[:, 0])

    def unpack(m: Machine, t: Threads) -> None:
        elements = read(m, t).view(RAW[element])
        for column, write in enumerate(results):
            write(m, t, elements[column::count])

    step = d.emit(pack if len(inputs) > 1 else unpack if count > 1 else lambda m, t: write(m, t, read(m, t)))
    # Compilers pack a value with an undefined half that they never use.
    step.move = ValueMove(
        tuple(map(d.slot, inputs)),
        tuple(step.writes),
        lambda m, t, each: functools.reduce(np.logical_or, each),
    )


def _unary(d: StepDecoder, result_type: str, kind: str, compute: Callable[[Array], Array]) -> None:
    target, src = d.operands(2)
    read, write = d.numbers(src, kind), d.result(target, result_type)
    d.emit(lambda m, t: write(m, t, compute(read(m, t)).astype(RAW[result_type])))


def _cvta(d: StepDecoder) -> None:
    convert = d.layout.from_generic if d.flag("to") else d.layout.to_generic
    space, kind = d.need(_SPACES).partition("::")[0], d.need(("u64",))
    _unary(d, kind, kind, functools.partial(convert, space))


def _isspacep(d: StepDecoder) -> None:
    space, layout = d.need(_SPACES).partition("::")[0], d.layout

    def inside(address: Array) -> Array:
        if space == "global":
            return np.asarray(address >> WINDOW_BITS >= PARAMETER_WINDOW)
        own = layout.from_generic(space, address)
        return np.asarray((own >> 32 == 0) & (layout.to_generic(space, own) == address))

    _unary(d, "pred", "u64", inside)


def _getctarank(d: StepDecoder) -> None:
    d.flag("shared::cluster")
    _unary(d, "u32", d.need(("u32", "u64")), lambda address: (address & _RANK_MASK) >> RANK_SHIFT)


def _mapa(d: StepDecoder) -> None:
    d.flag("shared::cluster")
    kind = d.need(("u32", "u64"))
    target, src, cta = d.operands(3)
    address, rank, write = d.numbers(src, kind), d.numbers(cta), d.result(target, kind)
    d.emit(
        lambda m, t: write(m, t, (address(m, t) & ~_RANK_MASK | rank(m, t) << RANK_SHIFT).astype(RAW[kind]))
    )


def _activemask(d: StepDecoder) -> None:
    write = d.result(d.operands(1)[0], d.need(("b32",)))
    d.emit(lambda m, t: write(m, t, t.lanes.take(t.warp)))


DECODERS = {
    "mov": _mov,
    "cvta": _cvta,
    "isspacep": _isspacep,
    "getctarank": _getctarank,
    "mapa": _mapa,
    "activemask": _activemask,
}
