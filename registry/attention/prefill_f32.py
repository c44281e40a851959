"""FlashAttention in f32 arithmetic on CUDA cores (SIMT), for any head_dim and alignment.

A reduction group of eight lanes shares a few query rows. Each lane holds the scores of every eighth key, and
every eighth vector of four accumulators. That is not an MMA's layout, so a row here is a plain list.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ptxgen.blocks.online_softmax import OnlineSoftmax
from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import f32
from ptxgen.epilogue import elements
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer, Value, Var, shuffle
from ptxgen.registry.attention.parameters import Prefill
from ptxgen.registry.attention.prefill_tiles import Columns, PrefillTiles
from ptxgen.registry.attention.scores import Scores, dot

THREADS = 128
LANES = 8
VECTOR = 4


class F32Prefill:
    def __init__(self, b: Builder, p: Prefill) -> None:
        if p.tile_q or p.tile_k:
            raise UsageError("tile_q and tile_k have no effect without tensor_cores.")
        self.b, self.p = b, p
        self.width = p.head_dim + -p.head_dim % (LANES * VECTOR)
        tile_q, tile_k = (64, 32) if self.width <= 128 else (32, 16)
        self.tiles = PrefillTiles(b, p, tile_q, tile_k)
        b.launch(self.tiles.count, THREADS)
        # Padding each row by one vector puts neighbouring rows in different banks.
        self.queries = b.shared("queries", f32, (tile_q, self.width + VECTOR))
        self.staged = b.shared("keys_or_values", f32, (tile_k, self.width + VECTOR))
        self.lane, self.first_row = b.thread.x % LANES, b.thread.x // LANES
        self.row_offsets = range(0, tile_q, THREADS // LANES)
        self.columns = Columns(self.lane, range(0, tile_k, LANES))

    def emit(self) -> None:
        b, p, tiles = self.b, self.p, self.tiles
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        work = tiles.work(b.block.x)
        rows = [self.first_row + offset for offset in self.row_offsets]
        scores, softmax = Scores(p, tiles.k_scale), OnlineSoftmax(b, range(len(rows)), lanes=LANES)
        acc = [[b.var(f32, 0.0) for _ in range(self.width // LANES)] for _ in rows]

        def stage(cache: Pointer, key: Value) -> None:
            b.barrier()
            self._fill(self.staged, lambda row: tiles.key_row(cache, work, key + row))
            b.barrier()

        self._fill(self.queries, partial(tiles.query_row, tiles.q, work))
        for key in b.range(tiles.first_tile_key(work), work.end_key, tiles.tile_k, name="keys"):
            b.comment("Scores: s = q @ k.T, capped and masked, and the new row max.")
            stage(tiles.caches.k, key)
            exponents = [[scores.exponent(product) for product in row] for row in self._multiply_keys()]
            tiles.mask(work, key, rows, exponents, self.columns)
            corrections = [softmax.update_max(*row) for row in enumerate(exponents)]
            for acc_row, correction in zip(acc, corrections, strict=True):
                for register in acc_row:
                    register *= correction
            b.comment("Values: acc += p @ v.")
            stage(tiles.caches.v, key)
            self._multiply_values(acc, [softmax.weights(*row) for row in enumerate(exponents)])

        b.comment("Epilogue: y = acc / row_sum.")
        for index, row in enumerate(rows):
            result, (y, exists) = softmax.partial(index, acc[index]), tiles.query_row(tiles.y, work, row)
            tiles.store_lse(work, row, result, self.lane == 0)
            own = y + self.lane * VECTOR
            for i, value in enumerate(result.normalised(tiles.v_scale)):
                column = i // VECTOR * VECTOR * LANES + i % VECTOR
                inside = column + (LANES - 1) * VECTOR < p.head_dim
                where = exists if inside else exists & (self.lane * VECTOR + column < p.head_dim)
                (own + column).store(value.to(p.dtype), where)

    def _fill(self, tile: Pointer, source: Callable[[Value], tuple[Pointer, Value]]) -> None:
        """Copy in the rows that `source` gives, a warp to each. Missing rows and padding become zeros."""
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
        """The vector at `column` of each of the rows `first + offset`."""
        start = tile[first] + column
        return [load_floats(start + offset * (self.width + VECTOR), VECTOR) for offset in offsets]

    def _multiply_keys(self) -> list[list[Var]]:
        b = self.b
        products = [[b.var(f32, 0.0) for _ in self.columns.offsets] for _ in self.row_offsets]
        for column in b.range(0, self.p.head_dim, VECTOR, name="dot"):
            keys = self._rows(self.staged, self.lane, self.columns.offsets, column)
            for query, row in zip(
                self._rows(self.queries, self.first_row, self.row_offsets, column), products, strict=True
            ):
                for key, product in zip(keys, row, strict=True):
                    product.set(dot(query, key, product))
        return products

    def _multiply_values(self, acc: Sequence[Sequence[Var]], weights: Sequence[Sequence[Value]]) -> None:
        """acc += p @ v. Each lane of the group in turn broadcasts the weights of its keys to the others."""
        b = self.b
        for owner in b.range(LANES, name="values"):
            shared = [[shuffle(weight, b.lane - self.lane + owner) for weight in row] for row in weights]
            for vector in range(self.width // (LANES * VECTOR)):
                first = (self.lane + vector * LANES) * VECTOR
                values = self._rows(self.staged, owner, self.columns.offsets, first)
                for row_weights, acc_row in zip(shared, acc, strict=True):
                    for register, *column in zip(acc_row[vector * VECTOR :][:VECTOR], *values, strict=True):
                        register.set(dot(row_weights, column, register))
