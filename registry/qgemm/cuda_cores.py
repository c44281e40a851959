"""Products on CUDA cores, straight from global memory: the plain GEMM, and the experts of a single token.

A block takes eight rows of weights and a few of x. Sixteen threads share each row of weights, decode their
slices to f32, and add up their sums at the end. Eight lanes read the same x, so those loads are broadcasts.
"""

import math
from collections.abc import Sequence

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.vectors import VECTOR_BYTES, load_floats
from ptxgen.dtypes import f32, u8, u32
from ptxgen.epilogue import Tail
from ptxgen.expr import Size, ceil_div
from ptxgen.ptx import Builder, Index, Pointer, Value, fma, minimum, select
from ptxgen.registry.indices import load_index
from ptxgen.registry.qgemm.problem import QuantizedGemm
from ptxgen.registry.qgemm.routing import id_of_pair
from ptxgen.registry.strides import row_strides

_WARPS = 4
_COLUMNS = 8


def on_cuda_cores(b: Builder, p: QuantizedGemm) -> None:
    rows = b.size("m", at_most=p.m)
    x, w = _declare(b, p, rows)
    tail = p.epilogue.declare(b, rows=rows, columns=p.columns, dtype=p.dtype)
    tile, left = _launch(b, p, ceil_div(rows, p.tile_m), resident_blocks=2)
    top = tile * p.tile_m
    starts = [x[minimum(top + down, b.value(rows) - 1)] for down in range(p.tile_m)]
    _finish(b, tail, _multiply(b, p, starts, w, left), top, left)


def expert_gemv(b: Builder, p: QuantizedGemm) -> None:
    """Row i of y is row i // top_k of x with the ith of all the ids. An id out of range picks zeros."""
    rows = b.size("m", at_most=p.m)
    x, w = _declare(b, p, rows * p.top_k if p.row_per_id else rows)
    ids = b.input("ids", p.index_dtype, (rows, p.top_k), strides=row_strides(b, "ids", p.strided_inputs))
    tail = p.epilogue.declare(b, rows=rows * p.top_k, columns=p.columns, dtype=p.dtype, groups=p.experts)
    pair, left = _launch(b, p, rows * p.top_k, resident_blocks=5)
    wanted = load_index(id_of_pair(ids, pair)).view(u32)
    exists = wanted < p.experts
    expert = select(exists, wanted, 0)
    row = x[pair if p.row_per_id else pair // p.top_k]
    (total,) = _multiply(b, p, [row], [matrices[expert] for matrices in w], left)
    _finish(b, tail, [select(exists, total, 0.0)], pair, left, expert)


def _declare(b: Builder, p: QuantizedGemm, rows: Size) -> tuple[Pointer, list[Pointer]]:
    strides = row_strides(b, "x", p.strided_inputs, math.gcd(p.k, VECTOR_BYTES // p.dtype.bytes))
    x = b.input("x", p.dtype, (rows, p.k), strides=strides, align=VECTOR_BYTES)
    shape = (*p.expert_axis, *p.format.shape(p.n, p.k))
    return x, [b.input(name, p.format.storage, shape, align=VECTOR_BYTES) for name in p.matrices]


def _launch(b: Builder, p: QuantizedGemm, tiles: Size, resident_blocks: int) -> tuple[Value, Value]:
    """This block's tile of rows, and its first column."""
    across = -(-p.columns // _COLUMNS)
    b.launch(tiles * across, 32 * _WARPS, resident_blocks=resident_blocks)
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    return b.block.x // across, b.block.x % across * _COLUMNS


def _multiply(
    b: Builder, p: QuantizedGemm, x: Sequence[Pointer], w: Sequence[Pointer], left: Value
) -> Sequence[Value]:
    """This thread's share of one column, for each row of x. Gate and up take the columns in turn."""
    format, column = p.format.for_rows_of(p.k), minimum(left + b.lane // 4, p.columns - 1)
    matrix = w[0].unless(column % 2 == 1, w[1]) if len(w) > 1 else w[0]
    blocks, sums = matrix[column // len(w)].cast(u8), [b.var(f32, 0) for _ in x]
    b.comment(f"Decode one part of a {format} block, and multiply each row of x by it")
    own = b.thread.x // 32 * 4 + b.lane % 4
    for index in b.range(own, p.k // format.block * format.parts, 4 * _WARPS, name="parts"):
        block = index // format.parts
        for first, weights in format.read_weights(blocks + block * format.block_bytes, index % format.parts):
            place = block * format.block + first
            for row, total in zip(x, sums, strict=True):
                for weight, value in zip(weights, load_floats(row + place, len(weights)), strict=True):
                    total.set(fma(weight, value, total))
    return sums


def _finish(
    b: Builder, tail: Tail, sums: Sequence[Value], top: Value, left: Value, expert: Index = 0
) -> None:
    b.comment("Add up the threads' shares, and finish each output in a thread of its own")
    shares = b.shared("shares", f32, (len(sums), _COLUMNS, _WARPS))
    for down, total in enumerate(sums):
        mine = shares[down, b.lane // 4, b.thread.x // 32]
        mine.store(warp_reduce(total, lanes=4), where=b.lane % 4 == 0)
    b.barrier()
    for first in b.range(
        b.thread.x * tail.width, len(sums) * _COLUMNS, b.threads * tail.width, name="outputs"
    ):
        totals = [tree_reduce(load_floats(shares + (first + i) * _WARPS, _WARPS)) for i in range(tail.width)]
        tail.run(top + first // _COLUMNS, left + first % _COLUMNS, group=expert).finish(totals)
