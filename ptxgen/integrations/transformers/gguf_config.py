"""From a GGUF file's metadata to a transformers config.

transformers has a conversion of its own, but for these architectures it passes over RoPE scaling and some
sizes. llama.cpp defines what each key means.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers import AutoConfig

from ptxgen import UsageError

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "gpt-oss": "gpt_oss",
}
_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_ALSO_REQUIRED = {
    "qwen3moe": _EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"},
    "gemma3": _WINDOW,
    "gpt-oss": _EXPERTS | _WINDOW | {"expert_feed_forward_length": "intermediate_size"},
}
_NO_EFFECT = {"vocab_size", "pooling_type", "rope.scaling.finetuned", "rope.scaling.original_context_length"}
_GEMMA_27B_LAYERS = 62


class _Keys:
    """The metadata under the architecture's prefix. It notes the keys that are read, to warn of the rest."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.prefix = f"{architecture}."
        self.unread = {
            k.removeprefix(self.prefix): v for k, v in metadata.items() if k.startswith(self.prefix)
        }

    def number(self, key: str, default: float | None = None) -> Any:
        value = self.unread.pop(key, default)
        if type(value) not in (int, float) or not 0 <= value < float("inf"):
            raise UsageError(f"the model has no proper {self.prefix}{key}. Convert it again.")
        return float(f"{value:.7g}") if isinstance(value, float) else value  # 1e-05, and not 9.999999747e-06

    def one_of(self, key: str, default: Any, *others: Any) -> Any:
        if (value := self.unread.pop(key, default)) not in (default, *others):
            supported = " or ".join(map(repr, (default, *others)))
            raise UsageError(
                f"the model's {self.prefix}{key} is {value!r:.40}, and only {supported} is supported."
            )
        return value


def architecture_of(metadata: Mapping[str, Any]) -> str:
    if (name := metadata.get("general.architecture")) not in _MODEL_TYPES:
        raise UsageError(
            f"ptxgen keeps GGUF files of {', '.join(_MODEL_TYPES)} packed, but not of {name!r:.40}. "
            "Load it with transformers, and call `accelerate`."
        )
    if metadata.get("split.count", 1) != 1:
        raise UsageError("this file is one part of a model. Join the parts with `llama-gguf-split --merge`.")
    return str(name)


def config_of(metadata: Mapping[str, Any], shapes: Mapping[str, Any], rope_factors: Any) -> Any:
    """`shapes` are the tensors' by name, and `rope_factors` is Llama 3's tensor of them, or None."""
    architecture = architecture_of(metadata)
    keys = _Keys(metadata, architecture)
    config = {
        name: keys.number(key) for key, name in (_REQUIRED | _ALSO_REQUIRED.get(architecture, {})).items()
    }
    heads = config["num_attention_heads"]
    head_dim = keys.number("attention.key_length", config["hidden_size"] // max(heads, 1))
    ends = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    config |= {
        "num_key_value_heads": keys.number("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "dtype": "float32",  # as transformers loads a quantised file
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "rope_parameters": _rope(keys, config["max_position_embeddings"], head_dim, rope_factors),
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": [token for token in dict.fromkeys(ends) if token is not None] or None,
        "pad_token_id": metadata.get("tokenizer.ggml.padding_token_id"),
    }
    if architecture == "llama":
        config |= {"attention_bias": "blk.0.attn_q.bias" in shapes, "mlp_bias": "blk.0.ffn_up.bias" in shapes}
    elif architecture == "qwen3moe":
        config["norm_topk_prob"] = True
    elif architecture == "gpt-oss":
        keys.one_of("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
        if config["rope_parameters"]["rope_type"] == "yarn":
            config["rope_parameters"]["truncate"] = False  # as the model was trained
    elif architecture == "gemma3":
        local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)}
        config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local}
        config["final_logit_softcapping"] = keys.number("final_logit_softcapping", 0.0) or None
        # No key holds the scale of the scores. It is that of the head's size in every model but the largest.
        is_largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
        config["query_pre_attn_scalar"] = config["hidden_size"] // heads if is_largest else head_dim
    fixed = {"attention.causal": True, "attention.value_length": head_dim, "rope.dimension_count": head_dim}
    for key, value in (fixed | {"expert_count": 0, "rope.scaling.attn_factor": 1}).items():
        keys.one_of(key, value)
    if unread := sorted(keys.unread.keys() - _NO_EFFECT):
        names = ", ".join(keys.prefix + key for key in unread)
        warnings.warn(
            f"the model has unknown metadata, which is ignored: {names:.400}. "
            "If the model depends on it, the results are wrong.",
            stacklevel=4,
        )
    return AutoConfig.for_model(_MODEL_TYPES[architecture], **config)


def _rope(keys: _Keys, context: int, head_dim: int, factors: Any) -> dict[str, Any]:
    theta = float(keys.number("rope.freq_base", 10000.0))
    kind = keys.one_of("rope.scaling.type", "linear", "none", "yarn")
    scale = float(keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0)) or 1)
    if kind == "none" or scale == 1:
        kind, scale = "default", 1.0
    if factors is not None:
        if kind == "yarn" or factors.shape != (head_dim // 2,) or not (factors > 0).all():
            raise UsageError(f"rope_freqs.weight must be {head_dim // 2} positive numbers, without YaRN.")
        return {"rope_theta": theta} | _dividing_by(factors * scale, theta, context)
    rope = {"rope_type": kind, "rope_theta": theta} | ({} if kind == "default" else {"factor": scale})
    if kind == "yarn":
        trained = keys.number("rope.scaling.original_context_length", context)
        rope["original_max_position_embeddings"] = trained
        rope["beta_fast"] = float(keys.number("rope.scaling.yarn_beta_fast", 32.0))
        rope["beta_slow"] = float(keys.number("rope.scaling.yarn_beta_slow", 1.0))
    return rope


def _dividing_by(factors: Any, theta: float, context: int) -> dict[str, Any]:
    """Llama 3's settings if they give these factors. LongRoPE takes any, but reads each step's length."""
    low, high, trained, largest = 1.0, 4.0, 8192, max(float(factors.max()), 1.0)
    rotations = trained * theta ** -(np.arange(len(factors)) / len(factors)) / (2 * np.pi)
    unscaled = np.clip((rotations - low) / (high - low), 0, 1)
    if np.allclose(factors * (unscaled + (1 - unscaled) / largest), 1, rtol=1e-4):
        rope = {"rope_type": "llama3", "factor": largest, "low_freq_factor": low, "high_freq_factor": high}
        return rope | {"original_max_position_embeddings": trained}
    both = dict.fromkeys(("short_factor", "long_factor"), factors.tolist())
    return {"rope_type": "longrope", "factor": 1.0, "original_max_position_embeddings": context, **both}
