"""A server's steps at real sizes, replayed from one graph, beside torch's own arithmetic."""

import pytest

from ptxgen import ops

torch = pytest.importorskip("torch")

SEQUENCES, TOKENS, KEYS, PAGE = 24, 1024, 4096, 16
STEPS = [
    [(1, 37 * i * i % KEYS + 1) for i in range(SEQUENCES)],
    [(4, KEYS)] + [(4, 100)] * 5,
    [(1, 2500)] * 20 + [(700, 1900), (0, 0), (200, 200)],
    [(1, 1)],
]
"""The queries and the keys of each sequence."""


def torchs(q, k, v, window=0, chunk=0, soft_cap=0.0, sinks=None, key_start=0, mask=None):
    """One sequence in float64, from `[tokens, heads, size]`."""
    (queries, _, size), keys = q.shape, len(k)
    scores = torch.einsum("ihgd,jhd->hgij", q.double().unflatten(1, (k.shape[1], -1)), k.double()) / size**0.5
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    j = torch.arange(keys, device="cuda")
    i = j[keys - queries :, None]
    sees = (j <= i) & (j > i - (window or keys)) & (j >= key_start)
    if chunk:
        sees &= (j - key_start) // chunk == (i - key_start) // chunk
    if mask is not None:
        listed = min(queries, mask.shape[1])
        sees[:, keys - queries : keys - queries + listed] &= mask[:, :listed]
    powers = scores.exp() * sees
    total = powers.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp().view(k.shape[1], -1, 1, 1))
    return torch.einsum("hgij,jhd->ihgd", powers / total.clamp(1e-300), v.double()).flatten(1, 2)


@pytest.mark.parametrize(
    "heads, kv_heads, size, value_size, names",
    [
        (32, 8, 128, 128, ""),
        (64, 8, 64, 64, "sinks window"),
        (40, 8, 128, 128, "chunk key_start"),
        (16, 8, 256, 256, "soft_cap mask"),
        (8, 2, 512, 512, "window key_start sinks mask"),
        (128, 1, 576, 512, ""),
        (20, 1, 576, 512, "mask"),
    ],
)
def test_one_graph_serves_every_mix(heads, kv_heads, size, value_size, names):
    torch.manual_seed(0)
    pages = SEQUENCES * KEYS // PAGE
    q = torch.randn(TOKENS, heads, size, device="cuda").bfloat16()
    k, v = torch.randn(2, pages, PAGE, kv_heads, size, device="cuda", dtype=torch.bfloat16)
    v = v if value_size == size else k[..., :value_size]
    table = torch.randperm(pages, device="cuda").view(SEQUENCES, -1).int()
    offsets, lengths = (
        torch.zeros(count, dtype=torch.int32, device="cuda") for count in (SEQUENCES + 1, SEQUENCES)
    )
    options = {
        "window": 300,
        "chunk": 1000,
        "soft_cap": 3.0,
        "sinks": torch.randn(heads, device="cuda") + 4,
        "key_start": torch.randint(0, 90, (SEQUENCES,), device="cuda"),
        "mask": torch.rand(TOKENS, 8, device="cuda") < 0.6,
    }
    options = {name: options[name] for name in names.split()}
    step = {"causal": True, "q_offsets": offsets, "seq_len": lengths, "block_table": table}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = ops.attention(q, k.transpose(1, 2), v.transpose(1, 2), **step, **options)

    for sequences in STEPS:
        queries, keys = torch.tensor(sequences + [(0, 0)] * (SEQUENCES - len(sequences))).T
        offsets[1:], lengths[:] = queries.cumsum(0), keys
        graph.replay()
        first = y[: offsets[-1]].clone()
        graph.replay()
        assert torch.equal(y[: len(first)], first)
        for i in queries.nonzero()[:, 0].tolist():
            rows = slice(*offsets[i : i + 2].tolist())
            own = {"key_start": i, "mask": rows}
            own = {name: value[own[name]] if name in own else value for name, value in options.items()}
            expected = torchs(q[rows], *(each[table[i]].flatten(0, 1)[: keys[i]] for each in (k, v)), **own)
            assert ((y[rows] - expected).norm(dim=-1) <= 8e-3 * expected.norm(dim=-1)).all()
