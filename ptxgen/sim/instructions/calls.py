"""`call` and `ret`.

A function's instructions exist once, whoever calls it. A call takes two steps: the first passes the
arguments and jumps, and `ret` jumps back to the second, which takes the results. Only a recursive function
needs a stack.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.decoder import StepDecoder, flatten, spread
from ptxgen.sim.instructions import syscalls
from ptxgen.sim.instructions.control import exit_thread
from ptxgen.sim.linker import CALL_SITE, DEPTH, MAX_RECURSION
from ptxgen.sim.machine import Machine
from ptxgen.sim.steps import Reader, ValueMove, Writer
from ptxgen.sim.syntax import Address, Identifier, Immediate, Operand, Routine
from ptxgen.sim.threads import Threads


def _size(d: StepDecoder, operand: Operand) -> int:
    """The bytes of an argument or a result, or 0 for a constant, which fits any size."""
    if isinstance(operand, Immediate):
        return 0
    slot, variable = d.slot(operand), d.variable(operand)
    if slot is not None:
        return d.registers.dtypes[slot].itemsize
    if variable is None or variable.space != "local" or not isinstance(operand, Identifier) or operand.offset:
        d.malformed("a call passes registers, constants and .param variables.")
    return variable.nbytes or d.unsupported(f"it cannot pass {variable.name}, which has no size")


def _register_type(d: StepDecoder, operand: Operand, size: int) -> str:
    slot = d.slot(operand)
    if size not in (1, 2, 4, 8):
        d.malformed(f"a constant cannot stand for {size} bytes.")
    return "pred" if slot is not None and d.registers.dtypes[slot] == np.bool_ else f"b{8 * size}"


def _reader(d: StepDecoder, operand: Operand, size: int) -> Reader:
    """Gives a row of `size` bytes for each thread."""
    if isinstance(operand, Identifier) and d.variable(operand):
        address = d.address(Address(operand), "local")
        return lambda m, t: m.memory.frames[t.ids[:, None], address(m, t)[:, None] + np.arange(size)]
    read = d.source(operand, _register_type(d, operand, size))
    return lambda m, t: spread(read(m, t), t).copy().view(np.uint8).reshape(t.count, size)


def _writer(d: StepDecoder, operand: Operand, size: int) -> Writer:
    if isinstance(operand, Identifier) and d.variable(operand):
        address = d.address(Address(operand), "local")

        def store(m: Machine, t: Threads, rows: Array) -> None:
            m.memory.frames[t.ids[:, None], address(m, t)[:, None] + np.arange(size)] = rows

        return store
    write = d.result(operand, _register_type(d, operand, size))
    return lambda m, t, rows: write(m, t, rows.view(f"u{size}")[:, 0])


def _formals(d: StepDecoder, function: Routine, formals: list[Identifier]) -> list[int]:
    """The sizes of a function's parameters or results."""
    with d.within(function.scope):
        return [_size(d, formal) for formal in formals]


def _fits(d: StepDecoder, operands: list[Operand], sizes: list[int]) -> bool:
    return len(operands) == len(sizes) and all(
        _size(d, operand) in (0, size) for operand, size in zip(operands, sizes, strict=True)
    )


class _Stacks:
    """The registers of the suspended calls of recursive functions."""

    def __init__(self, m: Machine) -> None:
        self.m = m
        self.function = np.zeros(m.batch.size, np.int64)
        """For each thread, the address of the function that it last called or returned from."""
        self._saved: dict[Routine, list[tuple[Array, Array]]] = {}

    def of(self, function: Routine, depth_slot: int) -> list[tuple[Array, Array]]:
        """Each array that a call must save, with its stack: a row for each depth."""
        if function not in self._saved:
            m = self.m
            slots = set(m.resources.registers.declared_within(function.scope)) - {depth_slot}
            arrays = [m.registers[slot] for slot in slots] + [m.written[s] for s in slots if s in m.written]
            self._saved[function] = [(a, np.zeros((MAX_RECURSION, len(a)), a.dtype)) for a in arrays]
        return self._saved[function]


@dataclass
class _CallEdge:
    """Connects a call site to one function that it may call, and passes the arguments and results."""

    function: Routine
    address: int
    recursive: bool
    site: int
    depth_slot: int
    site_slot: int
    arguments: list[tuple[Reader, Writer]] = dataclasses.field(default_factory=list)
    results: list[tuple[Reader, Writer]] = dataclasses.field(default_factory=list)

    def enter(self, m: Machine, t: Threads) -> None:
        values = [read(m, t) for read, _ in self.arguments]
        if self.recursive:
            depths = m.registers[self.depth_slot][t.ids]
            problem = f"the simulator's stack holds {MAX_RECURSION} calls of {self.function.name}."
            m.require(depths < MAX_RECURSION, t.ids, "unsupported", problem)
            for array, stack in m.unit(_Stacks).of(self.function, self.depth_slot):
                stack[depths, t.ids] = array[t.index]
            m.registers[self.depth_slot][t.index] += 1
        m.registers[self.site_slot][t.index] = self.site
        for (_, write), rows in zip(self.arguments, values, strict=True):
            write(m, t, rows)

    def leave(self, m: Machine, t: Threads) -> None:
        values = [read(m, t) for read, _ in self.results]
        if self.recursive:
            m.registers[self.depth_slot][t.index] -= 1
            depths = m.registers[self.depth_slot][t.index]
            for array, stack in m.unit(_Stacks).of(self.function, self.depth_slot):
                array[t.index] = stack[depths, t.ids]
        for (_, write), rows in zip(self.results, values, strict=True):
            write(m, t, rows)


def _call(d: StepDecoder) -> None:
    d.flag("uni")
    outputs, name, inputs = d.operands(3)
    assert isinstance(name, Identifier)
    results, arguments, direct = flatten([outputs]), flatten([inputs]), d.slot(name) is None
    functions = d.graph.callees(d.instruction)
    if direct and not functions:
        _call_driver(d, name.text, results, arguments)
        return
    edges = [
        _CallEdge(
            function,
            d.layout.module.functions[function.name],
            function in d.graph.recursive,
            d.graph.call_sites[function].index(d.position),
            d.hidden_slot(function, DEPTH),
            d.hidden_slot(function, CALL_SITE),
        )
        for function in functions
        if _fits(d, arguments, _formals(d, function, function.parameters))
        and _fits(d, results, _formals(d, function, function.results))
    ]
    if direct and not edges:
        d.malformed(f"the arguments or results do not match those of {name.text}.")
    if d.guard:  # Threads whose guard is false must skip both steps of the call.
        d.guard = dataclasses.replace(d.guard, negated=not d.guard.negated)
        d.emit(targets=(d.position + 1,))
        d.guard = None
    _emit_jump(d, edges, d.numbers(Immediate(edges[0].address) if direct else name, "u64"), arguments)
    _emit_return_site(d, edges, results)


def _emit_jump(d: StepDecoder, edges: list[_CallEdge], pointer: Reader, arguments: list[Operand]) -> None:
    for edge in edges:
        sizes = _formals(d, edge.function, edge.function.parameters)
        for argument, formal, size in zip(arguments, edge.function.parameters, sizes, strict=True):
            read = _reader(d, argument, size)
            with d.within(edge.function.scope):
                edge.arguments.append((read, _writer(d, formal, size)))
    addresses = np.array([edge.address for edge in edges], np.int64)

    def run(m: Machine, t: Threads) -> None:
        # Passing the arguments may overwrite the register with the pointer, so `choice` needs a copy.
        pointers = m.unit(_Stacks).function[t.index] = pointer(m, t)
        problem = "this pointer leads to no function with such arguments and results."
        m.require((pointers[:, None] == addresses).any(axis=1), t.ids, "invalid", problem)
        for edge in edges:
            if callers := t.where(pointers == edge.address):
                edge.enter(m, callers)

    def choice(m: Machine, t: Threads) -> Array:
        return np.asarray((m.unit(_Stacks).function[t.index][:, None] == addresses).argmax(axis=1))

    targets = tuple(d.graph.starts[edge.function] for edge in edges)
    step = d.emit(run, targets=targets, choice=choice if len(edges) > 1 else None)
    step.move = ValueMove.untracked(map(d.slot, arguments))


def _emit_return_site(d: StepDecoder, edges: list[_CallEdge], results: list[Operand]) -> None:
    for edge in edges:
        sizes = _formals(d, edge.function, edge.function.results)
        for result, formal, size in zip(results, edge.function.results, sizes, strict=True):
            write = _writer(d, result, size)
            with d.within(edge.function.scope):
                edge.results.append((_reader(d, formal, size), write))

    def run(m: Machine, t: Threads) -> None:
        functions = m.unit(_Stacks).function[t.index]
        for edge in edges:
            if callers := t.where(functions == edge.address):
                edge.leave(m, callers)

    step = d.emit(run)
    step.move = ValueMove.untracked(step.reads)


def _call_driver(d: StepDecoder, name: str, results: list[Operand], arguments: list[Operand]) -> None:
    syscall = syscalls.SYSCALLS.get(name) or d.unsupported(f"the text does not define {name}")
    if not (_fits(d, arguments, syscall.arguments) and _fits(d, results, syscall.results[: len(results)])):
        d.malformed(f"the arguments or results do not match those of {name}.")
    readers = [_reader(d, each, size) for each, size in zip(arguments, syscall.arguments, strict=True)]
    writers = [(_writer(d, each, size), size) for each, size in zip(results, syscall.results, strict=False)]

    def run(m: Machine, t: Threads) -> None:
        rows = [read(m, t) for read in readers]
        returned = syscall.run(m, t, *(row.view(f"i{row.shape[1]}")[:, 0].astype(np.int64) for row in rows))
        for write, size in writers:
            write(m, t, np.asarray(returned, f"i{size}")[:, None].view(np.uint8))

    d.emit(run)


def _return(d: StepDecoder) -> None:
    if d.routine is d.graph.entry:
        exit_thread(d)
        return
    d.flag("uni")
    d.operands(0)
    address, slot = d.layout.module.functions[d.routine.name], d.hidden_slot(d.routine, CALL_SITE)
    d.emit(
        lambda m, t: m.unit(_Stacks).function.put(t.ids, address),
        targets=tuple(d.graph.call_sites[d.routine]),
        choice=lambda m, t: m.registers[slot][t.index],
        returns=True,
    )


DECODERS = {"call": _call, "ret": _return}
