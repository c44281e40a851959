"""Bringing x from global memory to an engine, through the norm if there is one."""

import math
from collections.abc import Iterable

from ptxgen.blocks import q8
from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.vectors import VECTOR_BYTES, load_floats, load_words
from ptxgen.dtypes import DType, f16, f32, s8
from ptxgen.expr import Expr
from ptxgen.ptx import Builder, Index, Pointer, Value, fma
from ptxgen.registry.gemv.engine import LANE_COLUMNS, PIECE_COLUMNS, Engine, Piece
from ptxgen.registry.gemv.parameters import Gemv
from ptxgen.registry.gemv.totals import Totals

_GAMMA_PIECES = 4


class Activations:
    def __init__(self, b: Builder, p: Gemv, rows: Expr | None, in_passes: bool) -> None:
        self.b, self.p, self.rows, self.in_passes = b, p, rows, in_passes
        if p.takes_q8:
            self.x = self._declare("xq", s8, p.k)
            self.x_scale = self._declare("x_scale", f32, p.k // q8.BLOCK, align=4)
        else:
            self.x = self._declare("x", p.dtype, p.k)
        self.gamma = b.input("gamma", p.gamma_dtype, (p.k,), align=VECTOR_BYTES) if p.norm else None

    def _declare(self, name: str, dtype: DType, length: int, align: int = VECTOR_BYTES) -> Pointer:
        if self.rows is None:
            return self.b.input(name, dtype, (length,), align=align).cast(dtype, (1, length))
        align = math.gcd(align, length * dtype.bytes)
        stride = self.b.size(f"{name}_stride", multiple_of=align // dtype.bytes)
        return self.b.input(name, dtype, (self.rows, length), strides=(stride, 1), align=align)

    def first_row(self) -> Value | int:
        """Of the rows of x that this block serves."""
        return self.b.block.y * self.p.m if self.in_passes else 0

    def stage(self, engine: Engine, totals: Totals, window: Index) -> None:
        """The warps share out a window in runs. All else waits for it, so a run's loads go out at once."""
        b, shape = self.b, engine.window
        run_columns = engine.run_pieces * PIECE_COLUMNS
        runs = shape.columns // run_columns
        for index in self._own_runs(engine, self.p.m * runs):
            token, run = (index // runs, index % runs) if self.p.m > 1 else (0, index)
            own = run * run_columns + b.lane * LANE_COLUMNS
            start, columns = (
                own + window * shape.columns,
                [own + i for i in range(0, run_columns, PIECE_COLUMNS)],
            )
            pieces = self._load(self.first_row() + token, columns, start, shape.count * shape.columns)
            if self.gamma is not None:
                pieces, squares = self._weigh(pieces, start, shape.count > 1)
                totals.add_squares(token, run, window, squares)
            engine.store(token, pieces)
        if engine.partner:
            engine.partner.receive(self.p.m // 2 * runs * (run_columns * f16.bytes + f32.bytes))

    def _own_runs(self, engine: Engine, total: int) -> Iterable[Value]:
        b, warps, partner = self.b, engine.window.warps, engine.partner
        count, worker = (total // 2, b.block.x // 2) if partner else (total, b.block.x)
        first = partner.rank * count if partner else 0
        if count == warps:
            return [engine.warp + first]
        # Each block starts elsewhere, so that they do not all wait for the same cache lines.
        turns = b.range(engine.warp, count, warps, name="convert_x")
        return ((turn + worker * warps) % count + first for turn in turns)

    def _load(self, token: Index, columns: list[Value], start: Value, padded: int) -> list[Piece]:
        exists = None if self.rows is None or self.p.m == 1 else self.b.value(token) < self.rows
        source, pieces = self.x[token, start], []
        for i, column in enumerate(columns):
            step = i * PIECE_COLUMNS
            if not self.p.takes_q8:
                pieces.append(Piece(column, self._floats(source, start, step, exists, padded)))
                continue
            where = self._inside(start, step, exists, padded)
            scale = (self.x_scale[token, start // q8.BLOCK] + step // q8.BLOCK).load(where)
            pieces.append(Piece(column, load_words(source + step, LANE_COLUMNS // 4, where), scale))
        return pieces

    def _weigh(self, pieces: list[Piece], start: Value, in_loop: bool) -> tuple[list[Piece], Value]:
        """x times gamma, and its sum of squares. The divisor can wait, since the product is linear in x."""
        assert self.gamma is not None
        weighed, sums = [], []
        for i, (column, values, _) in enumerate(pieces):
            if i == _GAMMA_PIECES and in_loop and len(self.p.projections) > 1:
                self.b.sync_warp()  # ptxas moves no load across this, so gamma takes half the registers.
            gamma = self._floats(self.gamma[start], start, i * PIECE_COLUMNS, None, None)
            weighed.append(Piece(column, [x * g for x, g in zip(values, gamma, strict=True)]))
            sums.append(
                tree_reduce([fma(x, x, y * y) for x, y in zip(values[::2], values[1::2], strict=True)])
            )
        return weighed, warp_reduce(tree_reduce(sums))

    def _floats(
        self, source: Pointer, start: Value, step: int, exists: Value | None, padded: int | None
    ) -> list[Value]:
        each = math.gcd(self.p.k, LANE_COLUMNS)
        return [
            value
            for i in range(step, step + LANE_COLUMNS, each)
            for value in load_floats(source + i, each, self._inside(start, i, exists, padded))
        ]

    def _inside(self, start: Value, step: int, exists: Value | None, padded: int | None) -> Value | None:
        if padded == self.p.k:
            return exists
        inside = start < max(self.p.k - step, 0)
        return inside if exists is None else inside & exists
