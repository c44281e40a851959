"""Llama and Mixtral. Qwen2 adds biases, Qwen3 QK-norm, and Phi-3 a window and a shorter rotation."""

from ptxgen.llm.layers import Layers
from ptxgen.llm.rope import scaled_rope


def forward(t: Layers) -> None:
    m, keys, is_phi = t.model, t.keys, t.model.architecture == "phi3"
    rope = scaled_rope(t, m.rotary_size(may_be_partial=is_phi))
    window = keys.count("attention.sliding_window") if is_phi else 0
    qk_norm = m.architecture.startswith("qwen3") or t.has("blk.0.attn_q_norm.weight")
    x = t.embedding()
    for _ in t.blocks():
        q, k, v = t.project_qkv(t.norm(x, "attn_norm"))
        t.add(x, t.attention(q, k, v, rope, qk_norm, window=window), t.output_matrix())

        h = t.norm(x, "ffn_norm")
        if keys.count("expert_count"):
            t.add_experts(x, h, t.route(h), keys.size("expert_feed_forward_length", m.feed_forward))
        else:
            t.add(x, *t.mlp(h, m.feed_forward))
    t.sample(x)
