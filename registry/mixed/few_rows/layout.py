"""How the loop for few rows shares out its work and its shared memory."""

from ptxgen.blocks import row_stream
from ptxgen.blocks.row_stream import ROWS
from ptxgen.dtypes import f32
from ptxgen.ptx import Builder
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import SCALE_TYPES, ZERO_TYPES

GROUP = 128
WARP_GROUPS = 2
WARP_COLUMNS = WARP_GROUPS * GROUP
WARPS = 8
WINDOW = WARPS * WARP_COLUMNS
PANEL = WARPS
"""Tiles; each warp finishes one."""

PITCH = row_stream.pitch(WINDOW // 2, aligned=True)
LINE = 64
"""The columns of x in a swizzled line of shared memory."""
X_LINES = WINDOW // LINE + 1
"""For a row of x. With one to spare, eight rows are swizzled in eight ways, and so lie in different banks."""

_CONSUMERS = 1
"""The named barrier."""


def shared_bytes(layer: Layer, rows: int, stages: int) -> int:
    entry = sum(dtype.bytes for dtype in (SCALE_TYPES[layer.scales], ZERO_TYPES.get(layer.zeros)) if dtype)
    sums_and_tables = WARPS * PANEL * ROWS * (rows * f32.bytes + 2 * WARP_GROUPS * entry)
    return stages * ROWS * PITCH + rows * X_LINES * LINE * layer.x.stored.bytes + sums_and_tables


def meet_consumers(b: Builder) -> None:
    b.barrier(_CONSUMERS, 32 * WARPS)
