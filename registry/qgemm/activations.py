"""The first launch: x becomes f16 in a workspace, laid out as the second wants it in shared memory.

Each row is scaled by a power of two, so that none overflows or vanishes. Its columns are put in the order in
which the lanes decode the weights, so that no weight has to change lanes.
"""

from collections.abc import Sequence

from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.team import Team, each
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile
from ptxgen.blocks.vectors import load_floats, narrow, store_words
from ptxgen.dtypes import f16, f32, s32, u8, u32
from ptxgen.expr import Size, ceil_div
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.halves import powers_of_two
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum
from ptxgen.registry.gemm.groups import Groups, MaskedGroups
from ptxgen.registry.gemm.scheduler import Work
from ptxgen.registry.qgemm.problem import PIECE, PIECES, STEP, QuantizedGemm

ROW_BYTES = PIECE * f16.bytes

_ATOM = 16
"""A thread takes the columns of one matrix instruction at a time: four of each lane's."""
_MOST_THREADS = 512


class Activations:
    """The workspace holds whole tiles. Where rows come in groups, each group starts a new one."""

    def __init__(self, b: Builder, p: QuantizedGemm, rows: Size, tile_rows: int) -> None:
        self.b, self.p, self.rows, self.tile_rows = b, p, rows, tile_rows
        self.piece_bytes = tile_rows * ROW_BYTES
        self._x = self._declare_x()
        self._indices = b.input("indices", s32, (rows,)) if p.routing == "indexed" else None
        self.groups = (MaskedGroups if p.is_masked else Groups)(b, p.experts, rows) if p.experts else None
        self._tiles = self.groups.most_tile_rows(tile_rows) if self.groups else ceil_div(rows, tile_rows)
        self._halves = b.workspace("x_halves", u8, (self._tiles, p.steps * PIECES, self.piece_bytes))
        self._scales = b.workspace("x_scales", f32, (self._tiles, tile_rows))

    def _declare_x(self) -> Pointer:
        b, p = self.b, self.p
        if p.is_masked:
            return b.input("x", p.dtype, (p.experts, self.rows, p.k), align=CHUNK_BYTES)
        rows = b.size("x_rows") if p.routing == "indexed" else self.rows
        stride = b.size("x_stride", multiple_of=CHUNK_BYTES // p.dtype.bytes)
        return b.input("x", p.dtype, (rows, p.k), strides=(stride, 1), align=CHUNK_BYTES)

    def launch_narrowing(self) -> None:
        """A block for each row of each tile. Rows that do not exist become zeros."""
        b, atoms = self.b, self.p.steps * STEP // _ATOM
        threads = min(max(1 << (atoms - 1).bit_length(), 32), _MOST_THREADS)
        b.launch(self._tiles * self.tile_rows, threads)
        team, place = Team(b, threads), b.block.x % self.tile_rows
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        tile, row, exists = self._find_row(b.block.x // self.tile_rows, place)

        b.comment("Find the row's largest magnitude")
        largest = b.var(u32, 0)
        for atom in b.range(b.thread.x, atoms, threads, name="measure"):
            sizes = [abs(x) for four in self._load(row, exists, atom) for x in four]
            largest.set(maximum(largest, tree_reduce(sizes, maximum).view(u32)))
        up, down = powers_of_two(team.reduce([largest], each(maximum))[0])
        self._scales[tile, place].store(down, where=b.thread.x == 0)

        b.comment("Scale it, narrow it, and swizzle it as a shared tile is")
        for atom in b.range(b.thread.x, atoms, threads, name="narrow"):
            lanes = [narrow([x * up for x in four], f16) for four in self._load(row, exists, atom)]
            start = self._halves[tile, atom // 4, place * ROW_BYTES]
            for half, chunk in enumerate(zip(*lanes, strict=True)):
                store_words(start + ((atom % 4 * 2 + half) ^ place % 8) * CHUNK_BYTES, chunk)

    def _find_row(self, index: Value, place: Value) -> tuple[Value, Pointer, Value]:
        """For a place in the `index`th tile: that tile in the workspace, the row of x, and if it exists."""
        if self.groups:
            self.b.exit(where=index >= self.groups.tabulate(self.tile_rows))
        matrix, top, end = self.groups.find(index) if self.groups else (0, index * self.tile_rows, self.rows)
        x, row = self._x[matrix] if self.p.is_masked else self._x, top + place
        exists = row < end
        if self._indices:
            row = self._indices[row].load(exists, otherwise=-1).view(u32)
            exists = row < x.shape[0]
        return self._tile(matrix, top), x[row], exists

    def _tile(self, matrix: Index, top: Value) -> Value:
        """A group may start in the tile in which the one before it ends, so each moves on by one."""
        each = self.b.value(ceil_div(self.rows, self.tile_rows)) if self.p.is_masked else 1
        return top // self.tile_rows + matrix * each

    def _load(self, row: Pointer, exists: Value, atom: Value) -> list[list[Value]]:
        """For each lane, the four columns that it decodes for this instruction."""
        p, format = self.p, self.p.format
        assert isinstance(format, QuantizedFormat)
        first, piece = atom // (STEP // _ATOM) * STEP + atom % 4 * 4, atom // 4 % PIECES
        columns = [first + format.run_column(lane, piece) for lane in range(4)]
        return [
            load_floats(row + column, 4, exists & (column < p.k) if p.k % STEP else exists)
            for column in columns
        ]

    def declare_pieces(self, count: int) -> SharedTile:
        return SharedTile.declare(self.b, "x", f16, self.tile_rows, PIECE, count)

    def pieces(self, work: Work) -> Pointer:
        """A tile's, each of `piece_bytes` to copy unchanged."""
        return self._halves[self._tile(work.matrix, work.row)]

    def scales(self, work: Work, first: Index, count: int) -> Sequence[Sequence[Value]]:
        """For each eight of `count` rows, what undoes the scaling of the two whose sums this lane holds."""
        mine = self._scales[self._tile(work.matrix, work.row), self.b.lane % 4 * 2 + first]
        return [(mine + eight).load_vector(2) for eight in range(0, count, 8)]
