"""Checkpoints whose bytes are made here as their writers make them, against the weights that they mean."""

import warnings

import ml_dtypes
import numpy as np
import pytest

from ptxgen import UsageError, compare, mixed
from tests.unit.matmul.mixed_cases import MMA, build
from tests.unit.quantize.test_packing import GROUP, ONES, K, N, assert_multiplies, quantised, words

E4M3 = ml_dtypes.float8_e4m3fn
W = np.random.default_rng(3).normal(0, 0.02, (N, K))
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def compressed(**scheme):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}


def spread(table, rows, columns):
    return np.repeat(np.repeat(table.astype(float), rows, 0), columns, 1)[:N, :K]


def amax(rows, columns):
    padded = np.pad(abs(W), ((0, -N % rows), (0, 0)))
    return padded.reshape(-1, rows, K // columns, columns).max((1, 3))


def fp4(values):
    """The bytes of the nearest e2m1 values, the even column in the low half, and those values."""
    rounded = values.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    codes = rounded.view(np.uint8)
    return codes[..., 1::2] << 4 | codes[..., ::2], rounded.astype(float)


def nvfp4():
    """The bytes of weights and scales, the factor of the whole tensor, and the weights that they mean."""
    factor = np.float32(abs(W).max() / (6 * 448))
    scales = (amax(1, 16) / 6 / factor).astype(E4M3)
    packed, values = fp4(W / (spread(scales, 1, 16) * factor))
    return packed, scales, factor, values * spread(scales, 1, 16) * factor


def mxfp4():
    exponents = np.floor(np.log2(amax(1, 32))) - 2
    packed, values = fp4(W / spread(2**exponents, 1, 32))
    return packed, (exponents + 127).astype(np.uint8), values * spread(2**exponents, 1, 32)


def fp8(rows, columns):
    scales = (amax(rows, columns) / 448).astype(np.float32)
    weights = (W / spread(scales, rows, columns)).astype(E4M3)
    return weights, scales, weights.astype(float) * spread(scales, rows, columns)


def assert_reads(tensors, config, w, **keywords):
    assert_multiplies(mixed.from_checkpoint(tensors, config, **keywords), w.T, "sim", tensors.get("bias", 0))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour(bits):
    half = 1 << bits - 1
    qzeros = words(np.array([[half, 0, *[half] * 6]]), bits) - ONES[bits]
    with pytest.warns(UserWarning, match="v1_zeros"):
        packed = mixed.from_gptq(words(np.full((8, 128), half), bits).T, qzeros, np.ones((1, 8)), bits=bits)
    y = build(packed.layer, MMA, m=1)(x=np.ones((1, 128), np.float16), **packed.buffers, device="sim")
    assert y.tolist() == [[0, 128 * half, 0, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("writer", ["word", "field", "v2", "no zero is 0"])
def test_gptq_zero_points(writer, bits):
    q, zeros, scales = quantised(bits)
    zeros[0, :6], zeros[1, ::2], zeros[1, 1::2] = 0, 0, 1  # a borrow runs on through both 0 and 1
    config, keywords = GPTQ | {"bits": bits}, {"v1_zeros": writer} if writer in ("word", "field") else {}
    if writer == "v2":
        qzeros, config["checkpoint_format"] = words(zeros, bits), "gptq_v2"
    elif writer == "word":
        qzeros = words(zeros, bits) - ONES[bits]
    else:
        zeros = zeros if writer == "field" else zeros.clip(1)
        qzeros = words((zeros - 1) % (1 << bits), bits)
    tensors = {"qweight": words(q.T, bits).T, "qzeros": qzeros, "scales": scales}
    with warnings.catch_warnings(action="error"):
        packed = mixed.from_checkpoint(tensors, config, **keywords)
    assert (packed.buffers["zeros"][:, :N] == zeros - (1 << bits - 1)).all()


def test_awq_under_its_layers_names():
    (q, zeros, scales), order = quantised(4), [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": words(q, 4, order), "qzeros": words(zeros, 4, order), "scales": scales}
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}
    named = {f"model.layers.0.mlp.up_proj.{name}": tensor for name, tensor in tensors.items()}
    assert_reads(named, config, (q.T - spread(zeros.T, 1, GROUP)) * spread(scales.T, 1, GROUP))


@pytest.mark.parametrize("as_bytes", [False, True])
def test_the_global_scale_of_compressed_tensors_divides(as_bytes):
    packed, scales, factor, w = nvfp4()
    tensors = {"weight_packed": packed, "weight_scale": scales.view(np.uint8) if as_bytes else scales}
    tensors |= {"weight_global_scale": np.float32([1 / factor]), "input_global_scale": np.float32([9])}
    assert_reads(tensors, compressed(**NVFP4), w)


def test_the_second_scale_of_modelopt_multiplies():
    packed, scales, factor, w = nvfp4()
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor}
    assert_reads(tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, w)


@pytest.mark.parametrize(
    ("layer", "weights", "scales"),
    [
        ("weights=e2m1,scales=e4m3", np.full((1, 8), 0x22), 0x38),
        ("weights=e4m3,scales=e8m0", np.full((1, 16), 0x38), 127),
        ("weights=e5m2,scales=e4m3", np.full((1, 16), 0x3C), 0x38),
    ],
)
def test_uint8_holds_the_bytes_of_a_narrow_float(layer, weights, scales):
    layer = mixed.Layer.parse(f"n=1,k=16,{layer}")
    buffers = mixed.pack(layer, weights.astype(np.uint8), np.uint8([[scales]]))
    assert build(layer, MMA, m=1)(x=np.ones((1, 16), np.float16), **buffers, device="sim") == 16


def test_the_byte_of_a_nan_is_refused():
    with pytest.raises(UsageError, match=r"scales\[0, 0\] is nan"):
        mixed.pack("n=1,k=2,scales=e4m3", [[0, 0]], np.uint8([[0x7F]]))


@pytest.mark.parametrize(
    ("bits", "group", "act_order"), [(4, GROUP, False), (4, GROUP, True), (8, K, False), (5, GROUP, False)]
)
def test_packed_integers_of_compressed_tensors(bits, group, act_order):
    rng, half = np.random.default_rng(0), 1 << bits - 1
    q, zeros = rng.integers(-half, half, (N, K)), rng.integers(-half, half, (N, K // group))
    scales = rng.uniform(0.001, 0.002, zeros.shape).astype(ml_dtypes.bfloat16)
    g_idx = (rng.permutation(K) if act_order else np.arange(K)) // group
    tensors = {
        "weight_packed": words(q + half, bits),
        "weight_shape": np.array([N, K]),
        "weight_scale": scales,
    }
    tensors |= {
        "weight_zero_point": words(zeros.T + half, bits).T,
        "weight_g_idx": g_idx if act_order else None,
    }
    config = compressed(num_bits=bits, symmetric=False, group_size=group if group < K else None)
    assert_reads(tensors, config, (q - zeros[:, g_idx]) * scales.astype(float)[:, g_idx], sort_columns=True)


def test_plain_int8_of_compressed_tensors():
    scales = (amax(1, K) / 127).astype(np.float32)
    q = np.rint(W / scales).astype(np.int8)
    tensors = {"weight": q, "weight_scale": scales, "bias": np.arange(N, dtype=np.float16) / 64}
    assert_reads(tensors, compressed(type="int", num_bits=8, strategy="channel"), q * scales)


@pytest.mark.parametrize(
    ("config", "name", "block", "shape"),
    [
        ({"quant_method": "fp8", "weight_block_size": [16, 128]}, "weight_scale_inv", (16, 128), (2, 2)),
        ({"quant_method": "fp8"}, "weight_scale", (N, K), ()),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, K), (N, 1)),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", (N, K), ()),
        (compressed(type="float", num_bits=8, block_structure=[16, 64]), "weight_scale", (16, 64), (2, 4)),
    ],
)
def test_fp8(config, name, block, shape):
    weights, scales, w = fp8(*block)
    assert_reads({"weight": weights, name: scales.reshape(shape)}, config, w)


def test_mx_formats_of_compressed_tensors():
    packed, exponents, w = mxfp4()
    assert_reads(
        {"weight_packed": packed, "weight_scale": exponents}, compressed(**NVFP4 | {"group_size": 32}), w
    )
    scales = spread(2.0 ** (exponents.astype(int) - 127), 1, 32)
    weights, config = (W / scales).astype(E4M3), compressed(type="float", num_bits=8, group_size=32)
    assert_reads({"weight": weights, "weight_scale": exponents}, config, weights.astype(float) * scales)


def test_mxfp4_experts():
    (blocks, exponents, w), bias = mxfp4(), np.ones((2, N), np.float32)
    tensors = {
        "down_proj_blocks": np.stack([blocks, blocks[::-1]]).reshape(2, N, -1, 16),
        "down_proj_bias": bias,
    }
    tensors["down_proj_scales"] = np.stack([exponents, exponents[::-1]])
    packed, x = mixed.from_checkpoint(tensors, {"quant_method": "mxfp4"}), np.ones((2, K), np.float16)
    kernel = build(packed.layer, MMA, m=2, computation="form=contiguous")
    y = kernel(x=x, offsets=np.int32([0, 1, 2]), **packed.buffers, device="sim")
    assert compare(y, np.stack([w.sum(1), w[::-1].sum(1)]) + 1, 2e-3).ok


@pytest.mark.torch
def test_torch_tensors_of_types_that_numpy_lacks():
    torch = pytest.importorskip("torch")
    weights, scales, _ = fp8(1, K)
    tensors = {
        "weight": torch.from_numpy(weights.view(np.uint8)).view(torch.float8_e4m3fn),
        "weight_scale": torch.nn.Parameter(torch.from_numpy(scales).bfloat16()),
    }
    assert_reads(tensors, {"quant_method": "fp8"}, weights.astype(float) * scales.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    ("changes", "config", "reason"),
    [
        ({"pre_quant_scale": np.ones(K)}, compressed(**NVFP4), "pre_quant_scale"),
        ({"weight_global_scale": None}, compressed(**NVFP4), "needs the tensor 'weight_global_scale'"),
        ({"weight_global_scale": np.zeros(1)}, compressed(**NVFP4), "cannot be 0"),
        ({"other.weight_scale": np.ones(1)}, compressed(**NVFP4), "several layers"),
        ({}, compressed(**NVFP4) | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (
            {},
            compressed() | {"config_groups": {"a": {"weights": NVFP4}, "b": {"weights": {"num_bits": 8}}}},
            "one kind",
        ),
        ({}, compressed(num_bits=3, type="float"), "num_bits is 4 or 8"),
        ({}, {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({}, {"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({}, {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({}, {}, "quant_method"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(changes, config, reason):
    packed, scales, factor, _ = nvfp4()
    tensors = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": 1 / factor}
    with pytest.raises(UsageError, match=reason):
        mixed.from_checkpoint(tensors | changes, config)
