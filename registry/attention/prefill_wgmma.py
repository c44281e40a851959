"""Prefill on Hopper: persistent blocks in which one warp feeds TMA and warpgroups of 64 queries run `wgmma`.

The softmax hides behind the products twice over. A warpgroup issues one tile's scores together with the
weighted values of the tile before, and works on the scores while the values still run. And the warpgroups
take turns at issuing, so that one's softmax falls in another's products.
"""

import math
from collections.abc import Iterator, Sequence

from ptxgen.blocks import wgmma
from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.mma import WARPGROUP, find_atom
from ptxgen.blocks.online_softmax import OnlineSoftmax, correct, needs_correcting
from ptxgen.blocks.pipeline import Ring, Slot, publish_barriers
from ptxgen.blocks.tiles import SharedTile, load_matrices
from ptxgen.blocks.tma import TensorMap, elect, finish_reads, publish_writes
from ptxgen.blocks.wgmma import Descriptor
from ptxgen.dtypes import f32, u32
from ptxgen.errors import UsageError
from ptxgen.expr import MULTIPROCESSORS, at_most
from ptxgen.ptx import Builder, Value, Var, select
from ptxgen.registry.attention.parameters import Prefill
from ptxgen.registry.attention.prefill_tiles import Columns, Tiles, Work, as_left_operands, rows_of
from ptxgen.registry.attention.scores import Scores

STAGES = 2
REGISTERS = {2: (40, 232), 3: (32, 160)}
"""Of a producer's thread and of a consumer's, by the number of consumer warpgroups."""


def suits(b: Builder, p: Prefill) -> bool:
    """TMA cannot convert, so the arrays must hold what the products take."""
    return b.supports("wgmma") and p.dtype == p.kv_dtype == p.operand_dtype


class WgmmaPrefill:
    def __init__(self, b: Builder, p: Prefill) -> None:
        self.b, self.p = b, p
        self.depth, width = p.head_dim + -p.head_dim % 16, p.head_dim + -p.head_dim % 64
        tile_q, tile_k = p.tile_q or 128, p.tile_k or (128 if width <= 128 else 64)
        self.consumers = tile_q // 64
        registers = self.depth // 2 + tile_k * 3 // 4
        if tile_q not in (128, 192) or tile_k % 16 or registers > REGISTERS[self.consumers][1] - 32:
            raise UsageError(
                "`wgmma` prefill needs a tile_q of 128 or 192, and a tile_k that is a multiple of 16 and "
                f"small enough for the registers, not {tile_q} and {tile_k}."
            )
        self.q_in_registers = registers + self.depth // 4 <= REGISTERS[self.consumers][1] - 40
        self.tiles = tiles = Tiles(b, p, tile_q, tile_k)
        b.launch(at_most(tiles.count, MULTIPROCESSORS), WARPGROUP * (1 + self.consumers), resident_blocks=1)

        self.q_tile = SharedTile.declare(b, "queries", p.dtype, tile_q, width)
        self.k_tile, self.v_tile = (
            SharedTile.declare(b, name, p.dtype, tile_k, width, STAGES) for name in ("keys", "values")
        )
        self.box_rows = math.gcd(p.page_size, tile_k)
        self.q_map = TensorMap.declare(b, "q_map", tiles.q, self.q_tile)
        self.k_map = TensorMap.declare(b, "k_map", tiles.caches.k, self.k_tile, self.box_rows)
        self.v_map = TensorMap.declare(b, "v_map", tiles.caches.v, self.v_tile, self.box_rows)
        self.rings = [
            Ring.declare(b, name, stages, consumers=4 * self.consumers)
            for name, stages in (("q", 1), ("k", STAGES), ("v", STAGES))
        ]
        self.landed = MBarrier.array(b, "landed", 1, 1) if tiles.packed else None

    def emit(self) -> None:
        b = self.b
        for tensor_map in (self.q_map, self.k_map, self.v_map):
            tensor_map.prefetch(where=b.thread.x == 0)
        publish_barriers(b)
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        group = wgmma.warpgroup_index(b)
        few, many = REGISTERS[self.consumers]
        with b.when(group == 0, "consumers"):
            b.comment("The producer.")
            wgmma.set_registers(b, few, more=False)
            with b.when(b.thread.x < 32):
                self._produce()
        with b.otherwise():
            b.comment("The consumers.")
            wgmma.set_registers(b, many, more=True)
            Consumer(self, group - 1).emit()

    def each_work(self) -> Iterator[Work]:
        """The tiles get shorter, so they are dealt to the blocks forwards and backwards in turn."""
        b, count = self.b, self.b.value(self.tiles.count)
        place = b.var(u32, b.block.x)
        for first in b.range(0, count, b.grid.x, name="tiles"):
            index = first + place
            place.set(b.grid.x - 1 - place)
            with b.when(index < count):
                yield self.tiles.work(index)

    def _produce(self) -> None:
        """In the order of their use: the first keys, the queries, then keys a tile ahead of the values."""
        b, tiles = self.b, self.tiles
        q_slot, k_slot, v_slot = (ring.slot() for ring in self.rings)
        landings = b.var(u32, 0)
        for work in self.each_work():
            first = b.value(tiles.first_tile_key(work))
            with b.when(first < work.end_key):
                self._load_keys(k_slot, work, first)
                q_slot.wait_empty()
                with b.when(b.lane == 0):
                    q_slot.full.arrive_expecting(self.q_tile.nbytes)
                    self.q_map.load(
                        self.q_tile, (tiles.outer(work), work.head, work.first_row, 0), q_slot.full
                    )
                q_slot.advance()
                for key in b.range(first, work.end_key, tiles.tile_k, name="keys"):
                    with b.when(key + tiles.tile_k < work.end_key):
                        self._load_keys(k_slot, work, key + tiles.tile_k)
                    self._load_values(v_slot, work, key, landings)

    def _load(self, tensor_map: TensorMap, tile: SharedTile, full: MBarrier, work: Work, key: Value) -> None:
        """A lane to each box, which lies within one page."""
        b, tiles, boxes = self.b, self.tiles, tile.rows // self.box_rows
        full.arrive_expecting(tile.nbytes, where=b.lane == 0)
        box = b.lane if boxes > 1 else 0
        with b.when(b.lane < boxes if boxes > 1 else elect(b)):
            first = key + box * self.box_rows
            page = tiles.page(work, first, where=first < work.end_key)
            corner = (page, work.kv_head, tiles.caches.row(first) + work.key_offset, 0)
            part = tile.band(box * self.box_rows, self.box_rows)
            tensor_map.load(part, corner, full)
        b.sync_warp()

    def _load_keys(self, slot: Slot, work: Work, key: Value) -> None:
        slot.wait_empty()
        self._load(self.k_map, self.k_tile.stage(slot.stage), slot.full, work, key)
        slot.advance()

    def _load_values(self, slot: Slot, work: Work, key: Value, landings: Var) -> None:
        """Values that no query sees may hold NaN, which a weight of 0 would not stop: they become zeros."""
        b, tile = self.b, self.v_tile.stage(slot.stage)
        slot.wait_empty()
        if self.landed is None:
            self._load(self.v_map, tile, slot.full, work, key)
        else:
            with b.when((key >= work.first_key) & (key + tile.rows <= work.end_key)):
                self._load(self.v_map, tile, slot.full, work, key)
            with b.otherwise():
                self._load(self.v_map, tile, self.landed, work, key)
                self.landed.wait(landings & 1)
                landings += 1
                self._clear_unseen(tile, work, key)
                slot.full.arrive(where=b.lane == 0)
        slot.advance()

    def _clear_unseen(self, tile: SharedTile, work: Work, key: Value) -> None:
        b = self.b
        for row in b.range(b.lane // 8, tile.rows, 4, name="clear"):
            unseen = (key + row < work.first_key) | (key + row >= work.end_key)
            chunk = tile.start + row * tile.panel_bytes + b.lane % 8 * 16
            for panel in range(tile.columns // tile.panel_columns):
                (chunk + panel * tile.panel_stride).cast(u32).store([0] * 4, where=unseen)
        publish_writes(b)
        b.sync_warp()


class Consumer:
    """One warpgroup."""

    def __init__(self, kernel: WgmmaPrefill, index: Value) -> None:
        b, p = kernel.b, kernel.p
        self.b, self.p, self.kernel, self.tiles, self.index = b, p, kernel, kernel.tiles, index
        self.q_slot, self.k_slot, self.v_slot = (ring.slot() for ring in kernel.rings)
        self.score_atom = find_atom(f"m64n{self.tiles.tile_k}k16", p.dtype)
        self.value_atom = find_atom(f"m64n{kernel.depth}k16", p.dtype)
        self.keys, self.values = Descriptor.of(kernel.k_tile), Descriptor.of(kernel.v_tile, transposed=True)
        self.first_row = (b.thread.x - WARPGROUP) // 32 * 16
        self.rows = [self.first_row + b.lane // 4 + half for half in (0, 8)]
        self.scores = Scores(p)

    def emit(self) -> None:
        b, tiles = self.b, self.tiles
        with b.when(self.index == self.kernel.consumers - 1):
            self._pass_turn()
        for work in self.kernel.each_work():
            self.softmax, self.sums = (
                OnlineSoftmax(b, 2, self.scores.scale, lanes=4, lazy=True),
                self.value_atom.zeros(b),
            )
            first = b.value(tiles.first_tile_key(work))
            with b.when(first < work.end_key):
                self._attend(work, first)
            b.comment("The result.")
            for index, (row, sums) in enumerate(zip(self.rows, rows_of(self.sums), strict=True)):
                tiles.store_fragments(work, row, self.softmax.partial(index, sums))
        with b.when(self.index == 0):
            self._wait_for_turn()

    def _attend(self, work: Work, first: Value) -> None:
        b, step = self.b, self.tiles.tile_k
        b.comment("The first tile's scores.")
        queries = self._queries()
        self.k_slot.wait_full()
        products = self._start_scores(queries)
        wgmma.wait(b)
        self._release(self.k_slot)
        if self.kernel.q_in_registers:
            finish_reads(b)
            b.sync_warp()
            self._release(self.q_slot)
        rows, _ = self._softmax(work, first, products)
        weights = [[b.var(u32, word) for word in four] for four in as_left_operands(rows, self.p)]

        b.comment("This tile's scores, and the values of the one before.")
        for key in b.range(first + step, work.end_key, step, name="keys"):
            self.k_slot.wait_full()
            self._wait_for_turn()
            products = self._start_scores(queries)
            self._start_values(weights)
            self._pass_turn()
            wgmma.wait(b, pending=1)
            self._release(self.k_slot)
            rows, corrections = self._softmax(work, key, products)
            # This branch also keeps ptxas from moving the wait that follows it above the softmax.
            with b.when(needs_correcting(corrections), "unchanged"):
                wgmma.wait(b)
                correct(rows_of(self.sums), corrections)
            wgmma.wait(b)
            self._release(self.v_slot)
            for registers, four in zip(weights, as_left_operands(rows, self.p), strict=True):
                for register, word in zip(registers, four, strict=True):
                    register.set(word)

        b.comment("The last tile's values.")
        if not self.kernel.q_in_registers:
            self._release(self.q_slot)
        self._start_values(weights)
        wgmma.wait(b)
        self._release(self.v_slot)

    def _queries(self) -> Sequence[Descriptor | list[Value]]:
        """An operand for each 16 columns. In registers they spare shared memory a third of its reads."""
        tile, columns = self.kernel.q_tile, range(0, self.kernel.depth, 16)
        self.q_slot.wait_full()
        if not self.kernel.q_in_registers:
            mine = Descriptor.of(tile.band(self.index * 64, 64))
            return [mine.at(k=column) for column in columns]
        place = tile.matrix_place(self.b.lane, "down", self.first_row)
        return [load_matrices(tile.at(place, 0, column)) for column in columns]

    def _start_scores(self, queries: Sequence[Descriptor | list[Value]]) -> list[Value]:
        b, keys = self.b, self.keys.stage(self.k_slot.stage)
        products = [b.fresh(f32) for _ in range(self.score_atom.sum_registers)]
        wgmma.fence(b)
        for step, query in enumerate(queries):
            wgmma.multiply(self.score_atom, products, query, keys.at(k=16 * step), accumulate=step > 0)
        wgmma.commit(b)
        return products

    def _start_values(self, weights: Sequence[Sequence[Value]]) -> None:
        self.v_slot.wait_full()
        values = self.values.stage(self.v_slot.stage)
        wgmma.fence(self.b)
        for step, fragment in enumerate(weights):
            wgmma.multiply(self.value_atom, self.sums, fragment, values.at(k=16 * step))
        wgmma.commit(self.b)

    def _softmax(
        self, work: Work, key: Value, products: list[Value]
    ) -> tuple[list[list[Value]], list[Value]]:
        """The weights of the thread's two rows, and their corrections."""
        rows = rows_of([self.scores.capped(product) for product in products])
        self.tiles.mask(work, key, self.rows, rows, Columns.of_fragments(self.b, self.tiles.tile_k))
        corrections = [self.softmax.raise_peak(*row) for row in enumerate(rows)]
        return [self.softmax.weigh(*row) for row in enumerate(rows)], corrections

    def _release(self, slot: Slot) -> None:
        slot.empty.arrive(where=self.b.lane == 0)
        slot.advance()

    def _wait_for_turn(self) -> None:
        self.b.barrier(self.index + 1, 2 * WARPGROUP)

    def _pass_turn(self) -> None:
        following = select(self.index == self.kernel.consumers - 1, 0, self.index + 1)
        self.b.barrier(following + 1, 2 * WARPGROUP, wait=False)
