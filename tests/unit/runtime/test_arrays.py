"""Device arrays, and the layouts behind every array."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ptxgen.dtypes import u16
from ptxgen.errors import UsageError
from ptxgen.runtime import empty, to_device
from ptxgen.runtime.layout import Layout, share_bytes

CUBE = np.arange(60).reshape(3, 4, 5)


@pytest.mark.parametrize("index", [..., 1, (-1, 2, 3), np.s_[1:, ::2], np.s_[..., 4], np.s_[2:2]], ids=str)
@pytest.mark.parametrize("dtype", [np.int64, ml_dtypes.bfloat16])
def test_views_read_and_write_as_numpys_do(device, index, dtype):
    host = CUBE.astype(dtype)
    whole = to_device(host, device)
    assert_array_equal(whole[index].numpy(), host[index], strict=True)
    host[index] = 99
    whole[index].copy_from(np.asarray(host[index]))
    assert_array_equal(whole.reshape(-1, 5).numpy(), host.reshape(-1, 5))
    assert_array_equal(whole[1:].swapaxes(0, 1).numpy(), host[1:].swapaxes(0, 1))


@pytest.mark.parametrize("index", [1, np.s_[:, 2]], ids=["dense", "strided"])
def test_one_device_array_fills_another(device, index):
    host, source = np.zeros_like(CUBE), to_device(CUBE, device)
    whole = to_device(host, device)
    whole[index].copy_from(source[index])
    host[index] = CUBE[index]
    assert_array_equal(whole.numpy(), host)
    with pytest.raises(UsageError, match="same dtype and shape"):
        whole.copy_from(source[index])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda array: array[[0, 1]], "only integers, slices"),
        (lambda array: array[::-1], "cannot be reversed"),
        (lambda array: array[:, :2].reshape(-1), "only a dense"),
        (lambda array: array.reshape(7), "cannot reshape"),
        (lambda array: array.swapaxes(0, 3), "out of bounds"),
        (lambda array: array.copy_from(CUBE[0]), "same dtype and shape"),
        (lambda array: np.asarray(array), r"\.numpy\(\)"),
        (lambda array: to_device([1], "sim"), "takes a numpy array"),
        (lambda array: empty((2, -1), device="sim"), "is not a shape"),
        (lambda array: empty((2**40, 2**40), device="sim"), "more than any device has"),
        (lambda array: empty(1, "f33", "sim"), "unknown dtype"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(UsageError, match=message):
        use(to_device(CUBE, "sim"))


AXES = st.lists(st.tuples(st.integers(0, 4), st.integers(-12, 12)), max_size=3)


def layout_and_bytes(axes, address):
    shape, strides = tuple(extent for extent, _ in axes), tuple(stride for _, stride in axes)
    starts = [address + int(np.dot(index, strides)) for index in np.ndindex(shape)]
    return Layout(u16, shape, strides, None), [start + byte for start in starts for byte in range(2)]


@given(AXES, AXES, st.integers(-30, 30))
def test_overlap_agrees_with_listing_every_byte(first, second, distance):
    (a, a_bytes), (b, b_bytes) = layout_and_bytes(first, 0), layout_and_bytes(second, distance)
    assert share_bytes(a, b, distance) == bool(set(a_bytes) & set(b_bytes))
    assert a.bounds == (min(a_bytes, default=0), max(a_bytes, default=-1) + 1)
    assert a.repeats_elements or len(set(a_bytes)) == len(a_bytes)
