"""The special registers, such as %tid.x. Each is computed for all threads of a batch at once."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.machine import Machine
from ptxgen.sim.threads import WARP, unravel

_AXES: dict[str, Callable[[Machine], Any]] = {
    "%tid": lambda m: m.batch.thread_index(),
    "%ntid": lambda m: m.batch.launch.block,
    "%ctaid": lambda m: m.batch.cta_index(),
    "%nctaid": lambda m: m.batch.launch.grid,
    "%clusterid": lambda m: unravel(m.batch.cluster, m.batch.cluster_grid),
    "%nclusterid": lambda m: m.batch.cluster_grid,
    "%cluster_ctaid": lambda m: unravel(m.batch.rank, m.batch.cluster_shape),
    "%cluster_nctaid": lambda m: m.batch.cluster_shape,
}


def _axis(axes: Callable[[Machine], Any], axis: int) -> Callable[[Machine], Any]:
    return lambda m: axes(m)[axis]


def _lane_bit(m: Machine) -> Array:
    return 1 << m.batch.thread % WARP


FIXED: dict[str, Callable[[Machine], Any]] = {
    **{f"{name}.{x}": _axis(axes, axis) for name, axes in _AXES.items() for axis, x in enumerate("xyz")},
    "WARP_SZ": lambda m: WARP,
    "%laneid": lambda m: m.batch.thread % WARP,
    "%warpid": lambda m: m.batch.thread // WARP,
    "%nwarpid": lambda m: 64,
    "%smid": lambda m: (m.batch.cluster * m.batch.cluster_size + m.batch.rank) % m.environment.sm_count,
    "%nsmid": lambda m: m.environment.sm_count,
    "%cluster_ctarank": lambda m: m.batch.rank,
    "%cluster_nctarank": lambda m: m.batch.cluster_size,
    "%is_explicit_cluster": lambda m: m.batch.launch.cluster is not None,
    "%lanemask_eq": _lane_bit,
    "%lanemask_lt": lambda m: _lane_bit(m) - 1,
    "%lanemask_le": lambda m: 2 * _lane_bit(m) - 1,
    "%lanemask_gt": lambda m: -2 * _lane_bit(m) % 2**32,
    "%lanemask_ge": lambda m: -_lane_bit(m) % 2**32,
    "%dynamic_smem_size": lambda m: m.batch.launch.shared_bytes,
    "%total_smem_size": lambda m: m.batch.launch.shared_bytes + m.layout.static_bytes,
    **dict.fromkeys((f"%envreg{number}" for number in range(32)), lambda m: 0),
    # Cooperative groups find the barrier of `grid.sync()` through these two.
    "%envreg1": lambda m: m.environment.grid_barrier >> 32,
    "%envreg2": lambda m: m.environment.grid_barrier % 2**32,
}

UNMODELLED = re.compile(
    r"%(gridid|pm[0-7](_64)?|clock_hi|globaltimer_hi|aggr_smem_size|current_graph_exec"
    r"|reserved_smem_offset_\w+|n?(tid|ctaid|clusterid)(\.w)?|cluster_n?ctaid(\.w)?)"
)
"""Matches PTX's other special registers, which are reported as unsupported and not as undeclared."""

TIMERS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
"""These registers advance by `TIMER_STEP` whenever one is read, so that a loop that spins on a timer ends."""
TIMER_STEP = 100


class SpecialRegisters:
    def __init__(self, m: Machine) -> None:
        self._m = m
        self._values: dict[str, Array] = {}
        self._time = 0

    def read(self, name: str) -> Array:
        if name in TIMERS:
            self._time += TIMER_STEP
            return np.full(self._m.batch.size, self._time)
        if name not in self._values:
            self._values[name] = np.broadcast_to(FIXED[name](self._m), self._m.batch.size)
        return self._values[name]
