"""Row layouts: which rows of x meet which matrix of weights.

`RowLayout` describes one, and `Rows` is the same inside a kernel. A main loop sees only rows of tiles, none
of which spans two matrices. Every index is read on the device, and no value of one is unsafe.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, cast

from ptxgen.blocks.reduce import warp_scan
from ptxgen.dtypes import DType, s32, u32
from ptxgen.expr import Size, ceil_div
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum, select, shuffle
from ptxgen.registry.common.indices import load_index
from ptxgen.registry.common.strides import row_strides

S = TypeVar("S", bound=Size)


@dataclass(frozen=True)
class RowLayout:
    """The kinds differ in how a row finds its matrix.

    | kind    | x and y            | row i meets                                             |
    |---------|--------------------|---------------------------------------------------------|
    | dense   | `[m, ·]`           | the one matrix                                          |
    | batched | `[batch, m, ·]`    | the matrix at its index in the batch                    |
    | grouped | `[m, ·]`           | matrix g, where `offsets[g] <= i < offsets[g + 1]`      |
    | masked  | `[matrices, m, ·]` | matrix g, if `i < counts[g]`                            |
    | routed  | y is `[m * top_k]` | matrix `ids[i // top_k, i % top_k]`, in no sorted order |
    """

    kind: Literal["dense", "batched", "grouped", "masked", "routed"] = "dense"
    matrices: int = 0
    gathered: bool = False
    """Row i of the product takes row `indices[i]` of x, or zeros if there is no such row."""
    index_dtype: DType = s32
    size_name: str | None = "m"
    """The argument that counts the rows. With None there is one row, and no axis for it."""
    top_k: int = 1
    row_per_id: bool = False
    """Whether routed x has a row for each id, and not for each token."""
    strided_ids: bool = False

    @property
    def is_ragged(self) -> bool:
        """Whether a matrix's rows may end before the array's do."""
        return self.kind in ("grouped", "masked")

    @property
    def has_leading_axis(self) -> bool:
        return self.kind in ("batched", "masked")

    @property
    def table_shape(self) -> tuple[int, int]:
        """Of the u32s in shared memory that say where each ragged matrix starts."""
        return self.matrices + 1, 2

    @property
    def shared_bytes(self) -> int:
        """The table, and what aligning it may waste."""
        entries, words = self.table_shape
        return (entries + 1) * words * u32.bytes if self.is_ragged else 0

    def max_tile_rows(self, m: S, height: int, matrices: S | None = None) -> S:
        """For `m` rows in tiles of this height, however they are shared out among the matrices."""
        count, tiles = self.matrices if matrices is None else matrices, ceil_div(m, height)
        if self.kind == "routed":
            return cast(S, m * self.top_k)
        if self.kind == "grouped":
            return cast(S, tiles + (count - 1))
        return cast(S, tiles * count if self.has_leading_axis else tiles)

    def declare(self, b: Builder, m: int) -> "Rows":
        return _KINDS[self.kind](b, self, m)


class TileRow(NamedTuple):
    """A row of tiles: rows from `row` on, which meet one matrix as far as `row_end`."""

    matrix: Index
    row: Index
    row_end: Index

    @property
    def bounds(self) -> dict[str, Index]:
        """For an epilogue's `patch`, whose frame has either groups or a batch."""
        return {"row_end": self.row_end, "group": self.matrix, "batch": self.matrix}


class Rows:
    """The dense layout, which the others extend."""

    def __init__(self, b: Builder, layout: RowLayout, m: int) -> None:
        self.b, self.layout = b, layout
        self.m: Size = b.size(layout.size_name, at_most=m) if layout.size_name else 1
        self.count: Size = self.m * layout.top_k
        """The rows of y."""
        self.matrices: list[Size] = [layout.matrices] if layout.matrices else []
        """The leading axis of the weights, if they have one."""
        self.indices: Pointer | None = None

    def declare_x_rows(self, name: str) -> Size:
        """How many rows the array `name` has."""
        return self.b.size(f"{name}_rows") if self.layout.gathered else self.count

    def declare_indices(self) -> None:
        if self.layout.gathered:
            self.indices = self.b.input("indices", self.layout.index_dtype, (self.count,))

    def declare_groups(self) -> None:
        """The buffer that gives the rows their matrices."""

    @property
    def frame(self) -> dict[str, Any]:
        """What `Epilogue.declare` needs to know of the rows."""
        axis = "batch" if self.layout.has_leading_axis else "groups"
        matrices = self.matrices[0] if self.matrices else None
        return {"rows": self.count if self.layout.size_name else None, axis: matrices}

    def max_tile_rows(self, height: int) -> Size:
        return self.layout.max_tile_rows(self.m, height, *self.matrices)

    def count_tile_rows(self, height: int) -> Value:
        """The whole CTA calls this before `find`, once earlier kernels have finished."""
        self._height = height
        return self.b.value(self.max_tile_rows(height))

    def find(self, index: Value) -> TileRow:
        return TileRow(0, index * self._height, self.count)

    def take(self, index: Value, height: int) -> TileRow:
        """Both steps, for a CTA that has one row of tiles to itself. It ends if there is no such row."""
        count = self.count_tile_rows(height)
        if self.layout.is_ragged:
            self.b.exit(where=index >= count)
        return self.find(index)

    def source(self, x: Pointer, row: Value, row_end: Index) -> tuple[Value, Value]:
        """Which row of the matrix `x` a row of the product reads, and whether there is one."""
        if self.indices is None:
            return row, row < row_end
        index = load_index(self.indices[row], row < row_end, otherwise=-1).view(u32)
        return index, index < x.shape[0]


class BatchedRows(Rows):
    def __init__(self, b: Builder, layout: RowLayout, m: int) -> None:
        super().__init__(b, layout, m)
        self.matrices = [b.size("batch", at_most=layout.matrices)]

    def find(self, index: Value) -> TileRow:
        each = self.b.value(ceil_div(self.count, self._height))
        return TileRow(index // each, index % each * self._height, self.count)


class GroupedRows(Rows):
    """Offsets are clamped to the rows and to the offsets before them."""

    def declare_groups(self) -> None:
        self._offsets = self.b.input("offsets", self.layout.index_dtype, (self.layout.matrices + 1,))

    def count_tile_rows(self, height: int) -> Value:
        """This also notes each group's first row and first row of tiles."""
        b, groups = self.b, self.layout.matrices
        self._height, self._table = height, b.shared("groups", u32, self.layout.table_shape, align=8)
        b.comment("One warp works out where each group's tiles start")
        with b.when(b.thread.x < 32):
            row, tiles = b.var(s32, 0), b.var(u32, 0)
            for first in b.range(0, groups + 1, 32, name="groups"):
                group = first + b.lane
                start, end = self._bounds(group, row)
                own = ((end - start).view(u32) + (height - 1)) // height
                so_far = warp_scan(own, b.lane) + tiles
                self._table[group].store([start.view(u32), so_far - own], group <= groups)
                row.set(shuffle(end, 31))
                tiles.set(shuffle(so_far, 31))
        b.barrier()
        return self._table[groups, 1].load()

    def find(self, index: Value) -> TileRow:
        """By bisection: the last group whose tiles start at `index` or before."""
        group, groups = self.b.value(0), self.layout.matrices
        for bit in reversed(range((groups - 1).bit_length())):
            further = minimum(group + (1 << bit), groups)
            group = select(self._table[further, 1].load() <= index, further, group)
        entry = self._table[group]
        start, first_tile = entry.load_vector(2)
        return TileRow(group, start + (index - first_tile) * self._height, (entry + 2).load())

    def _bounds(self, group: Value, taken: Value) -> tuple[Value, Value]:
        """Each lane's group's first row and its end, when the groups before lane 0's end at `taken`."""
        last_row, groups = self.b.value(self.count).view(s32), self.layout.matrices
        offsets = (load_index(self._offsets[g], g <= groups) for g in (group, group + 1))
        first, end = (minimum(offset, last_row) for offset in offsets)
        start = warp_scan(maximum(first, taken), self.b.lane, maximum)
        return start, maximum(end, start)


class MaskedRows(GroupedRows):
    """The table counts rows as if those in use lay end to end."""

    def declare_groups(self) -> None:
        self._counts = self.b.input("counts", s32, (self.layout.matrices,))

    def find(self, index: Value) -> TileRow:
        group, row, row_end = super().find(index)
        start = self._table[group, 0].load()
        return TileRow(group, row - start, row_end - start)

    def _bounds(self, group: Value, taken: Value) -> tuple[Value, Value]:
        given = self._counts[group].load(group < self.layout.matrices)
        used = minimum(maximum(given, 0), self.b.value(self.count).view(s32))
        end = warp_scan(used, self.b.lane) + taken
        return end - used, end


class RoutedRows(Rows):
    """Each row is a row of tiles by itself. One whose id is out of range reads no x, and so gives zeros."""

    def declare_x_rows(self, name: str) -> Size:
        return self.count if self.layout.row_per_id else self.m

    def declare_groups(self) -> None:
        b, layout = self.b, self.layout
        strides = row_strides(b, "ids", layout.strided_ids)
        self._ids = b.input("ids", layout.index_dtype, (self.m, layout.top_k), strides=strides)

    def find(self, index: Value) -> TileRow:
        wanted = load_index(id_of_pair(self._ids, index)).view(u32)
        self._is_routed = wanted < self.layout.matrices
        return TileRow(select(self._is_routed, wanted, 0), index, index + 1)

    def source(self, x: Pointer, row: Value, row_end: Index) -> tuple[Value, Value]:
        return row if self.layout.row_per_id else row // self.layout.top_k, (row < row_end) & self._is_routed


def id_of_pair(ids: Pointer, pair: Value) -> Pointer:
    """In `ids[tokens, top_k]`, counted token by token. Rows that lie end to end need no division."""
    top_k = ids.shape[1]
    return ids + pair if isinstance(ids.strides[0], int) else ids[pair // top_k, pair % top_k]


_KINDS = {
    "dense": Rows,
    "batched": BatchedRows,
    "grouped": GroupedRows,
    "masked": MaskedRows,
    "routed": RoutedRows,
}
