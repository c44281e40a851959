import pytest

from tests.unit.mixed.cases import build, each_scheme, verified


@pytest.mark.parametrize("target", ["sm_90a", None], ids=["sm_90a", "portable"])
@each_scheme
def test_the_cost_models_pick_on_more_tiles_than_multiprocessors(scheme, target):
    verified(build(f"n=1032,k=1024,{scheme}", target=target, device="cuda", m=2200), "cuda")


@pytest.mark.parametrize("m", [3, 16])
@each_scheme
def test_few_rows_and_a_long_k(scheme, m):
    verified(build(f"n=256,k=14336,{scheme}", target="sm_90a", device="cuda", m=m), "cuda")
