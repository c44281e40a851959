"""What a GEMV is asked to do."""

from dataclasses import dataclass
from typing import Literal

from ptxgen import epilogue as ep
from ptxgen.dtypes import DType, f32
from ptxgen.errors import UsageError
from ptxgen.formats import WeightFormat
from ptxgen.formats.base import format_option
from ptxgen.options import choice, count, element_type, flag, real
from ptxgen.registry.strides import strided_option

PASS_ROWS = 16
"""The rows of x that one pass over the weights serves."""
MOST_ROWS = 65535 * PASS_ROWS
ARITHMETIC = ("fastest", "f16", "f32")
"""Those that users may choose. The presets that round x to int8 have "dp4a"."""


@dataclass(frozen=True)
class Projection:
    """One output: its matrix (or its gate and up matrices) and its tail."""

    weights: tuple[str, ...]
    format: WeightFormat
    n: int
    epilogue: ep.Epilogue


@dataclass(frozen=True)
class Gemv:
    k: int = count(4096, "the length of x, and of each row of weights", at_most=2**24)
    n: int = count(4096, "the rows of weights, and the length of y", at_most=2**29)
    m: int = count(1, "the most rows of x; the weights are read once for each 16", at_most=MOST_ROWS)
    format: WeightFormat = format_option("q4_k")
    dtype: DType = element_type(f32, "of x and y")
    epilogue: ep.Epilogue = ep.option()
    norm: bool = flag(False, "apply RMSNorm, with weights gamma, to x first")
    epsilon: float = real(1e-5, "added to the mean square in the norm")
    gamma_dtype: DType = element_type(f32, "of gamma")
    constant_weights: bool = flag(
        False, "no kernel in flight writes the weights, so on sm_90 and later they may be read early"
    )
    arithmetic: str = choice(
        "fastest",
        "with quantised weights, f16 and f32 keep small values of x beside an outlier",
        ARITHMETIC,
    )
    strided: bool = strided_option("y and of the epilogue's tensors")
    num_warps: int = count(8, "the warps that share a row", at_most=16)
    outputs_per_block: int = count(16, "the rows of weights that a block takes at a time", at_most=16)
    kv_dim: int = count(1024, "the rows of w_k and of w_v", at_most=2**29)
    k_format: WeightFormat = format_option("q4_k", "how w_k is stored")
    v_format: WeightFormat = format_option("q4_k", "how w_v is stored")

    outputs: Literal["y", "gate_up", "qkv"] = "y"
    has_row_axis: bool = False
    takes_q8: bool = False
    """Whether the caller quantises x, for dp4a."""
    exact_warps: bool = False
    """Whether `num_warps` is the user's wish, or only the most that the plan may use."""
    x_in_shared: Literal["any", "whole", "chunks"] = "any"
    spread: bool = True
    """Whether the four lanes of a row take different super-blocks, which avoids bank conflicts."""

    def __post_init__(self) -> None:
        for projection in self.projections:
            projection.format.for_rows_of(self.k)
        if self.outputs != "y" and self.epilogue.span > 1:
            raise UsageError("a gated epilogue needs w_gate and w_up; use QuantizedGemv for it.")
        if not self.norm and (self.epsilon, self.gamma_dtype) != (Gemv.epsilon, Gemv.gamma_dtype):
            raise UsageError("epsilon and gamma_dtype belong to the norm; set norm, or leave them out.")

    @property
    def projections(self) -> list[Projection]:
        if self.outputs == "y":
            weights = ("w_gate", "w_up") if self.epilogue.span > 1 else ("w",)
            return [Projection(weights, self.format, self.n, self.epilogue)]
        if self.outputs == "gate_up":
            return [self._named(name, self.format, self.n) for name in ("gate", "up")]
        return [
            self._named("q", self.format, self.n),
            self._named("k", self.k_format, self.kv_dim),
            self._named("v", self.v_format, self.kv_dim),
        ]

    @property
    def weight_bytes(self) -> int:
        return sum(len(each.weights) * each.n * each.format.row_bytes(self.k) for each in self.projections)

    def _named(self, name: str, format: WeightFormat, n: int) -> Projection:
        """One of several: y becomes q, w becomes w_q, bias becomes bias_q, and so on."""
        names = {other: f"{other}_{name}" for other in (*self.epilogue.inputs, *self.epilogue.outputs)}
        return Projection((f"w_{name}",), format, n, self.epilogue.renamed(**names | {"y": name}))
