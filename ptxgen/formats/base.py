"""What a weight format tells the kernels and their references."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ptxgen.dtypes import Array, DType, f32, u8
from ptxgen.errors import UsageError
from ptxgen.formats.names import FormatNames, FormatTable
from ptxgen.ptx import Builder, Pointer, Value, permute_bytes
from ptxgen.utils import plugins

FORMATS: FormatTable["WeightFormat"] = FormatTable()

PART_COLUMNS = 64
"""A thread decodes at most this many weights at a time: a whole small block, or a part of a large one."""


def parse_format(name: object) -> "WeightFormat":
    return name if isinstance(name, WeightFormat) else FORMATS.find(name)


def format_option(default: str, help: str = "how the weights are stored") -> "WeightFormat":
    """A dataclass field for a kernel's weight format."""
    metadata = {"help": help, "parse": parse_format, "choices": FormatNames(FORMATS)}
    return field(default=FORMATS[default], metadata=metadata)


class WeightRun(NamedTuple):
    """Up to 16 neighbouring weights in f32 registers, from `column` of their block."""

    column: Value | int
    weights: list[Value]


@dataclass(frozen=True)
class Group:
    """Neighbouring weights, from `column` of their block, that are scale * (code - zero) + offset."""

    column: Value | int
    codes: list[Value]
    """Words of four unsigned bytes, in column order."""
    scale: Value
    offset: Value | None = None


class WeightFormat(ABC):
    """A row of weights is a sequence of blocks. A subclass that sets `name` registers itself.

    It replaces any earlier format of that name, as when a notebook's cell runs again.
    """

    name: ClassVar[str]
    """The format's name in GGUF, in lower case."""
    block: int
    """How many weights a block has."""
    storage: ClassVar[DType]
    """The element type of a weight array."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS.define(cls.name, cls())

    @property
    @abstractmethod
    def block_bytes(self) -> int: ...

    @abstractmethod
    def decode(self, w: Array) -> Array:
        """Decode stored rows to f32."""

    @abstractmethod
    def encode(self, weights: Array) -> Array:
        """Rows of numbers as stored rows, by plain rounding."""

    @abstractmethod
    def random(self, rng: "np.random.Generator", n: int, k: int) -> Array:
        """`n` stored rows of `k` weights, random in every bit that leaves them of an ordinary size."""

    @abstractmethod
    def read_weights(self, block: Pointer, part: Value) -> Iterator[WeightRun]:
        """Emit the decoding of one of a block's `parts`, a run at a time and exactly as `decode` rounds."""

    @property
    def parts(self) -> int:
        """How many threads' shares of `PART_COLUMNS` weights a block has."""
        return max(1, self.block // PART_COLUMNS)

    @property
    def codebook_bytes(self) -> int:
        """The shared memory that `with_shared_codebook` takes."""
        return 0

    def with_shared_codebook(self, b: Builder, threads: int) -> Self:
        """The format for one kernel, whose first `threads` threads start copying its codebook, if it has one.

        They must wait for their copies, and then meet at a barrier, before anything is decoded.
        """
        return self

    def for_rows_of(self, k: int) -> "WeightFormat":
        """The format as a kernel reads rows of `k` weights. A length that it cannot hold is refused."""
        if k % self.block:
            raise UsageError(f"{self} stores whole blocks, so k must be a multiple of {self.block}, not {k}.")
        return self

    def row_bytes(self, k: int) -> int:
        return self.for_rows_of(k).block_bytes * k // self.for_rows_of(k).block

    def shape(self, n: int, k: int) -> tuple[int, int]:
        """The shape of the array that stores `n` rows of `k` weights."""
        return n, self.row_bytes(k) // self.storage.bytes

    def __repr__(self) -> str:
        return self.name


plugins.self_registering.append(WeightFormat)


class QuantizedFormat(WeightFormat):
    """Blocks of small integer codes, in groups that each have a scale and perhaps an offset."""

    storage = u8
    layout: ClassVar[np.dtype[Any]]
    """The fields of a block, as a structured type."""
    group: ClassVar[int] = 32
    zero: ClassVar[int] = 0

    @abstractmethod
    def decode_blocks(self, blocks: Array) -> Array:
        """Decode records of `layout` to f32 `[blocks, groups, group]`."""

    @abstractmethod
    def encode_blocks(self, weights: Array) -> dict[str, Array]:
        """Encode f32 `[blocks, groups, group]` as the values of each field of `layout`."""

    @abstractmethod
    def read_groups(self, block: Pointer, part: Value) -> list[Group]:
        """Emit the unpacking of one of a block's `parts`. `block` points to bytes, at any alignment."""

    @property
    def block_bytes(self) -> int:
        return self.layout.itemsize

    @property
    def _float_fields(self) -> list[str]:
        return [name for name in self.layout.names or () if self.layout[name] == np.float16]

    @property
    def has_wide_scales(self) -> bool:
        """Whether scales may span all of f32's range. Those that are stored as f16 cannot."""
        return not self._float_fields

    def run_column(self, part: Value | int, run: Value | int) -> Value | int:
        """Where the `run`th 16 weights of a part's groups start. Two small blocks count as one part."""
        return 16 * run + PART_COLUMNS * part

    def field(self, block: Pointer, name: str) -> Pointer:
        assert self.layout.fields is not None
        return block + self.layout.fields[name][1]

    def decode(self, w: Array) -> Array:
        if w.dtype != np.uint8 or w.ndim == 0 or w.shape[-1] % self.block_bytes:
            raise UsageError(
                f"{self} rows are uint8 in blocks of {self.block_bytes} bytes, not {w.dtype}{list(w.shape)}."
            )
        blocks = np.ascontiguousarray(w).reshape(-1).view(self.layout)
        return self.decode_blocks(blocks).reshape(*w.shape[:-1], w.shape[-1] // self.block_bytes * self.block)

    def encode(self, weights: Array) -> Array:
        weights = np.atleast_1d(weights)
        row_bytes = self.row_bytes(weights.shape[-1])
        with np.errstate(all="ignore"):
            groups = weights.astype(np.float32).reshape(-1, self.block // self.group, self.group)
            blocks = np.empty(len(groups), self.layout)
            for name, values in self.encode_blocks(groups).items():
                blocks[name] = values.reshape(blocks[name].shape)
        self.require_finite(groups, *(blocks[name] for name in self._float_fields))
        return blocks.view(np.uint8).reshape(*weights.shape[:-1], row_bytes)

    def require_finite(self, *arrays: Array) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            raise UsageError(f"{self} cannot hold these weights: one is NaN, or too large for its scales.")

    def random(self, rng: "np.random.Generator", n: int, k: int) -> Array:
        w = rng.integers(0, 256, self.shape(n, k), np.uint8)
        self.draw_scales(rng, w.reshape(-1).view(self.layout))
        return w

    def draw_scales(self, rng: "np.random.Generator", blocks: Array) -> None:
        """Replace the random bits of the float fields, which would hold NaN and span twelve decades."""
        for name in self._float_fields:
            blocks[name] = self.random_scales(rng, len(blocks))

    @staticmethod
    def random_scales(rng: "np.random.Generator", count: int) -> Array:
        return np.asarray(rng.uniform(0.5, 2, count) * rng.choice([-1e-3, 1e-3], count))

    def read_weights(self, block: Pointer, part: Value) -> Iterator[WeightRun]:
        for group in self.read_groups(block, part):
            for i in range(0, len(group.codes), 4):
                words = group.codes[i : i + 4]
                yield WeightRun(
                    group.column + 4 * i, [self._weight(group, w, j) for w in words for j in range(4)]
                )

    def _weight(self, group: Group, word: Value, byte: int) -> Value:
        # A byte under the exponent of 2^23 is the float 2^23 + code, which spares a slow conversion.
        code = permute_bytes(word, 0x4B000000, 0x7440 + byte).view(f32) - (2**23 + self.zero)
        weight = code * group.scale
        return weight if group.offset is None else weight + group.offset
