"""The modules that stand in for transformers' Gated DeltaNet and LFM2's short convolution.

Their states live in transformers' own cache, which can therefore reorder, reset and crop them.
"""

from typing import Any, NamedTuple

import torch

from ptxgen import UsageError
from ptxgen.integrations.transformers.modules import refuse_training

_OPS = torch.ops.ptxgen


class DeltaNetForm(NamedTuple):
    k_heads: int
    k_dim: int
    v_heads: int
    v_dim: int
    is_grouped: bool
    """Whether two projections give everything, a key head at a time, as in Qwen3-Next. Qwen3.5 has four."""

    @property
    def channels(self) -> int:
        return 2 * self.k_heads * self.k_dim + self.v_heads * self.v_dim

    @property
    def projections(self) -> dict[str, int]:
        """transformers' name for each, and its width."""
        qkv, z, heads = self.channels, self.v_heads * self.v_dim, self.v_heads
        if self.is_grouped:
            return {"in_proj_qkvz": qkv + z, "in_proj_ba": 2 * heads}
        return {"in_proj_qkv": qkv, "in_proj_z": z, "in_proj_b": heads, "in_proj_a": heads}

    @property
    def fits_one_launch(self) -> bool:
        """The gated norm is fused only where a CTA holds a head's whole state."""
        return min(self.k_dim, self.v_dim) <= 128 and max(self.k_dim, self.v_dim) <= 256

    def project(self, layer: Any, x: torch.Tensor) -> list[torch.Tensor]:
        """The convolution's input, the norm's gate, and the logits of beta and of the decay."""
        results = [getattr(layer, name)(x) for name in self.projections]
        if not self.is_grouped:
            return results
        qkvz, ba = (each.unflatten(-1, (self.k_heads, -1)) for each in results)
        values = self.v_heads // self.k_heads * self.v_dim
        parts = *qkvz.split([self.k_dim, self.k_dim, values, values], -1), *ba.chunk(2, -1)
        q, k, v, *others = (each.flatten(-2) for each in parts)
        return [torch.cat([q, k, v], -1), *others]

    def heads(self, qkv: torch.Tensor) -> list[torch.Tensor]:
        """q, k and v, as views of the convolution's channels."""
        keys = self.k_heads * self.k_dim
        parts = qkv.split([keys, keys, self.v_heads * self.v_dim], -1)
        sizes = self.k_dim, self.k_dim, self.v_dim
        return [part.unflatten(-1, (-1, size)) for part, size in zip(parts, sizes, strict=True)]


class FusedGatedDeltaNet(torch.nn.Module):  # type: ignore[misc]
    """A gated delta net on our kernels. It keeps the original's names, and so its `state_dict`."""

    def __init__(self, layer: torch.nn.Module, form: DeltaNetForm) -> None:
        super().__init__()
        self.form, self.layer_idx = form, layer.layer_idx
        for name, member in (*layer.named_parameters(recurse=False), *layer.named_children()):
            setattr(self, name, member)

    def forward(
        self, hidden_states: torch.Tensor, cache: Any = None, attention_mask: Any = None, **others: Any
    ) -> torch.Tensor:
        refuse_training(self, hidden_states)
        cache = others.get("cache_params", cache)  # its former name, which transformers still takes
        qkv, z, b, a = self.form.project(self, _unpadded(hidden_states, attention_mask, others))
        state = None if cache is None else cache.get_recurrent_state(self.layer_idx)
        window = _window_in_place(self.conv1d, qkv, cache, self.layer_idx)
        if window is not None and self._steps_in_one_launch(state):
            cache.increase_count(self.layer_idx, 0)
            y = self._step(qkv[:, 0], z[:, 0], b[:, 0], a[:, 0], window, state)
        else:
            qkv = _convolve(self.conv1d, qkv, cache, self.layer_idx, "silu")
            y = self._scan_and_store(qkv, b, a, state, cache)
            y = self.norm(y.reshape(-1, self.form.v_dim), z.reshape(-1, self.form.v_dim))
        return self.out_proj(y.view(z.shape))

    def _steps_in_one_launch(self, state: torch.Tensor) -> bool:
        """A norm with hooks has to be called."""
        is_hooked = self.norm._forward_hooks or self.norm._forward_pre_hooks
        return self.form.fits_one_launch and state.dtype == torch.float32 and not is_hooked

    def _step(self, qkv: Any, z: Any, b: Any, a: Any, window: Any, state: Any) -> torch.Tensor:
        return self._delta_rule(
            qkv,
            b,
            a,
            state,
            conv_weight=self.conv1d.weight[:, 0],
            conv_state=window,
            conv_bias=self.conv1d.bias,
            gate=z.to(qkv.dtype).unflatten(-1, (-1, self.form.v_dim)),
            norm_weight=self.norm.weight,
            eps=self.norm.form.eps,
            gate_activation=self.norm.form.activation,
        )

    def _scan_and_store(self, qkv: Any, b: Any, a: Any, state: Any, cache: Any) -> torch.Tensor:
        """For speculative decoding, the cache asks for the state before each of the last few tokens too."""
        (batch, tokens, _), form = qkv.shape, self.form
        if state is None:
            state = qkv.new_zeros((batch, form.v_heads, form.k_dim, form.v_dim), dtype=torch.float32)
        last = 0 if cache is None else min(cache.get_recurrent_states_to_keep(self.layer_idx), tokens)
        lengths = [tokens - last] * (tokens > last) + [1] * last
        results, states = [], []
        for parts in zip(*(each.split(lengths, 1) for each in (qkv, b, a)), strict=True):
            state = state.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            qkv, b, a = (part.flatten(0, 1) for part in parts)
            y = self._delta_rule(qkv, b, a, state, offsets=_offsets(parts[0]))
            results.append(y.unflatten(0, (batch, -1)))
            states.append(state)
        if cache is not None:
            cache.update_recurrent_state(states, self.layer_idx)
        return torch.cat(results, 1) if last else results[0]

    def _delta_rule(self, qkv: Any, b: Any, a: Any, state: Any, **options: Any) -> torch.Tensor:
        gates = {"a_log": self.A_log, "dt_bias": self.dt_bias}
        return _OPS.gated_delta_rule(
            *self.form.heads(qkv), a, b, state, normalize_qk=True, **gates, **options
        )

    def extra_repr(self) -> str:
        return "keys={} x {}, values={} x {}".format(*self.form)


class FusedShortConv(torch.nn.Module):  # type: ignore[misc]
    """out_proj(c · conv(b · x)), where in_proj gives b, c and x."""

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self.layer_idx = layer.layer_idx
        for name, child in layer.named_children():
            self.add_module(name, child)

    def forward(
        self, hidden_states: torch.Tensor, cache: Any = None, attention_mask: Any = None, **others: Any
    ) -> torch.Tensor:
        refuse_training(self, hidden_states)
        cache = others.get("past_key_values", cache)  # its former name, which transformers still takes
        b, c, x = self.in_proj(_unpadded(hidden_states, attention_mask, others)).chunk(3, -1)
        return self.out_proj(c * _convolve(self.conv, b * x, cache, self.layer_idx, None))


def _unpadded(x: torch.Tensor, mask: torch.Tensor | None, others: dict[str, Any]) -> torch.Tensor:
    """As in transformers, padding becomes zeros, which leave a state of zeros as it is."""
    if given := [name for name in ("cu_seq_lens_q", "seq_idx") if others.get(name) is not None]:
        raise UsageError(f"an accelerated model cannot take packed sequences ({given[0]}). Pad on the left.")
    return x if mask is None else x * mask[:, :, None].to(x.dtype)


def _offsets(x: torch.Tensor) -> torch.Tensor | None:
    """Each row of `x[batch, tokens, ...]` is a sequence."""
    batch, tokens = x.shape[:2]
    return None if tokens == 1 else torch.arange(batch + 1, device=x.device) * tokens


def _window_in_place(conv: Any, x: torch.Tensor, cache: Any, layer: int) -> torch.Tensor | None:
    """The cache's own window of earlier tokens, if this is a step of decode that may overwrite it."""
    if cache is None or x.shape[1] != 1 or cache.is_recording_past(layer):
        return None
    window = cache.get_conv_state(layer)
    fits = window is not None and window.shape[-1] == conv.weight.shape[-1] - 1 and window.is_contiguous()
    return window if fits else None


def _convolve(conv: Any, x: torch.Tensor, cache: Any, layer: int, activation: str | None) -> torch.Tensor:
    """transformers' own layers cache one token more than they need. Each side can go on from the other's."""
    batch, _, channels = x.shape
    taps, length = conv.weight[:, 0], conv.weight.shape[-1] - 1
    if (window := _window_in_place(conv, x, cache, layer)) is not None:
        cache.increase_count(layer, 0)
    else:
        window = x.new_zeros((batch, channels, length))
        if cache is not None:
            if (earlier := cache.get_conv_state(layer)) is not None:
                window[..., -earlier.shape[-1] :] = earlier[..., -length:]
            cache.update_conv_state(x.mT, layer, conv_kernel_size=length)
    return _OPS.causal_conv1d(x.flatten(0, 1), taps, window, conv.bias, activation, _offsets(x)).view(x.shape)
