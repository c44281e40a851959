import pytest

import ptxgen
from ptxgen.dtypes import bf16, e4m3, f32, s8
from ptxgen.registry.matmul.heuristics import ranked
from ptxgen.registry.matmul.variants.gemm import Gemm
from tests.unit.matmul.gemm_cases import build, each_config, each_problem, portable_target


def assembles_cleanly(kernel):
    assembly = ptxgen.assemble(kernel.ptx, kernel.target)
    assert not assembly.warnings, kernel.parameters
    assert not any(entry.spill_bytes or entry.stack_bytes for entry in assembly.entries.values()), (
        kernel.parameters
    )


@each_config
def test_no_configuration_spills(options):
    assembles_cleanly(build(options))


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        ("f16", "wgmma,tile=64x128x64,swap,split_k=3,in_cluster,blocks=2"),
        ("f16", "wgmma,tile=64x64x64,swap,split_k=8,in_cluster,blocks=3"),
        ("e4m3", "wgmma,tile=128x256x128,stages=4"),
        ("e4m3", "wgmma,tile=256x128x128"),
    ],
)
def test_neither_sharing_an_sm_nor_promotion_spills(dtype, config):
    assembles_cleanly(build({"n": 4096, "k": 4096, "transpose_b": True, "dtype": dtype, "config": config}))


@pytest.mark.slow
@each_problem
def test_no_problem_spills(options):
    for target in ("sm_90a", portable_target(options), "sm_100", "sm_120"):
        assembles_cleanly(build(options | {"m": 4096}, target))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120"])
@pytest.mark.parametrize("dtype", [bf16, e4m3, s8, f32], ids=str)
def test_the_hungriest_of_the_space_do_not_spill(dtype, target):
    options = {"m": 4000, "n": 4000, "k": 4000, "dtype": dtype, "transpose_b": True}
    try:
        listed = ranked(Gemm(**options).matmul, ptxgen.TARGETS[target])
    except ptxgen.UnsupportedError as error:
        pytest.skip(str(error))
    max_acc = max(config.sums_per_thread for config in listed)
    hungriest = {(c.scheduler, c.splits, c.pingpong): c for c in listed if c.accumulators == max_acc}
    for config in hungriest.values():
        assembles_cleanly(ptxgen.build("Gemm", target=target, config=config, **options))
