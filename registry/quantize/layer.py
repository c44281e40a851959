"""The description of a layer whose codes, scales and zero points are separate tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from ptxgen.dtypes import DType, bf16
from ptxgen.options import choice, count, flag
from ptxgen.registry.common.sizes import cdiv, round_up
from ptxgen.registry.quantize.numbers import FLOATS, INTEGERS, NUMBERS, SCALE_TYPES, ZERO_TYPES, Number
from ptxgen.registry.quantize.settings import Settings

MAX_MATRICES = 1024
"""The max experts, or groups of rows, in one product."""

_UP_TO_INT4 = (*INTEGERS,)[:4]
_WEIGHTS_FOR = {
    **dict.fromkeys(("f16", "bf16"), (*INTEGERS, "e2m1", "e4m3", "e5m2")),
    **dict.fromkeys(("e4m3", "e5m2"), (*_UP_TO_INT4, "e2m1", "e4m3", "e5m2")),
    "int8": (*INTEGERS,),
    "int4": _UP_TO_INT4,
    "mxfp8": ("e2m1", "e4m3", "e5m2"),
    **dict.fromkeys(("mxfp4", "nvfp4"), ("e2m1",)),
}
"""For each type of activations, the weight types that its MMA can represent exactly."""
_MAX_SIDE = 2**22
_MAX_INTEGER_K = 2**17 - 1


@dataclass(frozen=True)
class Layer(Settings):
    """How a layer is stored. A weight is `(value - zero) * scale * tensor_scale`, with the terms it has."""

    n: int = count(4096, "the rows of weights, and the columns of y", at_most=_MAX_SIDE)
    k: int = count(4096, "the columns of x, and the weights in each row", at_most=_MAX_SIDE)
    weights: str = choice("int4", "their type", _WEIGHTS_FOR["f16"])
    activations: str = choice("f16", "their type; below 16 bits they come with scales", list(_WEIGHTS_FOR))
    output: str = choice("auto", "the type of y; by default that of x, or bf16", ["auto", *FLOATS])
    scales: str = choice("f16", "how the weights' scales are stored", [*SCALE_TYPES, "none"])
    group: int = count(0, "the weights in a row that share a scale; 0 for all", 0, _MAX_SIDE)
    block: int = count(1, "the rows of weights that share their scales", at_most=_MAX_SIDE)
    tensor_scale: bool = flag(False, "each matrix has one more scale, an f32")
    zeros: str = choice("none", "how zero points are stored, one for each scale", [*ZERO_TYPES, "none"])
    x_group: int = count(0, "the activations in a row that share a scale; 0 for all", 0, _MAX_SIDE)
    bias: bool = flag(False, "add a vector to each row of y")
    experts: int = count(0, "how many matrices of weights there are; 0 for no such axis", 0, MAX_MATRICES)
    modest_scales: bool = flag(False, "a promise that every e8m0 scale is 2^-127, or from 2^-100 to 2^16")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "x_group", self.x_group or self.x.block)

    def _refusals(self) -> Mapping[str, object]:
        x, mma_k, fitting = self.activations, self.mma_k, _WEIGHTS_FOR[self.activations]
        usual = " or ".join(name for name in fitting if NUMBERS[name].bits in (4, 8))
        block, kind = self.x.block, self.x.scales
        return {
            f"{x} activations take {usual} weights with scales={kind},group={block}, "
            "and no other x_group.": block
            and (
                self.weights not in fitting
                or (self.scales, self.group, self.x_group or block) != (kind, block, block)
            ),
            f"{x} activations take {usual} weights, or narrower integers: no matrix instruction on them "
            f"can hold {self.weights} values.": self.weights not in fitting,
            f"with {x} activations a group is a power of two from {mma_k}, "
            "which is how many one matrix instruction sums.": not block
            and any(size and (size < mma_k or size & size - 1) for size in (self.group, self.x_group)),
            f"{x} activations have no scales, so no x_group.": self.x_group and not self.scales_x,
            f"{x} activations come two a byte, so k must be even.": self.x.bits == 4 and self.k % 2,
            "modest_scales is about e8m0 scales.": self.modest_scales and self.scales != "e8m0",
            "zero points are for integer weights.": self.zeros != "none" and self.w.mantissa,
            "group, block and zeros describe the scales, so those cannot be none.": self.scales == "none"
            and (self.group or self.block > 1 or self.zeros != "none"),
            "uint8 scales are multiples of another, so they need tensor_scale.": self.scales == "uint8"
            and not self.tensor_scale,
            f"s32 accumulators could overflow beyond k = {_MAX_INTEGER_K}; give the scales a group.": (
                x == "int8" and not (self.group or self.x_group) and self.k > _MAX_INTEGER_K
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
        return self.x.bits == 8 and self.x.mantissa > 0

    @property
    def x_bytes(self) -> int:
        """The bytes in a row of x."""
        return self.k * self.x.bits // 8

    @property
    def mma_k(self) -> int:
        """The k of one MMA."""
        return 256 // self.x.bits

    slice = mma_k  # This is its name in release 0.1.0.

    @property
    def padded_k(self) -> int:
        """k, padded so that a packed row of weights is a multiple of 16 bytes."""
        return round_up(self.k, self.w.run)

    @property
    def padded_n(self) -> int:
        """n, padded so that a row of scales or zero points of any type is a multiple of 16 bytes."""
        return round_up(self.n, 16)

    @property
    def matrices(self) -> tuple[int, ...]:
        """The shape of the experts' axis, which leads the weights and all their tables. It may be empty."""
        return (self.experts,) if self.experts else ()

    def groups(self, size: int) -> int:
        """How many groups of this size a row has."""
        return cdiv(self.k, size) if size else 1

    @property
    def stores_unsigned(self) -> bool:
        """Whether integer weights are packed with half their range added, which speeds up decoding."""
        return bool(self.x.mantissa) and not self.w.mantissa

    @property
    def shifts_weights(self) -> bool:
        """Whether each decoded weight needs a shift: a zero point, or with FP8 the packer's offset."""
        return self.zeros != "none" or (self.has_fp8_x and self.stores_unsigned)
