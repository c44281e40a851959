"""A batch of CTAs that are simulated together, and sets of its threads."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from ptxgen.device import Dim3, Launch
from ptxgen.dtypes import Array

WARP = 32
_SETS_KEPT = 256


def unravel(index: Array | int, shape: Dim3) -> tuple[Array, Array, Array]:
    """The x, y and z of a linear index."""
    z, y, x = np.unravel_index(index, shape[::-1])
    return np.asarray(x), np.asarray(y), np.asarray(z)


class Batch:
    """Whole clusters of a grid. A thread's *id* is its position in every register's array.

    Ids run over lanes, then CTAs, then a CTA's warps. So warps that play one role in all
    CTAs, such as the producers, have consecutive ids, and their registers are a slice.
    """

    def __init__(self, launch: Launch, clusters: range) -> None:
        self.launch = launch
        self.cluster_shape = launch.cluster or (1, 1, 1)
        self.cluster_size = math.prod(self.cluster_shape)
        x, y, z = (ctas // each for ctas, each in zip(launch.grid, self.cluster_shape, strict=True))
        self.cluster_grid = x, y, z
        self.cta_threads = math.prod(launch.block)
        self.cta_warps = -(-self.cta_threads // WARP)
        self.clusters = len(clusters)
        self.ctas = self.clusters * self.cluster_size
        self.warps = self.ctas * self.cta_warps
        self.size = self.warps * WARP

        ids = np.arange(self.size)
        self.cta = ids // WARP % self.ctas
        """Each thread's CTA, as a position in this batch. It and the next three arrays are indexed by id."""
        self.thread = ids // (WARP * self.ctas) * WARP + ids % WARP
        self.rank = self.cta % self.cluster_size
        self.cluster = clusters.start + self.cta // self.cluster_size

        self._sets: dict[int, Threads] = {}
        self.all = self.where(self.thread < self.cta_threads)

    def cta_index(self) -> list[Array]:
        """%ctaid: its x, y and z for each id."""
        outer, inner = unravel(self.cluster, self.cluster_grid), unravel(self.rank, self.cluster_shape)
        return [o * size + i for o, size, i in zip(outer, self.cluster_shape, inner, strict=True)]

    def thread_index(self) -> tuple[Array, Array, Array]:
        return unravel(self.thread % self.cta_threads, self.launch.block)

    def coordinates(self, thread: int) -> tuple[Dim3, Dim3]:
        """The %ctaid and %tid of an id."""
        (bx, by, bz), (x, y, z) = (
            (int(axis[thread]) for axis in index) for index in (self.cta_index(), self.thread_index())
        )
        return (bx, by, bz), (x, y, z)

    def threads(self, bits: int) -> Threads:
        """The set whose ids are these bits. Sets are cached, since a loop's iterations reuse the same few."""
        found = self._sets.get(bits)
        if found is None:
            if len(self._sets) >= _SETS_KEPT:
                self._sets.clear()
            found = self._sets[bits] = Threads(self, bits)
        return found

    def where(self, mask: Array) -> Threads:
        return self.threads(int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little"))


class Threads:
    """An immutable set of a batch's threads. An operand's array has one element for each, in order."""

    def __init__(self, batch: Batch, bits: int) -> None:
        self.batch = batch
        self.bits = bits
        self.count = bits.bit_count()

    def __bool__(self) -> bool:
        return self.count > 0

    def __or__(self, other: Threads) -> Threads:
        return self.batch.threads(self.bits | other.bits)

    def __and__(self, other: Threads) -> Threads:
        return self.batch.threads(self.bits & other.bits)

    def __sub__(self, other: Threads) -> Threads:
        return self.batch.threads(self.bits & ~other.bits)

    def where(self, keep: Array) -> Threads:
        kept = np.count_nonzero(keep)
        if kept == keep.size:
            return self
        if not kept:
            return self.batch.threads(0)
        mask = np.zeros(self.batch.size, np.bool_)
        mask[self.index] = keep
        return self.batch.where(mask)

    @cached_property
    def lanes(self) -> Array:
        """For each warp of the batch, a bit for each of its lanes in this set."""
        return np.frombuffer(self.bits.to_bytes(self.batch.size // 8, "little"), np.uint32)

    @cached_property
    def ids(self) -> Array:
        return np.flatnonzero(np.unpackbits(self.lanes.view(np.uint8), bitorder="little"))

    @cached_property
    def index(self) -> slice | Array:
        """Selects these threads from an array indexed by id: a slice if they are consecutive, for speed."""
        end = self.bits.bit_length()
        start = end - self.count
        return slice(start, end) if self.bits >> start == (1 << self.count) - 1 else self.ids

    @cached_property
    def warp(self) -> Array:
        """The warp of each thread."""
        return self.ids // WARP

    @cached_property
    def warps(self) -> Array:
        """The warps that have a thread here."""
        return np.flatnonzero(self.lanes)

    @cached_property
    def whole_warps(self) -> bool:
        return self.count == WARP * len(self.warps)

    @cached_property
    def widened(self) -> Threads:
        """All lanes of these threads' warps."""
        return self.batch.where(np.repeat(self.lanes != 0, WARP))

    @cached_property
    def lane_mask(self) -> Array:
        """For each thread of `widened`, whether it is in this set."""
        return np.unpackbits(self.lanes[self.warps].view(np.uint8), bitorder="little").view(np.bool_)

    @cached_property
    def by_cluster(self) -> list[tuple[int, Array]]:
        """The position in the batch of each cluster that has threads here, and their ids."""
        clusters = self.batch.cta[self.index] // self.batch.cluster_size
        return [(cluster, self.ids[clusters == cluster]) for cluster in np.unique(clusters).tolist()]

    @cached_property
    def ctas(self) -> Array:
        return np.unique(self.warps % self.batch.ctas)
