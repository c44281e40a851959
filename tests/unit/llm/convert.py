"""Make tests/data/models: `python -m tests.unit.llm.convert LLAMA_CPP_DIR [NAME ...]`.

Each is a small random model of transformers', through llama.cpp's own converter, beside the logits that
transformers gives. A matrix holds three values, which Q8_0, f16 and bf16 all store exactly.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[2] / "data" / "models"
VOCABULARY = 64
TOKENS = np.random.default_rng(1).integers(0, VOCABULARY, 200).tolist()

_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
    "pad_token_id": None, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {
    "head_dim": 32, "full_attention_interval": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1], "mrope_interleaved": True,
    },
}  # fmt: skip
_LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32, "v_head_dim": 16, "moe_intermediate_size": 32, "num_experts_per_tok": 2,
    "first_k_dense_replace": 1, "num_hidden_layers": 3, "num_nextn_predict_layers": 0,
}  # fmt: skip
CONFIGS = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": _YARN}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "head_dim": 16}),
    "qwen3moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True, "head_dim": 32, "rope_parameters": _YARN}),
    "gpt-oss": ("gpt_oss", {
        "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 24,
        "rope_parameters": _YARN | {"truncate": False},
    }),
    "gemma3": ("gemma3_text", {
        "num_hidden_layers": 6, "hidden_size": 32, "head_dim": 16, "query_pre_attn_scalar": 16,
        "sliding_window": 24, "final_logit_softcapping": 8.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    }),
    "phi3": ("phi3", {
        "sliding_window": 24, "original_max_position_embeddings": 64, "partial_rotary_factor": 0.75,
        "rope_parameters": {
            "rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75,
            "short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0],
        },
    }),
    "qwen35": ("qwen3_5_text", _HYBRID | {"num_hidden_layers": 3}),
    "qwen35moe": ("qwen3_5_moe_text", _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32}),
    "deepseek-v3": ("deepseek_v3", _LATENT | {
        "n_routed_experts": 8, "n_group": 4, "topk_group": 2,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    }),
    "glm-4.7-flash": ("glm4_moe_lite", _LATENT | {"n_routed_experts": 4, "v_head_dim": 32}),
}  # fmt: skip


def their_model(name):
    import torch
    import transformers

    kind, options = CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **_SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    torch.manual_seed(0)
    for key, values in model.state_dict().items():
        if values.ndim == 1 or "bias" in key:
            # Gemma's and Qwen3.5's norms multiply by one more than their weights.
            is_gain = "norm" in key and (not kind.startswith(("gemma", "qwen3_5")) or "linear_attn" in key)
            values.copy_(torch.randint_like(values, -32, 33) / 64 + is_gain - 2 * ("A_log" in key))
        else:
            values.copy_(torch.randint_like(values, -1, 2) * 127 / (256 if "conv1d" in key else 1024))
    return model


def their_logits(model):
    import torch

    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def convert(llama_cpp, model, path):
    """The tokenizer is left out. Gemma's converter only counts its tokens."""
    sys.path[:0] = [str(llama_cpp), str(Path(llama_cpp, "gguf-py"))]
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        vocabulary = {"model": {"vocab": {str(id): id for id in range(VOCABULARY)}}, "added_tokens": []}
        Path(folder, "tokenizer.json").write_text(json.dumps(vocabulary))
        converter = conversion.get_model_class(type(model).__name__)
        converter.set_vocab = converter._set_vocab_none
        converter.no_mtp = True
        converter(Path(folder), gguf.LlamaFileType.MOSTLY_Q8_0, path, model_name=path.stem).write()


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for each in sys.argv[2:] or CONFIGS:
        theirs = their_model(each)
        convert(sys.argv[1], theirs, FOLDER / f"{each}.gguf")
        np.save(FOLDER / f"{each}.npy", their_logits(theirs).astype(np.float16))
