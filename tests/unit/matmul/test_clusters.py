"""Split-K within a cluster, in the `wgmma` and the streaming loops, and CTAs that share an SM."""

import pytest

import ptxgen
from ptxgen.testing import assert_correct

slow = pytest.mark.slow

WEIGHTS = {
    "dense": ("Gemm", 64, {"n": 136, "k": 1000, "dtype": "f16", "transpose_b": True}),
    "gguf": ("QuantizedGemm", 256, {"n": 72, "k": 2304, "format": "q4_k", "dtype": "f16"}),
    "codes": ("MixedGemm", 128, {"layer": "n=72,k=1152,group=128,zeros=int8"}),
}
"""Each has a ragged last tile, and a count of k-tiles that most counts of splits do not divide."""


def build(variant, device="sim", target="sm_90a", **options):
    if device == "cuda" and not ptxgen.TARGETS[target].runs_on(ptxgen.resolve_device(device).capability):
        pytest.skip(f"this GPU cannot run {target}")
    return ptxgen.build(variant, target=target, **options)


def swapped(weights, settings, device="sim", tile_n=64, **options):
    variant, tile_k, sizes = WEIGHTS[weights]
    config = f"wgmma,tile=16x{tile_n}x{tile_k},swap,{settings}"
    return build(variant, device, m=13, config=config, **sizes | options)


def cluster_size(kernel):
    return (kernel.manifest["launches"][-1]["cluster"] or [1])[0]


def has_partials(kernel):
    return any(argument["name"] == "partials" for argument in kernel.manifest["arguments"])


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("splits", [2, 3, 4, 8])
def test_splits_meet_in_a_cluster_with_no_workspace(splits, weights, device):
    kernel = swapped(weights, f"split_k={splits},in_cluster", device)
    assert cluster_size(kernel) == splits and not has_partials(kernel)
    assert has_partials(swapped(weights, f"split_k={splits}"))
    assert_correct(kernel, device, checks=())


@pytest.mark.parametrize(
    ("weights", "epilogue"),
    [("dense", "gelu(acc + bias) + residual"), ("gguf", "swiglu"), ("codes", "bias_residual")],
)
def test_the_epilogue_sees_only_whole_sums(weights, epilogue, device):
    kernel = swapped(weights, "split_k=3,in_cluster", device, tile_n=128, epilogue=epilogue)
    assert_correct(kernel, device, checks=())


@slow
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("splits", range(2, 9))
def test_any_splits_of_two_warpgroups_under_every_check(splits, weights, device):
    assert_correct(swapped(weights, f"split_k={splits},in_cluster", device, tile_n=128), device)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"k": 512, "groups": 2}, id="groups"),
        pytest.param({"k": 456}, id="a last split of 8 columns"),
        pytest.param({"k": 528, "dtype": "s8", "transpose_b": True}, id="integers"),
    ],
)
def test_without_swap(options, device):
    config = "wgmma,tile=64x64x64,split_k=8,in_cluster"
    assert_correct(build("Gemm", device, m=70, n=56, config=config, **options), device, checks=())


@pytest.mark.parametrize(
    ("weights", "tile_n", "blocks", "settings"),
    [
        ("dense", 128, 2, "split_k=3,in_cluster"),
        ("dense", 64, 3, "stream_k"),
        ("gguf", 64, 3, "split_k=4,in_cluster"),
        ("codes", 128, 2, "stages=3"),
    ],
)
def test_blocks_share_an_sm(weights, tile_n, blocks, settings, device):
    kernel = swapped(weights, f"{settings},blocks={blocks}", device, tile_n)
    assert f".minnctapersm {blocks}" in kernel.ptx
    assert_correct(kernel, device, checks=())


def test_blocks_on_mma(device):
    kernel = build("Gemm", device, "sm_80", m=40, n=72, k=200, config="mma,tile=32x64x32,part=32x32,blocks=4")
    assert ".minnctapersm 4" in kernel.ptx
    assert_correct(kernel, device, checks=())


@pytest.mark.parametrize(
    ("config", "rule"),
    [
        ("wgmma,tile=64x64x64,in_cluster", "in_cluster takes a split_k from 2 to 8"),
        ("wgmma,tile=64x64x64,split_k=9,in_cluster", "in_cluster takes a split_k from 2 to 8"),
        ("wgmma,tile=64x64x64,split_k=2,in_cluster,cluster=2x1", "neither cluster nor pingpong"),
        ("wgmma,tile=64x64x64,split_k=2,in_cluster,pingpong", "neither cluster nor pingpong"),
        ("wgmma,tile=128x256x64,stages=4,split_k=2,in_cluster", "shared memory"),
        ("wgmma,tile=64x64x128,split_k=8,in_cluster", "k has 4 k-tiles to split"),
        ("mma,tile=64x64x32,part=32x32,split_k=2,in_cluster", "in_cluster are for wgmma"),
        ("fma,tile=64x64x8,part=4x4,split_k=2,in_cluster", "in_cluster are for wgmma"),
        ("wgmma,tile=64x64x64,blocks=4", "too many blocks"),
        ("wgmma,tile=16x128x64,swap,blocks=3", "too many blocks"),
        ("wgmma,tile=64x64x64,blocks=2,dynamic", "too many blocks"),
        ("wgmma,tile=128x128x64,blocks=2", "registers for 32 accumulators, not 64"),
        ("wgmma,tile=64x64x64,stages=8,blocks=2", "shared memory"),
        ("mma,tile=64x64x32,part=16x32,blocks=9", "room for 2048 threads"),
        ("fma,tile=64x64x8,part=4x4,blocks=2", "takes no blocks"),
        ("wgmma,tile=64x64x64,blocks=0", "blocks"),
    ],
)
def test_impossible_settings_are_refused(config, rule):
    with pytest.raises(ptxgen.UsageError, match=rule):
        build("Gemm", m=64, n=256, k=512, transpose_b=True, config=config)


@pytest.mark.parametrize(
    ("splits", "options"),
    [
        (2, {"m": 1, "n": 50, "k": 4096, "format": "q4_k", "epilogue": "swiglu"}),
        (2, {"m": 6, "n": 37, "k": 3328, "format": "q6_k", "epilogue": "acc + bias"}),
        (4, {"m": 2, "n": 21, "k": 6400, "format": "q8_0", "epilogue": "residual"}),
        (4, {"m": 16, "n": 21, "k": 6144, "format": "bf16", "dtype": "bf16"}),
    ],
)
@pytest.mark.parametrize("checks", [(), pytest.param(None, marks=slow)], ids=["plain", "every check"])
def test_the_streaming_loop_splits_a_long_k_of_few_tiles(checks, splits, options, device):
    kernel = build("QuantizedGemv", device, **options)
    assert cluster_size(kernel) == splits and not has_partials(kernel)
    assert_correct(kernel, device, checks=checks)


def test_one_streaming_cluster_reuses_its_inbox_round_after_round(device):
    kernel = build("QuantizedGemv", device, m=3, n=400, k=3072, format="q4_k")
    assert cluster_size(kernel) == 2
    assert_correct(kernel, ptxgen.Simulator(multiprocessors=2) if device == "sim" else device, checks=())


@pytest.mark.parametrize(
    "options", [{"k": 2816}, {"n": 14336}, {"norm": True}, {"target": "sm_80"}], ids=lambda each: str(*each)
)
def test_the_streaming_loop_keeps_k_whole_otherwise(options):
    assert cluster_size(build("QuantizedGemv", **{"m": 1, "n": 64, "k": 4096} | options)) == 1
