"""What becomes of each key in a model's metadata: it takes effect, or it is refused or warned about.

llama.cpp defines the format, so a key matters here exactly if it changes llama.cpp's results.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

from ptxgen import UsageError
from ptxgen.llm.gguf_file import Metadata, Tensor

# Keys under the architecture's prefix that converters write, and that do nothing unless it reads them.
_NO_EFFECT = {
    "vocab_size",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "expert_used_count",
    "expert_shared_feed_forward_length",
    "expert_group_count",
    "expert_group_used_count",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.dimension_sections",
    "pooling_type",
    "embedding_length_out",
    "classifier.output_labels",
}
# Keys outside that prefix which change the results, with what they ask for.
_UNSUPPORTED = {
    "prism.hadamard.version": "a Hadamard transform of the activations",
    "tokenizer.ggml.suppress_tokens": "some tokens never to be sampled",
}
_MAX_LISTED, _MAX_SIZE = 8, 1 << 24


class Hyperparameters:
    """The keys under the architecture's prefix. It remembers which were read, to warn of the others."""

    def __init__(self, metadata: Metadata, architecture: str) -> None:
        self._metadata, self._prefix = metadata, f"{architecture}."
        self._known = {self._prefix + key for key in _NO_EFFECT}

    def size(self, key: str, default: int | None = None) -> int:
        size: int = self._read(key, int, default)
        if size < 1 or (size > _MAX_SIZE and key != "context_length"):
            raise self._damaged(key, size)
        return size

    def count(self, key: str) -> int:
        """Read a size that may be 0, which is also its default."""
        return self._read(key, int, 0) and self.size(key)

    def pattern(self, key: str, period: int) -> Callable[[int], bool]:
        """Tell which layers are of a kind: those that an array flags, or all but the last of each period."""
        if not isinstance(flags := self._metadata.get(self._prefix + key), list):
            period = self.size(key, period)
            return lambda layer: (layer + 1) % period > 0
        self._known.add(self._prefix + key)
        if len(flags) < self.size("block_count") - self.count("nextn_predict_layers"):
            raise self._damaged(key, flags)
        return lambda layer: bool(flags[layer])

    def real(self, key: str, default: float | None = None, *, positive: bool = False) -> float:
        """A float rounded to f32's 7 digits, so that a manifest shows 1e-05 and not 9.999999747e-06."""
        value = float(f"{self._read(key, float, default):.7g}")
        if not 0 <= value < math.inf or (positive and not value):
            raise self._damaged(key, value)
        return value

    def one_of(self, key: str, default: Any, *others: Any) -> Any:
        self._known.add(self._prefix + key)
        return self._metadata.read_one_of(self._prefix + key, default, *others)

    def warn_of_unread(self) -> None:
        unread = [key for key in self._metadata if key.startswith(self._prefix) and key not in self._known]
        if unread:
            names = ", ".join(f"{key!r:.80}" for key in unread[:_MAX_LISTED])
            more = f" and {len(unread) - _MAX_LISTED} more" if len(unread) > _MAX_LISTED else ""
            warnings.warn(
                f"the model has unknown metadata, which is ignored: {names}{more}. "
                "If the model depends on it, the results are wrong.",
                stacklevel=3,
            )

    def _read(self, key: str, kind: type, default: Any) -> Any:
        key = self._prefix + key
        self._known.add(key)
        value = self._metadata.get(key)
        if kind is float and type(value) is int:
            return value
        if kind is int and isinstance(value, list) and value and all(type(item) is int for item in value):
            if len(set(value)) > 1:
                raise UsageError(f"the model's {key} differs between layers, which is not supported.")
            return value[0]
        return self._metadata.read(key, kind, default)

    def _damaged(self, key: str, value: object) -> UsageError:
        return UsageError(f"the model's {self._prefix}{key} is {value!s:.80}. Convert it again.")


class ModelSizes:
    """The sizes that every architecture has. Each reads its other `keys` itself."""

    rope: str

    def __init__(self, metadata: Metadata, tensors: dict[str, Tensor], has_draft_layers: bool) -> None:
        _refuse_unsupported(metadata, len(tensors))
        self.metadata, self.architecture = metadata, metadata.read("general.architecture", str)
        self.keys = keys = Hyperparameters(metadata, self.architecture)
        # An architecture without layers for multi-token prediction refuses a file that has some.
        drafts = (
            keys.count("nextn_predict_layers") if has_draft_layers else keys.one_of("nextn_predict_layers", 0)
        )
        if (layers := keys.size("block_count") - drafts) < 1:
            raise UsageError(f"the model's nextn_predict_layers is {drafts}, which leaves it no other layer.")
        left_out = tuple(f"blk.{layers + i}." for i in range(min(drafts, len(tensors))))
        self.tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(left_out)}
        self.layers, self.context = layers, keys.size("context_length")
        self.hidden = keys.size("embedding_length")
        self.feed_forward = keys.size("feed_forward_length", keys.count("expert_feed_forward_length") or None)
        self.heads = keys.size("attention.head_count")
        self.kv_heads = keys.size("attention.head_count_kv", self.heads)
        """Fewer than `heads` with GQA (grouped-query attention)."""
        self.head_dim = keys.size("attention.key_length", self.hidden // self.heads)
        self.epsilon = keys.real("attention.layer_norm_rms_epsilon")
        self.theta = keys.real("rope.freq_base", 10000.0, positive=True)
        keys.one_of("classifier_free_guidance", False)
        keys.one_of("attention.causal", True)
        if "token_embd.weight" not in tensors:
            raise UsageError("the model has no token_embd.weight. Convert it again.")
        self.vocabulary = tensors["token_embd.weight"].shape[0]

    def rotary_size(self, may_be_partial: bool = False) -> int:
        """Give how many elements of a head rotate, and check that values are as wide as keys."""
        self.keys.one_of("attention.value_length", self.head_dim)
        size = self.keys.size("rope.dimension_count", self.head_dim)
        if not (may_be_partial and size < self.head_dim):
            self.keys.one_of("rope.dimension_count", self.head_dim)
        return size

    def windows(self, period: int) -> Callable[[int], int]:
        """Each layer's sliding window, or 0. By default the last layer of each `period` has none."""
        window = self.keys.count("attention.sliding_window")
        slides = self.keys.pattern("attention.sliding_window_pattern", period)
        return lambda layer: window * slides(layer)


def _refuse_unsupported(metadata: Metadata, tensors: int) -> None:
    """Check the keys that have no architecture's prefix."""
    # A part may lack only optional tensors, such as output.weight, and would then load without an error.
    if (files := metadata.read("split.count", int, 1)) > 1 and tensors != metadata.get("split.tensors.count"):
        raise UsageError(
            f"the model's split.count is {files}, and these are not all of its tensors. "
            "Keep its parts in one folder, under names like model-00001-of-00003.gguf."
        )
    for key, feature in _UNSUPPORTED.items():
        if metadata.get(key):
            raise UsageError(f"the model's {key} asks for {feature}, which is not supported.")
