"""The ops against the functions by which transformers defines these layers."""

import inspect

import numpy as np
import pytest

from ptxgen import ops
from tests.unit.linear_attention.layers import CHUNKED_LIMITS, assert_close, layer, run_in_parts

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")


def theirs(model, name):
    """The function in plain torch, without the wrappers that look for faster packages."""
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    return inspect.unwrap(getattr(module, name, None) or pytest.skip(f"this transformers has no {name}"))


def as_batch(array):
    return torch.from_numpy(array.astype(np.float32))[None]


@pytest.mark.parametrize(
    ("form", "model", "name"),
    [
        ("delta", "qwen3_5", "torch_chunk_gated_delta_rule"),
        ("delta", "qwen3_5", "torch_recurrent_gated_delta_rule"),
        ("kda", "kimi_linear", "recurrent_kimi_delta_attention"),
    ],
)
def test_the_delta_rule(form, model, name, device):
    arrays = layer(form, 40, "f16", "bursts", heads=(2, 2))
    *inputs, state = map(as_batch, arrays.values())
    y, state = theirs(model, name)(
        *inputs, initial_state=state[0], output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    assert_close(run_in_parts(arrays, [39], device), y[0].numpy(), CHUNKED_LIMITS["f16"])
    assert_close(arrays["state"][0], state[0].numpy(), CHUNKED_LIMITS["f16"])


def test_mamba_2(device):
    c, b, x, g, _, state = layer("mamba", 20, "f16").values()
    dt, a = -g * 8, torch.full((2,), -1 / 8)
    y, last = theirs("mamba2", "mamba2_chunk_scan")(
        *map(as_batch, (x, dt)),
        a,
        *map(as_batch, (b, c)),
        8,
        initial_states=as_batch(state[0]).mT,
        return_final_states=True,
    )
    v = (x * dt[..., None]).astype(np.float16)
    ours = ops.gated_delta_rule(c, b, v, g, None, state, np.array([0, 20]), scale=1.0, device=device)
    assert_close(ours, y[0].numpy(), CHUNKED_LIMITS["f16"])
    assert_close(state[0], last[0].mT.numpy(), CHUNKED_LIMITS["f16"])


def test_the_convolution(device):
    rng = np.random.default_rng(0)
    x, weight, state, bias = (rng.standard_normal(s, np.float32) for s in [(19, 12), (12, 4), (1, 12, 3), 12])
    window = torch.tensor(state)
    y = theirs("qwen3_5", "causal_conv1d_update")(
        as_batch(x).mT, window, torch.tensor(weight), torch.tensor(bias), "silu"
    )
    ours = ops.causal_conv1d(x, weight, state, bias, offsets=np.array([0, 19]), device=device)
    assert_close(ours, y[0].T.numpy(), 1e-5)
    assert (state == window.numpy()).all()
