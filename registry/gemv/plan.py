"""Choosing a GEMV's arithmetic, and fitting its warps, its ring and its copy of x into shared memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ptxgen.blocks.row_stream import RowStream
from ptxgen.dtypes import bf16
from ptxgen.errors import UnsupportedError
from ptxgen.formats import QuantizedFormat
from ptxgen.registry.gemv.chunks import Chunks
from ptxgen.registry.gemv.engine import PIECE_COLUMNS, Engine, Window
from ptxgen.registry.gemv.engine_f16 import DirectEngine, HalfEngine
from ptxgen.registry.gemv.engine_f32 import FloatEngine
from ptxgen.registry.gemv.engine_int import Dp4aEngine, Int16Dp4aEngine, Int16MmaEngine
from ptxgen.registry.gemv.parameters import Gemv
from ptxgen.registry.gemv.totals import Totals
from ptxgen.targets import Target

_MOST_INTEGER_ROWS = 2
"""The integer engines repeat their work for each row of x. Beyond this, decoding to f16 once is cheaper."""

_SMALL_ARRAYS = 512
"""Bytes of shared memory for barriers and alignment."""

_SMALL_WEIGHTS = 14_000_000
"""Up to this many bytes, half a multiprocessor holds nearly all of a block's share."""
_IN_FLIGHT = 60_000
"""The bytes that a block has on their way, on sm_90. These fill the memory bus. With more, x and the end of
the launch before would queue behind them."""


@dataclass(frozen=True)
class Plan:
    engine: type[Engine]
    chunks: tuple[Chunks, ...]
    """For each projection."""
    window: Window
    stages: int
    resident_blocks: int
    """Two for small weights, so that the next launch loads nearly all of its own while this one runs. For
    others one, with a ring so deep that it goes on filling until x has come."""
    stages_in_flight: int
    paired: bool
    """Whether each two blocks share the conversion of x."""
    hoists: bool
    """Whether a consumer has the registers to hold its addresses from the start."""

    @property
    def pitch(self) -> int:
        return max(chunks.pitch for chunks in self.chunks)

    @property
    def spare_registers(self) -> int:
        """Those of a consumer that may hold x."""
        return 0 if self.window.warps > 8 else 80 // self.resident_blocks


def make_plan(p: Gemv, target: Target) -> Plan:
    engine = _engine(p, target)
    for fewest_stages in (3, 2):
        for plan in _candidates(p, engine, target):
            if plan.stages >= fewest_stages:
                return plan
    raise UnsupportedError(
        f"{p.m} rows of x with k = {p.k} and {p.num_warps} warps do not fit in the {target.shared_bytes} "
        f"bytes of shared memory of {target}; use fewer warps, or QuantizedGemv, which takes x in chunks."
    )


def _engine(p: Gemv, target: Target) -> type[Engine]:
    formats = [projection.format for projection in p.projections]
    if p.arithmetic in ("dp4a", "f32"):
        return Dp4aEngine if p.arithmetic == "dp4a" else FloatEngine
    if all(isinstance(format, QuantizedFormat) for format in formats):
        if p.m > _MOST_INTEGER_ROWS or p.arithmetic == "f16":
            return HalfEngine
        return Int16MmaEngine if target.sm >= 80 else Int16Dp4aEngine
    as_given = p.dtype.bits == 16 and all(format.storage == p.dtype for format in formats) and not p.norm
    has_mma = p.dtype != bf16 or target.sm >= 80
    return DirectEngine if as_given and has_mma and p.k % 16 == 0 else FloatEngine


def _candidates(p: Gemv, engine: type[Engine], target: Target) -> Iterator[Plan]:
    """The better ones first: more warps, then two blocks on a multiprocessor, then more of x at once."""
    formats = [projection.format.for_rows_of(p.k) for projection in p.projections]
    enough = -(-p.k // min(Chunks(format, p.k, 1, p.spread).columns for format in formats))
    most, most_stages = min(p.num_warps, enough), RowStream.kind(target).most_stages
    for warps in [p.num_warps] if p.exact_warps else [most, *(n for n in (4, 2, 1) if n < most)]:
        chunks = tuple(Chunks(format, p.k, warps, p.spread) for format in formats)
        for blocks in (2, 1) if warps <= 8 and _suits_two_blocks(p, target) else (1,):
            for window in _windows(p, math.lcm(PIECE_COLUMNS, *(c.columns for c in chunks)), warps, blocks):
                if blocks == 2 and window.count > 1 and engine.keeps_x_whole:
                    break
                used = engine.shared_bytes(p, window) + Totals.shared_bytes(p, window) + _SMALL_ARRAYS
                stage_bytes = p.outputs_per_block * max(each.pitch for each in chunks)
                stages = min((target.shared_bytes_each(blocks) - used) // stage_bytes, most_stages)
                in_flight = _stages_in_flight(p, engine, target, stage_bytes)
                paired = engine is HalfEngine and window.count == 1 and _suits_pairs(p, target)
                hoists = _has_registers_to_hoist(p, chunks, window, blocks)
                yield Plan(engine, chunks, window, stages, blocks, in_flight, paired, hoists)


def _has_registers_to_hoist(p: Gemv, chunks: Sequence[Chunks], window: Window, blocks: int) -> bool:
    """Each format has addresses of its own, and a partial last chunk adds more."""
    formats = len({each.format.name for each in chunks})
    if window.warps > 8 or (len(chunks) > 1 and window.count > 1):
        return False
    if blocks == 2 and p.m > 1:
        return formats == 1 and p.k % chunks[0].columns == 0
    return formats == 1 or p.m <= 8


def _suits_two_blocks(p: Gemv, target: Target) -> bool:
    """Two blocks have 96 registers a thread: too few for several rows with a norm or an integer engine."""
    is_lean = p.m == 1 or (p.m > _MOST_INTEGER_ROWS and p.arithmetic in ("fastest", "f16") and not p.norm)
    return is_lean and p.weight_bytes <= _SMALL_WEIGHTS and target.sm in (90, 100)


def _suits_pairs(p: Gemv, target: Target) -> bool:
    return target.sm == 90 and p.weight_bytes > _SMALL_WEIGHTS and p.m % 2 == 0 and not p.norm


def _stages_in_flight(p: Gemv, engine: type[Engine], target: Target, stage_bytes: int) -> int:
    """sm_100's memory is about twice as fast. Where arithmetic sets the pace, x matters more than a stage."""
    stages = round(_IN_FLIGHT * (2 if target.sm == 100 else 1) / stage_bytes)
    bound_by_arithmetic = p.m > _MOST_INTEGER_ROWS and engine is not DirectEngine
    return max(2, stages - 1 if bound_by_arithmetic else stages)


def _windows(p: Gemv, step: int, warps: int, blocks: int) -> Iterator[Window]:
    """Ways to take x in equal parts of whole chunks, the largest first, and for each the longest turn."""
    steps = -(-p.k // step)
    counts = {"any": range(1, steps + 1), "whole": [1], "chunks": [steps]}[p.x_in_shared]
    for size in sorted({-(-steps // count) for count in counts}, reverse=True):
        for turn_tiles in {1: [8], 2: [4]}.get(p.m, [4, 2] if blocks == 1 else [2]):
            yield Window(size * step, -(-steps // size), warps, turn_tiles)
