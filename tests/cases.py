"""The cases of the registry-wide tests. A variant joins them by being registered."""

import functools

import pytest

import ptxgen
from ptxgen.cli.cases import small_cases

CASES = {case.id: case for case in small_cases()}
SWEPT_TARGETS = [name for name, target in ptxgen.TARGETS.items() if not target.opt_in]
"""The others write the text of a portable target unless asked for more, as a test of the variants shows."""
USUAL_TARGETS = ("sm_80", "sm_90a")

every_case = pytest.mark.parametrize("case", CASES)


def every_target(usual=USUAL_TARGETS):
    """Parametrise over the targets; the unusual ones are slow."""
    marked = [pytest.param(name, marks=() if name in usual else pytest.mark.slow) for name in SWEPT_TARGETS]
    return pytest.mark.parametrize("target", marked)


@functools.cache
def kernel_for(case, target):
    """None if the kernel refuses the target."""
    try:
        return ptxgen.build(CASES[case].variant, target=target, **CASES[case].options)
    except ptxgen.UnsupportedError:
        return None


def built(case, target, device="sim"):
    """The kernel, unless it or the device cannot have this target: then the test is skipped."""
    if device != "sim" and not ptxgen.TARGETS[target].runs_on(ptxgen.resolve_device(device).capability):
        pytest.skip(f"this GPU cannot run {target}")
    return kernel_for(case, target) or pytest.skip(f"refused for {target}")


def expected_outputs(kernel, inputs):
    reference, names = kernel.reference(**inputs), kernel.program.declared.outputs
    return dict(zip(names, reference if len(names) > 1 else [reference], strict=True))
