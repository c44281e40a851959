"""FlashAttention on `mma.sync`: a CTA takes a tile of queries, and each warp 16 or 32 of its rows.

Shared memory holds one tile of keys and one of values. The values load during s = q @ k.T, and the next keys
during acc += p @ v.
"""

from collections.abc import Callable
from functools import partial

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.blocks.online_softmax import RowSoftmax, needs_rescale
from ptxgen.blocks.register_tile import FragmentReader, RegisterTile, RowValues
from ptxgen.blocks.tile_copy import TileCopy, commit_copies, wait_for_copies
from ptxgen.blocks.tiles import SharedTile
from ptxgen.blocks.vectors import store_words
from ptxgen.dtypes import f32
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer, Value
from ptxgen.registry.attention.buffers import load_operands
from ptxgen.registry.attention.parameters import Prefill
from ptxgen.registry.attention.prefill_tiles import PrefillTiles
from ptxgen.registry.attention.scores import Scores

WARPS = 4


class MmaPrefill:
    def __init__(self, b: Builder, p: Prefill) -> None:
        self.b, self.p = b, p
        self.atom = largest_warp_atom(b.target, p.operand_dtype)
        self.width = p.head_dim + -p.head_dim % 16
        # A warp tile of 32 rows halves the reads of shared memory, but leaves no register to spare. So it is
        # the default only where the loads need few: with `cp.async`, no conversion and no block table.
        lean = b.supports("cp.async") and p.kv_dtype == p.operand_dtype and not p.page_size
        tile_q = p.tile_q or (128 if lean and self.width <= 128 else 64)
        tight = 32 if b.target.sm >= 100 else 48  # ptxas spills with 48 keys on Blackwell
        tile_k = p.tile_k or (32 if self.width > 128 else tight if tile_q * self.width > 128 * 96 else 64)
        if tile_q not in (64, 128) or tile_k % 16 or tile_q * (self.width + tile_k) > 128 * 192:
            raise UsageError(
                "`mma.sync` prefill needs a tile_q of 64 or 128, a tile_k that is a multiple of 16, and "
                f"tile_q * (head_dim + tile_k) of at most {128 * 192}, not {tile_q} and {tile_k}."
            )
        self.tiles = PrefillTiles(b, p, tile_q, tile_k)
        self.warp_rows = tile_q // WARPS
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
        first_row = b.thread.x // 32 * self.warp_rows
        rows = RowValues({row: first_row + b.lane // 4 + row for row in range(0, self.warp_rows, 8)})
        queries = FragmentReader(b, self.q_tile, "a", self.warp_rows, first_row)
        keys = FragmentReader(b, self.k_tile, "b", tiles.tile_k)
        values = FragmentReader(b, self.v_tile, "b", self.width, k_major=False)
        scores = Scores(p, tiles.k_scale)
        softmax = RowSoftmax(b, self.warp_rows, scores.scale)
        acc = RegisterTile.zeros(b, f32, self.warp_rows, self.width)

        def fill_from_cache(tile: SharedTile, cache: Pointer, key: Value) -> None:
            self._fill(tile, lambda row: tiles.key_row(cache, work, key + row))

        first_key = b.value(tiles.first_tile_key(work))
        self._fill(self.q_tile, partial(tiles.query_row, tiles.q, work))
        fill_from_cache(self.k_tile, tiles.caches.k, first_key)
        for key in b.range(first_key, work.end_key, tiles.tile_k, name="keys"):
            b.comment("Scores: s = q @ k.T, capped and masked.")
            self._wait_for_tiles()
            fill_from_cache(self.v_tile, tiles.caches.v, key)
            s = RegisterTile.zeros(b, f32, self.warp_rows, tiles.tile_k)
            for k in range(0, self.width, 16):
                q_fragments = queries.read(self.q_tile, k)
                for k_fragments in keys.read_in_steps(self.k_tile, k):
                    s.mma(self.atom, q_fragments, k_fragments)
            s = s.map(scores.capped)
            tiles.mask_tile(work, key, rows, s)

            b.comment("Softmax, online: acc = acc * correction + p @ v.")
            self._wait_for_tiles()
            fill_from_cache(self.k_tile, tiles.caches.k, key + tiles.tile_k)
            correction = softmax.update_max(s)
            with b.when(needs_rescale(correction.values()), "unchanged"):
                acc *= correction
            for k, p_fragments in softmax.weights(s).to_operands(p.operand_dtype).items():
                for v_fragments in values.read_in_steps(self.v_tile, k):
                    acc.mma(self.atom, p_fragments, v_fragments)

        b.comment("Epilogue: y = acc / row_sum.")
        wait_for_copies(b)
        tiles.store_tile(work, rows, softmax, acc)

    def _fill(self, tile: SharedTile, source: Callable[[Value], tuple[Pointer, Value]]) -> None:
        """Copy in the rows that `source` gives, each with whether it exists; the others become zeros.

        Rows of the tile's own type use `cp.async` where there is one. Others are converted in registers.
        """
        b, head_dim = self.b, self.p.head_dim
        copy = TileCopy(b, tile, b.thread.x, b.threads)
        sources = [source(copy.row + first) for first in copy.rows]
        if sources[0][0].dtype == tile.dtype:
            starts, exist = zip(*((row + copy.column, exists) for row, exists in sources), strict=True)
            copy.start_rows(tile, starts, exist, head_dim if head_dim < self.width else None)
            commit_copies(b)
            return
        offset = tile.offset_of(copy.row, copy.column)
        for first, (row, exists) in zip(copy.rows, sources, strict=True):
            with b.when(copy.row < tile.rows - first if first + copy.rows.step > tile.rows else None):
                for panel in range(0, tile.columns, tile.panel_columns):
                    inside = panel + tile.panel_columns <= head_dim
                    where = exists if inside else exists & (copy.column < head_dim - panel)
                    words = load_operands(row + copy.column + panel, tile.dtype, where)
                    store_words(tile.at(offset, first, panel), words)

    def _wait_for_tiles(self) -> None:
        wait_for_copies(self.b)
        self.b.barrier()
