"""Norms and softmax on awkward shapes, schedules and numbers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen.dtypes import parse_dtype
from ptxgen.testing import assert_correct

LENGTHS = {
    "Softmax": "dim",
    "LayerNorm": "hidden_size",
    "RmsNorm": "hidden_size",
    "PreciseRmsNorm": "hidden_size",
    "FusedResidualRmsNorm": "hidden_size",
}
SCHEDULES = {
    "lanes": {"threads": 4, "length": 100},
    "warp": {"threads": 32, "length": 1000},
    "block": {"threads": 128, "length": 1000},
    "cluster": {"threads": 64, "cluster": 4, "length": 3000},
    "long lanes": {"threads": 4, "length": 1000},
    "long block": {"threads": 64, "cluster": 1, "length": 9000},
    "long cluster": {"threads": 32, "cluster": 2, "length": 9000},
}
every_kernel = pytest.mark.parametrize("name", LENGTHS)
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)


def build(name, length, device="sim", target=None, **parameters):
    target = target or ptxgen.native_target(device)
    try:
        return ptxgen.build(name, target=target, **{LENGTHS[name]: length}, **parameters)
    except ptxgen.UnsupportedError:
        assert parameters.get("cluster", 0) > 1
        pytest.skip("this GPU has no clusters")


@every_kernel
@every_schedule
def test_every_schedule_works_in_place(name, schedule, device):
    kernel = build(name, device=device, dtype="f16", **schedule)
    inputs = kernel.sample_inputs(rows=3)
    aliases = {"y": inputs["x"]} | ({"residual_out": inputs["residual"]} if "residual" in inputs else {})
    assert_correct(kernel, device, checks=(), **inputs, **aliases)


@settings(max_examples=40)
@given(
    name=st.sampled_from(list(LENGTHS)),
    length=st.integers(3, 40) | st.integers(3, 700).map(lambda n: 8 * n) | st.integers(3, 3000),
    rows=st.integers(1, 9),
    dtype=st.sampled_from(["f32", "f16", "bf16"]),
    alignment=st.sampled_from([2, 4, 16]),
    strided=st.booleans(),
    target=st.sampled_from(["sm_75", "sm_80", "sm_90"]),
)
def test_any_shape(name, length, rows, **parameters):
    assert_correct(build(name, length, **parameters), "sim", checks=(), rows=rows)


@pytest.mark.parametrize("name", ["RmsNorm", "LayerNorm"])
@pytest.mark.parametrize(("dtype", "gamma_dtype"), [("bf16", "f32"), ("f32", "bf16"), ("f16", "bfloat16")])
def test_gamma_may_have_a_type_of_its_own(name, dtype, gamma_dtype, device):
    kernel = build(name, 904, device, dtype=dtype, gamma_dtype=gamma_dtype)
    assert kernel.sample_inputs()["gamma"].dtype == parse_dtype(gamma_dtype).numpy
    assert_correct(kernel, device, checks=())


@pytest.mark.parametrize(
    ("parameters", "inputs"), [({"affine": False}, {"x"}), ({"bias": False}, {"x", "gamma"})]
)
def test_layer_norm_without_weights(parameters, inputs, device):
    kernel = build("LayerNorm", 100, device, **parameters)
    assert set(kernel.sample_inputs()) == inputs
    assert_correct(kernel, device, checks=())


def test_more_rows_than_a_grid_has_along_y(device):
    assert_correct(build("RmsNorm", 8, device), device, checks=(), rows=65537)


def test_a_one_dimensional_input_is_one_row(device):
    x = np.full(64, -3, np.float32)
    y = build("RmsNorm", 64, device, epsilon=0)(x=x, gamma=np.arange(64, dtype=np.float32), device=device)
    np.testing.assert_allclose(y, -np.arange(64), rtol=1e-6)


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean(device):
    x = np.tile(np.float32([4095, 4097]), (1, 512))
    y = build("LayerNorm", 1024, device, affine=False, epsilon=0)(x=x, device=device)
    np.testing.assert_allclose(y, x - 4096, rtol=1e-6)


def test_half_precision_rows_are_summed_in_f32(device):
    x, gamma = np.full(512, 26000, np.float16), np.ones(512, np.float16)
    assert (build("RmsNorm", 512, device, dtype="f16")(x=x, gamma=gamma, device=device) == 1).all()


def test_the_precise_norm_rounds_each_step_correctly(device):
    x = np.random.default_rng(0).lognormal(0, 2, (16, 1024)).astype(np.float32)
    y = build("PreciseRmsNorm", 1024, device, affine=False, epsilon=0)(x=x, device=device)
    mean_square = np.mean(x.astype(np.float64) ** 2, axis=1, keepdims=True).astype(np.float32)
    np.testing.assert_array_equal(y, x / np.sqrt(mean_square))


@pytest.mark.parametrize("target", ["sm_80", None])
def test_softmax_of_one_finite_logit_is_exactly_one_hot(target, device):
    x = np.full(50257, -np.inf, np.float32)
    x[-1] = -7.5
    y = build("Softmax", len(x), device, target)(x=x, device=device)
    np.testing.assert_array_equal(y, np.isfinite(x))


@every_schedule
def test_softmax_of_extreme_logits(schedule, device):
    kernel = build("Softmax", device=device, **schedule)
    x = kernel.sample_inputs(rows=7)["x"]
    largest = np.finfo(np.float32).max
    x[0] *= 1e30
    x[1] = -largest
    x[2, ::2], x[2, 1::2] = largest, -largest
    x[3] = x[3] * 20 + 1e4
    x[4], x[5, 7], x[6, -1] = -np.inf, np.nan, np.inf
    assert_correct(kernel, device, checks=(), x=x)
    assert np.isnan(kernel.reference(x=x)[4:]).all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"threads": 48}, "power of two"),
        ({"threads": 8, "cluster": 2}, "at least 32 threads"),
        ({"cluster": 2, "target": "sm_80"}, "sm_90"),
        ({"affine": False, "gamma_dtype": "f32"}, "no effect"),
        ({"hidden_size": 2**31 - 1}, "from 1 to"),
    ],
)
def test_bad_parameters_are_refused(parameters, message):
    with pytest.raises(ptxgen.UsageError, match=message):
        ptxgen.build("RmsNorm", **parameters)


@pytest.mark.parametrize(
    "options",
    [
        {"out_dtype": "bf16"},
        {"add_after": True},
        {"dtype": "f16", "out_dtype": "f32", "add_after": True, "hidden_size": 101},
    ],
    ids=str,
)
def test_a_norm_into_another_type_or_onto_a_residual(options, device):
    report = ptxgen.build("BatchedVectorizedRmsNorm", batch_size=3, **{"hidden_size": 96} | options).verify(
        device
    )
    assert report, str(report)
