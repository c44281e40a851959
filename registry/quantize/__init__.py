"""Quantised layers, their buffers and checkpoints, and the kernels that prepare activations."""

from ptxgen.options import options_of
from ptxgen.registry.common.row_options import LAYOUT
from ptxgen.registry.quantize.activations import QUANTIZE
from ptxgen.registry.quantize.fused import GATED_QUANTIZE, NORM_QUANTIZE
from ptxgen.registry.quantize.gather import GATHER, Gather
from ptxgen.registry.quantize.q8 import Q8_DEQUANT, Q8_QUANTIZE
from ptxgen.variant import Variant

VARIANTS = (
    Variant(
        "Q8Quantize",
        Q8_QUANTIZE,
        ("n", "dtype"),
        "per block of 32, x_scale = max|x| / 127 and xq = round(x / x_scale)",
        "16 bytes of x per thread; a Q8 block's lanes find its amax by shuffles",
    ),
    Variant("Q8Dequant", Q8_DEQUANT, ("n", "dtype"), "y = xq * x_scale", "16 bytes of y per thread"),
    Variant(
        "Quantize",
        QUANTIZE,
        ("k", "to", "group", "batch_size", *LAYOUT),
        "per row or group, scales = max|x| / the type's largest value, and codes = round(x / scales)",
        "lanes, a CTA or a cluster hold a group in registers, read in vectors; longer ones are read again",
        {"batch_size": 5},
    ),
    Variant(
        "RmsNormQuantize",
        NORM_QUANTIZE,
        ("k", "to", "group", "residual", "epsilon", "affine", "gamma_dtype", "batch_size", *LAYOUT),
        "codes and scales of x * gamma / sqrt(mean(x^2) + epsilon), after x += residual if asked",
        "a row is held in registers; one reduction finds its mean square and amax, and shuffles a group's",
        {"batch_size": 5},
    ),
    Variant(
        "GatedQuantize",
        GATED_QUANTIZE,
        ("k", "to", "group", "activation", "batch_size", *LAYOUT),
        "codes and scales of silu(gate) * up, or of another gated activation",
        "lanes, a CTA or a cluster hold a group's activations in registers; longer ones are computed again",
        {"batch_size": 5},
    ),
    Variant(
        "Gather",
        GATHER,
        tuple(options_of(Gather)),
        "y[i, j] = x[indices[i], order[j]]; an index out of range gives zeros",
        "a CTA copies up to 4096 columns of a row",
    ),
)
