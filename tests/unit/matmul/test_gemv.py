import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen import ops
from ptxgen.checking import F16_LIMIT, compare
from ptxgen.formats import FORMATS, QuantizedFormat
from ptxgen.sim import Simulator
from ptxgen.targets import TARGETS
from ptxgen.testing import assert_correct
from tests.cases import SWEPT_TARGETS
from tests.real_blocks import REAL

QUANTIZED = [name for name, format in FORMATS.items() if isinstance(format, QuantizedFormat)]
TRANSPORTS = ["sm_75", "sm_80", "sm_90a"]
ENGINE_ROWS = [1, 9]
"""One row takes the integer engines, and nine the f16 one."""


def assert_near(y, expected, limit=F16_LIMIT):
    comparison = compare(y, np.asarray(expected, np.float64), limit)
    assert comparison.ok, comparison


def gemv(**parameters):
    return ptxgen.build("QuantizedGemv", **parameters)


@pytest.mark.parametrize("kernel, format", [("Q4KGemv", "q4_k"), ("Q6KGemv", "q6_k")])
@pytest.mark.parametrize("target", SWEPT_TARGETS)
def test_real_weights_on_every_target(kernel, format, target, device):
    if device == "cuda" and not TARGETS[target].runs_on(ptxgen.runtime.resolve_device(device).capability):
        pytest.skip(f"this GPU does not run {target}")
    gemv = ptxgen.build(kernel, k=1536, n=19, target=target)
    assert_near(
        np.stack([gemv(x=x, w=REAL[f"w.{format}"], device=device) for x in REAL["x"]]), REAL[f"y.{format}"]
    )


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("rows", [2, 8])
def test_real_weights_in_every_format(format, rows, device):
    parts = [
        ops.linear(x, REAL[f"w.{format}"], format=format, device=device)
        for x in REAL["x"].reshape(-1, rows, 1536)
    ]
    assert_near(np.concatenate(parts), REAL[f"y.{format}"])


@pytest.mark.parametrize(
    "format, m, target",
    [
        # By default each format meets each engine once, and the transports take turns.
        pytest.param(format, m, target, marks=[pytest.mark.slow] * bool((i + j + k) % len(TRANSPORTS)))
        for i, format in enumerate(FORMATS)
        for j, m in enumerate(ENGINE_ROWS)
        for k, target in enumerate(TRANSPORTS)
    ],
)
def test_rows_of_any_alignment(format, m, target, device):
    k = 2048 + max(FORMATS[format].block, 3)
    kernel = gemv(format=format, k=k, n=19, m=m, target=target, constant_weights=True)
    assert_correct(kernel, device, checks=())


@pytest.mark.parametrize("multiprocessors", [1, 3])
@pytest.mark.parametrize("target", TRANSPORTS)
@pytest.mark.parametrize("format, m", [("q4_k", 1), ("q6_k", 5)])
def test_the_ring_wraps(multiprocessors, target, format, m):
    kernel = gemv(format=format, k=4352, n=230, m=m, target=target, constant_weights=True)
    assert_correct(kernel, Simulator(multiprocessors), checks=())


@pytest.mark.parametrize("multiprocessors", [2, 6])
@pytest.mark.parametrize(
    "format, m, k",
    [("q4_k", 1, 4096), ("q6_k", 1, 6400), ("q5_1", 2, 2080), ("q4_k", 16, 2304), ("q2_k", 20, 512)],
)
def test_the_schedule_for_large_weights(format, m, k, multiprocessors, device, monkeypatch):
    """A deep ring with few stages in flight, x held in registers, and blocks that share x in pairs."""
    monkeypatch.setattr("ptxgen.registry.matmul.mainloops.streaming.plan.SMALL_WEIGHTS", 0)
    if device == "cuda" and not TARGETS["sm_90"].runs_on(ptxgen.resolve_device(device).capability):
        pytest.skip("this GPU does not run sm_90")
    on = Simulator(multiprocessors) if device == "sim" else device
    kernel = gemv(format=format, k=k, n=300, m=m, epilogue="residual", target="sm_90", constant_weights=True)
    assert_correct(kernel, on, checks=())


@pytest.mark.parametrize(
    "format, m, k, cluster", [("q4_k", 8, 14336, 4), ("q5_k", 13, 3840, 2), ("q6_k", 3, 2304, 2)]
)
def test_a_cluster_splits_k_for_several_rows(format, m, k, cluster, device):
    """With few SMs, each cluster has several rounds of tiles."""
    kernel = gemv(format=format, k=k, n=70, m=m, epilogue="swiglu", target="sm_90")
    assert kernel.manifest["launches"][0]["cluster"][0] == cluster
    assert_correct(kernel, Simulator(4) if device == "sim" else device, checks=())


@pytest.mark.parametrize("target", TRANSPORTS)
def test_x_in_several_windows_and_tiles_in_several_panels(target, device):
    on = Simulator(1) if device == "sim" else device
    kernel = ptxgen.build("ChunkedTiledQ4KGemv", k=4352, n=37, outputs_per_block=4, target=target)
    assert_correct(kernel, on, checks=())
    kernel = gemv(k=9216, n=150, m=16, norm=True, epilogue="bias", format="q4_0", target=target)
    assert_correct(kernel, on, checks=())
    assert_correct(gemv(k=9216, n=20, m=16, norm=True, format="q4_k", target=target), on, checks=())


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("target", TRANSPORTS)
def test_sixteen_bit_weights_as_given(dtype, target, device):
    assert_correct(gemv(format=dtype, dtype=dtype, k=1040, n=37, m=11, target=target), device, checks=())


@pytest.mark.parametrize("m", [1, 6, 35])
@pytest.mark.parametrize("epilogue", ["bias_residual", "swiglu", "gelu(acc * alpha)"])
def test_fused_norm_and_epilogues(m, epilogue, device):
    assert_correct(gemv(k=512, n=37, m=m, norm=True, epilogue=epilogue, target="sm_90a"), device, checks=())


@pytest.mark.parametrize("m", ENGINE_ROWS)
@pytest.mark.parametrize("formats", [("q4_k", "q8_0", "q6_k"), ("q5_0", "f16", "q2_k")])
def test_three_formats_in_one_launch(m, formats, device):
    named = dict(zip(("format", "k_format", "v_format"), formats, strict=True))
    kernel = ptxgen.build("QuantizedQkv", k=2304, n=70, kv_dim=20, m=m, norm=True, epilogue="bias", **named)
    assert_correct(kernel, device, checks=())


@settings(max_examples=25)
@given(
    format=st.sampled_from(list(FORMATS)),
    blocks=st.integers(1, 40),
    n=st.integers(1, 70),
    m=st.integers(1, 18),
    dtype=st.sampled_from(["f32", "f16", "bf16"]),
    target=st.sampled_from(SWEPT_TARGETS),
    norm=st.booleans(),
)
def test_drawn_shapes(format, blocks, n, **parameters):
    # A row of few outputs may be small by chance, and its relative error then says nothing.
    kernel = gemv(format=format, k=blocks * FORMATS[format].block, n=n + 8, **parameters)
    assert_correct(kernel, "sim", checks=())


@settings(max_examples=10)
@given(
    name=st.sampled_from(
        ["MwvQ4KGemv", "MwvQ6KGemv", "HwDp4aQ6KGemv", "FusedFp32Q4KGemv", "InlineQ8Dp4aQ4KGemv"]
    ),
    blocks=st.integers(1, 20),
    num_warps=st.integers(1, 16),
)
def test_drawn_warp_counts(name, blocks, num_warps):
    kernel = ptxgen.build(name, k=256 * blocks, n=21, num_warps=num_warps, target="sm_90")
    assert_correct(kernel, "sim", checks=())


@pytest.mark.parametrize("k", [96, 896])
@pytest.mark.parametrize("m", ENGINE_ROWS)
@pytest.mark.parametrize("target", TRANSPORTS)
def test_nothing_past_the_last_row_is_read(k, m, target, device):
    ones = np.concatenate([np.array([1], np.float16).view(np.uint8), np.ones(32, np.uint8)])
    w = np.tile(ones, (3, k // 32))
    followed = ptxgen.to_device(np.concatenate([w.ravel(), np.full(256, 0xFF, np.uint8)]), device)
    gemv = ptxgen.build("QuantizedGemv", format="q8_0", k=k, n=3, m=m, target=target)
    y = gemv(x=ptxgen.to_device(np.ones((m, k), np.float32), device), w=followed[: w.size].reshape(w.shape))
    np.testing.assert_allclose(y.numpy(), k, rtol=1e-6)


@pytest.mark.parametrize("value", [4096, 1e7, 1e30, 1e-30])
@pytest.mark.parametrize("m", ENGINE_ROWS)
def test_sums_of_activations_do_not_overflow(value, m, device):
    block = np.concatenate([np.array([1, 1], np.float16).view(np.uint8), np.zeros(16, np.uint8)])
    y = ops.linear(np.full((m, 32), value, np.float32), block[None], format="q4_1", device=device)
    np.testing.assert_allclose(y, 32 * value, rtol=1e-6 if value == 4096 else F16_LIMIT)


@pytest.mark.parametrize("scale", [1e-20, 1e15])
@pytest.mark.parametrize("m", ENGINE_ROWS)
def test_weights_beyond_the_range_of_f16(scale, m, device):
    rng = np.random.default_rng(0)
    w, x = (
        FORMATS["mxfp4"].encode(scale * rng.standard_normal((20, 256))),
        rng.standard_normal((m, 256), np.float32),
    )
    assert_near(
        ops.linear(x, w, format="mxfp4", device=device), x @ FORMATS["mxfp4"].decode(w).astype(float).T
    )


@pytest.mark.parametrize("m", [2, 9])
@pytest.mark.parametrize("target", ["sm_75", "sm_80"])
def test_nan_and_zeros_stay_in_their_rows(m, target, device):
    gemv = ptxgen.build("QuantizedGemv", k=512, n=20, m=m, target=target)
    inputs = gemv.sample_inputs()
    inputs["x"][0, 77], inputs["x"][1] = np.nan, 0
    y = gemv(**inputs, device=device)
    assert np.isnan(y[0]).all() and not y[1].any() and np.isfinite(y[2:]).all()


@pytest.mark.parametrize(
    "kernel", [v.name for v in ptxgen.variants() if "Dp4a" in v.name and "Gemm" not in v.name]
)
def test_dp4a_variants_execute_dp4a(kernel):
    simulator = Simulator(profile=True)
    assert_correct(ptxgen.build(kernel, k=256, n=16), simulator, checks=())
    executed = {opcode.split(".")[0] for opcode in simulator.profile.instructions}
    assert "dp4a" in executed and "mma" not in executed


def test_linear_follows_torch(device):
    rng = np.random.default_rng(3)
    wide = rng.standard_normal((2, 21, 768)).astype(ml_dtypes.bfloat16)
    x, w, bias = wide[..., :512], FORMATS["q6_k"].random(rng, 24, 512), rng.standard_normal(24, np.float32)
    residual = rng.standard_normal((2, 21, 24)).astype(x.dtype)
    expected = x.astype(float) @ FORMATS["q6_k"].decode(w).T + bias + residual.astype(float)
    y = ops.linear(x, w, bias, format="Q6_K", residual=residual, out=residual, device=device)
    assert y is residual and y.dtype == x.dtype
    assert_near(y, expected, 8e-3)
    assert ops.linear(x[:0], w, format="q6_k", device=device).shape == (0, 21, 24)


def test_linear_takes_row_strides_and_plain_weights(device):
    wide = np.where(np.arange(192) < 64, 1, -1).astype(np.float32) * np.ones((2, 1), np.float32)
    w = ptxgen.to_device(np.ones((3, 64), np.float16), device)
    assert (ops.linear(ptxgen.to_device(wide, device)[:, :64], w).numpy() == 64).all()


@pytest.mark.parametrize(
    "w, format, cause",
    [
        (np.zeros((4, 144), np.uint8), None, "say how it is quantised"),
        (np.zeros((4, 144), np.uint8), "q4k_m", "Did you mean q4_k"),
        (np.zeros((4, 288), np.uint8), "q4_k", "rows of 512 q4_k weights, but x has rows of 256"),
        (np.zeros((4, 100), np.uint8), "q4_k", "blocks of 144 bytes"),
        (np.zeros((4, 144), np.float32), "q4_k", "must hold uint8"),
    ],
)
def test_linear_refuses(w, format, cause):
    with pytest.raises(ptxgen.UsageError, match=cause):
        ops.linear(np.zeros(256, np.float32), w, format=format, device="sim")


@pytest.mark.parametrize(
    "kernel, parameters, cause",
    [
        ("Q4KGemv", {"k": 896}, "multiple of 256, not 896"),
        ("Q4KGemv", {"num_warps": 4}, "unknown Q4KGemv parameter"),
        ("QuantizedGemv", {"epsilon": 1e-6}, "belong to the norm"),
        ("QuantizedQkv", {"epilogue": "swiglu"}, "needs w_gate and w_up"),
        ("TiledQ4KGemv", {"k": 1 << 17}, "do not fit"),
    ],
)
def test_impossible_parameters_are_refused(kernel, parameters, cause):
    with pytest.raises(ptxgen.UsageError, match=cause):
        ptxgen.build(kernel, **parameters)
