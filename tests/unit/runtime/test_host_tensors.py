"""torch tensors on the CPU behave as numpy arrays do."""

import numpy as np
import pytest

from ptxgen.errors import UsageError
from tests.unit.runtime import kernels

BIAS = np.arange(kernels.WIDTH, dtype=np.float32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_in_and_out(torch, device):
    x, y = torch.nn.Parameter(torch.arange(96.0).reshape(32, 3).T), torch.zeros(3, 64)[:, ::2]
    made = kernels.affine()(x=x, bias=BIAS, device=device)
    assert kernels.affine()(x=x, bias=BIAS, y=y, device=device) is y
    assert torch.equal(made, 2 * x + torch.from_numpy(BIAS)) and torch.equal(y, made)
    assert kernels.affine()(x=x[:0], bias=BIAS, device=device).shape == (0, 32)


def test_bf16_stays_bf16(torch, device):
    y, same = kernels.widen()(x=torch.ones(32, dtype=torch.bfloat16), device=device)
    assert y.tolist() == same.tolist() == [1.0] * 32 and same.dtype == torch.bfloat16


def test_refusals(torch):
    x = torch.ones(2, 32)
    for message, arguments in {
        "x holds torch.bool": {"x": x.bool()},
        "x cannot be read as a plain strided array": {"x": x.to_sparse()},
        "x is on torch's device meta": {"x": x.to("meta")},
        "y is written by the kernel, but repeats its elements": {"x": x, "y": torch.ones(32).expand(2, 32)},
        "scale must be a number, not Tensor": {"x": x, "scale": x[0, 0]},
    }.items():
        with pytest.raises(UsageError, match=message):
            kernels.affine()(bias=BIAS, device="sim", **arguments)
