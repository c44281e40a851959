"""One case for each kind of configuration and problem on Blackwell, for the simulator, ptxas and a GPU."""

import pytest

import ptxgen

# Ragged on every side. Each cluster gets three tiles or more, so both buffers of accumulators are reused.
SIZES = {"m": 300, "n": 272, "k": 208, "dtype": "f16"}

LONE, PAIR = "tile=128x128x64", "tile=128x256x64,stages=3,cluster=2x1,pair"
SWAPPED_PAIR = "tile=96x128x64,cluster=1x2,swap,pair"
CONFIGS = [
    *(f"tile=128x{n}x64,stages=3" for n in range(128, 257, 32)),
    *(f"tile=128x{n}x64,cluster=2x1,pair" for n in range(128, 257, 32)),
    "tile=128x128x32,stages=5,cluster=2x1",
    "tile=128x128x128,cluster=1x2",
    "tile=128x64x64,cluster=2x2",
    "tile=16x128x64,swap",
    "tile=256x128x64,swap,cluster=1x2",
    "tile=48x128x64,swap,cluster=2x1",
    SWAPPED_PAIR,
    f"{LONE},split_k=3",
    f"{LONE},stream_k",
    f"{PAIR},stream_k",
    f"{SWAPPED_PAIR},split_k=2",
]
_ALONG_K = {"transpose_b": True, "k": 288}
PROBLEMS = [
    {"transpose_a": True, "m": 304},
    {"dtype": "bf16", "out_dtype": "f32", "m": 5},
    {"batch": 3, "m": 70},
    {"batch": 2, "m": 70, "strided": True},
    {"groups": 5, "epilogue": "bias"},
    {"dtype": "e4m3", **_ALONG_K},
    {"dtype": "e5m2", "out_dtype": "e4m3", "groups": 3, **_ALONG_K},
    {"dtype": "s8", **_ALONG_K},
    {"dtype": "f32", "tf32": True, **_ALONG_K, "k": 72},
]

LAYERS = {
    "mxfp4": "weights=e2m1,activations=mxfp4,scales=e8m0,group=32",
    "nvfp4": "weights=e2m1,activations=nvfp4,scales=e4m3,group=16,tensor_scale",
    "w4a8": "weights=e2m1,activations=mxfp8,scales=e8m0,group=32",
    "mxfp8": "weights=e4m3,activations=mxfp8,scales=e8m0,group=32",
    "mxfp8_e5m2": "weights=e5m2,activations=mxfp8,scales=e8m0,group=32",
}
"""The block-scaled ones."""


def build(config, **options):
    """A k-tile of 64 stands for 128 bytes of any type."""
    options = SIZES | options
    depth = 128 // ptxgen.dtypes.parse_dtype(options["dtype"]).bytes
    config = config if depth == 64 else config.replace("x64", f"x{depth}")
    return ptxgen.build("Gemm", target="sm_100a", config=f"tcgen05,{config}", **options)


def mostly_slow(name, values, quick):
    cases = [
        pytest.param(each, marks=() if each in quick else pytest.mark.slow, id=str(each)) for each in values
    ]
    return pytest.mark.parametrize(name, cases)
