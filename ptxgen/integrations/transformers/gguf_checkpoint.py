"""A GGUF file's tensors, under the names and in the order of a transformers model."""

import functools
import re
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from ptxgen import UsageError, Weight, read_gguf
from ptxgen.integrations.transformers import gguf_config
from ptxgen.integrations.transformers.checkpoints import PackedLayers, PackedMatrix

_MODEL_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{role}_exps": "mlp.experts" for role in ("gate", "up", "down")},
}
_EXCEPTIONS = {
    "gemma3": {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"},
    "gpt-oss": {"ffn_gate_inp": "mlp.router", "attn_sinks": "self_attn.sinks"},
}
_ROPE_FACTORS = "rope_freqs.weight"
_FLOATS = ("f32", "f16", "bf16")


class GgufCheckpoint:
    def __init__(self, path: str, config: Any = None) -> None:
        """A `config` takes the place of the one that the metadata gives."""
        metadata, self._tensors = read_gguf(path)
        self._architecture = gguf_config.architecture_of(metadata)
        if "token_embd.weight" not in self._tensors:
            raise UsageError(f"{path} has no token_embd.weight. Convert it again.")
        factors = self._tensors.pop(_ROPE_FACTORS, None)
        shapes = {name: list(tensor.shape) for name, tensor in self._tensors.items()}
        self.config = config or gguf_config.config_of(metadata, shapes, factors and factors.data)
        self._destinations = {name: self._destination(name) for name in self._tensors}
        self._packed = {
            name.removesuffix(".weight") for name, t in self._tensors.items() if _is_packed(name, t)
        }

    def floats(self) -> dict[str, torch.Tensor]:
        """The `state_dict` of all that is not packed."""
        return {
            module if module.endswith(".sinks") else f"{module}.{name.rpartition('.')[2]}": self._floats(name)
            for name, (module, _) in self._destinations.items()
            if name.rpartition(".")[0] not in self._packed
        }

    def has(self, module: str) -> bool:
        return (module, "weight") in self._destinations.values()

    def layers(self, model: Any) -> PackedLayers:
        layers: PackedLayers = defaultdict(dict)
        weights = model.state_dict().keys()
        for stem in sorted(self._packed):
            module, role = self._destinations[f"{stem}.weight"]
            if f"{module}.{'weight' if role == 'weight' else 'down_proj'}" not in weights:
                raise UsageError(
                    f"the file has {stem}.weight, and {type(model).__name__} has no place for it."
                )
            nbytes = self._tensors[f"{stem}.weight"].data.nbytes
            layers[module][role] = PackedMatrix(nbytes, functools.partial(self._read, stem))
        return dict(layers)

    def _destination(self, name: str) -> tuple[str, str]:
        """The module, and the tensor's role there."""
        names = _LAYER_MODULES | _EXCEPTIONS.get(self._architecture, {})
        if parts := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(?:\.weight|\.bias)?", name):
            layer, stem = parts.groups()
            if layer is None and stem in _MODEL_MODULES:
                return _MODEL_MODULES[stem], "weight"
            if layer is not None and stem in names:
                role = stem.split("_")[1] if stem.endswith("_exps") else "weight"
                return f"model.layers.{layer}.{names[stem]}", role
        raise UsageError(
            f"the tensor {name!r:.80} has no meaning that ptxgen knows in a {self._architecture} model."
        )

    def _read(self, stem: str) -> tuple[Weight, Any]:
        bias = self._floats(f"{stem}.bias") if f"{stem}.bias" in self._tensors else None
        return Weight(self._stored(f"{stem}.weight"), self._tensors[f"{stem}.weight"].format), bias

    def _stored(self, name: str) -> torch.Tensor:
        """A copy. Llama's q and k have RoPE's pairs side by side, and transformers wants them in halves."""
        tensor = self._tensors[name]
        if tensor.format == "bf16":  # torch takes numpy's bf16 only as bits.
            rows = torch.from_numpy(tensor.data.view(np.int16).copy()).view(torch.bfloat16)
        else:
            rows = torch.from_numpy(tensor.data.copy())
        if self._architecture == "llama" and re.search(r"\.attn_[qk]\.", name):
            if len(rows) % self.config.head_dim:
                raise UsageError(f"{name} has {len(rows)} rows, which are not whole heads.")
            rows = rows.unflatten(0, (-1, self.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return rows

    def _floats(self, name: str) -> torch.Tensor:
        values, format = self._stored(name), self._tensors[name].format
        if format not in _FLOATS:
            values = torch.from_numpy(Weight(values[None], format).dequantize()[0])
        if self._architecture == "gemma3" and name.endswith("norm.weight"):
            return values.float() - 1  # the converter has added the 1 that Gemma's norms add
        return values


def _is_packed(name: str, tensor: Any) -> bool:
    """Experts are never joined into transformers' one tensor, so they count as packed in any format."""
    axes = len(tensor.shape)
    return name.endswith(".weight") and (axes == 3 or (axes == 2 and tensor.format not in _FLOATS))
