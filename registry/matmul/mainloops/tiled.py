"""What the tiled loops on tensor cores share: their setup, and the accumulators of decoded weights."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from ptxgen.blocks import wgmma
from ptxgen.blocks.mma import Atom
from ptxgen.blocks.register_tile import Block, ColumnValues, Fragments, RegisterTile, RowValues
from ptxgen.dtypes import f32
from ptxgen.ptx import Builder, Index, Value, fma, minimum
from ptxgen.registry.common.sizes import round_up
from ptxgen.registry.matmul.choices import RoutingWeights, weighted
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.converted import ConvertedRows
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.operands.base import Factors, Rules, WarpTile
from ptxgen.registry.matmul.output import Output
from ptxgen.registry.matmul.problem import LONGEST_RUN, Matmul
from ptxgen.registry.matmul.rows import SummedRows, TileRow
from ptxgen.registry.matmul.scheduler import Schedule, Work
from ptxgen.registry.matmul.stages import Stages
from ptxgen.targets import Target

Multiply: TypeAlias = Callable[[Work], RegisterTile]

REGISTER_FILE = 65536
"""The 32-bit registers of an SM."""

_EARLY_X_SCALES = 32
"""Up to this many rows of x, there are registers to load their scales before the main loop."""
_ONES = {"f16": 0x3C003C00, "bf16": 0x3F803F80, "e4m3": 0x38383838, "s8": 0x01010101, "s4": 0x11111111}


def tiled_rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    yield from p.w.rules(c)
    if p.rows.is_unsorted:
        yield c.cluster_m == 1, "unsorted rows make one row of tiles, which no cluster_m can share"
    if p.x.codes or (p.rows.is_unsorted and p.w.rescales):
        yield p.rows.is_unsorted, "a kernel converts only unsorted rows"
        yield not p.is_direct(c) and c.cluster == 1, "converted rows need decoded weights, and no cluster"
        yield c.tile_k >= max(p.x.group, 64), "a k-tile of converted rows has whole groups, and 64 columns"
    if p.rows.kind == "summed":
        yield not c.pingpong and c.accumulators <= 32, "summed rows take no pingpong, and 32 accumulators"
    yield p.w.is_direct or p.x.values.k_major, "decoded weights need the rows of x to run along k"
    has_room = not p.promotes_long_k(c) or p.promotes_with(c) or c.accumulators <= 64
    yield has_room, "so long a k leaves registers for 64 accumulators"
    yield fits_shared(c.blocks * p.stages(c, target).shared_bytes, target)


def max_registers(threads: int) -> int:
    """The registers that each of an SM's `threads` can have. They are allocated four warps at a time."""
    return min(255, REGISTER_FILE // round_up(threads, 128))


def fits_shared(needed: int, target: Target) -> tuple[bool, str]:
    available = target.shared_bytes
    return needed <= available, f"it needs {needed} bytes of shared memory, and {target} has {available}"


class TiledLoop:
    """The setup that the `mma`, `wgmma` and `tcgen05` loops share."""

    def __init__(self, b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs, warp_tile: Block, threads: int):
        """Declare the epilogue, start the launch, and allocate the stages."""
        self.b, self.p, self.config = b, p, c
        self.schedule = Schedule(b, c, inputs.rows, p.w.n, p.w.k)
        self.output = Output(b, self.schedule, p.epilogue, warp_tile, **p.frame(inputs), align=p.alignment)
        self.stages = p.stages(c, b.target)
        self.stages.x.launch_first(b, inputs)
        cluster = c.split_k if c.scheduler == "in_cluster" else c.cluster if c.cluster > 1 else None
        name = "multiply" if b.entries else ""
        b.launch(self.schedule.grid, threads, cluster=cluster, resident_blocks=c.blocks, name=name)
        b.comment(f"Configuration: {c}")
        self.stages.allocate(b, inputs)

    def weighted_sum(
        self, work: Work, corner: tuple[Value, Value], blocks: Sequence[Block], multiply: Multiply
    ) -> RegisterTile:
        """For summed rows, add up `multiply` of each chosen matrix, times its routing weights."""
        b, rows, (top, left) = self.b, self.schedule.rows, corner
        assert isinstance(rows, SummedRows)
        total = RegisterTile({block: [b.var(f32, 0), b.var(f32, 0)] for block in blocks})
        routing = RoutingWeights(
            b, rows.ids, rows.weights, [top + b.lane // 4 + row for row in total.rows], lanes=4
        )
        for part in self.schedule.parts(work):
            bias, own = None, left + b.lane % 4 * 2
            if rows.bias:  # The split that has a matrix's first k-tile adds its bias.
                wanted = {c: (own + c < self.p.w.n) & (part.first_k_tile == 0) for c in total.columns}
                bias = ColumnValues({c: rows.bias[part.matrix, own + c].load(ok) for c, ok in wanted.items()})
            factors = RowValues(zip(total.rows, routing.of(part.matrix), strict=True))
            product = multiply(part).map(lambda acc, more: acc if more is None else acc + more.to(f32), bias)
            total.update(operator.add, product.map(weighted, factors))
        return total


def in_runs(
    b: Builder, p: Matmul, c: GemmConfig, work: Work, shape: tuple[int | range, int], multiply: Multiply
) -> RegisterTile:
    """`multiply` the work. If k is long, do so in runs, and promote each run's accumulators to f32 ones."""
    if not p.promotes_long_k(c):
        return multiply(work)
    promoted = RegisterTile.zeros(b, f32, *shape)
    for run in runs(b, p, c, work):
        promoted.update(operator.add, multiply(run))
    return promoted


def runs(b: Builder, p: Matmul, c: GemmConfig, work: Work) -> Iterator[Work]:
    """Loop at run time over the work's runs of `LONGEST_RUN` columns, or yield it whole if k is short."""
    if not p.promotes_long_k(c):
        yield work
        return
    length = LONGEST_RUN // c.tile_k
    for first in b.range(work.first_k_tile, work.end_k_tile, length, name="runs"):
        yield replace(work, first_k_tile=first, end_k_tile=minimum(first + length, work.end_k_tile))


class Accumulators:
    """A warp's accumulators for decoded weights. They are transposed: the rows of x are their columns."""

    def __init__(
        self, b: Builder, p: Matmul, stages: Stages, atom: Atom, tile: WarpTile, promotes: bool
    ) -> None:
        self.b, self.p, self.stages, self.atom, self.tile = b, p, stages, atom, tile
        self.decoder = p.w.decoder(b, stages, tile)
        self.slab = atom.n if atom.m == 64 else tile.m
        """How many rows of x the MMAs take between promotions. `wgmma` may take a tile as two slabs."""
        self._promoted = RegisterTile.zeros(b, f32, tile.n, tile.m) if promotes else None
        self._x_scales = self._load_x_scales() if tile.m <= _EARLY_X_SCALES else None
        self._staged = stages.x if isinstance(stages.x, ConvertedRows) else stages.x_scales
        """The plane that holds x's scales, if they come through the stages."""
        if self._staged and not p.x.group:
            self._x_scales = ColumnValues({column: b.var(f32, 0) for column in lane_columns(tile.m)})

    def take(self, stage: Index, k_tile: Value, peeked: Fragments | None = None) -> None:
        """Move on to the next k-tile, which has arrived in `stage`."""
        self.decoder.take(stage, k_tile, peeked)
        if self._x_scales and (staged := self._read_x_scales(stage, k_tile, 0)):
            for column, variable in self._x_scales.items():
                self.b.move(variable, staged[column])

    def _read_x_scales(self, stage: Index, k_tile: Value, k: int, left: int = 0) -> ColumnValues | None:
        if not self._staged:
            return None
        own = self.tile.first_m + self.b.lane % 4 * 2 + left
        entries = self._staged.entries(stage, k_tile, k, own, lane_columns(self.slab))
        return ColumnValues({column: entry.load() for column, entry in entries.items()})

    def _load_x_scales(self) -> ColumnValues | None:
        """Load x's scales from global memory, if each row has only one."""
        p, work = self.p, self.tile.work
        if not p.x.scales or p.x.group:
            return None
        tile_row = TileRow(work.matrix, work.row + self.tile.first_m, work.row_end)
        return load_x_scales(self.b, p, self.stages.inputs, tile_row, self.tile.m)

    def clear(self) -> None:
        """Give the MMA new accumulators."""
        b, tile, dtype = self.b, self.tile, self.atom.sums
        self.acc = RegisterTile.zeros(b, dtype, tile.n, self.slab)
        self._x_sums = RegisterTile.zeros(b, dtype, 16, self.slab) if self.p.w.has_shifts else None

    def mma(self, weights: Fragments, x: Fragments) -> None:
        self.acc.mma(self.atom, weights, x)
        if self._x_sums:
            self._x_sums.mma(self.atom, ones(self.b, self.atom), x)

    def wgmma(self, ks: range, x_start: int) -> Callable[..., None]:
        """Decode these columns, and give the function that starts their MMAs. Its `x` begins at `x_start`."""
        decoded = {k: self.decoder.decode(k) for k in ks}
        all_ones = ones(self.b, self.atom) if self._x_sums else None

        def start(x: wgmma.Descriptor, left: int = 0, adds_first: Value | bool = True) -> None:
            wgmma.fence(self.b)
            for k, weights in decoded.items():
                columns, adds = x.at(left, k - x_start), k > ks.start or adds_first
                self.acc.wgmma(self.atom, weights, columns, adds)
                if self._x_sums and all_ones:
                    self._x_sums.wgmma(self.atom, all_ones, columns, adds)
            wgmma.commit(self.b)

        return start

    def promotion(self, stage: Index, k_tile: Value, k: int, left: int = 0) -> Callable[[], None]:
        """Read the scales of the group that column `k` is in, and give the function that promotes by them.

        The slab starts at row `left` of the warp's x.
        """
        factors = self.decoder.factors(k)
        x_scales = self._read_x_scales(stage, k_tile, k, left) if self.p.x.group else None

        def promote() -> None:
            assert self._promoted
            self.b.comment("Promote: scale this group's accumulators into the f32 ones")
            own = RegisterTile({(r, c): self._promoted.blocks[r, left + c] for r, c in self.acc.blocks})
            own.update(lambda _, new: new, scaled(self.acc, factors, self._x_sums, x_scales, own))

        return promote

    def result(self) -> RegisterTile:
        self.b.comment("Apply the scales that are the same all along k")
        acc = self._promoted or scaled(self.acc, self.decoder.factors(0), self._x_sums)
        return self.decoder.finish(acc, self._x_scales or self._load_x_scales())


def ones(b: Builder, atom: Atom) -> Fragments:
    """Make 16 rows of weights that are all 1. An MMA with them gives the sums of x that shifts need."""
    register = b.value(_ONES[atom.a])
    return Fragments.of(16, lambda *_: register)


def scaled(
    acc: RegisterTile,
    factors: Factors,
    x_sums: RegisterTile | None,
    x_scales: ColumnValues | None = None,
    addend: RegisterTile | None = None,
) -> RegisterTile:
    """Compute (acc + shift · sum of x) · x's scale · the weights' scale + addend, skipping absent terms."""
    sums = ColumnValues(zip(x_sums.columns, x_sums.to_f32().row(0), strict=True)) if x_sums else None

    def one(value: Value, *others: Value | None) -> Value:
        x_sum, shift, x_scale, scale, so_far = others
        value = value if x_sum is None or shift is None else fma(x_sum, shift, value)
        return multiply_add(value if x_scale is None else value * x_scale, scale, so_far)

    return acc.to_f32().map(one, sums, factors.shifts, x_scales, factors.scales, addend)


def multiply_add(value: Value, scale: Value | None, addend: Value | None) -> Value:
    """Compute value · scale + addend, where either of the two may be absent."""
    if addend is None:
        return value if scale is None else value * scale
    return value + addend if scale is None else fma(value, scale, addend)


def lane_columns(count: int) -> list[int]:
    """List the columns that a lane holds of `count` columns of accumulators, as offsets from its first."""
    return [first + i for first in range(0, count, 8) for i in (0, 1)]


def load_x_scales(
    b: Builder, p: Matmul, inputs: Inputs, tile_row: TileRow, count: int, group: Index = 0
) -> ColumnValues:
    """Load the scales of this lane's rows of x, among `count` rows, from global memory."""
    assert p.x.scales
    table, own, scales = inputs.x_of(p.x.scales.name, tile_row.matrix), b.lane % 4 * 2 + tile_row.row, {}
    for column in lane_columns(count):
        row, exists = inputs.rows.source(table, own + column, tile_row.row_end)
        scales[column] = table[row, group].load(exists)
    return ColumnValues(scales)
