"""FlashAttention on `mma.sync`: a CTA takes a tile of queries, and each warp 16 or 32 of its rows.

Shared memory holds one tile of keys and one of values. The values load during s = q @ k.T, and the next keys
during acc += p @ v. Latent keys, which hold their values, take two tiles in turn.
"""

from collections.abc import Callable
from functools import partial

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.blocks.online_softmax import RowSoftmax, rescale
from ptxgen.blocks.register_tile import FragmentReader, RegisterTile, RowValues
from ptxgen.blocks.tile_copy import TileCopy, commit_copies, wait_for_copies
from ptxgen.blocks.tiles import SharedTile
from ptxgen.blocks.vectors import store_words
from ptxgen.dtypes import f32, u32
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer, Value, Var
from ptxgen.registry.attention.buffers import load_operands
from ptxgen.registry.attention.parameters import PLAN_BYTES, WARP_HEAD_DIM, Prefill, ServingStep
from ptxgen.registry.attention.prefill_tiles import PrefillTiles, QueryTile
from ptxgen.registry.attention.scores import Scores

WARPS = 4


class MmaPrefill:
    def __init__(self, b: Builder, p: Prefill, schedule: type[PrefillTiles]) -> None:
        self.b, self.p = b, p
        self.atom = largest_warp_atom(b.target, p.operand_dtype)
        self.depth, width = (size + -size % 16 for size in (p.head_dim, p.value_size))
        tile_q, tile_k = (
            self._wide_tile(width) if max(self.depth, width) > WARP_HEAD_DIM else self._tile(width)
        )
        self.tiles = schedule(b, p, tile_q, tile_k)
        self.row_warps = min(WARPS, tile_q // 16)
        self.warp_rows, self.warp_columns = tile_q // self.row_warps, width * self.row_warps // WARPS
        self.tiles.launch(32 * WARPS, is_persistent=False)
        self.q_tile = SharedTile.declare(b, "queries", p.operand_dtype, tile_q, self.depth)
        self.k_tile = SharedTile.declare(b, "keys", p.operand_dtype, tile_k, self.depth, 1 + p.latent)
        self.v_tile = (
            self.k_tile if p.latent else SharedTile.declare(b, "values", p.operand_dtype, tile_k, width)
        )

    def _tile(self, width: int) -> tuple[int, int]:
        # A warp tile of 32 rows halves the reads of shared memory, but leaves no register to spare. So it is
        # the default only where the loads need few: with `cp.async`, no conversion and no block table.
        b, p, widest = self.b, self.p, max(self.depth, width)
        lean = b.supports("cp.async") and p.kv_dtype == p.operand_dtype and not p.page_size
        lean = lean and not (isinstance(p, ServingStep) or p.mask or p.chunk or p.key_start or p.sinks)
        tile_q = p.tile_q or (128 if lean and widest <= 128 else 64)
        tight = 32 if b.target.sm >= 100 else 48  # ptxas spills with 48 keys on Blackwell
        tile_k = p.tile_k or (32 if widest > 128 else tight if tile_q * widest > 128 * 96 else 64)
        if isinstance(p, ServingStep) and not p.tile_k and widest == WARP_HEAD_DIM:
            tile_k = 16  # This leaves room for the plan, in registers and in shared memory.
        if tile_q not in (64, 128) or tile_k % 16 or tile_q * (widest + tile_k) > 128 * 192:
            raise UsageError(
                "`mma.sync` prefill needs a tile_q of 64 or 128, a tile_k that is a multiple of 16, and "
                f"tile_q * (head_dim + tile_k) of at most {128 * 192}, not {tile_q} and {tile_k}."
            )
        return tile_q, tile_k

    def _wide_tile(self, width: int) -> tuple[int, int]:
        """Two or four warps have the same rows. Each works out their scores, and takes part of the values."""
        if self.p.tile_q or self.p.tile_k:
            raise UsageError(
                f"tile_q and tile_k have no effect on heads of more than {WARP_HEAD_DIM} elements."
            )
        room = self.b.target.shared_bytes - PLAN_BYTES
        shapes = [(32, 32), (32, 16), (16, 16)] if width % 128 == 0 else [(64, 16)]
        return next((s for s in shapes if 2 * max(self.depth, width) * (s[0] + 2 * s[1]) <= room), shapes[-1])

    def emit(self) -> None:
        self.b.release_next_kernel()
        self.b.wait_for_previous_kernel()
        self.tiles.plan()
        for work in self.tiles.works(whole_cta=True):
            self._attend(work)
        self.tiles.launch_last()

    def _attend(self, work: QueryTile) -> None:
        b, p, tiles, warp = self.b, self.p, self.tiles, self.b.thread.x // 32
        first_row = (warp if self.row_warps == WARPS else warp % self.row_warps) * self.warp_rows
        left = 0 if self.row_warps == WARPS else warp // self.row_warps * self.warp_columns
        rows = RowValues({row: first_row + b.lane // 4 + row for row in range(0, self.warp_rows, 8)})
        queries = FragmentReader(b, self.q_tile, "a", self.warp_rows, first_row)
        keys = FragmentReader(b, self.k_tile, "b", tiles.tile_k)
        values = FragmentReader(b, self.v_tile, "b", self.warp_columns, left, k_major=False)
        scores = Scores(p, tiles.scales.of("k", tiles.kv_head(work)))
        softmax = RowSoftmax(b, self.warp_rows, scores.scale)
        acc = RegisterTile.zeros(b, f32, self.warp_rows, self.warp_columns)

        def fill_from_cache(tile: SharedTile, cache: Pointer, key: Value) -> None:
            size = p.head_dim if cache is tiles.caches.k else p.value_size
            self._fill(tile, lambda row: tiles.key_row(cache, work, key + row), size)

        first_key, stage = tiles.first_tile_key(work), b.var(u32, 0) if p.latent else 0
        self._fill(self.q_tile, partial(tiles.query_row, tiles.q, work), p.head_dim)
        fill_from_cache(self.k_tile, tiles.caches.k, first_key)
        for key in b.range(first_key, work.end_key, tiles.tile_k, name="keys"):
            b.comment("Scores: s = q @ k.T, capped and masked.")
            self._wait_for_tiles()
            k_tile, v_tile = self.k_tile.stage(stage), self.v_tile.stage(stage)
            if isinstance(stage, Var):
                stage ^= 1
                fill_from_cache(self.k_tile.stage(stage), tiles.caches.k, key + tiles.tile_k)
            else:
                fill_from_cache(v_tile, tiles.caches.v, key)
            s = RegisterTile.zeros(b, f32, self.warp_rows, tiles.tile_k)
            for k in range(0, self.depth, 16):
                q_fragments = queries.read(self.q_tile, k)
                for k_fragments in keys.read_in_steps(k_tile, k):
                    s.mma(self.atom, q_fragments, k_fragments)
            s = s.map(scores.capped)
            tiles.mask_tile(work, key, rows, s)

            b.comment("Softmax, online: acc = acc * correction + p @ v.")
            if not p.latent:
                self._wait_for_tiles()
                fill_from_cache(k_tile, tiles.caches.k, key + tiles.tile_k)
            rescale(b, acc, softmax.update_max(s))
            for k, p_fragments in softmax.weights(s).to_operands(p.operand_dtype).items():
                for v_fragments in values.read_in_steps(v_tile, k):
                    acc.mma(self.atom, p_fragments, v_fragments)

        b.comment("Epilogue: y = acc / row_sum.")
        if isinstance(p, ServingStep):  # Another tile's loads follow.
            self._wait_for_tiles()
        else:
            wait_for_copies(b)
        tiles.store_tile(work, rows, softmax, acc, left)

    def _fill(self, tile: SharedTile, source: Callable[[Value], tuple[Pointer, Value]], size: int) -> None:
        """Copy in the rows that `source` gives, each with whether it exists; the others become zeros.

        Rows of the tile's own type use `cp.async` where there is one. Others are converted in registers.
        """
        b = self.b
        copy = TileCopy(b, tile, b.thread.x, b.threads)
        sources = [source(copy.row + first) for first in copy.rows]
        if sources[0][0].dtype == tile.dtype:
            starts, exist = zip(*((row + copy.column, exists) for row, exists in sources), strict=True)
            copy.start_rows(tile, starts, exist, size if size < tile.columns else None)
            commit_copies(b)
            return
        offset = tile.offset_of(copy.row, copy.column)
        for first, (row, exists) in zip(copy.rows, sources, strict=True):
            with b.when(copy.row < tile.rows - first if first + copy.rows.step > tile.rows else None):
                for panel in range(0, tile.columns, tile.panel_columns):
                    inside = panel + tile.panel_columns <= size
                    where = exists if inside else exists & (copy.column < size - panel)
                    words = load_operands(row + copy.column + panel, tile.dtype, where)
                    store_words(tile.at(offset, first, panel), words)

    def _wait_for_tiles(self) -> None:
        wait_for_copies(self.b)
        self.b.barrier()
