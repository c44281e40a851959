"""What a matmul is asked to work out. Every variant describes its kernel as one `Matmul`."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from ptxgen.blocks.mma import Atom, largest_warp_atom, scaled_atoms
from ptxgen.dtypes import DType, bf16, f16, f32
from ptxgen.epilogue import Epilogue
from ptxgen.registry.matmul.config import GemmConfig, main_loop
from ptxgen.registry.matmul.inputs import Activations, Inputs
from ptxgen.registry.matmul.operands.base import WeightOperand
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.stages import Stages, TablePlane
from ptxgen.targets import Target

Arithmetic: TypeAlias = Literal["fastest", "f16", "f32", "dp4a"]

LONGEST_RUN = 4096
"""Tensor cores cut the low bits off as they add, so their error grows with k rather than with its root.
Where that would show, their accumulators are promoted to f32 ones after this many columns."""


class Projection(NamedTuple):
    """Weights, and what becomes of their product with x."""

    w: WeightOperand
    epilogue: Epilogue


@dataclass(frozen=True)
class GemvOptions:
    """What the named GEMVs fix about the streaming loop for GGUF blocks."""

    arithmetic: Arithmetic = "fastest"
    exact_warps: bool = False
    """Whether exactly the configuration's warps must be used. Otherwise they are an upper bound."""
    x_in_shared: Literal["any", "whole", "chunks"] = "any"
    spread: bool = True
    """Whether the four lanes of a row take different super-blocks, which avoids bank conflicts."""


@dataclass(frozen=True, kw_only=True)
class Matmul:
    m: int
    """The max rows of x."""
    x: Activations
    w: WeightOperand
    epilogue: Epilogue
    result: DType
    rows: RowLayout = RowLayout()
    config: GemmConfig | None = None
    """With None, the cost model picks the configuration."""
    more: tuple[Projection, ...] = ()
    """Other weights that meet the same x in the same launch, as k's and v's do beside q's."""
    strided: bool = False
    """Whether the row strides of the epilogue's tensors are arguments."""
    group_strides: bool = False
    """Whether the strides between the matrices' own vectors, such as their biases, are arguments."""
    alignment: int = 16
    """The alignment in bytes of the epilogue's tensors, in the tiled loops."""
    batch_invariant: bool = False
    constant_weights: bool = False
    f16_accumulators: bool = False
    fast_accumulation: bool = False
    """Whether FP8 products may stay in Hopper's tensor cores, which keep only some 14 bits as they add."""
    gemv: GemvOptions = GemvOptions()
    argument_order: tuple[str, ...] = ("w", "indices", "groups")
    """The order of the kernel's arguments after x. Each variant keeps the order that it was released with."""

    @property
    def projections(self) -> list[Projection]:
        return [Projection(self.w, self.epilogue), *self.more]

    @property
    def all_rows(self) -> int:
        """The max rows that are multiplied, over all the matrices."""
        has_all = self.rows.kind in ("batched", "masked")
        return self.m * (self.rows.matrices if has_all else self.rows.top_k)

    @property
    def flops(self) -> int:
        return 2 * self.all_rows * sum(w.n for w, _ in self.projections) * self.w.k

    @property
    def promotes(self) -> bool:
        """Whether the MMA's accumulators are scaled into f32 ones within each k-tile."""
        x_group = self.x.group and not self.x.is_block_scaled
        return bool(self.w.promotion_group or x_group or self.f16_accumulators)

    def promotes_with(self, c: GemmConfig) -> bool:
        """Like `promotes`, but FP8 on `wgmma` also promotes for accuracy, if there are registers for it."""
        has_room = self.is_direct(c) or c.accumulators * (2 + self.w.has_shifts) <= 128
        drops_bits = c.engine == "wgmma" and self.x.is_fp8 and not self.fast_accumulation
        return self.promotes or (drops_bits and has_room)

    def is_direct(self, c: GemmConfig) -> bool:
        """Whether the MMA takes the weights' stage as it is, as `wgmma` without `swap` must."""
        return self.w.is_direct or (c.is_warp_specialised and not c.swap)

    def promotion_span(self, k_tile: int) -> int:
        """How many of a k-tile's columns lie between two promotions."""
        return min(size for size in (self.w.promotion_group, self.x.group, k_tile) if size)

    def promotes_long_k(self, c: GemmConfig) -> bool:
        """Whether plain operands are promoted after each `LONGEST_RUN` columns.

        An f32 result needs that, and so does FP8 with any result, except on `tcgen05`.
        """
        if not self.w.is_direct or self.w.k <= LONGEST_RUN or self.x.mma_type in ("f32", "tf32", "s8"):
            return False
        results = [output.dtype or self.result for output in self.epilogue.graph.outputs.values()]
        return (self.x.is_fp8 and c.engine != "tcgen05") or f32 in results

    def frame(self, inputs: Inputs) -> dict[str, Any]:
        """What `Epilogue.declare` needs to know, whatever the main loop."""
        strides = {"row_strides": self.strided, "group_strides": self.group_strides}
        return {**inputs.rows.frame, "columns": self.w.n, "dtype": self.result, **strides}

    def warp_atom(self, target: Target) -> Atom:
        """Choose the `mma.sync`. Decoded weights are its `a`, and plain ones may be either operand.

        Block-scaled ones are its `b`. Where there is no instruction for them, they are widened to bf16.
        """
        if self.x.is_block_scaled:
            wanted = self.x.mma_type, self.w.mma_type, self.x.bits, self.x.group
            own = next(atom for atom in scaled_atoms() if (atom.a, atom.b, atom.bits, atom.block) == wanted)
            return own if own.exists_on(target) else largest_warp_atom(target, bf16)
        acc = f16 if self.f16_accumulators else None
        return largest_warp_atom(target, self.w.mma_type, self.w.x_mma_type(self.x), acc)

    def stages(self, c: GemmConfig, target: Target) -> Stages:
        """Describe the shared-memory stages of a tiled loop on tensor cores."""
        assert main_loop(c) in ("mma", "wgmma", "tcgen05")
        x, scales = self.x, None
        if x.scales and x.group and not self.is_direct(c):
            scales = TablePlane(x.scales, c, x.group, is_x=True, gathered=self.rows.gathered)
        for plane in self.w.x_planes(x, c, self.rows):
            stages = Stages(plane, scales, self.w.planes(c), c, self.rows, target)
            if stages.shared_bytes <= target.shared_bytes_each(c.blocks):
                break
        return stages
