"""Probes of the layers that mix tokens through a state in the cache, in the place of attention."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from ptxgen.integrations.transformers.mixers import DeltaNetForm, FusedGatedDeltaNet, FusedShortConv
from ptxgen.integrations.transformers.modules import FusedGatedRmsNorm
from ptxgen.integrations.transformers.probing import (
    MAGNITUDES,
    PROBE_HIDDEN_SIZE,
    agree,
    normal,
    probe,
    with_weights,
)
from ptxgen.integrations.transformers.recognition import gated_norm

_MAX_K_DIM, _MAX_V_DIM, _CONV_WIDTHS = 256, 1024, range(2, 9)
"""The sizes that `ops.gated_delta_rule` and `ops.causal_conv1d` take."""
_MIXER_ARGUMENTS = ["hidden_states", "cache", "attention_mask", "kwargs"]


def looks_like_mixer(module: torch.nn.Module) -> bool:
    kind = type(module)
    return kind.__name__.endswith(("DeltaNet", "ShortConv")) and kind.__module__ != DeltaNetForm.__module__


def fused_mixer(module: torch.nn.Module) -> torch.nn.Module | None:
    if form := _delta_net_form(module):
        return FusedGatedDeltaNet(module, form)
    return FusedShortConv(module) if _is_short_conv(module) else None


@probe
def _is_short_conv(module: Any) -> bool:
    if (
        _members(module) != {"conv", "in_proj", "out_proj"}
        or module.conv.weight.shape[-1] not in _CONV_WIDTHS
    ):
        return False
    layer = _small_copy(module, {"in_proj": 3 * len(module.conv.weight)}, "conv")

    def formula(x: torch.Tensor) -> torch.Tensor:
        b, c, x = layer.in_proj(x).chunk(3, -1)
        return layer.out_proj(c * _convolved(layer.conv, b * x))

    return _mixes_tokens_as(layer, formula)


@probe
def _delta_net_form(module: Any) -> DeltaNetForm | None:
    """The module's norm must be swapped first. Its projections may be any modules: they are only called."""
    sizes = module.num_k_heads, module.head_k_dim, module.num_v_heads, module.head_v_dim
    form = DeltaNetForm(*sizes, is_grouped=hasattr(module, "in_proj_qkvz"))
    if (
        _members(module) != {*form.projections, "conv1d", "A_log", "dt_bias", "norm", "out_proj"}
        or not isinstance(module.norm, FusedGatedRmsNorm)
        or form.k_dim > _MAX_K_DIM
        or form.v_dim > _MAX_V_DIM
        or module.conv1d.weight.shape[-1] not in _CONV_WIDTHS
    ):
        return None
    layer = _small_copy(module, form.projections, "conv1d")
    layer.A_log, layer.dt_bias = normal(form.v_heads) - 1, normal(form.v_heads)
    layer.norm = functools.partial(gated_norm, module.norm.form, normal(form.v_dim))
    return form if _mixes_tokens_as(layer, functools.partial(_delta_net, form, layer)) else None


def _delta_net(form: DeltaNetForm, layer: Any, x: torch.Tensor) -> torch.Tensor:
    qkv, z, b, a = form.project(layer, x)
    q, k, v = form.heads(torch.nn.functional.silu(_convolved(layer.conv1d, qkv)))
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(form.v_heads // form.k_heads, 2)[..., None, :] for each in (q, k))
    decay = (-layer.A_log.exp() * torch.nn.functional.softplus(a + layer.dt_bias)).exp()[..., None, None]
    beta, v = b.sigmoid()[..., None, None], v[..., None, :]
    state, y = torch.zeros(len(x), form.v_heads, form.k_dim, form.v_dim), []
    for t in range(x.shape[1]):
        state *= decay[:, t]
        state.addcmul_(k[:, t].mT, beta[:, t] * (v[:, t] - k[:, t] @ state))
        y.append(q[:, t] @ state * form.k_dim**-0.5)
    heads = torch.cat(y, 2).transpose(1, 2)
    return layer.out_proj(layer.norm(heads, z.view(heads.shape)).flatten(2))


def _convolved(conv: Any, x: torch.Tensor) -> torch.Tensor:
    width = conv.weight.shape[-1]
    windows = torch.nn.functional.pad(x, (0, 0, width - 1, 0)).unfold(1, width, 1)
    return (windows * conv.weight[:, 0]).sum(-1) + (0 if conv.bias is None else conv.bias)


def _members(module: torch.nn.Module) -> set[str]:
    return {*module._parameters, *module._buffers, *module._modules}


def _small_copy(module: Any, projections: dict[str, int], conv: str) -> Any:
    """A copy with a tiny hidden size, and random weights in the convolution and in these projections."""
    layer = copy.copy(module)
    vars(layer).pop("forward", None)
    vars(layer).update(training=False, layer_idx=0, _parameters={}, _modules={})
    for name, width in projections.items():
        setattr(layer, name, torch.nn.Linear(PROBE_HIDDEN_SIZE, width, bias=False, dtype=torch.float32))
    drawn = {name: normal(*each.shape) for name, each in getattr(module, conv).named_parameters()}
    setattr(layer, conv, with_weights(getattr(module, conv), **drawn))
    layer.out_proj = torch.neg  # any function shows that it is called, and on what
    return layer


def _mixes_tokens_as(layer: Any, formula: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Through a cache go a padded prompt, two more tokens, and then one token of each magnitude."""
    if list(inspect.signature(type(layer).forward).parameters)[1:] != _MIXER_ARGUMENTS:
        return False
    prompt, mask = normal(1, 5, PROBE_HIDDEN_SIZE), torch.tensor([[0, 1, 1, 1, 1]])
    later = [normal(1, 2, PROBE_HIDDEN_SIZE), *(normal(1, 1, PROBE_HIDDEN_SIZE) * m for m in MAGNITUDES)]
    cache = Cache(layers=[LinearAttentionLayer()])
    results = [layer.forward(prompt.clone(), cache, mask), *(layer.forward(x.clone(), cache) for x in later)]
    expected = formula(torch.cat([prompt * mask[..., None], *later], 1))
    return all(map(agree, results, expected.split([each.shape[1] for each in results], 1)))
