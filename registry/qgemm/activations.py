"""The first launch: x becomes f16 in a workspace, laid out as the second wants it in shared memory.

Each row is scaled by a power of two, so that none overflows or vanishes. Its columns are put in the order in
which the lanes decode the weights, so that no weight has to change lanes.
"""

from collections.abc import Sequence

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.team import Team, each
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile
from ptxgen.blocks.vectors import load_floats, narrow, store_words
from ptxgen.dtypes import f16, f32, u8, u32
from ptxgen.expr import Size, ceil_div
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.halves import powers_of_two
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum
from ptxgen.registry.gemm.scheduler import Work
from ptxgen.registry.qgemm.problem import PIECE, PIECES, STEP, QuantizedGemm

ROW_BYTES = PIECE * f16.bytes

_ATOM = 16
"""A thread takes the columns of one matrix instruction at a time: four of each lane's."""
_MOST_THREADS = 512


class Activations:
    def __init__(self, b: Builder, p: QuantizedGemm, rows: Size, tile_rows: int) -> None:
        self.b, self.p, self.rows, self.tile_rows = b, p, rows, tile_rows
        self.piece_bytes = tile_rows * ROW_BYTES
        tiles = ceil_div(rows, tile_rows)
        self._padded_rows = tiles * tile_rows
        stride = b.size("x_stride", multiple_of=CHUNK_BYTES // p.dtype.bytes)
        self._x = b.input("x", p.dtype, (rows, p.k), strides=(stride, 1), align=CHUNK_BYTES)
        self._halves = b.workspace("x_halves", u8, (tiles, p.steps * PIECES, self.piece_bytes))
        self._scales = b.workspace("x_scales", f32, (self._padded_rows,))

    def launch_narrowing(self) -> None:
        """A block for each row. The rows that fill the last tile become zeros."""
        b, atoms = self.b, self.p.steps * STEP // _ATOM
        threads = min(max(1 << (atoms - 1).bit_length(), 32), _MOST_THREADS)
        b.launch(self._padded_rows, threads)
        team, row = Team(b, threads), b.block.x
        b.release_next_kernel()
        b.wait_for_previous_kernel()

        b.comment("Find the row's largest magnitude")
        largest = b.var(u32, 0)
        for atom in b.range(b.thread.x, atoms, threads, name="measure"):
            sizes = [abs(x) for four in self._load(row, atom) for x in four]
            largest.set(maximum(largest, tree_reduce(sizes, maximum).view(u32)))
        up, down = powers_of_two(team.reduce([largest], each(maximum))[0])
        self._scales[row].store(down, where=b.thread.x == 0)

        b.comment("Scale it, narrow it, and swizzle it as a shared tile is")
        for atom in b.range(b.thread.x, atoms, threads, name="narrow"):
            lanes = [narrow([x * up for x in four], f16) for four in self._load(row, atom)]
            start = self._halves[row // self.tile_rows, atom // 4, row % self.tile_rows * ROW_BYTES]
            for half, chunk in enumerate(zip(*lanes, strict=True)):
                store_words(start + ((atom % 4 * 2 + half) ^ row % 8) * CHUNK_BYTES, chunk)

    def _load(self, row: Value, atom: Value) -> list[list[Value]]:
        """For each lane, the four columns that it decodes for this instruction."""
        p, format = self.p, self.p.format
        assert isinstance(format, QuantizedFormat)
        first, piece = atom // (STEP // _ATOM) * STEP + atom % 4 * 4, atom // 4 % PIECES
        columns = [first + format.run_column(lane, piece) for lane in range(4)]
        exists = row < self.rows
        return [
            load_floats(self._x[row, column], 4, exists & (column < p.k) if p.k % STEP else exists)
            for column in columns
        ]

    def declare_pieces(self, count: int) -> SharedTile:
        return SharedTile.declare(self.b, "x", f16, self.tile_rows, PIECE, count)

    def piece(self, work: Work, index: Index) -> Pointer:
        """A tile's piece, as `piece_bytes` to copy unchanged."""
        return self._halves[work.row // self.tile_rows, index]

    def scales(self, first: Value, count: int) -> Sequence[Sequence[Value]]:
        """For each eight of `count` rows, what undoes the scaling of the two whose sums this lane holds."""
        mine = self._scales[first.multiple_of(8) + self.b.lane % 4 * 2]
        return [(mine + eight).load_vector(2) for eight in range(0, count, 8)]
