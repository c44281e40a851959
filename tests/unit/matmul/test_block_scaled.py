"""MXFP8, MXFP4 and NVFP4 activations: quantising them, and their products on sm_120a and everywhere else."""

import ml_dtypes
import numpy as np
import pytest

import ptxgen
from ptxgen import Simulator, UsageError, mixed, ops
from ptxgen.testing import assert_correct
from tests.unit.matmul.blackwell_cases import LAYERS, mostly_slow
from tests.unit.matmul.mixed_cases import build

FORMATS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
SMALL = "mma,tile=32x32x128,part=16x16"
each_target = pytest.mark.parametrize("target", ["sm_120a", "sm_80"])


def decoded(codes, scales, to):
    """By ml_dtypes' own tables."""
    if to != "mxfp8":
        codes = (
            np.stack([codes & 15, codes >> 4], -1)
            .reshape(*codes.shape[:-1], -1)
            .view(ml_dtypes.float4_e2m1fn)
        )
    scales = scales if to == "nvfp4" else scales.view(ml_dtypes.float8_e8m0fnu)
    return codes.astype(float) * scales.astype(float).repeat(FORMATS[to], -1)[..., : codes.shape[-1]]


def check(name, sizes, config, target, device, **options):
    kernel = build(f"{sizes},{LAYERS[name]}", config, target, device, **options)
    assert ("block_scale" in kernel.ptx) == (target == "sm_120a")
    assert_correct(kernel, device, checks=())


@each_target
@mostly_slow("name", LAYERS, quick=["nvfp4", "w4a8"])
def test_every_layer(name, target, device):
    check(name, "n=40,k=384,output=f32", SMALL, target, device, m=37)


@pytest.mark.slow
@each_target
@pytest.mark.parametrize(
    ("name", "k", "config"),
    [
        (
            "mxfp4",
            2 * 288,
            "mma,tile=64x128x256,part=32x32,stages=3",
        ),  # Its rows of scales are no whole words.
        ("nvfp4", 330, "mma,tile=16x64x256,part=16x32"),
        ("nvfp4", 512, "mma,tile=128x128x128,part=64x32,stages=4,split_k=3"),
        ("w4a8", 301, "mma,tile=64x64x256,part=16x64"),
        ("mxfp8", 1280, "mma,tile=32x64x128,part=32x16,stages=3,stream_k"),
        ("mxfp4", 2, None),
        ("mxfp8", 640, None),
    ],
)
def test_other_shapes_and_configurations(name, k, config, target, device):
    check(name, f"n=150,k={k},bias", config, target, device, m=70)


@pytest.mark.slow
@each_target
@pytest.mark.parametrize(
    ("form", "name"), [("indexed", "mxfp4"), ("contiguous", "nvfp4"), ("masked", "w4a8")]
)
def test_every_row_layout(form, name, target, device):
    options = {"computation": f"form={form}", "epilogue": "swiglu", "strided": True}
    check(name, "n=48,k=160,experts=3", SMALL, target, device, m=45, **options)


@pytest.mark.parametrize("to", FORMATS)
@mostly_slow(
    "options", [{"k": 192}, {"k": 90, "dtype": "bf16"}, {"k": 64, "alignment": 4}], quick=[{"k": 192}]
)
def test_quantising_has_the_reference_s_bits(to, options, device):
    target = "sm_89" if to == "mxfp8" else "sm_75"
    assert_correct(ptxgen.build("Quantize", to=to, target=target, **options), device, checks=())


@pytest.mark.parametrize("to", FORMATS)
def test_what_each_format_holds_comes_back_exactly(to, device):
    block, rng = FORMATS[to], np.random.default_rng(0)
    values = rng.choice([0, 0.5, -1, 1.5, 2, -3, 4], (2, 3, 4, block))
    values[..., 5] = -6
    exponents = rng.integers(-9, 8, (2, 3, 4, 1)) * (1 if to == "nvfp4" else 13)
    x = (values * np.exp2(exponents)).reshape(2, 3, -1).astype(np.float32)
    codes, scales = ops.quantize(x, to, device=device)
    assert scales.shape == (2, 3, 4)
    assert (decoded(codes, scales, to) == x).all()


def test_fp4_rounds_to_nearest_even(device):
    x = np.float32([[6, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, -0.75, -2.6]])
    nearest = [6, 0, 0.5, 1, 1, 2, 2, 4, 4, 6, -1, -3]
    assert decoded(*ops.quantize(x, "mxfp4", device=device), "mxfp4").tolist() == [nearest]
    codes, scales = ops.quantize(x * 2**20, "nvfp4", tensor_scale=2**18, device=device)
    assert (decoded(codes, scales, "nvfp4") / 4).tolist() == [nearest]


@each_target
@mostly_slow("to", FORMATS, quick=[])
def test_zeros_stay_zeros_and_a_nan_spoils_only_its_row(to, target, device):
    layer = mixed.Layer.parse(f"n=16,k=64,{LAYERS[to]}")
    common = {"tensor_scale": 1} if layer.tensor_scale else {}
    buffers = mixed.pack(layer, np.ones((16, 64)), np.ones((16, 64 // FORMATS[to])), **common)
    x = np.float32([[0], [3], [3], [3]]).repeat(64, axis=1)
    x[2, 40], x[3, 7] = np.nan, -np.inf
    codes, scales = ops.quantize(x, to, device=device)
    y = build(layer, SMALL, target, device, m=4)(x=codes, x_scales=scales, **buffers, device=device)
    assert np.array_equal(y.astype(float), np.repeat([[0], [192], [np.nan], [np.nan]], 16, 1), equal_nan=True)


@pytest.mark.slow
def test_an_nvfp4_checkpoint_with_its_calibrated_input_scale():
    rng = np.random.default_rng(0)
    tensors = {
        "weight": rng.integers(0, 256, (32, 64), np.uint8),
        "weight_scale": rng.uniform(1, 448, (32, 8)).astype(ml_dtypes.float8_e4m3fn),
        "weight_scale_2": np.float32([2e-4]),
    }
    x = rng.normal(0, 0.01, (5, 128)).astype(np.float32)
    input_scale = float(np.abs(x).max()) / (6 * 448)
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    packed = mixed.from_checkpoint(tensors, config, activations="nvfp4", output="f32")
    codes, scales = ops.quantize(x, "nvfp4", tensor_scale=input_scale, device="sim")
    kernel = build(packed.layer, SMALL, "sm_120a", m=5, epilogue="alpha * acc")
    y = kernel(x=codes, x_scales=scales, alpha=input_scale, **packed.buffers, device="sim")
    w = decoded(tensors["weight"], tensors["weight_scale"], "nvfp4") * 2e-4
    assert np.allclose(y, input_scale * decoded(codes, scales, "nvfp4") @ w.T, atol=1e-6)
    assert np.linalg.norm(y - x @ w.T) < 0.15 * np.linalg.norm(y)


@mostly_slow("name", LAYERS, quick=["mxfp4"])
def test_linear_quantises_x_as_the_weight_says(name, device):
    rng = np.random.default_rng(0)
    w = ptxgen.Weight.quantize(rng.normal(0, 0.1, (24, 128)), LAYERS[name])
    x, (to, group) = rng.normal(0, 1, (2, 3, 128)).astype(np.float16), w.activations
    pair = ops.quantize(x, to, group, device=device)
    for given in (x, pair):
        y = ops.linear(given, w, out_dtype="f32", device=device)
        assert np.allclose(y, decoded(*pair, to) @ w.dequantize().T, atol=1e-5)


@pytest.mark.parametrize(("tuned_on", "is_taken"), [("Another", False), ("An RTX 5090", True)])
def test_linear_takes_the_card_s_own_mma_only_once_it_is_tuned(tuned_on, is_taken, tune):
    w = ptxgen.Weight.quantize(np.ones((16, 128)), LAYERS["mxfp4"])
    layer = f"n=16,k=128,{LAYERS['mxfp4']},output=f16,modest_scales"
    tune(tuned_on, "sm_120a", "MixedGemm", {"m": 8, "layer": layer}, SMALL)
    device = Simulator(1, capability=(12, 0), profile=True)
    device.name = "An RTX 5090"
    assert (ops.linear(np.ones((3, 128), np.float16), w, device=device) == 128).all()
    assert any("block_scale" in opcode for opcode in device.profile.instructions) == is_taken


def test_experts_refuse_them():
    w = ptxgen.Weight.quantize(np.ones((2, 32, 32)), LAYERS["mxfp4"])
    x, ids, shares = np.ones((1, 32), np.float16), np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32)
    with pytest.raises(UsageError, match="only for MixedGemm"):
        ops.moe(x, ids=ids, weights=shares, w_gate=w, w_up=w, w_down=w, device="sim")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: mixed.Layer.parse("weights=e2m1,activations=nvfp4,scales=e8m0,group=32"),
            "scales=e4m3,group=16",
        ),
        (lambda: mixed.Layer.parse(LAYERS["mxfp8"].replace("mxfp8", "mxfp4")), "take e2m1 weights"),
        (lambda: mixed.Layer.parse(LAYERS["mxfp4"] + ",x_group=64"), "no other x_group"),
        (lambda: mixed.Layer.parse(LAYERS["mxfp4"] + ",k=33"), "k must be even"),
        (
            lambda: mixed.pack(f"n=1,k=16,{LAYERS['nvfp4']}", np.ones((1, 16)), [[-2]], None, 1),
            "unsigned e4m3",
        ),
        (lambda: build(LAYERS["mxfp4"], target="sm_75"), "sm_80 or later"),
        (lambda: build(LAYERS["mxfp8"], "wgmma,tile=16x64x128,swap"), "take mma, without swap"),
        (lambda: ops.quantize(np.ones((1, 64), np.float32), "mxfp4", 16), "groups of 32"),
        (lambda: ops.quantize(np.ones((1, 64), np.float32), "mxfp4", tensor_scale=2), "for nvfp4"),
        (lambda: ops.quantize(np.ones((1, 64), np.float32), "nvfp4", tensor_scale=0), "from 2"),
        (lambda: ops.rms_norm(np.ones((1, 64), np.float32), None, 1e-5, quantize="mxfp4"), "mxfp4"),
    ],
)
def test_what_cannot_be_is_refused(action, message):
    with pytest.raises(UsageError, match=message):
        action()
