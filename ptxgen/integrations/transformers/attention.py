"""The function that transformers' attention layers call."""

from typing import Any

import torch

from ptxgen import UsageError
from ptxgen.integrations.transformers.masks import VisibleKeys

_UNSUPPORTED = ("position_bias", "indices", "block_indices", "cu_seq_lens_q", "cache")
"""What some models pass that would change the result."""


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Take `[batch, heads, tokens, size]` and give `[batch, tokens, heads, size]` without weights."""
    if dropout or (module.training and query.requires_grad):
        raise UsageError(
            'attn_implementation="ptxgen" has no dropout and no backward pass: call model.eval().'
        )
    if given := [name for name in _UNSUPPORTED if others.get(name) is not None]:
        raise UsageError(f'attn_implementation="ptxgen" cannot take this model\'s {given[0]}: use "sdpa".')
    batch, _, queries, _ = query.shape
    options = {"scale": scaling, "soft_cap": softcap or 0.0, "sinks": sinks if s_aux is None else s_aux}
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        keys = VisibleKeys.unpadded(batch, queries, key.shape[2], causal, query.device)
    else:
        keys = VisibleKeys.of(attention_mask)
    options["key_start"], options["seq_len"] = (each.expand(batch).contiguous() for each in keys[:2])
    if queries == 1:
        return torch.ops.ptxgen.decode_attention(query[:, :, 0], key, value, **options)[:, None], None
    masks = {"causal": keys.causal, "window": keys.window, "chunk": keys.chunk}
    out = torch.ops.ptxgen.attention(query, key, value, **masks, **options)
    return out.transpose(1, 2).contiguous(), None
