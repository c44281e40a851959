import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, ops
from ptxgen.registry.matmul.config import GemmConfig


def draw(*shape, dtype=np.float16):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def agrees(c, a, b, limit=2e-3):
    comparison = ptxgen.compare(c, a.astype(np.float64) @ b.astype(np.float64), limit)
    assert comparison, str(comparison)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        pytest.param(draw(2, 9, 72), draw(72, 40), id="leading axes"),
        pytest.param(draw(72), draw(72, 40), id="a vector"),
        pytest.param(draw(0, 72), draw(72, 40), id="no rows"),
        pytest.param(draw(9, 72), draw(41, 72).T, id="weights"),
        pytest.param(draw(72, 9).T, draw(72, 40), id="a transposed"),
        pytest.param(draw(9, 33), draw(33, 1), id="one column"),
        pytest.param(draw(9, 1), draw(1, 5), id="outer product"),
        pytest.param(draw(2, 3, 9, 24), draw(2, 3, 16, 24).swapaxes(-1, -2), id="batch"),
        pytest.param(draw(0, 9, 24), draw(0, 24, 8), id="empty batch"),
        pytest.param(draw(9, 144)[:, ::2], draw(72, 40)[::-1], id="the host's strides"),
        pytest.param(draw(9, 50, dtype=np.float32), draw(50, 7, dtype=np.float32), id="f32"),
    ],
)
def test_it_is_matmul(a, b, device):
    c = ops.gemm(a, b, device=device)
    assert c.dtype == a.dtype
    agrees(c, a, b, 1e-5 if a.dtype == np.float32 else 2e-3)


@pytest.mark.parametrize("first", [0, 1, 8])
def test_columns_of_wider_arrays(first, device):
    a, b, c = draw(9, 96), draw(64, 56), np.zeros((9, 56), np.float32)
    on_a, on_b, on_c = (ptxgen.to_device(array, device) for array in (a, b, c))
    k, n = slice(first, first + 64), slice(first, first + 40)
    ops.gemm(on_a[:, k], on_b[:, n], out=on_c[:, n])
    c = on_c.numpy()
    agrees(c[:, n], a[:, k], b[:, n], 1e-5)
    c[:, n] = 0
    assert not c.any()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_gathered_rows_in_groups(dtype, device):
    a, b = draw(6, 40), draw(2, 24, 40).swapaxes(1, 2)
    indices, offsets = np.array([5, 0, 0, 3, 1], dtype), np.array([0, 2, 5], dtype)
    c = ops.gemm(a, b, indices=indices, offsets=offsets, out_dtype=np.float32, device=device)
    agrees(c[:2], a[indices[:2]], b[0], 1e-5)
    agrees(c[2:], a[indices[2:]], b[1], 1e-5)


def test_int64_indices_are_not_cut_to_their_low_half(device):
    a, b = np.ones((3, 32), np.float16), np.arange(1, 3, dtype=np.float16).repeat(32 * 8).reshape(2, 32, 8)
    gathered = ops.gemm(a, b[0], indices=np.int64([2, 2**32, -(2**32)]), device=device)
    grouped = ops.gemm(a, b, offsets=np.int64([1 - 2**32, 1, 2**32]), device=device)
    assert (gathered[:, 0].tolist(), grouped[:, 0].tolist()) == ([32, 0, 0], [32, 64, 64])


def test_a_batch_invariant_row_has_the_same_bits_in_any_company(device):
    a, b = draw(65, 2048), draw(2048, 64)
    options = {"out_dtype": "f32", "batch_invariant": True, "device": device}
    assert len({ops.gemm(a[:m], b, **options)[0].tobytes() for m in (1, 2, 9, 65)}) == 1


def test_a_configuration_of_one_s_own(device):
    a, b = draw(9, 72), draw(72, 40)
    agrees(ops.gemm(a, b, config=GemmConfig("mma", 16, 32, 32, 2, 16, 16), device=device), a, b)
    with pytest.raises(UsageError, match="tile_k spans"):
        ops.gemm(a, b, config="mma,tile=16x32x8,part=16x16", device=device)


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (draw(7, 8), {}, "cannot be multiplied"),
        (draw(8), {}, "cannot be multiplied"),
        (draw(8, 8, dtype=np.float32), {}, "b must hold float16"),
        (draw(2, 8, 8), {}, "same leading axes"),
        (draw(2, 8, 8), {"offsets": np.zeros(2, np.int32)}, r"shape \(3,\)"),
        (draw(1, 8, 8), {"offsets": np.int32([0, 1]), "indices": np.int64([0])}, "indices must hold int32"),
        (draw(8, 8), {"out": draw(4, 9)}, r"shape \(4, 8\)"),
        (draw(8, 8), {"out_dtype": np.float64}, "out_dtype"),
    ],
)
def test_refusals(b, options, message):
    with pytest.raises(UsageError, match=message):
        ops.gemm(draw(4, 8), b, device="sim", **options)
