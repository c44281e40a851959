"""Picking the rows and columns of activations by indices on the device, as act-order weights need."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxgen.dtypes import Array, DType, f32, s32, u16, u32
from ptxgen.errors import UsageError
from ptxgen.expr import ceil_div
from ptxgen.options import count, element_type, flag
from ptxgen.ptx import Builder, Pointer, Value, minimum, select
from ptxgen.registry.common.sizes import cdiv, round_up
from ptxgen.registry.common.strides import row_strides
from ptxgen.registry.quantize.layer import MAX_MATRICES
from ptxgen.variant import Family

_THREADS = 512
_COLUMNS_PER_THREAD = 8
"""With this many, a CTA covers enough of a row for most of its scattered loads to hit L1."""
_MAX_ROW_LENGTH = 2**24


@dataclass(frozen=True)
class Gather:
    k: int = count(4096, "the columns of y", at_most=_MAX_ROW_LENGTH)
    x_columns: int = count(0, "the columns of x, if not k", 0, _MAX_ROW_LENGTH)
    dtype: DType = element_type(f32, "the type of x and y")
    permuted: bool = flag(True, "column j of y is column order[j] of x")
    indexed: bool = flag(False, "row i of y is row indices[i] of x")
    experts: int = count(0, "rows offsets[e] to offsets[e + 1] of y follow order[e]", 0, MAX_MATRICES)

    def __post_init__(self) -> None:
        if not self.permuted and (self.experts or self.x_columns not in (0, self.k)):
            raise UsageError("experts and x_columns describe `order`, so they need permuted.")

    @property
    def order_shape(self) -> tuple[int, ...]:
        return (self.experts, self.k) if self.experts else (self.k,)


def gather(b: Builder, p: Gather) -> None:
    rows, x_columns = b.size("rows"), p.x_columns or p.k
    x_rows = b.size("x_rows") if p.indexed else rows
    x = b.input("x", p.dtype, (x_rows, x_columns), strides=row_strides(b, "x", True))
    indices = b.input("indices", s32, (rows,)) if p.indexed else None
    offsets = b.input("offsets", s32, (p.experts + 1,)) if p.experts else None
    order = b.input("order", s32, p.order_shape) if p.permuted else None
    y = b.output("y", p.dtype, (rows, p.k), strides=row_strides(b, "y", True))
    threads = min(_THREADS, round_up(p.k, 32))
    cta_columns = threads * min(_COLUMNS_PER_THREAD, cdiv(p.k, threads))
    b.launch((rows, ceil_div(p.k, cta_columns)), threads)
    b.release_next_kernel()
    row, first = b.block.x, b.block.y * cta_columns + b.thread.x
    b.wait_for_previous_kernel()

    b.comment("Read the indices. As unsigned numbers, negative ones are out of range")
    source = indices[row].load().view(u32) if indices else row
    if order and offsets:
        order = order[_expert_of(b, row, offsets, p.experts)]
    columns = [first + offset for offset in range(0, cta_columns, threads)]
    picked = [order[c].load(c < p.k, otherwise=-1).view(u32) for c in columns] if order else columns

    b.comment("Copy the elements as bits")
    bits = u32 if p.dtype == f32 else u16
    from_row, to_row, has_row = x[source].cast(bits), y[row].cast(bits), source < x_rows
    values = [from_row[column].load(has_row & (column < x_columns)) for column in picked]
    for column, value in zip(columns, values, strict=True):
        to_row[column].store(value, column < p.k)


def _expert_of(b: Builder, row: Value, offsets: Pointer, experts: int) -> Value:
    """Find a row's expert by binary search: the last one whose offset is not past the row."""
    expert = b.value(0)
    for power in reversed(range((experts - 1).bit_length())):
        later = minimum(expert + (1 << power), experts - 1)
        expert = select(offsets[later].load() <= row.view(s32), later, expert)
    return expert


def _reference(p: Gather, x: Array, indices: Any = None, offsets: Any = None, order: Any = None) -> Array:
    rows = np.arange(len(x)) if indices is None else indices
    columns = np.arange(p.k) if order is None else order
    if p.experts:
        columns = order[np.searchsorted(offsets[1:-1], np.arange(len(rows)), side="right")]
    height, width = x.shape
    return np.asarray(np.pad(x, (0, 1))[rows.clip(-1, height)[:, None], columns.clip(-1, width)])


def _sample(p: Gather, rng: "np.random.Generator") -> dict[str, Any]:
    rows, x_rows = 7, 3
    inputs: dict[str, Any] = {"rows": rows}
    if p.permuted:
        inputs["order"] = rng.integers(-1, (p.x_columns or p.k) + 1, p.order_shape, np.int32)
    if p.indexed:
        inputs |= {"x_rows": x_rows, "indices": rng.integers(-1, x_rows + 1, rows, np.int32)}
    if p.experts:
        inputs["offsets"] = np.sort(rng.integers(0, rows + 1, p.experts + 1, np.int32))
    return inputs


GATHER = Family(Gather, gather, _reference, _sample, limit=lambda p: 0.0)
