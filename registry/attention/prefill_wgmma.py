"""FlashAttention on Hopper: persistent, warp-specialised CTAs, as in FlashAttention-3.

Two producer warps issue the TMA loads, and each consumer warpgroup runs `wgmma` on 64 queries. The softmax
overlaps the MMAs in two ways. Within a warpgroup, one tile's q @ k.T is issued together with the p @ v of the
tile before, and the softmax runs while the latter still does. Between warpgroups, a ping-pong on named
barriers orders the issues, so that one's softmax runs during another's MMAs.
"""

from ptxgen.blocks import wgmma
from ptxgen.blocks.pipeline import publish_barriers
from ptxgen.ptx import Builder
from ptxgen.registry.attention.parameters import Prefill
from ptxgen.registry.attention.prefill_tiles import PrefillTiles
from ptxgen.registry.attention.wgmma_consumer import Consumer
from ptxgen.registry.attention.wgmma_rings import REGISTERS, WIDE_REGISTERS, PrefillRings
from ptxgen.registry.attention.wgmma_wide import WideConsumer


def suits(b: Builder, p: Prefill) -> bool:
    """TMA cannot convert, so the arrays must already have the type of the MMA's operands."""
    return b.supports("wgmma") and p.dtype == p.kv_dtype == p.operand_dtype and p.page_size % 8 == 0


def emit(b: Builder, p: Prefill, schedule: type[PrefillTiles]) -> None:
    kernel = PrefillRings(b, p, schedule)
    tiles = kernel.tiles
    for tensor_map in (kernel.q_map, kernel.k_map, kernel.v_map):
        tensor_map.prefetch(where=b.thread.x == 0)
    kernel.clear_what_is_not_loaded()
    publish_barriers(b)
    b.release_next_kernel()
    b.wait_for_previous_kernel()
    tiles.plan()
    group = wgmma.warpgroup_index(b)
    producer_registers, consumer_registers = (
        WIDE_REGISTERS if kernel.shares_rows else REGISTERS[kernel.consumers]
    )
    with b.when(group == 0, "consumers"):
        b.comment("The producers.")
        wgmma.set_registers(b, producer_registers, more=False)
        with b.when(b.thread.x < 32):
            kernel.produce_keys()
        with b.when(b.thread.x // 32 == 1):
            kernel.produce_values()
    with b.otherwise():
        b.comment("The consumers.")
        wgmma.set_registers(b, consumer_registers, more=True)
        (WideConsumer if kernel.shares_rows else Consumer)(kernel, group - 1).emit()
    tiles.launch_last()
