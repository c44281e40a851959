"""GEMV beside the read ceiling, llama.cpp and cuBLAS: `python -m benchmarks.gemv [SECTION ...]`.

Shapes are n x k. A share of the ceiling counts the bytes of the weights alone.
"""

import numpy as np

import ptxgen
from benchmarks.harness import Contender, Table, ours, run_sections, time_interleaved, torch_peer
from benchmarks.llama_cpp_peer import llama_cpp_peer

SHAPES = {
    (4096, 4096): (0.75, 0.85),
    (14336, 4096): (0.86, 0.95),
    (4096, 14336): (0.8, 0.92),
    (128256, 4096): (0.97, 1),
}
N, K = 14336, 4096
DISTINCT_ROWS = 251
"""The random rows of weights repeat with this prime period, which spares numpy most of the reference."""


def contender(
    name: str, n: int = N, k: int = K, target: str = "native", **options
) -> tuple[Contender, np.ndarray]:
    """A checked kernel, with constant weights unless told otherwise, and its first output's reference."""
    if "constant_weights" in ptxgen.find_variant(name).options:
        options.setdefault("constant_weights", True)
    small = ptxgen.build(name, n=DISTINCT_ROWS, k=k, **options)
    inputs, picks = small.sample_inputs(), np.arange(n) % DISTINCT_ROWS
    results = small.reference(**inputs)
    named = results._asdict() if isinstance(results, tuple) else {"y": results}
    expected = {output: values[..., picks] for output, values in named.items()}
    for buffer in (buffer for buffer in inputs if buffer.startswith("w")):
        inputs[buffer] = inputs[buffer].take(picks, axis=inputs[buffer].shape.index(DISTINCT_ROWS))
    kernel = ptxgen.build(name, n=n, k=k, target=target, **options)
    return ours(kernel, lambda **_: expected, **inputs), next(iter(expected.values()))


def against_ceiling(table: Table, case: str, us: Contender, *targets: float) -> None:
    table.against_ceiling(case, us, *targets, nbytes=us.inputs["w"].nbytes)


def against_llama_cpp(
    table: Table, case: str, format: str, us: Contender, y: np.ndarray, *targets: float
) -> None:
    if peer := llama_cpp_peer(format, us.inputs["x"], us.inputs["w"], y):
        table.versus(case, us, peer, *targets)
    else:
        table.row(
            case, f"{time_interleaved(us)[0]:.2f} µs", "llama.cpp with CUDA is not installed", float("nan")
        )


def k_quants() -> None:
    table = Table("Q4_K and Q6_K")
    for name, format in ("Q4KGemv", "q4_k"), ("Q6KGemv", "q6_k"):
        for (n, k), targets in SHAPES.items():
            case, (us, y) = f"{format.upper()} {n} × {k}", contender(name, n, k)
            against_ceiling(table, case, us, *targets)
            against_llama_cpp(table, case, format, us, y)
            against_ceiling(table, f"{case}, not constant", contender(name, n, k, constant_weights=False)[0])
    against_ceiling(table, f"Q4_K {N} × {K}, sm_80 text", contender("Q4KGemv", target="sm_80")[0], 0.68, 0.8)


def formats() -> None:
    table = Table(f"Other formats, {N} × {K}")
    for format in [name for name in ptxgen.FORMATS if name not in ("f32", "f16", "bf16", "q4_k", "q6_k")]:
        us, y = contender("QuantizedGemv", format=format)
        by_ceiling = format in ("q4_0", "q4_1", "q5_0", "q5_k", "q8_0")
        against_ceiling(table, format.upper(), us, *((0.85, 0.95) if by_ceiling else (None, 0.85)))
        if not format.startswith("tq"):  # The ternary formats are made for CPUs, so they get no CUDA peer.
            against_llama_cpp(table, format.upper(), format, us, y, *(() if by_ceiling else (1.1,)))


def bf16() -> None:
    import torch

    us, _ = contender("QuantizedGemv", format="bf16", dtype="bf16")
    peer = torch_peer("cuBLAS", lambda x, w: torch.nn.functional.linear(x, w), **us.inputs)
    Table(f"bf16, {N} × {K}").versus("bf16", us, peer, 1.03, 1.1)


def rows() -> None:
    table = Table(f"Small M and fused epilogues, Q4_K {N} × {K}")
    for m in 2, 4, 8, 16:
        us, y = contender("BatchedQ4KGemv", m=m)
        against_llama_cpp(table, f"{m} rows", "q4_k", us, y, *((1.25, 1.6) if m > 2 else ()))
    fused, plain = time_interleaved(contender("FusedRmsNormGateUpSwigluQ4K")[0], contender("Q4KGemv")[0])
    table.row(
        "norm + gate/up + SwiGLU", f"{fused:.2f} µs", f"two GEMVs {2 * plain:.2f} µs", 2 * plain / fused, 1
    )


def variants() -> None:
    """Each named variant against the tuned kernel on the same format, rows and number of matrices."""
    table, tuned_times = Table(f"Named variants, {N} × {K}"), {}
    general = ptxgen.find_variant("QuantizedGemv")
    for variant in ptxgen.variants():
        transposed = variant.name == "CoalescedGemv"
        is_named = variant.family is general.family and "format" not in variant.options
        if not (transposed or (is_named and {"k", "n"} <= set(variant.options))):
            continue
        us, y = contender(variant.name)
        like = "f32" if transposed else str(variant.preset["format"]), len(np.atleast_2d(y))
        if like not in tuned_times:
            (tuned_times[like],) = time_interleaved(contender("QuantizedGemv", format=like[0], m=like[1])[0])
        time, tuned = us.microseconds(), tuned_times[like] * sum(name[0] == "w" for name in us.inputs)
        table.row(variant.name, f"{time:.2f} µs", f"tuned {tuned:.2f} µs", tuned / time, 0.5, 0.8)


if __name__ == "__main__":
    run_sections(k_quants, formats, bf16, rows, variants)
