"""What torch's users do with any function or `nn.Linear`: compile, autocast, copy, and train around it."""

import copy
import io
import pickle

import numpy as np
import pytest

import ptxgen
from ptxgen import ops

torch = pytest.importorskip("torch")

from ptxgen.pytorch import QuantizedLinear  # noqa: E402
from tests.unit.pytorch.test_pytorch import Q8_0, W, assert_close, torch_device  # noqa: E402, F401
from tests.unit.runtime import kernels  # noqa: E402

SLOW = pytest.mark.slow


@pytest.fixture
def layers(torch_device):  # noqa: F811
    """A layer, the `nn.Linear` with the same weights, and an input."""
    linear = torch.nn.Linear(64, 24).requires_grad_(False)
    linear.weight.copy_(torch.tensor(Q8_0.decode(W)))
    layer = QuantizedLinear(W, "q8_0", linear.bias.clone())
    return layer.to(torch_device), linear.to(torch_device), torch.randn(2, 3, 64, device=torch_device)


def assert_same(got, expected):
    assert (got.dtype, got.shape, got.device) == (expected.dtype, expected.shape, expected.device)
    assert got.requires_grad == expected.requires_grad
    if got.numel():
        assert_close(got.detach(), expected.detach(), 2e-2 if got.dtype == torch.bfloat16 else 4e-3)


def calls(where):
    """Functions of an f32 `[2, 32]`, one for each way into a launch."""
    kernel, affine = ptxgen.build("rms-norm", hidden_size=32, target="native"), kernels.affine()
    ones, square = torch.ones(32, device=where), torch.eye(32, device=where)
    ids, weights = torch.zeros(2, 1, dtype=torch.int64, device=where), torch.ones(2, 1, device=where)
    experts = [torch.tensor(Q8_0.random(np.random.default_rng(0), 32, 32)[None], device=where)] * 3
    bound = affine.bind(x=ones, bias=ones)

    def raw(x):
        ptxgen.launch(kernels.store("0"), "store", grid=1, block=1, args=[x])
        return x

    return {
        "op": lambda x: ops.rms_norm(x, ones, residual=x)[0],
        "out": lambda x: (ops.softmax(x, out=x), x)[1],
        "sample": lambda x: ops.sample(x, 0.7, top_k=5, seed=1),
        "epilogue": lambda x: ops.gemm(x, square, epilogue="relu(acc + bias)", bias=ones),
        "moe": lambda x: ops.moe(x, ids, weights, *experts, format="q8_0"),
        "kernel": lambda x: kernel(x=x, gamma=ones),
        "build": lambda x: ptxgen.build("softmax", dim=32, target="native")(x=x),
        "program": lambda x: affine(x=x, bias=ones),
        "bind": lambda x: affine.bind(x=x, bias=ones)() + bound(),
        "launch": raw,
    }


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "name",
    [
        "op",
        "out",
        "sample",
        "epilogue",
        "kernel",
        "build",
        "program",
        "bind",
        "launch",
        pytest.param("moe", marks=SLOW),
    ],
)
def test_a_launch_is_a_graph_break(name, torch_device):  # noqa: F811
    call, traced = calls(torch_device)[name], []

    def model(x):
        return call(x.sin()).float().cos()

    def backend(graph, _):
        traced.extend(node.target for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(model, backend=backend)
    for x in torch.randn(2, 2, 32, device=torch_device):
        torch.testing.assert_close(compiled(x), model(x))
    assert {"sin", "cos"} <= set(traced)


def test_a_compiled_function_draws_a_new_seed_at_each_call(torch_device):  # noqa: F811
    draw, logits = (
        torch.compile(lambda x: ops.sample(x + 1), backend="eager"),
        torch.zeros(32, 64).to(torch_device),
    )
    assert len({tuple(draw(logits).tolist()) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0],
        lambda x: x[None, :, None],
        lambda x: x[:0],
        lambda x: x[:, :0],
        lambda x: x.transpose(0, 1),
        lambda x: x[:, 1:],
        lambda x: x.repeat(1, 1, 2)[..., ::2],
        lambda x: x.flatten()[1:65],
        lambda x: x[0, 0].expand(3, 64),
        lambda x: torch.complex(x, x).conj().imag,
    ],
)
def test_any_view_of_an_input(view, layers):
    layer, linear, x = layers
    assert_same(layer(view(x)), linear(view(x)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype, layers):
    layer, linear, x = layers
    residual, compiled = linear(x), torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast(x.device.type, dtype):
        for given in (x, x.half(), x.bfloat16()):
            assert_same(layer(given), linear(given))
        assert_same(compiled(x), linear(x))
        assert_same(layer(x, residual.to(dtype)), linear(x) + residual.to(dtype))
        assert layer(x, residual).dtype == torch.float32
        assert_close(layer(x, residual), 2 * residual, 2e-2)


def test_a_residual_is_added_as_torch_adds(layers):
    layer, linear, x = layers
    for residual in (linear(x)[0, 0], linear(x).half(), linear(x).double()):
        assert_same(layer(x, residual), linear(x) + residual)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("convert", ["to", "type"])
def test_converting_the_module_leaves_the_blocks_alone(convert, dtype, layers):
    layer, linear, x = layers
    layer, linear = (getattr(torch.nn.Sequential(each), convert)(dtype) for each in (layer, linear))
    assert_same(layer(x.to(dtype)), linear(x.to(dtype)))
    np.testing.assert_array_equal(layer[0].weight.cpu().numpy(), W, strict=True)


def test_copies_and_exports(layers):
    layer, linear, x = layers
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    exported = torch.export.export(layer, (x.clone().requires_grad_(),)).module()
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded, exported):
        assert_same(other(x), linear(x))
    for traced in (torch.jit.trace(layer, x), torch.fx.symbolic_trace(torch.nn.Sequential(layer))):
        assert_same(traced(2 * x), linear(2 * x))


def test_a_model_made_on_the_meta_device(layers):
    layer, linear, x = layers
    hollow = QuantizedLinear.from_linear(torch.nn.Linear(64, 24, device="meta"), "q8_0")
    assert hollow(x.to("meta")).shape == (2, 3, 24)
    hollow.to_empty(device=x.device).load_state_dict(layer.state_dict())
    assert_same(hollow(x), linear(x))


def test_a_layer_shares_no_bias_with_its_source(layers):
    _, linear, _ = layers
    QuantizedLinear.from_linear(linear, "q8_0").bias.zero_()
    assert linear.bias.all()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_modes_without_gradients(mode, layers):
    layer, linear, x = layers
    x.requires_grad_()
    with mode():
        assert_same(layer(x), linear(x))
        assert_same(copy.deepcopy(layer).half()(x.half()), linear(x).half())


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_pass_through(compiled, layers):
    layer, linear, x = layers
    residual, grad = torch.randn(2, 2, 3, 24, device=x.device)
    for tensor in (x, residual, layer.bias, linear.bias):
        tensor.requires_grad_()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    got = torch.autograd.grad(run(x, residual).relu_(), (x, residual, layer.bias), grad)
    expected = torch.autograd.grad((linear(x) + residual).relu_(), (x, residual, linear.bias), grad)
    for ours, theirs in zip(got, expected, strict=True):
        assert_same(ours, theirs)


def test_function_transforms(layers):
    layer, linear, x = layers
    assert_same(torch.vmap(layer)(x), linear(x))
    assert_same(*(torch.func.grad(lambda x, f=f: f(x).square().sum())(x) for f in (layer, linear)))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout, layers):
    layer, linear, x = layers
    nested = torch.nested.nested_tensor([x[0], x[1, :2]], layout=layout)
    for got, expected in zip((layer(nested) + linear(nested)).unbind(), nested.unbind(), strict=True):
        assert_same(got, 2 * linear(expected))


def test_an_input_whose_storage_was_freed_is_not_copied(layers):
    layer, _, x = layers
    view = x.transpose(0, 1)
    x.untyped_storage().resize_(0)
    with pytest.raises(ptxgen.UsageError) as refusal:
        layer(view)
    view.untyped_storage().resize_(2 * 3 * 64 * 4)  # so that a failure's report can print it
    assert "storage was freed" in str(refusal.value)
