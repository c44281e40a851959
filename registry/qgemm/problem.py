"""What a quantised GEMM is asked to work out."""

from dataclasses import dataclass

from ptxgen import epilogue as ep
from ptxgen.dtypes import DType, f32, s32, s64
from ptxgen.errors import UsageError
from ptxgen.formats import WeightFormat
from ptxgen.formats.base import format_option
from ptxgen.options import choice, count, element_type, flag
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.problem import MOST_GROUPS, config_option
from ptxgen.registry.gemv.parameters import MOST_ROWS, Gemv
from ptxgen.registry.strides import strided_option

STEP = 256
"""The columns that are decoded together: 64 for each of the four lanes that share a row of weights."""
PIECE = 64
"""The columns of x that travel together: 16 of each lane's."""
PIECES = STEP // PIECE

ROUTINGS = ("contiguous", "indexed", "masked")
MOST_CHOSEN = 32


@dataclass(frozen=True)
class QuantizedGemm:
    m: int = count(128, "the most rows of x and y; any fewer will do at run time", at_most=MOST_ROWS)
    n: int = count(4096, "the rows of weights, and the columns of y", at_most=2**22)
    k: int = count(4096, "the columns of x, and the weights in each row", at_most=2**22)
    format: WeightFormat = format_option("q4_k")
    dtype: DType = element_type(f32, "of x and y")
    epilogue: ep.Epilogue = ep.option()
    config: GemmConfig | None = config_option("wgmma,tile=256x128x256,swap")
    strided: bool = strided_option("y and of the epilogue's tensors")
    experts: int = count(0, "the matrices in w", at_most=MOST_GROUPS)
    routing: str = choice("contiguous", "how the rows of x find their experts", ROUTINGS)
    top_k: int = count(2, "the experts that each row of x meets", at_most=MOST_CHOSEN)
    index_dtype: DType = element_type(s32, "of ids", (s32, s64))
    strided_inputs: bool = strided_option("x and of ids")
    row_per_id: bool = flag(False, "x has a row for each id, as a down projection's has, not for each token")
    tile_m: int = count(8, "the rows of x that each decoded weight serves", at_most=32)

    interleaved: bool = False
    """Whether `w` is `[k / STEP, n, bytes]`, so that a tile's step is one run of memory."""

    def __post_init__(self) -> None:
        self.format.for_rows_of(self.k)
        if self.experts * self.n >= 2**31:
            raise UsageError(f"the experts have {self.experts * self.n} rows in all; the limit is 2^31.")
        if self.experts and any(output.reduction for output in self.epilogue.graph.outputs.values()):
            raise UsageError("a reduction would take in the rows of no expert, so it cannot be fused.")

    @property
    def expert_axis(self) -> tuple[int, ...]:
        return (self.experts,) if self.experts else ()

    @property
    def is_masked(self) -> bool:
        return self.routing == "masked"

    @property
    def all_rows(self) -> int:
        return self.m * self.experts if self.is_masked else self.m

    @property
    def typical_rows(self) -> int:
        """Of each matrix of weights."""
        return -(-self.all_rows // max(self.experts, 1))

    @property
    def matrices(self) -> tuple[str, ...]:
        """The buffers of weights. A gated epilogue pairs the rows of two."""
        return self.as_gemv.projections[0].weights

    @property
    def columns(self) -> int:
        """Of the accumulator."""
        return self.n * self.epilogue.span

    @property
    def steps(self) -> int:
        return -(-self.k // STEP)

    @property
    def flops(self) -> int:
        return 2 * self.all_rows * self.columns * self.k

    @property
    def as_gemv(self) -> Gemv:
        """The same product, with the same buffers."""
        same = self.k, self.n, self.m, self.format, self.dtype, self.epilogue
        return Gemv(*same, strided=self.strided, has_row_axis=True)
