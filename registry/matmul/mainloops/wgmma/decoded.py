"""Multiplying a tile whose weights are decoded into registers."""

from collections.abc import Callable

from ptxgen.blocks import tma, wgmma
from ptxgen.blocks.register_tile import Fragments, RegisterTile
from ptxgen.blocks.tiles import load_matrices
from ptxgen.dtypes import u32
from ptxgen.registry.matmul.mainloops.tiled import Accumulators
from ptxgen.registry.matmul.mainloops.wgmma.limits import SLAB, is_in_slabs
from ptxgen.registry.matmul.mainloops.wgmma.product import TileProduct
from ptxgen.registry.matmul.operands.base import WarpTile
from ptxgen.registry.matmul.scheduler import Work

_BATCH = 4
"""The weights of this many MMAs are decoded together, while the batch before is multiplied."""


class DecodedProduct(TileProduct):
    def multiply(self, work: Work) -> RegisterTile:
        b, p, c, width = self.b, self.p, self.config, self.shape[1]
        promotes = p.promotes_with(c)
        tile = WarpTile(work, b.thread.x // 32 % 4 * 16 + self.first, 16, 0, width)
        # Beside two CTAs' trimmed loops, a `wgmma` of 32 rows on GGUF blocks would spill.
        max_by_warps = 8 if promotes else 32 if p.w.rescales and p.rows.is_ragged else 16
        if p.w.rescales and p.rows.kind == "dense":
            max_by_warps = 0  # For these, `wgmma` is as fast at 8 rows and faster at 16.
        if p.x.bits == 16 and self.x_ring is self.ring and width <= max_by_warps:
            atom, loop = p.warp_atom(b.target), self._multiply_by_warps
        else:
            atom = self.wgmma_atom(width // 2 if width > SLAB and is_in_slabs(p, c) else width)
            loop = self._multiply_promoting if promotes else self._multiply_pipelined
        accumulators = Accumulators(b, p, self.stages, atom, tile, promotes)
        accumulators.clear()
        loop(work, accumulators)
        return accumulators.result()

    def _leave_stage(self) -> None:
        """Hand the ring's current stage back to the producer, and move on to the next."""
        self.finish_reads()
        self.release(self.ring, self.slot.stage)
        self.slot.advance()

    def _multiply_pipelined(self, work: Work, accumulators: Accumulators) -> None:
        """Each batch is decoded while the one before is multiplied, so a k-tile has at least two of them."""
        b, c, slot, x_slot = self.b, self.config, self.slot, self.x_slot
        part, batch = c.tile_k // self.stages.x.parts, min(_BATCH * accumulators.atom.k, c.tile_k // 2)
        in_use = b.var(u32, 0)
        for k_tile in work.k_tiles(b, "multiply"):
            self.wait_full()
            accumulators.take(slot.stage, k_tile)
            if x_slot is not slot:
                self._leave_stage()
            for k in range(0, c.tile_k, batch):
                b.comment("Decode a batch, and multiply it")
                x = wgmma.Descriptor.of(self.stages.x.tiles).stage(x_slot.stage)
                start = accumulators.wgmma(range(k, k + batch, accumulators.atom.k), k - k % part)
                follows = None if k else k_tile != work.first_k_tile
                if drains := k == 0 and self.p.w.rescales:
                    wgmma.wait(b)
                    self.release(self.x_ring, in_use, follows)
                    accumulators.decoder.rescale(accumulators.acc)
                if k % part == 0 and x_slot is not slot:
                    x_slot.wait_full()
                    if not self.stages.x.takes_tma:
                        tma.publish_writes(b)
                start(x)
                if not drains:
                    wgmma.wait(b, pending=1)
                    if k % part == 0:
                        self.release(self.x_ring, in_use, follows)
                if (k + batch) % part == 0:
                    if x_slot is slot:
                        self.finish_reads()
                    in_use.set(x_slot.stage)
                    x_slot.advance()
        wgmma.wait(b)
        self.release(self.x_ring, in_use)

    def _multiply_promoting(self, work: Work, accumulators: Accumulators) -> None:
        """A warpgroup waits for each group's MMAs. The other one keeps the tensor cores busy meanwhile."""
        b, c, slot, batch = self.b, self.config, self.slot, _BATCH * accumulators.atom.k
        span = self.p.promotion_span(c.tile_k)
        for k_tile in work.k_tiles(b, "multiply"):
            self.wait_full()
            accumulators.take(slot.stage, k_tile)
            accumulators.decoder.read_ahead(c.tile_k)
            x = wgmma.Descriptor.of(self.stages.x.tiles).stage(slot.stage)
            lefts = range(0, self.shape[1], accumulators.slab)
            never = self.never(work, k_tile) if len(lefts) > 1 else False
            for first in range(0, c.tile_k, span):
                starts: dict[int, Callable[..., None]] = {}
                for left in lefts:
                    for k in range(first, first + span, batch):
                        if not left:
                            starts[k] = accumulators.wgmma(
                                range(k, k + min(batch, span), accumulators.atom.k), 0
                            )
                        starts[k](x, left, adds_first=k > first or never)
                    wgmma.wait(b)
                    accumulators.promotion(slot.stage, k_tile, first, left)()
            self._leave_stage()

    def _multiply_by_warps(self, work: Work, accumulators: Accumulators) -> None:
        """Multiply with `mma.sync`, for which each warp reads all of x.

        A warpgroup starts a `wgmma` on registers only every 60 cycles, however few rows of x it takes.
        """
        b, c, p, slot = self.b, self.config, self.p, self.slot
        decoder, x = accumulators.decoder, self.stages.x.tiles
        span, step = p.promotion_span(c.tile_k), 2 * accumulators.atom.k
        offset = x.offset_of(b.lane % 8, b.lane // 8 * x.chunk_columns)
        for k_tile in work.k_tiles(b, "multiply"):
            slot.wait_full()
            accumulators.take(slot.stage, k_tile)
            decoder.rescale(accumulators.acc)
            for first in range(0, c.tile_k, step):
                tops = range(0, self.shape[1], 8)
                words = {top: load_matrices(x.stage(slot.stage).at(offset, top, first)) for top in tops}
                for i, k in enumerate(range(first, first + step, accumulators.atom.k)):
                    if p.promotes and k % span == 0:
                        accumulators.clear()
                    rows = Fragments(
                        {(top, half): words[top][2 * i + half] for top in tops for half in (0, 1)}
                    )
                    accumulators.mma(decoder.decode(k), rows)
                    if p.promotes and (k + accumulators.atom.k) % span == 0:
                        accumulators.promotion(slot.stage, k_tile, k)()
            self._leave_stage()
