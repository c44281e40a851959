"""The main loop on `mma.sync`, for every target and every layer, on the dense GEMM's pipeline.

The matrix instructions see the weights without their scales, so nothing is rounded on the way in. At the end
of each group their sums are *folded* into f32 totals: `total += (sum - zero * sum of x) * scales`. The sum of
x comes from one more matrix instruction, with a column of ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ptxgen.blocks.mma import Atom, largest_warp_atom
from ptxgen.blocks.vectors import widen
from ptxgen.dtypes import f16, f32
from ptxgen.ptx import Builder, Index, Value, Var, fma
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.multistage import DenseSource, Fragments, multiply_slice, run_steps
from ptxgen.registry.gemm.operands import Operand
from ptxgen.registry.gemm.output import Output, Sums
from ptxgen.registry.gemm.partials import Partials
from ptxgen.registry.gemm.scheduler import Schedule, Work
from ptxgen.registry.mixed.codes import Codes
from ptxgen.registry.mixed.inputs import Inputs
from ptxgen.registry.mixed.problem import MixedGemm
from ptxgen.registry.mixed.tables import ColumnTable, RowTable, Table
from ptxgen.targets import Target

Blocks = dict[tuple[int, int], list[Var]]


def atom_for(p: MixedGemm, target: Target) -> Atom:
    sums = f16 if p.computation.f16_sums else None
    return largest_warp_atom(target, p.layer.x.operand, Codes(p.layer).operand.operand, sums)


class _Side(DenseSource):
    """An operand whose elements may be narrower than its buffer's, and the tables that come with it."""

    def __init__(self, b: Builder, c: GemmConfig, operand: Operand, bits: int, fields: int = 1) -> None:
        """Each of its slices serves `fields` slices of the product."""
        buffer, self._fields = operand.buffer, fields
        depth = buffer.shape[-1]
        assert isinstance(depth, int)
        super().__init__(b, replace(c, tile_k=c.tile_k * bits // buffer.dtype.bits), operand, depth)
        self.tables: Sequence[Table] = ()

    def begin(self, work: Work, first: Value) -> None:
        super().begin(work, first)
        for table in self.tables:
            table.begin(work, first)

    def copy_next(self, stage: Index) -> None:
        super().copy_next(stage)
        for table in self.tables:
            table.copy_next()

    def fragments(self, stage: Index, index: int) -> Fragments:
        return {} if index % self._fields else super().fragments(stage, index // self._fields)


class Multistage:
    """Make it after the launch, and `emit` it."""

    def __init__(self, b: Builder, p: MixedGemm, c: GemmConfig, inputs: Inputs) -> None:
        layer = p.layer
        self.b, self.p, self.config, self.inputs = b, p, c, inputs
        self.atom, self.codes = atom_for(p, b.target), Codes(layer)
        self.x = _Side(b, c, inputs.x, layer.x.bits)
        self.w = _Side(b, c, inputs.w, layer.w.bits, self.codes.fields)
        self._x_scales = inputs.x_scales and RowTable(b, c, inputs.x_scales, layer.x_group)
        self._scales = inputs.scales and ColumnTable(b, c, inputs.scales, layer.group, layer.scales)
        self._zeros = inputs.zeros and ColumnTable(b, c, inputs.zeros, layer.group, layer.zeros)
        self.x.tables = [table for table in (self._x_scales,) if table]
        self.w.tables = [table for table in (self._scales, self._zeros) if table]
        self._sums_x = layer.shifts_weights

    def emit(self, schedule: Schedule, output: Output) -> None:
        b, c, partials = self.b, self.config, Partials(self.b, schedule)
        output.stage_in(self.x.tiles.start, c.stages * self.x.tiles.nbytes)
        warp, warps_down = b.thread.x // 32, c.tile_m // c.part_m
        down, across = warp % warps_down * c.part_m, warp // warps_down * c.part_n
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        schedule.start()
        for work in schedule.works():
            blocks = self._multiply_tile(work, down, across)
            with partials.joined(work, warp, [total for block in blocks.values() for total in block]):
                output.write(work, warp, Sums(work.row + down, work.column + across, blocks))
            if c.scheduler == "stream_k":
                b.barrier()

    def _multiply_tile(self, work: Work, down: Value, across: Value) -> Blocks:
        """The totals of the warp whose part starts `down` and `across` from the tile's corner."""
        b, c, layer = self.b, self.config, self.p.layer
        self.x.begin(work, down)
        self.w.begin(work, across)
        self._totals = {offset: [b.var(f32, 0), b.var(f32, 0)] for offset in self._offsets(c.part_n)}
        if not self.p.folds_each_step:
            self._clear()
        steps = work.end_step - work.first_step
        run_steps(b, c, c.tile_k // layer.slice, self.x, self.w, steps, self._multiply)
        b.comment("Apply the scales that are the same all along k")
        if not self.p.folds_each_step:
            self._fold(0)
        common = self.inputs.common_scale(b, work.matrix, self.codes.unit)
        rows = self._x_scales.read(0) if self._x_scales and not layer.x_group else {}
        factors = {row: scale * common for row, scale in rows.items()}
        for (row, _), pair in self._totals.items():
            for total in pair:
                total *= factors.get(row, common)
        return self._totals

    def _offsets(self, columns: int) -> list[tuple[int, int]]:
        tops, lefts = range(0, self.config.part_m, 16), range(0, columns, 8)
        return [(top + down, left) for top in tops for left in lefts for down in (0, 8)]

    def _clear(self) -> None:
        """The sums of x lie to the right of the others."""
        kind, offsets = self.atom.sum_register_type, self._offsets(self.config.part_n + 8 * self._sums_x)
        self._sums = {offset: [self.b.var(kind, 0) for _ in range(2 // kind.lanes)] for offset in offsets}

    def _multiply(self, index: int, x: Fragments, words: Fragments) -> None:
        c, fields, folds = self.config, self.codes.fields, self.p.folds_each_step
        k, end = index * self.p.layer.slice, (index + 1) * self.p.layer.slice
        if words:
            self._words = words
        if folds and k % self.p.span(c.tile_k) == 0:
            self._clear()
        weights = {}
        for chunk in (0, 1):
            word, field = divmod(2 * (index % fields) + chunk, fields)
            for left in range(0, c.part_n, 8):
                weights[left, chunk] = self.codes.decode(self._words[left, word], field)
            if self._sums_x:
                weights[c.part_n, chunk] = self.b.value(self.codes.ones)
        multiply_slice(self.atom, self._sums, x, weights)
        if folds and end % self.p.span(c.tile_k) == 0:
            self.b.comment("Scale the sums into the totals")
            self._fold(k)
        if end == c.tile_k:
            for table in (*self.x.tables, *self.w.tables):
                table.end_step()

    def _fold(self, k: int) -> None:
        """`k` is within the step."""
        scales = self._scales.read(k) if self._scales else {}
        rows = self._x_scales.read(k) if self._x_scales and self.p.layer.x_group else {}
        shifts = self._shifts(k)
        x_sums = {
            down: self._floats(down, left)[0] for down, left in self._sums if left == self.config.part_n
        }
        for (down, left), totals in self._totals.items():
            for i, (total, value) in enumerate(zip(totals, self._floats(down, left), strict=True)):
                shifted = fma(x_sums[down], shifts[left][i], value) if x_sums else value
                scaled = shifted * rows[down] if rows else shifted
                total.set(fma(scaled, scales[left][i], total) if scales else scaled + total)

    def _shifts(self, k: int) -> Mapping[int, Sequence[Value | float]]:
        """What must be added to each decoded weight."""
        base = -float(self.codes.excess)
        if not self._zeros:
            return dict.fromkeys(range(0, self.config.part_n, 8), (base, base))
        return {
            left: [base - zero if base else -zero for zero in pair]
            for left, pair in self._zeros.read(k).items()
        }

    def _floats(self, down: int, left: int) -> list[Value]:
        sums = self._sums[down, left]
        return widen(sums[0], f16) if self.atom.sums == f16 else [value.to(f32) for value in sums]
