"""`ops.attention`, `ops.decode_attention` and `ops.cache_write`, against the formula written out."""

import ml_dtypes
import numpy as np
import pytest

import ptxgen
from ptxgen import ops


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def formula(q, k, v, causal=False, soft_cap=0):
    """The result and the log-sum-exp, for [..., heads, tokens, head_dim]."""
    q, k, v = (x.astype(np.float64).repeat(q.shape[-3] // x.shape[-3], -3) for x in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    weights = np.exp(soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores)
    weights = np.tril(weights, k.shape[-2] - q.shape[-2]) if causal else weights
    return weights @ v / weights.sum(-1, keepdims=True), np.log(weights.sum(-1))


def assert_close(got, expected, limit=2e-3):
    comparison = ptxgen.compare(got, expected, limit)
    assert comparison, str(comparison)


@pytest.mark.parametrize(
    ("leading", "head_dim", "dtype", "limit"),
    [((), 32, np.float16, 2e-3), ((2, 2), 32, np.float32, 1e-5), ((2,), 46, ml_dtypes.bfloat16, 8e-3)],
)
def test_attention(leading, head_dim, dtype, limit, device):
    q = normal(*leading, 9, 4, head_dim, dtype=dtype).swapaxes(-2, -3)
    k, v = normal(2, *leading, 2, 20, head_dim, dtype=dtype)
    y, lse = ops.attention(q, k, v, causal=True, lse=True, device=device)
    assert y.dtype == dtype
    for got, expected in zip((y, lse), formula(q, k, v, causal=True), strict=True):
        assert_close(got, expected, limit)


def test_a_soft_cap_in_prefill_and_decode(device):
    q, (k, v) = normal(1, 4, 1, 32), normal(2, 1, 2, 20, 32)
    expected = formula(q, k, v, soft_cap=0.5)[0]
    assert_close(ops.attention(q, k, v, soft_cap=0.5, device=device), expected)
    y = ops.decode_attention(q[:, :, 0], k, v, np.array([20]), soft_cap=0.5, device=device)
    assert_close(y, expected[:, :, 0])


def test_a_packed_batch_fills_out_and_zeroes_its_padding(device):
    q, k, v = normal(3, 12, 2, 16)
    offsets, out = np.array([0, 3, 10]), np.full_like(q, np.nan)
    assert ops.attention(q, k, v, q_offsets=offsets, kv_offsets=offsets, out=out, device=device) is out
    for rows in (slice(0, 3), slice(3, 10)):
        assert_close(out[rows], formula(*(x[rows].swapaxes(0, 1) for x in (q, k, v)))[0].swapaxes(0, 1))
    assert not out[10:].any()


@pytest.mark.parametrize(
    ("cache_dtype", "scales", "limit"),
    [(np.float16, {}, 2e-3), (ml_dtypes.float8_e4m3fn, {"k_scale": 0.02, "v_scale": 0.05}, 0.1)],
)
def test_a_prompt_and_then_a_token(cache_dtype, scales, limit, device):
    """FP8 keeps four bits of each key and value, and the formula has them all."""
    if scales and ptxgen.resolve_device(device).capability < (8, 9):
        pytest.skip("this GPU has no FP8")
    q, (k, v), (q_gamma, k_gamma) = normal(21, 4, 32), normal(2, 21, 2, 32), normal(2, 32) / 4 + 1
    positions, table = np.arange(21), np.array([[2, 0]], np.int32)
    rotated = [
        ops.rope(ops.rms_norm(x, gamma, 1e-6, device=device), positions, neox=True, device=device)
        for x, gamma in ((q, q_gamma), (k, k_gamma))
    ]
    expected = formula(*(x.swapaxes(0, 1) for x in (*rotated, v)), causal=True)[0].swapaxes(0, 1)

    caches = np.full((2, 3, 2, 16, 32), np.nan, cache_dtype)
    new = {"rope": "neox", "q_gamma": q_gamma, "k_gamma": k_gamma, "device": device, **scales}
    slots = table[0, positions[:20] // 16] * 16 + positions[:20] % 16
    prompt = ops.cache_write(k[:20], v[:20], *caches, slots, q=q[:20], positions=positions[:20], **new)
    lengths = {"q_offsets": np.array([0, 20]), "seq_len": np.array([20]), "block_table": table}
    assert_close(
        ops.attention(prompt, *caches, causal=True, **lengths, **scales, device=device), expected[:20], limit
    )
    y = ops.decode_attention(q[20:], *caches, np.array([21]), block_table=table, k=k[20:], v=v[20:], **new)
    assert_close(y, expected[20:], limit)
    again = ops.decode_attention(
        rotated[0][20:], *caches, np.array([21]), block_table=table, device=device, **scales
    )
    assert_close(again, expected[20:], limit)


DENSE, HEADS, CACHE, ONE = normal(1, 2, 4, 8), normal(1, 2, 8), normal(1, 2, 16, 8), np.array([1])


@pytest.mark.parametrize(
    ("op", "arrays", "options", "message"),
    [
        (ops.attention, (DENSE, DENSE, DENSE[:, :, :3]), {}, "v must have shape"),
        (ops.attention, (DENSE, DENSE.astype(np.float32), DENSE), {}, "k must hold float16"),
        (ops.attention, (DENSE[0, 0], DENSE, DENSE), {}, "at least 3"),
        (ops.attention, (DENSE, DENSE[0], DENSE[0]), {}, "leading axes differ"),
        (ops.attention, (DENSE, DENSE, DENSE), {"block_table": ONE[None]}, "only used with q_offsets"),
        (ops.attention, (HEADS, HEADS, HEADS), {"q_offsets": ONE}, "kv_offsets is needed"),
        (ops.decode_attention, (DENSE, CACHE, CACHE, ONE), {}, r"q must be \[batch, heads, head_dim\]"),
        (ops.decode_attention, (HEADS, CACHE, CACHE, 5), {}, "seq_len must be an array"),
        (ops.decode_attention, (HEADS, CACHE, CACHE, None), {}, "seq_len"),
        (ops.decode_attention, (HEADS, CACHE, CACHE, ONE), {"k_scale": 2.0}, "FP8"),
        (ops.decode_attention, (HEADS, CACHE, CACHE, ONE), {"k": HEADS}, "v is needed"),
        (ops.cache_write, (HEADS, HEADS, CACHE, CACHE.copy(), ONE), {"rope": "neox"}, "positions is needed"),
        (ops.cache_write, (HEADS, HEADS, CACHE, CACHE, ONE), {}, "overlaps"),
    ],
)
def test_refusals(op, arrays, options, message):
    with pytest.raises(ptxgen.UsageError, match=message):
        op(*arrays, **options, device="sim")
