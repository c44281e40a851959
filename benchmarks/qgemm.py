"""The quantised and mixed-precision GEMMs beside their peers: `python -m benchmarks.qgemm [SECTION ...]`.

Shapes are m x n x k. Our times include the launch that narrows x, as llama.cpp's include its quantising.
"""

from typing import Any

import numpy as np

import ptxgen
from benchmarks.gemv import DISTINCT_ROWS, K, N, against_llama_cpp, contender
from benchmarks.harness import Contender, Table, ours, run_sections, time_interleaved, to_torch, torch_peer
from ptxgen.formats import FORMATS

CASES = [
    ("q4_k", 64, N, K, "native", (2.4, 3.5)),
    ("q4_k", 512, N, K, "native", (2.4, 3.5)),
    ("q6_k", 512, K, N, "native", (2.4, 4)),
    ("q4_k", 512, N, K, "sm_80", (1.4, 2)),
    ("q4_k", 2048, N, K, "native", (2.4, 3.5)),
]
GROUP = 128


def gguf() -> None:
    table = Table("Quantised GEMM")
    for format, m, n, k, target, ratios in CASES:
        case = f"{format.upper()} {m} × {n} × {k}" + f", {target} text" * (target != "native")
        against_llama_cpp(
            table, case, format, *contender("QuantizedGemm", n, k, target, m=m, format=format), *ratios
        )


def int4_contender(m: int) -> Contender:
    layer = {"k": K, "group": GROUP, "activations": "bf16", "scales": "bf16"}
    small = ptxgen.build("MixedGemm", m=m, layer={"n": DISTINCT_ROWS, **layer})
    inputs, picks = small.sample_inputs(), np.arange(N) % DISTINCT_ROWS
    y = small.reference(**inputs)[:, picks]
    inputs |= {"w": inputs["w"].take(picks, axis=0), "scales": inputs["scales"].take(picks, axis=1)}
    kernel = ptxgen.build("MixedGemm", m=m, layer={"n": N, **layer}, target="native", constant_weights=True)
    return ours(kernel, lambda **_: {"y": y}, **inputs)


def int4() -> None:
    import torch

    def theirs(x: Any, w: Any, scales: Any) -> Any:
        return torch._weight_int4pack_mm(x, w, GROUP, scales)

    table = Table(f"int4 in groups of {GROUP}, beside bf16")
    for m in 1, 16:
        case, us = f"{m} × {N} × {K}", int4_contender(m)
        table.against_ceiling(case, us, 0.75, 0.9, us.inputs["w"].nbytes + us.inputs["scales"].nbytes)
        w = torch._convert_weight_to_int4pack(to_torch(us.inputs["w"]), 8)
        scales_and_zeros = to_torch(us.inputs["scales"])[..., None].repeat(1, 1, 2)
        table.versus(case, us, torch_peer("torch", theirs, x=us.inputs["x"], w=w, scales=scales_and_zeros))


def small_m() -> None:
    """Where the GEMM takes over from the GEMV."""
    table = Table(f"GEMM against GEMV, Q4_K {N} × {K}")
    for m in 4, 8, 16, 32:
        gemm, gemv = time_interleaved(
            *(contender(name, m=m, format="q4_k")[0] for name in ("QuantizedGemm", "QuantizedGemv"))
        )
        table.row(f"{m} rows", f"{gemm:.2f} µs", f"GEMV {gemv:.2f} µs", gemv / gemm)


def growth() -> None:
    """`ops.linear` on each side of the row counts at which it changes its kernel."""
    import torch

    table = Table(f"ops.linear as its rows grow, Q4_K {N} × {K}")
    w = to_torch(FORMATS["q4_k"].random(np.random.default_rng(0), N, K))

    def microseconds(rows: int) -> float:
        x = torch.randn(rows, K, device="cuda")
        return torch_peer("ours", ptxgen.ops.linear, x=x, w=w, format="q4_k").microseconds()

    for rows in (2**power for power in range(12)):
        before, after = microseconds(rows), microseconds(rows + 1)
        table.row(f"{rows + 1} rows", f"{after:.1f} µs", f"{rows} rows {before:.1f} µs", before / after)


if __name__ == "__main__":
    run_sections(gguf, int4, small_m, growth)
