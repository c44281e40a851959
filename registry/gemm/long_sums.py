"""Keeping a long k accurate.

Tensor cores cut the low bits off as they add, so their error grows with k rather than with its root. Where
that would show, they sum runs of k, and CUDA cores add the runs up.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ptxgen.dtypes import f32
from ptxgen.ptx import Value, minimum
from ptxgen.registry.gemm.scheduler import Schedule, Work

LONGEST_RUN = 4096


def sum_in_runs(
    schedule: Schedule, work: Work, multiply: Callable[[Work], Sequence[Value]]
) -> Sequence[Value]:
    """`multiply` gives a thread's sums over some of the work's steps."""
    b, c = schedule.b, schedule.config
    totals, steps = [b.var(f32, 0.0) for _ in range(c.sums_per_thread)], LONGEST_RUN // c.tile_k
    for first in b.range(work.first_step, work.end_step, steps, name="runs"):
        run = replace(work, first_step=first, end_step=minimum(first + steps, work.end_step))
        for total, value in zip(totals, multiply(run), strict=True):
            total += value
    return totals
