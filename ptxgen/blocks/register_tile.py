"""Matrices that a warp holds in registers: MMA operands and accumulators, addressed by row and column.

    acc = RegisterTile.zeros(b, f32, rows=16, columns=64)
    acc.mma(atom, a, b)                             # a and b are `Fragments`
    row_max = acc.row_reduce(maximum)               # `RowValues`
    p = acc.map(lambda x, m: exp2(x - m), row_max).to_operand(f16, k=0)

Both kinds of tile are made of blocks of 8 rows. Lane l holds a part of row `l // 4` of each block, so rows
and columns here count from the lane's own first one. The layout is the same for `mma.sync` and for `wgmma`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ptxgen.blocks import wgmma
from ptxgen.blocks.mma import Atom
from ptxgen.blocks.reduce import Combine, tree_reduce, warp_reduce
from ptxgen.blocks.tiles import SharedTile, load_matrices
from ptxgen.blocks.vectors import narrow, widen
from ptxgen.dtypes import DType, f16, f16x2, f32, u32
from ptxgen.ptx import Builder, Index, Pointer, Value, Var, permute_bytes

Block: TypeAlias = tuple[int, int]
Role: TypeAlias = Literal["a", "b"]

_SQUARES = {"a": ((0, 0), (8, 0), (0, 1), (8, 1)), "b": ((0, 0), (0, 1), (8, 0), (8, 1))}
"""The order in which an MMA wants the four registers of 16 rows, which `ldmatrix` should therefore fill."""


class RowValues(dict[int, Value]):
    """A value for each of a lane's rows: 0, 8, 16 and so on. `RegisterTile.map` broadcasts it along them."""


class ColumnValues(dict[int, Value]):
    """A value for each of a lane's accumulator columns: 0, 1, 8, 9 and so on."""


@dataclass(frozen=True)
class Fragments:
    """32 bytes along k of an MMA operand, whose rows are those of a or the columns of b."""

    registers: Mapping[Block, Value]
    """The key is the block's first row, and which half of the 32 bytes it is: 0 or 1."""

    @staticmethod
    def load(row_pointers: Mapping[int, Pointer], role: Role, *, transposed: bool = False) -> Fragments:
        """One `ldmatrix` for each 16 rows, given this lane's address for it by the first of those rows."""
        return Fragments(
            {
                (first + row, half): register
                for first, pointer in row_pointers.items()
                for (row, half), register in zip(
                    _SQUARES[role], load_matrices(pointer, transposed=transposed), strict=True
                )
            }
        )

    @staticmethod
    def of(rows: int, register: Callable[[int, int], Value]) -> Fragments:
        """Make them from a function of the row and the half, called in the order of an `a` operand."""
        blocks = ((top + row, half) for top in range(0, rows, 16) for row, half in _SQUARES["a"])
        return Fragments({block: register(*block) for block in blocks if block[0] < rows})

    @property
    def rows(self) -> list[int]:
        return sorted({row for row, _ in self.registers})

    def map(self, function: Callable[[Value], Value]) -> Fragments:
        return Fragments({block: function(register) for block, register in self.registers.items()})

    def set(self, other: Fragments) -> None:
        """Assign to fragments whose registers are variables, to carry an operand around a loop."""
        for block, register in self.registers.items():
            _variable(register).set(other[block])

    def __getitem__(self, block: Block) -> Value:
        return self.registers[block]


class FragmentReader:
    """Reads a warp's `rows` rows of an operand, from `first` on, out of any stage of a swizzled tile.

    Make it before the loop, since it works out the lane's swizzled offset. A tile that is not `k_major` has
    k down its rows, and `ldmatrix` can transpose it only if its elements have 16 bits.
    """

    def __init__(
        self, b: Builder, tile: SharedTile, role: Role, rows: int, first: Index = 0, k_major: bool = True
    ) -> None:
        self.role, self.rows, self.k_major = role, rows, k_major
        start = first if isinstance(first, int | Value) else b.value(first)
        row, column = (start, 0) if k_major else (0, start)
        self._offset = tile.ldmatrix_offset(
            b.lane, "column_major" if (role == "a") == k_major else "row_major", row, column
        )

    def read(self, tile: SharedTile, k: int) -> Fragments:
        """The 32 bytes from element `k`."""
        return self._read(tile, k, range(0, self.rows, 16))

    def read_in_steps(self, tile: SharedTile, k: int, first: int = 0) -> Iterator[Fragments]:
        """As `read`, but one `ldmatrix` at a time, so that a wide operand is never in registers at once.

        The rows before `first` are left out, as the zeros of a triangular matrix can be.
        """
        return (self._read(tile, k, [row]) for row in range(first, self.rows, 16))

    def _read(self, tile: SharedTile, k: int, rows: Sequence[int]) -> Fragments:
        corners = {row: (row, k) if self.k_major else (k, row) for row in rows}
        pointers = {row: tile.at(self._offset, *corner) for row, corner in corners.items()}
        return Fragments.load(pointers, self.role, transposed=not self.k_major)


@dataclass(frozen=True)
class RegisterTile:
    """Accumulators, or values in their layout: 8 x 8 blocks, with two neighbouring columns in each lane."""

    blocks: Mapping[Block, Sequence[Value]]
    """The key is the block's first row and column, in the order in which an MMA lists its registers. With f16
    accumulators one register holds both columns."""

    @staticmethod
    def of(
        rows: int | Sequence[int], columns: int, block: Callable[[int, int], Sequence[Value]]
    ) -> RegisterTile:
        """`rows` is a count, or the first row of each run of 16: a warp's `wgmma` tiles lie 64 apart."""
        tops = range(0, rows, 16) if isinstance(rows, int) else rows
        halves = (0,) if rows == 8 else (0, 8)
        corners = ((top + row, column) for top in tops for column in range(0, columns, 8) for row in halves)
        return RegisterTile({corner: block(*corner) for corner in corners})

    @staticmethod
    def zeros(b: Builder, dtype: DType, rows: int | Sequence[int], columns: int) -> RegisterTile:
        """A tile of variables that start at zero, to accumulate into."""
        registers = [f16x2] if dtype == f16 else [dtype, dtype]
        return RegisterTile.of(rows, columns, lambda *_: [b.var(kind, 0) for kind in registers])

    @staticmethod
    def unset(b: Builder, dtype: DType, rows: int | Sequence[int], columns: int) -> RegisterTile:
        """Registers for a first `wgmma` that does not accumulate."""
        return RegisterTile.of(rows, columns, lambda *_: [b.fresh(dtype), b.fresh(dtype)])

    @property
    def rows(self) -> list[int]:
        return sorted({row for row, _ in self.blocks})

    @property
    def columns(self) -> list[int]:
        """The lane's own columns: 0, 1, 8, 9 and so on."""
        return [first + i for first in sorted({column for _, column in self.blocks}) for i in (0, 1)]

    @property
    def registers(self) -> list[Value]:
        return [register for block in self.blocks.values() for register in block]

    def __getitem__(self, element: tuple[int, int]) -> Value:
        row, column = element
        return self.blocks[row, column - column % 8][column % 8]

    def row(self, row: int) -> list[Value]:
        """The lane's elements of one of its rows."""
        return [self[row, column] for column in self.columns]

    def column(self, column: int) -> list[Value]:
        """The lane's elements of one of its columns."""
        return [self[row, column] for row in self.rows]

    def mma(self, atom: Atom, a: Fragments, b: Fragments) -> None:
        """Add a · bᵀ, by as many `mma.sync` instructions as that takes."""
        tops = a.rows[:: atom.m // 8]
        for first in range(0, 2, atom.b_registers):
            halves = range(first, first + atom.b_registers)
            for index, column in enumerate(b.rows):
                # A serpentine order lets each instruction reuse an operand of the one before it.
                for top in tops[::-1] if index % 2 else tops:
                    rows = range(top, top + atom.m, 8)
                    atom.accumulate(
                        [_variable(register) for row in rows for register in self.blocks[row, column]],
                        [a[row, half] for half in halves for row in rows],
                        [b[column, half] for half in halves],
                    )

    def wgmma(
        self,
        atom: Atom,
        a: Fragments | wgmma.Descriptor,
        b: wgmma.Descriptor,
        accumulate: Value | bool = True,
    ) -> None:
        """Start one `wgmma` for each 64 rows of the warpgroup's tile."""
        for top in self.rows[::2]:
            own = [x for (row, _), block in self.blocks.items() if row - top in (0, 8) for x in block]
            left = (
                [a[top + row, half] for row, half in _SQUARES["a"]] if isinstance(a, Fragments) else a.at(top)
            )
            wgmma.multiply(atom, own, left, b, accumulate=accumulate)

    def map(self, function: Callable[..., Value], *others: Any) -> RegisterTile:
        """`function` of each element and of its match in each of `others`.

        Those may be tiles, `RowValues` or `ColumnValues`. Anything else is passed on as it is.
        """
        blocks: dict[Block, list[Value]] = {corner: [] for corner in self.blocks}
        for corner, arguments in self._elements(others):
            blocks[corner].append(function(*arguments))
        return RegisterTile(blocks)

    def update(self, function: Callable[..., Value], *others: Any) -> None:
        """`map` in place, for a tile of variables."""
        for _, arguments in self._elements(others):
            _variable(arguments[0]).set(function(*arguments))

    def map_rows(self, function: Callable[[int, list[Value]], Sequence[Value]]) -> RegisterTile:
        """`function` takes a row and the lane's elements of it, and gives as many new ones."""
        rows = {row: dict(zip(self.columns, function(row, self.row(row)), strict=True)) for row in self.rows}
        return self._like(lambda row, column: rows[row][column])

    def map_columns(self, function: Callable[[int, list[Value]], Sequence[Value]]) -> RegisterTile:
        """`function` takes a column and the lane's elements of it, and gives as many new ones."""
        columns = {
            column: dict(zip(self.rows, function(column, self.column(column)), strict=True))
            for column in self.columns
        }
        return self._like(lambda row, column: columns[column][row])

    def __imul__(self, factors: RowValues | ColumnValues) -> RegisterTile:
        """Scale each row, or each column, of a tile of variables in place."""
        elements_of = self.row if isinstance(factors, RowValues) else self.column
        for index, factor in factors.items():
            for variable in map(_variable, elements_of(index)):
                variable *= factor
        return self

    def row_reduce(self, combine: Combine = operator.add) -> RowValues:
        """Reduce each whole row, which four lanes share. The whole warp must take part."""
        return RowValues(
            {row: warp_reduce(tree_reduce(self.row(row), combine), combine, lanes=4) for row in self.rows}
        )

    def to_f32(self) -> RegisterTile:
        return RegisterTile(
            {
                corner: widen(block[0], f16) if block[0].dtype == f16x2 else [x.to(f32) for x in block]
                for corner, block in self.blocks.items()
            }
        )

    def to_operand(self, dtype: DType, k: int) -> Fragments:
        """The 16 columns from `k`, narrowed to f16 or bf16, as the `a` of another MMA."""
        return Fragments.of(
            self.rows[-1] + 8, lambda row, half: narrow(self.blocks[row, k + 8 * half], dtype)[0]
        )

    def to_operands(self, dtype: DType) -> dict[int, Fragments]:
        """`to_operand` of the whole tile, by `k`. It narrows a row at a time, as a softmax produces them."""
        pairs = {row: narrow(self.row(row), dtype) for row in self.rows}
        return {
            k: Fragments({(row, half): pairs[row][k // 8 + half] for half in (0, 1) for row in self.rows})
            for k in self.columns[::4]
        }

    def to_b_operand(self, dtype: DType, k: int) -> Fragments:
        """The 16 rows from `k`, narrowed to f16 or bf16, as the `b` of another MMA.

        They are transposed on the way, so the whole warp must take part.
        """
        narrowed = {
            (column, (row - k) // 8): narrow(block, dtype)[0]
            for (row, column), block in self.blocks.items()
            if row - k in (0, 8)
        }
        return Fragments(narrowed).map(_movmatrix)

    def transposed(self) -> RegisterTile:
        """The transpose of a tile of 32-bit elements. The whole warp must take part."""
        return RegisterTile(
            {(column, row): _transposed(block) for (row, column), block in self.blocks.items()}
        )

    def _like(self, element: Callable[[int, int], Value]) -> RegisterTile:
        return RegisterTile(
            {(row, column): [element(row, column), element(row, column + 1)] for row, column in self.blocks}
        )

    def _elements(self, others: Sequence[Any]) -> Iterator[tuple[Block, list[Any]]]:
        for (row, first), block in self.blocks.items():
            for column, element in enumerate(block, first):
                yield (row, first), [element, *(_match(other, row, column) for other in others)]


def _match(other: Any, row: int, column: int) -> Any:
    if isinstance(other, RegisterTile):
        return other[row, column]
    if isinstance(other, RowValues):
        return other[row]
    return other[column] if isinstance(other, ColumnValues) else other


def _variable(register: Value) -> Var:
    assert isinstance(register, Var), "only variables, as from `RegisterTile.zeros`, can be changed in place"
    return register


def _movmatrix(pair: Value) -> Value:
    """Transpose an 8 x 8 matrix of 16-bit elements, of which each lane holds a pair."""
    return pair.code.asm("movmatrix.sync.aligned.m8n8.trans.b16", pair, returns=u32)


def _transposed(block: Sequence[Value]) -> list[Value]:
    """`movmatrix` moves 16-bit elements, so it takes the low and the high halves in turn."""
    first, second = (value.view(u32) for value in block)
    low, high = (_movmatrix(permute_bytes(first, second, half)) for half in (0x5410, 0x7632))
    return [permute_bytes(low, high, half).view(block[0].dtype) for half in (0x5410, 0x7632)]
