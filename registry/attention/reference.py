"""Attention and the cache write in numpy and float64."""

from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.registry.attention.parameters import CacheWrite, Decode, NewTokens, Prefill, Scoring
from ptxgen.registry.rope.reference import rotate_with

_LARGEST_FP8 = {"e4m3": 448, "e5m2": 57344}


def _visible(p: Scoring, queries: int, keys: int, causal: bool, start: int, tree: Array | None) -> Array:
    position, key = (keys - queries + np.arange(queries))[:, None], np.arange(keys)
    visible: Array = np.broadcast_to(key >= start, (queries, keys)).copy()
    if causal:
        visible &= (key <= position) & (position - key < (p.window or np.inf))
    if p.chunk:
        visible &= (key - max(start, 0)) // p.chunk == (position - max(start, 0)) // p.chunk
    if tree is not None:
        column = key - (keys - queries)
        listed = (column >= 0) & (column < tree.shape[1])
        visible[:, listed] &= tree[:, column[listed]] != 0
    return visible


def attend(
    p: Scoring,
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    start: int = 0,
    tree: Array | None = None,
    sinks: Array | None = None,
) -> tuple[Array, Array]:
    """One sequence's result and log-sum-exp. All arrays are [heads, tokens, ...]."""
    visible = _visible(p, q.shape[1], k.shape[1], causal, start, tree)
    used = visible.any(axis=0)
    visible, k, v = visible[:, used], k[:, used], v[:, used, : p.value_size]
    y, lse = np.zeros((*q.shape[:2], p.value_size)), np.zeros(q.shape[:2])
    for head in range(p.n_heads):
        scores = q[head] @ k[head // p.group].T * p.score_scale
        capped = p.soft_cap * np.tanh(scores / p.soft_cap) if p.soft_cap else scores
        scores, sink = np.where(visible, capped, -np.inf), -np.inf if sinks is None else sinks[head]
        row_max = scores.max(axis=1, keepdims=True, initial=max(sink, -1e300))
        weights = np.exp(scores - row_max)
        row_sum = weights.sum(axis=1, keepdims=True) + np.exp(sink - row_max)
        y[head] = weights @ v[head // p.group] / np.where(row_sum == 0, 1, row_sum)
        lse[head] = (row_max + np.log(row_sum))[:, 0]
    return y, lse


def _start(given: dict[str, Any], sequence: int) -> int:
    return int(given["key_start"][sequence]) if "key_start" in given else 0


def _scale(given: dict[str, Any], name: str) -> Array:
    """A column with the scale of each KV head, or with one for all."""
    return np.reshape(given.get(f"{name}_scale", 1), (-1, 1))


def _capacity(cache: Array, table: Array | None) -> int:
    return int(cache.shape[2] * (1 if table is None else table.shape[1] * (len(cache) > 0)))


def _cached(cache: Array, table: Array | None, sequence: int, length: int) -> Array:
    """A sequence's [heads, length, head_dim]."""
    keys = np.arange(np.clip(length, 0, _capacity(cache, table)))
    if table is None:
        return cache[sequence, :, : len(keys)]
    pages = table[sequence, keys // cache.shape[2]]
    return cache[pages, :, keys % cache.shape[2]].swapaxes(0, 1)


def _keys_and_values(p: Scoring, given: dict[str, Any], sequence: int, length: int) -> list[Array]:
    table, names = given.get("block_table"), "kk" if p.latent else "kv"
    return [
        _cached(given[f"{x}_cache"], table, sequence, length) * _scale(given, x)[..., None] for x in names
    ]


def prefill(p: Prefill, q: Array, **given: Any) -> dict[str, Array]:
    if p.plain:
        queries, k, v = (x[None] if p.single_head else x for x in (q, given["k"], given["v"]))
        return {"y": attend(p, queries, k, v, p.causal)[0].reshape(q.shape)}
    y, lse = np.zeros((*q.shape[:-1], p.value_size)), np.full(q.shape[:-1], -np.inf)
    names, tree, sinks = "kk" if p.latent else "kv", given.get("mask"), given.get("sinks")
    if p.layout == "dense":
        for i in range(len(q)):
            k, v = (given[x][i, :, : max(given["lengths"][i], 0) if p.lengths else None] for x in names)
            y[i], lse[i] = attend(
                p, q[i], k, v, p.causal, _start(given, i), tree if tree is None else tree[i], sinks
            )
        return {"y": y, "lse": lse}
    offsets = given["q_offsets"].clip(0) if p.has_offsets else np.arange(len(q) + 1)
    if sinks is not None:  # Padding after the last sequence sees only its sink.
        lse[:] = sinks
    for i, rows in enumerate(map(slice, offsets, offsets[1:])):
        if p.has_caches:
            k, v = _keys_and_values(p, given, i, given["seq_len"][i])
        else:
            k, v = (given[x][slice(*given["kv_offsets"][i : i + 2].clip(0))].swapaxes(0, 1) for x in names)
        masks = _start(given, i), tree if tree is None else tree[rows], sinks
        y[rows], lse[rows] = (
            x.swapaxes(0, 1) for x in attend(p, q[rows].swapaxes(0, 1), k, v, p.causal, *masks)
        )
    return {"y": y, "lse": lse}


def _transformed(p: NewTokens, name: str, x: Array, positions: Array | int, given: dict[str, Any]) -> Array:
    if p.qk_norm:
        x = x * given[f"{name}_gamma"] / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + p.epsilon)
    if p.rotates:
        x = rotate_with(p, x, positions, p.rope == "neox", given.get("factors", 1.0))
    return x


def _store(p: NewTokens, given: dict[str, Any], page: int, row: int, k: Array, v: Array) -> None:
    for name, head in (("k", k), ("v", v))[: 2 - p.latent]:
        largest = _LARGEST_FP8.get(p.kv_dtype.name, np.inf)
        scaled = (head / _scale(given, name)).clip(-largest, largest)
        given[f"{name}_cache"][page, :, row] = scaled.astype(p.kv_dtype.numpy)


def _appended_slots(given: dict[str, Any]) -> Array:
    cache, table, index = given["k_cache"], given.get("block_table"), given["seq_len"].astype(np.int64) - 1
    tokens, page_size = np.arange(len(index)), cache.shape[2]
    fits = (index >= 0) & (index < _capacity(cache, table))
    pages = tokens if table is None else table[tokens, np.where(fits, index // page_size, 0)]
    return np.where(fits, pages * page_size + index % page_size, -1)


def cache_write(p: CacheWrite, k: Array, **given: Any) -> dict[str, Array]:
    slots, v = given["slots"] if p.appends == "none" else _appended_slots(given), given.get("v", k)
    positions = given.get("positions", 0) if p.own_positions else np.maximum(given["seq_len"] - 1, 0)
    k, (pages, _, page_size, _) = _transformed(p, "k", k, positions, given), given["k_cache"].shape
    for token, slot in np.ndenumerate(slots):
        if pages * page_size and slot >= 0 and (p.ring or slot < pages * page_size):
            _store(p, given, slot // page_size % pages, slot % page_size, k[token], v[token])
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
        k, v = _keys_and_values(p, given, i, length)
        y[i], lse[i] = (
            x[:, 0] for x in attend(p, query, k, v, True, _start(given, i), sinks=given.get("sinks"))
        )
    return given | {"y": y[0] if p.plain else y, "lse": lse}
