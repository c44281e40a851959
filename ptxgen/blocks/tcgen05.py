"""Blackwell's asynchronous matrix instruction, and the tensor memory that holds its accumulators (sm_100a).

One thread issues `multiply` on tiles in shared memory, and `commit` arrives at an mbarrier when they end.
Other warps then `load` the accumulators. A barrier orders such instructions only between `before_sync` and
`after_sync`. With `ctas=2`, the even CTA of a pair issues each MMA for both, and each holds half of a's rows,
half of b's, and its own rows of the accumulators.
"""

from __future__ import annotations

from dataclasses import dataclass

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.mma import Atom
from ptxgen.blocks.register_tile import RegisterTile
from ptxgen.blocks.wgmma import Descriptor
from ptxgen.dtypes import DType, f16, f32, pred, s32, u16, u32
from ptxgen.ptx import Builder, Index, Pointer, Value

LANES = 128
"""The lanes of tensor memory. Each holds a row of accumulators. Warp w of a warpgroup can reach only
the 32 lanes from lane 32w on."""

_MIN_COLUMNS = 32
_LANE_STEP = 1 << 16
_DESCRIPTOR_VERSION = 1 << 46
_OPERANDS = {"f16": 0, "bf16": 1, "tf32": 2, "e4m3": 0, "e5m2": 1, "u8": 0, "s8": 1}
_ACCUMULATORS = {f16: 0, f32: 1, s32: 2}


@dataclass(frozen=True)
class TensorMemoryColumns:
    """Columns of tensor memory, in all its lanes. One whole warp of each CTA allocates and frees them."""

    b: Builder
    columns: int
    ctas: int
    result: Pointer

    @staticmethod
    def declare(b: Builder, columns: int, ctas: int = 1) -> TensorMemoryColumns:
        rounded = max(1 << (columns - 1).bit_length(), _MIN_COLUMNS)
        return TensorMemoryColumns(b, rounded, ctas, b.shared("tensor_memory", u32, (1,)))

    def allocate(self) -> None:
        """Allocate, and give up the right to allocate again. A pair's other CTA must have started."""
        group = f"cta_group::{self.ctas}.sync.aligned"
        self.b.asm(f"tcgen05.alloc.{group}.shared::cta.b32", self.result, self.columns)
        self.b.asm(f"tcgen05.relinquish_alloc_permit.{group}")

    def address(self) -> Value:
        """The address of the first column's lane 0. A barrier must come between `allocate` and this."""
        return self.result.load()

    def free(self) -> None:
        """A barrier must come between this and every access, by either CTA of a pair."""
        self.b.asm(f"tcgen05.dealloc.cta_group::{self.ctas}.sync.aligned.b32", self.address(), self.columns)


def multiply(atom: Atom, acc: Value, a: Descriptor, b: Descriptor, accumulate: Value | bool = True) -> None:
    """Start acc = a · b, plus the old acc if `accumulate`. `acc` is an address in tensor memory."""
    code = acc.code
    described = _ACCUMULATORS[atom.sums] << 4 | _OPERANDS[atom.a] << 7 | _OPERANDS[atom.b] << 10
    described |= a.transposed << 15 | b.transposed << 16 | atom.n // 8 << 17 | atom.m // 16 << 24
    operands = (each.register(_DESCRIPTOR_VERSION) for each in (a, b))
    adds = accumulate if isinstance(accumulate, Value) else code.value(int(accumulate), pred)
    code.asm(atom.opcode, (acc,), *operands, code.value(described, u32), adds)


def commit(barrier: MBarrier, ctas: int = 1, multicast: int = 1) -> None:
    """Arrive once this thread's MMAs so far are done, in each of the cluster's first `multicast` CTAs."""
    b, opcode = barrier.b, f"tcgen05.commit.cta_group::{ctas}.mbarrier::arrive::one.shared::cluster"
    if multicast > 1:
        b.asm(f"{opcode}.multicast::cluster.b64", barrier.pointer, b.value((1 << multicast) - 1, u16))
    else:
        b.asm(f"{opcode}.b64", barrier.pointer)


def load(acc: Value, first_row: Index, columns: int, dtype: DType) -> RegisterTile:
    """A warp's 16 rows of 32-bit accumulators, in the layout of `mma.sync`'s. This waits for them."""
    code, start, registers = acc.code, acc + first_row * _LANE_STEP, list[Value]()
    while (done := 2 * len(registers)) < columns:
        count = 1 << min((columns - done) // 8, 16).bit_length() - 1
        opcode = f"tcgen05.ld.sync.aligned.16x256b.x{count}.b32"
        registers += code.asm(opcode, (start + done,), returns=[dtype] * (4 * count))
    code.asm("tcgen05.wait::ld.sync.aligned")
    return RegisterTile.of(16, columns, lambda row, column: registers[column // 2 + row // 4 :][:2])


def before_sync(b: Builder) -> None:
    """Order this thread's `load`s before the barrier that follows. `commit` needs none."""
    b.asm("tcgen05.fence::before_thread_sync")


def after_sync(b: Builder) -> None:
    """Order this thread's next `multiply`s and `load`s after the barrier that it has just passed."""
    b.asm("tcgen05.fence::after_thread_sync")
