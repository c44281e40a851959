"""Dequantising weights: a whole matrix, or the rows of an embedding table."""

from ptxgen.dtypes import f16
from ptxgen.formats import FORMATS
from ptxgen.registry.dequant.dequant import DEQUANT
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
)
