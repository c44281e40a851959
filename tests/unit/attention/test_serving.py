"""`ops.attention` and `ops.decode_attention` on a server's batches, with each option alone and in company."""

import numpy as np
import pytest

import ptxgen
from ptxgen import Simulator, UsageError, compare, ops
from ptxgen.checking import F16_LIMIT
from tests.unit.attention.steps import BF16, FP8, Step, random_step

CARDS = {"sm_90a": (9, 0), "sm_89": (8, 9), "sm_80": (8, 0), "sm_75": (7, 5)}
each_path = pytest.mark.parametrize("card", ["sm_90a", "sm_80"])


@pytest.fixture(autouse=True)
def small_caches_are_balanced_too(monkeypatch):
    monkeypatch.setattr("ptxgen.registry.ops.attention._BALANCED_BYTES", 0)


def on(card, device, sms=3):
    """Few SMs keep the simulator quick, and still split the keys."""
    if device != "sim" and card != "sm_90a":
        pytest.skip("the ops build for the card at hand")
    return Simulator(sms, capability=CARDS[card]) if device == "sim" else device


@each_path
@pytest.mark.parametrize(
    "options",
    [
        {"page": 16},
        {"window": 37, "layout": "packed"},
        {"chunk": 48},
        {"key_start": True, "layout": "dense", "sequences": ((20, 150), (20, 20), (20, 60))},
        {"mask": True, "causal": False},
        {"sinks": True, "heads": (7, 1)},
        {"page": 1, "layout": "decode"},
        {"fp8": "per_head", "page": 8},
        {"sizes": (48, 24), "dtype": BF16},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_option(options, card, device):
    Step(**options).run(on("sm_89" if card == "sm_80" and "fp8" in options else card, device))


@pytest.mark.parametrize("seed", [pytest.param(s, marks=[pytest.mark.slow] * (s >= 6)) for s in range(60)])
def test_options_together(seed, device):
    card = "sm_89" if seed % 3 == 0 and device == "sim" else "sm_90a"
    random_step(seed).run(on(card, device, sms=1 + seed % 5), on_device=seed % 2 == 1)


MLA = {"sequences": ((1, 150), (2, 40)), "heads": (4, 1), "latent": True, "sizes": (576, 512), "page": 16}


@pytest.mark.parametrize(
    "card, options",
    [
        ("sm_90a", MLA | {"dtype": BF16}),
        ("sm_90a", MLA | {"heads": (128, 1), "layout": "decode", "sequences": ((1, 130),)}),
        ("sm_90a", MLA | {"heads": (20, 1), "sequences": ((4, 200), (4, 70))}),
        ("sm_90a", MLA | {"sizes": (512, 512), "sinks": True}),
        ("sm_90a", MLA | {"sizes": (320, 256), "page": 0}),
        ("sm_90a", MLA | {"fp8": "one", "layout": "decode"}),
        ("sm_75", MLA),
        ("sm_90a", MLA | {"sizes": (512, 512), "latent": False}),
        ("sm_80", MLA | {"sizes": (512, 512), "latent": False, "layout": "decode"}),
        ("sm_80", MLA | {"dtype": np.float32, "sequences": ((2, 40),)}),
        ("sm_90a", {"sizes": (192, 128), "heads": (2, 2), "layout": "packed", "sequences": ((140, 140),)}),
    ],
    ids=str,
)
def test_wide_heads_and_latent_caches(card, options, device):
    Step(**options).run(on(card, device, sms=4))


@pytest.mark.parametrize(
    "options", [{"sinks": True, "key_start": True, "fp8": "per_head"}, {"chunk": 40}], ids=str
)
def test_the_kernel_for_one_sequence_has_the_same_options(options, device):
    Step(((1, 300),), "decode", **options).run(device)


def test_whole_tiles_beside_streamed_ones_repeat_their_bits(device):
    step = Step(((1, 400), (100, 120), (2, 260), (50, 50)), heads=(8, 2))
    first, second = (step.run(on("sm_90a", device, sms=4), on_device=True) for _ in range(2))
    assert np.array_equal(first, second)


@pytest.mark.parametrize(
    "splits", [2, 3, 7, 11, *(pytest.param(n, marks=pytest.mark.slow) for n in (40, 300))]
)
def test_any_number_of_splits_is_merged(splits, device):
    """On `mma.sync` an SM has two ranges. Past 256 splits, a lane of the merge loads more than once."""
    card = on("sm_80" if device == "sim" else "sm_90a", device, sms=(splits + 1) // 2)
    Step(((1, 128 * splits - 70),), heads=(3, 1), sizes=(24, 24), sinks=True).run(card)


@pytest.mark.parametrize("queries, sms", [(260, 4), (130, 3), (130, 5)])
def test_every_tile_of_a_dense_batch_finds_a_place_in_a_pair(queries, sms, device):
    Step(((queries, queries + 9),) * 3, "dense", heads=(1, 1)).run(on("sm_90a", device, sms), on_device=True)


@pytest.mark.parametrize(
    "options",
    [
        {"sequences": ((70, 70), (70, 90)), "heads": (6, 2), "key_start": True, "mask": True},
        {"sequences": ((2, 700), (2, 300)), "heads": (2, 2), "sinks": True},
        pytest.param({"sequences": ((130, 200),) * 2, "sizes": (256, 256)}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_long_dense_batch_is_balanced_too(options, device, monkeypatch):
    monkeypatch.setattr("ptxgen.registry.ops.attention_choices._BALANCED_FLOPS", 0)
    monkeypatch.setattr("ptxgen.registry.ops.attention_choices._LARGEST_STATIC_HEAD", 0)
    Step(layout="dense", **options).run(on("sm_90a", device, sms=5), on_device=True)


@pytest.mark.parametrize("page", [0, 2])
def test_a_new_token_is_stored_before_a_balanced_decode(page, device):
    """The kernel for one sequence does it all in one launch, so it serves as the reference."""
    rng, lengths = np.random.default_rng(0), np.int32([40, 0, 7])
    q, k, v = (rng.standard_normal((3, heads, 32)).astype(np.float16) for heads in (4, 2, 2))
    caches = [rng.standard_normal((3, 2, 48, 32)).astype(np.float16) for _ in range(2)]
    token = {
        "k": k,
        "v": v,
        "rope": "neox",
        "q_gamma": np.ones(32, np.float32),
        "k_gamma": np.ones(32, np.float32),
    }

    def paged(cache):
        return np.ascontiguousarray(cache.reshape(3, 2, -1, page, 32).swapaxes(1, 2)).reshape(-1, 2, page, 32)

    ours = [paged(cache) if page else cache.copy() for cache in caches]
    table = np.arange(72, dtype=np.int32).reshape(3, 24) if page else None
    y = ops.decode_attention(q, *ours, lengths, block_table=table, **token, device=on("sm_90a", device))
    assert compare(y, ops.decode_attention(q, *caches, lengths, splits=1, **token, device=device), F16_LIMIT)
    for found, expected in zip(ours, caches, strict=True):
        assert np.array_equal(found, paged(expected) if page else expected)


def test_the_write_to_a_latent_cache(device):
    rng, slots, scale = np.random.default_rng(0), np.int32([5, -1, 2]), np.float32([0.5])
    latent, rotary = (rng.standard_normal((3, 1, size)).astype(np.float16) for size in (512, 64))
    whole, in_parts = (ptxgen.to_device(np.zeros((2, 1, 4, 576), FP8), device) for _ in range(2))
    ops.cache_write(np.concatenate([latent, rotary], -1), None, whole, None, slots, k_scale=scale)
    ops.cache_write(
        rotary, latent, in_parts[..., 512:], in_parts[..., :512], slots, k_scale=scale, v_scale=scale
    )
    expected = np.zeros((8, 576), FP8)
    expected[[5, 2]] = (np.concatenate([latent, rotary], -1)[[0, 2], 0].astype(np.float32) * 2).astype(FP8)
    for cache in (whole, in_parts):
        assert np.array_equal(cache.numpy().reshape(8, 576), expected)


Q, CACHE = np.zeros((2, 4, 32), np.float16), np.zeros((2, 2, 16, 32), np.float16)
INDICES = {"q_offsets": np.int32([0, 1, 2]), "seq_len": np.int32([3, 3])}


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"chunk": 4}, "without causal"),
        ({"sinks": np.zeros(3, np.float32)}, "sinks"),
        ({"key_start": np.zeros(2, np.float32)}, "key_start must hold int32"),
        ({"mask": np.zeros((2, 1), np.float32)}, "mask must hold"),
        ({"k_scale": np.ones(1, np.float32)}, "for FP8 caches"),
    ],
)
def test_bad_calls_are_refused(options, reason):
    with pytest.raises(UsageError, match=reason):
        ops.attention(Q, CACHE, CACHE, **INDICES, **options, device="sim")


@pytest.mark.parametrize(
    "options", [{"ring": True}, {"appends": "contiguous", "row_axes": 1, "queries": True}], ids=str
)
def test_writes_round_a_ring_and_through_strides(options, device):
    report = ptxgen.build("CacheWrite", tokens=5, head_dim=16, n_kv_heads=2, **options).verify(device)
    assert report, str(report)


@pytest.mark.parametrize(
    "options", [{"heads": (8, 8), "sizes": (96, 96)}, {"heads": (12, 6), "sinks": True}], ids=str
)
def test_gangs_of_neighbouring_kv_heads(options, device):
    Step(((1, 500), (2, 40)), **options).run(on("sm_90a", device, sms=8))
