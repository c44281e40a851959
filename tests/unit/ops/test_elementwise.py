"""`ops.elementwise` against numpy."""

import numpy as np
import pytest

from ptxgen import UsageError, ops, to_device
from ptxgen import epilogue as ep
from tests.unit.quantize.cases import BF16, assert_close, normal

F16 = np.float16


@pytest.mark.parametrize("dtype", [np.float32, F16, BF16])
@pytest.mark.parametrize("shape", [(7,), (2, 3, 40), (0, 8)], ids=str)
def test_a_ready_made_epilogue(dtype, shape, device):
    x, bias = normal(*shape, dtype=dtype), normal(shape[-1], seed=2)
    y = ops.elementwise(x, "bias_relu", bias=bias, device=device)
    assert y.dtype == dtype
    assert_close(y, np.maximum(x.astype(float) + bias, 0))


def test_every_kind_of_operand_and_output(device):
    def fused(acc, alpha, gain: ep.PerRow, skip: ep.Tensor, level: ep.DeviceScalar):
        h = acc * gain * alpha + level
        return {"y": h + skip, "total": ep.sum(h, axis=1), "top": ep.amax(h, axis=0), "log": ep.add_into(h)}

    x, gain, skip, log = (
        normal(2, 3, 40, dtype=F16),
        normal(2, 3),
        normal(2, 3, 40, dtype=BF16),
        normal(2, 3, 40),
    )
    operands = {"gain": gain, "skip": skip, "level": np.float32([2]), "out_dtype": "f32", "device": device}
    for alpha in (0.5, 3.0):
        got = ops.elementwise(x, fused, alpha=alpha, log=log.copy(), **operands)
        h = x.astype(float) * gain[..., None] * alpha + 2
        for result, expected in zip(got, (h + skip, h.sum(-1), h.max((0, 1)), h + log), strict=True):
            assert result.dtype == np.float32
            assert_close(result, expected, limit=1e-5)


def test_a_gated_epilogue_and_a_cast(device):
    x = normal(3, 20, dtype=F16)
    y = ops.elementwise(x, "cast(20 * relu(gate) * up, s8)", device=device)
    assert y.dtype == np.int8
    np.testing.assert_array_equal(y, np.rint(20 * np.maximum(x[:, ::2], 0).astype(float) * x[:, 1::2]))


@pytest.mark.parametrize(("start", "other"), [(0, 0), (1, 0), (8, 1), (4, 2)])
def test_views_of_any_alignment_in_place(start, other, device):
    wide, residual = normal(3, 48, dtype=F16), normal(3, 48, seed=2)
    on_device = to_device(wide, device)
    x, skip = on_device[:, start : start + 32], to_device(residual, device)[:, other : other + 32]
    assert ops.elementwise(x, "residual", residual=skip, out=x) is x
    expected = wide.astype(float)
    expected[:, start : start + 32] += residual[:, other : other + 32]
    assert_close(on_device, expected)


def test_a_gated_epilogue_on_pairs_that_are_not_aligned(device):
    wide = normal(3, 21, dtype=F16)
    assert_close(ops.elementwise(to_device(wide, device)[:, 1:], "gate - up"), wide[:, 1::2] - wide[:, 2::2])


def test_out_gives_the_type(device):
    x, out = normal(3, 16), np.empty((3, 16), BF16)
    assert ops.elementwise(x, "acc * 2", out=out, device=device) is out
    np.testing.assert_array_equal(out, (2 * x).astype(BF16))


X = normal(2, 7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.elementwise(X, "bias"), "pass `bias=`"),
        (lambda: ops.elementwise(X, "relu", bias=X[0]), "`bias` is not an option"),
        (lambda: ops.elementwise(X, "bias", bias=X), r"bias must have shape \(7,\)"),
        (lambda: ops.elementwise(X, "residual * 2", residual=X), "never uses `acc`"),
        (lambda: ops.elementwise(X, "swiglu"), "pairs the columns"),
        (lambda: ops.elementwise(X.astype(np.int32), "relu"), "x must hold float32"),
        (lambda: ops.elementwise(X, "relu", out_dtype="int8"), "out_dtype is f32, f16 or bf16"),
        (lambda: ops.elementwise(X[:, :0], "relu"), "at least one element"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call()
