"""The router, which chooses each token's experts and their weights from its logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ptxgen.blocks.argmax import from_key, merge_best, to_key
from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.reduction_group import reduce_lanes
from ptxgen.dtypes import Array, DType, f32, s32, u32
from ptxgen.errors import UsageError
from ptxgen.expr import Size, ceil_div
from ptxgen.options import choice, count, element_type, flag, real
from ptxgen.ptx import Builder, Pointer, Value, exp2, maximum, select, shuffle
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.common.strides import row_strides, strided_option
from ptxgen.registry.quantize.layer import MAX_MATRICES
from ptxgen.variant import Family

MAX_TOP_K = 32

_THREADS = 256
_WARPS = _THREADS // 32
_LOG2_E = math.log2(math.e)
_MIN_TOTAL = 1e-20
"""Added to a sum of sigmoids, all of which may have underflowed."""
_RULED_OUT = 0
"""A key below that of every number."""


@dataclass(frozen=True)
class Routing:
    experts: int = count(8, "the number of experts", at_most=MAX_MATRICES)
    top_k: int = count(2, "the experts that each token is routed to", at_most=MAX_TOP_K)
    strided: bool = strided_option("the input")
    normalize: bool = flag(True, "the chosen experts' scores are divided by their sum")
    dtype: DType = element_type(f32, "the type of the input")
    scoring: str = choice("softmax", "how logits become scores", ("softmax", "sigmoid"))
    bias: bool = flag(False, "bias[experts] is added to the scores for the choice, but not for the weights")
    bias_dtype: DType = element_type(f32, "the type of that bias")
    groups: int = count(1, "the groups of neighbouring experts; each scores the sum of its best two", 1, 32)
    top_groups: int = count(1, "the best groups, from which alone experts are chosen", at_most=32)
    scale: float = real(1.0, "what the weights are multiplied by in the end")

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise UsageError(f"top_k is {self.top_k}, but there are only {self.experts} experts.")
        if self.experts % self.groups:
            raise UsageError(f"{self.experts} experts do not make {self.groups} equal groups.")
        if self.top_groups > self.groups:
            raise UsageError(f"top_groups is {self.top_groups}, but groups is only {self.groups}.")
        if self.top_k > (open_ := self.top_groups * self.group_size):
            raise UsageError(f"top_k is {self.top_k}, but the top_groups have only {open_} experts in all.")

    @property
    def group_size(self) -> int:
        return self.experts // self.groups

    @property
    def ranks_logits(self) -> bool:
        """Whether the logits themselves settle the choice. Unlike the scores, they never saturate."""
        return not self.bias and self.top_groups == self.groups


class Router:
    """One warp routes one token. Lane i has the experts i, 32 + i and so on."""

    def __init__(self, b: Builder, p: Routing, tokens: Size) -> None:
        self.b, self.p = b, p
        self._bias = b.input("bias", p.bias_dtype, (p.experts,)) if p.bias else None
        self._ids = b.output("ids", s32, (tokens, p.top_k))
        self._weights = b.output("weights", f32, (tokens, p.top_k))

    def route(self, token: Value, row: Pointer, hint: str = "") -> None:
        """`row` has the token's logits."""
        b, p = self.b, self.p
        experts = [b.lane + first for first in range(0, p.experts, 32)]
        logits = [row[e].load(e < p.experts, otherwise=-math.inf, hint=hint).to(f32) for e in experts]
        ranked = scores = self._scores(logits)
        if self._bias:
            biases = [self._bias[e].load(e < p.experts, otherwise=-math.inf).to(f32) for e in experts]
            ranked = [score + bias for score, bias in zip(scores, biases, strict=True)]
        keys = [b.var(u32, to_key(value)) for value in (logits if p.ranks_logits else ranked)]
        if p.top_groups < p.groups:
            self._rule_out_groups(keys, experts)

        b.comment("Take the best remaining expert, top_k times. Lane i keeps the ith")
        own = b.var(u32, 0)
        for rank in b.range(p.top_k, name="choose"):
            _, winner = merge_best(list(zip(keys, experts, strict=True)), 32)
            own.set(winner, where=b.lane == rank)
            for key, expert in zip(keys, experts, strict=True):
                key.set(_RULED_OUT, where=expert == winner)

        b.comment("The weights")
        is_chosen, weight = b.lane < p.top_k, b.value(0.0, f32)
        for index, score in enumerate(scores):
            weight = select(is_chosen & (own // 32 == index), shuffle(score, own % 32), weight)
        if p.normalize:
            weight /= warp_reduce(weight) + _MIN_TOTAL
        self._ids[token, b.lane].store(own.view(s32), is_chosen)
        self._weights[token, b.lane].store(weight * p.scale, is_chosen)

    def _scores(self, logits: Sequence[Value]) -> list[Value]:
        if self.p.scoring == "sigmoid":
            return [1.0 / (exp2(logit * -_LOG2_E) + 1.0) for logit in logits]
        row_max = from_key(reduce_lanes([to_key(logit) for logit in logits], maximum, 32))
        powers = [exp2((logit - row_max) * _LOG2_E) for logit in logits]
        if self.p.normalize and self.p.ranks_logits:  # the sum over all experts would cancel
            return powers
        factor = 1.0 / warp_reduce(tree_reduce(powers))
        return [power * factor for power in powers]

    def _rule_out_groups(self, keys: Sequence[Value], experts: Sequence[Value]) -> None:
        b, p, size = self.b, self.p, self.p.group_size
        b.comment("Score each group by its best two experts, and rule out all but the best groups")
        totals = []
        for group in range(p.groups):
            held = slice(group * size // 32, cdiv((group + 1) * size, 32))
            pairs = zip(keys[held], experts[held], strict=True)
            members = [(select(e // size == group, key, _RULED_OUT), e) for key, e in pairs]
            best, winner = merge_best(members, 32)
            second = reduce_lanes([select(e == winner, _RULED_OUT, key) for key, e in members], maximum, 32)
            totals.append(to_key(from_key(best) + from_key(second)) if size > 1 else best)
        own = b.value(_RULED_OUT)
        for group, total in enumerate(totals):
            own = select(b.lane == group, total, own)
        better = [(total > own) | (total == own) & (b.lane > group) for group, total in enumerate(totals)]
        rank = tree_reduce([each.to(u32) for each in better])
        for key, expert in zip(keys, experts, strict=True):
            is_open = shuffle(rank, expert // size % 32) < p.top_groups
            b.move(key, select(is_open & (expert < p.experts), key, _RULED_OUT))


def route(b: Builder, p: Routing) -> None:
    tokens = b.size("tokens")
    logits = b.input("logits", p.dtype, (tokens, p.experts), strides=row_strides(b, "logits", p.strided))
    router = Router(b, p, tokens)
    b.launch(ceil_div(tokens, _WARPS), _THREADS)
    b.release_next_kernel()
    token = b.block.x * _WARPS + b.thread.x // 32
    b.wait_for_previous_kernel()
    b.exit(where=token >= tokens)
    router.route(token, logits[token])


def route_reference(p: Routing, logits: Array, bias: Array | None = None) -> dict[str, Array]:
    if p.scoring == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -logits))
    else:
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        scores = powers / powers.sum(-1, keepdims=True)
    ranked = logits if p.ranks_logits else scores if bias is None else scores + bias
    best_two = np.sort(ranked.reshape(len(logits), p.groups, p.group_size))[..., -2:]
    is_out = np.argsort(_best_first(best_two.sum(-1))) >= p.top_groups
    ids = _best_first(ranked, is_out.repeat(p.group_size, -1))[:, : p.top_k]
    weights = np.take_along_axis(scores, ids, -1)
    if p.normalize:
        weights = weights / (weights.sum(-1, keepdims=True) + _MIN_TOTAL)
    return {"ids": ids.astype(np.int32), "weights": weights * p.scale}


def _best_first(values: Array, *last: Array) -> Array:
    """A NaN beats every number, and a tie goes to the lower index. Those marked in `last` come last."""
    order: Array = np.lexsort((-values, ~np.isnan(values), *last), axis=-1)
    return order


ROUTE = Family(Routing, route, route_reference)
