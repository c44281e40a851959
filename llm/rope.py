"""A model's RoPE. Every kind of scaling comes down to a divisor for each frequency, and a magnitude."""

import math
from typing import Any, NamedTuple

import numpy as np

from ptxgen import UsageError
from ptxgen.llm.gguf_file import Array
from ptxgen.llm.trace import Ref, Trace


class RopeSettings(NamedTuple):
    options: dict[str, Any]
    factors: Ref | None = None
    score_factor: float = 1.0
    """DeepSeek's YaRN scales all of each score, and not just the part that rotates."""


def scaled_rope(t: Trace, size: int, whole_pairs: bool = True) -> RopeSettings:
    """For the first `size` elements of a head. YaRN's ramp starts and ends at `whole_pairs` by default."""
    m, keys, pairs = t.model, t.keys, size // 2
    kind = keys.one_of("rope.scaling.type", "linear", "none", "yarn", "longrope")
    # As in llama.cpp, the new key overrides the old, and 0 means 1.
    scale = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 1.0)) or 1.0
    original = keys.size("rope.scaling.original_context_length", m.context)
    magnitude, score_factor, factors = keys.real("rope.scaling.attn_factor", 1.0, positive=True), 1.0, None
    if t.has("rope_freqs.weight"):
        factors = t.floats("rope_freqs.weight", pairs)
    elif t.has("rope_factors_long.weight"):
        short, long = (t.floats(f"rope_factors_{name}.weight", pairs) for name in ("short", "long"))
        factors = long if t.context > original else short
    elif kind == "longrope":
        raise UsageError(
            f"the model's {m.architecture}.rope.scaling.type is longrope, but it has no factors."
        )
    if kind in ("linear", "yarn") and scale != 1:
        divisors = np.full(pairs, scale)
        if kind == "yarn":
            ramp = _yarn_ramp(
                t, pairs, original, keys.one_of("rope.scaling.yarn_truncate", whole_pairs, not whole_pairs)
            )
            divisors, growth = 1 / (1 - ramp + ramp / scale), math.log(max(scale, 1))
            if multiplier := keys.real("rope.scaling.yarn_log_multiplier", 0.0):
                score_factor = (1 + multiplier * growth) ** 2
            usual = 1.0 if multiplier else 1 + 0.1 * growth
            magnitude *= keys.real("rope.scaling.yarn_attn_factor", usual, positive=True)
        factors = t.constant(
            "rope_factors", (divisors * (t.values(factors) if factors else 1)).astype(np.float32)
        )
    options = {"rope": m.rope, "theta": m.theta, "magnitude": magnitude, "rope_factors": factors is not None}
    return RopeSettings(
        options | ({"rotary_size": size} if size != m.head_dim else {}), factors, score_factor
    )


def _yarn_ramp(t: Trace, pairs: int, original: int, whole_pairs: bool) -> Array:
    """0 for the pairs that turn many times in the original context, and 1 for those that hardly turn."""
    t.keys.one_of("rope.scaling.yarn_ext_factor", 1.0)
    if t.model.theta <= 1:
        raise UsageError(f"YaRN needs a rope.freq_base above 1, not {t.model.theta}.")
    turns = (
        t.keys.real(f"rope.scaling.yarn_beta_{n}", usual, positive=True)
        for n, usual in (("fast", 32.0), ("slow", 1.0))
    )
    low, high = (pairs * math.log(original / (2 * math.pi * n), t.model.theta) for n in turns)
    low, high = (math.floor(low), math.ceil(high)) if whole_pairs else (low, high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp: Array = np.clip((np.arange(pairs) - low) / max(high - low, 1e-3), 0, 1)
    return ramp
