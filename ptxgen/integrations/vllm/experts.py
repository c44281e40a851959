"""The experts of an MoE layer. vLLM routes the tokens, and keeps the layer out of its compiled graph."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

import ptxgen
from ptxgen import UsageError, Weight, ops
from ptxgen.integrations.vllm.sources import Tensors, WeightSource
from ptxgen.integrations.vllm.startup import PackedMethod

ACTIVATIONS = {"silu": "swiglu", "gelu_tanh": "geglu", "gelu": "gelu_erf(gate) * up"}
"""Our epilogue for each of vLLM's names."""
_GATE, _UP, _DOWN = "w1", "w3", "w2"


class ExpertsMethod(PackedMethod, FusedMoEMethodBase):  # type: ignore[misc]
    noun = "MoE layer"

    def __init__(self, source: WeightSource, moe: Any) -> None:
        super().__init__(moe)
        self.source = source

    def create_weights(self, layer: Any, params_dtype: Any, **_: Any) -> None:
        self.enlist(layer, params_dtype)
        for name in (*self.source.names, "weight"):
            for fused in ("w13", "w2"):
                self.catch(layer, f"{fused}_{name}", functools.partial(self._receive, name))

    def _receive(
        self,
        name: str,
        param: Any,
        loaded_weight: Any,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        self.inbox.setdefault((shard_id, expert_id), {})[name] = loaded_weight
        return True

    def pack(self, layer: Any) -> None:
        moe, places = self.moe, layer.expert_map
        places = range(moe.num_experts) if places is None else places.tolist()
        own = [expert for _, expert in sorted((place, e) for e, place in enumerate(places) if place >= 0)]
        tensors = [[self._tensors(shard, expert) for expert in own] for shard in (_GATE, _UP, _DOWN)]
        gate, up, down = map(self.source.read, tensors)
        wanted = len(own), moe.intermediate_size, moe.hidden_dim
        if not gate.shape == up.shape == wanted or down.shape[1:] != wanted[:0:-1]:
            raise UsageError(
                f"the model's config asks for experts {wanted}, but its files hold {gate.shape}."
            )
        if moe.tp_size > 1:
            gate, up, down = _shards(gate, up, down, moe, self.source.block(tensors[-1][0]))
        self.matrices = [w.to(layer.ptxgen_handle.device) for w in (gate, up, down)]
        self.nbytes = sum(w.nbytes for w in self.matrices)

    def _tensors(self, shard: str, expert: int) -> Tensors:
        """A GGUF file states the format once, with the first expert."""
        if (shard, expert) not in self.inbox:
            raise UsageError(f"the model's files lack {shard} of expert {expert}.")
        first = self.inbox.get((shard, 0), {})
        return {name: first[name] for name in first.keys() & {"qweight_type"}} | self.inbox[shard, expert]

    def warm_ups(self, layer: Any) -> dict[Hashable, Callable[[], object]]:
        def run(counts: list[int]) -> None:
            new, top_k = layer.ptxgen_handle.new_zeros, self.moe.experts_per_token
            for count in counts:
                x = new((count, self.moe.hidden_dim), dtype=self.dtype)
                self.apply(layer, x, new((count, top_k), dtype=torch.float32), new((count, top_k)))

        kind = layer.activation, self.moe.experts_per_token, *((repr(w), w.nbytes) for w in self.matrices)
        counts = self.row_counts()
        return {(kind, i): functools.partial(run, counts[i : i + 6]) for i in range(0, len(counts), 6)}

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, **_: Any) -> Any:
        """The map of an expert-parallel rank gives −1 for the others' experts, which then add nothing."""
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        gate, up, down = self.matrices
        routing = ids.int().contiguous(), topk_weights.float().contiguous()
        return ops.moe(x.contiguous(), *routing, gate, up, down, ACTIVATIONS[layer.activation.value])


def _shards(gate: Weight, up: Weight, down: Weight, moe: Any, block: int) -> tuple[Weight, Weight, Weight]:
    """The hidden layer never leaves a rank, so the ranks' parts may differ by a block."""
    rank, ranks = moe.tp_rank, moe.tp_size
    if down.shape[-1] < ranks * block:
        raise UsageError(
            f"experts of {down.shape[-1]} columns in blocks of {block} cannot be shared by {ranks} ranks. "
            "Add --enable-expert-parallel."
        )
    gate, up = (ptxgen.shard_rows(w, rank, ranks, block) for w in (gate, up))
    return gate, up, ptxgen.shard_columns(down, rank, ranks)
