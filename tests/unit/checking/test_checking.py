"""The comparison with a reference must fail whenever a kernel is wrong."""

import json

import ml_dtypes
import numpy as np
import pytest

from ptxgen.checking import BF16_LIMIT, EXACT, F16_LIMIT, check, compare, f32_limit, limit_for
from ptxgen.errors import UsageError
from ptxgen.runtime import Program
from tests.unit.runtime import kernels

NAN, INF = float("nan"), float("inf")
X = np.random.default_rng(0).normal(size=(3, kernels.WIDTH)).astype(np.float32)
BIAS = X[0].copy()
Y = 2 * X.astype(np.float64) + BIAS


def test_the_limits():
    assert [limit_for(dtype) for dtype in ("f32", np.float16, "bf16", "s8")] == [
        1e-5,
        F16_LIMIT,
        BF16_LIMIT,
        EXACT,
    ]
    assert f32_limit(100) == f32_limit(4096) == f32_limit(16384) / 2


def test_a_small_row_cannot_hide_behind_a_large_one():
    ref = np.array([[1e6, 1e6], [1e-6, 1e-6]])
    result = compare(ref * [[1], [1.01]], ref, 1e-3)
    assert not result and result.error == pytest.approx(0.01)
    assert "1 of 2 rows wrong: [1, 0] is 1.01e-06, not 1e-06" in str(result)


def test_one_element_cannot_hide_in_a_long_row():
    ref, out = np.ones((2000, 1000)), np.ones((2000, 1000), np.float32)
    out[1999, 7] = 1.019
    assert compare(out, ref, 1e-3).ok
    out[1999, 7] = 1.021
    result = compare(out, ref, 1e-3)
    assert result.error < 1e-3 and not result.ok and "[1999, 7]" in result.fault


@pytest.mark.parametrize("limit", [EXACT, 1e-3])
@pytest.mark.parametrize(
    ("out", "ref", "ok"),
    [
        ([NAN, INF, 1], [NAN, INF, 1], True),
        ([NAN, INF, 2], [NAN, INF, 1], False),
        ([NAN, 1], [0, 1], False),
        ([0, 1], [NAN, 1], False),
        ([-INF], [INF], False),
        ([3e38], [INF], False),
        ([INF], [1e300], True),
        ([0, 0], [0, 0], True),
        ([0, 1e-30], [0, 0], False),
        ([2e-30], [1e-30], False),
        ([], [], True),
        (1, 1, True),
    ],
)
def test_special_values(out, ref, ok, limit):
    result = compare(np.array(out, np.float32), np.array(ref, np.float64), limit)
    assert result.ok == ok
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["ok"] == ok


def test_exact_means_the_reference_rounded_once():
    third = np.array([1 / 3])
    assert compare(third.astype(ml_dtypes.bfloat16), third, EXACT)
    assert not compare(np.nextafter(third.astype(np.float32), np.float32(1)), third, EXACT)
    assert not compare(np.array([2**62 + 1]), np.array([2**62]), EXACT)
    assert not compare(np.array([0], np.int8), np.array([256]), EXACT)
    with pytest.raises(UsageError, match="shape"):
        compare(np.zeros(2), np.zeros((1, 2)), EXACT)


def check_affine(device, text=None, **more):
    program = Program(text or kernels.affine_text(), kernels.affine_manifest())
    return check(program, {"x": X, "bias": BIAS} | more, {"y": Y}, {"y": f32_limit()}, device)


def test_a_right_kernel_passes_in_place_too(device):
    before = X.copy()
    for report in (check_affine(device), check_affine(device, y=X)):
        assert report.ok and report.outputs["y"].error < 1e-7
        assert str(report).startswith(f"Affine for sm_75 on {device}") and "\n" not in str(report)
        assert report.to_json()["outputs"]["y"]["limit"] == 1e-5
    assert np.array_equal(X, before)


def test_no_rows(device):
    assert check(kernels.affine(), {"x": X[:0], "bias": BIAS}, {"y": Y[:0]}, {"y": EXACT}, device)


@pytest.mark.parametrize("answer", [0, -1])
def test_an_output_that_is_never_written_fails(device, answer):
    silent = kernels.affine_text().replace("st.global.f32 [%d2], %f3;", "")
    assert "is nan" in str(check_affine(device, silent))
    arguments = [kernels.buffer("y", 0, [1], [1], "out", dtype="s32")]
    manifest = kernels.manifest("Idle", arguments, 8, {"entry": "idle", "grid": [1, 1, 1]})
    idle = Program(kernels.module(kernels.entry("idle", [".u64 y"], "\n")), manifest)
    assert not check(idle, {}, {"y": np.array([answer])}, {"y": EXACT}, device)


def test_a_changed_input_fails(device):
    report = check_affine(device, kernels.affine_text().replace("    ret;", "st.global.f32 [%d0], %f3; ret;"))
    assert report.outputs["y"].ok and report.faults == ("wrote in or around the input x",) and not report


def test_a_counter_that_is_not_left_ready_fails(device):
    case = ({"x": np.arange(5, dtype=np.int32)}, {"y": np.array([10])}, {"y": EXACT}, device)
    assert check(kernels.total(), *case)
    assert "wrong when launched again" in str(check(kernels.total(resets=False), *case))


def test_every_output_needs_a_reference():
    with pytest.raises(UsageError, match="a reference and a limit for its output same"):
        check(kernels.widen(), {"x": BIAS}, {"y": BIAS}, {"y": EXACT}, "sim")
