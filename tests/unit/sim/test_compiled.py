"""What nvcc writes for compiled/kernels.cu runs and gives the right answers."""

from pathlib import Path

import numpy as np

from ptxgen.runtime import launch

PTX = (Path(__file__).parent / "compiled" / "kernels.ptx").read_text()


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


def test_blocks_that_wait_for_later_ones(device):
    flags = np.zeros(20, np.int32)
    launch(PTX, "chain", grid=20, block=64, args=[flags], cooperative=True, device=device)
    assert np.array_equal(flags, np.arange(20, 0, -1))


def test_lanes_that_wait_for_each_other(device):
    lock, total = np.zeros(1, np.int32), np.zeros(1, np.int32)
    launch(PTX, "locked", grid=1, block=40, args=[lock, total], device=device)
    assert total[0] == sum(range(40))
