"""Settings that are infinite, or as large as they may be, give the limit of the formula or are refused."""

import math

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, compare, ops
from ptxgen.registry.rope.reference import rotate

SMALL = {"head_dim": 64, "n_heads": 2, "n_kv_heads": 1}


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("neox", [False, True])
def test_an_infinite_rope_factor_leaves_its_pair_alone(neox, device):
    x, positions = normal(2, 1, 16), np.array([7, 100_000])
    factors = np.float32([1, 2, math.inf, -math.inf, 3e38, 1e30, math.inf, 0.5])
    y = ops.rope(x, positions, neox=neox, factors=factors, device=device)
    assert compare(y, rotate(x, positions, 1e4, 16, neox, factors), 1e-5).ok
    still = ops.rope(x, positions, neox=neox, factors=np.full(8, math.inf, np.float32), device=device)
    assert compare(still, x, 1e-6).ok


def test_infinite_rope_factors_in_a_cache_write(device):
    k, caches, slots = normal(2, 1, 16), np.zeros((2, 1, 1, 16, 16), np.float32), np.array([3, 4])
    factors = np.full(8, math.inf, np.float32)
    ops.cache_write(k, k, *caches, slots, positions=slots, rope="neox", factors=factors, device=device)
    assert compare(caches[0, 0, 0, slots], k[:, 0], 1e-6).ok


SCHEDULES = [
    pytest.param("FlashAttention", {"seq_len": 20, "causal": True, "target": "sm_80"}, id="mma"),
    pytest.param("FlashAttention", {"seq_len": 20, "causal": True, "target": "sm_90a"}, id="wgmma"),
    pytest.param("FlashAttention", {"seq_len": 20, "dtype": "f32", "tensor_cores": False}, id="f32 prefill"),
    pytest.param("DecodeAttention", {"max_seq_len": 40, "append": True}, id="decode"),
    pytest.param("DecodeAttention", {"max_seq_len": 40, "dtype": "f32"}, id="f32 decode"),
]


@pytest.mark.parametrize(("name", "schedule"), SCHEDULES)
@pytest.mark.parametrize(
    "settings",
    [{"soft_cap": 1e6}, {"soft_cap": 65, "scale": 0.7}, {"soft_cap": 1e-6}, {"scale": 1e20}],
    ids=str,
)
def test_attention_at_the_ends_of_its_settings(name, schedule, settings, device):
    kernel = ptxgen.build(name, **SMALL, **schedule, **settings)
    if device == "cuda" and kernel.target == "sm_90a" and ptxgen.native_target(device).name != "sm_90a":
        pytest.skip("this GPU has no wgmma")
    assert kernel.verify(device=device)


def test_a_window_longer_than_any_sequence(device):
    q, k, v = normal(3, 1, 1, 20, 64, dtype=np.float16)
    plain = ops.attention(q, k, v, causal=True, device=device)
    assert (ops.attention(q, k, v, causal=True, window=2**31 - 1, device=device) == plain).all()
    last = ops.decode_attention(q[:, :, -1], k, v, np.array([20]), window=2**31 - 1, device=device)
    assert compare(last, plain[:, :, -1], 2e-3).ok


@pytest.mark.parametrize("cap", [1e6, 1e30])
def test_a_huge_soft_cap_in_an_epilogue_changes_nothing(cap, device):
    a, b = normal(16, 32, dtype=np.float16), normal(32, 16, dtype=np.float16, seed=1)
    capped = f"{cap} * tanh(acc / {cap})"
    for dtype, limit in (("f16", 2e-3), ("f32", 1e-5)):  # the first takes the hardware's tanh
        y = ops.gemm(a, b, epilogue=capped, out_dtype=dtype, device=device)
        assert compare(y, a.astype(float) @ b.astype(float), limit).ok


def test_infinite_bounds_clamp_nothing(device):
    x, kernel = normal(2, 16), ptxgen.build("Elementwise", n=16, epilogue="clamp(acc, alpha, inf)")
    assert (kernel(x=x, alpha=-math.inf, device=device) == x).all()


@pytest.mark.parametrize("temperature", [3e38, math.inf])
@pytest.mark.parametrize("cut", [{}, {"top_k": 2**31 - 1}, {"top_p": 0.99}], ids=str)
def test_a_huge_temperature_draws_evenly_from_the_possible_tokens(temperature, cut, device):
    logits = np.tile(np.float32([-math.inf, 50, -math.inf, -50]), (24, 1))
    assert set(ops.sample(logits, temperature, seed=1, **cut, device=device)) == {1, 3}


def test_a_tiny_temperature_is_greedy(device):
    logits = normal(4, 50)
    assert (ops.sample(logits, 1e-45, seed=1, device=device) == logits.argmax(1)).all()


@pytest.mark.parametrize("name", ["RmsNorm", "PreciseRmsNorm", "LayerNorm"])
def test_the_largest_epsilon(name, device):
    assert ptxgen.build(name, hidden_size=64, epsilon=3e38).verify(device=device)


def test_the_largest_theta(device):
    assert ptxgen.build("Rope", num_heads=1, head_dim=16, theta=3e38).verify(device=device)


@pytest.mark.parametrize("value", [math.inf, math.nan, 1e39])
@pytest.mark.parametrize(
    ("name", "setting"),
    [("FlashAttention", "soft_cap"), ("FlashAttention", "scale"), ("RmsNorm", "epsilon"), ("Rope", "theta")],
)
def test_settings_beyond_their_range_are_refused(name, setting, value):
    with pytest.raises(UsageError, match=f"{setting}: expected a number"):
        ptxgen.build(name, **{setting: value})
