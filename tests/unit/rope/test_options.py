"""`rotary_size`, `magnitude` and `sections`, which `rope`, `cache_write` and decode's append all take."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen import UsageError, ops
from ptxgen.testing import assert_correct


def rotated_in_each_place(x, positions, pairs, device, **options):
    """The f32 `x[tokens, heads, head_dim]` as each op rotates it, as a query or as the key that it stores."""
    tokens, heads, head_dim = x.shape
    yield ops.rope(x, positions, neox=pairs == "neox", device=device, **options)
    options |= {"positions": positions, "rope": pairs, "device": device}
    caches = np.zeros((2, tokens, heads, 1, head_dim), np.float32)
    yield ops.cache_write(x, x, *caches, np.arange(tokens), q=x, **options)
    yield caches[0, :, :, 0]
    caches = np.zeros_like(caches)
    ops.decode_attention(x, *caches, np.ones(tokens, np.int32), k=x, v=x, **options)
    yield caches[0, :, :, 0]


@pytest.mark.parametrize(
    ("pairs", "interleave", "followed"),
    [("plain", False, [0, 0, 0, 1, 1, 2]), ("neox", True, [0, 1, 2, 0, 1, 0])],
)
def test_which_position_each_pair_follows_and_what_is_magnified(pairs, interleave, followed, device):
    positions = np.int64([[1, 9, 4], [2, 9, 5], [3, 9, 6]])[:, ::2]
    angles = positions.T[:, None, followed] * 100 ** (-np.arange(6) / 6)
    first, second = (slice(0, 6), slice(6, 12)) if pairs == "neox" else (slice(0, 12, 2), slice(1, 12, 2))
    x = np.full((2, 1, 16), 7, np.float32)
    x[..., first], x[..., second] = 1, 0
    expected = x.copy()
    expected[..., first], expected[..., second] = 1.5 * np.cos(angles), 1.5 * np.sin(angles)
    options = {"rotary_size": 12, "magnitude": 1.5, "sections": [3, 2, 1], "interleave_sections": interleave}
    for got in rotated_in_each_place(x, positions, pairs, device, theta=100, **options):
        np.testing.assert_allclose(got, expected, atol=5e-6)


def test_sections_of_the_last_tokens_of_a_batch(device):
    """Their rows are not evenly spaced, and text has one position for every section."""
    rng = np.random.default_rng(0)
    x, positions = rng.standard_normal((2, 5, 1, 8), np.float32), rng.integers(99, size=(2, 5))
    expected = ops.rope(x, positions, device=device)[:, -2:]
    got = ops.rope(x[:, -2:], np.broadcast_to(positions[:, -2:], (2, 2, 2)), sections=(1, 3), device=device)
    np.testing.assert_array_equal(got, expected)


@st.composite
def options(draw):
    head_dim = draw(st.sampled_from([8, 46, 64, 96, 128, 256]))
    pairs = draw(st.sampled_from([head_dim // 2, head_dim // 4]) | st.integers(1, head_dim // 2))
    cuts = sorted(draw(st.lists(st.integers(0, pairs), max_size=3)))
    sections = np.diff([0, *cuts, pairs]).tolist() if cuts else []
    return {
        "head_dim": head_dim,
        "rotary_size": 2 * pairs,
        "magnitude": draw(st.sampled_from([1.0, 1.3466])),
        "sections": sections,
        "interleave_sections": bool(sections) and draw(st.booleans()),
        "dtype": draw(st.sampled_from(["f32", "f16", "bf16"])),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["BatchedRope", "CacheWrite", "DecodeAttention"])
def test_any_options_on_any_head(name, device):
    @settings(max_examples=15)
    @given(options(), st.booleans(), st.booleans(), st.integers(0, 2))
    def check(shared, neox, factors, row_axes):
        new = {"n_heads": 4, "n_kv_heads": 2, "rope": "neox" if neox else "plain", "rope_factors": factors}
        own = {
            "BatchedRope": {"num_heads": 3, "batch_size": 4, "neox": neox, "factors": factors},
            "CacheWrite": {**new, "tokens": 4, "queries": True, "qk_norm": True},
            "DecodeAttention": {**new, "max_seq_len": 40, "batch_size": 2, "append": True, "positions": True},
        }[name] | ({} if name == "DecodeAttention" else {"row_axes": row_axes})
        assert_correct(ptxgen.build(name, **shared, **own), device, checks=["fewer_rows"])

    check()


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "embedding", "rope"),
    [
        ("qwen2_vl", "Qwen2VL", {"mrope_section": [16, 24, 24]}),
        ("qwen3_5", "Qwen3_5Text", {"mrope_section": [6, 5, 5], "partial_rotary_factor": 0.25}),
    ],
)
@pytest.mark.torch
def test_yarn_and_m_rope_match_transformers(model, embedding, rope, device):
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    config = getattr(theirs, embedding.removesuffix("Text") + "TextConfig")(
        hidden_size=256, num_attention_heads=2, head_dim=128, max_position_embeddings=256
    )
    config.rope_parameters = {"rope_theta": 1e6, **YARN, **rope}
    rotary = getattr(theirs, f"{embedding}RotaryEmbedding")(config)
    torch.manual_seed(0)
    x, positions = torch.randn(5, 2, 128), torch.randint(256, (3, 5))
    expected, _ = theirs.apply_rotary_pos_emb(x[None], x[None], *rotary(x, positions[:, None]), 2)

    pairs = len(rotary.inv_freq)
    options = {
        "theta": 1e6,
        "rotary_size": 2 * pairs,
        "factors": np.float32(1e6 ** (-np.arange(pairs) / pairs) / rotary.inv_freq.numpy()),
        "magnitude": rotary.attention_scaling,
        "sections": rope["mrope_section"],
        "interleave_sections": model == "qwen3_5",
    }
    assert options["magnitude"] > 1.1
    for got in rotated_in_each_place(x.numpy(), positions.numpy(), "neox", device, **options):
        np.testing.assert_allclose(got, expected[0], atol=2e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sections": [1, 2]}, "add up to the 4 pairs"),
        ({"sections": [1, 1, 2]}, r"positions must have shape \(3, 2\)"),
        ({"sections": [5, -1]}, "whole numbers"),
        ({"sections": [1, 1, 1, 1, 0]}, "up to 4"),
        ({"sections": [2, 2], "magnitude": 0.0}, "magnitude"),
        ({"sections": [2, 3], "rotary_size": 10}, "at most head_dim"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        ops.rope(np.zeros((2, 1, 8), np.float32), np.zeros((2, 2), np.int32), device="sim", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"magnitude": 2.0}, "without rope"),
        ({"rope": "neox", "sections": [32, 32]}, "without positions"),
        ({"rope": "neox", "interleave_sections": True}, "without sections"),
    ],
)
def test_options_without_effect_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        ptxgen.build("DecodeAttention", head_dim=128, append=True, **options)
