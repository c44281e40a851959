"""The multistage main loop on `mma.sync`, for every target: all warps copy ahead, and all multiply."""

import operator
from collections.abc import Callable, Sequence

from ptxgen.blocks.mma import ScaledAtom
from ptxgen.blocks.register_tile import FragmentReader, Fragments, RegisterTile, Role
from ptxgen.blocks.tile_copy import commit_copies, wait_for_copies
from ptxgen.blocks.tiles import CHUNK_BYTES, SharedTile
from ptxgen.dtypes import f32, u8, u32
from ptxgen.ptx import Builder, Index, Value, Var, permute_bytes, select
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.mainloops.block_scaled import BlockScaledProduct
from ptxgen.registry.matmul.mainloops.tiled import (
    Accumulators,
    TiledLoop,
    in_runs,
    max_registers,
    tiled_rules,
)
from ptxgen.registry.matmul.operands.base import Rules, WarpTile
from ptxgen.registry.matmul.operands.codes import BlockScaledCodes
from ptxgen.registry.matmul.operands.dense import to_tf32
from ptxgen.registry.matmul.operands.packed import FRAGMENT_BYTES
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.scheduler import Work
from ptxgen.registry.matmul.split_k import Partials
from ptxgen.registry.matmul.stages import TilePlane, Tiles
from ptxgen.targets import Target


def rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    for axis, tile, part in (("m", c.tile_m, c.part_m), ("n", c.tile_n, c.part_n)):
        yield tile in (16, 32, 64, 128, 256), f"tile_{axis} is a power of two from 16 to 256"
        parts = (16, 32, 64) if p.w.is_direct else (16, 32, 64, 128)
        yield part in parts and part <= tile, f"part_{axis} is one of {parts}, and within the tile"
    yield c.math_threads <= 256, "a CTA has at most 8 warps"
    threads = c.blocks * c.math_threads
    yield threads <= target.resident_threads, f"{target} has room for {target.resident_threads} threads"
    yield from tiled_rules(p, c, target)
    stages = p.stages(c, target)
    if stages.x.parts > 1:
        yield c.stages <= stages.x.parts, f"there are 2 to {stages.x.parts} stages"
    elif p.w.is_direct:
        by_ldmatrix = all(isinstance(t, Tiles) and _takes_ldmatrix(t) for t in stages.planes)
        is_lean = by_ldmatrix and stages.takes_tma and target.sm >= 80
        yield is_lean or c.accumulators <= 64, "these copies leave registers for a part of 64x32"
        has_room = not _is_emulated(p, target) or c.accumulators <= 32
        yield has_room, f"{target} widens FP8 for mma, which leaves registers for 32x32"
    else:
        wanted, available = registers(p, c, target), max_registers(threads)
        yield wanted <= available, f"a thread would need about {wanted} registers, and has {available}"


def registers(p: Matmul, c: GemmConfig, target: Target) -> float:
    """Estimate a thread's registers. With decoded weights, ptxas loads a k-tile's scales all at once."""
    if p.w.is_direct:
        return 1.4 * c.accumulators + 40 + 30 * c.splits
    if p.x.is_block_scaled:
        is_native = isinstance(p.warp_atom(target), ScaledAtom)
        copies = p.stages(c, target).tile_bytes // (CHUNK_BYTES * c.math_threads)
        return c.accumulators + (c.part_m + c.part_n) * (0.5 if is_native else 1.25) + copies + 48
    acc = c.accumulators * (1 + p.promotes) + c.part_m // 4 * p.w.has_zero_points
    fragments = (c.part_m + c.part_n) // 2 * (1 + _is_emulated(p, target))
    scales = (c.tile_k // p.promotion_span(c.tile_k) - 1) * c.part_n // 2
    stages = p.stages(c, target)
    chunks = stages.tile_bytes // (CHUNK_BYTES * c.math_threads)
    return acc + fragments + scales + chunks * (1 if target.sm >= 80 and stages.x.takes_tma else 4) + 56


def _is_emulated(p: Matmul, target: Target) -> bool:
    """Whether the target lacks this `mma.sync`, so that ptxas widens the operands for another."""
    return target.sm >= 90 if p.x.bits == 4 else p.x.is_fp8 and target.sm in (90, 100)


def emit(b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
    Multistage(b, p, c, inputs).emit()


class Multistage(TiledLoop):
    def __init__(self, b: Builder, p: Matmul, c: GemmConfig, inputs: Inputs) -> None:
        super().__init__(b, p, c, inputs, (c.part_m, c.part_n), c.math_threads)
        self.atom = p.warp_atom(b.target)
        for plane in self.stages.planes:
            plane.use_copies(b.thread.x, b.threads)
        tiles = (plane.tiles for plane in self.stages.planes if isinstance(plane, TilePlane))
        roomiest = max(tiles, key=lambda tile: tile.nbytes)
        self.output.stage_in(roomiest.start, c.stages * roomiest.nbytes)

    def emit(self) -> None:
        b, c, partials = self.b, self.config, Partials(self.b, self.schedule)
        warp, warps_m = b.thread.x // 32, c.tile_m // c.part_m
        self.first_m, self.first_n = warp % warps_m * c.part_m, warp // warps_m * c.part_n
        self.schedule.start()
        for work in self.schedule.works():
            corner = work.row + self.first_m, work.column + self.first_n
            if is_summed := self.p.rows.kind == "summed":
                blocks = RegisterTile.of(c.part_m, c.part_n, lambda *_: ()).blocks
                acc = self.weighted_sum(work, corner, list(blocks), lambda w: self._as_y(self._multiply(w)))
            else:
                acc = self._multiply(work)
            with partials.reduced(work, warp, acc.registers):
                self.output.write(work, warp, *corner, acc if is_summed else self._as_y(acc))
            if c.scheduler == "stream_k":
                b.barrier()
        self.output.epilogue.finish_reductions()

    def _multiply(self, work: Work) -> RegisterTile:
        if self.p.w.is_direct:
            c = self.config
            return in_runs(self.b, self.p, c, work, (c.part_m, c.part_n), self._multiply_direct)
        return (self._multiply_block_scaled if self.p.x.is_block_scaled else self._multiply_decoded)(work)

    def _as_y(self, acc: RegisterTile) -> RegisterTile:
        return acc if self.p.w.is_direct or self.p.x.is_block_scaled else self.p.w.by_rows_of_x(acc)

    def _multiply_direct(self, work: Work) -> RegisterTile:
        """The loop for plain operands. An MMA's fragments load during the one before, across k-tiles too."""
        b, c, planes = self.b, self.config, [t for t in self.stages.planes if isinstance(t, Tiles)]
        readers, sides = [], [(self.first_m, c.part_m), (self.first_n, c.part_n)]
        for plane, (first, rows) in zip(planes, sides, strict=True):
            plane.begin(work)
            readers.append(_DirectReader(b, plane, first, rows))
        acc = RegisterTile.zeros(b, self.atom.sums, c.part_m, c.part_n)
        count = c.tile_k * self.atom.bits // (8 * FRAGMENT_BYTES)

        def copy_next(stage: Index) -> None:
            for plane in planes:
                plane.copy_next(stage)

        reading, writing = self._fill(copy_next)
        self._wait_for_stage()
        carried = [reader.read(0, 0).map(lambda register: b.var(u32, register)) for reader in readers]

        b.comment("Multiply one k-tile, and refill the stage of the one before")
        for _ in b.range(work.end_k_tile - work.first_k_tile, name="k_tiles"):
            present: Sequence[Fragments] = carried
            for index in range(count):
                if index == count - 1:
                    self._wait_for_stage()
                    self._rotate(reading, writing)
                following = [reader.read(reading, (index + 1) % count) for reader in readers]
                if index == 0:
                    copy_next(writing)
                    commit_copies(b)
                acc.mma(self.atom, *present)
                present = following
            for variables, fragments in zip(carried, present, strict=True):
                variables.set(fragments)
        self._drain()
        return acc

    def _multiply_block_scaled(self, work: Work) -> RegisterTile:
        b, c, w = self.b, self.config, self.p.w
        assert isinstance(w, BlockScaledCodes)
        tile = WarpTile(work, self.first_n, c.part_n, self.first_m, c.part_m)
        product = BlockScaledProduct(b, w.layer, self.stages, self.atom, tile)
        for plane in self.stages.planes:
            plane.begin(work)
        reading, writing = self._fill_planes(work)

        b.comment("Refill the stage that was read last, and multiply the next")
        for k_tile in work.k_tiles(b, "k_tiles"):
            self._wait_for_stage()
            self._copy(work, k_tile + (c.stages - 1), writing)
            commit_copies(b)
            product.multiply(reading)
            self._rotate(reading, writing)
        self._drain()
        scale = w.final_scale(self.stages.inputs.w_of(work.matrix), on_tensor_cores=True)
        return product.acc.map(operator.mul, scale) if isinstance(scale, Value) else product.acc

    def _multiply_decoded(self, work: Work) -> RegisterTile:
        b, c = self.b, self.config
        tile = WarpTile(work, self.first_n, c.part_n, self.first_m, c.part_m)
        accumulators = Accumulators(b, self.p, self.stages, self.atom, tile, self.p.promotes)
        reader = FragmentReader(b, self.stages.x.tiles, "b", c.part_m, self.first_m)
        for plane in self.stages.planes:
            plane.begin(work)
        if not self.p.promotes:
            accumulators.clear()
        (self._whole_k_tiles if self.stages.x.parts == 1 else self._parts_of_x)(work, accumulators, reader)
        self._drain()
        return accumulators.result()

    def _whole_k_tiles(self, work: Work, accumulators: Accumulators, reader: FragmentReader) -> None:
        """The loop for packed codes. The next k-tile's first fragments load during this one's last MMA."""
        b, c, p, decoder, x = self.b, self.config, self.p, accumulators.decoder, self.stages.x.tiles
        span, mma_k = p.promotion_span(c.tile_k), 8 * FRAGMENT_BYTES // self.atom.bits
        reading, writing = self._fill_planes(work)
        self._wait_for_stage()
        carried = [each.map(lambda word: b.var(u32, word)) for each in (decoder.peek(0), reader.read(x, 0))]

        b.comment("Multiply one k-tile, and refill the stage of the one before")
        for k_tile in work.k_tiles(b, "k_tiles"):
            accumulators.take(reading, k_tile, carried[0])
            if p.w.rescales:
                decoder.rescale(accumulators.acc)
            present = carried[1]
            for k in range(0, c.tile_k, mma_k):
                weights, ends_span = decoder.decode(k), p.promotes and (k + mma_k) % span == 0
                promote = accumulators.promotion(reading, k_tile, k) if ends_span else None
                if k + mma_k == c.tile_k:
                    self._wait_for_stage()
                    self._rotate(reading, writing)
                    words = decoder.peek(reading)
                next_k = (k + mma_k) % c.tile_k * self.atom.bits // x.dtype.bits
                following = reader.read(x.stage(reading), next_k)
                if k == 0:
                    self._copy(work, k_tile + (c.stages - 1), writing)
                    commit_copies(b)
                if p.promotes and k % span == 0:
                    accumulators.clear()
                accumulators.mma(weights, present)
                if promote:
                    promote()
                present = following
            carried[0].set(words)
            carried[1].set(present)

    def _parts_of_x(self, work: Work, accumulators: Accumulators, reader: FragmentReader) -> None:
        """The loop for GGUF blocks, in which each stage of the ring holds a quarter of x's k-tile.

        The weights need only one stage, since a whole k-tile of them is read into registers at its start.
        """
        b, c, x, decoder = self.b, self.config, self.stages.x, accumulators.decoder
        first, columns = b.value(work.first_k_tile), c.tile_k // x.parts
        b.comment("Copy the first k-tile of weights")
        for plane in self.stages.w:
            plane.copy(work, first, 0)
        reading, writing = self._fill(lambda stage: x.copy(work, first * x.parts + stage, stage))
        for k_tile in work.k_tiles(b, "k_tiles"):
            goes_on = k_tile + 1 < work.end_k_tile
            for part in range(x.parts):
                b.comment("Refill the stage that was read last, and multiply the next")
                self._wait_for_stage()
                with b.when(goes_on if part + c.stages - 1 >= x.parts else None):
                    x.copy(work, k_tile * x.parts + (part + c.stages - 1), writing)
                if part == 1:
                    with b.when(goes_on):
                        for plane in self.stages.w:
                            plane.copy(work, k_tile + 1, 0)
                commit_copies(b)
                if part == 0:
                    accumulators.take(0, k_tile)
                    decoder.rescale(accumulators.acc)
                for k in range(0, columns, 8 * FRAGMENT_BYTES // self.atom.bits):
                    fragments = reader.read(x.tiles.stage(reading), k)
                    accumulators.mma(decoder.decode(part * columns + k), fragments)
                self._rotate(reading, writing)

    def _copy(self, work: Work, k_tile: Value, stage: Index) -> None:
        for plane in self.stages.planes:
            plane.copy(work, k_tile, stage)

    def _fill(self, copy: Callable[[int], None]) -> tuple[Var, Var]:
        """Run the pipeline's prologue, and give the stage to read first and the one to fill next."""
        b, last = self.b, self.config.stages - 1
        b.comment("Fill all stages but one")
        for stage in range(last):
            copy(stage)
            commit_copies(b)
        return b.var(u32, 0), b.var(u32, last)

    def _fill_planes(self, work: Work) -> tuple[Var, Var]:
        return self._fill(lambda stage: self._copy(work, self.b.value(work.first_k_tile) + stage, stage))

    def _drain(self) -> None:
        """Wait for the copies past the last k-tile, since the epilogue reuses the stages' memory."""
        wait_for_copies(self.b)
        self.b.barrier()

    def _wait_for_stage(self) -> None:
        """Wait until the oldest stage has arrived, and every warp has finished with the one before it."""
        wait_for_copies(self.b, self.config.stages - 2)
        self.b.barrier()

    def _rotate(self, reading: Var, writing: Var) -> None:
        writing.set(reading)
        reading.set(select(reading == self.config.stages - 1, 0, reading + 1))


def _takes_ldmatrix(plane: Tiles) -> bool:
    """Whether `ldmatrix` can read this plane. It transposes only 16-bit elements."""
    return plane.matrix.k_major or plane.matrix.dtype.bits == 16


class _DirectReader:
    """A warp's fragments of a plain operand, which is x as the MMA's `a` or the weights as its `b`."""

    def __init__(self, b: Builder, plane: Tiles, first: Value, rows: int) -> None:
        tile, lane = plane.tiles, b.lane
        self.tiles, self.rows, self._reader = tile, rows, None
        if _takes_ldmatrix(plane):
            role: Role = "a" if plane.is_x else "b"
            self._reader = FragmentReader(b, tile, role, rows, first, plane.matrix.k_major)
        else:
            ks = [lane % 4, lane % 4 + 4] if tile.dtype == f32 else [lane % 4 * 4 + i for i in range(4)]
            self._offsets = [tile.offset_of(k, first + lane // 4) for k in ks]

    def read(self, stage: Index, index: int) -> Fragments:
        """Read the fragments for MMA number `index` of a k-tile."""
        tile = self.tiles.stage(stage)
        k = 2 * index * tile.chunk_columns
        if self._reader:
            fragments = self._reader.read(tile, k)
        else:
            fragments = Fragments.of(self.rows, lambda row, half: self._gather(tile, row, k, half))
        return fragments.map(to_tf32) if tile.dtype == f32 else fragments

    def _gather(self, tile: SharedTile, row: int, k: int, half: int) -> Value:
        """Build one register from single elements, for an MN-major tile that `ldmatrix` cannot transpose."""
        if tile.dtype == f32:
            return tile.at(self._offsets[half], k, row).cast(u32).load()
        x, y, z, w = (tile.at(offset, k + 16 * half, row).cast(u8).load() for offset in self._offsets)
        return permute_bytes(permute_bytes(x, y, 0x40), permute_bytes(z, w, 0x40), 0x5410)
