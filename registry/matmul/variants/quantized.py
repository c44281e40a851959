"""The GEMMs on GGUF's formats: `x[m, k]` · `w`ᵀ → `y[m, n]`."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ptxgen import epilogue as ep
from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import Array, DType, f32
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS, QuantizedFormat, WeightFormat
from ptxgen.formats.base import format_option
from ptxgen.formats.fetch import fetch_words
from ptxgen.formats.host import scaled
from ptxgen.formats.k_quants import Q4_K
from ptxgen.options import count, element_type, flag
from ptxgen.ptx import Pointer, Value
from ptxgen.registry.common.strides import strided_option
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Activations, GlobalMatrix
from ptxgen.registry.matmul.mainloops import simt
from ptxgen.registry.matmul.mainloops.streaming import blocks
from ptxgen.registry.matmul.operands.blocks import interleave
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.variants.family import config_option, matmul_family
from ptxgen.registry.matmul.variants.gemv import GEMV, MAX_ROWS, Gemv, block_weights, fused_gate_option
from ptxgen.variant import Family, Variant


@dataclass(frozen=True)
class QuantizedGemm:
    m: int = count(128, "the max rows of x and y; any fewer will do at run time", at_most=MAX_ROWS)
    n: int = count(4096, "the rows of weights, and the columns of y", at_most=2**22)
    k: int = count(4096, "the columns of x, and the weights in each row", at_most=2**22)
    format: WeightFormat = format_option("q4_k")
    dtype: DType = element_type(f32, "the type of x and y")
    epilogue: ep.Epilogue = ep.option()
    config: GemmConfig | None = config_option("wgmma,tile=256x128x256,swap")
    strided: bool = strided_option("y and of the epilogue's tensors")
    batch_invariant: bool = flag(False, "a row's bits do not depend on how many rows there are")
    fused_gate: bool = fused_gate_option()
    tile_m: int = count(8, "the rows of x that each decoded weight serves", at_most=simt.MAX_ROWS)

    on_cuda_cores: bool = False
    interleaved: bool = False
    """Whether `w` is `[k / 256, n, bytes]`, as `prepare` makes it."""

    def __post_init__(self) -> None:
        block_weights(self.format, self.n, self.k, self.epilogue, self.fused_gate)

    @property
    def matmul(self) -> Matmul:
        """Plain weights go to the GEMV, which uses them as they are, beside x of any type."""
        if isinstance(self.format, QuantizedFormat) or self.config:
            return self.on_blocks(strided_x=not self.on_cuda_cores)
        same = self.k, self.n, self.m, self.format, self.dtype, self.epilogue
        p = Gemv(*same, strided=self.strided, fused_gate=self.fused_gate, has_row_axis=True).matmul
        return replace(p, config=blocks.config(blocks.MAX_ROWS)) if self.batch_invariant else p

    def on_blocks(self, strided_x: bool) -> Matmul:
        w = block_weights(self.format, self.n, self.k, self.epilogue, self.fused_gate)
        alignment = math.gcd(VECTOR_BYTES, self.k * self.dtype.bytes)
        return Matmul(
            m=self.m,
            x=Activations(GlobalMatrix("x", self.dtype, self.k, alignment, strided_x), self.dtype.name),
            w=replace(w, interleaved=self.interleaved),
            epilogue=self.epilogue,
            result=self.dtype,
            config=simt.config(self.tile_m) if self.on_cuda_cores else self.config,
            strided=self.strided,
            batch_invariant=self.batch_invariant,
            argument_order=("indices", "groups", "w"),
        )


class MultipliedOut(Q4_K):
    """Q4_K with each group's scale and offset multiplied out, in f32: f16 is too coarse for outliers."""

    layout = np.dtype([("factors", "<f4", (8, 2)), ("qs", "u1", 128)])
    has_wide_scales = has_levels = False

    def decode_blocks(self, blocks: Array) -> Array:
        weights: Array = scaled(self.codes(blocks), blocks["factors"][..., 0]) + blocks["factors"][..., 1:]
        return weights

    def read_factors(self, block: Pointer, part: Value) -> list[tuple[Value, Value]]:
        factors = [word.view(f32) for word in fetch_words(block + 16 * part, 4)]
        return list(zip(factors[::2], factors[1::2], strict=True))


def prepare(p: QuantizedGemm, w: Array) -> Array:
    """Repack rows of Q4_K from GGUF's layout into the variant's own, which decodes to the same weights."""
    shape = FORMATS["q4_k"].shape(p.n, p.k)
    if not isinstance(w, np.ndarray) or w.dtype != np.uint8 or w.shape != shape:
        given = f"{w.dtype}{list(w.shape)}" if isinstance(w, np.ndarray) else type(w).__name__
        raise UsageError(f"prepare takes rows of Q4_K as a numpy uint8{list(shape)}, not {given}.")
    if p.interleaved:
        return interleave(w, p.k)
    blocks = np.ascontiguousarray(w).reshape(-1).view(Q4_K.layout)
    repacked = np.empty(len(blocks), MultipliedOut.layout)
    scales, minima = Q4_K.factors(blocks)
    repacked["factors"], repacked["qs"] = np.stack([scales, -minima], axis=-1), blocks["qs"]
    return repacked.view(np.uint8).reshape(p.n, -1)


def _sample_repacked(p: QuantizedGemm, rng: "np.random.Generator") -> dict[str, Any]:
    return {"w": prepare(p, FORMATS["q4_k"].random(rng, p.n, p.k))}


_TENSOR_CORES = matmul_family(QuantizedGemm)
_CUDA_CORES = matmul_family(QuantizedGemm, is_tunable=False)
_REPACKED = replace(_TENSOR_CORES, sample=_sample_repacked, prepare=prepare)

BEST = "weights decoded to f16 in registers, for wgmma on sm_90a and mma elsewhere"
_ON_MMA = "weights decoded to f16 in registers, for mma"
_SCALAR = "CUDA cores; each weight is decoded to f32 once for several rows of x"
_ONE_WARP = GemmConfig.parse("mma,tile=32x32x256,part=32x32,stages=3")
_EIGHT_WARPS = GemmConfig.parse("mma,tile=64x128x256,part=64x16,stages=3")


def _row(
    name: str, more: str, how: str, family: Family[Any] = _TENSOR_CORES, weights: str = "Q4_K", **preset: Any
) -> Variant:
    takes = ["m", "n", "k", "dtype", *more.split()]
    return Variant(name, family, takes, f"y = x @ w.T, with {weights} weights", how, preset)


VARIANTS = (
    Variant(
        "QuantizedGemm",
        _TENSOR_CORES,
        ["m", "n", "k", "format", "dtype", "epilogue", "config", "strided", "batch_invariant", "fused_gate"],
        "y = epilogue(x @ w.T), with weights in any format",
        BEST,
        {"format": FORMATS["q4_0"]},
    ),
    _row("QuantizedGemmGgml", "", _SCALAR, _CUDA_CORES, on_cuda_cores=True),
    _row("QuantizedGemmGgmlTiled", "tile_m", _SCALAR, _CUDA_CORES, on_cuda_cores=True),
    _row("Q5KQuantizedGemm", "config", BEST, weights="Q5_K", format=FORMATS["q5_k"]),
    _row("Q6KQuantizedGemm", "config", BEST, weights="Q6_K", format=FORMATS["q6_k"]),
    _row("TensorCoreQ4KGemm", "", f"{_ON_MMA}; one warp a tile", config=_ONE_WARP),
    _row("MultiWarpTensorCoreQ4KGemm", "", f"{_ON_MMA}; eight warps a tile", config=_EIGHT_WARPS),
    _row("InterleavedWmmaQ4KGemm", "config", BEST, _REPACKED, "interleaved Q4_K", interleaved=True),
    _row("W4a16WmmaQ4KGemm", "config", BEST, _REPACKED, "multiplied-out Q4_K", format=MultipliedOut()),
    Variant(
        "Dp4aQ4KGemm",
        replace(GEMV, flops=lambda p: p.matmul.flops),
        ["m", "n", "k", "dtype"],
        "y = (xq * x_scale) @ w.T, with Q4_K weights",
        "the dp4a GEMV, once for each 16 rows",
        {"m": QuantizedGemm.m, "has_row_axis": True, "arithmetic": "dp4a", "takes_q8": True},
    ),
)
