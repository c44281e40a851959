"""Functions on arrays that choose their own kernel. `docs/reference/ops.md` describes them."""

from ptxgen.registry.ops.activations import quantize
from ptxgen.registry.ops.attention import attention, cache_write, decode_attention
from ptxgen.registry.ops.experts import moe
from ptxgen.registry.ops.gemm import gemm
from ptxgen.registry.ops.linear_attention import causal_conv1d, gated_delta_rule
from ptxgen.registry.ops.norms import layer_norm, log_softmax, rms_norm, softmax
from ptxgen.registry.ops.pointwise import elementwise, rope, swiglu
from ptxgen.registry.ops.routing import linear_route, route
from ptxgen.registry.ops.sampling import argmax, sample, top_k
from ptxgen.registry.ops.warming import warm_up
from ptxgen.registry.ops.weights import embedding, linear

__all__ = [
    "argmax",
    "attention",
    "cache_write",
    "causal_conv1d",
    "decode_attention",
    "elementwise",
    "embedding",
    "gated_delta_rule",
    "gemm",
    "layer_norm",
    "linear",
    "linear_route",
    "log_softmax",
    "moe",
    "quantize",
    "rms_norm",
    "rope",
    "route",
    "sample",
    "softmax",
    "swiglu",
    "top_k",
    "warm_up",
]
