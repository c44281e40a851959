"""Top-k is a stable sort's first k, and `log_softmax` completes the log-probabilities."""

import math

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, compare, ops


def awkward_rows(length):
    x = np.random.default_rng(length).standard_normal((7, length), np.float32)
    x[1] = np.round(x[1])
    x[2] = -np.inf
    x[2, length // 2] = -3e38
    x[3, ::2], x[3, 1::2] = 0.0, -0.0
    x[4, [0, length // 3, -1]] = np.inf, -np.nan, np.nan
    x[5] = np.arange(length)
    x[6] = -np.abs(x[6]) * 1e-40
    return x


def check(x, k, values, indices):
    for row, own_values, own_indices in zip(x, values, indices, strict=True):
        keys = [(0, 0) if math.isnan(value) else (1, -value) for value in row.tolist()]
        assert own_indices.tolist() == sorted(range(len(row)), key=keys.__getitem__)[:k]
        assert own_values.tobytes() == row[own_indices].tobytes()


@pytest.mark.parametrize(
    ("length", "k"),
    [
        (301, 20),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 1), (64, 64), (65, 1), (5000, 2048)]),
    ],
)
def test_ties_infinities_and_nan(length, k, device):
    x = awkward_rows(length)
    check(x, k, *ops.top_k(x, k, device=device))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cluster", "length"), [("sm_75", 1, 5001), ("sm_90", 4, 2000), ("sm_90", 2, 9000)]
)
def test_clusters_and_rows_too_long_for_registers(target, cluster, length, device):
    if device != "sim" and not ptxgen.TARGETS[target].runs_on(ptxgen.resolve_device(device).capability):
        pytest.skip("this GPU has no clusters")
    kernel = ptxgen.build("TopK", target=target, length=length, k=100, threads=64, cluster=cluster)
    x = awkward_rows(length)
    check(x, 100, *kernel(x=x, device=device))


def test_log_probabilities_into_given_arrays(device):
    x = (np.random.default_rng(0).standard_normal((2, 3, 50)) * 30).astype(np.float16)
    x[0, 0, 1:] = -np.inf
    expected = x - np.logaddexp.reduce(x.astype(float), axis=-1, keepdims=True)
    y = ops.log_softmax(ptxgen.to_device(x, device))
    assert compare(y.numpy(), expected, 2e-3)
    values, indices = ptxgen.empty((2, 2, 8), "f16", device)[..., 1:4], ptxgen.empty((2, 2, 3), "s32", device)
    ops.top_k(y[:, 1:], 3, out=(values, indices))
    check(y.numpy()[:, 1:].reshape(4, 50), 3, values.numpy().reshape(4, 3), indices.numpy().reshape(4, 3))


@pytest.mark.parametrize(
    ("length", "k", "message"),
    [(5, 6, "only 5 elements"), (5, 0, "from 1 to 2048"), (3000, 2049, "from 1 to 2048")],
)
def test_k_out_of_range_is_refused(length, k, message):
    with pytest.raises(UsageError, match=message):
        ops.top_k(np.zeros(length, np.float32), k, device="sim")
