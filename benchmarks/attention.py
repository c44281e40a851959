"""Attention beside cuDNN and torch's FlashAttention-2: `python -m benchmarks.attention [SECTION ...]`.

All cases are bf16, with 32 query heads and 8 KV heads of 128. Results are checked against attention in f32.
"""

from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ptxgen
from benchmarks.harness import Contender, Table, ours, run_sections, to_torch, torch_peer
from ptxgen.dtypes import bf16

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
# (batch, keys, must, aim)
DECODE_CASES = ((1, 1024, 1.08, 1.8), (1, 8192, 1.08, 1.4), (1, 32768, 1.08, 1.15), (32, 4096, 0.97, 1.02))


def normal(*shape: int) -> Any:
    """Normal values drawn on the GPU, since numpy would take seconds over this many."""
    drawn = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    return drawn.view(torch.int16).cpu().numpy().view(bf16.numpy)


def in_f32(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
    """Reference attention, computed a head at a time so that the scores fit in memory."""
    q, k, v = (to_torch(x) for x in (q, k, v))
    y = torch.empty(q.shape, device="cuda")
    with sdpa_kernel(SDPBackend.MATH):
        for head in range(HEADS):
            shared = head // (HEADS // KV_HEADS)
            operands = q[:, head].float(), k[:, shared].float(), v[:, shared].float()
            y[:, head] = scaled_dot_product_attention(*operands, is_causal=causal)
    return y.cpu().numpy()


def peer(name: str, q: Any, k: Any, v: Any, causal: bool = False) -> Contender:
    def attend(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel(BACKENDS[name]):
            return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    return torch_peer(name, attend, q=q, k=k, v=v)


def checked(kernel: ptxgen.Kernel, y: Any, **inputs: Any) -> Contender:
    return ours(kernel, lambda **_: {"y": y}, **inputs)


def prefill() -> None:
    table = Table("Prefill")
    for length, causal in ((2048, True), (8192, True), (8192, False)):
        q, k, v = (normal(1, heads, length, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
        y = in_f32(q, k, v, causal)
        for target, name, must in (("native", "cuDNN", 0.92), ("sm_80", "FlashAttention-2", 0.9)):
            kernel = ptxgen.build(
                "FlashAttention", seq_len=length, causal=causal, dtype="bf16", target=target
            )
            case = f"{'causal' if causal else 'full'} {length}, {kernel.target}"
            table.versus(case, checked(kernel, y, q=q, k=k, v=v), peer(name, q, k, v, causal), must, 1.05)


def paged(k: Any, v: Any) -> dict[str, Any]:
    """The same keys and values, in pages that are scattered over the pool."""
    batch = len(k)
    table = np.random.default_rng(0).permutation(batch * k.shape[2] // PAGE_SIZE).astype(np.int32)
    owner, page = np.divmod(np.argsort(table), len(table) // batch)
    k, v = (x.reshape(batch, KV_HEADS, -1, PAGE_SIZE, HEAD_DIM)[owner, :, page] for x in (k, v))
    return {"k_cache": k, "v_cache": v, "block_table": table.reshape(batch, -1)}


def decode() -> None:
    table = Table("Decode")
    for batch, keys, must, aim in DECODE_CASES:
        q, k, v = normal(batch, HEADS, 1, HEAD_DIM), *(normal(batch, KV_HEADS, keys, HEAD_DIM) for _ in "kv")
        y, cudnn, contiguous = in_f32(q, k, v)[:, :, 0], peer("cuDNN", q, k, v), {"k_cache": k, "v_cache": v}
        variations: list[tuple[str, dict[str, Any], dict[str, Any]]] = [("", {}, contiguous)]
        if batch > 1:
            variations.append((f", pages of {PAGE_SIZE}", {"page_size": PAGE_SIZE}, paged(k, v)))
        else:
            variations.append((", `constant_cache`", {"constant_cache": True}, contiguous))
        for remark, options, caches in variations:
            sizes = {"batch_size": batch, "max_seq_len": keys}
            kernel = ptxgen.build("DecodeAttention", dtype="bf16", target="native", **sizes, **options)
            us = checked(kernel, y, q=q[:, :, 0], seq_len=np.full(batch, keys, np.int32), **caches)
            table.versus(f"batch {batch}, {keys} keys{remark}", us, cudnn, must, aim)


if __name__ == "__main__":
    run_sections(prefill, decode)
