"""Argmax answers as numpy does; sampling draws from the right distribution."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen.dtypes import parse_dtype
from ptxgen.registry.sampling.reference import philox, probabilities
from ptxgen.testing import assert_correct

SCHEDULES = {
    "block": {"threads": 64, "length": 1000},
    "cluster": {"threads": 64, "cluster": 4, "length": 2002},
    "long block": {"threads": 64, "cluster": 1, "length": 5001},
    "long cluster": {"threads": 64, "cluster": 2, "length": 9000},
}
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
every_dtype = pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])


def build(name, length, device, **parameters):
    size = {"vocab_size" if name == "Sample" else "length": length}
    try:
        return ptxgen.build(name, target=ptxgen.native_target(device), **size, **parameters)
    except ptxgen.UnsupportedError:
        assert parameters.get("cluster", 0) > 1
        pytest.skip("this GPU has no clusters")


def awkward_rows(length):
    x = -np.abs(np.random.default_rng(length).standard_normal((9, length), np.float32)) - 1
    early, late = length // 3, length - 1
    x[0, [early, late]] = 5
    x[1] = -np.inf
    x[2, [0, early, late]] = np.inf, -np.nan, np.nan
    x[3, [early, late]] = np.inf
    x[4, [early, late]] = -0.0, 0.0
    x[5, late] = np.nan
    x[6] = np.nan
    x[7, late] = -1e-3
    return x


@every_schedule
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_argmax_of_ties_infinities_and_nan(schedule, dtype, device):
    x = awkward_rows(schedule["length"]).astype(parse_dtype(dtype).numpy)
    index = build("BatchedArgMax", device=device, dtype=dtype, **schedule)(x=x, device=device)
    np.testing.assert_array_equal(index, x.astype(np.float32).argmax(axis=1))


@pytest.mark.parametrize("length", [1, 1024, 2049, 5000])
def test_argmax_in_two_launches(length, device):
    first = build("ArgMax", length, device)
    final = ptxgen.build("ArgMaxFinal", num_blocks=-(-length // 1024), target=first.target)
    for x in awkward_rows(length):
        assert_correct(first, device, checks=(), x=x)
        assert final(**first(x=x, device=device)._asdict(), device=device) == [x.argmax()]


@settings(max_examples=30)
@given(
    length=st.integers(1, 40) | st.integers(1, 3000),
    rows=st.integers(1, 40),
    dtype=st.sampled_from(["f32", "f16", "bf16"]),
    index_dtype=st.sampled_from(["s32", "s64"]),
    batch_size=st.sampled_from([1, 4096]),
    target=st.sampled_from(["sm_75", "sm_90"]),
)
def test_argmax_of_any_shape(rows, **parameters):
    kernel = ptxgen.build("BatchedArgMax", **parameters)
    assert_correct(kernel, "sim", checks=(), x=np.round(kernel.sample_inputs(rows=rows)["x"]))


def test_the_generator_gives_the_published_answers():
    """From the test vectors of Random123."""
    assert philox([0, 0, 0, 0], 0).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    digits = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]
    assert philox(digits, 0x299F31D0_A4093822).tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@every_schedule
def test_every_schedule_draws_the_token_of_the_reference(schedule, device):
    assert_correct(build("Sample", device=device, batch_size=5, **schedule), device, checks=())


@settings(max_examples=8)
@given(
    vocab_size=st.integers(1, 20) | st.integers(1, 700),
    dtype=st.sampled_from(["f32", "f16", "bf16"]),
    scalars=st.sampled_from(["", "random_seed,counter", "temperature,top_k,top_p"]),
    top_k_dtype=st.sampled_from(["s32", "s64"]),
    seed_dtype=st.sampled_from(["s32", "s64"]),
    counter_dtype=st.sampled_from(["s32", "s64"]),
    target=st.sampled_from(["sm_75", "sm_90"]),
)
def test_sampling_from_any_vocabulary(**parameters):
    assert_correct(ptxgen.build("Sample", batch_size=10, **parameters), "sim", checks=())


def draw(logits, count, device, temperature=1.0, top_k=0, top_p=1.0):
    """The share of `count` draws that each token got."""
    kernel = build("Sample", len(logits), device, dtype=logits.dtype, scalars="temperature,top_k,top_p")
    seed, counter = np.full(count, 7), np.arange(count)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    tokens = kernel(
        logits=np.tile(logits, (count, 1)), random_seed=seed, counter=counter, device=device, **filters
    ).token
    np.testing.assert_array_equal(counter, np.arange(count) + 1)
    return np.bincount(tokens, minlength=len(logits)) / count


SHARES = np.array([0.1, 0.4, 0.0, 0.05, 0.25, 0.2])


@pytest.mark.parametrize(
    ("filters", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"top_k": 3}, [0, 0.4, 0, 0, 0.25, 0.2]),
        ({"top_p": 0.9}, [0.1, 0.4, 0, 0, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0, 0.25, 0]),  # 0.65 is less than 0.7, but not of 0.85
        ({"temperature": 2.0, "top_p": 0.5}, np.sqrt([0, 0.4, 0, 0, 0.25, 0])),
    ],
)
def test_the_distribution(filters, weights, device):
    count, expected = 1500 if device == "sim" else 400_000, np.divide(weights, np.sum(weights))
    with np.errstate(divide="ignore"):
        logits = np.log(SHARES)
    settings = {"temperature": 1.0, "top_k": 0, "top_p": 1.0} | filters
    np.testing.assert_allclose(probabilities(logits, **settings), expected, atol=1e-12)
    shares = draw(logits.astype(np.float32), count, device, **filters)
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()


@every_dtype
@pytest.mark.parametrize(
    ("logits", "filters", "possible"),
    [
        ([1, 2, 2, 2, 3], {"top_k": 2}, [1, 2, 3, 4]),
        ([-3, -2, -2.015625, -1.5], {"top_k": 2}, [1, 3]),
        ([-0.0, 0.0, -1e-4, 1e-4], {"top_k": 2}, [0, 1, 3]),
        ([-np.inf, 1, -np.inf, -np.inf, 1], {"top_k": 4}, [1, 4]),
        ([1, 0, 1], {"top_k": 2**31 - 1}, [0, 1, 2]),
        ([1, 2, 2, 0], {"top_p": 0.0}, [1, 2]),
        ([1, 2, 2, 0], {"temperature": 0.0}, [1]),
        ([1, 2, 2, 0], {"temperature": 1e-42, "top_p": 0.5}, [1, 2]),
        ([-np.inf, 60000, -60000], {"temperature": np.inf, "top_p": 0.99}, [1, 2]),
        ([0, np.nan, 9], {}, [1]),
        ([0, np.inf, np.inf], {}, [1]),
        ([-np.inf] * 3, {"top_k": 1, "top_p": 0.5}, [0]),
    ],
)
def test_the_tokens_that_can_be_drawn(logits, filters, possible, dtype, device):
    shares = draw(np.array(logits, parse_dtype(dtype).numpy), 80, device, **filters)
    assert np.flatnonzero(shares).tolist() == possible
