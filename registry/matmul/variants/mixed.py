"""The mixed-precision GEMM, on a `Layer`: `x[m, k]` · `w`ᵀ → `y[m, n]`."""

from dataclasses import dataclass, replace
from typing import Any

from ptxgen import epilogue as ep
from ptxgen.errors import UsageError
from ptxgen.options import choice, count, flag, options_of, parsed
from ptxgen.registry.common.strides import strided_option
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Activations, GlobalMatrix
from ptxgen.registry.matmul.operands.codes import BlockScaledCodes, ScaledCodes
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.variants.family import fast_accumulation_option, is_auto, matmul_family
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import SCALE_TYPES
from ptxgen.registry.quantize.settings import Settings
from ptxgen.utils.names import fold
from ptxgen.variant import Variant

_FORMS = ("dense", "indexed", "contiguous", "masked")


@dataclass(frozen=True)
class Computation(Settings):
    """Which rows meet which weights, and what is promised of the accumulators."""

    form: str = choice("dense", "how the rows of x are laid out", _FORMS)
    f16_sums: bool = flag(
        False, "accumulate in f16 for a k-tile at a time, which is quicker on consumer cards"
    )
    batch_invariant: bool = flag(False, "a row's bits do not depend on how many rows there are")


@dataclass(frozen=True)
class MixedConfig(Settings):
    """The tuning, spelt as the dense GEMM's is: `mma,tile=64x128x128,stages=3,part=64x32,blocks=2`."""

    schedule: GemmConfig = parsed(
        GemmConfig("mma", 64, 64, 128, 3, 32, 32), "the dense GEMM's configuration", GemmConfig.parse
    )
    blocks: int = count(1, "the CTAs that an SM must have room for", at_most=16)

    @classmethod
    def _pairs(cls, text: str) -> list[tuple[str, Any]]:
        pairs = super()._pairs(text)
        own = [pair for pair in pairs if fold(pair[0]) == "blocks"]
        others = [pair for pair in pairs if pair not in own]
        shared = ",".join(name if value is True else f"{name}={value}" for name, value in others)
        return [("schedule", shared), *own]

    @property
    def merged(self) -> GemmConfig:
        return replace(self.schedule, blocks=max(self.blocks, self.schedule.blocks))

    def __str__(self) -> str:
        return super().__str__().removeprefix("schedule=")


def _parse_config(given: object) -> MixedConfig | None:
    if is_auto(given):
        return None
    return MixedConfig(given) if isinstance(given, GemmConfig) else MixedConfig.parse(given)


@dataclass(frozen=True)
class MixedGemm:
    m: int = count(128, "the max rows of x and y; any fewer will do at run time")
    layer: Layer = parsed(Layer(group=128), "such as n=4096,k=4096,weights=int4,group=128", Layer.parse)
    computation: Computation = parsed(
        Computation(), "such as form=indexed,batch_invariant", Computation.parse
    )
    epilogue: ep.Epilogue = ep.option()
    constant_weights: bool = flag(
        False, "no kernel in flight writes the weights, scales or zeros, so they may be read early"
    )
    config: MixedConfig | None = parsed(
        None, "such as mma,tile=64x128x128,part=64x32; by default the cost model's pick", _parse_config
    )
    strided: bool = strided_option("x, of y and of the epilogue's tensors")
    scale_first: bool = flag(
        False,
        "scale the weights before the MMA, rounding them to x's 16-bit type; with f16, scales are below 128",
    )
    fast_accumulation: bool = fast_accumulation_option()

    def __post_init__(self) -> None:
        layer, form, outputs = self.layer, self.computation.form, self.fused.graph.outputs.values()
        if layer.experts and form == "dense":
            raise UsageError("a layer with experts needs the form indexed, contiguous or masked.")
        if form in ("contiguous", "masked") and not layer.experts:
            raise UsageError(f"the form {form} needs a layer with experts.")
        if self.scale_first and (layer.scales_x or layer.scales == "none"):
            raise UsageError("scale_first is for scaled weights beside f16 or bf16.")
        if self.computation.f16_sums and layer.activations != "f16":
            raise UsageError("f16_sums is for f16 activations.")
        if layer.bias and "bias" not in self.fused.inputs:
            raise UsageError(
                "the layer has a bias, so an epilogue must read `bias`, as gelu(acc + bias) does."
            )
        if layer.experts and any(output.reduction for output in outputs):
            raise UsageError("a reduction would take in the rows that belong to no expert.")

    @property
    def fused(self) -> ep.Epilogue:
        adds_bias = self.layer.bias and self.epilogue == ep.Epilogue()
        return ep.Epilogue("acc + bias") if adds_bias else self.epilogue

    @property
    def matmul(self) -> Matmul:
        layer, form = self.layer, self.computation.form
        values = GlobalMatrix.of_rows("x", layer.x.stored, layer.x_bytes, self.strided)
        dtype = SCALE_TYPES[layer.x.scales]
        scales = GlobalMatrix.of_rows("x_scales", dtype, layer.groups(layer.x_group) * dtype.bytes)
        kind: Any = "masked" if form == "masked" else "grouped" if layer.experts else "dense"
        return Matmul(
            m=self.m,
            x=Activations(values, layer.x.operand, scales if layer.scales_x else None, layer.x_group),
            w=BlockScaledCodes.beside(layer) if layer.x.block else ScaledCodes.of(layer, self.scale_first),
            epilogue=self.fused,
            result=layer.result,
            rows=RowLayout(kind, layer.experts, gathered=form == "indexed"),
            config=self.config.merged if self.config else None,
            strided=self.strided,
            batch_invariant=self.computation.batch_invariant,
            constant_weights=self.constant_weights,
            f16_accumulators=self.computation.f16_sums,
            fast_accumulation=self.fast_accumulation,
            argument_order=("indices", "w", "groups"),
        )


VARIANTS = (
    Variant(
        "MixedGemm",
        matmul_family(MixedGemm),
        tuple(options_of(MixedGemm)),
        "y = epilogue(x @ w.T), with scaled int1 to int8, FP4 or FP8 weights and x of 4 to 16 bits",
        "weights widened in registers for wgmma or mma; each group's accumulators are scaled after the MMA",
    ),
)
