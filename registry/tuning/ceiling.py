"""The GPU's read ceiling: the bandwidth of a kernel that only loads, which no other can beat."""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.vectors import load_words
from ptxgen.checking.samples import random_array
from ptxgen.dtypes import Array, u32
from ptxgen.kernel import Kernel
from ptxgen.options import count
from ptxgen.ptx import Builder
from ptxgen.runtime.devices import DeviceLike, native_target, require_gpu
from ptxgen.runtime.timing import Copies
from ptxgen.variant import Family, Variant

_STREAMED_BYTES = 1 << 29
_DISTINCT_TILES = 64
_WARPS, _LOADS = 8, 16
_TILE = (_LOADS, _WARPS, 32, 4)
_CEILING_TRIES = 3
"""The fastest try is taken, since a ceiling that is too low would flatter every kernel."""


@dataclass(frozen=True)
class _Streaming:
    tiles: int = count(3, "Tiles to read, one for each CTA.")


def _stream(b: Builder, p: _Streaming) -> None:
    x = b.input("x", u32, (p.tiles, *_TILE), align=16, read_early=True)
    y = b.output("y", u32, (p.tiles, _WARPS))
    b.launch(p.tiles, 32 * _WARPS)
    b.release_next_kernel()
    warp = b.thread.x // 32
    first = x[b.block.x, 0, warp, b.lane]
    words = [word for i in range(_LOADS) for word in load_words(first + i * 128 * _WARPS, 4)]
    checksum = warp_reduce(tree_reduce(words, operator.xor), operator.xor)
    b.wait_for_previous_kernel()
    y[b.block.x, warp].store(checksum, where=b.lane == 0)


def _checksums(p: _Streaming, x: Array) -> Array:
    return np.asarray(np.bitwise_xor.reduce(x, axis=(1, 3, 4)))


STREAM = Variant(
    "Stream", Family(_Streaming, _stream, _checksums), ["tiles"], "y = xor of x", "nothing but wide loads"
)


@functools.cache
def read_ceiling(device: DeviceLike = "cuda") -> float:
    """The bytes a second that this GPU reads, in a kernel that does nothing else. Measured once."""
    gpu = require_gpu(device, "timing")
    some = random_array(np.random.default_rng(0), u32, (_DISTINCT_TILES, *_TILE))
    x = np.tile(some, (_STREAMED_BYTES // some.nbytes, 1, 1, 1, 1))
    kernel = Kernel(STREAM, native_target(gpu), {"tiles": len(x)})
    copies = Copies(kernel.program, {"x": x}, gpu)
    return x.nbytes / min(copies.time(kernel.program).seconds for _ in range(_CEILING_TRIES))
