"""Integer weights of 1 to 8 bits: packing, every main loop, GPTQ's 2 and 3 bits, and a rank's share."""

import numpy as np
import pytest

from ptxgen import UsageError, Weight, mixed, ops, shard_columns
from ptxgen.testing import assert_correct
from tests.unit.matmul.mixed_cases import build
from tests.unit.quantize import test_checkpoints as written
from tests.unit.quantize.cases import GPTQ, assert_close, gptq, normal
from tests.unit.quantize.test_packing import words

WIDTHS = (1, 2, 3, 5, 6, 7)
"""Other files test 4 and 8."""
MAIN_LOOPS = {
    "streaming": "mma,tile=8x16x1024,stages=3,swap",
    "simt": "fma,tile=2x8x16",
    "mma": "mma,tile=16x32x128,stages=3,part=16x16",
    "deep mma": "mma,tile=16x32x256,stages=2,part=16x32",
    "wgmma": "wgmma,tile=16x64x128,stages=3,swap",
    "deep wgmma": "wgmma,tile=8x64x256,stages=3,swap",
}
MAX_BITS = {"f16": 8, "bf16": 8, "int8": 8, "e4m3": 4, "int4": 4}
LOOPS_FOR = {
    **dict.fromkeys(("f16", "bf16"), ("streaming", "simt", "mma", "wgmma", "deep wgmma")),
    **dict.fromkeys(("int8", "e4m3"), ("streaming", "mma", "deep mma", "wgmma", "deep wgmma")),
    "int4": ("deep mma",),
}
QUICK = {(3, "streaming", "f16"), (1, "wgmma", "bf16"), (6, "mma", "int8")}
CASES = [(bits, loop, x) for x in MAX_BITS for bits in WIDTHS if bits <= MAX_BITS[x] for loop in LOOPS_FOR[x]]


@pytest.mark.parametrize(
    ("bits", "loop", "x"), [pytest.param(*c, marks=[pytest.mark.slow] * (c not in QUICK)) for c in CASES]
)
def test_every_width_on_every_main_loop(bits, loop, x, device):
    zeros = ("none", "int8", "f16")[(bits + len(loop)) % 3]
    k = 1152 if loop == "streaming" else 352
    layer = f"n=24,k={k},weights=int{bits},activations={x},group=64,zeros={zeros}"
    scale_first = x == "bf16" and loop == "deep wgmma"
    kernel = build(layer, MAIN_LOOPS[loop], "sm_90a", device, m=3, scale_first=scale_first)
    assert_correct(kernel, device, checks=())


@pytest.mark.parametrize("x", MAX_BITS)
@pytest.mark.parametrize("bits", range(1, 9))
def test_weights_are_stored_without_widening(bits, x):
    if bits > MAX_BITS[x]:
        with pytest.raises(UsageError, match=f"can hold int{bits} values"):
            mixed.Layer(weights=f"int{bits}", activations=x)
        return
    values = np.random.default_rng(bits).integers(-(1 << bits - 1), 1 << bits - 1, (3, 384))
    w = Weight.quantize(values, f"weights=int{bits},activations={x},scales=none")
    assert w.nbytes == values.size * bits // 8
    np.testing.assert_array_equal(w.dequantize(), values)


@pytest.mark.parametrize(
    ("bits", "error"), [(1, 0.62), (2, 0.5), (3, 0.21), (5, 0.05), (6, 0.025), (7, 0.013)]
)
def test_rounding_and_sharding(bits, error):
    matrix = normal(8, 256)
    w = Weight.quantize(matrix, f"weights=int{bits},group=64" + ",zeros=int8" * (bits > 1))
    assert np.linalg.norm(w.dequantize() - matrix) < error * np.linalg.norm(matrix)
    parts = [shard_columns(w, rank, 2).dequantize() for rank in range(2)]
    np.testing.assert_array_equal(np.hstack(parts), w.dequantize())


@pytest.mark.slow
@pytest.mark.parametrize("bits", WIDTHS)
def test_linear_and_embedding(bits, device):
    w = Weight.quantize(normal(40, 1024) / 32, f"weights=int{bits},group=128").to(device)
    x, ids = normal(70, 1024, dtype=np.float16), np.int32([39, 0, 7])
    for rows in (1, 20, 70):
        assert_close(ops.linear(x[:rows], w), x[:rows] @ w.dequantize().T)
    assert_close(ops.embedding(ids, w, out_dtype="f32"), w.dequantize()[ids], limit=1e-6)


@pytest.mark.parametrize(("bits", "writer"), [(b, w) for b in (2, 3) for w in ("v2", "field", "word")])
def test_gptq_of_2_and_3_bits(bits, writer):
    rng, half, g_idx = np.random.default_rng(0), 1 << bits - 1, np.arange(128) % 2
    q, zeros = rng.integers(0, 2 * half, (128, 32)), rng.integers(half - 1, half + 1, (2, 32))
    scales = rng.uniform(1, 2, zeros.shape).astype(np.float16)
    qzeros = words(zeros - (writer == "field"), bits).view(np.uint32)
    if writer == "word":
        qzeros -= np.uint32([0x55555555] if bits == 2 else [0x24924924, 0x92492492, 0x49249249])
    tensors = {"qweight": words(q.T, bits).T, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}
    config = GPTQ | {"bits": bits, "checkpoint_format": "gptq_v2" if writer == "v2" else "gptq"}
    meant = (q - zeros[g_idx]) * scales[g_idx].astype(np.float32)
    np.testing.assert_array_equal(Weight.from_checkpoint(tensors, config).dequantize(), meant.T)


def share_of(tensors, start, stop):
    """As tensor parallelism cuts a GPTQ layer along k: the tables stay whole."""
    return tensors | {
        "qweight": tensors["qweight"][start // 8 : stop // 8],
        "g_idx": tensors["g_idx"][start:stop],
    }


@pytest.mark.parametrize(
    ("act_order", "start", "stop"), [(True, 128, 256), (True, 64, 128), (False, 128, 256), (False, 96, 192)]
)
def test_one_ranks_share_of_a_gptq_layer(act_order, start, stop):
    (first, a), (second, b) = (gptq(seed=seed, act_order=act_order) for seed in (0, 1))
    shares = [share_of(tensors, start, stop) for tensors in (first, second)]
    for given, meant in ((shares[0], a), (shares, np.stack([a, b]))):
        np.testing.assert_array_equal(
            Weight.from_checkpoint(given, GPTQ).dequantize(), meant[..., start:stop]
        )


def test_a_share_multiplies(device):
    (tensors, meant), x = gptq(), normal(3, 128, dtype=np.float16)
    share, expected = share_of(tensors, 0, 128), x @ meant[:, :128].T
    assert_close(ops.linear(x, Weight.from_checkpoint(share, GPTQ).to(device)), expected)
    packed = mixed.from_checkpoint(share, GPTQ, sort_columns=True)
    kernel = build(packed.layer, MAIN_LOOPS["mma"], device=device, m=3)
    assert_close(kernel(x=x.take(packed.order, axis=1), **packed.buffers, device=device), expected)


def test_a_share_of_compressed_tensors():
    rng = np.random.default_rng(0)
    q, scales, g_idx = rng.integers(-4, 4, (8, 96)), normal(8, 4), rng.permutation(256)[:96] // 64
    tensors = {"weight_packed": words(q + 4, 3), "weight_shape": np.array(q.shape)}
    tensors |= {"weight_scale": scales, "weight_g_idx": g_idx}
    w = Weight.from_checkpoint(tensors, written.compressed(num_bits=3, group_size=64))
    np.testing.assert_array_equal(w.dequantize(), np.float32(q) * scales[:, g_idx])
