"""The main loop for sm_90a, inside the dense GEMM's warp-specialised frame.

The frame's ring holds steps of raw weights. A step of x would be too large for a stage, so x has a ring of
its own, of pieces. A warpgroup decodes each piece's weights while `wgmma` multiplies the piece before.
"""

from collections.abc import Callable

from ptxgen.blocks import tma, wgmma
from ptxgen.blocks.mma import find_atom
from ptxgen.blocks.pipeline import Ring, Slot
from ptxgen.dtypes import f16, u32
from ptxgen.ptx import Builder, Index, Value
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.scheduler import Work
from ptxgen.registry.qgemm.activations import Activations
from ptxgen.registry.qgemm.problem import PIECE, PIECES
from ptxgen.registry.qgemm.strip import Strip
from ptxgen.registry.qgemm.weights import Weights

_BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"


class DecodingLoop:
    def __init__(self, b: Builder, config: GemmConfig, x: Activations, w: Weights, pieces: int) -> None:
        self.b, self.config, self.x, self.w = b, config, x, w
        self.atom = find_atom(f"m64n{config.tile_m}k16", f16)
        self.pieces = x.declare_pieces(pieces)
        w.declare_stages(config.stages)
        self.maps = w.declare_maps()
        self.piece = Ring.declare(b, "pieces", pieces, consumers=config.summing_threads // 32).slot()

    def prefetch(self) -> None:
        for tensor_map in self.maps:
            tensor_map.prefetch()

    def load(self, work: Work, step: Value, slot: Slot) -> None:
        piece, nbytes = self.piece, self.x.piece_bytes
        self.w.load(work, step, slot)
        first = self.x.pieces(work)[step * PIECES]
        for index in range(PIECES):
            piece.wait_empty()
            piece.full.arrive_expecting(nbytes)
            to = self.pieces.stage(piece.stage).start
            self.b.asm(_BULK_COPY, to, first + index * nbytes, nbytes, piece.full.pointer)
            piece.advance()

    def multiply(
        self, work: Work, slot: Slot, first_row: Index, release: Callable[[Value], None]
    ) -> list[list[Value]]:
        b, strip = self.b, Strip(self.b, self.w.format, self.config.tile_m)
        column = b.thread.x // 32 % 4 * 16 + b.lane // 4 + first_row
        in_use, leads = b.var(u32, 0), b.lane == 0
        for step in b.range(work.first_step, work.end_step, name="multiply"):
            b.comment("Take a step of weights into registers")
            slot.wait_full()
            strip.take(*(self.w.read(work, step, slot.stage, column + down) for down in (0, 8)))
            tma.finish_reads(b)
            b.sync_warp()
            release(slot.stage)
            slot.advance()
            for index in range(PIECES):
                b.comment("Decode a piece, and multiply it")
                fragments = [strip.decode() for _ in range(0, PIECE, self.atom.k)]
                if index == 0:
                    wgmma.wait(b)
                    self.piece.ring.empty[in_use].arrive(leads & (step != work.first_step))
                    strip.rescale()
                self._start(strip, fragments)
                if index > 0:
                    wgmma.wait(b, pending=1)
                    self.piece.ring.empty[in_use].arrive(leads)
                in_use.set(self.piece.stage)
                self.piece.advance()
        wgmma.wait(b)
        self.piece.ring.empty[in_use].arrive(leads)
        return [strip.unscaled(self.x.scales(work, 0, self.config.tile_m))]

    def _start(self, strip: Strip, fragments: list[list[Value]]) -> None:
        x = wgmma.Descriptor.of(self.pieces).stage(self.piece.stage)
        self.piece.wait_full()
        wgmma.fence(self.b)
        for index, weights in enumerate(fragments):
            wgmma.multiply(self.atom, strip.sums, weights, x.at(0, index * self.atom.k))
        wgmma.commit(self.b)
