"""Decoding weights to floats with the matmul's operands: all rows, or those that token ids pick."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxgen.blocks.vectors import VECTOR_BYTES, store_floats
from ptxgen.dtypes import Array, DType, f32, s32, s64, u32, u64
from ptxgen.errors import UsageError
from ptxgen.expr import Size, ceil_div
from ptxgen.formats import WeightFormat
from ptxgen.formats.base import format_option
from ptxgen.options import choice, count, element_type, parsed
from ptxgen.ptx import Builder, select
from ptxgen.registry.common.row_axes import RowAxes, row_axes_option, sample_sizes
from ptxgen.registry.common.sizes import cdiv, next_power_of_two
from ptxgen.registry.matmul.operands.base import WeightOperand
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.operands.codes import ScaledCodes
from ptxgen.registry.quantize.layer import Layer
from ptxgen.variant import Family

_THREADS = 128


def _parse_layer(given: object) -> Layer | None:
    return None if given is None or str(given).strip().lower() == "none" else Layer.parse(given)


@dataclass(frozen=True)
class Dequant:
    k: int = count(4096, "the weights in a row", at_most=2**22)
    n: int = count(4096, "the rows of w")
    format: WeightFormat = format_option("q4_k")
    dtype: DType = element_type(f32, "the type of y")
    index_dtype: DType = element_type(s32, "the type of ids", among=(s32, s64))
    row_axes: int = row_axes_option()
    alignment: int = choice(VECTOR_BYTES, "the max alignment asked of y's address, in bytes", (2, 4, 8, 16))
    layer: Layer | None = parsed(
        None, "in place of k, n and format: the layer that `mixed.pack` made the buffers for", _parse_layer
    )
    gathers: bool = False
    """Whether `ids` pick the rows, as in an embedding. Otherwise every row is decoded."""

    def __post_init__(self) -> None:
        self.format.for_rows_of(self.k)
        if self.layer and (self.k, self.n, self.format) != (Dequant.k, Dequant.n, Dequant.format):
            raise UsageError("a layer says what k, n and format would; leave those out.")
        if self.layer and self.layer.experts:
            raise UsageError("the layer must be one matrix, with no experts.")

    @property
    def weights(self) -> WeightOperand:
        return ScaledCodes.of(self.layer) if self.layer else BlockWeights(self.n, self.k, self.format)


def dequant(b: Builder, p: Dequant) -> None:
    """A thread decodes one segment of a row, and a CTA takes one row or several short ones."""
    w = p.weights
    tokens = RowAxes(b, p.row_axes) if p.gathers else None
    rows: Size = tokens.count if tokens else w.n
    ids = b.input("ids", p.index_dtype, **tokens.layout("ids")) if tokens else None
    buffers = w.declare(b, (), read_early=False)
    width = math.gcd(w.k, max(1, p.alignment // p.dtype.bytes))
    layout = tokens.layout("y", (w.k,), width) if tokens else {"shape": (w.n, w.k)}
    y = b.output("y", p.dtype, align=p.alignment, **layout)

    segments = cdiv(w.k, w.slice_columns)
    per_row = min(next_power_of_two(segments), _THREADS)
    rows_each = _THREADS // per_row
    b.launch(grid=(ceil_div(rows, rows_each), ceil_div(segments, per_row)), block=(per_row, rows_each))
    b.release_next_kernel()
    row, index = b.block.x * rows_each + b.thread.y, b.block.y * per_row + b.thread.x
    b.wait_for_previous_kernel()
    b.exit(where=(row >= rows) | (index >= segments))

    source, exists, token = row, None, tokens.index(row) if tokens else (row,)
    if ids is not None:
        # As an unsigned number, a negative id is a large one.
        wanted = ids[token].load().view(u64 if p.index_dtype == s64 else u32)
        exists = wanted < w.n
        source = select(exists, wanted.to(u32), 0)

    b.comment("Decode this thread's weights of a row")
    out = y[*token]
    for column, weights in w.row_reader(buffers, source)(index):
        values = weights if exists is None else [select(exists, x, 0.0) for x in weights]
        store_floats(out + column, values, b.value(column) < w.k if w.k % w.slice_columns else None)


def reference(p: Dequant, ids: Array | None = None, **buffers: Array) -> Array:
    w = p.weights
    if ids is None:
        return w.dequantize(buffers).astype(p.dtype.numpy)
    exists = (ids >= 0) & (ids < w.n)
    rows = np.where(exists, ids, 0)
    picked = w.dequantize(buffers)[rows] if p.layer else p.format.decode(buffers["w"][rows])
    return np.where(exists[..., None], picked, 0).astype(p.dtype.numpy)


def sample(p: Dequant, rng: "np.random.Generator") -> dict[str, Any]:
    inputs, n = p.weights.sample(rng, ()), p.weights.n
    if p.gathers:
        ids = np.array([*rng.integers(n, size=3), n - 1, -1, n], p.index_dtype.numpy)
        inputs["ids"] = np.resize(ids, tuple(sample_sizes(p.row_axes, len(ids)).values()))
    return inputs


def limit(p: Dequant) -> float:
    """A format's decoding is exact. A layer's weight is a product of up to three numbers, rounded twice."""
    from ptxgen.checking import limit_for

    return limit_for(p.dtype) if p.layer else 0.0


DEQUANT = Family(Dequant, dequant, reference, sample, limit)
