"""Functions on arrays that choose their own kernel. `docs/ops.md` describes them."""

from ptxgen.registry.ops.attention import attention, cache_write, decode_attention
from ptxgen.registry.ops.norms import layer_norm, rms_norm, softmax
from ptxgen.registry.ops.pointwise import rope, swiglu
from ptxgen.registry.ops.sampling import argmax, sample

__all__ = [
    "argmax",
    "attention",
    "cache_write",
    "decode_attention",
    "layer_norm",
    "rms_norm",
    "rope",
    "sample",
    "softmax",
    "swiglu",
]
