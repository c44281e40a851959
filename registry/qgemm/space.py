"""Which of the dense GEMM's configurations suit a quantised one, and how long each is likely to take."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ptxgen.errors import UnsupportedError, UsageError
from ptxgen.formats import QuantizedFormat
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.cost import GPUS, busiest_load, slowest
from ptxgen.registry.gemm.groups import table_bytes
from ptxgen.registry.gemm.space import BARRIER_BYTES, Rules, first_broken
from ptxgen.registry.gemm.staging import STAGING_BYTES
from ptxgen.registry.qgemm.activations import ROW_BYTES
from ptxgen.registry.qgemm.problem import PIECES, STEP, QuantizedGemm
from ptxgen.registry.qgemm.weights import Layout
from ptxgen.targets import Target

_PLAIN = "only quantised weights are decoded for tensor cores; use Gemm for f32, f16 and bf16"
_FEWEST_PIECES = 3
_MOST_ITEMS = 2**27

# Times are in cycles, and rates are for one multiprocessor and one cycle.
_WGMMA = 2048
_MMA_SHARE = 0.65
_DECODE = 130
"""A multiprocessor's time for a step of one strip."""
_LONE_WARP = 900
"""The least that a step takes, however little else the multiprocessor has to do."""
_TURN = 300
"""The tensor cores stand still for part of the time in which a new step's scales are read."""
_TRAFFIC_TAX = 0.006
"""For each byte that enters shared memory."""
_STORE_RATE = 12
_PARTIAL_RATE = 30
_TILE = 800
_JOIN = 2200


def check(p: QuantizedGemm, config: GemmConfig, target: Target) -> None:
    """Refuse a configuration with the first rule that it breaks."""
    if config.engine == "wgmma" and target.name != "sm_90a":
        raise UnsupportedError(f"{config} is impossible on {target}: wgmma needs sm_90a.")
    if rule := first_broken(_rules(p, config, target)):
        raise UsageError(f"{config} is impossible: {rule}.")


def pieces_of_x(p: QuantizedGemm, c: GemmConfig, target: Target) -> int:
    """How many the ring of a `wgmma` kernel holds: as many steps as of the weights, if there is room."""
    others = c.stages * c.tile_n * Layout(p).pitch + BARRIER_BYTES + 4 * c.consumers * STAGING_BYTES
    others += _table_bytes(p)
    return min(PIECES * c.stages, (target.shared_bytes - others) // (c.tile_m * ROW_BYTES))


def _mma_shared_bytes(p: QuantizedGemm, c: GemmConfig) -> int:
    return c.stages * c.tile_m * ROW_BYTES + c.tile_n * Layout(p).pitch + _table_bytes(p)


def _table_bytes(p: QuantizedGemm) -> int:
    return table_bytes(p.experts) + 8 if p.experts else 0


def _rules(p: QuantizedGemm, c: GemmConfig, target: Target) -> Rules:
    yield (
        isinstance(p.format, QuantizedFormat),
        _PLAIN,
    )
    yield c.engine != "fma", "the engine is wgmma or mma; QuantizedGemmGgml runs on CUDA cores"
    yield c.tile_k == STEP, f"tile_k is {STEP}"
    yield not c.pingpong and c.cluster == 1, "pingpong and cluster are for the dense GEMM"
    yield from (_wgmma_rules if c.engine == "wgmma" else _mma_rules)(p, c, target)
    yield c.split_k == 1 or c.scheduler != "stream_k", "stream_k splits k by itself, without split_k"
    yield c.split_k <= p.steps, f"k has {p.steps} steps to split"
    columns = -(-p.columns // c.tile_n)
    items = max((-(-p.all_rows // c.tile_m) + p.experts) * c.split_k, c.band) * columns
    yield items <= _MOST_ITEMS, f"there are at most {_MOST_ITEMS} tiles"


def _wgmma_rules(p: QuantizedGemm, c: GemmConfig, target: Target) -> Rules:
    yield Layout(p).has_aligned_rows, "TMA needs rows of weights that are a multiple of 16 bytes long"
    yield c.swap, "the weights are wgmma's 64-row operand, so say swap"
    yield c.part_m == c.part_n == 0, "part is for mma"
    yield c.tile_n in (64, 128), "tile_n is 64 or 128"
    yield c.tile_m == 8 or (c.tile_m % 16 == 0 and c.tile_m <= 256), "tile_m is 8, or up to 256 in sixteens"
    yield 2 <= c.stages <= 8, "there are 2 to 8 stages"
    yield pieces_of_x(p, c, target) >= _FEWEST_PIECES, f"it needs more shared memory than {target} has"


def _mma_rules(p: QuantizedGemm, c: GemmConfig, target: Target) -> Rules:
    yield not c.swap and c.scheduler != "dynamic", "swap and dynamic are for wgmma"
    for axis, tile, part in (("m", c.tile_m, c.part_m), ("n", c.tile_n, c.part_n)):
        yield tile in (16, 32, 64, 128, 256), f"tile_{axis} is a power of two from 16 to 256"
        yield part in (16, 32, 64, 128) and part <= tile, f"part_{axis} is a power of two from 16 to the tile"
    yield c.part_n <= 32 and c.sums_per_thread <= 64, "a thread has registers for a part of 64x32 or 128x16"
    yield c.summing_threads <= 256, "a block has at most 8 warps"
    yield 2 <= c.stages <= PIECES, f"there are 2 to {PIECES} stages"
    yield _mma_shared_bytes(p, c) <= target.shared_bytes, f"it needs more shared memory than {target} has"


def _wgmma_shapes(p: QuantizedGemm) -> Iterator[GemmConfig]:
    for m in (8, 16, 32, 48, 64, 96, 128, 160, 192, 256):
        if m // 2 < max(p.typical_rows, 8):
            yield GemmConfig("wgmma", m, 128, STEP, 4 if m <= 32 else 3 if m <= 64 else 2, swap=True)


def _mma_shapes(p: QuantizedGemm) -> Iterator[GemmConfig]:
    shapes = [(16, 64, 16, 16), (32, 64, 32, 16), (32, 128, 32, 16), (64, 64, 64, 16), (64, 128, 64, 16)]
    for m, n, part_m, part_n in (*shapes, (128, 128, 128, 16), (64, 256, 64, 32)):
        if m // 2 < max(p.typical_rows, 16):
            yield GemmConfig("mma", m, n, STEP, 3, part_m, part_n)


def _schedules(c: GemmConfig) -> list[GemmConfig]:
    return [c, replace(c, scheduler="stream_k"), *(replace(c, split_k=parts) for parts in (2, 4, 8))]


def _estimate(p: QuantizedGemm, c: GemmConfig, target: Target) -> float:
    """Cycles, roughly."""
    gpu, outputs = GPUS[target.sm], c.tile_m * c.tile_n
    matrices = min(max(p.experts, 1), p.all_rows)
    # Routed rows come in unequal numbers, so an expert's last tile is half full.
    down = p.all_rows // c.tile_m + -(-matrices // 2) if p.experts else -(-p.m // c.tile_m)
    tiles = max(down, matrices) * -(-p.columns // c.tile_n)
    load = busiest_load(c, tiles, gpu.multiprocessors, 1, p.steps)
    strips = c.summing_threads // 32 * max(c.part_n // 16, 1)
    if c.engine == "wgmma":
        step = slowest(outputs * STEP / _WGMMA, strips * _DECODE, _LONE_WARP) + _TURN
    else:
        together = min(load.items, 256 // c.summing_threads)
        step = slowest(
            outputs * STEP / (gpu.mma * _MMA_SHARE) + strips * _DECODE / 2, 2 * _LONE_WARP / together
        )
    step += _TRAFFIC_TAX * (c.tile_m * PIECES * ROW_BYTES + c.tile_n * Layout(p).pitch)
    epilogue = _TILE + outputs * p.dtype.bytes / p.epilogue.span / _STORE_RATE
    join = (_JOIN + 4 * outputs * (load.parts + 1) / _PARTIAL_RATE) * (load.parts > 1)
    memory = matrices * p.columns * Layout(p).row_bytes / gpu.memory_bytes
    return slowest(load.steps * step, memory) + load.items * epilogue + join


def ranked(p: QuantizedGemm, target: Target) -> list[GemmConfig]:
    """The best engine's configurations, the most promising first."""
    if not isinstance(p.format, QuantizedFormat):
        raise UsageError(f"{_PLAIN}.")
    for shapes in (_wgmma_shapes, _mma_shapes)[target.name != "sm_90a" :]:
        candidates = (c for shape in shapes(p) for c in _schedules(shape))
        if valid := [c for c in candidates if not first_broken(_rules(p, c, target))]:
            return sorted(valid, key=lambda config: float(f"{_estimate(p, config, target):.6g}"))
    raise UnsupportedError(
        f"no configuration takes {p.m} x {p.n} x {p.k} with {p.format} weights on {target}."
    )


@lru_cache(maxsize=1024)
def pick(p: QuantizedGemm, target: Target) -> GemmConfig:
    return ranked(p, target)[0]
