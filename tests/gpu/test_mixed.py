import pytest

from ptxgen import compare
from ptxgen.testing import assert_correct
from tests.unit.matmul.mixed_cases import build, each_scheme


@pytest.mark.parametrize("target", ["sm_90a", None], ids=["sm_90a", "portable"])
@each_scheme
def test_the_cost_models_pick_on_more_tiles_than_multiprocessors(scheme, target):
    assert_correct(build(f"n=1032,k=1024,{scheme}", target=target, device="cuda", m=2200), "cuda", checks=())


@pytest.mark.parametrize("m", [3, 16])
@each_scheme
def test_small_m_and_a_long_k(scheme, m):
    assert_correct(build(f"n=256,k=14336,{scheme}", target="sm_90a", device="cuda", m=m), "cuda", checks=())


@pytest.mark.parametrize(("m", "target"), [(1, "sm_80"), (16, "sm_90a"), (17, "sm_80"), (17, "sm_90a")])
def test_rows_of_weights_past_four_gibibytes(m, target):
    torch, n, scheme = pytest.importorskip("torch"), (1 << 21) + 64, "k=4096,group=128"
    small = build(f"n=64,{scheme}", m=m)
    inputs = small.sample_inputs()
    x, w, scales = (torch.from_numpy(inputs[name]).cuda() for name in ("x", "w", "scales"))
    all_w, all_scales = w.new_zeros((n, w.shape[1])), scales.new_zeros((len(scales), n))
    all_w[-64:], all_scales[:, -64:] = w, scales
    y = build(f"n={n},{scheme}", target=target, device="cuda", m=m)(x=x, w=all_w, scales=all_scales)
    assert compare(y[:, -64:].cpu().numpy(), small.reference(**inputs), small.limits["y"])
