"""The short convolution and the gated delta rule, on packed sequences with a pool of states."""

from collections.abc import Hashable
from typing import Any

from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import f32, s32, s64
from ptxgen.errors import UsageError
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.linear_attention.parameters import suits_chunks
from ptxgen.registry.ops.call import Call, FlatRows
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.runtime.devices import DeviceLike

_RECURRENT_TOKENS = 4
"""Up to this many tokens a sequence on average, as in speculative decoding, chunks are mostly padding."""
_WIDE_TILE_HEADS = 7
"""With more heads than this for each SM, the kernel is bound by bandwidth, and wide tiles are faster."""


def causal_conv1d(
    x: Any,
    weight: Any,
    state: Any,
    bias: Any = None,
    activation: str | None = "silu",
    offsets: Any = None,
    slots: Any = None,
    *,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """Convolve each channel of `x[tokens, channels]` with its `weight[channels, width]`, newest tap last.

    `state[slots, channels, width - 1]` holds each sequence's earlier tokens, oldest first, and is updated.
    Sequence i has the tokens from `offsets[i]` to `offsets[i + 1]`, or without `offsets` token i alone.
    It uses row `slots[i]` of `state`, by default row i. A slot out of range gives zeros and changes nothing.
    """
    arrays = {"x": x, "weight": weight, "state": state, "bias": bias, "offsets": offsets, "slots": slots}
    return run(_causal_conv1d, (activation or "none",), device, out=out, **arrays).y


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    offsets: Any = None,
    slots: Any = None,
    normalize_qk: bool = False,
    scale: float | None = None,
    *,
    a_log: Any = None,
    dt_bias: Any = None,
    conv_weight: Any = None,
    conv_state: Any = None,
    conv_bias: Any = None,
    gate: Any = None,
    norm_weight: Any = None,
    eps: float = 1e-6,
    gate_activation: str = "silu",
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """For each token and head: S = exp(g) S; S += k (beta (v - Sᵀk))ᵀ; y = scale Sᵀq.

    `q` and `k` are `[tokens, k_heads, k_dim]`, `v` is `[tokens, v_heads, v_dim]`, and `g` and `beta` are
    `[tokens, v_heads]`. S lies in the f32 `state[slots, v_heads, k_dim, v_dim]`, which is updated.
    `offsets` and `slots` are as for `causal_conv1d`. `g[tokens, v_heads, k_dim]` decays each row of S (KDA),
    and with `beta=None` the update is k vᵀ (Mamba-2).

    With `a_log`, g stands for -exp(a_log) softplus(g + dt_bias), and beta for its sigmoid. Decode can also
    run `causal_conv1d` on q, k and v first (`conv_weight`), and `rms_norm` with a `gate` afterwards.
    """
    return run(
        _gated_delta_rule,
        (normalize_qk, scale, eps, gate_activation),
        device,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        state=state,
        offsets=offsets,
        slots=slots,
        a_log=a_log,
        dt_bias=dt_bias,
        conv_weight=conv_weight,
        conv_state=conv_state,
        conv_bias=conv_bias,
        gate=gate,
        norm_weight=norm_weight,
        out=out,
    ).y


def _sequences(call: Call, tokens: FlatRows, slot_shape: tuple[int, ...]) -> tuple[int, dict[str, Hashable]]:
    """How many sequences there are, and the parameters that describe them."""
    batch = tokens.count
    if "offsets" in call:
        if len(shape := call["offsets"].shape) != 1 or not shape[0]:
            raise UsageError(
                f"offsets must have one element more than there are sequences, not shape {shape}."
            )
        batch = call.scalars["batch"] = shape[0] - 1
    if len(shape := call["state"].shape) != 1 + len(slot_shape) or shape[1:] != slot_shape:
        raise UsageError(
            f"state must have shape (slots, {', '.join(map(str, slot_shape))}), but has {shape}."
        )
    if "slots" in call:
        call.whole("slots", shape=(batch,))
    elif shape[0] < batch:
        hint = "" if "offsets" in call else " Without offsets, each token is a sequence of its own."
        raise UsageError(f"state has {shape[0]} slot(s), but there are {batch} sequences.{hint}")
    indices = {f"{name}_dtype": call.dtype(name, (s32, s64)) for name in ("offsets", "slots") if name in call}
    return batch, {"dtype": tokens.dtype, **indices}


def _types(call: Call, **shapes: tuple[int, ...]) -> dict[str, Hashable]:
    """Check those of these arrays that the call has, and give the parameters for their types."""
    given = [name for name in shapes if name in call]
    for name in given:
        call.whole(name, shape=shapes[name])
    return {f"{name}_dtype": call.dtype(name) for name in given}


def _width(call: Call, name: str, channels: int) -> int:
    if len(shape := call[name].shape) != 2 or shape[0] != channels:
        raise UsageError(f"{name} must have shape ({channels}, width), but has {shape}.")
    return shape[1]


def _causal_conv1d(call: Call, activation: str) -> Choice:
    call.dtype("x")
    x = call.rows("x")
    width = _width(call, "weight", x.columns)
    _, parameters = _sequences(call, x, (x.columns, width - 1))
    call.result("out", "y", x.shape)
    # A thread takes the taps and the windows of several channels together, so their short rows do not count.
    alignment = call.alignment("x", "out", "bias")
    for name in ("weight", "state"):
        if (layout := call[name]).device:
            steps = [call.address(name), layout.strides[0] * (name == "state")]
            alignment = min(alignment, *(step & -step or alignment for step in steps))
    return "CausalConv1d", {
        **parameters,
        **_types(call, weight=(x.columns, width), state=call["state"].shape, bias=x.trailing),
        "channels": x.columns,
        "width": width,
        "activation": activation,
        "alignment": max(alignment, 2),
    }


def _gated_delta_rule(
    call: Call, normalize_qk: bool, scale: float | None, eps: float, activation: str
) -> Choice:
    q, v = call.rows("q", axes=2), call.rows("v", axes=2)
    (k_heads, k_dim), (v_heads, v_dim) = q.trailing, v.trailing
    call.rows("k", shape=q.shape, axes=2)
    call.whole("v", shape=q.leading + v.trailing)
    for name in "kv":
        call.dtype(name, [call.dtype("q")])
    call.dtype("state", [f32])
    batch, parameters = _sequences(call, q, (v_heads, k_dim, v_dim))
    call.result("out", "y", v.shape, axes=2)
    if scale == 0:
        raise UsageError("scale must be positive, or None for 1 / sqrt(k_dim).")

    per_channel = len(call["g"].shape) == len(q.shape)
    decays = (v_heads, k_dim) if per_channel else (v_heads,)
    for name, row in {"g": decays, "beta": (v_heads,)}.items():
        parameters[f"{name}_dtype"] = call.dtype(name) if name in call else None
        if name in call:
            call.rows(name, shape=q.leading + row, axes=len(row))
    parameters |= _types(call, a_log=(v_heads,), dt_bias=decays)
    parameters |= {"k_heads": k_heads, "k_dim": k_dim, "v_heads": v_heads, "v_dim": v_dim}
    parameters |= {"scale": scale or 0.0, "normalize_qk": normalize_qk, "per_channel": per_channel}

    heads_per_sm = batch * v_heads / call.device.multiprocessors
    is_wide = heads_per_sm > _WIDE_TILE_HEADS and "gate" not in call and "offsets" not in call
    recurrent = parameters | {"tile_v": 64 * is_wide, "y_alignment": max(call.alignment("out"), 2)}
    if fused := _fusions(call, q, v, eps, activation):
        if "offsets" in call:
            raise UsageError(
                "the convolution and the gated norm are fused only in decode, without offsets. "
                "Run causal_conv1d before, and rms_norm with gate= afterwards."
            )
        return "GatedDeltaRule", recurrent | fused
    vectorised = ["q", "k", "v", "out", *["g", "dt_bias"] * per_channel]
    if (
        q.count > _RECURRENT_TOKENS * batch
        and q.dtype != f32
        and call.target.sm >= 80
        and suits_chunks(k_dim, v_dim)
        and call.alignment(*vectorised) == VECTOR_BYTES
    ):
        fills_the_sms = heads_per_sm * cdiv(v_dim, 64) > 1
        return "ChunkedGatedDeltaRule", parameters | {"tile_v": 128 if fills_the_sms else 64}
    return "GatedDeltaRule", recurrent


def _fusions(call: Call, q: FlatRows, v: FlatRows, eps: float, activation: str) -> dict[str, Hashable]:
    parameters: dict[str, Hashable] = {}
    if any(name in call for name in ("conv_weight", "conv_state", "conv_bias")):
        channels = 2 * q.trailing[0] * q.columns + v.trailing[0] * v.columns
        width, pool_size = _width(call, "conv_weight", channels), call["state"].shape[0]
        parameters |= {"conv_width": width, "conv_state_dtype": call.dtype("conv_state")}
        parameters |= _types(
            call,
            conv_weight=(channels, width),
            conv_state=(pool_size, channels, width - 1),
            conv_bias=(channels,),
        )
    if "gate" in call or "norm_weight" in call:
        call.dtype("gate", [v.dtype])
        call.rows("gate", shape=v.shape, axes=2)
        if activation not in ("silu", "sigmoid"):
            raise UsageError(f'gate_activation must be "silu" or "sigmoid", not {activation!r:.40}.')
        parameters |= {
            "gate_activation": activation,
            "epsilon": eps,
            **_types(call, norm_weight=v.trailing[1:]),
        }
    return parameters
