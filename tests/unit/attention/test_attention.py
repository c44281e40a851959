"""The attention kernels against their references: drawn shapes and options, and inputs known to be hard."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxgen
from ptxgen.sim import Simulator
from ptxgen.testing import assert_correct

PREFILL_PATHS = {
    "sm_75": {"target": "sm_75"},
    "mma": {"target": "sm_80"},
    "wgmma": {"target": "sm_90a"},
    "cuda_cores": {"target": "sm_80", "tensor_cores": False},
}
every_path = pytest.mark.parametrize("path", PREFILL_PATHS)
ONE_HEAD = {"n_heads": 1, "n_kv_heads": 1}


def build(name, device, target="sm_80", **options):
    if device == "cuda" and not ptxgen.TARGETS[target].runs_on(ptxgen.resolve_device(device).capability):
        pytest.skip(f"this GPU cannot run {target}")
    return ptxgen.build(name, target=target, **options)


def prefill(path, device, **options):
    return build("FlashAttention", device, **PREFILL_PATHS[path], **options)


def indices(*values):
    return np.array(values, np.int32)


def poisoned(inputs, first_seen, written=0):
    """With NaN in every row of the caches but those from `first_seen` up to each length less `written`."""
    used = np.zeros(inputs["k_cache"].shape[::2], bool)
    for sequence, (first, length) in enumerate(zip(first_seen, inputs["seq_len"], strict=True)):
        page, row = np.divmod(np.arange(max(first, 0), length - written), used.shape[1])
        used[inputs["block_table"][sequence, page] if "block_table" in inputs else sequence, row] = True
    for name in ("k_cache", "v_cache"):
        inputs[name].swapaxes(1, 2)[~used] = np.nan
    return inputs


def seeded_draws(count):
    """That many seeds, and seven times as many slow ones."""
    return pytest.mark.parametrize(
        "seed",
        [pytest.param(seed, marks=pytest.mark.slow if seed >= count else ()) for seed in range(8 * count)],
    )


def scoring_options(pick):
    kv_heads = pick(1, 2)
    return {
        "head_dim": pick(64, 128, 256, pick(*range(8, 257, 8)), pick(*range(8, 129, 8))),
        "n_kv_heads": kv_heads,
        "n_heads": kv_heads * pick(1, 2, 3),
        "batch_size": pick(1, 2, 3),
        "scale": pick(None, 0.05),
        "soft_cap": pick(0, 0, 2.5),
        "lse": pick(False, True),
    }


def picker(*seed):
    rng = np.random.default_rng(seed)
    return lambda *choices: choices[rng.integers(len(choices))]


@every_path
@seeded_draws(4)
def test_prefill_with_mixed_options(path, seed, device):
    pick = picker(seed, list(PREFILL_PATHS).index(path))
    options = scoring_options(pick) | {
        "seq_len": pick(1, 37, 128, 150),
        "layout": pick("dense", "packed", "cache", "cache"),
        "causal": pick(True, True, False),
        "dtype": pick(*{"sm_75": ["f16", "f32"], "wgmma": ["f16", "bf16"]}.get(path, ["f16", "bf16", "f32"])),
    }
    options["window"] = pick(0, 1, 20, 100) if options["causal"] else 0
    if options["layout"] == "cache":
        options |= {"page_size": pick(0, 16, 48, 256), "int64": pick("", "seq_len,q_offsets")}
        if path in ("mma", "cuda_cores"):
            options |= {"cache_dtype": pick("same", "f16", "e4m3")}
    if options.get("cache_dtype") == "e4m3":
        kernel = build("FlashAttention", device, **PREFILL_PATHS[path] | {"target": "sm_89"}, **options)
    else:
        kernel = prefill(path, device, **options)
    inputs = kernel.sample_inputs(
        seed, **({"kv_len": pick(5, 128, 290)} if options["layout"] == "dense" else {})
    )
    if options["layout"] == "cache":
        first_seen = inputs["seq_len"] - np.diff(inputs["q_offsets"]) + 1 - (options["window"] or 10**6)
        inputs = poisoned(inputs, first_seen)
    assert_correct(kernel, device, checks=(), **inputs)


@seeded_draws(16)
def test_decode_with_mixed_options(seed, device):
    pick = picker(seed)
    target = pick("sm_75", "sm_80", "sm_90a", "sm_90a")
    options = scoring_options(pick) | {
        "max_seq_len": pick(40, 300, 700),
        "dtype": pick("f32", "f16", "bf16"),
        "cache_dtype": pick("same", "same", "f16", *["e4m3", "e5m2"] * (target == "sm_90a")),
        "window": pick(0, 0, 1, 290),
        "page_size": pick(0, 0, 16, 48),
        "splits": pick(0, 3, 20),
        "warps": pick(0, 0, 1, 3),
        "int64": pick("", "seq_len"),
        "append": pick(False, True),
        "constant_cache": pick(False, True),
    }
    options["n_heads"] = options["n_kv_heads"] * pick(1, 4, 7, 12, 17)
    if options["append"]:
        options |= {"rope": pick("none", "plain", "neox"), "qk_norm": pick(False, True)}
        options["rope_factors"] = options["rope"] != "none" and pick(False, True)
    kernel = build("DecodeAttention", device, target, **options)
    inputs = kernel.sample_inputs(seed)
    assert_correct(
        kernel,
        device,
        checks=(),
        **poisoned(inputs, inputs["seq_len"] - (options["window"] or 10**6), options["append"]),
    )


@seeded_draws(6)
def test_cache_write_with_mixed_options(seed, device):
    pick = picker(seed)
    options = {
        "tokens": pick(1, 5, 33),
        "head_dim": pick(8, 64, 72, 128, 256),
        "n_kv_heads": 3,
        "dtype": pick("f32", "f16", "bf16"),
        "cache_dtype": pick("same", "f16", "e4m3", "e5m2"),
        "rope": pick("none", "plain", "neox"),
        "int64": pick("", "slots"),
    }
    options |= pick({}, {"qk_norm": True, "gamma_dtype": pick("f32", "bf16")})
    options |= pick({}, {"queries": True, "n_heads": pick(3, 6, 21), "q_out_dtype": pick("same", "f16")})
    assert_correct(build("CacheWrite", device, "sm_89", **options), device, checks=(), seed=seed)


@pytest.mark.parametrize("path", ["mma", "wgmma"])
def test_prefill_of_any_lengths(path, device):
    kernel = prefill(
        path, device, head_dim=16, layout="packed", causal=True, batch_size=4, seq_len=600, **ONE_HEAD
    )

    @settings(max_examples=8)
    @given(st.lists(st.tuples(st.integers(0, 140), st.integers(0, 270)), max_size=4), st.integers(0, 3))
    def right_for(lengths, padding):
        q_offsets, kv_offsets = np.cumsum([(0, 0), *lengths], axis=0, dtype=np.int32).T.copy()
        sizes = {"tokens": int(q_offsets[-1]) + padding, "kv_tokens": int(kv_offsets[-1])}
        assert_correct(kernel, device, checks=(), q_offsets=q_offsets, kv_offsets=kv_offsets, **sizes)

    right_for()


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_decode_of_any_lengths(dtype, device):
    """They are clamped to the cache, and a token past it is not stored."""
    options = {"head_dim": 16, "max_seq_len": 200, "batch_size": 3, "warps": 2, "splits": 4, "append": True}
    kernel = build("DecodeAttention", device, dtype=dtype, **options, **ONE_HEAD)

    @settings(max_examples=10)
    @given(st.lists(st.integers(-2, 203) | st.sampled_from([0, 1, 200, 2**31 - 1]), min_size=3, max_size=3))
    def right_for(lengths):
        assert_correct(kernel, device, checks=(), seq_len=indices(*lengths))

    right_for()


@pytest.mark.parametrize("multiprocessors", [1, 3])
@pytest.mark.parametrize("options", [{}, {"layout": "cache", "page_size": 16}], ids=["dense", "paged"])
def test_the_rings_wrap_and_a_block_takes_several_tiles(multiprocessors, options):
    sizes = {"head_dim": 16, "n_heads": 3, "n_kv_heads": 1, "seq_len": 200, "tile_k": 32}
    kernel = prefill("wgmma", "sim", causal=True, **sizes, **options)
    assert_correct(kernel, Simulator(multiprocessors), checks=())


@pytest.mark.parametrize("multiprocessors", [1, 3, 40])
def test_decode_fills_any_gpu(multiprocessors):
    kernel = build("DecodeAttention", "sim", "sm_90a", head_dim=16, max_seq_len=700, warps=1, **ONE_HEAD)
    assert_correct(kernel, Simulator(multiprocessors), checks=())


# Hard cases. Each `attend` takes one head's [tokens, head_dim] arrays.


def attend_by_prefill(path, device, q, k, v, causal=False):
    kernel = prefill(path, device, head_dim=q.shape[1], causal=causal, dtype=q.dtype.name, **ONE_HEAD)
    return kernel(q=q[None, None], k=k[None, None], v=v[None, None], device=device)[0, 0]


def attend_by_decode(device, q, k, v, length=None, **options):
    kernel = build("DecodeAttention", device, head_dim=q.shape[1], dtype=q.dtype.name, **ONE_HEAD, **options)
    lengths, y = indices(len(k) if length is None else length), np.full((1, *q.shape), np.nan, q.dtype)
    return kernel(
        q=q[None], k_cache=k[None, None], v_cache=v[None, None], seq_len=lengths, y=y, device=device
    )[0]


@pytest.fixture(params=[*PREFILL_PATHS, "decode"])
def attend(request, device):
    if request.param == "decode":
        return lambda q, k, v: attend_by_decode(device, q, k, v)
    return lambda q, k, v: attend_by_prefill(request.param, device, q, k, v)


def filled(rows, value, head_dim=128, dtype=np.float16):
    return np.full((rows, head_dim), value, dtype)


@pytest.mark.parametrize("head_dim", [72, 80, 96, 112, 256])
def test_unusual_head_sizes(attend, head_dim):
    rng = np.random.default_rng(head_dim)
    k, v = rng.standard_normal((5, head_dim)).astype(np.float16), filled(5, np.arange(head_dim), head_dim)
    np.testing.assert_array_equal(attend(filled(1, 0, head_dim), k, v), v[:1])
    np.testing.assert_allclose(attend(k[:1], k, v), v[:1], rtol=2e-3)


def test_accumulators_are_not_kept_in_f16(attend):
    assert (attend(filled(1, 0), filled(128, 1), filled(128, 32768)) == 32768).all()
    assert (attend(filled(1, 300), filled(128, 300), filled(128, 1)) == 1).all()


def test_scores_that_keep_rising(attend):
    """Every tile moves the row max, far enough to overflow f16 weights that were not corrected."""
    k = filled(400, np.arange(400)[:, None] / 16, head_dim=16)
    weights = np.exp(np.arange(-399, 1) / 4)
    expected = weights @ k.astype(np.float64) / weights.sum()
    np.testing.assert_allclose(attend(filled(1, 1, head_dim=16), k, k)[0], expected, rtol=2e-3)


@every_path
def test_queries_before_the_first_key_give_zeros(path, device):
    y = attend_by_prefill(path, device, filled(4, 0), filled(2, 1), filled(2, [[1], [3]]), causal=True)
    np.testing.assert_array_equal(y, filled(4, [[0], [0], [1], [2]]))


@every_path
def test_no_keys_give_zeros(path, device):
    assert not attend_by_prefill(path, device, filled(3, 1), filled(0, 1), filled(0, 1)).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("length", "expected"), [(0, 0), (1, 2), (5, 2)])
def test_decode_with_empty_splits_and_nan_in_the_unused_cache(dtype, length, expected, device):
    cache = filled(64, np.nan, dtype=dtype)
    cache[:length] = 2
    assert (
        attend_by_decode(device, filled(1, 1, dtype=dtype), cache, cache, length, splits=8) == expected
    ).all()


@every_path
def test_prefill_with_nan_in_the_unused_cache(path, device):
    cache = filled(64, np.nan)[None, None]
    cache[:, :, :5] = 2
    kernel = prefill(path, device, layout="cache", **ONE_HEAD)
    lengths = {"q_offsets": indices(0, 3), "seq_len": indices(5)}
    assert (
        kernel(q=filled(3, 1)[:, None], k_cache=cache, v_cache=cache, **lengths, device=device) == 2
    ).all()


@pytest.mark.parametrize("head_dim", [1, 7, 46])
def test_heads_that_no_vector_divides(head_dim, device):
    sizes = {"head_dim": head_dim, "n_heads": 2, "dtype": "bf16"}
    kernel = build("DecodeAttention", device, n_kv_heads=1, max_seq_len=90, append=True, **sizes)
    assert_correct(kernel, device, checks=())
    assert_correct(build("MultiHeadAttention", device, seq_len=40, **sizes), device, checks=())


def test_a_padding_slot_writes_nothing(device):
    kernel = build("CacheWrite", device, head_dim=8, n_kv_heads=1, dtype="f32")
    caches = {name: np.full((1, 1, 8, 8), 7, np.float32) for name in ("k_cache", "v_cache")}
    new = filled(3, [[1], [np.nan], [np.nan]], 8, np.float32)[:, None]
    kernel(k=new, v=new, slots=indices(2, -1, 8), **caches, device=device)
    for cache in caches.values():
        np.testing.assert_array_equal(cache[0, 0, :, 0], [7, 7, 1, 7, 7, 7, 7, 7])


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_pages_and_offsets_out_of_range_stay_inside_the_buffers(target):
    """The simulator stops at any access outside a buffer."""
    paged = {"head_dim": 16, "page_size": 16, "batch_size": 2, **ONE_HEAD}
    wild = {"block_table": indices([-1, 2], [2**31 - 1, 0]), "seq_len": indices(32, 99), "pages": 2}
    decode = build("DecodeAttention", "sim", target, append=True, **paged)
    inputs = decode.sample_inputs(**wild)
    before = inputs["k_cache"].copy()
    np.testing.assert_array_equal(decode(**inputs, device="sim").k_cache, before)
    chunks = build("FlashAttention", "sim", target, layout="cache", seq_len=20, **paged)
    assert np.isfinite(
        chunks(**chunks.sample_inputs(q_offsets=indices(-5, 7, 999), **wild), device="sim")
    ).all()


SHARED_BYTES = {75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
"""NVIDIA's limits for a block, spelt out so that a slip in our own table cannot hide."""


@pytest.mark.parametrize("target", ptxgen.TARGETS)
def test_the_largest_head_fits_every_target(target):
    for name in ("FlashAttention", "DecodeAttention"):
        (launch,) = ptxgen.build(name, head_dim=256, n_heads=64, n_kv_heads=2, target=target).manifest[
            "launches"
        ]
        assert launch["shared_bytes"] <= SHARED_BYTES[ptxgen.TARGETS[target].sm]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("FlashAttention", {"n_heads": 6, "n_kv_heads": 4}, "must divide n_heads"),
        ("FlashAttention", {"head_dim": 46}, "multiple of 8"),
        ("FlashAttention", {"head_dim": 584}, "from 1 to 576"),
        ("FlashAttention", {"window": 8}, "no effect without causal"),
        ("FlashAttention", {"page_size": 16}, "no effect without layout=cache"),
        ("FlashAttention", {"tile_k": 24}, "multiple of 16"),
        ("FlashAttention", {"scale": 0}, "scale"),
        ("DecodeAttention", {"page_size": 8}, "multiple of 16"),
        ("DecodeAttention", {"rope": "neox"}, "no effect without append"),
        ("DecodeAttention", {"int64": "block_table"}, "does not take"),
        ("DecodeAttention", {"cache_dtype": "e4m3"}, "sm_89"),
        ("CacheWrite", {"theta": 5e5}, "no effect without rope"),
        ("CacheWrite", {"rope": "plain", "head_dim": 7}, "must be even"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(ptxgen.PtxgenError, match=message):
        ptxgen.build(name, **options)
