"""Moving vectors of elements between memory and f32 registers, in the widest accesses that are aligned."""

from collections.abc import Sequence
from itertools import chain

from ptxgen.dtypes import DType, bf16, f16, f32, u32
from ptxgen.ptx import Pointer, Value, pack, unpack

VECTOR_BYTES = 16


def access_width(pointer: Pointer, nbytes: int) -> int:
    """The bytes of each access, when `nbytes` are moved in equal, aligned accesses."""
    return min(pointer.alignment, nbytes & -nbytes, VECTOR_BYTES)


def load_words(pointer: Pointer, count: int, where: Value | None = None, hint: str = "") -> list[Value]:
    """`count` u32s from a 4-byte aligned address. Threads that `where` excludes get zeros."""
    words, each = pointer.cast(u32), max(1, access_width(pointer, 4 * count) // 4)
    return list(chain(*(words[i].load_vector(each, where, hint=hint) for i in range(0, count, each))))


def store_words(
    pointer: Pointer, values: Sequence[Value], where: Value | None = None, hint: str = ""
) -> None:
    words, each = pointer.cast(u32), max(1, access_width(pointer, 4 * len(values)) // 4)
    for i in range(0, len(values), each):
        words[i].store([value.view(u32) for value in values[i : i + each]], where, hint)


def widen(word: Value, dtype: DType) -> list[Value]:
    """The f32 values of the one f32, or the two f16 or bf16, that a word holds."""
    if dtype == bf16:
        return [(word.view(u32) << 16).view(f32), (word.view(u32) & 0xFFFF0000).view(f32)]
    return [half.to(f32) for half in unpack(word, f16)] if dtype == f16 else [word.view(f32)]


def narrow(values: Sequence[Value], dtype: DType) -> list[Value]:
    """f32 values as words of f32, f16 or bf16, rounded to nearest even."""
    if dtype == f32:
        return [value.view(u32) for value in values]
    code, opcode = values[0].code, f"cvt.rn.{dtype}x2.f32"
    pairs = zip(values[::2], values[1::2], strict=True)
    if code.supports(opcode):
        return [code.asm(opcode, high, low, returns=u32) for low, high in pairs]
    return [pack([low.to(dtype), high.to(dtype)], u32) for low, high in pairs]


def load_floats(pointer: Pointer, count: int, where: Value | None = None, hint: str = "") -> list[Value]:
    """`count` neighbouring f32, f16 or bf16 elements, as f32. Threads that `where` excludes get zeros."""
    nbytes = count * pointer.dtype.bytes
    if access_width(pointer, nbytes) < 4:
        return [(pointer + i).load(where, hint=hint).to(f32) for i in range(count)]
    return list(
        chain(*(widen(word, pointer.dtype) for word in load_words(pointer, nbytes // 4, where, hint)))
    )


def store_floats(pointer: Pointer, values: Sequence[Value], where: Value | None = None) -> None:
    """Store f32 values as neighbouring elements of the pointer's type."""
    if access_width(pointer, len(values) * pointer.dtype.bytes) < 4:
        for i, value in enumerate(values):
            (pointer + i).store(value.to(pointer.dtype), where)
    else:
        store_words(pointer, narrow(values, pointer.dtype), where)
