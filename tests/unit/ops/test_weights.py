"""Every kind of `Weight` in `ops.linear`, `ops.embedding` and `ops.moe`."""

from dataclasses import replace

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, Weight, ops, to_device
from ptxgen import epilogue as ep
from ptxgen.registry.ops import dispatch
from ptxgen.registry.ops.configs import ROW_CLASSES
from ptxgen.registry.quantize.weight import layer_in, scheme_of, stored_in, weight_of
from tests.unit.quantize.cases import (
    BF16,
    GPTQ,
    KINDS,
    QUANTISED_X,
    K,
    N,
    as_seen,
    assert_close,
    gptq,
    normal,
    product,
    require,
    weight,
)

F16 = np.float16
each_kernel = pytest.mark.parametrize(
    ("kind", "rows"), [("q4_k", 3), ("q4_k", 20), ("f16", 3), ("f16", 20), ("w4a16", 3), ("w4a8", 20)]
)


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("leading", "dtype"), [((), np.float32), ((1,), F16), ((2, 9), BF16)], ids=str)
def test_linear(kind, leading, dtype, device):
    require(kind, device)
    x, bias, residual = normal(*leading, K, dtype=dtype), normal(N), normal(*leading, N, dtype=dtype)
    y = ops.linear(x, weight(kind).to(device), bias, residual=residual)
    assert y.dtype == dtype
    assert_close(y, product(x, kind) + bias + residual, kind)


@pytest.mark.parametrize("kind", ["q4_k", "nvfp4", "act_order", "w4a8"])
def test_no_rows(kind, device):
    assert ops.linear(normal(0, K), weight(kind), device=device).shape == (0, N)


def test_rows_of_f32_keep_their_range(device):
    x = normal(3, K) * np.float32([[1e30], [0], [1e-30]])
    assert_close(ops.linear(x, weight("awq"), device=device), product(x, "awq"))


def test_a_checkpoints_bias_is_the_default(device):
    (tensors, meant), x, bias = gptq(act_order=False), normal(2, K, dtype=BF16), 1e5 * normal(N)
    w = Weight.from_checkpoint(tensors | {"bias": bias}, GPTQ).to(device)
    plain = x.astype(float) @ meant.T
    assert_close(ops.linear(x, w, epilogue="relu", out_dtype="f32"), np.maximum(plain + bias, 0), limit=1e-5)
    assert_close(ops.linear(x, w, bias / 1e5), plain + bias / 1e5)


@each_kernel
def test_an_epilogue_with_operands_and_several_outputs(kind, rows, device):
    def fused(acc, alpha, gain: ep.PerRow, skip: ep.Tensor):
        h = ep.relu(acc * gain) * alpha
        return {"y": h + skip, "total": ep.sum(h, axis=1)}

    x, bias, gain, skip = normal(rows, K, dtype=F16), normal(N), normal(rows), normal(rows, N, dtype=F16)
    operands = {"alpha": 0.5, "gain": gain, "skip": skip, "residual": skip.astype(np.float32)}
    y, total = ops.linear(x, weight(kind), bias, epilogue=fused, out_dtype="f32", device=device, **operands)
    h = np.maximum((product(x, kind) + bias) * gain[:, None], 0) / 2
    assert y.dtype == np.float32
    assert_close(y, h + skip + skip)
    assert_close(total, h.sum(1))


@each_kernel
def test_a_gated_epilogue_pairs_the_rows_of_w(kind, rows, device):
    x, bias = normal(rows, K, dtype=F16), normal(N)
    acc = product(x, kind) + bias
    y = ops.linear(x, weight(kind), bias, epilogue="swiglu", device=device)
    assert_close(y, silu(acc[:, ::2]) * acc[:, 1::2])


@pytest.mark.parametrize("rows", [2, 20])
def test_stored_rows_take_an_epilogue_that_places_bias_and_residual_itself(rows, device):
    q8_0, x, bias, residual = ptxgen.FORMATS["q8_0"], normal(rows, K), normal(N), normal(rows, N)
    w, out = q8_0.encode(normal(N, K, seed=2)), np.empty((rows, N), F16)
    epilogue = "relu(acc + residual) * bias"
    ops.linear(x, w, bias, format="q8_0", residual=residual, epilogue=epilogue, out=out, device=device)
    assert_close(out, np.maximum(x @ q8_0.decode(w).T + residual, 0) * bias)


@pytest.mark.parametrize(("kind", "rows"), [("w4a16", 3), ("awq", 20), ("act_order", 3), ("w4a8", 20)])
def test_strided_rows_in_place(kind, rows, device):
    wide_x, wide_y = normal(rows, K + 64, dtype=F16), normal(rows, 64, dtype=F16)
    x, y = to_device(wide_x, device)[:, 64:], to_device(wide_y, device)
    ops.linear(x, weight(kind).to(device), residual=y[:, 8:48], out=y[:, 8:48], constant_weights=True)
    expected = wide_y.astype(float)
    expected[:, 8:48] += product(wide_x[:, 64:], kind)
    assert_close(y, expected)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("q4_k", F16), ("f16", F16), ("f16", np.float32), ("w4a16", F16), ("w4a8", np.float32)],
)
def test_batch_invariance(kind, dtype, device):
    x, w = normal(70, K, dtype=dtype), weight(kind).to(device)
    whole = ops.linear(x, w, batch_invariant=True, out_dtype="f32")
    assert_close(whole, product(x, kind))
    for rows in (slice(69, 70), slice(3, 20)):
        np.testing.assert_array_equal(
            ops.linear(x[rows], w, batch_invariant=True, out_dtype="f32"), whole[rows]
        )


def blank_weight(kind, n, k):
    """A small weight's scheme at any size. Its pages of zeros are never touched."""
    small = stored_in(weight(kind))
    if not (layer := layer_in(small.scheme)):
        return Weight(np.zeros((n, small.w.shape[1] * k // K), small.w.dtype), kind)
    large = small.map(lambda array: np.zeros((n, array.shape[1] * k // K), array.dtype))
    return weight_of(large._replace(scheme=scheme_of(replace(layer, n=n, k=k))))


@pytest.mark.parametrize("kind", ["f16", "q4_k", "w4a16"])
@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)])
def test_at_most_12_kernels_serve_a_shape_of_llama_3_8b(n, k, kind, monkeypatch):
    """Only the choices are made here: the products themselves would take minutes to simulate."""
    chosen = set()

    def note(name, parameters, target):
        chosen.add((name, parameters))
        raise InterruptedError

    monkeypatch.setattr(dispatch, "_load", note)
    x, w = np.zeros((4096, k), F16), blank_weight(kind, n, k)
    edges = [rows + past for rows in ROW_CLASSES if rows < 4096 for past in (0, 1)]
    for rows in {*edges, *range(1, 4097, 39)}:
        with pytest.raises(InterruptedError):
            ops.linear(x[:rows], w, device="sim")
    assert 1 < len(chosen) <= 12


@pytest.mark.parametrize("kind", KINDS)
def test_embedding(kind, device):
    w, ids = weight(kind), np.array([[3, N - 1, -1], [0, N, 3]])
    expected = np.pad(w.dequantize(), (0, 1))[ids, :K]
    assert_close(ops.embedding(ids, w.to(device)), expected, limit=1e-6 if kind != "f16" else 0)
    out = np.empty((2, 3, K), BF16)
    assert ops.embedding(ids, w, out=out, device=device) is out
    assert_close(out, expected)


def routing(tokens, experts=3):
    ids = np.random.default_rng(0).integers(0, experts, (tokens, 2))
    ids[1:3, 0] = [-1, experts][: max(tokens - 1, 0)]
    return ids, abs(normal(tokens, 2)) + 0.1


def mixture(x, ids, shares, matrices, kinds, biases=(0, 0, 0)):
    gate, up, down = (w.dequantize() for w in matrices)
    biases, y = [np.broadcast_to(b, w.shape[:2]) for b, w in zip(biases, matrices, strict=True)], 0
    for e in range(len(gate)):
        hidden = silu(as_seen(x, kinds[0]) @ gate[e].T + biases[0][e])
        hidden *= as_seen(x, kinds[1]) @ up[e].T + biases[1][e]
        result = as_seen(hidden.astype(np.float32), kinds[2]) @ down[e].T + biases[2][e]
        y = y + (shares * (ids == e)).sum(1, keepdims=True) * result
    return y


@pytest.mark.parametrize(
    ("kinds", "tokens", "dtype"),
    [
        ("q4_k", 1, F16),
        ("f16", 4, F16),
        ("mxfp4", 1, BF16),
        ("nvfp4", 5, np.float32),
        ("awq", 9, F16),
        ("act_order", 5, F16),
        ("block_fp8", 5, F16),
        ("q4_k w4a8 fp8", 5, F16),
        ("awq q4_k q4_k", 5, BF16),
    ],
    ids=str,
)
def test_moe(kinds, tokens, dtype, device):
    kinds = (kinds.split() * 3)[:3]
    require(kinds[0], device)
    hidden = 256 if kinds[2] == "q4_k" else 128
    shapes = [(3, hidden, K), (3, hidden, K), (3, N, hidden)]
    matrices = [
        weight(kind, *shape, seed=i) for i, (kind, shape) in enumerate(zip(kinds, shapes, strict=True))
    ]
    x, (ids, shares) = normal(tokens, K, dtype=dtype), routing(tokens)
    y = ops.moe(*(to_device(a, device) for a in (x, ids, shares)), *(w.to(device) for w in matrices))
    assert y.dtype == dtype
    # A hidden value near a tie may round to either code.
    limit = 2e-2 if kinds[2] in QUANTISED_X else 2e-3
    assert_close(y, mixture(x, ids, shares, matrices, kinds), limit=limit)


def test_moe_adds_a_checkpoints_biases(device):
    biases = [normal(3, 64, seed=seed) for seed in range(3)]
    matrices = [
        Weight.from_checkpoint([gptq(64, 64, e)[0] | {"bias": bias[e]} for e in range(3)], GPTQ)
        for bias in biases
    ]
    x, (ids, shares) = normal(4, 64, dtype=F16), routing(4)
    y = ops.moe(x, ids, shares, *matrices, device=device)
    assert_close(y, mixture(x, ids, shares, matrices, [""] * 3, biases))


def test_moe_has_no_f16_intermediate_to_overflow(device):
    ones, small = (
        Weight.quantize(np.full((1, 32, 32), v), "weights=e2m1,scales=f32") for v in (3, 3 / 2**20)
    )
    x, ids, shares = np.full((2, 32), 8, F16), np.zeros((2, 1), np.int32), np.ones((2, 1), np.float32)
    assert_close(ops.moe(x, ids, shares, ones, ones, small, device=device), np.full((2, 32), 54.0))


X, IDS, SHARES = normal(2, K, dtype=F16), *routing(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((lambda kind=kind: ops.linear(X[:, :64], weight(kind)), "w has rows of 256") for kind in KINDS),
        *((lambda kind=kind: ops.linear(X, weight(kind, 3, N, K)), "axis of experts") for kind in KINDS),
        (lambda: ops.linear(X.astype(np.int8), weight("awq")), "x must hold float32"),
        (lambda: ops.linear([1.0], weight("awq")), "x must be an array"),
        (lambda: ops.linear(X, weight("q4_k"), format="q4_k"), "knows its own format"),
        (lambda: ops.linear(X, weight("awq"), normal(3)), r"bias must have shape \(40,\)"),
        (lambda: ops.linear(X, weight("awq"), out_dtype="int8"), "out_dtype is f32, f16 or bf16"),
        (lambda: ops.linear(X, weight("awq"), arithmetic="f32"), "needs tensor cores"),
        (lambda: ops.linear(X, weight("awq"), epilogue="bias_gelu"), "pass `bias=`"),
        (lambda: ops.linear(X, weight("q4_k"), fromat="q4_k"), "`fromat` is not an option"),
        (
            lambda: ops.linear(X, weight("awq"), epilogue="scales: PerRow; acc * scales", scales=X[:, 0]),
            "its own",
        ),
        (lambda: ops.embedding(IDS, weight("awq", 3, N, K)), "axis of experts"),
        (lambda: ops.moe(X, IDS, SHARES, *[weight("awq")] * 3), r"must be \[experts"),
        (lambda: ops.moe(X, IDS, SHARES, *[weight("awq", 3, N, K)] * 3), "w_down has rows of 256"),
        (lambda: ops.moe(X, IDS, SHARES, *[np.zeros((3, 8, 144), np.uint8)] * 3), "say how it is quantised"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call()
