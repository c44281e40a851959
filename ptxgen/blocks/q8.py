"""Q8 activations: int8 values with one f32 scale for each block of 32.

scale = amax / 127 and q = x / scale, rounded to nearest even, all in IEEE f32, so that the device and
numpy agree in every bit. A block of zeros has scale 0; one with a NaN or an infinity keeps it in its scale.
"""

from collections.abc import Sequence

import numpy as np

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.dtypes import Array, f32, s32, u32
from ptxgen.ptx import Value, maximum, permute_bytes, select

BLOCK = 32


def quantise(values: Sequence[Value]) -> tuple[list[Value], Value]:
    """Each lane gives 1 to 32 f32 values of a block that 32 / len(values) neighbouring lanes hold.

    It gets them back as s32s, with the block's scale. If lanes share a block, the whole warp must take part.
    """
    # As integers, magnitudes keep their order and a NaN is the largest.
    magnitudes = [value.view(u32) & 0x7FFFFFFF for value in values]
    scale = warp_reduce(tree_reduce(magnitudes, maximum), maximum, BLOCK // len(values)).view(f32) / 127
    divisor = select(scale == 0, 1.0, scale)
    return [scale.code.asm("cvt.rni.sat.s8.f32", value / divisor, returns=s32) for value in values], scale


def pack_bytes(integers: Sequence[Value]) -> list[Value]:
    """The low bytes of each four s32s as one u32, the first lowest, as memory and `dp4a` have them."""
    words = [integer.view(u32) for integer in integers]
    pairs = [permute_bytes(low, high, 0x0040) for low, high in zip(words[::2], words[1::2], strict=True)]
    return [permute_bytes(low, high, 0x5410) for low, high in zip(pairs[::2], pairs[1::2], strict=True)]


def quantise_array(x: Array) -> tuple[Array, Array]:
    """`xq` and `x_scale` of an array whose last axis is whole blocks, taken as f32."""
    blocks = x.astype(np.float32).reshape(*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK)
    with np.errstate(all="ignore"):
        scale = np.abs(blocks).max(axis=-1) / np.float32(127)
        ratios = blocks / np.where(scale == 0, np.float32(1), scale)[..., None]
    return np.clip(np.rint(np.nan_to_num(ratios)), -128, 127).astype(np.int8).reshape(x.shape), scale


def dequantise_array(xq: Array, scale: Array) -> Array:
    """The exact products, in float64."""
    return xq * np.repeat(scale.astype(np.float64), BLOCK, axis=-1)
