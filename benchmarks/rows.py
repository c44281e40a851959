"""The row kernels beside torch.compile: `python -m benchmarks.rows [SECTION ...]`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import ptxgen
from benchmarks.harness import Contender, Table, on_copies, ours, run_sections, to_torch, torch_peer

VOCABULARY = 128256
_DISTINCT_ROWS = 61
"""Large inputs repeat this many random rows, so that checking every row of the result takes no time."""


@functools.cache
def table() -> Table:
    return Table("Row kernels, bf16")


def contender(name: str, rows: int, settings: dict[str, Any] | None = None, **parameters: Any) -> Contender:
    kernel = ptxgen.build(name, target="native", batch_size=rows, dtype="bf16", **parameters)
    distinct = min(rows, _DISTINCT_ROWS)
    few = ptxgen.build(name, batch_size=distinct, dtype="bf16", **parameters).sample_inputs()
    few |= {key: np.full_like(few[key], value) for key, value in (settings or {}).items()}
    order = np.arange(rows) % distinct
    inputs = {key: value if key == "gamma" else value[order] for key, value in few.items()}
    _check(kernel, inputs, few, order)
    return on_copies(kernel, inputs)


def _check(kernel: ptxgen.Kernel, inputs: dict[str, Any], few: dict[str, Any], order: Any) -> None:
    """The first rows against the reference, and the others against the rows that they repeat."""
    got, expected = kernel(**{key: to_torch(value) for key, value in inputs.items()}), kernel.reference(**few)
    if isinstance(got, tuple):
        got, expected = got[-1], expected[-1]
    first = got[: len(expected)]
    comparison = ptxgen.compare(first.double().cpu().numpy(), expected, list(kernel.limits.values())[-1])
    if not comparison or not torch.equal(got, first[torch.from_numpy(order).cuda()]):
        raise ptxgen.PtxgenError(f"{kernel!r} is wrong, so it was not timed. First rows: {comparison}")


def compiled(function: Callable[..., Any], us: Contender) -> Contender:
    torch.compiler.reset()
    return torch_peer("torch.compile", torch.compile(function, dynamic=False), **us.inputs)


def rms_norm() -> None:
    for rows, aim in ((16384, 1.03), (1, 1.5)):
        us = contender("BatchedVectorizedRmsNorm", rows, hidden_size=4096)
        peer = compiled(lambda x, gamma: F.rms_norm(x, (4096,), gamma, 1e-5), us)
        table().versus(f"RMSNorm {rows} × 4096", us, peer, must=1.0, aim=aim)


def swiglu() -> None:
    us = contender("BatchedSwiglu", 4096, n=14336)
    table().versus("SwiGLU 4096 × 14336", us, compiled(lambda gate, up: F.silu(gate) * up, us), 0.99, 1.02)


def softmax() -> None:
    for rows, dim in ((16384, 4096), (512, VOCABULARY)):
        us = contender("Softmax", rows, dim=dim)
        table().versus(
            f"softmax {rows} × {dim}", us, compiled(lambda x: x.softmax(-1), us), must=1.5, aim=1.75
        )


def argmax() -> None:
    us = contender("BatchedArgMax", 1, length=VOCABULARY)
    table().versus(f"argmax of {VOCABULARY}", us, compiled(lambda x: x.argmax(-1), us), must=5, aim=8)


def quantize() -> None:
    size, group, largest = 4096, 128, torch.finfo(torch.float8_e4m3fn).max

    def to_e4m3(x: Any, gamma: Any = None) -> Any:
        wide = x.float() if gamma is None else F.rms_norm(x.float(), (size,), gamma.float(), 1e-5)
        groups = wide.unflatten(-1, (-1, group))
        scales = groups.abs().amax(-1, keepdim=True) / largest
        return (groups / scales).to(torch.float8_e4m3fn), scales

    for name, case in (("Quantize", "quantise"), ("RmsNormQuantize", "RMSNorm and quantise")):
        us = ours(
            ptxgen.build(name, k=size, batch_size=size, to="e4m3", group=group, dtype="bf16", target="native")
        )
        table().versus(f"{case} {size} × {size}, to e4m3 in groups of {group}", us, compiled(to_e4m3, us))


def sample() -> None:
    def with_top_k(logits: Any, noise: Any) -> Any:
        best, tokens = (logits.float() / 0.8).topk(40)
        weights = best.softmax(-1)
        kept = weights * (weights.cumsum(-1) - weights < 0.9)
        return tokens.gather(-1, (kept / noise).argmax(-1, keepdim=True))

    for rows in (1, 256):
        us = contender("Sample", rows, {"temperature": 0.8, "top_k": 40, "top_p": 0.9}, vocab_size=VOCABULARY)
        noise = torch.empty(rows, 40, device="cuda").exponential_()  # torch draws only in its own graphs
        peer = torch_peer("torch", with_top_k, logits=us.inputs["logits"], noise=noise)
        table().versus(f"top-k 40 and top-p 0.9, {rows} × {VOCABULARY}", us, peer)


def sampling_options() -> None:
    """min-p is so small that it spares top-k no work, and the bitmask allows half of the tokens."""
    plain = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
    more = {"min_p": 1e-6, "repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1}
    options = {"min_p": True, "bitmask": True, "counts_dtype": "s32"}
    for rows, vocabulary in itertools.product((1, 32, 256), (32000, VOCABULARY, 248320)):
        us = contender("Sample", rows, plain | more, vocab_size=vocabulary, **options)
        peer = contender("Sample", rows, plain, vocab_size=vocabulary)
        table().versus(
            f"every option, against top-k and top-p, {rows} × {vocabulary}", us, peer, must=1 / 1.3
        )


def top_k() -> None:
    for rows, k in itertools.product((1, 256), (20, 2048)):
        us = contender("TopK", rows, length=VOCABULARY, k=k)
        peer = torch_peer("torch", lambda x, k=k: x.topk(k), **us.inputs)
        table().versus(f"top {k} of {rows} × {VOCABULARY}", us, peer)


if __name__ == "__main__":
    run_sections(rms_norm, softmax, argmax, swiglu, quantize, sample, sampling_options, top_k)
