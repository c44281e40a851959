"""FP8 on `wgmma`: codes straight from shared memory, and promotion to f32."""

import re

import ml_dtypes
import numpy as np
import pytest

import ptxgen
from ptxgen import compare, mixed, ops
from ptxgen.checking import BF16_LIMIT
from ptxgen.testing import assert_correct
from tests.unit.matmul import mixed_cases

FP8 = "weights=e4m3,activations=e4m3,scales=f32"
BLOCKS = mixed_cases.SCHEMES["w8a8_fp8_blocks"]
M, N, K = 8, 16, 4096


@pytest.fixture
def hopper(device):
    if device == "cuda" and ptxgen.native_target(device).name != "sm_90a":
        pytest.skip("this GPU cannot run sm_90a")
    return device


@pytest.mark.parametrize(
    ("layer", "m", "config", "fast"),
    [
        (BLOCKS, 70, "wgmma,tile=128x256x128,cluster=2x1", False),
        (BLOCKS, 170, "wgmma,tile=256x128x128", False),
        (f"{FP8},tensor_scale", 70, "wgmma,tile=128x192x128", False),
        (FP8, 70, "wgmma,tile=128x192x128", True),
        (FP8, 20, "wgmma,tile=32x128x128,swap", False),
    ],
)
def test_codes_with_and_without_swap(layer, m, config, fast, hopper):
    kernel = mixed_cases.build(f"n=300,k=512,{layer}", config, m=m, fast_accumulation=fast)
    assert_correct(kernel, hopper, checks=())


@pytest.mark.parametrize("layer", ["group=128", "activations=e4m3,group=128", f"{FP8},group=128"])
def test_codes_that_need_decoding_or_a_scale_for_each_row_need_swap(layer):
    with pytest.raises(ptxgen.UsageError, match="say swap"):
        mixed_cases.build(layer, "wgmma,tile=128x128x128", m=128)


@pytest.mark.parametrize(
    ("m", "config"),
    [
        (70, "wgmma,tile=128x256x128"),
        (170, "wgmma,tile=256x176x128"),
        (7, "wgmma,tile=8x128x128,swap,stream_k"),
    ],
)
def test_large_tiles_are_promoted_in_slabs(m, config, hopper):
    options = {"m": m, "n": 200, "k": 304, "dtype": "e4m3", "transpose_b": True, "config": config}
    assert_correct(ptxgen.build("Gemm", target="sm_90a", **options), hopper, checks=())


def positive(*shape):
    return np.random.default_rng(shape[0]).uniform(1, 2, shape).astype(ml_dtypes.float8_e4m3fn)


def with_gemm(x, w, device, **options):
    sizes = {"m": M, "n": N, "k": K, "dtype": "e4m3", "transpose_b": True, "out_dtype": "f32"}
    return ptxgen.build("Gemm", target="sm_90a", **sizes, **options)(a=x, b=w, device=device)


def with_mixed_gemm(x, w, device, **options):
    layer = mixed.Layer.parse(f"n={N},k={K},{FP8},output=f32")
    kernel = mixed_cases.build(layer, None, "sm_90a", m=M, **options)
    inputs = kernel.sample_inputs() | mixed.pack(layer, w.astype(np.float32), np.ones((N, 1)))
    inputs |= {"x": x.view(inputs["x"].dtype), "x_scales": np.ones_like(inputs["x_scales"])}
    return kernel(**inputs, device=device)


def with_ops(x, w, device, **options):
    return ops.gemm(x, w.T, out_dtype="f32", device=device, **options)


@pytest.mark.parametrize("multiply", [with_gemm, with_mixed_gemm, with_ops])
def test_a_long_positive_sum_is_accurate_by_default(multiply, hopper):
    """Hopper's tensor cores cut low bits off, so products of one sign are the worst case."""
    x, w = positive(M, K), positive(N, K)
    expected = x.astype(float) @ w.astype(float).T
    promoted, fast = multiply(x, w, hopper), multiply(x, w, hopper, fast_accumulation=True)
    assert compare(promoted, expected, BF16_LIMIT)
    np.testing.assert_allclose(fast, expected, rtol=0.1)
    if hopper == "cuda":  # the simulator cuts nothing off
        assert abs(promoted - expected).max() < abs(fast - expected).max()


@pytest.mark.parametrize("multiply", [with_gemm, with_mixed_gemm, with_ops])
def test_only_fast_accumulation_leaves_the_sums_in_the_tensor_cores(multiply):
    def f32_additions(**options):
        sim = ptxgen.Simulator(profile=True)
        multiply(positive(M, K), positive(N, K), sim, **options)
        counts = sim.profile.instructions
        return sum(counts[opcode] for opcode in counts if re.fullmatch(r"(add|fma).*f32", opcode))

    assert f32_additions() > f32_additions(fast_accumulation=True)
