import numpy as np
import pytest
from ml_dtypes import bfloat16

import ptxgen
from ptxgen import UsageError, Weight, ops


@pytest.mark.parametrize("normalize", [True, False])
def test_routing_with_ties_infinities_and_nan(normalize, device):
    logits = np.float32(
        [[0, 0, 0, 0], [1, 1e30, -np.inf, 2], [-np.inf, -np.inf, 3, -np.inf], [0, 5, np.nan, 1]]
    )
    ids, weights = ops.route(logits, 2, normalize=normalize, device=device)
    assert ids.tolist() == [[0, 1], [1, 3], [2, 0], [2, 1]]
    share = 0.5 if normalize else 0.25
    np.testing.assert_array_equal(weights, [[share, share], [1, 0], [1, 0], [np.nan, np.nan]])


def route_by_the_book(logits, top_k, normalize, scoring, bias, groups, top_groups, scale):
    """One token, in plain Python."""
    powers = np.exp(logits.astype(float))
    scores = powers / (powers.sum() if scoring == "softmax" else 1 + powers)
    ranked, size = scores + (0 if bias is None else bias), len(logits) // groups
    best = sorted(range(groups), key=lambda g: -sum(sorted(ranked[g * size : (g + 1) * size])[-2:]))
    open_ = [e for e in range(len(logits)) if e // size in best[:top_groups]]
    ids = sorted(open_, key=lambda e: -ranked[e])[:top_k]
    return ids, scores[ids] / (scores[ids].sum() if normalize else 1) * scale


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    "experts, top_k, normalize, has_bias, groups, top_groups, scale",
    [
        (256, 8, True, True, 8, 4, 2.5),
        (160, 6, False, False, 8, 3, 16.0),
        (100, 32, True, True, 2, 1, 1.0),
        (33, 5, False, True, 1, 1, 1.8),
        (6, 2, True, False, 6, 2, 1.0),
        (7, 7, True, False, 1, 1, 1.0),
    ],
)
def test_scores_bias_groups_and_scale(
    experts, top_k, normalize, has_bias, groups, top_groups, scale, scoring, device
):
    rng = np.random.default_rng(experts)
    logits = rng.standard_normal((3, experts), np.float32)
    bias = rng.uniform(-1.5, 0, experts).astype(np.float32) if has_bias else None
    settings = top_k, normalize, scoring, bias, groups, top_groups, scale
    ids, weights = ops.route(logits, *settings, device=device)
    for token, row in enumerate(logits):
        expected_ids, expected_weights = route_by_the_book(row, *settings)
        assert ids[token].tolist() == expected_ids
        np.testing.assert_allclose(weights[token], expected_weights, rtol=1e-5)


def test_sigmoids_that_saturate_or_underflow(device):
    logits = np.float32([[30, 50, 40, 0], [-200, -300, -400, -250]])
    ids, weights = ops.route(logits, 2, scoring="sigmoid", device=device)
    assert ids.tolist() == [[1, 2], [0, 3]]
    np.testing.assert_allclose(weights, [[0.5, 0.5], [0, 0]], rtol=1e-6)


def test_tied_groups_go_to_the_lower_one(device):
    ids, _ = ops.route(np.zeros((1, 12), np.float32), 4, groups=4, top_groups=2, device=device)
    assert ids.tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(
    "tokens, k, dtype",
    [((), 2056, np.float32), ((3,), 64, bfloat16), ((2, 3), 64, bfloat16), ((1,), 36, np.float32)],
)
def test_the_router_with_its_own_product(tokens, k, dtype, norm, device):
    rng = np.random.default_rng(k)
    x, gamma = rng.standard_normal((*tokens, k)).astype(dtype), rng.uniform(0.5, 2, k).astype(dtype)
    w, w_bias = (rng.standard_normal((6, k)) / k**0.5).astype(dtype), rng.standard_normal(6).astype(dtype)
    settings = 2, True, "sigmoid", rng.random(6, np.float32), 2, 1, 2.5
    for _ in range(2):  # the second launch finds the counters as the first left them
        ids, weights, *normed = ops.linear_route(
            x, w, *settings, w_bias=w_bias, gamma=gamma if norm else None, eps=1e-6, device=device
        )
    wide = x.astype(float)
    if norm:
        exact = wide * gamma.astype(float) / np.sqrt(np.mean(wide**2, -1, keepdims=True) + 1e-6)
        wide = normed[0].astype(float)
        np.testing.assert_allclose(wide, exact, rtol=2**-8 if dtype == bfloat16 else 1e-5)
    logits = wide @ w.astype(float).T + w_bias.astype(float)
    for token in np.ndindex(tokens):
        expected_ids, expected_weights = route_by_the_book(logits[token], *settings)
        assert ids[token].tolist() == expected_ids
        np.testing.assert_allclose(weights[token], expected_weights, rtol=1e-4)


@pytest.mark.parametrize("experts, tokens", [(64, 4), (128, 3), (130, 4)])
def test_a_cta_may_take_several_experts(experts, tokens, device):
    report = ptxgen.build("LinearRouting", experts=experts, m=tokens, k=64, norm=True).verify(device)
    assert report, str(report)


def test_a_quantised_router(device):
    w = Weight.quantize(np.eye(8, 64, dtype=np.float32), "q8_0")
    ids, _ = ops.linear_route(np.arange(64, dtype=np.float32), w, 3, device=device)
    assert ids.tolist() == [7, 6, 5]


@pytest.mark.parametrize(
    "settings, reason",
    [
        ({"scoring": "tanh"}, "softmax"),
        ({"groups": 3}, "equal groups"),
        ({"top_groups": 2}, "groups is only 1"),
        ({"groups": 4}, "only 2 experts"),
        ({"bias": np.zeros(7, np.float32)}, "bias must have shape"),
    ],
)
def test_a_router_that_cannot_be_is_refused(settings, reason):
    with pytest.raises(UsageError, match=reason):
        ops.route(np.zeros((1, 8), np.float32), 3, **settings, device="sim")
