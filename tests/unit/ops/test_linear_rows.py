"""`ops.linear` as its rows grow."""

import numpy as np
import pytest

import ptxgen
from ptxgen import compare, ops
from ptxgen.checking import F16_LIMIT
from ptxgen.formats import FORMATS

N, K = 24, 256


def operands(format, rows, dtype):
    rng = np.random.default_rng(0)
    x, bias, residual = (rng.standard_normal(shape).astype(dtype) for shape in ((rows, K), N, (rows, N)))
    w = FORMATS[format].random(rng, N, K)
    return x, w, bias, residual, x.astype(float) @ FORMATS[format].decode(w).T + bias + residual


@pytest.mark.parametrize(
    "format, dtype, rows, is_gemm",
    [
        ("q4_k", np.float32, 2, False),
        ("q4_k", np.float32, 17, True),
        ("q4_k", np.float16, 130, True),
        ("f16", np.float16, 17, True),
        ("f16", np.float32, 17, False),
    ],
)
def test_many_rows_take_a_gemm(format, dtype, rows, is_gemm):
    x, w, bias, residual, expected = operands(format, rows, dtype)
    sim = ptxgen.Simulator(profile=True)
    assert compare(ops.linear(x, w, bias, format=format, residual=residual, device=sim), expected, F16_LIMIT)
    assert any(opcode.startswith("wgmma") for opcode in sim.profile.instructions) == is_gemm


@pytest.mark.parametrize("format", ["q5_0", "q8_0"])
@pytest.mark.parametrize("rows", [1, 20])
def test_weights_as_they_lie_in_a_gguf_file(format, rows, device):
    """Tensors are only 32-byte aligned, and 16 does not divide the bytes of SmolLM2's rows of 576."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((rows, 576), np.float32), FORMATS[format].random(rng, N, 576)
    placed = ptxgen.to_device(np.append(np.zeros(32, np.uint8), w), device)[32:].reshape(w.shape)
    y = ops.linear(ptxgen.to_device(x, device), placed, format=format)
    assert compare(y.numpy(), x.astype(float) @ FORMATS[format].decode(w).T, F16_LIMIT)


@pytest.mark.parametrize("format", ["q5_0", "f32"])
@pytest.mark.parametrize("offset", [0, 1])
def test_in_place_at_any_address_from_a_view(format, offset, device):
    x, w, bias, residual, expected = operands(format, 20, np.float32)
    wide, w, bias = (ptxgen.to_device(array, device) for array in (np.hstack([x, -x]), w, bias))
    y = ptxgen.to_device(np.append(np.zeros(offset, np.float32), residual), device)[offset:].reshape((20, N))
    ops.linear(wide[:, :K], w, bias, format=format, residual=y, out=y)
    assert compare(y.numpy(), expected, F16_LIMIT)
