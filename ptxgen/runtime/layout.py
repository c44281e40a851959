"""Where an array's elements lie, whoever owns it."""

import math
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from ptxgen.device import Device
from ptxgen.dtypes import Array, DType

MAX_BYTES = 1 << 40
"""The limit on one array's size. It is more than any device has."""

_OVERLAP_EFFORT: Any = 100_000


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides count bytes, as numpy's do."""
    device: Device | None
    """None for the host's memory."""
    writable: bool = True
    negated: bool = False
    """The memory holds the negatives of the elements, as under torch's negative bit. Only on the host."""

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The first byte and the end of the last, counted from the array's address."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + self.dtype.bytes

    @cached_property
    def steps(self) -> tuple[tuple[int, int], ...]:
        """The extent and stride of each axis longer than 1; the strides of the others mean nothing."""
        return tuple(axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1)

    @property
    def dense(self) -> bool:
        dense = Layout(self.dtype, self.shape, dense_strides(self.shape, self.dtype.bytes), None)
        return 0 in self.shape or self.steps == dense.steps

    @property
    def repeats_elements(self) -> bool:
        """Whether two indices may lead to the same bytes, as in a broadcast."""
        covered = self.dtype.bytes
        for stride, extent in sorted((abs(stride), extent) for extent, stride in self.steps):
            if stride < covered:
                return 0 not in self.shape
            covered += (extent - 1) * stride
        return False

    def window(self, address: int, owner: object = None) -> Array:
        """A numpy array over this memory that keeps `owner` alive. Only the host's may be read through it."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.numpy)
        interface = {
            "version": 3,
            "data": (address, not self.writable),
            "typestr": f"<u{self.dtype.bytes}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(self.dtype.numpy)


def same_elements(a: Layout, b: Layout, distance: int) -> bool:
    """Whether `b`, which lies `distance` bytes after `a`, is exactly `a`."""
    return distance == 0 and a.dtype.bytes == b.dtype.bytes and a.steps == b.steps


def share_bytes(a: Layout, b: Layout, distance: int) -> bool:
    """Whether two arrays overlap. The test is exact, so two ranges of one matrix's columns do not."""
    anywhere = 1 << 60
    try:
        return bool(np.shares_memory(a.window(anywhere), b.window(anywhere + distance), _OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True


def pack(values: Array, layout: Layout, gaps: int = 0xFF) -> Array:
    """The bytes that hold `values` in this layout."""
    if layout.dense:
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    image = np.full(layout.bounds[1], gaps, np.uint8)
    unpack(image, layout)[...] = values
    return image


def unpack(image: Array, layout: Layout) -> Array:
    """The elements within those bytes, not copied."""
    return layout.window(image.ctypes.data, image)
