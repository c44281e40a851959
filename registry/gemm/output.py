"""The last stage of a GEMM on tensor cores: from a warp's sums, through the epilogue, to memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ptxgen import epilogue as ep
from ptxgen.blocks import tma
from ptxgen.blocks.tile_copy import TileCopy
from ptxgen.blocks.tiles import SharedTile, store_matrices
from ptxgen.blocks.vectors import narrow, store_words
from ptxgen.dtypes import f32, s32, u32
from ptxgen.ptx import Builder, Pointer, Value, permute_bytes
from ptxgen.registry.gemm.scheduler import Schedule, Work

STAGING_BYTES = 4096
"""The least shared memory that a warp needs to stage its results: two pieces."""

_PIECE_BYTES = STAGING_BYTES // 2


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
        self, b: Builder, schedule: Schedule, epilogue: ep.Epilogue, rectangle: tuple[int, int], **frame: Any
    ) -> None:
        """Each warp holds whole `rectangle`s (rows, columns) of sums. `frame` is for `Epilogue.declare`."""
        self.b, self.schedule, self.rectangle = b, schedule, rectangle
        share = ep.Share(*rectangle, lanes_across=4, lanes_down=8)
        self.tail = epilogue.declare(b, width=2, quick=True, share=share, **frame)
        self._staging: _Staging | None = None

    @property
    def can_stage(self) -> bool:
        """Whether there is one result, and it can go through shared memory and leave in whole lines."""
        if len(self.tail.outputs) != 1 or any(side % 16 for side in self.rectangle):
            return False
        ((name, result),) = self.tail.outputs.items()
        row_bytes = self.tail.frame.columns * result.dtype.bytes
        fits = result.alignment >= 16 and row_bytes % 16 == 0 and result.dtype.bits >= 16
        return fits and result.dtype.is_float and self.tail.spans[name] == 1

    def stage_in(self, memory: Pointer, bytes_each: int, *, by_tma: bool) -> None:
        """Give each warp `bytes_each` of `memory`, which is aligned to 1024 bytes, if `can_stage`."""
        ((name, result),) = self.tail.outputs.items()
        rows, columns = self.rectangle
        row_bytes = math.gcd(columns * result.dtype.bytes, 128)
        piece_rows = math.gcd(rows, _PIECE_BYTES // row_bytes)
        piece = SharedTile.over(memory, result.dtype, piece_rows, row_bytes // result.dtype.bytes)
        # TMA stops at the array's last row, not at a group's.
        uses_map = by_tma and not self.schedule.groups
        tensor_map = tma.TensorMap.declare(self.b, f"{name}_map", result, piece) if uses_map else None
        self._staging = _Staging(self.b, name, piece, bytes_each // piece.nbytes, tensor_map)

    def write(self, work: Work, warp: Value, sums: Sums) -> None:
        """The whole warp takes part. `warp` numbers it among those that share the staging memory."""
        b = self.b
        b.comment("Epilogue")
        patch = self.tail.patch(
            sums.row + b.lane // 4, sums.column + b.lane % 4 * 2, **self.schedule.bounds(work)
        )
        if self.tail.frame.dtype == s32:
            self._write_integers(patch, sums)
        elif self._staging:
            self._write_staged(self._staging, work, warp, patch, sums)
        else:
            for places in _in_pieces(sums, 16, 32).values():
                for place, run in [(place, patch.run(*place)) for place in places]:
                    run.finish([value.to(f32) for value in sums.blocks[place]])
        patch.reduce()

    def finish(self) -> None:
        """Each warp that wrote calls this before it ends."""
        if self._staging and self._staging.tensor_map:
            tma.wait_for_stores(self.b)

    def _write_integers(self, patch: ep.Patch, sums: Sums) -> None:
        """Exact sums, which the epilogue's f32 would round."""
        (name,) = self.tail.outputs
        for (down, across), pair in sums.blocks.items():
            for i in range(0, 2, patch.piece):
                pointer, inside = patch.pointer(name, down, across + i), patch.inside(down, across + i)
                store_words(pointer, pair[i : i + patch.piece], inside)

    def _write_staged(
        self, staging: "_Staging", work: Work, warp: Value, patch: ep.Patch, sums: Sums
    ) -> None:
        b, shape = self.b, staging.piece
        first = shape.stage(warp * staging.count)
        for index, ((top, left), places) in enumerate(_in_pieces(sums, shape.rows, shape.columns).items()):
            runs = {place: patch.run(*place) for place in places}
            results = {
                (down - top, across - left): narrow(
                    run.compute([value.to(f32) for value in sums.blocks[down, across]])[staging.name],
                    shape.dtype,
                )
                for (down, across), run in runs.items()
            }
            piece = first.stage(index % staging.count)
            staging.wait_until_free(index)
            staging.fill(piece, results)
            row, column = sums.row + top, sums.column + left
            if staging.tensor_map:
                tma.publish_writes(b)
                b.sync_warp()
                with b.when(tma.elect(b)):
                    batch = [] if self.schedule.batch is None else [work.matrix]
                    staging.tensor_map.store(piece, [*batch, row, column])
                    tma.commit_stores(b)
            else:
                b.sync_warp()
                self._copy_out(staging.name, piece, work, row, column)

    def _copy_out(self, name: str, piece: SharedTile, work: Work, row: Value, column: Value) -> None:
        lanes = TileCopy(self.b, piece, self.b.lane, 32)
        corner = row + lanes.row, column + lanes.column
        patch = self.tail.patch(*corner, width=piece.chunk_columns, **self.schedule.bounds(work))
        for down in lanes.rows:
            chunk = lanes.chunk(piece, down).cast(u32).load_vector(4)
            store_words(patch.pointer(name, down, 0), chunk, patch.inside(down, 0))


@dataclass(frozen=True)
class _Staging:
    """Each warp has `count` pieces of shared memory, which it fills and sends off in turn."""

    b: Builder
    name: str
    piece: SharedTile
    count: int
    tensor_map: tma.TensorMap | None

    def wait_until_free(self, index: int) -> None:
        """For the tile's `index`th piece. The first waits for all of the tile before, which are long gone."""
        if index == 0 or index >= self.count:
            if self.tensor_map:
                tma.wait_for_stores(self.b, self.count - 1 if index else 0)
            self.b.sync_warp()

    def fill(self, piece: SharedTile, blocks: Mapping[tuple[int, int], list[Value]]) -> None:
        lane = self.b.lane
        if piece.dtype.bits == 16 and self.b.supports("stmatrix"):
            place = piece.matrix_place(lane, "down")
            for down, across in blocks:
                if down % 16 == across % 16 == 0:
                    square = [blocks[down + i, across + j][0] for j in (0, 8) for i in (0, 8)]
                    store_matrices(piece.at(place, down, across), square)
        else:
            place = piece.place(lane // 4, lane % 4 * 2)
            for offset, words in blocks.items():
                store_words(piece.at(place, *offset), words)


def _in_pieces(sums: Sums, rows: int, columns: int) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """The offsets of the blocks, by the corner of the piece that they are in."""
    pieces: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for down, across in sorted(sums.blocks):
        pieces.setdefault((down - down % rows, across - across % columns), []).append((down, across))
    return pieces
