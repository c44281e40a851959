"""Deleting any barrier or wait from one of our own kernels is caught."""

import re

import pytest

import ptxgen
from ptxgen.runtime import Program
from ptxgen.sim import Finding, Simulator

SYNCHRONIZES = re.compile(r"\b(bar|barrier|mbarrier\.(arrive|t\w+_wait)|fence\.proxy)\b|\.wait")


def without(line):
    """What replaces a deleted line: a true predicate for a wait on an mbarrier, and otherwise nothing."""
    wait = re.search(r"mbarrier\.t\w+_wait\S* (\S+),", line)
    return f"setp.eq.u32 {wait[1]}, 0, 0;" if wait else ""


def findings(kernel):
    """Each of the kernel's barriers and waits in order, with the kind of finding that its loss raises."""
    lines, inputs = kernel.ptx.split("\n"), kernel.sample_inputs()
    assert kernel.verify(Simulator(1), **inputs)
    for at, line in enumerate(lines):
        if SYNCHRONIZES.search(line.partition("//")[0]):
            damaged = "\n".join([*lines[:at], without(line), *lines[at + 1 :]])
            try:
                Program(damaged, kernel.manifest)(**inputs, device=Simulator(1))
                yield line.strip(), None
            except Finding as finding:
                yield line.strip(), finding.kind


# No access depends on these, so their loss is no fault.
SPARE = {
    # The producers' last waits at the "empty" barriers come after all their copies.
    "sm_75": r"bar\.sync ([3579]|1[135]), ",
    # This is the producers' last instruction.
    "sm_80": r"cp\.async\.wait_all",
}
FAULTS = {"race", "async", "uninitialized", "barrier", "deadlock", "grid-dependency", "proxy-fence"}


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90a"])
def test_the_gemv(target):
    found = list(findings(ptxgen.build("Q4KGemv", k=2048, n=256, target=target)))
    if target == "sm_75":  # A CTA-wide barrier follows the consumers' first and last, and covers them.
        first, *_, last = (at for at, (line, _) in enumerate(found) if line.startswith("bar.sync 1,"))
        del found[last], found[first]
    if target == "sm_90a":  # The producers' first wait only limits the copies in flight.
        found.remove(next(each for each in found if "try_wait" in each[0]))
    needed = [(line, kind) for line, kind in found if not re.match(SPARE.get(target, "$"), line)]
    assert len(needed) >= 6
    assert [(line, kind) for line, kind in needed if kind not in FAULTS] == []


def test_two_reductions_in_a_row():
    kinds = [kind for _, kind in findings(ptxgen.build("LayerNorm", target="sm_90a"))]
    assert len(kinds) >= 2 and FAULTS.issuperset(kinds)
