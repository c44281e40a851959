"""The named GEMVs. All but the two on f32 `[k, n]` weights are presets of the streaming loop."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from ptxgen import epilogue as ep
from ptxgen.blocks import q8
from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import DType, f16, f32, s8
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS, WeightFormat
from ptxgen.formats.base import format_option
from ptxgen.options import Option, choice, count, element_type, flag, options_of, real
from ptxgen.registry.common.strides import strided_option
from ptxgen.registry.matmul.inputs import Activations, FusedNorm, GlobalMatrix
from ptxgen.registry.matmul.mainloops.streaming import blocks
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.problem import Arithmetic, GemvOptions, Matmul, Projection
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.variants.baselines import COALESCED, SIMPLE
from ptxgen.registry.matmul.variants.family import matmul_family
from ptxgen.targets import MAX_GRID
from ptxgen.variant import Variant

MAX_ROWS = MAX_GRID[1] * blocks.MAX_ROWS
ARITHMETIC: tuple[Arithmetic, ...] = ("fastest", "f16", "f32")
"""The kinds of arithmetic that users may choose. Only the presets that round x to int8 have "dp4a"."""


def fused_gate_option() -> bool:
    help = "with a gated epilogue, w has 2n rows: gate and up in turn, in place of w_gate and w_up"
    return flag(False, help)


def block_weights(
    format: WeightFormat, n: int, k: int, epilogue: ep.Epilogue, fused_gate: bool
) -> BlockWeights:
    """Describe the weights that give `n` outputs. A gated epilogue needs two rows for each."""
    format.for_rows_of(k)
    if fused_gate and epilogue.span == 1:
        raise UsageError("fused_gate has no effect without a gated epilogue, such as swiglu.")
    names = ("w_gate", "w_up") if epilogue.span > 1 and not fused_gate else ("w",)
    return BlockWeights(n * epilogue.span, k, format, names)


@dataclass(frozen=True)
class Gemv:
    k: int = count(4096, "the length of x, and of each row of weights", at_most=2**24)
    n: int = count(4096, "the rows of weights, and the length of y", at_most=2**29)
    m: int = count(1, "the max rows of x; the weights are read once for each 16", at_most=MAX_ROWS)
    format: WeightFormat = format_option("q4_k")
    dtype: DType = element_type(f32, "the type of x and y")
    epilogue: ep.Epilogue = ep.option()
    norm: bool = flag(False, "apply RMSNorm, with weights gamma, to x first")
    epsilon: float = real(1e-5, "added to the mean square in the norm")
    gamma_dtype: DType = element_type(f32, "the type of gamma")
    constant_weights: bool = flag(
        False, "no kernel in flight writes the weights, so on sm_90 and later they may be read early"
    )
    arithmetic: Arithmetic = choice(
        "fastest", "with quantised weights, f16 and f32 keep small values of x beside an outlier", ARITHMETIC
    )
    strided: bool = strided_option("y and of the epilogue's tensors")
    fused_gate: bool = fused_gate_option()
    num_warps: int = count(8, "the warps that share a row", at_most=16)
    outputs_per_block: int = count(16, "the rows of weights that a CTA takes at a time", at_most=16)
    kv_dim: int = count(1024, "the rows of w_k and of w_v", at_most=2**29)
    k_format: WeightFormat = format_option("q4_k", "how w_k is stored")
    v_format: WeightFormat = format_option("q4_k", "how w_v is stored")

    outputs: Literal["y", "gate_up", "qkv"] = "y"
    has_row_axis: bool = False
    takes_q8: bool = False
    """Whether the caller quantises x, for dp4a."""
    exact_warps: bool = False
    x_in_shared: Literal["any", "whole", "chunks"] = "any"
    spread: bool = True
    """`GemvOptions` describes this field and the two before it."""

    def __post_init__(self) -> None:
        self._projections()
        if self.outputs != "y" and self.epilogue.span > 1:
            raise UsageError("a gated epilogue needs w_gate and w_up; use QuantizedGemv for it.")
        if not self.norm and (self.epsilon, self.gamma_dtype) != (Gemv.epsilon, Gemv.gamma_dtype):
            raise UsageError("epsilon and gamma_dtype belong to the norm; set norm, or leave them out.")

    @property
    def matmul(self) -> Matmul:
        (w, epilogue), *more = self._projections()
        norm = FusedNorm(self.epsilon, self.gamma_dtype) if self.norm else None
        if self.takes_q8:
            scales = self._rows_of("x_scale", f32, self.k // q8.BLOCK, f32.bytes)
            x = Activations(self._rows_of("xq", s8, self.k), "s8", scales, q8.BLOCK)
        else:
            x = Activations(self._rows_of("x", self.dtype, self.k), self.dtype.name, norm=norm)
        return Matmul(
            m=self.m,
            x=x,
            w=w,
            epilogue=epilogue,
            more=tuple(more),
            result=self.dtype,
            rows=RowLayout(size_name="rows" if self.has_row_axis else None),
            config=blocks.config(self.m, self.outputs_per_block, self.num_warps),
            strided=self.strided,
            constant_weights=self.constant_weights,
            gemv=GemvOptions(self.arithmetic, self.exact_warps, self.x_in_shared, self.spread),
        )

    def _rows_of(self, name: str, dtype: DType, length: int, align: int = VECTOR_BYTES) -> GlobalMatrix:
        alignment = math.gcd(align, length * dtype.bytes) if self.has_row_axis else align
        return GlobalMatrix(name, dtype, length, alignment, strided=True)

    def _projections(self) -> list[Projection]:
        if self.outputs == "y":
            w = block_weights(self.format, self.n, self.k, self.epilogue, self.fused_gate)
            return [Projection(w, self.epilogue)]
        if self.outputs == "gate_up":
            return [self._named(name, self.format, self.n) for name in ("gate", "up")]
        return [
            self._named("q", self.format, self.n),
            self._named("k", self.k_format, self.kv_dim),
            self._named("v", self.v_format, self.kv_dim),
        ]

    def _named(self, name: str, format: WeightFormat, n: int) -> Projection:
        """Make one of several projections, in which y becomes q, w becomes w_q, bias bias_q, and so on."""
        format.for_rows_of(self.k)
        names = {other: f"{other}_{name}" for other in (*self.epilogue.inputs, *self.epilogue.outputs)}
        w = BlockWeights(n, self.k, format, (f"w_{name}",))
        return Projection(w, self.epilogue.renamed(**names | {"y": name}))


GEMV = matmul_family(Gemv, counts_flops=False, is_tunable=False)


class _Method(NamedTuple):
    words: str
    preset: Mapping[str, Any]
    x: str = "x"
    """What stands for x in the maths."""


_STREAMED = "16-row tiles streamed through shared memory"
_TUNED = _Method(f"{_STREAMED}, into matrix instructions", {})
_NORMED = _Method(_TUNED.words, {"norm": True}, "rms(x)")
_WHOLE_X = _Method("tiles streamed past all of x in shared memory", {"x_in_shared": "whole"})
_CHUNKED_X = _Method("tiles streamed past a chunk of x at a time", {"x_in_shared": "chunks"})
_F32 = _Method(f"{_STREAMED}, into f32 multiply-adds", {"arithmetic": "f32"})
_DP4A = _Method(f"{_STREAMED}, into dp4a", {"arithmetic": "dp4a"}, "q8(x)")
_GIVEN_Q8 = _Method(_DP4A.words, {**_DP4A.preset, "takes_q8": True}, "(xq * x_scale)")
_HALF_WARP_WORDS = f"{_DP4A.words}; half a warp takes one super-block, of eight rows at once"
_HALF_WARP = _Method(_HALF_WARP_WORDS, {**_GIVEN_Q8.preset, "spread": False}, _GIVEN_Q8.x)

_PRODUCT = "y = {x} @ w.T"
_GATED = "y = silu({x} @ w_gate.T) * ({x} @ w_up.T)"
_QKV = "q, k, v = x @ w_q.T, x @ w_k.T, x @ w_v.T"
_TRANSPOSED = "y = x @ w, with f32 weights [k, n]"

_NORM = "epsilon gamma_dtype"
_ANY_FUSION = f"m epilogue norm {_NORM} arithmetic strided"
_QKV_FORMATS = "kv_dim format k_format v_format"
_SWIGLU = ep.Epilogue("swiglu")


def _row(
    name: str, format: str, more: str = "", how: _Method = _TUNED, maths: str = _PRODUCT, **preset: Any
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
    """Give a variant `options` in place of k and n, which `preset` works out from them."""
    return replace(variant, takes=[*options, *variant.takes[2:]], preset={**variant.preset, **preset})


_GENERAL = (
    _row("QuantizedGemv", "q4_k", f"format {_ANY_FUSION} fused_gate", maths="y = epilogue(x @ w.T)", m=1),
    _row("QuantizedQkv", "q4_k", f"{_QKV_FORMATS} {_ANY_FUSION}", maths=_QKV, m=1, outputs="qkv"),
)

_PLAIN = (
    Variant("Gemv", SIMPLE, ["k", "n", "dtype"], _TRANSPOSED, "a thread for each output"),
    Variant("CoalescedGemv", COALESCED, ["k", "n", "dtype"], _TRANSPOSED, "a CTA for each 32 outputs"),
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
    _row("FusedRmsNormQ4KGemv", "q4_k", _NORM, _NORMED),
    _row("FusedRmsNormGateUpSwigluQ4K", "q4_k", _NORM, _NORMED, _GATED, epilogue=_SWIGLU),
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
