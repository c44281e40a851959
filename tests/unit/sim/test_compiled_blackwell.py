"""What Triton writes for sm_100a and sm_120a gives the right answers. Its source is in compiled/.

This is what ties the simulator's layouts and descriptors to code that runs on those cards. Inputs are small
multiples of powers of two, so a product is exact.
"""

import json
import lzma
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ptxgen.runtime import TensorMapOf, launch
from ptxgen.sim import Finding, Simulator

E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
BY_TMA = ("thread-fence", "proxy-fence")
"""Triton reads the address of its tensor memory from bytes that TMA then overwrites, with no proxy fence."""


@cache
def kernels():
    return json.loads(
        lzma.decompress((Path(__file__).parent / "compiled/triton_blackwell.json.xz").read_bytes())
    )


def run(name, entry, *args, ignore="thread-fence"):
    """Triton writes no `tcgen05.fence`, which the ISA asks for. Every other check is on."""
    kernel = kernels()[name]
    shape = {"grid": kernel["ctas"], "block": kernel["threads"], "shared_bytes": kernel["shared_bytes"]}
    launch(kernel["ptx"], entry, **shape, args=[*args, None, None], device=Simulator(ignore=ignore))


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape)


def described(x, box):
    return TensorMapOf(x, box, swizzle=128), *x.shape, x.shape[1], 1


@pytest.mark.parametrize(
    ("name", "m", "n", "k", "inputs", "acc"),
    [
        ("f16", 128, 64, 256, np.float16, np.float32),
        ("f16_into_f16", 128, 64, 64, np.float16, np.float16),
        ("bf16_transposed", 128, 128, 64, ml_dtypes.bfloat16, np.float32),
        ("f16_64_rows", 64, 32, 48, np.float16, np.float32),
        ("tf32", 128, 32, 64, np.float32, np.float32),
        ("e4m3", 128, 64, 128, E4M3, np.float32),
        ("e5m2_transposed", 128, 64, 128, E5M2, np.float32),
        ("s8", 128, 32, 256, np.int8, np.int32),
    ],
)
def test_plain_matmuls(name, m, n, k, inputs, acc):
    a, b, c = integers(m, k), integers(n, k, seed=1), np.zeros((m, n), acc)
    stored = [(x.T if "transposed" in name else x).astype(inputs, order="C") for x in (a, b)]
    run(name, "plain", *stored, c, k)
    assert np.array_equal(c, a @ b.T)


def test_the_fences_that_triton_leaves_out_are_reported():
    a, c = np.ones((64, 16), np.float16), np.zeros((64, 32), np.float32)
    with pytest.raises(Finding, match=r"^thread-fence"):
        run("f16_64_rows", "plain", a, a[:32].copy(), c, 16, ignore=())


@pytest.mark.parametrize("name", ["tma", "tma_specialized"])
def test_persistent_matmuls_by_tma(name):
    a, b = integers(384, 128).astype(np.float16), integers(128, 128, seed=1).astype(np.float16)
    c = np.zeros((384, 128), np.float16)
    run(name, "tma", *(each for x in (a, b, c) for each in described(x, (128, 64))), 128, 3, ignore=BY_TMA)
    assert np.array_equal(c, a.astype(np.float32) @ b.T)


@pytest.mark.parametrize(("name", "m"), [("pair", 256), ("pair_128_rows", 128)])
def test_a_pair_of_ctas(name, m):
    a, b = integers(m, 192).astype(np.float16), integers(64, 192, seed=1).astype(np.float16)
    c = np.zeros((m, 64), np.float32)
    run(name, "pair", *described(a, (m // 2, 64)), *described(b, (32, 64)), c, 192, ignore=BY_TMA)
    assert np.array_equal(c, a.astype(np.float32) @ b.T)


def block_scaled(rows, k, dtype, is_nvfp4, seed):
    """The codes and the scales as bytes, and what they stand for."""
    rng, group = np.random.default_rng(seed), 16 if is_nvfp4 else 32
    values = (rng.integers(-12, 13, (rows, k)) / 2).astype(dtype)
    scales = (rng.integers(2, 9, (rows, k // group)) / 4).astype(
        E4M3 if is_nvfp4 else ml_dtypes.float8_e8m0fnu
    )
    codes = values.view(np.uint8)
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if dtype == E2M1 else codes
    return codes, scales.view(np.uint8), values.astype(float) * scales.astype(float).repeat(group, axis=1)


@pytest.mark.parametrize(
    ("name", "side", "a_type", "b_type"),
    [
        *((f"mxfp8_sm_{sm}", side, E4M3, E5M2) for sm, side in ((100, 128), (120, 32))),
        *(
            (f"{x}_sm_{sm}", side, E2M1, E2M1)
            for sm, side in ((100, 128), (120, 32))
            for x in ("mxfp4", "nvfp4")
        ),
        ("mxfp8_by_mxfp4_sm_100", 128, E4M3, E2M1),
    ],
)
def test_block_scaled_matmuls(name, side, a_type, b_type):
    a, a_scales, left = block_scaled(side, 256, a_type, "nvfp4" in name, seed=0)
    b, b_scales, right = block_scaled(side, 256, b_type, "nvfp4" in name, seed=1)
    c = np.zeros((side, side), np.float32)
    run(name, "scaled", a, b, a_scales, b_scales, c, 256)
    assert np.array_equal(c, left @ right.T)


def test_scales_that_come_by_a_copy():
    (a, a_scales, left), (b, b_scales, right) = (block_scaled(128, 128, E4M3, False, seed) for seed in (0, 1))
    c = np.zeros((128, 128), np.float32)
    run("copied_scales", "copied_scales", a, b, a_scales, b_scales, c)
    assert np.array_equal(c, left @ right.T)


@pytest.mark.parametrize("name", ["load_16x64b", "load_16x128b", "load_16x256b", "store_16x256b", "store_cp"])
def test_each_shape_of_fragment_against_another(name):
    x, y = np.arange(128 * 32, dtype=np.float32), np.zeros(128 * 32, np.float32)
    run(name, "reshaped", x, y)
    assert np.array_equal(x, y)


@pytest.mark.parametrize(("name", "m"), [("attention", 128), ("attention_64_rows", 64)])
def test_attention_with_its_probabilities_in_tensor_memory(name, m):
    q, k, v = (np.random.default_rng(seed).normal(0, 0.5, (192, 64)).astype(np.float16) for seed in range(3))
    out, weights = np.zeros((m, 64), np.float32), np.exp2(q[:m].astype(float) @ k.T)
    run(name, "attention", q, k, v, out, 192)
    assert np.abs(out - weights / weights.sum(axis=1, keepdims=True) @ v).max() < 1e-3
