"""The fake driver, as a fixture."""

import gc

import pytest

from ptxgen.runtime import devices, driver, lifetimes
from tests.unit.runtime.fake_driver import FakeDriver


@pytest.fixture
def install(monkeypatch):
    """Puts a fake driver in place of the real one, which may be in use by other tests."""
    bindings = pytest.importorskip("cuda.bindings.driver")

    def forget():
        gc.collect()
        lifetimes.collect()
        driver._start.cache_clear()
        devices._automatic.cache_clear()

    def install(**options):
        forget()
        fake = FakeDriver(bindings, **options)
        monkeypatch.setattr(driver, "_import_bindings", lambda: fake)
        monkeypatch.setattr(driver, "started", False)
        monkeypatch.setattr(devices, "_gpus", {})
        monkeypatch.setattr(lifetimes, "_captures", {})
        monkeypatch.setattr(lifetimes, "_borrowed", [])
        return fake

    yield install
    forget()
