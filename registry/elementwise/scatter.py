"""Writing one token's keys or values into a cache."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxgen.blocks.vectors import VECTOR_BYTES, load_words, store_words
from ptxgen.dtypes import Array, DType, f32, s32, u32
from ptxgen.options import count, element_type
from ptxgen.ptx import Builder, Pointer, fma
from ptxgen.variant import Family

_THREADS = 128


@dataclass(frozen=True)
class Scatter:
    num_kv_heads: int = count(8, "heads of the cache", at_most=65536)
    head_dim: int = count(128, "elements of a head", at_most=16384)
    max_len: int = count(2048, "positions of the cache")
    dtype: DType = element_type(f32, "the type of x and the cache")
    indirect: bool = False


def scatter(b: Builder, p: Scatter) -> None:
    nbytes = math.gcd(VECTOR_BYTES, p.head_dim * p.dtype.bytes)
    vector_size = nbytes // p.dtype.bytes
    x = b.input("x", p.dtype, (p.num_kv_heads, p.head_dim), align=nbytes)
    given = b.input("position", s32, (1,)) if p.indirect else b.scalar("position", s32)
    cache = b.inout("cache", p.dtype, (p.num_kv_heads, p.max_len, p.head_dim), align=nbytes)
    head_vectors = p.head_dim // vector_size
    b.launch(math.ceil(p.num_kv_heads * head_vectors / _THREADS), _THREADS)
    b.release_next_kernel()
    b.wait_for_previous_kernel()

    b.comment(f"a thread copies {nbytes} bytes; as a u32, a negative position lies past the end")
    index = fma(b.block.x, _THREADS, b.thread.x)
    head, column = index // head_vectors, index % head_vectors * vector_size
    b.exit(head >= p.num_kv_heads)
    position = (given.load() if isinstance(given, Pointer) else given).view(u32)
    source, slot, fits = x[head, column], cache[head, position, column], position < p.max_len
    if nbytes < 4:
        slot.store(source.load(), fits)
    else:
        store_words(slot, load_words(source, nbytes // 4), fits)


def reference(p: Scatter, x: Array, position: Array | int, cache: Array) -> Array:
    written, slot = cache.copy(), int(np.ravel(position)[0])
    if 0 <= slot < p.max_len:
        written[:, slot] = x
    return written


def sample(p: Scatter, rng: np.random.Generator) -> dict[str, Any]:
    position = rng.integers(p.max_len, size=1, dtype=np.int32)
    return {"position": position if p.indirect else int(position[0])}


SCATTER = Family(Scatter, scatter, reference, sample, limit=lambda p: 0.0)
