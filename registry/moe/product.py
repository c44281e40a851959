"""The product that `ops.moe` launches: any weights, gate and up in any arrangement, few tokens or many."""

from dataclasses import dataclass, replace

from ptxgen import epilogue as ep
from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import DType, bf16, f16, f32, s32, s64
from ptxgen.errors import UsageError
from ptxgen.formats import WeightFormat
from ptxgen.options import choice, count, element_type, flag, optional_type, parsed
from ptxgen.ptx import Builder
from ptxgen.registry.common.strides import strided_option
from ptxgen.registry.matmul.build import matmul
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Activations, GlobalMatrix
from ptxgen.registry.matmul.operands.base import WeightOperand
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.operands.codes import ScaledCodes
from ptxgen.registry.matmul.operands.dense import DenseWeights, RegisterWeights
from ptxgen.registry.matmul.operands.packed import PackedRows
from ptxgen.registry.matmul.operands.paired import Paired
from ptxgen.registry.matmul.problem import Arithmetic, GemvOptions, Matmul
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.variants.family import config_option, matmul_family
from ptxgen.registry.moe.router import MAX_TOP_K
from ptxgen.registry.moe.tiles import configurations
from ptxgen.registry.quantize.layer import MAX_MATRICES, Layer
from ptxgen.registry.quantize.weight import parse_scheme

_MAX_SIDE = 2**22
_KINDS = {
    "chosen": "chosen",
    "summed": "summed",
    "indexed": "grouped",
    "contiguous": "grouped",
    "masked": "masked",
}


@dataclass(frozen=True)
class ExpertMatmul:
    m: int = count(8, "the most tokens, or with sorted routing the most rows")
    n: int = count(1024, "the columns of y", at_most=_MAX_SIDE)
    k: int = count(4096, "the columns of x", at_most=_MAX_SIDE)
    experts: int = count(8, "the matrices in w", at_most=MAX_MATRICES)
    routing: str = choice("chosen", "how the rows of x find their experts", list(_KINDS))
    top_k: int = count(2, "the ids that each token has, unless they are sorted", at_most=MAX_TOP_K)
    scheme: WeightFormat | Layer = parsed(
        parse_scheme("q4_k"), "a format, or a scheme such as weights=int4,group=128", parse_scheme
    )
    gate_up: str = choice(
        "apart",
        "where a gated epilogue finds the two: w_gate and w_up, or w",
        ("apart", "halves", "alternate"),
    )
    dtype: DType = element_type(bf16, "the type of y, and of x unless sorted rows come quantised")
    scaled_x: bool = flag(False, "with sorted routing, each row of a 16-bit x comes with a scale")
    f32_x: bool = flag(False, "with unsorted routing, x is f32 whatever dtype is")
    index_dtype: DType = element_type(s32, "the type of ids", (s32, s64))
    matrix_bias: DType | None = optional_type("the type of a summed product's bias for each expert, if any")
    epilogue: ep.Epilogue = ep.option()
    config: GemmConfig | None = config_option("wgmma,tile=8x64x256,stages=4,blocks=3,swap")
    strided: bool = strided_option("x, of the routing, of y and of the epilogue's tensors")
    scale_first: bool = flag(False, "scale the weights before the MMA, rounding them to x's 16-bit type")
    arithmetic: Arithmetic = choice(
        "fastest", "with GGUF blocks, f16 keeps small values of x beside an outlier", ("fastest", "f16")
    )
    settled: bool = flag(
        False, "another product on the same ids or offsets is launched between their writer and this"
    )

    def __post_init__(self) -> None:
        layer = self._layer
        if self.experts * self.n * self.epilogue.span >= 2**31:
            raise UsageError("the experts have 2^31 rows or more in all, which is past the limit.")
        if any(output.reduction for output in self.epilogue.graph.outputs.values()):
            raise UsageError("a reduction would take in the rows of no expert, so it cannot be fused.")
        if self.routing != "summed" and self.matrix_bias:
            raise UsageError("matrix_bias is for summed routing. Otherwise the epilogue adds a bias.")
        if self.scaled_x if self._is_unsorted else self.f32_x:
            raise UsageError("scaled_x is for sorted routing, and f32_x for unsorted.")
        if self.routing == "summed" and self.epilogue.span > 1:
            raise UsageError("summed routing is for the down product, so it takes no gated epilogue.")
        if self.scale_first and (layer is None or layer.scales_x or layer.scales == "none"):
            raise UsageError("scale_first is for scaled weights beside f16 or bf16.")
        if self.scaled_x and (layer.scales_x if layer else not self._is_dense):
            raise UsageError("scaled_x is for a 16-bit x that goes to the tensor cores as it is.")
        if layer and self._is_paired and self.gate_up == "halves" and self.n % 16:
            raise UsageError(f"the halves of a scheme's weights have a multiple of 16 rows, not {self.n}.")

    @property
    def _is_unsorted(self) -> bool:
        return self.routing in ("chosen", "summed")

    @property
    def _x_type(self) -> DType:
        return f32 if self.f32_x else self.dtype

    @property
    def _is_paired(self) -> bool:
        return self.epilogue.span > 1 and self.gate_up != "alternate"

    @property
    def _rows_each(self) -> int:
        return self.n if self._is_paired else self.n * self.epilogue.span

    @property
    def _layer(self) -> Layer | None:
        if not isinstance(self.scheme, Layer):
            return None
        if not (self.scheme.scales_x or self._is_unsorted) and self.dtype == f32:
            raise UsageError(
                "beside a scheme, sorted rows are not f32. Narrow them to f16, and say scaled_x."
            )
        floats = "f16" if self._x_type == f32 else self.dtype.name
        activations = self.scheme.activations if self.scheme.scales_x else floats
        return replace(self.scheme, n=self._rows_each, k=self.k, experts=0, activations=activations)

    @property
    def _is_dense(self) -> bool:
        is_exact = self.dtype == f16 or not self.f32_x
        return (
            isinstance(self.scheme, WeightFormat)
            and takes_tensor_cores(self.scheme, self.dtype, self.k)
            and is_exact
        )

    @property
    def matmul(self) -> Matmul:
        rows = RowLayout(
            _KINDS[self.routing],  # type: ignore[arg-type]
            self.experts,
            gathered=self.routing == "indexed",
            index_dtype=self.index_dtype,
            top_k=self.top_k if self._is_unsorted else 1,
            strided_ids=self.strided,
            bias_dtype=self.matrix_bias,
            settled=self.settled,
        )
        return Matmul(
            m=self.m,
            x=self._activations,
            w=self._weights,
            epilogue=self.epilogue,
            result=self.dtype,
            rows=rows,
            config=self.config,
            strided=self.strided,
            group_strides=True,
            gemv=GemvOptions(self.arithmetic),
            # The product before this one has waited for every earlier kernel, and writes no weights.
            constant_weights=self.settled and self.routing == "summed",
        )

    @property
    def _activations(self) -> Activations:
        layer, dtype = self._layer, self._x_type
        values = GlobalMatrix.of_rows("x", dtype, self.k * dtype.bytes, self.strided)
        if self._is_unsorted and layer and (layer.scales_x or dtype == f32):
            return Activations(values, layer.x.operand, group=layer.x_group, codes=layer.activations)
        if self.f32_x and self._is_dense:
            return Activations(values, "f16", codes="f16")
        if layer and layer.scales_x:
            codes = GlobalMatrix.of_rows("x", layer.x.stored, layer.x_bytes, self.strided)
            scales = GlobalMatrix.of_rows("x_scales", f32, layer.groups(layer.x_group) * f32.bytes)
            return Activations(codes, layer.x.operand, scales, layer.x_group)
        row_scales = GlobalMatrix.of_rows("x_scales", f32, f32.bytes) if self.scaled_x else None
        return Activations(values, dtype.name, row_scales)

    @property
    def _weights(self) -> WeightOperand:
        each: PackedRows
        is_halved = self._is_paired and self.gate_up == "halves"
        if layer := self._layer:
            each = ScaledCodes.of(layer, self.scale_first)
        elif self._is_dense:
            kind = RegisterWeights if self.scaled_x or self.f32_x else DenseWeights
            each = kind(self._rows_each, self.k, GlobalMatrix("w", self.dtype, self.k))
        else:
            assert isinstance(self.scheme, WeightFormat)
            self.scheme.for_rows_of(self.k)
            names = ("w_gate", "w_up") if self._is_paired else ("w",)
            rows, x_by_rows = self.n * self.epilogue.span, self.routing != "masked"
            return BlockWeights(rows, self.k, self.scheme, names, halves=is_halved, x_by_rows=x_by_rows)
        return Paired.of(each, is_halved) if self._is_paired else each


def takes_tensor_cores(format: WeightFormat, x: DType, k: int) -> bool:
    """Whether these are plain weights that an MMA takes as they are."""
    return format.storage == x and x.bits == 16 and k * x.bytes % VECTOR_BYTES == 0


def _build(b: Builder, p: ExpertMatmul) -> None:
    problem = p.matmul
    matmul(b, problem if p.config else replace(problem, config=configurations(problem, b.target)[0]))


PRODUCT = replace(
    matmul_family(ExpertMatmul),
    build=_build,
    configurations=lambda p, target: configurations(p.matmul, target),
)
