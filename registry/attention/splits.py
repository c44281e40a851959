"""The partial results of tiles whose keys were split, and the launch that merges them.

Each worker, which is a range or a member of its gang, has two slots. The even one is for a tile that an
earlier range began, and the odd one for a tile that it begins and a later range goes on with.
"""

import math
from typing import NamedTuple

from ptxgen.blocks.online_softmax import EMPTY_MAX, Partial, merge
from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import f32, u32
from ptxgen.expr import Size
from ptxgen.ptx import Value, minimum
from ptxgen.registry.attention.prefill_tiles import PrefillTiles, QueryTile
from ptxgen.registry.attention.scores import LOG2_E

_WARPS = 16
_SPLITS_PER_LOAD = 8


class Header(NamedTuple):
    """What a slot holds."""

    first_token: Value
    tokens: Value
    head: Value
    split: Value
    splits: Value
    """How many the tile has, or 0 if the slot is empty."""


class Splits:
    def __init__(self, tiles: PrefillTiles, workers: Size, gang: int) -> None:
        b, self.tiles, self.gang, self._slots = tiles.b, tiles, gang, 2 * workers
        self._headers = b.workspace("split_headers", u32, (self._slots, len(Header._fields)))
        self.lse = b.workspace("split_lse", f32, (self._slots, tiles.tile_q))
        self.values = b.workspace("split_values", f32, (self._slots, tiles.tile_q, tiles.p.value_size))

    def clear(self, worker: Value, where: Value) -> None:
        for slot in (0, 1):
            self._headers[2 * worker + slot, Header._fields.index("splits")].store(0, where)

    def announce(self, slot: Value, header: Header, where: Value) -> None:
        for i, word in enumerate(header):
            self._headers[slot, i].store(word, where)

    def merge(self) -> None:
        """A CTA for each slot. A tile's splits share out its rows, so each reads about one slot's worth."""
        b, tiles, size = self.tiles.b, self.tiles, self.tiles.p.value_size
        b.launch(self._slots, 32 * _WARPS, name="merge", resident_blocks=2)
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        header = Header(*(self._headers[b.block.x, i].load() for i in range(len(Header._fields))))
        b.exit(where=header.splits == 0)
        zero, width = b.value(0), math.gcd(size, 4) if tiles.align else 1
        work = QueryTile(0, header.head, header.first_token, header.tokens, 0, 0, zero, zero, 0, 0)
        first_worker, runs = b.block.x // 2 - header.split * self.gang, -(-size // (32 * width))
        first, count = header.split + b.thread.x // 32 * header.splits, header.tokens * (tiles.heads * runs)
        for unit in b.range(first, count, _WARPS * header.splits, name="rows"):
            row, column = unit // runs, (unit % runs * 32 + b.lane) * width
            inside = column < size
            total = Partial(b.var(f32, EMPTY_MAX), b.var(f32, 0.0), [b.var(f32, 0.0) for _ in range(width)])
            for start in b.range(0, header.splits, _SPLITS_PER_LOAD, name="splits"):
                partials = [total]
                for split in (start + i for i in range(_SPLITS_PER_LOAD)):
                    exists = split < header.splits
                    slot = 2 * (first_worker + minimum(split, header.splits - 1) * self.gang) + (
                        split == 0
                    ).to(u32)
                    lse = self.lse[slot, row].load(exists, -math.inf)
                    values = load_floats(self.values[slot, row, column], width, exists & inside)
                    partials.append(Partial(lse * LOG2_E, b.value(1.0, f32), values))
                merged = merge(partials)
                for variable, value in zip((*total[:2], *total.acc), (*merged[:2], *merged.acc), strict=True):
                    b.move(variable, value)
            tiles.store_lse(work, row, total.log_sum_exp, column == 0)
            store_floats(tiles.query_row(tiles.y, work, row)[0] + column, total.normalised(), inside)
