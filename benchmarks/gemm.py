"""Dense GEMM beside cuBLAS: `python -m benchmarks.gemm [SECTION ...]`.

Each case runs the configuration that `ops.gemm` would. Its numbers are checked against a float64 product.
"""

import statistics
from typing import Any

import torch

import ptxgen
from benchmarks.harness import (
    Contender,
    Table,
    ours_on_tensors,
    run_sections,
    time_interleaved,
    torch_peer,
    tuned,
)

LARGE = [(2048,) * 3, (4096,) * 3, (8192,) * 3, (512, 6144, 4096), (512, 28672, 4096), (512, 4096, 14336)]
SMALL_M = [(16, 14336, 4096), (128, 14336, 4096)]
CUBE = (4096, 4096, 4096)

_TYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "e4m3": torch.float8_e4m3fn}


class GemmCase:
    def __init__(
        self, shape: tuple[int, ...], dtype: str = "bf16", transpose_b: bool = False, fast: bool = False
    ) -> None:
        m, n, k = shape
        self.name = f"{dtype} {m} × {n} × {k}" + ", b[n, k]" * transpose_b + ", fast_accumulation" * fast
        self.options: dict[str, Any] = {"m": m, "n": n, "k": k, "dtype": dtype, "transpose_b": transpose_b}
        self.options |= {"fast_accumulation": True} if fast else {}
        a, b = (
            torch.randn(s, device="cuda").to(_TYPES[dtype])
            for s in ((m, k), (n, k) if transpose_b else (k, n))
        )
        self.inputs, b = {"a": a, "b": b}, b.T if transpose_b else b
        self.expected = a.double() @ b.double()
        if dtype == "e4m3":
            one = torch.ones((), device="cuda")
            settings = {"scale_a": one, "scale_b": one, "out_dtype": torch.bfloat16, "use_fast_accum": fast}
            self.peer = torch_peer("cuBLASLt", lambda a, b: torch._scaled_mm(a, b, **settings), a=a, b=b)
        else:
            self.peer = torch_peer("cuBLAS", lambda a, b: a @ b, a=a, b=b)

    def untuned(self, target: str = "native") -> Contender:
        return self.of(ptxgen.build("Gemm", target=target, **self.options))

    def tuned(self) -> Contender:
        return self.of(tuned("Gemm", **self.options))

    def of(self, kernel: ptxgen.Kernel) -> Contender:
        return ours_on_tensors(kernel, self.expected, **self.inputs)


def _against_cublas(transpose_b: bool) -> None:
    table, ratios = Table("Dense GEMM"), []
    for shape in LARGE:
        case = GemmCase(shape, transpose_b=transpose_b)
        ratios.append(table.versus(case.name, case.tuned(), case.peer, must=0.9))
    table.row("their geometric mean", "", "", statistics.geometric_mean(ratios), must=0.98, aim=1.05)
    for shape in SMALL_M:
        case = GemmCase(shape, transpose_b=transpose_b)
        table.versus(case.name, case.tuned(), case.peer, must=0.97, aim=1.08)


def bf16() -> None:
    _against_cublas(transpose_b=False)


def weights() -> None:
    """GEMMs with b stored as a linear layer's weights are."""
    _against_cublas(transpose_b=True)


def others() -> None:
    table = Table("Other types and paths")
    for fast in (False, True):
        case = GemmCase(CUBE, "e4m3", transpose_b=True, fast=fast)
        table.versus(case.name, case.tuned(), case.peer, must=0.92, aim=1.05)
    case = GemmCase(CUBE)
    table.versus(f"{case.name}, sm_80 text", case.untuned("sm_80"), case.peer, must=0.55, aim=0.7)
    case = GemmCase(CUBE, "f32")
    optimized = case.of(ptxgen.build("GemmOptimized", target="native", **dict(zip("mnk", CUBE, strict=True))))
    table.versus(f"{case.name}, GemmOptimized", optimized, case.peer, must=0.75, aim=0.95)


def experts() -> None:
    count, m, n, k = 8, 512, 14336, 4096
    a = torch.randn(count * m, k, device="cuda", dtype=torch.bfloat16)
    b = torch.randn(count, n, k, device="cuda", dtype=torch.bfloat16)
    offsets = torch.arange(count + 1, device="cuda", dtype=torch.int32) * m
    expected = torch.cat([rows.double() @ w.double().T for rows, w in zip(a.split(m), b, strict=True)])
    kernel = tuned("Gemm", m=count * m, n=n, k=k, dtype="bf16", transpose_b=True, groups=count)
    us = ours_on_tensors(kernel, expected, a=a, b=b, offsets=offsets)
    peer = torch_peer(
        "torch", lambda a, b, ends: torch._grouped_mm(a, b, ends), a=a, b=b.mT, ends=offsets[1:]
    )
    Table("Grouped GEMM").versus(f"bf16, {count} × ({m} × {n} × {k})", us, peer, must=0.93, aim=1.03)


def cost_model() -> None:
    table = Table("The cost model's pick beside the tuned configuration")
    for shape in LARGE + SMALL_M:
        case = GemmCase(shape)
        picked, best = time_interleaved(case.untuned(), case.tuned())
        table.row(case.name, f"{picked:.1f} µs", f"tuned {best:.1f} µs", best / picked, must=1 / 1.1)


if __name__ == "__main__":
    torch.manual_seed(0)
    run_sections(bf16, weights, others, experts, cost_model)
