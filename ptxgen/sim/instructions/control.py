"""Branches, exits, fences, PDL, and instructions that only tune the hardware, such as prefetches."""

import math

import numpy as np

from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.instructions import convergence
from ptxgen.sim.machine import Machine
from ptxgen.sim.syntax import Identifier
from ptxgen.sim.threads import WARP, Threads

SCOPES = ("cta", "cluster", "gpu", "sys")
_REGISTER_FILE = 1 << 16


def _name(d: StepDecoder, count: int) -> str:
    label = d.operands(count)[-1]
    return label.text if isinstance(label, Identifier) else d.malformed("a branch takes a label.")


def _branch(d: StepDecoder) -> None:
    d.flag("uni")
    d.emit(targets=(d.label(_name(d, 1)),))


def _indexed_branch(d: StepDecoder) -> None:
    d.flag("uni")
    name = _name(d, 2)
    tables = [scope.branch_tables[name] for scope in d.scope.chain() if name in scope.branch_tables]
    labels = tables[0] if tables else d.malformed(f"there is no .branchtargets {name}.")
    choice = d.numbers(d.operands(2)[0])

    def check(m: Machine, t: Threads) -> None:
        m.require(choice(m, t) < len(labels), t.ids, "out-of-bounds", f"{name} has {len(labels)} targets.")

    d.emit(check, targets=tuple(map(d.label, labels)), choice=choice)


def exit_thread(d: StepDecoder) -> None:
    d.flag("uni")
    d.operands(0)

    def run(m: Machine, t: Threads) -> None:
        m.live -= t
        m.changes += 1
        for check in m.exit_checks:
            check(t)

    d.emit(run, exits=True)


def _trap(d: StepDecoder) -> None:
    def run(m: Machine, t: Threads) -> None:
        raise m.finding("trap", "the kernel stopped itself.", t.ids[0])

    d.emit(run, exits=True)


def _fence(d: StepDecoder) -> None:
    """Memory is sequentially consistent here, so there is nothing to do."""
    d.operands(0)
    d.ignore((*SCOPES, "gl", "sc", "acq_rel", "acquire", "release", "mbarrier_init"))
    d.ignore(("sync_restrict::shared::cta", "sync_restrict::shared::cluster"))
    d.emit()


def _proxy_fence(d: StepDecoder) -> None:
    d.operands(0)
    shared = d.take(("global", "shared::cta", "shared::cluster")) != "global"
    d.emit((lambda m, t: m.ordering.fence_proxy(t)) if shared else None)


def _tensor_map_fence(d: StepDecoder) -> None:
    d.operands(0, 2)
    d.ignore((*SCOPES, "acquire", "release"))
    d.emit()


def _wait_for_grid(d: StepDecoder) -> None:
    d.operands(0)
    d.emit(lambda m, t: m.ordering.advance(t, m.ordering.earlier_grids, 1))


def _launch_dependents(d: StepDecoder) -> None:
    d.operands(0)

    def release(m: Machine, t: Threads) -> None:
        m.environment.chain.released = True
        m.ordering.release_next_grid(t)

    d.emit(release)


def _nanosleep(d: StepDecoder) -> None:
    d.source(d.operands(1)[0], d.need(("u32",)))

    def run(m: Machine, t: Threads) -> None:
        m.polling |= t.bits

    d.emit(run)


class _RegisterPool:
    """The register pool of `setmaxnreg`. A CTA starts with the maximum that its entry's attributes allow."""

    def __init__(self, m: Machine) -> None:
        self.m = m
        attributes, batch = m.resources.attributes, m.batch
        threads = math.prod(attributes.get("maxntid") or (batch.cta_warps * WARP,))
        fitting = _REGISTER_FILE // (threads * math.prod(attributes.get("minnctapersm", ()))) // 8 * 8
        self.held = np.full(batch.warps, min(fitting, 256, *attributes.get("maxnreg", ())))
        self.spare = np.zeros(batch.ctas, np.int64)
        self.wanted = np.zeros(batch.warps, np.int64)
        """The count for which each warp waits, or 0."""
        self.granted = np.zeros(batch.warps, np.bool_)

    def reallocate(self, t: Threads, count: int) -> Threads:
        """Give `count` registers to each warpgroup for which there are enough, and return their threads.

        Its warps may ask at different instructions, as they do in Triton's warp-specialised kernels.
        """
        batch, t = self.m.batch, convergence.all_lanes(self.m, t)
        self.wanted[t.warps] = count * ~self.granted[t.warps]
        for warps in np.arange(batch.cta_warps // 4 * 4 * batch.ctas).reshape(-1, 4, batch.ctas):
            for cta in np.flatnonzero((self.wanted[warps] == count).all(axis=0)):
                group = warps[:, cta]
                if (more := count - self.held[group[0]]) <= self.spare[cta]:
                    self.spare[cta] -= more
                    self.held[group], self.wanted[group], self.granted[group] = count, 0, True
                    self.m.changes += 1
        passing = t.where(self.granted.take(t.warp))
        self.granted[passing.warps] = False
        return passing


def _setmaxnreg(d: StepDecoder) -> None:
    d.need(("inc", "dec"))
    d.ignore(("sync", "aligned", "u32"))
    count = d.integer(d.operands(1)[0])
    if count not in range(24, 257, 8):
        d.malformed("the register count must be a multiple of 8 from 24 to 256.")
    d.emit(gate=lambda m, t: m.unit(_RegisterPool).reallocate(t, count))


def _createpolicy(d: StepDecoder) -> None:
    priorities = (f"L2::evict_{priority}" for priority in ("first", "last", "normal", "unchanged"))
    d.ignore((*priorities, "fractional", "range", "global", "cvt", "L2"))
    write = d.result(d.operands(1, 4)[0], d.need(("b64",)))
    d.emit(lambda m, t: write(m, t, np.zeros(1, np.uint64)))


def _prefetch(d: StepDecoder) -> None:
    """A prefetch never faults and changes no result, so only its operand is checked."""
    d.ignore(
        ("global", "local", "const", "param", "tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal")
    )
    d.address(d.operands(1)[0], "local")
    d.emit()


DECODERS = {
    "bra": _branch,
    "brx.idx": _indexed_branch,
    "exit": exit_thread,
    "trap": _trap,
    "fence": _fence,
    "membar": _fence,
    "fence.proxy.async": _proxy_fence,
    "fence.proxy.tensormap::generic": _tensor_map_fence,
    "griddepcontrol.wait": _wait_for_grid,
    "griddepcontrol.launch_dependents": _launch_dependents,
    "nanosleep": _nanosleep,
    "setmaxnreg": _setmaxnreg,
    "createpolicy": _createpolicy,
    "prefetch": _prefetch,
    "prefetchu": _prefetch,
}
