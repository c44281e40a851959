"""The configurations for Hopper's short launches, in the order of `short_cost.py`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, product

from ptxgen.blocks.row_stream import ROWS
from ptxgen.formats import QuantizedFormat
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul import short_cost
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.mainloops.streaming import blocks
from ptxgen.registry.matmul.mainloops.tiled import max_registers
from ptxgen.registry.matmul.mainloops.wgmma.producer import Roles
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.operands.narrowed import K_TILE
from ptxgen.registry.matmul.operands.packed import LOW_TILE
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.room import fits, is_quick, with_stages
from ptxgen.registry.matmul.rules import is_valid
from ptxgen.registry.matmul.scheduler import resident_ctas
from ptxgen.registry.matmul.short_cost import is_small_m
from ptxgen.targets import Target

_CLUSTER_SPLITS = (2, 3, 4, 5, 6, 8)
_SHORTLIST = 12
"""Past small M, the finer cost model sorts this many of the other's favourites again."""


def for_small_m(p: Matmul, target: Target) -> list[GemmConfig]:
    if not (is_small_m(p) and short_cost.applies(p, target)):
        return []
    return _by_cost(p, [*_small_m_shapes(p, target), *_filling_shapes(p, target)], target)


def past_small_m(p: Matmul, favourites: list[GemmConfig], target: Target) -> list[GemmConfig]:
    """Plain weights outweigh x in a short launch, so a cluster should share them rather than x."""
    if not short_cost.applies(p, target):
        return []
    useful = (c for c in favourites if not p.w.is_direct or (c.cluster_n == 1 and c.scheduler != "dynamic"))
    return _by_cost(p, [*islice(useful, _SHORTLIST), *_filling_shapes(p, target)], target)


def _by_cost(p: Matmul, configs: Iterable[GemmConfig], target: Target) -> list[GemmConfig]:
    fitting = (c for c in dict.fromkeys(configs) if fits(p, c, target))
    return sorted(fitting, key=lambda c: short_cost.cycles(p, c, target))


def _small_m_shapes(p: Matmul, target: Target) -> Iterator[GemmConfig]:
    """Few tiles cannot fill the SMs, so these are narrow, share an SM, and split k within a cluster."""
    if p.m <= 16 and p.w.rescales:
        yield blocks.config(p.m)
    elif p.m <= 16 and not p.w.is_direct:
        for k in (2048, 1024):
            yield with_stages(p, GemmConfig("mma", 8 if p.m <= 8 else 16, ROWS, k, swap=True), target, 16)
    m = next(rows for rows in (8, 16, 32, 48, 64) if p.m <= rows)
    is_deep = p.w.rescales or m <= LOW_TILE or p.x.bits == 8
    k = 1024 // p.x.bits if p.w.is_direct else K_TILE if is_deep else 128
    for n, ctas in ((128, 1), (128, 2), (64, 2), (64, 3)):
        plain = GemmConfig("wgmma", m, n, k, swap=True, blocks=ctas)
        if not (is_valid(p, plain, target) and is_quick(p, plain, target)):
            continue
        if isinstance(p.w, BlockWeights) and not _has_registers_for_blocks(p, p.w, plain, target):
            continue
        splits = [s for s in _CLUSTER_SPLITS if cdiv(p.w.n, n) * s <= resident_ctas(s, ctas)]
        schedules = [plain, *(replace(plain, split_k=s, scheduler="in_cluster") for s in splits)]
        schedules += [replace(plain, scheduler="stream_k")] * (ctas == 1)
        for c in schedules:
            yield from _block_rings(p, c, target) if p.w.rescales else [with_stages(p, c, target)]


def _has_registers_for_blocks(p: Matmul, w: BlockWeights, c: GemmConfig, target: Target) -> bool:
    """ptxas would spill, or serialise the MMAs. Groups of 16 weights have twice as many scales to hold."""
    assert isinstance(w.format, QuantizedFormat)
    threads = c.math_threads + Roles.of(p.stages(c, target), c).threads
    return max_registers(c.blocks * threads) >= (96 if w.format.group > 16 and c.tile_m <= 32 else 128)


def _block_rings(p: Matmul, c: GemmConfig, target: Target) -> list[GemmConfig]:
    """The deepest ring that holds whole k-tiles of x, and the deepest short one that takes x in parts.

    Decoding sets the pace, so depth itself does not pay. It keeps more than `blocks` CTAs from one SM.
    """
    rings = [d for n in range(12 if c.blocks > 1 else 4, 1, -1) if fits(p, d := replace(c, stages=n), target)]
    whole = [d for d in rings if p.stages(d, target).x.parts == 1]
    return [*whole[:1], *[d for d in rings if d.stages <= 4 and d not in whole][:1]]


def _filling_shapes(p: Matmul, target: Target) -> Iterator[GemmConfig]:
    """Without swap, a tile of plain weights has any width. These are the narrowest for the fewest waves."""
    if not (p.w.is_direct and p.w.k_major and p.x.bits == 16 and p.m > 16):
        return
    for m, (splits, cluster) in product((64, 128), ((1, 1), (1, 2), (2, 1), (3, 1), (4, 1))):
        if m * cluster >= 2 * max(p.m, 64):
            continue
        slots, each_column = resident_ctas(splits * cluster, 1), cdiv(p.m, m * cluster) * cluster * splits
        waves = {n: cdiv(each_column * cdiv(p.w.n, n), slots) for n in range(32, 257, 16)}
        n = min(waves, key=waves.__getitem__)
        spills = splits == 3 and n > 160
        if splits == 1 or (waves[n] == 1 and not spills):
            c = GemmConfig("wgmma", m, n, 64, cluster_m=cluster)
            c = replace(c, split_k=splits, scheduler="in_cluster") if splits > 1 else c
            yield with_stages(p, c, target, 12 if n <= 64 else 8)
