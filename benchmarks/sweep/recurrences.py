"""A batch for the gated delta rule, the check of its result, and the entrants."""

import functools
import gc
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.sweep.cases import Entrant, SweepCase
from benchmarks.sweep.delta import HEAD_SIZE
from benchmarks.sweep.products import ROUNDED, on_copies, require_close
from ptxgen import ops

_SPREAD = 0.5
"""The standard deviation of the lengths' logarithm."""
_FASTEST_DECAY, _MEMORY, _CHECKED_TOKENS = 0.1, 256, 80
"""After `_MEMORY` tokens about e^-12 of a state is left, so the check need go back no further."""


@dataclass(frozen=True)
class DeltaInputs:
    kind: str
    bounds: np.ndarray
    tensors: dict[str, torch.Tensor]
    """q, k, v, g and beta, with the tokens packed."""
    state: torch.Tensor

    @property
    def offsets(self) -> torch.Tensor:
        return torch.tensor(self.bounds, dtype=torch.int32, device=self.state.device)

    def entrant(self, function: Callable[..., Any], state: torch.Tensor) -> Entrant:
        tensors = self.tensors | {"state": state.clone(memory_format=torch.contiguous_format)}
        return on_copies(function, self.check, sum(tensor.nbytes for tensor in tensors.values()), **tensors)

    def check(self, y: torch.Tensor) -> None:
        y = y.reshape(len(self.tensors["v"]), -1)
        for end, expected in self._last_results:
            require_close(y[end - len(expected) : end], expected, ROUNDED)

    @functools.cached_property
    def _last_results(self) -> list[tuple[int, torch.Tensor]]:
        """The end of the first sequence and of the last, by the recurrence in f32."""
        results = []
        for sequence in {0, len(self.state) - 1}:
            first, end = self.bounds[sequence : sequence + 2]
            tokens = slice(max(first, end - _MEMORY - _CHECKED_TOKENS), end)
            q, k, v, g, beta = (tensor[tokens].float() for tensor in self.tensors.values())
            q, k = (
                F.normalize(x, dim=-1).repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None]
                for x in (q, k)
            )
            s, y = self.state[sequence], []
            for t, decay in enumerate(g.exp().view(*v.shape[:2], -1, 1)):
                s = s * decay
                s = s + k[t] * (beta[t, :, None] * (v[t] - (k[t] * s).sum(1)))[:, None]
                y.append((q[t] * s).sum(1).flatten() * HEAD_SIZE**-0.5)
            results.append((end, torch.stack(y[-_CHECKED_TOKENS:])))
        return results


def prepare(case: SweepCase, options: Mapping[str, Any], device: str = "cuda") -> DeltaInputs:
    batch, median, k_heads, v_heads = case.sizes
    factors = np.random.default_rng(batch).lognormal(0, _SPREAD * ("varlen" in case.kind), batch)
    bounds = np.cumsum([0, *np.ceil(median * factors).astype(int)])
    tokens, drawn = (
        int(bounds[-1]),
        {"generator": torch.Generator(device).manual_seed(batch), "device": device},
    )
    heads = {"q": k_heads, "k": k_heads, "v": v_heads}
    tensors = {name: torch.randn(tokens, n, HEAD_SIZE, **drawn).bfloat16() for name, n in heads.items()}
    tensors["g"] = torch.rand(tokens, v_heads, *[HEAD_SIZE] * ("kda" in case.kind), **drawn) * -_FASTEST_DECAY
    tensors["beta"] = torch.rand(tokens, v_heads, **drawn)
    return DeltaInputs(case.kind, bounds, tensors, torch.randn(batch, v_heads, HEAD_SIZE, HEAD_SIZE, **drawn))


def ours(p: DeltaInputs) -> Entrant:
    offsets = None if "decode" in p.kind else p.offsets
    return p.entrant(functools.partial(ops.gated_delta_rule, offsets=offsets, normalize_qk=True), p.state)


def flash_linear_attention(p: DeltaInputs) -> Entrant:
    return _their_decode(p) if "decode" in p.kind else _their_prefill(p)


def _their_decode(p: DeltaInputs) -> Entrant:
    """Only the functions behind its public ones can update the state in place."""
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    forward = fused_recurrent_kda_fwd if "kda" in p.kind else fused_recurrent_gated_delta_rule_fwd
    options = {"scale": HEAD_SIZE**-0.5, "inplace_final_state": True, "use_qk_l2norm_in_kernel": True}

    def step(state_v_first: bool, state: torch.Tensor, **tensors: torch.Tensor) -> torch.Tensor:
        batched = {name: tensor[:, None] for name, tensor in tensors.items()}
        return forward(**batched, initial_state=state, state_v_first=state_v_first, **options)[0]

    layouts = [
        p.entrant(functools.partial(step, v_first), p.state.mT if v_first else p.state)
        for v_first in (False, True)
    ]

    def check() -> None:
        for layout in layouts:
            layout.check()

    def timer() -> Callable[[], float]:
        timers = [layout.timer() for layout in layouts]
        return lambda: min(each() for each in timers)

    return Entrant(check, timer)


def _their_prefill(p: DeltaInputs) -> Entrant:
    """Sequences of one length go as a dense batch. For others it caches its chunk indices."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    forward = chunk_kda if "kda" in p.kind else chunk_gated_delta_rule
    batch, offsets = (1, p.offsets) if "varlen" in p.kind else (len(p.state), None)
    options = {"cu_seqlens": offsets, "output_final_state": True, "use_qk_l2norm_in_kernel": True}

    @torch.no_grad()
    def step(state: torch.Tensor, **tensors: torch.Tensor) -> torch.Tensor:
        batched = {name: tensor.unflatten(0, (batch, -1)) for name, tensor in tensors.items()}
        return forward(**batched, initial_state=state, **options)[0]

    entrant = p.entrant(step, p.state)

    def check() -> None:
        _set_autotuners(is_alone=False)
        entrant.check()

    def timer() -> Callable[[], float]:
        _set_autotuners(is_alone=True)
        return entrant.timer()

    return Entrant(check, timer)


def _set_autotuners(is_alone: bool) -> None:
    """The peer would first tune itself while other workers use the GPU, and might pick a slow configuration.

    So that pass only compiles, each worker in an order of its own, and its choice is never stored. Before
    timing the peer tunes properly, or reads what a worker alone has stored.
    """
    from triton.runtime import Autotuner

    for autotuner in (each for each in gc.get_objects() if issubclass(type(each), Autotuner)):
        autotuner.cache_results = is_alone
        if is_alone:
            vars(autotuner).pop("do_bench", None)
            autotuner.configs = sorted(autotuner.configs, key=str)  # Their order is part of the stored key.
            autotuner.cache.clear()
        else:
            autotuner.do_bench = _run_once
            autotuner.configs = random.sample(autotuner.configs, len(autotuner.configs))


def _run_once(launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    launch()
    return [1.0] * len(quantiles)
