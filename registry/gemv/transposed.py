"""y = x · w for f32 weights stored as `[k, n]`, so that neighbouring threads take neighbouring outputs."""

import math
from dataclasses import dataclass

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import Array, DType, f32
from ptxgen.expr import ceil_div
from ptxgen.options import count, element_type
from ptxgen.ptx import Builder, Pointer, Value, Var, fma
from ptxgen.variant import Family

_LINE = 32
"""The floats of a cache line, which are a tuned block's outputs."""
_THREADS = 512
_LOADS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Transposed:
    k: int = count(4096, "the length of x, and the rows of w", at_most=2**30)
    n: int = count(4096, "the columns of w, and the length of y", at_most=2**30)
    dtype: DType = element_type(f32, "of x and y")


def _declare(b: Builder, p: Transposed, width: int) -> tuple[Pointer, Pointer, Pointer]:
    x, w = b.input("x", p.dtype, (p.k,)), b.input("w", f32, (p.k, p.n), align=4 * width)
    return x, w, b.output("y", p.dtype, (p.n,))


def simple(b: Builder, p: Transposed) -> None:
    x, w, y = _declare(b, p, width=1)
    b.launch(ceil_div(p.n, 128), 128)
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    column = b.block.x * 128 + b.thread.x
    with b.when(column < p.n):
        total = b.var(f32, 0)
        for row in b.range(p.k, unroll=True):
            total.set(fma(x[row].load().to(f32), w[row, column].load(), total))
        y[column].store(total.to(p.dtype))


def coalesced(b: Builder, p: Transposed) -> None:
    width = math.gcd(p.n, 4)
    x, w, y = _declare(b, p, width)
    across = _LINE // width
    down = _THREADS // across
    b.launch(ceil_div(p.n, _LINE), _THREADS)
    partial = b.shared("partial", f32, (down, _LINE))
    b.release_next_kernel()
    share, place = b.thread.x // across, b.thread.x % across * width
    column = b.block.x * _LINE + place
    b.wait_for_previous_kernel()

    b.comment(f"Each thread sums one row in {down}")
    sums = [b.var(f32, 0) for _ in range(width)]
    with b.when(column < p.n):
        for row in b.range(share, p.k, down * _LOADS_IN_FLIGHT, name="rows"):
            _add_rows(p, sums, x[row], w[row, column], row, down)
    store_floats(partial[share, place], sums)
    b.barrier()

    b.comment("Add up the threads")
    output = b.block.x * _LINE + b.thread.x
    with b.when((b.thread.x < _LINE) & (output < p.n)):
        first = partial[0, b.thread.x]
        y[output].store(tree_reduce([first[i * _LINE].load() for i in range(down)]).to(p.dtype))


def _add_rows(p: Transposed, sums: list[Var], x: Pointer, w: Pointer, row: Value, stride: int) -> None:
    loaded = []
    for step in range(0, min(stride * _LOADS_IN_FLIGHT, p.k), stride):
        exists = row < p.k - step if p.k % (stride * _LOADS_IN_FLIGHT) else None
        loaded.append((x[step].load(exists).to(f32), load_floats(w + step * p.n, len(sums), exists)))
    for value, weights in loaded:
        for total, weight in zip(sums, weights, strict=True):
            total.set(fma(value, weight, total))


def reference(p: Transposed, x: Array, w: Array) -> Array:
    product: Array = x @ w
    return product


def limit(p: Transposed) -> float:
    from ptxgen.checking import limit_for

    return limit_for(p.dtype, p.k)


SIMPLE = Family(Transposed, simple, reference, limit=limit)
COALESCED = Family(Transposed, coalesced, reference, limit=limit)
