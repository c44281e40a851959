"""Mixtures of experts (MoE): routing, the experts' products, and combining their results."""

from ptxgen.options import options_of
from ptxgen.registry.matmul.variants.quantized import BEST
from ptxgen.registry.moe import experts, linear_router, product, router, sorting
from ptxgen.variant import Variant

_SCORING = ("scoring", "bias", "bias_dtype", "groups", "top_groups", "scale")
_ROUTING = ("experts", "top_k", "normalize", "dtype", "strided", *_SCORING)

VARIANTS = (
    Variant(
        "ExpertMatmul",
        product.PRODUCT,
        tuple(options_of(product.ExpertMatmul)),
        "y = epilogue(x @ w[e].T) for the experts e that routing on the device names, or their weighted sum",
        "any weights; few tokens meet every chosen expert unsorted, and many are gathered in the main loop",
    ),
    Variant(
        "ExpertGemm",
        experts.GEMM,
        ["m", "n", "k", "experts", "routing", "format", "dtype", "epilogue", "config"],
        "y = epilogue(x @ w[e].T), where routing on the device gives each row its expert e",
        BEST,
    ),
    Variant(
        "ExpertGemv",
        experts.GEMV,
        ["m", "n", "k", "experts", "top_k", "format", "dtype", "index_dtype", "epilogue"],
        "y[t * top_k + j] = epilogue(x[t] @ w[ids[t, j]].T)",
        "CUDA cores; a pass over an expert's weights for each row",
        {"m": 1},
    ),
    Variant(
        "TopKRouting",
        router.ROUTE,
        _ROUTING,
        "ids = the top_k best experts by the softmax or sigmoid of logits; weights = their scores",
        "a warp for each token",
    ),
    Variant(
        "LinearRouting",
        linear_router.LINEAR_ROUTE,
        [*_ROUTING, "m", "k", "w_dtype", "w_bias", "w_bias_dtype", "norm", "gamma_dtype", "epsilon"],
        "TopKRouting on the logits x @ w.T, with RMSNorm first if it is asked for",
        "a CTA for a few logits of each token; the last to finish makes the choice",
    ),
    Variant(
        "ExpertSort",
        sorting.SORT,
        ["experts", "top_k", "index_dtype", "strided", "warps"],
        "a stable sort of ids: the experts' offsets, each row's token in indices, each id's row in places",
        "a CTA for each expert",
    ),
    Variant(
        "ExpertCombine",
        sorting.COMBINE,
        ["n", "top_k", "sorted", "dtype", "x_dtype", "strided", "residual"],
        "y[t] = the sum over j of weights[t, j] * x[places[t, j]]",
        "a thread for each four outputs",
    ),
)
