"""RoPE in numpy and float64."""

import numpy as np

from ptxgen.dtypes import Array


def rotate(
    x: Array, positions: Array | int, theta: float, size: int, neox: bool, factors: Array | float = 1.0
) -> Array:
    """`x[..., heads, head_dim]` at `positions[...]`, with its first `size` elements as complex numbers."""
    half = size // 2
    angles = np.asarray(positions)[..., None, None] * (theta ** (-np.arange(half) / half) / factors)
    real, imaginary = (slice(half), slice(half, size)) if neox else (slice(0, size, 2), slice(1, size, 2))
    y = x.astype(np.float64)
    rotated = (y[..., real] + 1j * y[..., imaginary]) * np.exp(1j * angles)
    y[..., real], y[..., imaginary] = rotated.real, rotated.imag
    return y
