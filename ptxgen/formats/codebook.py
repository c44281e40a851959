"""Formats that look their codes up in a table too large for registers."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Self, cast

from ptxgen.blocks.tile_copy import commit_copies, copy_chunk
from ptxgen.blocks.tiles import CHUNK_BYTES
from ptxgen.dtypes import Array, u8, u32
from ptxgen.formats.base import QuantizedFormat
from ptxgen.ptx import Builder, Pointer, Value, permute_bytes


class CodebookFormat(QuantizedFormat):
    """The codebook lies in global memory, unless a kernel has copied it to shared memory.

    Its entries are single words, since lanes that read wider ones at random would meet more bank conflicts.
    """

    _shared: Pointer | None = None

    @abstractmethod
    def make_codebook(self) -> Array:
        """The entries of the codebook, as u32. Their number is a multiple of four."""

    @cached_property
    def codebook(self) -> Array:
        return self.make_codebook()

    @property
    def codebook_bytes(self) -> int:
        return self.codebook.nbytes

    def with_shared_codebook(self, b: Builder, threads: int) -> Self:
        b.comment(f"Copy the codebook of {self} to shared memory")
        shared, source = b.shared("codebook", u32, self.codebook.shape), self._global(b)
        for chunk in b.range(b.thread.x, self.codebook_bytes // CHUNK_BYTES, threads, name="codebook"):
            copy_chunk(b, shared + 4 * chunk, source + 4 * chunk, None, None)
        commit_copies(b)
        bound = copy.copy(self)
        bound._shared = shared
        return bound

    def look_up(self, indices: Value, high_bytes: Value | None = None, first: int = 0) -> list[Value]:
        """The four entries, counted from entry `first`, whose indices are the bytes of `indices`."""
        if high_bytes is None:
            return [self._entry("dp4a", indices, i, first) for i in range(4)]
        halves = [permute_bytes(indices, high_bytes, pick) for pick in (0x5140, 0x7362)]
        return self.look_up_halves(halves, first)

    def look_up_halves(self, words: Sequence[Value], first: int = 0) -> list[Value]:
        """The same for indices of 16 bits, two in each word."""
        return [self._entry("dp2a.lo", word, i, first) for word in words for i in range(2)]

    def _entry(self, dot: str, indices: Value, which: int, first: int) -> Value:
        """One dot product picks an index from its word, scales it and adds the table's address."""
        b, opcode, factors = cast(Builder, indices.code), f"{dot}.u32.u32", u32.bytes << 8 * which
        if self._shared is None:
            offset = b.asm(opcode, indices, factors, 0, returns=u32).multiple_of(u32.bytes)
            return ((self._global(b).cast(u8) + offset).cast(u32) + first).load(hint="nc")
        address = b.asm(opcode, indices, factors, self._shared.address, returns=u32)
        return (self._shared.at(address.multiple_of(u32.bytes)) + first).load()

    def _global(self, b: Builder) -> Pointer:
        return b.constant(f"{self.name}_codebook", u32, self.codebook)
