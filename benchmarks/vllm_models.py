"""Random models with real shapes, as the folders that vLLM loads. The tests share these."""

import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.gguf_writer import finer_format, random_matrix, write_gguf
from ptxgen.llm import Tensor

Config = Mapping[str, Any]

_SHARED = {"head_dim": 128, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "dtype": "bfloat16"}
_SHARED |= {"num_attention_heads": 32, "rope_theta": 500000.0, "tie_word_embeddings": False}
LLAMA_3_8B = _SHARED | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
QWEN3_30B_A3B = _SHARED | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
}

_GROUP = 128
_GGUF_NAMES = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}
_GGUF_NAMES |= {name: f"ffn_{name}" for name in ("gate", "up", "down")}
_OUTPUT_GAIN = 0.2
"""Layers add little to the embedding, so that tokens stay apart and choose different experts."""


def matrices(config: Config) -> Iterator[tuple[str, tuple[int, ...], float]]:
    """The name, the shape and the norm of the rows of each of a layer's matrices."""
    hidden, experts = config["hidden_size"], (config["num_experts"],) if "num_experts" in config else ()
    q, kv = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    ffn = config["moe_intermediate_size" if experts else "intermediate_size"]
    yield from ((name, (n, hidden), 1.0) for name, n in {"q": q, "k": kv, "v": kv}.items())
    yield "o", (hidden, q), _OUTPUT_GAIN
    yield from ((name, (*experts, ffn, hidden), 1.0) for name in ("gate", "up"))
    yield "down", (*experts, hidden, ffn), _OUTPUT_GAIN


def _floats(config: Config, layer: int) -> Iterator[tuple[str, str, Any]]:
    """A layer's tensors that are not quantised, with their names in GGUF and in transformers."""
    rng, hidden = np.random.default_rng(layer), config["hidden_size"]
    yield "attn_norm", "input_layernorm", rng.uniform(0.8, 1.2, hidden)
    yield "ffn_norm", "post_attention_layernorm", rng.uniform(0.8, 1.2, hidden)
    if "num_experts" in config:
        yield "ffn_gate_inp", "mlp.gate", rng.normal(0, hidden**-0.5, (config["num_experts"], hidden))
        for name in "qk":
            yield f"attn_{name}_norm", f"self_attn.{name}_norm", rng.uniform(0.8, 1.2, config["head_dim"])


def write_q4_k_m(folder: Path, config: Config, repeat: bool = True) -> Path:
    """With `repeat`, matrices of one shape are the same, which is quicker to make and no quicker to run."""
    tensors: dict[str, Tensor] = {}

    def add(name: str, format: str, shape: tuple[int, ...], gain: float) -> None:
        tensors[f"{name}.weight"] = random_matrix(
            format, *shape, gain=gain, seed=0 if repeat else len(tensors)
        )

    def add_floats(name: str, values: Any) -> None:
        tensors[f"{name}.weight"] = Tensor("f32", values.shape, values.astype(np.float32))

    table, layers = (config["vocab_size"], config["hidden_size"]), config["num_hidden_layers"]
    add("token_embd", "q4_k", table, table[1] ** 0.5)
    if not config["tie_word_embeddings"]:
        add("output", "q6_k", table, 1.0)
    add_floats("output_norm", np.full(table[1], table[1] ** -0.5 if config["tie_word_embeddings"] else 1))
    for i in range(layers):
        for name, shape, gain in matrices(config):
            format = finer_format(i, layers) if name in ("v", "down") else "q4_k"
            add(f"blk.{i}.{_GGUF_NAMES[name]}{'_exps' * (len(shape) == 3)}", format, shape, gain)
        for name, _, values in _floats(config, i):
            add_floats(f"blk.{i}.{name}", values)
    folder.mkdir(parents=True, exist_ok=True)
    metadata = {"general.architecture": config["model_type"].replace("_", "")}
    path = write_gguf(folder / "model.gguf", metadata, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return path


@functools.cache
def _gptq(n: int, k: int, gain: float) -> dict[str, Any]:
    """Symmetric 4-bit weights, normally distributed. Version 1 stores the zero point 8 as 7."""
    rng, spread = np.random.default_rng([n, k]), 2.5
    codes = np.clip(np.rint(rng.normal(8, spread, (1 << 16, 8))), 1, 15).astype(np.uint32)
    words = (codes << np.arange(0, 32, 4, dtype=np.uint32)).sum(1, dtype=np.uint32).view(np.int32)
    return {
        "qweight": rng.choice(words, (k // 8, n)),
        "qzeros": np.full((k // _GROUP, n // 8), 0x77777777, np.int32),
        "scales": (rng.uniform(0.8, 1.2, (k // _GROUP, n)) * gain / spread / k**0.5).astype(np.float16),
        "g_idx": np.arange(k, dtype=np.int32) // _GROUP,
    }


def write_gptq(folder: Path, config: Config) -> Path:
    """As such checkpoints usually are: groups of 128, no act-order, and a 16-bit embedding and head."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, vocabulary, hidden = np.random.default_rng(0), config["vocab_size"], config["hidden_size"]
    rows = np.lib.stride_tricks.sliding_window_view(rng.standard_normal(vocabulary + hidden - 1), hidden)
    ends = {"model.embed_tokens": rows, "lm_head": rows[:, ::-1], "model.norm": np.full(hidden, hidden**-0.5)}
    save_file(
        {f"{name}.weight": w.astype(np.float16, "C") for name, w in ends.items()}, folder / "ends.safetensors"
    )
    for i in range(config["num_hidden_layers"]):
        tensors = {f"{name}.weight": values.astype(np.float16) for _, name, values in _floats(config, i)}
        for name, (*experts, n, k), gain in matrices(config):
            owners = [f"mlp.experts.{e}" for e in range(*experts)] if experts else ["mlp"]
            for owner in ["self_attn"] if len(name) == 1 else owners:
                tensors |= {f"{owner}.{name}_proj.{part}": array for part, array in _gptq(n, k, gain).items()}
        save_file({f"model.layers.{i}.{name}": t for name, t in tensors.items()}, folder / f"{i}.safetensors")
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "desc_act": False, "sym": True}
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": gptq}))
    return folder
