"""A pytest plugin for racecheck, under which every lane of a matmul's consumer warp frees its stage.

The shipped kernels let one lane do that for its warp. racecheck does not credit the other lanes, and so would
report each refill of the ring.
"""

import pytest

from ptxgen.blocks import row_stream
from ptxgen.blocks.pipeline import Ring, arrive_remote
from ptxgen.registry.matmul.mainloops.wgmma import producer, product


class _RingOfLanes:
    @staticmethod
    def declare(b, name, stages, *, consumers, producers=1):
        return Ring.declare(b, name, stages, consumers=32 * consumers, producers=producers)


def _release_streamed(stream):
    stream.slot.empty.arrive()
    stream.slot.advance()


def _release_tiled(tile, ring, stage, where=None):
    if tile.config.cluster == 1:
        ring.empty[stage].arrive(where)
        return
    for rank in range(tile.config.cluster):
        arrive_remote(ring.empty[stage], rank, where)


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(row_stream, "Ring", _RingOfLanes)
    patch.setattr(producer, "Ring", _RingOfLanes)
    patch.setattr(row_stream._MBarrierStream, "release_stage", _release_streamed)
    patch.setattr(product.TileProduct, "release", _release_tiled)
