import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen import UsageError, ops
from ptxgen.registry.rope.reference import rotate
from ptxgen.testing import assert_correct

SINGLE = ["Rope", "RopeIndirect", "RopeNeox", "RopeNeoxIndirect", "PreciseRopeNeoxIndirect"]


@st.composite
def shapes(draw):
    head_dim = draw(st.sampled_from([2, 6, 46, 64, 72, 80, 96, 112, 128, 256]))
    return {
        "num_heads": draw(st.integers(1, 12)),
        "head_dim": head_dim,
        "rotary_size": 2 * draw(st.sampled_from([0, head_dim // 4]) | st.integers(0, head_dim // 2)),
        "theta": draw(st.sampled_from([1, 1e4, 5e5, 1e7])),
        "factors": draw(st.booleans()),
        "dtype": draw(st.sampled_from(["f32", "f16", "bf16"])),
        "target": draw(st.sampled_from(["sm_75", "sm_90"])),
    }


def test_one_token_of_any_shape(device):
    @settings(max_examples=30)
    @given(st.sampled_from(SINGLE), shapes())
    def check(name, shape):
        assert_correct(ptxgen.build(name, **shape), device, checks=())

    check()


def test_batches_of_any_shape(device):
    @settings(max_examples=25)
    @given(shapes(), st.integers(1, 9), st.booleans(), st.sampled_from(["s32", "s64"]), st.booleans())
    def check(shape, tokens, neox, position_dtype, strided):
        options = {"batch_size": tokens, "neox": neox, "position_dtype": position_dtype, "strided": strided}
        assert_correct(ptxgen.build("BatchedRope", **shape, **options), device, checks=())

    check()


@pytest.mark.parametrize(("name", "order"), [("Rope", [0, 1, 2, 3]), ("RopeNeox", [0, 2, 1, 3])])
def test_which_elements_pair_and_which_way_they_rotate(device, name, order):
    kernel = ptxgen.build(name, num_heads=1, head_dim=6, rotary_size=4, theta=100, factors=True)
    x = np.float32([[*np.take([1, 0, 0, 2], order), np.inf, 5]])
    y = kernel(x=x, position=3, factors=np.float32([1, 2]), device=device)
    rotated = [np.cos(3), np.sin(3), -2 * np.sin(0.15), 2 * np.cos(0.15)]
    np.testing.assert_allclose(y[0], [*np.take(rotated, order), np.inf, 5], atol=2e-6)


@pytest.mark.parametrize(("name", "limit"), [("RopeNeoxIndirect", 2e-6), ("PreciseRopeNeoxIndirect", 2e-7)])
def test_every_pair_is_accurate_at_far_positions(device, name, limit):
    kernel = ptxgen.build(name, num_heads=1, head_dim=128, theta=5e5, factors=True)
    inputs = kernel.sample_inputs(x=np.repeat(np.float32([[1, 0]]), 64, axis=1))
    for position in (0, 1, -77, 2**20 - 1, 2**20):
        inputs["position"] = np.int32([position])
        assert np.abs(kernel(**inputs, device=device) - kernel.reference(**inputs)).max() < limit


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_ops_rotate_the_queries_of_a_fused_projection_in_place(device, index):
    rng = np.random.default_rng(0)
    qkv, positions = (
        rng.standard_normal((2, 3, 6, 16), np.float32),
        rng.integers(2**20, size=(2, 3), dtype=index),
    )
    q, expected = qkv[:, :, :4], qkv.astype(np.float64)
    factors = np.float32([1, 1, 4, 8])
    expected[:, :, :4] = rotate(q, positions, 5e5, 8, True, factors)
    assert ops.rope(q, positions, 5e5, neox=True, rotary_size=8, factors=factors, out=q, device=device) is q
    assert ptxgen.compare(qkv, expected, 1e-5)


def test_ops_take_one_token_or_none(device):
    x = np.random.default_rng(0).standard_normal((3, 8)).astype(np.float16)
    assert ptxgen.compare(ops.rope(x, np.array(9), device=device), rotate(x, 9, 1e4, 8, False), 2e-3)
    assert ops.rope(x[None][:0], np.zeros(0, np.int32), device=device).shape == (0, 3, 8)


@pytest.mark.parametrize("sizes", [{"head_dim": 7}, {"rotary_size": 3}, {"head_dim": 8, "rotary_size": 10}])
def test_sizes_that_make_no_pairs_are_refused(sizes):
    with pytest.raises(UsageError, match="RoPE rotates pairs"):
        ptxgen.build("Rope", **sizes)


def test_ops_refuse_positions_that_do_not_fit(device):
    x = np.zeros((3, 2, 8), np.float32)
    with pytest.raises(UsageError, match=r"positions must have shape \(3,\)"):
        ops.rope(x, np.zeros(2, np.int32), device=device)
    with pytest.raises(UsageError, match="int32 or int64"):
        ops.rope(x, np.zeros(3, np.float32), device=device)
