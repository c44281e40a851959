"""The configurations worth considering, and a rough model of how long each takes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

from ptxgen.blocks.row_stream import RowStream
from ptxgen.errors import UnsupportedError
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.cost import GPUS, busiest_load, slowest
from ptxgen.registry.mixed import space
from ptxgen.registry.mixed.problem import MixedConfig, MixedGemm
from ptxgen.targets import Target

_MMA_SHAPES = (
    (16, 64, 16, 16),
    (16, 128, 16, 32),
    (32, 64, 32, 16),
    (32, 128, 32, 32),
    (64, 64, 32, 32),
    (64, 128, 32, 32),
    (64, 128, 64, 32),
    (128, 128, 64, 32),
)
_MOST_DEPTHS_AHEAD = 8
"""A longer ring of weights is slower."""

# Times are in cycles, and rates are for one multiprocessor and one cycle.
_WGMMA = 2048
_WGMMA_WAIT = 150
_L2_RATE = 48
_STORE_RATE = 24
_PARTIAL_RATE = 30
_LATENCY = 1200
_TILE = 1000
_JOIN = 2200
_STEP = 60
"""A warp's instructions for copies and barriers."""
_LONE_WARP = 3
"""The time between two instructions of one warp."""
_UNHIDDEN = 0.3
"""The share of the copies and other instructions that the products fail to hide."""


def _candidates(p: MixedGemm) -> Iterator[GemmConfig]:
    """Sums are folded at the end of a step, so `batch_invariant` allows one engine and depth for every m."""
    depth, is_free = max(128, 4 * p.layer.slice), not p.computation.batch_invariant
    depths = (depth, depth // 2) if is_free else (depth,)
    for (m, n, part_m, part_n), k, stages in product(_MMA_SHAPES, depths, (4, 3, 2)):
        if m // 2 < max(p.m, 16):
            yield GemmConfig("mma", m, n, k, stages, part_m, part_n)
    for m, stages in product((8, 16, 32, 64, 96, 128, 192, 256), (6, 4, 3)):
        if is_free and m // 2 < max(p.m, 8):
            for k, across in (depth, 1), (2 * depth, 1) if m <= space.LOW_TILE else (depth, 2):
                if k * stages <= _MOST_DEPTHS_AHEAD * depth:
                    yield GemmConfig("wgmma", m, 128, k, stages, cluster_n=across, swap=True)


def _step(p: MixedGemm, c: GemmConfig, target: Target, together: int) -> float:
    """Of one block, of which a multiprocessor runs `together`."""
    layer, warps = p.layer, c.summing_threads // 32
    slices, folds = c.tile_k // layer.slice, c.tile_k // p.span(c.tile_k) * p.folds_each_step
    decodes, folding = layer.x.bits > layer.w.bits, folds * c.sums_per_thread * (1 + layer.scales_x)
    copies = (
        space.stage_bytes(p, c) - c.tile_m * c.tile_k * layer.x.bits / 8 * (1 - 1 / c.cluster_n)
    ) / _L2_RATE
    if c.engine == "wgmma":
        products = slices * c.tile_m * c.tile_n * 16 / _WGMMA
        each_warp: float = _STEP + slices * 16 * decodes + folding
        issuing = products / 2 + each_warp * _LONE_WARP + _WGMMA_WAIT * max(folds, 1)
    else:
        width = c.part_n + 8 * p.layer.shifts_weights
        products = warps * slices * c.part_m * width * 16 / GPUS[target.sm].mma
        each_warp = _STEP + slices * (c.part_m * width / 128 + c.part_n * decodes) + folding
        issuing = each_warp * max(warps / 4, _LONE_WARP / together)
    waiting = _LATENCY / ((c.stages - 1) * together)
    return slowest(products + _UNHIDDEN * (each_warp * warps / 4 + copies), issuing, copies, waiting)


def _estimate(p: MixedGemm, c: GemmConfig, target: Target) -> float:
    gpu, layer, outputs = GPUS[target.sm], p.layer, c.tile_m * c.tile_n
    matrices, rows = max(layer.experts, 1), -(-p.m // max(p.groups, 1))
    tiles = matrices * -(-rows // c.tile_m) * -(-layer.n // (c.tile_n * c.cluster))
    residents = space.resident_blocks(p, c, target)
    load = busiest_load(c, tiles, gpu.multiprocessors // c.cluster, residents, -(-layer.k // c.tile_k))
    together = min(load.items, residents)
    memory = matrices * layer.n * layer.k * layer.w.bits / 8 / gpu.memory_bytes
    epilogue = _TILE / together + outputs * layer.result.bytes / _STORE_RATE
    join = (_JOIN + 4 * outputs * (load.parts + 1) / _PARTIAL_RATE) * (load.parts > 1)
    return slowest(load.steps * _step(p, c, target, together), memory) + load.items * epilogue + join


def ranked(p: MixedGemm, target: Target) -> list[MixedConfig]:
    """The configurations, the most promising first. Rounding keeps the order the same on every machine.

    Where `wgmma` is valid it goes before `mma`, which is far slower even for one row.
    """
    space.check_target(p, target)
    schedules: list[dict[str, Any]] = [
        {},
        {"scheduler": "stream_k"},
        *({"split_k": parts} for parts in (2, 4)),
    ]
    shapes = [c for c in _candidates(p) if space.is_valid(p, c, 1, target)]
    varied = (replace(shape, **schedule) for shape, schedule in product(shapes, schedules))
    if not (valid := [c for c in varied if space.is_valid(p, c, 1, target)]):
        raise UnsupportedError(f"{p.m} rows of {p.layer} make too many tiles; build for fewer.")
    valid.sort(key=lambda c: (c.engine != "wgmma", float(f"{_estimate(p, c, target):.6g}")))
    return [MixedConfig(c) for c in (*_for_few_rows(p, target), *valid)]


def _for_few_rows(p: MixedGemm, target: Target) -> list[GemmConfig]:
    """The loop for few rows, with as deep a ring as fits."""
    depths = range(RowStream.kind(target).most_stages, 2, -1)
    configs = (space.few_rows_config(8 if p.m <= 8 else 16, stages) for stages in depths)
    return [c for c in configs if space.is_valid(p, c, 1, target)][:1]


@lru_cache(maxsize=1024)
def pick(p: MixedGemm, target: Target) -> MixedConfig:
    return ranked(p, target)[0]
