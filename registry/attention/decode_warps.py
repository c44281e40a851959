"""What one warp of the decode kernel does with its tiles of keys: on tensor cores, or on CUDA cores.

Keys and values go from global memory straight to registers. No other warp needs them, so shared memory would
add only latency, and would leave no room on the SM for the kernels that PDL overlaps with this one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.blocks.online_softmax import ColumnSoftmax, OnlineSoftmax, Partial
from ptxgen.blocks.reduce import warp_reduce
from ptxgen.blocks.register_tile import Fragments, RegisterTile, RowValues
from ptxgen.blocks.vectors import load_floats, load_words, store_floats
from ptxgen.dtypes import f32, u32
from ptxgen.ptx import Builder, Index, Pointer, Value, Var, minimum, permute_bytes
from ptxgen.registry.attention.buffers import as_operands, load_operands
from ptxgen.registry.attention.parameters import Decode
from ptxgen.registry.attention.scores import dot

Rows: TypeAlias = Callable[[Index], Pointer]
"""From a key's offset in its tile to that key's row of the cache."""
Exponent: TypeAlias = Callable[[Value, Index], Value]
"""From q.k and the key's offset in its tile to the exponent of its weight."""

_STREAMED = "L1::no_allocate.L2::128B"
"""Keys are read once, so they bypass L1. A load takes half of a cache line, so L2 prefetches the rest."""


class SharedPartials(NamedTuple):
    """Shared memory for one partial result of each head."""

    acc: Pointer
    """[heads, head_dim]"""
    stats: Pointer
    """[heads, 2]: the row max and the row sum."""


class HeadVector(NamedTuple):
    """Neighbouring elements of a head that one lane loads. They start at column `base + offset`."""

    base: Value
    offset: int
    exists: Value | None
    """None if every lane's is within the head. One that is past the end points at the last instead."""


class Warp(ABC):
    """The constructor sets the sizes, which the launch depends on. `start` then makes the registers."""

    tile: int
    """Keys in a tile."""
    max_heads: int
    """How many query heads fit in the registers."""
    align: int
    """The alignment in bytes that the cache's rows need."""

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
        """Read them from an f32 [heads, head_dim] in shared memory."""

    @abstractmethod
    def multiply_keys(self, exponent: Exponent) -> None:
        """Work out the tile's scores. The keys' registers are then free for the next tile."""

    @abstractmethod
    def multiply_values(self) -> None:
        """Take the online softmax of those scores, and add the weighted values to the accumulators."""

    @abstractmethod
    def store(self, partials: SharedPartials) -> None: ...

    def _vectors(self, lane: Value, lanes: int, width: int) -> Iterator[HeadVector]:
        """A lane's vectors of `width` elements, where `lanes` lanes share a head."""
        own, last = (lane * width).multiple_of(width), self.p.head_dim - width
        for first in range(0, self.p.head_dim, lanes * width):
            if first + lanes * width <= self.p.head_dim:
                yield HeadVector(own, first, None)
            else:
                yield HeadVector(minimum(own, last - first), first, own <= last - first)


def _assign(registers: Sequence[Var], values: Sequence[Value]) -> None:
    for register, value in zip(registers, values, strict=True):
        register.set(value)


def _store_partial(
    partials: SharedPartials, head: Index, result: Partial, vectors: Sequence[HeadVector], is_leader: Value
) -> None:
    """All the lanes that share the head have the same max and sum, so only their leader stores those."""
    partials.stats[head].store([result.row_max, result.row_sum], where=is_leader)
    width = len(result.acc) // len(vectors)
    for i, (base, offset, exists) in enumerate(vectors):
        store_floats(partials.acc[head] + base + offset, result.acc[i * width : (i + 1) * width], exists)


class TensorCoreWarp(Warp):
    """s = k @ q.T and acc += v.T @ p, with a register tile for each 8 query heads.

    Both products are the transposes of prefill's, so that the few heads of a GQA group are the MMA's 8
    columns rather than its 16 rows.

    A lane loads vectors of 8 elements, which are not the elements that the MMA's layout gives that lane. So
    head_dim is permuted: s does not change, because q is permuted as k is, and `store` puts `acc` in order.
    """

    tile = 16

    def __init__(self, b: Builder, p: Decode) -> None:
        super().__init__(b, p)
        self.max_heads = 16 if p.head_dim <= 128 else 8
        self.align = 8 * p.kv_dtype.bytes
        self.atom = largest_warp_atom(b.target, p.operand_dtype)

    def start(self, heads: int) -> None:
        b, words = self.b, self.align // 4
        # A quad is four neighbouring lanes, which share a row of every fragment.
        self.heads, self.quad, self.in_quad = heads, b.lane // 4, b.lane % 4
        self.key_vectors = list(self._vectors(self.in_quad, 4, 8))
        self.value_vectors = list(self._vectors(self.quad, 8, 8))
        self.key_offsets = RowValues({row: self.quad + row for row in (0, 8)})
        self.value_offsets = [self.in_quad * 2 + key for key in (0, 1, 8, 9)]
        self.keys = [[[b.var(u32, 0) for _ in range(words)] for _ in self.key_vectors] for _ in range(2)]
        self.values = [[[b.var(u32, 0) for _ in range(words)] for _ in self.value_vectors] for _ in range(4)]
        self.padded_dim = 64 * len(self.value_vectors)
        self.acc = [RegisterTile.zeros(b, f32, self.padded_dim, 8) for _ in range(0, heads, 8)]
        self.softmax = [ColumnSoftmax(b) for _ in self.acc]

    def load_keys(self, rows: Rows) -> None:
        self._load(self.keys, [rows(offset) for offset in self.key_offsets.values()], self.key_vectors)

    def load_values(self, rows: Rows) -> None:
        self._load(self.values, [rows(offset) for offset in self.value_offsets], self.value_vectors)

    def _load(
        self,
        registers: Sequence[Sequence[Sequence[Var]]],
        rows: Sequence[Pointer],
        vectors: Sequence[HeadVector],
    ) -> None:
        for row, row_registers in zip(rows, registers, strict=True):
            for (base, offset, _), words in zip(vectors, row_registers, strict=True):
                _assign(words, load_words(row + base + offset, len(words), hint=_STREAMED))

    def _pairs(self, rows: Sequence[Sequence[Sequence[Var]]]) -> list[list[Value]]:
        """Each row of the cache as registers that hold two 16-bit elements."""
        stored, dtype = self.p.kv_dtype, self.p.operand_dtype
        return [[pair for vector in row for pair in as_operands(vector, stored, dtype)] for row in rows]

    def load_queries(self, queries: Pointer) -> None:
        self.queries = []
        for first in range(0, self.heads, 8):
            row = queries[minimum(self.quad + first, self.heads - 1)]
            vectors = [
                load_operands(row + base + offset, self.p.operand_dtype, exists)
                for base, offset, exists in self.key_vectors
            ]
            self.queries.append(_k_steps([[pair for vector in vectors for pair in vector]]))

    def multiply_keys(self, exponent: Exponent) -> None:
        keys = _k_steps(self._pairs(self.keys))
        self.scores = []
        for queries in self.queries:
            s = RegisterTile.zeros(self.b, f32, self.tile, 8)
            for k_fragments, q_fragments in zip(keys, queries, strict=True):
                s.mma(self.atom, k_fragments, q_fragments)
            self.scores.append(s.map(exponent, self.key_offsets))

    def multiply_values(self) -> None:
        values = self._pairs(self.values)

        def transposed(row: int, half: int) -> Value:
            """A loaded register holds two elements of one key, but v.T needs one element of two keys."""
            first, second = (values[key][row // 16] for key in (2 * half, 2 * half + 1))
            return permute_bytes(first, second, 0x7632 if row % 16 else 0x5410)

        v_fragments = Fragments.of(self.padded_dim, transposed)
        for s, softmax, acc in zip(self.scores, self.softmax, self.acc, strict=True):
            acc *= softmax.update_max(s)
            acc.mma(self.atom, v_fragments, softmax.weights(s).to_b_operand(self.p.operand_dtype, 0))

    def store(self, partials: SharedPartials) -> None:
        for index, (softmax, acc) in enumerate(zip(self.softmax, self.acc, strict=True)):
            for column in (0, 1):
                result, head = softmax.partial(column, acc), self.in_quad * 2 + (8 * index + column)
                with self.b.when(head < self.heads):
                    _store_partial(partials, head, result, self.value_vectors, self.quad == 0)


def _k_steps(rows: Sequence[Sequence[Value]]) -> list[Fragments]:
    """An operand for each 16 elements along k, from the lane's registers of rows 0, 8 and so on."""
    return [
        Fragments({(8 * i, half): row[first + half] for i, row in enumerate(rows) for half in (0, 1)})
        for first in range(0, len(rows[0]), 2)
    ]


class CudaCoreWarp(Warp):
    """f32 arithmetic, for any head_dim. All the lanes share each key, and reduce its q.k by shuffles."""

    def __init__(self, b: Builder, p: Decode) -> None:
        super().__init__(b, p)
        # The widest vector that divides a head and still keeps more than half of the lanes busy.
        self.width = next(n for n in (4, 2, 1) if p.head_dim % n == 0 and (n == 1 or p.head_dim > 16 * n))
        self.align = self.width * p.kv_dtype.bytes
        self.tile, self.max_heads = (4, 8) if p.head_dim <= 128 else (2, 4)

    def start(self, heads: int) -> None:
        self.vectors = list(self._vectors(self.b.lane, 32, self.width))
        self.keys, self.values, self.acc = (
            [[self.b.var(f32, 0.0) for _ in range(self.width * len(self.vectors))] for _ in range(rows)]
            for rows in (self.tile, self.tile, heads)
        )
        self.softmax = OnlineSoftmax(self.b, range(heads))

    def _load(self, row: Pointer) -> list[Value]:
        return [
            element
            for base, offset, exists in self.vectors
            for element in load_floats(row + base + offset, self.width, exists)
        ]

    def load_keys(self, rows: Rows) -> None:
        for offset, key in enumerate(self.keys):
            _assign(key, self._load(rows(offset)))

    def load_values(self, rows: Rows) -> None:
        for offset, value in enumerate(self.values):
            _assign(value, self._load(rows(offset)))

    def load_queries(self, queries: Pointer) -> None:
        self.queries = [self._load(queries[head]) for head in range(len(self.acc))]

    def multiply_keys(self, exponent: Exponent) -> None:
        self.scores = [
            [exponent(warp_reduce(dot(query, key)), offset) for offset, key in enumerate(self.keys)]
            for query in self.queries
        ]

    def multiply_values(self) -> None:
        for head, (s, acc) in enumerate(zip(self.scores, self.acc, strict=True)):
            correction = self.softmax.update_max(head, s)
            weights = self.softmax.weights(head, s)
            for register, *column in zip(acc, *self.values, strict=True):
                register.set(dot(weights, column, register * correction))

    def store(self, partials: SharedPartials) -> None:
        for head, acc in enumerate(self.acc):
            _store_partial(partials, head, self.softmax.partial(head, acc), self.vectors, self.b.lane == 0)


def choose_warp(b: Builder, p: Decode) -> Warp:
    suits = p.kv_dtype != f32 and p.head_dim % 8 == 0
    exists = largest_warp_atom(b.target, p.operand_dtype).exists_on(b.target)
    return TensorCoreWarp(b, p) if suits and exists else CudaCoreWarp(b, p)
