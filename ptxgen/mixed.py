"""Describing and packing the layers of `MixedGemm`. `docs/reference/weights.md` is the guide."""

from ptxgen.registry.matmul.variants.mixed import Computation, MixedConfig
from ptxgen.registry.quantize.checkpoints import from_awq, from_gptq
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.packing import pack, pack_int4
from ptxgen.registry.quantize.quantization_config import from_checkpoint

__all__ = [
    "Computation",
    "Layer",
    "MixedConfig",
    "from_awq",
    "from_checkpoint",
    "from_gptq",
    "pack",
    "pack_int4",
]
