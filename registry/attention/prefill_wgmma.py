"""FlashAttention on Hopper: persistent, warp-specialised CTAs, as in FlashAttention-3.

One producer warp issues the TMA loads, and each consumer warpgroup runs `wgmma` on 64 queries. The softmax
overlaps the MMAs in two ways. Within a warpgroup, one tile's q @ k.T is issued together with the p @ v of the
tile before, and the softmax runs while the latter still does. Between warpgroups, a ping-pong on named
barriers orders the issues, so that one's softmax runs during another's MMAs.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial

from ptxgen.blocks import wgmma
from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.mma import WARPGROUP, find_atom
from ptxgen.blocks.online_softmax import RowSoftmax, needs_rescale
from ptxgen.blocks.pipeline import Ring, Slot, publish_barriers
from ptxgen.blocks.register_tile import FragmentReader, Fragments, RegisterTile, RowValues
from ptxgen.blocks.tiles import SharedTile
from ptxgen.blocks.tma import TmaDescriptor, elect, finish_reads, publish_writes
from ptxgen.blocks.wgmma import Descriptor
from ptxgen.dtypes import f32, u32
from ptxgen.errors import UsageError
from ptxgen.expr import MULTIPROCESSORS, at_most
from ptxgen.ptx import Builder, Value, Var, select
from ptxgen.registry.attention.parameters import Prefill
from ptxgen.registry.attention.prefill_tiles import PrefillTiles, QueryTile
from ptxgen.registry.attention.scores import Scores

STAGES = 2
REGISTERS = {2: (40, 232), 3: (32, 160)}
"""The `setmaxnreg` counts of the producer and of the consumers, by the number of consumer warpgroups."""


def suits(b: Builder, p: Prefill) -> bool:
    """TMA cannot convert, so the arrays must already have the type of the MMA's operands."""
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
        self.tiles = tiles = PrefillTiles(b, p, tile_q, tile_k)
        b.launch(at_most(tiles.count, MULTIPROCESSORS), WARPGROUP * (1 + self.consumers), resident_blocks=1)

        self.q_tile = SharedTile.declare(b, "queries", p.dtype, tile_q, width)
        self.k_tile, self.v_tile = (
            SharedTile.declare(b, name, p.dtype, tile_k, width, STAGES) for name in ("keys", "values")
        )
        self.box_rows = math.gcd(p.page_size, tile_k)
        self.q_map = TmaDescriptor.declare(b, "q_map", tiles.q, self.q_tile)
        self.k_map = TmaDescriptor.declare(b, "k_map", tiles.caches.k, self.k_tile, self.box_rows)
        self.v_map = TmaDescriptor.declare(b, "v_map", tiles.caches.v, self.v_tile, self.box_rows)
        self.rings = [
            Ring.declare(b, name, stages, consumers=4 * self.consumers)
            for name, stages in (("q", 1), ("k", STAGES), ("v", STAGES))
        ]
        self.landed = MBarrier.array(b, "landed", 1, 1) if tiles.packed else None
        """Tells the producer itself that a tile of values has arrived, so that it can clear rows of it."""
        self.may_issue = b.named_barrier(2 * WARPGROUP, count=self.consumers)
        """The ping-pong: each consumer waits at its own barrier until the one before it arrives there."""

    def emit(self) -> None:
        b = self.b
        for tensor_map in (self.q_map, self.k_map, self.v_map):
            tensor_map.prefetch(where=b.thread.x == 0)
        publish_barriers(b)
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        group = wgmma.warpgroup_index(b)
        producer_registers, consumer_registers = REGISTERS[self.consumers]
        with b.when(group == 0, "consumers"):
            b.comment("The producer.")
            wgmma.set_registers(b, producer_registers, more=False)
            with b.when(b.thread.x < 32):
                self._produce()
        with b.otherwise():
            b.comment("The consumers.")
            wgmma.set_registers(b, consumer_registers, more=True)
            Consumer(self, group - 1).emit()

    def each_work(self) -> Iterator[QueryTile]:
        """The persistent loop. Later tiles are cheaper, so every other wave is assigned in reverse order."""
        b, count = self.b, self.b.value(self.tiles.count)
        in_wave = b.var(u32, b.block.x)
        for first in b.range(0, count, b.grid.x, name="tiles"):
            index = first + in_wave
            in_wave.set(b.grid.x - 1 - in_wave)
            with b.when(index < count):
                yield self.tiles.work(index)

    def _produce(self) -> None:
        """Load in the order of use: the first keys, the queries, then keys a tile ahead of the values."""
        b, tiles = self.b, self.tiles
        q_slot, k_slot, v_slot = (ring.slot() for ring in self.rings)
        landed_phase = b.var(u32, 0)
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
                    self._load_values(v_slot, work, key, landed_phase)

    def _load(
        self, tensor_map: TmaDescriptor, tile: SharedTile, full: MBarrier, work: QueryTile, key: Value
    ) -> None:
        """Load a tile of keys or values. It is cut into TMA boxes that lie in one page, a lane to each."""
        b, tiles, boxes = self.b, self.tiles, tile.rows // self.box_rows
        full.arrive_expecting(tile.nbytes, where=b.lane == 0)
        box = b.lane if boxes > 1 else 0
        with b.when(b.lane < boxes if boxes > 1 else elect(b)):
            first = key + box * self.box_rows
            page = tiles.page(work, first, where=first < work.end_key)
            corner = (page, work.kv_head, tiles.caches.row(first) + work.key_offset, 0)
            tensor_map.load(tile.row_slice(box * self.box_rows, self.box_rows), corner, full)
        b.sync_warp()

    def _load_keys(self, slot: Slot, work: QueryTile, key: Value) -> None:
        slot.wait_empty()
        self._load(self.k_map, self.k_tile.stage(slot.stage), slot.full, work, key)
        slot.advance()

    def _load_values(self, slot: Slot, work: QueryTile, key: Value, landed_phase: Var) -> None:
        """Rows that no query sees may hold NaN, and 0 * NaN is NaN, so they are cleared once they arrive."""
        b, tile = self.b, self.v_tile.stage(slot.stage)
        slot.wait_empty()
        if self.landed is None:
            self._load(self.v_map, tile, slot.full, work, key)
        else:
            with b.when((key >= work.first_key) & (key + tile.rows <= work.end_key)):
                self._load(self.v_map, tile, slot.full, work, key)
            with b.otherwise():
                self._load(self.v_map, tile, self.landed, work, key)
                self.landed.wait(landed_phase & 1)
                landed_phase += 1
                self._clear_unseen(tile, work, key)
                slot.full.arrive(where=b.lane == 0)
        slot.advance()

    def _clear_unseen(self, tile: SharedTile, work: QueryTile, key: Value) -> None:
        b = self.b
        for row in b.range(b.lane // 8, tile.rows, 4, name="clear"):
            unseen = (key + row < work.first_key) | (key + row >= work.end_key)
            vector = tile.start + row * tile.panel_bytes + b.lane % 8 * 16
            for panel in range(tile.columns // tile.panel_columns):
                (vector + panel * tile.panel_stride).cast(u32).store([0] * 4, where=unseen)
        publish_writes(b)
        b.sync_warp()


class Consumer:
    """One consumer warpgroup. Its register tiles have the 16 rows that each warp holds of the 64."""

    def __init__(self, kernel: WgmmaPrefill, index: Value) -> None:
        b, p = kernel.b, kernel.p
        self.b, self.p, self.kernel, self.tiles, self.index = b, p, kernel, kernel.tiles, index
        self.q_slot, self.k_slot, self.v_slot = (ring.slot() for ring in kernel.rings)
        self.qk_atom = find_atom(f"m64n{self.tiles.tile_k}k16", p.dtype)
        self.pv_atom = find_atom(f"m64n{kernel.depth}k16", p.dtype)
        self.keys, self.values = Descriptor.of(kernel.k_tile), Descriptor.of(kernel.v_tile, transposed=True)
        self.first_row = (b.thread.x - WARPGROUP) // 32 * 16
        self.rows = RowValues({row: self.first_row + b.lane // 4 + row for row in (0, 8)})
        self.scores = Scores(p)

    def emit(self) -> None:
        b, tiles = self.b, self.tiles
        # The last consumer's arrival lets consumer 0 issue first.
        with b.when(self.index == self.kernel.consumers - 1):
            self._let_next_issue()
        for work in self.kernel.each_work():
            self.softmax = RowSoftmax(b, 16, self.scores.scale)
            self.acc = RegisterTile.zeros(b, f32, 16, self.kernel.depth)
            first = b.value(tiles.first_tile_key(work))
            with b.when(first < work.end_key):
                self._attend(work, first)
            b.comment("Epilogue: y = acc / row_sum.")
            tiles.store_tile(work, self.rows, self.softmax, self.acc)
        # That extra arrival is still unmatched, so consumer 0 completes the barrier before the CTA exits.
        with b.when(self.index == 0):
            self._wait_to_issue()

    def _attend(self, work: QueryTile, first: Value) -> None:
        b, dtype, step = self.b, self.p.dtype, self.tiles.tile_k
        b.comment("Prologue: the first tile's scores and softmax.")
        queries = self._queries()
        self.k_slot.wait_full()
        s = self._issue_qk(queries)
        wgmma.wait(b)
        self._release(self.k_slot)
        if self.kernel.q_in_registers:
            finish_reads(b)
            b.sync_warp()
            self._release(self.q_slot)
        weights, _ = self._softmax(work, first, s)
        previous = {k: each.map(partial(b.var, u32)) for k, each in weights.to_operands(dtype).items()}

        b.comment("Mainloop: this tile's s = q @ k.T and softmax, and acc += p @ v of the tile before.")
        for key in b.range(first + step, work.end_key, step, name="keys"):
            self.k_slot.wait_full()
            self._wait_to_issue()
            s = self._issue_qk(queries)
            self._issue_pv(previous)
            self._let_next_issue()
            wgmma.wait(b, pending=1)
            self._release(self.k_slot)
            weights, correction = self._softmax(work, key, s)
            # This branch also keeps ptxas from moving the wait that follows it above the softmax.
            with b.when(needs_rescale(correction.values()), "unchanged"):
                wgmma.wait(b)
                self.acc *= correction
            wgmma.wait(b)
            self._release(self.v_slot)
            for k, fragments in weights.to_operands(dtype).items():
                previous[k].set(fragments)

        b.comment("Drain: acc += p @ v of the last tile.")
        if not self.kernel.q_in_registers:
            self._release(self.q_slot)
        self._issue_pv(previous)
        wgmma.wait(b)
        self._release(self.v_slot)

    def _queries(self) -> Mapping[int, Fragments | Descriptor]:
        """The `a` operand by its first column. In registers it spares shared memory a third of its reads."""
        tile, columns = self.kernel.q_tile, range(0, self.kernel.depth, 16)
        self.q_slot.wait_full()
        if not self.kernel.q_in_registers:
            mine = Descriptor.of(tile.row_slice(self.index * 64, 64))
            return {k: mine.at(k=k) for k in columns}
        reader = FragmentReader(self.b, tile, "a", 16, self.first_row)
        return {k: reader.read(tile, k) for k in columns}

    def _issue_qk(self, queries: Mapping[int, Fragments | Descriptor]) -> RegisterTile:
        """Start s = q @ k.T. The tile may be read only after a `wgmma.wait`."""
        b, keys = self.b, self.keys.stage(self.k_slot.stage)
        s = RegisterTile.unset(b, f32, 16, self.tiles.tile_k)
        wgmma.fence(b)
        for k, q_operand in queries.items():
            s.wgmma(self.qk_atom, q_operand, keys.at(k=k), accumulate=k > 0)
        wgmma.commit(b)
        return s

    def _issue_pv(self, weights: Mapping[int, Fragments]) -> None:
        """Start acc += p @ v."""
        self.v_slot.wait_full()
        values = self.values.stage(self.v_slot.stage)
        wgmma.fence(self.b)
        for k, p_fragments in weights.items():
            self.acc.wgmma(self.pv_atom, p_fragments, values.at(k=k))
        wgmma.commit(self.b)

    def _softmax(self, work: QueryTile, key: Value, s: RegisterTile) -> tuple[RegisterTile, RowValues]:
        """The tile's weights p, and the correction that `acc` needs before p @ v is added to it."""
        s = s.map(self.scores.capped)
        self.tiles.mask_tile(work, key, self.rows, s)
        correction = self.softmax.update_max(s)
        return self.softmax.weights(s), correction

    def _release(self, slot: Slot) -> None:
        slot.empty.arrive(where=self.b.lane == 0)
        slot.advance()

    def _wait_to_issue(self) -> None:
        self.kernel.may_issue[self.index].sync()

    def _let_next_issue(self) -> None:
        following = select(self.index == self.kernel.consumers - 1, 0, self.index + 1)
        self.kernel.may_issue[following].arrive()
