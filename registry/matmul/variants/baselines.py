"""The textbook kernels, on weights stored as `[k, n]`: neighbouring threads take neighbouring outputs."""

import math
from dataclasses import dataclass, replace

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import DType, f32
from ptxgen.expr import ceil_div
from ptxgen.options import count, element_type
from ptxgen.ptx import Builder, Pointer, Value, Var, fma
from ptxgen.registry.common.sizes import cdiv, round_up
from ptxgen.variant import Family

_LINE = 32
"""The floats in a cache line. A CTA of `coalesced` computes this many outputs."""
_THREADS = 512
_NAIVE_THREADS = 256
_LOADS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Transposed:
    k: int = count(4096, "the length of x, and the rows of w", at_most=2**30)
    n: int = count(4096, "the columns of w, and the length of y", at_most=2**30)
    dtype: DType = element_type(f32, "the type of x and y")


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
        acc = b.var(f32, 0)
        for row in b.range(p.k, unroll=True):
            acc.set(fma(x[row].load().to(f32), w[row, column].load(), acc))
        y[column].store(acc.to(p.dtype))


def coalesced(b: Builder, p: Transposed) -> None:
    width = math.gcd(p.n, 4)
    x, w, y = _declare(b, p, width)
    per_line = _LINE // width
    row_groups = _THREADS // per_line
    b.launch(ceil_div(p.n, _LINE), _THREADS)
    partial = b.shared("partial", f32, (row_groups, _LINE))
    b.release_next_kernel()
    row_group, offset = b.thread.x // per_line, b.thread.x % per_line * width
    column = b.block.x * _LINE + offset
    b.wait_for_previous_kernel()

    b.comment(f"Each thread sums one row in {row_groups}")
    acc = [b.var(f32, 0) for _ in range(width)]
    with b.when(column < p.n):
        for row in b.range(row_group, p.k, row_groups * _LOADS_IN_FLIGHT, name="rows"):
            _add_rows(p, acc, x[row], w[row, column], row, row_groups)
    store_floats(partial[row_group, offset], acc)
    b.barrier()

    b.comment("Add up the threads")
    output = b.block.x * _LINE + b.thread.x
    with b.when((b.thread.x < _LINE) & (output < p.n)):
        first = partial[0, b.thread.x]
        y[output].store(tree_reduce([first[i * _LINE].load() for i in range(row_groups)]).to(p.dtype))


def _add_rows(p: Transposed, acc: list[Var], x: Pointer, w: Pointer, row: Value, stride: int) -> None:
    loaded = []
    for step in range(0, min(stride * _LOADS_IN_FLIGHT, p.k), stride):
        exists = row < p.k - step if p.k % (stride * _LOADS_IN_FLIGHT) else None
        loaded.append((x[step].load(exists).to(f32), load_floats(w + step * p.n, len(acc), exists)))
    for value, weights in loaded:
        for accumulator, weight in zip(acc, weights, strict=True):
            accumulator.set(fma(value, weight, accumulator))


def naive_gemm(b: Builder, m: int, n: int, k: int, dtype: DType) -> None:
    rows = b.size("m", at_most=m)
    left, right = b.input("a", dtype, (rows, k)), b.input("b", dtype, (k, n))
    c = b.output("c", dtype, (rows, n))
    ctas_per_row = cdiv(n, _NAIVE_THREADS)
    b.launch(rows * ctas_per_row, min(_NAIVE_THREADS, round_up(n, 32)))
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    row, column = b.block.x // ctas_per_row, fma(b.block.x % ctas_per_row, _NAIVE_THREADS, b.thread.x)
    b.exit(column >= n)
    b.comment("One dot product")
    acc = b.var(f32, 0.0)
    for i in b.range(k, unroll=True):
        acc.set(fma(left[row, i].load().to(f32), right[i, column].load().to(f32), acc))
    store_floats(c[row, column], [acc])


def limit(p: Transposed) -> float:
    from ptxgen.checking import limit_for

    return limit_for(p.dtype, p.k)


SIMPLE = Family(Transposed, simple, lambda p, x, w: x @ w, limit=limit)
COALESCED = replace(SIMPLE, build=coalesced)
