"""Making, moving and cutting a `Weight`."""

import pickle

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, Weight, mixed, ops, shard_columns, shard_range, shard_rows
from tests.unit.quantize import test_checkpoints as written
from tests.unit.quantize.cases import BF16, GPTQ, KINDS, K, N, assert_close, gptq, normal, weight

MATRIX = normal(N, K) / 50


def test_its_public_names():
    assert {name for name in dir(weight("q4_k")) if name[0] != "_"} == {
        *("from_checkpoint", "quantize", "concatenate", "shape", "activations", "nbytes", "dequantize", "to")
    }


@pytest.mark.parametrize("experts", [(), (2,)])
def test_rows_are_not_copied(experts):
    q8_0 = ptxgen.FORMATS["q8_0"]
    rows = q8_0.encode(normal(*experts, N, K))
    w = Weight(rows, "Q8_0")
    assert (w.shape, w.nbytes) == ((*experts, N, K), rows.nbytes)
    rows[..., 2:34] = 0
    np.testing.assert_array_equal(w.dequantize(), q8_0.decode(rows))


def test_floats_need_no_format():
    w = Weight(MATRIX.astype(BF16))
    assert repr(w) == "Weight('bf16', shape=(40, 256))" and w.dequantize().dtype == np.float32


@pytest.mark.parametrize(
    ("scheme", "error"),
    [
        ("q8_0", 0.007),
        ("weights=int4,group=128", 0.13),
        ("group=32,zeros=int8", 0.09),
        ("group=32,zeros=f16,scales=bf16", 0.09),
        ("group=32,scales=uint8,tensor_scale", 0.11),
        ("weights=int8", 0.008),
        ("weights=e4m3,scales=none,tensor_scale", 0.03),
        ("weights=e4m3,scales=f32,group=128,block=16", 0.03),
        ("weights=e5m2", 0.06),
        ("weights=e2m1,scales=e8m0,group=32", 0.13),
        ("weights=e2m1,scales=e4m3,group=16,tensor_scale", 0.11),
        (mixed.Layer(weights="int8", activations="int8", group=64), 0.007),
    ],
    ids=str,
)
def test_rounding_is_as_fine_as_the_scheme_allows(scheme, error):
    matrix = np.stack([MATRIX, 0 * MATRIX, 64 * MATRIX])[..., : K if scheme == "q8_0" else 250]
    w = Weight.quantize(matrix, scheme)
    back = w.dequantize()
    assert w.shape == back.shape == matrix.shape and back.dtype == np.float32
    assert not back[1].any()
    assert (np.linalg.norm(back - matrix, axis=(1, 2)) <= error * np.linalg.norm(matrix, axis=(1, 2))).all()


def test_rounding_keeps_what_the_scheme_holds():
    for scheme, values in (
        ("group=16", range(-7, 8)),
        ("weights=e2m1,scales=e8m0", [0, 0.5, -1.5, 3, 4, -6]),
    ):
        matrix = np.float32([values]) / 4
        np.testing.assert_array_equal(Weight.quantize(matrix, scheme).dequantize(), matrix)
    assert weight("w4a16").nbytes == N * K // 2 + 2 * 48 * 2  # the scales' rows are padded to 48


def checkpoints():
    (packed, scales, factor, nvfp4), (blocks, exponents, mxfp4) = written.nvfp4(), written.mxfp4()
    codes, block_scales, fp8 = written.fp8(16, 128)
    return {
        "gptq": (*gptq(), GPTQ),
        "nvfp4": (
            {"weight": packed, "weight_scale": scales, "weight_scale_2": factor},
            nvfp4,
            {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        ),
        "mxfp4": (
            {"blocks": blocks.reshape(2, 12, -1, 16), "scales": exponents.reshape(2, 12, -1)},
            mxfp4.reshape(2, 12, -1),
            {"quant_method": "mxfp4"},
        ),
        "fp8": (
            {"weight": codes, "weight_scale_inv": block_scales},
            fp8,
            {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 128]},
        ),
    }


@pytest.mark.parametrize("name", checkpoints())
def test_a_checkpoint_gives_the_weights_that_it_means(name):
    tensors, meant, config = checkpoints()[name]
    w = Weight.from_checkpoint(tensors, config)
    assert w.shape == meant.shape
    np.testing.assert_allclose(w.dequantize(), meant, rtol=2e-7)


@pytest.mark.parametrize(("name", "prefix"), [("gptq", "w13_"), ("nvfp4", ""), ("fp8", "mlp.experts.")])
def test_stacked_tensors_give_experts(name, prefix):
    tensors, meant, config = checkpoints()[name]
    scale = {"gptq": "scales", "nvfp4": "weight_scale_2", "fp8": "weight_scale_inv"}[name]
    stack = {key: np.stack([t, 2 * t if key == scale else t]) for key, t in tensors.items()}
    w = Weight.from_checkpoint({prefix + key: t for key, t in stack.items()}, config)
    np.testing.assert_allclose(w.dequantize(), [meant, 2 * meant], rtol=2e-7)
    with pytest.raises(UsageError, match=f"2 experts, but {scale} has the shape"):
        Weight.from_checkpoint(stack | {scale: np.stack([tensors[scale]] * 3)}, config)


def test_fp8_experts_under_the_names_of_transformers():
    tensors, meant, config = checkpoints()["fp8"]
    named = {"down_proj": tensors["weight"][None], "down_proj_scale_inv": tensors["weight_scale_inv"][None]}
    np.testing.assert_allclose(Weight.from_checkpoint(named, config).dequantize(), [meant], rtol=2e-7)
    with pytest.raises(UsageError, match="several layers"):
        Weight.from_checkpoint(named | {key.replace("down", "up"): t for key, t in named.items()}, config)


def test_a_list_of_layers_gives_experts():
    """One has no act-order, and one no zero points."""
    (first, a), (second, b), (third, _) = gptq(), gptq(seed=1, act_order=False), gptq(seed=2)
    third["qzeros"] = np.full_like(third["qzeros"], -0x77777778)
    c = Weight.from_checkpoint(third, GPTQ).dequantize()
    np.testing.assert_array_equal(
        Weight.from_checkpoint([third, first, second], GPTQ).dequantize(), [c, a, b]
    )


@pytest.mark.parametrize(
    ("inputs", "settings", "expected"),
    [
        (None, {}, ""),
        ({"num_bits": 8, "type": "int", "strategy": "token"}, {}, "activations=int8"),
        ({"num_bits": 8, "group_size": 64}, {}, "activations=int8,x_group=64"),
        ({"num_bits": 8}, {"activations": "bf16"}, ""),
        ({"num_bits": 8, "symmetric": False}, {}, ""),
        ({"num_bits": 8, "type": "float"}, {}, ""),
    ],
)
def test_activations_follow_the_checkpoint_where_a_kernel_can(inputs, settings, expected):
    config = written.compressed(num_bits=8, type="int")
    config["config_groups"]["group_0"]["input_activations"] = inputs
    tensors = {"weight": np.ones((N, K), np.int8), "weight_scale": np.ones((N, 1), np.float16)}
    layer = mixed.Layer.parse(f"n={N},k={K},weights=int8,{expected}")
    assert repr(Weight.from_checkpoint(tensors, config, **settings)) == f"Weight('{layer}', shape=(40, 256))"


def test_block_fp8_quantises_activations_in_its_groups():
    tensors, _, config = checkpoints()["fp8"]
    w = Weight.from_checkpoint(tensors, config)
    assert "activations=e4m3" in repr(w) and "x_group=128" in repr(w)
    with pytest.raises(ptxgen.UnsupportedError, match='activations="f16"'):
        ops.linear(normal(1, K), w, device=ptxgen.Simulator(capability=(8, 0)))


@pytest.mark.parametrize("kind", ["q4_k", "nvfp4", "act_order"])
def test_moving_and_pickling_change_nothing(kind, device):
    w = weight(kind)
    there = w.to(device)
    for other in (there, there.to(device), there.to("cpu"), pickle.loads(pickle.dumps(w))):
        assert (other.shape, other.nbytes) == (w.shape, w.nbytes)
        np.testing.assert_array_equal(other.dequantize(), w.dequantize())


@pytest.mark.parametrize("experts", [(), (3,)])
@pytest.mark.parametrize("kind", KINDS)
def test_shards_are_the_parts_of_the_whole(kind, experts):
    w = weight(kind, *experts, N, 768)
    whole, block = w.dequantize(), 256 if kind == "q4_k" else 128
    for cut, axis, ranks in ((shard_rows, -2, 3), (shard_columns, -1, 2)):
        parts = [cut(w, rank, ranks) for rank in range(ranks)]
        np.testing.assert_array_equal(np.concatenate([part.dequantize() for part in parts], axis), whole)
        assert all(part.nbytes < w.nbytes for part in parts)
    columns = shard_range(768, 1, 2, block)
    assert parts[1].shape == (*experts, N, columns.stop - columns.start)


@pytest.mark.parametrize("act_order", [False, True])
def test_the_ranks_products_make_the_whole(act_order, device):
    (tensors, meant), x, bias = gptq(act_order=act_order), normal(3, K, dtype=np.float16), normal(N)
    w, expected = Weight.from_checkpoint(tensors | {"bias": bias}, GPTQ).to(device), x @ meant.T + bias
    assert_close(np.hstack([ops.linear(x, shard_rows(w, rank, 3)) for rank in range(3)]), expected)
    parts = [ops.linear(x[:, shard_range(K, rank, 2, 64)], shard_columns(w, rank, 2)) for rank in range(2)]
    assert_close(parts[0] + parts[1], expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Weight(np.zeros((2, 144), np.uint8)), "say how it is quantised"),
        (lambda: Weight(np.zeros((2, 100), np.uint8), "q4_k"), "blocks of 144 bytes"),
        (lambda: Weight(np.zeros(144, np.uint8), "q4_k"), r"shape \(144,\)"),
        (lambda: Weight(MATRIX, "q4_k"), "must be uint8"),
        (lambda: Weight([[1.0]]), "rows must be an array"),
        (lambda: Weight.quantize(MATRIX, "q4"), "unknown format"),
        (lambda: Weight.quantize(MATRIX, "weights=int9"), "weights"),
        (lambda: Weight.quantize(MATRIX, "group=32,bias"), "no bias or output"),
        (lambda: Weight.quantize(MATRIX[0], "q8_0"), r"must be \[n, k\]"),
        (lambda: Weight.quantize(MATRIX[:, :100], "q8_0"), "multiple of 32"),
        (lambda: Weight.quantize(MATRIX + np.inf, "group=32"), "NaN or an infinity"),
        (lambda: Weight.quantize(MATRIX * 1e9, "group=32"), "f16 cannot hold"),
        (lambda: Weight.from_checkpoint([], GPTQ), "takes a dict"),
        (lambda: Weight.from_checkpoint(gptq()[0], {}), "no 'quant_method'"),
        (lambda: Weight.from_checkpoint(gptq()[0], GPTQ, output="f32"), "out_dtype"),
        (lambda: Weight.from_checkpoint([gptq()[0], gptq(n=8)[0]], GPTQ), "experts must be alike"),
        (lambda: weight("awq").to("tpu"), "unknown device"),
        (lambda: shard_columns(weight("awq"), 0, 5), "multiples of 64"),
        (lambda: shard_columns(weight("awq"), 0, 2, "q4_k"), "knows its own format"),
    ],
)
def test_bad_weights_are_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()


FP8_BLOCKS = {"weight": np.full((128, 256), 0x38, np.uint8), "weight_scale_inv": np.float32([[1, 2]])}


@pytest.mark.parametrize(
    "spelling",
    [
        {"activation_scheme": " Dynamic "},
        {"weight_block_size": [128.0, "128"]},
        {"quant_method": "FBGEMM_FP8", "activation_scheme": None},
    ],
)
def test_a_config_means_the_same_however_it_is_spelt(spelling):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    w = Weight.from_checkpoint(FP8_BLOCKS, config | spelling)
    assert w.activations == ("e4m3", 128)
    assert (w.dequantize() == np.repeat([1, 2], 128)).all()


def test_whole_numbers_in_a_gptq_config_may_have_a_point():
    tensors, expected = gptq()
    w = Weight.from_checkpoint(tensors, GPTQ | {"bits": 4.0, "group_size": 64.0})
    np.testing.assert_allclose(w.dequantize(), expected, rtol=1e-6)


def test_an_unknown_activation_scheme_is_refused():
    config = {"quant_method": "fp8", "activation_scheme": "dynamc", "weight_block_size": [128, 128]}
    with pytest.raises(UsageError, match="activation_scheme is dynamic or static, not 'dynamc'"):
        Weight.from_checkpoint(FP8_BLOCKS, config)


@pytest.mark.parametrize("alternate", [False, True])
@pytest.mark.parametrize("experts", [(), (2,)])
@pytest.mark.parametrize("kind", ["q4_k", "awq", "fp8", "mxfp4"])
def test_concatenated_weights_have_the_rows_of_their_parts(kind, experts, alternate):
    parts = [weight(kind, *experts, n, K, seed=i) for i, n in enumerate((20, 20 if alternate else 8))]
    matrices = [part.dequantize() for part in parts]
    expected = np.stack(matrices, -2).reshape(*experts, -1, K) if alternate else np.concatenate(matrices, -2)
    assert np.array_equal(Weight.concatenate(parts, alternate=alternate).dequantize(), expected)


def test_concatenated_checkpoints_keep_their_order_and_get_the_zero_points_and_biases_that_they_lack(device):
    first, x = gptq(8)[0], normal(2, K, dtype=np.float16)
    symmetric = first | {"qzeros": np.full_like(first["qzeros"], 0x88888888 - 2**32), "bias": normal(8)}
    parts = [Weight.from_checkpoint(tensors, GPTQ) for tensors in (symmetric, first)]
    expected = x @ np.concatenate([part.dequantize() for part in parts]).T
    expected[:, :8] += symmetric["bias"]
    got = ops.linear(x, Weight.concatenate(parts), out_dtype="f32", device=device)
    assert np.allclose(got, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("parts", "alternate", "message"),
    [
        ([("q4_k", 8, K), ("q8_0", 8, K)], False, "may differ in their count of rows alone"),
        ([("awq", 8, K), ("w4a16", 8, K)], False, "may differ in their count of rows alone"),
        ([("q4_k", 8, K), ("q4_k", 8, 2 * K)], False, "may differ in their count of rows alone"),
        ([("q4_k", 8, K), ("q4_k", 16, K)], True, "may differ in nothing"),
        ([("act_order", 8, K), ("act_order", 8, K)], False, "one act-order"),
        ([("nvfp4", 8, K), ("nvfp4", 8, K)], False, "one tensor_scale"),
        ([], False, "a list of Weights"),
    ],
)
def test_unlike_weights_are_not_concatenated(parts, alternate, message):
    with pytest.raises(UsageError, match=message):
        Weight.concatenate([weight(*part, seed=i) for i, part in enumerate(parts)], alternate=alternate)
