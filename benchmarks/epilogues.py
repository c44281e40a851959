"""Fused epilogues on a bf16 GEMM of 4096³, beside cuBLASLt's own and torch.compile's.

python -m benchmarks.epilogues
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import gelu, silu

from benchmarks.harness import Table, ours, to_torch, torch_peer, tuned

SIZE = 4096


class EpilogueCase(NamedTuple):
    epilogue: str
    expected: Callable[..., dict[str, Any]]
    """The outputs, from the product and the other inputs in f64."""
    peer_name: str
    peer: Callable[..., Any]
    must: float
    aim: float


def bias_gelu(a: Any, b: Any, bias: Any) -> Any:
    return torch._addmm_activation(bias, a, b.T, use_gelu=True)


def swiglu(a: Any, b: Any) -> Any:
    """The gates are in one half, which suits an unfused kernel better than interleaved columns."""
    gate, up = (a @ b.T).chunk(2, dim=1)
    return silu(gate) * up


def residual_sums(a: Any, b: Any, residual: Any) -> Any:
    y = a @ b.T + residual
    return y, y.sum(dim=1, dtype=torch.float32)


CASES = {
    "bias + GELU": EpilogueCase(
        "bias_gelu",
        lambda acc, bias: {"c": gelu(acc + bias, approximate="tanh")},
        "cuBLASLt",
        bias_gelu,
        0.95,
        1.05,
    ),
    "SwiGLU": EpilogueCase(
        "swiglu",
        lambda acc: {"c": silu(acc[:, ::2]) * acc[:, 1::2]},
        "torch.compile",
        torch.compile(swiglu),
        1.05,
        1.2,
    ),
    "residual + row sums": EpilogueCase(
        "h = acc + residual; dict(y=h, total=sum(h, axis=1))",
        lambda acc, residual: {"y": acc + residual, "total": (acc + residual).sum(dim=1)},
        "torch.compile",
        torch.compile(residual_sums),
        1.05,
        1.2,
    ),
}


def compare(table: Table, name: str, case: EpilogueCase) -> None:
    def expected(**inputs: Any) -> dict[str, Any]:
        wide = {key: to_torch(value).double() for key, value in inputs.items()}
        outputs = case.expected(wide.pop("a") @ wide.pop("b").T, **wide)
        return {key: output.float().cpu().numpy() for key, output in outputs.items()}

    kernel = tuned("Gemm", m=SIZE, n=SIZE, k=SIZE, dtype="bf16", transpose_b=True, epilogue=case.epilogue)
    us = ours(kernel, expected)
    table.versus(name, us, torch_peer(case.peer_name, case.peer, **us.inputs), case.must, case.aim)


def main() -> None:
    table = Table(f"Epilogues, bf16 {SIZE}³")
    for name, case in CASES.items():
        compare(table, name, case)


if __name__ == "__main__":
    main()
