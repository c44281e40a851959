"""The whole router of a decode step in one launch: RMSNorm, the product that gives the logits, the choice.

A CTA works out a few logits of one token. The last one of that token to finish makes the choice.
"""

import operator
from dataclasses import dataclass

import numpy as np

from ptxgen.blocks.arrivals import is_last_to_arrive
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.reduction_group import ReductionGroup, merge_each
from ptxgen.blocks.vectors import VECTOR_BYTES, load_floats, load_words, store_floats, widen
from ptxgen.dtypes import Array, DType, f32, u32
from ptxgen.errors import UsageError
from ptxgen.options import count, element_type, flag, real
from ptxgen.ptx import Builder, Value, minimum, rsqrt
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.common.strides import row_strides
from ptxgen.registry.moe.router import Router, Routing, route_reference
from ptxgen.variant import Family

MAX_COLUMNS = 16384
VECTOR = 8
"""The columns that a thread loads at a time."""

_THREADS = 256
_ENOUGH_CTAS = 128
_MAX_WEIGHT_WORDS = 128
"""The registers that a thread may spend on its part of the CTA's rows of w."""


@dataclass(frozen=True)
class LinearRouting(Routing):
    m: int = count(1, "the most tokens", at_most=64)
    k: int = count(2048, "the length of a row of x, a multiple of 8", at_most=MAX_COLUMNS)
    w_dtype: DType = element_type(f32, "the type of w")
    w_bias: bool = flag(False, "w_bias[experts] is added to the logits")
    w_bias_dtype: DType = element_type(f32, "the type of w_bias")
    norm: bool = flag(False, "x goes through RMSNorm with the weights gamma, and is also written as normed")
    gamma_dtype: DType = element_type(f32, "the type of gamma")
    epsilon: float = real(1e-5, "added to the mean square")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k % VECTOR:
            raise UsageError(f"k must be a multiple of {VECTOR}, not {self.k}.")

    @property
    def experts_per_cta(self) -> int:
        """Each CTA reads all of its token's x, so more of them than fill the SMs only add traffic."""
        fitting = _MAX_WEIGHT_WORDS * _THREADS * u32.bytes // (self.k * self.w_dtype.bytes)
        limit = min(self.experts * self.m // _ENOUGH_CTAS, fitting)
        return 4 if limit >= 4 else 2 if limit >= 2 else 1


def linear_route(b: Builder, p: LinearRouting) -> None:
    tokens, each = b.size("tokens", at_most=p.m), p.experts_per_cta
    strides = row_strides(b, "x", p.strided, multiple_of=VECTOR_BYTES // p.dtype.bytes)
    x = b.input("x", p.dtype, (tokens, p.k), strides=strides, align=VECTOR_BYTES)
    w = b.input("w", p.w_dtype, (p.experts, p.k), align=VECTOR_BYTES)
    w_bias = b.input("w_bias", p.w_bias_dtype, (p.experts,)) if p.w_bias else None
    gamma = b.input("gamma", p.gamma_dtype, (p.k,), align=VECTOR_BYTES) if p.norm else None
    router = Router(b, p, tokens)
    normed = b.output("normed", p.dtype, (tokens, p.k), align=VECTOR_BYTES) if p.norm else None
    logits = b.workspace("logits", f32, (tokens, p.experts))
    arrivals = b.workspace("arrivals", u32, (tokens,), zeroed=True)
    b.launch((cdiv(p.experts, each), tokens), _THREADS)
    b.release_next_kernel()
    token, first, group = b.block.y, b.block.x * each, ReductionGroup(b, _THREADS, max(each, 2))
    columns = [b.thread.x * VECTOR + start for start in range(0, p.k, _THREADS * VECTOR)]
    rows = [w[minimum(first + i, p.experts - 1)] for i in range(each)]
    for row in rows:
        for column in columns:
            b.asm("prefetch.global.L2", row + column, where=column < p.k)
    b.wait_for_previous_kernel()

    words = VECTOR * p.w_dtype.bytes // u32.bytes
    stored = [[word for c in columns for word in load_words(row + c, words, c < p.k)] for row in rows]
    values = [value for c in columns for value in load_floats(x[token, c], VECTOR, c < p.k)]
    if gamma and normed:
        b.comment("RMSNorm. The logits come from its rounded result, as they would after a launch of its own")
        gains = [gain for c in columns for gain in load_floats(gamma[c], VECTOR, c < p.k)]
        factor = rsqrt(group.sum(_dot(values, values)) * (1 / p.k) + p.epsilon)
        values = [(v * factor * gain).to(p.dtype).to(f32) for v, gain in zip(values, gains, strict=True)]
        for i, c in enumerate(columns):
            store_floats(normed[token, c], values[i * VECTOR : (i + 1) * VECTOR], (c < p.k) & (first == 0))

    b.comment("This CTA's logits")
    own = [_dot(values, [value for word in row for value in widen(word, p.w_dtype)]) for row in stored]
    sums = group.reduce(own, merge_each(operator.add))
    b.exit(where=b.thread.x >= 32)
    for i, logit in enumerate(sums):
        writes = (b.lane == i) & (first + i < p.experts)
        logit = logit + w_bias[first + i].load(writes).to(f32) if w_bias else logit
        logits[token, first + i].store(logit, writes)
    with b.when(is_last_to_arrive(b, arrivals[token], b.grid.x)):
        router.route(token, logits[token], hint="cg")


def _dot(left: list[Value], right: list[Value]) -> Value:
    return tree_reduce([one * other for one, other in zip(left, right, strict=True)])


def _reference(
    p: LinearRouting,
    x: Array,
    w: Array,
    w_bias: Array | None = None,
    gamma: Array | None = None,
    bias: Array | None = None,
) -> dict[str, Array]:
    normed = {}
    if gamma is not None:
        exact = x * gamma / np.sqrt(np.mean(x * x, -1, keepdims=True) + p.epsilon)
        normed, x = {"normed": exact}, exact.astype(p.dtype.numpy).astype(np.float64)
    return route_reference(p, x @ w.T + (0 if w_bias is None else w_bias), bias) | normed


def _sample(p: LinearRouting, rng: "np.random.Generator") -> dict[str, Array]:
    """Logits of about one, as a trained router's are."""
    return {"w": (rng.standard_normal((p.experts, p.k)) / np.sqrt(p.k)).astype(p.w_dtype.numpy)}


LINEAR_ROUTE = Family(LinearRouting, linear_route, _reference, _sample)
