"""Prefill on `mma.sync`: a block to a tile of queries, and a warp to 16 or 32 of its rows.

One tile of keys and one of values take turns: the values arrive while the keys are multiplied, and the next
keys while the values are.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.blocks.online_softmax import OnlineSoftmax, correct, needs_correcting
from ptxgen.blocks.tile_copy import TileCopy, commit_copies, wait_for_copies
from ptxgen.blocks.tiles import SharedTile, load_matrices
from ptxgen.blocks.vectors import store_words
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer, Value, Var
from ptxgen.registry.attention.buffers import load_operands
from ptxgen.registry.attention.parameters import Prefill
from ptxgen.registry.attention.prefill_tiles import Columns, Tiles, as_left_operands, rows_of
from ptxgen.registry.attention.scores import Scores, accumulate

WARPS = 4


class MmaPrefill:
    def __init__(self, b: Builder, p: Prefill) -> None:
        self.b, self.p = b, p
        self.atom = largest_warp_atom(b.target, p.operand_dtype)
        self.width = p.head_dim + -p.head_dim % 16
        # Two fragments of rows a warp halve the reads of shared memory, but leave no register to spare.
        lean = b.supports("cp.async") and p.kv_dtype == p.operand_dtype and not p.page_size
        tile_q = p.tile_q or (128 if lean and self.width <= 128 else 64)
        tight = 32 if b.target.sm >= 100 else 48  # ptxas spills with 48 keys on Blackwell
        tile_k = p.tile_k or (32 if self.width > 128 else tight if tile_q * self.width > 128 * 96 else 64)
        if tile_q not in (64, 128) or tile_k % 16 or tile_q * (self.width + tile_k) > 128 * 192:
            raise UsageError(
                "`mma.sync` prefill needs a tile_q of 64 or 128, a tile_k that is a multiple of 16, and "
                f"tile_q * (head_dim + tile_k) of at most {128 * 192}, not {tile_q} and {tile_k}."
            )
        self.tiles = Tiles(b, p, tile_q, tile_k)
        self.bands = range(0, tile_q // WARPS, 16)
        b.launch(self.tiles.count, 32 * WARPS)
        self.q_tile, self.k_tile, self.v_tile = (
            SharedTile.declare(b, name, p.operand_dtype, rows, self.width)
            for name, rows in (("queries", tile_q), ("keys", tile_k), ("values", tile_k))
        )

    def emit(self) -> None:
        b, p, tiles = self.b, self.p, self.tiles
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        work = tiles.work(b.block.x)
        b.exit(where=work.rows == 0)
        first_row = b.thread.x // 32 * self.bands.stop
        rows = [first_row + b.lane // 4 + (band + half) for band in self.bands for half in (0, 8)]
        self.q_place = self.q_tile.matrix_place(b.lane, "down", first_row)
        self.k_place = self.k_tile.matrix_place(b.lane, "across")
        self.v_place = self.v_tile.matrix_place(b.lane, "down")
        scores = Scores(p, tiles.k_scale)
        softmax = OnlineSoftmax(b, len(rows), scores.scale, lanes=4, lazy=True)
        sums = [self._zeros(self.width) for _ in self.bands]
        sums_by_row = [row for band in sums for row in rows_of(band)]

        def fill_from_cache(tile: SharedTile, cache: Pointer, key: Value) -> None:
            self._fill(tile, lambda row: tiles.key_row(cache, work, key + row))

        first_key = b.value(tiles.first_tile_key(work))
        self._fill(self.q_tile, partial(tiles.query_row, tiles.q, work))
        fill_from_cache(self.k_tile, tiles.caches.k, first_key)
        for key in b.range(first_key, work.end_key, tiles.tile_k, name="keys"):
            b.comment("Scores.")
            self._wait_for_tiles()
            fill_from_cache(self.v_tile, tiles.caches.v, key)
            products = [
                [scores.capped(x) for x in row] for band in self._multiply_keys() for row in rows_of(band)
            ]
            tiles.mask(work, key, rows, products, Columns.of_fragments(b, tiles.tile_k))

            b.comment("Softmax, and the weighted values.")
            self._wait_for_tiles()
            fill_from_cache(self.k_tile, tiles.caches.k, key + tiles.tile_k)
            corrections = [softmax.raise_peak(*row) for row in enumerate(products)]
            with b.when(needs_correcting(corrections), "unchanged"):
                correct(sums_by_row, corrections)
            weights = [softmax.weigh(*row) for row in enumerate(products)]
            self._multiply_values(
                sums, [as_left_operands(weights[i : i + 2], p) for i in range(0, len(rows), 2)]
            )

        b.comment("The result.")
        wait_for_copies(b)
        for index, (row, row_sums) in enumerate(zip(rows, sums_by_row, strict=True)):
            tiles.store_fragments(work, row, softmax.partial(index, row_sums))

    def _zeros(self, columns: int) -> list[Var]:
        return [register for _ in range(0, columns, 8) for register in self.atom.zeros(self.b)]

    def _fill(self, tile: SharedTile, source: Callable[[Value], tuple[Pointer, Value]]) -> None:
        """`source` gives a row, and whether it exists. Rows of another type are converted in registers."""
        b, head_dim = self.b, self.p.head_dim
        copy = TileCopy(b, tile, b.thread.x, b.threads)
        sources = [source(copy.row + first) for first in copy.rows]
        if sources[0][0].dtype == tile.dtype:
            starts, exist = zip(*((row + copy.column, exists) for row, exists in sources), strict=True)
            copy.start_rows(tile, starts, exist, head_dim if head_dim < self.width else None)
            commit_copies(b)
            return
        place = tile.place(copy.row, copy.column)
        for first, (row, exists) in zip(copy.rows, sources, strict=True):
            with b.when(copy.row < tile.rows - first if first + copy.rows.step > tile.rows else None):
                for panel in range(0, tile.columns, tile.panel_columns):
                    inside = panel + tile.panel_columns <= head_dim
                    where = exists if inside else exists & (copy.column < head_dim - panel)
                    words = load_operands(row + copy.column + panel, tile.dtype, where)
                    store_words(tile.at(place, first, panel), words)

    def _wait_for_tiles(self) -> None:
        wait_for_copies(self.b)
        self.b.barrier()

    def _multiply_keys(self) -> list[list[Var]]:
        products = [self._zeros(self.k_tile.rows) for _ in self.bands]
        for column in range(0, self.width, 16):
            queries = [load_matrices(self.q_tile.at(self.q_place, band, column)) for band in self.bands]
            for key in range(0, self.k_tile.rows, 16):
                self._add_16_columns(
                    products, key, queries, load_matrices(self.k_tile.at(self.k_place, key, column))
                )
        return products

    def _multiply_values(self, sums: Sequence[list[Var]], weights: Sequence[list[list[Value]]]) -> None:
        for step, key in enumerate(range(0, self.v_tile.rows, 16)):
            for column in range(0, self.width, 16):
                values = load_matrices(self.v_tile.at(self.v_place, key, column), transposed=True)
                self._add_16_columns(sums, column, [band[step] for band in weights], values)

    def _add_16_columns(
        self, sums: Sequence[list[Var]], column: int, left: Sequence[list[Value]], right: list[Value]
    ) -> None:
        for band, fragment in zip(sums, left, strict=True):
            for half in range(2):
                accumulate(self.atom, band[column // 2 + 4 * half :][:4], fragment, right[2 * half :][:2])
