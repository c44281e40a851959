"""A GGUF file's tensors, and checked access to its metadata."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import ptxgen
from ptxgen import UsageError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True, eq=False)
class Tensor:
    format: str
    shape: tuple[int, ...]
    """Counted in weights, not in bytes or blocks. The last axis is the contiguous one."""
    data: Array
    """The file's own data, still quantised."""
    offset: int | None = None
    """Where `data` starts in the model's file, if it lies there."""


class Metadata(dict[str, Any]):
    def read(self, key: str, kind: type, default: Any = None) -> Any:
        """The key's value, which must have type `kind`. Without a `default`, the key is required."""
        value = self.get(key, default)
        if type(value) is not kind:
            raise _improper(key)
        return value

    def read_one_of(self, key: str, default: Any, *others: Any) -> Any:
        """The key's value, which must be `default` or one of `others`: any other is not implemented."""
        value = self.read(key, type(default), default)
        if value not in (default, *others):
            supported = " or ".join(map(repr, dict.fromkeys((default, *others))))
            raise UsageError(f"the model's {key} is {value!r:.40}, and only {supported} is supported.")
        return value

    def read_per_token(self, key: str, kind: type, default: Any = None) -> list[Any]:
        """An array with an item for each token. Without a `default` item, the key is required."""
        count = len(self.read("tokenizer.ggml.tokens", list))
        items: list[Any] = self.read(key, list, None if default is None else [default] * count)
        if len(items) < count or not all(issubclass(found, kind) for found in set(map(type, items))):
            raise _improper(key)
        return items[:count]


def _improper(key: str) -> UsageError:
    return UsageError(f"the model has no proper {key}. Convert it again.")


def read_gguf(path: str | Path) -> tuple[Metadata, dict[str, Tensor]]:
    metadata, tensors = ptxgen.read_gguf(path)
    return Metadata(metadata), {name: Tensor(*tensor) for name, tensor in tensors.items()}
