"""The cost model for Hopper's short launches, where a product is only a wave or two of CTAs.

Such a launch lasts microseconds, so latencies, fix-ups and the placement of CTAs count as much as rates do.
The constants were fitted to timings of `ops.linear` on an H200. Times are in cycles.
"""

from dataclasses import replace
from typing import NamedTuple

from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.cost import slowest
from ptxgen.registry.matmul.mainloops.streaming import cost as streaming_cost
from ptxgen.registry.matmul.mainloops.streaming.frame import PANEL_TILES
from ptxgen.registry.matmul.mainloops.streaming.plan import choose_engine, make_plan
from ptxgen.registry.matmul.operands.codes import ScaledCodes
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.scheduler import MIN_STREAM_K_TILES, SMS_IN_CLUSTERS, resident_ctas
from ptxgen.targets import Target

SMALL_M = 64

_MAX_ROWS = 512
_SMS = SMS_IN_CLUSTERS[1]
_DEPTH = 256
"""The columns of weights for which `decode_cycles` is given."""


class _TiledFit(NamedTuple):
    """The constants that depend on the kind of weights."""

    start: float
    """With any launch that converts x."""
    crowding: float
    """How much of its share of memory's bandwidth a CTA loses where the launch fills only some GPCs."""
    piling: float
    """How readily CTAs pile up on one SM while another has room."""
    decoding: float
    """The factor on `decode_cycles` for a warpgroup's share of an SM's issue slots."""
    lone_decoding: float
    """The same for the time that a warpgroup takes when it has the SM to itself."""
    exchange: float
    """For each thousand partials that go to another CTA of the cluster."""
    fix_up: float
    """For partials that meet in a workspace."""
    epilogue: float
    """For each thousand results."""
    alone: float
    """With one CTA on an SM, the next launch cannot set itself up before this one ends."""


class _StreamingFit(NamedTuple):
    start: float
    staging: float
    """For each thousand values of x that a CTA stages."""
    decoding: float
    mma: float
    """As `_MMA`, for a warp."""


_PLAIN = _TiledFit(3300, 0.49, 1.2, 0, 0, 310, 6600, 13, 22)
_BLOCKS = _TiledFit(5300, 0.035, 1.9, 0.59, 0.68, 270, 4200, 320, 1400)
_CODES = _TiledFit(4500, 0.038, 1.9, 0.59, 0.96, 190, 4100, 89, 660)
_CODES_PAST_SMALL_M = _TiledFit(3700, 0.074, 1.5, 0.092, 2.2, 6.4, 3200, 400, 300)
_STREAMED_CODES = _StreamingFit(4000, 29, 0.21, 0.093)

_MEMORY = 0.31
"""For a thousand bytes of weights, on the whole card."""
_L2 = 0.016
"""The same for a thousand bytes that leave L2."""
_W_COPY = 0.011
_X_COPY = 0.0048
"""For one byte that enters an SM."""
_MISSING_ROW = 2.3
"""TMA takes far longer to fill 128 bytes with zeros than to copy them."""
_LATENCY = 930
"""Of a copy. The ring hides it behind its other stages."""
_MMA = 2.4
_LONE_MMA = 1.6
"""For each byte of the MMAs' width, in `_DEPTH` columns of one warpgroup's weights."""
_K_TILE = 74
_STREAMED_K_TILE = 170
_EARLY_READS = 1000
"""What the streaming loop saves by filling its ring with constant weights while the last launch runs."""
_X_IN_PARTS = 330
"""The further barriers of a k-tile whose x has a ring of its own."""
_PARTIALS = 44
"""For each thousand that go through the workspace."""
_STREAM_K_TAX = 0.065
"""The share of the weights that stream-K reads again for each further row of tiles, which is at another k."""
_COORDINATION = 300
"""For multicast, for ping-pong, and for the dynamic scheduler."""


def is_small_m(p: Matmul) -> bool:
    """Block FP8 leaves that range early, since without swap a lane has the scales of only two rows of x."""
    is_block_fp8 = isinstance(p.w, ScaledCodes) and p.x.is_fp8 and p.x.group == 128 and p.w.uniform_rows >= 32
    return p.m <= (16 if is_block_fp8 and p.w.row_bytes == p.w.k else SMALL_M)


def applies(p: Matmul, target: Target) -> bool:
    """Past small M it was fitted to a linear layer's plain 16-bit weights, and to codes that are decoded."""
    if target.name != "sm_90a" or p.rows != RowLayout() or p.batch_invariant or p.m > _MAX_ROWS:
        return False
    if is_small_m(p):
        return True
    if p.w.is_direct:
        return p.x.bits == 16 and p.w.k_major
    return not (p.w.rescales or (p.x.is_fp8 and p.w.row_bytes == p.w.k))


def cycles(p: Matmul, c: GemmConfig, target: Target) -> int:
    """For `wgmma` and the streaming loop. Rounding keeps the order the same on every machine."""
    return round(_tiled(p, c, target) if c.engine == "wgmma" else _streamed(p, c, target))


class _Waves(NamedTuple):
    ctas: int
    """In the first wave."""
    waves: int
    k_tiles: int
    """Of the busiest CTA, over all the waves."""
    splits: int
    """Of one tile."""


def _load(c: GemmConfig, tiles: int, k_tiles: int, slots: int) -> _Waves:
    if c.scheduler != "stream_k":
        waves = cdiv(tiles * c.split_k, slots)
        return _Waves(min(tiles * c.split_k, slots), waves, waves * cdiv(k_tiles, c.split_k), c.split_k)
    whole, left_over = divmod(tiles, slots)
    if not left_over:
        return _Waves(slots, whole + 1, whole * k_tiles, 1)
    share = max(cdiv(left_over * k_tiles, slots), min(MIN_STREAM_K_TILES, k_tiles))
    ctas = slots if whole else cdiv(left_over * k_tiles, share)
    return _Waves(ctas, whole + 1, whole * k_tiles + share, cdiv(k_tiles, share) + 1)


def _fit_for(p: Matmul) -> _TiledFit:
    if p.w.is_direct:
        return _PLAIN
    if p.w.rescales:
        return _BLOCKS
    return _CODES if p.m <= SMALL_M else _CODES_PAST_SMALL_M


def _tiled(p: Matmul, c: GemmConfig, target: Target) -> float:
    w, in_cluster, k_tiles = p.w, c.scheduler == "in_cluster", cdiv(p.w.k, c.tile_k)
    fit = _fit_for(p)
    tile_rows = cdiv(p.m, c.tile_m * c.cluster_m)
    tiles = tile_rows * cdiv(w.n, c.tile_n * c.cluster_n) * c.cluster
    slots = resident_ctas(c.split_k if in_cluster else c.cluster, c.blocks)
    load = _load(c, tiles, k_tiles, slots)

    # Launches overlap, so CTAs first take the slots that the launch before left free. Beyond half of all
    # slots, the rest crowd into the GPCs that come free first, and a GPC's bandwidth is limited.
    fill, evenly = load.ctas / slots, cdiv(load.ctas, _SMS)
    fullest_gpc = min(1, fill + 8 * max(fill - 0.5, 0))
    together = evenly + (c.blocks - evenly) * fit.piling * fill

    w_bytes = c.tile_n * c.tile_k * w.row_bytes / w.k / c.cluster_m
    x_bytes = c.tile_m * c.tile_k * _x_size(p)
    taxes = fit.crowding * (fullest_gpc / fill - 1)
    taxes += _STREAM_K_TAX * (tile_rows - 1) * (c.scheduler == "stream_k")
    memory = _MEMORY * w.n * w.row_bytes * (1 + taxes)
    memory += _L2 * tiles * k_tiles * (w_bytes + x_bytes / c.cluster_n)
    copying = _W_COPY * w_bytes + _X_COPY * x_bytes + _MISSING_ROW * _zero_filled(p, c) / 128
    issuing, alone = _k_tile(p, c, target, fit)
    k_tile = slowest(together * issuing, together * copying, alone, _LATENCY / (c.stages - 1), power=4)

    results = together * c.tile_m * c.tile_n / 1000
    outside = fit.start + fit.alone * (c.blocks == 1) + fit.epilogue * load.waves * results
    outside += _COORDINATION * ((c.cluster > 1) + c.pingpong + (c.scheduler == "dynamic"))
    if in_cluster:
        outside += fit.exchange * results * (1 - 1 / c.split_k)
    elif load.splits > 1:
        outside += fit.fix_up + _PARTIALS * results * load.splits
    return outside + slowest(load.k_tiles * k_tile, memory / 1000, power=1.25)


def _k_tile(p: Matmul, c: GemmConfig, target: Target, fit: _TiledFit) -> tuple[float, float]:
    """What a CTA's k-tile takes of the SM's issue slots, and how long it takes with the SM to itself."""
    depth, decode, size = c.tile_k / _DEPTH, p.w.decode_cycles, _x_size(p)
    issuing = c.tile_n / 64 * depth * (fit.decoding * decode + _MMA * c.tile_m * size)
    alone = depth * (fit.lone_decoding * decode + _LONE_MMA * 2 * c.accumulators * size) + _K_TILE
    return issuing, alone + _X_IN_PARTS * (p.w.rescales and p.stages(c, target).x.parts > 1)


def _zero_filled(p: Matmul, c: GemmConfig) -> float:
    """The bytes of a k-tile past x's last row. Up to 128 rows, a kernel also serves half as many."""
    missing = max(-p.m % (c.tile_m * c.cluster_m), p.m // 4 * (p.m <= 128))
    return min(missing, c.tile_m) * c.tile_k * _x_size(p)


def _streamed(p: Matmul, c: GemmConfig, target: Target) -> float:
    w, early = p.w, _EARLY_READS * p.constant_weights
    if w.rescales:
        one_pass = replace(p, m=c.tile_m)
        engine = choose_engine(one_pass, target)
        return streaming_cost.cycles(one_pass, engine, make_plan(one_pass, c, engine, target)) - early
    tiles, k_tiles, warps = cdiv(cdiv(w.n, c.tile_n), _SMS), cdiv(w.k, c.tile_k), c.tile_k // _DEPTH
    staged, fit = c.tile_m * w.k * cdiv(tiles, PANEL_TILES), _STREAMED_CODES
    k_tile = warps * (fit.decoding * w.decode_cycles + fit.mma * c.tile_m * _x_size(p)) + _STREAMED_K_TILE
    body = slowest(tiles * k_tiles * k_tile, _MEMORY * w.n * w.row_bytes / 1000, power=1.25)
    return fit.start - early + fit.staging * staged / 1000 + body


def _x_size(p: Matmul) -> float:
    """The bytes of one value of x, as the MMA takes it."""
    return min(p.x.bits, 16) / 8
