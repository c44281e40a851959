"""Rows of ordinary floats."""

import math
from collections.abc import Iterator

import numpy as np

from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import Array, bf16, f16, f32
from ptxgen.formats.base import WeightFormat, WeightRun
from ptxgen.ptx import Pointer, Value

_WIDEST_READ = 16


class Plain(WeightFormat):
    def __init__(self, block: int = 1) -> None:
        self.block = block

    @property
    def block_bytes(self) -> int:
        return self.block * self.storage.bytes

    def for_rows_of(self, k: int) -> "Plain":
        """Any length will do. A kernel reads as many weights at once as the length allows."""
        return type(self)(math.gcd(k, _WIDEST_READ))

    def decode(self, w: Array) -> Array:
        return w.astype(np.float32)

    def encode(self, weights: Array) -> Array:
        return weights.astype(self.storage.numpy)

    def random(self, rng: "np.random.Generator", n: int, k: int) -> Array:
        return self.encode(rng.standard_normal((n, k), np.float32) / 32)

    def read_weights(self, block: Pointer, part: Value) -> Iterator[WeightRun]:
        yield WeightRun(0, load_floats(block.cast(self.storage), self.block))


class F32(Plain):
    name = "f32"
    storage = f32


class F16(Plain):
    name = "f16"
    storage = f16


class BF16(Plain):
    name = "bf16"
    storage = bf16
