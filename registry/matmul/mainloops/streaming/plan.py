"""The streaming loop's plans. A `WeightFormat` needs an engine, and its warps, ring and x fitted to an SM."""

import math
from collections.abc import Iterator, Sequence

from ptxgen.blocks.row_stream import ROWS, RowStream
from ptxgen.dtypes import bf16
from ptxgen.errors import UnsupportedError
from ptxgen.formats import QuantizedFormat
from ptxgen.registry.common.sizes import cdiv, next_power_of_two
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.mainloops.streaming import integer_engines
from ptxgen.registry.matmul.mainloops.streaming.engine import SEGMENT_COLUMNS, BlockKTiles, Engine, formats
from ptxgen.registry.matmul.mainloops.streaming.float_engines import DirectEngine, FloatEngine, HalfEngine
from ptxgen.registry.matmul.mainloops.streaming.frame import PANEL_TILES, KTiles, StreamPlan, Window
from ptxgen.registry.matmul.problem import GemvOptions, Matmul
from ptxgen.registry.matmul.scheduler import SMS_IN_CLUSTERS
from ptxgen.targets import Target

WARP_COLUMNS = 256
"""A configuration's `tile_k` is this for each warp: the warp's columns of a stage, with quantised weights."""
SMALL_WEIGHTS = 14_000_000
"""Up to this many bytes, half an SM holds nearly all of a CTA's share."""

MAX_INTEGER_ROWS = 2
"""The integer engines repeat their work for each row of x. Beyond this, decoding to f16 once is cheaper."""
_SMALL_ARRAYS = 512
"""Bytes of shared memory for barriers and alignment."""
_IN_FLIGHT = 60_000
"""The bytes that a CTA has on their way, on sm_90. These fill the memory bus. With more, x and the end of the
launch before would queue behind them."""
_PACKED_STAGES_IN_FLIGHT = 3
_PREFETCH_BYTES = 32_000
"""What a CTA brings into L2 while it waits for earlier kernels. With more, x would queue behind them."""
_MIN_SPLIT_K = 1536


def packed_plan(p: Matmul, c: GemmConfig, k_tiles: KTiles) -> StreamPlan:
    return StreamPlan(
        k_tiles=[k_tiles],
        window=Window(c.tile_k, k_tiles.count, warps=PANEL_TILES, round_tiles=PANEL_TILES),
        stages=c.stages,
        stages_in_flight=_PACKED_STAGES_IN_FLIGHT,
        prefetch_bytes=_PREFETCH_BYTES // 2 if _is_small(p) else _PREFETCH_BYTES,
    )


def choose_engine(p: Matmul, target: Target) -> type[Engine]:
    arithmetic, dtype = p.gemv.arithmetic, p.x.values.dtype
    if arithmetic in ("dp4a", "f32"):
        return integer_engines.Dp4aEngine if arithmetic == "dp4a" else FloatEngine
    if all(isinstance(format, QuantizedFormat) for format in formats(p)):
        if p.m > MAX_INTEGER_ROWS or arithmetic == "f16":
            return HalfEngine
        return integer_engines.Int16MmaEngine if target.sm >= 80 else integer_engines.Int16Dp4aEngine
    as_given = dtype.bits == 16 and all(format.storage == dtype for format in formats(p)) and not p.x.norm
    has_mma = dtype != bf16 or target.sm >= 80
    return DirectEngine if as_given and has_mma and p.w.k % 16 == 0 else FloatEngine


def find_plan(p: Matmul, c: GemmConfig, engine: type[Engine], target: Target) -> StreamPlan | None:
    """`p` has the rows of one pass. The configuration's warps and stages are the most that may be used."""
    plans = (plan for least in (3, 2) for plan in _candidates(p, c, engine, target) if plan.stages >= least)
    return next(plans, None)


def make_plan(p: Matmul, c: GemmConfig, engine: type[Engine], target: Target) -> StreamPlan:
    if plan := find_plan(p, c, engine, target):
        return plan
    raise UnsupportedError(
        f"{p.m} rows of x with k = {p.w.k} and {c.tile_k // WARP_COLUMNS} warps do not fit in the "
        f"{target.shared_bytes} bytes of shared memory of {target}; use fewer warps, or QuantizedGemv, which "
        "takes x in chunks."
    )


def _candidates(p: Matmul, c: GemmConfig, engine: type[Engine], target: Target) -> Iterator[StreamPlan]:
    """The better ones first: more warps, then two CTAs on an SM, then more of x at once."""
    k, spread, asked = p.w.k, p.gemv.spread, c.tile_k // WARP_COLUMNS
    as_read = [format.for_rows_of(k) for format in formats(p)]
    enough = cdiv(k, min(BlockKTiles.of(format, k, 1, spread).columns for format in as_read))
    max_warps, max_stages = min(asked, enough), min(c.stages, RowStream.kind(target).max_stages)
    whole = [asked] if p.gemv.exact_warps else [max_warps, *(n for n in (4, 2, 1) if n < max_warps)]
    choices = [*_split_k(p, c, enough, target), *((warps, _summed_ctas(p)) for warps in whole)]
    for warps, splits in choices:
        k_tiles = [BlockKTiles.of(format, k, warps, spread) for format in as_read]
        stage_bytes = c.tile_n * max(each.pitch for each in k_tiles)
        step = math.lcm(SEGMENT_COLUMNS, *(each.columns for each in k_tiles))
        for ctas in _resident_ctas(p, c, warps, target):
            for window in _windows(p, step, warps, ctas, splits):
                if ctas == 2 and window.loops and engine.keeps_x_whole:
                    break
                arrays = engine.all_arrays(p, window).values()
                used = sum(dtype.bytes * math.prod(shape) for dtype, shape in arrays)
                used += sum(format.codebook_bytes for format in set(as_read))
                room = target.shared_bytes_each(ctas) - used - _SMALL_ARRAYS - p.rows.shared_bytes
                yield StreamPlan(
                    k_tiles=k_tiles,
                    window=window,
                    stages=min(room // stage_bytes, max_stages),
                    stages_in_flight=_stages_in_flight(p, engine, target, stage_bytes * cdiv(c.blocks, 2)),
                    prefetch_bytes=_PREFETCH_BYTES // 2 * (p.m <= 2) if _is_small(p) else _PREFETCH_BYTES,
                    resident_ctas=ctas,
                    paired=engine is HalfEngine and window.count == 1 and _suits_pairs(p, target),
                    hoists=_has_registers_to_hoist(p, k_tiles, window, ctas),
                )


def _summed_ctas(p: Matmul) -> int:
    """A cluster has one for each expert that a summed row chose, and a power of two in all."""
    return max(2, next_power_of_two(p.rows.top_k)) if p.rows.kind == "summed" else 1


def _resident_ctas(p: Matmul, c: GemmConfig, warps: int, target: Target) -> tuple[int, ...]:
    if c.blocks > 1:
        return (c.blocks,)
    return (2, 1) if warps <= 8 and _suits_two_ctas(p, target) else (1,)


def _split_k(p: Matmul, c: GemmConfig, units: int, target: Target) -> list[tuple[int, int]]:
    """The warps and the splits, if a cluster should share out k. k is `units` times one warp's columns.

    That pays where whole tiles leave many SMs idle.
    """
    if target.sm != 90 or p.more or p.x.norm or p.gemv != GemvOptions(p.gemv.arithmetic) or c.tile_n != ROWS:
        return []
    if p.rows.kind == "summed" or c.blocks > 1:
        return []
    tiles = cdiv(p.w.n, ROWS) * _matrices(p)
    allowed = [1, *(s for s in (2, 4) if p.w.k >= _MIN_SPLIT_K * s)]
    rounds = {s: cdiv(tiles, SMS_IN_CLUSTERS[s] // s) / s for s in allowed}
    splits = min(rounds, key=rounds.__getitem__)
    if rounds[splits] > 0.8 * rounds[1]:
        return []
    own = cdiv(units, splits)
    return [(cdiv(own, cdiv(own, 10 if splits == 4 else 8)), splits)]


def _has_registers_to_hoist(p: Matmul, k_tiles: Sequence[BlockKTiles], window: Window, ctas: int) -> bool:
    """Each format has addresses of its own, and a partial last k-tile adds more."""
    count = len({each.format.name for each in k_tiles})
    if window.warps > 8 or (len(k_tiles) > 1 and window.count > 1):
        return False
    if ctas == 2 and p.m > 1:
        return count == 1 and p.w.k % k_tiles[0].columns == 0
    return count == 1 or p.m <= 8


def _is_small(p: Matmul) -> bool:
    return sum(w.n * w.row_bytes for w, _ in p.projections) * _matrices(p) <= SMALL_WEIGHTS


def _matrices(p: Matmul) -> int:
    """How many one CTA may go through."""
    return p.rows.max_tile_rows(p.m, p.m) if p.rows.kind == "chosen" else 1


def _suits_two_ctas(p: Matmul, target: Target) -> bool:
    """Two CTAs have 96 registers a thread: too few for several rows with a norm or an integer engine."""
    is_f16 = p.m > MAX_INTEGER_ROWS and p.gemv.arithmetic in ("fastest", "f16")
    return (p.m == 1 or (is_f16 and not p.x.norm)) and _is_small(p) and target.sm in (90, 100)


def _suits_pairs(p: Matmul, target: Target) -> bool:
    return target.sm == 90 and not _is_small(p) and p.m % 2 == 0 and not p.x.norm


def _stages_in_flight(p: Matmul, engine: type[Engine], target: Target, stage_bytes: int) -> int:
    """sm_100's memory is about twice as fast. Where arithmetic sets the pace, x matters more than a stage."""
    stages = round(_IN_FLIGHT * (2 if target.sm == 100 else 1) / stage_bytes)
    bound_by_arithmetic = p.m > MAX_INTEGER_ROWS and engine is not DirectEngine
    return max(2, stages - 1 if bound_by_arithmetic else stages)


def _windows(p: Matmul, step: int, warps: int, ctas: int, splits: int) -> Iterator[Window]:
    """Ways to take x in equal parts of whole k-tiles, the largest first, and for each the longest round."""
    steps = cdiv(p.w.k, step)
    if p.rows.kind == "summed":
        yield Window(steps * step, 1, warps, 8, splits)
        return
    if splits > 1:
        size = cdiv(steps, splits)
        if cdiv(steps, size) == splits:
            yield from (Window(size * step, splits, warps, tiles, splits) for tiles in (8, 4)[p.m > 8 :])
        return
    # A long round takes registers that two CTAs, or three formats beside a norm and many rows, cannot spare.
    is_cramped = ctas > 1 or (p.m > 12 and bool(p.x.norm) and len(set(formats(p))) > 2)
    counts = {"any": range(1, steps + 1), "whole": [1], "chunks": [steps]}[p.gemv.x_in_shared]
    for size in sorted({cdiv(steps, count) for count in counts}, reverse=True):
        for round_tiles in {1: [8], 2: [4]}.get(p.m, [2] if is_cramped else [4, 2]):
            yield Window(size * step, cdiv(steps, size), warps, round_tiles)
