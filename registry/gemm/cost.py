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


_GPUS = {
    75: _Gpu(40, 1400, 512, 64, 200),
    80: _Gpu(108, 1400, 1024, 64, 1200),
    86: _Gpu(82, 1700, 256, 128, 500),
    89: _Gpu(128, 2500, 256, 128, 380),
    90: _Gpu(132, 1700, 1300, 128, 1800),
    100: _Gpu(148, 1800, 1024, 128, 4000),
    120: _Gpu(170, 2400, 256, 128, 700),
}

# Fitted on an H100. Times are in cycles, and rates in bytes a cycle for one multiprocessor.
_WGMMA = 2048
_SHARED_RATE = 128
_L2_RATE = 48
_STORE_RATE = 32
_PARTIAL_RATE = 24
_LATENCY = 1200
_START = 3000
_TILE = 300
_JOIN = 2500
_CLUSTER = 500
_TRAFFIC_TAX = 0.002
"""Cycles for each byte from L2, even where it is not the limit: the power it draws comes off the clock."""
_NARROW_PANELS = 1.5
"""How much dearer TMA is for each halving of the 128 bytes that it moves best."""


def estimate(p: Gemm, c: GemmConfig, target: Target) -> float:
    """Microseconds, roughly."""
    gpu = _GPUS[target.sm]
    rows, matrices = (math.ceil(p.m / p.groups), p.groups) if p.groups else (p.m, max(p.batch, 1))
    tiles = matrices * _parts(rows, c.tile_m * c.cluster_m) * _parts(p.n, c.tile_n * c.cluster_n)
    workers = gpu.multiprocessors // c.cluster if c.cluster < 4 else gpu.multiprocessors // 4 - 1
    items, steps, parts = _busiest_worker(c, tiles, workers, _parts(p.k, c.tile_k))
    together = 1 if c.engine == "wgmma" else min(items, _resident_blocks(p, c, target))

    outputs = c.tile_m * c.tile_n
    epilogue = _TILE + outputs * p.result.bytes / _STORE_RATE + outputs * c.swap / 32
    exposed = 1 if c.pingpong else items / together
    join = (_JOIN + 4 * outputs * (parts + 1) / _PARTIAL_RATE) * (parts > 1)
    loops = steps * _step(p, c, gpu, together)
    memory = matrices * ((rows + p.n) * p.k * p.dtype.bytes + rows * p.n * p.result.bytes) / gpu.memory_bytes
    overheads = _START + _CLUSTER * (c.cluster > 1) + _TILE * items * (c.scheduler == "dynamic")
    return (_slowest(loops + (exposed - 1) * epilogue, memory) + epilogue + join + overheads) / gpu.megahertz


def _busiest_worker(c: GemmConfig, tiles: int, workers: int, steps: int) -> tuple[int, int, int]:
    """Its items, its steps in all, and into how many parts a tile is split."""
    if c.scheduler != "stream_k":
        items = _parts(tiles * c.split_k, workers)
        return items, items * _parts(steps, c.split_k), c.split_k
    whole, left_over = divmod(tiles, workers)
    share = max(_parts(left_over * steps, workers), min(FEWEST_STREAMED_STEPS, steps))
    return whole + 2, whole * steps + share * (left_over > 0), _parts(steps, share) + 1


def _step(p: Gemm, c: GemmConfig, gpu: _Gpu, together: int) -> float:
    """Cycles for one step of one block, of which a multiprocessor runs `together`."""
    products, k_bytes = c.tile_m * c.tile_n * c.tile_k, c.tile_k * p.dtype.bytes
    a_bytes, b_bytes = c.tile_m * k_bytes, c.tile_n * k_bytes
    fetched = a_bytes / c.cluster_n + b_bytes / c.cluster_m
    if c.engine == "wgmma":
        side, width = c.sides
        arithmetic = products * p.dtype.bytes / 2 / _WGMMA
        read = side // 64 * (64 + width) * k_bytes
        if not p.transpose_b:
            fetched += b_bytes / c.cluster_m * (_NARROW_PANELS ** math.log2(64 / math.gcd(c.tile_n, 64)) - 1)
    else:
        arithmetic = products * (p.dtype.bytes / 2 / gpu.mma if c.engine == "mma" else 1 / gpu.fma)
        each = (1 / c.part_m + 1 / c.part_n) * (p.dtype.bytes if c.engine == "mma" else 1.5)
        read = int(products * each) + a_bytes + b_bytes
        arithmetic *= 1 + 32 / (c.summing_threads * together)  # few warps hide less
    waiting = _LATENCY / ((c.stages - 1) * together)
    return _slowest(arithmetic, read / _SHARED_RATE, fetched / _L2_RATE, waiting) + _TRAFFIC_TAX * fetched


def _resident_blocks(p: Gemm, c: GemmConfig, target: Target) -> int:
    registers = (1.5 * c.sums_per_thread + 32) * c.summing_threads
    return max(1, min(target.shared_bytes // shared_bytes(p, c), int(65536 / registers)))


def _slowest(*times: float) -> float:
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
