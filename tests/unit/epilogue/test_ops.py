"""`ops.gemm(..., epilogue=)`, against plain numpy."""

import inspect

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, ops
from ptxgen import epilogue as ep


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def close(out, expected, limit=2e-3):
    comparison = ptxgen.compare(out, expected, limit)
    assert comparison, str(comparison)


def fused(acc, bias: ep.PerColumn, gain: ep.PerRow, skip: ep.Tensor):
    h = ep.relu(acc * gain + bias)
    return {"y": h + skip, "total": ep.sum(h * h, axis=1)}


@pytest.mark.parametrize("rows", [(40,), (3, 7), (), (0,)], ids=str)
def test_a_function_with_every_kind_of_vector(device, rows):
    a, b, skip = normal(*rows, 24), normal(24, 40), normal(*rows, 40)
    bias, gain = normal(40, dtype=np.float32), np.asarray(normal(*rows, 1)[..., 0])
    out = ops.gemm(a, b, epilogue=fused, bias=bias, gain=gain, skip=skip, device=device)
    h = np.maximum(product(a, b) * gain[..., None] + bias, 0)
    assert (out.y.dtype, out.total.dtype) == (np.float16, np.float32)
    close(out.y, h + skip)
    close(out.total, (h * h).sum(-1), 1e-5)


def test_a_function_is_traced_once_and_scalars_are_free(device):
    calls = []

    def linear(acc, alpha):
        calls.append(acc)
        return alpha * acc

    a, b = normal(5, 16), normal(16, 8)
    for alpha in (2, -0.5):
        close(ops.gemm(a, b, epilogue=linear, alpha=alpha, device=device), alpha * product(a, b))
    assert len(calls) == 1


@pytest.mark.parametrize("shared", [True, False])
def test_inputs_serve_the_whole_batch_or_follow_it(device, shared):
    a, b, batch = normal(2, 3, 9, 16), normal(2, 3, 16, 24), () if shared else (2, 3)
    scale, bias, residual = np.asarray(normal(*batch, 1)[..., 0]), normal(*batch, 24), normal(*batch, 9, 24)
    text = "scale: DeviceScalar; h = scale * acc + bias + residual; dict(y=h, top=amax(h, axis=0))"
    y, top = ops.gemm(a, b, epilogue=text, scale=scale, bias=bias, residual=residual, device=device)
    expected = scale[..., None, None] * product(a, b) + bias[..., None, :] + residual
    close(y, expected)
    close(top, expected.max(-2), 1e-5)


def test_inputs_follow_the_groups(device):
    a, b, group = normal(17, 16), normal(3, 16, 24), np.repeat([0, 2], [16, 1])
    scale, bias, offsets = np.float32([2, np.nan, 3]), normal(3, 24), np.int32([0, 16, 16, 17])
    text = "scale: DeviceScalar; scale * acc + bias"
    y = ops.gemm(a, b, offsets=offsets, epilogue=text, scale=scale, bias=bias, device=device)
    close(y, scale[group, None] * product(a[:, None], b[group])[:, 0] + bias[group])


def test_given_outputs_are_filled_added_into_and_may_be_the_residual(device):
    a, b, wide, total = normal(20, 16), normal(16, 32), normal(20, 48), np.ones((20, 32), np.float32)
    residual, expected, acc = wide[:, 16:32], wide.astype(np.float64), product(a, b)
    expected[:, 16:32] += acc[:, ::2] / (1 + np.exp(-acc[:, ::2])) * acc[:, 1::2]
    text = "dict(y=swiglu(acc) + residual, total=add_into(acc))"
    out = ops.gemm(a, b, epilogue=text, residual=residual, out=residual, total=total, device=device)
    assert out.y is residual and out.total is total
    close(wide, expected)
    close(total, acc + 1, 1e-5)


def test_int8_operands_with_scales(device):
    a, b = (np.random.default_rng(0).integers(-128, 128, shape, np.int8) for shape in [(9, 64), (64, 16)])
    scale = normal(9, dtype=np.float32)
    y = ops.gemm(a, b, epilogue="scale: PerRow; scale * acc", scale=scale, out_dtype="f32", device=device)
    close(y, scale[:, None] * product(a, b), 1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bias": normal(5)}, r"bias must have shape \(8,\), but has \(5,\)"),
        ({"gain": normal(8)}, r"gain must have shape \(5,\), but has \(8,\)"),
        ({"skip": normal(8, 5)}, r"skip must have shape \(5, 8\)"),
        ({"skip": normal(5, 8, dtype=np.float64)}, "skip must hold"),
        ({"total": normal(5)}, "total must hold float32"),
        ({"gain": None}, "needs its PerRow input: pass `gain=`"),
        ({"gian": 1}, "`gian` is not an option"),
        ({"y": normal(5, 8), "out": normal(5, 8)}, "the same output"),
    ],
)
def test_a_wrong_operand_is_refused_at_the_call(changes, cause):
    operands = {"bias": normal(8), "gain": normal(5), "skip": normal(5, 8)} | changes
    with pytest.raises(UsageError, match=rf"test_ops\.py:{inspect.currentframe().f_lineno + 1}: .*{cause}"):
        ops.gemm(normal(5, 16), normal(16, 8), epilogue=fused, **operands, device="sim")


@pytest.mark.parametrize(
    ("epilogue", "cause"),
    [
        ("add_into(acc)", "adds into `y`, so pass that array"),
        ("swiglu", "7 of them will not do"),
        ("a: PerRow; a * acc", "pass `a=`"),
        ("", "empty"),
        ([1], "a Python function, a name or an expression"),
        (lambda acc: ep.relu(1), "never uses the accumulator"),
    ],
)
def test_a_wrong_epilogue_is_refused_at_the_call(epilogue, cause):
    with pytest.raises(UsageError, match=cause):
        ops.gemm(normal(5, 16), normal(16, 7), epilogue=epilogue, device="sim")
