"""The last stage of a GEMM on tensor cores: from a warp's sums, through the epilogue, to memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ptxgen import epilogue as ep
from ptxgen.blocks import tma
from ptxgen.blocks.vectors import store_words
from ptxgen.dtypes import f32, s32, u8, u32
from ptxgen.epilogue.patch import Patch
from ptxgen.epilogue.reductions import Share
from ptxgen.ptx import Builder, Pointer, Value, permute_bytes
from ptxgen.registry.gemm.scheduler import Schedule, Work
from ptxgen.registry.gemm.staging import STAGING_BYTES, Offset, Place, Staging, plan

_UNSTAGED_PIECE = (16, 32)
"""How many rows and columns have their loads in flight together."""
_HELD_REGISTERS = 192
"""What a thread's sums and the vectors loaded before the main loop may take together."""


@dataclass(frozen=True)
class Sums:
    """A warp's sums, as 8 x 8 blocks by their offsets from its corner.

    In each block a lane holds row `lane // 4`, and column `2 * (lane % 4)` and the next.
    """

    row: Value
    column: Value
    blocks: Mapping[tuple[int, int], Sequence[Value]]


def transposed(block: Sequence[Value]) -> list[Value]:
    """An 8 x 8 block of 32-bit sums, mirrored. `movmatrix` moves 16 bits, so it takes the halves in turn."""
    code, (first, second) = block[0].code, (value.view(u32) for value in block)
    low, high = (
        code.asm("movmatrix.sync.aligned.m8n8.trans.b16", permute_bytes(first, second, half), returns=u32)
        for half in (0x5410, 0x7632)
    )
    return [permute_bytes(low, high, half).view(block[0].dtype) for half in (0x5410, 0x7632)]


class Output:
    def __init__(
        self, b: Builder, schedule: Schedule, epilogue: ep.Epilogue, rectangle: Offset, **frame: Any
    ) -> None:
        """Each warp holds whole `rectangle`s (rows, columns) of sums. `frame` is for `Epilogue.declare`."""
        self.b, self.schedule, self.rectangle = b, schedule, rectangle
        share = Share(*rectangle, lanes_across=4, lanes_down=8)
        self.tail = epilogue.declare(b, width=2, quick=True, share=share, **frame)
        self._staging: Staging | None = None
        self._begun: tuple[Place, Patch] | None = None

    def stage_in(self, memory: Pointer, nbytes: int) -> None:
        """Let the block's warps stage results in `memory`, aligned to 1024 bytes, if that is enough."""
        warps = self.b.threads // 32
        room = min(nbytes // warps, STAGING_BYTES)
        if chosen := plan(self.tail, self.rectangle, 1, room, fetches=False):
            self._staging = Staging(self.tail, self.schedule, chosen, memory, warps, by_tma=False)

    def stage_by_tma(self, warps: int, most_bytes: int) -> None:
        """Declare shared memory for inputs and results. Each `write` then needs a `begin`."""
        b, schedule, (rows, columns) = self.b, self.schedule, self.rectangle
        # TMA stops at the array's last row, not at a group's; and any block may come to write a split tile.
        by_tma = not schedule.groups
        fetches = by_tma and not schedule.config.splits
        rectangles = 32 * schedule.config.sums_per_thread // (rows * columns)
        if chosen := plan(self.tail, self.rectangle, rectangles, most_bytes // warps, fetches):
            memory = b.shared("staging", u8, (warps * chosen.tile_bytes,), 1024)
            self._staging = Staging(self.tail, schedule, chosen, memory, warps, by_tma)

    def begin(self, work: Work, warp: Value, row: Value, column: Value, blocks: Sequence[Offset]) -> None:
        """Before the main loop, start on the inputs of the sums that `write` will be given."""
        place, patch = self._begun = self._locate(work, warp, row, column, blocks)
        for incoming in self._staging.inputs if self._staging else ():
            incoming.start(place)
        patch.fetch_vectors(blocks, _HELD_REGISTERS - 2 * len(blocks))

    def write(self, work: Work, warp: Value, sums: Sums) -> None:
        """The whole warp takes part. `warp` numbers it among those that share the staging memory."""
        self.b.comment("Epilogue")
        place, patch = self._begun or self._locate(work, warp, sums.row, sums.column, sums.blocks)
        self._begun = None
        if self.tail.frame.dtype == s32:
            self._write_integers(patch, sums)
            return
        for index, blocks in enumerate(self._in_pieces(sums.blocks).values()):
            self._write_piece(place, patch, index, {offset: sums.blocks[offset] for offset in blocks})
        patch.reduce()

    def finish(self) -> None:
        """Each warp that wrote calls this before it ends."""
        if self._staging and self._staging.by_tma:
            tma.wait_for_stores(self.b)

    def _locate(
        self, work: Work, warp: Value, row: Value, column: Value, blocks: Iterable[Offset]
    ) -> tuple[Place, Patch]:
        lane = self.b.lane
        patch = self.tail.patch(row + lane // 4, column + lane % 4 * 2, **self.schedule.bounds(work))
        return Place(work, warp, row, column, list(self._in_pieces(blocks))), patch

    def _in_pieces(self, blocks: Iterable[Offset]) -> dict[Offset, list[Offset]]:
        """The offsets of the blocks, by the corner of the piece that they are in."""
        staging = self._staging
        rows, columns = (staging.plan.rows, staging.plan.columns) if staging else _UNSTAGED_PIECE
        pieces: dict[Offset, list[Offset]] = {}
        for down, across in sorted(blocks):
            pieces.setdefault((down - down % rows, across - across % columns), []).append((down, across))
        return pieces

    def _write_piece(
        self, place: Place, patch: Patch, index: int, blocks: Mapping[Offset, Sequence[Value]]
    ) -> None:
        staging, (top, left) = self._staging, place.pieces[index]
        inputs, staged = (staging.inputs, staging.plan.outputs) if staging else ([], ())
        given = [incoming.name for incoming in inputs]
        runs = {(down - top, across - left): patch.run(down, across, given) for down, across in blocks}
        taken = {incoming.name: incoming.take(place, index, list(runs)) for incoming in inputs}
        results = {}
        for offset, run in runs.items():
            acc = [value.to(f32) for value in blocks[run.down, run.across]]
            results[offset] = run.compute(acc, {name: taken[name][offset].floats() for name in given})
            run.store({name: values for name, values in results[offset].items() if name not in staged})
        if staging:
            staging.send(place, index, results)

    def _write_integers(self, patch: Patch, sums: Sums) -> None:
        """Exact sums, which the epilogue's f32 would round."""
        (name,) = self.tail.outputs
        for (down, across), pair in sums.blocks.items():
            for i in range(0, 2, patch.piece):
                pointer, inside = patch.pointer(name, down, across + i), patch.inside(down, across + i)
                store_words(pointer, pair[i : i + patch.piece], inside)
