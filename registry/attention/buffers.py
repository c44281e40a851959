"""Declaring the arrays that the attention kernels share: heads with run-time strides, and the KV cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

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


class CacheScales:
    """The factors that dequantise an FP8 cache's keys and values. Latent values have the keys'."""

    def __init__(self, b: Builder, p: Heads) -> None:
        self._given: dict[str, Pointer | Value] = {}
        self._is_per_head, self._is_latent = p.device_scales == "per_head", p.latent
        for name in ("k" if p.latent else "kv") * p.scaled_cache:
            if p.device_scales == "none":
                self._given[name] = b.scalar(f"{name}_scale", f32, default=1.0, min=1e-20, max=1e20)
            else:
                self._given[name] = b.input(f"{name}_scale", f32, (p.n_kv_heads if self._is_per_head else 1,))

    def of(self, name: str, kv_head: Value) -> Value | float:
        """The scale of "k" or of "v". It is 1 unless the cache is FP8."""
        given = self._given.get("k" if self._is_latent else name, 1.0)
        return given[kv_head if self._is_per_head else 0].load() if isinstance(given, Pointer) else given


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
    declare = b.inout if written else b.input
    if p.plain:
        shape = p.n_kv_heads, max_length, p.head_dim
        both = [declare(f"{name}_cache", p.kv_dtype, shape, align=align, read_early=early) for name in "kv"]
        return Caches(b, *(cache.cast(p.kv_dtype, (1, *shape)) for cache in both))
    pages = b.size("pages") if p.page_size else batch
    keys = p.page_size or b.size("capacity", max_length)
    k, v = declare_cache_arrays(b, p, pages, keys, partial(declare, read_early=early), align)
    if not p.page_size:
        return Caches(b, k, v)
    width = b.size("table_width", math.ceil(max_length / p.page_size))
    return Caches(b, k, v, declare_indices(b, p, "block_table", (batch, width), early))


def declare_cache_arrays(
    b: Builder, p: Heads, pages: Size, keys: Size, declare: Callable[..., Pointer], align: int
) -> tuple[Pointer, Pointer]:
    """The two share their strides, unless the values have a size of their own."""
    axes, shape = ("page", "head", "key"), (pages, p.n_kv_heads, keys)
    strides = run_time_strides(b, "cache", axes, p.kv_dtype, align)
    k = declare("k_cache", p.kv_dtype, (*shape, p.head_dim), strides=strides, align=align)
    if p.latent:
        return k, k
    if p.value_dim:
        strides = run_time_strides(b, "v_cache", axes, p.kv_dtype, align)
    return k, declare("v_cache", p.kv_dtype, (*shape, p.value_size), strides=strides, align=align)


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
