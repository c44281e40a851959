"""GEMVs whose addresses would not all fit in registers assemble without spills."""

import random

import pytest

import ptxgen
from tests.cases import SWEPT_TARGETS
from tests.ptxas.test_variants import check

QUANTIZED = [name for name, format in ptxgen.FORMATS.items() if format.storage.bits == 8]


def test_three_formats_with_a_norm_and_sixteen_rows():
    formats = {"format": "q2_k", "k_format": "q3_k", "v_format": "q2_k"}
    check(
        ptxgen.build("QuantizedQkv", target="sm_80", k=3584, n=3584, kv_dim=512, norm=True, m=16, **formats)
    )


@pytest.mark.parametrize(("m", "format"), [(1, "q4_k"), (16, "q6_k")])
def test_split_k_within_a_cluster(m, format):
    check(ptxgen.build("QuantizedGemv", target="sm_90a", m=m, n=512, k=14336, format=format))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_any_formats_rows_and_lengths(seed):
    pick = random.Random(seed).choice
    formats = {name: pick(QUANTIZED) for name in ("format", "k_format", "v_format")}
    sizes = {"k": pick([2048, 3584, 4096, 5120, 14336]), "m": pick([1, 2, 3, 8, 12, 16]), "kv_dim": 512}
    target = pick(SWEPT_TARGETS)
    check(ptxgen.build("QuantizedQkv", target=target, norm=pick([True, False]), **sizes, **formats))
