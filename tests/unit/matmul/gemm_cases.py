"""One case for each kind of configuration and of problem, for the simulator, ptxas and the GPU."""

import pytest

import ptxgen

# Ragged on every side. Each ring wraps at least twice in a tile, and a block gets several tiles.
SIZES = {"m": 300, "n": 264, "k": 400}

CONFIGS = [
    "wgmma,tile=128x256x64,stages=3",
    "wgmma,tile=128x144x64,stages=2,cluster=2x1,band=1",
    "wgmma,tile=256x128x64,stages=3,cluster=1x2",
    "wgmma,tile=64x128x32,stages=4,cluster=2x2",
    "wgmma,tile=64x64x64,stages=3,cluster=4x1",
    "wgmma,tile=128x128x64,stages=3,pingpong,band=2",
    "wgmma,tile=64x160x64,stages=3,pingpong,cluster=2x1,dynamic",
    "wgmma,tile=64x128x64,stages=2,pingpong,stream_k",
    "wgmma,tile=128x128x128,stages=2,dynamic",
    "wgmma,tile=128x128x64,stages=2,cluster=2x1,stream_k",
    "wgmma,tile=128x128x64,stages=2,split_k=3",
    "wgmma,tile=96x128x64,stages=3,swap,cluster=1x2",
    "mma,tile=128x256x32,stages=4,part=64x64",
    "mma,tile=128x64x64,stages=2,part=32x32,stream_k",
    "mma,tile=64x128x32,stages=3,part=64x16,split_k=2",
    "fma,tile=128x128x8,part=8x8,split_k=2",
    "fma,tile=96x72x8,part=6x3",
    "fma,tile=64x128x16,part=4x8,stream_k",
]

PROBLEMS = [
    {"transpose_a": True},
    {"transpose_a": True, "transpose_b": True, "m": 67},
    {"transpose_b": True, "m": 5, "dtype": "bf16"},
    {"n": 37, "k": 201},
    {"n": 38, "k": 68, "transpose_b": True, "out_dtype": "f32"},
    {"batch": 3, "m": 70},
    {"batch": 2, "m": 70, "strided": True, "out_dtype": "bf16"},
    {"groups": 5, "epilogue": "bias"},
    {"groups": 37, "gather": True, "n": 72, "k": 72},
    {"groups": 3, "index_dtype": "s64"},
    {"gather": True, "index_dtype": "s64", "n": 72, "k": 72},
    {"dtype": "f32", "groups": 3, "transpose_a": True, "transpose_b": True, "n": 70, "k": 50},
    {"dtype": "f32", "tf32": True, "transpose_b": True},
    {"dtype": "f32", "tf32": True, "transpose_a": True, "m": 72},
    {"dtype": "s8", "transpose_b": True},
    {"dtype": "s8", "transpose_a": True, "n": 71, "m": 50},
    {"dtype": "s8", "transpose_b": True, "out_dtype": "f32", "m": 20},
    {"dtype": "e4m3", "transpose_b": True},
    {"dtype": "e5m2", "m": 40},
    {"dtype": "e4m3", "transpose_b": True, "m": 8, "n": 16, "k": 4400},
]


def _named(options):
    return pytest.param(options, id=",".join(f"{key}={value}" for key, value in options.items()))


def build(options, target=None):
    engine = str(options.get("config", "wgmma")).split(",")[0]
    sizes = SIZES | ({"k": 70} if engine == "fma" else {})
    return ptxgen.build(
        "Gemm", target=target or ("sm_90a" if engine == "wgmma" else "sm_80"), **sizes | options
    )


def portable_target(options):
    return "sm_89" if options.get("dtype") in ("e4m3", "e5m2") else "sm_80"


each_config = pytest.mark.parametrize(
    "options", [_named({"config": config, "transpose_b": bool(i % 2)}) for i, config in enumerate(CONFIGS)]
)
each_problem = pytest.mark.parametrize("options", [_named(options) for options in PROBLEMS])
