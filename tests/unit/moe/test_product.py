"""`ExpertMatmul`: each kind of weights, routing and arrangement of gate and up, on each main loop."""

import numpy as np
import pytest

import ptxgen
from ptxgen import Simulator, UsageError, compare
from ptxgen.checking import BF16_LIMIT

INT4, ZEROS = "weights=int4,group=128", "weights=int4,group=32,zeros=int8"
NVFP4 = "weights=e2m1,group=16,scales=e4m3,tensor_scale"
W8A16, INT3 = "weights=int8", "weights=int3,group=128"
W4A8, W8A8 = "weights=int4,group=128,activations=int8", "weights=int8,activations=int8"
BLOCK_FP8 = "weights=e4m3,activations=e4m3,scales=f32,group=128,x_group=128"
W4A4 = "weights=int4,activations=int4,x_group=64"
SMALL_GROUPS = "weights=e4m3,activations=e4m3,x_group=32"

WGMMA, MMA = "wgmma,tile={}x64x{},swap,blocks=2", "mma,tile=16x64x{},part=16x{}"


def verify(device, target="sm_90a", **options):
    sizes = {"m": 3, "n": 48, "k": 384, "experts": 3}
    kernel = ptxgen.build("ExpertMatmul", target=target, **sizes | options)
    report = kernel.verify(device=Simulator(3) if device == "sim" else device)
    assert report, report


@pytest.mark.parametrize(
    "scheme, gate_up, config, more",
    [
        (INT4, "halves", WGMMA.format(8, 256), {}),
        (ZEROS, "apart", MMA.format(128, 32), {"dtype": "f16"}),
        (NVFP4, "apart", "wgmma,tile=16x128x128,swap,stream_k", {"scale_first": True, "m": 11}),
        (W8A16, "halves", WGMMA.format(8, 128) + ",split_k=2,in_cluster", {"index_dtype": "s64"}),
        (INT3, "alternate", WGMMA.format(8, 128), {"dtype": "f32", "k": 200}),
        (W4A8, "apart", WGMMA.format(16, 256), {"m": 9, "n": 21}),
        (W8A8, "halves", MMA.format(128, 16), {}),
        (BLOCK_FP8, "halves", WGMMA.format(8, 256), {}),
        (W4A4, "apart", MMA.format(128, 16), {"target": "sm_80"}),
        ("bf16", "halves", WGMMA.format(8, 64), {"k": 136}),
        ("f16", "alternate", WGMMA.format(8, 64), {"dtype": "f16", "k": 136}),
        ("q4_k", "halves", WGMMA.format(8, 256), {"k": 512}),
        ("q6_k", "halves", MMA.format(256, 16), {"k": 256, "dtype": "f32", "target": "sm_80"}),
        ("q5_0", "halves", "mma,tile=2x16x512,stages=4,swap", {"m": 2, "k": 96}),
        ("q4_k", "apart", "mma,tile=1x16x512,stages=4,swap,blocks=2", {"k": 768, "strided": True}),
        ("f32", "apart", "mma,tile=4x16x512,stages=4,swap", {"dtype": "f32", "k": 40, "n": 21}),
    ],
)
def test_every_chosen_expert_meets_every_token(scheme, gate_up, config, more, device):
    epilogue = "gate_bias: PerColumn; silu(gate + gate_bias) * up"
    verify(device, scheme=scheme, gate_up=gate_up, config=config, epilogue=epilogue, **more)


@pytest.mark.parametrize(
    "scheme, config, more",
    [
        (INT4, WGMMA.format(8, 128) + ",split_k=4,in_cluster", {}),
        (ZEROS, "wgmma,tile=16x128x128,swap,stream_k", {"dtype": "f16", "f32_x": True, "m": 10}),
        (NVFP4, MMA.format(128, 16) + ",split_k=2", {"n": 21}),
        (W4A8, WGMMA.format(8, 256) + ",split_k=8,in_cluster", {"top_k": 5}),
        (SMALL_GROUPS, WGMMA.format(8, 128), {"strided": True}),
        ("bf16", WGMMA.format(8, 64) + ",split_k=2", {"k": 136}),
        ("bf16", MMA.format(64, 16), {"k": 136, "target": "sm_80"}),
        ("f16", WGMMA.format(8, 64), {"dtype": "f16", "f32_x": True, "k": 136}),
        ("mxfp4", WGMMA.format(8, 256) + ",split_k=2,in_cluster", {"k": 288}),
        ("q6_k", "mma,tile=1x16x768,stages=4,swap,blocks=2", {"k": 768, "top_k": 3, "settled": True}),
        (
            "q5_0",
            "mma,tile=1x16x256,stages=4,swap",
            {"k": 288, "top_k": 1, "n": 150, "m": 1, "strided": True},
        ),
        ("f32", "fma,tile=4x8x16", {"dtype": "f32", "k": 40, "n": 21}),
    ],
)
def test_the_weighted_sum(scheme, config, more, device):
    options = {"routing": "summed", "matrix_bias": "f32", "epilogue": "residual"}
    verify(device, scheme=scheme, config=config, **options | more)


@pytest.mark.parametrize(
    "scheme, routing, config, more",
    [
        (INT4, "indexed", "wgmma,tile=64x128x128,swap,trim", {"gate_up": "halves"}),
        (ZEROS, "indexed", WGMMA.format(16, 128), {"dtype": "f16", "scaled_x": True}),
        (BLOCK_FP8, "indexed", WGMMA.format(32, 128) + ",trim", {}),
        (BLOCK_FP8, "indexed", "wgmma,tile=256x128x128,swap,trim", {"m": 400, "experts": 2, "k": 256}),
        (BLOCK_FP8 + ",block=128", "contiguous", "wgmma,tile=64x96x128", {"epilogue": "acc", "n": 256}),
        (W8A8, "indexed", MMA.format(128, 16), {"target": "sm_80"}),
        ("bf16", "indexed", "wgmma,tile=96x128x64,swap,trim", {"k": 136, "gate_up": "halves"}),
        ("bf16", "contiguous", "wgmma,tile=64x64x64,swap,trim,pingpong", {"k": 136, "epilogue": "acc"}),
        (NVFP4, "contiguous", "wgmma,tile=64x128x128,swap,trim", {"epilogue": "bias", "scale_first": True}),
        ("q4_k", "indexed", "wgmma,tile=32x128x256,swap,trim", {"k": 512, "gate_up": "halves"}),
        ("q6_k", "indexed", "wgmma,tile=16x128x256,swap,trim,blocks=2", {"k": 768, "m": 30}),
        ("q5_0", "indexed", MMA.format(256, 16), {"k": 288, "gate_up": "halves", "target": "sm_80"}),
        ("q8_0", "contiguous", WGMMA.format(16, 256), {"k": 288, "epilogue": "acc"}),
    ],
)
def test_sorted_rows(scheme, routing, config, more, device):
    verify(device, scheme=scheme, routing=routing, config=config, **{"m": 110, "epilogue": "swiglu"} | more)


@pytest.mark.parametrize(
    "scheme, config",
    [
        (INT4, WGMMA.format(8, 128) + ",split_k=4,in_cluster"),
        (INT4, "wgmma,tile=8x64x128,swap,stream_k"),
        ("q8_0", "mma,tile=1x16x256,stages=4,swap"),
    ],
)
@pytest.mark.parametrize(
    "ids", [[[-1, 40, 2**31 - 1]] * 2, [[39, 39, 39], [0, -1, 33]]], ids=["nobody", "repeats"]
)
def test_experts_that_were_not_chosen_count_for_nothing(ids, scheme, config, device):
    options = {"m": 2, "n": 16, "k": 128, "experts": 40, "top_k": 3, "routing": "summed", "scheme": scheme}
    kernel = ptxgen.build("ExpertMatmul", target="sm_90a", config=config, **options)
    inputs = kernel.sample_inputs(ids=np.int32(ids))
    is_chosen = (np.int32(ids) == np.arange(40)[:, None, None]).any(-1)
    inputs["x"][~is_chosen] = np.nan
    inputs["weights"][(inputs["ids"] < 0) | (inputs["ids"] >= 40)] = np.nan
    expected = kernel.reference(**inputs)
    assert np.isfinite(expected).all()
    assert compare(kernel(**inputs, device=device), expected, BF16_LIMIT)


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"routing": "summed", "epilogue": "swiglu"}, "no gated epilogue"),
        ({"matrix_bias": "f32"}, "for summed routing"),
        ({"scheme": INT4, "gate_up": "halves", "epilogue": "swiglu", "n": 24}, "multiple of 16"),
        ({"scheme": INT4, "m": 9, "config": WGMMA.format(8, 128)}, "fit in one tile"),
        ({"scheme": INT4, "config": WGMMA.format(32, 128) + ",trim"}, "rows in groups"),
        ({"scheme": INT4, "routing": "indexed", "dtype": "f32"}, "scaled_x"),
        ({"epilogue": "sum(acc, axis=1)"}, "reduction"),
    ],
)
def test_what_cannot_be_built_is_refused(options, reason):
    with pytest.raises(UsageError, match=reason):
        _ = ptxgen.build("ExpertMatmul", target="sm_90a", **options).ptx


@pytest.mark.parametrize(
    "scheme, m",
    [("q5_0", 1), ("q5_0", 40), ("bf16", 3), (INT4, 3), pytest.param(W4A8, 3, marks=pytest.mark.slow)],
)
def test_a_matrix_for_each_of_some_masked_rows(scheme, m, device):
    verify(device, routing="masked", scheme=scheme, m=m, k=128, strided=True)
