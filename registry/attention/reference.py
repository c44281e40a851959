"""Attention and the cache write in numpy and float64."""

from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.registry.attention.parameters import CacheWrite, Decode, NewTokens, Prefill, Scoring
from ptxgen.registry.rope.reference import rotate_with

_LARGEST_FP8 = {"e4m3": 448, "e5m2": 57344}


def attend(p: Scoring, q: Array, k: Array, v: Array, causal: bool) -> tuple[Array, Array]:
    """One sequence's result and log-sum-exp. All arrays are [heads, tokens, ...]."""
    queries, keys = q.shape[1], k.shape[1]
    age = (keys - queries + np.arange(queries))[:, None] - np.arange(keys)
    visible = (age >= 0) & (age < (p.window or np.inf)) if causal else np.ones(age.shape, bool)
    used = visible.any(axis=0)
    visible, k, v = visible[:, used], k[:, used], v[:, used]
    y, lse = np.zeros(q.shape), np.zeros(q.shape[:2])
    for head in range(p.n_heads):
        scores = q[head] @ k[head // p.group].T * p.score_scale
        scores = np.where(
            visible, p.soft_cap * np.tanh(scores / p.soft_cap) if p.soft_cap else scores, -np.inf
        )
        row_max = scores.max(axis=1, keepdims=True, initial=-1e300)
        weights = np.exp(scores - row_max)
        row_sum = weights.sum(axis=1, keepdims=True)
        y[head] = weights @ v[head // p.group] / np.where(row_sum == 0, 1, row_sum)
        lse[head] = (row_max + np.log(row_sum))[:, 0]
    return y, lse


def _capacity(cache: Array, table: Array | None) -> int:
    return int(cache.shape[2] * (1 if table is None else table.shape[1] * (len(cache) > 0)))


def _cached(cache: Array, table: Array | None, sequence: int, length: int) -> Array:
    """A sequence's [heads, length, head_dim]."""
    keys = np.arange(np.clip(length, 0, _capacity(cache, table)))
    if table is None:
        return cache[sequence, :, : len(keys)]
    pages = table[sequence, keys // cache.shape[2]]
    return cache[pages, :, keys % cache.shape[2]].swapaxes(0, 1)


def _keys_and_values(given: dict[str, Any], sequence: int, length: int) -> list[Array]:
    table = given.get("block_table")
    return [_cached(given[f"{x}_cache"], table, sequence, length) * given.get(f"{x}_scale", 1) for x in "kv"]


def prefill(p: Prefill, q: Array, **given: Any) -> dict[str, Array]:
    if p.plain:
        queries, k, v = (x[None] if p.single_head else x for x in (q, given["k"], given["v"]))
        return {"y": attend(p, queries, k, v, p.causal)[0].reshape(q.shape)}
    y, lse = np.zeros(q.shape), np.full(q.shape[:-1], -np.inf)
    if p.layout == "dense":
        for i in range(len(q)):
            y[i], lse[i] = attend(p, q[i], given["k"][i], given["v"][i], p.causal)
        return {"y": y, "lse": lse}
    for i in range(len(given["q_offsets"]) - 1):
        if p.layout == "cache":
            k, v = _keys_and_values(given, i, given["seq_len"][i])
        else:
            k, v = (given[x][slice(*given["kv_offsets"][i : i + 2].clip(0))].swapaxes(0, 1) for x in "kv")
        rows = slice(*given["q_offsets"][i : i + 2].clip(0))
        y[rows], lse[rows] = (x.swapaxes(0, 1) for x in attend(p, q[rows].swapaxes(0, 1), k, v, p.causal))
    return {"y": y, "lse": lse}


def _transformed(p: NewTokens, name: str, x: Array, positions: Array | int, given: dict[str, Any]) -> Array:
    if p.qk_norm:
        x = x * given[f"{name}_gamma"] / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + p.epsilon)
    if p.rotates:
        x = rotate_with(p, x, positions, p.rope == "neox", given.get("factors", 1.0))
    return x


def _store(p: NewTokens, given: dict[str, Any], page: int, row: int, k: Array, v: Array) -> None:
    for name, head in (("k", k), ("v", v)):
        largest = _LARGEST_FP8.get(p.kv_dtype.name, np.inf)
        scaled = (head / given.get(f"{name}_scale", 1)).clip(-largest, largest)
        given[f"{name}_cache"][page, :, row] = scaled.astype(p.kv_dtype.numpy)


def cache_write(p: CacheWrite, k: Array, v: Array, slots: Array, **given: Any) -> dict[str, Array]:
    positions, (pages, _, page_size, _) = given.get("positions", 0), given["k_cache"].shape
    k = _transformed(p, "k", k, positions, given)
    for token, slot in np.ndenumerate(slots):
        if 0 <= slot < pages * page_size:
            _store(p, given, slot // page_size, slot % page_size, k[token], v[token])
    return given | {"q_out": _transformed(p, "q", given["q"], positions, given)} if p.queries else given


def decode(p: Decode, q: Array, seq_len: Array | int, **given: Any) -> dict[str, Array]:
    if p.plain:
        q, given = q[None], given | {name: given[name][None] for name in ("k_cache", "v_cache")}
    y, lse, table = np.zeros(q.shape), np.zeros(q.shape[:2]), given.get("block_table")
    for i, length in enumerate(np.broadcast_to(seq_len, len(q)).tolist()):
        position, page_size = max(length - 1, 0), given["k_cache"].shape[2]
        rotary_position = given["positions"][..., i] if p.positions else position
        if p.append and 0 < length <= _capacity(given["k_cache"], table):
            page = i if table is None else table[i, position // page_size]
            key = _transformed(p, "k", given["k"][i], rotary_position, given)
            _store(p, given, page, position % page_size, key, given["v"][i])
        query = _transformed(p, "q", q[i], rotary_position, given)[:, None]
        k, v = _keys_and_values(given, i, length)
        y[i], lse[i] = (x[:, 0] for x in attend(p, query, k, v, causal=True))
    return given | {"y": y[0] if p.plain else y, "lse": lse}
