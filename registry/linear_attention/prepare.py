"""The first launch of the chunked delta rule: T, P and the factors of every chunk (see `chunks.py`).

One warp makes a chunk's P and another its T, so there is no barrier and no shared memory. A dot product may
take its channels in any order, so a lane's vector from global memory is its MMA fragment as it stands.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from ptxgen.blocks.reduce import warp_reduce, warp_scan
from ptxgen.blocks.reduction_group import WARP
from ptxgen.blocks.register_tile import Fragments, RegisterTile, RowValues
from ptxgen.blocks.vectors import load_words, narrow, store_floats, store_words, widen
from ptxgen.dtypes import DType, f32
from ptxgen.expr import ceil_div
from ptxgen.ptx import Builder, Pointer, Value, Var, exp2, fma, minimum, rsqrt, select, shuffle, shuffle_xor
from ptxgen.registry.linear_attention.buffers import DeltaBuffers
from ptxgen.registry.linear_attention.chunks import BLOCK, ChunkRecords
from ptxgen.registry.linear_attention.parameters import QK_EPSILON, ChunkedDeltaRule
from ptxgen.registry.linear_attention.triangles import Corner, Triangle, Triangles, accumulate

RowVectors: TypeAlias = dict[int, list[Value]]
"""Some channels of each of a lane's rows, as f32 or in pairs."""

_WARPS = 4
_MIN_LOG2_DECAY = -128.0
"""This already leaves nothing, and a lower one would swamp the others in a cumulative sum."""
_LINE_BYTES = 128


def prepare(b: Builder, p: ChunkedDeltaRule, buffers: DeltaBuffers, records: ChunkRecords) -> None:
    ctas, sequences = ceil_div(2 * p.v_heads, _WARPS), buffers.sequences
    b.launch(sequences.tile_count(records.size) * ctas, _WARPS * WARP, resident_blocks=3)
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    chunk, warp = b.block.x // ctas, b.block.x % ctas * _WARPS + b.warp_index()
    sequence, first = sequences.find_tile(chunk, records.size)
    head = warp // 2
    b.exit((first >= sequence.end) | ~sequence.has_slot | (head >= p.v_heads))
    work = ChunkWarp(b, buffers, records, records.record(chunk, head), head, first, sequence.end)
    # The roles swap from chunk to chunk, so that no warp scheduler gets all of the longer one.
    with b.when((warp + chunk) % 2 == 0, "scores"):
        work.solve()
    with b.otherwise():
        work.score()


class ChunkWarp:
    """Lane l holds parts of the rows l // 4, l // 4 + 8 and so on.

    A row past the sequence's end repeats its last token, but has no decay and a beta of 0.
    """

    def __init__(
        self,
        b: Builder,
        buffers: DeltaBuffers,
        records: ChunkRecords,
        record: Pointer,
        head: Value,
        first: Value,
        end: Value,
    ) -> None:
        self.b, self.p, self.buffers, self.records = b, records.p, buffers, records
        self.record, self.head, self.k_head = record, head, records.p.key_head(head)
        self.triangles, self.row = Triangles(b, records.size), b.lane // 4
        self.first, self.last = first, end - 1
        tokens = {row: first + self.row + row for row in range(0, records.size, 8)}
        self.exist = RowValues({row: token < end for row, token in tokens.items()})
        self.tokens = {row: minimum(token, self.last) for row, token in tokens.items()}

    def score(self) -> None:
        self.b.comment("Scores: P, and the factors of Q S.")
        products, norms, log2_decays = self._products("q")
        scales = _each(lambda norm: norm * self.p.result_scale, norms)
        self._store_factors("q_read", _decayed(scales, log2_decays))
        for (top, left), block in products.items():
            scaled = block.map(operator.mul, self.triangles.rows(scales, top))
            self._store_block("p", top, left, self.triangles.causal(scaled) if top == left else scaled)

    def solve(self) -> None:
        b, p = self.b, self.p
        b.comment("Keys: their products, and the factors of K S and of the update.")
        if self.buffers.beta:
            self._prefetch(self.buffers.beta, self.head, 1)
        products, norms, log2_decays = self._products("k")
        self._store_factors("k_read", _decayed(norms, log2_decays) if p.beta_dtype else norms)
        if log2_decays:
            whole = shuffle(log2_decays[self.records.size - 8], WARP - 1)
            self._store_factors("write", _each(lambda so_far: exp2(whole - so_far), log2_decays))
            self._factor("decay").store(exp2(whole), where=b.lane == 0)
        if not p.beta_dtype:
            return

        b.comment("Invert: T = (I - N)^-1.")
        betas = RowValues(
            {row: self.buffers.step_size(token, self.head) for row, token in self.tokens.items()}
        )
        betas = _each(lambda exists, beta: select(exists, beta, 0.0), self.exist, betas)
        steps = _each(lambda beta, norm: -beta * norm, betas, norms)
        lower = self._map(products.items(), lambda x, step, norm: x * step * norm, steps, norms)
        inverse = self.triangles.inverse(dict(lower))
        for corner, block in self._map(inverse, lambda x, norm, beta: x * norm * beta, norms, betas):
            self._store_block("t", *corner, block)

    def _map(
        self,
        blocks: Iterable[tuple[Corner, RegisterTile]],
        function: Callable[[Value, Value, Value], Value],
        by_row: RowValues,
        by_column: RowValues,
    ) -> Iterator[tuple[Corner, RegisterTile]]:
        """A function of each element, and of a value of its row's token and one of its column's."""
        columns = self.triangles.columns(by_column)
        for (top, left), block in blocks:
            yield (top, left), block.map(function, self.triangles.rows(by_row, top), columns[left])

    def _products(self, name: str) -> tuple[Triangle, RowValues, RowValues | None]:
        """With x as q or k: D_ij x_i . k_j, and 1 / |x_i|, and log2 D_i if a head has one decay."""
        b, p = self.b, self.p
        products = self.triangles.zeros() if name == "q" or p.beta_dtype else {}
        squares = {row: b.var(f32, 0) for row in self.tokens}
        log2_decays = None
        self._prefetch(getattr(self.buffers, name), self.k_head, p.k_dim)
        if p.per_channel:
            self._multiply_with_decays(name, products, squares)
        else:
            log2_decays = self._cumulative_decays()
            self._multiply(name, products, squares)
            decayed = self._map(products.items(), lambda x, i, j: x * exp2(i - j), log2_decays, log2_decays)
            products = dict(decayed)
        norms = {
            row: rsqrt(warp_reduce(square, lanes=4) + QK_EPSILON) if p.normalize_qk else b.value(1.0, f32)
            for row, square in squares.items()
        }
        return products, RowValues(norms), log2_decays

    def _cumulative_decays(self) -> RowValues:
        b, sums, before = self.b, RowValues(), self.b.value(0.0, f32)
        for row, token in self.tokens.items():
            (own,) = self.buffers.log2_decays(token, self.head, self.exist[row])
            within = warp_scan(select(own < _MIN_LOG2_DECAY, _MIN_LOG2_DECAY, own), b.lane, stride=4)
            sums[row], before = before + within, before + shuffle(within, WARP - 1)
        return sums

    def _multiply(self, name: str, products: Triangle, squares: dict[int, Var]) -> None:
        width = math.gcd(self.p.k_dim // 4, 8)
        starts = {each: self._starts(each, self.b.lane % 4 * width) for each in dict.fromkeys([name, "k"])}
        for channel in range(0, self.p.k_dim, 4 * width) if products or self.p.normalize_qk else ():
            words = {each: self._load(rows, channel, width) for each, rows in starts.items()}
            self._add_squares(squares, words[name])
            for word in range(0, width // 2, 2):
                for (top, left), block in products.items():
                    operands = _operand(words[name], top, word), _operand(words["k"], left, word)
                    accumulate(block, self.p.dtype, *operands)

    def _multiply_with_decays(self, name: str, products: Triangle, squares: dict[int, Var]) -> None:
        """With a decay for each channel (KDA), D_ij must be split between the two operands.

        Neither part exceeds 1 if it is split at a token between j and i. So, for runs of 1, 2, 4 and so on
        tokens, each run's x meets the k of the run before it, with x decayed from its run's start and k to
        its run's end. Joining two runs takes only products of decays, so nothing overflows or cancels.
        """
        b, p, size = self.b, self.p, self.records.size
        self._prefetch(self.buffers.g, self.head, p.k_dim)
        for channel in b.range(b.lane % 4 * 4, p.k_dim, BLOCK, name="channels"):
            words = {
                each: self._load(self._starts(each, channel), 0, 4) for each in dict.fromkeys([name, "k"])
            }
            self._add_squares(squares, words[name])
            runs = DecayedRuns()
            for top in self.triangles.tops:
                rows, diagonal = (top, top + 8), products.get((top, top))
                for row in rows:
                    decays = self.buffers.log2_decays(
                        self.tokens[row], self.head, self.exist[row], channel, 4
                    )
                    runs.start(row, self._floats(words[name][row]), self._floats(words["k"][row]), decays)
                if diagonal and name == "q":
                    self.triangles.accumulate_runs(
                        diagonal, 0, p.dtype, _operand(words["q"], top), _operand(words["k"], top)
                    )
                for run in (1, 2, 4, 8):
                    if diagonal:
                        self.triangles.accumulate_runs(
                            diagonal, run, p.dtype, *runs.operands(p.dtype, top, top)
                        )
                    runs.join(rows, run, b.lane)
            if (BLOCK, 0) in products:
                accumulate(products[BLOCK, 0], p.dtype, *runs.operands(p.dtype, BLOCK, 0))
            if size > BLOCK:
                runs.join(list(self.tokens), BLOCK, b.lane)

            self._store_vectors(f"{name}_read", channel, runs.x)
            if name == "k":
                self._store_vectors("k_write", channel, runs.k)
                store_floats(self._factor("decay") + channel, runs.whole[0], where=self.row == 0)

    def _starts(self, name: str, channel: Value) -> dict[int, Pointer]:
        return {
            row: getattr(self.buffers, name)[token, self.k_head, channel]
            for row, token in self.tokens.items()
        }

    def _load(self, starts: dict[int, Pointer], channel: int, count: int) -> RowVectors:
        return {row: load_words(start + channel, count // 2) for row, start in starts.items()}

    def _prefetch(self, array: Pointer, head: Value, count: int) -> None:
        """Ask for all of the chunk at once. Registers hold too little of it to hide DRAM's latency."""
        row = array[minimum(self.first + self.b.lane % self.records.size, self.last), head]
        for channel in range(0, count, _LINE_BYTES // array.dtype.bytes):
            self.b.asm("prefetch.global.L2", row + channel)

    def _floats(self, words: Sequence[Value]) -> list[Value]:
        return [value for word in words for value in widen(word, self.p.dtype)]

    def _add_squares(self, squares: dict[int, Var], words: RowVectors) -> None:
        for row, square in squares.items() if self.p.normalize_qk else ():
            for value in self._floats(words[row]):
                square.set(fma(value, value, square))

    def _factor(self, name: str) -> Pointer:
        return self.records.factor(self.records.factors(self.record), name)

    def _store_factors(self, name: str, factors: RowValues) -> None:
        """Four lanes hold the same rows, so each stores a different one."""
        own, factor = self.b.lane % len(factors) * 8, factors[0]
        for row in range(8, self.records.size, 8):
            factor = select(own == row, factors[row], factor)
        (self._factor(name) + (own + self.row)).store(factor)

    def _store_vectors(self, name: str, channel: Value, vectors: RowVectors) -> None:
        if name in self.records.tiles:
            tile = self.records.tile(self.record, name)
            own = tile.start + tile.offset_of(self.row, channel)
            for row, values in vectors.items():
                store_words(own + row * tile.panel_bytes, narrow(values, self.p.dtype))

    def _store_block(self, name: str, top: int, left: int, block: RegisterTile) -> None:
        """Neighbouring lanes swap a word, so that each store fills whole sectors."""
        lane, tile, words = (
            self.b.lane,
            self.records.tile(self.record, name),
            block.to_operand(self.p.dtype, 0),
        )
        is_odd = lane % 2 == 1
        own = tile.panels(left // BLOCK, BLOCK).start + tile.offset_of(
            self.row, (lane % 2 * 2 + lane // 2 % 2) * 4
        )
        for row in block.rows:
            low, high = words[row, 0], words[row, 1]
            other = shuffle_xor(select(is_odd, low, high), 1)
            store_words(
                own + (top + row) * tile.panel_bytes,
                [select(is_odd, other, low), select(is_odd, high, other)],
            )


class DecayedRuns:
    """A few channels of a lane's rows, which are grouped into runs of neighbouring tokens."""

    def __init__(self) -> None:
        self.x: RowVectors = {}
        """Decayed from the start of its run."""
        self.k: RowVectors = {}
        """Decayed to the end of its run."""
        self.whole: RowVectors = {}
        """The decay over the row's whole run."""

    def start(self, row: int, x: list[Value], k: list[Value], log2_decays: list[Value]) -> None:
        self.whole[row] = [exp2(value) for value in log2_decays]
        self.x[row], self.k[row] = _times(x, self.whole[row]), k

    def operands(self, dtype: DType, top: int, left: int) -> tuple[Fragments, Fragments]:
        x = {row: narrow(self.x[row], dtype) for row in (top, top + 8)}
        k = {row: narrow(self.k[row], dtype) for row in (left, left + 8)}
        return _operand(x, top), _operand(k, left)

    def join(self, rows: Sequence[int], run: int, lane: Value) -> None:
        """Make runs of twice the length. Below 8 tokens, the neighbouring run is in other lanes."""
        whole = dict(self.whole)
        for row in rows:
            if run < 8:
                other, is_later = [shuffle_xor(value, 4 * run) for value in whole[row]], (lane & 4 * run) != 0
                self.x[row] = [select(is_later, x * d, x) for x, d in zip(self.x[row], other, strict=True)]
                self.k[row] = [select(is_later, k, k * d) for k, d in zip(self.k[row], other, strict=True)]
            else:
                other, decayed = whole[row ^ run], self.x if row & run else self.k
                decayed[row] = _times(decayed[row], other)
            is_first = run < 8 or row % (2 * run) == 0
            self.whole[row] = _times(whole[row], other) if is_first else self.whole[row - row % (2 * run)]


def _times(values: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
    return [value * factor for value, factor in zip(values, factors, strict=True)]


def _each(function: Callable[..., Value], *values: RowValues) -> RowValues:
    return RowValues({row: function(*(each[row] for each in values)) for row in values[0]})


def _decayed(factors: RowValues, log2_decays: RowValues | None) -> RowValues:
    return _each(lambda factor, x: factor * exp2(x), factors, log2_decays) if log2_decays else factors


def _operand(words: RowVectors, top: int, first: int = 0) -> Fragments:
    return Fragments.of(BLOCK, lambda row, half: words[top + row][first + half])
