"""The torch operators, `QuantizedLinear` and the tensor-parallel example. They are skipped without torch.

Tensors on the CPU run in the simulator, unless there is a GPU.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptxgen

torch = pytest.importorskip("torch")

from ptxgen.pytorch import QuantizedLinear  # noqa: E402

ROOT = Path(__file__).parents[3]
OPS, F = torch.ops.ptxgen, torch.nn.functional
Q8_0 = ptxgen.FORMATS["q8_0"]
W = Q8_0.random(np.random.default_rng(0), 24, 64)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], autouse=True)
def torch_device(request):
    """Where new tensors go."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


def assert_close(got, expected, limit=2e-3):
    comparison = ptxgen.compare(got.double().cpu().numpy(), expected.double().cpu().numpy(), limit)
    assert comparison, str(comparison)


def cases(torch_device):
    """For each operator, its arguments and what it should give."""

    def normal(*shape, dtype=torch.float32):
        return torch.randn(shape, device=torch_device).to(dtype)

    def tensor(values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=torch_device)

    x, other, weight, bias = normal(2, 3, 64), normal(2, 3, 64), normal(64), normal(64)
    w, decoded, ids = tensor(W), tensor(Q8_0.decode(W)), tensor([[3, 0, 23]])
    a, b = (
        torch.randint(-9, 9, shape, device=torch_device, dtype=torch.int8) for shape in [(5, 32), (16, 32)]
    )
    q, k, v = (normal(2, 5, 2, 16, dtype=torch.float16).transpose(1, 2) for _ in range(3))
    expert = Q8_0.random(np.random.default_rng(1), 64, 64)
    experts, dense = tensor(np.stack([0 * expert, expert])), tensor(Q8_0.decode(expert))
    routes = tensor([[1, 0]] * 3, torch.int32), tensor([[0.25, 0.75]] * 3)
    scales = x.view(2, 3, 2, 32).abs().amax(-1, keepdim=True) / 127

    def codes(y):
        return (y * 127 / y.abs().amax(-1, keepdim=True)).round()

    def caches():
        return k.contiguous(), v.contiguous()

    token = q[:, :, 0], k[:, :, 0], v[:, :, 0]
    attend = F.scaled_dot_product_attention
    settings = (
        tensor([0.7] * 3),
        tensor([1] * 3, torch.int32),
        tensor([0.9] * 3),
        tensor([1, 2, 3]),
        tensor([0] * 3),
    )
    return {
        "rms_norm": ((x, weight, 0.1), F.rms_norm(x, [64], weight, 0.1)),
        "gated_rms_norm": ((x, other, weight), F.rms_norm(x, [64], weight, 1e-5) * F.silu(other)),
        "add_rms_norm": ((x, other), F.rms_norm(x + other, [64], eps=1e-5)),
        "layer_norm": ((x, weight, bias), F.layer_norm(x, [64], weight, bias)),
        "softmax": ((x.transpose(0, 1),), x.transpose(0, 1).softmax(-1)),
        "log_softmax": ((x,), x.log_softmax(-1)),
        "top_k": ((x, 5), x.topk(5).values),
        "argmax": ((x,), x.argmax(-1)),
        "sample": ((x[0], *settings), x[0].argmax(-1)),
        "swiglu": (x.chunk(2, -1), F.silu(x[..., :32]) * x[..., 32:]),
        "rope": ((tensor([[[1.0, 0.0]]]), tensor([2])), tensor([[[np.cos(2), np.sin(2)]]])),
        "linear": ((x, w, bias[:24], "q8_0"), F.linear(x, decoded, bias[:24])),
        "embedding": ((ids, w, "q8_0", torch.float16), decoded[ids]),
        "quantize": ((x, torch.int8, 32), (x.view(2, 3, 2, 32) / scales).round().view(x.shape)),
        "rms_norm_quantize": ((x, weight, 0.1, torch.int8), codes(x * weight)),
        "add_rms_norm_quantize": ((x, other, None, 0.1, torch.int8), codes(x + other)),
        "swiglu_quantize": ((x, other, torch.int8, 0, "relu(gate) * up"), codes(x.relu() * other)),
        "elementwise": ((x, "relu(gate) * up", None, None, torch.float16), x[..., ::2].relu() * x[..., 1::2]),
        "gemm": ((a, b.T), a.float() @ b.float().T),
        "attention": ((q, k, v, True), attend(q.float(), k.float(), v.float(), is_causal=True)),
        "decode_attention": (
            (q[:, :, 0], k.contiguous(), v.contiguous(), tensor([5, 5])),
            attend(q[:, :, :1].float(), k.float(), v.float())[:, :, 0],
        ),
        "causal_conv1d": (
            (x[0], x[1].T[:, :2].contiguous(), other[0, :, :, None].clone(), None, None),
            other[0] * x[1, 0] + x[0] * x[1, 1],
        ),
        "gated_delta_rule": (
            (x, x, other, normal(2, 3), tensor([[0.5] * 3] * 2), x.new_zeros(2, 3, 64, 64), None, None, True),
            other / 16,
        ),
        "route": ((x, 2, True, "sigmoid", weight, 1, 1, 2.5), (x.sigmoid() + weight).topk(2).indices),
        "linear_route": ((x[0], other[0], 2), (x[0] @ other[0].T).topk(2).indices),
        "rms_norm_linear_route": ((x[0], weight, other[0], 2), (x[0] * weight @ other[0].T).topk(2).indices),
        "moe": (
            (x[0], *routes, experts, experts, experts, "q8_0"),
            F.silu(x[0] @ dense.T) * (x[0] @ dense.T) @ dense.T / 4,
        ),
        "cache_write": ((k[:, :, 0], v[:, :, 0], k.contiguous(), v.contiguous(), tensor([1, 7])), None),
        "rope_cache_write": (
            (*token, *caches(), tensor([1, 7]), tensor([[0, 0], [0, 0]]), "neox", 1e4, 8, None, 2.0, [1, 3]),
            token[0] * tensor([2] * 8 + [1] * 8),
        ),
        "append_attention": ((*token, *caches(), tensor([1, 1]), None, tensor([3, 4]), "plain"), token[2]),
    }


NAMES = list(cases("cpu"))


def test_every_op_is_an_operator_with_a_case():
    assert set(ptxgen.ops.__all__) - {"warm_up"} <= set(NAMES) == set(OPS)


@pytest.mark.parametrize("name", NAMES)
def test_an_operator_is_right_and_passes_opcheck(name, torch_device):
    arguments, expected = cases(torch_device)[name]
    got = getattr(OPS, name)(*arguments)
    if expected is None:
        k, _, k_cache, _, _ = arguments
        assert torch.equal(k_cache[[0, 1], :, [1, 2]], k)
    else:
        assert_close(got[0] if isinstance(got, tuple) else got, expected)
    assert set(torch.library.opcheck(getattr(OPS, name).default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("dtype", "out_dtype"), [("float8_e4m3fn", None), ("float16", torch.float32)])
def test_the_compiler_knows_the_type_of_a_product(dtype, out_dtype, torch_device):
    a, b = (torch.randn(16, 32, device=torch_device).to(getattr(torch, dtype)) for _ in range(2))
    torch.library.opcheck(OPS.gemm, (a, b.T, out_dtype), test_utils="test_faketensor")


def test_a_compiled_step_on_a_latent_fp8_cache_with_sinks(torch_device):
    q, k, sinks = (torch.randn(shape, device=torch_device) for shape in [(1, 4, 48), (3, 1, 48), 4])
    cache = torch.zeros(1, 1, 16, 48, device=torch_device, dtype=torch.float8_e4m3fn)
    scale, slots = torch.full((1,), 0.25, device=torch_device), torch.arange(3, device=torch_device)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(q, k, cache):
        OPS.cache_write(k, None, cache, None, slots, k_scales=scale)
        return OPS.decode_attention(q, cache, cache[..., :32], slots[2:] + 1, sinks=sinks, k_scales=scale)

    y, keys = step(q.half(), k, cache), (k[:, 0] * 4).to(cache.dtype).float() / 4
    weights = torch.cat([q[0] @ keys.T / 48**0.5, sinks[:, None]], 1).softmax(1)
    assert_close(y[0], weights[:, :3] @ keys[:, :32])


def test_a_bad_call_raises_our_error(torch_device):
    with pytest.raises(ptxgen.UsageError, match="weight must have shape"):
        OPS.rms_norm(torch.ones(8, 4, device=torch_device).T, torch.ones(7, device=torch_device))


class Head(torch.nn.Module):
    """From ids to the next ids."""

    def __init__(self):
        super().__init__()
        self.gamma = torch.nn.Parameter(torch.randn(64))
        self.project = QuantizedLinear(W, "Q8_0", torch.randn(24))

    def forward(self, ids, settings, counter):
        x = OPS.embedding(ids, self.project.weight, "q8_0") * 2
        logits = self.project(OPS.rms_norm(x, self.gamma)).tanh()
        return logits, OPS.sample(logits, *settings, counter)


def head_arguments(rows, torch_device):
    ones, ids = torch.ones(rows, device=torch_device), torch.arange(rows, device=torch_device)
    return ids, (ones, torch.zeros_like(ids, dtype=torch.int32), ones, ids + 5), torch.zeros_like(ids)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_model_compiles_whole_and_once(backend, torch_device):
    model = Head().to(torch_device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 7):
            logits, tokens = model(*head_arguments(rows, torch_device))
            ids, settings, counter = head_arguments(rows, torch_device)
            got = compiled(ids, settings, counter)
            assert_close(got[0], logits)
            assert torch.equal(got[1], tokens) and (counter == 1).all()


@pytest.mark.parametrize("mode", ["capture", pytest.param("reduce-overhead", marks=pytest.mark.slow)])
def test_a_model_runs_in_a_cuda_graph(mode, torch_device):
    if torch_device != "cuda":
        pytest.skip("graphs need a GPU")
    model, (ids, settings, counter) = Head().cuda(), head_arguments(8, torch_device)
    if mode == "capture":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            captured = model(ids, settings, counter)
    else:
        torch._dynamo.mark_static_address(counter)
        compiled = torch.compile(model, fullgraph=True, mode=mode)
    for step in range(4):
        ids += 1
        expected = model(ids, settings, counter.clone())
        got = graph.replay() or captured if mode == "capture" else compiled(ids, settings, counter)
        assert_close(got[0], expected[0])
        assert torch.equal(got[1], expected[1]) and (counter == step + 1).all()


def test_quantized_linear_stands_in_for_a_linear(torch_device):
    linear, x = torch.nn.Linear(64, 24, device=torch_device), torch.randn(2, 3, 64, device=torch_device)
    layer = QuantizedLinear.from_linear(linear, "q8_0")
    assert repr(layer) == "QuantizedLinear(in_features=64, out_features=24, format=q8_0, bias=True)"
    expected = linear(x).detach()
    assert_close(layer(x), expected, 2e-2)
    assert_close(layer(x, residual=expected), 2 * expected, 2e-2)

    loaded = QuantizedLinear(W, "q8_0", torch.zeros(24)).to(torch_device, torch.bfloat16)
    loaded.load_state_dict(layer.state_dict())
    assert loaded(x.bfloat16()).dtype == torch.bfloat16
    assert_close(loaded(x.bfloat16()), expected, 2e-2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: QuantizedLinear(W, "q4_k"), "blocks of 144 bytes"),
        (lambda: QuantizedLinear(W, "f16"), "not quantised"),
        (lambda: QuantizedLinear(W, "q8_0", torch.ones(3)), "bias must have shape"),
        (lambda: QuantizedLinear.from_linear(torch.nn.Linear(100, 4), "q8_0"), "multiple of 32"),
    ],
)
def test_bad_layers_are_refused(make, message):
    with pytest.raises(ptxgen.UsageError, match=message):
        make()


def test_shards_of_tensors_are_tensors_of_their_own(torch_device):
    w = torch.tensor(W, device=torch_device)
    for shard, extra in ((ptxgen.shard_rows, ()), (ptxgen.shard_columns, ("q8_0",))):
        part = shard(w, 1, 2, *extra)
        assert part.device == w.device and part.untyped_storage().nbytes() == w.nbytes // 2
        np.testing.assert_array_equal(part.cpu(), shard(W, 1, 2, *extra))


def test_the_tensor_parallel_example(torch_device):
    """Two gloo ranks in the simulator, or NCCL on up to two GPUs."""
    ranks, backend = (min(torch.cuda.device_count(), 2), "nccl") if torch_device == "cuda" else (2, "gloo")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if torch_device == "cpu" else {}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", ROOT / "examples/tensor_parallel_mlp.py"]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    assert all(f"rank {rank} of {ranks}, {backend}" in run.stdout for rank in range(ranks))


@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4", "mxfp8"])
def test_the_compiler_knows_the_shapes_of_codes_and_scales(name, torch_device):
    x = torch.randn(3, 64, device=torch_device)
    real, traced = (torch.ops.ptxgen.quantize.named(each, name) for each in (x, x.to("meta")))
    assert [(t.shape, t.dtype) for t in traced] == [(t.shape, t.dtype) for t in real]
