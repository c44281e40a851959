"""The arrays that both kernels of the gated delta rule take, and the gates that they work out from them."""

import math

from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import DType, f32
from ptxgen.ptx import Builder, Pointer, Value, exp, fma, maximum, reciprocal, select, sigmoid
from ptxgen.registry.linear_attention.parameters import DeltaRule
from ptxgen.registry.linear_attention.sequences import PackedSequences

_LOG2_E = math.log2(math.e)
_LOG_TERMS = 7


class DeltaBuffers:
    """`alignment` is asked, in bytes, of the inputs that have an element for each channel."""

    def __init__(self, b: Builder, p: DeltaRule, alignment: int, y_alignment: int) -> None:
        self.p = p
        self.sequences = sequences = PackedSequences(b, p)

        def width(dtype: DType, row: tuple[int, ...]) -> int:
            return max(alignment // dtype.bytes, 1) if len(row) > 1 else 1

        def per_token(name: str, dtype: DType, *row: int) -> Pointer:
            return b.input(name, **sequences.per_token(name, row, dtype, width(dtype, row)))

        def per_head(name: str, dtype: DType, *shape: int) -> Pointer:
            return b.input(name, dtype, shape, align=width(dtype, shape) * dtype.bytes)

        values = p.v_heads, p.v_dim
        self.q, self.k = (per_token(name, p.dtype, p.k_heads, p.k_dim) for name in "qk")
        self.v = per_token("v", p.dtype, *values)
        self.g = per_token("g", p.g_dtype, *p.decays)
        self.beta = per_token("beta", p.beta_dtype, p.v_heads) if p.beta_dtype else None
        self.a_log = per_head("a_log", p.a_log_dtype, p.v_heads) if p.a_log_dtype else None
        self.dt_bias = per_head("dt_bias", p.dt_bias_dtype, *p.decays) if p.dt_bias_dtype else None
        state = sequences.per_slot("state", (p.v_heads, p.k_dim, p.v_dim), f32, math.gcd(p.v_dim, 4))
        self.state = b.inout("state", **state)
        self.y = b.output(
            "y",
            **sequences.per_token("y", values, p.dtype, max(y_alignment // p.dtype.bytes, 1)),
            may_alias=["v"],
        )

    def log2_decays(
        self, token: Value, head: Value, where: Value | None = None, channel: Value | int = 0, count: int = 1
    ) -> list[Value]:
        """log2 of the decays of `count` channels, or of the head. They are 0 outside `where`."""
        g = load_floats(self.g[token, head] + channel, count, where)
        if not self.a_log:
            return [value * _LOG2_E for value in g]
        if self.dt_bias:
            g = [
                x + bias for x, bias in zip(g, load_floats(self.dt_bias[head] + channel, count), strict=True)
            ]
        rate = exp(self.a_log[head].load().to(f32)) * -_LOG2_E
        rate = rate if where is None else select(where, rate, 0.0)
        return [_softplus(value) * rate for value in g]

    def step_size(self, token: Value, head: Value) -> Value:
        """Beta."""
        assert self.beta
        beta = self.beta[token, head].load().to(f32)
        return sigmoid(beta) if self.a_log else beta


def _softplus(x: Value) -> Value:
    """The smallest decays last the longest, so log(1 + e) is a series: that of 2 atanh(e / (2 + e))."""
    e = exp(-abs(x))
    z = e * reciprocal(e + 2.0)
    square, series = z * z, x.code.value(0.0, f32)
    for term in reversed(range(_LOG_TERMS)):
        series = fma(series, square, 2 / (2 * term + 1))
    return fma(series, z, maximum(x, 0.0))
