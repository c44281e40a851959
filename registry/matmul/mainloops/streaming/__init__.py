"""The streaming main loop, for small M: a GEMV at the speed at which memory gives up the weights.

The tiled loops take 64 or 128 rows of weights at a time, which leaves SMs idle when x has few rows. Here each
SM runs one CTA, and the CTAs take tiles of 16 rows round-robin. Producer warps stream a tile through a ring
in shared memory, a long k-tile to a stage. The consumer warps split each stage's columns among themselves,
and add up their accumulators after every few tiles. More rows of x take more passes, along the grid's y.

Experts that few tokens chose seldom have two, so unsorted rows may also take a pass for each token. For their
weighted sum, a cluster has a CTA for each of the token's experts, and adds them up as it would splits of k.

`frame.py` has the launch and the producers. The consumers depend on how the weights lie in a stage:
`packed.py` takes any `PackedRows`, and `blocks.py` any `WeightFormat`, with an engine that `plan.py` picks.
"""

from dataclasses import replace

from ptxgen.ptx import Builder
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.mainloops.streaming import blocks, packed
from ptxgen.registry.matmul.operands.base import Rules
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.targets import MAX_GRID, Target


def rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    plain = GemmConfig("mma", c.tile_m, c.tile_n, c.tile_k, c.stages, swap=True)
    is_plain = c == (replace(plain, blocks=c.blocks) if p.rows.is_unsorted else plain)
    yield is_plain, "mma with swap has no other setting but its tile and stages, and blocks for unsorted rows"
    passes = p.rows.max_tile_rows(p.m, c.tile_m)
    yield passes <= MAX_GRID[1], f"mma with swap makes at most {MAX_GRID[1]} passes, not {passes}"
    yield p.x.values.k_major, "mma with swap needs the rows of x to run along k"
    yield from (blocks if isinstance(p.w, BlockWeights) else packed).rules(p, c, target)


def emit(b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
    (blocks if isinstance(p.w, BlockWeights) else packed).emit(b, p, c, inputs)
