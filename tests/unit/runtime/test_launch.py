"""Launching any PTX."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ptxgen.errors import PtxgenError, UsageError
from ptxgen.runtime import TensorMapOf, launch, native_target, to_device
from ptxgen.runtime.module import parse_entries
from tests.unit.runtime import kernels

HOPPER = {"target": "sm_90", "version": "7.8"}
ECHO = kernels.store("%r0", [".u32 n"], "ld.param.u32 %r0, [n];")


@pytest.fixture
def hopper(device):
    if native_target(device).sm < 90:
        pytest.skip("needs compute capability 9.0")
    return device


@pytest.mark.parametrize("value", [np.int32(-7), -7, 2**32 - 7, np.int32(-7).tobytes()])
def test_scalars(device, value):
    y = np.zeros(3, np.int32)
    launch(ECHO, "store", grid=(2,), block=1, args=[y, value], device=device)
    assert y.tolist() == [-7, -7, 0]


def test_arrays_on_the_host_and_on_the_device(device):
    x, bias = np.arange(64, dtype=np.float32), to_device(np.ones(32, np.float32), device)
    launch(kernels.affine_text(), "affine", grid=2, block=32, args=[2, 32, x, bias, x, 0.5])
    assert_array_equal(x, np.arange(64) / 2 + 1)


def test_an_entry_without_parameters(device):
    text = kernels.module(kernels.entry("idle", [], "\n"), kernels.entry("stop", [], "trap;\n"))
    assert launch(text, "idle", grid=1, block=1, device=device) is None
    assert launch(text, "stop", grid=0, block=1, device=device) is None


def test_clusters(hopper):
    y = np.zeros(8, np.int32)
    text = kernels.store("%cluster_ctarank", **HOPPER)
    launch(text, "store", grid=8, block=1, cluster=4, args=[y], device=hopper)
    assert y.tolist() == [0, 1, 2, 3] * 2


def test_more_shared_memory_than_the_default_limit(device):
    far_end = "mov.u32 %r1, pool; st.shared.u32 [%r1+59996], 9; ld.shared.u32 %r0, [%r1+59996];"
    text = kernels.store("%r0", before=far_end).replace(
        ".visible", ".extern .shared .align 4 .b8 pool[];\n.visible"
    )
    y = np.zeros(1, np.int32)
    launch(text, "store", grid=1, block=1, args=[y], shared_bytes=60000, device=device)
    assert y == 9
    with pytest.raises(PtxgenError, match="shared"):
        launch(text, "store", grid=1, block=1, args=[y], shared_bytes=10**6, device=device)


def test_a_tensor_map(hopper):
    x, y = np.arange(256, dtype=np.float32).reshape(8, 32), np.zeros((4, 8), np.float32)
    launch(kernels.TILE, "tile", grid=1, block=32, args=[y, TensorMapOf(x, (4, 8))], device=hopper)
    assert_array_equal(y, x[1:5, 4:12])
    strided = TensorMapOf(to_device(x, hopper)[::2, 4:], (4, 8))
    launch(kernels.TILE, "tile", grid=1, block=32, args=[y, strided])
    assert_array_equal(y[:3], x[2::2, 8:16])


def test_parameters_are_found_as_compilers_write_them():
    text = """// .entry commented(.param .u32 no)\r
    .visible .entry first(\r
        .param .u8 flag, /* (a, b) */ .param .u64 .ptr .global .align 16 data,  // (rows, 3)\r
        .param .align 64 .b8 map[128], .param .f32 last\r
    ) {} .entry second {}"""
    entries = parse_entries(text)
    found = [(p.name, p.offset, p.size) for p in entries["first"]]
    assert found == [("flag", 0, 1), ("data", 8, 8), ("map", 64, 128), ("last", 192, 4)]
    assert list(entries) == ["first", "second"] and entries["second"] == ()


Y = np.zeros(4, np.int32)
MATRIX = np.zeros((8, 32), np.float32)


def tiled(array, box, swizzle=0):
    return {"ptx": kernels.TILE, "entry": "tile", "args": [Y, TensorMapOf(array, box, swizzle)]}


REFUSALS = {
    "unknown entry 'stor'. Did you mean store": {"entry": "stor"},
    "Spell it exactly": {"entry": "Store"},
    "has no `.entry`": {"ptx": "kernel.ptx"},
    "as text, not as bytes": {"ptx": ECHO.encode()},
    r"takes a list of 2 arguments: \[y, n\]": {"args": [Y]},
    "n is u32, of 4 bytes, but got int64": {"args": [Y, np.int64(1)]},
    "n is u32, of 4 bytes, but got an array's address": {"args": [Y, Y]},
    "n must be an integer, not float": {"args": [Y, 1.5]},
    "n is 4294967296, but": {"args": [Y, 2**32]},
    "y is u64, but was given list": {"args": [[1], 1]},
    "a block holds 1 to 1024 threads": {"block": (64, 32)},
    "a grid ends at": {"grid": (1, 65536)},
    r"the grid \(-1, 1, 1\)": {"grid": -1},
    "grid must be one to three integers": {"grid": (1.0,)},
    "not a whole number of clusters": {"grid": 3, "cluster": 2},
    "a cluster holds 1 to 16 CTAs": {"cluster": 0},
    "shared_bytes must be a count": {"shared_bytes": -1},
    "strides that are multiples of 16 bytes": tiled(MATRIX[:, :9], (4, 8)),
    "a box of 1 to 256": tiled(MATRIX, (257, 8)),
    "no longer than its swizzle": tiled(MATRIX, (4, 16), 32),
    "an extent for each axis": tiled(MATRIX, (8,)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    good = {"ptx": ECHO, "entry": "store", "grid": 1, "block": 1, "args": [Y, 1], "device": "sim"}
    with pytest.raises(UsageError, match=message):
        launch(**good | REFUSALS[message])
