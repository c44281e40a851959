"""What becomes of each key in a model's metadata: it takes effect, or it is refused or warned about.

llama.cpp defines the format, so a key matters here exactly if it changes llama.cpp's results.
"""

import math
import warnings
from typing import Any

from ptxgen import UsageError
from ptxgen.llm.gguf_file import Metadata

# Keys under the architecture's prefix that converters write, and that leave the logits of a dense model
# without YaRN or sliding windows as they are.
_NO_EFFECT = {
    "vocab_size",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "expert_used_count",
    "expert_group_count",
    "expert_group_used_count",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "pooling_type",
    "embedding_length_out",
    "classifier.output_labels",
}
# Keys outside that prefix which change the results, with what they ask for.
_UNSUPPORTED = {
    "prism.hadamard.version": "a Hadamard transform of the activations",
    "tokenizer.ggml.suppress_tokens": "some tokens never to be sampled",
}
_MAX_LISTED = 8


class Hyperparameters:
    """The keys under the architecture's prefix. It remembers which were read, to warn of the others."""

    def __init__(self, metadata: Metadata, architecture: str) -> None:
        self._metadata, self._prefix = metadata, f"{architecture}."
        self._known = {self._prefix + key for key in _NO_EFFECT}

    def size(self, key: str, default: int | None = None) -> int:
        size: int = self._read(key, int, default)
        if size < 1:
            raise self._damaged(key, size)
        return size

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

    def _damaged(self, key: str, value: float) -> UsageError:
        return UsageError(f"the model's {self._prefix}{key} is {value}. Convert it again.")


def refuse_unsupported(metadata: Metadata) -> None:
    """Check the keys that have no architecture's prefix."""
    # A shard may lack only optional tensors, such as output.weight, and would then load without an error.
    if (files := metadata.read("split.count", int, 1)) > 1:
        raise UsageError(
            f"the model's split.count is {files}, so this file is only a part of it. "
            "Join the parts with `llama-gguf-split --merge`."
        )
    for key, feature in _UNSUPPORTED.items():
        if metadata.get(key):
            raise UsageError(f"the model's {key} asks for {feature}, which is not supported.")
