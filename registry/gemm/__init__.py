"""Dense GEMM: `a[m, k]` · `b[k, n]` → `c[m, n]`. `docs/gemm.md` is the guide to these files."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ptxgen import epilogue as ep
from ptxgen.dtypes import f16, f32
from ptxgen.epilogue.epilogue import activation_option
from ptxgen.options import Option, count, element_type, options_of
from ptxgen.registry.gemm import cuda_cores
from ptxgen.registry.gemm.build import gemm
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.cost import ranked
from ptxgen.registry.gemm.problem import Gemm
from ptxgen.registry.gemm.reference import limit, reference, sample
from ptxgen.variant import Family, Variant

_FAMILY = Family(Gemm, gemm, reference, sample, limit, lambda p: p.flops, ranked)
_SIZES = ("m", "n", "k")
_PRODUCT = "c = a b"
_TENSOR_CORES = "tensor cores: TMA and wgmma on sm_90a, cp.async and mma elsewhere"


def _own(name: str, field: Any) -> Option:
    """An option of one variant, declared as a family's fields are."""
    return Option(name, field.default, **field.metadata)


def _cuda_core_config(options: Mapping[str, Any]) -> GemmConfig:
    side, part = options["tile_size"], options.get("reg_block", 1)
    loads = 2 * part * part // side  # for each thread and each k
    depth = min(side, 32) if part == 1 else 16 if loads <= 1 and part <= 8 else 8
    return GemmConfig("fma", side, side, depth, 2, part, part)


_FLOAT = _own("dtype", element_type(f32, "of a, b and c"))
_AS_GIVEN = {"dtype": lambda options: options["dtype"]}

VARIANTS = (
    Variant(
        "Gemm",
        _FAMILY,
        tuple(options_of(Gemm)),
        "c = epilogue(a b); either operand transposed, in batches or groups, rows gathered",
        f"{_TENSOR_CORES}; CUDA cores for f32",
        {"dtype": f16},
    ),
    Variant(
        "GemmNaive",
        replace(_FAMILY, build=cuda_cores.naive),
        (*_SIZES, _FLOAT),
        _PRODUCT,
        "a thread for each output",
        _AS_GIVEN,
    ),
    Variant(
        "GemmTiled",
        _FAMILY,
        (*_SIZES, _FLOAT, _own("tile_size", count(32, "side of a shared-memory tile", at_most=32))),
        _PRODUCT,
        "shared-memory tiles, a thread for each output",
        {**_AS_GIVEN, "config": _cuda_core_config},
    ),
    Variant(
        "GemmOptimized",
        _FAMILY,
        (
            *_SIZES,
            _FLOAT,
            _own("tile_size", count(128, "side of a shared-memory tile", at_most=256)),
            _own(
                "reg_block", count(8, "side of a thread's block of outputs; it divides tile_size", at_most=12)
            ),
        ),
        _PRODUCT,
        "double-buffered shared-memory tiles, reg_block x reg_block outputs a thread",
        {**_AS_GIVEN, "config": _cuda_core_config},
    ),
    Variant(
        "GemmTensorCore",
        _FAMILY,
        (*_SIZES, "transpose_b", "config"),
        "c = a b, with the f32 operands narrowed to tf32",
        _TENSOR_CORES,
        {"tf32": True},
    ),
    Variant(
        "GemmFp16TensorCore",
        _FAMILY,
        (*_SIZES, "transpose_b", "config"),
        "c = a b, from f16 operands to f32",
        _TENSOR_CORES,
        {"dtype": f16, "out_dtype": f32},
    ),
    Variant(
        "GemmBiasActivation",
        _FAMILY,
        (*_SIZES, _FLOAT, _own("activation", activation_option("relu")), "transpose_b", "config"),
        "c = activation(a b + bias)",
        "CUDA cores for f32, tensor cores for f16 and bf16; one launch",
        {**_AS_GIVEN, "epilogue": lambda options: ep.Epilogue(f"{options['activation']}(acc + bias)")},
    ),
)
