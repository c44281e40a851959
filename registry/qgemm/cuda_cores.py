"""The quantised GEMM on CUDA cores: a thread decodes one row of weights to f32, for `tile_m` rows of x.

A warp's lanes all read the same x, so each of those loads is one broadcast.
"""

from ptxgen.blocks.vectors import VECTOR_BYTES, load_floats
from ptxgen.dtypes import f32, u8
from ptxgen.expr import ceil_div
from ptxgen.ptx import Builder, fma, minimum
from ptxgen.registry.qgemm.problem import QuantizedGemm

_THREADS = 64


def on_cuda_cores(b: Builder, p: QuantizedGemm) -> None:
    format, rows = p.format.for_rows_of(p.k), b.size("m", at_most=p.m)
    x = b.input("x", p.dtype, (rows, p.k), align=VECTOR_BYTES)
    w = b.input("w", format.storage, format.shape(p.n, p.k), align=VECTOR_BYTES)
    tail = p.epilogue.declare(b, rows=rows, columns=p.n, dtype=p.dtype)

    b.launch(grid=(ceil_div(rows, p.tile_m), ceil_div(p.n, _THREADS)), block=_THREADS)
    b.release_next_kernel()
    top, column = b.block.x * p.tile_m, b.block.y * _THREADS + b.thread.x
    b.wait_for_previous_kernel()
    b.exit(where=column >= p.n)
    starts = [x[minimum(top + down, b.value(rows) - 1)] for down in range(p.tile_m)]
    blocks, sums = w[column].cast(u8), [b.var(f32, 0) for _ in starts]

    b.comment(f"Decode one part of a {format} block, and multiply each row of x by it")
    for index in b.range(p.k // format.block * format.parts, name="parts"):
        block = index // format.parts
        for first, weights in format.read_weights(blocks + block * format.block_bytes, index % format.parts):
            place = block * format.block + first
            for start, total in zip(starts, sums, strict=True):
                for weight, value in zip(weights, load_floats(start + place, len(weights)), strict=True):
                    total.set(fma(weight, value, total))

    patch = tail.patch(top, column, check_columns=False)
    for down, total in enumerate(sums):
        patch.run(down).finish([total])
