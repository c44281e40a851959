import numpy as np
import pytest

import ptxgen
from ptxgen import compare, ops
from ptxgen.checking import F16_LIMIT
from ptxgen.formats import FORMATS
from tests.unit.moe.test_layers import layer, moe_in_numpy

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_replayed_layer_follows_new_routing(tokens):
    arrays, formats = layer((tokens,), experts=6)
    tensors = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
    logits, graph = torch.randn(tokens, 6, device="cuda"), torch.cuda.CUDAGraph()

    def run():
        routing = ops.route(logits, 3)._asdict()
        return routing, ops.moe(**tensors | routing, **formats)

    run()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        routing, y = run()
    logits.normal_()
    graph.replay()
    assert routing["ids"].tolist() == logits.topk(3).indices.tolist()
    arrays |= {name: tensor.cpu().numpy() for name, tensor in routing.items()}
    assert compare(y.cpu().numpy(), moe_in_numpy(**arrays, **formats), F16_LIMIT)


@pytest.mark.parametrize(
    "name, target", [("ExpertGemm", "native"), ("ExpertGemm", "sm_80"), ("ExpertGemv", "native")]
)
def test_an_expert_past_four_gibibytes(name, target):
    experts, n, k, rng = 130, 14336, 4096, np.random.default_rng(0)
    x, rows = rng.standard_normal((1, k), np.float32), FORMATS["q4_k"].random(rng, 64, k)
    w = torch.zeros((experts, *FORMATS["q4_k"].shape(n, k)), dtype=torch.uint8, device="cuda")
    w[-1, -64:] = torch.from_numpy(rows)
    options, routing = (
        ({}, {"offsets": [0] * experts + [1]})
        if name == "ExpertGemm"
        else ({"top_k": 1}, {"ids": [[experts - 1]]})
    )
    kernel = ptxgen.build(name, m=1, n=n, k=k, experts=experts, target=target, **options)
    routing = {key: torch.tensor(values, dtype=torch.int32, device="cuda") for key, values in routing.items()}
    y = kernel(x=torch.from_numpy(x).cuda(), w=w, **routing)
    assert compare(y[:, -64:].cpu().numpy(), x.astype(float) @ FORMATS["q4_k"].decode(rows).T, F16_LIMIT)


@pytest.mark.parametrize("rows", [1, 9, 20])
def test_rows_of_weights_past_four_gibibytes(rows):
    """Through both kinds of GEMV and the GEMM, and as an embedding."""
    n, k, format, rng = (1 << 20) + 64, 4096, FORMATS["q8_0"], np.random.default_rng(0)
    x, some = rng.standard_normal((rows, k), np.float32), format.random(rng, 64, k)
    w = torch.zeros(format.shape(n, k), dtype=torch.uint8, device="cuda")
    w[:64] = w[-64:] = torch.from_numpy(some).cuda()
    y = ops.linear(torch.from_numpy(x).cuda(), w, format="q8_0")
    for part in (y[:, :64], y[:, -64:]):
        assert compare(part.cpu().numpy(), x.astype(float) @ format.decode(some).T, F16_LIMIT)
    picked = ops.embedding(torch.tensor([63, n - 1], device="cuda"), w, format="q8_0")
    np.testing.assert_array_equal(picked.cpu().numpy(), format.decode(some)[[63, 63]])
