"""Inputs for the three forms of the delta rule, and its recurrence in float64."""

import numpy as np

import ptxgen
from ptxgen import ops
from ptxgen.dtypes import parse_dtype

FORMS = ("delta", "kda", "mamba")
CHUNKED_LIMITS = {"bf16": 1.6e-2, "f16": 4e-3}
DECAYS = {
    "none": lambda rng, shape: np.zeros(shape),
    "slow": lambda rng, shape: -np.exp(rng.uniform(-9, -2, shape)),
    "any": lambda rng, shape: rng.uniform(-30, 0, shape),
    "fastest": lambda rng, shape: np.full(shape, -30.0),
    "bursts": lambda rng, shape: np.where(rng.random(shape) < 0.1, -30, -1e-3),
    "resets": lambda rng, shape: np.where(rng.random(shape) < 0.05, -np.inf, -1e-2),
}


def layer(form, tokens, dtype="bf16", decays="slow", heads=(1, 2), dims=(32, 16), slots=1, seed=0):
    """The arguments of `gated_delta_rule`. As after a SiLU, the keys lean one way, which makes T dense."""
    rng, element = np.random.default_rng(seed), parse_dtype(dtype).numpy
    q, k = (rng.standard_normal((2, tokens, heads[0], dims[0]), np.float32) + 0.5).astype(element)
    return {
        "q": q,
        "k": k,
        "v": rng.standard_normal((tokens, heads[1], dims[1]), np.float32).astype(element),
        "g": DECAYS[decays](rng, (tokens, heads[1], *dims[: form == "kda"])).astype(np.float32),
        "beta": None if form == "mamba" else rng.random((tokens, heads[1]), np.float32),
        "state": rng.standard_normal((slots, heads[1], *dims), np.float32),
    }


def part(arrays, first, end):
    """Some of the tokens, with the same state."""
    return {name: x if x is None or name == "state" else x[first:end] for name, x in arrays.items()}


def recurrence(q, k, v, g, beta, state, slot=0):
    """One sequence's y and last state, with `normalize_qk`."""
    q, k = (x.astype(float).repeat(v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    q, k = (x / np.sqrt(np.square(x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    s, y, decays = state[slot].astype(float), v.astype(float), np.exp(g.astype(float))
    for t, u in enumerate(y):
        s *= decays[t].reshape(len(s), -1, 1)
        if beta is not None:
            u = beta[t, :, None] * (u - np.einsum("hk,hkv->hv", k[t], s))
        s += np.einsum("hk,hv->hkv", k[t], u)
        y[t] = np.einsum("hk,hkv->hv", q[t], s) / np.sqrt(q.shape[-1])
    return y, s


def run_in_parts(arrays, cuts, device):
    """One sequence, cut at these tokens. A part of one token goes through decode."""
    results = []
    for first, end in zip([0, *cuts], [*cuts, len(arrays["v"])], strict=True):
        offsets = None if end - first == 1 else np.array([0, end - first])
        call = part(arrays, first, end) | {"offsets": offsets, "normalize_qk": True, "device": device}
        results.append(ops.gated_delta_rule(**call))
    return np.concatenate(results)


def assert_close(got, expected, limit):
    """A row is all of a token's y, or all of a head's state."""
    comparison = ptxgen.compare(*(x.reshape(len(x), -1) for x in (got, expected)), limit)
    assert comparison, str(comparison)
