"""What one thread does with its part of the accumulator: load, compute, store and reduce.

A `Patch` works out addresses once, from a run-time corner. Its `Run`s of neighbouring columns lie at
constant offsets from there, and share the loads that they have in common.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar

from ptxgen.dtypes import f32
from ptxgen.epilogue.arithmetic import compute
from ptxgen.epilogue.elements import Fetched, fetch, store
from ptxgen.epilogue.reductions import Running
from ptxgen.epilogue.terms import Term
from ptxgen.ptx import Index, Pointer, Value
from ptxgen.ptx.arguments import LARGEST_SIZE

if TYPE_CHECKING:
    from ptxgen.epilogue.tail import Tail

T = TypeVar("T")


class Patch:
    def __init__(
        self,
        tail: Tail,
        row: Index,
        column: Index,
        *,
        width: int = 0,
        batch: Index = 0,
        group: Index = 0,
        where: Value | None = None,
        row_end: Index | None = None,
        check_rows: bool = True,
        check_columns: bool = True,
    ) -> None:
        """`column` counts the accumulator's columns, and `width` must divide it.

        Nothing is touched outside `where`, nor past the last row (or from `row_end` on) or the last column.
        Turn a check off where the kernel has made it, or where no run can cross that edge.
        """
        frame = tail.frame
        self.tail, self.b, self.width = tail, tail.b, width or tail.width
        self.row, self.column = row, self.b.value(column).multiple_of(self.width)
        self.batch, self.group, self.where = batch, group, where
        self.row_end = (frame.rows if row_end is None else row_end) if check_rows else None
        self.check_columns = check_columns
        self.piece = math.gcd(self.width, frame.columns if check_columns else 0, frame.period)
        """How many columns of a run are sure to be inside or outside together."""
        self._remembered: dict[Any, tuple[Any, Any]] = {}
        self._running: dict[tuple[str, int, int], Running] = {}

    def run(self, down: int = 0, across: int = 0, given: Sequence[str] = ()) -> Run:
        """Issue the loads of the run at this offset, but for the inputs that `compute` will be given."""
        return Run(self, down, across, given)

    def fetch_vectors(self, offsets: Sequence[tuple[int, int]], registers: int) -> None:
        """Issue now, for the runs at these offsets, the loads of whichever vectors fit in `registers`."""
        tail = self.tail
        rows, runs = (len(set(axis)) for axis in zip(*offsets, strict=True))
        for name in tail.graph.inputs:
            if name in tail.buffers and name not in tail.tensors:
                span = tail.spans.get(name, 1)
                piece_bytes = self.piece // span * tail.buffers[name].dtype.bytes
                each_run = self.width // self.piece * (piece_bytes // 4 or self.piece // span)
                needed = {"": 1, "m": rows, "n": runs * each_run}[tail.axes[name]]
                if needed <= registers:
                    registers -= needed
                    for down, across in offsets:
                        self.fetch(name, down, across)

    def reduce(self) -> None:
        """After the last run, leave the partial results of any reductions. The whole warp must take part."""
        share, lane = self.tail.share, self.b.lane
        for (name, down, across), running in self._running.items():
            reduction, output = self.tail.reductions[name], self.tail.graph.outputs[name]
            row, column = self.b.value(self.row) + down, self.column + across
            if output.axis:
                lanes, stride, element, part = share.lanes_across, 1, row, column // share.columns
            else:
                lanes, stride = share.lanes_down, share.lanes_across
                element, part = column // output.span, row // share.rows
            state = reduction.reducer.across_lanes(running.state, lanes, stride)
            leads = (lane & (lanes - 1) * stride) == 0 if lanes > 1 else None
            writes = _both(self.inside(down, across - across % self.piece), leads)
            partials = reduction.partials if self.tail.frame.batch is None else reduction.partials[self.batch]
            slot = partials[element, part]
            for i, value in enumerate(state):
                slot[i].store(value, writes)
        self._running.clear()

    def inside(self, down: int | None, across: int | None) -> Value | None:
        """Whether this row and this column exist. None means that they surely do."""
        conditions = [self.where]
        if down is not None and (end := self.row_end) is not None:
            conditions.append(self._once(("row", down), lambda: self.b.value(self.row) + down < end))
        if across is not None and self.check_columns:
            left = max(self.tail.frame.columns - across, 0)
            conditions.append(self._once(("column", across), lambda: self.column < left))
        return self._once(("inside", down, across), lambda: reduce(_both, conditions))

    def pointer(self, name: str, down: int, across: int) -> Pointer:
        """To the buffer's element at this offset, whose `across` counts the accumulator's columns."""
        tail, axes = self.tail, self.tail.axes[name]
        if axes == "n" and tail.frame.period:
            index = ((self.column + across) % tail.frame.period).multiple_of(self.piece)
            return tail.buffers[name][index]
        corner = self._once(("corner", name), lambda: self._corner(name))
        start = self._once(("start", name, down), lambda: corner[down if "m" in axes else 0])
        return start + across // tail.spans[name] if "n" in axes else start

    def fetch(self, name: str, down: int, across: int) -> list[Fetched]:
        """One input's part of a run, in pieces."""
        axes = self.tail.axes[name]
        row = down if "m" in axes else None

        def load(start: int | None, count: int) -> Fetched:
            where = _both(self.inside(row, start), self.tail.is_read(name))
            return fetch(self.pointer(name, down, start or 0), count, where)

        if "n" not in axes:
            return self._once((name, row), lambda: [load(None, 1)])
        count, starts = self.piece // self.tail.spans[name], range(across, across + self.width, self.piece)
        return self._once((name, row, across), lambda: [load(start, count) for start in starts])

    def gather(self, name: str, down: int, across: int, values: Sequence[Value]) -> None:
        """Join one piece's values to this thread's partial results."""
        output, share = self.tail.graph.outputs[name], self.tail.share
        reducer = self.tail.reductions[name].reducer
        # Only the edge that the reduction crosses matters here. Results beyond the other are never stored.
        where = self.inside(None, across) if output.axis else self.inside(down, None)
        if output.axis:
            parts = {(down, across - across % share.columns): values}
        else:
            parts = {(down - down % share.rows, across + i * output.span): [x] for i, x in enumerate(values)}
        for place, part in parts.items():
            running = self._running.setdefault((name, *place), Running(reducer))
            running.add(across if output.axis else down, part, where)

    def _corner(self, name: str) -> Pointer:
        """The patch's first element, as the start of an array of rows."""
        frame, axes, pointer = self.tail.frame, self.tail.axes[name], self.tail.buffers[name]
        if frame.batch is not None:
            pointer = pointer[self.batch]
        if frame.groups is not None and "m" not in axes:
            pointer = pointer[self.group]
        has_rows = "m" in axes and frame.rows is not None
        stride = pointer.strides[0] if has_rows else 0
        if has_rows:
            pointer = pointer[self.row]
        if "n" in axes:
            span = self.tail.spans[name]
            pointer += (self.column // span).multiple_of(self.width // span)
        return replace(pointer, shape=(LARGEST_SIZE,), strides=(stride,))

    def _once(self, key: Any, make: Callable[[], T]) -> T:
        """What `make` emitted for this key before, unless that was in a branch or loop that has ended."""
        if key not in self._remembered or self._remembered[key][0] not in self.b.scopes:
            self._remembered[key] = self.b.scopes[-1], make()
        result: T = self._remembered[key][1]
        return result


class Run:
    """Neighbouring columns of one row, whose loads are under way."""

    def __init__(self, patch: Patch, down: int, across: int, given: Sequence[str]) -> None:
        self.patch, self.down, self.across = patch, down, across
        names = [step.detail.name for step in patch.tail.steps if step.op == "input"]
        self._fetched = {
            name: patch.fetch(name, down, across)
            for name in names
            if name in patch.tail.buffers and name not in given
        }

    def finish(self, acc: Sequence[Value] = ()) -> None:
        """Compute and store."""
        self.store(self.compute(acc))

    def compute(
        self, acc: Sequence[Value] = (), give: Mapping[str, Sequence[Value]] | None = None
    ) -> dict[str, list[Value]]:
        """From an f32 for each column, the f32 values of each output that is not reduced."""
        patch, tail = self.patch, self.patch.tail

        def read(leaf: Term) -> Sequence[Value]:
            if leaf.op == "acc":
                return acc
            if (name := leaf.detail.name) in self._fetched:
                return [value for piece in self._fetched[name] for value in piece.floats()]
            return [tail.scalars[name]] if name in tail.scalars else (give or {})[name]

        values, results = compute(patch.b, tail.steps, read), {}
        for name, output in tail.graph.outputs.items():
            registers = [patch.b.value(value, f32) for value in values[tail.results[name]]]
            results[name] = registers * (patch.width // output.span // len(registers))
        for name in tail.reductions:
            for across, piece in self._pieces(results.pop(name)):
                patch.gather(name, self.down, across, piece)
        if tail.frame.share is None:
            patch.reduce()
        return results

    def store(self, results: Mapping[str, Sequence[Value]]) -> None:
        patch, down = self.patch, self.down
        for name, values in results.items():
            for across, piece in self._pieces(values):
                store(patch.pointer(name, down, across), piece, patch.inside(down, across))

    def _pieces(self, values: Sequence[Value]) -> list[tuple[int, Sequence[Value]]]:
        count = self.patch.width // self.patch.piece
        each = len(values) // count
        return [(self.across + i * self.patch.piece, values[i * each : (i + 1) * each]) for i in range(count)]


def _both(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else a & b
