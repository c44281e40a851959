"""Rotary position embedding (RoPE)."""

from ptxgen.registry.rope.rope import ROPE
from ptxgen.variant import Variant

_TAKES = ("num_heads", "head_dim", "theta", "rotary_size", "factors", "dtype", "magnitude")
_M_ROPE = ("sections", "interleave_sections")
_MATHS = "{} rotates by position * theta^(-2i / rotary_size)"
_PLAIN, _NEOX = _MATHS.format("pair (2i, 2i + 1)"), _MATHS.format("pair (i, i + rotary_size / 2)")
_SCHEDULE = "a thread rotates a few pairs of one head; angles are reduced in f64"

VARIANTS = (
    Variant("Rope", ROPE, _TAKES, _PLAIN, _SCHEDULE),
    Variant("RopeIndirect", ROPE, _TAKES, _PLAIN, _SCHEDULE, {"indirect": True}),
    Variant("RopeNeox", ROPE, _TAKES, _NEOX, _SCHEDULE, {"neox": True}),
    Variant("RopeNeoxIndirect", ROPE, _TAKES, _NEOX, _SCHEDULE, {"neox": True, "indirect": True}),
    Variant(
        "PreciseRopeNeoxIndirect",
        ROPE,
        _TAKES,
        _NEOX,
        "a thread rotates a few pairs of one head; sines and cosines are worked out in f64",
        {"neox": True, "indirect": True, "precise": True},
    ),
    Variant(
        "BatchedRope",
        ROPE,
        (*_TAKES, "batch_size", "neox", "position_dtype", "strided", "row_axes", *_M_ROPE),
        _MATHS.format("pair i of each token") + ", with a position for each token",
        "a thread works out a few angles once, and rotates those pairs of up to four heads",
        {"batched": True, "indirect": True},
    ),
)
