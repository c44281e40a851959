"""Argmax: of whole rows in one launch, or of one long array in two."""

from dataclasses import dataclass

import numpy as np

from ptxgen import options
from ptxgen.blocks.argmax import argmax
from ptxgen.blocks.row_tile import RowLaunch, RowSchedule
from ptxgen.dtypes import Array, DType, f32, s32, s64
from ptxgen.ptx import Builder
from ptxgen.registry.common.row_options import MAX_ROW_LENGTH, ElementsPerThread, RowBuffers, RowOptions
from ptxgen.registry.common.sizes import cdiv
from ptxgen.variant import Family

RUN = 1024
"""How many neighbouring elements of x each of ArgMax's partial results covers."""

_PER_THREAD = ElementsPerThread(small_m=8, large_m=32, limit=64, rereads=False)
_RUN_THREADS = 128


@dataclass(frozen=True)
class ArgMax(RowOptions):
    length: int = options.count(32000, "The elements in a row.", at_most=MAX_ROW_LENGTH)
    index_dtype: DType = options.element_type(s32, "The type of the result.", (s32, s64))


def whole_rows(b: Builder, p: ArgMax) -> None:
    buffers = RowBuffers(b, p, p.length)
    x, index = buffers.input("x"), b.output("index", p.index_dtype, **buffers.rows.layout("index"))
    rows = RowLaunch(b, p.schedule(b, p.length, _PER_THREAD), buffers.rows.count)
    row = buffers.rows.index(rows.index)
    _, column = argmax(rows.load(x[row]))
    index[row].store(column.to(p.index_dtype), where=rows.leader)


def runs(b: Builder, p: ArgMax) -> None:
    """The first of two launches over one long array: a CTA finds the best of each `RUN` elements."""
    width, count = p.width(p.length), cdiv(p.length, RUN)
    x = b.input("x", p.dtype, (p.length,), align=width * p.dtype.bytes)
    values, indices = b.output("values", f32, (count,)), b.output("indices", s32, (count,))
    schedule = RowSchedule(RUN, width, _RUN_THREADS, 1, RUN // _RUN_THREADS // width)
    rows = RowLaunch(b, schedule, count, (lambda run: p.length - run * RUN) if p.length % RUN else None)
    start = rows.index * RUN
    value, column = argmax(rows.load(x[start]))
    with b.when(rows.leader):
        values[rows.index].store(value)
        indices[rows.index].store((start + column).to(s32))


def final(b: Builder, p: ArgMax) -> None:
    """The second launch, which finds the best of the first one's results."""
    values = b.input("values", f32, (p.length,), align=p.width(p.length) * f32.bytes)
    indices, index = b.input("indices", s32, (p.length,)), b.output("index", s32, (1,))
    rows = RowLaunch(b, p.schedule(b, p.length, _PER_THREAD), 1)
    _, run = argmax(rows.load(values))
    with b.when(rows.leader):
        index.store(indices[run].load())


def _runs_reference(p: ArgMax, x: Array) -> dict[str, Array]:
    padded = np.pad(x, (0, -len(x) % RUN), constant_values=-np.inf).reshape(-1, RUN)
    indices = padded.argmax(axis=1) + RUN * np.arange(len(padded))
    return {"values": x[indices], "indices": indices}


WHOLE_ROWS = Family(
    ArgMax, whole_rows, lambda p, x, **strides: x.argmax(axis=-1), sample=lambda p, rng: p.sample_sizes
)
RUNS = Family(ArgMax, runs, _runs_reference, limit=lambda p: 0.0)
FINAL = Family(ArgMax, final, lambda p, values, indices: indices[[values.argmax()]])
