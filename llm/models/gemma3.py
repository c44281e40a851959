"""Gemma 3: five windowed layers to each global one, and a norm after each half of a layer as well."""

from ptxgen.llm.layers import Layers
from ptxgen.llm.products import GEGLU, Matrix
from ptxgen.llm.rope import RopeSettings, scaled_rope
from ptxgen.llm.trace import Ref

_LAYERS_OF_27B = 62
"""That size scales its scores differently, and GGUF has no key for it."""


def forward(t: Layers) -> None:
    m, windows = t.model, t.model.windows(period=6)
    global_rope = scaled_rope(t, m.rotary_size())
    local_rope = RopeSettings(
        {"rope": m.rope, "theta": t.keys.real("rope.freq_base_swa", 1e4, positive=True)}
    )
    scale = (m.hidden // m.heads if m.layers == _LAYERS_OF_27B else m.head_dim) ** -0.5
    x = t.embedding()
    t.elementwise("embedding_scale", f"acc * {m.hidden**0.5!r}", x, x)

    def add_normed(h: Ref, w: Matrix, norm: str) -> None:
        y = t.linear(h, w, "branch", dtype="f32")
        t.apply_norm(t.norm(y, norm), x, residual=x)

    for i in t.blocks():
        q, k, v = t.project_qkv(t.norm(x, "attn_norm"))
        rope = local_rope if windows(i) else global_rope
        attended = t.attention(q, k, v, rope, qk_norm=True, window=windows(i), scale=scale)
        add_normed(attended, t.output_matrix(), "post_attention_norm")
        add_normed(*t.mlp(t.norm(x, "ffn_norm"), m.feed_forward, GEGLU), "post_ffw_norm")
    cap = t.keys.real("final_logit_softcapping", 0.0)
    t.sample(x, f"{cap!r} * tanh({{}} / {cap!r})" if cap else "{}")
