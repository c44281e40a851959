import pytest

from ptxgen import Tuning
from ptxgen.registry.ops.configs import forget_configs
from ptxgen.registry.tuning.winners import Winner, usual_tuning


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Stores a winner where `ptxgen tune` would, in a cache that is empty at first."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    usual_tuning.cache_clear()
    yield lambda *winner: Winner(*winner, microseconds=1).append_to(Tuning.own_file())
    usual_tuning.cache_clear()
    forget_configs()
