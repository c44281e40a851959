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
    dtype: DType = element_type(f32, "of the inputs and outputs")
    batch_size: int = count(LARGEST_COUNT, "the most rows of one launch")
    bias_size: int = count(0, "elements of the bias, which repeats")
    epilogue: ep.Epilogue = parsed(
        _of_tensors("gelu"),
        "a ready-made tail's name, or an expression whose `acc` is the input x",
        _of_tensors,
    )
    strided: bool = flag(False, "take each array's row stride at run time")
    align: int = choice(
        VECTOR_BYTES, "the most bytes of one access, which must divide addresses", (2, 4, 8, 16)
    )
    batched: bool = flag(False, "give each array a leading axis of `batches`, with a run-time stride")

    def __post_init__(self) -> None:
        if self.align < self.dtype.bytes:
            raise UsageError(f"align must be at least the {self.dtype.bytes} bytes of one {self.dtype}.")

    @property
    def vector(self) -> int:
        return self.align // self.dtype.bytes


def map_vector(b: Builder, p: Map) -> None:
    tail = p.epilogue.declare(b, rows=None, columns=p.n, dtype=p.dtype, width=p.vector, period=p.bias_size)
    vectors, rest = divmod(p.n, p.vector)
    b.launch(max(1, math.ceil(vectors / _THREADS)), _THREADS)
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    index = fma(b.block.x, _THREADS, b.thread.x)
    if vectors:
        b.comment(f"{p.vector} elements a thread")
        with b.when(index < vectors if vectors % _THREADS else None):
            tail.run(0, index * p.vector, check_columns=False).finish()
    if rest:
        b.comment(f"the last {rest}, one a thread")
        with b.when(index < rest):
            tail.run(0, index + vectors * p.vector, width=1, check_columns=False).finish()


def map_rows(b: Builder, p: Map) -> None:
    """A block takes a stretch of one long row, or several short rows."""
    width = max(math.gcd(p.vector, p.n), p.epilogue.span)
    row_runs = math.ceil(p.n / width)
    lanes = min(_THREADS, 1 << (row_runs - 1).bit_length())
    runs = min(VECTOR_BYTES // (width * p.dtype.bytes), _MAX_RUNS, math.ceil(row_runs / lanes))
    stretch, block_rows = runs * lanes * width, _THREADS // lanes
    stretches = math.ceil(p.n / stretch)

    rows = b.size("batch_size", p.batch_size)
    batches = b.size("batches") if p.batched else None
    share = Share(1, min(lanes, 32) * width, lanes_across=min(lanes, 32))
    tail = p.epilogue.declare(
        b,
        rows=rows,
        columns=p.n,
        dtype=p.dtype,
        width=width,
        row_strides=p.strided,
        batch=batches,
        share=share,
    )
    blocks = ceil_div(rows, block_rows) * stretches
    b.launch(blocks if batches is None else blocks * batches, _THREADS)
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    batch, block = (b.block.x // blocks, b.block.x % blocks) if p.batched else (0, b.block.x)
    row = fma(block // stretches, block_rows, b.thread.x // lanes)
    column = fma(block % stretches, stretch, b.thread.x % lanes * width)
    patch = tail.patch(row, column, batch=batch, check_rows=block_rows > 1, check_columns=p.n % stretch > 0)
    b.comment("load")
    loaded = [patch.run(across=across) for across in range(0, stretch, lanes * width)]
    b.comment("compute and store")
    for run in loaded:
        run.finish()
    patch.reduce()
    tail.finish_reductions()


def reference(p: Map, **inputs: Any) -> dict[str, Array]:
    if p.bias_size:
        inputs["bias"] = np.resize(inputs["bias"], p.n)
    tensor = next(inputs[name] for name, source in p.epilogue.inputs.items() if source.kind is ep.Tensor)
    return p.epilogue.reference(np.broadcast_to(0.0, (*tensor.shape[:-1], p.n)), inputs)


VECTOR, ROWS = (
    Family(Map, build, reference, lambda p, rng: p.epilogue.sample(rng), lambda p: p.epilogue.limits(p.dtype))
    for build in (map_vector, map_rows)
)
