"""The row ops on frameworks' arrays: beside torch's own, in graphs, and at sizes that only a GPU reaches."""

import numpy as np
import pytest

from ptxgen import ops
from ptxgen.registry.sampling.reference import probabilities


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "shape", [(4096,), (3, 200, 896), (140, 50257), (2, 128256), (200, 128256), (2, 1 << 21)]
)
def test_the_ops_agree_with_torch(shape, dtype, torch):
    functional, columns = torch.nn.functional, shape[-1:]
    x = torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))
    weight, bias = torch.randn(2, *columns, device="cuda")
    wide = [tensor.double() for tensor in (weight, bias)]
    for got, expected in (
        (ops.rms_norm(x, weight), functional.rms_norm(x.double(), columns, wide[0], 1e-5)),
        (ops.layer_norm(x, weight, bias), functional.layer_norm(x.double(), columns, *wide)),
        (ops.softmax(x), x.double().softmax(-1)),
    ):
        assert (got.dtype, got.shape) == (x.dtype, x.shape)
        error = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert error.max() < (1e-5 if dtype == "float32" else 8e-3)
    assert torch.equal(ops.argmax(x), x.argmax(-1))


def test_rows_that_start_past_2_to_the_32_elements(torch):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("this needs 12 GB")
    x = torch.ones((1 << 20) + 2, 4096, device="cuda", dtype=torch.bfloat16)
    x[0] = x[1 << 19] = x[-1] = torch.randn(4096, device="cuda")
    indices = ops.argmax(x)
    assert indices[0] == indices[1 << 19] == indices[-1] == x[0].argmax()
    for op in (ops.rms_norm, ops.softmax):
        expected = op(x[: 1 << 10])[0]
        op(x, out=x)
        assert all(torch.equal(x[row], expected) for row in (0, 1 << 19, -1))


def test_a_replayed_graph_draws_afresh_and_sees_new_settings(torch):
    """The first call, which builds the kernel, is the captured one."""
    logits = torch.zeros(4, 3001, device="cuda")
    temperature, counter = torch.ones(4, device="cuda"), torch.zeros(4, dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        tokens = ops.sample(logits, temperature, seed=1, counter=counter)
    for step in range(3):
        graph.replay()
        assert torch.equal(tokens, ops.sample(logits, seed=1, counter=step))
    temperature.zero_()
    graph.replay()
    assert not tokens.any() and (counter == 4).all()


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (50, 1.0), (0, 0.8), (1000, 0.9)])
def test_the_distribution_over_a_whole_vocabulary(top_k, top_p, torch):
    count, logits = 20_000, 3 * torch.randn(128256, device="cuda", dtype=torch.bfloat16)
    tokens = ops.sample(logits.expand(count, -1), 0.9, top_k, top_p, seed=5).cpu().numpy()
    expected = count * probabilities(logits.double().cpu().numpy(), 0.9, top_k, top_p)
    assert (expected[tokens] > 0).all()
    order = np.argsort(-expected)
    groups = np.unique(np.minimum(np.cumsum(expected[order]), count - 1) // 100, return_inverse=True)[1]
    seen, due = (
        np.bincount(groups, counts[order]) for counts in (np.bincount(tokens, minlength=128256), expected)
    )
    assert ((seen - due) ** 2 / due).sum() < len(due) + 4 * np.sqrt(2 * len(due))


def test_ops_follow_the_current_stream(torch):
    x = torch.zeros(64, 256, device="cuda")
    ops.softmax(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x[:, 3] = 1000
        assert (ops.softmax(x)[:, 3] == 1).all()


def test_cupy_arrays_come_back_as_cupy():
    cupy = pytest.importorskip("cupy")
    host = np.random.default_rng(0).standard_normal((2, 3, 100), np.float32)
    indices = ops.argmax(cupy.asarray(host)[..., 1:51])
    np.testing.assert_array_equal(indices.get(), host[..., 1:51].argmax(axis=-1))


def test_jax_arrays_come_back_as_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    y = ops.softmax(jax.device_put(np.zeros((2, 3, 8), np.float32)))
    assert isinstance(y, jax.Array)
    np.testing.assert_array_equal(y, np.full((2, 3, 8), 1 / 8))
