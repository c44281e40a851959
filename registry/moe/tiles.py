"""The configurations for the experts' products.

How many experts and rows there will be is known only on the device, so these go by what even routing would
give, and keep to schedules that skewed routing does not upset.
"""

from collections.abc import Iterator
from dataclasses import replace

from ptxgen.blocks.tiles import CHUNK_BYTES
from ptxgen.errors import UnsupportedError
from ptxgen.registry.common.sizes import cdiv, round_up
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.mainloops import simt
from ptxgen.registry.matmul.mainloops.streaming import blocks
from ptxgen.registry.matmul.mainloops.streaming.plan import MAX_INTEGER_ROWS, WARP_COLUMNS
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.operands.narrowed import K_TILE
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.room import fits, with_stages
from ptxgen.registry.matmul.rules import is_valid
from ptxgen.registry.matmul.scheduler import SMS_IN_CLUSTERS
from ptxgen.targets import Target

_HEIGHTS = {4: 16, 16: 32, 32: 64, 256: 128}
"""A tile's rows, by the most that an expert gets on average. Beyond the last it has 256."""
_BLOCK_HEIGHTS = {8: 16, 16: 32, 32: 64, 96: 128, 144: 160}
"""The same for GGUF blocks. They take so long to decode that most experts should need only one tile."""
_MAX_REPEATS = 1.35
"""How often, on average, passes for single tokens may read a chosen expert."""
_MAX_PADDING = 1.1
"""How much a last k-tile that is partly empty may add to k."""
_SHORT_RUN = 12
"""Up to this many k-tiles for each CTA, a cluster's quick sum gains more than stream-K's even shares."""
_LONG_RUN = 24
"""From this many, stream-K's fix-up costs little, and it pays that a wide tile converts x half as often."""
_LONG_ROWS = 11
"""From this many k-tiles in a row of gate and up, stream-K gains more than its fix-up costs."""


def configurations(p: Matmul, target: Target) -> list[GemmConfig]:
    """The valid ones that are worth considering, the most promising first."""
    if p.rows.kind == "masked" and p.m == 1 and isinstance(p.w, BlockWeights):
        return [simt.config(1)]  # This saves the launch that narrows x.
    shapes = (c for c in _shapes(p, target) if is_valid(p, replace(c, stages=2), target))
    deepest = (c if c.stages > 2 or c.engine == "fma" else with_stages(p, c, target) for c in shapes)
    valid = [c for c in dict.fromkeys(deepest) if fits(p, c, target)]
    if not valid:
        raise UnsupportedError(f"no main loop takes these experts on {target}.")
    # Sorted GGUF blocks take so long to decode that a second CTA gains more than a third stage.
    min_stages = 2 if p.w.rescales and p.rows.is_ragged else 3
    return sorted(valid, key=lambda c: c.engine == "fma" or (c.stages < min_stages and c.blocks > 1))


def _shapes(p: Matmul, target: Target) -> Iterator[GemmConfig]:
    """Those that leave `stages` at its default take as many as fit."""
    mean = p.all_rows // p.rows.matrices
    if p.rows.is_unsorted:
        height = next(rows for rows in (8, 16, 32, p.m) if rows >= p.m)
    else:
        heights = _BLOCK_HEIGHTS if isinstance(p.w, BlockWeights) else _HEIGHTS
        height = next((rows for max_mean, rows in heights.items() if mean <= max_mean), 256)
    if isinstance(p.w, BlockWeights) and p.rows.is_unsorted:
        yield from _streaming(p, target)
    if target.name == "sm_90a":
        height = min(height, 128) if p.promotes or p.x.is_fp8 else height
        for depth in _depths(p, height):
            yield from (_unsorted if p.rows.is_unsorted else _sorted)(p, height, depth)
    rows = min(max(height, 16), 64)
    for n, part_m, part_n in ((128, rows, 16), (128, 32, 32), (64, min(rows, 32), 16))[2 * (rows < 64) :]:
        for depth in _depths(p, 128):
            c = GemmConfig("mma", rows, n, depth, 3, part_m, part_n)
            yield replace(c, scheduler="stream_k") if p.rows.kind == "summed" else c
    yield simt.config(p.m if p.rows.is_unsorted else 8)


def _streaming(p: Matmul, target: Target) -> Iterator[GemmConfig]:
    """A pass for each token takes the integer engine, which costs half as much as decoding to f16."""
    pairs, experts, units = p.m * p.rows.top_k, p.rows.matrices, cdiv(p.w.k, WARP_COLUMNS)
    distinct = experts * (1 - (1 - min(p.rows.top_k / experts, 1)) ** p.m)
    is_integer = p.w.rounds and p.gemv.arithmetic == "fastest"
    by_token = target.sm == 90 and pairs <= _MAX_REPEATS * distinct and (is_integer or p.m == 1)

    def one_token(max_warps: int) -> GemmConfig:
        return blocks.config(1, warps=cdiv(units, cdiv(units, max_warps)) if p.w.rounds else max_warps)

    if by_token and p.rows.kind == "summed":  # Short rows need few warps, and a fourth CTA gains nothing.
        yield replace(one_token(4), blocks=3, stages=6)
    if by_token and p.rows.kind == "chosen" and p.m > MAX_INTEGER_ROWS:
        yield replace(one_token(8), blocks=2)
    if p.rows.kind == "chosen":
        yield blocks.config(p.m)


def _depths(p: Matmul, height: int) -> list[int]:
    """The best first. Low tiles have room for deep ones, which read longer runs of each row of weights."""
    if p.w.rescales:
        return [K_TILE]
    x_bytes = 512 if height <= 32 else 256 if height <= 128 else 128
    w_bytes = 256 if height <= 64 or p.x.bits == 8 else 128
    limit = min(8 * x_bytes // p.x.bits, w_bytes * p.w.k // p.w.row_bytes)
    limit = min(limit, 256) if p.rows.kind == "summed" else limit
    depths = [depth for depth in (1024, 512, 256, 128, 64, 32) if depth <= limit]
    depths += [depth for depth in (128, 256, 512, 1024) if depth > limit]
    return sorted(depths, key=lambda depth: depth > 64 and round_up(p.w.k, depth) > _MAX_PADDING * p.w.k)


def _unsorted(p: Matmul, height: int, depth: int) -> Iterator[GemmConfig]:
    """Several CTAs share an SM, since one warpgroup cannot decode as fast as memory delivers."""
    # GGUF's blocks need more registers than three CTAs have.
    narrow = GemmConfig("wgmma", height, 64, depth, swap=True, blocks=2 if p.w.rescales else 3)
    wide = replace(narrow, tile_n=128, tile_k=min(depth, 256), blocks=narrow.blocks - 1)
    tiles = cdiv(p.w.n, 64)
    matrices = min(p.m * p.rows.top_k, p.rows.matrices)
    if p.rows.kind == "summed":
        splits = next((n for n in (8, 4, 3, 2) if tiles * n <= narrow.blocks * SMS_IN_CLUSTERS[n]), 0)
        k_tiles = matrices * cdiv(p.w.k, depth)
        max_run = _LONG_RUN if splits == 8 and not p.x.codes else _SHORT_RUN
        if k_tiles <= max_run * splits:
            yield replace(narrow, split_k=splits, scheduler="in_cluster")
        if tiles > 64 and (not p.x.codes or tiles * k_tiles > _LONG_RUN * narrow.blocks * SMS_IN_CLUSTERS[1]):
            yield replace(wide, scheduler="stream_k")
        shared = replace(narrow, scheduler="stream_k", stages=3)
        yield replace(shared, blocks=2, stages=4) if p.x.codes else shared
        yield replace(narrow, scheduler="stream_k")
        return
    # A last wave with few tiles takes nearly as long as a full one, so the aim is to need only one.
    each_sm, is_decoded = tiles * matrices / SMS_IN_CLUSTERS[1], p.w.row_bytes < p.w.k and not p.w.rescales
    if 2 * each_sm <= narrow.blocks:
        yield replace(narrow, split_k=2, scheduler="in_cluster")
    elif p.w.is_direct:  # These need no decoding, and shallow k-tiles keep more of their bytes in flight.
        yield replace(narrow, tile_k=64)
    if narrow.blocks < each_sm <= 2 * wide.blocks:
        yield wide
    elif narrow.blocks < each_sm <= 2 * narrow.blocks and is_decoded and not p.x.codes:
        yield replace(narrow, blocks=5)
    if each_sm <= 2 * narrow.blocks:
        yield narrow
    if p.w.k >= (_LONG_RUN if p.x.codes else _LONG_ROWS) * wide.tile_k:
        yield replace(wide, scheduler="stream_k")
    # A narrow tile has twice the warps that convert x, which an expert with many tokens keeps busy.
    yield from (narrow, wide) if p.x.codes else (wide, narrow)


def _sorted(p: Matmul, height: int, depth: int) -> Iterator[GemmConfig]:
    # With several heights up to 256, ptxas would serialise the MMAs on GGUF blocks for want of registers.
    trims = height < 256 if p.w.rescales else height > 16
    c = GemmConfig("wgmma", height, 128, depth, swap=True, trim=trims)
    if p.w.rescales and height == 16 and p.w.row_bytes % CHUNK_BYTES:
        yield replace(c, tile_n=64, blocks=3)  # Rows that TMA cannot bring need more warps to copy them.
    is_cramped = height == (32 if p.x.bits == 16 else 128) and p.rows.gathered and not p.x.is_fp8
    if is_cramped and p.promotes and depth > 128:  # A deep k-tile's codes would spill.
        return
    if p.x.is_fp8 and height >= 128:  # FP8 that needs no decoding is promoted more cheaply without swap.
        yield GemmConfig("wgmma", 128, 256, 128)
    if height <= 32 and p.x.bits == 16:
        yield replace(c, blocks=2)
    yield c
