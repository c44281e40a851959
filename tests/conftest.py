"""Fixtures and markers for every test.

`-m gpu` selects exactly the tests that use a GPU, and `-m torch` those that use PyTorch or transformers. A
test has the `torch` marker if its module or one of its fixtures has the name `torch`. Any other test that
needs those packages must be marked by hand, or no make target but `test-full` would run it.
"""

import functools
import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

# Before numpy loads: parallel test processes that each start a thread per core only slow each other.
for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

# Building and parsing a kernel allocates much and frees little, so frequent collections find nothing.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

TESTS = Path(__file__).parent
SHARING_KERNELS = {
    TESTS / name
    for name in (
        "c/test_header.py",
        "ptxas/test_variants.py",
        "release/test_launches.py",
        "unit/registry/test_catalog.py",
        "unit/registry/test_golden.py",
        "unit/registry/test_variants.py",
    )
}
"""The files that go through every variant's small cases, which `tests.cases` builds once in a process."""


@functools.cache
def missing(need):
    """Why tests that need a "gpu" or "ptxas" cannot run here, or None if they can."""
    from ptxgen.checking.ptxas import find_ptxas
    from ptxgen.errors import PtxgenError
    from ptxgen.runtime import resolve_device

    if need == "ptxas":
        return None if find_ptxas() else "ptxas is not installed"
    try:
        resolve_device("cuda")
    except PtxgenError as error:
        return str(error)
    return None


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: uses a GPU; skipped without one")
    config.addinivalue_line("markers", "ptxas: runs ptxas; skipped without it")
    config.addinivalue_line("markers", "torch: uses PyTorch or transformers; `make test-torch` runs it")


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at the markers
def pytest_collection_modifyitems(items):
    for item in items:
        if (folder := item.path.parts[len(TESTS.parts)]) in ("gpu", "ptxas"):
            item.add_marker(folder)
        if hasattr(item.module, "torch") or "torch" in item.fixturenames:
            item.add_marker("torch")
    # xdist deals the tests out in long runs. Side by side, these stay in one process and share its kernels.
    items.sort(key=lambda item: item.path not in SHARING_KERNELS)


@pytest.hookimpl(tryfirst=True)  # before the fixtures are made
def pytest_runtest_setup(item):
    for need in ("gpu", "ptxas"):
        if item.get_closest_marker(need) and (reason := missing(need)):
            pytest.skip(reason)


def pytest_runtest_logfinish():
    """Caches of built kernels grow to millions of objects, and a collection that walks them takes seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The name of each device in turn."""
    return request.param
