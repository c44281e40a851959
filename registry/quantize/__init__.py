"""Quantised layers, their buffers and checkpoints, and the kernels that quantise and dequantise."""

from ptxgen.dtypes import f16
from ptxgen.formats import FORMATS
from ptxgen.options import options_of
from ptxgen.registry.common.row_options import LAYOUT
from ptxgen.registry.quantize.activations import QUANTIZE
from ptxgen.registry.quantize.dequant import DEQUANT
from ptxgen.registry.quantize.gather import GATHER, Gather
from ptxgen.registry.quantize.q8 import DEQUANTISE, QUANTISE
from ptxgen.variant import Variant

_SCHEDULE = "a thread decodes up to 64 weights"
_Q4K, _Q6K = {"format": FORMATS["q4_k"]}, {"format": FORMATS["q6_k"]}

VARIANTS = (
    Variant("Dequant", DEQUANT, ["k", "n", "format", "dtype", "layer"], "y = w, from any format", _SCHEDULE),
    Variant("Q4KDequant", DEQUANT, ["k", "n"], "y = w, from Q4_K", _SCHEDULE, _Q4K),
    Variant(
        "Q4KDequantFp16", DEQUANT, ["k", "n"], "y = w, from Q4_K to f16", _SCHEDULE, {**_Q4K, "dtype": f16}
    ),
    Variant("Q6KDequant", DEQUANT, ["k", "n"], "y = w, from Q6_K", _SCHEDULE, _Q6K),
    Variant(
        "Embedding",
        DEQUANT,
        ["k", "n", "format", "dtype", "index_dtype", "row_axes", "alignment", "layer"],
        "y[i] = w[ids[i]], from any format; an id out of range gives zeros",
        _SCHEDULE,
        {"gathers": True},
    ),
    Variant(
        "Q8Quantize",
        QUANTISE,
        ("n", "dtype"),
        "per block of 32, x_scale = max|x| / 127 and xq = round(x / x_scale)",
        "16 bytes of x a thread; a block's lanes find its scale by shuffles",
    ),
    Variant("Q8Dequant", DEQUANTISE, ("n", "dtype"), "y = xq * x_scale", "16 bytes of y a thread"),
    Variant(
        "Quantize",
        QUANTIZE,
        ("k", "to", "group", "batch_size", *LAYOUT),
        "per row or group, scales = max|x| / the type's largest value, and codes = round(x / scales)",
        "lanes, a block or a cluster hold a group in registers, read in vectors; longer ones are read again",
        {"batch_size": 5},
    ),
    Variant(
        "Gather",
        GATHER,
        tuple(options_of(Gather)),
        "y[i, j] = x[indices[i], order[j]]; an index out of range gives zeros",
        "a block copies up to 4096 columns of a row",
    ),
)
