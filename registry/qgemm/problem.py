"""What a quantised GEMM is asked to work out."""

from dataclasses import dataclass

from ptxgen import epilogue as ep
from ptxgen.dtypes import DType, f32
from ptxgen.formats import WeightFormat, format_option
from ptxgen.options import count, element_type
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.problem import config_option
from ptxgen.registry.gemv.parameters import MOST_ROWS, Gemv

STEP = 256
"""The columns that are decoded together: 64 for each of the four lanes that share a row of weights."""
PIECE = 64
"""The columns of x that travel together: 16 of each lane's."""
PIECES = STEP // PIECE


@dataclass(frozen=True)
class QuantizedGemm:
    m: int = count(128, "the most rows of x and y; any fewer will do at run time", at_most=MOST_ROWS)
    n: int = count(4096, "the rows of weights, and the columns of y", at_most=2**22)
    k: int = count(4096, "the columns of x, and the weights in each row", at_most=2**22)
    format: WeightFormat = format_option("q4_k")
    dtype: DType = element_type(f32, "of x and y")
    epilogue: ep.Epilogue = ep.option()
    config: GemmConfig | None = config_option("wgmma,tile=256x128x256,swap")
    tile_m: int = count(8, "the rows of x that each decoded weight serves", at_most=32)

    interleaved: bool = False
    """Whether `w` is `[k / STEP, n, bytes]`, so that a tile's step is one run of memory."""

    def __post_init__(self) -> None:
        self.format.for_rows_of(self.k)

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
        return 2 * self.m * self.columns * self.k

    @property
    def as_gemv(self) -> Gemv:
        """The same product, with the same buffers."""
        return Gemv(self.k, self.n, self.m, self.format, self.dtype, self.epilogue, has_row_axis=True)
