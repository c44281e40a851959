"""Quantised layers, their packed buffers and checkpoints, and the kernels that prepare their activations."""

from ptxgen.options import options_of
from ptxgen.registry.quantize.activations import QUANTIZE
from ptxgen.registry.quantize.gather import GATHER, Gather
from ptxgen.registry.row_options import LAYOUT
from ptxgen.variant import Variant

VARIANTS = (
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
