"""The tests' models have the same sizes, so most of their kernels are the same too."""

import pytest

from ptxgen import Request

_kernels = {}


@pytest.fixture(autouse=True)
def build_each_kernel_once(monkeypatch):
    """Every decoder would emit all its kernels anew, which is a third of these tests' time."""
    build = Request.build

    def cached(request):
        key = str(request), request.target
        if key not in _kernels:
            _kernels[key] = build(request)
        return _kernels[key]

    monkeypatch.setattr(Request, "build", cached)
