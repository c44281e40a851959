"""The end of a tensor-core main loop: from a warp's accumulators, through the epilogue, to global memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ptxgen.blocks import tma
from ptxgen.blocks.register_tile import Block, RegisterTile
from ptxgen.blocks.vectors import store_words
from ptxgen.dtypes import f32, s32, u8
from ptxgen.epilogue import Epilogue
from ptxgen.epilogue.patch import Patch
from ptxgen.epilogue.reductions import Share
from ptxgen.ptx import Builder, Pointer, Value
from ptxgen.registry.matmul.scheduler import Schedule, Work
from ptxgen.registry.matmul.staging import STAGING_BYTES, Staging, WarpOutput, plan_staging

_UNSTAGED_SUBTILE = (16, 32)
"""How many rows and columns have their loads in flight together."""
_HELD_REGISTERS = 192
"""The max registers for a thread's accumulators and the epilogue's vectors that are loaded early."""


class Output:
    """Runs the epilogue on warps' accumulators, through shared memory where there is room to stage them."""

    def __init__(self, b: Builder, schedule: Schedule, epilogue: Epilogue, warp_tile: Block, **frame: Any):
        """Each warp holds whole `warp_tile`s (rows, columns) of y. `frame` is for `Epilogue.declare`."""
        self.b, self.schedule, self.warp_tile = b, schedule, warp_tile
        share = Share(*warp_tile, lanes_per_row=4, lanes_per_column=8)
        self.epilogue = epilogue.declare(b, width=2, quick=True, share=share, **frame)
        self._staging: Staging | None = None
        self._begun: tuple[WarpOutput, Patch] | None = None

    def stage_in(self, memory: Pointer, nbytes: int) -> None:
        """Let the CTA's warps stage results in `memory`, aligned to 1024 bytes, if that is enough."""
        warps = self.b.threads // 32
        room = min(nbytes // warps, STAGING_BYTES)
        if plan := plan_staging(self.epilogue, self.warp_tile, 1, room, fetches=False):
            self._staging = Staging(self.epilogue, self.schedule, plan, memory, warps, by_tma=False)

    def stage_by_tma(self, warps: int, max_bytes: int) -> None:
        """Declare shared memory for inputs and results. Each `write` then needs a `begin`."""
        b, schedule, (rows, columns) = self.b, self.schedule, self.warp_tile
        # TMA stops at the array's last row, not at a group's; and any CTA may come to write a split tile.
        by_tma = not schedule.rows.layout.has_unused_tiles
        fetches = by_tma and not schedule.config.splits
        count = 32 * schedule.config.accumulators // (rows * columns)
        if plan := plan_staging(self.epilogue, self.warp_tile, count, max_bytes // warps, fetches):
            memory = b.shared("staging", u8, (warps * plan.warp_bytes,), 1024)
            self._staging = Staging(self.epilogue, schedule, plan, memory, warps, by_tma)

    def begin(self, work: Work, warp: Value, row: Value, column: Value, blocks: Sequence[Block]) -> None:
        """Before the main loop, start loading the inputs for the blocks that `write` will be given."""
        own, patch = self._begun = self._locate(work, warp, row, column, blocks)
        for staged in self._staging.inputs if self._staging else ():
            staged.start(own)
        patch.fetch_vectors(blocks, _HELD_REGISTERS - 2 * len(blocks))

    def write(self, work: Work, warp: Value, row: Value, column: Value, acc: RegisterTile) -> None:
        """Write accumulators whose corner is at `row` and `column` of y. The whole warp takes part."""
        self.b.comment("Epilogue")
        own, patch = self._begun or self._locate(work, warp, row, column, acc.blocks)
        self._begun = None
        if self.epilogue.frame.dtype == s32:
            self._write_integers(patch, acc)
            return
        for index, blocks in enumerate(self._by_subtile(acc.blocks).values()):
            self._write_subtile(own, patch, index, {block: acc.blocks[block] for block in blocks})
        patch.reduce()

    def finish(self) -> None:
        """Wait for the TMA stores. Each warp that wrote calls this before it exits."""
        if self._staging and self._staging.by_tma:
            tma.wait_for_stores(self.b)

    def _locate(
        self, work: Work, warp: Value, row: Value, column: Value, blocks: Iterable[Block]
    ) -> tuple[WarpOutput, Patch]:
        lane = self.b.lane
        patch = self.epilogue.patch(row + lane // 4, column + lane % 4 * 2, **self.schedule.bounds(work))
        return WarpOutput(work, warp, row, column, list(self._by_subtile(blocks))), patch

    def _by_subtile(self, blocks: Iterable[Block]) -> dict[Block, list[Block]]:
        """The blocks, by the corner of the subtile that they are in."""
        staging = self._staging
        rows, columns = (staging.plan.rows, staging.plan.columns) if staging else _UNSTAGED_SUBTILE
        subtiles: dict[Block, list[Block]] = {}
        for row, column in sorted(blocks):
            subtiles.setdefault((row - row % rows, column - column % columns), []).append((row, column))
        return subtiles

    def _write_subtile(
        self, own: WarpOutput, patch: Patch, index: int, blocks: Mapping[Block, Sequence[Value]]
    ) -> None:
        staging, (top, left) = self._staging, own.subtiles[index]
        inputs, outputs = (staging.inputs, staging.plan.outputs) if staging else ([], ())
        given = [staged.name for staged in inputs]
        runs = {(row - top, column - left): patch.run(row, column, given) for row, column in blocks}
        taken = {staged.name: staged.take(own, index, list(runs)) for staged in inputs}
        results = {}
        for (block, run), pair in zip(runs.items(), blocks.values(), strict=True):
            acc = [value.to(f32) for value in pair]
            results[block] = run.compute(acc, {name: taken[name][block].floats() for name in given})
            run.store({name: values for name, values in results[block].items() if name not in outputs})
        if staging:
            staging.send(own, index, results)

    def _write_integers(self, patch: Patch, acc: RegisterTile) -> None:
        """Store an s32 result directly, since the epilogue's f32 would round it."""
        (name,) = self.epilogue.outputs
        for (row, column), pair in acc.blocks.items():
            for i in range(0, 2, patch.vector_size):
                pointer, inside = patch.pointer(name, row, column + i), patch.inside(row, column + i)
                store_words(pointer, pair[i : i + patch.vector_size], inside)
