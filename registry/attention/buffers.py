"""Declaring the arrays that the attention kernels share: heads with run-time strides, and the KV cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ptxgen.blocks.vectors import load_words, narrow, widen
from ptxgen.dtypes import DType, f32, s32, s64, u16, u32
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum, select, unpack
from ptxgen.registry.attention.parameters import Heads, Scoring
from ptxgen.registry.common.indices import load_index

MAX_LENGTH = 2**29
"""The limit on a sequence's length. It is small enough that the sum of two lengths fits in an s32."""


def run_time_strides(b: Builder, name: str, axes: Sequence[str], dtype: DType, align: int) -> list[Size]:
    """Declare a stride for each of `axes`. The last stride, along head_dim, is always 1."""
    multiple = max(1, align // dtype.bytes)
    return [*(b.size(f"{name}_{axis}_stride", multiple_of=multiple) for axis in axes), 1]


def declare_indices(b: Builder, p: Heads, name: str, shape: Sequence[Size], early: bool = False) -> Pointer:
    return b.input(name, s64 if name in p.int64 else s32, shape, read_early=early)


def clamped(count: Value, limit: Index) -> Value:
    """A signed count from the caller, clamped to a u32 from 0 to `limit`."""
    return minimum(maximum(count, 0).view(u32), limit)


def cache_scales(b: Builder, p: Heads) -> tuple[Value | float, Value | float]:
    """The factors that dequantise an FP8 cache's keys and values. For other caches they are 1."""
    if not p.scaled_cache:
        return 1.0, 1.0
    k_scale, v_scale = (b.scalar(f"{name}_scale", f32, default=1.0, min=1e-20, max=1e20) for name in "kv")
    return k_scale, v_scale


@dataclass(frozen=True)
class Caches:
    """The KV cache as [pages, n_kv_heads, keys, head_dim]. If contiguous, each sequence is one page."""

    b: Builder
    k: Pointer
    v: Pointer
    table: Pointer | None = None

    @property
    def page_size(self) -> Size:
        return self.k.shape[2]

    def capacity(self) -> Value:
        """The maximum length of a sequence. With an empty pool of pages it is 0, whatever the table says."""
        if self.table is None:
            return self.b.value(self.page_size)
        return select(
            self.b.value(self.k.shape[0]) == 0, 0, self.b.value(self.table.shape[1]) * self.page_size
        )

    def listed_page(self, sequence: Index, key: Value, where: Value | None = None) -> Index:
        """The block table's entry for a key below the capacity. It is unchecked: see `within_pool`."""
        if self.table is None:
            return sequence
        return load_index(self.table[sequence, key // self.page_size], where).view(u32)

    def within_pool(self, page: Index) -> Index:
        """Clamp a page id, so that one that is out of range reads the last page."""
        return page if self.table is None else minimum(page, self.b.value(self.k.shape[0]) - 1)

    def row(self, key: Value) -> Value:
        """A key's offset in its page."""
        return key if self.table is None else key % self.page_size


def declare_caches(
    b: Builder,
    p: Scoring,
    batch: Size,
    align: int,
    max_length: int,
    written: bool = False,
    early: bool = False,
) -> Caches:
    if p.plain:
        shape: tuple[Size, ...] = (p.n_kv_heads, max_length, p.head_dim)
        strides = None
    else:
        pages = b.size("pages") if p.page_size else batch
        shape = (pages, p.n_kv_heads, p.page_size or b.size("capacity", max_length), p.head_dim)
        strides = run_time_strides(b, "cache", ("page", "head", "key"), p.kv_dtype, align)
    declare = b.inout if written else b.input
    k, v = (
        declare(name, p.kv_dtype, shape, strides=strides, align=align, read_early=early)
        for name in ("k_cache", "v_cache")
    )
    if p.plain:
        return Caches(b, *(cache.cast(p.kv_dtype, (1, *shape)) for cache in (k, v)))
    if not p.page_size:
        return Caches(b, k, v)
    width = b.size("table_width", math.ceil(max_length / p.page_size))
    return Caches(b, k, v, declare_indices(b, p, "block_table", (batch, width), early))


def load_operands(pointer: Pointer, dtype: DType, where: Value | None = None) -> list[Value]:
    """Eight neighbouring elements of any float type, as four pairs of the 16-bit `dtype`."""
    return as_operands(load_words(pointer, 2 * pointer.dtype.bytes, where), pointer.dtype, dtype)


def as_operands(words: Sequence[Value], stored: DType, dtype: DType) -> list[Value]:
    """Words of `stored` elements as pairs of the 16-bit `dtype`, which for FP8 is f16."""
    if stored == dtype:
        return list(words)
    if stored.bits == 8:
        pairs = [pair for word in words for pair in unpack(word, u16)]
        return [pair.code.asm(f"cvt.rn.f16x2.{stored}x2", pair, returns=u32) for pair in pairs]
    return narrow([value for word in words for value in widen(word, stored)], dtype)
