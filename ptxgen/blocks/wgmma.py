"""Hopper's asynchronous matrix instruction, which a warpgroup issues on tiles in shared memory (sm_90a).

The order is `fence`, some `multiply`s, `commit`, `wait`. Between a multiply and its wait, nothing else may
touch its registers: ptxas would serialise every `wgmma` of the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ptxgen.blocks.mma import WARPGROUP, Atom
from ptxgen.blocks.tiles import SharedTile
from ptxgen.dtypes import u64
from ptxgen.ptx import Builder, Value, pack, shuffle
from ptxgen.ptx.origin import mistake

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class Descriptor:
    """An operand in shared memory."""

    tile: SharedTile
    transposed: bool
    """Whether the tile's rows run along k, as in [k, n]. Only 16-bit types can."""
    low_word: Value

    @staticmethod
    def of(tile: SharedTile, *, transposed: bool = False) -> Descriptor:
        if tile.panel_bytes not in _SWIZZLE_CODES or (transposed and tile.dtype.bits != 16):
            raise mistake("`wgmma` needs rows of whole 32 bytes, and transposes only 16-bit types.")
        between_panels = tile.panel_stride >> 4 if transposed else 1
        return Descriptor(tile, transposed, (tile.start.address & 0x3FFFF) >> 4 | between_panels << 16)

    def stage(self, index: Value | int, stage_bytes: int | None = None) -> Descriptor:
        """The same operand in a later stage. `stage_bytes` is needed if the tile is a part of a stage."""
        step = (stage_bytes or self.tile.nbytes) >> 4
        return Descriptor(self.tile, self.transposed, self.low_word + index * step)

    def at(self, outer: int = 0, k: int = 0) -> Descriptor:
        """The part that starts at row `outer` of a, or column `outer` of b, and at `k`."""
        tile = self.tile
        row, column = (k, outer) if self.transposed else (outer, k)
        panel, byte = divmod(column * tile.dtype.bytes, tile.panel_bytes)
        offset = row * tile.panel_bytes + panel * tile.panel_stride + byte
        return Descriptor(tile, self.transposed, self.low_word + (offset >> 4))

    def register(self, more: int = 0) -> Value:
        """The descriptor as a u64. `tcgen05` takes the same, with the bits `more` set in its high word."""
        eight_rows = 8 * self.tile.panel_bytes
        high_word = eight_rows >> 4 | _SWIZZLE_CODES[self.tile.panel_bytes] << 30 | more >> 32
        return pack([self.low_word, self.low_word.code.value(high_word)], u64)


def multiply(
    atom: Atom,
    acc: Sequence[Value],
    a: Descriptor | Sequence[Value],
    b: Descriptor,
    *,
    accumulate: Value | bool = True,
) -> None:
    """Start acc = a · b, plus the old acc if `accumulate`. Without it, `acc` may be `b.fresh` registers."""
    if len(acc) != atom.sum_registers or (not isinstance(a, Descriptor) and len(a) != atom.a_registers):
        raise mistake(
            f"{atom.shape} takes {atom.sum_registers} registers of acc and {atom.a_registers} of a."
        )
    signs = [1, 1] if atom.sums.is_float else []
    flips = [int(x.transposed) for x in (a, b) if isinstance(x, Descriptor)] if atom.bits == 16 else []
    left = a.register() if isinstance(a, Descriptor) else list(a)
    keep = accumulate if isinstance(accumulate, Value) else int(accumulate)
    acc[0].code.asm(atom.opcode, list(acc), left, b.register(), keep, *signs, *flips)


def fence(b: Builder) -> None:
    """Order this warpgroup's earlier use of the registers before the multiplies that follow."""
    b.asm("wgmma.fence.sync.aligned")


def commit(b: Builder) -> None:
    """Close a group of multiplies."""
    b.asm("wgmma.commit_group.sync.aligned")


def wait(b: Builder, pending: int = 0) -> None:
    """Wait until at most `pending` groups are unfinished."""
    b.asm("wgmma.wait_group.sync.aligned", pending)


def warpgroup_index(b: Builder) -> Value:
    """This thread's warpgroup. The shuffle lets ptxas keep it, and its descriptors, in uniform registers."""
    return shuffle(b.thread.x // WARPGROUP, 0)


def set_registers(b: Builder, count: int, *, more: bool) -> None:
    """Give up registers, or take `more` that another warpgroup gave up. Needs `resident_blocks` at launch."""
    b.asm(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32", count)
