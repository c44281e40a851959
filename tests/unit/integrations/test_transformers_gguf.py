"""GGUF files, laid out as llama.cpp's converter does it, with the `gguf` package's names and rounding."""

import numpy as np
import pytest

from ptxgen import UsageError
from ptxgen.llm import Tensor
from tests.unit.integrations import transformers_models
from tests.unit.integrations.transformers_models import (
    DEVICE_MAPS,
    ONE_LAYER,
    ROUNDED,
    SHORT,
    assert_close,
    assert_generates_alike,
    batch,
    decoded,
    kinds,
    ours,
    plain,
    torch,
    transformers,
)

gguf = pytest.importorskip("gguf")

from benchmarks.gguf_writer import write_gguf  # noqa: E402
from tests.unit.llm import models  # noqa: E402

where = transformers_models.where
pytestmark = pytest.mark.filterwarnings("error:some modules of type", "error:the model has unknown")

SIZES = ONE_LAYER | {"initializer_range": 0.15, "max_position_embeddings": 16384}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
ARCHITECTURES = {
    "llama": ("llama", {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True, "intermediate_size": 96}),
    "gemma3": ("gemma3_text", {"rope_parameters": GEMMA_ROPE, "query_pre_attn_scalar": 16}),
    "gpt-oss": ("gpt_oss", {"rope_parameters": YARN | {"truncate": False}}),
}
FORMATS = {
    "attn_q": "q4_0",
    "attn_k": "q5_0",
    "attn_v": "bf16",
    "ffn_gate_exps": "mxfp4",
    "ffn_gate_inp": "f32",
}


def metadata_of(config, architecture):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings", 0)
    if getattr(config, "sliding_window", None):
        keys["attention.sliding_window"] = config.sliding_window
    if hasattr(config, "num_local_experts"):
        keys |= {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
        keys["expert_feed_forward_length"] = getattr(
            config, "moe_intermediate_size", config.intermediate_size
        )
    return {"general.architecture": architecture} | {
        f"{architecture}.{key}": value for key, value in keys.items()
    }


def views_of(model, architecture):
    """The model's parameters by the file's names and in its shapes, as views."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, views = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers), {}
    for key, values in model.named_parameters():
        experts, _, own = key.rpartition(".")
        if not experts.endswith("experts"):
            name = names.get_name(key, (".weight", ".bias"))
            views[name if name.endswith((".weight", ".bias")) else f"{name}.weight"] = values.data
            continue
        suffix = "bias" if own.endswith("bias") else "weight"
        values = values.data.mT if architecture == "gpt-oss" and suffix == "weight" else values.data
        pair = (values[:, ::2], values[:, 1::2]) if architecture == "gpt-oss" else values.chunk(2, 1)
        for role, part in (
            {"down": values}.items() if "down" in own else zip(("gate", "up"), pair, strict=True)
        ):
            views[f"blk.{key.split('.')[2]}.ffn_{role}_exps.{suffix}"] = part
    return views


def converted(path, architecture, edit=lambda metadata, tensors: None, formats=FORMATS, **options):
    """The file, and a model of transformers' with the weights that it holds."""
    name, settings = ARCHITECTURES[architecture]
    model, tensors = plain(name, **SIZES | settings | options), {}
    for key, values in views_of(model, architecture).items():
        stem, _, suffix = key.rpartition(".")
        format = formats.get(stem.split(".")[-1], "q8_0") if values.ndim > 1 and suffix == "weight" else "f32"
        kind = gguf.GGMLQuantizationType[format.upper()]
        rows = gguf.quantize(values.contiguous().numpy().copy(), kind)
        values.copy_(torch.tensor(gguf.dequantize(rows, kind)))
        if architecture == "llama" and stem.endswith(("attn_q", "attn_k")):
            half = model.config.head_dim // 2
            rows = rows[
                [
                    head + i + j * half
                    for head in range(0, len(rows), 2 * half)
                    for i in range(half)
                    for j in (0, 1)
                ]
            ]
        rows = rows + 1 if architecture == "gemma3" and stem.endswith("norm") else rows
        tensors[key] = Tensor(format, tuple(values.shape), rows)
    if (rope := model.config.rope_parameters).get("rope_type") == "llama3":
        factors = (rope["rope_theta"] ** -(torch.arange(8) / 8) / model.model.rotary_emb.inv_freq).numpy()
        tensors["rope_freqs.weight"] = Tensor("f32", (8,), factors)
    edit(metadata := metadata_of(model.config, architecture), tensors)
    return write_gguf(path / "model.gguf", metadata, tensors), model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_file_stays_packed(architecture, where, tmp_path):
    file, reference = converted(tmp_path, architecture)
    model = ours.from_pretrained(file, device_map=DEVICE_MAPS[where])
    assert model.model.layers[0].self_attn.k_proj.format == "q5_0" and "QuantizedEmbedding" in kinds(model)
    assert (model.lm_head is model.model.embed_tokens.table) == reference.config.tie_word_embeddings
    torch.testing.assert_close(decoded(model, reference).state_dict(), reference.state_dict())
    assert model.config.rope_parameters.get("rope_type") == reference.config.rope_parameters.get("rope_type")
    frequencies = (dict(each.model.rotary_emb.named_buffers()) for each in (model, reference.to(where)))
    torch.testing.assert_close(*frequencies, rtol=1e-5, atol=0)
    assert_generates_alike(model, reference, ROUNDED, SHORT, 2 if where == "cuda" else 1)

    model.tie_weights()
    model.save_pretrained(tmp_path / "ours")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").to(where)
    assert repr(loaded) == repr(model) and len([*loaded.buffers()]) == len([*model.buffers()])
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_transformers_own_reader_finds_the_same_weights(tmp_path):
    pytest.importorskip("accelerate")

    def add_keys(metadata, tensors):
        metadata |= {"llama.vocab_size": 50, "llama.rope.dimension_count": 16}

    file, _ = converted(
        tmp_path, "llama", add_keys, rope_parameters={"rope_type": "default", "rope_theta": 500.0}
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=file.name, use_kernels=False
    )
    assert "QuantizedLinear" not in kinds(theirs)
    model = ours.from_pretrained(tmp_path, gguf_file=file.name, use_kernels=False)
    torch.testing.assert_close(decoded(model, theirs).state_dict(), theirs.state_dict())
    assert "QuantizedLinear" in kinds(ours.accelerate(theirs, "q8_0"))


def test_any_rope_factors_and_a_linear_scale(where, tmp_path):
    """The reference is the numpy model that the decoder's tests use."""
    stored, tokens = models.with_keys(models.random_model(layers=1), {"rope.scale_linear": 4.0}), [5, 6, 7, 8]
    model = ours.from_pretrained(
        write_gguf(tmp_path / "m.gguf", stored.metadata, stored.tensors), device_map=DEVICE_MAPS[where]
    )
    got = model(torch.tensor([tokens], device=where)).logits[0].cpu()
    assert_close(got, torch.tensor(models.forward(stored, tokens, rope_scale=4)), 3e-3)


def test_a_dtype_and_a_compiled_embedding(where, tmp_path):
    file, reference = converted(tmp_path, "gemma3")
    model, ids = ours.from_pretrained(file, dtype=torch.bfloat16).to(where), batch(SHORT, where)["input_ids"]
    got = torch.compile(model.model.embed_tokens, backend="aot_eager", fullgraph=True)(ids)
    assert got.dtype == model.dtype == torch.bfloat16
    assert_close(got, reference.to(where).model.embed_tokens(ids), 1e-2)
    assert model.to(torch.float16).model.embed_tokens(ids).dtype == torch.float16


def test_a_packed_router_is_decoded(where, tmp_path):
    file, reference = converted(tmp_path, "gpt-oss", formats={"ffn_up_exps": "f16"})
    with pytest.warns(UserWarning, match="GptOssTopKRouter cannot use packed weights"):
        model = ours.from_pretrained(file, device_map=DEVICE_MAPS[where])
    got, expected = (each.model.layers[0].mlp.router.state_dict() for each in (model, reference.to(where)))
    torch.testing.assert_close(got, expected)


def keys(**changes):
    return lambda metadata, _: metadata.update(
        {key.replace("__", "."): each for key, each in changes.items()}
    )


def vector(name, length=8):
    return lambda _, tensors: tensors.update({name: Tensor("f32", (length,), np.full(length, 2, np.float32))})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (keys(general__architecture="mamba"), "but not of 'mamba'"),
        (keys(split__count=2), "one part of a model"),
        (keys(llama__attention__causal=False), "llama.attention.causal is False"),
        (keys(llama__rope__scaling__attn_factor=1.5), "attn_factor is 1.5"),
        (keys(llama__rope__dimension_count=8), "dimension_count is 8"),
        (keys(llama__block_count="1"), "no proper llama.block_count"),
        (keys(llama__attention__head_count_kv=[2]), "no proper llama.attention.head_count_kv"),
        (keys(llama__feed_forward_length=64), "but the model's config asks for"),
        (vector("rope_freqs.weight", 4), "must be 8 positive numbers"),
        (vector("blk.0.attn_sub_norm.weight"), "has no meaning that ptxgen knows"),
        (vector("blk.0.attn_q_norm.weight"), "has an unexpected .*q_norm"),
        (lambda _, tensors: tensors.pop("blk.0.ffn_up.weight"), "lacks .*up_proj"),
    ],
)
def test_what_would_change_the_results_is_refused(edit, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        ours.from_pretrained(converted(tmp_path, "llama", edit)[0], use_kernels=False)


def test_unknown_metadata_and_damaged_files(tmp_path):
    file, _ = converted(tmp_path, "qwen3", keys(qwen3__logit_scale=2.0))
    with pytest.warns(UserWarning, match="qwen3.logit_scale"):
        ours.from_pretrained(file, use_kernels=False)
    whole = file.read_bytes()
    for index, damaged in enumerate((b"", whole[:100], whole[:-100], b"version https" + whole)):
        (path := tmp_path / f"{index}.GGUF").write_bytes(damaged)
        with pytest.raises(UsageError, match=r"truncated or damaged|not a GGUF file"):
            ours.from_pretrained(path)
    with pytest.raises(UsageError, match="cannot read"):
        ours.from_pretrained(tmp_path / "absent.gguf")
