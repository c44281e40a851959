"""Attention over sequences and over caches, and the write to those caches."""

import math
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from ptxgen.dtypes import DType, bf16, f32, s32, s64, u8
from ptxgen.errors import UsageError
from ptxgen.options import LARGEST_COUNT
from ptxgen.registry.attention.parameters import (
    CACHE_TYPES,
    INDICES,
    MAX_PLANNED_BATCH,
    PAGE_MULTIPLE,
    WARP_HEAD_DIM,
)
from ptxgen.registry.ops.call import Call, layout_of
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.pointwise import RopeValues, rope_options, rope_parameters
from ptxgen.registry.ops.row_axes import output, pass_rows, rows_of
from ptxgen.runtime import native_target, resolve_device
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.frameworks import framework_of
from ptxgen.utils.dynamo import graph_break

Options = dict[str, Hashable]

_BALANCED_BATCH = 2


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
    outside a query's own run of so many. `mask[tokens, i]` says whether a query sees its sequence's ith new key.
    """
    indices = {
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
        "seq_len": seq_len,
        "block_table": block_table,
    }
    masks = {"sinks": sinks, "key_start": key_start, "mask": _as_bytes(mask)}
    options, v = (causal, scale, window, soft_cap, lse, chunk), _values(k, v, k_scale, v_scale)
    numbers, arrays = _scales(k, k_scale, v_scale, is_latent=isinstance(v, int))
    if isinstance(v, int):
        return run(
            _choose_prefill, (*options, v), device, numbers, q=q, k=k, out=out, **indices, **masks, **arrays
        )
    return run(
        _choose_prefill, (*options, 0), device, numbers, q=q, k=k, v=v, out=out, **indices, **masks, **arrays
    )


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
    values = _values(k_cache, v_cache, k_scale, v_scale)
    latent = values if isinstance(values, int) else 0
    numbers, arrays = _scales(k_cache, k_scale, v_scale, bool(latent))
    arrays |= {"seq_len": seq_len, "block_table": block_table}
    token = {
        "k": k,
        "v": v,
        "positions": positions,
        "factors": factors,
        "q_gamma": q_gamma,
        "k_gamma": k_gamma,
    }
    masks, caches = (
        {"sinks": sinks, "key_start": key_start},
        {"k_cache": k_cache, "v_cache": None if latent else v_cache},
    )
    if not _takes_batch_kernel(q, k_cache, v_cache, block_table is not None, splits, device):
        options = (scale, window, soft_cap, lse, chunk, splits, rope, rotary, eps)
        result = run(
            _choose_decode, options, device, numbers, q=q, out=out, **caches, **arrays, **token, **masks
        )
        return result if k is None else (result.y, result.lse) if lse else result.y
    if k is not None:
        token["v"] = None if latent else v
        q = run(_choose_write, (rope, rotary, eps), device, numbers, q=q, **caches, **arrays, **token).q_out
    elif rope != "none" or any(array is not None for array in token.values()):
        raise UsageError("v, rope and the other options of a new token are only used with k.")
    step = (True, scale, window, soft_cap, lse, chunk, latent, True)
    return run(
        _choose_prefill,
        step,
        device,
        numbers,
        q=q,
        k=k_cache,
        v=caches["v_cache"],
        out=out,
        **arrays,
        **masks,
    )


def _takes_batch_kernel(q: Any, k: Any, v: Any, is_paged: bool, splits: int, device: DeviceLike) -> bool:
    """Where `DecodeAttention` cannot serve, or where it would share out sequences of unequal lengths badly."""
    queries, keys, values = (
        layout_of(name, array)[0] for name, array in (("q", q), ("k_cache", k), ("v_cache", v))
    )
    if len(queries.shape) != 3 or len(keys.shape) != 4:
        return False
    (batch, _, size), page_size = queries.shape, keys.shape[2] * is_paged
    if size > WARP_HEAD_DIM or values.shape[-1:] != (size,) or page_size % PAGE_MULTIPLE:
        return True
    suits_wgmma = queries.dtype == keys.dtype and keys.dtype.bits == 16 and size % 8 == 0
    is_hopper = native_target(queries.device or resolve_device(device)).name == "sm_90a"
    return _BALANCED_BATCH <= batch <= MAX_PLANNED_BATCH and not splits and suits_wgmma and is_hopper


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
        _choose_write, (rope, rotary, eps), device, numbers, **arrays, q=q, out=out, **weights, **scales
    )
    return None if q is None else result.q_out


def _values(k: Any, v: Any, k_scale: Any, v_scale: Any) -> Any:
    """`v`, or only its width if it is the first columns of `k`, which need then be read only once."""
    (keys, start), (values, other) = layout_of("k", k), layout_of("v", v)
    is_within = start == other and (keys.strides, keys.dtype, keys.shape[:-1]) == (
        values.strides,
        values.dtype,
        values.shape[:-1],
    )
    has_one_scale = (
        v_scale is None or v_scale is k_scale or (isinstance(v_scale, Real) and v_scale == k_scale)
    )
    return (
        values.shape[-1] if is_within and has_one_scale and (0,) < values.shape[-1:] < keys.shape[-1:] else v
    )


def _scales(cache: Any, k_scale: Any, v_scale: Any, is_latent: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that are numbers, and those that are arrays. Latent values have the scale of their keys."""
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
    return (
        mask.view(sys.modules["torch"].uint8)
        if kind == "torch.bool"
        else mask.view("u1")
        if kind == "bool"
        else mask
    )


def _is_array(scale: Any) -> bool:
    return not isinstance(scale, Real) and framework_of(scale) is not None


def _need(call: Call, wanted: bool, condition: str, *names: str) -> None:
    """These arrays must be there if `wanted`, and not otherwise."""
    for name in names:
        if (name in call) != wanted:
            raise UsageError(
                f"{name} is needed {condition}." if wanted else f"{name} is only used {condition}."
            )


def _shape(call: Call, name: str, *axes: str) -> tuple[int, ...]:
    if len(shape := call[name].shape) != len(axes):
        raise UsageError(f"{name} must be [{', '.join(axes)}], but has shape {shape}.")
    return shape


def _caches(call: Call, name: str) -> Options:
    _, kv_heads, page_size, _ = _shape(call, name, "batch or pages", "kv_heads", "keys", "head_dim")
    options: Options = {"n_kv_heads": kv_heads, "cache_dtype": call.dtype(name, among=CACHE_TYPES)}
    if "k_scale" in call:
        options["device_scales"] = "one" if math.prod(call["k_scale"].shape) == 1 else "per_head"
        for scale in ("k_scale", "v_scale"):
            if scale in call and math.prod(call[scale].shape) == 1:
                call.views[scale] = replace(call[scale], shape=(1,), strides=(f32.bytes,))
    return options | {"page_size": page_size} if "block_table" in call else options


def _int64(call: Call) -> tuple[str, ...]:
    return tuple(name for name in INDICES if name in call and call.dtype(name, among=(s32, s64)) == s64)


def _new_tokens(call: Call, rope: str, rotary: RopeValues, eps: float, tokens: tuple[int, ...]) -> Options:
    _need(call, "k_gamma" in call and "q" in call, "with q and k_gamma", "q_gamma")
    return {
        "rope": rope,
        **rope_parameters(call, rotary, tokens),
        "rope_factors": "factors" in call,
        "qk_norm": "k_gamma" in call,
        "epsilon": eps,
        "gamma_dtype": call.dtype("k_gamma") if "k_gamma" in call else f32,
    }


def _has_tensor_cores(call: Call, keys: DType, head_dim: int, value_dim: int) -> bool:
    """f32 keys keep f32 arithmetic."""
    sizes_suit = head_dim % 8 == 0 and value_dim % (8 if value_dim <= WARP_HEAD_DIM else 128) == 0
    return keys != f32 and sizes_suit and (keys != bf16 or call.target.sm >= 80)


def _masks(call: Call, scale: float | None, window: int, soft_cap: float, lse: bool, chunk: int) -> Options:
    sinks = call.dtype("sinks") if "sinks" in call else None
    scoring = {"scale": scale, "window": window, "soft_cap": soft_cap, "lse": lse, "chunk": chunk}
    return {**scoring, "sinks": sinks, "key_start": "key_start" in call, "int64": _int64(call)}


def _choose_prefill(
    call: Call,
    causal: bool,
    scale: float | None,
    window: int,
    soft_cap: float,
    lse: bool,
    chunk: int,
    latent: int,
    one_query: bool = False,
) -> Choice:
    """`latent` is the width of values that lie within the keys."""
    layout = "dense" if "q_offsets" not in call else "cache" if "seq_len" in call else "packed"
    layout = "decode" if one_query else layout
    _need(call, layout == "packed", "with q_offsets and no seq_len", "kv_offsets")
    if layout in ("dense", "packed"):
        _need(call, False, "with q_offsets and seq_len", "block_table")
    options, shape, heads = _dense(call) if layout == "dense" else _packed(call, layout)
    value_dim = latent or call["v"].shape[-1]
    call.result("out", "y", (*shape[:-1], value_dim), axes=3 if layout == "dense" else 2)
    if lse:
        call.results["lse"] = shape[:-1]
    options |= _masks(call, scale, window, soft_cap, lse, chunk)
    options["int64"] = tuple(call.buffers[name] for name in _int64(call))
    if "mask" in call:
        call.dtype("mask", (u8,))
    batch = shape[0] if one_query else math.prod(call["q_offsets"].shape) - 1 if "q_offsets" in call else 0
    is_planned = 0 < batch <= MAX_PLANNED_BATCH and 0 not in (*shape, *call["k"].shape)
    return "BatchAttention" if is_planned else "FlashAttention", options | {
        "head_dim": shape[-1],
        "value_dim": value_dim * (value_dim != shape[-1]),
        "latent": bool(latent),
        "n_heads": heads,
        "dtype": call.dtype("q"),
        "tensor_cores": _has_tensor_cores(call, call["k"].dtype, shape[-1], value_dim),
        "batch_size": MAX_PLANNED_BATCH if is_planned else LARGEST_COUNT,
        "seq_len": LARGEST_COUNT,
        "layout": layout,
        "causal": causal,
        "mask": "mask" in call,
    }


def _dense(call: Call) -> tuple[Options, tuple[int, ...], int]:
    """The options of this layout, the shape of `q`, and its heads."""
    q, k = call.rows("q", axes=3), call.rows("k", axes=3)
    if "v" in call:
        call.rows("v", shape=(*k.shape[:-1], *call["v"].shape[-1:]), axes=3)
    if q.leading != k.leading:
        raise UsageError(f"q has shape {q.shape} and k {k.shape}, whose leading axes differ.")
    for name, buffer in (("seq_len", "lengths"), ("key_start", "key_start")):
        if name in call:
            call.rows(name, buffer, q.leading, axes=0)
    if "mask" in call:
        call.rows("mask", shape=(*q.leading, q.trailing[1], *call["mask"].shape[-1:]), axes=2)
    return {"n_kv_heads": k.trailing[0], "lengths": "seq_len" in call}, q.shape, q.trailing[0]


def _packed(call: Call, layout: str) -> tuple[Options, tuple[int, ...], int]:
    shape = _shape(call, "q", "tokens", "heads", "head_dim")
    if layout == "packed":
        return {"n_kv_heads": _shape(call, "k", "tokens", "kv_heads", "head_dim")[1]}, shape, shape[1]
    for name in "kv":
        if name in call:
            call.whole(name, f"{name}_cache")
    return _caches(call, "k"), shape, shape[1]


def _choose_decode(
    call: Call,
    scale: float | None,
    window: int,
    soft_cap: float,
    lse: bool,
    chunk: int,
    splits: int,
    rope: str,
    rotary: RopeValues,
    eps: float,
) -> Choice:
    _, heads, head_dim = shape = _shape(call, "q", "batch", "heads", "head_dim")
    _need(call, "k" in call, "with k", "v")
    call.result("out", "y", shape, axes=2)
    return "DecodeAttention", {
        **_caches(call, "k_cache"),
        **_new_tokens(call, rope, rotary, eps, shape[:1]),
        "positions": "positions" in call,
        "head_dim": head_dim,
        "n_heads": heads,
        "dtype": call.dtype("q"),
        "batch_size": LARGEST_COUNT,
        "max_seq_len": LARGEST_COUNT,
        "splits": splits,
        "append": "k" in call,
        **_masks(call, scale, window, soft_cap, lse, chunk),
    }


def _choose_write(call: Call, rope: str, rotary: RopeValues, eps: float) -> Choice:
    k = rows_of(call, "k", axes=2)
    _need(call, "v" in call, "with v", "v_cache")
    value_dim = call.whole("v", shape=(*k.shape[:-1], *call["v"].shape[-1:])).shape[-1] if "v" in call else 0
    options = _caches(call, "k_cache") | _new_tokens(call, rope, rotary, eps, k.leading)
    options |= {"latent": "v" not in call, "value_dim": value_dim * (value_dim != k.columns)}
    rotates = str(rope).lower() != "none"
    if "seq_len" in call:  # This is for `decode_attention`, whose tokens may rotate by their lengths.
        options |= {"appends": "paged" if options.pop("page_size", 0) else "contiguous"}
        options["own_positions"] = "positions" in call
    else:
        call.whole("slots", shape=k.leading)
    if not rotates or "seq_len" not in call:
        _need(call, rotates, 'with rope="plain" or "neox"', "positions")
    if "q" in call:
        q = rows_of(call, "q", axes=2)
        output(call, "out", "q_out", q.shape)
        options |= {
            "queries": True,
            "n_heads": q.trailing[0],
            "q_out_dtype": call.dtype("out" if "out" in call else "q"),
        }
    else:
        _need(call, False, "with q", "out")
    unstrided, arrays = ("slots", "positions", "out"), ["k", "v", "slots", "positions", "q", "out"]
    if "q" in call and q.leading != k.leading:  # such as [tokens] beside [1, tokens]
        call.rows("q", axes=2)
        call.result("out", "q_out", q.shape, axes=2)
        arrays = arrays[:-2]
    stacked = ["positions"] if options["sections"] else []
    if "seq_len" not in call:
        options["row_axes"] = pass_rows(call, k, arrays, unstrided, stacked=stacked)
    sizes = {"head_dim": k.columns, "dtype": call.dtype("k"), "tokens": LARGEST_COUNT}
    return "CacheWrite", options | sizes | {"int64": _int64(call)}
