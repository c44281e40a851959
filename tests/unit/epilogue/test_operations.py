"""The numbers of every operation, on the plainest kernel that takes an epilogue."""

import math

import ml_dtypes
import numpy as np
import pytest

import ptxgen
from ptxgen import epilogue as ep
from ptxgen.epilogue.functions import ACTIVATIONS
from ptxgen.testing import assert_correct
from tests.unit.epilogue.graphs import random_epilogue


def phi(x):
    return math.erfc(-x / math.sqrt(2)) / 2


def gelu(x):
    u = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return x * math.exp(u) / (2 * math.cosh(u))


TEXTBOOK = {
    "relu": lambda x: max(x, 0),
    "leaky_relu": lambda x: max(x, 0.01 * x),
    "squared_relu": lambda x: max(x, 0) ** 2,
    "tanh": lambda x: math.sinh(x) / math.cosh(x),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "hardswish": lambda x: 0 if x <= -3 else x if x >= 3 else x * (x + 3) / 6,
    "gelu": gelu,
    "gelu_erf": lambda x: x * phi(x),
}


def run(expression, x, device, target="sm_80", **inputs):
    kernel = ptxgen.build("Elementwise", n=np.shape(x)[-1], epilogue=expression, target=target)
    return kernel(x=np.asarray(x, np.float32), **inputs, device=device)


def test_the_textbook_has_every_activation():
    assert {"identity", *TEXTBOOK} == set(ACTIVATIONS)


@pytest.mark.parametrize("name", TEXTBOOK)
def test_each_value_and_gradient_matches_the_textbook(device, name):
    def both(acc):
        dx, y = ep.backward(ACTIVATIONS[name], acc, 2)
        return {"dx": dx, "y": y}

    small = np.geomspace(1e-4, 0.5, 40)
    x = np.r_[np.linspace(-6, 6, 400), small, -small].astype(np.float32)
    formula, wide = np.vectorize(TEXTBOOK[name], otypes=[float]), x.astype(np.float64)
    slope = (formula(wide + 1e-6) - formula(wide - 1e-6)) / 2e-6
    for dx, y in (run(both, x, device), ep.Epilogue(both).reference(x, {}).values()):
        np.testing.assert_allclose(y, formula(wide), rtol=1e-5)
        np.testing.assert_allclose(dx, 2 * slope, rtol=1e-5, atol=5e-6)


@pytest.mark.parametrize("target", ["sm_75", "sm_80"])
@pytest.mark.parametrize("name", TEXTBOOK)
def test_far_out_nothing_is_nan_and_a_nan_stays_one(device, name, target):
    x, expression = [-1e18, -1e4, -100, 100, 1e4, 1e18, np.nan], f"{name}(acc)"
    both = f"dict(y={expression}, slope=derivative({expression}))"
    y, slope = run(both, x, device, target)
    expected = ep.Epilogue(both).reference(np.float32(x), {})
    np.testing.assert_allclose(y, expected["y"], rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(slope[:-1], expected["slope"][:-1], rtol=1e-6, atol=1e-30)
    assert np.isnan(y[-1]) and np.isfinite(y[:-1]).all() and np.isfinite(slope[:-1]).all()


def test_log_and_softplus_keep_their_digits_everywhere(device):
    near_one = 1 + np.r_[np.geomspace(1e-7, 0.9, 40), -np.geomspace(1e-7, 0.9, 40)]
    x = np.float32([*near_one, *np.linspace(-80, 100, 91), 1e-40, 3e38, -3e38, np.inf, -np.inf, np.nan])
    both, wide = "dict(y=log(acc), z=softplus(acc))", x.astype(np.float64)
    with np.errstate(all="ignore"):
        expected = np.log(wide), np.where(wide > 200, wide, np.log1p(np.exp(wide)))
    for results in (run(both, x, device), ep.Epilogue(both).reference(x, {}).values()):
        np.testing.assert_allclose(list(results), expected, rtol=1e-5)


@pytest.mark.parametrize("repeats", [1, 2, 4], ids=["bytes", "pairs", "words"])
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("s8", [-128, -2, 0, 2, 17, 127, 127]),
        ("e4m3", [-448, -2.5, 0.5, 1.5, 16, 448, 448]),
        ("e5m2", [-57344, -2.5, 0.5, 1.5, 16, 512, 57344]),
    ],
)
def test_narrow_casts_saturate_and_round_to_even(device, dtype, expected, repeats):
    x, expected = [-1e9, -2.5, 0.5, 1.5, 17, 500, np.inf] * repeats, expected * repeats
    out = run(f"h = cast(acc, {dtype}); dict(q=h, y=h * 2)", x, device, "sm_89")
    assert out.q.astype(float).tolist() == (out.y / 2).tolist() == expected
    back = run(f"q: Tensor[{dtype}]; q + acc", np.zeros(len(x)), device, "sm_89", q=out.q)
    assert back.tolist() == expected


def test_a_beta_of_zero_reads_nothing(device):
    x, poison = np.ones((2, 8)), np.full((2, 8), np.nan, np.float32)
    assert (run("linear", x, device, alpha=3, beta=0, residual=poison) == 3).all()
    assert np.isnan(run("linear", x, device, alpha=3, beta=1e-30, residual=poison)).all()


def test_a_beta_of_zero_moves_no_bytes():
    def traffic(beta):
        simulator = ptxgen.Simulator(profile=True)
        run("linear", np.ones(256), simulator, alpha=1, beta=beta, residual=np.ones(256, np.float32))
        return simulator.profile.total_traffic.bytes_used

    assert traffic(1) - traffic(0) == 4 * 256


def test_adding_into_an_output(device):
    total = np.full((2, 3), 10, ml_dtypes.bfloat16)
    run("dict(total=add_into(acc, bf16))", [[1, 2, 3], [4, 5, 6]], device, total=total)
    assert total.astype(float).tolist() == [[11, 12, 13], [14, 15, 16]]


def test_statistics_of_rows_with_a_large_mean(device):
    x = (np.random.default_rng(0).standard_normal((3, 1500)) + 26000).astype(np.float32)
    out = run("layer_norm_statistics", x, device)
    np.testing.assert_allclose(out.mean, x.mean(1, np.float64), rtol=1e-6)
    np.testing.assert_allclose(out.variance, x.var(1, np.float64), rtol=1e-5)


def test_reductions_of_infinities_and_nan(device):
    x = np.full((5, 301), -np.inf)
    x[1, -1], x[2], x[3, 7:9], x[4, 100] = 5, 1000, np.inf, np.nan
    out = run("dict(lse=logsumexp(acc), top=amax(acc), low=amin(acc))", x, device)
    np.testing.assert_allclose(out.lse, [-np.inf, 5, 1000 + math.log(301), np.inf, np.nan], rtol=1e-6)
    np.testing.assert_array_equal(out.top, [-np.inf, 5, 1000, np.inf, np.nan])
    np.testing.assert_array_equal(out.low, [-np.inf, -np.inf, 1000, -np.inf, np.nan])


def test_column_sums_of_no_rows_are_zero(device):
    assert run("dict(total=sum(acc, axis=0))", np.zeros((0, 3)), device).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "name", ["linear_clamp", "linear_bias_gelu", "geglu", "silu_backward", "bias_residual"]
)
def test_ready_made(device, name):
    assert_correct(ptxgen.build("Elementwise", n=50, epilogue=name), device, checks=())


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(device, seed):
    rows, n = [(38, 38), (5, 1100), (70, 24)][seed % 3]
    dtype, target = ["f32", "f32", "bf16", "f16"][seed % 4], ["sm_75", "sm_90"][seed % 2]
    kernel = ptxgen.build("Elementwise", n=n, epilogue=random_epilogue(seed), dtype=dtype, target=target)
    assert_correct(kernel, device, seed, checks=(), batch_size=rows)
