import pytest

import ptxgen
from tests.ptxas.test_variants import check


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("BatchedFusedResidualRmsNorm", {"batch_size": 4096, "row_axes": 4}),
        ("Sample", {"vocab_size": 128256, "row_axes": 4}),
        ("BatchedRope", {"factors": True, "row_axes": 4}),
        ("Embedding", {"row_axes": 4, "alignment": 4}),
        ("CacheWrite", {"queries": True, "rope": "neox", "row_axes": 4}),
        ("Elementwise", {"batched": True, "strided": True}),
        ("FlashAttention", {"soft_cap": 1e6}),
        ("FlashAttention", {"scale": 2}),
    ],
)
def test_strided_axes_and_a_huge_cap_spill_nothing(name, parameters):
    check(ptxgen.build(name, target="sm_90a", **parameters))
