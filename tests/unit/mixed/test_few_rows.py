import numpy as np
import pytest

import ptxgen
from ptxgen.registry import mixed
from tests.unit.mixed.cases import SCHEMES, build, verified


def picked(layer, m, target="sm_90", device="sim", **options):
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
        ("group=128,activations=bf16,scales=f32,zeros=bf16,tensor_scale", 11, "sm_90"),
    ],
)
def test_several_panels_and_a_last_window_in_part(layer, m, target, multiprocessors, device):
    on = ptxgen.Simulator(multiprocessors) if device == "sim" else device
    verified(picked(f"n=150,k=2304,{layer}", m, target, device, constant_weights=multiprocessors == 1), on)


@pytest.mark.parametrize("rows", [0, 1, 9])
def test_fewer_rows_and_a_fused_tail(rows, device):
    kernel = picked("n=21,k=256,group=128", 16, device=device, epilogue="gelu(acc) + residual")
    inputs = kernel.sample_inputs()
    verified(kernel, device, x=inputs["x"][:rows], residual=inputs["residual"][:rows])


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
        ("group=64", {}, "groups of 128"),
        ("group=128,k=384", {}, "multiple of 256"),
        ("group=128,output=f32", {}, "at most 16 bits"),
        ("group=128", {"m": 9}, "all 9 rows"),
        ("group=128", {"computation": "batch_invariant"}, "plain, dense"),
    ],
)
def test_what_it_cannot_take_is_refused(layer, options, rule):
    with pytest.raises(ptxgen.UsageError, match=rule):
        build(layer, "mma,tile=8x16x2048,stages=3,swap", **{"m": 8} | options)
