"""Weights in a `WeightFormat`: rows of GGUF blocks as they are stored, whose scales lie among their codes.

For the tiled loops they reach shared memory raw, and are decoded to f16 and scaled before the MMA. Each row
is multiplied by the power of two that suits its largest scale so far. As in an online softmax, the
accumulators are rescaled when a larger one turns up. x is brought into line by `narrowed.py`.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any, cast

import numpy as np

from ptxgen.blocks import tma
from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.mma import WARPGROUP
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.register_tile import ColumnValues, Fragments, RegisterTile, RowValues
from ptxgen.blocks.tile_copy import copy_chunk, copy_chunk_now, wait_for_copies
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile
from ptxgen.dtypes import Array, f32, pred, u8, u32, u64
from ptxgen.expr import Size
from ptxgen.formats import Group, QuantizedFormat, WeightFormat
from ptxgen.formats.base import PART_COLUMNS, WeightRun
from ptxgen.formats.halves import RowScaling, max_scale
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum
from ptxgen.ptx.functions import WHOLE_WARP
from ptxgen.ptx.pointers import dense_strides
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.config import GemmConfig, main_loop
from ptxgen.registry.matmul.converted import ConvertedRows
from ptxgen.registry.matmul.inputs import Activations
from ptxgen.registry.matmul.operands.base import RowReader, Rules, WarpTile, WeightDecoder, WeightOperand
from ptxgen.registry.matmul.operands.narrowed import K_TILE, NarrowedRows, NarrowedTiles
from ptxgen.registry.matmul.rows import RowLayout, Rows, S
from ptxgen.registry.matmul.scheduler import Schedule, Work
from ptxgen.registry.matmul.stages import BOX_ALIGNMENT, Plane, Stages, TilePlane, unswizzled

PLAIN_RULE = "only quantised weights are decoded for tensor cores; use Gemm for f32, f16 and bf16"

_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class BlockWeights(WeightOperand):
    format: WeightFormat
    names: tuple[str, ...] = ("w",)
    """The buffers' names. The rows of two, such as gate and up, alternate as the accumulator's columns."""
    interleaved: bool = False
    """Whether the buffer is `[k / 256, n, bytes]`, so that a tile's k-tile is one run of memory."""
    halves: bool = False
    """Whether two buffers are the halves of one array, which has twice the rows in each matrix."""
    x_by_rows: bool = False
    """Whether the tiled loops take x as `NarrowedRows`, and not as `NarrowedTiles`."""

    rescales = True
    mma_type = "f16"

    @property
    def rows(self) -> int:
        """The rows of one matrix in each buffer."""
        return self.n // len(self.names)

    @property
    def spacing(self) -> int:
        """The rows from the start of one matrix to that of the next."""
        return self.n if self.halves else self.rows

    def rows_spanned(self, matrices: S) -> S:
        """Count the rows from a buffer's first to its last, including those of another half in between."""
        return cast(S, matrices * self.spacing - (self.spacing - self.rows))

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.k)

    def x_mma_type(self, x: Activations) -> str:
        return "f16"

    @property
    def rounds(self) -> bool:
        return isinstance(self.format, QuantizedFormat)

    @property
    def decode_cycles(self) -> float:
        """Blocks that start at any byte take longer, both to copy and to read."""
        return 1100 if self.format.row_bytes(K_TILE) % CHUNK_BYTES or self.row_bytes % CHUNK_BYTES else 800

    def declare(self, b: Builder, matrices: Sequence[Size], read_early: bool) -> dict[str, Pointer]:
        format, shape = self.format, (*matrices, *self.format.shape(self.rows, self.k))
        if self.interleaved:
            shape = (self.k // K_TILE, *format.shape(self.rows, K_TILE))
        strides = dense_strides((*shape[:-2], self.spacing, shape[-1]))
        return {
            name: b.input(
                name, format.storage, shape, strides=strides, align=CHUNK_BYTES, read_early=read_early
            )
            for name in self.names
        }

    def declare_workspaces(self, b: Builder, rows: Rows, c: GemmConfig) -> dict[str, Pointer]:
        is_narrowed = main_loop(c) in ("mma", "wgmma") and not rows.layout.is_unsorted
        return (
            (NarrowedRows if self.x_by_rows else NarrowedTiles).declare(b, rows, c.tile_m, self.k)
            if is_narrowed
            else {}
        )

    def rules(self, c: GemmConfig) -> Rules:
        yield isinstance(self.format, QuantizedFormat), PLAIN_RULE
        yield c.tile_k == K_TILE, f"tile_k is {K_TILE}"
        yield not c.pingpong and c.cluster == 1, "GGUF blocks take neither pingpong nor a cluster"
        if c.engine == "mma":
            has_room = c.part_n <= 32 and c.accumulators <= 64
            yield has_room, "a thread has registers for a part of 64x32 or 128x16"

    def x_planes(self, x: Activations, c: GemmConfig, layout: RowLayout) -> list[TilePlane]:
        """Low tiles have room for whole k-tiles of x, and so need a quarter of the barriers and fences."""
        assert isinstance(self.format, QuantizedFormat)
        if layout.is_unsorted:
            return [ConvertedRows(replace(x, codes="f16"), c, self.format)]
        is_low = c.engine == "wgmma" and c.tile_m <= 32
        if self.x_by_rows:
            # With 32 rows, the copies of weights that TMA cannot bring would leave too few registers.
            whole = is_low and (c.tile_m <= 16 or self.row_bytes % CHUNK_BYTES == 0)
            return [NarrowedRows(x.values, c, self.format, layout.gathered, whole)]
        forms = (True, False) if is_low and layout.kind == "dense" else (False,)
        return [NarrowedTiles(x.values, c.tile_m, self.format, whole) for whole in forms]

    def planes(self, c: GemmConfig) -> list[Plane]:
        return [RawRows(self, c)]

    def decoder(self, b: Builder, stages: Stages, tile: WarpTile) -> WeightDecoder:
        assert isinstance(stages.w[0], RawRows)
        return _BlockDecoder(b, stages.w[0], stages.x, tile)

    @property
    def slice_columns(self) -> int:
        format = self.format.for_rows_of(self.k)
        return format.block // format.parts

    def row_reader(self, buffers: Mapping[str, Pointer], row: Value) -> RowReader:
        format, (first, *others) = self.format.for_rows_of(self.k), (buffers[name] for name in self.names)
        matrix = first.unless(row % 2 == 1, others[0]) if others else first
        blocks = matrix[row // len(self.names)].cast(u8)

        def read(index: Value) -> Iterator[WeightRun]:
            block = index // format.parts
            for run in format.read_weights(blocks + block * format.block_bytes, index % format.parts):
                yield WeightRun(block * format.block + run.column, run.weights)

        return read

    def dequantize(self, buffers: Mapping[str, Any]) -> Array:
        return self.format.decode(self._stored_rows(buffers))

    def multiply(self, x: Array, buffers: Mapping[str, Any]) -> Array:
        """Multiply in numpy a few rows at a time, since a large matrix is many times larger in float64."""
        w, step = self._stored_rows(buffers), max(1, _WEIGHTS_AT_ONCE // self.k)
        if w.dtype == np.float64:  # Plain weights arrive so.
            return np.asarray(x @ w.T)
        parts = [x @ self.format.decode(w[i : i + step]).astype(np.float64).T for i in range(0, len(w), step)]
        return np.concatenate(parts, axis=-1)

    def sample(self, rng: np.random.Generator, matrices: tuple[int, ...]) -> dict[str, Array]:
        rows = math.prod(matrices) * self.rows
        drawn = {name: self.format.random(rng, rows, self.k) for name in self.names}
        if self.interleaved:
            return {name: interleave(w, self.k) for name, w in drawn.items()}
        return {name: w.reshape(*matrices, self.rows, -1) for name, w in drawn.items()}

    def _stored_rows(self, buffers: Mapping[str, Any]) -> Array:
        each = [buffers[name].swapaxes(0, 1) if self.interleaved else buffers[name] for name in self.names]
        return (np.stack(each, axis=1) if len(each) > 1 else each[0]).reshape(self.n, -1)


def interleave(w: Array, k: int) -> Array:
    return np.ascontiguousarray(w.reshape(len(w), k // K_TILE, -1).swapaxes(0, 1))


class RawRows(Plane):
    """The plane of undecoded blocks. A stage holds a k-tile of a tile's rows, for each buffer in turn.

    A row's k-tile may start at any byte. It is copied as the aligned 16-byte chunks that hold it, and what
    lies past the row's end arrives as zeros, which every format decodes to finite weights.
    """

    def __init__(self, w: BlockWeights, c: GemmConfig) -> None:
        assert isinstance(w.format, QuantizedFormat)
        self.w, self.format, self.span, tile_n = w, w.format, len(w.names), c.tile_n
        self._has_producers = c.is_warp_specialised
        self.rows, self.nbytes = tile_n // self.span, w.format.row_bytes(K_TILE)
        self.takes_tma = w.row_bytes % CHUNK_BYTES == 0
        self.alignment = math.gcd(self.nbytes, w.row_bytes, CHUNK_BYTES)
        """The alignment of the start of every k-tile in every row."""
        self.chunks = cdiv(self.nbytes - self.alignment, CHUNK_BYTES) + 1
        self.row_pitch = (self.chunks | 1) * CHUNK_BYTES
        """An odd number of chunks spreads the rows over the banks."""
        self.stage_bytes, self.fixed_bytes = tile_n * self.row_pitch, w.format.codebook_bytes

    def allocate(self, stages: int) -> None:
        self._buffers = [self.inputs.w[name] for name in self.w.names]
        self._stages = self.b.shared("w", u8, (stages, self.span, self.rows, self.row_pitch), BOX_ALIGNMENT)
        if self.fixed_bytes:
            self.format = self.format.with_shared_codebook(self.b, self.b.threads)
            wait_for_copies(self.b)
            self.b.barrier()

    def use_tma(self, schedule: Schedule) -> list[tma.TmaDescriptor]:
        """Declare the tensor maps. Their elements are words, since a box is at most 256 elements wide."""
        b, (*outer, _, nbytes) = self.b, self._buffers[0].shape
        dims, box = (nbytes // 4, self.w.rows_spanned(math.prod(outer))), (self.row_pitch // 4, self.rows)
        addresses = [b.tensor_map(f"{w.name}_map", w.cast(u32), dims, [nbytes], box) for w in self._buffers]
        self._maps = [tma.TmaDescriptor(b, address, self.rows) for address in addresses]
        return self._maps

    def load(self, work: Work, k_tile: Value, stage: Value, full: MBarrier) -> None:
        corner = self._corner(work, k_tile)
        for index, tensor_map in enumerate(self._maps):
            tensor_map.load(self._box(stage, index), corner, full)

    def prefetch(self, work: Work, k_tile: Value) -> None:
        for tensor_map in self._maps:
            tensor_map.prefetch_to_l2(self._box(0, 0), self._corner(work, k_tile))

    def _box(self, stage: Index, index: int) -> SharedTile:
        return unswizzled(self._stages[stage, index].cast(u32), self.rows, self.row_pitch // 4)

    def _corner(self, work: Work, k_tile: Value) -> list[Index]:
        row = work.column // self.span + work.matrix * self.w.spacing
        if self.w.interleaved:
            return [k_tile * self.w.rows + row, 0]
        return [row, k_tile * self.nbytes // CHUNK_BYTES * 4]

    def copy(self, work: Work, k_tile: Value, stage: Index) -> None:
        """Clamping each chunk to its row takes most of a producer's instructions, and few k-tiles need it."""
        b, w = self.b, self.w
        is_exact = w.k % K_TILE == 0 and self.chunks == cdiv(self.nbytes, CHUNK_BYTES)
        inside = (w.row_bytes - self.chunks * CHUNK_BYTES) // self.nbytes + 1
        is_exact &= self._total_bytes % CHUNK_BYTES == 0
        if is_exact and (self._has_producers or self.alignment == CHUNK_BYTES):
            self._copy_rows(work, k_tile, stage, clamps=False)
            return
        if not self._has_producers or inside < 1:
            self._copy_rows(work, k_tile, stage, clamps=True)
            return
        with b.when(k_tile < inside, "row_end"):
            self._copy_rows(work, k_tile, stage, clamps=False)
        with b.otherwise():
            self._copy_rows(work, k_tile, stage, clamps=True)

    @property
    def _total_bytes(self) -> int:
        return self.w.rows_spanned(max(self.inputs.rows.layout.matrices, 1)) * self.w.row_bytes

    def _copy_rows(self, work: Work, k_tile: Value, stage: Index, clamps: bool) -> None:
        """A producer warpgroup reads long runs of each row, since short ones fetch edge sectors twice."""
        b, w, is_wide = self.b, self.w, self._has_producers and self.threads == WARPGROUP
        copiers = (16 if 8 < self.chunks <= 16 else 8) if is_wide else 4
        own, together = self.thread % copiers * CHUNK_BYTES, copiers * CHUNK_BYTES
        passes = range(0, self.rows, self.threads // copiers)
        # Rows that are a whole number of chunks apart have the same skew, and so can share an address.
        is_even = is_wide and not w.interleaved and passes.step * w.row_bytes % CHUNK_BYTES == 0
        for first in [0] if is_even else passes:
            local_row = self.thread // copiers + first
            start, skew = self._first_chunk(self._row(work, local_row), k_tile, own)
            left = w.row_bytes - k_tile * self.nbytes + skew - own if clamps else None
            exist: dict[int, Value | None] = dict.fromkeys(passes if is_even else [0])
            if is_even and w.rows % self.rows:
                exist = {i: work.column // self.span + local_row < max(w.rows - i, 0) for i in passes}
            for offset in range(0, self.chunks * CHUNK_BYTES, together):
                rest = self.chunks * CHUNK_BYTES - offset
                with (
                    b.when(local_row < self.rows if first + passes.step > self.rows else None),
                    b.when(own < rest if rest < together else None),
                ):
                    nbytes = None if left is None else left - offset
                    for (index, buffer), (i, exists) in product(enumerate(self._buffers), exist.items()):
                        to = self._stages[stage, index, local_row, own] + (offset + i * self.row_pitch)
                        self._copy_chunk(to, buffer, start, offset + i * w.row_bytes, exists, nbytes)

    def _first_chunk(self, row: Value, k_tile: Value, own: Value) -> tuple[Value, Index]:
        """Where in its buffer this thread's first chunk of a row's k-tile is, and that k-tile's skew."""
        w, skew = self.w, self._skew(row, k_tile)
        if w.interleaved:
            start = (k_tile * w.rows + row).to(u64) * self.nbytes
        else:
            start = row.to(u64) * w.row_bytes + (k_tile * self.nbytes).to(u64)
        return (start & -CHUNK_BYTES % 2**64).multiple_of(CHUNK_BYTES) + own.to(u64), skew

    def _copy_chunk(
        self, to: Pointer, w: Pointer, start: Value, offset: int, exists: Value | None, nbytes: Value | None
    ) -> None:
        """`cp.async` can read part of a chunk, but at a buffer's end compute-sanitizer counts all of it."""
        b, source, total = self.b, w + start + offset, self._total_bytes
        if nbytes is None or total % CHUNK_BYTES == 0 or not b.supports("cp.async"):
            copy_chunk(b, to, source, exists, nbytes)
            return
        with b.when(start + offset < total - total % CHUNK_BYTES, "last_bytes"):
            copy_chunk(b, to, source, exists, nbytes)
        with b.otherwise():
            copy_chunk_now(to, source, exists, nbytes)

    def read(self, work: Work, k_tile: Value, stage: Index, column: Value) -> list[Group]:
        """Read this lane's quarter of a k-tile, from the row of weights that gives the tile's `column`."""
        format, quarter, local_row = self.format, self.b.lane % 4, column // self.span
        start = self._stages[stage, column % self.span if self.span > 1 else 0, local_row]
        start += self._skew(self._row(work, local_row), k_tile)
        if format.parts == 4:
            return format.read_groups(start, quarter)
        blocks = PART_COLUMNS // format.block
        start += quarter * (blocks * format.block_bytes)
        whole = self.b.value(0)
        return [g for i in range(blocks) for g in format.read_groups(start + i * format.block_bytes, whole)]

    def _row(self, work: Work, local_row: Value) -> Value:
        """Give a row's index across all the matrices. A row past a matrix's end repeats its last row."""
        row, rows = work.column // self.span + local_row, self.w.rows
        return (minimum(row, rows - 1) if rows % self.rows else row) + work.matrix * self.w.spacing

    def _skew(self, row: Value, k_tile: Value) -> Index:
        """How far into its first chunk a row's k-tile starts."""
        if self.alignment == CHUNK_BYTES:
            return 0
        start = k_tile * self.nbytes
        start = start if self.takes_tma else start + row * self.w.row_bytes
        return (start % CHUNK_BYTES).multiple_of(self.alignment)


class _BlockDecoder(WeightDecoder):
    def __init__(self, b: Builder, w: RawRows, x: TilePlane, tile: WarpTile) -> None:
        self.b, self.w, self.x, self.tile = b, w, x, tile
        self._own = tile.first_n + b.lane // 4
        self._amax = {row: b.var(f32, 0) for row in range(0, tile.n, 8)}
        # A low tile ends so soon that it must not wait for these, and has the registers to hold them.
        is_low = isinstance(x, NarrowedRows) and x.parts == 1 and tile.m <= 16
        self._x_scales = self._row_scales() if is_low else None

    def _row_scales(self) -> ColumnValues:
        assert isinstance(self.x, NarrowedRows | NarrowedTiles)
        return self.x.row_scales(self.tile.work, self.tile.first_m, self.tile.m)

    def take(self, stage: Index, k_tile: Value, peeked: Fragments | None = None) -> None:
        """The whole k-tile goes into registers, so its stage is free at once."""
        read = {row: self.w.read(self.tile.work, k_tile, stage, self._own + row) for row in self._amax}
        self._ratios, self._pairs = RowValues(), {}
        for row, amax in self._amax.items():
            so_far = RowScaling(self.w.format, amax)
            amax.set(maximum(amax, max_scale(read[row])))
            scaling = RowScaling(self.w.format, amax)
            self._ratios[row] = scaling.ratio_to(so_far)
            self._pairs[row] = chain(*map(scaling.decode, read[row]))

    def rescale(self, acc: RegisterTile) -> None:
        overall = tree_reduce(list(self._ratios.values()), operator.mul)
        changes = self.b.asm("vote.sync.any.pred", overall != 1, WHOLE_WARP, returns=pred)
        with self.b.when(changes, "same_scale"):
            acc.update(operator.mul, self._ratios)

    def decode(self, k: int) -> Fragments:
        return Fragments.of(self.tile.n, lambda row, _: next(self._pairs[row]))

    def finish(self, acc: RegisterTile, x_scales: ColumnValues | None) -> RegisterTile:
        x_scales = x_scales or self._x_scales or self._row_scales()
        scalings = {row: RowScaling(self.w.format, amax) for row, amax in self._amax.items()}

        def unscaled(row: int, first: int) -> list[Value]:
            return [scalings[row].unscale(acc[row, i], x_scales[i]) for i in (first, first + 1)]

        return RegisterTile.of(self.tile.n, self.tile.m, unscaled)
