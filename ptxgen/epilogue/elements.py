"""Moving vectors of any element type that an epilogue knows between memory and f32 registers."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from ptxgen.blocks.vectors import access_width, load_words, narrow, store_floats, store_words, widen
from ptxgen.dtypes import DType, f16, f32, s32, u8, u16, u32
from ptxgen.ptx import Pointer, Value, permute_bytes, unpack


class Fetched(NamedTuple):
    """Loads that are in flight. Nothing waits for them until `floats` is called."""

    registers: list[Value]
    dtype: DType
    packed: bool = False

    def floats(self) -> list[Value]:
        if self.dtype.bits == 8:
            shifts = (0, 8, 16, 24) if self.packed else (0,)
            return [_from_byte(word >> shift, self.dtype) for word in self.registers for shift in shifts]
        if self.packed:
            return list(chain(*(widen(word, self.dtype) for word in self.registers)))
        return [register.to(f32) for register in self.registers]


def fetch(pointer: Pointer, count: int, where: Value | None = None) -> Fetched:
    """`count` neighbours, in the widest aligned accesses. Threads that `where` excludes get zeros."""
    dtype, nbytes = pointer.dtype, count * pointer.dtype.bytes
    if access_width(pointer, nbytes) >= 4:
        return Fetched(load_words(pointer, nbytes // 4, where), dtype, packed=True)
    each = pointer.cast(u8) if dtype.bits == 8 else pointer
    return Fetched([(each + i).load(where) for i in range(count)], dtype)


def store(pointer: Pointer, values: Sequence[Value], where: Value | None = None) -> None:
    dtype = pointer.dtype
    if dtype.bits > 8:
        store_floats(pointer, values, where)
    elif (width := access_width(pointer, len(values))) >= 4:
        store_words(pointer, to_words(values, dtype), where)
    else:
        narrow_pointer = pointer.cast(u16 if width == 2 else u8)
        for i in range(0, len(values), width):
            narrow_pointer[i // width].store(_to_bytes(values[i], values[i + width - 1], dtype), where)


def to_words(values: Sequence[Value], dtype: DType) -> list[Value]:
    """f32 values as the 32-bit words that memory holds."""
    if dtype.bits > 8:
        return narrow(values, dtype)
    pairs = [_to_bytes(low, high, dtype) for low, high in zip(values[::2], values[1::2], strict=True)]
    return [permute_bytes(low, high, 0x5410) for low, high in zip(pairs[::2], pairs[1::2], strict=True)]


def rounded(x: Value, dtype: DType) -> Value:
    """The f32 that `x` would be after a store and a load."""
    return _from_byte(_to_bytes(x, x, dtype), dtype) if dtype.bits == 8 else x.to(dtype).to(f32)


def _to_bytes(low: Value, high: Value, dtype: DType) -> Value:
    """Two saturated values, as the lowest two bytes of a u32."""
    code = low.code
    if dtype.is_float:
        return code.asm(f"cvt.rn.satfinite.{dtype}x2.f32", high, low, returns=u16).to(u32)
    first, second = (code.asm("cvt.rni.sat.s8.f32", x, returns=u32) for x in (low, high))
    return permute_bytes(first, second, 0x0040)


def _from_byte(word: Value, dtype: DType) -> Value:
    """The value of the lowest byte."""
    if dtype.is_integer:
        return ((word << 24).view(s32) >> 24).to(f32)
    halves = word.code.asm(f"cvt.rn.f16x2.{dtype}x2", word.to(u16), returns=u32)
    return unpack(halves, f16)[0].to(f32)
