"""Choosing the next token on the device: argmax, sampling and top-k."""

from dataclasses import replace
from operator import itemgetter

from ptxgen.options import options_of
from ptxgen.registry.common.row_options import LAYOUT
from ptxgen.registry.sampling import argmax, reference
from ptxgen.registry.sampling.sample import INTEGER_SETTINGS, Sample, sample
from ptxgen.registry.sampling.top_k import TOP_K
from ptxgen.variant import Family, Variant

_METHOD = "lanes, a CTA or a cluster hold a row in registers, in one launch; longer rows are read again"
_ADJUSTMENTS = ("min_p", "bitmask", "counts_dtype")
_NUM_BLOCKS = replace(
    options_of(argmax.ArgMax)["length"], name="num_blocks", default=32, help="The results that ArgMax left."
)

VARIANTS = (
    Variant(
        "ArgMax",
        argmax.RUNS,
        ("length", "dtype", "alignment"),
        f"values, indices = the largest of each {argmax.RUN} elements of x, and its index in x",
        "a CTA for each result",
    ),
    Variant(
        "ArgMaxFinal",
        argmax.FINAL,
        (_NUM_BLOCKS, "alignment"),
        "index = indices[argmax(values)]",
        _METHOD,
        {"length": itemgetter("num_blocks")},
    ),
    Variant(
        "BatchedArgMax",
        argmax.WHOLE_ROWS,
        ("length", "batch_size", "index_dtype", *LAYOUT),
        "index = the column of each row's largest element",
        _METHOD,
    ),
    Variant(
        "Sample",
        Family(Sample, sample, reference.reference, reference.sample_inputs),
        (
            "vocab_size",
            "batch_size",
            "index_dtype",
            "scalars",
            *LAYOUT,
            *INTEGER_SETTINGS.values(),
            *_ADJUSTMENTS,
        ),
        "token ~ softmax(logits / temperature), cut to min_p, top_k and then top_p; counter += 1",
        f"{_METHOD}; a search for top-k, an exponential race (Gumbel-max), rejection for top-p",
    ),
    Variant(
        "TopK",
        TOP_K,
        ("length", "k", "batch_size", "index_dtype", *LAYOUT),
        "values, indices = the k largest elements of each row, best first",
        f"{_METHOD}; a search for a threshold, and a bitonic sort of what reaches it",
        {"batch_size": 3},
    ),
)
