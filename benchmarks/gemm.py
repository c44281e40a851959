"""Dense GEMM beside cuBLAS: `python -m benchmarks.gemm [GROUP...]`, with groups from `GROUPS`.

Each case runs the configuration that `ops.gemm` would. Its numbers are checked against a float64 product.
"""

import statistics
import sys
from typing import Any

import torch

import ptxgen
from benchmarks.harness import Contender, Table, take_turns, torch_peer
from ptxgen.registry.tuning import usual_tuning
from ptxgen.runtime.timing import copies_needed, time_launches

LARGE = [(2048,) * 3, (4096,) * 3, (8192,) * 3, (512, 6144, 4096), (512, 28672, 4096), (512, 4096, 14336)]
FEW_ROWS = [(16, 14336, 4096), (128, 14336, 4096)]
CUBE = (4096, 4096, 4096)

_TYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "e4m3": torch.float8_e4m3fn}


class Case:
    """One problem's buffers, made on the GPU: numpy would take far longer than the timing."""

    def __init__(self, shape: tuple[int, ...], dtype: str = "bf16", transpose_b: bool = False) -> None:
        m, n, k = shape
        self.name = f"{dtype} {m} × {n} × {k}" + ", b[n, k]" * transpose_b
        self.options: dict[str, Any] = {"m": m, "n": n, "k": k, "dtype": dtype, "transpose_b": transpose_b}
        a, b = (
            torch.randn(s, device="cuda").to(_TYPES[dtype])
            for s in ((m, k), (n, k) if transpose_b else (k, n))
        )
        c = torch.empty(m, n, device="cuda", dtype=torch.float32 if dtype == "f32" else torch.bfloat16)
        count = copies_needed(a.nbytes + b.nbytes + c.nbytes)
        self.copies = [{"a": a.clone(), "b": b.clone(), "c": c.clone()} for _ in range(count)]
        b = b.T if transpose_b else b
        self.expected = a.double() @ b.double()
        if dtype == "e4m3":  # like ours, its sums stay in the tensor cores
            one = torch.ones((), device="cuda")
            settings = {"scale_a": one, "scale_b": one, "out_dtype": c.dtype, "use_fast_accum": True}
            self.peer = torch_peer("cuBLASLt", lambda a, b: torch._scaled_mm(a, b, **settings), a=a, b=b)
        else:
            self.peer = torch_peer("cuBLAS", lambda a, b: a @ b, a=a, b=b)

    def untuned(self, target: str = "native") -> Contender:
        return self.of(ptxgen.build("Gemm", target=target, **self.options))

    def tuned(self, target: str = "native") -> Contender:
        name = ptxgen.native_target("cuda").name if target == "native" else target
        config = usual_tuning().config(
            ptxgen.find_variant("Gemm"), self.options, name, torch.cuda.get_device_name()
        )
        return self.of(ptxgen.build("Gemm", target=target, config=config, **self.options))

    def of(self, kernel: ptxgen.Kernel) -> Contender:
        first = self.copies[0]
        first["c"].fill_(torch.nan)
        error = ((kernel(**first) - self.expected).norm(dim=1) / self.expected.norm(dim=1)).max().item()
        if not error <= kernel.limits["c"]:
            raise ptxgen.PtxgenError(f"{kernel!r} is wrong, so it was not timed: a row errs by {error:.1e}.")
        calls = [kernel.program.bind(**copy) for copy in self.copies]
        return Contender(
            kernel.name,
            lambda: time_launches(lambda i, stream: calls[i](stream), len(calls)),
            flops=kernel.flops,
        )


def _against_cublas(transpose_b: bool) -> None:
    table, ratios = Table("Dense GEMM"), []
    for shape in LARGE:
        case = Case(shape, transpose_b=transpose_b)
        ratios.append(table.versus(case.name, case.tuned(), case.peer, must=0.9))
    table.row("their geometric mean", "", "", statistics.geometric_mean(ratios), must=0.98, aim=1.05)
    for shape in FEW_ROWS:
        case = Case(shape, transpose_b=transpose_b)
        table.versus(case.name, case.tuned(), case.peer, must=0.97, aim=1.08)


def _other_paths() -> None:
    table = Table("Other types and paths")
    case = Case(CUBE, "e4m3", transpose_b=True)
    table.versus(case.name, case.tuned(), case.peer, must=0.92, aim=1.05)
    case = Case(CUBE)
    table.versus(f"{case.name}, sm_80 text", case.untuned("sm_80"), case.peer, must=0.55, aim=0.7)
    case = Case(CUBE, "f32")
    optimized = case.of(ptxgen.build("GemmOptimized", target="native", **dict(zip("mnk", CUBE, strict=True))))
    table.versus(f"{case.name}, GemmOptimized", optimized, case.peer, must=0.75, aim=0.95)


def _cost_model() -> None:
    table = Table("The cost model's pick beside the tuned configuration")
    for shape in LARGE + FEW_ROWS:
        case = Case(shape)
        picked, tuned = take_turns(case.untuned(), case.tuned())
        table.row(case.name, f"{picked:.1f} µs", f"tuned {tuned:.1f} µs", tuned / picked, must=1 / 1.1)


GROUPS = {
    "bf16": lambda: _against_cublas(transpose_b=False),
    "weights": lambda: _against_cublas(transpose_b=True),
    "others": _other_paths,
    "model": _cost_model,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for group in sys.argv[1:] or GROUPS:
        GROUPS[group]()
