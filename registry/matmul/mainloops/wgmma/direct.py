"""Multiplying a tile whose operands `wgmma` both reads from shared memory."""

import math
import operator
from collections.abc import Callable
from itertools import product

from ptxgen.blocks import wgmma
from ptxgen.blocks.register_tile import ColumnValues, RegisterTile, RowValues
from ptxgen.dtypes import f32, u32
from ptxgen.ptx import Value, minimum
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.mainloops.tiled import in_runs, multiply_add
from ptxgen.registry.matmul.mainloops.wgmma.product import TileProduct
from ptxgen.registry.matmul.operands.packed import PackedRows
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.scheduler import Work
from ptxgen.registry.matmul.stages import TablePlane, Tiles


class _GroupScales:
    """The group scales of a lane's rows of x, loaded a k-tile ahead. TMA is slow on such short rows."""

    def __init__(
        self, p: Matmul, inputs: Inputs, work: Work, own: Value, rows: list[int], tile_k: int
    ) -> None:
        self._end, self._rows, self._each = work.end_k_tile, {}, p.x.group // tile_k
        if p.x.group and p.x.scales:
            table = inputs.x_of(p.x.scales.name, work.matrix)
            found = {row: inputs.rows.source(table, work.row + own + row, work.row_end) for row in rows}
            self._rows = {row: (table[index], exists) for row, (index, exists) in found.items()}
        b = inputs.rows.b
        self._next = {row: b.var(f32, scale) for row, scale in self._load(b.value(work.first_k_tile)).items()}

    def _load(self, k_tile: Value) -> dict[int, Value]:
        return {
            row: at[k_tile // self._each].load(ok & (k_tile < self._end))
            for row, (at, ok) in self._rows.items()
        }

    def take(self, k_tile: Value) -> dict[int, Value]:
        scales = {row: variable.copy() for row, variable in self._next.items()}
        for row, scale in self._load(k_tile + 1).items():
            self._next[row].set(scale)
        return scales


class DirectProduct(TileProduct):
    def multiply(self, work: Work) -> RegisterTile:
        if self.p.promotes_with(self.config):
            return self._scale_direct(work, self._multiply_slabs(work))
        if self.p.w.is_direct:
            return in_runs(self.b, self.p, self.config, work, self.shape, self._multiply_direct)
        return self._scale_direct(work, self._multiply_direct(work))

    def _multiply_direct(self, work: Work) -> RegisterTile:
        """Both operands are read from shared memory. One k-tile's MMAs stay in flight behind the next."""
        b, c, atom, slot = self.b, self.config, self.wgmma_atom(self.shape[1]), self.slot
        descriptors, acc = self._descriptors(), RegisterTile.unset(b, atom.sums, *self.shape)

        def start_k_tile(is_first: bool) -> None:
            rows, columns = (descriptor.stage(slot.stage) for descriptor in descriptors)
            self.wait_full()
            wgmma.fence(b)
            for k in range(0, c.tile_k, atom.k):
                acc.wgmma(atom, rows.at(0, k), columns.at(0, k), accumulate=k > 0 or not is_first)
            wgmma.commit(b)

        start_k_tile(is_first=True)
        in_use = b.var(u32, slot.stage)
        slot.advance()
        for _ in b.range(work.first_k_tile + 1, work.end_k_tile, name="multiply"):
            start_k_tile(is_first=False)
            wgmma.wait(b, pending=1)
            self.release(self.ring, in_use)
            in_use.set(slot.stage)
            slot.advance()
        wgmma.wait(b)
        self.release(self.ring, in_use)
        return acc

    def _descriptors(self) -> tuple[wgmma.Descriptor, wgmma.Descriptor]:
        x, w = self.stages.x, self.stages.w[0]
        assert isinstance(x, Tiles) and isinstance(w, Tiles)
        left, right = (w, x) if self.config.swap else (x, w)
        return left.descriptor(self.first), right.descriptor()

    def _multiply_slabs(self, work: Work) -> RegisterTile:
        """Multiply FP8, and promote after each k-tile. One slab of the tile at a time saves registers."""
        b, c, slot, stages, (tops, width) = self.b, self.config, self.slot, self.stages, self.shape
        room = 2 * max(192 - c.accumulators, 8)
        columns = max(n for n in range(8, min(width, room) + 1, 8) if width % n == 0)
        atom = self.wgmma_atom(columns)
        descriptors, promoted = self._descriptors(), RegisterTile.zeros(b, f32, tops, width)
        acc, slabs = RegisterTile.zeros(b, f32, 16, columns), list(product(tops, range(0, width, columns)))
        x_scales = _GroupScales(self.p, stages.inputs, work, self._own_row(), promoted.rows, c.tile_k)
        alike = math.gcd(self.p.w.uniform_rows, width) if isinstance(self.p.w, PackedRows) else width
        for k_tile in work.k_tiles(b, "multiply"):
            self.wait_full()
            x, w = (descriptor.stage(slot.stage) for descriptor in descriptors)
            never = self.never(work, k_tile) if len(slabs) > 1 else False
            for top, left in slabs:
                wgmma.fence(b)
                for k in range(0, c.tile_k, atom.k):
                    acc.wgmma(atom, x.at(top, k), w.at(left, k), accumulate=k > 0 or never)
                wgmma.commit(b)
                if (top, left) == slabs[0]:
                    if w_scales := self._w_scales(k_tile, range(0, width, alike)):
                        self.finish_reads()
                    # The fence waits for any load before it, so the next scales are loaded only now.
                    scales = x_scales.take(k_tile)
                wgmma.wait(b)
                if (top, left) == slabs[-1]:
                    self.release(self.ring, slot.stage)
                for (row, column), pair in acc.blocks.items():
                    factor = w_scales.get((left + column) // alike * alike)
                    factor = multiply_add(scales[top + row], factor, None) if scales else factor
                    for value, variable in zip(pair, promoted.blocks[top + row, left + column], strict=True):
                        b.move(variable, multiply_add(value, factor, variable))
            slot.advance()
        return promoted

    def _own_row(self) -> Value:
        """This lane's first row of `wgmma`'s `a`."""
        return self.b.thread.x // 32 % 4 * 16 + self.b.lane // 4 + self.first

    def _w_scales(self, k_tile: Value, rows: range) -> dict[int, Value]:
        w, (_, *tables) = self.p.w, self.stages.w
        if not tables:
            return {}
        assert isinstance(w, PackedRows) and isinstance(tables[0], TablePlane)
        entries = tables[0].entries(self.slot.stage, k_tile, 0, self.b.value(0), rows)
        return {row: w.tables["scales"].load(entry) for row, entry in entries.items()}

    def _scale_direct(self, work: Work, acc: RegisterTile) -> RegisterTile:
        return scaled_at_the_end(self.p, self.stages.inputs, work, self._own_row, acc)


def scaled_at_the_end(
    p: Matmul, inputs: Inputs, work: Work, own_row: Callable[[], Value], acc: RegisterTile
) -> RegisterTile:
    """Apply the scales that are constant along k. The weights' rows are the accumulators' columns here."""
    b, w = inputs.rows.b, p.w
    if w.is_direct:
        return acc
    assert isinstance(w, PackedRows) and p.x.scales
    buffers, rows = inputs.w_of(work.matrix), RowValues()
    if p.x.group and w.group and "tensor_scale" not in buffers:
        return acc
    common = b.value(w.final_scale(buffers, on_tensor_cores=True), f32)
    own = own_row() + work.row
    for row in acc.rows:
        table = inputs.x_of(p.x.scales.name, work.matrix)
        index, exists = inputs.rows.source(table, own + row, work.row_end)
        rows[row] = common if p.x.group else table[index].load(exists) * common
    if "scales" in w.tables and not w.group:
        own = work.column + b.lane % 4 * 2
        entries = {column: buffers["scales"] + minimum(own + column, w.n - 1) for column in acc.columns}
        scales = ColumnValues({c: w.tables["scales"].load(entry) for c, entry in entries.items()})
        acc = acc.map(operator.mul, scales)
    return acc.map(operator.mul, rows)
