"""What a plan for several rows of x on GGUF blocks costs on Hopper, in cycles.

The constants were fitted to timings of `ops.linear` on an H100 and an H200. Memory's is the H200's.
"""

from ptxgen.blocks.row_stream import ROWS
from ptxgen.registry.common.sizes import cdiv, round_up
from ptxgen.registry.matmul.mainloops.streaming.engine import Engine
from ptxgen.registry.matmul.mainloops.streaming.frame import PANEL_TILES, StreamPlan
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.scheduler import SMS_IN_CLUSTERS

_START = 1600
_STAGING = 96
"""For each thousand values of x that a CTA stages."""
_X_RUN = 330
"""A warp converts x in runs, and waits for each one's loads."""
_PAIRING = 600
_DECODING = 0.099
"""The factor on `decode_cycles` for a warp's stage."""
_MMA = 51
"""For a warp's stage and eight rows of x."""
_STAGE = 310
_ROUND = 240
_SPLITTING = 290
_EXCHANGE = 32
"""For each tile and row of x whose partials go through the cluster."""
_MEMORY = 0.36
"""For a thousand bytes of weights, on the whole card."""
_UNALIGNED = 300
"""Where a row's stages do not start at multiples of 64 bytes."""


def matrices(p: Matmul) -> int:
    """How many one CTA may go through."""
    return p.rows.max_tile_rows(p.m, p.m) if p.rows.kind == "chosen" else 1


def weight_bytes(p: Matmul) -> int:
    return sum(w.n * w.row_bytes for w, _ in p.projections) * matrices(p)


def own_tiles(p: Matmul, splits: int) -> int:
    """Those of the busiest CTA."""
    return cdiv(cdiv(p.w.n, ROWS) * matrices(p), SMS_IN_CLUSTERS[splits] // splits)


def cycles(p: Matmul, engine: type[Engine], plan: StreamPlan) -> int:
    """`p` has the rows of one pass. Rounding keeps the order of plans the same on every machine."""
    window, k_tiles, rows = plan.window, plan.k_tiles[0], p.m // (1 + plan.paired)
    tiles, windows = own_tiles(p, window.splits), window.count if window.loops else 1
    runs = cdiv(rows * engine.runs(p, window), window.warps)
    staging = _STAGING * rows * window.columns / 1000 + _X_RUN * runs + _PAIRING * plan.paired
    staging *= windows * cdiv(tiles, PANEL_TILES) if window.loops else 1
    adding = _ROUND * windows * cdiv(tiles, window.round_tiles)
    adding += (_SPLITTING + _EXCHANGE * tiles * p.m) * (window.splits > 1)

    each_warp = _DECODING * engine.decoding * p.w.decode_cycles + _MMA * cdiv(p.m, 8)
    issuing = tiles * cdiv(k_tiles.count, window.splits) * (_STAGE + round_up(window.warps, 4) * each_warp)
    # The two overlap, though not wholly where they are nearly equal.
    body: float = (issuing**4 + (_MEMORY * weight_bytes(p) / 1000) ** 4) ** 0.25
    return round(_START + _UNALIGNED * bool(k_tiles.nbytes % 64) + staging + adding + body)
