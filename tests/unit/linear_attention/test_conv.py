"""The causal convolution against numpy's."""

from itertools import pairwise

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, compare, ops


def convolved(history, weight):
    """Of `history[tokens, channels]`, which begins with the window before the first token."""
    columns = [
        np.correlate(x, taps) for x, taps in zip(history.T.astype(float), weight.astype(float), strict=True)
    ]
    return np.stack(columns, axis=1)


@pytest.mark.parametrize(
    ("channels", "width", "dtype"),
    [
        (12, 4, "f4"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(7, 2, "f2"), (518, 8, "f2")]),
    ],
)
def test_any_split_into_prefill_and_decode(channels, width, dtype, device):
    rng = np.random.default_rng(0)
    history, weight = (
        rng.standard_normal(s).astype(dtype) for s in [(width + 39, channels), (channels, width)]
    )
    bias, state, x = (
        rng.standard_normal(channels, np.float32),
        history[: width - 1].T[None].copy(),
        history[width - 1 :],
    )
    parts = [
        ops.causal_conv1d(
            x[first:end],
            weight,
            state,
            bias,
            offsets=np.array([0, end - first]) if first % 2 == 0 else None,
            device=device,
        )
        for first, end in pairwise([0, 2, 3, 4, 37, 38, 38, 40])
    ]
    y = convolved(history, weight) + bias
    assert compare(np.concatenate(parts), y / (1 + np.exp(-y)), 1e-5 if dtype == "f4" else 2e-3)
    assert (history[1 - width :] == state[0].T).all()


def test_packed_sequences_with_padding_and_slots_out_of_range(device):
    rng = np.random.default_rng(1)
    x, weight, state = (rng.standard_normal(shape, np.float32) for shape in [(60, 8), (8, 3), (4, 8, 2)])
    offsets, slots = np.array([1, 2, 2, 35, 40, 57]), np.array([3, 1, 0, 4, 2], np.int32)
    expected, after = np.zeros(x.shape), state.copy()
    for first, end, slot in [(1, 2, 3), (2, 35, 0), (40, 57, 2)]:
        history = np.concatenate([state[slot].T, x[first:end]])
        expected[first:end], after[slot] = convolved(history, weight), history[-2:].T
    assert compare(
        ops.causal_conv1d(x, weight, state, None, None, offsets, slots, device=device), expected, 1e-5
    )
    assert (state == after).all()


@pytest.mark.slow
def test_more_sequences_than_two_rounds_of_the_search_cover(device):
    kernel = ptxgen.build("CausalConv1d", channels=4, tokens=1500, batch_size=1100, offsets_dtype="s64")
    assert kernel.verify(device)


@pytest.mark.slow
def test_wild_offsets_stay_inside_the_buffers():
    x, weight, state = (np.ones(shape, np.float32) for shape in [(40, 8), (8, 3), (4, 8, 2)])
    offsets = np.array([1 << 40, -5, 30, 7, 1 << 31])
    assert ops.causal_conv1d(x, weight, state, offsets=offsets, device="sim").shape == x.shape


def test_decode_in_place_on_arrays_at_odd_addresses(device):
    rng = np.random.default_rng(2)
    wide, weight, pool = (rng.standard_normal(s).astype(np.float16) for s in [(2, 9), (8, 3), (33,)])
    histories = np.concatenate([pool[1:].reshape(2, 8, 2), wide[:, 1:, None]], axis=2)
    rows, weight_there, state = (ptxgen.to_device(array, device) for array in (wide, weight, pool))
    ops.causal_conv1d(
        rows[:, 1:], weight_there, state[1:].reshape((2, 8, 2)), activation=None, out=rows[:, 1:]
    )
    assert compare(rows.numpy()[:, 1:], (histories.astype(float) * weight).sum(-1), 2e-3)


@pytest.mark.parametrize(
    ("weight", "state", "activation", "message"),
    [
        ((8, 1, 4), (2, 8, 3), "silu", r"weight must have shape \(8, width\)"),
        ((8, 4), (2, 8, 4), "silu", r"state must have shape \(slots, 8, 3\)"),
        ((8, 9), (2, 8, 8), "silu", "width: expected a whole number from 2 to 8"),
        ((8, 4), (2, 8, 3), "relu", "activation"),
    ],
)
def test_mistakes_are_named(weight, state, activation, message):
    with pytest.raises(UsageError, match=message):
        ops.causal_conv1d(
            *(np.ones(s, np.float32) for s in [(2, 8), weight, state]), None, activation, device="sim"
        )
