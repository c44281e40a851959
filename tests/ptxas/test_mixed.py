import pytest

from ptxgen import TARGETS, UnsupportedError
from ptxgen.mixed import Layer
from ptxgen.registry.matmul.heuristics import ranked
from ptxgen.registry.matmul.variants.mixed import MixedGemm
from tests.cases import SWEPT_TARGETS
from tests.ptxas.test_gemm import assembles_cleanly
from tests.unit.matmul.mixed_cases import SCALED_FIRST, SCHEMES, build, each_scheme


@pytest.mark.parametrize("scheme", ["awq_w4a16", "w8a8_fp8_blocks"])
def test_the_largest_wgmma_tile_neither_spills_nor_serialises(scheme):
    assembles_cleanly(build(SCHEMES[scheme], "wgmma,tile=128x128x128,swap,stages=4", m=4096))


def test_fp8_blocks_without_swap_neither_spill_nor_serialise():
    assembles_cleanly(build(SCHEMES["w8a8_fp8_blocks"], "wgmma,tile=128x256x128,stages=3", m=4096))


@pytest.mark.parametrize(
    "layer", [SCALED_FIRST[0], *(pytest.param(each, marks=pytest.mark.slow) for each in SCALED_FIRST[1:])]
)
@pytest.mark.parametrize("m", [32, 4096])
def test_weights_that_are_scaled_first_do_not_spill(m, layer):
    problem = MixedGemm(m, Layer.parse(layer), scale_first=True).matmul
    config = ranked(problem, TARGETS["sm_90a"])[0]
    assembles_cleanly(build(layer, config, "sm_90a", m=m, scale_first=True))


@pytest.mark.slow
@pytest.mark.parametrize("target", SWEPT_TARGETS)
@each_scheme
def test_the_pick_and_the_hungriest_do_not_spill(scheme, target):
    try:
        listed = ranked(MixedGemm(4096, Layer.parse(scheme)).matmul, TARGETS[target])
    except UnsupportedError:
        pytest.skip(f"refused for {target}")
    hungriest = max(listed, key=lambda c: (c.accumulators, c.tile_k, c.scheduler))
    for config in {listed[0], hungriest}:
        assembles_cleanly(build(scheme, config, target, m=4096))
