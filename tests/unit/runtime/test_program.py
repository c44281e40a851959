"""Calling a program: what it takes, what it gives back, and what it refuses before launching."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ptxgen.errors import UsageError
from ptxgen.runtime import DeviceArray, Program, empty, native_target, resolve_device, to_device
from tests.unit.runtime import kernels
from tests.unit.runtime.kernels import WIDTH

BIAS = np.arange(WIDTH, dtype=np.float32)


def matrix(rows, columns=WIDTH):
    return np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)


@pytest.fixture(scope="module")
def affine():
    return kernels.affine()


@pytest.fixture
def hopper(device):
    if native_target(device).sm < 90:
        pytest.skip("needs compute capability 9.0")
    return device


def test_numpy_in_and_out(affine, device):
    x = matrix(3)
    assert_array_equal(affine(x=x, bias=BIAS, device=device), 2 * x + BIAS)
    assert_array_equal(affine(x=x, BIAS=BIAS, y=None, scale=np.float32(3), device=device), 3 * x + BIAS)


def test_a_given_output_is_filled_in_place_whatever_its_strides(affine, device):
    x, whole = matrix(WIDTH, 3).T[::-1], np.zeros((3, 2 * WIDTH), np.float32)
    y = whole[:, ::2]
    assert affine(x=x, bias=BIAS, y=y, device=device) is y
    assert_array_equal(y, 2 * x + BIAS)
    assert not whole[:, 1::2].any()


def test_a_row_without_its_axis(affine, device):
    assert_array_equal(affine(x=BIAS, bias=BIAS, device=device), 3 * BIAS, strict=True)
    assert affine(x=BIAS[None], bias=BIAS, device=device).shape == (1, WIDTH)


def test_no_rows_means_no_launch(device):
    broken = Program(kernels.affine_text().replace("fma.rn", "bogus"), kernels.affine_manifest())
    assert broken(x=matrix(0), bias=BIAS, device=device).shape == (0, WIDTH)
    assert broken(x=empty((0, WIDTH), device=device), bias=BIAS).numpy().shape == (0, WIDTH)


def test_an_output_may_be_its_input(affine, device):
    x = matrix(2)
    on_device = to_device(x, device)
    affine(x=x, bias=BIAS, y=x[:], device=device)
    affine(x=on_device, bias=BIAS, y=on_device)
    assert_array_equal(x, 2 * matrix(2) + BIAS)
    assert_array_equal(on_device.numpy(), x)


def test_device_arrays_are_used_where_they_lie(affine, device):
    whole = matrix(3, 3 * WIDTH)
    y = affine(x=to_device(whole, device)[:, WIDTH : 2 * WIDTH], bias=to_device(BIAS, device))
    assert isinstance(y, DeviceArray)
    assert_array_equal(y.numpy(), 2 * whole[:, WIDTH : 2 * WIDTH] + BIAS)


def test_arrays_that_interleave_do_not_overlap(affine, device):
    rows = to_device(matrix(3), device)
    affine(x=rows[::2], bias=BIAS, y=to_device(matrix(2), device))
    affine(x=rows[:1], bias=rows[2], y=rows[1:2])
    assert_array_equal(rows[1].numpy(), 2 * matrix(3)[0] + matrix(3)[2])
    whole = matrix(2, 2 * WIDTH)
    affine(x=whole[:, :WIDTH], bias=BIAS, y=whole[:, WIDTH:], device=device)
    assert_array_equal(whole[:, WIDTH:], 2 * whole[:, :WIDTH] + BIAS)


def test_a_bound_call_sees_new_data(affine, device):
    host, there = matrix(2), to_device(matrix(2), device)
    from_host, from_device = affine.bind(x=host, bias=BIAS, device=device), affine.bind(x=there, bias=BIAS)
    assert from_device() is from_device()
    host[:] = 1
    there.copy_from(host)
    assert_array_equal(from_host(), 2 * host + BIAS)
    assert_array_equal(from_device().numpy(), 2 * host + BIAS)


def test_several_outputs_come_by_name_and_bf16_stays_bf16(device):
    ones = np.ones(WIDTH, ml_dtypes.bfloat16)
    y, same = result = kernels.widen()(x=ones, device=device)
    assert result.y is y and result.same is same
    assert_array_equal(y, np.ones(WIDTH, np.float32), strict=True)
    assert same.dtype == ones.dtype
    with pytest.raises(UsageError, match="x must hold bfloat16, not float16"):
        kernels.widen()(x=ones.view(np.float16), device=device)


def test_workspaces_grow_and_stay_ready(device):
    total = kernels.total()
    for count in (3, 40, 5):
        assert total(x=np.arange(count, dtype=np.int32), device=device) == sum(range(count))


def test_dependent_launches_in_a_chain(hopper):
    x, bias = to_device(matrix(2), hopper), to_device(BIAS, hopper, constant=True)
    step = kernels.affine(dependent=True).bind(x=x, bias=bias, y=x, scale=1)
    for _ in range(20):
        step()
    assert_array_equal(x.numpy(), matrix(2) + 20 * BIAS)
    assert_array_equal(kernels.affine(dependent=True)(x=BIAS, bias=BIAS.copy(), device=hopper), 3 * BIAS)


def test_a_tensor_map_reads_zeros_past_the_end(hopper):
    expected = np.zeros((4, 8), np.float32)
    expected[:2] = matrix(3)[1:, 4:12]
    assert_array_equal(kernels.tile()(x=matrix(3), device=hopper), expected)


@pytest.mark.parametrize("count", ["multiprocessors", "resident_clusters"])
def test_a_grid_from_the_devices_counts(device, count):
    arguments = [kernels.buffer("y", 0, [8192], [1], "inout", dtype="s32")]
    launch = {"entry": "store", "grid": [{"device": count}, 1, 1], "block": [1, 1, 1], "cooperative": True}
    program = Program(kernels.store("%nctaid.x"), kernels.manifest("Count", arguments, 8, launch))
    y = program(y=np.zeros(8192, np.int32), device=device)
    blocks, remainder = divmod(y[0], resolve_device(device).multiprocessors)
    assert np.count_nonzero(y) == y[0] and remainder == 0
    assert blocks == 1 or count == "resident_clusters"


def read_only(array):
    array.flags.writeable = False
    return array


def sim(array):
    return to_device(array, "sim")


def shifted(move):
    whole = move(matrix(3))
    return {"x": whole[:2], "y": whole[1:]}


REFUSALS = {
    "x must hold float32, not float64": lambda: {"x": matrix(2).astype(np.float64)},
    "x holds >f4": lambda: {"x": matrix(2).astype(">f4")},
    "x must be an array .* not list": lambda: {"x": [1.0] * WIDTH},
    r"x must have shape \(rows, 32\).* has \(2, 31\)": lambda: {"x": matrix(2, 31)},
    r"x must have shape .* has \(1, 2, 32\)": lambda: {"x": matrix(2)[None]},
    r"bias must have shape \(32,\), but has \(\)": lambda: {"bias": np.zeros((), np.float32)},
    "y must have shape .* rows = 2 from the shape of x": lambda: {"y": matrix(3)},
    "x must have shape .* rows = 5 from the call": lambda: {"rows": 5},
    "rows is 70001, but this kernel takes 0 to 70000": lambda: {"x": np.broadcast_to(BIAS, (70001, WIDTH))},
    "Affine needs bias": lambda: {"bias": None},
    "unknown Affine argument 'bais'. Did you mean bias": lambda: {"bais": BIAS},
    "bias is given twice": lambda: {"Bias": BIAS},
    "scale must be a number, not str": lambda: {"scale": "2"},
    "scale is -101, but": lambda: {"scale": -101},
    "scale is nan": lambda: {"scale": float("nan")},
    "scale is too large for f32": lambda: {"scale": 10**400},
    "rows must be an integer, not float": lambda: {"rows": 2.0},
    "y is written by the kernel, but is read-only": lambda: {"y": read_only(matrix(2))},
    "y is written by the kernel, but overlaps x. Pass exactly x": lambda: shifted(np.asarray),
    "y is written by the kernel, but overlaps x": lambda: shifted(sim),
    "y is written by the kernel, but overlaps bias": lambda: {"x": BIAS.copy(), "y": BIAS},
    r"x has strides \(64, 2\) in elements": lambda: {"x": sim(matrix(2, 2 * WIDTH))[:, ::2]},
    r"y has strides \(64, 1\)": lambda: {"y": sim(matrix(4))[::2]},
    "x_stride is 33, but must be a multiple of 4.* strides of x": lambda: {
        "x": sim(matrix(2, 33))[:, :WIDTH]
    },
    "x must start at a multiple of 16 bytes, but is 4 past": lambda: {"x": sim(matrix(2, 36))[:, 1:33]},
    "x is on sim, but the call asks for another device": lambda: {"x": other_simulators(matrix(2))},
    "x is on sim, but bias is on another device": lambda: {
        "x": sim(matrix(2)),
        "bias": other_simulators(BIAS),
    },
    "unknown device 'gpu'. Choose from": lambda: {"device": "gpu"},
    "is not a stream": lambda: {"stream": "fast"},
}


def other_simulators(array):
    from ptxgen.sim import Simulator

    return to_device(array, Simulator(multiprocessors=1))


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(affine, message):
    good = {"x": matrix(2), "bias": BIAS, "device": resolve_device("sim")}
    affine(**good)  # a remembered plan must not let a bad call through
    with pytest.raises(UsageError, match=message):
        affine(**good | REFUSALS[message]())


def test_addresses_are_checked_in_every_call(affine):
    rows = sim(matrix(5, 36))
    affine(x=rows[:2, :32], bias=BIAS)
    with pytest.raises(UsageError, match="multiple of 16"):
        affine(x=rows[:2, 1:33], bias=BIAS)


def test_the_stride_of_a_lone_row_is_ignored(affine):
    assert_array_equal(affine(x=sim(matrix(1, 33))[:, :WIDTH], bias=BIAS).numpy(), 3 * BIAS[None])


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_host_arrays_by_dlpack(affine):
    x, y = matrix(2, 2 * WIDTH)[:, ::2], matrix(2)
    affine(x=OnlyDlpack(x), bias=BIAS, y=OnlyDlpack(y), device="sim")
    assert_array_equal(y, 2 * x + BIAS)
