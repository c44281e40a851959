"""The name of every built-in variant."""

from enum import StrEnum


class KernelType(StrEnum):
    """A member's value is its variant's name, and its own name is that of the PTX entry."""

    # Dense GEMM

    # Dequantise

    # GEMV

    # Attention

    # Norms and softmax

    # RoPE

    # Elementwise

    # Cache and quantise

    # Argmax and sampling
