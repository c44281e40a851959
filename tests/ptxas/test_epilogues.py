"""The usual epilogues fit in the registers that the largest tiles leave."""

import pytest

import ptxgen

LARGEST = {"sm_90a": "wgmma,tile=128x256x64,stages=4", "sm_80": "mma,tile=128x256x32,stages=4,part=64x64"}
USUAL = ["linear_bias_gelu", "swiglu", "layer_norm_statistics", "gelu_erf_backward"]


@pytest.mark.parametrize("target", ["sm_90a", pytest.param("sm_80", marks=pytest.mark.slow)])
@pytest.mark.parametrize("epilogue", USUAL)
def test_no_spills(epilogue, target):
    shape = {"m": 4096, "n": 4000, "k": 4096, "dtype": "bf16", "transpose_b": True}
    kernel = ptxgen.build("Gemm", **shape, epilogue=epilogue, config=LARGEST[target], target=target)
    assembly = ptxgen.assemble(kernel.ptx, target)
    assert not assembly.warnings
    assert not any(entry.spill_bytes for entry in assembly.entries.values())
