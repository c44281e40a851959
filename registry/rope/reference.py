"""RoPE in numpy and float64."""

from collections.abc import Sequence

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.registry.rope.parameters import RopeOptions


def rotate(
    x: Array, positions: Array | int, theta: float, size: int, neox: bool, factors: Array | float = 1.0
) -> Array:
    """Rotate `x[..., heads, head_dim]` by `positions[...]`, with `size` elements as complex numbers."""
    return rotate_with(RopeOptions(theta, size), x, positions, neox, factors)


def rotate_with(
    p: RopeOptions, x: Array, positions: Array | int, neox: bool, factors: Array | float = 1.0
) -> Array:
    """Like `rotate`, with any options. With M-RoPE's sections, `positions` is `[sections, ...]`."""
    size = p.rotary_size or x.shape[-1]
    half, positions = size // 2, np.asarray(positions)
    if p.sections:
        of_pairs = np.moveaxis(positions[_section_of_pairs(p.sections, p.interleave_sections)], 0, -1)
    else:
        of_pairs = positions[..., None]
    angles = of_pairs[..., None, :] * (p.theta ** (-np.arange(half) / half) / factors)
    real, imaginary = (slice(half), slice(half, size)) if neox else (slice(0, size, 2), slice(1, size, 2))
    y = x.astype(np.float64)
    rotated = (y[..., real] + 1j * y[..., imaginary]) * np.exp(1j * angles) * p.magnitude
    y[..., real], y[..., imaginary] = rotated.real, rotated.imag
    return y


def _section_of_pairs(sections: Sequence[int], interleaved: bool) -> Array:
    if not interleaved:
        return np.repeat(np.arange(len(sections)), sections)
    chosen = np.zeros(sum(sections), np.int64)
    for section, pairs in enumerate(sections):
        chosen[section :: len(sections)][:pairs] = section
    return chosen
