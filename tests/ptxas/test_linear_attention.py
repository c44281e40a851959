"""Real models' linear attention, and sampling at their vocabularies, keep all their values in registers."""

import pytest

import ptxgen
from tests.ptxas.test_variants import check

RAW_GATES = {"a_log_dtype": "f32", "dt_bias_dtype": "f32"}
EVERY_OPTION = {"min_p": True, "bitmask": True, "counts_dtype": "s32"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "target", "options"),
    [
        ("ChunkedGatedDeltaRule", "sm_90a", {"tile_v": 128, **RAW_GATES}),
        ("ChunkedGatedDeltaRule", "sm_80", {"per_channel": True, **RAW_GATES}),
        ("GatedDeltaRule", "sm_90a", {"conv_width": 4, "gate_activation": "silu", **RAW_GATES}),
        ("Sample", "sm_90a", {"vocab_size": 248320, "dtype": "bf16", **EVERY_OPTION}),
        ("TopK", "sm_90a", {"length": 248320, "k": 2048, "dtype": "bf16"}),
    ],
    ids=str,
)
def test_no_spills(kernel, target, options):
    check(ptxgen.build(kernel, target=target, **options))
