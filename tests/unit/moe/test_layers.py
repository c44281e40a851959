"""`ops.moe`. `tests/unit/ops/test_weights.py` has it on each kind of `Weight`."""

import numpy as np
import pytest

from ptxgen import UsageError, Weight, compare, ops, to_device
from ptxgen.checking import F16_LIMIT
from ptxgen.formats import FORMATS
from ptxgen.registry.ops import dispatch
from tests.unit.quantize.cases import BF16, QUANTISED_X, assert_close, normal, require, weight

few_or_many = pytest.mark.parametrize("tokens", [3, 12])


def layer(tokens, format="q4_k", down_format="q5_0", experts=3, hidden=256, inner=64):
    rng = np.random.default_rng(0)
    arrays = {"x": rng.standard_normal((*tokens, hidden), np.float32)}
    arrays["ids"] = rng.integers(-1, experts + 1, (*tokens, 3), np.int32)
    arrays["weights"] = rng.random((*tokens, 3), np.float32)
    for name, own, n, k in [
        ("w_gate", format, inner, hidden),
        ("w_up", format, inner, hidden),
        ("w_down", down_format, hidden, inner),
    ]:
        arrays[name] = np.stack([FORMATS[own].random(rng, n, k) for _ in range(experts)])
    return arrays, {"format": format, "down_format": down_format}


def moe_in_numpy(x, ids, weights, w_gate, w_up, w_down, format, down_format):
    y = np.zeros(x.shape)
    for expert in range(len(w_gate)):
        gate, up = (x.astype(float) @ FORMATS[format].decode(w[expert]).T for w in (w_gate, w_up))
        share = np.where(ids == expert, weights, 0).sum(-1, keepdims=True)
        y += share * ((gate / (1 + np.exp(-gate)) * up) @ FORMATS[down_format].decode(w_down[expert]).T)
    return y


@pytest.mark.parametrize(
    "tokens, format", [((), "q4_k"), ((0,), "q4_k"), ((2, 5), "q4_k"), ((3,), "f16")], ids=str
)
def test_a_whole_layer(tokens, format, device):
    arrays, formats = layer(tokens, format)
    assert compare(ops.moe(**arrays, **formats, device=device), moe_in_numpy(**arrays, **formats), F16_LIMIT)


def test_one_token_on_arrays_that_stay_on_the_device(device):
    """The down product reads its weights early, though nobody has declared them constant."""
    arrays, formats = layer((1,), "q8_0", hidden=32, inner=32)
    arrays["ids"][:] = 2, 0, 1
    y = ops.moe(**{name: to_device(array, device) for name, array in arrays.items()}, **formats)
    assert compare(y.numpy(), moe_in_numpy(**arrays, **formats), F16_LIMIT)


def test_tokens_that_seldom_share_an_expert_get_a_pass_each(device, launches):
    arrays, formats = layer((3,), experts=16)
    assert compare(ops.moe(**arrays, **formats, device=device), moe_in_numpy(**arrays, **formats), F16_LIMIT)
    assert [parameters["config"].tile_m for _, parameters, _ in launches] == [1, 1]


@pytest.mark.parametrize("tokens", [1, 3])
def test_f16_arithmetic_keeps_small_activations_beside_an_outlier(tokens, device):
    arrays, formats = layer((tokens,), "q8_0", experts=16)
    arrays["x"][:, 5] = 1e4
    for name in ("w_gate", "w_up"):
        arrays[name][..., 2 + 5] = 0  # This is the sixth code of each row's first block.
    y = ops.moe(**arrays, **formats, arithmetic="f16", device=device)
    assert compare(y, moe_in_numpy(**arrays, **formats), F16_LIMIT)
    with pytest.raises(UsageError, match="arithmetic"):
        ops.moe(**arrays, **formats, arithmetic="f32", device=device)


@pytest.mark.parametrize("tokens", [1, 5])
def test_int64_ids_too_large_for_int32_add_nothing(tokens, device):
    arrays, formats = layer((tokens,))
    wide = np.where(np.arange(3) == 1, 2**32, arrays["ids"].astype(np.int64) % 3)
    expected = moe_in_numpy(**arrays | {"ids": np.where(wide > 2, -1, wide)}, **formats)
    assert compare(ops.moe(**arrays | {"ids": wide}, **formats, device=device), expected, F16_LIMIT)


@pytest.mark.parametrize(
    "name, change, reason",
    [
        ("ids", lambda ids: ids[0], "top_k"),
        ("ids", lambda ids: ids.astype(np.int16), "int32"),
        ("w_down", lambda w: w[:2], "experts"),
        ("w_down", lambda w: w[..., :22], "w_down has rows of 32"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused(name, change, reason):
    arrays, formats = layer((1, 2))
    with pytest.raises(UsageError, match=reason):
        ops.moe(**arrays | {name: change(arrays[name])}, **formats, device="sim")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def swiglu(gate, up):
    return gate * sigmoid(gate) * up


def routing(tokens, experts=2):
    rng = np.random.default_rng(tokens)
    return rng.integers(-1, experts, (tokens, 2), np.int32), rng.random((tokens, 2), np.float32) + 0.1


def expected(x, ids, weights, gate, up, down, activation=swiglu, biases=(0, 0, 0)):
    """From the matrices' values. Each expert's results are `[experts, tokens, ·]`."""
    x, biases = x.astype(float), [np.asarray(b, float)[:, None] if np.ndim(b) else 0 for b in biases]
    hidden = activation(*(x @ w.mT + b for w, b in zip((gate, up), biases, strict=False) if w is not None))
    shares = np.stack([np.where(ids == e, weights, 0).sum(-1, keepdims=True) for e in range(len(gate))])
    return (shares * (hidden @ down.mT + biases[2])).sum(0)


@pytest.fixture
def launches(monkeypatch):
    """For each launch of an op: the kernel's name, its parameters, and the manifest's count of steps."""
    seen, launch = [], dispatch._Route.launch

    def watched(route, *arguments):
        name, parameters, _ = route._request
        seen.append((name, dict(parameters), len(route._kernel.manifest.steps)))
        return launch(route, *arguments)

    monkeypatch.setattr(dispatch._Route, "launch", watched)
    return seen


@pytest.mark.parametrize(
    "kind, arrangement, tokens",
    [
        ("awq", "halves", 3),
        ("awq", "alternate", 12),
        ("nvfp4", "alternate", 3),
        ("nvfp4", "up first", 12),
        ("block_fp8", "alternate", 3),
        ("act_order", "halves", 3),
        ("q4_k", "halves", 12),
        ("q4_k", "alternate", 1),
        ("f16", "halves", 3),
        ("f16", "alternate", 12),
    ],
)
def test_gate_and_up_in_one_array(kind, arrangement, tokens, device, launches):
    require(kind, device)
    fused, down = weight(kind, 2, 64, 256), weight("f16", 2, 24, 32)
    x, bias, (ids, shares) = normal(tokens, 256, dtype=np.float16), normal(2, 64, seed=3), routing(tokens)
    slices = {
        "halves": (slice(32), slice(32, None)),
        "up first": (slice(32, None), slice(32)),
        "alternate": (slice(None, None, 2), slice(1, None, 2)),
    }[arrangement]
    w, b = fused.to(device), to_device(bias, device)
    arrays = [to_device(array, device) for array in (x, ids, shares)]
    y = ops.moe(*arrays, *(w[:, s] for s in slices), down.to(device), "swiglu", *(b[:, s] for s in slices))
    matrices, biases = [fused.dequantize()[:, s] for s in slices], [*(bias[:, s] for s in slices), 0]
    reference = expected(x, ids, shares, *matrices, down.dequantize(), biases=biases)
    assert_close(y, reference, limit=6e-2 if kind in QUANTISED_X else 2e-3)
    first = next(options for name, options, _ in launches if name == "ExpertMatmul")
    assert first["gate_up"] == arrangement.replace("up first", "halves")


@pytest.mark.parametrize(
    "kind, dtype",
    [
        ("q4_k", np.float32),
        ("awq", np.float16),
        ("mxfp4", BF16),
        ("w8a8", BF16),
        ("f16", np.float16),
        ("f16", np.float32),
    ],
)
def test_few_tokens_take_two_launches(kind, dtype, device, launches):
    gate, up, down = (weight(kind, 2, 256, 256, seed=seed) for seed in range(3))
    x, (ids, shares) = normal(8, 256, dtype=dtype), routing(8)
    residual, biases = normal(8, 256, dtype=dtype, seed=5), [normal(2, 256, seed=s) for s in (6, 7, 8)]
    y = ops.moe(x, ids, shares, gate, up, down, "swiglu", *biases, residual, device=device)
    assert [(name, steps) for name, _, steps in launches] == [("ExpertMatmul", 1)] * 2
    values = (w.dequantize() for w in (gate, up, down))
    reference = expected(x, ids, shares, *values, biases=biases) + residual.astype(float)
    assert_close(y, reference, limit=2e-2 if kind in QUANTISED_X else 2e-3)


def clamped(gate, up):
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)


@few_or_many
@pytest.mark.parametrize(
    "activation, function",
    [
        ("clamped_swiglu", clamped),
        ("relu(gate) * up", lambda gate, up: np.maximum(gate, 0) * up),
        ("squared_relu", lambda acc: np.maximum(acc, 0) ** 2),
    ],
)
def test_activations_biases_and_a_residual_in_place(activation, function, tokens, device):
    gate, up, down = weight("awq", 2, 64, 64), weight("q8_0", 2, 64, 64), weight("awq", 2, 64, 64, seed=2)
    x, (ids, shares), residual = 6 * normal(tokens, 64), routing(tokens), normal(tokens, 64, seed=4)
    biases, out = [normal(2, 64, seed=seed) for seed in (5, 6, 7)], residual.copy()
    if activation == "squared_relu":
        up = biases[1] = None
    assert ops.moe(x, ids, shares, gate, up, down, activation, *biases, out, out=out, device=device) is out
    values = (w and w.dequantize() for w in (gate, up, down))
    assert_close(out, expected(x, ids, shares, *values, function, biases) + residual, limit=2e-3)


@few_or_many
def test_a_rank_that_nobody_chose_gives_the_residual(tokens, device):
    w, residual = weight("awq", 2, 64, 64), normal(tokens, 64, dtype=BF16)
    ids, shares = np.full((tokens, 2), -1, np.int32), np.full((tokens, 2), np.nan, np.float32)
    y = ops.moe(residual, ids, shares, w, w, w, down_bias=normal(2, 64), residual=residual, device=device)
    assert np.array_equal(y, residual)


def test_a_slice_of_a_weight_has_those_rows():
    for kind in ("q4_k", "awq", "block_fp8", "act_order"):
        w = weight(kind, 2, 64, 256)
        for rows in (slice(16, 48), slice(1, None, 2), slice(-16, None)):
            np.testing.assert_array_equal(w[:, rows].dequantize(), w.dequantize()[:, rows])
    assert weight("awq", 64, 256)[:32].shape == (32, 256)


W, X, ROUTING = weight("awq", 2, 64, 64), normal(1, 64), routing(1)


@pytest.mark.parametrize(
    "call, reason",
    [
        (lambda: W[0], "only by rows"),
        (lambda: W[:, :, :32], "only by rows"),
        (lambda: W[:, 8:24], "whole 16s"),
        (lambda: W[:, 64:], "at least one row"),
        (lambda: ops.moe(X, *ROUTING, W, None, W, device="sim"), "pass its two slices"),
        (lambda: ops.moe(X, *ROUTING, W, W, W, "relu", device="sim"), "gate and up"),
        (lambda: ops.moe(X, *ROUTING, W, None, W, "relu", up_bias=normal(2, 64)), "needs w_up"),
        (lambda: ops.moe(X, *ROUTING, W, W, W, gate_bias=normal(64)), r"gate_bias must have shape \(2, 64\)"),
        (lambda: ops.moe(X, *ROUTING, W, W, W, residual=normal(2, 64), device="sim"), "residual"),
        (lambda: ops.moe(X, *ROUTING, W, W[:, :32], W), "alike"),
    ],
)
def test_bad_calls_are_refused(call, reason):
    with pytest.raises(UsageError, match=reason):
        call()


@pytest.mark.parametrize("largest, is_modest", [(1.0, True), (2.0**40, False), (2.0**-110, False)])
def test_mxfp4_is_right_whatever_its_scales(largest, is_modest, device):
    w = Weight.quantize(normal(16, 64) * np.repeat([largest, 0], 32), "weights=e2m1,scales=e8m0,group=32")
    assert ("modest_scales" in repr(w)) == is_modest
    x = normal(3, 64, dtype=BF16)
    assert_close(ops.linear(x, w, device=device), x.astype(float) @ w.dequantize().astype(float).T)
