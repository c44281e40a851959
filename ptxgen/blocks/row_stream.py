"""Streaming k-tiles of a matrix's rows through a ring in shared memory, from producer warps to consumers.

Rows may start at any address. A row's segment is copied as the aligned 16-byte units that hold it, so it has
the same skew (its address modulo 16) in its stage as in global memory. The target decides how: by bulk copies
(sm_90), by `cp.async` (sm_80), or by loads and stores between named barriers (sm_75).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import ClassVar, NamedTuple

from ptxgen.blocks import tma
from ptxgen.blocks.pipeline import Ring, publish_barriers
from ptxgen.blocks.vectors import load_words, store_words
from ptxgen.dtypes import u8, u32, u64
from ptxgen.ptx import Builder, Index, Pointer, Value, minimum, select
from ptxgen.targets import Target

UNIT = 16
ROWS = 16
"""The max number of rows in a stage."""


def pitch(nbytes: int, aligned: bool) -> int:
    """The bytes between rows of a stage. An odd number of units puts eight rows in different banks."""
    return (-(-(nbytes + (0 if aligned else UNIT - 1)) // UNIT) | 1) * UNIT


def skewed(row: Pointer, offset: Value) -> Pointer:
    """Where a segment that starts `offset` bytes into its buffer lies, in its row of a stage."""
    return row if offset.residue.alignment >= UNIT else row + offset % UNIT


class _Units(NamedTuple):
    """The whole units to copy, and the bytes that follow them if the buffer ends inside the next one."""

    source: Pointer
    nbytes: Value | int
    leftover: int
    has_leftover: Value | None


class RowStream(ABC):
    """The consumers are the CTA's first warps, and `producer_warps` more follow them."""

    producer_warps: ClassVar[int] = 4
    lanes: ClassVar[int] = 8
    """The producer threads that share a row."""
    max_stages: ClassVar[int]

    def __init__(self, b: Builder, stages: int, rows: int, row_pitch: int, consumer_warps: int) -> None:
        self.b, self.stages, self.rows, self.pitch = b, stages, rows, row_pitch
        self.consumer_warps = consumer_warps
        self.ring = b.shared("ring", u8, (stages, rows, row_pitch), align=128)

    @staticmethod
    def kind(target: Target) -> type["RowStream"]:
        return BulkStream if target.sm >= 90 else AsyncStream if target.sm >= 80 else PlainStream

    def row(self) -> Value:
        """The row of a stage that this producer thread copies."""
        return (self.b.thread.x - 32 * self.consumer_warps) // self.lanes

    @abstractmethod
    def producing(self, in_flight: int) -> AbstractContextManager[None]:
        """Wrap the producers' `fill` calls in this. Bulk copies keep at most `in_flight` stages pending."""

    def fill(self, buffer: Pointer, total: int, offset: Value, nbytes: Value | int) -> None:
        """Copy this thread's row of the next stage: `nbytes` from `offset` in a buffer of `total` bytes."""
        whole = nbytes % UNIT == 0 if isinstance(nbytes, int) else nbytes.residue.alignment >= UNIT
        if offset.residue.alignment < UNIT or not whole:
            nbytes = (offset.to(u32) % UNIT + nbytes + (UNIT - 1)) & -UNIT
            offset = offset & -UNIT
        has_leftover = None
        if total % UNIT:
            wanted = self.b.value(nbytes)
            nbytes = minimum(total - total % UNIT - offset, wanted.to(u64)).to(u32)
            has_leftover = (nbytes < wanted) & (self.b.thread.x % self.lanes == 0)
        self._copy(_Units(buffer + offset, nbytes, total % UNIT, has_leftover))

    @abstractmethod
    def start_consuming(self) -> None:
        """The consumers call this once, before their first wait."""

    @abstractmethod
    def wait_for_stage(self) -> Value:
        """Wait until the next stage is full, and give its byte offset in the ring."""

    @abstractmethod
    def release_stage(self) -> None:
        """Hand the stage back to the producers. Every consumer calls this when it has finished reading."""

    @abstractmethod
    def _copy(self, units: _Units) -> None: ...

    def _has_row(self) -> Value | None:
        return self.row() < self.rows if self.rows * self.lanes < 32 * self.producer_warps else None

    def _own_units(self, units: _Units) -> tuple[Value, list[tuple[int, Value | None]]]:
        """This thread's first byte in a row, and each of its units as a step from there and a guard."""
        first, stride = self.b.thread.x % self.lanes * UNIT, self.lanes * UNIT
        if isinstance(units.nbytes, int):
            left = [(step, units.nbytes - step) for step in range(0, units.nbytes, stride)]
            return first, [(step, None if rest >= stride else first < rest) for step, rest in left]
        return first, [(step, first + step < units.nbytes) for step in range(0, self.pitch, stride)]


def _store_leftover(to: Pointer, units: _Units) -> None:
    """Copy the last unit byte by byte and pad it with zeros, since a vector would reach past the buffer."""
    source, end = units.source + units.nbytes, to + units.nbytes
    for i in range(UNIT):
        end[i].store(source[i].load() if i < units.leftover else 0)


class _MBarrierStream(RowStream):
    def __init__(self, b: Builder, stages: int, rows: int, row_pitch: int, consumer_warps: int) -> None:
        super().__init__(b, stages, rows, row_pitch, consumer_warps)
        barriers = Ring.declare(b, "ring", stages, consumers=consumer_warps, producers=rows * self.lanes)
        self.slot = barriers.slot()
        publish_barriers(b)

    def start_consuming(self) -> None:
        """Every stage starts out empty."""

    def wait_for_stage(self) -> Value:
        self.slot.wait_full()
        return self.slot.stage * (self.rows * self.pitch)

    def release_stage(self) -> None:
        self.b.sync_warp()
        self.slot.empty.arrive(where=self.b.lane == 0)
        self.slot.advance()


class BulkStream(_MBarrierStream):
    """Two warps issue bulk copies, since a warp issues its lanes' serially and cannot saturate memory."""

    producer_warps, lanes, max_stages = 2, 1, 16

    def row(self) -> Value:
        return self.b.lane * self.producer_warps + (self.b.thread.x // 32 - self.consumer_warps)

    @contextmanager
    def producing(self, in_flight: int) -> Iterator[None]:
        with self.b.when(self._has_row()):
            # The rows are read once, so they should not push anything else out of the cache.
            self.policy = self.b.asm("createpolicy.fractional.L2::evict_first.b64", returns=u64)
            self.oldest = self.slot.ring.slot(behind=in_flight) if in_flight < self.stages else None
            yield

    def release_stage(self) -> None:
        tma.finish_reads(self.b)
        super().release_stage()

    def _copy(self, units: _Units) -> None:
        b, slot = self.b, self.slot
        to, full = self.ring[slot.stage, self.row()], slot.full
        if self.oldest:
            self.oldest.wait_full()
            self.oldest.advance()
        slot.wait_empty()
        if units.leftover:
            with b.when(units.has_leftover, "no_leftover"):
                _store_leftover(to, units)
                tma.publish_writes(b)
        full.arrive_expecting(units.nbytes)
        # sm_90's text can only name the cluster's memory, for which sm_120 would make a slow call.
        space = "cta" if b.target.sm >= 100 else "cluster"
        opcode = f"cp.async.bulk.shared::{space}.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        any_units = b.value(units.nbytes) > 0 if units.leftover else None
        b.asm(opcode, to, units.source, units.nbytes, full.pointer, self.policy, where=any_units)
        slot.advance()


class AsyncStream(_MBarrierStream):
    max_stages = 3
    """With `cp.async`, a deeper ring is slower."""

    @contextmanager
    def producing(self, in_flight: int) -> Iterator[None]:
        with self.b.when(self._has_row()):
            yield
            self.b.asm("cp.async.wait_all")

    def _copy(self, units: _Units) -> None:
        b, slot, opcode = self.b, self.slot, "cp.async.cg.shared.global"
        to = self.ring[slot.stage, self.row()]
        first, steps = self._own_units(units)
        mine, source = to + first, units.source + first
        slot.wait_empty()
        for step, exists in steps:
            b.asm(opcode, mine + step, source + step, UNIT, where=exists)
        if units.leftover:
            # `cp.async` could be told to read less than a unit, but compute-sanitizer counts all of it.
            with b.when(units.has_leftover, "no_leftover"):
                _store_leftover(to, units)
                b.asm("cp.async.wait_all")
                slot.full.arrive()
            with b.otherwise():
                slot.full.arrive_after_copies()
        else:
            slot.full.arrive_after_copies()
        slot.advance()


class PlainStream(RowStream):
    """Each stage takes two named barriers, which leaves one for the kernel."""

    max_stages = 7

    def __init__(self, b: Builder, stages: int, rows: int, row_pitch: int, consumer_warps: int) -> None:
        super().__init__(b, stages, rows, row_pitch, consumer_warps)
        self.current, self._barriers = b.var(u32, 0), b.named_barrier(b.threads, 2 * stages)

    @contextmanager
    def producing(self, in_flight: int) -> Iterator[None]:
        yield
        for stage in range(self.stages):  # match the consumers' last arrivals, so every barrier completes
            self._empty(stage, wait=True)

    def start_consuming(self) -> None:
        for stage in range(self.stages):
            self._empty(stage, wait=False)

    def wait_for_stage(self) -> Value:
        self._full(self.current, wait=True)
        return self.current * (self.rows * self.pitch)

    def release_stage(self) -> None:
        self._empty(self.current, wait=False)
        self._advance()

    def _copy(self, units: _Units) -> None:
        to = self.ring[self.current, self.row()]
        first, steps = self._own_units(units)
        mine, source = to + first, units.source + first
        loaded = [load_words(source + step, 4, exists) for step, exists in steps]
        self._empty(self.current, wait=True)
        with self.b.when(self._has_row()):
            for (step, exists), words in zip(steps, loaded, strict=True):
                store_words(mine + step, words, exists)
            if units.leftover:
                with self.b.when(units.has_leftover, "no_leftover"):
                    _store_leftover(to, units)
        self._full(self.current, wait=False)
        self._advance()

    def _full(self, stage: Index, wait: bool) -> None:
        self._meet(2 * stage, wait)

    def _empty(self, stage: Index, wait: bool) -> None:
        self._meet(2 * stage + 1, wait)

    def _meet(self, index: Index, wait: bool) -> None:
        barrier = self._barriers[index]
        (barrier.sync if wait else barrier.arrive)()

    def _advance(self) -> None:
        self.current.set(select(self.current == self.stages - 1, 0, self.current + 1))
