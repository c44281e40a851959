"""The attention kernels that need the most registers assemble without spills or serialised `wgmma`s."""

import pytest

import ptxgen
from tests.cases import every_target
from tests.ptxas.test_variants import check

EVERYTHING = {"window": 100, "soft_cap": 30, "lse": True, "batch_size": 4}
PREFILL = {"causal": True, "layout": "cache", **EVERYTHING}
DECODE = {"append": True, "rope": "neox", "qk_norm": True, "page_size": 16, **EVERYTHING}
CASES = {
    "prefill_96": ("FlashAttention", {**PREFILL, "head_dim": 96}),
    "prefill_128": ("FlashAttention", {**PREFILL, "head_dim": 128}),
    "prefill_256_paged": ("FlashAttention", {**PREFILL, "head_dim": 256, "page_size": 16}),
    "decode_256": ("DecodeAttention", {**DECODE, "head_dim": 256}),
    "decode_16_heads_to_one": ("DecodeAttention", {**DECODE, "n_kv_heads": 2}),
}


@every_target(usual=["sm_90a"])
@pytest.mark.parametrize("case", CASES)
def test_no_spills(case, target):
    name, options = CASES[case]
    check(ptxgen.build(name, target=target, **options))
