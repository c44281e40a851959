"""The plain main loop on CUDA cores, for any weights: no shared stages, and f32 throughout.

A CTA takes eight rows of weights and a few of x. Sixteen threads share each row of weights, decode their
slices, and add up their accumulators at the end. Eight lanes read the same x, so those loads are broadcasts.
"""

from collections.abc import Sequence

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import f32
from ptxgen.epilogue import Tail
from ptxgen.ptx import Builder, Value, fma, minimum, select
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.choices import RoutingWeights, weighted
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.operands.base import Rules
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rows import Rows, SummedRows, TileRow
from ptxgen.targets import Target

MAX_ROWS = 32
_WARPS = 4
_COLUMNS = 8
_ROW_THREADS = 4 * _WARPS


def config(rows: int) -> GemmConfig:
    """Configure `rows` of x for each weight. Here `tile_k` counts the threads that share a row."""
    return GemmConfig("fma", rows, _COLUMNS, _ROW_THREADS)


def rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    is_plain, sides = (
        c.tile_m <= MAX_ROWS and c == config(c.tile_m),
        f"{MAX_ROWS} x {_COLUMNS} x {_ROW_THREADS}",
    )
    yield is_plain, f"fma without a part has a tile of up to {sides}, and no other setting"
    yield p.x.values.k_major, "fma without a part needs the rows of x to run along k"


def emit(b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
    rows, column_tiles = inputs.rows, cdiv(p.w.n, _COLUMNS)
    epilogue = p.epilogue.declare(b, **p.frame(inputs))
    ctas = rows.max_tile_rows(c.tile_m) * column_tiles
    b.launch(ctas, 32 * _WARPS, resident_blocks=5 if p.rows.kind == "routed" else 2)
    rows.wait_for_routing()
    tile_row, left = rows.take(b.block.x // column_tiles, c.tile_m), b.block.x % column_tiles * _COLUMNS
    multiply = _weighted_sum if isinstance(rows, SummedRows) else _multiply
    _finish(b, epilogue, multiply(b, p, inputs, tile_row, c.tile_m, left), rows, tile_row, left)
    epilogue.finish_reductions()


def _weighted_sum(
    b: Builder, p: Matmul, inputs: Inputs, tile_row: TileRow, count: int, left: Value
) -> list[Value]:
    """For summed rows, add up the chosen matrices' products, each times its routing weight."""
    rows, acc, column = inputs.rows, [b.var(f32, 0) for _ in range(count)], left + b.lane // 4
    assert isinstance(rows, SummedRows)
    routing = RoutingWeights(b, rows.ids, rows.weights, map(b.value, range(count)), lanes=32)
    for position in b.range(rows.chosen.count, name="matrices"):
        matrix, adds_bias = rows.chosen[position], (b.thread.x < 32) & (b.lane % 4 == 0) & (column < p.w.n)
        bias = rows.bias[matrix, column].load(adds_bias).to(f32) if rows.bias else 0.0
        products = _multiply(b, p, inputs, tile_row._replace(matrix=matrix), count, left)
        for total, product, routing_weight in zip(acc, products, routing.of(matrix), strict=True):
            total += weighted(product + bias, routing_weight)
    return list(acc)


def _multiply(
    b: Builder, p: Matmul, inputs: Inputs, tile_row: TileRow, count: int, left: Value
) -> list[Value]:
    """Give this thread's partial sums of one column of y. Rows past the end repeat the last row of x."""
    w, (matrix, top, end) = p.w, tile_row
    x, acc = inputs.x_of(p.x.values.name, matrix), [b.var(f32, 0) for _ in range(count)]
    sources = [inputs.rows.source(x, minimum(b.value(top) + i, b.value(end) - 1), end) for i in range(count)]
    starts = [(x[row], exists if p.rows.gathered else None) for row, exists in sources]
    read = w.row_reader(inputs.w_of(matrix), minimum(left + b.lane // 4, w.n - 1))
    b.comment("Decode one slice of the weights, and multiply each row of x by it")
    rank = b.thread.x // 32 * 4 + b.lane % 4
    for index in b.range(rank, cdiv(w.k, w.slice_columns), _ROW_THREADS, name="slices"):
        for column, weights in read(index):
            with b.when(b.value(column) < w.k if w.k % w.slice_columns else None):
                for (start, exists), partial in zip(starts, acc, strict=True):
                    values = load_floats(start + column, len(weights), exists)
                    for weight, value in zip(weights, values, strict=True):
                        partial.set(fma(weight, value, partial))
    if p.rows.kind == "routed":
        return [select(exists, partial, 0.0) for (_, exists), partial in zip(sources, acc, strict=True)]
    return list(acc)


def _finish(
    b: Builder, epilogue: Tail, acc: Sequence[Value], rows: Rows, tile_row: TileRow, left: Value
) -> None:
    b.comment("Add up the threads' shares, and finish each output in a thread of its own")
    partials, width = b.shared("shares", f32, (len(acc), _COLUMNS, _WARPS)), epilogue.width
    for row, partial in enumerate(acc):
        own = partials[row, b.lane // 4, b.thread.x // 32]
        own.store(warp_reduce(partial, lanes=4), where=b.lane % 4 == 0)
    b.barrier()
    for first in b.range(b.thread.x * width, len(acc) * _COLUMNS, b.threads * width, name="outputs"):
        values = [tree_reduce(load_floats(partials + (first + i) * _WARPS, _WARPS)) for i in range(width)]
        run = epilogue.run(first // _COLUMNS + tile_row.row, left + first % _COLUMNS, **rows.bounds(tile_row))
        run.finish(values)
