"""The second launch of the chunked delta rule: the walk along each sequence (see `chunks.py`).

Everything here is transposed, so that each product's result is the `a` operand of the next. A consumer warp
keeps 16 rows of S^T in f32 accumulators for the whole sequence, and needs nothing from any other consumer.
A producer warpgroup fills a ring of stages with `cp.async`. The consumers leave y where v was, and the
producers copy it out before they fill that stage again.
"""

import operator
from collections.abc import Mapping
from dataclasses import replace

from ptxgen.blocks import wgmma
from ptxgen.blocks.mma import WARPGROUP, find_atom
from ptxgen.blocks.pipeline import Ring, publish_barriers
from ptxgen.blocks.register_tile import ColumnValues, FragmentReader, Fragments, RegisterTile
from ptxgen.blocks.tile_copy import TileCopy, copy_chunk
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile, store_matrices
from ptxgen.blocks.tma import publish_writes
from ptxgen.blocks.vectors import load_words, store_words, widen
from ptxgen.dtypes import f32, u8, u32
from ptxgen.ptx import Builder, Pointer, Value, fma
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.linear_attention.buffers import DeltaBuffers
from ptxgen.registry.linear_attention.chunks import BLOCK, TRIANGLES, ChunkRecords, panel_bytes
from ptxgen.registry.linear_attention.parameters import ChunkedDeltaRule
from ptxgen.registry.linear_attention.prepare import prepare

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 56, 224
"""For `setmaxnreg`, with two consumer warpgroups."""


def chunked_delta_rule(b: Builder, p: ChunkedDeltaRule) -> None:
    b.require("cp.async.commit_group")
    buffers = DeltaBuffers(b, p, CHUNK_BYTES, CHUNK_BYTES)
    has_wgmma = b.supports("wgmma") and p.k_dim <= 128
    tile_v = p.tile_v if has_wgmma and p.v_dim > 64 else 64
    records = ChunkRecords(b, p, buffers, tile_v)
    prepare(b, p, buffers, records)
    ChunkScan(b, buffers, records, tile_v).emit(WarpgroupProducts if has_wgmma else WarpProducts)


class WarpProducts:
    """Products of an operand in registers and a tile of the current stage, on `mma.sync`."""

    def __init__(self, b: Builder, tiles: Mapping[str, SharedTile]) -> None:
        self.b, self.tiles = b, tiles
        self.readers = {
            name: FragmentReader(b, tile, "b", _width(name, tile), k_major=name != "k_write")
            for name, tile in tiles.items()
        }

    def see_stage(self) -> None:
        """Call this once a stage is full."""

    def start(
        self, a: Mapping[int, Fragments], name: str, stage: Value, acc: RegisterTile | None = None
    ) -> RegisterTile:
        """a times the transpose of the tile `name`, or times "k_write" as it is, plus `acc` in place."""
        tile = self.tiles[name]
        acc = acc or RegisterTile.zeros(self.b, f32, BLOCK, _width(name, tile))
        current = tile.stage(stage)
        for k, fragments in a.items():
            for other in self.readers[name].read_in_steps(current, k, first=k if name in TRIANGLES else 0):
                acc.mma(find_atom("m16n8k16", tile.dtype), fragments, other)
        return acc

    def wait(self, pending: int = 0) -> None:
        """Wait for all products but the last `pending`."""


class WarpgroupProducts:
    """The same on `wgmma`, where they run beside the arithmetic that comes before their wait."""

    def __init__(self, b: Builder, tiles: Mapping[str, SharedTile]) -> None:
        self.b = b
        self.operands = {
            name: wgmma.Descriptor.of(tile, transposed=name == "k_write") for name, tile in tiles.items()
        }

    def see_stage(self) -> None:
        publish_writes(self.b)

    def start(
        self, a: Mapping[int, Fragments], name: str, stage: Value, acc: RegisterTile | None = None
    ) -> RegisterTile:
        b, operand = self.b, self.operands[name].stage(stage)
        width = _width(name, operand.tile)
        result, atom = (
            acc or RegisterTile.unset(b, f32, BLOCK, width),
            find_atom(f"m64n{width}k16", operand.tile.dtype),
        )
        wgmma.fence(b)
        for k, fragments in a.items():
            result.wgmma(atom, fragments, operand.at(k=k), accumulate=bool(acc or k))
        wgmma.commit(b)
        return result

    def wait(self, pending: int = 0) -> None:
        wgmma.wait(self.b, pending)


def _width(name: str, tile: SharedTile) -> int:
    return tile.columns if name == "k_write" else tile.rows


def _of_head(array: Pointer, head: Value, column: Value | int = 0) -> Pointer:
    """A pointer whose one axis is the tokens."""
    return replace(array[0, head, column], shape=array.shape[:1], strides=array.strides[:1])


class ChunkScan:
    """A CTA takes `tile_v` columns of the state of one sequence's head."""

    def __init__(self, b: Builder, buffers: DeltaBuffers, records: ChunkRecords, tile_v: int) -> None:
        p, sequences = records.p, buffers.sequences
        self.b, self.p, self.buffers, self.records, self.size = b, p, buffers, records, records.size
        splits, self.consumers = cdiv(p.v_dim, tile_v), tile_v // BLOCK
        threads = WARPGROUP + 32 * self.consumers
        b.launch(sequences.count * (p.v_heads * splits), threads, resident_blocks=1, name="scan")
        self.index = sequences.padding_last(b.block.x // (p.v_heads * splits))
        self.head, self.left = b.block.x // splits % p.v_heads, b.block.x % splits * tile_v

        def declare(name: str, columns: int) -> SharedTile:
            return SharedTile.declare(b, name, p.dtype, self.size, columns, records.stages, panel_bytes(name))

        self.v_tile = declare("values", tile_v)
        self.tiles = {name: declare(name, columns) for name, columns in records.tiles.items()}
        if not p.per_channel:
            self.tiles |= {"q_read": declare("queries", p.k_dim), "k_write": declare("keys", p.k_dim)}
            self.tiles["k_read"] = self.tiles["k_write"]
        self.factors = b.shared("factors", f32, (records.stages, records.factor_count))
        self.freeing_lanes = 1 if b.target.sm >= 90 else 32
        """Before sm_90, racecheck would report each refill if one lane freed a stage for its whole warp."""
        arrivals = self.freeing_lanes * self.consumers
        self.ring = Ring.declare(b, "ring", records.stages, consumers=arrivals, producers=WARPGROUP)

    def emit(self, products: type[WarpProducts | WarpgroupProducts]) -> None:
        b = self.b
        publish_barriers(b)
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        self.sequence = self.buffers.sequences[self.index]
        b.exit(self.sequence.first == self.sequence.end)
        with b.when(wgmma.warpgroup_index(b) == 0, "consumers"):
            b.comment("The producers.")
            self._set_registers(_PRODUCER_REGISTERS)
            self._produce()
        with b.otherwise():
            b.comment("The consumers.")
            self._set_registers(_CONSUMER_REGISTERS)
            with b.when(self.sequence.has_slot):
                self._consume(products(b, self.tiles))

    def _set_registers(self, count: int) -> None:
        if self.consumers > 4:
            wgmma.set_registers(self.b, count, more=count == _CONSUMER_REGISTERS)

    def _produce(self) -> None:
        b, sequence, slot = self.b, self.sequence, self.ring.slot()
        values = TileCopy(b, self.v_tile, b.thread.x, WARPGROUP)
        keys = TileCopy(b, self.tiles["k_write"], b.thread.x, WARPGROUP)
        q_rows, k_rows = (
            _of_head(array, self.p.key_head(self.head)) for array in (self.buffers.q, self.buffers.k)
        )
        v_rows = _of_head(self.buffers.v, self.head, self.left)
        v_columns = self.p.v_dim - self.left if self.p.v_dim % self.v_tile.columns else None
        with b.when(sequence.has_slot, "no_slot"):
            lag = self.records.stages * self.size
            for token in b.range(sequence.first, sequence.end + lag, self.size, name="chunks"):
                slot.wait_empty()
                has_chunk, v_tile = token < sequence.end, self.v_tile.stage(slot.stage)
                with b.when(has_chunk):
                    self._load_record(token, slot.stage)
                    if not self.p.per_channel:
                        self._load_rows(keys, self.tiles["k_write"].stage(slot.stage), k_rows, token)
                        self._load_rows(keys, self.tiles["q_read"].stage(slot.stage), q_rows, token)
                with b.when(token >= sequence.first + lag):
                    self._store_y(values, token - lag, v_tile)
                with b.when(has_chunk):
                    self._load_rows(values, v_tile, v_rows, token, v_columns)
                    slot.full.arrive_after_copies()
                slot.advance()
        with b.otherwise():
            for token in b.range(sequence.first, sequence.end, self.size, name="zeros"):
                self._store_y(values, token, None)

    def _load_rows(
        self, copy: TileCopy, tile: SharedTile, rows: Pointer, token: Value, columns: Value | None = None
    ) -> None:
        """Those past the sequence's end arrive as zeros."""
        starts = [rows[token + copy.row + row] + copy.column for row in copy.rows]
        copy.start_rows(tile, starts, copy.rows_within(self.sequence.end - token), columns)

    def _load_record(self, token: Value, stage: Value) -> None:
        """The blocks above a triangle's diagonal arrive as zeros, and are never read from memory."""
        b, records = self.b, self.records
        record, own = records.record(token // self.size + self.index, self.head), b.thread.x * CHUNK_BYTES
        parts = {
            name: (self.tiles[name].stage(stage).start, records.tile(record, name).start)
            for name in records.tiles
        }
        parts["factors"] = self.factors[stage].cast(u8), records.factors(record).cast(u8)
        for name, (to, source) in parts.items():
            nbytes = self.tiles[name].nbytes if name in self.tiles else 4 * records.factor_count
            to, source = to + own, source + own
            for first in range(0, nbytes, WARPGROUP * CHUNK_BYTES):
                line = (own + first) // (2 * BLOCK)
                is_stored = line % self.size >= line // self.size * BLOCK if name in TRIANGLES else None
                with b.when(own < nbytes - first if nbytes - first < WARPGROUP * CHUNK_BYTES else None):
                    copy_chunk(b, to + first, source + first, is_stored, None)

    def _store_y(self, copy: TileCopy, token: Value, tile: SharedTile | None) -> None:
        """A thread reads just the bytes that it will copy v into, so it need wait for no other."""
        b, column = self.b, self.left + copy.column
        for row, exists in zip(copy.rows, copy.rows_within(self.sequence.end - token), strict=True):
            start = self.buffers.y[token + copy.row + row, self.head, column]
            for panel in range(0, self.v_tile.columns, self.v_tile.panel_columns):
                words = load_words(copy.chunk(tile, row, panel), 4) if tile else [b.value(0)] * 4
                assert exists is not None
                store_words(start + panel, words, exists & (column + panel < self.p.v_dim))

    def _consume(self, products: WarpProducts | WarpgroupProducts) -> None:
        b, p, sequence, slot = self.b, self.p, self.sequence, self.ring.slot()
        self.first_row = (b.thread.x - WARPGROUP) // 32 * BLOCK
        self.v_offset = self.v_tile.ldmatrix_offset(b.lane, "row_major", 0, self.first_row)

        b.comment("Load S^T.")
        exists = self.left + self.first_row < p.v_dim if p.v_dim % self.v_tile.columns else None
        corner = self.buffers.state[
            sequence.slot, self.head, b.lane % 4 * 2, self.left + self.first_row + b.lane // 4
        ]

        def element(row: int, column: int) -> Pointer:
            return corner + (column * p.v_dim + row)

        state = RegisterTile.of(
            BLOCK,
            p.k_dim,
            lambda row, left: [b.var(f32, element(row, left + i).load(exists)) for i in (0, 1)],
        )
        for _ in b.range(sequence.first, sequence.end, self.size, name="chunks"):
            slot.wait_full()
            products.see_stage()
            self._step(products, state, slot.stage)
            b.sync_warp()
            slot.empty.arrive(where=b.lane == 0 if self.freeing_lanes == 1 else None)
            slot.advance()

        b.comment("Store S^T.")
        for row in state.rows:
            for column in state.columns:
                element(row, column).store(state[row, column], exists)

    def _step(self, products: WarpProducts | WarpgroupProducts, state: RegisterTile, stage: Value) -> None:
        b, p, factors = self.b, self.p, self.factors[stage]

        def per_column(name: str, count: int = self.size) -> ColumnValues:
            own = self.records.factor(factors, name) + b.lane % 4 * 2
            pairs = {first: (own + first).load_vector(2) for first in range(0, count, 8)}
            return ColumnValues({first + i: pair[i] for first, pair in pairs.items() for i in (0, 1)})

        b.comment("Read the state with the keys and the queries.")
        operands = state.to_operands(p.dtype)
        known = products.start(operands, "k_read", stage) if p.beta_dtype else None
        y = products.start(operands, "q_read", stage)

        b.comment("Updates: U = T (V - K S).")
        products.wait(pending=1)
        v, k_factors = self._load_v(stage), per_column("k_read")
        if known:
            errors = v.map(lambda value, x, factor: fma(x, -factor, value), known, k_factors)
            u = products.start(errors.to_operands(p.dtype), "t", stage)
        else:
            u = v.map(operator.mul, k_factors)
        q_factors = per_column("q_read")
        products.wait(pending=int(bool(known)))
        # Any earlier, ptxas would put a wait for both products before the decay.
        decay = (
            per_column("decay", p.k_dim) if p.per_channel else self.records.factor(factors, "decay").load()
        )
        state.update(operator.mul, decay)
        y = y.map(lambda x, factor: b.var(f32, x * factor), q_factors)
        write_factors = None if p.per_channel else per_column("write")
        products.wait()

        b.comment("Write them: Y += P U, and S += K^T U.")
        updates = u.to_operands(p.dtype)
        products.start(updates, "p", stage, y)
        if write_factors:
            updates = u.map(operator.mul, write_factors).to_operands(p.dtype)
        products.start(updates, "k_write", stage, state)
        products.wait(pending=1)
        self._leave_y(y, stage)
        products.wait()

    def _load_v(self, stage: Value) -> RegisterTile:
        tile, tops = self.v_tile.stage(stage), range(0, self.size, BLOCK)
        words = {k: Fragments.load({0: tile.at(self.v_offset, k)}, "a", transposed=True) for k in tops}
        return RegisterTile.of(
            BLOCK, self.size, lambda row, k: widen(words[k - k % BLOCK][row, k // 8 % 2], self.p.dtype)
        )

    def _leave_y(self, y: RegisterTile, stage: Value) -> None:
        b, tile = self.b, self.v_tile.stage(stage)
        b.sync_warp()
        if b.supports("stmatrix"):
            for k in range(0, self.size, BLOCK):
                words = list(y.to_operand(self.p.dtype, k).registers.values())
                store_matrices(tile.at(self.v_offset, k), words, transposed=True)
            return
        offset = tile.offset_of(b.lane // 4, self.first_row + b.lane % 4 * 2)
        for (token, half), word in y.to_b_operand(self.p.dtype, 0).registers.items():
            tile.at(offset, token, 8 * half).cast(u32).store(word)
