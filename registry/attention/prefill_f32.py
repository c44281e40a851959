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
from ptxgen.registry.attention.prefill_tiles import Columns, PrefillTiles, QueryTile
from ptxgen.registry.attention.scores import Scores, dot

THREADS = 128
LANES = 8
VECTOR = 4


class F32Prefill:
    def __init__(self, b: Builder, p: Prefill, schedule: type[PrefillTiles]) -> None:
        if p.tile_q or p.tile_k:
            raise UsageError("tile_q and tile_k have no effect without tensor_cores.")
        self.b, self.p = b, p
        depth, self.value_width = (size + -size % (LANES * VECTOR) for size in (p.head_dim, p.value_size))
        self.width = max(depth, self.value_width)
        tile_q, tile_k = (64, 32) if self.width <= 128 else (32, 16) if self.width <= 256 else (16, 8)
        self.tiles = schedule(b, p, tile_q, tile_k)
        self.tiles.launch(THREADS, is_persistent=False)
        # Padding each row by one vector puts neighbouring rows in different banks.
        self.queries = b.shared("queries", f32, (tile_q, self.width + VECTOR))
        self.staged = b.shared("keys_or_values", f32, (tile_k, self.width + VECTOR))
        self.lane, self.first_row = b.thread.x % LANES, b.thread.x // LANES
        self.row_offsets = range(0, tile_q, THREADS // LANES)
        self.columns = Columns(self.lane, range(0, tile_k, LANES))

    def emit(self) -> None:
        self.b.release_next_kernel()
        self.b.wait_for_previous_kernel()
        self.tiles.plan()
        for work in self.tiles.works(whole_cta=True):
            self._attend(work)
        self.tiles.launch_last()

    def _attend(self, work: QueryTile) -> None:
        b, p, tiles = self.b, self.p, self.tiles
        rows = [self.first_row + offset for offset in self.row_offsets]
        scores = Scores(p, tiles.scales.of("k", tiles.kv_head(work)))
        softmax = OnlineSoftmax(b, range(len(rows)), lanes=LANES)
        acc = [[b.var(f32, 0.0) for _ in range(self.value_width // LANES)] for _ in rows]

        def stage(cache: Pointer, key: Value, size: int) -> None:
            b.barrier()
            self._fill(self.staged, lambda row: tiles.key_row(cache, work, key + row), size)
            b.barrier()

        self._fill(self.queries, partial(tiles.query_row, tiles.q, work), p.head_dim)
        for key in b.range(tiles.first_tile_key(work), work.end_key, tiles.tile_k, name="keys"):
            b.comment("Scores: s = q @ k.T, capped and masked, and the new row max.")
            stage(tiles.caches.k, key, p.head_dim)
            exponents = [[scores.exponent(product) for product in row] for row in self._multiply_keys()]
            tiles.mask(work, key, rows, exponents, self.columns)
            corrections = [softmax.update_max(*row) for row in enumerate(exponents)]
            for acc_row, correction in zip(acc, corrections, strict=True):
                for register in acc_row:
                    register *= correction
            b.comment("Values: acc += p @ v.")
            if not p.latent:
                stage(tiles.caches.v, key, p.value_size)
            self._multiply_values(acc, [softmax.weights(*row) for row in enumerate(exponents)])

        b.comment("Epilogue: y = acc / row_sum.")
        for index, row in enumerate(rows):
            result = softmax.partial(index, acc[index])
            for y, exists, values in tiles.results(work, row, result, self.lane == 0):
                own = y + self.lane * VECTOR
                for i, value in enumerate(values):
                    column = i // VECTOR * VECTOR * LANES + i % VECTOR
                    inside = column + (LANES - 1) * VECTOR < p.value_size
                    where = exists if inside else exists & (self.lane * VECTOR + column < p.value_size)
                    (own + column).store(value.to(y.dtype), where)
        b.barrier()

    def _fill(self, tile: Pointer, source: Callable[[Value], tuple[Pointer, Value]], size: int) -> None:
        """Copy in the rows that `source` gives, a warp to each. Missing rows and padding become zeros."""
        b = self.b
        for row in b.range(b.thread.x // 32, tile.shape[0], THREADS // 32, name="fill", unroll=True):
            (start, exists), to = source(row), tile[row] + b.lane
            fetched = [
                elements.fetch(
                    start + b.lane + i, 1, exists if i + 32 <= size else exists & (b.lane < max(size - i, 0))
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
            for vector in range(self.value_width // (LANES * VECTOR)):
                first = (self.lane + vector * LANES) * VECTOR
                values = self._rows(self.staged, owner, self.columns.offsets, first)
                for row_weights, acc_row in zip(shared, acc, strict=True):
                    for register, *column in zip(acc_row[vector * VECTOR :][:VECTOR], *values, strict=True):
                        register.set(dot(row_weights, column, register))
