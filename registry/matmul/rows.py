"""Row layouts: which rows of x meet which matrix of weights.

`RowLayout` describes one, and `Rows` is the same inside a kernel. A main loop sees only rows of tiles, none
of which spans two matrices. Every index is read on the device, and no value of one is unsafe.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, TypeVar, cast

from ptxgen.blocks.reduce import tree_reduce, warp_scan
from ptxgen.dtypes import DType, f32, s32, u32
from ptxgen.expr import Size, at_most, ceil_div
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum, select, shuffle
from ptxgen.registry.common.indices import load_index
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.common.strides import row_strides
from ptxgen.registry.matmul import choices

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
    | chosen  | y has `matrices`   | each matrix g among its `ids`, and gives `y[g, i]`      |
    | summed  | x has `matrices`   | its own `ids`, whose products it adds up by `weights`   |
    """

    kind: Literal["dense", "batched", "grouped", "masked", "routed", "chosen", "summed"] = "dense"
    matrices: int = 0
    gathered: bool = False
    """Row i of the product takes row `indices[i]` of x, or zeros if there is no such row."""
    index_dtype: DType = s32
    size_name: str | None = "m"
    """The argument that counts the rows. With None there is one row, and no axis for it."""
    top_k: int = 1
    strided_ids: bool = False
    bias_dtype: DType | None = None
    """That of `matrix_bias[matrices, n]`, which summed rows add to each product before they weight it."""
    settled: bool = False
    """Whether no kernel in flight writes the ids or the offsets, as after another product that read them."""

    @property
    def is_ragged(self) -> bool:
        """Whether a matrix's rows may end before the array's do."""
        return self.kind in ("grouped", "masked")

    @property
    def has_unused_tiles(self) -> bool:
        """Whether there may be fewer rows of tiles than `max_tile_rows`."""
        return self.is_ragged or self.kind == "chosen"

    @property
    def is_unsorted(self) -> bool:
        """Whether all the tokens make one row of tiles, which meets the matrices that they chose."""
        return self.kind in ("chosen", "summed")

    @property
    def x_has_leading_axis(self) -> bool:
        return self.kind in ("batched", "masked", "summed")

    @property
    def y_has_leading_axis(self) -> bool:
        return self.kind in ("batched", "masked", "chosen")

    @property
    def table_shape(self) -> tuple[int, int]:
        """Of the u32s in shared memory that say where each ragged matrix starts."""
        return self.matrices + 1, 2

    @property
    def shared_bytes(self) -> int:
        """The table, and what aligning it may waste."""
        if self.is_unsorted:
            return choices.shared_bytes(self.matrices)
        entries, words = self.table_shape
        return (entries + 1) * words * u32.bytes if self.is_ragged else 0

    def max_tile_rows(self, m: S, height: int, matrices: S | None = None) -> S:
        """For `m` rows in tiles of this height, however they are shared out among the matrices."""
        count, tiles = self.matrices if matrices is None else matrices, ceil_div(m, height)
        if self.kind == "routed":
            return cast(S, m * self.top_k)
        if self.is_unsorted:
            return cast(S, at_most(m * self.top_k, count) if self.kind == "chosen" else 1)
        if self.kind == "grouped":
            return cast(S, tiles + (count - 1))
        return cast(S, tiles * count if self.y_has_leading_axis else tiles)

    def declare(self, b: Builder, m: int) -> "Rows":
        return _KINDS[self.kind](b, self, m)


class TileRow(NamedTuple):
    """A row of tiles: rows from `row` on, which meet one matrix as far as `row_end`."""

    matrix: Index
    row: Index
    row_end: Index


class Rows:
    """The dense layout, which the others extend."""

    def __init__(self, b: Builder, layout: RowLayout, m: int) -> None:
        self.b, self.layout, self.max_m = b, layout, m
        self.m: Size = b.size(layout.size_name, at_most=m) if layout.size_name else 1
        self.count: Size = self.m * (layout.top_k if layout.kind == "routed" else 1)
        """The rows of y."""
        self.matrices: list[Size] = [layout.matrices] if layout.matrices else []
        """The leading axis of the weights, if they have one."""
        self.indices: Pointer | None = None
        self.x_rows: Size = self.count

    def declare_x_rows(self, name: str) -> Size:
        """How many rows the array `name` has."""
        if self.layout.gathered:
            self.x_rows = self.b.size(f"{name}_rows")
        return self.x_rows

    def declare_indices(self) -> None:
        if self.layout.gathered:
            self.indices = self.b.input("indices", self.layout.index_dtype, (self.count,))

    def declare_groups(self, n: int) -> None:
        """The buffer that gives the rows their matrices."""

    @property
    def frame(self) -> dict[str, Any]:
        """What `Epilogue.declare` needs to know of the rows."""
        axis = "batch" if self.layout.y_has_leading_axis else "groups"
        matrices = self.matrices[0] if self.matrices else None
        return {"rows": self.count if self.layout.size_name else None, axis: matrices}

    def bounds(self, tile_row: TileRow) -> dict[str, Any]:
        """For an epilogue's `patch`, whose frame has either groups or a batch."""
        return {"row_end": tile_row.row_end, "group": tile_row.matrix, "batch": tile_row.matrix}

    def max_tile_rows(self, height: int) -> Size:
        return self.layout.max_tile_rows(self.m, height, *self.matrices)

    def wait_for_routing(self) -> None:
        """Wait for earlier kernels before the next may start (PDL), which leaves the routing `settled`."""
        self.b.wait_for_previous_kernel()
        self.b.release_next_kernel()

    def count_tile_rows(self, height: int) -> Value:
        """The whole CTA calls this before `find`, once earlier kernels have finished."""
        self._height = height
        return self.b.value(self.max_tile_rows(height))

    def find(self, index: Value) -> TileRow:
        return TileRow(0, index * self._height, self.count)

    def take(self, index: Value, height: int) -> TileRow:
        """Both steps, for a CTA that has one row of tiles to itself. It ends if there is no such row."""
        count = self.count_tile_rows(height)
        if self.layout.has_unused_tiles:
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

    def declare_groups(self, n: int) -> None:
        layout = self.layout
        self._offsets = self.b.input(
            "offsets", layout.index_dtype, (layout.matrices + 1,), read_early=layout.settled
        )

    def count_tile_rows(self, height: int) -> Value:
        """This also notes each group's first row and first row of tiles."""
        b, groups = self.b, self.layout.matrices
        self._height, self._table = height, b.shared("groups", u32, self.layout.table_shape, align=8)
        b.comment("One warp works out where each group's tiles start. Each lane takes a run of groups")
        with b.when(b.thread.x < 32):
            each = cdiv(groups + 1, 32)
            own = [b.lane * each + i for i in range(each + 1)]
            starts = [start.view(u32) for start in self._starts(own)]
            tiles = [(end - start + (height - 1)) // height for start, end in pairwise(starts)]
            for group, start, before in zip(own[:-1], starts, _sums_before(tiles, b.lane), strict=False):
                self._table[group].store([start, before], group <= groups)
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

    def _starts(self, groups: list[Value]) -> list[Value]:
        """The first row of each of a lane's groups. The last of these is the next lane's first."""
        b, last_row = self.b, self.b.value(self.count).view(s32)
        offsets = [minimum(load_index(self._offsets[g], g <= self.layout.matrices), last_row) for g in groups]
        own = list(accumulate(offsets, maximum, initial=b.value(0, s32)))[1:]
        earlier = select(b.lane > 0, shuffle(warp_scan(own[-1], b.lane, maximum), (b.lane - 1) & 31), 0)
        return [maximum(start, earlier) for start in own]


def _sums_before(counts: list[Value], lane: Value) -> list[Value]:
    """Before each of a lane's counts and after its last, the sum so far through the whole warp."""
    total = tree_reduce(counts)
    return list(accumulate(counts, initial=warp_scan(total, lane) - total))


class MaskedRows(GroupedRows):
    """The table counts rows as if those in use lay end to end."""

    def declare_groups(self, n: int) -> None:
        self._counts = self.b.input("counts", s32, (self.layout.matrices,))

    def find(self, index: Value) -> TileRow:
        group, row, row_end = super().find(index)
        start = self._table[group, 0].load()
        return TileRow(group, row - start, row_end - start)

    def _starts(self, groups: list[Value]) -> list[Value]:
        given = [self._counts[group].load(group < self.layout.matrices) for group in groups[:-1]]
        last_row = self.b.value(self.count).view(s32)
        return _sums_before([minimum(maximum(count, 0), last_row) for count in given], self.b.lane)


class RoutedRows(Rows):
    """Each row is a row of tiles by itself. One whose id is out of range reads no x, and so gives zeros."""

    def declare_x_rows(self, name: str) -> Size:
        return self.m

    def declare_groups(self, n: int) -> None:
        layout = self.layout
        self._ids = choices.declare_ids(self.b, layout.index_dtype, self.m, layout.top_k, layout.strided_ids)

    def find(self, index: Value) -> TileRow:
        wanted = load_index(choices.id_of_pair(self._ids, index)).view(u32)
        self._is_routed = wanted < self.layout.matrices
        return TileRow(select(self._is_routed, wanted, 0), index, index + 1)

    def source(self, x: Pointer, row: Value, row_end: Index) -> tuple[Value, Value]:
        return row // self.layout.top_k, (row < row_end) & self._is_routed


class ChosenRows(Rows):
    def declare_groups(self, n: int) -> None:
        layout = self.layout
        sizes = self.m, layout.top_k, layout.strided_ids, layout.settled
        self.ids = choices.declare_ids(self.b, layout.index_dtype, *sizes)

    def count_tile_rows(self, height: int) -> Value:
        self.chosen = choices.ChosenMatrices(
            self.b, self.ids, self.layout.matrices, self.max_m * self.layout.top_k
        )
        return self.chosen.count

    def take_token(self, token: Value) -> TileRow:
        """In place of `count_tile_rows`, for a CTA that serves this token alone."""
        layout = self.layout
        self.chosen = choices.ChosenMatrices(self.b, self.ids, layout.matrices, layout.top_k, only=token)
        return TileRow(0, token, self.count)

    def find(self, index: Value) -> TileRow:
        return TileRow(self.chosen[index], 0, self.count)

    def bounds(self, tile_row: TileRow) -> dict[str, Any]:
        only_choosers = (
            {"row_mask": self.chosen.tokens(tile_row.matrix)} if self.layout.kind == "chosen" else {}
        )
        return super().bounds(tile_row) | only_choosers


class SummedRows(ChosenRows):
    """The chosen matrices lie end to end along k, as far as the scheduler is concerned."""

    def declare_groups(self, n: int) -> None:
        super().declare_groups(n)
        b, layout = self.b, self.layout
        strides = row_strides(b, "weights", layout.strided_ids)
        self.weights = b.input("weights", f32, self.ids.shape, strides=strides)
        dtype = layout.bias_dtype
        self.bias = b.input("matrix_bias", dtype, (layout.matrices, n)) if dtype else None

    @property
    def frame(self) -> dict[str, Any]:
        return {"rows": self.count}

    def count_tile_rows(self, height: int) -> Value:
        super().count_tile_rows(height)
        return self.b.value(1)

    def find(self, index: Value) -> TileRow:
        return TileRow(0, 0, self.count)

    def take_choice(self, token: Value, rank: Value) -> TileRow:
        """For a CTA that has one of a token's choices to itself. If there is none, matrix 0 stands in."""
        wanted = load_index(self.ids[token, rank], rank < self.layout.top_k, -1).view(u32)
        self.is_routed = wanted < self.layout.matrices
        return TileRow(select(self.is_routed, wanted, 0), token, self.count)


_KINDS = {
    "dense": Rows,
    "batched": BatchedRows,
    "grouped": GroupedRows,
    "masked": MaskedRows,
    "routed": RoutedRows,
    "chosen": ChosenRows,
    "summed": SummedRows,
}
