"""Weights of every kind, and what numpy makes of them."""

import functools

import ml_dtypes
import numpy as np
import pytest

import ptxgen
from ptxgen import Weight, compare, ops
from ptxgen.checking import BF16_LIMIT, F16_LIMIT
from tests.unit.quantize.test_packing import words

BF16 = ml_dtypes.bfloat16
N, K = 40, 256
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "checkpoint_format": "gptq_v2"}

WEIGHT_ONLY = {
    "q4_k": "q4_k",
    "f16": "f16",
    "w4a16": "weights=int4,group=128",
    "awq": "group=64,zeros=int8",
    "fp8": "weights=e4m3,scales=f32,group=128,block=16",
    "mxfp4": "weights=e2m1,scales=e8m0,group=32",
    "nvfp4": "weights=e2m1,scales=e4m3,group=16,tensor_scale",
    "act_order": None,
}
QUANTISED_X = {
    "w4a8": ("activations=int8,group=128", "int8", 0),
    "w8a8": ("weights=int8,activations=int8,scales=f32", "int8", 0),
    "block_fp8": ("weights=e4m3,activations=e4m3,scales=f32,group=128,block=128,x_group=128", "e4m3", 128),
    "w4a4": ("activations=int4,group=64,x_group=64", "int4", 64),
}
KINDS = [*WEIGHT_ONLY, *QUANTISED_X]


def normal(*shape, dtype=np.float32, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def gptq(n=N, k=K, seed=0, act_order=True):
    """A layer's tensors, and the weights that they mean."""
    rng = np.random.default_rng(seed)
    q, zeros = rng.integers(0, 16, (k, n)), rng.integers(0, 16, (k // 64, n))
    scales = rng.uniform(0.005, 0.01, zeros.shape).astype(np.float16)
    g_idx = ((rng.permutation(k) if act_order else np.arange(k)) // 64).astype(np.int32)
    tensors = {"qweight": words(q.T, 4).T, "qzeros": words(zeros, 4), "scales": scales, "g_idx": g_idx}
    return tensors, ((q - zeros[g_idx]) * scales[g_idx].astype(np.float32)).T


@functools.cache
def weight(kind, *shape, seed=0):
    *experts, n, k = shape or (N, K)
    if kind == "act_order":
        layers = [gptq(n, k, 10 * seed + i, act_order=i != 1)[0] for i in range(max(experts, default=1))]
        return Weight.from_checkpoint(layers if experts else layers[0], GPTQ)
    scheme = QUANTISED_X[kind][0] if kind in QUANTISED_X else WEIGHT_ONLY.get(kind, kind)
    return Weight.quantize(normal(*experts, n, k, seed=100 + seed) / k**0.5, scheme)


def require(kind, device):
    if kind == "block_fp8" and ptxgen.native_target(device).sm < 89:
        pytest.skip("FP8 activations need sm_89")


def values_of(codes):
    if codes.dtype != np.uint8:
        return codes.astype(np.float64)
    return (np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1]) ^ 8) - 8.0


def as_seen(x, kind):
    """The values that meet the weights: x itself, or what quantising leaves of it."""
    if kind not in QUANTISED_X:
        return x.astype(np.float64)
    _, to, group = QUANTISED_X[kind]
    codes, scales = ops.quantize(np.ascontiguousarray(x), to, group, device="sim")
    return values_of(codes) * scales.repeat(group or x.shape[-1], -1)


def product(x, kind):
    return as_seen(x, kind) @ weight(kind).dequantize().T


def assert_close(got, expected, kind="", limit=F16_LIMIT):
    got = got if isinstance(got, np.ndarray) else got.numpy()
    is_rough = got.dtype == BF16 or kind == "block_fp8"
    comparison = compare(got, expected, max(limit, BF16_LIMIT * is_rough))
    assert comparison, str(comparison)
