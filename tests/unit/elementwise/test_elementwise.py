import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen import UsageError, ops
from ptxgen.testing import assert_correct

DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
dtypes = st.sampled_from(list(DTYPES))
targets = st.sampled_from(["sm_75", "sm_80", "sm_90"])


def silu(x):
    return x / (1 + np.exp(-x))


def test_vectors_of_any_length(device):
    @settings(max_examples=30)
    @given(
        st.sampled_from(["Silu", "Gelu", "ResidualAdd", "ElementwiseMul", "FusedSwiglu"]),
        st.integers(1, 9) | st.integers(1, 5000) | st.just(2048),
        dtypes,
        targets,
    )
    def check(name, n, dtype, target):
        assert_correct(ptxgen.build(name, target=target, n=n, dtype=dtype), device, checks=())

    check()


def test_rows_of_any_length(device):
    @settings(max_examples=30)
    @given(
        st.sampled_from(["BatchedResidualAdd", "BatchedSwiglu"]),
        st.integers(1, 40) | st.integers(1, 5000) | st.just(2048),
        st.integers(0, 70),
        dtypes,
    )
    def check(name, n, rows, dtype):
        kernel = ptxgen.build(name, n=n, batch_size=70, dtype=dtype)
        assert_correct(kernel, device, checks=(), batch_size=rows)

    check()


def test_the_bias_repeats_whatever_its_length(device):
    @settings(max_examples=25)
    @given(st.integers(1, 2100), st.integers(1, 48), st.sampled_from([0, 1, 2, "silu", "Hardswish"]), dtypes)
    def check(n, bias_size, activation, dtype):
        kernel = ptxgen.build("BiasActivation", n=n, bias_size=bias_size, activation=activation, dtype=dtype)
        assert_correct(kernel, device, checks=())

    check()


def test_bias_activation_in_place(device):
    x, bias = np.arange(10, dtype=np.float32) - 5, np.float32([0, 10, -10])
    ptxgen.build("BiasActivation", n=10, bias_size=3, activation=1)(x=x, bias=bias, y=x, device=device)
    assert x.tolist() == [0, 6, 0, 0, 9, 0, 1, 12, 0, 4]


@pytest.mark.parametrize("dtype", DTYPES)
def test_gates_never_divide_infinities(device, dtype):
    x = np.array([-60000, -100, 0, 100, 32768], DTYPES[dtype])
    gelus = [
        ptxgen.build("Gelu", n=5, dtype=dtype, form=form)(x=x, device=device) for form in ("tanh", "erf")
    ]
    for y in (ops.swiglu(x, np.ones_like(x), device=device), *gelus):
        np.testing.assert_allclose(y.astype(np.float64), [0, 0, 0, 100, 32768], rtol=1e-6, atol=1e-30)


def test_the_two_forms_of_gelu_differ(device):
    x = np.float32([-3.0])
    tanh, erf = (ptxgen.build("Gelu", n=1, form=form)(x=x, device=device)[0] for form in ("tanh", "erf"))
    assert (tanh, erf) == pytest.approx((-0.003637392, -0.004049694), rel=1e-5)


def test_more_rows_than_a_grid_has_along_y(device):
    assert_correct(ptxgen.build("BatchedResidualAdd", n=3, batch_size=65537), device, checks=())


@pytest.mark.parametrize("columns", [64, 37])
def test_swiglu_of_the_halves_of_one_array(device, columns):
    both = np.random.default_rng(0).standard_normal((2, 3, 2 * columns), np.float32)
    gate, up = np.split(both, 2, axis=-1)
    expected, kept = silu(gate.astype(np.float64)) * up, up.copy()
    assert ptxgen.compare(ops.swiglu(gate, up, device=device), expected, 1e-5)
    assert ops.swiglu(gate, up, out=gate, device=device) is gate
    assert ptxgen.compare(gate, expected, 1e-5) and np.array_equal(up, kept)


def test_swiglu_of_no_rows_and_of_unlike_arrays(device):
    nothing = np.zeros((0, 8), np.float16)
    assert ops.swiglu(nothing, nothing, device=device).shape == (0, 8)
    with pytest.raises(UsageError, match=r"up must have shape \(2, 8\)"):
        ops.swiglu(np.zeros((2, 8), np.float16), np.zeros(8, np.float16), device=device)


def test_scatter_of_any_head_size(device):
    @settings(max_examples=15)
    @given(st.sampled_from(["", "Indirect"]), st.integers(1, 9), st.sampled_from([1, 7, 46, 72, 256]), dtypes)
    def check(suffix, heads, head_dim, dtype):
        kernel = ptxgen.build(
            f"KvCacheScatter{suffix}", num_kv_heads=heads, head_dim=head_dim, max_len=5, dtype=dtype
        )
        assert_correct(kernel, device, checks=())

    check()


@pytest.mark.parametrize("position", [-1, 0, 7, 8, 2**31 - 1])
@pytest.mark.parametrize("name", ["KvCacheScatter", "KvCacheScatterIndirect"])
def test_a_position_outside_the_cache_writes_nothing(device, name, position):
    cache = np.full((2, 8, 4), 7, np.float32)
    passed = np.int32([position]) if "Indirect" in name else position
    kernel = ptxgen.build(name, num_kv_heads=2, head_dim=4, max_len=8)
    kernel(x=np.ones((2, 4), np.float32), position=passed, cache=cache, device=device)
    assert (cache == np.where(np.arange(8) == position, 1, 7)[:, None]).all()


def test_q8_of_any_length(device):
    @settings(max_examples=20)
    @given(
        st.sampled_from(["Q8Quantize", "Q8Dequant"]), st.integers(1, 80), st.integers(0, 5), dtypes, targets
    )
    def check(name, blocks, rows, dtype, target):
        kernel = ptxgen.build(name, target=target, n=32 * blocks, dtype=dtype)
        assert_correct(kernel, device, checks=(), rows=rows)

    check()


def test_quantising_zeros_ties_and_extremes(device):
    ties = np.r_[127, 0.5, 1.5, 2.5, -0.5, -1.5, np.zeros(26)]
    flat = [np.full(32, value) for value in (0, 127, 1e-38, 1e-45, 3e38)]
    x = np.concatenate([*flat, ties, np.r_[np.nan, np.ones(31)], np.r_[np.inf, np.ones(31)]]).astype(
        np.float32
    )
    kernel = ptxgen.build("Q8Quantize", n=len(x))
    xq, scale = kernel(x=x, device=device)
    np.testing.assert_allclose(scale, [0, 1, 1e-38 / 127, 0, 3e38 / 127, 1, np.nan, np.inf], rtol=1e-4)
    assert xq[::32].tolist() == [0, 127, 127, 0, 127, 127, 0, 0]
    assert xq[161:166].tolist() == [0, 2, 2, 0, -2]
    assert_correct(kernel, device, checks=(), x=x[None])


def test_q8_needs_whole_blocks():
    with pytest.raises(UsageError, match="multiple of Q8's block of 32"):
        ptxgen.build("Q8Quantize", n=100)
