"""Decoding rows of weights, exactly as their format defines."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxgen.blocks.vectors import VECTOR_BYTES, store_floats
from ptxgen.dtypes import Array, DType, f32, s32, s64, u8, u32, u64
from ptxgen.expr import Size, ceil_div
from ptxgen.formats import WeightFormat
from ptxgen.formats.base import format_option
from ptxgen.options import choice, count, element_type
from ptxgen.ptx import Builder, select
from ptxgen.registry.row_axes import RowAxes, row_axes_option, sample_sizes
from ptxgen.variant import Family

_THREADS = 128


@dataclass(frozen=True)
class Dequant:
    k: int = count(4096, "the weights in a row", at_most=2**22)
    n: int = count(4096, "the rows of w")
    format: WeightFormat = format_option("q4_k")
    dtype: DType = element_type(f32, "of y")
    index_dtype: DType = element_type(s32, "of ids", among=(s32, s64))
    row_axes: int = row_axes_option()
    alignment: int = choice(
        VECTOR_BYTES, "the most bytes that the address of y must be a multiple of", (2, 4, 8, 16)
    )
    gathers: bool = False

    def __post_init__(self) -> None:
        self.format.for_rows_of(self.k)


def dequant(b: Builder, p: Dequant) -> None:
    format = p.format.for_rows_of(p.k)
    tokens = RowAxes(b, p.row_axes) if p.gathers else None
    rows: Size = tokens.count if tokens else p.n
    ids = b.input("ids", p.index_dtype, **tokens.layout("ids")) if tokens else None
    w = b.input("w", format.storage, format.shape(p.n, p.k), align=VECTOR_BYTES)
    width = math.gcd(p.k, max(1, p.alignment // p.dtype.bytes))
    layout = tokens.layout("y", (p.k,), width) if tokens else {"shape": (p.n, p.k)}
    y = b.output("y", p.dtype, align=p.alignment, **layout)

    slices = p.k // format.block * format.parts
    across = min(1 << (slices - 1).bit_length(), _THREADS)
    down = _THREADS // across
    b.launch(grid=(ceil_div(rows, down), ceil_div(slices, across)), block=(across, down))
    b.release_next_kernel()
    row, index = b.block.x * down + b.thread.y, b.block.y * across + b.thread.x
    b.wait_for_previous_kernel()
    b.exit(where=(row >= rows) | (index >= slices))

    source, exists, token = row, None, tokens.index(row) if tokens else (row,)
    if ids is not None:
        # As an unsigned number, a negative id is a large one.
        wanted = ids[token].load().view(u64 if p.index_dtype == s64 else u32)
        exists = wanted < p.n
        source = select(exists, wanted.to(u32), 0)

    b.comment(f"Decode one part of a {format} block")
    block = index // format.parts
    out = y[*token, block * format.block]
    for column, weights in format.read_weights(
        w[source].cast(u8) + block * format.block_bytes, index % format.parts
    ):
        store_floats(out + column, weights if exists is None else [select(exists, x, 0.0) for x in weights])


def reference(p: Dequant, w: Array, ids: Array | None = None) -> Array:
    if ids is None:
        return p.format.decode(w).astype(p.dtype.numpy)
    exists = (ids >= 0) & (ids < p.n)
    return np.where(exists[..., None], p.format.decode(w[np.where(exists, ids, 0)]), 0).astype(p.dtype.numpy)


def sample(p: Dequant, rng: "np.random.Generator") -> dict[str, Any]:
    inputs = {"w": p.format.random(rng, p.n, p.k)}
    if p.gathers:
        ids = np.array([*rng.integers(p.n, size=3), p.n - 1, -1, p.n], p.index_dtype.numpy)
        inputs["ids"] = np.resize(ids, tuple(sample_sizes(p.row_axes, len(ids)).values()))
    return inputs


DEQUANT = Family(Dequant, dequant, reference, sample, limit=lambda _: 0.0)
