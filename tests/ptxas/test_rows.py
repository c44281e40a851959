"""The row kernels do not spill when a thread holds the most that it may, nor just past that."""

import pytest

import ptxgen
from tests.cases import SWEPT_TARGETS

FULLEST = {
    "LayerNorm": ("hidden_size", 32),
    "FusedResidualRmsNorm": ("hidden_size", 32),
    "Softmax": ("dim", 64),
    "BatchedArgMax": ("length", 64),
    "Sample": ("vocab_size", 40),
    "Quantize": ("k", 32),
}


@pytest.mark.parametrize("name", FULLEST)
@pytest.mark.parametrize("dtype", ["bf16", pytest.param("f32", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "target",
    [pytest.param(name, marks=() if name == "sm_90" else pytest.mark.slow) for name in SWEPT_TARGETS],
)
def test_the_fullest_rows_do_not_spill(name, dtype, target):
    size, values = FULLEST[name]
    threads = 512 * (8 if ptxgen.TARGETS[target].sm >= 90 else 1)
    for length in (threads * values - 8, threads * values + 8, threads * 32 - 1):
        kernel = ptxgen.build(name, target=target, dtype=dtype, strided=True, **{size: length})
        (entry,) = ptxgen.assemble(kernel.ptx, target).entries.values()
        assert not entry.spill_bytes, f"{kernel!r} spills"


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("RmsNormQuantize", {"residual": True}), ("GatedQuantize", {"activation": "gelu_erf(gate) * up"})],
)
@pytest.mark.parametrize(("to", "group"), [("int8", 0), ("int4", 128), ("int8", 512)])
@pytest.mark.parametrize("dtype", ["bf16", pytest.param("f32", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "target",
    [pytest.param(name, marks=() if name == "sm_90" else pytest.mark.slow) for name in SWEPT_TARGETS],
)
def test_fused_quantising_does_not_spill(name, parameters, to, group, dtype, target):
    fullest = 32 * 512 * (8 if ptxgen.TARGETS[target].sm >= 90 else 1)
    for k in (fullest - 16, fullest + 16):
        settings = {"k": k, "to": to, "group": group, "dtype": dtype, "batch_size": 4096, **parameters}
        kernel = ptxgen.build(name, target=target, strided=True, **settings)
        (entry,) = ptxgen.assemble(kernel.ptx, target).entries.values()
        assert not entry.spill_bytes, f"{kernel!r} spills"
