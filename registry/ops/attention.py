"""Attention over sequences and over caches, and the write to those caches."""

import math
import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any

from ptxgen.errors import UsageError
from ptxgen.registry.attention.parameters import MAX_PLANNED_BATCH, PAGE_MULTIPLE, WARP_HEAD_DIM
from ptxgen.registry.ops.attention_choices import choose_decode, choose_prefill, choose_write
from ptxgen.registry.ops.call import layout_of
from ptxgen.registry.ops.dispatch import run
from ptxgen.registry.ops.pointwise import rope_options
from ptxgen.runtime import native_target, resolve_device
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.frameworks import framework_of
from ptxgen.utils.dynamo import graph_break

_BALANCED_BYTES = 48 << 20
"""With smaller caches, uneven work costs less than the 3 µs that a plan and a launch for the merge add."""


@graph_break
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    lse: bool = False,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    seq_len: Any = None,
    block_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    sinks: Any = None,
    key_start: Any = None,
    chunk: int = 0,
    mask: Any = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """softmax(q k^T * scale) v on `[..., heads, seq, head_dim]`. `k` and `v` may have fewer heads.

    With `q_offsets`, `q` is a packed `[tokens, heads, head_dim]`. So are `k` and `v` with `kv_offsets`; with
    `seq_len` they are the caches of `decode_attention`. A causal mask lines the last query up with the last
    key. `v` may be narrower than `k`, or a view of its first columns. With `lse` the result is `(y, lse)`.

    `sinks[heads]` are logits with no value. `key_start[batch]` hides the keys before it, and `chunk` those
    outside a query's own run of so many. `mask[tokens, i]` says if a query sees its sequence's ith new key.
    """
    latent = _latent_width(k, v, k_scale, v_scale)
    numbers, arrays = _scales(k, k_scale, v_scale, bool(latent))
    arrays |= {"q_offsets": q_offsets, "kv_offsets": kv_offsets, "seq_len": seq_len}
    arrays |= {"block_table": block_table, "sinks": sinks, "key_start": key_start, "mask": _as_bytes(mask)}
    options = (causal, scale, window, soft_cap, lse, chunk, latent)
    return run(choose_prefill, options, device, numbers, q=q, k=k, v=None if latent else v, out=out, **arrays)


@graph_break
def decode_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    seq_len: Any,
    *,
    block_table: Any = None,
    scale: float | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    lse: bool = False,
    k_scale: Any = None,
    v_scale: Any = None,
    sinks: Any = None,
    key_start: Any = None,
    chunk: int = 0,
    splits: int = 0,
    k: Any = None,
    v: Any = None,
    positions: Any = None,
    rope: str = "none",
    theta: float = 10000.0,
    rotary_size: int | None = None,
    factors: Any = None,
    magnitude: float = 1.0,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    q_gamma: Any = None,
    k_gamma: Any = None,
    eps: float = 1e-6,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """`q[batch, heads, head_dim]` over `seq_len[batch]` keys of caches `[batch, kv_heads, keys, head_dim]`.

    With `block_table[batch, width]` the caches are `[pages, kv_heads, page_size, head_dim]`. With `k` and `v`
    the launch first does for token `seq_len - 1` what `cache_write` does; RoPE goes by that index unless
    there are `positions`. With `lse` the result is `(y, lse)`. `splits` is the max CTAs that share a head's
    keys (split-KV); 0 fills the GPU.
    """
    rotary = rope_options(theta, rotary_size, magnitude, sections, interleave_sections)
    latent = _latent_width(k_cache, v_cache, k_scale, v_scale)
    numbers, arrays = _scales(k_cache, k_scale, v_scale, bool(latent))
    arrays |= {"seq_len": seq_len, "block_table": block_table}
    weights = {"factors": factors, "q_gamma": q_gamma, "k_gamma": k_gamma}
    token = {"k": k, "v": v, "positions": positions, **weights}
    masks, values = {"sinks": sinks, "key_start": key_start}, None if latent else v_cache
    caches = {"k_cache": k_cache, "v_cache": values}
    if not _takes_batch_kernel(q, k_cache, v_cache, block_table, splits, device):
        options = (scale, window, soft_cap, lse, chunk, splits, rope, rotary, eps)
        result = run(
            choose_decode, options, device, numbers, q=q, out=out, **caches, **arrays, **token, **masks
        )
        return result if k is None else (result.y, result.lse) if lse else result.y
    if k is not None:
        token["v"] = None if latent else v
        q = run(choose_write, (rope, rotary, eps), device, numbers, q=q, **caches, **arrays, **token).q_out
    elif rope != "none" or any(array is not None for array in token.values()):
        raise UsageError("v, rope and the other options of a new token are only used with k.")
    step = (True, scale, window, soft_cap, lse, chunk, latent, True)
    return run(choose_prefill, step, device, numbers, q=q, k=k_cache, v=values, out=out, **arrays, **masks)


def _takes_batch_kernel(q: Any, k: Any, v: Any, table: Any, splits: int, device: DeviceLike) -> bool:
    """Whether `DecodeAttention` cannot serve, or would share out sequences of unequal lengths badly."""
    queries, keys, values = (
        layout_of(name, array)[0] for name, array in (("q", q), ("k_cache", k), ("v_cache", v))
    )
    if len(queries.shape) != 3 or len(keys.shape) != 4:
        return False
    (batch, _, size), page_size = queries.shape, keys.shape[2] * (table is not None)
    if size > WARP_HEAD_DIM or values.shape[-1:] != (size,) or page_size % PAGE_MULTIPLE:
        return True
    if splits or not 1 < batch <= MAX_PLANNED_BATCH:
        return False
    pages = batch if table is None else math.prod(layout_of("block_table", table)[0].shape)
    is_large = 2 * pages * math.prod(keys.shape[1:]) * keys.dtype.bytes >= _BALANCED_BYTES
    suits_wgmma = queries.dtype == keys.dtype and keys.dtype.bits == 16 and size % 8 == 0
    is_hopper = native_target(queries.device or resolve_device(device)).name == "sm_90a"
    return is_large and suits_wgmma and is_hopper


@graph_break
def cache_write(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    q: Any = None,
    positions: Any = None,
    rope: str = "none",
    theta: float = 10000.0,
    rotary_size: int | None = None,
    factors: Any = None,
    magnitude: float = 1.0,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    q_gamma: Any = None,
    k_gamma: Any = None,
    eps: float = 1e-6,
    k_scale: Any = None,
    v_scale: Any = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """Store `k` and `v` `[..., kv_heads, head_dim]` in caches of `[pages, kv_heads, page_size, head_dim]`.

    A token's slot is page * page_size + row; one out of range, such as -1, writes nothing. Keys first get an
    RMSNorm if there is a `k_gamma`, and RoPE at `positions` if `rope` is "plain" or "neox". A `q` gets the
    same and is returned. RoPE's other options are those of `rope`. `v` may have another size than `k`, or be
    None with `v_cache`, as for MLA's latent cache.
    """
    arrays = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots, "positions": positions}
    weights = {"factors": factors, "q_gamma": q_gamma, "k_gamma": k_gamma}
    numbers, scales = _scales(k_cache, k_scale, v_scale, is_latent=v is None)
    rotary = rope_options(theta, rotary_size, magnitude, sections, interleave_sections)
    result = run(
        choose_write, (rope, rotary, eps), device, numbers, **arrays, q=q, out=out, **weights, **scales
    )
    return None if q is None else result.q_out


def _latent_width(k: Any, v: Any, k_scale: Any, v_scale: Any) -> int:
    """The width of `v` if it is the first columns of `k`, which need then be read only once, and else 0."""
    (keys, start), (values, other) = layout_of("k", k), layout_of("v", v)
    is_same_memory = (start, keys.strides, keys.dtype) == (other, values.strides, values.dtype)
    is_narrower = keys.shape[:-1] == values.shape[:-1] and values.shape[-1:] < keys.shape[-1:]
    has_one_scale = (
        v_scale is None or v_scale is k_scale or (isinstance(v_scale, Real) and v_scale == k_scale)
    )
    return values.shape[-1] if is_same_memory and is_narrower and has_one_scale else 0


def _scales(cache: Any, k_scale: Any, v_scale: Any, is_latent: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scales that are numbers, and those that are arrays. Latent values have the scale of their keys."""
    if k_scale is None and v_scale is None:
        return {}, {}
    if "8" not in str(getattr(cache, "dtype", "8")):
        raise UsageError(f"k_scale and v_scale are for FP8 caches, not {cache.dtype}. Leave them out.")
    given = {"k_scale": k_scale} | ({} if is_latent else {"v_scale": v_scale})
    if not any(_is_array(scale) for scale in given.values()):
        return {name: 1.0 if scale is None else scale for name, scale in given.items()}, {}
    if not all(_is_array(scale) for scale in given.values()):
        raise UsageError("k_scale and v_scale must both be numbers, or both be arrays.")
    return {}, given


def _as_bytes(mask: Any) -> Any:
    """A mask of bools as uint8, with no copy."""
    kind = str(getattr(mask, "dtype", ""))
    if kind == "torch.bool":
        return mask.view(sys.modules["torch"].uint8)
    return mask.view("u1") if kind == "bool" else mask


def _is_array(scale: Any) -> bool:
    return not isinstance(scale, Real) and framework_of(scale) is not None
