import pytest

from tests.unit.mixed.cases import SCHEMES, build, each_scheme, verified


@pytest.mark.parametrize("target", ["sm_90a", None], ids=["sm_90a", "portable"])
@each_scheme
def test_the_cost_models_pick_on_more_tiles_than_multiprocessors(scheme, target):
    verified(build(f"n=1032,k=1024,{scheme}", target=target, device="cuda", m=2200), "cuda")


@pytest.mark.parametrize("scheme", ["gptq_w4a16", "w8a8_fp8_blocks"])
def test_few_rows_and_a_long_k(scheme):
    verified(build(f"n=256,k=14336,{SCHEMES[scheme]}", target="sm_90a", device="cuda", m=16), "cuda")
