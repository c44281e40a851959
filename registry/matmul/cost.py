"""The cost model: roughly how long a tiled main loop takes, which chooses a configuration with no GPU.

A launch takes as long as its busiest SM, or as its bytes take to cross the memory bus. A k-tile takes as long
as the slowest of the tensor cores, the decoding, shared memory and L2. Times are in cycles, and rates are for
one SM and one cycle.

Hopper's short launches have a finer model, in `short_cost.py`.

A variant's default configuration decides whether it has workspaces, which are launch arguments. So `sort_key`
must keep the order of the first release's candidates; `tests/release` holds it to that.
"""

import math
from typing import NamedTuple

from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.mainloops import mma, sgemm
from ptxgen.registry.matmul.mainloops.tiled import REGISTER_FILE
from ptxgen.registry.matmul.operands.packed import FRAGMENT_BYTES, PackedRows
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.scheduler import MIN_STREAM_K_TILES
from ptxgen.registry.matmul.stages import BARRIER_BYTES, TablePlane
from ptxgen.targets import Target


class _Card(NamedTuple):
    """A typical GPU of a target."""

    sms: int
    megahertz: int
    mma: int
    """16-bit multiply-adds with `mma.sync`."""
    fma: int
    memory_bytes: int
    """For the whole card."""


_CARDS = {
    75: _Card(40, 1400, 512, 64, 200),
    80: _Card(108, 1400, 1024, 64, 1200),
    86: _Card(82, 1700, 256, 128, 500),
    89: _Card(128, 2500, 256, 128, 380),
    90: _Card(132, 1750, 1900, 128, 1800),
    100: _Card(148, 1800, 1024, 128, 4000),
    120: _Card(170, 2400, 256, 128, 700),
}


class _Fit(NamedTuple):
    """The constants that were fitted separately for each way in which weights reach the MMA."""

    tile: int
    """What starting and ending a tile takes."""
    store_rate: int
    l2_rate: int
    latency: int
    traffic_tax: float
    """For each byte that leaves L2 or enters shared memory: the power that it draws comes off the clock."""


_DIRECT = _Fit(300, 36, 72, 950, 0.0019)
_SCALED_BEFORE = _Fit(800, 12, 0, 0, 0.006)
_SCALED_AFTER = _Fit(1000, 24, 48, 1200, 0)

_WGMMA = 2048
"""16-bit multiply-adds."""
_TCGEN05 = 4096
"""From the B200's published rate. Nothing else was fitted to it, so this only orders what `tune` tries."""
_SHARED_RATE = 128
_PARTIAL_RATE = 30
_START = 2400
_FIX_UP = 2200
_CLUSTER = 300
_CLUSTER_FIX_UP = 600
_CLUSTER_RATE = 14
"""For partials that go to another CTA's shared memory."""
_STREAM_K_TAX = 0.15
"""Stream-K's workers are at different k, so they share less in L2."""

_NARROW_TILE = 1.12
"""A small tile with all of k waits longer for L2 than a larger one that a cluster splits."""
_STAGED_SCALES = 1.4
"""With swap, each lane needs the group scales of many rows of x, and TMA brings them 16 bytes at a time."""
_WGMMA_CHAIN = 60
"""The least time between two `wgmma`s on the same accumulators."""
_PROMOTION = 120
"""What the tensor cores lose to promotion in each k-tile."""
_BARRIER = 200
_MISSING_ROW = 6
"""TMA takes far longer to fill a row with zeros than to copy one."""
_NARROW_PANELS = 1.8
"""How much dearer TMA is for each halving of the 128 bytes that it moves best."""
_NARROW_TAX = 0.07
"""The share of the memory bus that each such halving wastes."""
_FRAGMENT_TAX = 0.18
"""The share of their time in shared memory that `mma` and `fma` fail to hide."""
_IDLE_TAX = 0.25
"""The share of an idle SM's bandwidth that the others fail to take over."""
_OVERLAP_TAX = 0.08
"""The share of the shorter of work and memory traffic that the longer fails to hide."""

_MMA_SHARE = 0.65
"""The share of its top rate that `mma.sync` reaches beside decoding."""
_DECODE = 130
"""For a k-tile of 16 rows of GGUF blocks."""
_LONE_K_TILE = 900
"""The least that such a k-tile takes, however little else the SM has to do."""
_NEW_SCALES = 300
"""The tensor cores stand still for part of the time in which a new k-tile's scales are read."""

_WGMMA_WAIT = 150
_BOOKKEEPING = 60
"""A warp's instructions for a k-tile's copies and barriers."""
_LONE_WARP = 3
"""The time between two instructions of one warp."""
_UNHIDDEN = 0.3
"""The share of the copies and other instructions that the MMAs fail to hide."""


class _Load(NamedTuple):
    """What the busiest worker has to do."""

    items: int
    k_tiles: float
    splits: int
    """Of one tile."""
    idle: float
    """The share of all the workers' time in which they have nothing to do."""


def sort_key(p: Matmul, c: GemmConfig, target: Target) -> float:
    """Rounding keeps the order the same on every machine. The unit decides how released ties fall."""
    return float(f"{estimate(p, c, target) / (_CARDS[target.sm].megahertz if p.w.is_direct else 1):.6g}")


def refined_key(p: Matmul, c: GemmConfig, target: Target) -> float:
    """`sort_key`, with what it cannot take in without reordering the first release's candidates."""
    is_narrow = p.w.is_direct and (c.tile_m == 64 or c.tile_n <= 64) and c.scheduler != "in_cluster"
    has_staged_scales = c.engine == "wgmma" and c.swap and p.x.group > 0
    return (
        sort_key(p, c, target)
        * (_NARROW_TILE if is_narrow else 1)
        * (_STAGED_SCALES if has_staged_scales else 1)
    )


def footprint(p: Matmul, c: GemmConfig, target: Target) -> int:
    """A CTA's shared memory. Coded weights were fitted with 1 KB and a stage of each table to spare."""
    if c.engine == "fma":
        return sgemm.shared_bytes(p, c)
    stages = p.stages(c, target)
    if p.is_direct(c) or p.w.rescales or c.scheduler == "in_cluster":
        return stages.shared_bytes
    return (
        stages.shared_bytes
        + BARRIER_BYTES
        + 8
        + sum(t.pitch for t in stages.planes if isinstance(t, TablePlane))
    )


def estimate(p: Matmul, c: GemmConfig, target: Target) -> float:
    card, w, outputs = _CARDS[target.sm], p.w, c.tile_m * c.tile_n
    matrices, rows, tiles = _count_tiles(p, c)
    residents = _resident_ctas(p, c, target)
    load = _busiest_load(c, tiles, card.sms // c.cluster, residents, cdiv(w.k, c.tile_k))
    together, stored = min(load.items, residents), outputs * p.result.bytes
    memory = matrices * w.n * w.row_bytes / card.memory_bytes
    fix_up = (_FIX_UP + 4 * outputs * (load.splits + 1) / _PARTIAL_RATE) * (load.splits > 1)
    if c.scheduler == "in_cluster":
        fix_up = _CLUSTER_FIX_UP + 4 * outputs * (1 - 1 / c.split_k) / _CLUSTER_RATE
    if p.is_direct(c):
        epilogue = _DIRECT.tile + stored * (1 + c.swap + c.pingpong) / _DIRECT.store_rate
        hidden = load.items - 1 if c.pingpong or c.engine == "tcgen05" else load.items * (1 - 1 / together)
        working = load.k_tiles * _direct(p, c, card, together) + (load.items - hidden - 1) * epilogue
        memory += matrices * rows * (w.row_bytes + w.n * p.result.bytes) / card.memory_bytes
        memory *= 1 + _IDLE_TAX * load.idle + _NARROW_TAX * _halvings(p, c)
        outside = epilogue + _OVERLAP_TAX * min(working, memory) + _CLUSTER * (c.cluster > 1)
        outside += _START * w.is_direct  # Coded weights were fitted without it.
        outside += _DIRECT.tile * load.items * (c.scheduler == "dynamic")
    elif w.rescales:
        working = load.k_tiles * _scaled_before(p, c, target, min(load.items, 256 // c.math_threads))
        outside = load.items * (_SCALED_BEFORE.tile + stored / p.epilogue.span / _SCALED_BEFORE.store_rate)
    else:
        working = load.k_tiles * _scaled_after(p, c, target, together)
        outside = load.items * (_SCALED_AFTER.tile / together + stored / _SCALED_AFTER.store_rate)
    return slowest(working, memory) + outside + fix_up


def _count_tiles(p: Matmul, c: GemmConfig) -> tuple[int, int, int]:
    """The matrices that are read, the rows that each meets, and the clusters of tiles."""
    matrices, columns = max(p.rows.matrices, 1), cdiv(p.w.n, c.tile_n * c.cluster_n)
    rows = cdiv(p.all_rows, matrices)
    if p.w.rescales and p.rows.matrices:
        # Routed rows come in unequal numbers, so an expert's last tile is half full.
        matrices = min(matrices, p.all_rows)
        return matrices, rows, max(p.all_rows // c.tile_m + cdiv(matrices, 2), matrices) * columns
    return matrices, rows, matrices * cdiv(rows, c.tile_m * c.cluster_m) * columns


def _resident_ctas(p: Matmul, c: GemmConfig, target: Target) -> int:
    if c.is_warp_specialised or p.w.rescales:
        return 1
    by_registers = int(REGISTER_FILE / (mma.registers(p, c, target) * c.math_threads))
    return max(1, min(target.shared_bytes // footprint(p, c, target), by_registers))


def _busiest_load(c: GemmConfig, tiles: int, workers: int, residents: int, k_tiles: int) -> _Load:
    if c.scheduler != "stream_k":
        items = cdiv(tiles * c.split_k, workers)
        idle = 1 - tiles * c.split_k / (items * workers)
        return _Load(items, items * cdiv(k_tiles, c.split_k), c.split_k, idle)
    whole, left_over = divmod(tiles, workers * residents)
    share = max(cdiv(left_over * k_tiles, workers * residents), min(MIN_STREAM_K_TILES, k_tiles))
    own = residents * (whole * k_tiles + share * (1 + _STREAM_K_TAX) * (left_over > 0))
    return _Load(residents * (whole + 2), own, cdiv(k_tiles, share) + 1, 0)


def _direct(p: Matmul, c: GemmConfig, card: _Card, together: int) -> float:
    """One k-tile of one CTA, of which an SM runs `together`. So for the two functions that follow."""
    size, fit = p.x.bits // 8, _DIRECT
    products, k_bytes = c.tile_m * c.tile_n * c.tile_k, c.tile_k * size
    x_bytes, w_bytes = c.tile_m * k_bytes / c.cluster_n, c.tile_n * k_bytes / c.cluster_m
    fetching = (x_bytes + w_bytes) / fit.l2_rate
    if c.engine == "tcgen05":
        reading = (c.sides[0] + c.sides[1] / (1 + c.pair)) * k_bytes / _SHARED_RATE
        arithmetic = products * size / 2 / _TCGEN05
    elif c.engine == "wgmma":
        side, width = c.sides
        reading = side // 64 * (64 + width) * k_bytes / _SHARED_RATE
        arithmetic = max(products * size / 2 / _WGMMA, _WGMMA_CHAIN * k_bytes / 32)
        arithmetic += _PROMOTION * p.promotes_with(c) * (1 if p.w.is_direct else 1.7)
        fetching += _MISSING_ROW * min(-p.m % (c.tile_m * c.cluster_m), c.tile_m) * k_bytes / 128
        fetching += w_bytes / fit.l2_rate * (_NARROW_PANELS ** _halvings(p, c) - 1)
    else:
        # On CUDA cores, a warp's lanes share most of what they read.
        each = (1 / c.part_m + 1 / c.part_n) * (size if c.engine == "mma" else 1)
        reading = (products * each + x_bytes + w_bytes) / _SHARED_RATE
        arithmetic = products * (size / 2 / card.mma if c.engine == "mma" else 1 / card.fma)
        arithmetic += _FRAGMENT_TAX * reading + _BARRIER / together
    waiting = fit.latency / ((c.stages - 1) * together)
    moved = x_bytes * (1 + c.cluster_n) + w_bytes * (1 + c.cluster_m)
    return slowest(arithmetic, reading, fetching, waiting) + fit.traffic_tax * moved


def _scaled_before(p: Matmul, c: GemmConfig, target: Target, together: int) -> float:
    products = c.tile_m * c.tile_n * c.tile_k
    decoding = c.math_threads // 32 * max(c.part_n // 16, 1) * _DECODE
    if c.engine == "wgmma":
        cycles = slowest(products / _WGMMA, decoding, _LONE_K_TILE) + _NEW_SCALES
    else:
        cycles = slowest(
            products / (_CARDS[target.sm].mma * _MMA_SHARE) + decoding / 2, 2 * _LONE_K_TILE / together
        )
    return cycles + _SCALED_BEFORE.traffic_tax * p.stages(c, target).tile_bytes


def _scaled_after(p: Matmul, c: GemmConfig, target: Target, together: int) -> float:
    assert isinstance(p.w, PackedRows)
    fit, stages, warps, decodes = _SCALED_AFTER, p.stages(c, target), c.math_threads // 32, p.w.fields > 1
    mmas = c.tile_k * p.x.bits // (8 * FRAGMENT_BYTES)
    promotions = c.tile_k // p.promotion_span(c.tile_k) * p.promotes
    promoting = promotions * c.accumulators * (1 + bool(p.x.scales))
    copies = (stages.tile_bytes - stages.x.stage_bytes * (1 - 1 / c.cluster_n)) / fit.l2_rate
    if c.engine == "wgmma":
        products = mmas * c.tile_m * c.tile_n * 16 / _WGMMA
        each_warp: float = _BOOKKEEPING + mmas * 16 * decodes + promoting
        issuing = products / 2 + each_warp * _LONE_WARP + _WGMMA_WAIT * max(promotions, 1)
        if p.w.promotion_group != p.w.group:  # The weights are scaled before the MMA.
            decoding = p.w.decode_cycles * c.tile_k / 256
            return slowest(products + 0.7 * decoding, products / 2 + 2.6 * decoding, copies)
    else:
        width = c.part_n + 8 * p.w.has_zero_points
        products = warps * mmas * c.part_m * width * 16 / _CARDS[target.sm].mma
        each_warp = _BOOKKEEPING + mmas * (c.part_m * width / 128 + c.part_n * decodes) + promoting
        issuing = each_warp * max(warps / 4, _LONE_WARP / together)
    waiting = fit.latency / ((c.stages - 1) * together)
    return slowest(products + _UNHIDDEN * (each_warp * warps / 4 + copies), issuing, copies, waiting)


def _halvings(p: Matmul, c: GemmConfig) -> float:
    """How often 128 bytes must be halved to give the runs in which a tile's rows of w[k, n] are read."""
    return 0 if p.w.k_major else math.log2(128 / math.gcd(c.tile_n * p.x.bits // 8, 128))


def slowest(*times: float, power: float = 8) -> float:
    """The largest, and a little more if another is near it: they never overlap perfectly."""
    return float(sum(time**power for time in times) ** (1 / power))
