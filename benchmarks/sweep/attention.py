"""The families of attention. A case's sizes are sequences, keys, heads, KV heads and head size.

Where lengths vary they are log-normal, and `keys` is their median.
"""

import random
from collections.abc import Iterator, Sequence

from benchmarks.sweep.cases import MODELS, OURS, SweepCase, SweepFamily, dealt

LONGEST = 6
"""No sequence is longer than so many medians."""
DRAFT_TOKENS, CHUNK_TOKENS = 4, 512

_STEPS = ("decode", "ragged", "speculative", "mixed")
_CACHES = ("contiguous", "paged")
_LARGEST_CACHE = 2e9
_MOST_PROMPT_TOKENS = 16384
_BATCHES, _KEYS = (1, 4, 16, 32, 64, 128), (512, 1024, 2048, 4096, 8192, 32768)


def _sizes(kind: str, heads: int, kv_heads: int, size: int) -> list[tuple[int, ...]]:
    is_even, is_prompt = "decode" in kind or "prefill" in kind, "prefill" in kind or "varlen" in kind
    return [
        (batch, keys, heads, kv_heads, size)
        for batch in _BATCHES[not is_even and "speculative" not in kind :]
        for keys in _KEYS
        if 4 * batch * keys * (1 if is_even else LONGEST) * kv_heads * size <= _LARGEST_CACHE
        and not (is_prompt and batch * keys > _MOST_PROMPT_TOKENS)
    ]


def _draw(kinds: Sequence[str], rng: random.Random) -> Iterator[SweepCase]:
    for kind in dealt(kinds, rng):
        model = rng.choice([model for model in MODELS if bool(model.kv_heads) != kind.startswith("mla")])
        shape = model.heads, model.kv_heads, model.head_size
        if not model.kv_heads:  # DeepSeek-V3 is served on one GPU, or with its heads spread over eight.
            heads = rng.choice([model.heads, model.heads // 8]) if model.heads > 64 else model.heads
            shape = (heads, heads, 192) if "prefill" in kind else (heads, 1, 576)
        yield SweepCase(kind, rng.choice(_sizes(kind, *shape)), model.name)


def _footprint(case: SweepCase) -> float:
    return 2 * _LARGEST_CACHE


def _family(name: str, kinds: Sequence[str]) -> SweepFamily:
    entrants = {OURS: "ours", "FlashAttention-3": "flash_attention_3", "the same, planned": "planned"}
    return SweepFamily(
        name,
        "All is bf16 and causal. The peer's caches are always contiguous, since its package has no pages.",
        kinds,
        ("sequences", "keys", "heads", "kv_heads", "size"),
        _draw,
        "benchmarks.sweep.batches:prepare",
        {entrant: f"benchmarks.sweep.batches:{function}" for entrant, function in entrants.items()},
        _footprint,
    )


ATTENTION_FAMILIES = (
    _family("attention", ["prefill", "varlen", *(f"{step}-{cache}" for step in _STEPS for cache in _CACHES)]),
    _family("mla", ["mla-prefill", *(f"mla-{step}-{cache}" for step in _STEPS[:3] for cache in _CACHES)]),
)
