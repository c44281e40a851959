"""Every variant assembles for every target, with all its values in registers."""

import zlib

import pytest

import ptxgen
from ptxgen.cli.kernels import for_targets
from tests.cases import CASES, SWEPT_TARGETS, built

OTHER_TARGETS = [name for name in SWEPT_TARGETS if name != "sm_90a"]


def sweep(case):
    """By default, sm_90a and one other target, which the cases rotate through."""
    usual = ("sm_90a", OTHER_TARGETS[zlib.crc32(case.encode()) % len(OTHER_TARGETS)])
    return [
        pytest.param(case, name, marks=() if name in usual else pytest.mark.slow) for name in SWEPT_TARGETS
    ]


def check(kernel):
    assembly = ptxgen.assemble(kernel.ptx, kernel.target)
    assert set(assembly.entries) == {launch["entry"] for launch in kernel.manifest["launches"]}
    assert not any(used.spill_bytes or used.stack_bytes for used in assembly.entries.values()), (
        assembly.entries
    )
    assert not assembly.warnings


@pytest.mark.parametrize(("case", "target"), [pair for case in CASES for pair in sweep(case)])
def test_a_small_case_assembles_without_spills(case, target):
    check(built(case, target))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    for_targets(ptxgen.read_spec("llama3-8b"), SWEPT_TARGETS, "cuda"),
    ids=lambda c: f"{c.id}-{c.target}",
)
def test_a_full_sized_case_assembles_without_spills(case):
    try:
        kernel = case.build()
    except ptxgen.UnsupportedError as error:
        pytest.skip(str(error))
    check(kernel)
