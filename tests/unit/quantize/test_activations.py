"""The kernels that prepare activations, and `ops.quantize`."""

import ml_dtypes
import numpy as np
import pytest

import ptxgen
from ptxgen import ops
from ptxgen.testing import assert_correct
from tests.unit.quantize.cases import values_of

TYPES = {
    "e4m3": (ml_dtypes.float8_e4m3fn, 448),
    "e5m2": (ml_dtypes.float8_e5m2, 57344),
    "int8": (np.int8, 127),
    "int4": (np.uint8, 7),
}


def built(name, device, **parameters):
    try:
        return ptxgen.build(name, target=ptxgen.native_target(device), **parameters)
    except ptxgen.UnsupportedError as error:
        pytest.skip(str(error))


@pytest.fixture(params=TYPES)
def to(request, device):
    if request.param.startswith("e") and ptxgen.native_target(device).sm < 89:
        pytest.skip("FP8 needs sm_89")
    return request.param


@pytest.mark.parametrize("to", [*TYPES, "f16"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"k": 1000, "dtype": "f16"},
        {"k": 416, "group": 128, "dtype": "bf16", "batch_size": 130},
        {"k": 70, "group": 24, "strided": True},
        {"k": 64, "group": 32, "dtype": "f16", "alignment": 2, "row_axes": 2},
        {"k": 2500, "threads": 32, "batch_size": 2},
        {"k": 1024, "threads": 32, "cluster": 2, "batch_size": 2},
    ],
    ids=str,
)
def test_the_kernel_agrees_with_numpy_in_every_bit(to, parameters, device):
    assert_correct(built("Quantize", device, to=to, **parameters), device, checks=["no_rows", "shifted"])


@pytest.mark.parametrize(
    "parameters",
    [
        {"k": 5000, "dtype": "bf16"},
        {"k": 33, "permuted": False, "indexed": True},
        {"k": 40, "x_columns": 70, "experts": 5},
        {"k": 40, "experts": 1, "indexed": True},
    ],
    ids=str,
)
def test_gathering(parameters, device):
    assert_correct(built("Gather", device, **parameters), device)


@pytest.mark.parametrize("group", [0, 32])
def test_the_op_on_a_view_with_extreme_rows(to, group, device):
    dtype, largest = TYPES[to]
    sizes = np.float32([1, 0, 1e-33, 1e37, 1e-3, 300]).reshape(2, 3, 1)
    wide = np.random.default_rng(0).standard_normal((2, 4, 100), np.float32)
    wide[:, :3] *= sizes
    x = wide[:, :3, 4:84]
    codes, scales = (a.numpy() for a in ops.quantize(ptxgen.to_device(wide, device)[:, :3, 4:84], to, group))

    expected = np.maximum.reduceat(abs(x), range(0, 80, group or 80), axis=-1) / np.float32(largest)
    np.testing.assert_array_equal(scales, expected)
    ratios = x / np.where(expected, expected, 1)[..., np.arange(80) // (group or 80)]
    assert codes.dtype == dtype
    np.testing.assert_array_equal(values_of(codes), np.rint(ratios) if "int" in to else ratios.astype(dtype))
    assert not values_of(codes)[0, 1].any() and not scales[0, 1].any()


def test_ties_go_to_even(device):
    """Multiplying by the reciprocal of these scales would put some ties on the wrong side."""
    ratios = np.append(np.arange(-126.5, 127), [127, -0.0])
    x = (ratios * np.arange(3, 130, 2)[:, None]).astype(np.float32)
    codes, _ = ops.quantize(x, np.int8, device=device)
    assert (codes == np.rint(ratios)).all()


def test_a_value_that_is_not_finite_shows_in_its_scale(to, device):
    x = np.ones((1, 96), np.float16)
    x[0, [3, 40]] = np.nan, -np.inf
    _, scales = ops.quantize(x, to, 32, device=device)
    np.testing.assert_array_equal(scales[0], np.float32([np.nan, np.inf, 1]) / np.float32(TYPES[to][1]))


def test_no_rows_one_row_and_other_spellings(device):
    codes, scales = ops.quantize(np.ones((0, 64), np.float16), "int4", 16, device=device)
    assert (codes.shape, scales.shape) == ((0, 32), (0, 4))
    codes, scales = ops.quantize(np.float16([2, -1, 0]), ptxgen.dtypes.s8, device=device)
    assert codes.tolist() == [127, -64, 0] and scales.shape == (1,)


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (np.ones((2, 8), np.float32), ("f16",), "can be quantised to e4m3"),
        (np.ones((2, 7), np.float32), ("int4",), "even lengths"),
        (np.ones((2, 8), np.float32), ("int8", -1), "group must be a whole number"),
        (np.ones((2, 8), np.float32), ("int8", 2.5), "group must be a whole number"),
        (np.ones((2, 8), np.int8), ("int8",), "x must hold float32"),
        (np.ones((2, 0), np.float32), ("int8",), "at least one element"),
    ],
)
def test_bad_calls_are_refused(x, arguments, message):
    with pytest.raises(ptxgen.UsageError, match=message):
        ops.quantize(x, *arguments, device="sim")
