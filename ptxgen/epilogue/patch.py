"""What one thread does with its fragment of the accumulator: load, compute, store and reduce.

A `Patch` works out addresses once, from a run-time corner. Its `Run`s of neighbouring columns lie at
constant offsets from there, and share the loads that they have in common.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

from ptxgen.dtypes import f32
from ptxgen.epilogue.arithmetic import compute
from ptxgen.epilogue.declarations import Declarations
from ptxgen.epilogue.elements import Fetched, fetch, store
from ptxgen.epilogue.reductions import Running
from ptxgen.epilogue.terms import Term
from ptxgen.ptx import Index, Pointer, Value
from ptxgen.ptx.arguments import LARGEST_SIZE

T = TypeVar("T")


class Patch:
    """One thread's fragment of the accumulator, as the epilogue sees it."""

    def __init__(
        self,
        epilogue: Declarations,
        row: Index,
        column: Index,
        *,
        width: int = 0,
        batch: Index = 0,
        group: Index = 0,
        where: Value | None = None,
        row_end: Index | None = None,
        row_mask: Value | None = None,
        check_rows: bool = True,
        check_columns: bool = True,
    ) -> None:
        """`column` counts the accumulator's columns, and `width` must divide it.

        Nothing is touched outside `where`, nor past the last row (or from `row_end` on) or the last column.
        Turn a check off where the kernel has made it, or where no run can cross that edge. With a
        `row_mask`, there are at most 32 rows, and only those whose bits are set count.
        """
        frame = epilogue.frame
        self.epilogue, self.b, self.width = epilogue, epilogue.b, width or epilogue.width
        self.row, self.column = row, self.b.value(column).multiple_of(self.width)
        self.batch, self.group, self.where, self.row_mask = batch, group, where, row_mask
        self.row_end = (frame.rows if row_end is None else row_end) if check_rows else None
        self.check_columns = check_columns
        self.vector_size = math.gcd(self.width, frame.columns if check_columns else 0, frame.period)
        """How many columns of a run are sure to be inside or outside together."""
        self._remembered: dict[Any, tuple[Any, Any]] = {}
        self._running: dict[tuple[str, int, int], Running] = {}

    def run(self, down: int = 0, across: int = 0, given: Sequence[str] = ()) -> Run:
        """Issue the loads of the run at the row offset `down` and the column offset `across`.

        The inputs named in `given` are not loaded, since the caller passes them to `compute`.
        """
        return Run(self, down, across, given)

    def fetch_vectors(self, offsets: Sequence[tuple[int, int]], registers: int) -> None:
        """Issue now, for the runs at these offsets, the loads of whichever vectors fit in `registers`."""
        epilogue = self.epilogue
        rows, runs = (len(set(axis)) for axis in zip(*offsets, strict=True))
        for name in epilogue.graph.inputs:
            if name in epilogue.buffers and name not in epilogue.tensors:
                span = epilogue.spans.get(name, 1)
                vector_bytes = self.vector_size // span * epilogue.buffers[name].dtype.bytes
                each_run = self.width // self.vector_size * (vector_bytes // 4 or self.vector_size // span)
                needed = {"": 1, "m": rows, "n": runs * each_run}[epilogue.axes[name]]
                if needed <= registers:
                    registers -= needed
                    for row_offset, column_offset in offsets:
                        self.fetch(name, row_offset, column_offset)

    def reduce(self) -> None:
        """After the last run, leave the partial results of any reductions. The whole warp must take part."""
        share, lane = self.epilogue.share, self.b.lane
        for (name, row_offset, column_offset), running in self._running.items():
            reduction, output = self.epilogue.reductions[name], self.epilogue.graph.outputs[name]
            row, column = self.b.value(self.row) + row_offset, self.column + column_offset
            if output.axis:
                lanes, stride, element, part = share.lanes_per_row, 1, row, column // share.columns
            else:
                lanes, stride = share.lanes_per_column, share.lanes_per_row
                element, part = column // output.span, row // share.rows
            state = reduction.reducer.reduce_lanes(running.state, lanes, stride)
            leads = (lane & (lanes - 1) * stride) == 0 if lanes > 1 else None
            writes = _both(self.inside(row_offset, column_offset - column_offset % self.vector_size), leads)
            partials = (
                reduction.partials if self.epilogue.frame.batch is None else reduction.partials[self.batch]
            )
            slot = partials[element, part]
            for i, value in enumerate(state):
                slot[i].store(value, writes)
        self._running.clear()

    def inside(self, row_offset: int | None, column_offset: int | None) -> Value | None:
        """Whether this row and this column exist. None means that they surely do."""
        conditions = [self.where]
        if row_offset is not None and (end := self.row_end) is not None:
            conditions.append(
                self._once(("row", row_offset), lambda: self.b.value(self.row) + row_offset < end)
            )
        if row_offset is not None and (mask := self.row_mask) is not None:
            row = self.b.value(self.row) + row_offset
            conditions.append(self._once(("mask", row_offset), lambda: (mask >> row & 1) != 0))
        if column_offset is not None and self.check_columns:
            left = max(self.epilogue.frame.columns - column_offset, 0)
            conditions.append(self._once(("column", column_offset), lambda: self.column < left))
        return self._once(("inside", row_offset, column_offset), lambda: reduce(_both, conditions))

    def pointer(self, name: str, row_offset: int, column_offset: int) -> Pointer:
        """The address of the buffer's element at this offset, which counts the accumulator's columns."""
        epilogue, axes = self.epilogue, self.epilogue.axes[name]
        if axes == "n" and epilogue.frame.period:
            index = ((self.column + column_offset) % epilogue.frame.period).multiple_of(self.vector_size)
            return epilogue.buffers[name][index]
        corner = self._once(("corner", name), lambda: self._corner(name))
        start = self._once(("start", name, row_offset), lambda: corner[row_offset if "m" in axes else 0])
        return start + column_offset // epilogue.spans[name] if "n" in axes else start

    def fetch(self, name: str, row_offset: int, column_offset: int) -> list[Fetched]:
        """Issue one input's loads for a run, one for each vector."""
        axes = self.epilogue.axes[name]
        row = row_offset if "m" in axes else None

        def load(start: int | None, count: int) -> Fetched:
            where = _both(self.inside(row, start), self.epilogue.is_read(name))
            return fetch(self.pointer(name, row_offset, start or 0), count, where)

        if "n" not in axes:
            return self._once((name, row), lambda: [load(None, 1)])
        count = self.vector_size // self.epilogue.spans[name]
        starts = range(column_offset, column_offset + self.width, self.vector_size)
        return self._once((name, row, column_offset), lambda: [load(start, count) for start in starts])

    def gather(self, name: str, row_offset: int, column_offset: int, values: Sequence[Value]) -> None:
        """Join one vector's values to this thread's partial results."""
        output, share = self.epilogue.graph.outputs[name], self.epilogue.share
        reducer = self.epilogue.reductions[name].reducer
        # Only the edge that the reduction crosses matters here. Results beyond the other are never stored.
        where = self.inside(None, column_offset) if output.axis else self.inside(row_offset, None)
        if output.axis:
            parts = {(row_offset, column_offset - column_offset % share.columns): values}
        else:
            parts = {
                (row_offset - row_offset % share.rows, column_offset + i * output.span): [x]
                for i, x in enumerate(values)
            }
        for origin, part in parts.items():
            running = self._running.setdefault((name, *origin), Running(reducer))
            running.add(column_offset if output.axis else row_offset, part, where)

    def _corner(self, name: str) -> Pointer:
        """The patch's first element, as the start of an array of rows."""
        frame, axes, pointer = self.epilogue.frame, self.epilogue.axes[name], self.epilogue.buffers[name]
        if frame.batch is not None:
            pointer = pointer[self.batch]
        if frame.groups is not None and "m" not in axes:
            pointer = pointer[self.group]
        has_rows = "m" in axes and frame.rows is not None
        stride = pointer.strides[0] if has_rows else 0
        if has_rows:
            pointer = pointer[self.row]
        if "n" in axes:
            span = self.epilogue.spans[name]
            pointer += (self.column // span).multiple_of(self.width // span)
        return replace(pointer, shape=(LARGEST_SIZE,), strides=(stride,))

    def _once(self, key: Any, make: Callable[[], T]) -> T:
        """What `make` emitted for this key before, unless that was in a branch or loop that has ended."""
        if key not in self._remembered or self._remembered[key][0] not in self.b.scopes:
            self._remembered[key] = self.b.scopes[-1], make()
        result: T = self._remembered[key][1]
        return result


class Run:
    """Neighbouring columns of one row, whose loads are in flight."""

    def __init__(self, patch: Patch, row_offset: int, column_offset: int, given: Sequence[str]) -> None:
        self.patch, self.row_offset, self.column_offset = patch, row_offset, column_offset
        names = [step.detail.name for step in patch.epilogue.steps if step.op == "input"]
        self._fetched = {
            name: patch.fetch(name, row_offset, column_offset)
            for name in names
            if name in patch.epilogue.buffers and name not in given
        }

    def finish(self, acc: Sequence[Value] = ()) -> None:
        """Compute and store."""
        self.store(self.compute(acc))

    def compute(
        self, acc: Sequence[Value] = (), give: Mapping[str, Sequence[Value]] | None = None
    ) -> dict[str, list[Value]]:
        """Take an f32 accumulator for each column, and give the f32 values of each unreduced output."""
        patch, epilogue = self.patch, self.patch.epilogue

        def read(leaf: Term) -> Sequence[Value]:
            if leaf.op == "acc":
                return acc
            if (name := leaf.detail.name) in self._fetched:
                return [value for vector in self._fetched[name] for value in vector.floats()]
            return [epilogue.scalars[name]] if name in epilogue.scalars else (give or {})[name]

        values, results = compute(patch.b, epilogue.steps, read), {}
        for name, output in epilogue.graph.outputs.items():
            registers = [patch.b.value(value, f32) for value in values[epilogue.results[name]]]
            results[name] = registers * (patch.width // output.span // len(registers))
        for name in epilogue.reductions:
            for column_offset, vector in self._vectors(results.pop(name)):
                patch.gather(name, self.row_offset, column_offset, vector)
        if epilogue.frame.share is None:
            patch.reduce()
        return results

    def store(self, results: Mapping[str, Sequence[Value]]) -> None:
        patch, row_offset = self.patch, self.row_offset
        for name, values in results.items():
            for column_offset, vector in self._vectors(values):
                store(
                    patch.pointer(name, row_offset, column_offset),
                    vector,
                    patch.inside(row_offset, column_offset),
                )

    def _vectors(self, values: Sequence[Value]) -> list[tuple[int, Sequence[Value]]]:
        count = self.patch.width // self.patch.vector_size
        each = len(values) // count
        return [
            (self.column_offset + i * self.patch.vector_size, values[i * each : (i + 1) * each])
            for i in range(count)
        ]


def _both(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else a & b
