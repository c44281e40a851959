"""Random GGUF models with real ones' shapes and formats. Matrices of one shape share their memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gguf_writer import finer_format, random_matrix
from benchmarks.sweep.cases import MODELS, ModelShapes
from ptxgen import llm

_BRANCH_GAIN = 0.2
"""Layers add little to the embedding, so that tokens stay apart and choose different experts."""
_DELTA = {"ssm.conv_kernel": 4, "ssm.inner_size": 4096, "ssm.state_size": 128, "ssm.time_step_rank": 32}
_DELTA |= {"ssm.group_count": 16, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
_MLA = {"attention.kv_lora_rank": 512, "attention.q_lora_rank": 768, "attention.value_length": 512}
_MLA |= {"attention.key_length_mla": 256, "attention.value_length_mla": 256, "rope.dimension_count": 64}
_MLA |= {"leading_dense_block_count": 1, "feed_forward_length": 10240, "expert_shared_count": 1}
_MLA |= {"expert_gating_func": 2, "expert_weights_norm": True}


class ShapedModel(NamedTuple):
    shapes: str
    architecture: str
    layers: int
    format: str = "q4_k"
    """Q4_K stands for the mix Q4_K_M."""
    keys: dict[str, Any] = {}  # noqa: RUF012 - nothing changes it
    is_tied: bool = False


SHAPED = {
    "Llama-3-8B": ShapedModel("Llama-3-8B", "llama", 32),
    "Llama-3-8B-bf16": ShapedModel("Llama-3-8B", "llama", 32, "bf16"),
    "Qwen3-4B": ShapedModel("Qwen3-4B", "qwen3", 36, is_tied=True),
    "Qwen3-32B": ShapedModel("Qwen3-32B", "qwen3", 64),
    "Gemma-3-12B": ShapedModel("Gemma-3-12B", "gemma3", 48, "q4_k", {"attention.sliding_window": 1024}, True),
    "Qwen3-30B-A3B": ShapedModel("Qwen3-30B-A3B", "qwen3moe", 48),
    "gpt-oss-20b": ShapedModel("gpt-oss-20b", "gpt-oss", 24, "q8_0", {"attention.sliding_window": 128}),
    "Qwen3.5-35B-A3B": ShapedModel("Qwen3.5-35B-A3B", "qwen35moe", 40, keys=_DELTA),
    "GLM-4.7-Flash": ShapedModel("GLM-4.7-Flash", "deepseek2", 47, keys=_MLA),
}

_Entries = Iterator[tuple[str, llm.Tensor]]


def shaped_model(name: str, layers: int = 0) -> llm.Model:
    """With `layers`, it has only so many."""
    model = SHAPED[name]
    m, layers = next(each for each in MODELS if each.name == model.shapes), layers or model.layers
    keys = {"block_count": layers, "context_length": 8192, "embedding_length": m.hidden}
    keys |= {"feed_forward_length": m.ffn, "vocab_size": m.vocabulary, "rope.freq_base": 500000.0}
    keys |= {"attention.head_count": m.heads, "attention.head_count_kv": m.kv_heads or 1}
    keys |= {"attention.key_length": m.head_size, "attention.value_length": m.head_size}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-5, **model.keys}
    if m.experts:
        keys |= {"expert_count": m.experts, "expert_used_count": m.top_k, "expert_feed_forward_length": m.ffn}
    head, table = "q6_k" if model.format == "q4_k" else model.format, (m.vocabulary, m.hidden)
    tensors = {"output_norm.weight": _floats(m.hidden, mean=m.hidden**-0.5 if model.is_tied else 1)}
    tensors["token_embd.weight"] = random_matrix(
        head if model.is_tied else model.format, *table, gain=m.hidden**0.5
    )
    tensors |= {} if model.is_tied else {"output.weight": random_matrix(head, *table)}
    for i in range(layers):
        finer = finer_format(i, layers) if model.format == "q4_k" else model.format
        entries = [*_norms(model, m), *_attention(model, m, i, finer), *_feed_forward(model, m, i, finer)]
        tensors |= {f"blk.{i}.{key}": tensor for key, tensor in entries}
    metadata = {f"{model.architecture}.{key}": value for key, value in keys.items()}
    return llm.Model(
        metadata | {"general.architecture": model.architecture, "tokenizer.ggml.model": "none"}, tensors
    )


def _floats(*shape: int, mean: float = 1.0, spread: float = 0.0, seed: int = 0) -> llm.Tensor:
    return llm.Tensor(
        "f32", shape, np.random.default_rng(seed).normal(mean, spread, shape).astype(np.float32)
    )


def _norms(model: ShapedModel, m: ModelShapes) -> _Entries:
    names = {
        "gemma3": "ffn post_attention post_ffw",
        "gpt-oss": "post_attention",
        "qwen35moe": "post_attention",
    }
    for name in ("attn", *names.get(model.architecture, "ffn").split()):
        yield f"{name}_norm.weight", _floats(m.hidden)


def _attention(model: ShapedModel, m: ModelShapes, layer: int, finer: str) -> _Entries:
    kind, base, width = model.architecture, model.format, m.heads * m.head_size
    floats: dict[str, tuple[int, ...]] = {}
    if kind == "qwen35moe" and (layer + 1) % 4:
        matrices = {"attn_qkv": (finer, 8192, m.hidden), "attn_gate": (base, 4096, m.hidden)}
        matrices |= dict.fromkeys(("ssm_beta", "ssm_alpha"), (base, 32, m.hidden))
        out, width = "ssm_out", 4096
        floats = {"ssm_conv1d.weight": (8192, 4), "ssm_dt.bias": (32,), "ssm_norm.weight": (128,)}
        yield "ssm_a", _floats(32, mean=-0.1)
    elif kind == "deepseek2":
        matrices = {"attn_q_a": (base, 768, m.hidden), "attn_q_b": (base, m.heads * 256, 768)}
        matrices |= {"attn_kv_a_mqa": (base, 576, m.hidden), "attn_k_b": ("q5_0", m.heads, 512, 192)}
        matrices["attn_v_b"], out, width = (base, m.heads, 256, 512), "attn_output", m.heads * 256
        floats = {"attn_q_a_norm.weight": (768,), "attn_kv_a_norm.weight": (512,)}
    else:
        kv, out = m.kv_heads * m.head_size, "attn_output"
        matrices = {"attn_q": (base, width * (2 if kind == "qwen35moe" else 1), m.hidden)}
        matrices |= {"attn_k": (base, kv, m.hidden), "attn_v": (finer, kv, m.hidden)}
        if kind == "gpt-oss":
            floats = {f"{name}.bias": shape[1:2] for name, shape in matrices.items()}
            floats["attn_sinks.weight"] = (m.heads,)
            yield "attn_output.bias", _floats(m.hidden, mean=0)
        elif kind != "llama":
            floats = {f"attn_{name}_norm.weight": (m.head_size,) for name in "qk"}
    yield from ((f"{name}.weight", random_matrix(*spec)) for name, spec in matrices.items())
    yield from ((name, _floats(*shape)) for name, shape in floats.items())
    yield f"{out}.weight", random_matrix(base, m.hidden, width, gain=_BRANCH_GAIN)


def _feed_forward(model: ShapedModel, m: ModelShapes, layer: int, finer: str) -> _Entries:
    kind = model.architecture
    if not m.experts or layer < model.keys.get("leading_dense_block_count", 0):
        yield from _mlp("", model.format, finer, model.keys.get("feed_forward_length", m.ffn), m.hidden)
        return
    yield "ffn_gate_inp.weight", _floats(m.experts, m.hidden, mean=0, spread=m.hidden**-0.5, seed=layer)
    formats = ("mxfp4", "mxfp4") if kind == "gpt-oss" else (model.format, finer)
    yield from _mlp("_exps", *formats, m.ffn, m.hidden, m.experts)
    if kind == "gpt-oss":
        yield "ffn_gate_inp.bias", _floats(m.experts, mean=0)
        yield from (
            (f"ffn_{name}_exps.bias", _floats(m.experts, m.ffn, mean=0)) for name in ("gate", "up", "down")
        )
    if kind in ("qwen35moe", "deepseek2"):
        yield from _mlp("_shexp", *formats, m.ffn, m.hidden)
        name, size = (
            ("exp_probs_b.bias", m.experts)
            if kind == "deepseek2"
            else ("ffn_gate_inp_shexp.weight", m.hidden)
        )
        yield name, _floats(size, mean=0)


def _mlp(kind: str, format: str, down_format: str, width: int, hidden: int, *experts: int) -> _Entries:
    yield f"ffn_gate{kind}.weight", random_matrix(format, *experts, width, hidden)
    yield f"ffn_up{kind}.weight", random_matrix(format, *experts, width, hidden)
    yield f"ffn_down{kind}.weight", random_matrix(down_format, *experts, hidden, width, gain=_BRANCH_GAIN)
