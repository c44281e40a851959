"""Engines for many rows of x: 16-bit floats on the matrix instructions, eight rows of x to each."""

from collections.abc import Sequence

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.vectors import load_words, narrow, store_words
from ptxgen.dtypes import DType, f16, f16x2, f32, s32, u8, u32
from ptxgen.formats import Group, QuantizedFormat, WeightFormat
from ptxgen.formats.fetch import fetch_words
from ptxgen.ptx import Builder, Index, Pointer, Value, Var, fma, maximum, minimum, permute_bytes, reciprocal
from ptxgen.registry.gemv.chunks import Slice, team_size
from ptxgen.registry.gemv.engine import (
    CELL_COLUMNS,
    PIECE_COLUMNS,
    Engine,
    Piece,
    Window,
    cell_of,
    largest_magnitude,
)
from ptxgen.registry.gemv.parameters import Gemv

_CELL_BYTES = 2 * CELL_COLUMNS
_TOP_EXPONENT = 14
"""Values are scaled by a power of two that gives the largest this exponent, one short of the f16's last."""
_CODE_UNIT = 2.0**-24
"""A code in the low byte of an f16 is a subnormal: the code times this."""


class DirectEngine(Engine):
    """f16 or bf16 weights and x, used as given."""

    keeps_x_whole = True

    def __init__(self, b: Builder, p: Gemv, window: Window, warp: Value) -> None:
        super().__init__(b, p, window, warp)
        self.x = b.shared("x", u8, (p.m, self._row_bytes(window)))
        self.atom = largest_warp_atom(b.target, self.operands)
        self.eights = range(0, p.m, 8)

    @property
    def operands(self) -> DType:
        return self.p.dtype

    @classmethod
    def shared_bytes(cls, p: Gemv, window: Window) -> int:
        return p.m * cls._row_bytes(window)

    @staticmethod
    def _row_bytes(window: Window) -> int:
        """Half a cell more puts neighbouring rows in different banks."""
        return 2 * window.columns + _CELL_BYTES // 2

    def store(self, token: Index, pieces: Sequence[Piece]) -> None:
        for column, values, _ in pieces:
            place = self.x[token, cell_of(column)[0] * _CELL_BYTES + column % CELL_COLUMNS * 2]
            store_words(place, narrow(values, self.operands))

    def zeros(self) -> list[Var]:
        return [total for _ in self.eights for total in self.atom.zeros(self.b)]

    def accumulate(self, sums: list[Var], format: WeightFormat, slices: list[Slice], first: Value) -> None:
        for blocks, _, column in slices:
            upper, lower = (fetch_words(block, CELL_COLUMNS // 2) for block in blocks)
            self.multiply_cell(sums, upper, lower, column, first)

    def multiply_cell(
        self, sums: list[Var], upper: list[Value], lower: list[Value], column: Value, first: Value
    ) -> None:
        """A lane's columns stand in for its places along k, in the weights and in x alike."""
        own, chunk = cell_of(column, first)
        each = self.atom.b_registers
        for eight in self.eights:
            x = load_words(self.x[self.token(eight + self.row), own * _CELL_BYTES] + chunk * _CELL_BYTES, 8)
            for i in range(0, len(x), each):
                weights = [half[j] for j in range(i, i + each) for half in (upper, lower)]
                self.atom.accumulate(sums[eight // 2 : eight // 2 + 4], weights, x[i : i + each])

    def token(self, wanted: Value) -> Value:
        """Columns of the instruction beyond m repeat the last row of x, and are dropped at the end."""
        return minimum(wanted, self.p.m - 1) if self.p.m % 8 else wanted

    def publish(self, sums: list[Var], totals: Pointer) -> None:
        for i, total in enumerate(sums):
            row, token = self.atom.sum_place(self.b.lane, i)
            totals[token, row].store(total, where=token < self.p.m if self.p.m % 8 else None)


class HalfEngine(DirectEngine):
    """Quantised weights, decoded to f16 once for all the rows of x.

    Neither side can overflow or vanish. x is scaled by a power of two for each run that a team of warps
    shares, the weights by one for each row of a warp's stage, and the stage's f32 sums are scaled back.
    """

    def __init__(self, b: Builder, p: Gemv, window: Window, warp: Value) -> None:
        super().__init__(b, p, window, warp)
        self.run_columns = self.run_pieces * PIECE_COLUMNS
        self.x_scales = b.shared("x_scales", f32, (window.columns // self.run_columns, p.m))

    @property
    def operands(self) -> DType:
        return f16

    @property
    def run_pieces(self) -> int:
        return team_size(self.window.warps)

    @classmethod
    def shared_bytes(cls, p: Gemv, window: Window) -> int:
        return super().shared_bytes(p, window) + 4 * p.m * window.columns // PIECE_COLUMNS

    def store(self, token: Index, pieces: Sequence[Piece]) -> None:
        up, down = _powers_of_two(largest_magnitude([x for piece in pieces for x in piece.values], lanes=32))
        super().store(token, [Piece(column, [x * up for x in values]) for column, values, _ in pieces])
        self.x_scales[pieces[0].column // self.run_columns, token].store(down, where=self.b.lane == 0)

    def accumulate(self, sums: list[Var], format: WeightFormat, slices: list[Slice], first: Value) -> None:
        assert isinstance(format, QuantizedFormat)
        rows = [[format.read_groups(each.blocks[half], each.part) for each in slices] for half in range(2)]
        powers = [_powers_of_two(_peak([group for groups in row for group in groups])) for row in rows]
        stage_sums = self.zeros()
        for each, *groups in zip(slices, *rows, strict=True):
            for pair in zip(*groups, strict=True):
                upper, lower = (_decode(g, format.zero, up) for g, (up, _) in zip(pair, powers, strict=True))
                for i in range(0, len(upper), 8):
                    column = each.column + pair[0].column + 2 * i
                    self.multiply_cell(stage_sums, upper[i : i + 8], lower[i : i + 8], column, first)
        x_scales = self.x_scales[(first + slices[0].column) // self.run_columns]
        for i, (total, part) in enumerate(zip(sums, stage_sums, strict=True)):
            x_scale = x_scales[self.token(self.atom.sum_place(self.b.lane, i)[1])].load()
            total.set(fma(part * (powers[i // 2 % 2][1] * (1 / _CODE_UNIT)), x_scale, total))


def _peak(groups: list[Group]) -> Value:
    """The largest scale among the four lanes of a row. An offset counts as a scale of the largest code."""
    sizes = [abs(group.scale) for group in groups]
    sizes += [abs(group.offset) * (1 / 256) for group in groups if group.offset is not None]
    return warp_reduce(tree_reduce(sizes, maximum), maximum, lanes=4)


def _powers_of_two(largest: Value) -> tuple[Value, Value]:
    """The one that gives `largest` the top exponent, and its inverse."""
    exponent = maximum(largest.view(u32) & 0x7F800000, _TOP_EXPONENT + 1 << 23)
    return ((254 + _TOP_EXPONENT << 23) - exponent).view(f32), (exponent - (_TOP_EXPONENT << 23)).view(f32)


def _decode(group: Group, zero: int, up: Value) -> list[Value]:
    """The weights times `up` times `_CODE_UNIT`, in pairs."""

    def both(value: Value) -> Value:
        return narrow([value, value], f16)[0].view(f16x2)

    pairs = [
        permute_bytes(word, 0, select).view(f16x2) for word in group.codes for select in (0x4140, 0x4342)
    ]
    scale = both(group.scale * up)
    if group.offset is None:
        offset = scale * (-zero * _CODE_UNIT)  # exact, as zero points are powers of two
        return [fma(pair, scale, offset) for pair in pairs]
    # Rounding a whole offset to f16 would swamp the weights near zero, which outliers of x then magnify.
    # So the code nearest to zero is subtracted first, exactly, and only the rest of the offset is rounded.
    steps = minimum(maximum(-group.offset * reciprocal(group.scale), -zero), 255 - zero).to(s32)
    rest = both(fma(steps.to(f32), group.scale, group.offset) * (up * _CODE_UNIT))
    centre = ((steps + zero) * 0x00010001).view(f16x2)
    return [fma(pair - centre, scale, rest) for pair in pairs]
