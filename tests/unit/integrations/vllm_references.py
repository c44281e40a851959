"""Tiny models for vLLM, and transformers' models of the same dequantised weights."""

import json
import re

import gguf
import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

from benchmarks.gguf_writer import write_gguf
from benchmarks.vllm_models import LLAMA_3_8B, QWEN3_30B_A3B
from ptxgen import FORMATS
from ptxgen.llm import Tensor
from tests.unit.quantize.cases import GPTQ
from tests.unit.quantize.test_packing import words

SMALL = {"num_hidden_layers": 1, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"head_dim": 64, "vocab_size": 100, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = LLAMA_3_8B | SMALL | {"intermediate_size": 256}
MOE = QWEN3_30B_A3B | SMALL | {"moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 2}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
ACT_ORDER = GPTQ | {"desc_act": True, "sym": False}


def _blank(config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**config | {"initializer_range": 0.1})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def from_gguf(path):
    """The file's weights, as gguf decodes them, in the model of the config.json beside it."""
    config = json.loads(path.with_name("config.json").read_text())
    weights = {
        t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(path).tensors
    }
    weights.setdefault("output.weight", weights["token_embd.weight"])
    model, architecture = _blank(config), gguf.MODEL_ARCH[config["model_type"].replace("_", "").upper()]
    names, state = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]), {}
    for name in model.state_dict():
        if ".experts." in name:
            layer, parts = name.split(".")[2], name.split(".")[-1].removesuffix("_proj").split("_")
            w = torch.cat([weights.pop(f"blk.{layer}.ffn_{part}_exps.weight") for part in parts], 1)
        else:
            w = weights.pop(names.get_name(name, (".weight",)))
        if config["model_type"] == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            heads = w.split(model.config.head_dim)
            w = torch.cat([half for head in heads for half in (head[::2], head[1::2])])
        state[name] = w
    assert not weights
    model.load_state_dict(state)
    return model


def convert(path, config, table_format, format):
    """Write a GGUF file as llama.cpp's converter would, and give transformers' model of it."""
    model, tensors = _blank(config), {}
    architecture = config["model_type"].removesuffix("_text").replace("_", "")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])

    def add(name, w, format):
        stored = FORMATS[format].encode(w.numpy().copy())
        w.copy_(torch.tensor(FORMATS[format].decode(stored)))
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            stored = (
                stored.reshape(-1, 2, config["head_dim"] // 2, stored.shape[1])
                .swapaxes(1, 2)
                .reshape(stored.shape)
            )
        if architecture == "gemma3" and "norm" in name:
            stored = stored + 1
        tensors[name] = Tensor(format, w.shape, stored.view(np.uint8) if format == "bf16" else stored)

    for name, w in model.named_parameters():
        w = w.data.normal_() if name.endswith("bias") else w.data
        if ".experts." in name:
            layer, parts = name.split(".")[2], name.split(".")[-1].removesuffix("_proj").split("_")
            for part, rows in zip(parts, w.chunk(len(parts), 1), strict=True):
                add(f"blk.{layer}.ffn_{part}_exps.weight", rows, format)
        else:
            is_table, is_layer = "embed" in name or "lm_head" in name, name.endswith("_proj.weight")
            own = table_format if is_table else format if is_layer else "f32"
            add(names.get_name(name, (".weight", ".bias")), w, own)
    path.parent.mkdir()
    write_gguf(path, {"general.architecture": architecture}, tensors)
    path.with_name("config.json").write_text(json.dumps(config))
    return model


def _random_layer(n, k, seed, settings):
    """A GPTQ or AWQ layer's tensors, and the weights that they mean."""
    rng, bits, group = np.random.default_rng(seed), settings["bits"], settings["group_size"]
    q, zeros = rng.integers(0, 2**bits, (k, n)), rng.integers(0, 2**bits, (k // group, n))
    scales = (rng.uniform(0.08, 0.16, zeros.shape) / 2**bits).astype(np.float16)
    g_idx = ((rng.permutation(k) if settings.get("desc_act") else np.arange(k)) // group).astype(np.int32)
    if settings["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {"qweight": words(q, bits, order), "qzeros": words(zeros, bits, order)}
    else:
        tensors = {"qweight": words(q.T, bits).T, "qzeros": words(zeros, bits), "g_idx": g_idx}
    return tensors | {"scales": scales}, ((q - zeros[g_idx]) * scales[g_idx].astype(np.float32)).T


def write_checkpoint(folder, config, quantization):
    """Write the model with every projection quantised, and give transformers' model of it."""
    model, tensors = _blank(config), {}

    def quantise(name, w):
        rules = [rule for pattern, rule in quantization.get("dynamic", {}).items() if re.match(pattern, name)]
        own, values = _random_layer(*w.shape, len(tensors), quantization | (rules[0] if rules else {}))
        tensors.update({f"{name}.{part}": np.ascontiguousarray(array) for part, array in own.items()})
        w.copy_(torch.tensor(values))

    for name, w in model.state_dict().items():
        if ".experts." in name:
            experts, parts = name.rpartition(".")[0], name.split(".")[-1].removesuffix("_proj").split("_")
            for e, matrix in enumerate(w):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    quantise(f"{experts}.{e}.{part}_proj", rows)
        elif name.endswith("_proj.weight"):
            quantise(name.removesuffix(".weight"), w)
        else:
            tensors[name] = w.copy_((w.normal_() if name.endswith("bias") else w).half()).half().numpy()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return model


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]
