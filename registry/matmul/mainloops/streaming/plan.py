"""The streaming loop's plans. A `WeightFormat` needs an engine, and its warps, ring and x fitted to an SM."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ptxgen.blocks.row_stream import ROWS, RowStream
from ptxgen.dtypes import bf16
from ptxgen.errors import UnsupportedError
from ptxgen.formats import QuantizedFormat
from ptxgen.registry.common.sizes import cdiv, next_power_of_two
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.mainloops.streaming import cost, integer_engines
from ptxgen.registry.matmul.mainloops.streaming.engine import SEGMENT_COLUMNS, BlockKTiles, Engine, formats
from ptxgen.registry.matmul.mainloops.streaming.float_engines import DirectEngine, FloatEngine, HalfEngine
from ptxgen.registry.matmul.mainloops.streaming.frame import PANEL_TILES, KTiles, StreamPlan, Window
from ptxgen.registry.matmul.mainloops.streaming.levels_engine import LevelsEngine
from ptxgen.registry.matmul.problem import GemvOptions, Matmul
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
_MIN_SPLIT_K_OF_ROWS = 1024
"""The same where the split also spares the conversion of several rows."""


class KSplit(NamedTuple):
    """How k is shared out: among a CTA's warps, and among the CTAs of a cluster."""

    warps: int
    splits: int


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
            return LevelsEngine if all(map(LevelsEngine.takes, formats(p))) else HalfEngine
        return integer_engines.Int16MmaEngine if target.sm >= 80 else integer_engines.Int16Dp4aEngine
    as_given = dtype.bits == 16 and all(format.storage == dtype for format in formats(p)) and not p.x.norm
    has_mma = dtype != bf16 or target.sm >= 80
    return DirectEngine if as_given and has_mma and p.w.k % 16 == 0 else FloatEngine


def find_plan(p: Matmul, c: GemmConfig, engine: type[Engine], target: Target) -> StreamPlan | None:
    """`p` has the rows of one pass. The configuration's warps and stages are the most that may be used."""

    def best(k_splits: Sequence[KSplit], min_stages: Sequence[int] = (3, 2)) -> StreamPlan | None:
        candidates = partial(_candidates, p, c, engine, target, k_splits)
        plans = (plan for least in min_stages for plan in candidates() if plan.stages >= least)
        return next(plans, None)

    whole = _whole_k(p, c)
    if not _may_split(p, c, target):
        return best(whole)
    if p.m <= MAX_INTEGER_ROWS or not issubclass(engine, HalfEngine):
        return best([*_filling_split(p), *whole])
    # Every CTA converts its window of all the rows, so with a long k a split also pays where no SM is idle.
    splits = [_split(p, n, warps) for n in _allowed_splits(p, _MIN_SPLIT_K_OF_ROWS) for warps in (8, 10)]
    plans = filter(None, [best(whole), *(best([each], min_stages=[3]) for each in dict.fromkeys(splits))])
    return min(plans, key=lambda plan: cost.cycles(p, engine, plan), default=None)


def make_plan(p: Matmul, c: GemmConfig, engine: type[Engine], target: Target) -> StreamPlan:
    if plan := find_plan(p, c, engine, target):
        return plan
    raise UnsupportedError(
        f"{p.m} rows of x with k = {p.w.k} and {c.tile_k // WARP_COLUMNS} warps do not fit in the "
        f"{target.shared_bytes} bytes of shared memory of {target}; use fewer warps, or QuantizedGemv, which "
        "takes x in chunks."
    )


def _candidates(
    p: Matmul, c: GemmConfig, engine: type[Engine], target: Target, k_splits: Sequence[KSplit]
) -> Iterator[StreamPlan]:
    """The better ones first: in the order of `k_splits`, then two CTAs on an SM, then more of x at once."""
    k, spread = p.w.k, p.gemv.spread and engine.spreads
    as_read = [format.for_rows_of(k) for format in formats(p)]
    max_stages = min(c.stages, RowStream.kind(target).max_stages)
    for warps, splits in k_splits:
        k_tiles = [BlockKTiles.of(format, k, warps, spread) for format in as_read]
        stage_bytes = c.tile_n * max(each.pitch for each in k_tiles)
        step = math.lcm(SEGMENT_COLUMNS, *(each.columns for each in k_tiles))
        for ctas in _resident_ctas(p, c, warps, target):
            for window in _windows(p, step, warps, splits):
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
                    prefetch_bytes=_PREFETCH_BYTES // (2 if _is_brief(p) else 1),
                    resident_ctas=ctas,
                    paired=issubclass(engine, HalfEngine) and window.count == 1 and _suits_pairs(p, target),
                    hoists=_has_registers_to_hoist(p, k_tiles, window),
                )


def _summed_ctas(p: Matmul) -> int:
    """A cluster has one for each expert that a summed row chose, and a power of two in all."""
    return max(2, next_power_of_two(p.rows.top_k)) if p.rows.kind == "summed" else 1


def _resident_ctas(p: Matmul, c: GemmConfig, warps: int, target: Target) -> tuple[int, ...]:
    if c.blocks > 1:
        return (c.blocks,)
    return (2, 1) if warps <= 8 and _suits_two_ctas(p, target) else (1,)


def _units(p: Matmul) -> int:
    """k in multiples of one warp's columns of a stage."""
    k = p.w.k
    return cdiv(k, min(BlockKTiles.of(format.for_rows_of(k), k, 1, False).columns for format in formats(p)))


def _whole_k(p: Matmul, c: GemmConfig) -> list[KSplit]:
    asked = c.tile_k // WARP_COLUMNS
    most = min(asked, _units(p))
    counts = [asked] if p.gemv.exact_warps else [most, *(n for n in (4, 2, 1) if n < most)]
    return [KSplit(warps, _summed_ctas(p)) for warps in counts]


def _may_split(p: Matmul, c: GemmConfig, target: Target) -> bool:
    is_plain = not (p.more or p.x.norm) and p.gemv == GemvOptions(p.gemv.arithmetic) and c.tile_n == ROWS
    return target.sm == 90 and is_plain and p.rows.kind != "summed" and c.blocks == 1


def _allowed_splits(p: Matmul, min_k: int) -> list[int]:
    return [splits for splits in (2, 4) if p.w.k >= min_k * splits]


def _split(p: Matmul, splits: int, max_warps: int) -> KSplit:
    own = cdiv(_units(p), splits)
    return KSplit(cdiv(own, cdiv(own, max_warps)), splits)


def _filling_split(p: Matmul) -> list[KSplit]:
    """A cluster shares out k where whole tiles would leave many SMs idle."""
    rounds = {splits: cost.own_tiles(p, splits) / splits for splits in (1, *_allowed_splits(p, _MIN_SPLIT_K))}
    splits = min(rounds, key=rounds.__getitem__)
    return [] if rounds[splits] > 0.8 * rounds[1] else [_split(p, splits, 10 if splits == 4 else 8)]


def _has_registers_to_hoist(p: Matmul, k_tiles: Sequence[BlockKTiles], window: Window) -> bool:
    """Each format has addresses of its own, and a partial last k-tile adds more."""
    count = len({each.format.name for each in k_tiles})
    if window.warps > 8 or (len(k_tiles) > 1 and window.count > 1):
        return False
    return count == 1 or p.m <= 8


def _is_small(p: Matmul) -> bool:
    return cost.weight_bytes(p) <= SMALL_WEIGHTS


def _is_brief(p: Matmul) -> bool:
    """Small weights with so few rows that x is soon staged."""
    return _is_small(p) and p.m <= MAX_INTEGER_ROWS


def _suits_two_ctas(p: Matmul, target: Target) -> bool:
    """Two CTAs have 96 registers a thread, and with several rows one CTA is faster."""
    return p.m == 1 and _is_small(p) and target.sm in (90, 100)


def _suits_pairs(p: Matmul, target: Target) -> bool:
    return target.sm == 90 and not _is_brief(p) and p.m % 2 == 0 and not p.x.norm


def _stages_in_flight(p: Matmul, engine: type[Engine], target: Target, stage_bytes: int) -> int:
    """sm_100's memory is about twice as fast. Where arithmetic sets the pace, x matters more than a stage."""
    stages = round(_IN_FLIGHT * (2 if target.sm == 100 else 1) / stage_bytes)
    bound_by_arithmetic = p.m > MAX_INTEGER_ROWS and engine is not DirectEngine
    return max(2, stages - 1 if bound_by_arithmetic else stages)


def _windows(p: Matmul, step: int, warps: int, splits: int) -> Iterator[Window]:
    """Ways to take x in equal parts of whole k-tiles, the largest first, and for each the longest round."""
    steps = cdiv(p.w.k, step)
    if p.rows.kind == "summed":
        yield Window(steps * step, 1, warps, 8, splits)
        return
    if splits > 1:
        size = cdiv(steps, splits)
        if cdiv(steps, size) == splits:
            yield from (Window(size * step, splits, warps, n, splits) for n in _split_rounds(p, splits))
        return
    # A long round takes registers that three formats beside a norm and many rows cannot spare.
    is_cramped = p.m > 12 and bool(p.x.norm) and len(set(formats(p))) > 2
    counts = {"any": range(1, steps + 1), "whole": [1], "chunks": [steps]}[p.gemv.x_in_shared]
    for size in sorted({cdiv(steps, count) for count in counts}, reverse=True):
        for round_tiles in {1: [8], 2: [4]}.get(p.m, [2] if is_cramped else [4, 2]):
            yield Window(size * step, cdiv(steps, size), warps, round_tiles)


def _split_rounds(p: Matmul, splits: int) -> list[int]:
    """An exchange takes longer the more rows it has, so then the rounds are as few and as short as can be."""
    if p.m <= MAX_INTEGER_ROWS:
        return [8, 4]
    own = cost.own_tiles(p, splits)
    return [cdiv(own, cdiv(own, most)) for most in (10, 5, 3)[p.m > 8 :]]
