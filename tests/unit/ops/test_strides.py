"""The products and the routing take columns of wider device arrays, with no copy."""

import numpy as np
import pytest

import ptxgen
from ptxgen import compare, ops
from ptxgen.checking import F16_LIMIT
from ptxgen.formats import FORMATS

UNTOUCHED = 77


def widened(array, device, gap):
    """A device array with `gap` more columns, and the view of it that holds `array`."""
    wide = ptxgen.to_device(np.pad(array, ((0, 0), (0, gap)), constant_values=UNTOUCHED), device)
    return wide, wide[:, : array.shape[1]]


@pytest.mark.parametrize("format", ["q8_0", "f32"])
@pytest.mark.parametrize("rows, gap", [(3, 1), (20, 4), (20, 1)])
def test_linear(rows, gap, format, device):
    rng = np.random.default_rng(0)
    x, residual = rng.standard_normal((rows, 64), np.float32), rng.standard_normal((rows, 24), np.float32)
    w = FORMATS[format].random(rng, 24, 64)
    (wide, out), (_, added) = widened(residual * np.nan, device, gap), widened(residual, device, 2 * gap)
    ops.linear(widened(x, device, 4)[1], ptxgen.to_device(w, device), format=format, residual=added, out=out)
    assert compare(wide.numpy()[:, :24], x @ FORMATS[format].decode(w).T + residual, F16_LIMIT)
    assert (wide.numpy()[:, 24:] == UNTOUCHED).all()


def test_route(device):
    logits = np.float32([[0, 3, 1, 2], [5, 0, 0, 6], [1, 1, 9, 0]])
    ids, weights = ops.route(widened(logits, device, 3)[1], 2)
    assert ids.numpy().tolist() == [[1, 3], [3, 0], [2, 0]]
    np.testing.assert_allclose(weights.numpy()[:, 0], 1 / (1 + np.exp([-1, -1, -8])), rtol=1e-5)


@pytest.mark.parametrize("format", ["q8_0", "f32"])
def test_moe(format, device):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((3, 32), np.float32), rng.random((3, 2), np.float32)
    ids = np.int32([[0, 1], [2, -1], [1, 2]])
    w = [FORMATS[format].random(rng, 3 * 32, 32).reshape(3, 32, -1) for _ in range(3)]
    wide, out = widened(x * np.nan, device, 4)
    views = [widened(array, device, gap)[1] for array, gap in ((x, 8), (ids, 1), (weights, 3))]
    ops.moe(*views, *(ptxgen.to_device(each, device) for each in w), format=format, out=out)
    assert np.array_equal(wide.numpy()[:, :32], ops.moe(x, ids, weights, *w, format=format, device=device))
    assert (wide.numpy()[:, 32:] == UNTOUCHED).all()
