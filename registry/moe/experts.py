"""The experts' products on GGUF's formats: the matmul, with a row layout that follows the routing."""

from dataclasses import dataclass, replace

from ptxgen.dtypes import DType, s32, s64
from ptxgen.errors import UsageError
from ptxgen.options import choice, count, element_type
from ptxgen.registry.matmul.mainloops import simt
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.variants.family import matmul_family
from ptxgen.registry.matmul.variants.quantized import QuantizedGemm
from ptxgen.registry.moe.router import MAX_TOP_K
from ptxgen.registry.quantize.layer import MAX_MATRICES


@dataclass(frozen=True)
class ExpertGemm(QuantizedGemm):
    experts: int = count(8, "the matrices in w", at_most=MAX_MATRICES)
    routing: str = choice(
        "contiguous", "how the rows of x find their experts", ("contiguous", "indexed", "masked")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.experts * self.n >= 2**31:
            raise UsageError(f"the experts have {self.experts * self.n} rows in all; the limit is 2^31.")
        if any(output.reduction for output in self.epilogue.graph.outputs.values()):
            raise UsageError("a reduction would take in the rows of no expert, so it cannot be fused.")

    @property
    def matmul(self) -> Matmul:
        is_masked = self.routing == "masked"
        rows = RowLayout("masked" if is_masked else "grouped", self.experts, self.routing == "indexed")
        return replace(self.on_blocks(strided_x=not is_masked), rows=rows)


@dataclass(frozen=True)
class ExpertGemv(ExpertGemm):
    top_k: int = count(2, "the experts that each row of x is routed to", at_most=MAX_TOP_K)
    index_dtype: DType = element_type(s32, "the type of ids", (s32, s64))

    @property
    def matmul(self) -> Matmul:
        rows = RowLayout("routed", self.experts, index_dtype=self.index_dtype, top_k=self.top_k)
        p = self.on_blocks(strided_x=False)
        return replace(p, rows=rows, config=simt.config(1), argument_order=("w", "groups"))


GEMM = matmul_family(ExpertGemm)
GEMV = matmul_family(ExpertGemv, counts_flops=False, is_tunable=False)
