"""How the lanes of a block share out a stage: 16 rows of weights by one chunk of columns.

A lane holds two rows, eight apart. The four lanes of a row, in all the warps, each take their own columns of
the chunk. A lane's `seat` is four times its warp, plus which of the four it is.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ptxgen.blocks import row_stream
from ptxgen.formats import QuantizedFormat, WeightFormat
from ptxgen.formats.base import SLICE_COLUMNS
from ptxgen.ptx import Pointer, Value, minimum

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

    def listed(self) -> list[tuple[int, int]]:
        """Each chunk's number and first column."""
        return [(chunk, chunk * self.columns) for chunk in range(self.count)]

    def runs(self, seat: Value) -> list[Value]:
        """Where in a chunk each 16 of this lane's quantised weights start, in the order of their groups."""
        format, index = self.format, self._lane_index(seat)
        assert isinstance(format, QuantizedFormat)
        first = index // format.parts * (format.parts * SLICE_COLUMNS)
        return [first + format.run_column(index % format.parts, run) for run in range(SLICE_COLUMNS // 16)]

    def slices(self, seat: Value, rows: list[Pointer], chunk: Value, stage: Value) -> list[Slice]:
        """This lane's. Past the row's end it reads the last block again, which meets zeros in x."""
        format, index = self.format, self._lane_index(seat)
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

    def _lane_index(self, seat: Value) -> Value:
        """Which of the chunk's runs of `lane_columns` is this lane's."""
        if self.format.parts == 1 or not self.spread:
            return seat
        # Two super-blocks apart is an odd number of words in the formats that are read word by word.
        warp, quarter, team = seat // 4, seat % 4, team_size(self.warps)
        return warp // team * (4 * team) + quarter * team + warp % team
