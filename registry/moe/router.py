"""The router, which chooses each token's experts and their weights."""

import math
from dataclasses import dataclass

import numpy as np

from ptxgen.blocks.argmax import from_key, merge_best, to_key
from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.dtypes import Array, DType, f32, s32, u32
from ptxgen.errors import UsageError
from ptxgen.expr import ceil_div
from ptxgen.options import count, element_type, flag
from ptxgen.ptx import Builder, exp2, select, shuffle
from ptxgen.registry.common.strides import row_strides, strided_option
from ptxgen.registry.quantize.layer import MAX_MATRICES
from ptxgen.variant import Family

MAX_TOP_K = 32

_THREADS = 256
_WARPS = _THREADS // 32


@dataclass(frozen=True)
class Routing:
    experts: int = count(8, "the number of experts", at_most=MAX_MATRICES)
    top_k: int = count(2, "the experts that each token is routed to", at_most=MAX_TOP_K)
    strided: bool = strided_option("the input")
    normalize: bool = flag(True, "the softmax is over the chosen experts; otherwise over all")
    dtype: DType = element_type(f32, "the type of the logits")

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise UsageError(f"top_k is {self.top_k}, but there are only {self.experts} experts.")


def route(b: Builder, p: Routing) -> None:
    tokens = b.size("tokens")
    logits = b.input("logits", p.dtype, (tokens, p.experts), strides=row_strides(b, "logits", p.strided))
    ids, weights = b.output("ids", s32, (tokens, p.top_k)), b.output("weights", f32, (tokens, p.top_k))
    b.launch(ceil_div(tokens, _WARPS), _THREADS)
    b.release_next_kernel()
    token = b.block.x * _WARPS + b.thread.x // 32
    b.wait_for_previous_kernel()
    b.exit(where=token >= tokens)

    experts = [b.lane + first for first in range(0, p.experts, 32)]
    scores = [logits[token, e].load(e < p.experts, otherwise=-math.inf).to(f32) for e in experts]
    b.comment("Take the largest remaining logit, top_k times. Lane i keeps the ith")
    keys = [b.var(u32, to_key(score)) for score in scores]
    own_key, own_expert = b.var(u32, 0), b.var(u32, 0)
    for rank in b.range(p.top_k, name="choose"):
        best, winner = merge_best(list(zip(keys, experts, strict=True)), 32)
        own_key.set(best, where=b.lane == rank)
        own_expert.set(winner, where=b.lane == rank)
        for key, expert in zip(keys, experts, strict=True):
            key.set(0, where=expert == winner)

    b.comment("Softmax")
    score, is_chosen = from_key(own_key), b.lane < p.top_k
    row_max = shuffle(score, 0)
    own, *others = (exp2((value - row_max) * math.log2(math.e)) for value in (score, *scores))
    total = warp_reduce(select(is_chosen, own, 0.0) if p.normalize else tree_reduce(others))
    ids[token, b.lane].store(own_expert.view(s32), is_chosen)
    weights[token, b.lane].store(own / total, is_chosen)


def _route_reference(p: Routing, logits: Array) -> dict[str, Array]:
    ids = np.lexsort((-logits, ~np.isnan(logits)), axis=-1)[:, : p.top_k]
    chosen = np.take_along_axis(logits, ids, -1)
    total = np.exp((chosen if p.normalize else logits) - chosen[:, :1]).sum(-1, keepdims=True)
    return {"ids": ids.astype(np.int32), "weights": np.exp(chosen - chosen[:, :1]) / total}


ROUTE = Family(Routing, route, _route_reference)
