"""The warpgroups of FlashAttention on Hopper that run the MMAs, the softmax and the epilogue."""

from collections.abc import Mapping
from functools import partial

from ptxgen.blocks import wgmma
from ptxgen.blocks.mma import WARPGROUP, find_atom
from ptxgen.blocks.online_softmax import RowSoftmax, rescale
from ptxgen.blocks.pipeline import Slot
from ptxgen.blocks.register_tile import FragmentReader, Fragments, RegisterTile, RowValues
from ptxgen.blocks.tiles import SharedTile
from ptxgen.blocks.tma import finish_reads
from ptxgen.blocks.wgmma import Descriptor
from ptxgen.dtypes import f32, pred, u32
from ptxgen.ptx import Index, Value, select
from ptxgen.registry.attention.prefill_tiles import QueryTile
from ptxgen.registry.attention.scores import Scores
from ptxgen.registry.attention.wgmma_rings import PrefillRings


class Consumer:
    """One consumer warpgroup. Its register tiles have the 16 rows that each warp holds of the 64."""

    def __init__(self, kernel: PrefillRings, index: Value) -> None:
        b, p = kernel.b, kernel.p
        self.b, self.p, self.kernel, self.tiles, self.index = b, p, kernel, kernel.tiles, index
        self.q_slot, self.k_slot, self.v_slot = (
            kernel.rings.get(name, kernel.rings["k"]).slot() for name in "qkv"
        )
        self.qk_atom = find_atom(f"m64n{self.tiles.tile_k}k16", p.dtype)
        self.pv_atom = find_atom(f"m64n{kernel.columns}k16", p.dtype)
        self.first_row, self.left, values = self._own_part()
        self.keys, self.values = Descriptor.of(kernel.k_tile), Descriptor.of(values, transposed=True)
        self.rows = RowValues({row: self.first_row + b.lane // 4 + row for row in (0, 8)})
        self.scores = Scores(p)

    def _own_part(self) -> tuple[Value, Index, SharedTile]:
        """This warp's first row of the result, its first column, and the values for its columns."""
        return (self.b.thread.x - WARPGROUP) // 32 * 16, 0, self.kernel.v_tile

    def emit(self) -> None:
        # The last consumer's arrival lets consumer 0 issue first.
        with self.b.when(self.index == self.kernel.consumers - 1):
            self._let_next_issue()
        self._each_tile()
        # That extra arrival is still unmatched, so consumer 0 completes the barrier before the CTA exits.
        with self.b.when(self.index == 0):
            self._wait_to_issue()

    def _each_tile(self) -> None:
        b, tiles = self.b, self.tiles
        for work in self.kernel.each_work():
            self.softmax = RowSoftmax(b, 16, self.scores.scale)
            self.acc = RegisterTile.zeros(b, f32, 16, self.kernel.columns)
            first = tiles.first_tile_key(work)
            with b.when(first < work.end_key):
                if self.kernel.mailbox is None or self.kernel.shares_rows:
                    self._attend(work, first)
                else:
                    with b.when(self.index * 64 < work.tokens * tiles.heads):
                        self._attend(work, first)
                    with b.otherwise():
                        self._stand_by(work, first)
            b.comment("Epilogue: y = acc / row_sum.")
            tiles.store_tile(work, self.rows, self.softmax, self.acc, self.left)

    def _attend(self, work: QueryTile, first: Value) -> None:
        b, dtype, step = self.b, self.p.dtype, self.tiles.tile_k
        b.comment("Prologue: the first tile's scores and softmax.")
        queries = self._queries()
        self.k_slot.wait_full()
        s = self._issue_qk(queries)
        wgmma.wait(b)
        self._release_keys()
        if self.kernel.q_register_columns:
            finish_reads(b)
            b.sync_warp()
        if self.kernel.q_in_registers:
            self._release(self.q_slot)
        self._release_queries_if_last(work, first)
        s, _ = self._update_max(work, first, s)
        weights = self.softmax.weights(s)
        previous = {k: each.map(partial(b.var, u32)) for k, each in weights.to_operands(dtype).items()}

        b.comment("Mainloop: this tile's s = q @ k.T and softmax, and acc += p @ v of the tile before.")
        key = b.var(u32, first + step)
        with b.when(key < work.end_key), b.loop("keys") as leave:
            self.k_slot.wait_full()
            self._wait_to_issue()
            s = self._issue_qk(queries)
            self._issue_pv(previous)
            self._let_next_issue()
            wgmma.wait(b, pending=1)
            self._release_keys()
            self._release_queries_if_last(work, key)
            s, correction = self._update_max(work, key, s)
            weights = self.softmax.weights(s)
            key += step
            # The loop's exit comes first, since only a branch keeps ptxas from moving the wait above the
            # softmax. The one that rescales cannot serve: all four warps must run the same wait.
            with b.when(key >= work.end_key, "more_keys"):
                self._prepare_pv(previous, weights, correction)
                leave(b.value(True, pred))
            self._prepare_pv(previous, weights, correction)

        b.comment("Drain: acc += p @ v of the last tile.")
        self._issue_pv(previous)
        wgmma.wait(b)
        self._release(self.v_slot)

    def _prepare_pv(
        self, operands: Mapping[int, Fragments], weights: RegisterTile, correction: RowValues
    ) -> None:
        """Wait for the p @ v in flight, and get its registers ready for the next."""
        wgmma.wait(self.b)
        self._release(self.v_slot)
        for k, fragments in weights.to_operands(self.p.dtype).items():
            operands[k].set(fragments)
        rescale(self.b, self.acc, correction)

    def _stand_by(self, work: QueryTile, first: Value) -> None:
        """With no rows of its own, a consumer only keeps its turns, and leaves the tensor cores free."""
        b = self.b
        self.q_slot.wait_full()
        self._release(self.q_slot)
        for key in b.range(first, work.end_key, self.tiles.tile_k, name="stand_by"):
            self.k_slot.wait_full()
            self._release_keys()
            with b.when(key > first):
                self._wait_to_issue()
                self._let_next_issue()
            if not self.p.latent:
                self.v_slot.wait_full()
            self._release(self.v_slot)

    def _queries(self) -> Mapping[int, Fragments | Descriptor]:
        """The `a` operand by its first column. In registers it spares shared memory a third of its reads."""
        kernel, tile = self.kernel, self.kernel.q_tile
        self.q_slot.wait_full()
        shared = Descriptor.of(tile if kernel.shares_rows else tile.row_slice(self.index * 64, 64))
        reader = FragmentReader(self.b, tile, "a", 16, self.first_row)
        return {
            k: reader.read(tile, k) if k < kernel.q_register_columns else shared.at(k=k)
            for k in range(0, kernel.depth, 16)
        }

    def _issue_qk(self, queries: Mapping[int, Fragments | Descriptor]) -> RegisterTile:
        """Start s = q @ k.T. The tile may be read only after a `wgmma.wait`."""
        b, keys = self.b, self.keys.stage(self.k_slot.stage)
        s = RegisterTile.unset(b, f32, 16, self.tiles.tile_k)
        wgmma.fence(b)
        for k, q_operand in queries.items():
            s.wgmma(self.qk_atom, q_operand, keys.at(k=k), accumulate=k > 0)
        wgmma.commit(b)
        return s

    def _values(self) -> Descriptor:
        """The next tile of values, once it has arrived."""
        if not self.p.latent:
            self.v_slot.wait_full()
        return self.values.stage(self.v_slot.stage, self.kernel.v_tile.nbytes)

    def _issue_pv(self, weights: Mapping[int, Fragments]) -> None:
        """Start acc += p @ v."""
        values = self._values()
        wgmma.fence(self.b)
        for k, p_fragments in weights.items():
            self.acc.wgmma(self.pv_atom, p_fragments, values.at(k=k))
        wgmma.commit(self.b)

    def _update_max(self, work: QueryTile, key: Value, s: RegisterTile) -> tuple[RegisterTile, RowValues]:
        """The capped and masked scores, and the correction that `acc` needs before p @ v is added to it."""
        s = s.map(self.scores.capped)
        self.tiles.mask_tile(work, key, self.rows, s)
        return s, self.softmax.update_max(s)

    def _release(self, slot: Slot) -> None:
        slot.empty.arrive(where=self.b.lane == 0)
        slot.advance()

    def _release_queries_if_last(self, work: QueryTile, key: Value) -> None:
        """Queries that stay in shared memory are needed until the last q @ k.T is done."""
        if not self.kernel.q_in_registers:
            with self.b.when(key + self.tiles.tile_k >= work.end_key):
                self._release(self.q_slot)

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
