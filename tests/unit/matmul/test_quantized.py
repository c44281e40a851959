import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen import GemmConfig, Simulator, UnsupportedError, UsageError, compare
from ptxgen.checking import F16_LIMIT
from ptxgen.formats import FORMATS
from ptxgen.registry.matmul.variants.quantized import QuantizedGemm
from ptxgen.testing import assert_correct
from tests.real_blocks import REAL
from tests.unit.matmul.quantized_cases import QUANTIZED, build, each_config

each_engine = pytest.mark.parametrize("target", ["sm_80", "sm_90a"])


@each_config
@pytest.mark.parametrize("multiprocessors", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_every_kind_of_configuration(target, config, m, multiprocessors, device):
    kernel = build(target, config=config, m=m)
    assert_correct(kernel, Simulator(multiprocessors) if device == "sim" else device, checks=())


@pytest.mark.parametrize("target", ["sm_90a", pytest.param("sm_80", marks=pytest.mark.slow)])
@pytest.mark.parametrize("format", QUANTIZED)
def test_real_weights_in_every_format(format, target, device):
    y = build(target, format=format, m=8, n=19, k=1536)(x=REAL["x"], w=REAL[f"w.{format}"], device=device)
    assert compare(y, REAL[f"y.{format}"], F16_LIMIT)


@pytest.mark.parametrize("name", ["InterleavedWmmaQ4KGemm", "W4a16WmmaQ4KGemm", "TensorCoreQ4KGemm"])
def test_prepared_weights_are_the_same_weights(name, device):
    kernel = ptxgen.build(name, m=8, n=19, k=1536, target="sm_90a")
    x, w = REAL["x"], kernel.prepare(REAL["w.q4_k"])
    assert compare(kernel(x=x, w=w, device=device), REAL["y.q4_k"], F16_LIMIT)
    assert compare(kernel.reference(x=x, w=w), REAL["y.q4_k"], 1e-12)


@pytest.mark.parametrize("w", [REAL["w.q6_k"], REAL["w.q4_k"].view(np.int8), [1, 2]])
def test_prepare_refuses_other_weights(w):
    with pytest.raises(UsageError, match=r"rows of Q4_K as a numpy uint8\[19, 864\]"):
        ptxgen.build("W4a16WmmaQ4KGemm", n=19, k=1536).prepare(w)


@settings(max_examples=8)
@given(
    target=st.sampled_from(["sm_75", "sm_80", "sm_90a"]),
    format=st.sampled_from(QUANTIZED),
    dtype=st.sampled_from(["f32", "f16", "bf16"]),
    m=st.integers(1, 70),
    n=st.integers(1, 140),
    k=st.integers(1, 600),
)
def test_any_shape(target, format, dtype, m, n, k):
    k += -k % FORMATS[format].block
    assert_correct(build(target, format=format, dtype=dtype, m=m, n=n, k=k), Simulator(3), checks=())


@each_engine
@pytest.mark.parametrize("epilogue", ["swiglu", "h = gelu(acc + bias) + residual; dict(y=h, total=sum(h))"])
def test_epilogues(target, epilogue, device):
    assert_correct(build(target, m=20, n=72, k=512, epilogue=epilogue), device, checks=())


@pytest.mark.parametrize("stages, parts", [(6, 1), (9, 4)])
def test_a_ring_too_deep_for_whole_k_tiles_takes_x_in_parts(stages, parts, device):
    config = GemmConfig("wgmma", 32, 128, 256, stages, swap=True)
    p = QuantizedGemm(m=20, n=40, k=2816, format=FORMATS["q4_0" if parts > 1 else "q2_k"]).matmul
    assert p.stages(config, ptxgen.TARGETS["sm_90a"]).x.parts == parts
    kernel = build("sm_90a", config=config, m=p.m, n=p.w.n, k=p.w.k, format=p.w.format)
    assert_correct(kernel, device, checks=())


@pytest.mark.parametrize("k", [8192 + 32, pytest.param(32768 + 256, marks=pytest.mark.slow)])
def test_rows_longer_than_the_narrowing_ctas_threads(k, device):
    """The first stays in registers, in a last turn that most threads sit out. The second is read twice."""
    assert_correct(build("sm_90a", format="q8_0", m=2, n=8, k=k), device, checks=())


def test_plain_weights(device):
    assert_correct(build("sm_80", format="bf16", m=19, n=5, k=70), device, checks=())


@pytest.mark.parametrize("target, k", [("sm_75", 96), ("sm_80", 896), ("sm_90a", 96), ("sm_90a", 896)])
def test_nothing_past_a_row_is_used(target, k, device):
    blocks = np.ones(3 * k // 32, FORMATS["q8_0"].layout).view(np.uint8)
    followed = ptxgen.to_device(np.concatenate([blocks, np.full(512, 0xFF, np.uint8)]), device)
    x, w = ptxgen.to_device(np.ones((9, k), np.float32), device), followed[: blocks.size].reshape((3, -1))
    assert (build(target, format="q8_0", m=9, n=3, k=k)(x=x, w=w).numpy() == k).all()


@each_engine
def test_activations_neither_overflow_nor_vanish(target, device):
    block = np.zeros(1, FORMATS["q4_1"].layout)
    block["m"] = 1
    sizes = np.array([[4096], [1e7], [1e36], [1e-30], [0]], np.float32)
    kernel = build(target, format="q4_1", m=5, n=1, k=128)
    y = kernel(x=sizes * (np.arange(128) < 32), w=np.tile(block, 4).view(np.uint8)[None], device=device)
    assert compare(y, 32 * sizes.astype(np.float64), F16_LIMIT)


@each_engine
def test_weights_beyond_f16_in_any_order(target, device):
    """Each step of each row has an exponent of its own, so the accumulators rescale as the amax grows."""
    rng = np.random.default_rng(0)
    w = FORMATS["mxfp4"].random(rng, 24, 1024)
    w[:, ::17] = (rng.integers(60, 190, (24, 1)) + rng.integers(0, 12, (24, 4))).repeat(8, axis=1)
    x = rng.standard_normal((16, 1024), np.float32)
    y = build(target, format="mxfp4", m=16, n=24, k=1024)(x=x, w=w, device=device)
    weights = gguf.dequantize(w, gguf.GGMLQuantizationType.MXFP4).astype(np.float64)
    assert compare(y.T, weights @ x.T, F16_LIMIT)


def test_a_nan_stays_in_its_row(device):
    kernel = build("sm_90a", m=3, n=8, k=256)
    inputs = kernel.sample_inputs()
    inputs["x"][1, 7] = np.nan
    assert np.isnan(kernel(**inputs, device=device)).tolist() == [[row == 1] * 8 for row in range(3)]


@pytest.mark.parametrize(
    "parameters, reason",
    [
        ({"k": 896}, "multiple of 256"),
        ({"config": "wgmma,tile=64x128x64,swap"}, "tile_k is 256"),
        ({"config": "wgmma,tile=64x128x256"}, "say swap"),
        ({"config": "wgmma,tile=64x128x256,swap,dynamic", "format": "q6_k"}, "whole 16 bytes"),
        ({"config": "wgmma,tile=256x128x256,stages=8,swap"}, "bytes of shared memory"),
        ({"config": "mma,tile=128x128x256,part=64x64"}, "registers"),
        ({"config": "mma,tile=64x64x256,part=64x16", "format": "f16"}, "use Gemm"),
    ],
)
def test_refusals(parameters, reason):
    with pytest.raises(UsageError, match=reason):
        build("sm_90a", **parameters)


def test_wgmma_names_its_target():
    with pytest.raises(UnsupportedError, match="needs sm_90a"):
        build("sm_90", config="wgmma,tile=64x128x256,swap")
