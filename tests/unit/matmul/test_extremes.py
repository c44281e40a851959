"""Products whose intermediates leave the range of the type that would be the obvious one to hold them."""

import ml_dtypes
import numpy as np
import pytest

import ptxgen
from ptxgen import compare, ops
from ptxgen.checking import BF16_LIMIT, F16_LIMIT
from ptxgen.formats import FORMATS


@pytest.mark.parametrize("tokens, format", [(1, "q8_0"), (3, "q8_0"), (3, "f16")])
@pytest.mark.parametrize(
    "x, gate, down, weight, expected", [(1, 1, 4, 0.125, 16381), (8, 1.01, 2**-10, 1, 2089)]
)
def test_only_the_sum_of_f16_experts_must_fit(x, gate, down, weight, expected, tokens, format, device):
    w_gate, w_down = (FORMATS[format].encode(np.full((1, 32, 32), value)) for value in (gate, down))
    routing = np.zeros((tokens, 1), np.int32), np.full((tokens, 1), weight, np.float32)
    x = np.full((tokens, 32), x, np.float16)
    y = ops.moe(x, *routing, w_gate, w_gate, w_down, format=format, device=device)
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, expected, rtol=F16_LIMIT)


def test_a_token_may_choose_more_experts_than_this_rank_has(device):
    q8_0 = FORMATS["q8_0"]
    w, w_down = q8_0.encode(np.full((2, 32, 32), 1 / 32)), q8_0.encode(np.ones((2, 32, 32)) * [[[1]], [[2]]])
    ids, weights = np.int32([[-1, 1, -1, 0]] * 2), np.float32([[9, 0.5, 9, 0.25]] * 2)
    y = ops.moe(np.ones((2, 32), np.float32), ids, weights, w, w, w_down, format="q8_0", device=device)
    np.testing.assert_allclose(y, 32 / (1 + np.exp(-1)) * (0.5 * 2 + 0.25 * 1), rtol=F16_LIMIT)


def mxfp4_ones(exponents):
    """Rows of codes that all mean 1.0, with an exponent byte for each block."""
    blocks = np.zeros(np.shape(exponents), FORMATS["mxfp4"].layout)
    blocks["e"], blocks["qs"] = exponents, 0x22
    return blocks.view(np.uint8)


@pytest.mark.parametrize("rows", [1, 8, 20])
def test_mxfp4_at_both_ends_of_its_range(rows, device):
    x = np.full((rows, 32), 4, ml_dtypes.bfloat16)
    y = ops.linear(x, mxfp4_ones([[0], [240]]), format="mxfp4", device=device)
    np.testing.assert_allclose(y.astype(float), [[2.0**-120, 2.0**120]] * rows, rtol=BF16_LIMIT)


@pytest.mark.parametrize(
    "name, target", [("QuantizedGemv", "sm_80"), ("QuantizedGemm", "sm_80"), ("QuantizedGemm", "sm_90a")]
)
def test_any_mxfp4_scale_meets_any_size_of_x(name, target, device):
    """Each row's scale grows along k, so that the GEMM has to rescale its accumulators."""
    exponents = np.int32([0, 1, 20, 66, 127, 188, 230, 250])[:, None] + np.repeat([0, 2], 8)
    exponents = np.vstack([exponents, np.repeat([3, 252], 8)])
    x, w = np.exp2([-120, -60, 0, 60, 120], dtype=np.float32)[:, None].repeat(512, 1), mxfp4_ones(exponents)
    expected = x.astype(float) @ np.exp2(exponents - 127.0).repeat(32, 1).T
    y = ptxgen.build(name, m=5, n=9, k=512, format="mxfp4", target=target)(x=x, w=w, device=device)
    fits = (expected > 2.0**-126) & (expected < 2.0**127)
    np.testing.assert_allclose(y[fits], expected[fits], rtol=1e-6)
    assert np.isinf(y[expected > 2.0**128]).all() and (y[expected < 2.0**-126] < 2.0**-126).all()


@pytest.mark.parametrize("rows", [1, 2])
def test_small_activations_beside_an_outlier_that_meets_zeros(rows, device):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((rows, 512), np.float32), rng.standard_normal((32, 512))
    x[:, 5], weights[:, 5] = 1e4, 0
    w = FORMATS["q8_0"].encode(weights)
    weights = FORMATS["q8_0"].decode(w).astype(float)
    for arithmetic, limit in (("f16", F16_LIMIT), ("f32", 1e-5)):
        y = ops.linear(x, w, format="q8_0", arithmetic=arithmetic, device=device)
        assert compare(y, x @ weights.T, limit)
    # The bound that docs/reference/limits.md states for int16 activations.
    slack = np.abs(x).reshape(rows, -1, 32).max(-1).repeat(32, 1) / 65000 @ np.abs(weights).T
    assert (np.abs(ops.linear(x, w, format="q8_0", device=device) - x @ weights.T) <= slack).all()


@pytest.mark.parametrize("format", ["q4_k", "q5_k"])
@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_outliers_meet_weights_whose_minimum_cancels(format, target, device):
    """With d = dmin and scale = minimum, a code of 1 is a weight of exactly zero."""
    rng, stored = np.random.default_rng(0), FORMATS[format]
    codes = rng.integers(0, stored.top_code + 1, (32, 8, 32), np.uint8)
    codes[:, :, 5] = 1
    blocks = np.zeros(32, stored.layout)
    blocks["d"], blocks["dmin"], blocks["scales"] = 0.013, 0.013, 0xFF
    for name, values in stored.code_fields(codes).items():
        blocks[name] = values.reshape(len(blocks), -1)
    w, x = blocks.view(np.uint8).reshape(16, -1), rng.standard_normal((5, 512), np.float32)
    x[:, 5::32] = 1000 * rng.standard_normal((5, 16))
    weights = stored.decode(w).astype(float)
    assert not weights[:, 5::32].any()
    kernel = ptxgen.build("QuantizedGemv", k=512, n=16, m=5, format=format, target=target)
    assert compare(kernel(x=x, w=w, device=device), x @ weights.T, F16_LIMIT)


@pytest.mark.parametrize("value", [1e30, 1e-30])
def test_a_groups_sum_of_x_does_not_overflow(value, device):
    w = FORMATS["q4_k"].encode(np.full((16, 256), -3.0))
    x = np.full((4, 256), value, np.float32)
    y = ptxgen.build("QuantizedGemv", k=256, n=16, m=4)(x=x, w=w, device=device)
    np.testing.assert_allclose(y, x.astype(float) @ FORMATS["q4_k"].decode(w).T, rtol=F16_LIMIT)


def test_an_unknown_arithmetic_is_refused():
    with pytest.raises(ptxgen.UsageError, match="arithmetic"):
        ops.linear(np.ones((20, 8), np.float32), np.ones((8, 8), np.float32), arithmetic="int3", device="sim")


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_90a"])
@pytest.mark.parametrize("format", ["q4_k", "f32"])
def test_the_longest_row_builds_with_a_norm(format, target):
    kernel = ptxgen.build("QuantizedGemv", k=2**24, n=16, m=16, norm=True, format=format, target=target)
    assert kernel.manifest["launches"]


def test_a_norm_adds_up_its_squares_over_windows_of_x(device):
    kernel = ptxgen.build("QuantizedGemv", k=6144, n=24, m=16, norm=True, target="sm_75")
    assert kernel.verify(device=device)
