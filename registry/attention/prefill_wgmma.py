"""FlashAttention on Hopper: persistent, warp-specialised CTAs, as in FlashAttention-3.

Two producer warps issue the TMA loads, and each consumer warpgroup runs `wgmma` on 64 queries. The softmax
overlaps the MMAs in two ways. Within a warpgroup, one tile's q @ k.T is issued together with the p @ v of the
tile before, and the softmax runs while the latter still does. Between warpgroups, a ping-pong on named
barriers orders the issues, so that one's softmax runs during another's MMAs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from ptxgen.ptx import Builder, Index, Value, Var, select
from ptxgen.registry.attention.mailbox import Mailbox
from ptxgen.registry.attention.parameters import WARP_HEAD_DIM, Prefill, ServingStep
from ptxgen.registry.attention.prefill_tiles import PrefillTiles, QueryTile
from ptxgen.registry.attention.scores import Scores

STAGES = 2
REGISTERS = {2: (40, 232), 3: (32, 160)}
"""The `setmaxnreg` counts of the producers and of the consumers, by the number of consumer warpgroups."""

_LATENT_STAGES = 4
_PLAN_BYTES = 9 * 1024


def suits(b: Builder, p: Prefill) -> bool:
    """TMA cannot convert, so the arrays must already have the type of the MMA's operands."""
    return b.supports("wgmma") and p.dtype == p.kv_dtype == p.operand_dtype and p.page_size % 8 == 0


class WgmmaPrefill:
    def __init__(self, b: Builder, p: Prefill, schedule: type[PrefillTiles]) -> None:
        self.b, self.p, self.depth = b, p, p.head_dim + -p.head_dim % 16
        width, value_width = (size + -size % 64 for size in (p.head_dim, p.value_size))
        self.shares_rows = max(value_width, width - 128) > WARP_HEAD_DIM and value_width % 128 == 0
        """Whether both consumers work out the same scores, so that each takes only half of the values."""
        self.columns = value_width // 2 if self.shares_rows else p.value_size + -p.value_size % 16
        tile_q, tile_k, stages = self._choose_tile(width, value_width)
        self.tiles = tiles = schedule(b, p, tile_q, tile_k)
        tiles.launch(WARPGROUP * (1 + self.consumers), is_persistent=True)

        self.q_tile = SharedTile.declare(b, "queries", p.dtype, tile_q, width)
        self.k_tile = self.v_tile = SharedTile.declare(b, "keys", p.dtype, tile_k, width, stages)
        self.box_rows = math.gcd(p.page_size, tile_k)
        self.q_map = self._declare_q_map()
        self.k_map = self.v_map = TmaDescriptor.declare(
            b, "k_map", tiles.caches.k, self.k_tile, self.box_rows
        )
        if not p.latent:
            self.v_tile = SharedTile.declare(b, "values", p.dtype, tile_k, value_width, stages)
            self.v_map = TmaDescriptor.declare(b, "v_map", tiles.caches.v, self.v_tile, self.box_rows)
        depths = {"q": 1, "k": stages} | ({} if p.latent else {"v": stages})
        self.rings = {
            name: Ring.declare(b, name, n, consumers=4 * self.consumers) for name, n in depths.items()
        }
        self.landed = MBarrier.array(b, "landed", 1, 1) if tiles.packed or p.lengths or p.key_start else None
        """Tells a producer itself that a tile of values has arrived, so that it can clear rows of it."""
        self.may_issue = b.named_barrier(2 * WARPGROUP, count=self.consumers)
        """The ping-pong: each consumer waits at its own barrier until the one before it arrives there."""
        self.mailbox = Mailbox(b, 4 * self.consumers + 1) if isinstance(p, ServingStep) else None

    def _choose_tile(self, width: int, value_width: int) -> tuple[int, int, int]:
        """The rows, the keys and the stages."""
        p, row_bytes = self.p, 2 * (width + value_width * (not self.p.latent))
        tile_q = p.tile_q or (64 if self.shares_rows else 128)
        room = self.b.target.shared_bytes - _PLAN_BYTES - 2 * tile_q * width
        sizes = (128, 96, 64, 32, 16)[2 * (self.columns > 128) :]
        tile_k = p.tile_k or next((keys for keys in sizes if STAGES * keys * row_bytes <= room), 16)
        self.consumers, registers = max(tile_q // 64, 2), self.columns // 2 + tile_k * 3 // 4
        heights = (64,) if self.shares_rows else (128, 192)
        if tile_q not in heights or tile_k % 16 or registers > REGISTERS[self.consumers][1] - 32:
            raise UsageError(
                f"`wgmma` prefill needs a tile_q of {' or '.join(map(str, heights))}, and a tile_k that is a "
                f"multiple of 16 and small enough for the registers, not {tile_q} and {tile_k}."
            )
        spare = REGISTERS[self.consumers][1] - 40 - 16 * p.mask
        self.q_in_registers = registers + self.depth // 4 <= spare and not self.shares_rows
        return (
            tile_q,
            tile_k,
            max(min(room // (tile_k * row_bytes), _LATENT_STAGES), STAGES) if p.latent else STAGES,
        )

    def _declare_q_map(self) -> TmaDescriptor:
        """With several heads in a tile, a box takes them token by token."""
        b, q, tile, tiles = self.b, self.tiles.q, self.q_tile, self.tiles
        if tiles.heads == 1:
            return TmaDescriptor.declare(b, "q_map", q, tile)
        _, heads, tokens, size = q.shape
        strides, box = [stride * q.dtype.bytes for stride in q.strides[1:3]], (tiles.heads, tiles.tile_tokens)
        address = b.tensor_map("q_map", q, (size, heads, tokens), strides, (tile.panel_columns, *box), 128)
        return TmaDescriptor(b, address, tile.rows)

    def emit(self) -> None:
        b, tiles = self.b, self.tiles
        for tensor_map in (self.q_map, self.k_map, self.v_map):
            tensor_map.prefetch(where=b.thread.x == 0)
        self._clear_spare_queries()
        publish_barriers(b)
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        tiles.plan()
        group = wgmma.warpgroup_index(b)
        producer_registers, consumer_registers = REGISTERS[self.consumers]
        with b.when(group == 0, "consumers"):
            b.comment("The producers.")
            wgmma.set_registers(b, producer_registers, more=False)
            with b.when(b.thread.x < 32):
                self._produce_keys()
            with b.when(b.thread.x // 32 == 1):
                self._produce_values()
        with b.otherwise():
            b.comment("The consumers.")
            wgmma.set_registers(b, consumer_registers, more=True)
            Consumer(self, group - 1).emit()
        tiles.launch_last()

    def _clear_spare_queries(self) -> None:
        """Rows after the last whole token are never loaded, but they go through the MMAs."""
        used = self.tiles.heads * self.tiles.tile_tokens
        if used < self.q_tile.rows:
            with self.b.when(self.b.thread.x < 32):
                self._clear(self.q_tile, lambda row: row >= used)

    def each_work(self) -> Iterator[QueryTile]:
        """For a whole warp. Tiles that are drawn from a counter come from the warp that drew them."""
        return self.mailbox.receive() if self.mailbox else self.tiles.works(whole_cta=False)

    def _produce_keys(self) -> None:
        """And the queries, after the first keys. Latent keys are left to the warp for the values."""
        b, tiles, q_slot, k_slot = self.b, self.tiles, self.rings["q"].slot(), self.rings["k"].slot()
        works = tiles.works(whole_cta=False)
        for work in self.mailbox.send(works) if self.mailbox else works:
            first = tiles.first_tile_key(work)
            with b.when(first < work.end_key):
                if not self.p.latent:
                    self._load_keys(k_slot, work, first)
                q_slot.wait_empty()
                with b.when(b.lane == 0):
                    q_slot.full.arrive_expecting(
                        self.q_tile.nbytes // tiles.tile_q * tiles.heads * tiles.tile_tokens
                    )
                    corner = (
                        (tiles.outer(work), work.head, work.first_token)
                        if tiles.heads == 1
                        else (work.first_token, work.head)
                    )
                    self.q_map.load(self.q_tile, (*corner, 0), q_slot.full)
                q_slot.advance()
                if not self.p.latent:
                    for key in b.range(first + tiles.tile_k, work.end_key, tiles.tile_k, name="keys"):
                        self._load_keys(k_slot, work, key)

    def _produce_values(self) -> None:
        b, tiles, slot = self.b, self.tiles, self.rings["k" if self.p.latent else "v"].slot()
        landed_phase = b.var(u32, 0)
        for work in self.each_work():
            for key in b.range(tiles.first_tile_key(work), work.end_key, tiles.tile_k, name="values"):
                if self.shares_rows:  # Two stages leave a load little time, so it should find its tile in L2.
                    with b.when(key + tiles.tile_k < work.end_key):
                        for box, corner in self._boxes(self.v_tile, work, key + tiles.tile_k):
                            self.v_map.prefetch_to_l2(box, corner)
                self._load_values(slot, work, key, landed_phase)

    def _boxes(
        self, tile: SharedTile, work: QueryTile, key: Value
    ) -> Iterator[tuple[SharedTile, Sequence[Index]]]:
        """A tile of keys or values is cut into TMA boxes that lie in one page, a lane to each."""
        b, tiles, boxes = self.b, self.tiles, tile.rows // self.box_rows
        box = b.lane if boxes > 1 else 0
        with b.when(b.lane < boxes if boxes > 1 else elect(b)):
            first = key + box * self.box_rows
            page = tiles.page(work, first, where=first < work.end_key)
            corner = (page, tiles.kv_head(work), tiles.caches.row(first) + work.key_offset, 0)
            yield tile.row_slice(box * self.box_rows, self.box_rows), corner
        b.sync_warp()

    def _load(
        self, tensor_map: TmaDescriptor, tile: SharedTile, full: MBarrier, work: QueryTile, key: Value
    ) -> None:
        full.arrive_expecting(tile.nbytes, where=self.b.lane == 0)
        for box, corner in self._boxes(tile, work, key):
            tensor_map.load(box, corner, full)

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
                self._clear(tile, lambda row: (key + row < work.first_key) | (key + row >= work.end_key))
                slot.full.arrive(where=b.lane == 0)
        slot.advance()

    def _clear(self, tile: SharedTile, is_unwanted: Callable[[Value], Value]) -> None:
        """One warp zeroes some rows."""
        b = self.b
        for row in b.range(b.lane // 8, tile.rows, 4, name="clear"):
            unseen = is_unwanted(row)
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
        self.q_slot, self.k_slot, self.v_slot = (
            kernel.rings.get(name, kernel.rings["k"]).slot() for name in "qkv"
        )
        self.qk_atom = find_atom(f"m64n{self.tiles.tile_k}k16", p.dtype)
        self.pv_atom = find_atom(f"m64n{kernel.columns}k16", p.dtype)
        warp, values = (b.thread.x - WARPGROUP) // 32, kernel.v_tile
        self.first_row, self.left = warp * 16, index * kernel.columns if kernel.shares_rows else 0
        if kernel.shares_rows:
            self.first_row, values = (
                warp % 4 * 16,
                values.panels(index * (kernel.columns // 64), kernel.columns),
            )
        self.keys, self.values = Descriptor.of(kernel.k_tile), Descriptor.of(values, transposed=True)
        self.rows = RowValues({row: self.first_row + b.lane // 4 + row for row in (0, 8)})
        self.scores = Scores(p)

    def emit(self) -> None:
        b, tiles = self.b, self.tiles
        # The last consumer's arrival lets consumer 0 issue first.
        with b.when(self.index == self.kernel.consumers - 1):
            self._let_next_issue()
        for work in self.kernel.each_work():
            self.softmax = RowSoftmax(b, 16, self.scores.scale)
            self.acc = RegisterTile.zeros(b, f32, 16, self.kernel.columns)
            first = tiles.first_tile_key(work)
            with b.when(first < work.end_key):
                (self._attend_in_turn if self.kernel.shares_rows else self._attend)(work, first)
            b.comment("Epilogue: y = acc / row_sum.")
            tiles.store_tile(work, self.rows, self.softmax, self.acc, self.left)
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
        self._release_keys()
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
            self._release_keys()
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

    def _attend_in_turn(self, work: QueryTile, first: Value) -> None:
        """Very wide heads leave room for only two stages, so each is given back before the next is needed."""
        b, queries = self.b, self._queries()
        for key in b.range(first, work.end_key, self.tiles.tile_k, name="keys"):
            self.k_slot.wait_full()
            self._wait_to_issue()
            s = self._issue_qk(queries)
            self._let_next_issue()
            wgmma.wait(b)
            self._release_keys()
            weights, correction = self._softmax(work, key, s)
            with b.when(needs_rescale(correction.values()), "unchanged"):
                self.acc *= correction
            self._issue_pv(weights.to_operands(self.p.dtype))
            wgmma.wait(b)
            self._release(self.v_slot)
        self._release(self.q_slot)

    def _queries(self) -> Mapping[int, Fragments | Descriptor]:
        """The `a` operand by its first column. In registers it spares shared memory a third of its reads."""
        tile, columns = self.kernel.q_tile, range(0, self.kernel.depth, 16)
        self.q_slot.wait_full()
        if not self.kernel.q_in_registers:
            mine = Descriptor.of(tile if self.kernel.shares_rows else tile.row_slice(self.index * 64, 64))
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
        if not self.p.latent:
            self.v_slot.wait_full()
        values = self.values.stage(self.v_slot.stage, self.kernel.v_tile.nbytes)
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

    def _release_keys(self) -> None:
        """Latent keys are the values too, so they stay until those are released."""
        if self.p.latent:
            self.k_slot.advance()
        else:
            self._release(self.k_slot)

    def _wait_to_issue(self) -> None:
        self.kernel.may_issue[self.index].sync()

    def _let_next_issue(self) -> None:
        following = select(self.index == self.kernel.consumers - 1, 0, self.index + 1)
        self.kernel.may_issue[following].arrive()
