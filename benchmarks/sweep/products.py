"""The inputs of a product, the check of its result, and our own entrant.

numpy would take seconds to pack a large matrix, so a few rows are packed and then repeated on the GPU.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from benchmarks.harness import torch_peer
from benchmarks.sweep.cases import Entrant, SweepCase
from benchmarks.sweep.matmul import SCHEMES
from ptxgen import Weight, ops
from ptxgen.formats import FORMATS
from ptxgen.registry.quantize.weight import Stored, layer_in, scheme_of, stored_in, weight_of
from ptxgen.runtime.timing import copies_needed, time_launches

PERIOD = 384
"""The distinct rows of weights: whole blocks of FP8 scales, and no power of two."""

ROUNDED, QUANTIZED = 0.01, 0.05
"""The relative error that a row may have with 16-bit x, and with 8-bit x. e4m3 alone costs 0.027."""
_OUTLIER = 8
"""One element may err by this many times the limit. A long row's norm would hide a few wrong ones."""
_ROWS_AT_ONCE = 256
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class LinearInputs:
    kind: str
    x: torch.Tensor
    w: Stored
    n: int
    distinct: torch.Tensor
    """The values of the first `PERIOD` rows of weights, in f32."""
    constant_weights: bool

    @property
    def limit(self) -> float:
        layer = layer_in(self.w.scheme)
        return QUANTIZED if layer and layer.scales_x else ROUNDED

    def check(self, y: torch.Tensor, limit: float, distinct: torch.Tensor | None = None) -> None:
        """`distinct` is for a peer that has quantised the weights in its own way."""
        if y.shape != (len(self.x), self.n):
            raise ValueError(f"the result has the shape {tuple(y.shape)}.")
        weights = self.distinct if distinct is None else distinct.float()
        for rows, got in zip(self.x.split(_ROWS_AT_ONCE), y.split(_ROWS_AT_ONCE), strict=True):
            require_close(got, repeated(rows.float() @ weights.T, self.n, axis=1), limit)


def require_close(got: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    errors = (got.float() - expected).abs_() / expected.square().mean(1, keepdim=True).sqrt()
    row, element = errors.square().mean(1).sqrt().max().item(), errors.max().item()
    if not (row <= limit and element <= _OUTLIER * limit):
        raise ValueError(f"wrong numbers: a row errs by {row:.2g}, and an element by {element:.2g}.")


def picked(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`tensor[rows]`. It moves bits: torch cannot index every FP8 type."""
    return tensor.view(_INTEGERS[tensor.itemsize])[rows].view(tensor.dtype)


def repeated(tensor: torch.Tensor, count: int, axis: int = 0) -> torch.Tensor:
    """Repeat an axis of `PERIOD` elements to `count`. It moves bits: torch cannot index every FP8 type."""
    picks = torch.arange(count, device=tensor.device) % PERIOD
    return tensor.view(_INTEGERS[tensor.itemsize]).index_select(axis, picks).view(tensor.dtype)


@functools.cache
def distinct_rows(kind: str, k: int) -> tuple[Weight, np.ndarray]:
    rng = np.random.default_rng(k)
    if kind in SCHEMES:
        weight = Weight.quantize(rng.standard_normal((PERIOD, k), np.float32) * 0.05, SCHEMES[kind])
    else:
        weight = Weight(FORMATS[kind].random(rng, PERIOD, k), kind)
    return weight, weight.dequantize()


def prepare(case: SweepCase, options: Mapping[str, Any], device: str = "cuda") -> LinearInputs:
    m, n, k = case.sizes
    weight, values = distinct_rows(case.kind, k)
    w = stored_in(weight.to(torch.device(device)))
    w = w._replace(w=repeated(w.w, n))
    if layer := layer_in(w.scheme):
        layer = replace(layer, n=n)
        w = w._replace(scheme=scheme_of(layer), scales=repeated(w.scales, layer.padded_n, axis=1))
    # llama.cpp takes only f32, and the other peers bf16.
    dtype = torch.bfloat16 if layer or case.kind == "bf16" else torch.float32
    x = torch.randn((m, k), generator=torch.Generator(device).manual_seed(m), device=device).to(dtype)
    return LinearInputs(case.kind, x, w, n, torch.from_numpy(values).to(device), options["constant_weights"])


def on_tensors(function: Callable[..., Any], check: Callable[[Any], None], /, **tensors: Any) -> Entrant:
    """`function(**tensors)`, which must take every large buffer that it reads from `tensors`."""
    return Entrant(
        lambda: check(function(**tensors)), lambda: torch_peer("", function, **tensors).microseconds
    )


def on_copies(
    function: Callable[..., Any], check: Callable[[Any], None], touched: int, /, **tensors: Any
) -> Entrant:
    """The same for a function that reads only `touched` bytes of its tensors, and so needs more copies."""

    def timer() -> Callable[[], float]:
        clones = ({name: t.clone() for name, t in tensors.items()} for _ in range(copies_needed(touched) - 1))
        copies = [tensors, *clones]

        def launch(index: int, stream: int) -> None:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                function(**copies[index])

        return lambda: time_launches(launch, len(copies)).microseconds

    return Entrant(lambda: check(function(**tensors)), timer)


def linear(p: LinearInputs) -> Entrant:
    def product(x: torch.Tensor, **buffers: Any) -> torch.Tensor:
        return ops.linear(x, weight_of(Stored(p.w.scheme, **buffers)), constant_weights=p.constant_weights)

    return on_tensors(product, lambda y: p.check(y, p.limit), x=p.x, **p.w.buffers)
