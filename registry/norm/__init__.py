"""Norms and softmax: each row of `x` on its own, for any number of rows."""

from dataclasses import replace
from operator import itemgetter

from ptxgen.options import options_of
from ptxgen.registry.common.row_options import LAYOUT
from ptxgen.registry.norm.norms import NORM, Norm
from ptxgen.registry.norm.softmax import SOFTMAX
from ptxgen.variant import Variant

_RMS = "y = x * gamma / sqrt(mean(x^2) + epsilon)"
_FUSED = "residual_out = x + residual; y = RMSNorm of that sum"
_METHOD = "lanes, a CTA or a cluster hold a row in registers, read in vectors; longer rows are read again"

_TAKES = ("epsilon", "affine", "gamma_dtype", *LAYOUT)
_ONE = ("hidden_size", *_TAKES)
_BATCHED = ("hidden_size", "batch_size", *_TAKES)
_HEAD_DIM = replace(options_of(Norm)["hidden_size"], name="head_dim", default=128)
_NUM_HEADS = replace(options_of(Norm)["batch_size"], name="num_heads", default=32)

VARIANTS = (
    Variant(
        "Softmax",
        SOFTMAX,
        ("dim", "batch_size", *LAYOUT),
        "y = exp(x) / sum(exp(x))",
        _METHOD,
        {"batch_size": 5},
    ),
    Variant(
        "LogSoftmax",
        SOFTMAX,
        ("dim", "batch_size", *LAYOUT),
        "y = x - log(sum(exp(x)))",
        _METHOD,
        {"batch_size": 5, "log": True},
    ),
    Variant(
        "LayerNorm",
        NORM,
        (*_BATCHED, "bias"),
        "y = (x - mean(x)) * gamma / sqrt(variance(x) + epsilon) + beta",
        f"{_METHOD}; the mean first, then the variance",
        {"centred": True, "batch_size": 5},
    ),
    Variant("RmsNorm", NORM, _ONE, _RMS, _METHOD),
    Variant("VectorizedRmsNorm", NORM, _ONE, _RMS, _METHOD),
    Variant(
        "BatchedVectorizedRmsNorm",
        NORM,
        (*_BATCHED, "out_dtype", "add_after"),
        _RMS,
        _METHOD,
        {"batch_size": 16},
    ),
    Variant(
        "PreciseRmsNorm",
        NORM,
        _ONE,
        _RMS,
        f"{_METHOD}; a compensated sum, and a correctly rounded root and division",
        {"precise": True},
    ),
    Variant(
        "PerHeadRmsNorm",
        NORM,
        (_HEAD_DIM, _NUM_HEADS, *_TAKES),
        f"{_RMS}, for each head",
        _METHOD,
        {"hidden_size": itemgetter("head_dim"), "batch_size": itemgetter("num_heads")},
    ),
    Variant(
        "GatedRmsNorm", NORM, _BATCHED, f"{_RMS} * silu(gate)", _METHOD, {"gated": True, "batch_size": 16}
    ),
    Variant("FusedResidualRmsNorm", NORM, _ONE, _FUSED, _METHOD, {"residual": True}),
    Variant(
        "BatchedFusedResidualRmsNorm", NORM, _BATCHED, _FUSED, _METHOD, {"residual": True, "batch_size": 16}
    ),
)
