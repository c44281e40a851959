"""What nvcc and Triton write for the sources in compiled/ runs and gives the right answers."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ptxgen.runtime import TensorMapOf, launch
from ptxgen.sim import Finding, Simulator

PTX, WMMA, TRITON, CUB = (
    (Path(__file__).parent / "compiled" / f"{name}.ptx").read_text()
    for name in ("kernels", "wmma", "triton_matmul", "cub_sum")
)


def test_a_grid_stride_loop(device):
    x, y = np.arange(1000, dtype=np.float32), np.ones(1000, np.float32)
    launch(PTX, "saxpy", grid=3, block=50, args=[2.0, x, y, 999], device=device)
    assert np.array_equal(y, [*(2 * x[:-1] + 1), 1])


def test_a_grid_of_several_batches(device):
    x, y = np.arange(70_000, dtype=np.float32), np.zeros(70_000, np.float32)
    launch(PTX, "saxpy", grid=547, block=128, args=[3.0, x, y, len(x)], device=device)
    assert np.array_equal(y, 3 * x)


def test_a_shared_tile_with_two_axes(device):
    x, y = np.arange(37 * 50, dtype=np.float16).reshape(37, 50), np.zeros((50, 37), np.float16)
    launch(PTX, "transpose", grid=(4, 3), block=(16, 16), args=[x, y, 37, 50], device=device)
    assert np.array_equal(y, x.T)


def test_shuffles_and_a_counter_in_the_module(device):
    x = np.arange(-100, 900, dtype=np.int32)
    for _ in range(2):
        out, partial = np.zeros(1, np.int32), np.zeros(8, np.int32)
        launch(PTX, "total", grid=8, block=128, shared_bytes=16, args=[x, partial, out, 1000], device=device)
        assert out[0] == x.sum()


def test_atomics_and_a_counting_barrier(device):
    x, counts = (np.arange(700) ** 2 % 251).astype(np.uint8), np.zeros(16, np.uint32)
    launch(PTX, "histogram", grid=7, block=128, args=[x, counts, 700], device=device)
    assert np.array_equal(counts, np.bincount(x % 16))


def test_local_and_constant_arrays_in_divergent_loops(device):
    x = np.random.default_rng(0).integers(-99, 99, (40, 8), np.int32)
    expected = np.sort(x) * [1, -2, 3, 5, 1, -2, 3, 5]
    launch(PTX, "sort_rows", grid=1, block=40, args=[x, 8], device=device)
    assert np.array_equal(x, expected)


def test_a_generic_load_from_two_spaces(device):
    x, y = (np.arange(64) * 7 // 3).astype(np.int16), np.zeros(64, np.int64)
    launch(PTX, "either", grid=1, block=64, args=[x, y], device=device)
    assert np.array_equal(y, np.where(x & 1, -x[::-1], x[::-1]))


def test_ctas_that_wait_for_later_ones(device):
    flags = np.zeros(20, np.int32)
    launch(PTX, "chain", grid=20, block=64, args=[flags], cooperative=True, device=device)
    assert np.array_equal(flags, np.arange(20, 0, -1))


def test_lanes_that_wait_for_each_other(device):
    lock, total = np.zeros(1, np.int32), np.zeros(1, np.int32)
    launch(PTX, "locked", grid=1, block=40, args=[lock, total], device=device)
    assert total[0] == sum(range(40))


@pytest.mark.parametrize(
    ("entry", "shape", "dtypes", "layouts"),
    [
        ("f16_f32", (16, 16, 16), (np.float16, np.float32), "rcr"),
        ("f16_f16", (8, 32, 16), (np.float16, np.float16), "crc"),
        ("bf16_f32", (32, 8, 16), (ml_dtypes.bfloat16, np.float32), "rrc"),
        ("tf32_f32", (16, 16, 8), (np.float32, np.float32), "ccr"),
        ("s8_s32", (8, 32, 16), (np.int8, np.int32), "crr"),
        ("f64_f64", (8, 8, 4), (np.float64, np.float64), "rcr"),
    ],
)
def test_wmma(entry, shape, dtypes, layouts, device):
    (m, n, k), numbers = shape, np.random.default_rng(0).integers(-4, 5, (3, 32, 32))
    stored = [each.astype(dtypes[index // 2]) for index, each in enumerate(numbers)]
    launch(WMMA, entry, grid=1, block=32, args=stored, device=device)
    a, b, c = (each if layout == "r" else each.T for each, layout in zip(numbers, layouts, strict=True))
    c[:m, :n] = 2 * (a[:m, :k] @ b[:k, :n] + c[:m, :n])
    assert np.array_equal(stored[2], numbers[2])


def test_wmma_needs_a_whole_warp():
    x = np.zeros((32, 32), np.float32)
    with pytest.raises(Finding, match="barrier"):
        launch(WMMA, "tf32_f32", grid=1, block=16, args=[x, x, x], device="sim")


def test_tritons_tma_matmul():
    """It takes each tensor map's address through a 32-bit register."""
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 128, 320)).astype(np.float16)
    c = np.zeros((128, 128), np.float16)
    described = [
        argument
        for x in (a, b, c)
        for argument in (TensorMapOf(x, (64, 64), swizzle=128), *x.shape, x.shape[1], 1)
    ]
    args = [*described, 320, None, None]
    launch(TRITON, "matmul", grid=(2, 2), block=128, shared_bytes=49176, args=args, device="sim")
    assert np.array_equal(c, a @ b.T)


def test_cubs_partial_sum_runs_with_one_kind_of_finding_off():
    """The threads from 77 on add up a value that they never set, and nothing uses their sums."""
    x, y = np.arange(77, dtype=np.int32), np.zeros(1, np.int32)
    with pytest.raises(Finding, match=r"^uninitialized"):
        launch(CUB, "partial_sum", grid=1, block=128, args=[x, y], device="sim")
    lenient = Simulator(ignore="uninitialized")
    launch(CUB, "partial_sum", grid=1, block=128, args=[x, y], device=lenient)
    assert y[0] == x.sum()
    with pytest.raises(Finding, match=r"^out-of-bounds"):
        launch(CUB, "partial_sum", grid=1, block=128, args=[x[:76], y], device=lenient)
