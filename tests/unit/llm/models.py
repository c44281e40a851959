"""Small random models, and a forward pass that shares nothing with the decoder but the `Model`."""

import gguf
import numpy as np

from ptxgen import FORMATS
from ptxgen.llm import Model, Tensor

MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"


def byte_vocabulary():
    """Token i is byte i; then two merges and two control tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    tokens = [chr(byte if byte in printable else next(others)) for byte in range(256)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": [*tokens, "hi", "12", "<|im_start|>", "<|im_end|>"],
        "tokenizer.ggml.token_type": [1] * 258 + [3, 3],
        "tokenizer.ggml.merges": ["h i", "1 2"],
        "tokenizer.ggml.bos_token_id": 258,
        "tokenizer.ggml.eos_token_id": 259,
        "tokenizer.chat_template": TEMPLATE,
    }


def sentencepiece_vocabulary(pieces):
    """Llama 2's layout: three special tokens, a token for each byte, and then `pieces` with their scores."""
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *pieces],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "tokenizer.ggml.scores": [0.0] * 259 + list(pieces.values()),
    }


def random_model(architecture="llama", layers=2, hidden=64, context=256, formats=("q8_0",), **chosen):
    """Each architecture with its own features. Matrices take `formats` in turn, but for those in `chosen`."""
    rng, tensors = np.random.default_rng(0), {}
    heads, kv_heads, feed_forward, vocabulary = 4, 2, 2 * hidden, 260
    head_dim = hidden // heads * (2 if architecture == "qwen3" else 1)
    q, kv = heads * head_dim, kv_heads * head_dim

    def vector(name, length, low=0.5, high=1.5):
        tensors[name] = Tensor("f32", (length,), rng.uniform(low, high, length).astype(np.float32))

    def matrix(name, n, k, gain=1.0):
        format = chosen.get(name.split(".")[-1], formats[len(tensors) % len(formats)])
        weights = rng.standard_normal((n, k), np.float32) * np.float32(gain / np.sqrt(k))
        tensors[f"{name}.weight"] = Tensor(format, (n, k), FORMATS[format].encode(weights))

    matrix("token_embd", vocabulary, hidden, gain=3.0)
    vector("output_norm.weight", hidden)
    if architecture != "qwen3":
        matrix("output", vocabulary, hidden, gain=3.0)
    if architecture == "llama":
        vector("rope_freqs.weight", head_dim // 2, 1, 8)
    shapes = [(q, hidden), (kv, hidden), (kv, hidden), (hidden, q)]
    shapes += [(feed_forward, hidden), (feed_forward, hidden), (hidden, feed_forward)]
    for i in range(layers):
        for name, shape in zip(MATRICES, shapes, strict=True):
            matrix(f"blk.{i}.{name}", *shape)
        for name in ("attn_norm", "ffn_norm"):
            vector(f"blk.{i}.{name}.weight", hidden)
        for name, length in {"q": q, "k": kv, "v": kv}.items():
            if architecture == "qwen2":
                vector(f"blk.{i}.attn_{name}.bias", length, -1, 1)
            if architecture == "qwen3" and name != "v":
                vector(f"blk.{i}.attn_{name}_norm.weight", head_dim)
    sizes = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": hidden,
        "feed_forward_length": feed_forward,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500.0,
    }
    metadata = {f"{architecture}.{key}": value for key, value in sizes.items()}
    return Model({"general.architecture": architecture, **metadata, **byte_vocabulary()}, tensors)


def dequantised(model):
    return {
        name: gguf.dequantize(tensor.data.view(np.uint8), gguf.GGMLQuantizationType[tensor.format.upper()])
        for name, tensor in model.tensors.items()
    }


def with_keys(model, keys):
    """The model with more metadata under its architecture's prefix."""
    keys = {f"{model.architecture}.{key}": value for key, value in keys.items()}
    return Model(model.metadata | keys, model.tensors)


def forward(model, tokens, rope_scale=1, attn_factor=1):
    """The logits after each token."""
    w, count, half = dequantised(model), len(tokens), model.head_dim // 2
    frequencies = model.theta ** (-np.arange(half) / half) / w.get("rope_freqs.weight", 1)
    rotations = attn_factor * np.exp(1j * np.arange(count)[:, None] / rope_scale * frequencies)
    real, imaginary = (
        (np.s_[::2], np.s_[1::2]) if model.architecture == "llama" else (np.s_[:half], np.s_[half:])
    )

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + model.epsilon) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def heads(x, name):
        y = linear(x, name).reshape(count, -1, model.head_dim).swapaxes(0, 1)
        y = norm(y, f"{name}_norm") if f"{name}_norm.weight" in w else y
        return y.repeat(model.heads // len(y), axis=0)

    x = w["token_embd.weight"][tokens].astype(np.float64)
    for layer in (f"blk.{i}" for i in range(model.layers)):
        q, k, v = (heads(norm(x, f"{layer}.attn_norm"), f"{layer}.attn_{name}") for name in "qkv")
        q, k = ((y[..., real] + 1j * y[..., imaginary]) * rotations for y in (q, k))
        scores = (q @ k.conj().swapaxes(1, 2)).real / np.sqrt(model.head_dim)
        weights = np.exp(log_softmax(np.where(np.tri(count), scores, -np.inf)))
        x = x + linear((weights @ v).swapaxes(0, 1).reshape(count, -1), f"{layer}.attn_output")
        gate, up = (linear(norm(x, f"{layer}.ffn_norm"), f"{layer}.ffn_{name}") for name in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.ffn_down")
    return linear(norm(x, "output_norm"), "output" if "output.weight" in w else "token_embd")


def log_softmax(x):
    x = np.asarray(x, np.float64)
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def divergence(expected, got):
    """The mean KL divergence of rows of logits."""
    p, q = log_softmax(expected), log_softmax(got)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def decoded(decoder, tokens, prefilled=0):
    """The decoder's logits after each token past the first `prefilled`."""
    decoder.position = 0
    decoder.prefill(tokens[:prefilled])
    return np.array([decoder.step(token) for token in tokens[prefilled:]])
