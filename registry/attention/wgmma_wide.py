"""Hopper's consumers for values so wide, as MLA's are, that each warpgroup holds half of their columns.

Both need the same softmax weights. The first works them out, and hands them over through shared memory, where
each thread leaves its registers for the thread in the same place of the other warpgroup.
"""

from ptxgen.blocks import wgmma
from ptxgen.blocks.mma import WARPGROUP
from ptxgen.blocks.online_softmax import needs_rescale
from ptxgen.blocks.register_tile import Fragments, RowValues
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
        self._free, self._written = (b.named_barrier(2 * WARPGROUP) for _ in range(2))
        self._thread = b.thread.x % WARPGROUP
        self._row_values = b.shared("row_values", f32, (WARPGROUP, 4), align=16)[self._thread]
        self._each_tile()

    def _attend(self, work: QueryTile, first: Value) -> None:
        """There is room for only two stages, so each is given back before the next is needed."""
        b, queries, step = self.b, self._queries(), self.tiles.tile_k
        for key in b.range(first, work.end_key, step, name="keys"):
            self.k_slot.wait_full()
            places = self._places_of_weights()
            with b.when(self.index == 0):
                s = self._issue_qk(queries)
                wgmma.wait(b)
                weights, correction = self._softmax(work, key, s)
                operands = weights.to_operands(self.p.dtype)
                # Past this, no warp still reads the keys, or what was handed over last.
                self._free.sync()
                for k, fragments in operands.items():
                    places[k].store(list(fragments.registers.values()))
                self._row_values.store(list(correction.values()))
            with b.otherwise():
                self._free.arrive()
            self._written.sync()
            self._release_keys()
            with b.when(key + step >= work.end_key):
                self._release(self.q_slot)
            correction = RowValues(zip(self.rows, self._row_values.load_vector(2), strict=True))
            for k, place in places.items():
                operands[k] = Fragments(dict(zip(operands[k].registers, place.load_vector(4), strict=True)))
            with b.when(needs_rescale(correction.values()), "unchanged"):
                self.acc *= correction
            self._issue_pv(operands)
            wgmma.wait(b)
            if self.kernel.weights is None:
                finish_reads(b)
                b.sync_warp()
            self._release(self.v_slot)
        self._hand_over_softmax()

    def _places_of_weights(self) -> dict[int, Pointer]:
        """This thread's, for each 16 keys. The part of latent keys that is not values is no longer needed."""
        memory = self.kernel.weights
        if memory is None:
            keys = self.kernel.k_tile.stage(self.k_slot.stage)
            memory = keys.panels(keys.columns // 64 - 1, 64).start
        own = memory.cast(u32) + self._thread * 4
        return {k: own + k // 16 * 4 * WARPGROUP for k in range(0, self.tiles.tile_k, 16)}

    def _hand_over_softmax(self) -> None:
        state = self.softmax.state
        with self.b.when(self.index == 0):
            self._free.sync()
            self._row_values.store(state)
        with self.b.otherwise():
            self._free.arrive()
        self._written.sync()
        for variable, value in zip(state, self._row_values.load_vector(len(state)), strict=True):
            variable.set(value)
