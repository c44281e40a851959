"""A model's sizes and tensors, checked against each other."""

from collections.abc import Iterator
from pathlib import Path

from ptxgen import FORMATS, UsageError
from ptxgen.llm.gguf_file import Metadata, Tensor, read_gguf
from ptxgen.llm.metadata import Hyperparameters, refuse_unsupported
from ptxgen.llm.special_tokens import stop_tokens

__all__ = ["Model", "Tensor", "load"]

# llama.cpp's converter permutes a llama's Q and K weights so that RoPE rotates adjacent elements
# (interleaved, or GPT-J style). Qwen keeps NeoX style, which pairs element i with i + head_dim / 2.
_ROPE_PAIRS = {"llama": "plain", "qwen2": "neox", "qwen3": "neox"}


def load(path: str | Path) -> "Model":
    """Open a GGUF file. Its weights are memory-mapped, so they are read only when they are used."""
    model = Model(*read_gguf(path))
    model.path = Path(path).absolute()
    return model


class Model:
    """A model's hyperparameters and weights, from metadata and tensors that have GGUF's names."""

    def __init__(self, metadata: dict[str, object], tensors: dict[str, Tensor]) -> None:
        self.metadata, self.tensors = Metadata(metadata), dict(tensors)
        self.path: Path | None = None
        """The file that it was loaded from, if any."""
        self.architecture: str = self.metadata.read("general.architecture", str)
        if self.architecture not in _ROPE_PAIRS:
            raise UsageError(
                f"the architecture {self.architecture!r:.40} is not supported. Use a model of: "
                f"{', '.join(_ROPE_PAIRS)}."
            )
        self.rope = _ROPE_PAIRS[self.architecture]
        refuse_unsupported(self.metadata)
        keys = Hyperparameters(self.metadata, self.architecture)
        self.layers = keys.size("block_count")
        self.context = keys.size("context_length")
        self.hidden = keys.size("embedding_length")
        self.feed_forward = keys.size("feed_forward_length")
        self.heads = keys.size("attention.head_count")
        self.kv_heads = keys.size("attention.head_count_kv", self.heads)
        """Fewer than `heads` with GQA (grouped-query attention)."""
        self.head_dim = keys.size("attention.key_length", self.hidden // self.heads)
        self.epsilon = keys.real("attention.layer_norm_rms_epsilon")
        self.theta = keys.real("rope.freq_base", 10000.0, positive=True)
        self.rope_scale = _linear_rope_scale(keys)
        """RoPE divides positions by this."""
        self.rope_attn_factor = keys.real("rope.scaling.attn_factor", 1.0, positive=True)
        """RoPE multiplies queries and keys by this."""
        keys.one_of("expert_count", 0)
        keys.one_of("nextn_predict_layers", 0)
        keys.one_of("classifier_free_guidance", False)
        keys.one_of("attention.causal", True)
        keys.one_of("attention.value_length", self.head_dim)
        keys.one_of("rope.dimension_count", self.head_dim)
        self.vocabulary = self._tensor("token_embd.weight").shape[0]
        self._check_tensors()
        keys.warn_of_unread()

    @property
    def nbytes(self) -> int:
        return sum(tensor.data.nbytes for tensor in self.tensors.values())

    @property
    def stop(self) -> set[int]:
        """`Tokenizer.stop`, also for a tokenizer that is not supported. Without a vocabulary it is empty."""
        return stop_tokens(self.metadata)

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise UsageError(f"the model has no {name}. Convert it again.")
        return self.tensors[name]

    def _check_tensors(self) -> None:
        # Unsupported tensors are reported first: a fused attn_qkv, say, explains a missing attn_q.
        if unused := self.tensors.keys() - (shapes := dict(self._shapes())).keys():
            raise UsageError(f"the model has a tensor {min(unused)!r:.80}, which is not supported.")
        for name, shape in shapes.items():
            tensor = self._tensor(name)
            if tensor.shape != shape:
                raise UsageError(f"{name} has shape {tensor.shape}, but the model's sizes need {shape}.")
            if len(shape) == 1 and tensor.format != "f32":
                self.tensors[name] = Tensor("f32", shape, FORMATS[tensor.format].decode(tensor.data))

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        hidden, q, kv = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        yield "token_embd.weight", (self.vocabulary, hidden)
        yield "output_norm.weight", (hidden,)
        if "output.weight" in self.tensors:
            yield "output.weight", (self.vocabulary, hidden)
        if "rope_freqs.weight" in self.tensors:
            yield "rope_freqs.weight", (self.head_dim // 2,)
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm.weight": (hidden,),
            "attn_q.weight": (q, hidden),
            "attn_k.weight": (kv, hidden),
            "attn_v.weight": (kv, hidden),
            "attn_output.weight": (hidden, q),
            "ffn_norm.weight": (hidden,),
            "ffn_gate.weight": (self.feed_forward, hidden),
            "ffn_up.weight": (self.feed_forward, hidden),
            "ffn_down.weight": (hidden, self.feed_forward),
        }
        if "blk.0.attn_q.bias" in self.tensors:
            layer |= {"attn_q.bias": (q,), "attn_k.bias": (kv,), "attn_v.bias": (kv,)}
        if self.architecture == "qwen3" or "blk.0.attn_q_norm.weight" in self.tensors:
            layer |= {"attn_q_norm.weight": (self.head_dim,), "attn_k_norm.weight": (self.head_dim,)}
        # No model has more layers than tensors. The bound makes a corrupt block_count fail quickly.
        for index in range(min(self.layers, len(self.tensors))):
            yield from ((f"blk.{index}.{name}", shape) for name, shape in layer.items())


def _linear_rope_scale(keys: Hyperparameters) -> float:
    """As in llama.cpp: the new key overrides the old, 0 means 1, and the type "none" turns both off."""
    scale = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 1.0)) or 1.0
    return scale if keys.one_of("rope.scaling.type", "linear", "none") == "linear" else 1.0
