"""Quantised GEMM: `x[m, k]` · `w`ᵀ → `y[m, n]`. `docs/qgemm.md` is the guide to these files."""

from dataclasses import replace
from typing import Any

from ptxgen.formats import FORMATS
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemv.variants import GEMV
from ptxgen.registry.qgemm.build import on_tensor_cores
from ptxgen.registry.qgemm.cuda_cores import on_cuda_cores
from ptxgen.registry.qgemm.problem import QuantizedGemm
from ptxgen.registry.qgemm.reference import limit, reference, sample, sample_repacked
from ptxgen.registry.qgemm.repacked import MultipliedOut, prepare
from ptxgen.registry.qgemm.space import ranked
from ptxgen.variant import Family, Variant

_TENSOR_CORES = Family(QuantizedGemm, on_tensor_cores, reference, sample, limit, lambda p: p.flops, ranked)
_CUDA_CORES = replace(_TENSOR_CORES, build=on_cuda_cores, configurations=None)
_REPACKED = replace(_TENSOR_CORES, sample=sample_repacked, prepare=prepare)

_BEST = "weights decoded to f16 in registers, for wgmma on sm_90a and mma elsewhere"
_ON_MMA = "weights decoded to f16 in registers, for mma"
_SCALAR = "CUDA cores; a thread decodes a row of weights to f32, for several rows of x"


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
        ["m", "n", "k", "format", "dtype", "epilogue", "config"],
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
)
