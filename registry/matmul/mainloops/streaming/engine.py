"""What the streaming loop's engines for a `WeightFormat` have in common.

An engine keeps x in shared memory in the form that its instructions want, in *vectors* of 16 columns, and
adds one stage of weights at a time to each lane's accumulators. A lane holds two rows of a stage, eight
apart. The four lanes of a row, in all the warps, each take their own columns: a lane's `share` is four times
its warp, plus which of the four it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.pipeline import store_remote
from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.row_stream import ROWS
from ptxgen.dtypes import DType, f32, u32
from ptxgen.formats import QuantizedFormat, WeightFormat
from ptxgen.formats.base import PART_COLUMNS
from ptxgen.ptx import Builder, Index, Pointer, Value, Var, maximum, minimum
from ptxgen.registry.matmul.mainloops.streaming.frame import PANEL_TILES, KTiles, Window
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.problem import Matmul

Arrays: TypeAlias = dict[str, tuple[DType, tuple[int, ...]]]
"""The type and shape of each array in shared memory."""

VECTOR_COLUMNS = 16
LANE_COLUMNS = 8
"""How many neighbouring columns of x a lane converts."""
SEGMENT_COLUMNS = 32 * LANE_COLUMNS
"""How many a warp then converts."""

_SWIZZLE_PERIOD = 2048
_MAX_SEGMENTS = 8
"""As many as a lane's registers hold while their loads are in flight."""
_PLAIN_LANE_COLUMNS = 16
_PARTIALS_PITCH = ROWS + 4
"""Floats for each row of x, padded so that the lanes of an MMA store to different banks."""


def formats(p: Matmul) -> list[WeightFormat]:
    return [w.format for w, _ in p.projections if isinstance(w, BlockWeights)]


def interleaved_warps(warps: int) -> int:
    """How many neighbouring warps interleave their columns."""
    return max(size for size in range(1, 9) if warps % size == 0)


class BlockPart(NamedTuple):
    """One part of one block, in both of a lane's rows."""

    blocks: list[Pointer]
    part: Value
    column: Value
    """The block's first, in the k-tile."""


@dataclass(frozen=True)
class BlockKTiles(KTiles):
    """How the lanes of a CTA share out a stage."""

    format: WeightFormat
    warps: int
    spread: bool

    @staticmethod
    def of(format: WeightFormat, k: int, warps: int, spread: bool) -> "BlockKTiles":
        columns = 4 * warps * (PART_COLUMNS if isinstance(format, QuantizedFormat) else _PLAIN_LANE_COLUMNS)
        nbytes = columns // format.block * format.block_bytes
        return BlockKTiles(k, columns, nbytes, format.row_bytes(k), format, warps, spread)

    def listed(self) -> list[tuple[int, int]]:
        """Each k-tile's number and first column."""
        return [(k_tile, k_tile * self.columns) for k_tile in range(self.count)]

    def vectors(self, share: Value) -> list[Value]:
        """Where in a k-tile each 16 of this lane's quantised weights start, in the order of their groups."""
        format, index = self.format, self._lane_index(share)
        assert isinstance(format, QuantizedFormat)
        first = index // format.parts * (format.parts * PART_COLUMNS)
        return [first + format.run_column(index % format.parts, run) for run in range(PART_COLUMNS // 16)]

    def parts(self, share: Value, rows: list[Pointer], k_tile: Value, stage: Value) -> list[BlockPart]:
        """This lane's. Past the row's end it reads the last block again, which meets zeros in x."""
        format, index = self.format, self._lane_index(share)
        each = max(1, self.columns // (4 * self.warps) // format.block)
        group, part = index // format.parts, index % format.parts
        in_row, in_k_tile = self.k // format.block, self.columns // format.block
        parts = []
        for i in range(each):
            block = read = group * each + i
            if in_row % in_k_tile and in_row % each == 0:  # This way the block keeps its known alignment.
                read = minimum(group, in_row // each - 1 - k_tile * (in_k_tile // each)) * each + i
            elif in_row % in_k_tile:
                read = minimum(block, in_row - 1 - k_tile * in_k_tile)
            blocks = [row + read * format.block_bytes + stage for row in rows]
            parts.append(BlockPart(blocks, part, block * format.block))
        return parts

    def _lane_index(self, share: Value) -> Value:
        """Which of the k-tile's equal runs of columns is this lane's."""
        if self.format.parts == 1 or not self.spread:
            return share
        # Two super-blocks apart is an odd number of words in the formats that are read word by word.
        warp, quarter, warps = share // 4, share % 4, interleaved_warps(self.warps)
        return warp // warps * (4 * warps) + quarter * warps + warp % warps


class FullStage(NamedTuple):
    """A stage of weights that has arrived, as one lane sees it."""

    k_tiles: BlockKTiles
    parts: list[BlockPart]
    first: Index
    """The column of the window at which it starts."""
    release: Callable[[], None]


class Segment(NamedTuple):
    """A lane's columns of x, from `column` of the window: f32 values, or words of int8 with their scale."""

    column: Value
    values: list[Value]
    scale: Value | None = None


class Partner:
    """The cluster's other CTA. Each of the two converts half the rows of x, and sends them to the other."""

    def __init__(self, b: Builder) -> None:
        self.b, self.rank = b, b.special("cluster_ctarank")
        self._arrived = MBarrier.array(b, "x_arrived", 1, arrivals=1)

    def send(self, to: Pointer, words: Sequence[Value], where: Value | None = None) -> None:
        store_remote(to, words, self._arrived, self.rank ^ 1, where)

    def receive(self, nbytes: int) -> None:
        """Wait for all that the other CTA sends, so that this one cannot end before it has come."""
        self._arrived.arrive_expecting(nbytes, where=self.b.thread.x == 0)
        self._arrived.wait(0)


class Engine(ABC):
    """Its `p` has the rows of one pass."""

    keeps_x_whole: ClassVar[bool] = False
    """Whether it would rather have an SM to itself than take x in windows."""

    decoding: ClassVar[float] = 1
    """For the cost model: how long its decoding takes, as a share of the usual."""

    spreads: ClassVar[bool] = True
    """Whether the four lanes of a row may take different super-blocks."""

    quarter_stride: ClassVar[int] = 1
    """How far apart the four lanes of a row are. The matrix instructions have them side by side."""

    def __init__(self, b: Builder, p: Matmul, window: Window, warp: Value, partner: Partner | None) -> None:
        self.b, self.p, self.window, self.warp, self.partner = b, p, window, warp, partner
        self.row = b.lane // 4 if self.quarter_stride == 1 else b.lane % 8
        self.quarter = b.thread.x // self.quarter_stride % 4
        self.share = b.thread.x // 32 * 4 + self.quarter
        self.run_columns = self.run_segments(p, window) * SEGMENT_COLUMNS
        self.shared = {name: b.shared(name, *array) for name, array in self.all_arrays(p, window).items()}
        self.x = self.shared["x"]
        self.prepare()

    def prepare(self) -> None:  # noqa: B027
        """Emit whatever the engine needs once."""

    @classmethod
    @abstractmethod
    def arrays(cls, p: Matmul, window: Window) -> Arrays: ...

    @classmethod
    def all_arrays(cls, p: Matmul, window: Window) -> Arrays:
        """The engine's own, and those in which the warps add up their partials and the norm's squares."""
        arrays = cls.arrays(p, window)
        arrays["warp_acc"] = f32, (window.round_tiles, window.warps, p.m, _PARTIALS_PITCH)
        if window.splits > 1:
            arrays["inbox"] = f32, (2, window.round_tiles, p.m, ROWS)
        if window.loops:
            arrays["carried_acc"] = f32, (PANEL_TILES, p.m, ROWS)
        if p.x.norm:
            arrays["squares"] = f32, (p.m, cls.runs(p, window))
        return arrays

    @abstractmethod
    def store(self, token: Index, segments: Sequence[Segment]) -> None:
        """Convert and keep one run of a row of x. The whole warp takes part."""

    def finish_window(self) -> None:  # noqa: B027
        """Emit whatever the engine needs once all of a window of x is in shared memory."""

    @abstractmethod
    def accumulate(self, acc: list[Var], stage: FullStage) -> None:
        """Add a stage, and release it once it is read."""

    def hold_x(self, k_tiles: BlockKTiles, registers: int) -> bool:
        """Take the lane's part of x into so many registers, if it fits. `first` must then be a constant."""
        return False

    @classmethod
    def run_segments(cls, p: Matmul, window: Window) -> int:
        """How many segments a warp converts at a time, as one *run*: as many as leave no warp idle."""
        segments = window.columns // SEGMENT_COLUMNS
        limit = min(max(1, p.m * segments // window.warps), _MAX_SEGMENTS // (1 + bool(p.x.norm)))
        return max(size for size in range(1, limit + 1) if segments % size == 0)

    @classmethod
    def runs(cls, p: Matmul, window: Window) -> int:
        """In a window of one row of x."""
        return window.columns // (cls.run_segments(p, window) * SEGMENT_COLUMNS)

    def zeros(self) -> list[Var]:
        """For each row of x, the accumulators of the lane's two rows of weights."""
        return [self.b.var(f32, 0) for _ in range(2 * self.p.m)]

    def publish(self, acc: list[Var], partials: Pointer) -> None:
        """Store the warp's accumulators as `partials[row of x, row of weights]`."""
        own = partials[0, self.row]
        for i, value in enumerate(acc):
            token, half = divmod(i, 2)
            to = own + (token * partials.strides[0] + 8 * half)
            to.store(warp_reduce(value, lanes=4, stride=self.quarter_stride), where=self.quarter == 0)


def vector_of(column: Value, first: Value | None = None) -> tuple[Value, Value | int]:
    """The vector of column `first + column`, as two terms, of which the first is the same for every k-tile.

    Vectors are swizzled in fours, so that the four lanes of a row read different banks whether their columns
    are 64 or 512 apart.
    """
    apart = first is not None and first.residue.alignment >= _SWIZZLE_PERIOD
    vector = (column if first is None or apart else first + column) // VECTOR_COLUMNS
    swizzled = vector ^ ((vector >> 2) + (vector >> 5) & 3)
    return swizzled, first // VECTOR_COLUMNS if first is not None and apart else 0


def amax(values: Sequence[Value], lanes: int) -> Value:
    """Over `values` in each group of neighbouring lanes. A NaN wins, so that it reaches the result."""
    code = values[0].code
    if code.supports("max.NaN.f32"):
        own = tree_reduce([*map(abs, values)], lambda a, b: code.asm("max.NaN.f32", a, b, returns=f32))
    else:
        own = tree_reduce([value.view(u32) & 0x7FFFFFFF for value in values], maximum)
    if lanes == 32 and code.supports("redux.sync"):
        return code.asm("redux.sync.max.u32", own.view(u32), -1, returns=u32).view(f32)
    return warp_reduce(own.view(u32), maximum, lanes).view(f32)
