"""What only a GPU can show of the elementwise kernels: torch's own answers, its views, and huge offsets."""

import pytest

import ptxgen
from ptxgen import epilogue as ep
from ptxgen import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional

TORCH = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "squared_relu": lambda x: F.relu(x) ** 2,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_erf": F.gelu,
}


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda", generator=torch.Generator("cuda").manual_seed(0))


@pytest.mark.parametrize("name", TORCH)
def test_backward_forms_match_autograd(name):
    grad, z = 3 * normal(2, 4, 1000)
    kernel = ptxgen.build("Elementwise", n=1000, epilogue=ep.Epilogue(f"{name}_backward"), target="native")
    out = kernel(x=grad, z=z)
    wide = z.double().requires_grad_()
    y = TORCH[name](wide)
    y.backward(grad.double())
    assert ptxgen.compare(out.y.cpu().numpy(), y.detach().cpu().numpy(), 1e-6)
    assert ptxgen.compare(out.dz.cpu().numpy(), wide.grad.cpu().numpy(), 1e-6)


@pytest.mark.parametrize("start", [0, 1, 2, 4])
def test_swiglu_of_views_at_any_offset(start):
    both = normal(3, 5, 264, dtype=torch.bfloat16)
    gate, up = both[..., start : start + 128], both[..., 136:]
    expected = F.silu(gate.float()) * up.float()
    torch.testing.assert_close(ops.swiglu(gate, up).float(), expected, rtol=8e-3, atol=1e-6)


def test_rows_past_two_billion_elements():
    rows = 2**31 // 4096 + 2
    x = torch.empty(rows, 4096, dtype=torch.bfloat16, device="cuda")
    x[0] = x[-1] = normal(4096, dtype=torch.bfloat16)
    before = x[0].clone()
    xq, scale = ptxgen.build("Q8Quantize", n=4096, dtype="bf16", target="native")(x=x)
    assert torch.equal(xq[0], xq[-1]) and torch.equal(scale[0], scale[-1]) and xq[0].any()
    ops.swiglu(x, x, out=x)
    assert torch.equal(x[0], x[-1]) and not torch.equal(x[0], before)
    heads, before = x.view(rows, 32, 128), x[0].clone()
    ops.rope(heads, torch.full((rows,), 77, device="cuda"), out=heads)
    assert torch.equal(x[0], x[-1]) and not torch.equal(x[0], before)
