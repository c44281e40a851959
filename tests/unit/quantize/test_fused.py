"""Quantising behind RMSNorm and behind gated activations, and `ops.linear` on the pair that comes out."""

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, Weight, ops, to_device
from ptxgen import epilogue as ep
from ptxgen.testing import assert_correct
from tests.unit.quantize.cases import (
    BF16,
    GPTQ,
    QUANTISED_X,
    K,
    N,
    assert_close,
    gptq,
    normal,
    require,
    values_of,
    weight,
)
from tests.unit.quantize.test_activations import TYPES, built, to  # noqa: F401

F16 = np.float16
SHAPES = [
    {"k": 1000, "dtype": "f16"},
    {"k": 416, "group": 128, "dtype": "bf16", "batch_size": 130},
    {"k": 1040, "group": 512, "strided": True, "batch_size": 2},
    {"k": 72, "group": 32, "dtype": "f16", "alignment": 2, "row_axes": 2},
    {"k": 24, "group": 4, "dtype": "f16"},
    {"k": 2500, "threads": 32, "batch_size": 2},
    {"k": 2500, "group": 64, "threads": 32, "batch_size": 2},
    {"k": 1024, "threads": 32, "cluster": 2, "batch_size": 2},
]


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def clamped(gate, up):
    """gpt-oss's activation."""
    gate = ep.minimum(gate, 1.5)
    return gate * ep.sigmoid(1.702 * gate) * (ep.clamp(up, -1.5, 1.5) + 1)


ACTIVATIONS = {
    "swiglu": lambda g, u: silu(g) * u,
    "geglu": lambda g, u: gelu(g) * u,
    "swiglu(2 * acc)": lambda g, u: silu(2 * g) * 2 * u,
    "sigmoid(gate) + up / 16": lambda g, u: 1 / (1 + np.exp(-g)) + u / 16,  # it is not 0 past the row's end
    clamped: lambda g, u: silu(1.702 * np.minimum(g, 1.5)) / 1.702 * (u.clip(-1.5, 1.5) + 1),
}


def assert_quantises(pair, y, to, group):  # noqa: F811
    """Each code is the nearest one to a value within f32's rounding of y / scale."""
    codes, scales = (a if isinstance(a, np.ndarray) else a.numpy() for a in pair)
    (dtype, largest), k = TYPES[to], y.shape[-1]
    expected = np.maximum.reduceat(abs(y), range(0, k, group or k), axis=-1) / largest
    np.testing.assert_allclose(scales, expected, rtol=1e-5)
    ratios = y / np.where(expected, expected, 1)[..., np.arange(k) // (group or k)]
    slack = 1e-5 * abs(ratios) + 1e-6 * largest
    low, high = (
        np.rint(r) if "int" in to else r.astype(dtype).astype(float) for r in (ratios - slack, ratios + slack)
    )
    assert codes.dtype == dtype and ((low <= values_of(codes)) & (values_of(codes) <= high)).all()


def rms_norm(x, gamma=1.0, eps=1e-5):
    x = x.astype(float)
    return x * gamma / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


@pytest.mark.parametrize("codes", ["e4m3", "int8", "int4"])
@pytest.mark.parametrize("parameters", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["RmsNormQuantize", "GatedQuantize"])
def test_the_kernels(name, codes, parameters, device):
    residual = {"residual": codes != "int8"} if name == "RmsNormQuantize" else {}
    kernel = built(name, device, to=codes, **parameters, **residual)
    assert_correct(kernel, device, checks=["no_rows", "shifted"] if codes == "int4" else [])


@pytest.mark.parametrize("name", ["Quantize", "RmsNormQuantize", "GatedQuantize"])
def test_the_kernels_use_pdl_and_run_on_the_oldest_target(name, device):
    assert "griddepcontrol.wait" in ptxgen.build(name, target="sm_90").ptx
    assert_correct(ptxgen.build(name, target="sm_75", k=416, group=128, to="int4"), device, checks=[])


@pytest.mark.parametrize("group", [0, 32])
def test_rms_norm_on_a_view_with_extreme_rows(to, group, device):  # noqa: F811
    wide, gamma = normal(2, 4, 100), normal(80, dtype=BF16, seed=2)
    wide[:, :3] *= np.float32([1, 0, 1e-20, 1e15, 1e-3, 300]).reshape(2, 3, 1)
    pair = ops.rms_norm(to_device(wide, device)[:, :3, 4:84], gamma, 1e-6, quantize=to, group=group)
    assert_quantises(pair, rms_norm(wide[:, :3, 4:84], gamma.astype(float), 1e-6), to, group)


@pytest.mark.parametrize(("rows", "k", "group"), [(3, 256, 0), (130, 64, 32), (1, 140_000, 0)])
def test_rms_norm_adds_the_residual_in_place(rows, k, group, device):
    x, residual = normal(rows, k, dtype=F16), normal(rows, k, dtype=F16, seed=2)
    stream, total = to_device(residual, device), x.astype(float) + residual
    pair, out = ops.rms_norm(x, residual=stream, residual_out=stream, quantize="int8", group=group)
    assert out is stream
    np.testing.assert_array_equal(stream.numpy(), total.astype(F16))
    assert_quantises(pair, rms_norm(total), "int8", group)


@pytest.mark.parametrize("group", [0, 48])
def test_swiglu_on_the_halves_of_rows(to, group, device):  # noqa: F811
    both = normal(2, 3, 400, dtype=BF16)
    both[0, 1] = 0
    halves, wide = to_device(both, device), both.astype(float)
    pair = ops.swiglu(halves[..., :200], halves[..., 200:], quantize=to, group=group)
    assert_quantises(pair, silu(wide[..., :200]) * wide[..., 200:], to, group)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: getattr(a, "__name__", a))
def test_any_gated_activation(activation, device):
    gate, up = normal(3, 200) - 4 * ("sigmoid" in str(activation)), normal(3, 200, seed=2)
    y = ACTIVATIONS[activation](gate.astype(float), up.astype(float))
    assert_close(ops.swiglu(gate, up, activation=activation, device=device), y, limit=1e-5)
    assert_quantises(
        ops.swiglu(gate, up, activation=activation, quantize="int8", device=device), y, "int8", 0
    )


def test_int4_from_pairs_that_are_not_aligned(device):
    wide = normal(3, 65, dtype=F16)
    x, values = to_device(wide, device)[:, 1:], wide[:, 1:].astype(float)
    assert_quantises(ops.quantize(x, "int4", 16), values, "int4", 16)
    assert_quantises(ops.rms_norm(x, quantize="int4", group=16), rms_norm(values), "int4", 16)
    assert_quantises(ops.swiglu(x, x, quantize="int4", group=16), silu(values) * values, "int4", 16)


def test_values_that_are_tiny_or_not_finite(device):
    up = np.ones((1, 128), np.float32)
    up[0, [3, 40]], up[0, 64:96] = (np.nan, -np.inf), 1e-38
    codes, scales = ops.swiglu(np.full_like(up, 64), up, quantize="int8", group=32, device=device)
    np.testing.assert_allclose(scales[0], np.array([np.nan, np.inf, 2.0**-100, 64]) / 127, rtol=1e-6)
    assert codes[0, 64:].tolist() == [0] * 32 + [127] * 32
    for group in (0, 32):
        assert np.isnan(ops.rms_norm(up, quantize="int8", group=group, device=device)[1]).all()


def test_no_rows_and_one_row(device):
    none, one = np.ones((0, 64), F16), np.float16([2, -1, 0])
    (codes, scales), total = ops.rms_norm(none, residual=none, quantize="int4", group=16, device=device)
    assert (codes.shape, scales.shape, total.shape) == ((0, 32), (0, 4), (0, 64))
    assert_quantises(ops.rms_norm(one, quantize=np.int8, device=device), rms_norm(one), "int8", 0)
    assert [a.shape for a in ops.swiglu(none, none, quantize="int8", device=device)] == [(0, 64), (0, 1)]


@pytest.mark.parametrize("kind", QUANTISED_X)
@pytest.mark.parametrize("leading", [(), (2, 9)], ids=str)
def test_linear_takes_the_pair(kind, leading, device):
    require(kind, device)
    w, x, bias = weight(kind).to(device), to_device(normal(*leading, K, dtype=BF16), device), normal(N)
    assert w.activations == QUANTISED_X[kind][1:]
    y = ops.linear(ops.quantize(x, *w.activations), w, bias)
    assert y.dtype == BF16
    np.testing.assert_array_equal(y.numpy(), ops.linear(x, w, bias).numpy())

    codes, group = w.activations
    pair = ops.rms_norm(x, quantize=codes, group=group)
    seen = values_of(pair[0].numpy()) * pair[1].numpy().repeat(group or K, -1)
    assert_close(
        ops.linear(pair, w, epilogue="relu", out_dtype="f32"), np.maximum(seen @ w.dequantize().T, 0), kind
    )


X = normal(2, K, dtype=F16)
CODES, SCALES = np.ones((2, K), np.int8), np.ones((2, 1), np.float32)


def test_a_weight_that_takes_no_pair_says_so():
    act_order = Weight.from_checkpoint(gptq()[0], GPTQ, activations="int8")
    for w in (weight("q4_k"), weight("awq"), act_order):
        assert w.activations is None
        with pytest.raises(UsageError, match="Pass x as floats"):
            ops.linear((CODES, SCALES), w)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rms_norm(X, group=32), "no effect without quantize"),
        (lambda: ops.swiglu(X, X, group=32), "no effect without quantize"),
        (lambda: ops.rms_norm(X, quantize="int8", out=X), "leave `out` out"),
        (lambda: ops.swiglu(X, X, quantize="int8", out=X), "leave `out` out"),
        (lambda: ops.rms_norm(X, quantize="f16"), "can be quantised to e4m3"),
        (lambda: ops.rms_norm(X, quantize="int8", group=48), "a power of two up to 512"),
        (lambda: ops.rms_norm(X[:, :255], quantize="int8", group=128), "a multiple of 4"),
        (lambda: ops.rms_norm(X[:, :255], quantize="int4"), "even lengths"),
        (lambda: ops.rms_norm(X, quantize="int8", residual_out=X), "residual must be an array"),
        (lambda: ops.swiglu(X, X[:1], quantize="int8"), "up must have shape"),
        (lambda: ops.swiglu(X, X, activation="gelu"), "from gate and up alone"),
        (lambda: ops.swiglu(X, X, activation="gate * up * alpha", quantize="int8"), "from gate and up alone"),
        (lambda: ops.swiglu(X, X, activation="relu(gate)"), "must use both"),
        (lambda: ops.linear((CODES, SCALES, X), weight("w8a8")), "not a tuple of 3"),
        (lambda: ops.linear((CODES, None), weight("w8a8")), "x_scales must be an array"),
        (lambda: ops.linear((CODES, SCALES), normal(N, K)), "needs a Weight with 8- or 4-bit"),
        (lambda: ops.linear((CODES, SCALES), weight("w4a4")), r'quantize\(x, "int4", group=64\)'),
        (lambda: ops.linear((CODES, SCALES[:1]), weight("w8a8")), r"float32 scales \(1, 1\)"),
        (lambda: ops.linear((CODES[:, :64], SCALES), weight("w8a8")), "for rows of 256"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call()
