"""The partial results of tiles whose keys were split, and the launch that merges them.

Each worker, which is a range or a member of its gang, has two slots. The even one is for a tile that an
earlier range began, and the odd one for a tile that it begins and a later range goes on with.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptxgen.blocks.online_softmax import Partial, merge
from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import f32, u32
from ptxgen.expr import Size
from ptxgen.ptx import Index, Value, select, shuffle_xor
from ptxgen.registry.attention.prefill_tiles import PrefillTiles, QueryTile
from ptxgen.registry.attention.scores import LOG2_E

_WARPS = 16
_LOADS = 8
"""How many vectors a thread of the merge loads together."""


class Header(NamedTuple):
    """What a slot holds."""

    sequence: Value
    first_token: Value
    tokens: Value
    head: Value
    split: Value
    splits: Value
    """How many the tile has, or 0 if the slot is empty."""


class Splits:
    def __init__(self, tiles: PrefillTiles, workers: Size, gang: int) -> None:
        b, p, self.tiles, self.gang, self._slots = tiles.b, tiles.p, tiles, gang, 2 * workers
        self._headers = b.workspace("split_headers", u32, (self._slots, len(Header._fields)))
        self.lse = b.workspace("split_lse", f32, (self._slots, tiles.tile_q))
        self.values = b.workspace("split_values", p.dtype, (self._slots, tiles.tile_q, p.value_size))
        """They are normalised, so the result's type holds them. In f32 those of MLA would overflow L2."""
        self._width = math.gcd(p.value_size, tiles.align // p.dtype.bytes or 1)
        """How many elements a vector has."""

    def clear(self, worker: Value, where: Value) -> None:
        for slot in (0, 1):
            self._headers[2 * worker + slot, Header._fields.index("splits")].store(0, where)

    def announce(self, slot: Value, header: Header, where: Value) -> None:
        for i, word in enumerate(header):
            self._headers[slot, i].store(word, where)

    def merge(self) -> None:
        """A CTA for each slot. A tile's splits share out its rows, so each reads about one slot's worth.

        That takes little more than the latency of L2, as long as a thread issues all its loads together.
        """
        b = self.tiles.b
        b.launch(self._slots, 32 * _WARPS, name="merge", resident_blocks=2)
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        header = Header(*(self._headers[b.block.x, i].load() for i in range(len(Header._fields))))
        b.exit(where=header.splits == 0)
        for splits in (2, 4):
            with b.when(header.splits <= splits):
                self._merge_few(header, splits)
                b.exit()
        self._merge_many(header)

    def _merge_few(self, header: Header, splits: int) -> None:
        """A thread takes every split of several vectors in one row."""
        b, size = self.tiles.b, self.tiles.p.value_size
        lanes = size // self._width // math.gcd(size // self._width, _LOADS // splits)
        for row, place, exists in self._deal_rows(header, lanes, 32):
            columns = [place * self._width + first for first in range(0, size, lanes * self._width)]
            partials = [self._load(header, b.value(split), row, columns, exists) for split in range(splits)]
            self._store(header, merge([Partial.empty(b, size // lanes), *partials]), row, columns, exists)

    def _merge_many(self, header: Header) -> None:
        """A reduction group of up to 32 lanes takes one vector, with `_LOADS` splits at a time for each."""
        b, lanes = self.tiles.b, self.tiles.p.value_size // self._width
        groups = b.value(32)
        for limit in (_LOADS << i for i in range(5)):
            groups = select(header.splits > limit, groups >> 1, groups)
        for row, place, exists in self._deal_rows(header, lanes, groups):
            columns, total = [place * self._width], Partial.empty(b, self._width)
            for first in b.range(b.lane // groups * _LOADS, header.splits, 32 * _LOADS, name="splits"):
                partials = [self._load(header, first + i, row, columns, exists) for i in range(_LOADS)]
                total.set(merge([total, *partials]))
            distance = b.var(u32, groups)
            with b.loop("reduce") as leave:
                leave(distance == 32)
                row_max, row_sum, *acc = (shuffle_xor(value, distance) for value in total.registers)
                total.set(merge([total, Partial(row_max, row_sum, acc)]))
                distance *= 2
            self._store(header, total, row, columns, exists & (b.lane < groups))

    def _deal_rows(
        self, header: Header, places: int, per_warp: Index
    ) -> Iterator[tuple[Value, Value, Value]]:
        """A run-time loop for whole warps, which gives a row, one of its `places` and whether it exists."""
        b, count = self.tiles.b, header.tokens * (self.tiles.heads * places)
        first, step = header.split + b.thread.x // 32 * header.splits, _WARPS * header.splits
        for start in b.range(first * per_warp, count, step * per_warp, name="rows"):
            index = start + (b.lane & per_warp - 1)
            yield index // places, index % places, index < count

    def _load(
        self, header: Header, split: Value, row: Value, columns: Sequence[Value], where: Value
    ) -> Partial:
        """A split past the tile's last has no weight."""
        b, exists = self.tiles.b, where & (split < header.splits)
        slot = 2 * (b.block.x // 2 + (split - header.split) * self.gang) + (split == 0).to(u32)
        lse, values = self.lse[slot, row].load(exists, -math.inf), self.values[slot, row]
        acc = [value for column in columns for value in load_floats(values + column, self._width, exists)]
        return Partial(lse * LOG2_E, b.value(1.0, f32), acc)

    def _store(
        self, header: Header, result: Partial, row: Value, columns: Sequence[Value], where: Value
    ) -> None:
        tiles, zero = self.tiles, self.tiles.b.value(0)
        work = QueryTile(
            header.sequence, header.head, header.first_token, header.tokens, 0, 0, zero, zero, 0, 0
        )
        (y, _), values = tiles.query_row(tiles.y, work, row), result.normalised()
        tiles.store_lse(work, row, result.log_sum_exp, where & (columns[0] == 0))
        for i, column in enumerate(columns):
            store_floats(y + column, values[i * self._width : (i + 1) * self._width], where)
