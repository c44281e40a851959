"""The dense GEMMs: `a[m, k]` · `b[k, n]` → `c[m, n]`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from ptxgen import epilogue as ep
from ptxgen.dtypes import DType, bf16, e4m3, e5m2, f16, f32, parse_dtype, s8, s32, s64
from ptxgen.epilogue.epilogue import activation_option
from ptxgen.errors import UsageError
from ptxgen.options import Option, choice, count, element_type, flag, options_of, parsed
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Activations, GlobalMatrix
from ptxgen.registry.matmul.operands.dense import DenseWeights
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.variants.baselines import naive_gemm
from ptxgen.registry.matmul.variants.family import (
    config_option,
    fast_accumulation_option,
    is_auto,
    matmul_family,
)
from ptxgen.registry.quantize.layer import MAX_MATRICES
from ptxgen.variant import Variant

OPERAND_TYPES = (f32, f16, bf16, e4m3, e5m2, s8)
RESULT_TYPES = (*OPERAND_TYPES, s32)

_USUAL_RESULTS = {e4m3: bf16, e5m2: bf16, s8: s32}


def _parse_result(given: object) -> DType | None:
    dtype = None if is_auto(given) else parse_dtype(given)
    if dtype and dtype not in RESULT_TYPES:
        raise UsageError(f"expected one of {', '.join(map(str, RESULT_TYPES))}, not {dtype}.")
    return dtype


@dataclass(frozen=True)
class Gemm:
    m: int = count(128, "the max rows of a and c; any fewer will do at run time")
    n: int = count(256, "columns of b and c")
    k: int = count(256, "columns of a, rows of b")
    dtype: DType = element_type(f32, "the type of a and b", OPERAND_TYPES)
    out_dtype: DType | None = parsed(
        None, "the type of c; by default dtype, but bf16 for FP8, s32 for s8", _parse_result
    )
    transpose_a: bool = flag(False, "a is stored as [k, m]")
    transpose_b: bool = flag(False, "b is stored as [n, k], like a linear layer's weights")
    tf32: bool = flag(False, "narrow f32 operands to tf32, for the tensor cores")
    batch: int = count(0, "the max matrices along a leading axis of a, b and c; 0 for no such axis", 0)
    groups: int = count(
        0, "b has this many matrices; rows offsets[g] to offsets[g+1] meet b[g]", 0, MAX_MATRICES
    )
    gather: bool = flag(False, "row i of the product takes row indices[i] of a, or zeros if there is none")
    index_dtype: DType = element_type(s32, "the type of offsets and indices", (s32, s64))
    strided: bool = flag(False, "take the strides of rows and matrices at run time")
    align: int = choice(16, "bytes that every address and stride is a multiple of", (1, 2, 4, 8, 16))
    batch_invariant: bool = flag(False, "a row's bits do not depend on how many rows there are")
    epilogue: ep.Epilogue = ep.option()
    config: GemmConfig | None = config_option("wgmma,tile=128x256x64,stages=4")
    fast_accumulation: bool = fast_accumulation_option()

    def __post_init__(self) -> None:
        if self.tf32 and self.dtype != f32:
            raise UsageError("tf32 is for f32 operands.")
        if self.batch and self.groups:
            raise UsageError("a GEMM has a batch or groups, not both.")
        if self.index_dtype != s32 and not (self.groups or self.gather):
            raise UsageError("index_dtype has no effect without groups or gather.")
        if self.gather and (self.batch or self.transpose_a):
            reason = "gathering takes the rows of one a, as they are stored"
            raise UsageError(f"{reason}: no batch and no transpose_a.")
        if self.result == s32 and (self.dtype != s8 or self.epilogue != ep.Epilogue()):
            reason = "an s32 result is the plain product of s8 operands"
            raise UsageError(f"{reason}; for an epilogue, choose a float out_dtype.")

    @property
    def result(self) -> DType:
        return self.out_dtype or _USUAL_RESULTS.get(self.dtype, self.dtype)

    @property
    def fused(self) -> ep.Epilogue:
        """The epilogue. If its only output is `y`, that is renamed `c`."""
        fused = self.epilogue.renamed(y="c") if self.epilogue.outputs == ("y",) else self.epilogue
        # Stating an 8-bit type makes the reference round to it.
        tensors = [name for name, output in fused.graph.outputs.items() if not output.reduction]
        return fused.typed(**dict.fromkeys(tensors, self.result)) if self.result.bits == 8 else fused

    @property
    def matmul(self) -> Matmul:
        a = self._operand("a", self.m, not self.transpose_a, self.strided or self.transpose_a)
        b = self._operand("b", self.n, self.transpose_b, self.strided)
        kind: Any = "batched" if self.batch else "grouped" if self.groups else "dense"
        return Matmul(
            m=self.m,
            x=Activations(a, "tf32" if self.tf32 else self.dtype.name),
            w=DenseWeights(self.n, self.k, b),
            epilogue=self.fused,
            result=self.result,
            rows=RowLayout(kind, self.batch or self.groups, self.gather, self.index_dtype),
            config=self.config,
            strided=self.strided,
            alignment=self.align,
            batch_invariant=self.batch_invariant,
            fast_accumulation=self.fast_accumulation,
        )

    def _operand(self, name: str, outer: int, k_major: bool, strided: bool) -> GlobalMatrix:
        align = max(self.align, self.dtype.bytes)
        row_bytes = (self.k if k_major else outer) * self.dtype.bytes
        alignment = align if self.strided else math.gcd(align, row_bytes)
        return GlobalMatrix(name, self.dtype, self.k, alignment, strided, k_major)


_FAMILY = matmul_family(Gemm)
_PRODUCT = "c = a b"
_FROM_TF32 = "c = a b, with the f32 operands narrowed to tf32"
_FROM_F16 = "c = a b, from f16 operands to f32"
_TENSOR_CORES = "tensor cores: TMA and wgmma on sm_90a, cp.async and mma elsewhere"


def _own(name: str, field: Any) -> Option:
    """An option of one variant, declared as a family's fields are."""
    return Option(name, field.default, **field.metadata)


def _cuda_core_config(options: Mapping[str, Any]) -> GemmConfig:
    side, part = options["tile_size"], options.get("reg_block", 1)
    loads = 2 * part * part // side  # These are for each thread and each k.
    depth = min(side, 32) if part == 1 else 16 if loads <= 1 and part <= 8 else 8
    return GemmConfig("fma", side, side, depth, 2, part, part)


def _row(name: str, more: list[str | Option], maths: str, schedule: str, **preset: Any) -> Variant:
    """A variant that takes m, n, k and `more`."""
    given_type = {"dtype": itemgetter("dtype")} if _FLOAT in more else {}
    return Variant(name, _FAMILY, ("m", "n", "k", *more), maths, schedule, given_type | preset)


_FLOAT = _own("dtype", element_type(f32, "the type of a, b and c"))
_SMALL_TILE = _own("tile_size", count(32, "side of a shared-memory tile", at_most=32))
_LARGE_TILE = _own("tile_size", count(128, "side of a shared-memory tile", at_most=256))
_THREAD_TILE = count(8, "side of a thread's block of outputs; it divides tile_size", at_most=12)
_TUNABLE: list[str | Option] = ["transpose_b", "config"]

VARIANTS = (
    Variant(
        "Gemm",
        _FAMILY,
        tuple(options_of(Gemm)),
        "c = epilogue(a b); either operand transposed, in batches or groups, rows gathered",
        f"{_TENSOR_CORES}; CUDA cores for f32",
        {"dtype": f16},
    ),
    replace(
        _row("GemmNaive", [_FLOAT], _PRODUCT, "a thread for each output"),
        family=replace(_FAMILY, build=lambda b, p: naive_gemm(b, p.m, p.n, p.k, p.dtype)),
    ),
    _row(
        "GemmTiled",
        [_FLOAT, _SMALL_TILE],
        _PRODUCT,
        "shared-memory tiles, a thread for each output",
        config=_cuda_core_config,
    ),
    _row(
        "GemmOptimized",
        [_FLOAT, _LARGE_TILE, _own("reg_block", _THREAD_TILE)],
        _PRODUCT,
        "double-buffered shared-memory tiles, reg_block x reg_block outputs a thread",
        config=_cuda_core_config,
    ),
    _row("GemmTensorCore", _TUNABLE, _FROM_TF32, _TENSOR_CORES, tf32=True),
    _row("GemmFp16TensorCore", _TUNABLE, _FROM_F16, _TENSOR_CORES, dtype=f16, out_dtype=f32),
    _row(
        "GemmBiasActivation",
        [_FLOAT, _own("activation", activation_option("relu")), *_TUNABLE],
        "c = activation(a b + bias)",
        "CUDA cores for f32, tensor cores for f16 and bf16; one launch",
        epilogue=lambda options: ep.Epilogue(f"{options['activation']}(acc + bias)"),
    ),
)
