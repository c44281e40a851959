"""Copying shared tiles to and from global memory with TMA, the tensor memory accelerator (sm_90 on).

One thread starts a copy. What lies outside the array reads as zero and is not written.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ptxgen.blocks.mbarrier import MBarrier
from ptxgen.blocks.tiles import SharedTile
from ptxgen.dtypes import pred, u8, u16, u32
from ptxgen.ptx import Builder, Index, Pointer, Value

_SWIZZLES: dict[int, Literal[0, 32, 64, 128]] = {16: 0, 32: 32, 64: 64, 128: 128}


@dataclass(frozen=True)
class TmaDescriptor:
    """A buffer's last two axes are a tile's rows and columns. Coordinates are in the buffer's own order."""

    b: Builder
    address: Value
    box_rows: int

    @staticmethod
    def declare(b: Builder, name: str, buffer: Pointer, tile: SharedTile, box_rows: int = 0) -> TmaDescriptor:
        """A map for tiles with the panels of `tile`, and a multiple of `box_rows` rows (default: its own)."""
        box_rows = box_rows or tile.rows
        strides = [stride * buffer.dtype.bytes for stride in buffer.strides[-2::-1]]
        box = [tile.panel_columns, box_rows, *[1] * (len(buffer.shape) - 2)]
        address = b.tensor_map(name, buffer, buffer.shape[::-1], strides, box, _SWIZZLES[tile.panel_bytes])
        return TmaDescriptor(b, address, box_rows)

    def prefetch(self, where: Value | None = None) -> None:
        """Fetch the map itself, so that the first copy need not wait for it."""
        self.b.asm("prefetch.tensormap", (self.address,), where=where)

    def load(
        self,
        tile: SharedTile,
        corner: Sequence[Index],
        full: MBarrier,
        *,
        multicast: Value | int | None = None,
        where: Value | None = None,
        paired: bool = False,
    ) -> None:
        """Fill `tile` and count its bytes on `full`, in each CTA whose rank's bit is set in `multicast`.

        If the cluster is one pair for `tcgen05`, `paired` counts them on the `full` of its even CTA.
        """
        b = self.b
        opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        extras = []
        if multicast is not None:
            opcode += ".multicast::cluster"
            extras.append(multicast.to(u16) if isinstance(multicast, Value) else b.value(multicast, u16))
        signal: Pointer | tuple[Value] = full.pointer
        if paired:
            opcode += ".cta_group::2"
            signal = (b.asm("mapa.shared::cluster.u32", full.pointer.address, 0, returns=u32),)
        for box, coordinates in self._boxes(tile, corner):
            b.asm(opcode, box, (self.address, coordinates), signal, *extras, where=where)

    def prefetch_to_l2(self, tile: SharedTile, corner: Sequence[Index]) -> None:
        """Fetch into L2 what a later `load` will copy."""
        opcode = f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global"
        for _, coordinates in self._boxes(tile, corner):
            self.b.asm(opcode, (self.address, coordinates))

    def store(self, tile: SharedTile, corner: Sequence[Index], where: Value | None = None) -> None:
        """The threads that wrote `tile` must first `publish_writes` and pass a barrier with this one.

        `commit_stores` follows.
        """
        opcode = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
        for box, coordinates in self._boxes(tile, corner):
            self.b.asm(opcode, (self.address, coordinates), box, where=where)

    def _boxes(self, tile: SharedTile, corner: Sequence[Index]) -> Iterator[tuple[Pointer, list[Value]]]:
        *outer, row, column = (self.b.value(index) for index in corner)
        for panel in range(tile.columns // tile.panel_columns):
            for first in range(0, tile.rows, self.box_rows):
                box = tile.panels(panel, tile.panel_columns).row_slice(first, self.box_rows)
                yield box.start, [column + panel * tile.panel_columns, row + first, *outer[::-1]]


def elect(b: Builder) -> Value:
    """True in one lane of the whole warp, always the same. It compiles to less code than `lane == 0`."""
    b.require("elect.sync")
    chosen = b.fresh(pred)
    b.write(f"elect.sync _|{chosen.name}, 0xFFFFFFFF;")
    return chosen


def prefetch_bytes(buffer: Pointer, offset: Value, nbytes: Index) -> None:
    """Prefetch bytes from a u64 `offset` into L2. It works in units of 16, so the last few may be left out.

    L2 is where the GPU's writes meet, so this is safe even while an earlier kernel is writing them.
    """
    code = offset.code
    source = buffer.cast(u8) + (offset & -16 % 2**64).multiple_of(16)
    code.asm("cp.async.bulk.prefetch.L2.global", source, code.value(nbytes) & -16)


def publish_writes(b: Builder) -> None:
    """Make this thread's writes to shared memory visible to TMA and `wgmma`. A barrier must follow."""
    b.asm("fence.proxy.async.shared::cta")


def finish_reads(b: Builder) -> None:
    """Order this thread's reads of shared memory before a later bulk copy over the same bytes.

    The copy writes through the async proxy, which an mbarrier alone does not order with `ld.shared` or
    `ldmatrix`. Call this before the stage is released. `wgmma` reads through that proxy, so it needs none.
    """
    b.asm("fence.proxy.async.shared::cta")


def commit_stores(b: Builder) -> None:
    """Close a group of this thread's stores."""
    b.asm("cp.async.bulk.commit_group")


def wait_for_stores(b: Builder, pending: int = 0) -> None:
    """Wait until at most `pending` groups still read their tiles. A CTA must do so before it exits."""
    b.asm("cp.async.bulk.wait_group.read", pending)
