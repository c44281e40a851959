"""The k largest elements of each row, in order.

A search finds a threshold that leaves few more than k candidates. They gather in one CTA's shared memory,
where a bitonic sort orders them.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ptxgen import options
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.reduction_group import merge_each
from ptxgen.blocks.row_tile import RowLaunch, RowTile, RowVectors
from ptxgen.dtypes import Array, DType, s32, s64, u32, u64
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer, Value, maximum, minimum, pack, select, unpack
from ptxgen.registry.common.row_options import MAX_ROW_LENGTH, ElementsPerThread, RowBuffers, RowOptions
from ptxgen.registry.common.sizes import next_power_of_two
from ptxgen.registry.sampling.threshold import find_threshold, to_ordinal
from ptxgen.variant import Family

MAX_K = 2048

_PER_THREAD = ElementsPerThread(small_m=8, large_m=32, limit=64)
_MIN_THREADS, _MAX_THREADS = 64, 512
_PADDING = -(2**31)
"""This fills a row's last vector. It is below the ordinal of every number."""


@dataclass(frozen=True)
class TopK(RowOptions):
    length: int = options.count(32000, "The elements in a row.", at_most=MAX_ROW_LENGTH)
    k: int = options.count(20, "How many to give.", at_most=MAX_K)
    index_dtype: DType = options.element_type(s32, "The type of the indices.", (s32, s64))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k > self.length:
            raise UsageError(f"k is {self.k}, but a row has only {self.length} elements.")

    @property
    def capacity(self) -> int:
        """How many candidates the list holds, a power of two. Spare room lets the search end sooner."""
        return max(next_power_of_two(min(self.k * 5 // 4, self.length)), 64)


def top_k(b: Builder, p: TopK) -> None:
    buffers = RowBuffers(b, p, p.length)
    x = buffers.input("x")
    values, indices = (
        b.output(name, dtype, **buffers.layout(name, p.k))
        for name, dtype in (("values", p.dtype), ("indices", p.index_dtype))
    )
    sorters = _MIN_THREADS if p.threads else min(max(p.capacity // 4, _MIN_THREADS), _MAX_THREADS)
    schedule = p.schedule(b, p.length, _PER_THREAD, min_threads=sorters)
    rows = RowLaunch(b, schedule, buffers.rows.count, resident_blocks=_MAX_THREADS // schedule.threads)
    index = buffers.rows.index(rows.index)
    row = rows.load(x[index]).map(to_ordinal)
    candidates = Candidates(rows, p.capacity)

    b.comment("Search for a threshold")
    threshold, end = _cut(row, p) if p.length > p.capacity else (b.value(_PADDING, s32), b.value(0))

    b.comment("Gather the candidates")
    rows.group.sync()
    for vectors in rows.spans("gather"):
        ordinals = _by_offset(row, vectors)
        with b.when(tree_reduce(list(ordinals.values()), maximum) >= threshold, "all_below"):
            left = (end - vectors[0].base).view(s32)
            wanted = {
                i: (ordinal > threshold) | (ordinal == threshold) & (left > i)
                for i, ordinal in ordinals.items()
            }
            candidates.add(vectors[0].base, ordinals, wanted)
    rows.group.sync()
    b.exit(rows.group.rank >= b.threads)

    b.comment("Sort them, and store the first k")
    candidates.sort()
    for i in b.range(b.thread.x, p.k, b.threads, name="store"):
        column = candidates.column(i)
        values[(*index, i)].store(x[(*index, column)].load())
        indices[(*index, i)].store(column.to(p.index_dtype))


def _by_offset(row: RowTile, vectors: RowVectors) -> dict[int, Value]:
    """A thread's ordinals, by their distance from the `base` that its vectors share."""
    return {v.offset + i: ordinal for v in vectors for i, ordinal in enumerate(v.padded(row, _PADDING))}


def _cut(row: RowTile, p: TopK) -> tuple[Value, Value]:
    """Find the threshold, and the column from which elements that only equal it are left out."""
    b = row.rows.b
    (row_max,) = row.reduce(lambda values: [tree_reduce(values, maximum)], merge_each(maximum), _PADDING)
    found = find_threshold(row, (p.k, p.capacity), (b.value(_PADDING + 1, s32), row_max), _PADDING)

    def count_ties(vectors: RowVectors, end: Value) -> list[Value]:
        left, count = (end - vectors[0].base).view(s32), b.var(u32, 0)
        for offset, ordinal in _by_offset(row, vectors).items():
            count.set(count + 1, where=select(left > offset, ordinal, _PADDING) == found.ordinal)
        return [count]

    end = b.var(u32, select(found.reaching <= p.capacity, p.length, 0))
    with b.when((found.reaching > p.capacity) & (found.exceeding < p.k), "few_ties"):
        b.comment("Ties: there are too many, so bisect for a column that enough of them come before")
        low, high = b.var(u32, 0), b.var(u32, p.length)
        with b.loop("ties") as leave:
            end.set((low + high) // 2)
            (ties,) = row.rows.reduce(lambda vectors: count_ties(vectors, end), merge_each(operator.add))
            count = found.exceeding + ties
            leave((count >= p.k) & (count <= p.capacity))
            low.set(end, where=count < p.k)
            high.set(end, where=count >= p.k)
    return found.ordinal, end


class Candidates:
    """A list in the shared memory of a group's first CTA. Entries sort by ordinal, then by column."""

    def __init__(self, rows: RowLaunch, capacity: int) -> None:
        self.b, self._is_remote = rows.b, rows.group.ctas > 1
        self._entries = self.b.shared("candidates", s64, (capacity,))
        self._count = self.b.shared("count", u32, (1,))
        self._count.store(0, where=self.b.thread.x == 0)

    def add(self, base: Value, ordinals: Mapping[int, Value], wanted: Mapping[int, Value]) -> None:
        """Append the `wanted` elements. Both mappings are keyed by the column's offset from `base`.

        The reduction group must sync before and after this.
        """
        b, space = self.b, "shared::cluster" if self._is_remote else "shared"
        opcode = f"atom.{'relaxed.cluster.' * self._is_remote}{space}.add.u32"
        count = tree_reduce([is_wanted.to(u32) for is_wanted in wanted.values()])
        first = b.asm(opcode, (self._address(self._count),), count, returns=u32)
        address = b.var(u32, self._address(self._entries) + first * s64.bytes)
        for offset, ordinal in ordinals.items():
            entry = pack([~(base + offset), ordinal.view(u32)], u64)
            b.asm(f"st.{space}.b64", (address,), entry, where=wanted[offset])
            address.set(address + s64.bytes, where=wanted[offset])

    def _address(self, pointer: Pointer) -> Value:
        if self._is_remote:
            return self.b.asm("mapa.shared::cluster.u32", pointer.address, 0, returns=u32)
        return pointer.address

    def sort(self) -> None:
        """Sort best first. Every exchange of this bitonic network goes one way, so no padding is needed."""
        b, count = self.b, self._count.load()
        run, distance = b.var(u32, 1), b.var(u32, 1)
        with b.loop("sort") as leave:
            leave(run >= count)
            for pair in b.range(b.thread.x, (count + distance) // 2, b.threads, name="pairs"):
                first = 2 * pair - (pair & distance - 1)
                second = first ^ select(distance == run, 2 * run - 1, distance)
                with b.when(second < count):
                    one, other = self._entries[first].load(), self._entries[second].load()
                    self._entries[first].store(maximum(one, other))
                    self._entries[second].store(minimum(one, other))
            b.barrier()
            is_merged = distance == 1
            run.set(2 * run, where=is_merged)
            distance.set(select(is_merged, run, distance >> 1))

    def column(self, rank: Value) -> Value:
        return ~unpack(self._entries[rank].load(), u32)[0]


def reference(p: TopK, x: Array, **strides: int) -> dict[str, Array]:
    indices = np.lexsort((-x, ~np.isnan(x)))[..., : p.k]
    return {"values": np.take_along_axis(x, indices, -1), "indices": indices}


TOP_K = Family(TopK, top_k, reference, sample=lambda p, rng: p.sample_sizes, limit=lambda p: 0.0)
