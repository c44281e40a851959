"""The named GEMVs. All but the two on f32 `[k, n]` weights are presets of one builder."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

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

_TUNED = "producer warps stream 16-row tiles through shared memory to warps that multiply on tensor cores"
_DP4A = "weights streamed through shared memory, times Q8 activations by dp4a"
_HALF_WARP = f"{_DP4A}; half a warp takes one super-block of eight rows"
_F32 = "weights streamed through shared memory, and f32 multiply-adds"

_INSIDE = {"arithmetic": "dp4a"}
_GIVEN = {"arithmetic": "dp4a", "takes_q8": True}
_HALVES = {**_GIVEN, "spread": False}
_SWIGLU = Epilogue("swiglu")


def _row(
    name: str, format: str, more: str = "", schedule: str = _TUNED, maths: str = "", **preset: Any
) -> Variant:
    """A variant with parameters k, n and `more`. One that takes m has a row axis, and suits 4 rows by default."""
    takes = ["k", "n", *more.split(), "dtype", "constant_weights"]
    if "m" in takes:
        preset = {"m": 4, "has_row_axis": True, **preset}
    if "num_warps" in takes:
        preset["exact_warps"] = True
    if preset.get("dtype"):
        takes.remove("dtype")
    x = "(xq * x_scale)" if preset.get("takes_q8") else "q8(x)" if preset.get("arithmetic") == "dp4a" else "x"
    maths = f"{maths or 'y = {x} @ w.T'}, with {format.upper() + ' weights' if format else 'weights in any format'}"
    preset["format"] = FORMATS[format or "q4_k"]
    return Variant(name, GEMV, takes, maths.format(x=x), schedule, preset)


def _own(name: str, like: str, **changes: Any) -> Option:
    return replace(options_of(Gemv)[like], name=name, **changes)


def _renamed(variant: Variant, *options: str | Option, **preset: Any) -> Variant:
    """With `options` in place of k and n, which `preset` works out from them."""
    return replace(variant, takes=[*options, *variant.takes[2:]], preset={**variant.preset, **preset})


_FUSED = "m epilogue norm epsilon gamma_dtype"
_HIDDEN = _own("hidden_size", "k")
_WARPS = _own("warps", "num_warps", default=2, help="x has up to 8 rows for each")
_SWIGLU_MATHS = "y = silu({x} @ w_gate.T) * ({x} @ w_up.T)"
_TRANSPOSED_MATHS = "y = x @ w, with f32 weights [k, n]"
_QKV_MATHS = "q, k, v = x @ w_q.T, x @ w_k.T, x @ w_v.T"

VARIANTS = (
    Variant("Gemv", SIMPLE, ["k", "n", "dtype"], _TRANSPOSED_MATHS, "a thread for each output"),
    Variant(
        "CoalescedGemv", COALESCED, ["k", "n", "dtype"], _TRANSPOSED_MATHS, "a block for each 32 outputs"
    ),
    _row("QuantizedGemv", "", f"format {_FUSED}", maths="y = epilogue(x @ w.T), after RMSNorm if asked", m=1),
    _row(
        "QuantizedQkv", "", f"kv_dim format k_format v_format {_FUSED}", maths=_QKV_MATHS, m=1, outputs="qkv"
    ),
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
    _row(
        "TiledQ4KGemv",
        "q4_k",
        "outputs_per_block",
        f"{_TUNED}; all of x in shared memory",
        x_in_shared="whole",
    ),
    _row(
        "ChunkedTiledQ4KGemv",
        "q4_k",
        "outputs_per_block",
        f"{_TUNED}; x a chunk at a time",
        x_in_shared="chunks",
    ),
    _row("Fp16Q4KGemv", "q4_k", maths="y = x @ w.T in f16", dtype=f16),
    _row("BatchedQ4KGemv", "q4_k", "m"),
    _row("BatchedQ6KGemv", "q6_k", "m"),
    _renamed(
        _row("MultiWarpBatchedQ4KGemv", "q4_k"),
        *("k", "n", _WARPS),
        m=lambda options: 8 * options["warps"],
        has_row_axis=True,
    ),
    _row("FusedFp32Q4KGemv", "q4_k", "m num_warps", _F32, arithmetic="f32"),
    _row("Dp4aQ4KGemv", "q4_k", "", _DP4A, **_INSIDE),
    _row("Dp4aSIMDQ4KGemv", "q4_k", "", _DP4A, **_INSIDE),
    _row("TrueDp4aQ4KGemv", "q4_k", "", _DP4A, **_INSIDE),
    _row("InlineQ8Dp4aQ4KGemv", "q4_k", "m num_warps", _DP4A, **_INSIDE),
    _row("Q4KQ8Dot", "q4_k", "", _DP4A, **_GIVEN),
    _row("PackedDp4aQ4KQ8", "q4_k", "", _DP4A, **_GIVEN),
    _row("MwvDp4aQ4KGemv", "q4_k", "num_warps", _DP4A, **_GIVEN),
    _row("Dp4aQ6KGemv", "q6_k", "num_warps", _DP4A, **_GIVEN),
    _row("HwDp4aQ4KGemv", "q4_k", "num_warps", _HALF_WARP, **_HALVES),
    _row("HwDp4aQ6KGemv", "q6_k", "num_warps", _HALF_WARP, **_HALVES),
    _row("BatchedHwDp4aQ4KGemv", "q4_k", "m num_warps", _HALF_WARP, **_HALVES),
    _renamed(
        _row("FusedQ4Q8Dot", "q4_k", "", _DP4A, "y[0] = {x} @ w, for one row w", **_GIVEN),
        _own("n", "k", help="the length of xq and of w"),
        k=itemgetter("n"),
        n=1,
    ),
    _row("FusedRmsNormQ4KGemv", "q4_k", "epsilon gamma_dtype", maths="y = rms(x) @ w.T", norm=True),
    _row(
        "FusedRmsNormGateUpSwigluQ4K",
        *("q4_k", "epsilon gamma_dtype", _TUNED, _SWIGLU_MATHS.format(x="rms(x)")),
        norm=True,
        epilogue=_SWIGLU,
    ),
    _row("FusedGateUpQ4KGemv", "q4_k", maths="gate, up = x @ w_gate.T, x @ w_up.T", outputs="gate_up"),
    _row(
        "FusedGateUpSwigluHwDp4aQ4KGemv", "q4_k", "", _HALF_WARP, _SWIGLU_MATHS, **_HALVES, epilogue=_SWIGLU
    ),
    _renamed(
        _row("FusedQKV", "f32", "", _F32, _QKV_MATHS, outputs="qkv"),
        *(_HIDDEN, "kv_dim"),
        k=itemgetter("hidden_size"),
        n=itemgetter("hidden_size"),
        k_format=FORMATS["f32"],
        v_format=FORMATS["f32"],
    ),
    _renamed(
        _row("FusedGateUp", "f32", "", _F32, _SWIGLU_MATHS, epilogue=_SWIGLU),
        *(_HIDDEN, _own("intermediate_size", "n")),
        k=itemgetter("hidden_size"),
        n=itemgetter("intermediate_size"),
    ),
)
