"""Elementwise kernels: an epilogue with no matrix product before it, over one vector or over rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxgen import epilogue as ep
from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import Array, DType, f32
from ptxgen.epilogue.reductions import Share
from ptxgen.errors import UsageError
from ptxgen.expr import ceil_div
from ptxgen.options import LARGEST_COUNT, choice, count, element_type, flag, parsed
from ptxgen.ptx import Builder, fma
from ptxgen.registry.common.sizes import next_power_of_two
from ptxgen.variant import Family

_THREADS = 256
_MAX_RUNS = 4


def _of_tensors(given: Any) -> ep.Epilogue:
    epilogue = ep.Epilogue(given).reading("x")
    if not any(source.kind is ep.Tensor for source in epilogue.inputs.values()):
        raise UsageError("the expression reads no tensor; `acc` stands for the input `x`.")
    return epilogue


@dataclass(frozen=True)
class Map:
    n: int = count(4096, "elements, or those of one row")
    dtype: DType = element_type(f32, "the type of the inputs and outputs")
    batch_size: int = count(LARGEST_COUNT, "the max rows of one launch")
    bias_size: int = count(0, "elements of the bias, which repeats")
    epilogue: ep.Epilogue = parsed(
        _of_tensors("gelu"),
        "a ready-made epilogue's name, or an expression whose `acc` is the input x",
        _of_tensors,
    )
    strided: bool = flag(False, "take each array's row stride at run time")
    align: int = choice(
        VECTOR_BYTES, "the max bytes of one access, which must divide addresses", (2, 4, 8, 16)
    )
    batched: bool = flag(False, "give each array a leading axis of `batches`, with a run-time stride")

    def __post_init__(self) -> None:
        if self.align < self.dtype.bytes:
            raise UsageError(f"align must be at least the {self.dtype.bytes} bytes of one {self.dtype}.")

    @property
    def vector(self) -> int:
        return self.align // self.dtype.bytes


def map_vector(b: Builder, p: Map) -> None:
    """A thread takes one vector of a flat array, and at most one of the elements left over at its end."""
    epilogue = p.epilogue.declare(
        b, rows=None, columns=p.n, dtype=p.dtype, width=p.vector, period=p.bias_size
    )
    vectors, rest = divmod(p.n, p.vector)
    b.launch(max(1, math.ceil(vectors / _THREADS)), _THREADS)
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    index = fma(b.block.x, _THREADS, b.thread.x)
    if vectors:
        b.comment(f"{p.vector} elements per thread")
        with b.when(index < vectors if vectors % _THREADS else None):
            epilogue.run(0, index * p.vector, check_columns=False).finish()
    if rest:
        b.comment(f"the last {rest}, one per thread")
        with b.when(index < rest):
            epilogue.run(0, index + vectors * p.vector, width=1, check_columns=False).finish()


def map_rows(b: Builder, p: Map) -> None:
    """A CTA takes some columns of one long row, or several short rows."""
    width = max(math.gcd(p.vector, p.n), p.epilogue.span)
    row_runs = math.ceil(p.n / width)
    lanes = min(_THREADS, next_power_of_two(row_runs))
    runs = min(VECTOR_BYTES // (width * p.dtype.bytes), _MAX_RUNS, math.ceil(row_runs / lanes))
    tile_columns, tile_rows = runs * lanes * width, _THREADS // lanes
    tiles_per_row = math.ceil(p.n / tile_columns)

    rows = b.size("batch_size", p.batch_size)
    batches = b.size("batches") if p.batched else None
    share = Share(1, min(lanes, 32) * width, lanes_per_row=min(lanes, 32))
    epilogue = p.epilogue.declare(
        b,
        rows=rows,
        columns=p.n,
        dtype=p.dtype,
        width=width,
        align=int(width > p.vector),  # a gated pair that is wider than an access is read in halves
        row_strides=p.strided,
        batch=batches,
        share=share,
    )
    ctas = ceil_div(rows, tile_rows) * tiles_per_row
    b.launch(ctas if batches is None else ctas * batches, _THREADS)
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    batch, tile = (b.block.x // ctas, b.block.x % ctas) if p.batched else (0, b.block.x)
    row = fma(tile // tiles_per_row, tile_rows, b.thread.x // lanes)
    column = fma(tile % tiles_per_row, tile_columns, b.thread.x % lanes * width)
    patch = epilogue.patch(
        row, column, batch=batch, check_rows=tile_rows > 1, check_columns=p.n % tile_columns > 0
    )
    b.comment("load")
    loaded = [patch.run(0, offset) for offset in range(0, tile_columns, lanes * width)]
    b.comment("compute and store")
    for run in loaded:
        run.finish()
    patch.reduce()
    epilogue.finish_reductions()


def reference(p: Map, **inputs: Any) -> dict[str, Array]:
    if p.bias_size:
        inputs["bias"] = np.resize(inputs["bias"], p.n)
    tensor = next(inputs[name] for name, source in p.epilogue.inputs.items() if source.kind is ep.Tensor)
    return p.epilogue.reference(np.broadcast_to(0.0, (*tensor.shape[:-1], p.n)), inputs)


VECTOR, ROWS = (
    Family(Map, build, reference, lambda p, rng: p.epilogue.sample(rng), lambda p: p.epilogue.limits(p.dtype))
    for build in (map_vector, map_rows)
)
