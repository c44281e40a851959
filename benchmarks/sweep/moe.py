"""The families of `ops.moe`. A case's sizes are tokens, experts, top_k, hidden and ffn."""

import random
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks.sweep.cases import MODELS, OURS, ROWS, SweepCase, SweepFamily, dealt
from benchmarks.sweep.matmul import SCHEMES, k_multiple
from ptxgen.mixed import Layer

FEW_TOKENS = 8
_ROUTINGS = ("even", "skewed")
_KINDS = [f"{routing}-{weights}" for weights in (*SCHEMES, "bf16") for routing in _ROUTINGS]
_LARGEST_LAYER = 12e9
"""In bytes. Both sides' copies of a larger one do not fit on a card."""


def split_kind(kind: str) -> tuple[bool, str]:
    """Whether the routing is skewed, and the kind of the weights."""
    routing, _, weights = kind.partition("-")
    return routing == "skewed", weights


def layer_bytes(case: SweepCase) -> float:
    (_, experts, _, hidden, ffn), weights = case.sizes, split_kind(case.kind)[1]
    return (
        3 * experts * hidden * ffn * (Layer.parse(SCHEMES[weights]).w.bits if weights in SCHEMES else 16) / 8
    )


def _draw(rows: Sequence[int], kinds: Sequence[str], rng: random.Random) -> Iterator[SweepCase]:
    for kind, tokens in zip(dealt(kinds, rng), dealt(rows, rng), strict=True):
        multiple = k_multiple(split_kind(kind)[1])
        models = [m for m in MODELS if m.experts and m.hidden % multiple == m.ffn % multiple == 0]
        cases = [SweepCase(kind, (tokens, m.experts, m.top_k, m.hidden, m.ffn), m.name) for m in models]
        yield rng.choice([case for case in cases if layer_bytes(case) <= _LARGEST_LAYER])


def _family(name: str, rows: Sequence[int]) -> SweepFamily:
    return SweepFamily(
        name,
        "x and y are bf16. Ours is the whole layer after the router. The peer's is its two grouped products "
        "alone: humming's, with its quantising of x, or torch's for bf16.",
        _KINDS,
        ("tokens", "experts", "top_k", "hidden", "ffn"),
        partial(_draw, rows),
        "benchmarks.sweep.experts:prepare",
        {OURS: "benchmarks.sweep.experts:moe", "products": "benchmarks.sweep.expert_peers:products"},
        _footprint,
    )


def _footprint(case: SweepCase) -> float:
    """Ours, the peer's, and the copy that the peer repacks from."""
    return 3 * layer_bytes(case)


MOE_FAMILIES = (
    _family("moe-few", [tokens for tokens in ROWS if tokens <= FEW_TOKENS]),
    _family("moe-many", [tokens for tokens in ROWS if tokens > FEW_TOKENS]),
)
