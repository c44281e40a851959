"""The engines on floats: f32 FMAs, and 16-bit MMAs that take eight rows of x each."""

from collections.abc import Sequence
from itertools import chain, cycle

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.vectors import load_floats, load_words, narrow, store_floats, store_words
from ptxgen.dtypes import DType, f16, f32, u8
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.fetch import fetch_words
from ptxgen.formats.halves import RowScaling, max_scale, powers_of_two
from ptxgen.ptx import Index, Pointer, Value, Var, fma, minimum
from ptxgen.registry.matmul.mainloops.streaming.engine import (
    VECTOR_COLUMNS,
    Arrays,
    Engine,
    FullStage,
    Segment,
    amax,
    interleaved_warps,
    vector_of,
)
from ptxgen.registry.matmul.mainloops.streaming.frame import Window
from ptxgen.registry.matmul.problem import Matmul

_VECTOR_BYTES = 2 * VECTOR_COLUMNS


class FloatEngine(Engine):
    """It narrows nothing, and takes weights of any format."""

    quarter_stride = 8
    """Shared memory serves neighbours that read the same x in half the time."""

    @classmethod
    def arrays(cls, p: Matmul, window: Window) -> Arrays:
        return {"x": (f32, (p.m, window.columns // VECTOR_COLUMNS, VECTOR_COLUMNS))}

    def store(self, token: Index, segments: Sequence[Segment]) -> None:
        for column, values, _ in segments:
            store_floats(self.x[token, vector_of(column)[0], column % VECTOR_COLUMNS], values)

    def accumulate(self, acc: list[Var], stage: FullStage) -> None:
        format = stage.k_tiles.format
        for blocks, part, column in stage.parts:
            for pair in zip(*(format.read_weights(block, part) for block in blocks), strict=True):
                start, count = column + pair[0].column, len(pair[0].weights)
                own, before = vector_of(start, self.b.value(stage.first))
                source = self.x[0, own, (start % VECTOR_COLUMNS).multiple_of(count)] + before * VECTOR_COLUMNS
                for token in range(self.p.m):
                    x = load_floats(source + token * self.window.columns, count)
                    for accumulator, run in zip(acc[2 * token : 2 * token + 2], pair, strict=True):
                        running: Value = accumulator
                        for weight, value in zip(run.weights, x, strict=True):
                            running = fma(weight, value, running)
                        accumulator.set(running)
        stage.release()


class DirectEngine(Engine):
    """f16 or bf16 weights and x, used as given."""

    keeps_x_whole = True
    narrows_to: DType | None = None

    @classmethod
    def arrays(cls, p: Matmul, window: Window) -> Arrays:
        """Half a vector more puts neighbouring rows in different banks."""
        return {"x": (u8, (p.m, 2 * window.columns + _VECTOR_BYTES // 2))}

    def prepare(self) -> None:
        self.operands = self.narrows_to or self.p.x.values.dtype
        self.atom = largest_warp_atom(self.b.target, self.operands)
        self.first_tokens = range(0, self.p.m, 8)
        """Of each MMA's eight."""

    def store(self, token: Index, segments: Sequence[Segment]) -> None:
        for column, values, _ in segments:
            to = self.x[token, vector_of(column)[0] * _VECTOR_BYTES + column % VECTOR_COLUMNS * 2]
            self.keep(to, narrow(values, self.operands))

    def keep(self, to: Pointer, words: list[Value], where: Value | None = None) -> None:
        store_words(to, words, where)
        if self.partner:
            self.partner.send(to, words, where)

    def zeros(self) -> list[Var]:
        return [accumulator for _ in self.first_tokens for accumulator in self.atom.zeros(self.b)]

    def accumulate(self, acc: list[Var], stage: FullStage) -> None:
        for blocks, _, column in stage.parts:
            rows = [fetch_words(block, VECTOR_COLUMNS // 2) for block in blocks]
            self.multiply_vector(acc, rows, column, stage.first)
        stage.release()

    def multiply_vector(self, acc: list[Var], rows: list[list[Value]], column: Value, first: Index) -> None:
        """A lane's own columns stand in for those that the MMA assigns it, in the weights and in x alike."""
        for index, token in enumerate(self.first_tokens):
            self.multiply(acc[4 * index : 4 * index + 4], rows, self.read_vector(token, column, first))

    def read_vector(self, first_token: int, column: Value, first: Index) -> list[Value]:
        own, before = vector_of(column, self.b.value(first))
        source = self.x[self.token(first_token + self.row), own * _VECTOR_BYTES]
        return load_words(source + before * _VECTOR_BYTES, 8)

    def multiply(self, acc: list[Var], rows: list[list[Value]], x: list[Value]) -> None:
        each = self.atom.b_registers
        for i in range(0, len(x), each):
            self.atom.accumulate(acc, [row[j] for j in range(i, i + each) for row in rows], x[i : i + each])

    def token(self, wanted: Value) -> Value:
        """Columns of the MMA beyond m repeat the last row of x, and are dropped at the end."""
        return minimum(wanted, self.p.m - 1) if self.p.m % 8 else wanted

    def publish(self, acc: list[Var], partials: Pointer) -> None:
        for i, accumulator in enumerate(acc):
            row, token = self.atom.sum_place(self.b.lane, i)
            partials[token, row].store(accumulator, where=token < self.p.m if self.p.m % 8 else None)


class HalfEngine(DirectEngine):
    """Quantised weights, decoded to f16 once for all the rows of x.

    Neither side can overflow or vanish. x is scaled by a power of two for each run that interleaved warps
    share, the weights by one for each row of a warp's stage, and its f32 accumulators are scaled back.
    """

    narrows_to = f16

    @classmethod
    def arrays(cls, p: Matmul, window: Window) -> Arrays:
        return super().arrays(p, window) | {"x_scales": (f32, (cls.runs(p, window), p.m))}

    @classmethod
    def run_segments(cls, p: Matmul, window: Window) -> int:
        return interleaved_warps(window.warps)

    def store(self, token: Index, segments: Sequence[Segment]) -> None:
        up, down = powers_of_two(amax([x for segment in segments for x in segment.values], lanes=32))
        super().store(token, [Segment(column, [x * up for x in values]) for column, values, _ in segments])
        scale = self.shared["x_scales"][segments[0].column // self.run_columns, token]
        self.keep(scale, [down], self.b.lane == 0)

    def accumulate(self, acc: list[Var], stage: FullStage) -> None:
        format, parts, first = stage.k_tiles.format, stage.parts, stage.first
        assert isinstance(format, QuantizedFormat)
        rows = [[format.read_groups(each.blocks[half], each.part) for each in parts] for half in range(2)]
        stage.release()
        scalings = [RowScaling(format, max_scale(list(chain(*row)))) for row in rows]
        chains = [self.zeros() for _ in range(2 * len(self.first_tokens))]
        rotation = cycle(chains)  # No MMA then waits for the accumulators of the one before.
        for each, *groups in zip(parts, *rows, strict=True):
            for pair in zip(*groups, strict=True):
                decoded = [list(scalings[i].decode(pair[i])) for i in range(2)]
                for i in range(0, len(decoded[0]), 8):
                    column = each.column + pair[0].column + 2 * i
                    self.multiply_vector(next(rotation), [row[i : i + 8] for row in decoded], column, first)
        for i, (accumulator, *chained) in enumerate(zip(acc, *chains, strict=True)):
            x_scale = self.x_scale(stage, i)
            accumulator.set(scalings[i // 2 % 2].unscale(tree_reduce(chained), x_scale, accumulator))

    def x_scale(self, stage: FullStage, accumulator: int) -> Value:
        run = (stage.parts[0].column + stage.first) // self.run_columns
        return self.shared["x_scales"][
            run, self.token(self.atom.sum_place(self.b.lane, accumulator)[1])
        ].load()
