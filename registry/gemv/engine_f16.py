"""Engines for many rows of x: 16-bit floats on the matrix instructions, eight rows of x to each."""

from collections.abc import Sequence
from itertools import chain, cycle

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.vectors import load_words, narrow, store_words
from ptxgen.dtypes import DType, f16, f32, u8
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.fetch import fetch_words
from ptxgen.formats.halves import RowScaling, peak_scale, powers_of_two
from ptxgen.ptx import Index, Pointer, Value, Var, minimum
from ptxgen.registry.gemv.chunks import Chunks, Slice, team_size
from ptxgen.registry.gemv.engine import (
    CELL_COLUMNS,
    PIECE_COLUMNS,
    Engine,
    Piece,
    Release,
    Window,
    cell_of,
    largest_magnitude,
)
from ptxgen.registry.gemv.parameters import Gemv

_CELL_BYTES = 2 * CELL_COLUMNS


class DirectEngine(Engine):
    """f16 or bf16 weights and x, used as given."""

    keeps_x_whole = True

    def declare(self) -> None:
        b, p, window = self.b, self.p, self.window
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
            self.keep(place, narrow(values, self.operands))

    def keep(self, place: Pointer, words: list[Value], where: Value | None = None) -> None:
        store_words(place, words, where)
        if self.partner:
            self.partner.send(place, words, where)

    def zeros(self) -> list[Var]:
        return [total for _ in self.eights for total in self.atom.zeros(self.b)]

    def accumulate(
        self, sums: list[Var], chunks: Chunks, slices: list[Slice], first: Index, release: Release
    ) -> None:
        for blocks, _, column in slices:
            upper, lower = (fetch_words(block, CELL_COLUMNS // 2) for block in blocks)
            self.multiply_cell(sums, upper, lower, column, first)
        release()

    def multiply_cell(
        self, sums: list[Var], upper: list[Value], lower: list[Value], column: Value, first: Index
    ) -> None:
        """A lane's columns stand in for its places along k, in the weights and in x alike."""
        own, chunk = cell_of(column, self.b.value(first))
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

    def declare(self) -> None:
        super().declare()
        self.run_columns = self.run_pieces * PIECE_COLUMNS
        self.x_scales = self.b.shared("x_scales", f32, (self.window.columns // self.run_columns, self.p.m))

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
        up, down = powers_of_two(largest_magnitude([x for piece in pieces for x in piece.values], lanes=32))
        super().store(token, [Piece(column, [x * up for x in values]) for column, values, _ in pieces])
        self.keep(self.x_scales[pieces[0].column // self.run_columns, token], [down], self.b.lane == 0)

    def accumulate(
        self, sums: list[Var], chunks: Chunks, slices: list[Slice], first: Index, release: Release
    ) -> None:
        format = chunks.format
        assert isinstance(format, QuantizedFormat)
        rows = [[format.read_groups(each.blocks[half], each.part) for each in slices] for half in range(2)]
        release()
        scalings = [RowScaling(format, peak_scale(list(chain(*row)))) for row in rows]
        chains = [self.zeros() for _ in range(2 * len(self.eights))]
        turns = cycle(chains)  # so that no instruction waits for the sums of the one before
        for each, *groups in zip(slices, *rows, strict=True):
            for pair in zip(*groups, strict=True):
                upper, lower = (list(scalings[i].decode(pair[i])) for i in range(2))
                for i in range(0, len(upper), 8):
                    column = each.column + pair[0].column + 2 * i
                    self.multiply_cell(next(turns), upper[i : i + 8], lower[i : i + 8], column, first)
        x_scales = self.x_scales[(slices[0].column + first) // self.run_columns]
        for i, (total, *parts) in enumerate(zip(sums, *chains, strict=True)):
            x_scale = x_scales[self.token(self.atom.sum_place(self.b.lane, i)[1])].load()
            total.set(scalings[i // 2 % 2].unscale(tree_reduce(parts), x_scale, total))
