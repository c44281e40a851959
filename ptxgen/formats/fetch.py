"""Device functions for the formats: reading a block's bytes at any alignment, and picking bits from them."""

from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import cast

from ptxgen.blocks.vectors import load_words
from ptxgen.dtypes import f16, f32, u8, u16, u32
from ptxgen.ptx import Builder, Pointer, Value, permute_bytes
from ptxgen.ptx.code import Code
from ptxgen.ptx.residue import Residue


def every_byte(mask: int) -> int:
    return mask * 0x01010101


def fetch_words(pointer: Pointer, count: int) -> list[Value]:
    """`count` u32s from any address.

    In shared memory it reads the aligned words that hold them. In global memory those could reach past the
    buffer, so it uses narrower loads.
    """
    if pointer.alignment >= 4:
        return load_words(pointer, count)
    if pointer.space == "global":
        narrow = pointer.cast(u16 if pointer.alignment == 2 else u8)
        each = 4 // narrow.dtype.bytes
        shifted = [narrow[i].load() << i % each * narrow.dtype.bits for i in range(count * each)]
        return [reduce(or_, shifted[i : i + each]) for i in range(0, len(shifted), each)]
    skew = pointer.residue.modulo(4)
    shift: Value | int
    if skew is not None:
        words, shift = load_words(pointer.cast(u8) + -skew, count + 1), 8 * skew
    else:
        # The last word is found from the last byte, since an aligned address needs no further word.
        words = [*load_words(_word_at(pointer, 0), count), _word_at(pointer, 4 * count - 1).load()]
        shift = (pointer.base + pointer.offset % 4) * 8
    return [
        pointer.base.code.asm("shf.r.wrap.b32", low, high, shift, returns=u32)
        for low, high in pairwise(words)
    ]


def _word_at(pointer: Pointer, offset: int) -> Pointer:
    """The aligned word that holds a byte. Whole words stay in the offset, so that neighbours share a base."""
    whole, rest = divmod(pointer.offset + offset, 4)
    base = (pointer.base + rest & 0xFFFFFFFC).known(Residue.multiple_of(4))
    return replace(pointer, base=base, offset=4 * whole, extent=None).cast(u32)


def fetch_half(pointer: Pointer) -> Value:
    """Load an f16 field, and widen it to f32."""
    return pointer.cast(f16).load().to(f32)


def byte_of(word: Value, index: int) -> Value:
    return word >> 8 * index & 0xFF


def dot_byte(word: Value, index: int) -> Value:
    """`byte_of` as a dot product, for decoders that keep the ALU busy: it runs on another pipe."""
    return word.code.asm("dp4a.u32.u32", word, 1 << 8 * index, 0, returns=u32)


def bits_at(words: list[Value], shift: int, bits: int, to: int = 0) -> list[Value]:
    """From each byte, the field of `bits` bits at `shift`, moved to bit `to`."""
    mask = every_byte((1 << bits) - 1 << to)
    return [(word >> shift - to if shift >= to else word << to - shift) & mask for word in words]


def spread_fields(word: Value, bits: int) -> Value:
    """The word's lowest four fields of `bits` bits, each in a byte of its own."""
    field = (1 << bits) - 1
    if bits == 1:
        return (word & 15) * 0x00204081 & every_byte(1)
    pairs = permute_bytes(word, word << 16 - 2 * bits, 0x7610)
    return pairs & 0x00010001 * field | pairs << 8 - bits & 0x01000100 * field


def in_register(code: Code, constant: int) -> Value:
    """A constant that ptxas cannot recognise. It would copy a known one to a register before every `prmt`."""
    zero = cast(Builder, code).special("lanemask_lt") >> 31
    return zero + constant


def look_up_nibbles(low: Value, high: Value | int, nibbles: Value) -> list[Value]:
    """Two words of the bytes that eight nibbles pick, as `permute_bytes` does."""
    # A dot product does the shift, since permutations keep the ALU busy and it runs on another pipe.
    upper = nibbles.code.asm("dp2a.lo.u32.u32", nibbles, 0x0100, 0, returns=u32)
    return [permute_bytes(low, high, selector) for selector in (nibbles, upper)]


def top_bit_masks(word: Value) -> Value:
    """All ones in each byte whose top bit is set, and zeros in the others."""
    return permute_bytes(word, 0, 0xBA98)


def merged(low: list[Value], high: list[Value]) -> list[Value]:
    return [a | b for a, b in zip(low, high, strict=True)]
