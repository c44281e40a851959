"""The inputs of a layer of experts, the check of its result, and our own entrant.

Each expert's rows are the same few distinct ones, from a start of its own. Gate and up are the halves of one
array, as servers keep them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from benchmarks.sweep.cases import Entrant, SweepCase
from benchmarks.sweep.moe import split_kind
from benchmarks.sweep.products import (
    PERIOD,
    QUANTIZED,
    ROUNDED,
    distinct_rows,
    on_copies,
    picked,
    require_close,
)
from ptxgen import ops
from ptxgen.registry.quantize.weight import Stored, layer_in, scheme_of, stored_in, weight_of

_STEP = 128
"""Between two experts' starts: a whole block of FP8 scales."""
_ROWS_AT_ONCE = 2048


class Experts(NamedTuple):
    w: Stored
    rows: torch.Tensor
    """Which distinct row each of `[experts, n]` is."""
    distinct: torch.Tensor

    def times(self, x: torch.Tensor, experts: torch.Tensor, distinct: Any = None) -> torch.Tensor:
        """Each row of x with its own expert, in f32. A peer may have its own `distinct` values."""
        weights = self.distinct if distinct is None else distinct.float()
        pieces = zip(x.split(_ROWS_AT_ONCE), experts.split(_ROWS_AT_ONCE), strict=True)
        return torch.cat([(rows.float() @ weights.T).gather(1, self.rows[own]) for rows, own in pieces])


@dataclass(frozen=True)
class MoeInputs:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gate_up: Experts
    down: Experts

    @property
    def limit(self) -> float:
        """Of one product."""
        layer = layer_in(self.down.w.scheme)
        return QUANTIZED if layer and layer.scales_x else ROUNDED

    @property
    def pairs(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A row of x for each id, and the ids."""
        return self.x.repeat_interleave(self.ids.shape[1], 0), self.ids.flatten().long()

    def hidden(self) -> torch.Tensor:
        gate, up = self.gate_up.times(*self.pairs).chunk(2, 1)
        return functional.silu(gate) * up

    def entrant(
        self, function: Callable[..., Any], check: Callable[[Any], None], /, **tensors: Any
    ) -> Entrant:
        """Only the chosen experts are read, so it is their bytes that say how many copies pass the cache."""
        share = len(self.ids.unique()) / len(self.down.rows)
        return on_copies(
            function, check, int(share * (self.gate_up.w.w.nbytes + self.down.w.w.nbytes)), **tensors
        )


def _experts(kind: str, experts: int, n: int, k: int, device: str) -> Experts:
    weight, values = distinct_rows(kind, k)
    w, each = stored_in(weight.to(torch.device(device))), torch.arange(experts, device=device)
    layer = layer_in(w.scheme)
    rows = (
        torch.arange(n, device=device) + each[:, None] * (_STEP if layer and layer.block > 1 else 1)
    ) % PERIOD
    w = w._replace(w=picked(w.w, rows))
    if layer:
        w = w._replace(
            scheme=scheme_of(replace(layer, n=n, experts=experts)),
            scales=picked(w.scales.T, rows).transpose(1, 2).contiguous(),
            tensor_scale=None if w.tensor_scale is None else w.tensor_scale.repeat(experts),
        )
    return Experts(w, rows, torch.from_numpy(values).to(device))


def prepare(case: SweepCase, options: Mapping[str, Any], device: str = "cuda") -> MoeInputs:
    """Skewed routing follows Zipf's law: an expert's odds fall as one over its rank."""
    (tokens, experts, top_k, hidden, ffn), (is_skewed, kind) = case.sizes, split_kind(case.kind)
    random = {"generator": torch.Generator(device).manual_seed(tokens), "device": device}
    odds = 1 / (torch.randperm(experts, **random) * is_skewed + 1.0)
    ids = torch.multinomial(odds.expand(tokens, -1), top_k, generator=random["generator"]).int()
    x, weights = torch.randn((tokens, hidden), **random).bfloat16(), torch.rand((tokens, top_k), **random)
    matrices = _experts(kind, experts, 2 * ffn, hidden, device), _experts(kind, experts, hidden, ffn, device)
    return MoeInputs(x, ids, weights.softmax(-1), *matrices)


def moe(p: MoeInputs) -> Entrant:
    ffn = p.gate_up.rows.shape[1] // 2

    def layer(x: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        fused, down = (
            weight_of(Stored(each.w.scheme, *(named.get(f"{i}{name}") for name in each.w.buffers)))
            for i, each in enumerate((p.gate_up, p.down))
        )
        return ops.moe(x, p.ids, p.weights, fused[:, :ffn], fused[:, ffn:], down)

    def check(y: torch.Tensor) -> None:
        results = p.down.times(p.hidden(), p.pairs[1]).view(*p.ids.shape, -1)
        require_close(y, (results * p.weights[..., None]).sum(1), 1.5 * p.limit)

    buffers = {
        f"{i}{name}": tensor
        for i, each in enumerate((p.gate_up, p.down))
        for name, tensor in each.w.buffers.items()
        if tensor is not None
    }
    return p.entrant(layer, check, x=p.x, **buffers)
