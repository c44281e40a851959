"""Hopper's consumers for values so wide, as MLA's are, that each warpgroup holds half of their columns.

Both need the same softmax weights. The leader works them out, and hands them over through shared memory:
each thread leaves its registers for the thread in the same place of the follower. There is room for only two
stages, so each is given back before the next is needed, and tiles do not overlap as they do in `Consumer`.
"""

from ptxgen.blocks import wgmma
from ptxgen.blocks.mma import WARPGROUP
from ptxgen.blocks.online_softmax import rescale
from ptxgen.blocks.register_tile import Fragments, RegisterTile, RowValues
from ptxgen.blocks.tiles import SharedTile
from ptxgen.blocks.tma import finish_reads
from ptxgen.dtypes import f32, u32
from ptxgen.ptx import Index, Pointer, Value
from ptxgen.registry.attention.prefill_tiles import QueryTile
from ptxgen.registry.attention.wgmma_consumer import Consumer


class WideConsumer(Consumer):
    def _own_part(self) -> tuple[Value, Index, SharedTile]:
        columns = self.kernel.columns
        values = self.kernel.v_tile.panels(self.index * (columns // 64), columns)
        return self.b.thread.x // 32 % 4 * 16, self.index * columns, values

    def emit(self) -> None:
        b = self.b
        self._scored, self._handover = b.named_barrier(WARPGROUP), self.kernel.rings["weights"].slot()
        self._thread = b.thread.x % WARPGROUP
        self._row_values = b.shared("row_values", f32, (WARPGROUP, 4), align=16)[self._thread]
        self._each_tile()

    def _attend(self, work: QueryTile, first: Value) -> None:
        with self.b.when(self.index == 0):
            self._lead(work, first)
        with self.b.otherwise():
            self._follow(work, first)

    def _lead(self, work: QueryTile, first: Value) -> None:
        b, queries, step, handover = self.b, self._queries(), self.tiles.tile_k, self._handover
        for key in b.range(first, work.end_key, step, name="keys"):
            self.k_slot.wait_full()
            s = self._issue_qk(queries)
            handover.wait_empty()
            wgmma.wait(b)
            if self.kernel.weights is None:  # The weights will overwrite keys that the other warps read.
                self._scored.sync()
            self._release_keys()
            self._release_queries_if_last(work, key)
            s, correction = self._update_max(work, key, s)
            self._row_values.store(list(correction.values()))
            rescale(b, self.acc, correction)
            values = self._values()
            # Each 16 keys' p @ v runs while the weights of the next 16 are worked out.
            for k, place in self._places_of_weights().items():
                part = RegisterTile({at: block for at, block in s.blocks.items() if k <= at[1] < k + 16})
                weights = self.softmax.weights(part).to_operand(self.p.dtype, k)
                place.store(list(weights.registers.values()))
                if k + 16 == step:
                    handover.full.arrive()
                wgmma.fence(b)
                self.acc.wgmma(self.pv_atom, weights, values.at(k=k))
            wgmma.commit(b)
            handover.advance()
            self._release_values()
        handover.wait_empty()
        self._row_values.store(self.softmax.state)
        handover.full.arrive()
        handover.advance()

    def _follow(self, work: QueryTile, first: Value) -> None:
        for _ in self.b.range(first, work.end_key, self.tiles.tile_k, name="weights"):
            if self.p.latent:
                self.v_slot.wait_full()
            self._handover.wait_full()
            correction = RowValues(zip(self.rows, self._row_values.load_vector(2), strict=True))
            weights = {k: _load_fragments(place) for k, place in self._places_of_weights().items()}
            rescale(self.b, self.acc, correction)
            self._issue_pv(weights)
            self._release_handover()
            self._release_values()
        self._handover.wait_full()
        state = self.softmax.state
        for variable, value in zip(state, self._row_values.load_vector(len(state)), strict=True):
            variable.set(value)
        self._release_handover()

    def _places_of_weights(self) -> dict[int, Pointer]:
        """Where this thread's weights go, for each 16 keys. Latent keys give up their last panel for them."""
        memory = self.kernel.weights
        if memory is None:
            keys = self.kernel.k_tile.stage(self.v_slot.stage)
            memory = keys.panels(keys.columns // 64 - 1, 64).start
        own = memory.cast(u32) + self._thread * 4
        return {k: own + k // 16 * 4 * WARPGROUP for k in range(0, self.tiles.tile_k, 16)}

    def _release_handover(self) -> None:
        self._handover.empty.arrive()
        self._handover.advance()

    def _release_values(self) -> None:
        """Wait for p @ v first. The stage may also hold the weights, which TMA is about to overwrite."""
        if self.kernel.weights is None:
            finish_reads(self.b)
            self.b.sync_warp()
        wgmma.wait(self.b)
        self._release(self.v_slot)


def _load_fragments(place: Pointer) -> Fragments:
    words = iter(place.load_vector(4))
    return Fragments.of(16, lambda *_: next(words))
