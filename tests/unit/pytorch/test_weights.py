"""A `Weight` in the torch operators and in `QuantizedLinear`. These are skipped without torch."""

import copy
import io

import numpy as np
import pytest

from ptxgen import UsageError, Weight, ops, shard_columns
from tests.unit.quantize import cases
from tests.unit.quantize.cases import GPTQ, K, N, gptq, normal, product, weight

torch = pytest.importorskip("torch")

from ptxgen.pytorch import QuantizedLinear, WeightModule  # noqa: E402

OPS = torch.ops.ptxgen
KINDS = ["q4_k", "f16", "nvfp4", "act_order", "w4a8"]
X = normal(3, K, dtype=np.float16)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def torch_device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    torch.compiler.reset()
    return torch.device(request.param)


def assert_close(got, expected, limit=2e-3):
    cases.assert_close(got.detach().float().cpu().numpy(), expected, limit=limit)


def test_tensors_give_a_weight_of_tensors(torch_device):
    (tensors, meant), x = gptq(), torch.tensor(X, device=torch_device)
    given = {name: torch.tensor(array, device=torch_device) for name, array in tensors.items()}
    w = Weight.from_checkpoint(
        given | {"bias": torch.ones(N, dtype=torch.bfloat16, device=torch_device)}, GPTQ
    )
    assert_close(OPS.linear(x, w), X @ meant.T + 1)
    assert_close(OPS.linear(x[:, 128:], shard_columns(w, 1, 2)), X[:, 128:] @ meant[:, 128:].T)
    np.testing.assert_array_equal(w.to("sim").dequantize(), meant)

    rounded = Weight.quantize(torch.tensor(meant, device=torch_device).bfloat16(), "weights=e4m3,scales=bf16")
    assert_close(OPS.linear(x, rounded), X @ rounded.dequantize().T)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_operators_compile_whole(kind, backend, torch_device):
    w, experts, down = (weight(kind, *shape).to(torch_device) for shape in ((N, K), (2, K, K), (2, N, K)))

    def model(tokens, ids, shares, operators=OPS):
        x = operators.embedding(tokens, w, out_dtype=torch.float16) * 16
        y = operators.linear(x, w, epilogue="relu", out_dtype=torch.float32)
        return y + operators.moe(x, ids, shares, experts, experts, down)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 5):
            tokens = torch.arange(rows, device=torch_device)
            arguments = tokens, (tokens % 2)[:, None], torch.ones(rows, 1, device=torch_device)
            assert torch.equal(compiled(*arguments), model(*arguments, ops))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["w8a8", "w4a4"])
def test_a_block_with_quantised_activations_compiles_whole(kind, backend, torch_device):
    first, down = (weight(kind, *shape).to(torch_device) for shape in ((2 * K, K), (N, K)))
    to, group = first.activations

    def model(x):
        codes, scales, total = OPS.add_rms_norm_quantize(x, x, None, 1e-5, to, group)
        gate, up = OPS.linear((codes, scales), first).chunk(2, -1)
        y = OPS.linear(OPS.swiglu_quantize(gate, up, to, group), down, out_dtype=torch.float16)
        return OPS.elementwise(y, "relu(acc) + residual", residual=total[:, :N])

    def eager(x):
        pair, total = ops.rms_norm(x, residual=x, quantize=to, group=group)
        gate, up = ops.linear(pair, first).chunk(2, -1)
        y = ops.linear(ops.swiglu(gate, up, quantize=to, group=group), down, out_dtype="f16")
        return y.relu() + total[:, :N]

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 5):
            x = torch.tensor(normal(rows, K, dtype=np.float16), device=torch_device)
            assert torch.equal(compiled(x), eager(x))


def test_plain_compile_breaks_the_graph_around_the_op(torch_device):
    w, x = weight("act_order").to(torch_device), torch.tensor(X, device=torch_device)
    compiled = torch.compile(lambda x: ops.linear(x, w, epilogue="relu") + 1, backend="aot_eager")
    assert_close(compiled(x), np.maximum(product(X, "act_order"), 0) + 1)


def test_the_compiler_knows_each_results_shape_and_type(torch_device):
    x, w = torch.tensor(X, device=torch_device), torch.randn(N, K, device=torch_device).half()
    for operator, arguments, keywords in (
        (OPS.linear, (x, w), {"epilogue": "swiglu", "batch_invariant": True, "out_dtype": torch.bfloat16}),
        (OPS.linear, (x, w), {"epilogue": "cast(acc, s8)", "arithmetic": "f32"}),
        (OPS.quantize.named, (x, "int4", 96), {}),
        (OPS.rms_norm_quantize.named, (x, None, 1e-5, "int4", 64), {}),
        (OPS.quantize.default, (x, torch.int8), {}),
    ):
        torch.library.opcheck(operator, arguments, keywords, test_utils="test_faketensor")
    compiled = torch.compile(lambda x: OPS.quantize(x, "int4", 64), fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(x), ops.quantize(x, "int4", 64)))


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_linear(kind, torch_device):
    bias, x = normal(N), torch.tensor(X, device=torch_device)
    layer, expected = QuantizedLinear(weight(kind), bias=bias).to(torch_device), product(X, kind) + bias
    assert (layer.out_features, layer.in_features) == (N, K)
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)
    assert_close(copy.deepcopy(layer).bfloat16().type(torch.float32)(x), expected, 8e-3)

    x = x.float().requires_grad_()
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        (gradient,) = torch.autograd.grad(run(x).sum(), x)
        assert_close(gradient, np.tile(weight(kind).dequantize().sum(0), (3, 1)))


def test_a_layer_with_scales_can_be_traced(torch_device):
    layer, x = QuantizedLinear(weight("act_order")).to(torch_device), torch.tensor(X, device=torch_device)
    traced = torch.export.export(layer, (x,)).module(), torch.fx.symbolic_trace(torch.nn.Sequential(layer))
    for run in (*traced, torch.vmap(layer)):
        assert_close(run(x), product(X, "act_order"))


def skeleton(scheme):
    return QuantizedLinear.from_linear(torch.nn.Linear(K, N, bias=False, device="meta"), scheme)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", ["nvfp4", "act_order"])
def test_a_state_dict_fills_a_skeleton(kind, assign, torch_device):
    torch.save(torch.nn.Sequential(QuantizedLinear(weight(kind))).state_dict(), file := io.BytesIO())
    model = torch.nn.Sequential(skeleton(cases.WEIGHT_ONLY[kind] or "group=64,zeros=int8"))
    model = model if assign else model.to_empty(device=torch_device)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    assert_close(model.to(torch_device)(torch.tensor(X, device=torch_device)), product(X, kind))


def test_a_state_dict_keeps_its_layout():
    assert list(QuantizedLinear(weight("q4_k"), bias=normal(N)).state_dict()) == ["weight", "bias"]
    state = QuantizedLinear(weight("w4a16")).state_dict()
    assert list(state) == ["weight", "scales", "layout"]
    assert bytes(state["layout"].tolist()) == b"1:n=40,k=256,group=128"
    for layer in (QuantizedLinear(weight("w4a8")), QuantizedLinear(weight("q4_k"))):
        with pytest.raises(RuntimeError, match="has the layout '1:n=40,k=256,group=128'"):
            layer.load_state_dict(state, strict=False)


@pytest.mark.parametrize("experts", [(), (2,)])
@pytest.mark.parametrize("kind", [*KINDS, "mxfp4", "fp8"])
def test_a_state_dict_alone_gives_the_module_back(kind, experts, torch_device):
    w, bias = weight(kind, *experts, N, K), normal(*experts, N)
    saved = WeightModule(w, bias=bias).to(torch_device)
    module = WeightModule.from_state_dict(saved.state_dict(), kind if kind in ("q4_k", "f16") else None)
    assert module.format == saved.format and np.array_equal(module.bias.cpu(), bias)
    assert np.array_equal(module.bfloat16().as_weight().dequantize(), w.dequantize())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": torch.tensor([*b"2:n=40"], dtype=torch.uint8)}, "layout '2'"),
        ({"layout": None}, "give the format"),
        ({"zeros": None}, "zeros must be torch.int8 .* but is absent"),
        ({"scales": torch.ones(4, 48)}, "scales must be torch.float16"),
        ({"places": None}, "both `order` and `places`"),
        ({"rotation": torch.ones(1)}, "not the tensors of"),
    ],
)
def test_a_damaged_state_dict_is_refused(change, message):
    state = QuantizedLinear(weight("act_order")).state_dict() | change
    with pytest.raises(UsageError, match=message):
        QuantizedLinear.from_state_dict({name: each for name, each in state.items() if each is not None})


def test_from_linear_takes_a_scheme(torch_device):
    linear, x = torch.nn.Linear(K, N, device=torch_device), torch.tensor(X, device=torch_device).float()
    assert_close(
        QuantizedLinear.from_linear(linear, "weights=int8")(x), linear(x).detach().cpu().numpy(), 1e-2
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: OPS.linear(x, weight("awq")), r"w.to\(x.device\)"),
        (lambda x: OPS.linear(x, x, epilogue="linear"), "Use ptxgen.ops.linear"),
        (lambda x: QuantizedLinear(weight("awq", 2, N, K)), "one matrix"),
        (lambda x: QuantizedLinear(weight("awq"), "q4_k"), "knows its own format"),
        (lambda x: QuantizedLinear(x), "with their format"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call(torch.tensor(X))
