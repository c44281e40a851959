"""Linear layers, embeddings and heads."""

import functools
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import ptxgen
from ptxgen import UsageError, Weight
from ptxgen.integrations.vllm import products
from ptxgen.integrations.vllm.products import Product
from ptxgen.integrations.vllm.sources import WeightSource
from ptxgen.integrations.vllm.startup import PackedMethod

_GATED_MLPS = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen2MoeMLP", "Qwen3MoeMLP")
"""These hand the result of `gate_up_proj` to `act_fn`, and to nothing else."""
_QKV = {"q": 0, "k": 1, "v": 2}


class DenseMethod(PackedMethod, LinearMethodBase):  # type: ignore[misc]
    noun = "linear layer"

    def __init__(self, source: WeightSource) -> None:
        self.source = source

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: Any,
        **_: Any,
    ) -> None:
        self.enlist(layer, params_dtype)
        self.columns, self.own_columns = input_size, input_size_per_partition
        self.own_rows, self.is_cut_by_rows = output_partition_sizes, sum(output_partition_sizes) < output_size
        for name in self.source.names:
            self.catch(layer, name, functools.partial(self._receive, name))

    def _receive(self, name: str, parameter: Any, loaded_weight: Any, shard_id: Any = None) -> None:
        """A fused layer's outputs come one at a time, several at once, or with no id all at once."""
        if shard_id is None:
            shard_id = tuple(range(len(self.own_rows)))
        outputs = shard_id if isinstance(shard_id, tuple) else (_QKV.get(shard_id, shard_id),)
        self.inbox.setdefault(outputs, {})[name] = loaded_weight

    def pack(self, layer: Any) -> None:
        if self.own_columns < self.columns:
            share = self.source.share(self.inbox[0,], layer.tp_rank, layer.tp_size)
            parts, padding = [share.weight], share.padding
        else:
            parts, padding = self._outputs(layer), (0, 0)
        shapes = [(part.shape[0], part.shape[1] - sum(padding)) for part in parts]
        if shapes != (wanted := [(n, self.own_columns) for n in self.own_rows]):
            raise UsageError(f"the model's config asks for weights {wanted}, but its files hold {shapes}.")
        mlp = self.parent()
        if _is_gate_up(mlp, layer):
            with suppress(UsageError):  # gate and up are of different kinds
                fused = Weight.concatenate(parts, alternate=True)
                self._keep(Product(layer.ptxgen_handle, [fused], epilogue="swiglu"))
                mlp.act_fn = torch.nn.Identity()
                return
        self._keep(Product(layer.ptxgen_handle, _joined(parts), padding))

    def _keep(self, product: Product) -> None:
        self.product, self.width = product, product.width
        self.nbytes = sum(part.nbytes for part in product.parts)

    def _outputs(self, layer: Any) -> list[Weight]:
        """This rank's rows of each output. With more ranks than KV heads, neighbouring ranks share one."""
        rank, ranks = (layer.tp_rank, layer.tp_size) if self.is_cut_by_rows else (0, 1)
        sharers = [1, *[getattr(layer, "num_kv_head_replicas", 1)] * (len(self.own_rows) - 1)]
        found: dict[int, Weight] = {}
        for outputs, tensors in self.inbox.items():
            assert isinstance(outputs, tuple)
            whole, start = self.source.read(tensors), 0
            for i in outputs:
                cuts = ranks // sharers[i]
                rows = slice(start, start := start + self.own_rows[i] * cuts)
                w = whole[rows] if len(outputs) > 1 else whole
                found[i] = ptxgen.shard_rows(w, rank // sharers[i], cuts) if cuts > 1 else w
        return [found[i] for i in sorted(found)]

    def warm_ups(self, layer: Any) -> dict[Hashable, Callable[[], object]]:
        # Where the ranks' results are added, the first alone is given the bias.
        is_added = not getattr(layer, "skip_bias_add", False)
        is_added &= self.own_columns == self.columns or layer.tp_rank == 0
        bias = getattr(layer, "bias", None) if is_added else None
        build = functools.partial(self.product.warm_up, self.dtype, bias, self.max_rows)
        return {(self.product.kind, bias is None): build}

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        return products.linear(x, layer.ptxgen_handle, bias, self.width)


class VocabularyMethod(DenseMethod):
    """An embedding or a head, from a GGUF file. Models tie the two by sharing a parameter, `weight`."""

    def create_weights(self, layer: Any, *sizes: Any, **named: Any) -> None:
        super().create_weights(layer, *sizes, **named)
        self.catch(layer, "weight", functools.partial(self._receive, "weight"))
        layer.weight.owner = lambda: self
        self.noun = "head" if isinstance(layer, ParallelLMHead) else "embedding"

    def pack(self, layer: Any) -> None:
        """vLLM pads each rank's part of the vocabulary to one length, and ignores those logits."""
        tensors, own = dict(self.inbox[0,]), layer.shard_indices
        name = "weight" if "weight" in tensors else "qweight"
        if (shape := self.source.read(tensors).shape) != (wanted := (layer.org_vocab_size, self.columns)):
            raise UsageError(f"the model's config asks for weights {wanted}, but its files hold {shape}.")
        rows = tensors[name][own.org_vocab_start_index : own.org_vocab_end_index]
        if missing := self.own_rows[0] - len(rows):
            rows = torch.cat([rows, rows.new_zeros((missing, rows.shape[1]))])
        self._keep(Product(layer.ptxgen_handle, [self.source.read(tensors | {name: rows})]))

    def tie(self, layer: Any) -> None:
        owner = layer.weight.owner()
        if owner.is_packed and not self.is_packed:
            self.product = Product(layer.ptxgen_handle, owner.product.parts)
            self.width, self.is_packed = owner.width, True

    def warm_ups(self, layer: Any) -> dict[Hashable, Callable[[], object]]:
        def look_up() -> None:
            for count in self.row_counts():
                self.embedding(layer, layer.ptxgen_handle.new_zeros(count, dtype=torch.int64))

        # Some models multiply by their embedding itself, and have no head.
        return super().warm_ups(layer) | {("embedding", self.product.kind): look_up}

    def embedding(self, layer: Any, ids: Any) -> Any:
        return products.embedding(ids, layer.ptxgen_handle, self.columns, self.dtype)


def _is_gate_up(mlp: Any, layer: Any) -> bool:
    """Whether the layer's product may apply the MLP's activation."""
    is_known = type(mlp).__name__ in _GATED_MLPS and type(mlp).__module__.startswith("vllm.")
    return is_known and mlp.gate_up_proj is layer and type(mlp.act_fn) is SiluAndMul and layer.bias is None


def _joined(parts: list[Weight]) -> list[Weight]:
    """Neighbours of one kind become one matrix, and so one launch. No part is padded to another's format."""
    runs = parts[:1]
    for part in parts[1:]:
        try:
            runs[-1] = Weight.concatenate([runs[-1], part])
        except UsageError:
            runs.append(part)
    return runs
