"""What the ways of multiplying have in common.

An engine keeps x in shared memory in the form that its instructions want, in cells of 16 columns, and adds
one stage of weights at a time to each lane's sums.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.dtypes import f32, u32
from ptxgen.ptx import Builder, Index, Pointer, Value, Var, maximum
from ptxgen.registry.gemv.chunks import Chunks, Slice
from ptxgen.registry.gemv.parameters import Gemv
from ptxgen.registry.gemv.partner import Partner

Release: TypeAlias = Callable[[], None]

CELL_COLUMNS = 16
LANE_COLUMNS = 8
"""How many neighbouring columns of x a lane converts."""
PIECE_COLUMNS = 32 * LANE_COLUMNS

_SWIZZLE_PERIOD = 2048
_MOST_PIECES = 8
"""As many as a lane's registers hold while their loads are under way."""


@dataclass(frozen=True)
class Window:
    """The part of x that is in shared memory at once. Zeros pad the last one."""

    columns: int
    count: int
    warps: int
    turn_tiles: int
    """How many tiles' sums wait beside it. Adding them up makes the warps meet, so it is done seldom."""


class Piece(NamedTuple):
    """A lane's columns of x, from `column` of the window: f32 values, or words of int8 with their scale."""

    column: Value
    values: list[Value]
    scale: Value | None = None


class Engine(ABC):
    keeps_x_whole: ClassVar[bool] = False
    """Whether it would rather have a multiprocessor to itself than take x in parts."""

    quarter_stride: ClassVar[int] = 1
    """How far apart the four lanes of a row are. The matrix instructions have them side by side."""

    def __init__(self, b: Builder, p: Gemv, window: Window, warp: Value, partner: Partner | None) -> None:
        self.b, self.p, self.window, self.warp, self.partner = b, p, window, warp, partner
        self.row = b.lane // 4 if self.quarter_stride == 1 else b.lane % 8
        self.quarter = b.thread.x // self.quarter_stride % 4
        self.seat = b.thread.x // 32 * 4 + self.quarter
        self.declare()

    @abstractmethod
    def declare(self) -> None:
        """The engine's arrays in shared memory."""

    @classmethod
    @abstractmethod
    def shared_bytes(cls, p: Gemv, window: Window) -> int: ...

    @abstractmethod
    def store(self, token: Index, pieces: Sequence[Piece]) -> None:
        """Convert and keep one run of a row of x. The whole warp takes part."""

    @abstractmethod
    def accumulate(
        self, sums: list[Var], chunks: Chunks, slices: list[Slice], first: Index, release: Release
    ) -> None:
        """Add a stage, whose chunk starts at column `first` of the window, and release it once it is read."""

    def hold_x(self, chunks: Chunks, registers: int) -> bool:
        """Take the lane's part of x into so many registers, if it fits. `first` must then be a constant."""
        return False

    @property
    def run_pieces(self) -> int:
        """How many pieces a warp converts at a time: as many as leave no warp idle."""
        pieces = self.window.columns // PIECE_COLUMNS
        most = min(max(1, self.p.m * pieces // self.window.warps), _MOST_PIECES // (1 + self.p.norm))
        return max(size for size in range(1, most + 1) if pieces % size == 0)

    def zeros(self) -> list[Var]:
        """For each row of x, the sums of the lane's two rows of weights."""
        return [self.b.var(f32, 0) for _ in range(2 * self.p.m)]

    def publish(self, sums: list[Var], totals: Pointer) -> None:
        """Store the warp's sums as `totals[row of x, row of weights]`."""
        mine = totals[0, self.row]
        for i, own in enumerate(sums):
            token, half = divmod(i, 2)
            place = mine + (token * totals.strides[0] + 8 * half)
            place.store(warp_reduce(own, lanes=4, stride=self.quarter_stride), where=self.quarter == 0)


def cell_of(column: Value, first: Value | None = None) -> tuple[Value, Value | int]:
    """The cell of column `first + column`, as two terms, of which the first is the same for every chunk.

    Cells are swizzled in fours, so that the four lanes of a row read different banks whether their columns
    are 64 or 512 apart.
    """
    apart = first is not None and first.residue.alignment >= _SWIZZLE_PERIOD
    cell = (column if first is None or apart else first + column) // CELL_COLUMNS
    return cell ^ ((cell >> 2) + (cell >> 5) & 3), first // CELL_COLUMNS if first is not None and apart else 0


def largest_magnitude(values: Sequence[Value], lanes: int) -> Value:
    """Over `values` in each group of neighbouring lanes. A NaN wins, so that it reaches the result."""
    code = values[0].code
    if code.supports("max.NaN.f32"):
        own = tree_reduce(
            [abs(value) for value in values], lambda a, b: code.asm("max.NaN.f32", a, b, returns=f32)
        )
    else:
        own = tree_reduce([value.view(u32) & 0x7FFFFFFF for value in values], maximum)
    if lanes == 32 and code.supports("redux.sync"):
        return code.asm("redux.sync.max.u32", own.view(u32), -1, returns=u32).view(f32)
    return warp_reduce(own.view(u32), maximum, lanes).view(f32)
