"""Attention on torch's tensors: beside torch's own, in graphs, and at sizes that only a GPU reaches."""

import pytest

import ptxgen
from ptxgen import ops

torch = pytest.importorskip("torch")

LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 8e-3}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def indices(*values):
    return torch.tensor(values, device="cuda")


def torchs(q, k, v, causal=False, window=0, scale=None):
    """In float64, with the mask lined up with the last key."""
    queries, keys = q.shape[-2], k.shape[-2]
    mask = torch.ones(queries, keys, dtype=torch.bool, device="cuda")
    if causal:
        mask = mask.tril(keys - queries).triu(keys - queries - (window or keys) + 1)
    return torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask, scale=scale, enable_gqa=True
    )


def assert_close(got, expected):
    assert got.shape == expected.shape
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < LIMITS[got.dtype]


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize(
    ("head_dim", "queries", "keys", "options"),
    [
        (128, 1500, 1500, {"causal": True}),
        (64, 700, 1333, {}),
        (256, 300, 1100, {"causal": True, "scale": 0.03}),
        (256, 1400, 1400, {"causal": True}),
        (80, 1000, 1200, {"causal": True, "window": 300}),
    ],
)
def test_prefill_agrees_with_torch(dtype, head_dim, queries, keys, options):
    """On views of token-major arrays, with several tiles for each SM."""
    q = normal(3, queries, 24, head_dim, dtype=dtype).transpose(1, 2)
    k, v = normal(3, keys, 2, 12, head_dim, dtype=dtype).permute(2, 0, 3, 1, 4)
    assert_close(ops.attention(q, k, v, **options), torchs(q, k, v, **options))


def test_keys_that_are_expanded_over_the_batch():
    q, (k, v) = normal(3, 4, 200, 64), normal(2, 1, 2, 200, 64).expand(-1, 3, -1, -1, -1)
    assert_close(ops.attention(q, k, v), torchs(q, k, v))


@pytest.mark.parametrize("dtype", LIMITS)
def test_one_graph_serves_every_length(dtype):
    q, (k, v) = normal(1, 32, 128, dtype=dtype), normal(2, 1, 8, 20000, 128, dtype=dtype)
    seq_len, graph = indices(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = ops.decode_attention(q, k, v, seq_len)
    larger = normal(2, 32, 128, dtype=dtype)
    for length in (1, 17, 256, 257, 1000, 20000, 2, 4099):
        ops.decode_attention(larger, k.expand(2, -1, -1, -1), v.expand(2, -1, -1, -1), indices(20000, 9000))
        seq_len.fill_(length)
        graph.replay()
        assert_close(y, torchs(q[:, :, None], k[:, :, :length], v[:, :, :length])[:, :, 0])


def test_split_decode_gives_the_same_bits_on_two_streams_at_once():
    q, (k, v), seq_len = normal(1, 8, 128), normal(2, 1, 2, 9000, 128), indices(9000)
    expected, results, streams = (
        ops.decode_attention(q, k, v, seq_len),
        [],
        [torch.cuda.Stream() for _ in "ab"],
    )
    torch.cuda.synchronize()
    for stream in streams * 100:
        with torch.cuda.stream(stream):
            results.append(ops.decode_attention(q, k, v, seq_len))
    torch.cuda.synchronize()
    assert (torch.stack(results) == expected).all()


def test_continuous_batching_over_token_major_pages():
    """Three sequences' chunks go to scattered pages, are attended to, and then each decodes a token."""
    lengths, chunks, page_size = [700, 33, 1500], [300, 33, 1], 16
    caches = torch.full((2, 300, page_size, 4, 128), torch.nan, device="cuda", dtype=torch.bfloat16)
    k_cache, v_cache = caches.transpose(2, 3)
    table = torch.randperm(300, device="cuda").view(3, 100).int()
    q, k, v = ([normal(length + 1, heads, 128) for length in lengths] for heads in (16, 4, 4))
    for pages, keys, values in zip(table, k, v, strict=True):
        position = torch.arange(len(keys) - 1, device="cuda")
        slots = pages[position // page_size] * page_size + position % page_size
        ops.cache_write(keys[:-1], values[:-1], k_cache, v_cache, slots)

    paged = {"seq_len": indices(*lengths), "block_table": table}
    packed = torch.cat([queries[-1 - chunk : -1] for queries, chunk in zip(q, chunks, strict=True)])
    prefilled = ops.attention(
        packed, k_cache, v_cache, causal=True, q_offsets=indices(0, *chunks).cumsum(0), **paged
    )
    last_q, last_k, last_v = (torch.stack([tokens[-1] for tokens in each]) for each in (q, k, v))
    decoded = ops.decode_attention(
        last_q, k_cache, v_cache, paged["seq_len"] + 1, block_table=table, k=last_k, v=last_v
    )
    for chunk, token, *sequence in zip(prefilled.split(chunks), decoded, q, k, v, strict=True):
        expected = torchs(*(x.transpose(0, 1) for x in sequence), causal=True).transpose(0, 1)
        assert_close(torch.cat([chunk, token[None]]), expected[-1 - len(chunk) :])


def test_a_batch_of_65537():
    q, (k, v) = normal(65537, 2, 1, 16), normal(2, 65537, 1, 3, 16)
    weights = (q.double() @ k.double().mT / 4).softmax(-1)
    assert_close(ops.attention(q, k, v), weights @ v.double())
    seq_len = torch.full((65537,), 3, device="cuda")
    assert_close(ops.decode_attention(q[:, :, 0], k, v, seq_len), (weights @ v.double())[:, :, 0])


@pytest.mark.parametrize("target", ["sm_80", "native"])
def test_pages_that_start_past_2_to_the_31_elements(target):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("this needs 10 GB")
    pages = (1 << 17) + 2
    k_cache, v_cache = torch.empty(2, pages, 8, 16, 128, device="cuda", dtype=torch.bfloat16)
    q, (k, v) = normal(16, 32, 128), normal(2, 16, 8, 128)
    ops.cache_write(k, v, k_cache, v_cache, torch.arange(16, device="cuda") + 16 * (pages - 1))
    expected = torchs(*(x.transpose(0, 1) for x in (q, k, v)), causal=True).transpose(0, 1)

    paged = {"k_cache": k_cache, "v_cache": v_cache, "seq_len": indices(16).int()}
    paged["block_table"] = indices([pages - 1]).int()
    options = {"page_size": 16, "dtype": "bf16", "target": target}
    prefill = ptxgen.build("FlashAttention", layout="cache", causal=True, **options)
    assert_close(prefill(q=q, q_offsets=indices(0, 16).int(), **paged), expected)
    assert_close(ptxgen.build("DecodeAttention", **options)(q=q[-1:], **paged), expected[-1:])
