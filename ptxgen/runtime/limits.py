"""Launches and tensor maps that the driver would refuse, refused first with the reason."""

import math

from ptxgen.device import Launch
from ptxgen.errors import UsageError
from ptxgen.runtime.manifest import Tiling
from ptxgen.targets import MAX_BLOCK, MAX_BLOCK_THREADS, MAX_CLUSTER_CTAS, MAX_GRID


def check_launch(entry: str, launch: Launch) -> None:
    def within(extents: tuple[int, ...], limits: tuple[int, ...]) -> bool:
        return all(0 < extent <= limit for extent, limit in zip(extents, limits, strict=True))

    if not within(launch.block, MAX_BLOCK) or math.prod(launch.block) > MAX_BLOCK_THREADS:
        raise UsageError(
            f"{entry} has the block {launch.block}; a block holds 1 to 1024 threads, 64 along z."
        )
    if launch.cluster and (min(launch.cluster) < 1 or math.prod(launch.cluster) > MAX_CLUSTER_CTAS):
        raise UsageError(f"{entry} has the cluster {launch.cluster}; a cluster holds 1 to 16 CTAs.")
    if not within(launch.grid, MAX_GRID):
        raise UsageError(f"{entry} would have the grid {launch.grid}; a grid ends at {MAX_GRID}.")
    if launch.cluster and any(ctas % each for ctas, each in zip(launch.grid, launch.cluster, strict=True)):
        raise UsageError(
            f"the grid {launch.grid} of {entry} is not a whole number of clusters {launch.cluster}."
        )


def check_tensor_map(tiling: Tiling, dims: tuple[int, ...], strides: tuple[int, ...]) -> None:
    row = tiling.box[0] * tiling.dtype.bytes
    rules = {
        "1 to 5 axes, each of at most 2**32 elements": len(dims) <= 5 and all(0 < d <= 2**32 for d in dims),
        f"strides that are multiples of 16 bytes, not {strides}": all(
            s >= 0 and s % 16 == 0 for s in strides
        ),
        f"a box of 1 to 256 along each axis, not {tiling.box}": all(0 < e <= 256 for e in tiling.box),
        f"box rows that are a multiple of 16 bytes, not {row}": row % 16 == 0,
        f"box rows no longer than its swizzle, not {row} bytes": row <= (tiling.swizzle or row),
    }
    for rule, holds in rules.items():
        if not holds:
            raise UsageError(f"the tensor map of {tiling.buffer} needs {rule}.")
