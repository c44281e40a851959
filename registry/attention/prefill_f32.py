"""Prefill in f32 arithmetic on CUDA cores, for any head_dim and alignment.

Eight lanes share a few rows. Each has every eighth key of the scores, and every eighth run of the result.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ptxgen.blocks.online_softmax import OnlineSoftmax, correct
from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import f32
from ptxgen.epilogue import elements
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer, Value, Var, shuffle
from ptxgen.registry.attention.parameters import Prefill
from ptxgen.registry.attention.prefill_tiles import Columns, Tiles
from ptxgen.registry.attention.scores import Scores, dot

THREADS = 128
LANES = 8
RUN = 4


class F32Prefill:
    def __init__(self, b: Builder, p: Prefill) -> None:
        if p.tile_q or p.tile_k:
            raise UsageError("tile_q and tile_k have no effect without tensor_cores.")
        self.b, self.p = b, p
        self.width = p.head_dim + -p.head_dim % (LANES * RUN)
        tile_q, tile_k = (64, 32) if self.width <= 128 else (32, 16)
        self.tiles = Tiles(b, p, tile_q, tile_k)
        b.launch(self.tiles.count, THREADS)
        # One more run in each row puts neighbouring rows in different banks.
        self.queries = b.shared("queries", f32, (tile_q, self.width + RUN))
        self.staged = b.shared("keys_or_values", f32, (tile_k, self.width + RUN))
        self.lane, self.first_row = b.thread.x % LANES, b.thread.x // LANES
        self.row_offsets = range(0, tile_q, THREADS // LANES)
        self.columns = Columns(self.lane, range(0, tile_k, LANES))

    def emit(self) -> None:
        b, p, tiles = self.b, self.p, self.tiles
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        work = tiles.work(b.block.x)
        rows = [self.first_row + offset for offset in self.row_offsets]
        scores, softmax = Scores(p, tiles.k_scale), OnlineSoftmax(b, len(rows), lanes=LANES)
        sums = [[b.var(f32, 0.0) for _ in range(self.width // LANES)] for _ in rows]

        def stage(cache: Pointer, key: Value) -> None:
            b.barrier()
            self._fill(self.staged, lambda row: tiles.key_row(cache, work, key + row))
            b.barrier()

        self._fill(self.queries, partial(tiles.query_row, tiles.q, work))
        for key in b.range(tiles.first_tile_key(work), work.end_key, tiles.tile_k, name="keys"):
            b.comment("Scores and softmax.")
            stage(tiles.caches.k, key)
            exponents = [[scores.exponent(product) for product in row] for row in self._multiply_keys()]
            tiles.mask(work, key, rows, exponents, self.columns)
            correct(sums, [softmax.raise_peak(*row) for row in enumerate(exponents)])
            b.comment("The weighted values.")
            stage(tiles.caches.v, key)
            self._multiply_values(sums, [softmax.weigh(*row) for row in enumerate(exponents)])

        b.comment("The result.")
        for index, row in enumerate(rows):
            result, (y, exists) = softmax.partial(index, sums[index]), tiles.query_row(tiles.y, work, row)
            tiles.store_lse(work, row, result, self.lane == 0)
            own = y + self.lane * RUN
            for i, value in enumerate(result.mean(tiles.v_scale)):
                column = i // RUN * RUN * LANES + i % RUN
                inside = column + (LANES - 1) * RUN < p.head_dim
                where = exists if inside else exists & (self.lane * RUN + column < p.head_dim)
                (own + column).store(value.to(p.dtype), where)

    def _fill(self, tile: Pointer, source: Callable[[Value], tuple[Pointer, Value]]) -> None:
        """A warp to a row, which `source` gives with whether it exists. The rest is zeros."""
        b, head_dim = self.b, self.p.head_dim
        for row in b.range(b.thread.x // 32, tile.shape[0], THREADS // 32, name="fill", unroll=True):
            (start, exists), to = source(row), tile[row] + b.lane
            fetched = [
                elements.fetch(
                    start + b.lane + i, 1, exists if i + 32 <= head_dim else exists & (b.lane < head_dim - i)
                )
                for i in range(0, self.width, 32)
            ]
            for i, element in enumerate(fetched):
                (to + 32 * i).store(element.floats())

    def _rows(self, tile: Pointer, first: Value, offsets: Sequence[int], column: Value) -> list[list[Value]]:
        """A run of each of several rows."""
        start = tile[first] + column
        return [load_floats(start + offset * (self.width + RUN), RUN) for offset in offsets]

    def _multiply_keys(self) -> list[list[Var]]:
        b = self.b
        products = [[b.var(f32, 0.0) for _ in self.columns.offsets] for _ in self.row_offsets]
        for column in b.range(0, self.p.head_dim, RUN, name="dot"):
            keys = self._rows(self.staged, self.lane, self.columns.offsets, column)
            for query, row in zip(
                self._rows(self.queries, self.first_row, self.row_offsets, column), products, strict=True
            ):
                for key, product in zip(keys, row, strict=True):
                    product.set(dot(query, key, product))
        return products

    def _multiply_values(self, sums: Sequence[Sequence[Var]], weights: Sequence[Sequence[Value]]) -> None:
        b = self.b
        for owner in b.range(LANES, name="values"):
            shared = [[shuffle(weight, b.lane - self.lane + owner) for weight in row] for row in weights]
            for run in range(self.width // (LANES * RUN)):
                values = self._rows(self.staged, owner, self.columns.offsets, (self.lane + run * LANES) * RUN)
                for row_weights, row_sums in zip(shared, sums, strict=True):
                    for register, *column in zip(row_sums[run * RUN :][:RUN], *values, strict=True):
                        register.set(dot(row_weights, column, register))
