"""What the host pays: `python -m benchmarks.overheads [SECTION ...]`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

import ptxgen
from benchmarks.harness import Contender, Table, run_sections

COLUMNS = 4096


@triton.jit
def _triton_rms_norm(x, weight, y, columns: tl.constexpr):
    offsets = tl.program_id(0) * columns + tl.arange(0, columns)
    row = tl.load(x + offsets).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / columns + 1e-5)
    tl.store(y + offsets, row * scale * tl.load(weight + tl.arange(0, columns)))


def _calls() -> dict[str, Callable[[], Any]]:
    """The calls to time. Each allocates its own result."""
    x, weight = torch.randn(2, 4, COLUMNS, device="cuda").bfloat16(), torch.randn(COLUMNS).cuda().bfloat16()
    w = torch.zeros(ptxgen.FORMATS["q4_k"].shape(COLUMNS, COLUMNS), device="cuda", dtype=torch.uint8)
    row = x[0, 0]
    return {
        "`ops.rms_norm`": lambda: ptxgen.ops.rms_norm(x, weight),
        "`ops.linear`, Q4_K": lambda: ptxgen.ops.linear(row, w, format="q4_k"),
        "Triton": lambda: _triton_rms_norm[(8,)](x, weight, torch.empty_like(x), COLUMNS),
    }


def _on_the_host(name: str, call: Callable[[], Any]) -> Contender:
    """Time the host alone, by making so few calls at a time that the GPU's queue never fills."""

    def one_round() -> float:
        torch.cuda.synchronize()
        return timeit.timeit(call, number=200) / 200 * 1e6

    call()
    return Contender(name, lambda: statistics.median(one_round() for _ in range(9)))


def calls() -> None:
    table, x = Table("A warm call"), torch.randn(COLUMNS, device="cuda")
    bound = ptxgen.build("ResidualAdd", n=COLUMNS, target="native").bind(a=x, b=x)
    add = _on_the_host("`torch.add`", lambda: torch.add(x, x))
    table.versus("a bound launch", _on_the_host("ours", bound), add, must=1.1, aim=1.5)
    *ours, peer = (_on_the_host(*named) for named in _calls().items())
    for us in ours:
        table.versus(us.name, us, peer, must=1.0, aim=1.5)


def print_first_call(name: str) -> None:
    """Print the microseconds of a first call, which imports `ptxgen.ops`, once the GPU is initialised."""
    call = _calls()[name]
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    print((time.perf_counter() - start) * 1e6)


def first_results() -> None:
    def in_a_fresh_process(name: str) -> float:
        with tempfile.TemporaryDirectory() as empty:
            script = f"from benchmarks.overheads import print_first_call; print_first_call({name!r})"
            caches = {"CUDA_CACHE_PATH": empty, "TRITON_CACHE_DIR": empty}
            return float(subprocess.check_output([sys.executable, "-c", script], env=os.environ | caches))

    table, times = (
        Table("A first result, with cold caches"),
        {name: in_a_fresh_process(name) for name in _calls()},
    )
    peer = times.pop("Triton")
    for name, own in times.items():
        table.row(name, f"{own / 1e6:.2f} s", f"Triton {peer / 1e6:.2f} s", peer / own, must=4, aim=10)


if __name__ == "__main__":
    run_sections(calls, first_results)
