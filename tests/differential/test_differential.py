"""The simulator against the record of the GPU's answers and, where there is one, against the GPU itself."""

import pytest

from ptxgen.checking.ptxas import assemble
from ptxgen.runtime import resolve_device
from tests.differential.case import SUITES, cases, recorded

pytestmark = pytest.mark.parametrize(
    ("suite", "case"),
    [pytest.param(suite, case, id=f"{suite}: {case.name}") for suite in SUITES for case in cases(suite)],
)


def test_the_simulator_gives_the_recorded_answers(suite, case):
    cure = f"If the case is new or has changed, run `python -m tests.differential.record {suite}` on a GPU."
    assert case.name in recorded(suite), cure
    differences = case.disagreements(case.run("sim"), recorded(suite)[case.name])
    assert not differences, "\n".join([*differences, cure])


@pytest.mark.gpu
def test_the_simulator_agrees_with_this_gpu(suite, case):
    if resolve_device("cuda").capability != (9, 0):
        pytest.skip("the cases are written for sm_90")
    differences = case.disagreements(case.run("sim"), case.summarise(case.run("cuda")))
    assert not differences, "\n".join(differences)


@pytest.mark.ptxas
def test_the_program_assembles(suite, case):
    assert assemble(case.ptx, "sm_90a").entries
