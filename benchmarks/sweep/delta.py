"""The family of the gated delta rule. A case's sizes are sequences, their tokens, key heads and value heads.

Where lengths vary they are log-normal, and `tokens` is their median.
"""

import random
from collections.abc import Iterator, Sequence

from benchmarks.sweep.cases import OURS, SweepCase, SweepFamily, dealt

HEAD_SIZE = 128

_HEADS = {"Qwen3.5-2B": (16, 16), "Qwen3.5-35B-A3B": (16, 32), "Qwen3.5-27B": (16, 48)}
_KDA_HEADS = {"Kimi-Linear-48B-A3B": (32, 32)}
_DECODES = [(batch, 1) for batch in (1, 2, 4, 8, 16, 32, 64, 128, 256)]
_PROMPTS = [
    (batch, tokens)
    for batch in (1, 2, 4, 16)
    for tokens in (100, 512, 2048, 4096, 8192)
    if batch * tokens <= 16384
]


def _draw(kinds: Sequence[str], rng: random.Random) -> Iterator[SweepCase]:
    sizes = {"decode": dealt(_DECODES, rng), "prefill": dealt(_PROMPTS, rng)}
    sizes["varlen"] = dealt([prompts for prompts in _PROMPTS if prompts[0] > 1], rng)
    for kind in dealt(kinds, rng):
        form, step = kind.split("-")
        model, heads = rng.choice(list((_KDA_HEADS if form == "kda" else _HEADS).items()))
        yield SweepCase(kind, (*next(sizes[step]), *heads), model)


def _footprint(case: SweepCase) -> float:
    batch, tokens, _, v_heads = case.sizes
    return batch * v_heads * HEAD_SIZE * (64 * tokens + 16 * HEAD_SIZE)


DELTA_FAMILY = SweepFamily(
    "delta",
    "Heads of 128 in bf16, with the norm of q and k, from a stored f32 state. The peer's chunk indices are "
    "not timed, and its decode is in place, with the faster of its two layouts of the state.",
    ("delta-decode", "delta-prefill", "delta-varlen", "kda-decode", "kda-prefill"),
    ("sequences", "tokens", "k_heads", "v_heads"),
    _draw,
    "benchmarks.sweep.recurrences:prepare",
    {
        OURS: "benchmarks.sweep.recurrences:ours",
        "flash-linear-attention": "benchmarks.sweep.recurrences:flash_linear_attention",
    },
    _footprint,
)
