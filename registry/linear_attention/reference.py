"""The convolution and the gated delta rule in numpy, token by token, and inputs to try them on."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.registry.linear_attention.conv import CausalConv
from ptxgen.registry.linear_attention.parameters import QK_EPSILON, DeltaRule, RecurrentDeltaRule
from ptxgen.registry.linear_attention.sequences import SequenceOptions


def _tokens(
    count: int, pool_size: int, offsets: Array | None, slots: Array | None
) -> Iterator[tuple[int, int]]:
    """Each token that has a slot, with that slot."""
    bounds = np.arange(count + 1) if offsets is None else offsets.clip(0, count)
    for i, slot in enumerate(range(len(bounds) - 1) if slots is None else slots):
        if 0 <= slot < pool_size:
            yield from ((token, slot) for token in range(bounds[i], bounds[i + 1]))


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def _convolved(
    x: Array, weight: Array, bias: Any, state: Array, offsets: Array | None, slots: Array | None
) -> Array:
    y = np.zeros_like(x)
    for token, slot in _tokens(len(x), len(state), offsets, slots):
        window = np.column_stack([state[slot], x[token]])
        y[token], state[slot] = (window * weight).sum(axis=1) + bias, window[:, 1:]
    return y


def conv_reference(p: CausalConv, x: Array, weight: Array, state: Array, **given: Any) -> dict[str, Array]:
    y = _convolved(x, weight, given.get("bias", 0.0), state, given.get("offsets"), given.get("slots"))
    return {"state": state, "y": y * _sigmoid(y) if p.activation == "silu" else y}


def delta_reference(
    p: DeltaRule, q: Array, k: Array, v: Array, g: Array, state: Array, **given: Any
) -> dict[str, Array]:
    offsets, slots, beta, results = (
        given.get("offsets"),
        given.get("slots"),
        given.get("beta"),
        {"state": state},
    )
    if isinstance(p, RecurrentDeltaRule) and p.conv_width:
        x = np.concatenate(
            [each.reshape(len(each), each.shape[1] * each.shape[2]) for each in (q, k, v)], axis=1
        )
        results["conv_state"] = given["conv_state"]
        x = _convolved(x, given["conv_weight"], given.get("conv_bias", 0.0), given["conv_state"], None, slots)
        parts = np.split(x * _sigmoid(x), [p.k_heads * p.k_dim, 2 * p.k_heads * p.k_dim], axis=1)
        q, k, v = (part.reshape(like.shape) for part, like in zip(parts, (q, k, v), strict=True))
    if p.a_log_dtype:
        rate = np.exp(given["a_log"])
        g = -(rate[:, None] if p.per_channel else rate) * np.logaddexp(g + given.get("dt_bias", 0.0), 0)
        beta = None if beta is None else _sigmoid(beta)
    if p.normalize_qk:
        q, k = (x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + QK_EPSILON) for x in (q, k))
    q, k = (x[:, p.key_head(np.arange(p.v_heads))] for x in (q, k))

    y = np.zeros_like(v)
    for token, slot in _tokens(len(v), len(state), offsets, slots):
        s, key, update = state[slot], k[token], v[token]
        s *= np.exp(g[token]).reshape(p.v_heads, -1, 1)
        if beta is not None:
            update = beta[token, :, None] * (update - (key[:, None] @ s)[:, 0])
        s += key[:, :, None] * update[:, None]
        y[token] = p.result_scale * (q[token, :, None] @ s)[:, 0]

    if isinstance(p, RecurrentDeltaRule) and p.has_norm:
        gate = given["gate"]
        y = y / np.sqrt((y * y).mean(axis=-1, keepdims=True) + p.epsilon) * given.get("norm_weight", 1.0)
        y = y * _sigmoid(gate) * (gate if p.gate_activation == "silu" else 1.0)
    return results | {"y": y}


def sample_sequences(p: SequenceOptions, rng: "np.random.Generator") -> dict[str, Any]:
    """Sequences of random lengths, whose slots are shuffled in a pool that has one to spare."""
    batch = p.batch_size if p.offsets_dtype else p.tokens
    inputs: dict[str, Any] = {"tokens": p.tokens, "pool_size": batch + bool(p.slots_dtype)}
    if p.offsets_dtype:
        cuts = np.sort(rng.integers(0, p.tokens, batch - 1))
        inputs |= {"batch": batch, "offsets": np.array([0, *cuts, p.tokens], p.offsets_dtype.numpy)}
    if p.slots_dtype:
        inputs["slots"] = rng.permutation(batch + 1)[:batch].astype(p.slots_dtype.numpy)
    return inputs


def delta_sample(p: DeltaRule, rng: "np.random.Generator") -> dict[str, Any]:
    """Gates in their ranges, and keys short enough for the recurrence to be stable."""
    inputs = sample_sequences(p, rng)
    if p.a_log_dtype:
        inputs["a_log"] = rng.uniform(-6, -1, p.v_heads).astype(p.a_log_dtype.numpy)
    else:
        inputs["g"] = (-np.exp(rng.uniform(-7, -1, (p.tokens, *p.decays)))).astype(p.g_dtype.numpy)
        if p.beta_dtype:
            inputs["beta"] = rng.random((p.tokens, p.v_heads)).astype(p.beta_dtype.numpy)
    if not p.normalize_qk:
        keys = rng.standard_normal((p.tokens, p.k_heads, p.k_dim), np.float32)
        inputs["k"] = (keys / np.linalg.norm(keys, axis=-1, keepdims=True)).astype(p.dtype.numpy)
    return inputs
