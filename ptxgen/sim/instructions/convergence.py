"""Gates for instructions that several lanes or warps must run together."""

import numpy as np

from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.machine import Machine
from ptxgen.sim.steps import Action, Gate, Reader
from ptxgen.sim.threads import WARP, Threads

WARPGROUP = 4 * WARP


def live_lanes(m: Machine, t: Threads) -> Threads:
    """Waits for all lanes of the warp that have not exited."""
    return t if t.whole_warps else t.where((m.live.lanes == t.lanes).take(t.warp))


def all_lanes(m: Machine, t: Threads) -> Threads:
    return t if t.whole_warps else t.where((t.lanes == 2**WARP - 1).take(t.warp))


def emit_aligned(d: StepDecoder, run: Action, operands: int = 0) -> None:
    """Decode a `.sync.aligned` instruction, which runs once all lanes of the warp have reached it."""
    d.ignore(("sync", "aligned"))
    d.operands(operands)
    d.emit(run, gate=all_lanes)


def all_warps_of_group(m: Machine, t: Threads) -> Threads:
    group = m.batch.thread[t.index] // WARPGROUP * m.batch.ctas + m.batch.cta[t.index]
    return t.where(np.bincount(group).take(group) == WARPGROUP)


def members(mask: Reader) -> Gate:
    """Waits for the lanes that a member mask names, unless they have exited."""

    def gate(m: Machine, t: Threads) -> Threads:
        named = mask(m, t)
        if t.whole_warps and len(named) == 1 and named[0] == 2**WARP - 1:
            return t
        problem = "this thread's lane is not in the member mask that it gives."
        m.require(named >> t.ids % WARP & 1, t.ids, "barrier", problem)
        return t.where(named & (m.live.lanes & ~t.lanes).take(t.warp) == 0)

    return gate
