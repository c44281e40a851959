import contextlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen import UnsupportedError, UsageError, mixed
from ptxgen.registry.matmul.heuristics import ranked
from ptxgen.registry.matmul.variants.mixed import MixedGemm
from ptxgen.registry.quantize.numbers import NUMBERS, SCALE_TYPES, ZERO_TYPES
from ptxgen.testing import assert_correct
from tests.unit.matmul.mixed_cases import MMA, SCHEMES, WGMMA, build, each_engine, each_scheme


@each_engine
@each_scheme
def test_every_scheme(scheme, config, device):
    if config == WGMMA and "activations=int4" in scheme:
        with pytest.raises(UsageError, match="wgmma has no int4"):
            build(scheme, config)
    else:
        kernel = build(f"n=70,k=480,output=f32,{scheme}", config, device=device, m=19)
        assert_correct(kernel, device, checks=())


@pytest.mark.parametrize(
    "layer",
    [
        "weights=int8,zeros=f16,group=32",
        "activations=bf16,zeros=bf16,scales=uint8,tensor_scale,group=64,block=3",
        "activations=int8,zeros=int8,x_group=32",
        "activations=int4,zeros=f32",
        "activations=e5m2,group=32",
        "activations=e4m3,weights=e2m1,scales=e8m0,group=32",
        "activations=e4m3,weights=e5m2,scales=none,tensor_scale",
    ],
)
def test_other_combinations_at_sizes_that_need_padding(layer, device):
    assert_correct(build(f"n=21,k=150,output=f32,{layer}", MMA, device=device, m=9), device, checks=())


@pytest.mark.parametrize("scheme", ["awq_w4a16", "w8a8_int8", "w4a4"])
def test_sm_75(scheme):
    assert_correct(build(f"n=40,k=384,{SCHEMES[scheme]}", MMA, "sm_75", m=19), "sim", checks=())


@pytest.mark.parametrize(
    ("config", "multiprocessors"),
    [
        ("mma,tile=16x32x64,part=16x32,stream_k", 1),
        ("mma,tile=16x32x64,part=16x16,stages=3,stream_k,blocks=2", 3),
        ("mma,tile=32x64x256,part=32x16,split_k=3", 3),
        ("wgmma,tile=16x64x128,swap,pingpong", 1),
        ("wgmma,tile=16x64x64,swap,stream_k,stages=3", 3),
        ("wgmma,tile=16x128x128,swap,cluster=1x2,dynamic", 3),
    ],
)
def test_schedules_that_wrap_the_rings(config, multiprocessors, device):
    layer = "n=136,k=1024,activations=e4m3,weights=e2m1,group=256,x_group=64"
    on = ptxgen.Simulator(multiprocessors=multiprocessors) if device == "sim" else device
    assert_correct(build(layer, config, device=device, m=20), on, checks=())


@pytest.mark.parametrize(
    ("form", "config"),
    [("indexed", MMA), *((form, c) for form in ("contiguous", "masked") for c in (MMA, WGMMA))],
)
def test_experts(form, config, device):
    layer = f"n=24,k=256,experts=3,bias,tensor_scale,{SCHEMES['w4a8']}"
    assert_correct(build(layer, config, device=device, m=21, computation={"form": form}), device, checks=())


@each_engine
@pytest.mark.parametrize("counts", [[16, 0, 1], [0, 3, 0], [0, 0, 0]])
def test_experts_with_small_m_or_none(counts, config):
    layer = mixed.Layer(n=64, k=256, group=128, experts=3)
    kernel = build(layer, config, m=17, computation="form=contiguous")
    weights = mixed.pack(layer, np.ones((3, 64, 256)), np.ones((3, 64, 2)))
    offsets = np.cumsum([0, *counts], dtype=np.int32)
    y = kernel(x=np.ones((sum(counts), 256), np.float16), offsets=offsets, **weights, device="sim")
    assert y.shape == (sum(counts), 64)
    assert (y == 256).all()


@each_engine
def test_masked_rows_may_hold_nan_and_counts_are_clamped(config, device):
    kernel = build(
        "n=16,k=128,experts=3,activations=int8", config, device=device, m=9, computation="form=masked"
    )
    scales = kernel.sample_inputs()["x_scales"]
    scales[0], scales[1, 4:] = np.nan, np.nan
    untouched = np.full((3, 9, 16), np.nan, ml_dtypes.bfloat16)
    assert_correct(
        kernel, device, checks=(), x_scales=scales, counts=np.array([-5, 4, 1000], np.int32), y=untouched
    )


def test_an_index_out_of_range_gives_a_row_of_zeros():
    kernel = build("n=16,k=128,activations=int8,x_group=64", MMA, m=4, computation="form=indexed")
    y = kernel(**kernel.sample_inputs(indices=np.array([2, -1, 3, 2**31 - 1], np.int32)), device="sim")
    assert y.astype(np.float32).any(axis=1).tolist() == [True, False, False, False]


@pytest.mark.parametrize("activations", ["f16", "bf16"])
@pytest.mark.parametrize("weights", ["int4", "int8", "e2m1", "e4m3", "e5m2"])
def test_every_value_of_a_weight_comes_through_exactly(weights, activations, device):
    kinds = {"int4": ml_dtypes.int4, "e2m1": ml_dtypes.float4_e2m1fn, "int8": np.int8}
    codes = np.arange(1 << NUMBERS[weights].bits, dtype=np.uint8)
    values = codes.view(kinds.get(weights) or NUMBERS[weights].stored.numpy).astype(np.float32)
    w = np.resize(values[np.isfinite(values)], (17, 31))
    layer = mixed.Layer(17, 31, weights, activations, "f32", scales="none")
    x = np.eye(31).astype(layer.x.stored.numpy)
    y = build(layer, MMA, device=device, m=31)(x=x, **mixed.pack(layer, w), device=device)
    assert np.array_equal(y, w.T)


def test_e8m0_scales_beyond_the_range_of_f16():
    layer = mixed.Layer(3, 32, "e2m1", "f16", "f32", "e8m0", group=32)
    scales = np.exp2([[-100], [0], [100]])
    weights = mixed.pack(layer, np.full((3, 32), 1.5), scales)
    assert np.array_equal(
        build(layer, MMA, m=1)(x=np.ones((1, 32), np.float16), **weights, device="sim"), 48 * scales.T
    )


def test_f16_accumulators_are_rougher_and_within_their_limit(device):
    layer = f"n=32,k=512,output=f32,{SCHEMES['awq_w4a16']}"
    report = assert_correct(build(layer, MMA, device=device, m=8, computation="f16_sums"), device, checks=())
    assert report.outputs["y"].error > 1e-4


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_batch_invariance_across_kernels_built_for_other_rows(target, device):
    layer, results = "n=32,k=512,group=256,output=f32", []
    inputs = build(layer, m=65).sample_inputs()
    for m in (1, 2, 9, 65):
        kernel = build(layer, target=target, device=device, m=m, computation="batch_invariant")
        results.append(kernel(**{**inputs, "x": inputs["x"][:m]}, device=device)[0].tobytes())
    assert len(set(results)) == 1


@each_engine
def test_a_fused_epilogue(config):
    kernel = build("n=64,k=128,bias", config, m=5, epilogue="swiglu(acc + bias) + residual")
    assert_correct(kernel, "sim", checks=())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"layer": "experts=2"}, "needs the form indexed"),
        ({"computation": "form=masked"}, "needs a layer with experts"),
        ({"layer": "activations=bf16", "computation": "f16_sums"}, "for f16 activations"),
        ({"layer": "bias", "epilogue": "relu(acc)"}, "must read `bias`"),
        ({"computation": "batch_invariant", "config": f"{MMA},stream_k"}, "depend on m"),
        ({"computation": "form=indexed", "config": f"{WGMMA},dynamic"}, "takes no gathered rows"),
        ({"layer": "activations=int4", "config": WGMMA}, "wgmma has no int4"),
        ({"config": "mma,tile=128x128x64,part=64x32,blocks=3"}, "registers"),
        ({"config": f"{MMA},cluster=1x2"}, "are for wgmma"),
        ({"config": WGMMA, "target": "sm_80"}, "needs sm_90a"),
        ({"layer": "activations=e4m3", "target": "sm_86"}, "needs sm_89"),
        ({"layer": "activations=bf16", "target": "sm_75"}, "needs sm_80"),
    ],
)
def test_refusals_give_their_reason(options, reason):
    with pytest.raises(ptxgen.PtxgenError, match=reason):
        build(**{"layer": "n=64,k=256", **options})


@st.composite
def problems(draw):
    """With a target, and one of the configurations that the tuner would try."""

    def any_of(*values):
        return draw(st.sampled_from(values))

    activations = any_of("f16", "bf16", "e4m3", "e5m2", "int8", "int4")
    layer = mixed.Layer(
        draw(st.integers(1, 150)), any_of(2, 16, 32, 128) * draw(st.integers(1, 9)), "int4", activations
    )
    for name, values in {
        "weights": ("int4", "int8", "e2m1", "e4m3", "e5m2"),
        "output": ("f32", "auto"),
        "tensor_scale": (False, True),
        "scales": (*SCALE_TYPES, "none"),
        "group": (0, 16, 32, 64, 128, 512),
        "block": (1, 7, 128),
        "zeros": ("none", "int8", *ZERO_TYPES),
        "x_group": (0, 32, 64, 256),
        "bias": (False, True),
        "experts": (0, 0, 3),
    }.items():
        with contextlib.suppress(UsageError):
            layer = mixed.Layer.parse({**vars(layer), name: any_of(*values)})
    forms = ("contiguous", "masked") if layer.experts else ("dense", "dense")
    p = MixedGemm(draw(st.integers(1, 80)), layer, mixed.Computation(any_of(*forms, "indexed")))
    target = any_of("sm_90a", "sm_90a", "sm_75", "sm_80", "sm_89")
    try:
        configs = ranked(p.matmul, ptxgen.TARGETS[target])
    except UnsupportedError:
        assume(False)
    engine = any_of(*sorted({config.engine for config in configs}))
    return p, any_of(*(config for config in configs if config.engine == engine)), target


def check_drawn(problem):
    p, config, target = problem
    assert_correct(build(p.layer, config, target, m=p.m, computation=p.computation), "sim", checks=())


@settings(max_examples=5)
@given(problems())
def test_some_drawn_problems(problem):
    check_drawn(problem)


@pytest.mark.slow
@settings(max_examples=120)
@given(problems())
def test_many_drawn_problems(problem):
    check_drawn(problem)
