import numpy as np
import pytest

import ptxgen
from ptxgen import mixed
from ptxgen.testing import assert_correct
from tests.unit.matmul.mixed_cases import SCHEMES, build

each_way_to_fetch_x = pytest.mark.parametrize(("m", "target"), [(8, "sm_80"), (16, "sm_90a")])


def picked(layer, m, target="sm_90a", device="sim", **options):
    kernel = build(layer, None, target, device, m=m, **options)
    assert "x16x2048" in kernel.ptx, "the cost model picked another loop"
    return kernel


@pytest.mark.parametrize("multiprocessors", [1, 3])
@pytest.mark.parametrize(
    ("layer", "m", "target"),
    [
        (SCHEMES["gptq_w4a16"], 16, "sm_90"),
        (SCHEMES["awq_w4a16"], 5, "sm_80"),
        ("group=128,activations=bf16,scales=bf16", 1, "sm_90"),
        (SCHEMES["gptq_w4a16"], 8, "sm_100"),
        ("group=128,activations=bf16,scales=f32,zeros=bf16,tensor_scale", 11, "sm_90"),
    ],
)
def test_several_panels_and_a_last_window_in_part(layer, m, target, multiprocessors, device):
    on = ptxgen.Simulator(multiprocessors) if device == "sim" else device
    kernel = picked(f"n=150,k=2304,{layer}", m, target, device, constant_weights=multiprocessors == 1)
    assert_correct(kernel, on, checks=())


@each_way_to_fetch_x
@pytest.mark.parametrize("k", [2048, 4096])
def test_whole_windows(k, m, target, device):
    on = ptxgen.Simulator(1) if device == "sim" else device
    assert_correct(picked(f"n=144,k={k},group=128,activations=bf16", m, target, device), on, checks=())


def test_a_warp_past_k_adds_nothing_even_if_no_scale_is_zero(device):
    layer = mixed.Layer(n=16, k=256, group=128, activations="bf16", scales="e8m0")
    buffers = mixed.pack(layer, np.ones((16, 256)), np.full((16, 2), 2.0**-120))
    kernel = picked(layer, 1, device=device)
    x = np.full((1, 256), 2.0**100).astype(kernel.sample_inputs()["x"].dtype)
    assert (kernel(x=x, **buffers, device=device).astype(float) == 2.0**-12).all()


@each_way_to_fetch_x
@pytest.mark.parametrize("rows", [0, 1, 7])
def test_fewer_rows_and_a_fused_epilogue(rows, m, target, device):
    kernel = picked("n=21,k=256,group=128", m, target, device, epilogue="gelu(acc) + residual")
    inputs = kernel.sample_inputs()
    assert_correct(kernel, device, checks=(), x=inputs["x"][:rows], residual=inputs["residual"][:rows])


@pytest.mark.parametrize("zero", [None, -3])
@pytest.mark.parametrize(("activations", "outlier"), [("f16", 6e4), ("bf16", 2.6e4), ("bf16", 1e37)])
def test_an_outlier_that_meets_weights_of_zero_leaves_no_trace(activations, outlier, zero, device):
    layer = mixed.Layer(n=16, k=256, group=128, activations=activations, zeros="int8" if zero else "none")
    w = np.random.default_rng(0).integers(-8, 8, (16, 256))
    w[:, 5] = zero or 0
    buffers = mixed.pack(layer, w, np.full((16, 2), 1 / 64), zero and np.full((16, 2), zero))
    kernel = picked(layer, 16, device=device)
    x = kernel.sample_inputs()["x"]
    x[:, 5] = outlier
    assert_correct(kernel, device, checks=(), x=x, **buffers)


@pytest.mark.parametrize("activations", ["f16", "bf16"])
def test_every_weight_comes_through_exactly(activations, device):
    layer = mixed.Layer(n=16, k=256, group=128, activations=activations)
    w = (np.arange(16)[:, None] + np.arange(256) * 7) % 16 - 8
    buffers, kernel = mixed.pack(layer, w, np.ones((16, 2))), picked(layer, 16, device=device)
    columns = np.arange(16) * 17
    x = np.eye(256)[columns].astype(kernel.sample_inputs()["x"].dtype)
    assert (kernel(x=x, **buffers, device=device).astype(float) == w.T[columns]).all()


@pytest.mark.parametrize(
    ("layer", "options", "rule"),
    [
        ("group=128", {"computation": "f16_sums"}, "adds up in f32"),
        ("group=128,k=384", {}, "multiple of 256"),
        ("group=128", {"m": 2**20}, "at most 65535 passes"),
    ],
)
def test_what_it_cannot_take_is_refused(layer, options, rule):
    with pytest.raises(ptxgen.UsageError, match=rule):
        build(layer, "mma,tile=8x16x2048,stages=3,swap", **{"m": 8} | options)
