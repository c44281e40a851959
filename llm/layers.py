"""What architectures are written in: the layers of `Products`, and the embedding, attention and head."""

import math
from typing import Any

import numpy as np

from ptxgen.llm.products import Matrix, Normed, Products
from ptxgen.llm.rope import RopeSettings
from ptxgen.llm.trace import Ref

_PAGE = 128
_HOST_BUFFERS: dict[str, tuple[str, int | str]] = {
    "tokens": ("s32", "rows"), "positions": ("s32", "rows"), "offsets": ("s32", 2), "length": ("s64", 1),
    "temperature": ("f32", 1), "top_k": ("s32", 1), "top_p": ("f32", 1), "seed": ("s64", 1),
}  # fmt: skip


class Layers(Products):
    def embedding(self) -> Ref:
        """The residual stream. This comes first in each pass."""
        m = self.model
        self.host = {n: self.array(n, *spec, constant=n == "length") for n, spec in _HOST_BUFFERS.items()}
        w, x = (
            self.tensor("token_embd.weight", m.vocabulary, m.hidden),
            self.scratch("x", m.hidden, dtype="f32"),
        )
        arguments = {"ids": self.host["tokens"], "w": w, "y": x}
        self.step(f"embedding-{w.dtype}", "Embedding", arguments, n=m.vocabulary, k=m.hidden, format=w.dtype)
        return x

    def sample(self, x: Ref, formula: str = "{}") -> None:
        """The logits and the next token, which only decode gives."""
        if not self.is_decode:
            return
        m, host = self.model, self.host
        head = self.tensor(
            "output.weight" if self.has("output.weight") else "token_embd.weight", m.vocabulary, m.hidden
        )
        logits = self.linear(self.norm(x, "output_norm"), Matrix("logits", head), "logits", formula)
        # Sample increments its RNG counter. The sequence length serves as that counter, so the position
        # advances with no extra launch.
        arguments = {"logits": logits, **{name: host[name] for name in ("temperature", "top_k", "top_p")}}
        arguments |= {"random_seed": host["seed"], "counter": host["length"], "token": host["tokens"]}
        self.step("sample", "Sample", arguments, vocab_size=m.vocabulary)

    def project_qkv(self, h: Normed, queries: int = 1) -> list[Ref]:
        """With `queries` of 2, each query head has a gate of its own size after it."""
        m = self.model
        q, kv = queries * m.heads * m.head_dim, m.kv_heads * m.head_dim
        return self.qkv(h, *self.matrices("attn_qkv", m.hidden, attn_q=q, attn_k=kv, attn_v=kv))

    def output_matrix(self) -> Matrix:
        return self.matrix("attn_output", self.model.hidden, self.model.heads * self.model.head_dim)

    def attention(
        self,
        q: Ref,
        k: Ref,
        v: Ref,
        rope: RopeSettings,
        qk_norm: bool = False,
        sinks: Ref | None = None,
        **scoring: Any,
    ) -> Ref:
        """QK-norm, RoPE, the cache write and attention. `scoring` may give a `window` and a `scale`."""
        m, host = self.model, self.host
        heads = {"head_dim": m.head_dim, "n_heads": m.heads, "n_kv_heads": m.kv_heads}
        caches, table = self._caches(scoring.get("window", 0))
        new: dict[str, Ref | None] = {"q": q, "k": k, "v": v, **caches, "factors": rope.factors}
        options = {**heads, "dtype": q.dtype, "cache_dtype": "f16", **rope.options}
        if qk_norm:
            new |= {f"{name}_gamma": self.floats(f"attn_{name}_norm.weight", m.head_dim) for name in "qk"}
            options |= {"qk_norm": True, "epsilon": m.epsilon}
        y = self.scratch("attended", m.heads * m.head_dim, dtype="f32" if self.is_decode else "f16")
        arguments = {"block_table": table, "sinks": sinks, "seq_len": host["length"], "y": y}
        scoring |= {"int64": "seq_len", "page_size": _PAGE if table else 0, "sinks": sinks and "f32"}
        if self.is_decode:
            options |= {"max_seq_len": m.context, "append": True, "constant_cache": True, **scoring}
            self.step("decode_attention", "DecodeAttention", new | arguments, **options)
            return y
        rotated = self.scratch("q", y.size(), dtype="f16")
        self.cache_write(new | {"q_out": rotated}, **options, **({"ring": True} if table else {}))
        arguments |= {"q": rotated, "q_offsets": host["offsets"], **caches}
        scoring |= {"seq_len": self.rows, "layout": "cache", "causal": True, "dtype": "f16"}
        self.step("flash_attention", "FlashAttention", arguments, **heads, **scoring)
        return y

    def cache_write(self, arguments: dict[str, Ref | None], **options: Any) -> None:
        if self.is_decode:
            arguments = arguments | {"seq_len": self.host["length"]}
            options |= {"appends": "contiguous", "own_positions": False, "int64": "seq_len"}
        else:
            arguments = arguments | dict.fromkeys(("slots", "positions"), self.host["positions"])
        self.step(
            "cache_write",
            "CacheWrite",
            arguments,
            tokens=self.rows,
            queries=True,
            q_out_dtype="f16",
            **options,
        )
        self.kept_steps = len(self.steps)

    def _caches(self, window: int) -> tuple[dict[str, Ref], Ref | None]:
        """A windowed layer keeps its window and a chunk, in a ring of pages that the table goes round."""
        m, pages, table = self.model, math.ceil((window + self.chunk) / _PAGE), None
        shape: list[int | str] = [1, m.kv_heads, "context", m.head_dim]
        if window and pages * _PAGE < self.context:
            order = np.arange(math.ceil(self.context / _PAGE), dtype=np.int32) % pages
            shape, table = [pages, m.kv_heads, _PAGE, m.head_dim], self.constant("ring_pages", order[None])
            self.rewind = min(self.rewind, self.chunk)
        names = "k_cache", "v_cache"
        return {name: self.array(self.prefix + name, "f16", *shape, constant=True) for name in names}, table

    def state(self, name: str, *shape: int) -> Ref:
        """Part of a recurrence, which starts from zeros and cannot go back."""
        self.states.add(self.prefix + name)
        self.rewind = 0
        return self.array(self.prefix + name, "f32", 1, *shape)
