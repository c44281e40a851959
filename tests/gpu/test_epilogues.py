"""Epilogues at full size, on torch's tensors."""

import pytest

from ptxgen import epilogue as ep
from ptxgen import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional


def normal(*shape, scale=1.0):
    generator = torch.Generator("cuda").manual_seed(sum(shape))
    return (scale * torch.randn(shape, device="cuda", generator=generator)).half()


def assert_rows_close(out, expected, limit):
    assert out.shape == expected.shape
    assert ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max() <= limit


def fused(acc, bias: ep.PerColumn, skip: ep.Tensor):
    h = ep.gelu(acc + bias) + skip
    return {"y": h, "lse": ep.logsumexp(h), "spread": ep.variance(h), "top": ep.amax(h, axis=0)}


@pytest.mark.parametrize(("batch", "m", "n"), [((), 4100, 4104), ((3,), 1000, 1000)])
def test_many_tiles_give_the_right_bits_every_time(batch, m, n):
    a, b = normal(*batch, m, 256), normal(*batch, 256, n, scale=1 / 16)
    bias, skip = normal(n), normal(m, n + 8)[:, 8:]
    first, *later = (ops.gemm(a, b, epilogue=fused, bias=bias, skip=skip) for _ in range(3))
    h = F.gelu(a.double() @ b.double() + bias, approximate="tanh") + skip
    assert_rows_close(first.y, h, 2e-3)
    assert_rows_close(first.lse, h.logsumexp(-1), 1e-5)
    assert_rows_close(first.spread, h.var(-1, correction=0), 1e-5)
    assert_rows_close(first.top, h.amax(-2), 1e-5)
    assert all(torch.equal(x, y) for again in later for x, y in zip(first, again, strict=True))


def test_a_replayed_graph_reads_device_scalars_afresh_and_adds_in_place():
    a, b = normal(2048, 128), normal(128, 4096, scale=1 / 16)
    scale, total = torch.zeros((), device="cuda"), torch.zeros(2048, 4096, device="cuda")

    def step():
        ops.gemm(a, b, epilogue="scale: DeviceScalar; add_into(scale * acc)", scale=scale, out=total)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    for value in (1, 4):
        scale.fill_(value)
        graph.replay()
    assert_rows_close(total, 5 * a.double() @ b.double(), 1e-5)
