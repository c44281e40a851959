"""Lengths, offsets and block tables for `verify`. The other inputs are drawn from the manifest."""

import math
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.registry.attention.parameters import (
    INDICES,
    CacheWrite,
    Decode,
    Heads,
    NewTokens,
    Prefill,
    Scoring,
    ServingStep,
)
from ptxgen.registry.common.row_axes import sample_sizes

_ANY = 1 << 20
"""A limit above this means "any size". It is too large to sample, so a small size is used instead."""


def _size(limit: int, otherwise: int) -> int:
    return limit if limit <= _ANY else otherwise


def _typed(p: Heads, inputs: dict[str, Any]) -> dict[str, Any]:
    """The same inputs, with each array of indices converted to the type that the kernel takes."""
    indices = [name for name in INDICES if isinstance(inputs.get(name), np.ndarray)]
    return inputs | {name: inputs[name].astype(np.int64 if name in p.int64 else np.int32) for name in indices}


def _offsets(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths)])


def _scales(p: Heads) -> dict[str, Any]:
    scales: dict[str, Any] = {"k_scale": 0.75} | ({} if p.latent else {"v_scale": 1.5})
    if p.device_scales != "none":
        spread = np.linspace(1, 0.5, p.n_kv_heads if p.device_scales == "per_head" else 1, dtype=np.float32)
        scales = {name: scale * spread for name, scale in scales.items()}
    return scales if p.scaled_cache else {}


def _masks(p: Scoring, rng: "np.random.Generator", keys: Array, rows: tuple[int, ...] = ()) -> dict[str, Any]:
    """`rows` is the shape of the queries' tokens, if there may be a tree mask."""
    starts = {"key_start": rng.integers(0, keys // 2 + 1)} if p.key_start else {}
    return starts | ({"mask": rng.integers(0, 2, (*rows, 9), np.uint8)} if getattr(p, "mask", False) else {})


def _factors(p: NewTokens, rng: "np.random.Generator") -> dict[str, Any]:
    return {"factors": rng.uniform(1, 8, p.rotated_pairs).astype(np.float32)} if p.rope_factors else {}


def _caches(p: Scoring, rng: "np.random.Generator", batch: int, capacity: int) -> dict[str, Any]:
    if not p.page_size:
        return {"capacity": capacity, **_scales(p)}
    width = math.ceil(capacity / p.page_size)
    table = rng.permutation(batch * width).reshape(batch, width)
    return {"block_table": table, "pages": table.size, **_scales(p)}


def prefill(p: Prefill, rng: "np.random.Generator") -> dict[str, Any]:
    """A serving step has a few decodes, a draft on a long sequence, and a chunk of a prompt."""
    tokens, batch = _size(p.seq_len, 200), _size(p.batch_size, 3)
    if p.layout == "dense":
        keys = rng.integers(tokens // 2, tokens + 1, batch) if p.lengths else np.full(batch, tokens)
        sizes = {"seq_len": tokens} | ({} if p.plain else {"batch": batch, "kv_len": tokens})
        return _typed(
            p, sizes | _masks(p, rng, keys, (batch, tokens)) | ({"lengths": keys} if p.lengths else {})
        )
    if isinstance(p, ServingStep):
        queries = np.diff(np.minimum(_offsets(np.array([3, min(tokens, 70), 1, 1][:batch])), tokens))
        keys = queries + np.array([600, 20, 0, 150][:batch])
    else:
        queries = rng.multinomial(tokens, rng.dirichlet(np.ones(batch)))
        keys = queries + rng.integers(0, 100, batch)
    batch, tokens = len(keys), int(queries.sum()) if p.has_offsets else len(keys)
    packed = _masks(p, rng, keys, (tokens,))
    packed |= {"tokens": tokens, "q_offsets": _offsets(queries)} if p.has_offsets else {}
    if p.layout == "packed":
        return _typed(p, packed | {"kv_tokens": int(keys.sum()), "kv_offsets": _offsets(keys)})
    return _typed(p, packed | {"seq_len": keys} | _caches(p, rng, batch, int(keys.max()) + 5))


def decode(p: Decode, rng: "np.random.Generator") -> dict[str, Any]:
    """The first sequence all but fills its cache, and the others have any length."""
    batch, capacity = _size(p.batch_size, 3), _size(p.max_seq_len, 300)
    lengths = np.array([max(capacity - 3, 1), *rng.integers(1, capacity + 1, batch - 1)])
    seq_len = {"seq_len": lengths if p.indirect else int(lengths[0])}
    layout = _scales(p) if p.plain else {"batch": batch} | _caches(p, rng, batch, capacity)
    positions = {"positions": rng.integers(0, 1 << 20, (*p.section_axis, batch))} if p.positions else {}
    return _typed(p, seq_len | layout | positions | _masks(p, rng, lengths) | _factors(p, rng))


def cache_write(p: CacheWrite, rng: "np.random.Generator") -> dict[str, Any]:
    """The last of several tokens is padding."""
    shape = tuple(sample_sizes(p.row_axes, _size(p.tokens, 5)).values())
    tokens, page_size = math.prod(shape), 16
    pages = tokens // page_size + 2
    slots = rng.permutation(pages * page_size)[:tokens]
    slots += p.ring * pages * page_size * (np.arange(tokens) % 3)
    slots[max(tokens - 1, 1) :] = -1
    drawn = {"page_size": page_size, **_scales(p), **_factors(p, rng)}
    if p.appends == "none":
        drawn |= {"slots": slots.reshape(shape), "pages": pages}
    else:
        drawn["seq_len"] = np.where(slots < 0, 0, rng.integers(1, 2 * page_size, tokens))
    if p.appends == "paged":
        drawn |= {"block_table": rng.permutation(2 * tokens).reshape(tokens, 2), "pages": 2 * tokens}
    positions = {"positions": rng.integers(0, 1 << 20, (*p.section_axis, *shape))} if p.has_positions else {}
    return _typed(p, drawn | positions)
