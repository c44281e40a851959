"""A GGUF file's metadata, and its tensors mapped into memory.

This replaces the `gguf` package's reader, which takes many seconds to make arrays of a vocabulary's strings.
"""

import mmap
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ptxgen import FORMATS, UsageError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_AXES = 4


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
    try:
        with open(path, "rb") as file:
            if file.read(4) != b"GGUF":
                raise UsageError(f"{path} is not a GGUF file. llama.cpp's convert_hf_to_gguf.py makes one.")
            return _GgufReader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), path).contents()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}.") from None


class _GgufReader:
    def __init__(self, file: mmap.mmap, path: str | Path) -> None:
        self.file, self.path, self.size, self.offset = file, path, len(file), 4

    def contents(self) -> tuple[Metadata, dict[str, Tensor]]:
        if self.number("I") not in (2, 3):
            raise UsageError(f"{self.path} is not little-endian GGUF of version 2 or 3. Convert it again.")
        tensors, keys = self.number("Q"), self.number("Q")
        metadata = Metadata(self.unique((self.string(), self.value(self.number("I"))) for _ in range(keys)))
        entries = self.unique(
            (self.string(), (self.shape(), self.number("I"), self.number("Q"))) for _ in range(tensors)
        )
        alignment = metadata.read("general.alignment", int, 32)
        if alignment < 1 or alignment.bit_count() != 1:
            raise UsageError(f"the model's general.alignment is {alignment}, which is not a power of two.")
        start = self.offset + -self.offset % alignment
        return metadata, {
            name: self.tensor(name, shape, kind, start + offset)
            for name, (shape, kind, offset) in entries.items()
        }

    def unique(self, entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in entries:
            if name in found:
                raise UsageError(f"{self.path} holds {name!r:.80} twice. Convert it again.")
            found[name] = value
        return found

    def damaged(self) -> UsageError:
        return UsageError(f"{self.path} is truncated or damaged. Download it again.")

    def take(self, nbytes: int) -> int:
        """Advance by `nbytes`, and return the offset at which those bytes start."""
        start, self.offset = self.offset, self.offset + nbytes
        if self.offset > self.size:
            raise self.damaged()
        return start

    def number(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.file, self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.file[self.take(self.number("Q")) : self.offset].decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        if not 1 <= (axes := self.number("I")) <= _MAX_AXES:
            raise self.damaged()
        return tuple(self.number("Q") for _ in range(axes))[::-1]

    def value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise self.damaged()
        element, length = self.number("I"), self.number("Q")
        if element == _STRING:
            return [self.string() for _ in range(length)]
        if element not in _NUMBERS:
            raise self.damaged()
        dtype = np.dtype("<" + _NUMBERS[element])
        return np.frombuffer(self.file, dtype, length, self.take(length * dtype.itemsize)).tolist()

    def tensor(self, name: str, shape: tuple[int, ...], kind: int, start: int) -> Tensor:
        stored = _type_name(kind)
        if stored not in FORMATS:
            raise UsageError(
                f"the tensor {name!r:.80} is stored as {stored}, for which there is no kernel. "
                f"Quantise the model to a mix of: {', '.join(FORMATS)}."
            )
        format = FORMATS[stored]
        if 0 in shape or shape[-1] % format.block:
            raise self.damaged()
        stored_shape = (*shape[:-1], format.shape(1, shape[-1])[1])
        count, self.offset = int(np.prod(stored_shape, dtype=object)), start
        data = np.frombuffer(self.file, format.storage.numpy, count, self.take(count * format.storage.bytes))
        return Tensor(stored, shape, data.reshape(stored_shape), start)


def _type_name(kind: int) -> str:
    try:
        from gguf import GGMLQuantizationType

        return str(GGMLQuantizationType(kind).name.lower())
    except ImportError:
        raise missing("gguf") from None
    except ValueError:
        return f"type {kind}"


def missing(package: str) -> UsageError:
    return UsageError(f"running a model needs {package}, which comes with ptxgen's `models` extra.")


def unspellable(character: str) -> UsageError:
    return UsageError(
        f"the model's vocabulary cannot spell {character!r} (U+{ord(character):04X}). "
        "Take it out of the prompt."
    )
