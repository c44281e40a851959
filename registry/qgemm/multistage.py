"""The main loop on `mma.sync`, for every target: all warps copy ahead, and all decode and multiply.

x goes through a ring of pieces. The weights need one stage only: a step is in registers after its first
piece, and the next one arrives during the other three.
"""

from itertools import chain

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.blocks.tile_copy import commit_copies, copy_chunk, wait_for_copies
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile, load_matrices
from ptxgen.dtypes import f16, u32
from ptxgen.ptx import Builder, Index, Pointer, Value, select
from ptxgen.registry.gemm.output import Output, Sums, transposed
from ptxgen.registry.gemm.partials import Partials
from ptxgen.registry.gemm.scheduler import Schedule, Work
from ptxgen.registry.qgemm.activations import Activations
from ptxgen.registry.qgemm.problem import PIECE, PIECES
from ptxgen.registry.qgemm.strip import Strip
from ptxgen.registry.qgemm.weights import Weights


class Multistage:
    """Make it after the launch, and `emit` it."""

    def __init__(self, b: Builder, schedule: Schedule, x: Activations, w: Weights, output: Output) -> None:
        self.b, self.schedule, self.x, self.w, self.output = b, schedule, x, w, output
        c = self.config = schedule.config
        self.atom = largest_warp_atom(b.target, f16)
        self.pieces = x.declare_pieces(c.stages)
        w.declare_stages(1)
        output.stage_in(self.pieces.start, c.stages * self.pieces.nbytes)
        self.warp, warps_down = b.thread.x // 32, c.tile_m // c.part_m
        self.down, self.across = self.warp % warps_down * c.part_m, self.warp // warps_down * c.part_n
        self.place = self.pieces.matrix_place(b.lane, "across", self.down)

    def emit(self) -> None:
        b, c, partials = self.b, self.config, Partials(self.b, self.schedule)
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        self.schedule.start()
        offsets = [
            (down, left + across)
            for left in range(0, c.part_n, 16)
            for down in range(0, c.part_m, 8)
            for across in (0, 8)
        ]
        for work in self.schedule.works():
            sums = self._multiply_tile(work)
            with partials.joined(work, self.warp, sums):
                blocks = {offset: transposed(sums[2 * i : 2 * i + 2]) for i, offset in enumerate(offsets)}
                self.output.write(
                    work, self.warp, Sums(work.row + self.down, work.column + self.across, blocks)
                )
            if c.scheduler == "stream_k":
                b.barrier()

    def _multiply_tile(self, work: Work) -> list[Value]:
        b, c, first = self.b, self.config, self.b.value(work.first_step)
        b.comment("Fill all stages but one")
        pieces = self.x.pieces(work)
        self.w.copy(work, first)
        for stage in range(c.stages - 1):
            self._copy_piece(pieces, first * PIECES + stage, stage)
            commit_copies(b)
        strips = [Strip(b, self.w.format, c.part_m) for _ in range(0, c.part_n, 16)]
        reading, writing = b.var(u32, 0), b.var(u32, c.stages - 1)
        for step in b.range(work.first_step, work.end_step, name="steps"):
            goes_on = step + 1 < work.end_step
            for index in range(PIECES):
                b.comment("Refill the stage of the piece before, and multiply this one")
                wait_for_copies(b, c.stages - 2)
                b.barrier()
                ahead = index + c.stages - 1
                with b.when(goes_on if ahead >= PIECES else None):
                    self._copy_piece(pieces, step * PIECES + ahead, writing)
                if index == 1:
                    with b.when(goes_on):
                        self.w.copy(work, step + 1)
                commit_copies(b)
                if index == 0:
                    self._take_weights(work, step, strips)
                self._multiply_piece(strips, self.pieces.stage(reading))
                writing.set(reading)
                reading.set(select(reading == c.stages - 1, 0, reading + 1))
        wait_for_copies(b)
        b.barrier()
        scales = self.x.scales(work, self.down, c.part_m)
        return list(chain(*(strip.unscaled(scales) for strip in strips)))

    def _copy_piece(self, pieces: Pointer, index: Value, stage: Index) -> None:
        b, nbytes = self.b, self.x.piece_bytes
        own, together = b.thread.x * CHUNK_BYTES, b.threads * CHUNK_BYTES
        to, source = self.pieces.stage(stage).start + own, pieces[index] + own
        with b.when(own < nbytes if together > nbytes else None):
            for offset in range(0, nbytes, together):
                copy_chunk(b, to + offset, source + offset, None, None)

    def _take_weights(self, work: Work, step: Value, strips: list[Strip]) -> None:
        column = self.across + self.b.lane // 4
        for index, strip in enumerate(strips):
            strip.take(*(self.w.read(work, step, 0, column + (16 * index + down)) for down in (0, 8)))
        for strip in strips:
            strip.rescale()

    def _multiply_piece(self, strips: list[Strip], x: SharedTile) -> None:
        each = self.atom.b_registers
        for k in range(0, PIECE, 16):
            rows = range(0, self.config.part_m, 16)
            eights = list(chain(*(load_matrices(x.at(self.place, row, k)) for row in rows)))
            for strip in strips:
                weights = strip.decode()
                for i in range(0, len(eights), each):
                    sums, a = strip.sums[i // 2 * 4 :][:4], weights[i % 2 * 2 :][: 2 * each]
                    self.atom.accumulate(sums, a, eights[i : i + each])
