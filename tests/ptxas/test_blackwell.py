"""The kernels of sm_100a and sm_120a assemble, with all their values in registers."""

import pytest

import ptxgen
from ptxgen.registry.matmul.heuristics import ranked
from ptxgen.registry.matmul.variants.gemm import Gemm
from ptxgen.registry.matmul.variants.mixed import MixedGemm
from tests.ptxas.test_gemm import assembles_cleanly
from tests.unit.matmul.blackwell_cases import CONFIGS, LAYERS, PAIR, PROBLEMS, build, mostly_slow


@mostly_slow("config", CONFIGS, quick=[f"{PAIR},stream_k"])
def test_no_tcgen05_configuration_spills(config):
    assembles_cleanly(build(config))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [*PROBLEMS, *({"epilogue": name} for name in ("linear_bias_gelu", "swiglu", "layer_norm_statistics"))],
    ids=str,
)
def test_no_problem_spills_on_the_widest_tile(options):
    assembles_cleanly(build(PAIR, **options))


@pytest.mark.slow
@pytest.mark.parametrize(("m", "dtype"), [(32, "bf16"), (4096, "e4m3")])
def test_what_tune_tries_first_does_not_spill(m, dtype):
    options = {"m": m, "n": 4096, "k": 14336, "dtype": ptxgen.dtypes.parse_dtype(dtype), "transpose_b": True}
    for config in ranked(Gemm(**options).matmul, ptxgen.TARGETS["sm_100a"])[6:12]:
        assembles_cleanly(ptxgen.build("Gemm", target="sm_100a", config=config, **options))


@pytest.mark.parametrize("target", ["sm_120a", pytest.param("sm_120", marks=pytest.mark.slow)])
@mostly_slow("name", LAYERS, quick=["nvfp4"])
def test_the_favourite_and_the_widest_block_scaled_configurations(name, target):
    listed = ranked(MixedGemm(4096, ptxgen.mixed.Layer.parse(LAYERS[name])).matmul, ptxgen.TARGETS[target])
    for config in {listed[0], max(listed, key=lambda c: c.accumulators)}:
        assembles_cleanly(ptxgen.build("MixedGemm", target=target, m=4096, layer=LAYERS[name], config=config))


@pytest.mark.slow
@pytest.mark.parametrize("to", ["mxfp8", "mxfp4", "nvfp4"])
def test_quantising_to_blocks(to):
    assembles_cleanly(ptxgen.build("Quantize", target="sm_120", to=to, dtype="bf16", batch_size=4096))
