"""The named GEMVs. All but the two on f32 `[k, n]` weights are presets of one builder."""

from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from ptxgen.dtypes import f16
from ptxgen.epilogue import Epilogue
from ptxgen.formats import FORMATS
from ptxgen.options import Option, options_of
from ptxgen.registry.gemv.kernel import gemv
from ptxgen.registry.gemv.parameters import Gemv
from ptxgen.registry.gemv.reference import limit, reference, sample
from ptxgen.registry.gemv.transposed import COALESCED, SIMPLE
from ptxgen.variant import Family, Variant

GEMV = Family(Gemv, gemv, reference, sample, limit)


class Schedule(NamedTuple):
    words: str
    preset: Mapping[str, Any]
    x: str = "x"
    """What stands for x in the maths."""


_STREAMED = "16-row tiles streamed through shared memory"
_TUNED = Schedule(f"{_STREAMED}, into matrix instructions", {})
_WHOLE_X = Schedule("tiles streamed past all of x in shared memory", {"x_in_shared": "whole"})
_CHUNKED_X = Schedule("tiles streamed past a chunk of x at a time", {"x_in_shared": "chunks"})
_F32 = Schedule(f"{_STREAMED}, into f32 multiply-adds", {"arithmetic": "f32"})
_DP4A = Schedule(f"{_STREAMED}, into dp4a", {"arithmetic": "dp4a"}, "q8(x)")
_GIVEN_Q8 = Schedule(_DP4A.words, {**_DP4A.preset, "takes_q8": True}, "(xq * x_scale)")
_HALF_WARP = _GIVEN_Q8._replace(
    words=f"{_DP4A.words}; half a warp takes one super-block, of eight rows at once",
    preset={**_GIVEN_Q8.preset, "spread": False},
)

_PRODUCT = "y = {x} @ w.T"
_GATED = "y = silu({x} @ w_gate.T) * ({x} @ w_up.T)"
_QKV = "q, k, v = x @ w_q.T, x @ w_k.T, x @ w_v.T"
_TRANSPOSED = "y = x @ w, with f32 weights [k, n]"

_NORM = "epsilon gamma_dtype"
_ANY_FUSION = f"m epilogue norm {_NORM} arithmetic strided"
_SWIGLU = Epilogue("swiglu")


def _row(
    name: str, format: str, more: str = "", how: Schedule = _TUNED, maths: str = _PRODUCT, **preset: Any
) -> Variant:
    """A variant that takes k, n, the parameters that `more` names, and the common ones."""
    takes = ["k", "n", *more.split(), *([] if "dtype" in preset else ["dtype"]), "constant_weights"]
    implied: dict[str, Any] = {"format": FORMATS[format]}
    if "m" in takes:
        implied |= {"m": 4, "has_row_axis": True}
    if "num_warps" in takes:
        implied |= {"exact_warps": True}
    weights = "weights in any format" if "format" in takes else f"{format.upper()} weights"
    maths = f"{maths.format(x=how.x)}, with {weights}"
    return Variant(name, GEMV, takes, maths, how.words, {**implied, **how.preset, **preset})


def _option(name: str, like: str, **changes: Any) -> Option:
    return replace(options_of(Gemv)[like], name=name, **changes)


def _sized_by(variant: Variant, options: list[str | Option], **preset: Any) -> Variant:
    """With `options` in place of k and n, which `preset` works out from them."""
    return replace(variant, takes=[*options, *variant.takes[2:]], preset={**variant.preset, **preset})


_GENERAL = (
    _row("QuantizedGemv", "q4_k", f"format {_ANY_FUSION}", maths="y = epilogue(x @ w.T)", m=1),
    _row(
        "QuantizedQkv",
        "q4_k",
        f"kv_dim format k_format v_format {_ANY_FUSION}",
        maths=_QKV,
        m=1,
        outputs="qkv",
    ),
)

_PLAIN = (
    Variant("Gemv", SIMPLE, ["k", "n", "dtype"], _TRANSPOSED, "a thread for each output"),
    Variant("CoalescedGemv", COALESCED, ["k", "n", "dtype"], _TRANSPOSED, "a block for each 32 outputs"),
    _row("Q4_0Gemv", "q4_0"),
    _row("Q4_1Gemv", "q4_1"),
    _row("Q5_0Gemv", "q5_0"),
    _row("Q8_0Gemv", "q8_0"),
    _row("Q4KGemv", "q4_k"),
    _row("Q5KGemv", "q5_k"),
    _row("Q6KGemv", "q6_k"),
    _row("CoalescedQ4KGemv", "q4_k"),
    _row("VectorizedQ4KGemv", "q4_k"),
    _row("CoalescedQ6KGemv", "q6_k"),
    _row("WideQ4KGemv", "q4_k", exact_warps=True),
    _row("MwvQ4KGemv", "q4_k", "num_warps"),
    _row("MwvQ6KGemv", "q6_k", "num_warps"),
    _row("TiledQ4KGemv", "q4_k", "outputs_per_block", _WHOLE_X),
    _row("ChunkedTiledQ4KGemv", "q4_k", "outputs_per_block", _CHUNKED_X),
    _row("Fp16Q4KGemv", "q4_k", maths=f"{_PRODUCT} in f16", dtype=f16),
    _row("BatchedQ4KGemv", "q4_k", "m"),
    _row("BatchedQ6KGemv", "q6_k", "m"),
    _sized_by(
        _row("MultiWarpBatchedQ4KGemv", "q4_k", has_row_axis=True),
        ["k", "n", _option("warps", "num_warps", default=2, help="x has up to 8 rows for each")],
        m=lambda options: 8 * options["warps"],
    ),
    _row("FusedFp32Q4KGemv", "q4_k", "m num_warps", _F32),
)

_ON_Q8 = (
    _row("Dp4aQ4KGemv", "q4_k", "", _DP4A),
    _row("Dp4aSIMDQ4KGemv", "q4_k", "", _DP4A),
    _row("TrueDp4aQ4KGemv", "q4_k", "", _DP4A),
    _row("InlineQ8Dp4aQ4KGemv", "q4_k", "m num_warps", _DP4A),
    _row("Q4KQ8Dot", "q4_k", "", _GIVEN_Q8),
    _row("PackedDp4aQ4KQ8", "q4_k", "", _GIVEN_Q8),
    _row("MwvDp4aQ4KGemv", "q4_k", "num_warps", _GIVEN_Q8),
    _row("Dp4aQ6KGemv", "q6_k", "num_warps", _GIVEN_Q8),
    _row("HwDp4aQ4KGemv", "q4_k", "num_warps", _HALF_WARP),
    _row("HwDp4aQ6KGemv", "q6_k", "num_warps", _HALF_WARP),
    _row("BatchedHwDp4aQ4KGemv", "q4_k", "m num_warps", _HALF_WARP),
    _sized_by(
        _row("FusedQ4Q8Dot", "q4_k", "", _GIVEN_Q8, "y[0] = {x} @ w for one row w"),
        [_option("n", "k", help="the length of xq and of w")],
        k=itemgetter("n"),
        n=1,
    ),
)

_FUSED = (
    _row("FusedRmsNormQ4KGemv", "q4_k", _NORM, maths=_PRODUCT.format(x="rms(x)"), norm=True),
    _row(
        "FusedRmsNormGateUpSwigluQ4K",
        "q4_k",
        _NORM,
        maths=_GATED.format(x="rms(x)"),
        norm=True,
        epilogue=_SWIGLU,
    ),
    _row("FusedGateUpQ4KGemv", "q4_k", maths="gate, up = x @ w_gate.T, x @ w_up.T", outputs="gate_up"),
    _row("FusedGateUpSwigluHwDp4aQ4KGemv", "q4_k", "", _HALF_WARP, _GATED, epilogue=_SWIGLU),
    _sized_by(
        _row("FusedQKV", "f32", "", _F32, _QKV, outputs="qkv"),
        [_option("hidden_size", "k"), "kv_dim"],
        k=itemgetter("hidden_size"),
        n=itemgetter("hidden_size"),
        k_format=FORMATS["f32"],
        v_format=FORMATS["f32"],
    ),
    _sized_by(
        _row("FusedGateUp", "f32", "", _F32, _GATED, epilogue=_SWIGLU),
        [_option("hidden_size", "k"), _option("intermediate_size", "n")],
        k=itemgetter("hidden_size"),
        n=itemgetter("intermediate_size"),
    ),
)

VARIANTS = (*_GENERAL, *_PLAIN, *_ON_Q8, *_FUSED)
