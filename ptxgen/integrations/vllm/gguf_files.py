"""GGUF files. vllm-gguf-plugin finds the file and names its tensors; the layers are ours."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gguf
import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm_gguf_plugin import GGUFConfig, GGUFModelLoader
from vllm_gguf_plugin.quantization.linear import GGUFLinearMethod
from vllm_gguf_plugin.weights_adapter import GGUFWeightsAdapter, get_weights_adapter

from ptxgen import FORMATS, UsageError, Weight, read_gguf
from ptxgen.integrations.vllm import support
from ptxgen.integrations.vllm.dense import DenseMethod, VocabularyMethod
from ptxgen.integrations.vllm.experts import ExpertsMethod
from ptxgen.integrations.vllm.sources import RankColumns, Tensors

_PAIRED_ROPE = ("llama", "arcee", "granite", "smollm3")
"""llama.cpp's converter reorders the rows of their Q and K, so that RoPE rotates neighbours."""
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufLoader(GGUFModelLoader):  # type: ignore[misc]
    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if type(vllm_config.quant_config) is GGUFConfig:
            vllm_config.quant_config = GgufLayers(vllm_config.quant_config.unquantized_modules)
        return super().load_model(vllm_config, model_config, prefix)

    def _prepare_adapter(self, model_config: Any) -> Any:
        if type(get_weights_adapter(model_config.hf_config)) is not GGUFWeightsAdapter:
            return super()._prepare_adapter(model_config)
        adapter = GgufTensors(model_config.hf_config)
        path = self._prepare_weights(model_config)
        try:
            adapter.prepare_loading(path, model_config)
        except (ValueError, IndexError):
            read_gguf(path)  # The plugin's reader does not say that a file is damaged, and ours does.
            raise
        return adapter


class GgufTensors(GGUFWeightsAdapter):  # type: ignore[misc]
    def build_name_map(self, model_config: Any) -> Any:
        """transformers 5 fuses the experts' gate and up, and the plugin fails unless gguf can name that."""
        for architecture in (gguf.MODEL_ARCH.QWEN2MOE, gguf.MODEL_ARCH.QWEN3MOE):
            if gguf.MODEL_TENSOR.FFN_GATE_UP_EXP not in gguf.MODEL_TENSORS[architecture]:
                gguf.MODEL_TENSORS[architecture].append(gguf.MODEL_TENSOR.FFN_GATE_UP_EXP)
        return super().build_name_map(model_config)

    def prepare_weights(self, model_config: Any) -> Any:
        return self.map_weights(self._views(model_config))

    def _views(self, model_config: Any) -> Iterator[tuple[str, Any]]:
        """Not copies, since every rank holds all the tensors until it has cut out its own parts."""
        config = model_config.hf_text_config
        heads = {"q_proj": config.num_attention_heads, "k_proj": model_config.get_total_num_kv_heads()}
        files = (gguf.GGUFReader(path, "c") for path in self.load_spec.weights_source)
        for tensor in (tensor for file in files for tensor in file.tensors):
            if (name := self.load_spec.gguf_to_hf_name_map.get(tensor.name)) is None:
                continue
            module, _, suffix = name.rpartition(".")
            data, kind = torch.from_numpy(tensor.data), tensor.tensor_type
            if config.model_type in _PAIRED_ROPE and (count := heads.get(module.rpartition(".")[2])):
                data = data.unflatten(0, (count, -1, 2)).transpose(1, 2).flatten(0, 2)
            if kind.name in _FLOATS:
                yield name, data.view(_FLOATS[kind.name])
            else:
                yield f"{module}.q{suffix}_type", torch.tensor(int(kind))
                yield f"{module}.q{suffix}", data


class GgufLayers(GGUFConfig):  # type: ignore[misc]
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        """Linear layers of plain floats stay with cuBLAS."""
        theirs = super().get_quant_method(layer, prefix)
        is_table, is_moe = isinstance(layer, VocabParallelEmbedding), isinstance(layer, RoutedExperts)
        if not (is_table or is_moe or type(theirs) is GGUFLinearMethod) or not support.takes(layer):
            return theirs
        source = GgufBlocks(torch.get_default_dtype())
        if is_moe:
            return ExpertsMethod(source, layer.moe_config)
        return VocabularyMethod(source) if is_table else DenseMethod(source)


class GgufBlocks(NamedTuple):
    dtype: Any
    """The model's, which rows of plain floats take too."""

    @property
    def names(self) -> tuple[str, ...]:
        return "qweight", "qweight_type"

    def read(self, tensors: Tensors | Sequence[Tensors]) -> Weight:
        first = tensors[0] if isinstance(tensors, Sequence) else tensors
        name = "weight" if "weight" in first else "qweight"
        rows = torch.stack([each[name] for each in tensors]) if isinstance(tensors, Sequence) else first[name]
        return Weight(rows.to(self.dtype)) if name == "weight" else Weight(rows, _format(first))

    def block(self, tensors: Tensors) -> int:
        return 1 if "weight" in tensors else FORMATS[_format(tensors)].block

    def share(self, tensors: Tensors, rank: int, ranks: int) -> RankColumns:
        """A block that lies across a cut goes to both ranks, and each meets the other's part with zeros."""
        format, each = FORMATS[_format(tensors)], self.read(tensors).shape[1] // ranks
        start, stop = rank * each, (rank + 1) * each
        first, last = start // format.block, -(-stop // format.block)
        rows = tensors["qweight"][:, first * format.block_bytes : last * format.block_bytes].contiguous()
        return RankColumns(Weight(rows, format.name), (start % format.block, -stop % format.block))


def _format(tensors: Tensors) -> str:
    name = gguf.GGMLQuantizationType(int(tensors["qweight_type"])).name
    if name.lower() not in FORMATS:
        raise UsageError(f"ptxgen has no kernel for {name} weights. Set VLLM_PLUGINS=gguf to do without it.")
    return str(name.lower())
