"""The weights' way from global memory, through shared memory as raw blocks, to a lane's groups.

A step of a row may start at any byte. It is copied as the aligned 16-byte chunks that hold it, and what lies
past the row's end arrives as zeros, which every format decodes to finite weights.
"""

import math

from ptxgen.blocks import tma
from ptxgen.blocks.pipeline import Slot
from ptxgen.blocks.tile_copy import copy_chunk, copy_chunk_now
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile
from ptxgen.dtypes import u8, u32, u64
from ptxgen.formats import Group, QuantizedFormat
from ptxgen.formats.base import SLICE_COLUMNS
from ptxgen.ptx import Builder, Index, Pointer, Value, minimum
from ptxgen.registry.gemm.scheduler import Work
from ptxgen.registry.qgemm.problem import STEP, QuantizedGemm

_COPIERS = 4
"""The threads that copy one row."""


class Layout:
    def __init__(self, p: QuantizedGemm) -> None:
        self.step_bytes, self.row_bytes = p.format.row_bytes(STEP), p.format.row_bytes(p.k)
        self.shape = (
            (p.steps, p.n, self.step_bytes) if p.interleaved else (*p.expert_axis, p.n, self.row_bytes)
        )
        self.has_aligned_rows = self.row_bytes % CHUNK_BYTES == 0
        self.alignment = math.gcd(self.step_bytes, self.row_bytes, CHUNK_BYTES)
        """Of the start of every step of every row."""
        self.chunks = -(-(self.step_bytes - self.alignment) // CHUNK_BYTES) + 1
        self.pitch = (self.chunks | 1) * CHUNK_BYTES
        """Between rows in shared memory. An odd number of chunks spreads them over the banks."""


class Weights:
    """A stage holds a tile's rows of each matrix in turn."""

    def __init__(self, b: Builder, p: QuantizedGemm, tile_columns: int) -> None:
        assert isinstance(p.format, QuantizedFormat)
        self.b, self.p, self.format, self.layout = b, p, p.format, Layout(p)
        self.buffers = [b.input(name, u8, self.layout.shape, align=CHUNK_BYTES) for name in p.matrices]
        self.span = len(self.buffers)
        self.rows = tile_columns // self.span

    def declare_stages(self, count: int) -> None:
        self._stages = self.b.shared("w", u8, (count, self.span, self.rows, self.layout.pitch), align=128)

    def declare_maps(self) -> list[tma.TensorMap]:
        """For aligned rows. The maps count words, since a box is at most 256 elements wide."""
        *outer, nbytes = self.layout.shape
        dims, box = (nbytes // 4, math.prod(outer)), (self.layout.pitch // 4, self.rows)
        addresses = [
            self.b.tensor_map(f"{w.name}_map", w.cast(u32), dims, [nbytes], box) for w in self.buffers
        ]
        self._maps = [tma.TensorMap(self.b, address, self.rows) for address in addresses]
        return self._maps

    def load(self, work: Work, step: Value, slot: Slot) -> None:
        """One thread fills a stage by TMA."""
        pitch, row = self.layout.pitch, work.column // self.span + work.matrix * self.p.n
        if self.p.interleaved:
            corner: list[Index] = [step * self.p.n + row, 0]
        else:
            corner = [row, step * self.layout.step_bytes // CHUNK_BYTES * 4]
        slot.full.arrive_expecting(self.span * self.rows * pitch)
        for index, tensor_map in enumerate(self._maps):
            tile = SharedTile(self._stages[slot.stage, index].cast(u8), u32, self.rows, pitch // 4, pitch, 0)
            tensor_map.load(tile, corner, slot.full)

    def copy(self, work: Work, step: Value) -> None:
        """The whole block starts filling the first stage with its own copies."""
        b, layout = self.b, self.layout
        own, down = b.thread.x % _COPIERS * CHUNK_BYTES, b.threads // _COPIERS
        for first in range(0, self.rows, down):
            place = b.thread.x // _COPIERS + first
            row = self._row(work, place)
            skew = self._skew(row, step)
            if self.p.interleaved:
                start = (step * self.p.n + row).to(u64) * layout.step_bytes
            else:
                start = row.to(u64) * layout.row_bytes + (step * layout.step_bytes).to(u64)
            start = (start & -CHUNK_BYTES % 2**64).multiple_of(CHUNK_BYTES) + own.to(u64)
            is_whole = layout.alignment == CHUNK_BYTES and self.p.k % STEP == 0
            left = None if is_whole else layout.row_bytes - step * layout.step_bytes + skew - own
            for offset in range(0, layout.chunks * CHUNK_BYTES, _COPIERS * CHUNK_BYTES):
                rest = layout.chunks * CHUNK_BYTES - offset
                with (
                    b.when(place < self.rows if first + down > self.rows else None),
                    b.when(own < rest if rest < _COPIERS * CHUNK_BYTES else None),
                ):
                    nbytes = None if left is None else left - offset
                    for index, w in enumerate(self.buffers):
                        self._copy_chunk(
                            self._stages[0, index, place, own] + offset, w, start, offset, nbytes
                        )

    def _copy_chunk(self, to: Pointer, w: Pointer, start: Value, offset: int, nbytes: Value | None) -> None:
        """`cp.async` can read part of a chunk, but at a buffer's end compute-sanitizer counts all of it."""
        b, source, total = self.b, w + start + offset, math.prod(self.layout.shape)
        if total % CHUNK_BYTES == 0 or not b.supports("cp.async"):
            copy_chunk(b, to, source, None, nbytes)
            return
        with b.when(start + offset < total - total % CHUNK_BYTES, "last_bytes"):
            copy_chunk(b, to, source, None, nbytes)
        with b.otherwise():
            copy_chunk_now(to, source, None, nbytes)

    def read(self, work: Work, step: Value, stage: Index, column: Value) -> list[Group]:
        """This lane's quarter of a step, in the row of weights that makes the tile's `column`."""
        format, quarter, place = self.format, self.b.lane % 4, column // self.span
        start = self._stages[stage, column % self.span if self.span > 1 else 0, place]
        start += self._skew(self._row(work, place), step)
        if format.parts == 4:
            return format.read_groups(start, quarter)
        blocks = SLICE_COLUMNS // format.block
        start += quarter * (blocks * format.block_bytes)
        whole = self.b.value(0)
        return [g for i in range(blocks) for g in format.read_groups(start + i * format.block_bytes, whole)]

    def _row(self, work: Work, place: Value) -> Value:
        """Counted through all the experts. A matrix's last row stands in for any beyond it."""
        row, n = work.column // self.span + place, self.p.n
        return (minimum(row, n - 1) if n % self.rows else row) + work.matrix * n

    def _skew(self, row: Value, step: Value) -> Index:
        """How far into its first chunk a row's step starts."""
        layout = self.layout
        if layout.alignment == CHUNK_BYTES:
            return 0
        start = step * layout.step_bytes
        start = start if layout.has_aligned_rows else start + row * layout.row_bytes
        return (start % CHUNK_BYTES).multiple_of(layout.alignment)
