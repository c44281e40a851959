import pytest

from ptxgen import TARGETS
from ptxgen.formats import FORMATS
from ptxgen.registry.matmul.heuristics import ranked
from ptxgen.registry.matmul.variants.quantized import QuantizedGemm
from tests.ptxas.test_gemm import assembles_cleanly
from tests.unit.matmul.quantized_cases import QUANTIZED, build


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "iq3_s"])
def test_the_largest_wgmma_tile_neither_spills_nor_serialises(format):
    assembles_cleanly(
        build("sm_90a", format=format, m=4096, n=4096, k=4096, config="wgmma,tile=256x128x256,swap")
    )


@pytest.mark.parametrize("format", ["q4_k", "q6_k"])
def test_three_ctas_on_an_sm_do_not_spill(format):
    config = "wgmma,tile=32x64x256,swap,split_k=4,in_cluster,blocks=3"
    assembles_cleanly(build("sm_90a", format=format, m=32, n=4096, k=4096, config=config))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90a", "sm_120"])
@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("blocks", [64, 65])
def test_the_hungriest_of_the_space_do_not_spill(blocks, format, target):
    sizes = {"m": 4000, "n": 4000, "k": blocks * FORMATS[format].block}
    listed = ranked(QuantizedGemm(format=FORMATS[format], **sizes).matmul, TARGETS[target])
    hungriest = max(listed, key=lambda c: (c.accumulators, c.part_n, c.scheduler == "stream_k"))
    assembles_cleanly(build(target, format=format, config=hungriest, **sizes))
