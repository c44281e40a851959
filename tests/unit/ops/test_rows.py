"""The ops along rows, and the dispatch that every op shares."""

import numpy as np
import pytest

import ptxgen
from ptxgen import ops
from ptxgen.dtypes import bf16
from ptxgen.registry.ops import dispatch


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def rms(x, eps=1e-5):
    x = x.astype(np.float64)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def assert_close(got, expected, limit=1e-5):
    comparison = ptxgen.compare(got.numpy() if isinstance(got, ptxgen.DeviceArray) else got, expected, limit)
    assert comparison, str(comparison)


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 3), (0,), (2, 0)])
def test_any_leading_dimensions(leading, device):
    x, weight, bias = normal(*leading, 72), normal(72), normal(72)[::-1]
    assert_close(ops.rms_norm(x, weight, 0.5, device=device), rms(x, 0.5) * weight)
    centred = x - x.mean(axis=-1, keepdims=True, dtype=np.float64)
    assert_close(ops.layer_norm(x, weight, bias, device=device), rms(centred) * weight + bias)
    assert_close(ops.layer_norm(x, weight, device=device), rms(centred) * weight)
    assert_close(ops.layer_norm(x, device=device), rms(centred))
    assert_close(ops.softmax(x, dim=-1, device=device), np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True))
    for index in ops.argmax(x, device=device), ops.sample(x, top_k=1, device=device):
        np.testing.assert_array_equal(index, x.argmax(axis=-1), strict=True)


def test_a_gated_norm_of_each_head(device):
    x, weight, wide = normal(2, 3, 32), normal(32), normal(2, 6, 32) * 40
    z = wide[:, 3:].astype(np.float64)
    expected = rms(x) * weight * z * (1 + np.tanh(z / 2)) / 2
    x, weight, wide = (ptxgen.to_device(array, device) for array in (x, weight, wide))
    assert_close(ops.rms_norm(x, weight, gate=wide[:, 3:]), expected)
    with pytest.raises(ptxgen.UsageError, match="gate must have shape"):
        ops.rms_norm(x, weight, gate=wide)
    with pytest.raises(ptxgen.UsageError, match="gate does not go with residual"):
        ops.rms_norm(x, weight, gate=x, residual=x)


def test_the_result_has_the_type_of_the_data(device):
    x, weight = normal(2, 64, dtype=bf16.numpy), normal(64)
    y = ops.rms_norm(x, weight, device=device)
    assert y.dtype == x.dtype
    assert_close(y, rms(x) * weight, 8e-3)


@pytest.mark.parametrize("first", [0, 1, 2, 64])
def test_a_range_of_columns_is_used_where_it_lies(first, device):
    wide, columns = np.full((2, 2, 192), -1, np.float16), np.s_[..., first : first + 64]
    wide[columns] = 4
    on_device = ptxgen.to_device(wide, device)
    view = on_device[columns]
    assert (ops.rms_norm(view).numpy() == 1).all()
    assert ops.rms_norm(view, out=view) is view
    np.testing.assert_array_equal(on_device.numpy(), np.sign(wide))


def test_a_strided_view_is_not_taken_as_dense(device):
    wide = np.tile(np.where(np.arange(192) < 64, 1, -1).astype(np.float32), (2, 1))
    assert_close(ops.rms_norm(ptxgen.to_device(wide, device)[:, :64], eps=0), np.ones((2, 64)))
    assert_close(ops.rms_norm(wide[:, :64], eps=0, device=device), np.ones((2, 64)))


def test_the_residual_is_updated_in_place(device):
    x, residual = normal(2, 3, 40), normal(2, 3, 40) ** 2
    total = x + residual
    y, same = ops.rms_norm(x, residual=residual, residual_out=residual, device=device)
    assert same is residual
    assert_close(y, rms(total))
    np.testing.assert_array_equal(residual, total)


def test_a_new_token_count_builds_no_kernel(device):
    ops.softmax(normal(1, 24), device=device)
    built = dispatch._load.cache_info().misses
    for rows in (2, 3, 17, 100, 129, 300, 5000):
        assert_close(
            ops.softmax(np.zeros((rows, 24), np.float32), device=device), np.full((rows, 24), 1 / 24)
        )
    assert dispatch._load.cache_info().misses <= built + 1


def test_the_cache_of_signatures_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "_MAX_SIGNATURES", 3)
    for rows in range(1, 9):
        ops.softmax(normal(rows, 24), device="sim")
    assert len(dispatch._routes) <= 3


def test_sampling_follows_its_seed_and_counter(device):
    logits = np.zeros((2, 4, 500), np.float32)
    first = ops.sample(logits, seed=3, device=device)
    assert len(np.unique(first)) > 4, "rows that share one seed still draw apart"
    counter, out = np.zeros((2, 4), np.int64), np.empty((2, 4), np.int32)
    assert ops.sample(logits, seed=3, counter=counter, out=out, device=device) is out
    np.testing.assert_array_equal(out, first)
    second = ops.sample(logits, seed=3, counter=counter, device=device)
    np.testing.assert_array_equal(second, ops.sample(logits, seed=3, counter=1, device=device))
    assert (counter == 2).all() and (second != first).any()
    assert (ops.sample(logits, device=device) != ops.sample(logits, device=device)).any()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_settings_of_either_width_draw_as_the_same_numbers_do(dtype, device):
    logits, top_k = normal(6, 50), [1, 2, 3, 0, -1, 2**31 - 1]
    seeds, counters = [5, -5, 7, 2**31 - 1, -(2**31), 0], [0, 1, -1, 9, -9, 2**31 - 2]
    rows = zip(logits, top_k, seeds, counters, strict=True)
    expected = [ops.sample(x, 9.0, k, seed=seed, counter=n, device=device) for x, k, seed, n in rows]
    top_k, seed, counter = (np.array(each, dtype) for each in (top_k, seeds, counters))
    assert ops.sample(logits, 9.0, top_k, seed=seed, counter=counter, device=device).tolist() == expected
    assert counter.tolist() == [n + 1 for n in counters]


def test_an_int64_top_k_is_not_cut_to_32_bits(device):
    logits, top_k = normal(4, 50), np.array([2**32 + 1, 1 - 2**32, 2**63 - 1, -(2**63) + 1])
    uncut = ops.sample(logits, 9.0, seed=1, device=device)
    assert (uncut != logits.argmax(-1)).all()
    assert (ops.sample(logits, 9.0, top_k, seed=1, device=device) == uncut).all()


def test_a_row_with_its_own_seed_draws_the_same_in_any_batch(device):
    logits, seed, temperature = normal(6, 300), np.arange(6), np.linspace(0, 2, 6, dtype=np.float32)
    together = ops.sample(logits, temperature, top_p=0.9, seed=seed, device=device)
    alone = ops.sample(logits[4], temperature[4], top_p=0.9, seed=seed[4:5], device=device)
    assert together[4] == alone


X = normal(2, 3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.softmax([1.0]), "x must be an array"),
        (lambda: ops.softmax(None), "x must be an array"),
        (lambda: ops.softmax(X.astype(np.float64)), "x must hold float32 or float16 or bfloat16"),
        (lambda: ops.softmax(X, dim=1), "last axis"),
        (lambda: ops.softmax(X[..., :0]), "at least one element"),
        (lambda: ops.softmax(X[0, 0, 0, ...]), "at least 1 dimension"),
        (lambda: ops.softmax(ptxgen.to_device(X, "sim")[0, :, ::2]), "contiguous copy"),
        (lambda: ops.softmax(X, out=np.empty((3, 2, 8), np.float32)), r"out must have shape \(2, 3, 8\)"),
        (lambda: ops.softmax(X, out=np.empty_like(X, np.float16)), "must hold float32"),
        (lambda: ops.softmax(X[0, :2], out=X[0, 1:]), "overlaps"),
        (lambda: ops.softmax(X, device="tpu"), "unknown device"),
        (lambda: ops.rms_norm(X, normal(7)), r"weight must have shape \(8,\)"),
        (lambda: ops.rms_norm(X, eps=-1), "epsilon"),
        (lambda: ops.rms_norm(X, eps=[1]), "plain numbers"),
        (lambda: ops.rms_norm(X, residual_out=X), "residual must be an array"),
        (lambda: ops.layer_norm(X, bias=normal(8)), "needs a weight"),
        (lambda: ops.argmax(X, out=np.empty((2, 3), np.int16)), "int32 or int64"),
        (lambda: ops.sample(X, temperature=normal(3)), r"temperature must have shape \(2, 3\)"),
        (lambda: ops.sample(X, top_k=0.5), "top_k must be an integer"),
        (lambda: ops.sample(X, temperature=-1.0), "temperature"),
        (lambda: ops.sample(X, top_p=90), "top_p"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(ptxgen.UsageError, match=message):
        call()
