"""Which configurations the `wgmma` loop can run."""

import math

from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.mainloops.tiled import tiled_rules
from ptxgen.registry.matmul.operands.base import Rules
from ptxgen.registry.matmul.operands.packed import PackedRows
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.stages import Stages, Tiles
from ptxgen.targets import Target

SLAB = 128
"""The max rows of x that decoded weights meet between two promotions."""


def rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    (side, width), (first, second) = c.sides, ("tile_n", "tile_m") if c.swap else ("tile_m", "tile_n")
    yield c.part_m == c.part_n == 0, "part is for mma and fma"
    yield not p.f16_accumulators, "f16_sums is for mma"
    if not p.is_direct(c):
        yield side == 64 or (side == 128 and not c.pingpong), "tile_n is 64, or 128 without pingpong"
    elif not p.w.is_direct:
        yield takes_codes_directly(p, c), "decoded weights are wgmma's 64-row operand, so say swap"
    yield side in (64, 128, 256), f"{first} is 64, 128 or 256"
    yield width <= 256 and (width % 16 == 0 or width == 8), f"{second} is 8, or a multiple of 16 up to 256"
    held, room = c.accumulators, 192
    if not p.is_direct(c):
        held, room = c.accumulators * (1 + p.promotes + p.w.has_shifts), 128
        if is_in_slabs(p, c):
            held, room = c.accumulators * 3 // 2, 192
            yield (
                c.tile_k * p.x.bits <= 1024,
                "a k-tile that is promoted in slabs spans 128 bytes of x",
            )
    room = room if c.blocks == 1 else 32 * (3 - c.consumers)
    yield held <= room, f"a thread has registers for {room} accumulators, not {held}"
    yield c.cluster in (1, 2, 4), "a cluster has 1, 2 or 4 CTAs"
    max_blocks = (
        1 if c.scheduler == "dynamic" else 6 // c.consumers if p.rows.is_unsorted else 4 - c.consumers
    )
    yield c.blocks <= max_blocks, f"that is too many blocks: an SM holds {max_blocks} of these CTAs"
    if c.scheduler == "in_cluster":
        is_valid = 2 <= c.split_k <= 8 and c.cluster == 1 and not c.pingpong
        yield is_valid, "in_cluster takes a split_k from 2 to 8, and neither cluster nor pingpong"
    yield from tiled_rules(p, c, target)
    stages = p.stages(c, target)
    yield (
        stages.takes_tma or (c.cluster == 1 and c.scheduler != "dynamic"),
        "cluster and dynamic need TMA, which takes no gathered rows, and only rows of whole 16 bytes",
    )
    yield from tile_rules(stages)


def tile_rules(stages: Stages) -> Rules:
    """What TMA and the MMA's descriptors ask of each tile's shape."""
    for plane in stages.planes:
        if isinstance(plane, Tiles):
            name, (rows, _) = plane.matrix.name, plane.matrix.stored(plane.outer, plane.depth)
            is_whole = plane.matrix.k_major or plane.outer % 16 == 0
            yield is_whole, f"with k down its rows, {name}'s tile is a multiple of 16 wide"
            is_even = rows % (8 * plane.sharers) == 0
            yield is_even, f"each of {plane.sharers} CTAs copies a multiple of 8 of {name}'s {rows} rows"


def is_in_slabs(p: Matmul, c: GemmConfig) -> bool:
    """Whether the tile's rows of x are multiplied in two slabs, which leaves registers for promotion."""
    is_wide = c.engine == "wgmma" and c.swap and c.tile_m > SLAB and not c.pingpong
    return is_wide and p.promotes and not p.is_direct(c) and not p.w.has_shifts


def takes_codes_directly(p: Matmul, c: GemmConfig) -> bool:
    """Whether `wgmma` can read FP8 weights straight from shared memory.

    A k-tile must have only one scale for each row of x, and one for each 32 rows of weights.
    """
    w = p.w
    if not (isinstance(w, PackedRows) and p.x.is_fp8 and w.fields == 1 and not w.has_zero_points):
        return False
    is_uniform = not w.group or math.gcd(w.uniform_rows, c.tile_n) % 32 == 0
    return is_uniform and p.promotion_span(c.tile_k) == c.tile_k
