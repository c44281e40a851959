"""How the lanes of a block share out a stage: 16 rows of weights by one chunk of columns.

Lanes are placed as the matrix instructions have them: lane 4g + t holds rows g and g + 8. The four lanes of
a row, in all the warps, each take their own columns of the chunk.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ptxgen.blocks import row_stream
from ptxgen.formats import QuantizedFormat, WeightFormat
from ptxgen.formats.base import SLICE_COLUMNS
from ptxgen.ptx import Builder, Pointer, Value, minimum

_PLAIN_LANE_COLUMNS = 16


def team_size(warps: int) -> int:
    """How many neighbouring warps interleave their columns."""
    return max(size for size in range(1, 9) if warps % size == 0)


class Slice(NamedTuple):
    """One part of one block, in both of a lane's rows."""

    blocks: list[Pointer]
    part: Value
    column: Value
    """The block's first, in the chunk."""


@dataclass(frozen=True)
class Chunks:
    format: WeightFormat
    k: int
    warps: int
    spread: bool

    @property
    def lane_columns(self) -> int:
        return SLICE_COLUMNS if isinstance(self.format, QuantizedFormat) else _PLAIN_LANE_COLUMNS

    @property
    def columns(self) -> int:
        return 4 * self.warps * self.lane_columns

    @property
    def count(self) -> int:
        return -(-self.k // self.columns)

    @property
    def nbytes(self) -> int:
        """Of a row's piece, in a whole chunk."""
        return self.columns // self.format.block * self.format.block_bytes

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.k)

    @property
    def pitch(self) -> int:
        aligned = self.nbytes % row_stream.UNIT == 0 and self.row_bytes % row_stream.UNIT == 0
        return row_stream.pitch(min(self.nbytes, self.row_bytes), aligned)

    def nbytes_of(self, chunk: Value) -> Value | int:
        if self.k % self.columns == 0:
            return self.nbytes
        return minimum(self.row_bytes - chunk * self.nbytes, self.nbytes)

    def slices(self, b: Builder, rows: list[Pointer], chunk: Value, stage: Value) -> list[Slice]:
        """This lane's. Past the row's end it reads the last block again, which meets zeros in x."""
        format, index = self.format, self._lane_index(b)
        each = max(1, self.lane_columns // format.block)
        group, part = index // format.parts, index % format.parts
        in_row, in_chunk = self.k // format.block, self.columns // format.block
        slices = []
        for i in range(each):
            block = read = group * each + i
            if in_row % in_chunk and in_row % each == 0:  # this way the block keeps its known alignment
                read = minimum(group, in_row // each - 1 - chunk * (in_chunk // each)) * each + i
            elif in_row % in_chunk:
                read = minimum(block, in_row - 1 - chunk * in_chunk)
            slices.append(
                Slice([row + read * format.block_bytes + stage for row in rows], part, block * format.block)
            )
        return slices

    def _lane_index(self, b: Builder) -> Value:
        """Which of the chunk's runs of `lane_columns` is this lane's."""
        warp, quarter = b.thread.x // 32, b.thread.x % 4
        if self.format.parts == 1 or not self.spread:
            return 4 * warp + quarter
        # Two super-blocks apart is an odd number of words in the formats that are read word by word.
        team = team_size(self.warps)
        return warp // team * (4 * team) + quarter * team + warp % team
