"""DeepSeek-V3 and GLM-4.7-Flash: MLA, and after a few dense layers, experts beside a shared one."""

import numpy as np

from ptxgen import UsageError
from ptxgen.llm.layers import Layers
from ptxgen.llm.products import Matrix, Normed
from ptxgen.llm.rope import RopeSettings, scaled_rope
from ptxgen.llm.trace import Ref

_SCORING = {1: "softmax", 2: "sigmoid"}


def forward(t: Layers) -> None:
    keys, width = t.keys, t.keys.size("expert_feed_forward_length")
    if t.has("blk.0.attn_kv_b.weight") and not t.has("blk.0.attn_k_b.weight"):
        raise UsageError(
            "the model's attn_kv_b is not supported. Today's converter splits it, so convert again."
        )
    rope, x = scaled_rope(t, keys.size("rope.dimension_count")), t.embedding()
    for i in t.blocks():
        t.add(x, *_latent_attention(t, t.norm(x, "attn_norm"), rope))

        h = t.norm(x, "ffn_norm")
        if i < keys.count("leading_dense_block_count"):
            t.add(x, *t.mlp(h, t.model.feed_forward))
            continue
        routed, shared = _route(t, h), t.mlp(h, width * keys.size("expert_shared_count"), kind="_shexp")
        t.add_experts(x, h, routed, width)
        t.add(x, *shared)
    t.sample(x)


def _route(t: Layers, h: Normed) -> tuple[Ref, Ref]:
    # DeepSeek-V3 was converted before GGUF had keys for its groups.
    keys, is_v3 = t.keys, (t.model.layers, t.keys.size("expert_count")) == (61, 256)
    groups = keys.count("expert_group_count") or (8 if is_v3 else 1)
    bias = t.floats("exp_probs_b.bias", keys.size("expert_count")) if t.has("exp_probs_b.bias") else None
    scoring = _SCORING[keys.one_of("expert_gating_func", 2 if bias else 1, *_SCORING)]
    if groups > 1 and scoring == "softmax":
        raise UsageError("the model's expert_group_count is supported only with sigmoid scores.")
    top_groups = keys.size("expert_group_used_count", 4 if is_v3 else None) if groups > 1 else 1
    normalize = keys.one_of("expert_weights_norm", False, True)
    return t.route(h, bias, scoring=scoring, normalize=normalize, groups=groups, top_groups=top_groups)


def _latent_attention(t: Layers, h: Normed, rope: RopeSettings) -> tuple[Ref, Matrix]:
    """The keys' and values' projections are absorbed: they act on the queries and the results instead."""
    keys, hidden, heads = t.keys, t.model.hidden, t.model.heads
    rank, rotary = keys.size("attention.kv_lora_rank"), keys.size("rope.dimension_count")
    q_size, v_size = keys.size("attention.key_length_mla"), keys.size("attention.value_length_mla")
    keys.one_of("attention.value_length", rank)
    keys.one_of("attention.temperature_scale", 0.0)
    w_k, w_v = t.matrix("attn_k_b", heads, rank, q_size - rotary), t.matrix("attn_v_b", heads, v_size, rank)
    out, dtype, size = t.matrix("attn_output", hidden, heads * v_size), t.type_for(w_k), rank + rotary
    kv = t.linear(h, t.matrix("attn_kv_a_mqa", size, hidden), "kv", dtype=dtype)
    latent = kv.split(rank, rotary)[0]
    t.apply_norm(t.norm(latent, "attn_kv_a_norm"), latent)
    if q_rank := keys.count("attention.q_lora_rank"):
        h = t.norm(t.linear(h, t.matrix("attn_q_a", q_rank, hidden), "q_latent"), "attn_q_a_norm")
    q = t.linear(h, t.matrix("attn_q_b" if q_rank else "attn_q", heads * q_size, h.size()), "q", dtype=dtype)

    # Only the last elements of a key rotate. The cache write takes those as its keys, and the rest as values.
    absorbed = t.scratch("absorbed", heads * size, dtype="f16")
    cache = t.array(f"{t.prefix}k_cache", "f16", 1, 1, "context", size)
    new: dict[str, Ref | None] = {"factors": rope.factors}
    q_plain, new["q"] = q.by_head(q_size).split(q_size - rotary, rotary)
    q_latent, new["q_out"] = absorbed.by_head(size).split(rank, rotary)
    new["v"], new["k"] = kv.by_head(size).split(rank, rotary)
    new["v_cache"], new["k_cache"] = cache.split(rank, rotary)
    sizes = {"n_heads": heads, "n_kv_heads": 1, "value_dim": rank}
    t.cache_write(new, head_dim=rotary, dtype=dtype, cache_dtype="f16", row_axes=1, **sizes, **rope.options)
    _each_head(t, q_plain, w_k, q_latent)

    y, offsets = t.scratch("attended", heads * rank, dtype="f16"), None if t.is_decode else t.host["offsets"]
    arguments = {"q": absorbed, "q_offsets": offsets, "k_cache": cache, "seq_len": t.host["length"], "y": y}
    t.step(
        "latent_attention", "BatchAttention", arguments, layout="cache" if offsets else "decode", causal=True,
        head_dim=size, latent=True, **sizes, scale=rope.score_factor * q_size**-0.5,
        batch_size=1, seq_len=t.rows, int64="seq_len",
    )  # fmt: skip
    values = t.scratch("values", heads * v_size, dtype=t.type_for(out))
    _each_head(t, t.operand(y, w_v).by_head(rank), w_v, values.by_head(v_size))
    return values, out


def _each_head(t: Layers, x: Ref, w: Matrix, y: Ref) -> None:
    """A head is like an expert that has all the tokens. Counts past the rows are clamped."""
    counts = t.constant("all_rows", np.full(t.model.heads, t.chunk, np.int32))
    routing = {"routing": "masked", "counts": counts, "strided": True}
    t.product(x.heads_first(), [w], y.heads_first(), w.term, {"bias": w.bias}, **routing)
