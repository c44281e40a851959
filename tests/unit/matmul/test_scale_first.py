"""Weights that are scaled before the MMA."""

import numpy as np
import pytest

import ptxgen
from ptxgen import mixed
from ptxgen.testing import assert_correct
from tests.unit.matmul.mixed_cases import SCALED_FIRST, SCHEMES, build, each_engine


@each_engine
@pytest.mark.parametrize("layer", SCALED_FIRST)
def test_every_kind_of_layer(layer, config, device):
    kernel = build(f"n=70,k=384,{layer}", config, device=device, m=20, scale_first=True)
    assert_correct(kernel, device, checks=())


@each_engine
def test_zero_points_round_even_beside_exact_scales(config, device):
    layer = "n=70,k=384,group=32,scales=e8m0,zeros=f16,output=f32"
    assert_correct(build(layer, config, device=device, m=20, scale_first=True), device, checks=())


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("m", [5, 40, 200])
@pytest.mark.parametrize("layer", SCALED_FIRST)
def test_the_default_configuration_under_every_check(layer, m, target, device):
    assert_correct(build(f"n=70,k=512,{layer}", None, target, device, m=m, scale_first=True), device)


@each_engine
@pytest.mark.parametrize(("scale_first", "expected"), [(False, 7 + 7 / 128), (True, 7 + 8 / 128)])
def test_a_weight_is_rounded_once_to_the_type_of_x(scale_first, expected, config, device):
    layer = mixed.Layer(n=16, k=128, group=32, activations="bf16", scales="bf16", output="f32")
    buffers = mixed.pack(layer, np.full((16, 128), 7), np.full((16, 4), 1 + 1 / 128))
    kernel = build(layer, config, device=device, m=1, scale_first=scale_first)
    x = np.eye(1, 128).astype(kernel.sample_inputs()["x"].dtype)
    assert (kernel(x=x, **buffers, device=device) == expected).all()


@pytest.mark.parametrize("layer", [SCHEMES["w4a8"], SCHEMES["w8a8_fp8_blocks"], "weights=e4m3,scales=none"])
def test_it_needs_scales_and_16_bit_activations(layer):
    with pytest.raises(ptxgen.UsageError, match="scale_first is for scaled weights beside f16 or bf16"):
        build(layer, scale_first=True)
