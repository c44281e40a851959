"""Packed weights against the arrays that they came from, with no help from the kernel's own reference."""

import ml_dtypes
import numpy as np
import pytest

from ptxgen import UsageError, compare, mixed
from ptxgen.registry.quantize.reference import plain_arrays
from tests.unit.matmul.mixed_cases import MMA, build, each_scheme

N, K, GROUP = 24, 256, 64
ONES = {4: 0x11111111, 8: 0x01010101}
X = np.random.default_rng(1).standard_normal((5, K)).astype(np.float16)


@each_scheme
def test_plain_arrays(scheme):
    rng, layer = np.random.default_rng(0), mixed.Layer.parse(f"n=131,k=200,{scheme}")
    arrays, x = plain_arrays(layer, rng), rng.integers(-8, 8, (3, 200))

    def spread(table, rows, columns):
        return np.repeat(np.repeat(table, rows, 0), columns or 200, 1)[:131, :200]

    scales = spread(arrays["scales"], layer.block, layer.group)
    if layer.scales in ("f16", "bf16"):
        scales = scales.astype(np.float16 if layer.scales == "f16" else ml_dtypes.bfloat16)
    zeros = spread(arrays["zeros"], layer.block, layer.group) if "zeros" in arrays else 0
    w = (arrays["weights"].astype(float) - zeros) * scales.astype(float) * arrays.get("tensor_scale", 1)
    inputs = {"x": mixed.pack_int4(x) if layer.activations == "int4" else x.astype(layer.x.stored.numpy)}
    if layer.scales_x:
        inputs["x_scales"] = rng.uniform(1, 2, (3, layer.groups(layer.x_group))).astype(np.float32)
        x = x * spread(inputs["x_scales"], 1, layer.x_group)
    kernel = build(layer, MMA, m=3)
    y = kernel(**inputs, **mixed.pack(layer, **arrays), device="sim")
    assert compare(y, x @ w.T + arrays.get("bias", 0), kernel.limits["y"]).ok


def words(values, bits, order=None):
    """Each row's values in int32 words: field i holds value `order[i]`."""
    ordered = values.reshape(len(values), -1, len(order))[..., order] if order else values
    stream = (ordered[..., None] >> np.arange(bits) & 1).reshape(len(values), -1)
    padded = np.ascontiguousarray(np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))))
    return np.packbits(padded, axis=1, bitorder="little").view(np.int32)


def quantised(bits):
    """Unsigned `[k, n]` weights, with `[groups, n]` zero points and scales."""
    rng, table = np.random.default_rng(bits), (K // GROUP, N)
    scales = rng.uniform(0.01, 0.02, table).astype(np.float16)
    return rng.integers(0, 1 << bits, (K, N)), rng.integers(0, 1 << bits, table), scales


def assert_multiplies(packed, w, device, bias=0):
    x = X if packed.order is None else np.ascontiguousarray(X[:, packed.order])
    y = build(packed.layer, MMA, device=device, m=5)(x=x, **packed.buffers, device=device)
    assert compare(y, X.astype(float) @ w + bias, 2e-3).ok


@pytest.mark.parametrize(("bits", "v2", "act_order"), [(4, False, False), (4, True, True), (8, False, True)])
def test_gptq(bits, v2, act_order, device):
    q, zeros, scales = quantised(bits)
    g_idx = (np.random.default_rng(2).permutation(K) if act_order else np.arange(K)) // GROUP
    tensors = words(q.T, bits).T, words(zeros, bits) - (0 if v2 else ONES[bits]), scales, g_idx
    packed = mixed.from_gptq(*tensors, bits=bits, group_size=GROUP, v2=v2, v1_zeros="word", sort_columns=True)
    assert (packed.order is not None) == act_order
    assert_multiplies(packed, (q - zeros[g_idx]) * scales[g_idx].astype(float), device)


def test_symmetric_gptq_needs_no_zero_points():
    q, _, scales = quantised(4)
    packed = mixed.from_gptq(
        words(q.T, 4).T, np.full((1, N // 8), 0x77777777, np.int32), scales[:1], group_size=-1
    )
    assert packed.layer == mixed.Layer(N, K)
    assert_multiplies(packed, (q - 8) * scales[0].astype(float), "sim")


def test_awq(device):
    (q, zeros, scales), order, bias = quantised(4), [0, 2, 4, 6, 1, 3, 5, 7], np.arange(N, dtype=np.float16)
    packed = mixed.from_awq(words(q, 4, order), words(zeros, 4, order), scales, bias, group_size=GROUP)
    groups = np.arange(K) // GROUP
    assert_multiplies(packed, (q - zeros[groups]) * scales[groups].astype(float), device, bias)


def test_mxfp4_as_checkpoints_hold_it():
    layer = mixed.Layer(1, 32, "e2m1", scales="e8m0", group=32)
    stored = mixed.pack(layer, np.full((1, 16), 0xF1, np.uint8), np.array([[124]], np.uint8))
    plain = mixed.pack(layer, [[0.5, -6] * 16], [[0.125]])
    assert all(np.array_equal(stored[name], plain[name]) for name in ("w", "scales"))


@pytest.mark.parametrize(
    ("layer", "arrays", "reason"),
    [
        ("", ([[0, 8]], [[1]]), r"weights\[0, 1\] is 8, .* from -8 to 7"),
        ("weights=int8", (np.array([[0, 200]], np.uint8), [[1]]), "is 200"),
        ("weights=e2m1", ([[0, 5]], [[1]]), "is 5"),
        ("weights=e4m3", ([[np.nan, 0]], [[1]]), "is nan"),
        ("", ([[0, 0]], [[1e6]]), "no finite value of f16"),
        ("", ([[0, 0]], [[1e-9]]), r"scales\[0, 0\] is 1e-09"),
        ("scales=e8m0", ([[0, 0]], [[3]]), "e8m0"),
        ("zeros=int8", ([[0, 0]], [[1]], [[0.5]]), r"zeros\[0, 0\] is 0.5"),
        ("", ([[0], [0]], [[1]]), r"shape \(1, 2\)"),
        ("", ([[0, 0]],), "give scales"),
        ("", ([[0, 0]], [[1]], [[0]]), "omit zeros"),
        ("", ("text", [[1]]), "real numbers"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(layer, arrays, reason):
    with pytest.raises(UsageError, match=reason):
        mixed.pack(f"n=1,k=2,{layer}", *arrays)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"g_idx": np.arange(K) % 4}, "act-order"),
        ({"g_idx": np.arange(K) // 32}, "check group_size"),
        ({"group_size": 128}, "in groups of 128"),
        ({"bits": 5}, "2, 3, 4 and 8 bits"),
        ({"bits": 8}, "must have the shape"),
        ({"qweight": np.zeros((32, N))}, "matrix of int32"),
        ({"n": 8}, "the checkpoint decides n"),
    ],
)
def test_checkpoints_that_do_not_fit_are_refused(changes, reason):
    q, zeros, scales = quantised(4)
    tensors = {"qweight": words(q.T, 4).T, "qzeros": words(zeros, 4), "scales": scales, "group_size": GROUP}
    with pytest.raises(UsageError, match=reason):
        mixed.from_gptq(**tensors | changes, v2=True)
