"""Packed sequences (varlen), each with a slot in a pool of states.

The tokens before the first offset, and those after the last, count as two more sequences, which have no slot.
A kernel gives zeros for a sequence without a slot, so padding needs no code of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ptxgen import options
from ptxgen.blocks.reduce import count_lanes
from ptxgen.dtypes import DType, bf16, s32, s64, u32
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Pointer, Value, maximum, minimum, select
from ptxgen.ptx.pointers import dense_strides
from ptxgen.registry.common.indices import load_index

MAX_TOKENS = 1 << 30

_INDEX_TYPES = {"none": None, "s32": s32, "s64": s64}


@dataclass(frozen=True)
class SequenceOptions:
    tokens: int = options.count(4, "The tokens that verify and bench try. Any count works.", 1, MAX_TOKENS)
    batch_size: int = options.count(1, "The sequences that they try, with offsets. Any count works.")
    dtype: DType = options.element_type(bf16, "The type of the activations.")
    offsets_dtype: DType | None = options.choice(
        None, "The type of offsets. With none, each token is a sequence of its own.", _INDEX_TYPES
    )
    slots_dtype: DType | None = options.choice(
        None, "The type of slots. With none, sequence i has slot i.", _INDEX_TYPES
    )


class TokenRange(NamedTuple):
    """Some or all of one sequence's tokens."""

    first: Value
    end: Value
    slot: Value
    has_slot: Value


class PackedSequences:
    """Declares the counts, `offsets` and `slots`. No value in those arrays leads outside a buffer."""

    def __init__(self, b: Builder, p: SequenceOptions) -> None:
        self.b = b
        self.tokens, self.pool_size = b.size("tokens", MAX_TOKENS), b.size("pool_size")
        self.batch = b.size("batch", MAX_TOKENS) if p.offsets_dtype else self.tokens
        self.offsets = p.offsets_dtype and b.input("offsets", p.offsets_dtype, (self.batch + 1,))
        self.slots = p.slots_dtype and b.input("slots", p.slots_dtype, (self.batch,))
        self.count: Size = self.batch + 2 if self.offsets else self.tokens
        """With the two sequences of padding, which are the first and the last."""

    def per_token(self, name: str, row: Sequence[int], dtype: DType, width: int = 1) -> dict[str, Any]:
        """The layout of an array whose rows may lie apart, and are read `width` elements at a time."""
        return self._layout(name, self.tokens, row, dtype, width)

    def per_slot(self, name: str, row: Sequence[int], dtype: DType, width: int = 1) -> dict[str, Any]:
        return self._layout(name, self.pool_size, row, dtype, width)

    def _layout(self, name: str, rows: Size, row: Sequence[int], dtype: DType, width: int) -> dict[str, Any]:
        strides = self.b.size(f"{name}_stride", multiple_of=width), *dense_strides(row)
        return {"dtype": dtype, "shape": (rows, *row), "strides": strides, "align": width * dtype.bytes}

    def __getitem__(self, index: Value) -> TokenRange:
        if self.offsets:
            first, sequence = self._start(self.offsets, index), index - 1
            end = maximum(self._start(self.offsets, index + 1), first)
        else:
            first, end, sequence = index, index + 1, index
        is_real = sequence < self.batch
        slot = load_index(self.slots[sequence], is_real).view(u32) if self.slots else sequence
        return TokenRange(first, end, slot, is_real & (slot < self.pool_size))

    def padding_last(self, index: Value) -> Value:
        """An order for the CTAs of a grid, in which none with work waits for an SM behind one without."""
        return select(index > self.batch, 0, index + 1) if self.offsets else index

    def _start(self, offsets: Pointer, index: Value) -> Value:
        offset = maximum(load_index(offsets[index - 1], index - 1 <= self.batch), 0).view(u32)
        return minimum(select(index > self.batch + 1, MAX_TOKENS, offset), self.tokens)

    def tile_count(self, size: int) -> Size:
        """Sequence i numbers its tiles of `size` tokens from first // size + i, which needs no prefix sum."""
        return self.tokens // size + self.count

    def find_tile(self, tile: Value, size: int) -> tuple[TokenRange, Value]:
        """A tile's sequence and first token, which is past the end if the number is unused.

        It is a 32-ary search, so the whole warp must take part.
        """
        b, count = self.b, self.b.value(self.count)
        assert self.offsets
        low, span = b.var(u32, 0), b.var(u32, count)
        with b.loop("search") as leave:
            step = (span + 31) // 32
            trial = low + b.lane * step
            is_reached = (trial < count) & (self._start(self.offsets, trial) // size + trial <= tile)
            low += (maximum(count_lanes(b, is_reached)[1], 1) - 1) * step
            span.set(step)
            leave(step == 1)
        sequence = self[low]
        within = minimum(tile - (sequence.first // size + low), MAX_TOKENS // size)
        return sequence, sequence.first + within * size
