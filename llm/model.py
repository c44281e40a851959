"""A model's sizes and tensors, checked against each other."""

from collections.abc import Iterator
from pathlib import Path

from ptxgen import FORMATS, UsageError
from ptxgen.llm.gguf_file import Metadata, Tensor, read_gguf

__all__ = ["Model", "Tensor", "load"]

# The converter permutes a llama's Q and K so that the halves of each of RoPE's pairs are neighbours.
_ROPE_PAIRS = {"llama": "plain", "qwen2": "neox", "qwen3": "neox"}


def load(path: str | Path) -> "Model":
    """The weights are mapped, not read."""
    return Model(*read_gguf(path))


class Model:
    """Made from metadata and tensors with GGUF's names."""

    def __init__(self, metadata: dict[str, object], tensors: dict[str, Tensor]) -> None:
        self.metadata, self.tensors = Metadata(metadata), dict(tensors)
        self.architecture: str = self.metadata.read("general.architecture", str)
        if self.architecture not in _ROPE_PAIRS:
            raise UsageError(
                f"the architecture {self.architecture!r:.40} is not supported. Use a model of: "
                f"{', '.join(_ROPE_PAIRS)}."
            )
        self.rope = _ROPE_PAIRS[self.architecture]
        self.layers = self._size("block_count")
        self.context = self._size("context_length")
        self.hidden = self._size("embedding_length")
        self.feed_forward = self._size("feed_forward_length")
        self.heads = self._size("attention.head_count")
        self.kv_heads = self._size("attention.head_count_kv", self.heads)
        self.head_dim = self._size("attention.key_length", self.hidden // self.heads)
        self.epsilon = self._real("attention.layer_norm_rms_epsilon")
        self.theta = self._real("rope.freq_base", 10000.0)
        self.vocabulary = self._tensor("token_embd.weight").shape[0]
        self._check_features()
        self._check_tensors()

    @property
    def nbytes(self) -> int:
        return sum(tensor.data.nbytes for tensor in self.tensors.values())

    def _size(self, key: str, default: int | None = None) -> int:
        size: int = self.metadata.read(f"{self.architecture}.{key}", int, default)
        if size < 1:
            raise UsageError(f"the model's {key} is {size}. Convert it again.")
        return size

    def _real(self, key: str, default: float | None = None) -> float:
        """The file holds an f32, and 1e-05 reads better in a manifest than 9.999999747e-06."""
        return float(f"{self.metadata.read(f'{self.architecture}.{key}', float, default):.7g}")

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise UsageError(f"the model has no {name}. If it is split, join it with `llama-gguf-split`.")
        return self.tensors[name]

    def _check_features(self) -> None:
        """Any of these would change the results without a word, if it were ignored."""
        only = {
            "expert_count": 0,
            "rope.scaling.type": "none",
            "rope.dimension_count": self.head_dim,
            "attention.value_length": self.head_dim,
        }
        for key, supported in only.items():
            if (given := self.metadata.get(f"{self.architecture}.{key}", supported)) != supported:
                raise UsageError(f"the model's {key} is {given!r:.40}, and only {supported!r} is supported.")

    def _check_tensors(self) -> None:
        unused = set(self.tensors)
        for name, shape in self._shapes():
            tensor = self._tensor(name)
            if tensor.shape != shape:
                raise UsageError(f"{name} has shape {tensor.shape}, but the model's sizes need {shape}.")
            if len(shape) == 1 and tensor.format != "f32":
                self.tensors[name] = Tensor("f32", shape, FORMATS[tensor.format].decode(tensor.data))
            unused.remove(name)
        if unused:
            raise UsageError(f"the model has a tensor {min(unused)!r:.80}, which is not supported.")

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
        if "blk.0.attn_q_norm.weight" in self.tensors:
            layer |= {"attn_q_norm.weight": (self.head_dim,), "attn_k_norm.weight": (self.head_dim,)}
        for index in range(self.layers):
            yield from ((f"blk.{index}.{name}", shape) for name, shape in layer.items())
