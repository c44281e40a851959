"""The quantised GEMM beside llama.cpp: `python -m benchmarks.qgemm [SECTION ...]`.

Shapes are m x n x k. Our times include the launch that narrows x, as llama.cpp's include its quantising.
"""

import sys

import numpy as np

import ptxgen
from benchmarks.gemv import K, N, against_llama_cpp, contender
from benchmarks.harness import Table, take_turns, to_torch
from ptxgen.formats import FORMATS
from ptxgen.runtime.timing import copies_needed, time_launches

CASES = [
    ("q4_k", 64, N, K, "native", (2.4, 3.5)),
    ("q4_k", 512, N, K, "native", (2.4, 3.5)),
    ("q6_k", 512, K, N, "native", (2.4, 4)),
    ("q4_k", 512, N, K, "sm_80", (1.4, 2)),
    ("q4_k", 2048, N, K, "native", (2.4, 3.5)),
]


def targets() -> None:
    table = Table("Quantised GEMM")
    for format, m, n, k, target, ratios in CASES:
        case = f"{format.upper()} {m} × {n} × {k}" + f", {target} text" * (target != "native")
        against_llama_cpp(
            table, case, format, *contender("QuantizedGemm", n, k, target, m=m, format=format), *ratios
        )


def few_rows() -> None:
    """Where the GEMM takes over from the GEMV."""
    table = Table(f"GEMM against GEMV, Q4_K {N} × {K}")
    for m in 8, 16, 32:
        gemm, gemv = take_turns(
            *(contender(name, m=m, format="q4_k")[0] for name in ("QuantizedGemm", "QuantizedGemv"))
        )
        table.row(f"{m} rows", f"{gemm:.2f} µs", f"GEMV {gemv:.2f} µs", gemv / gemm)


def growth() -> None:
    """`ops.linear` on each side of the row counts at which it changes its kernel."""
    import torch

    table, rng = Table(f"ops.linear as its rows grow, Q4_K {N} × {K}"), np.random.default_rng(0)
    w = to_torch(FORMATS["q4_k"].random(rng, N, K))
    copies = [w.clone() for _ in range(copies_needed(w.nbytes))]

    def microseconds(rows: int) -> float:
        x, y = torch.randn(rows, K, device="cuda"), torch.empty(rows, N, device="cuda")

        def launch(index: int, stream: int) -> None:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                ptxgen.ops.linear(x, copies[index], format="q4_k", out=y)

        return time_launches(launch, len(copies)).microseconds

    for rows in (2**power for power in range(12)):
        before, after = microseconds(rows), microseconds(rows + 1)
        table.row(f"{rows + 1} rows", f"{after:.1f} µs", f"{rows} rows {before:.1f} µs", before / after)


SECTIONS = {section.__name__: section for section in (targets, few_rows, growth)}

if __name__ == "__main__":
    for wanted in sys.argv[1:] or SECTIONS:
        SECTIONS[wanted]()
