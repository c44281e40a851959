"""The main loop for sm_90a, inside the dense GEMM's warp-specialised frame.

The weights are `wgmma`'s register operand, so the sums come out transposed: a thread has two rows of weights,
and needs only their scales. Sums are folded as in `multistage.py`, while the other warpgroup multiplies.
Zero points are integers here, and come off as the weights are decoded.
"""

from collections.abc import Callable, Sequence

from ptxgen.blocks import tma, wgmma
from ptxgen.blocks.mma import find_atom
from ptxgen.blocks.pipeline import Slot
from ptxgen.blocks.tiles import load_matrices
from ptxgen.dtypes import f32
from ptxgen.ptx import Builder, Index, Pointer, Value, Var, fma, minimum
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.hopper import TmaOperand
from ptxgen.registry.gemm.scheduler import Schedule, Work
from ptxgen.registry.mixed.codes import Codes, load_scales
from ptxgen.registry.mixed.inputs import Inputs
from ptxgen.registry.mixed.problem import MixedGemm

X_GROUPS = 4
"""How many scales of a row of x travel together: TMA moves no less than 16 bytes."""
BOX_ALIGNMENT = 128
_SLICES_TOGETHER = 4
"""Decoded while those before are multiplied."""


class _Boxes:
    """A ring of unswizzled boxes of a table."""

    def __init__(self, b: Builder, buffer: Pointer, rows: int, columns: int, stages: int) -> None:
        self.b, self.buffer, self.nbytes = b, buffer, rows * columns * buffer.dtype.bytes
        pitch = (self.nbytes + -self.nbytes % BOX_ALIGNMENT) // buffer.dtype.bytes
        self.memory = b.shared(buffer.name, buffer.dtype, (stages, pitch), BOX_ALIGNMENT)
        strides = [stride * buffer.dtype.bytes for stride in buffer.strides[-2::-1]]
        box = [columns, rows, *[1] * (len(buffer.shape) - 2)]
        self.map = tma.TensorMap(
            b, b.tensor_map(f"{buffer.name}_map", buffer, buffer.shape[::-1], strides, box, 0), rows
        )

    def load(self, work: Work, row: Index, column: Index, slot: Slot) -> None:
        corner = [self.b.value(index) for index in (column, row, work.matrix)[: len(self.buffer.shape)]]
        opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        self.b.asm(opcode, self.memory[slot.stage], (self.map.address, corner), slot.full.pointer)


class _Columns:
    """The scales or zero points of a thread's two rows of weights."""

    def __init__(self, b: Builder, c: GemmConfig, buffer: Pointer, group: int, stored_as: str) -> None:
        self.buffer, self.group, self.stored_as, self.tile_n = buffer, group, stored_as, c.tile_n
        self.boxes = _Boxes(b, buffer, max(c.tile_k // group, 1), c.tile_n, c.stages) if group else None

    def begin(self, work: Work, column: Value) -> None:
        self._column = column
        if not self.boxes:
            matrix = self.buffer[work.matrix] if len(self.buffer.shape) == 3 else self.buffer
            own = [minimum(work.column + column + down, matrix.shape[1] - 1) for down in (0, 8)]
            self._constant = [load_scales(matrix + index, 1, self.stored_as)[0] for index in own]

    def read(self, stage: Index, k: int) -> list[Value]:
        if not self.boxes:
            return self._constant
        own = self.boxes.memory[stage] + self._column + k // self.group * self.tile_n
        return [load_scales(own + down, 1, self.stored_as)[0] for down in (0, 8)]


class MixedLoop:
    def __init__(self, b: Builder, p: MixedGemm, schedule: Schedule, inputs: Inputs) -> None:
        c, layer = schedule.config, p.layer
        self.b, self.p, self.config, self.inputs, self.codes = b, p, c, inputs, Codes(layer)
        self.atom = find_atom(f"m64n{c.tile_m}k{layer.slice}", self.codes.operand.operand, layer.x.operand)
        self.x = TmaOperand(b, schedule, inputs.x)
        self.w = inputs.w.declare_tiles(b, c.tile_n, c.tile_k * layer.w.bits // 8, c.stages)
        self.w_map = tma.TensorMap.declare(b, "w_map", inputs.w.buffer, self.w)
        self.scales = inputs.scales and _Columns(b, c, inputs.scales, layer.group, layer.scales)
        self.zeros = inputs.zeros and _Columns(b, c, inputs.zeros, layer.group, layer.zeros)
        self.tables = [table for table in (self.scales, self.zeros) if table]
        self.x_scales = None
        if inputs.x_scales and layer.x_group:
            self.x_scales = _Boxes(b, inputs.x_scales.buffer, c.tile_m, X_GROUPS, c.stages)
        self.boxes = [boxes for boxes in (self.x_scales, *(table.boxes for table in self.tables)) if boxes]

    def prefetch(self) -> None:
        for tensor_map in (self.x.map, self.w_map, *(boxes.map for boxes in self.boxes)):
            tensor_map.prefetch()

    def load(self, work: Work, step: Value, slot: Slot) -> None:
        k = step * self.config.tile_k
        slot.full.arrive_expecting(
            self.x.tiles.nbytes + self.w.nbytes + sum(box.nbytes for box in self.boxes)
        )
        corner = self.inputs.w.corner(work, work.column, step * self.w.columns)
        self.w_map.load(self.w.stage(slot.stage), corner, slot.full)
        self.x.load(work, step, slot)
        for table in self.tables:
            if table.boxes:
                table.boxes.load(work, k // table.group, work.column, slot)
        if self.x_scales:
            self.x_scales.load(work, work.row, k // (self.p.layer.x_group * X_GROUPS) * X_GROUPS, slot)

    def multiply(
        self, work: Work, slot: Slot, first_row: Index, release: Callable[[Value], None]
    ) -> list[list[Value]]:
        b, c, folds = self.b, self.config, self.p.folds_each_step
        strip, span = b.thread.x // 32 % 4 * 16 + first_row, self.p.span(c.tile_k)
        for table in self.tables:
            table.begin(work, strip + b.lane // 4)
        place, x = self.w.matrix_place(b.lane, "down", strip), self.x.descriptor()
        sums, totals = self.atom.zeros(b), [b.var(f32, 0) for _ in range(self.atom.sum_registers)]
        for step in b.range(work.first_step, work.end_step, name="multiply"):
            slot.wait_full()
            tile = self.w.stage(slot.stage)
            words = [
                word for byte in range(0, tile.columns, 32) for word in load_matrices(tile.at(place, 0, byte))
            ]
            for k in range(0, c.tile_k, span):
                self._sum_span(sums, words, x.stage(slot.stage), slot.stage, range(k, k + span, self.atom.k))
                if folds:
                    b.comment("Scale the sums into the totals")
                    self._fold(totals, sums, slot.stage, k, self._x_group_scales(slot.stage, step, k))
            tma.finish_reads(b)
            b.sync_warp()
            release(slot.stage)
            slot.advance()
        b.comment("Apply the scales that are the same all along k")
        if not folds:
            self._fold(totals, sums, 0, 0, [])
        common, rows = self.inputs.common_scale(b, work.matrix, self.codes.unit), self._x_row_scales(work)
        factors = [scale * common for scale in rows]
        return [[total * (factors[i // 4 * 2 + i % 2] if rows else common) for i, total in enumerate(totals)]]

    def _sum_span(
        self, sums: Sequence[Var], words: list[Value], x: wgmma.Descriptor, stage: Index, ks: range
    ) -> None:
        zeros = self.zeros.read(stage, ks.start) if self.zeros else (None, None)
        addends = [self.codes.addend(zero) for zero in zeros]
        for first in range(0, len(ks), _SLICES_TOGETHER):
            together = ks[first : first + _SLICES_TOGETHER]
            fragments = {k: self.codes.fragment(words, k // self.atom.k, addends) for k in together}
            wgmma.fence(self.b)
            for k, weights in fragments.items():
                adds = k > ks.start or not self.p.folds_each_step
                wgmma.multiply(self.atom, sums, weights, x.at(0, k), accumulate=adds)
            wgmma.commit(self.b)
        wgmma.wait(self.b)

    def _fold(
        self, totals: Sequence[Var], sums: Sequence[Value], stage: Index, k: int, rows: Sequence[Value]
    ) -> None:
        scales = self.scales.read(stage, k) if self.scales else None
        for i, (total, value) in enumerate(zip(totals, sums, strict=True)):
            scaled = value.to(f32) * rows[i // 4 * 2 + i % 2] if rows else value.to(f32)
            total.set(fma(scaled, scales[i // 2 % 2], total) if scales else scaled + total)

    @property
    def _rows(self) -> list[int]:
        """This lane's rows of x, counted from its first."""
        return [down + i for down in range(0, self.config.tile_m, 8) for i in (0, 1)]

    def _x_group_scales(self, stage: Index, step: Value, k: int) -> list[Value]:
        if not self.x_scales:
            return []
        group = (step * self.config.tile_k + k) // self.p.layer.x_group % X_GROUPS
        own = self.x_scales.memory[stage] + (self.b.lane % 4 * (2 * X_GROUPS) + group)
        return [(own + row * X_GROUPS).load() for row in self._rows]

    def _x_row_scales(self, work: Work) -> list[Value]:
        if self.x_scales or not self.inputs.x_scales:
            return []
        first = work.row + self.b.lane % 4 * 2
        own = self.inputs.x_scales.matrix(work)[first]
        return [(own + row).load(first + row < work.row_end) for row in self._rows]
