"""Streaming pieces of a matrix's rows through a ring in shared memory, from producer warps to consumers.

Rows may start at any address. A piece is copied as the aligned 16-byte units that hold it, so it lands in
its slot at the same skew that it has in global memory. The target decides how: by bulk copies (sm_90), by
`cp.async` (sm_80), or by loads and stores between named barriers (sm_75).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.pipeline import Ring, Slot, publish_barriers
from ptxgen.blocks.vectors import load_words, store_words
from ptxgen.dtypes import u8, u32, u64
from ptxgen.ptx import Builder, Pointer, Value, minimum
from ptxgen.targets import Target

UNIT = 16
ROWS = 16
"""The most rows in a stage."""


def pitch(nbytes: int, aligned: bool) -> int:
    """The room for a piece of a row. An odd number of units puts eight rows in different banks."""
    return (-(-(nbytes + (0 if aligned else UNIT - 1)) // UNIT) | 1) * UNIT


def skewed(row: Pointer, offset: Value) -> Pointer:
    """Where a piece that starts `offset` bytes into its buffer lies, in its row of a stage."""
    return row if offset.residue.alignment >= UNIT else row + offset % UNIT


@dataclass(frozen=True)
class _Units:
    """The whole units to copy, and the bytes that follow them if the buffer ends inside the next one."""

    source: Pointer
    nbytes: Value | int
    leftover: int
    has_leftover: Value | None


class RowStream(ABC):
    """The consumers are the block's first warps, and `producer_warps` more follow them."""

    producer_warps = 4
    most_stages = 16

    def __init__(self, b: Builder, stages: int, rows: int, row_pitch: int, consumer_warps: int) -> None:
        self.b, self.rows, self.consumer_warps = b, rows, consumer_warps
        self.stages = b.shared("ring", u8, (stages, rows, row_pitch), align=128)
        self.stage_bytes = rows * row_pitch
        self.lanes = 1 if isinstance(self, BulkStream) else 32 * self.producer_warps // ROWS
        """The producer threads that share a row."""
        self.ring = self._declare_ring(stages)

    @staticmethod
    def kind(target: Target) -> type["RowStream"]:
        return BulkStream if target.sm >= 90 else AsyncStream if target.sm >= 80 else PlainStream

    def row(self) -> Value:
        """The row of a stage that this producer thread copies."""
        return (self.b.thread.x - 32 * self.consumer_warps) // self.lanes

    @contextmanager
    def producing(self) -> Iterator[Slot]:
        slot = self.ring.slot()
        yield slot
        self._finish_producing(slot)

    def fill(self, slot: Slot, buffer: Pointer, total: int, offset: Value, nbytes: Value | int) -> None:
        """Copy this thread's row of the next stage: `nbytes` from `offset` in a buffer of `total` bytes."""
        b = self.b
        if offset.residue.alignment < UNIT or b.value(nbytes).residue.alignment < UNIT:
            nbytes = (offset.to(u32) % UNIT + nbytes + (UNIT - 1)) & ~(UNIT - 1)
            offset = offset & ~(UNIT - 1)
        has_leftover = None
        if total % UNIT:
            wanted = b.value(nbytes)
            nbytes = minimum(total - total % UNIT - offset, wanted.to(u64)).to(u32)
            has_leftover = nbytes < wanted
        self._copy(
            slot,
            self.stages[slot.stage, self.row()],
            _Units(buffer + offset, nbytes, total % UNIT, has_leftover),
        )
        slot.advance()

    def start_consuming(self) -> Slot:
        return self.ring.slot()

    @contextmanager
    def stage(self, slot: Slot) -> Iterator[Value]:
        """Wait for the next stage, give its distance in bytes from the first, and hand it back."""
        slot.wait_full()
        yield slot.stage * self.stage_bytes
        self.b.sync_warp()
        slot.empty.arrive(where=self.b.lane == 0)
        slot.advance()

    def _declare_ring(self, stages: int) -> Ring:
        producers = self.rows * self.lanes
        ring = Ring.declare(self.b, "ring", stages, consumers=self.consumer_warps, producers=producers)
        publish_barriers(self.b)
        return ring

    @abstractmethod
    def _copy(self, slot: Slot, to: Pointer, units: _Units) -> None: ...

    @abstractmethod
    def _finish_producing(self, slot: Slot) -> None: ...

    def _own_units(self, units: _Units) -> tuple[Value, list[tuple[int, Value | None]]]:
        """This thread's first byte in a row, and each of its units as a step from there and a guard."""
        first, stride = self.b.thread.x % self.lanes * UNIT, self.lanes * UNIT
        room = self.stages.shape[2]
        assert isinstance(room, int)
        if isinstance(units.nbytes, int):
            left = [(step, units.nbytes - step) for step in range(0, units.nbytes, stride)]
            return first, [(step, None if rest >= stride else first < rest) for step, rest in left]
        return first, [(step, first + step < units.nbytes) for step in range(0, room, stride)]

    @contextmanager
    def _leftover(self, units: _Units) -> Iterator[None]:
        assert units.has_leftover is not None
        with self.b.when(units.has_leftover & (self.b.thread.x % self.lanes == 0), "no_leftover"):
            yield

    def _store_leftover(self, to: Pointer, units: _Units) -> None:
        """Byte by byte, since a whole unit would reach past the buffer. Zeros complete it."""
        source, end = units.source + units.nbytes, to + units.nbytes
        for i in range(UNIT):
            end[i].store(source[i].load() if i < units.leftover else 0)


class BulkStream(RowStream):
    producer_warps = 1

    def row(self) -> Value:
        """A warp issues its lanes' copies one after another, so the rows are dealt over the warps."""
        return self.b.lane * self.producer_warps + (self.b.thread.x // 32 - self.consumer_warps)

    def _copy(self, slot: Slot, to: Pointer, units: _Units) -> None:
        b = self.b
        slot.wait_empty()
        if units.leftover:
            with self._leftover(units):
                self._store_leftover(to, units)
                b.asm("fence.proxy.async.shared::cta")
        slot.full.arrive_expecting(units.nbytes)
        opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        any_units = b.value(units.nbytes) > 0 if units.leftover else None
        if getattr(self, "evict", False):
            policy = b.asm("createpolicy.fractional.L2::evict_first.b64", returns=u64)
            b.asm(
                opcode + ".L2::cache_hint",
                to,
                units.source,
                units.nbytes,
                slot.full.pointer,
                policy,
                where=any_units,
            )
            return
        b.asm(opcode, to, units.source, units.nbytes, slot.full.pointer, where=any_units)

    @contextmanager
    def producing(self) -> Iterator[Slot]:
        with self.b.when(self.row() < self.rows), super().producing() as slot:
            yield slot

    def _finish_producing(self, slot: Slot) -> None:
        """The copies need no thread to see them home."""


class AsyncStream(RowStream):
    def _copy(self, slot: Slot, to: Pointer, units: _Units) -> None:
        b, opcode = self.b, "cp.async.cg.shared.global"
        first, steps = self._own_units(units)
        mine, source = to + first, units.source + first
        slot.wait_empty()
        for step, exists in steps:
            b.asm(opcode, mine + step, source + step, UNIT, where=exists)
        if units.leftover:
            with self._leftover(units):
                b.asm(opcode, to + units.nbytes, units.source + units.nbytes, UNIT, units.leftover)
        slot.full.arrive_after_copies()

    @contextmanager
    def producing(self) -> Iterator[Slot]:
        with self.b.when(self.row() < self.rows if self.rows < ROWS else None), super().producing() as slot:
            yield slot

    def _finish_producing(self, slot: Slot) -> None:
        self.b.asm("cp.async.wait_all")


class PlainStream(RowStream):
    """Stage s is full at named barrier 2 + 2s, and empty at the next one."""

    most_stages = 7

    def start_consuming(self) -> Slot:
        for stage in range(self.ring.stages):
            self.b.barrier(3 + 2 * stage, wait=False)
        return self.ring.slot()

    @contextmanager
    def stage(self, slot: Slot) -> Iterator[Value]:
        self.b.barrier(2 + 2 * slot.stage, self.b.threads)
        yield slot.stage * self.stage_bytes
        self.b.barrier(3 + 2 * slot.stage, wait=False)
        slot.advance()

    def _declare_ring(self, stages: int) -> Ring:
        unused = MBarrier(self.b, self.stages)
        return Ring(self.b, stages, unused, unused)

    def _copy(self, slot: Slot, to: Pointer, units: _Units) -> None:
        b = self.b
        first, steps = self._own_units(units)
        mine, source = to + first, units.source + first
        loaded = [load_words(source + step, 4, exists) for step, exists in steps]
        b.barrier(3 + 2 * slot.stage, b.threads)
        with b.when(self.row() < self.rows if self.rows < ROWS else None):
            for (step, exists), words in zip(steps, loaded, strict=True):
                store_words(mine + step, words, exists)
            if units.leftover:
                with self._leftover(units):
                    self._store_leftover(to, units)
        b.barrier(2 + 2 * slot.stage, wait=False)

    def _finish_producing(self, slot: Slot) -> None:
        """Meet the consumers' last arrivals, so that no barrier is left half open."""
        for stage in range(self.ring.stages):
            self.b.barrier(3 + 2 * stage, self.b.threads)
