"""Qwen3.5: three layers of the gated delta rule to each of gated attention, and an MLP or experts."""

from typing import Any

import numpy as np

from ptxgen.llm.layers import Layers
from ptxgen.llm.products import Matrix, Normed
from ptxgen.llm.rope import RopeSettings, scaled_rope
from ptxgen.llm.trace import Ref

_Refs = dict[str, Ref]


def forward(t: Layers) -> None:
    m, keys = t.model, t.keys
    # A token of text has the same position in all of M-RoPE's sections, which makes it plain RoPE.
    rope, x = scaled_rope(t, m.rotary_size(may_be_partial=True)), t.embedding()
    is_recurrent = keys.pattern("attention.recurrent_layers", keys.size("full_attention_interval", 4))
    for i in t.blocks():
        h = t.norm(x, "attn_norm")
        t.add(x, *(_delta_net(t, h) if is_recurrent(i) else _gated_attention(t, h, rope)))

        h = t.norm(x, "post_attention_norm")
        if not keys.count("expert_count"):
            t.add(x, *t.mlp(h, m.feed_forward))
            continue
        routed, switch = t.route(h), Matrix("gain", t.floats("ffn_gate_inp_shexp.weight", 1, m.hidden))
        gain = t.linear(h, switch, "gain", "sigmoid({})", dtype="f32")
        shared = t.mlp(h, keys.size("expert_shared_feed_forward_length", m.feed_forward), kind="_shexp")
        t.add_experts(x, h, routed, keys.size("expert_feed_forward_length"))
        t.linear(*shared, x, "{} * gain + residual", gain=gain, residual=x)
    t.sample(x)


def _gated_attention(t: Layers, h: Normed, rope: RopeSettings) -> tuple[Ref, Matrix]:
    size, out, (both, k, v) = t.model.head_dim, t.output_matrix(), t.project_qkv(h, queries=2)
    q, gate = both.by_head(2 * size).split(size, size)
    attended = t.attention(q, k, v, rope, qk_norm=True)
    y = t.scratch("gated", attended.size(), dtype=t.type_for(out))
    t.elementwise("attention_gate", "acc * sigmoid(z)", y.by_head(size), attended.by_head(size), z=gate)
    return y, out


def _delta_net(t: Layers, h: Normed) -> tuple[Ref, Matrix]:
    """Decode takes the convolution, the delta rule and the gated norm in one launch."""
    keys, hidden, size, taps = t.keys, h.size(), t.keys.size("ssm.state_size"), t.keys.size("ssm.conv_kernel")
    k_heads, v_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    width, channels = keys.one_of("ssm.inner_size", v_heads * size), (2 * k_heads + v_heads) * size
    w_qkv, w_gate = t.matrices("attn_qkv_gate", hidden, attn_qkv=channels, attn_gate=width)
    w_beta, w_alpha = t.matrices("ssm_beta_alpha", hidden, ssm_beta=v_heads, ssm_alpha=v_heads)
    qkv, beta, alpha = t.qkv(h, w_qkv, w_beta, w_alpha, roles=("mixed", "beta", "alpha"))
    gate, gamma, y = t.linear(h, w_gate, "z"), t.floats("ssm_norm.weight", size), t.scratch("delta", width)
    weight, window = t.floats("ssm_conv1d.weight", channels, taps), t.state("conv_state", channels, taps - 1)
    with np.errstate(all="ignore"):  # The file holds -exp(a_log), and `constant` refuses any other sign.
        a_log = np.log(-t.values(t.floats("ssm_a", v_heads), otherwise=-1)).clip(-100).astype(np.float32)
    typed = {"g": alpha, "beta": beta, "a_log": t.constant(f"{t.prefix}a_log", a_log)}
    typed["dt_bias"], arguments = t.floats("ssm_dt.bias", v_heads), {"y": y}
    options: dict[str, Any] = {"k_heads": k_heads, "v_heads": v_heads, "k_dim": size, "v_dim": size}
    if t.is_decode:
        typed |= {"conv_weight": weight, "conv_state": window, "norm_weight": gamma}
        arguments["gate"] = gate
        options |= {"conv_width": taps, "gate_activation": "silu", "epsilon": t.model.epsilon}
    else:
        sequence = {"offsets": t.host["offsets"], "slots": t.constant("first_slot", np.zeros(1, np.int32))}
        conv, x, qkv = {"weight": weight, "state": window, **sequence}, qkv, t.scratch("convolved", channels)
        _typed_step(t, "conv", "CausalConv1d", conv, {"x": x, "y": qkv}, channels=channels, width=taps)
        typed |= sequence
    arguments |= zip("qkv", qkv.by_head(size).split(k_heads, k_heads, v_heads, axis=1), strict=True)
    arguments["state"] = t.state("state", v_heads, size, size)
    variant = "GatedDeltaRule" if t.dtype == "f32" else "ChunkedGatedDeltaRule"
    _typed_step(t, "delta_rule", variant, typed, arguments, tiled_heads=True, **options)
    t.kept_steps = len(t.steps)
    if not t.is_decode:
        t.apply_norm(Normed(y.by_head(size), gamma), y.by_head(size), gate=gate.by_head(size))
    return y, t.matrix("ssm_out", hidden, width)


def _typed_step(t: Layers, id: str, variant: str, typed: _Refs, others: _Refs, **options: Any) -> None:
    """These kernels have an option for the type of each `typed` array."""
    types = {f"{name}_dtype": ref.dtype for name, ref in typed.items()}
    t.step(id, variant, typed | others, dtype=t.dtype, **types, **options)
