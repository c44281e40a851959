"""An epilogue inside one kernel: its arguments there, and the steps that its threads will run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import DType, f32
from ptxgen.epilogue.graph import GraphOutput, TermGraph
from ptxgen.epilogue.lowering import lower
from ptxgen.epilogue.reductions import Reduction, Share, launch_finish
from ptxgen.epilogue.terms import EpilogueError, Input, Scalar, Tensor, in_order
from ptxgen.expr import Size, ceil_div
from ptxgen.ptx import Builder, Pointer, Value
from ptxgen.ptx.pointers import dense_strides


@dataclass(frozen=True, kw_only=True)
class Frame:
    """What a kernel tells an epilogue about its accumulator."""

    rows: Size | None
    """None if the kernel's buffers have no row axis."""
    columns: int
    """How many columns the accumulator has. A gated output has half as many."""
    dtype: DType
    """The element type of the inputs and outputs that state none."""
    width: int = 0
    """How many neighbouring columns a thread takes at a time: a power of two, by default the smallest."""
    align: int = 0
    """The tensors' alignment in bytes. By default it is that of a vector of `width` columns."""
    batch: Size | None = None
    """Gives every buffer a leading axis. Each input's stride along it is a run-time size, which may be 0."""
    groups: Size | None = None
    """Gives per-column vectors and device scalars a leading axis, for rows that come in groups."""
    group_strides: bool = False
    """Makes each per-column vector's stride along that axis a run-time size."""
    row_strides: bool = False
    """Makes each tensor's row stride a run-time size."""
    period: int = 0
    """Makes per-column vectors this long. They then repeat along a row."""
    share: Share | None = None
    """Which lanes reduce together. Without it, each run leaves a partial result of its own."""
    quick: bool = False
    """Allows the hardware's tanh where no output is wider than 16 bits."""


class Declarations:
    """Declares the epilogue's buffers and scalars on a builder, and lowers its graph to steps."""

    def __init__(self, b: Builder, graph: TermGraph, frame: Frame) -> None:
        self.b, self.graph, self.frame = b, graph, frame
        self.width = frame.width or graph.span
        self.share = frame.share or Share(1, self.width)
        self._check()
        self.scalars: dict[str, Value] = {}
        self.buffers: dict[str, Pointer] = {}
        """The inputs in memory and the outputs that are not reduced."""
        self.reductions: dict[str, Reduction] = {}
        self.axes = {name: source.kind.axes for name, source in graph.inputs.items()}
        self.spans = dict(graph.spans)
        for source in graph.inputs.values():
            self._declare_input(source)
        for output in graph.outputs.values():
            (self._declare_reduction if output.reduction else self._declare_output)(output)
        narrow = all((output.dtype or frame.dtype).bits <= 16 for output in graph.outputs.values())
        self.results = lower(graph, frame.quick and narrow)
        self.steps = in_order(self.results.values())

    @property
    def outputs(self) -> dict[str, Pointer]:
        """The outputs that are not reduced."""
        return {name: self.buffers[name] for name in self.graph.outputs if name in self.buffers}

    @property
    def tensors(self) -> dict[str, Pointer]:
        """The buffers of which every element is read: tensor inputs, and outputs that are added into."""
        read = [step.detail.name for step in self.steps if step.op == "input" and step.detail.kind is Tensor]
        return {name: self.buffers[name] for name in read}

    def is_read(self, name: str) -> Value | None:
        """Whether this launch reads the input at all. None means that it surely does."""
        switch = self.graph.switch_of(name)
        return self.scalars[switch] != 0 if switch else None

    def finish_reductions(self) -> None:
        """Call this last: it adds a launch if the epilogue has reductions."""
        if self.reductions:
            launch_finish(self.b, list(self.reductions.values()))

    def _check(self) -> None:
        frame, span = self.frame, self.graph.span
        if frame.columns % span:
            raise EpilogueError(
                f"a gated epilogue pairs the columns, so {frame.columns} of them will not do."
            )
        if self.width % span:
            raise EpilogueError("this kernel holds no neighbouring columns, so it cannot fuse a gated form.")
        if frame.groups is not None and any(o.reduction and not o.axis for o in self.graph.outputs.values()):
            raise EpilogueError("a reduction over rows (axis 0) would mix the groups, so it cannot be fused.")

    def _declare_input(self, source: Input) -> None:
        self._check_free(source.name)
        if source.kind is Scalar:
            self.scalars[source.name] = self.b.scalar(source.name, f32)
            return
        dtype = source.dtype or self.frame.dtype
        self.buffers[source.name] = self.b.input(source.name, dtype, **self._layout(source.name, dtype))

    def _declare_output(self, output: GraphOutput) -> None:
        name, dtype = output.name, output.dtype or self.frame.dtype
        self._check_free(name)
        self.axes[name], self.spans[name] = "mn", output.span
        layout = self._layout(name, dtype)
        if output.adds:
            self.buffers[name] = self.b.inout(name, dtype, **layout)
            return
        alike = [
            other
            for other, source in self.graph.inputs.items()
            if source.kind is Tensor
            and (self.buffers[other].dtype, self.spans[other]) == (dtype, output.span)
        ]
        self.buffers[name] = self.b.output(name, dtype, may_alias=alike, **layout)

    def _declare_reduction(self, output: GraphOutput) -> None:
        self._check_free(output.name)
        frame = self.frame
        rows: Size = 1 if frame.rows is None else frame.rows
        columns: Size = frame.columns // output.span
        if output.axis:
            length, extent, parts = rows, columns, ceil_div(frame.columns, self.share.columns)
        else:
            length, extent, parts = columns, rows, ceil_div(rows, self.share.rows)
        shape = (length,) if frame.batch is None else (frame.batch, length)
        self.reductions[output.name] = Reduction(self.b, output.name, output.reduction, shape, extent, parts)

    def _check_free(self, name: str) -> None:
        if name in self.b.arguments:
            raise EpilogueError(f"the kernel has an argument `{name}` of its own; choose another name.")

    def _layout(self, name: str, dtype: DType) -> dict[str, Any]:
        """A buffer's shape, strides and alignment."""
        frame, axes, span = self.frame, self.axes[name], self.spans.get(name, 1)
        columns = (frame.period if axes == "n" and frame.period else frame.columns) // span
        extents = {"m": frame.rows, "n": columns}
        shape: list[Size] = [extent for axis in axes if (extent := extents[axis]) is not None]
        if frame.groups is not None and "m" not in axes:
            shape.insert(0, frame.groups)
        if not shape and (axes or frame.batch is None):
            shape = [1]
        align = self._alignment(axes, shape, span, dtype)
        strides = list(dense_strides(shape))
        if len(shape) == 2 and (frame.row_strides if axes == "mn" else frame.group_strides):
            strides[0] = self.b.size(f"{name}_stride", multiple_of=align // dtype.bytes)
        if frame.batch is not None:
            shape = [frame.batch, *shape]
            strides.insert(0, self.b.size(f"{name}_batch_stride", multiple_of=align // dtype.bytes))
        return {"shape": shape, "strides": strides, "align": align}

    def _alignment(self, axes: str, shape: Sequence[Size], span: int, dtype: DType) -> int:
        if "n" not in axes:
            return dtype.bytes
        stated = self.frame.align * (axes == "mn")
        wanted = max(stated or min(self.width // span * dtype.bytes, VECTOR_BYTES), dtype.bytes)
        is_one_row = len(shape) == 1 and self.frame.batch is None
        assert isinstance(shape[-1], int)
        return wanted if is_one_row else math.gcd(wanted, shape[-1] * dtype.bytes)
