"""Our logits against those of `transformers`, on the same dequantised weights.

For a real model: `python -m tests.unit.llm.test_transformers MODEL.gguf TEXT_FILE [DEVICE]`.
"""

import sys
from pathlib import Path

import gguf
import pytest

from ptxgen import llm
from tests.unit.llm.models import decoded, dequantised, divergence, random_model, with_keys
from tests.unit.llm.test_decoder import MODELS, TOKENS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def their_logits(model, tokens, rope_scale=1, attn_factor=1):
    weights = {name: torch.tensor(array) for name, array in dequantised(model).items()}
    config = transformers.AutoConfig.for_model(
        model.architecture,
        vocab_size=model.vocabulary,
        hidden_size=model.hidden,
        intermediate_size=model.feed_forward,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.head_dim,
        rms_norm_eps=model.epsilon,
        rope_parameters={"rope_type": "linear", "factor": rope_scale, "rope_theta": model.theta},
        tie_word_embeddings=False,
    )
    theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    theirs.model.rotary_emb.attention_scaling = attn_factor
    theirs.model.rotary_emb.inv_freq /= weights.pop("rope_freqs.weight", 1)
    weights.setdefault("output.weight", weights["token_embd.weight"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[model.architecture.upper()], model.layers)
    state = {}
    for name in theirs.state_dict():
        w = weights.pop(names.get_name(name, (".weight", ".bias")))
        if model.architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            w = w.reshape(-1, model.head_dim // 2, 2, model.hidden).transpose(1, 2).reshape(w.shape)
        state[name] = w
    assert not weights
    theirs.load_state_dict(state)
    with torch.no_grad():
        return theirs(torch.tensor([tokens])).logits[0].numpy()


def divergences(model, tokens, device, *scaling):
    """Of every position by decoding alone, and of the last quarter after a prefill of the rest."""
    decoder, expected = (
        llm.Decoder(model, len(tokens), device, 64, "f32"),
        their_logits(model, tokens, *scaling),
    )
    return [divergence(expected[n:], decoded(decoder, tokens, n)) for n in (0, len(tokens) * 3 // 4)]


@pytest.mark.parametrize("architecture", MODELS)
def test_logits(architecture):
    assert max(divergences(random_model(architecture, **MODELS[architecture]), TOKENS, "auto")) < 1e-4


def test_logits_with_linear_rope_scaling():
    model = with_keys(random_model(), {"rope.scaling.factor": 4.0, "rope.scaling.attn_factor": 1.5})
    assert max(divergences(model, TOKENS[:40], "auto", 4.0, 1.5)) < 1e-4


if __name__ == "__main__":
    path, text, device = (*sys.argv[1:], "auto")[:3]
    real = llm.load(path)
    ids = llm.Tokenizer(real.metadata).encode(Path(text).read_text())[:200]
    alone, after = divergences(real, ids, device)
    print(f"Mean KL divergence over {len(ids)} positions: {alone:.1e} decoding, {after:.1e} after a prefill.")
