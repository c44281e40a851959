"""What one warp of the decode kernel does with its tiles of keys: on tensor cores, or on CUDA cores.

Keys and values go from global memory straight to registers. No other warp needs them, so shared memory
would add only latency, and would keep the neighbouring kernels off the multiprocessor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.blocks.online_softmax import OnlineSoftmax, correct
from ptxgen.blocks.reduce import warp_reduce
from ptxgen.blocks.vectors import load_floats, load_words, narrow, store_floats
from ptxgen.dtypes import f32, u32
from ptxgen.ptx import Builder, Index, Pointer, Value, Var, minimum, permute_bytes
from ptxgen.registry.attention.buffers import as_operands, load_operands
from ptxgen.registry.attention.parameters import Decode
from ptxgen.registry.attention.scores import accumulate, dot

Rows: TypeAlias = Callable[[Index], Pointer]
"""From a key's place in its tile to that key's row of the cache."""
Exponent: TypeAlias = Callable[[Value, Index], Value]
"""From q.k and the key's place in its tile to the exponent of its weight."""

_STREAMED = "L1::no_allocate.L2::128B"
"""One load takes only half of a key's cache line, and the next takes the rest."""


class HeadSlots(NamedTuple):
    """Shared memory for a partial result of each head."""

    sums: Pointer
    """[heads, head_dim]"""
    stats: Pointer
    """[heads, 2]: the peak and the total."""


class Warp(ABC):
    """The sizes are known on creation; `start` makes the registers."""

    tile: int
    """Keys in a tile."""
    most_heads: int
    """How many query heads fit in the registers."""
    align: int
    """Of the cache's rows, in bytes."""

    def __init__(self, b: Builder, p: Decode) -> None:
        self.b, self.p = b, p

    @abstractmethod
    def start(self, heads: int) -> None: ...

    @abstractmethod
    def load_keys(self, rows: Rows) -> None: ...

    @abstractmethod
    def load_values(self, rows: Rows) -> None: ...

    @abstractmethod
    def load_queries(self, queries: Pointer) -> None:
        """From f32 [heads, head_dim] in shared memory."""

    @abstractmethod
    def exponents(self, exponent: Exponent) -> list[list[Value]]:
        """For each of this thread's heads, those of its share of the keys. The keys are then free."""

    @abstractmethod
    def add_values(self, exponents: Sequence[Sequence[Value]]) -> None: ...

    @abstractmethod
    def store(self, slots: HeadSlots) -> None: ...

    def _runs(self, lane: Value, lanes: int, run: int) -> Iterator[tuple[Value, Index, Value | None]]:
        """A lane's runs of a head: (base, offset, whether it exists). One past the end repeats the last."""
        own, last = (lane * run).multiple_of(run), self.p.head_dim - run
        for first in range(0, self.p.head_dim, lanes * run):
            if first + lanes * run <= self.p.head_dim:
                yield own, first, None
            else:
                yield minimum(own, last - first), first, own <= last - first


def _assign(registers: Sequence[Var], values: Sequence[Value]) -> None:
    for register, value in zip(registers, values, strict=True):
        register.set(value)


class TensorCoreWarp(Warp):
    """Both products are transposed, so that the few query heads are the instruction's 8 columns.

    A lane loads runs of 8 elements. They are not the elements that a fragment has in that place, but a dot
    product does not mind, since the queries are shuffled alike; and the sums are put in order when stored.
    """

    tile = 16

    def __init__(self, b: Builder, p: Decode) -> None:
        super().__init__(b, p)
        self.most_heads = 16 if p.head_dim <= 128 else 8
        self.align = 8 * p.kv_dtype.bytes
        self.atom = largest_warp_atom(b.target, p.operand_dtype)

    def start(self, heads: int) -> None:
        b, words = self.b, self.align // 4
        self.heads, self.quad, self.in_quad = heads, b.lane // 4, b.lane % 4
        self.key_runs = list(self._runs(self.in_quad, 4, 8))
        self.value_runs = list(self._runs(self.quad, 8, 8))
        self.key_places = [self.quad, self.quad + 8]
        self.value_places = [self.in_quad * 2 + key for key in (0, 1, 8, 9)]
        self.keys = [[[b.var(u32, 0) for _ in range(words)] for _ in self.key_runs] for _ in range(2)]
        self.values = [[[b.var(u32, 0) for _ in range(words)] for _ in self.value_runs] for _ in range(4)]
        self.sums = [
            [self.atom.zeros(b) for _ in range(4 * len(self.value_runs))] for _ in range(0, heads, 8)
        ]
        self.softmax = OnlineSoftmax(b, 2 * len(self.sums), lanes=8, stride=4)

    def load_keys(self, rows: Rows) -> None:
        self._load(self.keys, [rows(place) for place in self.key_places], self.key_runs)

    def load_values(self, rows: Rows) -> None:
        self._load(self.values, [rows(place) for place in self.value_places], self.value_runs)

    def _load(
        self,
        registers: Sequence[Sequence[Sequence[Var]]],
        rows: Sequence[Pointer],
        runs: Sequence[tuple[Value, Index, Value | None]],
    ) -> None:
        for row, row_registers in zip(rows, registers, strict=True):
            for (base, offset, _), words in zip(runs, row_registers, strict=True):
                _assign(words, load_words(row + base + offset, len(words), hint=_STREAMED))

    def _operands(self, rows: Sequence[Sequence[Sequence[Var]]]) -> list[list[Value]]:
        """Each row as pairs of 16-bit elements."""
        stored, dtype = self.p.kv_dtype, self.p.operand_dtype
        return [[pair for run in row for pair in as_operands(run, stored, dtype)] for row in rows]

    def load_queries(self, queries: Pointer) -> None:
        self.queries = []
        for first in range(0, self.heads, 8):
            row = queries[minimum(self.quad + first, self.heads - 1)]
            runs = [
                load_operands(row + base + at, self.p.operand_dtype, on) for base, at, on in self.key_runs
            ]
            self.queries.append([pair for run in runs for pair in run])

    def exponents(self, exponent: Exponent) -> list[list[Value]]:
        upper, lower = self._operands(self.keys)
        by_head = []
        for query in self.queries:
            products = self.atom.zeros(self.b)
            for i in range(0, len(query), 2):
                accumulate(
                    self.atom, products, [upper[i], lower[i], upper[i + 1], lower[i + 1]], query[i : i + 2]
                )
            for head in range(2):
                by_head.append(
                    [exponent(*each) for each in zip(products[head::2], self.key_places, strict=True)]
                )
        return by_head

    def add_values(self, exponents: Sequence[Sequence[Value]]) -> None:
        rows = self._operands(self.values)
        fragments = [
            [
                permute_bytes(rows[key][i], rows[key + 1][i], half)
                for key in (0, 2)
                for half in (0x5410, 0x7632)
            ]
            for i in range(len(rows[0]))
        ]
        for eight, sums in enumerate(self.sums):
            heads = (2 * eight, 2 * eight + 1)
            correct(
                [self._sums_of(h) for h in heads], [self.softmax.raise_peak(h, exponents[h]) for h in heads]
            )
            weights = [self.softmax.weigh(head, exponents[head]) for head in heads]
            by_key = [narrow(pair, self.p.operand_dtype)[0] for pair in zip(*weights, strict=True)]
            by_head = [self.b.asm("movmatrix.sync.aligned.m8n8.trans.b16", m, returns=u32) for m in by_key]
            for fragment, four in zip(fragments, sums, strict=True):
                accumulate(self.atom, four, fragment, by_head)

    def _sums_of(self, head: int) -> list[Var]:
        return [register for four in self.sums[head // 2] for register in four[head % 2 :: 2]]

    def store(self, slots: HeadSlots) -> None:
        for row in range(2 * len(self.sums)):
            mine = self._sums_of(row)
            partial, head = self.softmax.partial(row, mine), self.in_quad * 2 + (row // 2 * 8 + row % 2)
            with self.b.when(head < self.heads):
                slots.stats[head].store([partial.peak, partial.total], where=self.quad == 0)
                for i, (base, offset, exists) in enumerate(self.value_runs):
                    store_floats(slots.sums[head] + base + offset, mine[8 * i : 8 * i + 8], exists)


class CudaCoreWarp(Warp):
    """f32 arithmetic, for any head_dim. The lanes share each key, and add up its dot products by shuffles."""

    def __init__(self, b: Builder, p: Decode) -> None:
        super().__init__(b, p)
        self.run = next(
            run for run in (4, 2, 1) if p.head_dim % run == 0 and (run == 1 or p.head_dim > 16 * run)
        )
        self.align = self.run * p.kv_dtype.bytes
        self.tile, self.most_heads = (4, 8) if p.head_dim <= 128 else (2, 4)

    def start(self, heads: int) -> None:
        self.runs = list(self._runs(self.b.lane, 32, self.run))
        self.keys, self.values, self.sums = (
            [[self.b.var(f32, 0.0) for _ in range(self.run * len(self.runs))] for _ in range(rows)]
            for rows in (self.tile, self.tile, heads)
        )
        self.softmax = OnlineSoftmax(self.b, heads)

    def _load(self, row: Pointer) -> list[Value]:
        return [x for base, at, exists in self.runs for x in load_floats(row + base + at, self.run, exists)]

    def load_keys(self, rows: Rows) -> None:
        for place, key in enumerate(self.keys):
            _assign(key, self._load(rows(place)))

    def load_values(self, rows: Rows) -> None:
        for place, value in enumerate(self.values):
            _assign(value, self._load(rows(place)))

    def load_queries(self, queries: Pointer) -> None:
        self.queries = [self._load(queries[head]) for head in range(len(self.sums))]

    def exponents(self, exponent: Exponent) -> list[list[Value]]:
        return [
            [exponent(warp_reduce(dot(query, key)), place) for place, key in enumerate(self.keys)]
            for query in self.queries
        ]

    def add_values(self, exponents: Sequence[Sequence[Value]]) -> None:
        for head, sums in enumerate(self.sums):
            correction = self.softmax.raise_peak(head, exponents[head])
            weights = self.softmax.weigh(head, exponents[head])
            for register, *column in zip(sums, *self.values, strict=True):
                register.set(dot(weights, column, register * correction))

    def store(self, slots: HeadSlots) -> None:
        for head, sums in enumerate(self.sums):
            partial = self.softmax.partial(head, sums)
            slots.stats[head].store([partial.peak, partial.total], where=self.b.lane == 0)
            for i, (base, offset, exists) in enumerate(self.runs):
                store_floats(slots.sums[head] + base + offset, sums[i * self.run :][: self.run], exists)


def choose_warp(b: Builder, p: Decode) -> Warp:
    suits = p.kv_dtype != f32 and p.head_dim % 8 == 0
    exists = largest_warp_atom(b.target, p.operand_dtype).exists_on(b.target)
    return TensorCoreWarp(b, p) if suits and exists else CudaCoreWarp(b, p)
