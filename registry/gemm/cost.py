"""A small model of how long a configuration takes, which chooses one with no GPU and no timing.

A launch takes as long as its busiest multiprocessor, or as its bytes take to cross the memory bus. A step
along k takes as long as the slowest of arithmetic, shared memory and L2.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.problem import Gemm
from ptxgen.registry.gemm.scheduler import FEWEST_STREAMED_STEPS
from ptxgen.registry.gemm.space import configurations, shared_bytes
from ptxgen.targets import Target


class _Gpu(NamedTuple):
    """A typical card of a target. Rates are for one clock cycle."""

    multiprocessors: int
    megahertz: int
    mma: int
    """One multiprocessor's 16-bit multiply-adds with `mma.sync`."""
    fma: int
    memory_bytes: int
    """For the whole card."""


GPUS = {
    75: _Gpu(40, 1400, 512, 64, 200),
    80: _Gpu(108, 1400, 1024, 64, 1200),
    86: _Gpu(82, 1700, 256, 128, 500),
    89: _Gpu(128, 2500, 256, 128, 380),
    90: _Gpu(132, 1750, 1900, 128, 1800),
    100: _Gpu(148, 1800, 1024, 128, 4000),
    120: _Gpu(170, 2400, 256, 128, 700),
}

# Times are in cycles, and rates in bytes a cycle for one multiprocessor. All but the first two were fitted.
_WGMMA = 2048
"""16-bit multiply-adds a cycle."""
_SHARED_RATE = 128
_L2_RATE = 72
_STORE_RATE = 36
_PARTIAL_RATE = 30
_LATENCY = 950
_START = 2400
_TILE = 300
_JOIN = 2200
_CLUSTER = 300
_WGMMA_CHAIN = 60
"""The least time between two `wgmma`s on the same sums."""
_BARRIER = 200
_MISSING_ROW = 6
"""TMA takes far longer to fill a row with zeros than to copy one."""
_NARROW_PANELS = 1.8
"""How much dearer TMA is for each halving of the 128 bytes that it moves best."""
_NARROW_TAX = 0.07
"""The share of the memory bus that each such halving wastes."""
_TRAFFIC_TAX = 0.0019
"""For each byte that leaves L2 or enters shared memory: the power that it draws comes off the clock."""
_FRAGMENT_TAX = 0.18
"""The share of their time in shared memory that `mma` and `fma` fail to hide."""
_IDLE_TAX = 0.25
"""The share of an idle multiprocessor's bandwidth that the others fail to take over."""
_OVERLAP_TAX = 0.08
"""The share of the shorter of work and memory traffic that the longer fails to hide."""
_STREAM_TAX = 0.15
"""Streamed steps are dearer: workers are at different k, so they share less in L2."""


class _Load(NamedTuple):
    """What the busiest worker has to do."""

    items: int
    steps: float
    parts: int
    """Of a tile."""
    idle: float
    """The share of all the workers' time in which they have nothing to do."""


def estimate(p: Gemm, c: GemmConfig, target: Target) -> float:
    """Microseconds, roughly."""
    gpu = GPUS[target.sm]
    rows, matrices = (_parts(p.m, p.groups), p.groups) if p.groups else (p.m, max(p.batch, 1))
    tiles = matrices * _parts(rows, c.tile_m * c.cluster_m) * _parts(p.n, c.tile_n * c.cluster_n)
    residents = 1 if c.engine == "wgmma" else _resident_blocks(p, c, target)
    load = busiest_load(c, tiles, gpu.multiprocessors // c.cluster, residents, _parts(p.k, c.tile_k))
    together = min(load.items, residents)

    outputs = c.tile_m * c.tile_n
    epilogue = _TILE + outputs * p.result.bytes * (1 + c.swap + c.pingpong) / _STORE_RATE
    hidden = load.items - 1 if c.pingpong else load.items * (1 - 1 / together)
    working = load.steps * _step(p, c, gpu, together) + (load.items - hidden - 1) * epilogue
    nbytes = matrices * ((rows + p.n) * p.k * p.dtype.bytes + rows * p.n * p.result.bytes)
    memory = nbytes / gpu.memory_bytes * (1 + _IDLE_TAX * load.idle + _NARROW_TAX * _halvings(p, c))
    join = (_JOIN + 4 * outputs * (load.parts + 1) / _PARTIAL_RATE) * (load.parts > 1)
    overheads = _START + _CLUSTER * (c.cluster > 1) + _TILE * load.items * (c.scheduler == "dynamic")
    body = slowest(working, memory) + _OVERLAP_TAX * min(working, memory)
    return (body + epilogue + join + overheads) / gpu.megahertz


def busiest_load(c: GemmConfig, tiles: int, workers: int, residents: int, steps: int) -> _Load:
    if c.scheduler != "stream_k":
        items = _parts(tiles * c.split_k, workers)
        idle = 1 - tiles * c.split_k / (items * workers)
        return _Load(items, items * _parts(steps, c.split_k), c.split_k, idle)
    whole, left_over = divmod(tiles, workers * residents)
    share = max(_parts(left_over * steps, workers * residents), min(FEWEST_STREAMED_STEPS, steps))
    own_steps = residents * (whole * steps + share * (1 + _STREAM_TAX) * (left_over > 0))
    return _Load(residents * (whole + 2), own_steps, _parts(steps, share) + 1, 0)


def _step(p: Gemm, c: GemmConfig, gpu: _Gpu, together: int) -> float:
    """Cycles for one step of one block, of which a multiprocessor runs `together`."""
    products, k_bytes = c.tile_m * c.tile_n * c.tile_k, c.tile_k * p.dtype.bytes
    a_bytes, b_bytes = c.tile_m * k_bytes / c.cluster_n, c.tile_n * k_bytes / c.cluster_m
    fetching = (a_bytes + b_bytes) / _L2_RATE
    if c.engine == "wgmma":
        side, width = c.sides
        reading = side // 64 * (64 + width) * k_bytes / _SHARED_RATE
        arithmetic = max(products * p.dtype.bytes / 2 / _WGMMA, _WGMMA_CHAIN * k_bytes / 32)
        fetching += _MISSING_ROW * min(-p.m % (c.tile_m * c.cluster_m), c.tile_m) * k_bytes / 128
        fetching += b_bytes / _L2_RATE * (_NARROW_PANELS ** _halvings(p, c) - 1)
    else:
        # Lanes of the fma engine share most of what they read.
        each = (1 / c.part_m + 1 / c.part_n) * (p.dtype.bytes if c.engine == "mma" else 1)
        reading = (products * each + a_bytes + b_bytes) / _SHARED_RATE
        arithmetic = products * (p.dtype.bytes / 2 / gpu.mma if c.engine == "mma" else 1 / gpu.fma)
        arithmetic += _FRAGMENT_TAX * reading + _BARRIER / together
    waiting = _LATENCY / ((c.stages - 1) * together)
    moved = a_bytes * (1 + c.cluster_n) + b_bytes * (1 + c.cluster_m)
    return slowest(arithmetic, reading, fetching, waiting) + _TRAFFIC_TAX * moved


def _halvings(p: Gemm, c: GemmConfig) -> float:
    """How often 128 bytes must be halved to give the pieces in which a tile's rows of b[k, n] are read."""
    return 0 if p.transpose_b else math.log2(128 / math.gcd(c.tile_n * p.dtype.bytes, 128))


def _resident_blocks(p: Gemm, c: GemmConfig, target: Target) -> int:
    registers = (1.4 * c.sums_per_thread + 40 + 30 * c.splits) * c.summing_threads
    return max(1, min(target.shared_bytes // shared_bytes(p, c), int(65536 / registers)))


def slowest(*times: float) -> float:
    """The largest, and a little more if another is near it: they never overlap perfectly."""
    return float(sum(time**8 for time in times) ** (1 / 8))


def _parts(whole: int, part: int) -> int:
    return -(-whole // part)


def ranked(p: Gemm, target: Target) -> list[GemmConfig]:
    """The configurations, the most promising first. Rounding keeps the order the same on every machine."""
    return sorted(configurations(p, target), key=lambda config: float(f"{estimate(p, config, target):.6g}"))


@lru_cache(maxsize=1024)
def pick(p: Gemm, target: Target) -> GemmConfig:
    return ranked(p, target)[0]
