"""Lower triangular matrices that one warp holds as square blocks of accumulators, and their inverse.

Several steps here group the rows into *runs* of 1, 2, 4 or 8 neighbours. Every element below a block's
diagonal lies where an odd run's rows meet the columns of the run before it, for exactly one of those lengths.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from ptxgen.blocks.mma import find_atom
from ptxgen.blocks.register_tile import ColumnValues, Fragments, RegisterTile, RowValues
from ptxgen.dtypes import DType, f16, f32
from ptxgen.ptx import Builder, Value, Var, select, shuffle
from ptxgen.registry.linear_attention.chunks import BLOCK

Corner: TypeAlias = tuple[int, int]
Triangle: TypeAlias = Mapping[Corner, RegisterTile]
"""The blocks on and below the diagonal, by their first row and column."""


def accumulate(acc: RegisterTile, dtype: DType, a: Fragments, b: Fragments) -> None:
    acc.mma(find_atom("m16n8k16", dtype), a, b)


class Triangles:
    """Matrices of `size` rows. `row` and `column` are those of this lane's first element in a block."""

    def __init__(self, b: Builder, size: int) -> None:
        self.b, self.tops = b, range(0, size, BLOCK)
        self.row, self.column = b.lane // 4, b.lane % 4 * 2

    def zeros(self) -> Triangle:
        corners = [(top, left) for top in self.tops for left in self.tops if left <= top]
        return {corner: RegisterTile.zeros(self.b, f32, BLOCK, BLOCK) for corner in corners}

    def rows(self, values: RowValues, top: int) -> RowValues:
        """Of a value for each token, those for the rows of a block."""
        return RowValues({row: values[top + row] for row in (0, 8)})

    def columns(self, values: RowValues) -> dict[int, ColumnValues]:
        """The same for the columns of each block, which takes shuffles."""
        sources = {half + i: (half, (self.column + i) * 4) for half in (0, 8) for i in (0, 1)}
        return {
            left: ColumnValues(
                {at: shuffle(values[left + half], lane) for at, (half, lane) in sources.items()}
            )
            for left in self.tops
        }

    def causal(self, diagonal: RegisterTile) -> RegisterTile:
        """A block with zeros above its diagonal."""
        rows = RowValues({row: self.row + row for row in diagonal.rows})
        columns = ColumnValues({column: self.column + column for column in diagonal.columns})
        return diagonal.map(lambda x, i, j: select(i >= j, x, 0.0), rows, columns)

    def accumulate_runs(
        self, diagonal: RegisterTile, run: int, dtype: DType, a: Fragments, b: Fragments
    ) -> None:
        """Add a product only where runs of this length meet."""
        product = self._product([(a, b)], dtype)
        for at, where in self._meetings(run):
            element = diagonal[at]
            assert isinstance(element, Var)
            element.set(element + product[at], where)

    def inverse(self, lower: Triangle) -> Iterator[tuple[Corner, RegisterTile]]:
        """(I - N)^-1 by block forward substitution, where N is what lies strictly below the diagonal.

        A series in the powers of N would be shorter, but with like keys its terms are huge and cancel. The
        entries here are about 1 at most, so the operands are f16, which is more precise than bf16.
        """
        known: dict[Corner, Fragments] = {}
        for top in self.tops:
            diagonal = self._diagonal_inverse(lower[top, top])
            yield (top, top), diagonal
            known[top, top], own = _right(diagonal), _left(diagonal)
            before = {middle: _left(lower[top, middle]) for middle in range(0, top, BLOCK)}
            for left in before:
                terms = [(before[middle], known[middle, left]) for middle in range(left, top, BLOCK)]
                block = self._product([(own, _right(self._product(terms)))])
                yield (top, left), block
                if top != self.tops[-1]:
                    known[top, left] = _right(block)

    def _diagonal_inverse(self, lower: RegisterTile) -> RegisterTile:
        """If T inverts each run, and N' is where they meet, T + T N' T inverts each pair of them."""
        ones = lower.map(lambda _: self.b.value(1.0, f32))
        inverse = self._only(ones, 0).map(operator.add, self._only(lower, 1))
        for run in (2, 4, 8):
            joined = self._product([(_left(inverse), _right(self._only(lower, run)))])
            inverse = inverse.map(operator.add, self._product([(_left(joined), _right(inverse))]))
        return inverse

    def _meetings(self, run: int) -> Iterator[tuple[Corner, Value | None]]:
        """This lane's elements that may lie where runs meet, and whether they do. 0 gives the diagonal."""
        for odd in (0, 1):
            if run == 8:
                yield (8, odd), None
                continue
            column = self.column + odd
            meets = ((self.row ^ column) // run == 1) & (self.row > column) if run else self.row == column
            yield from (((corner, corner + odd), meets) for corner in (0, 8))

    def _only(self, block: RegisterTile, run: int) -> RegisterTile:
        zero = self.b.value(0.0, f32)
        kept = {
            at: block[at] if meets is None else select(meets, block[at], 0.0)
            for at, meets in self._meetings(run)
        }
        return RegisterTile.of(
            BLOCK, BLOCK, lambda row, left: [kept.get((row, left + i), zero) for i in (0, 1)]
        )

    def _product(self, terms: Sequence[tuple[Fragments, Fragments]], dtype: DType = f16) -> RegisterTile:
        acc = RegisterTile.zeros(self.b, f32, BLOCK, BLOCK)
        for term in terms:
            accumulate(acc, dtype, *term)
        return acc


def _left(block: RegisterTile) -> Fragments:
    return block.to_operand(f16, 0)


def _right(block: RegisterTile) -> Fragments:
    return block.to_b_operand(f16, 0)
