"""To and from Q8 activations. Both take any number of rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ptxgen.blocks import q8
from ptxgen.blocks.vectors import VECTOR_BYTES, load_floats, store_floats, store_words
from ptxgen.dtypes import Array, DType, f32, s8, u64
from ptxgen.epilogue.elements import fetch
from ptxgen.errors import UsageError
from ptxgen.expr import Expr, ceil_div
from ptxgen.options import count, element_type
from ptxgen.ptx import Builder, Value, fma
from ptxgen.variant import Family

_THREADS = 256


@dataclass(frozen=True)
class Q8:
    n: int = count(4096, f"elements of a row, a multiple of {q8.BLOCK}")
    dtype: DType = element_type(f32, "the type of the floats")

    def __post_init__(self) -> None:
        if self.n % q8.BLOCK:
            raise UsageError(f"n must be a multiple of Q8's block of {q8.BLOCK}, not {self.n}.")

    @property
    def vector_size(self) -> int:
        """The elements per thread."""
        return VECTOR_BYTES // self.dtype.bytes


class _Position(NamedTuple):
    element: Value
    block: Value
    inside: Value


def _start(b: Builder, p: Q8, rows: Expr) -> _Position:
    """Launch, and find this thread's elements. The rows are dense, so they count as one long vector."""
    b.launch(ceil_div(rows * p.n, _THREADS * p.vector_size), _THREADS)
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    element = fma(b.block.x.to(u64), _THREADS, b.thread.x.to(u64)) * p.vector_size
    return _Position(element, element // q8.BLOCK, element < rows * p.n)


def quantise(b: Builder, p: Q8) -> None:
    rows = b.size("rows")
    x = b.input("x", p.dtype, (rows, p.n), align=VECTOR_BYTES)
    xq = b.output("xq", s8, (rows, p.n), align=p.vector_size)
    x_scale = b.output("x_scale", f32, (rows, p.n // q8.BLOCK))
    element, block, inside = _start(b, p, rows)
    lanes = q8.BLOCK // p.vector_size
    b.comment(f"{lanes} lanes share a Q8 block")
    integers, scale = q8.quantise(load_floats(x + element, p.vector_size, inside))
    store_words(xq + element, q8.pack_bytes(integers), inside)
    (x_scale + block).store(scale, inside & (b.lane % lanes == 0))


def dequantise(b: Builder, p: Q8) -> None:
    rows = b.size("rows")
    xq = b.input("xq", s8, (rows, p.n), align=p.vector_size)
    x_scale = b.input("x_scale", f32, (rows, p.n // q8.BLOCK))
    y = b.output("y", p.dtype, (rows, p.n), align=VECTOR_BYTES)
    element, block, inside = _start(b, p, rows)
    b.exit(~inside)
    b.comment(f"{p.vector_size} elements per thread")
    integers, scale = fetch(xq + element, p.vector_size), (x_scale + block).load()
    store_floats(y + element, [value * scale for value in integers.floats()])


def _quantised(p: Q8, x: Array) -> dict[str, Array]:
    return dict(zip(("xq", "x_scale"), q8.quantise_array(x), strict=True))


def _dequantised(p: Q8, xq: Array, x_scale: Array) -> Array:
    return q8.dequantise_array(xq, x_scale).astype(np.float32).astype(np.float64)


Q8_QUANTIZE = Family(Q8, quantise, _quantised, limit=lambda p: 0.0)
Q8_DEQUANT = Family(Q8, dequantise, _dequantised, limit=lambda p: 0.0)
