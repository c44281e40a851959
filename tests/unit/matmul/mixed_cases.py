"""The quantisation schemes in common use, and ways to build them."""

import pytest

import ptxgen

SCHEMES = {
    "gptq_w4a16": "group=128",
    "awq_w4a16": "group=128,zeros=int8,bias",
    "w8a16": "weights=int8,activations=bf16,scales=bf16",
    "w4a8": "activations=int8,group=128",
    "w8a8_int8": "weights=int8,activations=int8,scales=f32",
    "w8a8_fp8_blocks": "weights=e4m3,activations=e4m3,scales=f32,group=128,block=128,x_group=128",
    "mxfp4": "weights=e2m1,activations=bf16,scales=e8m0,group=32",
    "nvfp4": "weights=e2m1,scales=e4m3,group=16,tensor_scale",
    "w4a4": "activations=int4,group=128,x_group=64",
}
SCALED_FIRST = [
    "group=32",
    "group=32,activations=bf16,zeros=int8",
    "group=64,zeros=f16",
    SCHEMES["mxfp4"],
    SCHEMES["nvfp4"],
    "weights=e2m1,activations=bf16,scales=e4m3,group=16",
    "weights=int8,group=128",
    "weights=e4m3,activations=bf16,group=128",
]
MMA = "mma,tile=32x32x128,stages=3,part=16x16"
WGMMA = "wgmma,tile=16x64x128,swap"

each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
each_engine = pytest.mark.parametrize("config", [MMA, WGMMA], ids=["mma", "wgmma"])


def build(layer, config=None, target=None, device="sim", **options):
    """For the lowest target that has the engine and the types. A GPU that lacks it skips the test."""
    target = target or ("sm_90a" if "wgmma" in str(config) else "sm_89" if "ons=e" in str(layer) else "sm_80")
    if device == "cuda" and not ptxgen.TARGETS[target].runs_on(ptxgen.resolve_device(device).capability):
        pytest.skip(f"this GPU cannot run {target}")
    return ptxgen.build("MixedGemm", target=target, layer=layer, config=config, **options)
