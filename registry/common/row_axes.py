"""Rows that lie along several strided axes, as the heads `qkv[:, :4]` of an array `[tokens, 8, 64]` do.

A kernel numbers its rows from 0 as if they lay along one axis, and `RowAxes.index` finds a row's coordinates.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from ptxgen.expr import Size
from ptxgen.options import LARGEST_COUNT, count
from ptxgen.ptx import Builder, Value
from ptxgen.ptx.pointers import dense_strides

MAX_ROW_AXES = 4


def row_axes_option() -> int:
    """Declare the parameter `row_axes`. It changes the launch arguments, so it is off by default."""
    return count(
        0,
        "Spread the rows, fewer than 2^31 in all, over this many leading axes with run-time strides.",
        at_least=0,
        at_most=MAX_ROW_AXES,
    )


def sample_sizes(axes: int, rows: int, name: str = "rows") -> dict[str, int]:
    """Give `verify` an extent for each axis, by its argument's name. The last axis has `rows`."""
    *outer, last = _size_names(axes, name)
    return dict.fromkeys(outer, min(rows, 2)) | {last: rows}


class RowAxes:
    """A kernel's row axes. Their extents are the size `name`, or `name_0`, `name_1` and so on."""

    def __init__(self, b: Builder, axes: int, name: str = "rows", at_most: int = LARGEST_COUNT) -> None:
        self._b, self.axes = b, axes
        self.shape: tuple[Size, ...] = tuple(b.size(size, at_most) for size in _size_names(axes, name))
        self.count: Size = reduce(operator.mul, self.shape)

    def strides(self, name: str, multiple_of: int = 1) -> list[Size]:
        """Declare an array's stride along each axis: `name_stride_0`, `name_stride_1` and so on."""
        return [self._b.size(f"{name}_stride_{axis}", multiple_of=multiple_of) for axis in range(self.axes)]

    def layout(self, name: str, row: Sequence[int] = (), multiple_of: int = 1) -> dict[str, Any]:
        """Give the `shape` and `strides` of an array whose rows are dense and have the shape `row`."""
        strides = [*self.strides(name, multiple_of), *dense_strides(row)] if self.axes else None
        return {"shape": (*self.shape, *row), "strides": strides}

    def index(self, row: Value) -> tuple[Value, ...]:
        """Find a row's coordinates. A row past the last one is out of range on the first axis."""
        inner: list[Value] = []
        for extent in reversed(self.shape[1:]):
            quotient = row // extent
            inner.insert(0, row - quotient * extent)
            row = quotient
        return (row, *inner)


def _size_names(axes: int, name: str) -> list[str]:
    return [f"{name}_{axis}" for axis in range(axes)] if axes > 1 else [name]
