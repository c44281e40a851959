"""`ops.warm_up`, judged by what is built, loaded, allocated and launched."""

from collections import Counter

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, ops, to_device
from ptxgen import epilogue as ep
from ptxgen.registry.ops import dispatch
from tests.unit.quantize.cases import K, N, assert_close, normal, product, weight

F16 = np.float16


@pytest.fixture
def counts(monkeypatch, device):
    """Starts with no kernel built, and counts the builds, the loads, the allocations and the launches."""
    counted = Counter()

    def count(owner, name):
        real = getattr(owner, name)

        def counting(*arguments, **keywords):
            counted[name] += 1
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counting)

    monkeypatch.setattr(dispatch, "_routes", {})
    monkeypatch.setattr(dispatch, "_MAX_SIGNATURES", 1 << 20)  # so that the routes show every kernel used
    monkeypatch.setattr(dispatch, "_pinned", {})
    dispatch._load.cache_clear()
    kind = type(ptxgen.resolve_device(device))
    for owner, name in ((dispatch, "build"), (kind, "load"), (kind, "allocate"), (dispatch._Route, "launch")):
        count(owner, name)
    return counted


def skip_the_work(monkeypatch):
    """The ops still choose, build and load, but thousands of rows would take minutes to simulate."""
    monkeypatch.setattr(ptxgen.Simulator, "launch", lambda *_: None)


@pytest.mark.parametrize(
    ("kind", "dtype", "max_rows"),
    [
        ("q4_k", F16, 200),
        ("f16", F16, 700),
        ("w4a16", np.float32, 140),
        ("act_order", F16, 20),
        ("w8a8", F16, 140),
        *(pytest.param(kind, F16, 5000, marks=pytest.mark.slow) for kind in ("q4_k", "f16", "w4a8")),
    ],
)
def test_no_count_of_rows_builds_anything_afterwards(kind, dtype, max_rows, device, counts, monkeypatch):
    w, x = weight(kind).to(device), ptxgen.empty((max_rows, K), dtype, device)
    counts.clear()
    assert ops.warm_up(x[:1], w, max_rows=max_rows) is None
    assert counts.keys() == {"build", "load"} and counts["build"] == counts["load"]

    warmed = counts["build"]
    dispatch._load.cache_clear()  # as when many other kernels have been used since
    y = ops.linear(to_device(normal(3, K, dtype=dtype), device), w).numpy()
    skip_the_work(monkeypatch)
    for rows in range(max_rows + 1):
        ops.linear(x[:rows], w)
    assert counts["build"] == counts["load"] == warmed
    assert len({id(route._kernel) for route in dispatch._routes.values()}) == warmed, "one was never needed"
    monkeypatch.undo()
    assert_close(y, product(normal(3, K, dtype=dtype), kind))


def fused(acc, alpha, gain: ep.PerRow, tint: ep.PerColumn):
    return {"y": acc * alpha * gain * tint, "top": ep.amax(acc, axis=0), "total": ep.sum(acc, axis=1)}


@pytest.mark.parametrize("kind", ["q4_k", "w4a8"])
def test_the_example_gives_strides_operands_and_options(kind, device, counts, monkeypatch):
    w, bias = weight(kind).to(device), to_device(normal(N), device)
    x, y, gain = (ptxgen.empty(shape, "bf16", device) for shape in ((N, K), (N, 64), (N,)))
    total = ptxgen.empty(N, "f32", device)

    def arguments(rows):
        given = (x[:rows], w, bias) if kind == "q4_k" else (pair_of(rows), w, bias)
        operands = {"alpha": 2.0, "gain": gain[:rows], "tint": bias, "total": total[:rows]}
        return given, {"epilogue": fused, "residual": y[:rows, :N], "out": y[:rows, :N], **operands}

    def pair_of(rows):
        return ptxgen.empty((rows, K), "int8", device), ptxgen.empty((rows, 1), "f32", device)

    given, options = arguments(N)  # as many rows as columns, so no shape tells the vectors apart
    ops.warm_up(*given, max_rows=N - 1, **options)
    warmed = counts["build"]
    skip_the_work(monkeypatch)
    for rows in range(1, N):
        given, options = arguments(rows)
        ops.linear(*given, **options)
    assert counts["build"] == counts["load"] == warmed > 1


def test_stored_rows_on_the_host_and_leading_axes(device, counts):
    q8_0, x = ptxgen.FORMATS["q8_0"], normal(2, 2, K, dtype=F16)
    w, options = q8_0.encode(normal(N, K)), {"format": "q8_0", "out_dtype": "f32", "device": device}
    ops.warm_up(x[:, :1], w, max_rows=4, **options)
    warmed = counts["build"]
    assert_close(ops.linear(x, w, **options), x @ q8_0.decode(w).T)
    assert counts["build"] == counts["load"] == warmed


X = normal(2, K, dtype=F16)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        *((X, {"max_rows": bad}, "max_rows must be a whole number") for bad in (0, 2.0, True, None, 1 << 30)),
        ("f16", {}, "x must be an array"),
        ((), {}, "x must be an array"),
        (X[:, :64], {}, "w has rows of 256"),
        (X, {"residual": normal(3, N)}, "leading axes of x"),
        (X, {"fromat": "q4_k"}, "`fromat` is not an option"),
    ],
)
def test_bad_calls_are_refused(x, options, message):
    with pytest.raises(UsageError, match=message):
        ops.warm_up(x, weight("awq"), **{"max_rows": 8} | options)
