"""What a mixed-precision GEMM is asked to work out, and how: the layer, the computation and the tuning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ptxgen import epilogue as ep
from ptxgen.dtypes import DType, bf16, e4m3, e5m2, f16, f32, s8, u8
from ptxgen.errors import UsageError
from ptxgen.names import fold
from ptxgen.options import choice, count, flag, parsed
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.problem import MOST_GROUPS
from ptxgen.registry.mixed.settings import Settings


class Number(NamedTuple):
    """A type of weights or activations."""

    bits: int
    operand: str
    """As `mma` spells it."""
    stored: DType
    """The element of a buffer that holds them."""
    mantissa: int = 0
    """Bits; an integer has none."""

    @property
    def bias(self) -> int:
        """Of a float's exponent."""
        return (1 << self.bits - self.mantissa - 2) - 1


NUMBERS = {
    "f16": Number(16, "f16", f16, 10),
    "bf16": Number(16, "bf16", bf16, 7),
    "e4m3": Number(8, "e4m3", e4m3, 3),
    "e5m2": Number(8, "e5m2", e5m2, 2),
    "e2m1": Number(4, "e2m1", u8, 1),
    "int8": Number(8, "s8", s8),
    "int4": Number(4, "s4", u8),
}
FLOATS = {"f32": f32, "f16": f16, "bf16": bf16}
SCALE_TYPES = {**FLOATS, "e4m3": e4m3, "e8m0": u8, "uint8": u8}
ZERO_TYPES = {"int8": s8, **FLOATS}

_WEIGHTS_FOR = {
    **dict.fromkeys(("f16", "bf16"), ("int4", "int8", "e2m1", "e4m3", "e5m2")),
    **dict.fromkeys(("e4m3", "e5m2"), ("int4", "e2m1", "e4m3", "e5m2")),
    "int8": ("int4", "int8"),
    "int4": ("int4",),
}
"""The weights whose every value a matrix instruction on these activations can take exactly."""
_LARGEST_SIDE = 2**22
_LONGEST_INTEGER_SUM = 2**17 - 1


@dataclass(frozen=True)
class Layer(Settings):
    """The data. A weight is `(value - zero) * scale * tensor_scale`, of which the layer may lack some."""

    n: int = count(4096, "the rows of weights, and the columns of y", at_most=_LARGEST_SIDE)
    k: int = count(4096, "the columns of x, and the weights in each row", at_most=_LARGEST_SIDE)
    weights: str = choice("int4", "their type", _WEIGHTS_FOR["f16"])
    activations: str = choice("f16", "their type; below 16 bits they come with scales", list(_WEIGHTS_FOR))
    output: str = choice("auto", "the type of y; by default that of x, or bf16", ["auto", *FLOATS])
    scales: str = choice("f16", "how the weights' scales are stored", [*SCALE_TYPES, "none"])
    group: int = count(0, "the weights in a row that share a scale; 0 for all", 0, _LARGEST_SIDE)
    block: int = count(1, "the rows of weights that share their scales", at_most=_LARGEST_SIDE)
    tensor_scale: bool = flag(False, "each matrix has one more scale, an f32")
    zeros: str = choice("none", "how zero points are stored, one for each scale", [*ZERO_TYPES, "none"])
    x_group: int = count(0, "the activations in a row that share a scale; 0 for all", 0, _LARGEST_SIDE)
    bias: bool = flag(False, "add a vector to each row of y")
    experts: int = count(0, "how many matrices of weights there are; 0 for no such axis", 0, MOST_GROUPS)

    def _refusals(self) -> Mapping[str, object]:
        x, least, fitting = self.activations, self.slice, _WEIGHTS_FOR[self.activations]
        return {
            f"{x} activations take {' or '.join(fitting)} weights: no matrix instruction on them can hold "
            f"{self.weights} values.": self.weights not in fitting,
            f"with {x} activations a group is a power of two from {least}, "
            "which is how many one matrix instruction sums.": any(
                size and (size < least or size & size - 1) for size in (self.group, self.x_group)
            ),
            f"{x} activations have no scales, so no x_group.": self.x_group and not self.scales_x,
            "int4 activations come two a byte, so k must be even.": self.x.bits == 4 and self.k % 2,
            "zero points are for integer weights.": self.zeros != "none" and self.w.mantissa,
            "group, block and zeros describe the scales, so those cannot be none.": self.scales == "none"
            and (self.group or self.block > 1 or self.zeros != "none"),
            "uint8 scales are multiples of another, so they need tensor_scale.": self.scales == "uint8"
            and not self.tensor_scale,
            f"s32 sums could overflow beyond k = {_LONGEST_INTEGER_SUM}; give the scales a group.": (
                x == "int8" and not (self.group or self.x_group) and self.k > _LONGEST_INTEGER_SUM
            ),
        }

    @property
    def x(self) -> Number:
        return NUMBERS[self.activations]

    @property
    def w(self) -> Number:
        return NUMBERS[self.weights]

    @property
    def result(self) -> DType:
        return FLOATS.get(self.output) or FLOATS.get(self.activations, bf16)

    @property
    def scales_x(self) -> bool:
        return self.x.bits < 16

    @property
    def has_fp8_x(self) -> bool:
        return self.scales_x and self.x.mantissa > 0

    @property
    def x_bytes(self) -> int:
        """Of a row."""
        return self.k * self.x.bits // 8

    @property
    def slice(self) -> int:
        """How much of k one matrix instruction sums."""
        return 256 // self.x.bits

    @property
    def padded_k(self) -> int:
        """A packed row of weights is whole 16 bytes."""
        return self.k + -self.k % (128 // self.w.bits)

    @property
    def padded_n(self) -> int:
        """So is a row of scales or zero points, whatever their type."""
        return self.n + -self.n % 16

    @property
    def matrices(self) -> tuple[int, ...]:
        """The leading axis of the weights and of all that goes with them."""
        return (self.experts,) if self.experts else ()

    def groups(self, size: int) -> int:
        """In a row."""
        return -(-self.k // size) if size else 1

    @property
    def stores_unsigned(self) -> bool:
        """Whether integer weights are packed with half their range added, to make floats of cheaply."""
        return bool(self.x.mantissa) and not self.w.mantissa

    @property
    def shifts_weights(self) -> bool:
        """Whether something must come off each decoded weight: beside FP8, the half that was added."""
        return self.zeros != "none" or (self.has_fp8_x and self.stores_unsigned)


@dataclass(frozen=True)
class Computation(Settings):
    """Which rows meet which weights, and what is promised of the sums."""

    form: str = choice(
        "dense",
        "how the rows of x are laid out",
        ("dense", "indexed", "contiguous", "masked"),
    )
    f16_sums: bool = flag(False, "sum in f16 for a step at a time, which is quicker on consumer cards")
    batch_invariant: bool = flag(False, "a row's bits do not depend on how many rows there are")


@dataclass(frozen=True)
class MixedConfig(Settings):
    """The tuning, spelt as the dense GEMM's is: `mma,tile=64x128x128,stages=3,part=64x32,blocks=2`."""

    schedule: GemmConfig = parsed(
        GemmConfig("mma", 64, 64, 128, 3, 32, 32), "the dense GEMM's configuration", GemmConfig.parse
    )
    blocks: int = count(1, "the blocks that a multiprocessor must have room for", at_most=16)

    @classmethod
    def _pairs(cls, text: str) -> list[tuple[str, Any]]:
        pairs = super()._pairs(text)
        own = [pair for pair in pairs if fold(pair[0]) == "blocks"]
        shared = [
            name if value is True else f"{name}={value}" for name, value in pairs if (name, value) not in own
        ]
        return [("schedule", ",".join(shared)), *own]

    def __str__(self) -> str:
        return super().__str__().removeprefix("schedule=")


def is_for_few_rows(c: GemmConfig) -> bool:
    """On `mma`, the weights are the 16-row operand only in `few_rows/`."""
    return c.engine == "mma" and c.swap


def _parse_config(given: object) -> MixedConfig | None:
    if given is None or str(given).strip().lower() == "auto":
        return None
    return MixedConfig(given) if isinstance(given, GemmConfig) else MixedConfig.parse(given)


@dataclass(frozen=True)
class MixedGemm:
    m: int = count(128, "the most rows of x and y; any fewer will do at run time")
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

    def __post_init__(self) -> None:
        layer, form, outputs = self.layer, self.computation.form, self.tail.graph.outputs.values()
        refusals = {
            "a layer with experts needs the form indexed, contiguous or masked.": layer.experts
            and form == "dense",
            f"the form {form} needs a layer with experts.": form in ("contiguous", "masked")
            and not layer.experts,
            "f16_sums is for f16 activations.": self.computation.f16_sums and layer.activations != "f16",
            "the layer has a bias, so an epilogue must read `bias`, as gelu(acc + bias) does.": layer.bias
            and "bias" not in self.tail.inputs,
            "a reduction would take in the rows that belong to no expert.": layer.experts
            and any(output.reduction for output in outputs),
        }
        for reason, broken in refusals.items():
            if broken:
                raise UsageError(reason)

    @property
    def tail(self) -> ep.Epilogue:
        return (
            ep.Epilogue("acc + bias") if self.layer.bias and self.epilogue == ep.Epilogue() else self.epilogue
        )

    @property
    def is_masked(self) -> bool:
        return self.computation.form == "masked"

    @property
    def gathers(self) -> bool:
        return self.computation.form == "indexed"

    @property
    def groups(self) -> int:
        """How many experts share out the rows by `offsets`."""
        return 0 if self.is_masked else self.layer.experts

    @property
    def batch(self) -> tuple[int, ...]:
        """The leading axis of x and y."""
        return self.layer.matrices if self.is_masked else ()

    @property
    def folds_each_step(self) -> bool:
        """Whether the matrix instructions' sums have to be scaled into f32 ones before k is through."""
        return bool(self.layer.group or self.layer.x_group or self.computation.f16_sums)

    def span(self, tile_k: int) -> int:
        """How much of k is summed between two folds."""
        return min(size for size in (self.layer.group, self.layer.x_group, tile_k) if size)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.layer.n * self.layer.k * (self.layer.experts if self.is_masked else 1)
