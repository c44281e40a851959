"""Reductions over rows and columns. Threads leave partial results, which a second launch joins in order."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeAlias

from ptxgen.blocks.reduce import Combine
from ptxgen.dtypes import f32
from ptxgen.epilogue.arithmetic import extreme
from ptxgen.epilogue.lowering import LOG2_E
from ptxgen.expr import Size, at_least, ceil_div
from ptxgen.ptx import (
    Builder,
    Operand,
    Pointer,
    Value,
    exp2,
    fma,
    log2,
    maximum,
    reciprocal,
    select,
    shuffle_xor,
)
from ptxgen.ptx.origin import mistake

State: TypeAlias = Sequence[Value]

_WARPS = 8


class Share(NamedTuple):
    """The rectangle of the accumulator that a group of lanes holds together, and reduces by shuffles.

    On tensor cores it is the warp tile. The rectangles tile the matrix.
    Neighbouring lanes lie along a row, and the first holds the corner.
    """

    rows: int
    columns: int
    lanes_per_row: int = 1
    lanes_per_column: int = 1


@dataclass(frozen=True)
class Reducer:
    empty: tuple[float, ...]
    """The state of no values."""
    single: Callable[[Value], Sequence[Operand]]
    """Makes the state of one value."""
    join: Callable[[State, State], State]
    result: Callable[[State], Value] = lambda state: state[0]
    counts: bool = False
    """Whether the state starts with the number of values."""

    def reduce_lanes(self, state: State, lanes: int, stride: int = 1) -> State:
        for step in range(lanes.bit_length() - 1):
            state = self.join(state, [shuffle_xor(part, stride << step) for part in state])
        return state


class Running:
    """One thread's partial result along one row or column, whose values it meets in rising order.

    So whenever a value is inside the matrix, all before it were. Their count is then a constant, and ptxas
    works out each join's weights.
    """

    def __init__(self, reducer: Reducer) -> None:
        self.reducer, self._position = reducer, -1
        self._joins_to: State = []
        self.state: State = []

    def add(self, position: int, values: Sequence[Value], inside: Value | None) -> None:
        if position <= self._position:
            raise mistake("a reduction needs a patch's runs in order: left to right, and top to bottom.")
        reducer = self.reducer
        before: Sequence[Operand] = self.state or reducer.empty
        singles = [[x.code.value(part, f32) for part in reducer.single(x)] for x in values]
        joined = reduce(reducer.join, [self._joins_to, *singles] if self.state else singles)
        self._position, self.state = position, joined
        if inside is not None:
            self.state = [select(inside, new, old) for new, old in zip(joined, before, strict=True)]
        self._joins_to = [joined[0], *self.state[1:]] if self.reducer.counts else self.state


def _plain(combine: Combine, empty: float) -> Reducer:
    return Reducer((empty,), lambda x: [x], lambda a, b: [combine(a[0], b[0])])


def _shifted_exp(x: Value, max_value: Value) -> Value:
    """exp(x - max_value), which is 1 at the max even if that is infinite."""
    return select(x == max_value, 1.0, exp2((x - max_value) * LOG2_E))


def _join_exponentials(a: State, b: State) -> State:
    """As in online softmax, a state is the max and the sum of exp(x - max)."""
    max_value = maximum(a[0], b[0])
    return max_value, fma(a[1], _shifted_exp(a[0], max_value), b[1] * _shifted_exp(b[0], max_value))


def _join_moments(a: State, b: State) -> State:
    """Chan's parallel variance, on shifted values.

    A state is the count, a shift, the mean minus the shift, and the sum of squared distances from the mean.
    The shift is one of the values. Differences from it are exact, so a large mean costs no accuracy.
    """
    (a_count, a_shift, a_mean, a_squares), (b_count, b_shift, b_mean, b_squares) = a, b
    count, is_first = a_count + b_count, a_count == 0
    shift, weight = select(is_first, b_shift, a_shift), select(is_first, 1.0, b_count * reciprocal(count))
    gap = (b_shift - shift) + (b_mean - a_mean)
    return count, shift, fma(gap, weight, a_mean), fma(gap * (a_count * weight), gap, a_squares + b_squares)


REDUCERS = {
    "sum": _plain(operator.add, 0.0),
    "mean": _plain(operator.add, 0.0),
    "amax": _plain(lambda a, b: extreme(a.code, "max", a, b), -math.inf),
    "amin": _plain(lambda a, b: extreme(a.code, "min", a, b), math.inf),
    "logsumexp": Reducer(
        (-math.inf, 0.0),
        lambda x: [x, 1],
        _join_exponentials,
        lambda state: fma(log2(state[1]), 1 / LOG2_E, state[0]),
    ),
    "variance": Reducer(
        (0.0,) * 4, lambda x: [1, x, 0, 0], _join_moments, lambda state: state[3] / state[0], counts=True
    ),
}


class Reduction:
    """One reduced output, and the workspace of its partial results."""

    def __init__(
        self, b: Builder, name: str, op: str, shape: Sequence[Size], extent: Size, parts: Size
    ) -> None:
        """Each element of `shape` reduces `extent` values, which arrive as `parts` partial results."""
        self.b, self.op, self.extent, self.parts = b, op, extent, parts
        self.reducer = REDUCERS[op]
        self.output = b.output(name, f32, shape)
        self.length: Size = shape[0] if len(shape) == 1 else shape[0] * shape[1]
        self.partials = b.workspace(f"{name}_partials", f32, (*shape, parts, len(self.reducer.empty)))

    def finish(self, element: Value) -> None:
        """Join the partial results of one element. The whole warp takes part."""
        b, reducer = self.b, self.reducer
        partials = self.partials.cast(f32, (self.length, self.parts, len(reducer.empty)))[element]
        state = [b.var(f32, nothing) for nothing in reducer.empty]
        for part in b.range(b.lane, self.parts, 32, name="parts"):
            joined = reducer.join(state, _load_state(partials[part], len(state)))
            for variable, value in zip(state, joined, strict=True):
                variable.set(value)
        result = reducer.result(reducer.reduce_lanes(state, 32))
        if self.op == "mean":
            result /= b.value(self.extent).to(f32)
        (self.output + element).store(result, b.lane == 0)


def _load_state(pointer: Pointer, count: int) -> State:
    return [pointer[i].load() for i in range(count)]


def launch_finish(b: Builder, reductions: Sequence[Reduction]) -> None:
    longest = reductions[0].length
    for reduction in reductions[1:]:
        longest = at_least(longest, reduction.length)
    b.launch(ceil_div(longest, _WARPS), 32 * _WARPS, name=f"reduce_{reductions[0].output.name}")
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    element = fma(b.block.x, _WARPS, b.thread.x // 32)
    for reduction in reductions:
        b.comment(f"{reduction.output.name}: a warp joins the partial results of one {reduction.op}")
        with b.when(element < reduction.length):
            reduction.finish(element)
