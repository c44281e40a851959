"""Quantised GEMM: `x[m, k]` · `w`ᵀ → `y[m, n]`. `docs/qgemm.md` is the guide to these files."""

from dataclasses import replace
from typing import Any

from ptxgen.formats import FORMATS
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemv.variants import GEMV
from ptxgen.registry.qgemm import reference as host
from ptxgen.registry.qgemm import routing
from ptxgen.registry.qgemm.build import on_tensor_cores
from ptxgen.registry.qgemm.cuda_cores import expert_gemv, on_cuda_cores
from ptxgen.registry.qgemm.problem import QuantizedGemm
from ptxgen.registry.qgemm.repacked import MultipliedOut, prepare
from ptxgen.registry.qgemm.space import ranked
from ptxgen.variant import Family, Variant

_TENSOR_CORES = Family(
    QuantizedGemm, on_tensor_cores, host.reference, host.sample, host.limit, lambda p: p.flops, ranked
)
_CUDA_CORES = replace(_TENSOR_CORES, build=on_cuda_cores, configurations=None)
_REPACKED = replace(_TENSOR_CORES, sample=host.sample_repacked, prepare=prepare)
_EXPERT_GEMM = replace(_TENSOR_CORES, reference=host.expert_gemm_reference, sample=host.sample_expert_gemm)
_EXPERT_GEMV = Family(
    QuantizedGemm, expert_gemv, host.expert_gemv_reference, host.sample_expert_gemv, host.limit
)

_BEST = "weights decoded to f16 in registers, for wgmma on sm_90a and mma elsewhere"
_ON_MMA = "weights decoded to f16 in registers, for mma"
_SCALAR = "CUDA cores; each weight is decoded to f32 once for several rows of x"


def _row(
    name: str,
    more: str,
    schedule: str,
    family: Family[Any] = _TENSOR_CORES,
    weights: str = "Q4_K",
    **preset: Any,
) -> Variant:
    takes = ["m", "n", "k", "dtype", *more.split()]
    return Variant(name, family, takes, f"y = x @ w.T, with {weights} weights", schedule, preset)


VARIANTS = (
    Variant(
        "QuantizedGemm",
        _TENSOR_CORES,
        ["m", "n", "k", "format", "dtype", "epilogue", "config", "strided"],
        "y = epilogue(x @ w.T), with weights in any format",
        _BEST,
        {"format": FORMATS["q4_0"]},
    ),
    _row("QuantizedGemmGgml", "", _SCALAR, _CUDA_CORES),
    _row("QuantizedGemmGgmlTiled", "tile_m", _SCALAR, _CUDA_CORES),
    _row("Q5KQuantizedGemm", "config", _BEST, weights="Q5_K", format=FORMATS["q5_k"]),
    _row("Q6KQuantizedGemm", "config", _BEST, weights="Q6_K", format=FORMATS["q6_k"]),
    _row(
        "TensorCoreQ4KGemm",
        *("", f"{_ON_MMA}; one warp a tile"),
        config=GemmConfig.parse("mma,tile=32x32x256,part=32x32,stages=3"),
    ),
    _row(
        "MultiWarpTensorCoreQ4KGemm",
        *("", f"{_ON_MMA}; eight warps a tile"),
        config=GemmConfig.parse("mma,tile=64x128x256,part=64x16,stages=3"),
    ),
    _row("InterleavedWmmaQ4KGemm", "config", _BEST, _REPACKED, "interleaved Q4_K", interleaved=True),
    _row("W4a16WmmaQ4KGemm", "config", _BEST, _REPACKED, "multiplied-out Q4_K", format=MultipliedOut()),
    Variant(
        "Dp4aQ4KGemm",
        replace(GEMV, flops=lambda p: 2 * p.m * p.n * p.k),
        ["m", "n", "k", "dtype"],
        "y = (xq * x_scale) @ w.T, with Q4_K weights",
        "the dp4a GEMV, once for each 16 rows",
        {"m": QuantizedGemm.m, "has_row_axis": True, "arithmetic": "dp4a", "takes_q8": True},
    ),
    Variant(
        "ExpertGemm",
        _EXPERT_GEMM,
        ["m", "n", "k", "experts", "routing", "format", "dtype", "epilogue", "config"],
        "y = epilogue(x @ w[e].T), where routing on the device gives each row its expert e",
        _BEST,
        {"experts": 8},
    ),
    Variant(
        "ExpertGemv",
        _EXPERT_GEMV,
        [
            "m",
            "n",
            "k",
            "experts",
            "top_k",
            "format",
            "dtype",
            "index_dtype",
            "epilogue",
            "strided_inputs",
            "row_per_id",
        ],
        "y[t * top_k + j] = epilogue(x[t] @ w[ids[t, j]].T)",
        "CUDA cores; a pass over an expert's weights for each row",
        {"m": 1, "experts": 8},
    ),
    Variant(
        "TopKRouting",
        routing.ROUTE,
        ["experts", "top_k", "normalize", "dtype", "strided"],
        "ids = the top_k largest logits, best first; weights = their softmax",
        "a warp for each token",
    ),
    Variant(
        "ExpertSort",
        routing.SORT,
        ["experts", "top_k", "index_dtype", "strided"],
        "a stable sort of ids: the experts' offsets, each row's token in indices, each id's row in places",
        "a block for each expert",
    ),
    Variant(
        "ExpertCombine",
        routing.COMBINE,
        ["n", "top_k", "sorted", "dtype", "f32_x", "strided"],
        "y[t] = the sum over j of weights[t, j] * x[places[t, j]]",
        "a thread for each four outputs",
    ),
)
