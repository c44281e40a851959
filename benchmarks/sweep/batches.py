"""A batch for attention, the check of its result, and the entrants."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.sweep.attention import CHUNK_TOKENS, DRAFT_TOKENS, LONGEST
from benchmarks.sweep.cases import Entrant, SweepCase
from benchmarks.sweep.products import ROUNDED, on_copies, require_close
from ptxgen import ops

_VALUE_SIZES = {576: 512, 192: 128}
_SPREAD = 0.8
"""The standard deviation of the lengths' logarithm."""
_CHECKED_QUERIES = 24


@dataclass(frozen=True)
class AttentionInputs:
    kind: str
    queries: np.ndarray
    keys: np.ndarray
    """For each sequence."""
    q: torch.Tensor
    """`[tokens, heads, size]`"""
    k: torch.Tensor
    v: torch.Tensor | None
    """`[sequences, keys, kv_heads, size]`. A latent cache has no values of its own."""

    @property
    def value_size(self) -> int:
        return _VALUE_SIZES.get(self.q.shape[-1], self.q.shape[-1])

    @property
    def is_prompt(self) -> bool:
        return "prefill" in self.kind or self.kind == "varlen"

    def indices(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)

    @property
    def offsets(self) -> torch.Tensor:
        return self.indices(np.cumsum([0, *self.queries]))

    def packed(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([each[:count] for each, count in zip(rows, self.keys, strict=True)])

    def entrant(self, function: Callable[..., Any], /, **tensors: Any) -> Entrant:
        touched = (
            self.k[0, 0].nbytes * int(self.keys.sum()) * (1 if self.v is None else 2) + 2 * self.q.nbytes
        )
        return on_copies(
            function, self.check, touched, **{name: t for name, t in tensors.items() if t is not None}
        )

    def check(self, y: torch.Tensor) -> None:
        """A few of the queries, in f32."""
        ends, y, kv_heads = np.cumsum(self.queries), y.reshape(*self.q.shape[:2], -1), self.k.shape[2]
        for token in np.unique(np.linspace(0, len(y) - 1, _CHECKED_QUERIES, dtype=int)):
            i = np.searchsorted(ends, token, side="right")
            count = self.keys[i] - (ends[i] - 1 - token)
            k, v = self.k[i, :count].float(), (self.k if self.v is None else self.v)[i, :count].float()
            scores = torch.einsum("hgd,jhd->hgj", self.q[token].float().unflatten(0, (kv_heads, -1)), k)
            expected = torch.einsum(
                "hgj,jhd->hgd", (scores * k.shape[-1] ** -0.5).softmax(-1), v[..., : self.value_size]
            )
            require_close(y[token], expected.flatten(0, 1), ROUNDED)


def prepare(case: SweepCase, options: Mapping[str, Any], device: str = "cuda") -> AttentionInputs:
    (batch, median, heads, kv_heads, size), kind = case.sizes, case.kind
    keys, queries = np.full(batch, median), np.full(batch, DRAFT_TOKENS if "speculative" in kind else 1)
    if "decode" not in kind and "prefill" not in kind and batch > 1:
        factors = np.random.default_rng(batch).lognormal(0, _SPREAD, batch)
        keys = (median * factors.clip(DRAFT_TOKENS / median, LONGEST)).astype(int)
    if "mixed" in kind:
        keys[-1], queries[-1] = max(keys[-1], CHUNK_TOKENS), CHUNK_TOKENS
    queries = keys if "prefill" in kind or kind == "varlen" else queries
    generator = torch.Generator(device).manual_seed(batch)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

    cache = batch, int(keys.max() + -keys.max() % 64), kv_heads
    v = None if size == 576 else normal(*cache, _VALUE_SIZES.get(size, size))
    return AttentionInputs(
        kind, queries, keys, normal(int(queries.sum()), heads, size), normal(*cache, size), v
    )


def ours(p: AttentionInputs) -> Entrant:
    offsets, lengths, batch = p.offsets, p.indices(p.keys), len(p.keys)
    if "prefill" in p.kind:

        def dense(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            y = q.new_empty((*q.shape[:-1], p.value_size))
            ops.attention(*(a.transpose(1, 2) for a in (q, k, v)), causal=True, out=y.transpose(1, 2))
            return y

        return p.entrant(dense, q=p.q.unflatten(0, (batch, -1)), k=p.k, v=p.v)
    if p.is_prompt:
        arrays = {"q": p.q, "k": p.packed(p.k), "v": p.packed(p.v)}
        return p.entrant(
            lambda **a: ops.attention(**a, causal=True, q_offsets=offsets, kv_offsets=offsets), **arrays
        )
    k, v, table = p.k, p.v, None
    if p.kind.endswith("paged"):
        page = 64 if v is None else 16
        table = torch.randperm(k.shape[0] * k.shape[1] // page, device=k.device)
        k, v = (a if a is None else a.view(len(table), page, *a.shape[2:])[table.argsort()] for a in (k, v))
        table = table.view(batch, -1).int()

    def step(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None = None) -> torch.Tensor:
        caches = k.transpose(1, 2), (k[..., : p.value_size] if v is None else v).transpose(1, 2)
        if len(q) == batch:
            return ops.decode_attention(q, *caches, lengths, block_table=table)
        return ops.attention(q, *caches, causal=True, q_offsets=offsets, seq_len=lengths, block_table=table)

    return p.entrant(step, q=p.q, k=k, v=v)


def flash_attention_3(p: AttentionInputs, is_planned: bool = False) -> Entrant:
    import fa3_fwd_interface as fa3

    offsets, lengths, batch, most = p.offsets, p.indices(p.keys), len(p.keys), int(p.queries.max())
    if "prefill" in p.kind:
        return p.entrant(
            lambda **a: fa3.flash_attn_func(**a, causal=True), q=p.q.unflatten(0, (batch, -1)), k=p.k, v=p.v
        )
    if p.is_prompt:
        spans = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": most, "max_seqlen_k": most}
        arrays = {"q": p.q, "k": p.packed(p.k), "v": p.packed(p.v)}
        return p.entrant(lambda **a: fa3.flash_attn_varlen_func(**a, **spans, causal=True), **arrays)
    size, (_, keys, kv_heads, _) = p.q.shape[-1], p.k.shape
    options = {"causal": True, "cache_seqlens": lengths, "cu_seqlens_q": offsets}
    if is_planned:
        sizes = batch, most, keys, p.q.shape[1], kv_heads, size - p.value_size * (p.v is None)
        options["scheduler_metadata"] = fa3.get_scheduler_metadata(*sizes, headdim_v=p.value_size, **options)
    options |= {"max_seqlen_q": most, "softmax_scale": size**-0.5}

    def step(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None = None) -> torch.Tensor:
        if v is not None:
            return fa3.flash_attn_with_kvcache(q, k, v, **options)
        (q_latent, q_rotary), (latent, rotary) = (a.split(p.value_size, -1) for a in (q, k))
        return fa3.flash_attn_with_kvcache(q_rotary, rotary, latent, qv=q_latent, **options)

    return p.entrant(step, q=p.q, k=p.k, v=p.v)


def planned(p: AttentionInputs) -> Entrant:
    """A server plans once for all its layers, so that launch is not timed."""
    return flash_attention_3(p, is_planned=True)
