"""Reading a GGUF file: its metadata, and its tensors mapped into memory.

This replaces the `gguf` package's reader, which takes many seconds to make arrays of a vocabulary's strings.
"""

import mmap
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_AXES = 4


class GgufTensor(NamedTuple):
    format: str
    shape: tuple[int, ...]
    """Counted in weights, not in bytes or blocks. The last axis is the contiguous one."""
    data: Array
    """A read-only view of the file, still quantised. `Weight(data, format)` takes it as it is."""
    offset: int
    """Where `data` starts in the file."""


def read_gguf(path: str | Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    """Give a GGUF file's metadata, and its tensors by name, each with a `format`, `shape` and `data`."""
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

    def contents(self) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
        if self.number("I") not in (2, 3):
            raise UsageError(f"{self.path} is not little-endian GGUF of version 2 or 3. Convert it again.")
        tensors, keys = self.number("Q"), self.number("Q")
        metadata = self.unique((self.string(), self.value(self.number("I"))) for _ in range(keys))
        entries = self.unique(
            (self.string(), (self.shape(), self.number("I"), self.number("Q"))) for _ in range(tensors)
        )
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise UsageError(f"the model's general.alignment is {alignment!r:.40}, not a power of two.")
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

    def tensor(self, name: str, shape: tuple[int, ...], kind: int, start: int) -> GgufTensor:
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
        return GgufTensor(stored, shape, data.reshape(stored_shape), start)


def _type_name(kind: int) -> str:
    try:
        from gguf import GGMLQuantizationType

        return str(GGMLQuantizationType(kind).name.lower())
    except ImportError:
        raise UsageError("a GGUF file needs gguf, which comes with ptxgen's `models` extra.") from None
    except ValueError:
        return f"type {kind}"
