"""Our kernels fence each stage that goes back to a bulk copy, and the simulator notices if they do not.

Sizes are large enough for every pipeline to wrap around on one SM, since only then is a stage overwritten.
"""

import pytest

import ptxgen
from ptxgen.runtime import Program
from ptxgen.sim import Finding, Simulator

FENCE = "fence.proxy.async.shared::cta;"
KERNELS = {
    "gemv": ("Q4KGemv", {"k": 2048, "n": 256}),
    "quantized gemm": ("QuantizedGemm", {"m": 33, "n": 64, "k": 2304}),
    "mixed gemm": ("MixedGemm", {"m": 33, "layer": "n=64,k=2304,group=128,zeros=int8"}),
    "mixed gemm at small M": ("MixedGemm", {"m": 5, "layer": "n=256,k=8192,group=128,zeros=int8"}),
    "prefill": (
        "FlashAttention",
        {"seq_len": 150, "head_dim": 64, "n_heads": 1, "n_kv_heads": 1, "dtype": "f16"},
    ),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [pytest.param(*row, id=id, marks=[pytest.mark.slow] * ("gemm" in id)) for id, row in KERNELS.items()],
)
def test_a_kernel_passes_with_its_fences_and_fails_without(name, options):
    kernel = ptxgen.build(name, target="sm_90a", **options)
    inputs, sections = kernel.sample_inputs(), kernel.ptx.split(FENCE)
    assert kernel.verify(Simulator(1), **inputs)
    problems = []
    for at in range(1, len(sections)):
        damaged = FENCE.join(sections[:at]) + FENCE.join(sections[at:])
        try:
            Program(damaged, kernel.manifest)(**inputs, device=Simulator(1))
        except Finding as finding:
            assert finding.kind == "proxy-fence"
            problems.append(finding.problem)
        if any("writes by the asynchronous proxy after the read" in problem for problem in problems):
            return
    pytest.fail(f"no deletion gave a write after a read: {problems}")
