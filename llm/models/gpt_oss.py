"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from ptxgen.llm.layers import Layers
from ptxgen.llm.rope import scaled_rope

_CLAMPED_SWIGLU = "minimum({gate}, 7) * sigmoid(1.702 * minimum({gate}, 7)) * (clamp({up}, -7, 7) + 1)"


def forward(t: Layers) -> None:
    m, windows = t.model, t.model.windows(period=2)
    t.keys.one_of("rope.freq_base_swa", m.theta)
    rope, x = scaled_rope(t, m.rotary_size(), whole_pairs=False), t.embedding()
    for i in t.blocks():
        q, k, v = t.project_qkv(t.norm(x, "attn_norm"))
        attended = t.attention(q, k, v, rope, sinks=t.floats("attn_sinks.weight", m.heads), window=windows(i))
        t.add(x, attended, t.output_matrix())

        h = t.norm(x, "post_attention_norm")
        t.add_experts(x, h, t.route(h), t.keys.size("expert_feed_forward_length"), _CLAMPED_SWIGLU)
    t.sample(x)
