"""The stages of FlashAttention on Hopper, and the two producer warps that fill them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.mma import WARPGROUP
from ptxgen.blocks.pipeline import Ring, Slot
from ptxgen.blocks.tiles import SharedTile
from ptxgen.blocks.tma import TmaDescriptor, elect, publish_writes
from ptxgen.dtypes import u32
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Index, Value, Var, minimum
from ptxgen.registry.attention.mailbox import Mailbox
from ptxgen.registry.attention.parameters import PLAN_BYTES, WARP_HEAD_DIM, Prefill, ServingStep
from ptxgen.registry.attention.prefill_tiles import PrefillTiles, QueryTile

STAGES = 2
REGISTERS = {2: (40, 232), 3: (32, 160)}
"""The `setmaxnreg` counts of the producers and of the consumers, by the number of consumer warpgroups."""
WIDE_REGISTERS = 56, 224
"""Wide heads have more boxes to load, and consumers that hold no queries."""

_LATENT_STAGES = 4
_UNPAGED_BOX_ROWS = 32


class Boxes(NamedTuple):
    """A tile of keys or values is cut into TMA boxes that lie in one page, a lane to each."""

    wanted: Index
    """How many to load. Past the last key, the mask hides whatever the stage holds."""
    corner: Sequence[Index]
    """The coordinates of this lane's box."""


class PrefillRings:
    def __init__(self, b: Builder, p: Prefill, schedule: type[PrefillTiles]) -> None:
        self.b, self.p, self.depth = b, p, p.head_dim + -p.head_dim % 16
        width, value_width = (size + -size % 64 for size in (p.head_dim, p.value_size))
        self.shares_rows = max(value_width, width - 128) > WARP_HEAD_DIM and value_width % 128 == 0
        """Whether both consumers have the same queries, so that each takes only half of the values."""
        self._needs_room = self.shares_rows and not (p.latent and width > value_width)
        self.columns = value_width // 2 if self.shares_rows else p.value_size + -p.value_size % 16
        tile_q, tile_k, stages = self._choose_tile(width, value_width)
        self.tiles = tiles = schedule(b, p, tile_q, tile_k)
        tiles.launch(WARPGROUP * (1 + self.consumers), is_persistent=True)

        self.q_tile = SharedTile.declare(b, "queries", p.dtype, tile_q, width)
        self.k_tile = self.v_tile = SharedTile.declare(b, "keys", p.dtype, tile_k, width, stages)
        self.box_rows = math.gcd(p.page_size or _UNPAGED_BOX_ROWS * p.has_caches, tile_k)
        self.q_map = self._declare_q_map()
        self.k_map = self.v_map = TmaDescriptor.declare(
            b, "k_map", tiles.caches.k, self.k_tile, self.box_rows
        )
        if not p.latent:
            self.v_tile = SharedTile.declare(b, "values", p.dtype, tile_k, value_width, stages)
            self.v_map = TmaDescriptor.declare(b, "v_map", tiles.caches.v, self.v_tile, self.box_rows)
        self.weights = b.shared("weights", p.dtype, (tile_q, tile_k), align=16) if self._needs_room else None
        """Where consumers that share their rows hand over p, unless latent keys have a panel to spare."""
        depths = {"q": 1, "k": stages} | ({} if p.latent else {"v": stages})
        warps = dict.fromkeys(depths, 4 * self.consumers)
        if self.shares_rows:  # Only the leader works out the scores.
            warps |= {"q": 4} if p.latent else {"q": 4, "k": 4}
        self.rings = {name: Ring.declare(b, name, n, consumers=warps[name]) for name, n in depths.items()}
        if self.shares_rows:
            self.rings["weights"] = Ring.declare(b, "weights", 1, consumers=WARPGROUP, producers=WARPGROUP)
        self.landed = MBarrier.array(b, "landed", 1, 1) if tiles.packed or p.lengths or p.key_start else None
        """Tells a producer itself that a tile of values has arrived, so that it can clear rows of it."""
        self.may_issue = b.named_barrier(2 * WARPGROUP, count=self.consumers)
        """The ping-pong: each consumer waits at its own barrier until the one before it arrives there."""
        self.mailbox = Mailbox(b, 4 * self.consumers + 1) if isinstance(p, ServingStep) else None

    def _choose_tile(self, width: int, value_width: int) -> tuple[int, int, int]:
        """A tile's rows and keys, and the stages. This also shares out the consumers' registers."""
        p, row_bytes = self.p, 2 * (width + value_width * (not self.p.latent))
        tile_q = p.tile_q or (64 if self.shares_rows else 128)
        room = self.b.target.shared_bytes - PLAN_BYTES - 2 * tile_q * width - 2048 * self.shares_rows
        sizes = (64, 32, 16) if self.columns > 128 else (128, 96, 64, 32, 16)
        handed_over = 2 * tile_q * self._needs_room
        tile_k = p.tile_k or next((n for n in sizes if n * (STAGES * row_bytes + handed_over) <= room), 16)
        room -= tile_k * handed_over
        self.consumers, registers = max(tile_q // 64, 2), self.columns // 2 + tile_k * 3 // 4
        heights = (64,) if self.shares_rows else (128, 192)
        if tile_q not in heights or tile_k % 16 or registers > REGISTERS[self.consumers][1] - 32:
            raise UsageError(
                f"`wgmma` prefill needs a tile_q of {' or '.join(map(str, heights))}, and a tile_k that is a "
                f"multiple of 16 and small enough for the registers, not {tile_q} and {tile_k}."
            )
        spare = REGISTERS[self.consumers][1] - 40 - registers
        is_tight = self.shares_rows or (p.mask and spare < self.depth // 4 + 16)
        self.q_register_columns = 0 if is_tight else min(max(spare, 0) // 4 * 16, self.depth)
        """The spare registers hold so many columns of the queries. The others stay in shared memory."""
        self.q_in_registers = self.q_register_columns == self.depth
        stages = min(room // (tile_k * row_bytes), _LATENT_STAGES) if p.latent else STAGES
        return tile_q, tile_k, max(stages, STAGES)

    def _declare_q_map(self) -> TmaDescriptor:
        """With several heads in a tile, a box takes them token by token."""
        b, q, tile, tiles = self.b, self.tiles.q, self.q_tile, self.tiles
        if tiles.heads == 1:
            return TmaDescriptor.declare(b, "q_map", q, tile)
        outer, heads, tokens, size = q.shape
        strides = [q.strides[axis] * q.dtype.bytes for axis in (1, 2, 0)]
        box = tile.panel_columns, tiles.heads, tiles.tile_tokens, 1
        address = b.tensor_map("q_map", q, (size, heads, tokens, outer), strides, box, 128)
        return TmaDescriptor(b, address, tile.rows)

    def clear_what_is_not_loaded(self) -> None:
        """Rows after the last whole token, and boxes past the last key, still go through the MMAs."""
        used = self.tiles.heads * self.tiles.tile_tokens
        if used < self.q_tile.rows:
            self._clear(self.q_tile, lambda row: row >= used, whole_cta=True)
        if self.box_rows < self.k_tile.rows and not self.p.latent:
            for stage in range(STAGES):
                self._clear(self.k_tile.stage(stage), lambda row: None, whole_cta=True)

    def each_work(self) -> Iterator[QueryTile]:
        """A whole warp's loop over tiles. Those drawn from a counter come from the warp that drew them."""
        return self.mailbox.receive() if self.mailbox else self.tiles.works(whole_cta=False)

    def produce_keys(self) -> None:
        """Load the keys, and the queries after their first tile. The other warp loads latent keys."""
        b, tiles, q_slot, k_slot = self.b, self.tiles, self.rings["q"].slot(), self.rings["k"].slot()
        works = tiles.works(whole_cta=False)
        for work in self.mailbox.send(works) if self.mailbox else works:
            first = tiles.first_tile_key(work)
            with b.when(first < work.end_key):
                if not self.p.latent:
                    self._load_keys(k_slot, work, first)
                self._load_queries(q_slot, work)
                if not self.p.latent:
                    for key in b.range(first + tiles.tile_k, work.end_key, tiles.tile_k, name="keys"):
                        self._load_keys(k_slot, work, key)

    def produce_values(self) -> None:
        b, tiles, slot = self.b, self.tiles, self.rings["k" if self.p.latent else "v"].slot()
        landed_phase = b.var(u32, 0)
        for work in self.each_work():
            for key in b.range(tiles.first_tile_key(work), work.end_key, tiles.tile_k, name="values"):
                self._load_values(slot, work, key, landed_phase)

    def _boxes(self, work: QueryTile, key: Value) -> Boxes:
        """This comes before the wait for a free stage, which then hides the read of the block table."""
        b, tiles, most = self.b, self.tiles, self.tiles.tile_k // self.box_rows
        first = key + b.lane * self.box_rows if most > 1 else key
        page = tiles.page(work, first, where=first < minimum(work.end_key, key + tiles.tile_k))
        corner = (page, tiles.kv_head(work), tiles.caches.row(first) + work.key_offset, 0)
        count = minimum((work.end_key - key + (self.box_rows - 1)) // self.box_rows, most) if most > 1 else 1
        return Boxes(count, corner)

    def _load(self, tensor_map: TmaDescriptor, tile: SharedTile, full: MBarrier, boxes: Boxes) -> None:
        b, is_whole = self.b, tile.rows == self.box_rows
        full.arrive_expecting(boxes.wanted * (tile.nbytes // tile.rows * self.box_rows), where=b.lane == 0)
        with b.when(elect(b) if is_whole else b.lane < boxes.wanted):
            box = tile if is_whole else tile.row_slice(b.lane * self.box_rows, self.box_rows)
            tensor_map.load(box, boxes.corner, full)
        b.sync_warp()

    def _load_queries(self, slot: Slot, work: QueryTile) -> None:
        b, tiles, tile = self.b, self.tiles, self.q_tile
        inner = (work.head, work.first_token) if tiles.heads == 1 else (work.first_token, work.head)
        slot.wait_empty()
        with b.when(b.lane == 0):
            slot.full.arrive_expecting(tile.nbytes // tile.rows * tiles.heads * tiles.tile_tokens)
            self.q_map.load(tile, (tiles.outer(work), *inner, 0), slot.full)
        slot.advance()

    def _load_keys(self, slot: Slot, work: QueryTile, key: Value) -> None:
        boxes = self._boxes(work, key)
        slot.wait_empty()
        self._load(self.k_map, self.k_tile.stage(slot.stage), slot.full, boxes)
        slot.advance()

    def _load_values(self, slot: Slot, work: QueryTile, key: Value, landed_phase: Var) -> None:
        """Rows that no query sees may hold NaN, and 0 * NaN is NaN, so they are cleared once they arrive."""
        b, tile, boxes = self.b, self.v_tile.stage(slot.stage), self._boxes(work, key)
        slot.wait_empty()
        if self.landed is None:
            self._load(self.v_map, tile, slot.full, boxes)
        else:
            with b.when((key >= work.first_key) & (key + tile.rows <= work.end_key)):
                self._load(self.v_map, tile, slot.full, boxes)
            with b.otherwise():
                self._load(self.v_map, tile, self.landed, boxes)
                self.landed.wait(landed_phase & 1)
                landed_phase += 1
                self._clear(tile, lambda row: (key + row < work.first_key) | (key + row >= work.end_key))
                slot.full.arrive(where=b.lane == 0)
        slot.advance()

    def _clear(
        self, tile: SharedTile, is_unwanted: Callable[[Value], Value | None], whole_cta: bool = False
    ) -> None:
        """One warp, or the whole CTA, zeroes some rows."""
        b = self.b
        thread, threads = (b.thread.x, b.threads) if whole_cta else (b.lane, 32)
        for row in b.range(thread // 8, tile.rows, threads // 8, name="clear"):
            unseen = is_unwanted(row)
            vector = tile.start + row * tile.panel_bytes + b.lane % 8 * 16
            for panel in range(tile.columns // tile.panel_columns):
                (vector + panel * tile.panel_stride).cast(u32).store([0] * 4, where=unseen)
        publish_writes(b)
        b.sync_warp()
