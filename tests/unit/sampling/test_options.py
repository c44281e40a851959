"""The sampler's min-p, penalties and bitmask."""

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, ops
from ptxgen.testing import assert_correct

EVERY_OPTION = {"min_p": True, "bitmask": True, "counts_dtype": "s32"}


def bitmask_of(allowed):
    padded = np.pad(allowed, [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)])
    return np.packbits(padded, axis=-1, bitorder="little").view(np.int32)


@pytest.mark.parametrize(
    ("cuts", "kept"),
    [
        ({}, [0, 2, 3, 4, 5, 6, 7]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [({"min_p": 0.3}, [0, 2, 3, 4]), ({"min_p": 0.1, "top_k": 5}, [0, 2, 3, 4, 5])]
        ),
        ({"min_p": 0.3, "top_k": 6, "top_p": 0.7}, [0, 3]),
    ],
    ids=str,
)
def test_the_distribution_with_every_option(cuts, kept, device):
    rows, logits = 400, np.float32([4, 9, 3, 1.5, 0.25, -0.25, -1, -2])
    counts = np.tile(np.int32([-1, 0, 2, 0, 0, 1, -1, 0]), (rows, 1))
    penalised = np.array([4 / 2, -np.inf, 3 / 2 - 0.5 - 2 * 0.25, 1.5, 0.25, -0.25 * 2 - 0.5 - 0.25, -2, -2])
    expected = np.zeros(8)
    expected[kept] = np.exp(penalised[kept] / 1.5)
    expected *= rows / expected.sum()

    before, bitmask = counts.copy(), np.full((rows, 1), ~2, np.int32)
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    options = {"bitmask": bitmask, "counts": counts, "seed": 3, "device": device, **penalties, **cuts}
    tokens = ops.sample(np.tile(logits, (rows, 1)), 1.5, **options)
    drawn = np.bincount(tokens, minlength=8)
    assert list(np.flatnonzero(drawn)) == kept
    assert ((drawn - expected)[kept] ** 2 / expected[kept]).sum() < 2 * len(
        kept
    ) + 8  # chi-squared, p < 0.003
    assert (counts == np.where(np.arange(8) == tokens[:, None], before.clip(0) + 1, before)).all()


@pytest.mark.parametrize("temperature", [0.0, 1.0, np.inf])
def test_a_masked_token_is_never_drawn(temperature, device):
    allowed = np.zeros((7, 70), bool)
    allowed[:6, [31, 69]] = True
    logits = np.where(allowed, -1e30, np.float32([[0], [3e38], [np.inf], [np.nan], [-np.inf], [0], [1]]))
    logits[5] = np.where(allowed[5], -np.inf, 0)
    tokens = ops.sample(logits, temperature, 3, 0.9, bitmask=bitmask_of(allowed), seed=1, device=device)
    assert set(tokens[:6]) <= {31, 69} and tokens[6] == 0


def test_greedy_decoding_counts_its_tokens_and_moves_on(device):
    logits, counts = np.float32([3, 2.5, -1]), np.zeros(3, np.int64)
    tokens = [
        ops.sample(logits, 0, counts=counts, frequency_penalty=1, device=device).item() for _ in range(4)
    ]
    assert tokens == [0, 1, 0, 1] and counts.tolist() == [2, 2, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "schedule",
    [
        {"vocab_size": 1001, "dtype": "f16", "counts_dtype": "s64", "strided": True},
        {"vocab_size": 4000, "dtype": "bf16", "threads": 64, "row_axes": 2},
        {
            "vocab_size": 9000,
            "dtype": "bf16",
            "threads": 64,
            "cluster": 2,
            "scalars": "min_p,presence_penalty",
        },
    ],
    ids=str,
)
def test_the_reference_draws_the_same_tokens(schedule, device):
    kernel = ptxgen.build("Sample", target="sm_90", batch_size=5, **EVERY_OPTION | schedule)
    if device != "sim" and ptxgen.resolve_device(device).capability < (9, 0):
        pytest.skip("this GPU has no clusters")
    assert_correct(kernel, device, checks=())


@pytest.mark.slow
def test_top_k_under_min_p_of_zero_is_plain_top_k(device):
    """The two take different searches. These rows tie, cross zero, and have fewer than k finite logits."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((60, 200), np.float32) * np.float32(10.0 ** rng.integers(-40, 3, (60, 1)))
    logits[::3], logits[1::6, 5:] = np.round(rng.standard_normal((20, 200)) * 2), -np.inf
    settings = {"temperature": 1e4, "top_k": rng.integers(1, 200, 60), "seed": 5, "device": device}
    assert (ops.sample(logits, min_p=0, **settings) == ops.sample(logits, **settings)).all()


def test_rows_that_lie_apart_on_the_device(device):
    logits, counts = np.zeros((2, 3, 40), np.float32), np.ones((2, 3, 44), np.int32)
    counts[0, 2, [3, 35]], counts[1, 2, [3, 36]] = 0, 0
    masks = np.tile(np.int32([0, ~8, -1]), (2, 1))
    logits, counts, masks = (ptxgen.to_device(array, device) for array in (logits, counts, masks))
    tokens = ops.sample(logits[:, 2], 0, bitmask=masks[:, 1:], counts=counts[:, 2, :40], presence_penalty=1)
    assert tokens.numpy().tolist() == [35, 36]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"presence_penalty": 0.5}, "presence_penalty needs counts"),
        ({"counts": np.zeros((2, 40), np.int32), "repetition_penalty": 0}, "repetition_penalty"),
        ({"counts": np.zeros((2, 40), np.float32)}, "counts must hold int32 or int64"),
        ({"counts": np.zeros(40, np.int32)}, r"counts must have shape \(2, 40\)"),
        ({"bitmask": np.zeros((2, 1), np.int32)}, r"bitmask must have shape \(2, 2\)"),
        ({"min_p": 1.5}, "min_p"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        ops.sample(np.zeros((2, 40), np.float32), **options, device="sim")
