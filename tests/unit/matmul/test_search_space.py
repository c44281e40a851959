import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen import TARGETS, UsageError
from ptxgen.dtypes import bf16
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.heuristics import best, ranked
from ptxgen.registry.matmul.scheduler import resident_ctas
from ptxgen.registry.matmul.variants.gemm import Gemm

LARGE = Gemm(m=4096, n=4096, k=4096, dtype=bf16)


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_90a"])
def test_every_configuration_reads_back_from_its_spelling(target):
    listed = ranked(LARGE.matmul, TARGETS[target])
    assert len(set(listed)) == len(listed)
    assert [GemmConfig.parse(str(config)) for config in listed] == listed


def test_the_space_has_every_kind():
    listed = ranked(LARGE.matmul, TARGETS["sm_90a"])
    assert {c.tile_n for c in listed} >= set(range(128, 257, 16))
    assert {c.scheduler for c in listed} == {"static", "dynamic", "stream_k"}
    for field in ("pingpong", "cluster_m", "cluster_n", "split_k", "stages"):
        assert len({getattr(c, field) for c in listed}) > 1
    small_m = ranked(Gemm(m=5, n=4096, k=4096, dtype=bf16).matmul, TARGETS["sm_90a"])
    assert any(c.swap and c.tile_m == 8 for c in small_m)


@given(m=st.integers(17, 128), n=st.integers(32, 128), k=st.integers(32, 256))
@settings(max_examples=12)
def test_a_short_launch_on_plain_weights_keeps_most_sms_busy(m, n, k):
    """An H200's memory outruns all but the whole card, and a cluster that waits doubles the time."""
    p = Gemm(m=m, n=128 * n, k=128 * k, dtype=bf16, transpose_b=True).matmul
    c = best(p, TARGETS["sm_90a"])
    ctas = cdiv(m, c.tile_m) * cdiv(p.w.n, c.tile_n) * c.split_k
    assert c.scheduler == "stream_k" or ctas >= 96 or c.blocks > 1
    assert c.scheduler != "in_cluster" or ctas <= resident_ctas(c.split_k, c.blocks)


def test_a_spelling_may_be_loose():
    expected = GemmConfig("wgmma", 128, 256, 64, 4, scheduler="stream_k")
    assert GemmConfig.parse(" Stream-K, WGMMA  Tile = 128X256x64,stages=4\r\n") == expected


@pytest.mark.parametrize(
    ("config", "options", "rule"),
    [
        ("wgmma", {}, "names an engine and a tile"),
        ("wgmma,mma,tile=64x64x64", {}, "engine twice"),
        ("wgmma,tile=64x64", {}, "TILE_MxTILE_NxTILE_K"),
        ("wgmma,tile=64x64x64,pingpnog", {}, "Did you mean pingpong"),
        ("wgmma,tile=64x64x64,stages", {}, "stages=STAGES"),
        ("wgmma,tile=0x64x64", {}, "tile_m must be from 1"),
        ("wgmma,tile=96x64x64", {}, "tile_m is 64, 128 or 256"),
        ("wgmma,tile=64x100x64", {}, "a multiple of 16"),
        ("wgmma,tile=256x256x64", {}, "registers for 192 accumulators, not 256"),
        ("wgmma,tile=128x256x64,stages=5", {}, "bytes of shared memory, and sm_90a has 232448"),
        ("wgmma,tile=64x64x64,stages=1", {}, "2 to 16 stages"),
        ("wgmma,tile=64x64x64,cluster=3x1", {}, "1, 2 or 4 CTAs"),
        ("wgmma,tile=64x64x64,split_k=5", {}, "k has 4 k-tiles"),
        ("wgmma,tile=64x64x64,stream_k", {"batch_invariant": True}, "batch_invariant"),
        ("wgmma,tile=64x64x64,dynamic", {"k": 100}, "rows of whole 16 bytes"),
        ("wgmma,tile=64x64x128", {"dtype": "e4m3"}, "b[n, k]"),
        ("wgmma,tile=64x64x64", {"target": "sm_100"}, "needs sm_90a"),
        ("mma,tile=64x64x32,part=32x32,pingpong", {}, "are for wgmma"),
        ("mma,tile=64x64x32", {}, "part_m is one of (16, 32, 64)"),
        ("mma,tile=64x64x32,part=32x32", {"dtype": "f32"}, "tf32"),
        ("fma,tile=64x64x8,part=1x1", {}, "at most 1024 threads, not 4096"),
        ("fma,tile=256x256x8,part=8x8", {}, "registers"),
        (None, {"dtype": "e4m3", "target": "sm_80"}, "needs sm_89"),
        (None, {"tf32": True}, "tf32 is for f32"),
        (None, {"groups": 2, "batch": 2}, "not both"),
        (None, {"index_dtype": "s64"}, "no effect without groups or gather"),
        (None, {"m": 2**31 - 1, "n": 2**31 - 8}, "too large"),
    ],
)
def test_what_is_impossible_is_refused_with_its_rule(config, options, rule):
    with pytest.raises(UsageError, match=re.escape(rule)):
        ptxgen.build("Gemm", **{"target": "sm_90a", "config": config, **options})
