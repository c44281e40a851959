"""What a GEMM is asked to work out."""

import math
from dataclasses import dataclass
from typing import Any

from ptxgen import epilogue as ep
from ptxgen.dtypes import DType, bf16, e4m3, e5m2, f16, f32, parse_dtype, s8, s32, s64
from ptxgen.errors import UsageError
from ptxgen.options import choice, count, element_type, flag, parsed
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.long_sums import LONGEST_RUN

OPERAND_TYPES = (f32, f16, bf16, e4m3, e5m2, s8)
RESULT_TYPES = (*OPERAND_TYPES, s32)
MOST_GROUPS = 1024

_USUAL_RESULTS = {e4m3: bf16, e5m2: bf16, s8: s32}


def _is_auto(given: object) -> bool:
    return given is None or str(given).strip().lower() == "auto"


def _parse_config(given: Any) -> GemmConfig | None:
    return None if _is_auto(given) else GemmConfig.parse(given)


def config_option(example: str) -> GemmConfig | None:
    """A dataclass field for a kernel's configuration."""
    return parsed(None, f"such as {example}; by default the cost model's pick", _parse_config)


def _parse_result(given: object) -> DType | None:
    dtype = None if _is_auto(given) else parse_dtype(given)
    if dtype and dtype not in RESULT_TYPES:
        raise UsageError(f"expected one of {', '.join(map(str, RESULT_TYPES))}, not {dtype}.")
    return dtype


@dataclass(frozen=True)
class Gemm:
    m: int = count(128, "the most rows of a and c; any fewer will do at run time")
    n: int = count(256, "columns of b and c")
    k: int = count(256, "columns of a, rows of b")
    dtype: DType = element_type(f32, "of a and b", OPERAND_TYPES)
    out_dtype: DType | None = parsed(
        None, "of c; by default dtype, but bf16 for FP8, s32 for s8", _parse_result
    )
    transpose_a: bool = flag(False, "a is stored as [k, m]")
    transpose_b: bool = flag(False, "b is stored as [n, k], like a linear layer's weights")
    tf32: bool = flag(False, "narrow f32 operands to tf32, for the tensor cores")
    batch: int = count(0, "the most matrices along a leading axis of a, b and c; 0 for no such axis", 0)
    groups: int = count(
        0, "b has this many matrices; rows offsets[g] to offsets[g+1] meet b[g]", 0, MOST_GROUPS
    )
    gather: bool = flag(False, "row i of the product takes row indices[i] of a, or zeros if there is none")
    index_dtype: DType = element_type(s32, "of offsets and indices", (s32, s64))
    strided: bool = flag(False, "take the strides of rows and matrices at run time")
    align: int = choice(16, "bytes that every address and stride is a multiple of", (1, 2, 4, 8, 16))
    batch_invariant: bool = flag(False, "a row's bits do not depend on how many rows there are")
    epilogue: ep.Epilogue = ep.option()
    config: GemmConfig | None = config_option("wgmma,tile=128x256x64,stages=4")

    def __post_init__(self) -> None:
        refusals = {
            "tf32 is for f32 operands.": self.tf32 and self.dtype != f32,
            "a GEMM has a batch or groups, not both.": self.batch and self.groups,
            "index_dtype has no effect without groups or gather.": self.index_dtype != s32
            and not (self.groups or self.gather),
            "gathering takes the rows of one a, as they are stored: no batch and no transpose_a.": self.gather
            and (self.batch or self.transpose_a),
            "an s32 result is the plain product of s8 operands; for an epilogue, choose a float out_dtype.": (
                self.result == s32 and (self.dtype != s8 or self.epilogue != ep.Epilogue())
            ),
        }
        for reason, broken in refusals.items():
            if broken:
                raise UsageError(reason)

    @property
    def result(self) -> DType:
        return self.out_dtype or _USUAL_RESULTS.get(self.dtype, self.dtype)

    @property
    def tail(self) -> ep.Epilogue:
        """The epilogue, with a lone `y` named as a GEMM's result is."""
        tail = self.epilogue.renamed(y="c") if self.epilogue.outputs == ("y",) else self.epilogue
        # Stating an 8-bit type makes the reference round to it.
        tensors = [name for name, output in tail.graph.outputs.items() if not output.reduction]
        return tail.typed(**dict.fromkeys(tensors, self.result)) if self.result.bits == 8 else tail

    @property
    def operand_name(self) -> str:
        """As the matrix instructions spell the type."""
        return "tf32" if self.tf32 else self.dtype.name

    @property
    def sums_in_runs(self) -> bool:
        """Whether the tensor cores' own sums over all of k would be too coarse."""
        if self.k <= LONGEST_RUN or self.dtype in (f32, s8):
            return False
        results = [output.dtype or self.result for output in self.epilogue.graph.outputs.values()]
        return self.dtype.bits == 8 or f32 in results

    def alignment(self, row_length: int) -> int:
        """The bytes that divide the address of every row of an operand whose rows are this long."""
        align = max(self.align, self.dtype.bytes)
        return align if self.strided else math.gcd(align, row_length * self.dtype.bytes)

    @property
    def a_alignment(self) -> int:
        return self.alignment(self.m if self.transpose_a else self.k)

    @property
    def b_alignment(self) -> int:
        return self.alignment(self.k if self.transpose_b else self.n)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * max(self.batch, 1)
