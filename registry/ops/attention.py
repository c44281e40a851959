"""Attention over sequences and over caches, and the write to those caches."""

from collections.abc import Hashable, Sequence
from typing import Any

from ptxgen.dtypes import DType, bf16, f32, s32, s64
from ptxgen.errors import UsageError
from ptxgen.options import LARGEST_COUNT
from ptxgen.registry.attention.parameters import CACHE_TYPES, INDICES
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.pointwise import RopeValues, rope_options, rope_parameters
from ptxgen.registry.ops.row_axes import output, pass_rows, rows_of
from ptxgen.runtime.devices import DeviceLike

Options = dict[str, Hashable]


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
    k_scale: float | None = None,
    v_scale: float | None = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """softmax(q k^T * scale) v on `[..., heads, seq, head_dim]`. `k` and `v` may have fewer heads.

    With `q_offsets`, `q` is a packed `[tokens, heads, head_dim]`. So are `k` and `v` with `kv_offsets`; with
    `seq_len` they are the caches of `decode_attention`. A causal mask lines the last query up with the last
    key. With `lse` the result is `(y, lse)`.
    """
    indices = {
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
        "seq_len": seq_len,
        "block_table": block_table,
    }
    options, scales = (causal, scale, window, soft_cap, lse), _scales(k, k_scale, v_scale)
    return run(_choose_prefill, options, device, scales, q=q, k=k, v=v, out=out, **indices)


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
    k_scale: float | None = None,
    v_scale: float | None = None,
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
    options = (scale, window, soft_cap, lse, splits, rope, rotary, eps)
    scales = _scales(k_cache, k_scale, v_scale)
    caches = {"k_cache": k_cache, "v_cache": v_cache, "seq_len": seq_len, "block_table": block_table}
    token = {
        "k": k,
        "v": v,
        "positions": positions,
        "factors": factors,
        "q_gamma": q_gamma,
        "k_gamma": k_gamma,
    }
    result = run(_choose_decode, options, device, scales, q=q, out=out, **caches, **token)
    return result if k is None else (result.y, result.lse) if lse else result.y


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
    k_scale: float | None = None,
    v_scale: float | None = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """Store `k` and `v` `[..., kv_heads, head_dim]` in caches of `[pages, kv_heads, page_size, head_dim]`.

    A token's slot is page * page_size + row; one out of range, such as -1, writes nothing. Keys first get an
    RMSNorm if there is a `k_gamma`, and RoPE at `positions` if `rope` is "plain" or "neox". A `q` gets the
    same and is returned. RoPE's other options are those of `rope`.
    """
    arrays = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots, "positions": positions}
    weights = {"factors": factors, "q_gamma": q_gamma, "k_gamma": k_gamma}
    scales = _scales(k_cache, k_scale, v_scale)
    rotary = rope_options(theta, rotary_size, magnitude, sections, interleave_sections)
    result = run(_choose_write, (rope, rotary, eps), device, scales, **arrays, q=q, out=out, **weights)
    return None if q is None else result.q_out


def _scales(cache: Any, k_scale: float | None, v_scale: float | None) -> dict[str, float] | None:
    if k_scale is None and v_scale is None:
        return None
    if "8" not in str(getattr(cache, "dtype", "8")):
        raise UsageError(f"k_scale and v_scale are for FP8 caches, not {cache.dtype}. Leave them out.")
    return {"k_scale": 1.0 if k_scale is None else k_scale, "v_scale": 1.0 if v_scale is None else v_scale}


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


def _has_tensor_cores(call: Call, keys: DType, head_dim: int) -> bool:
    """f32 keys keep f32 arithmetic."""
    return keys != f32 and head_dim % 8 == 0 and (keys != bf16 or call.target.sm >= 80)


def _choose_prefill(
    call: Call, causal: bool, scale: float | None, window: int, soft_cap: float, lse: bool
) -> Choice:
    layout = "dense" if "q_offsets" not in call else "cache" if "seq_len" in call else "packed"
    _need(call, layout == "packed", "with q_offsets and no seq_len", "kv_offsets")
    if layout != "cache":
        _need(call, False, "with q_offsets and seq_len", "seq_len", "block_table")
    options: Options
    if layout == "dense":
        q, k = call.rows("q", axes=3), call.rows("k", axes=3)
        call.rows("v", shape=k.shape, axes=3)
        if q.leading != k.leading:
            raise UsageError(f"q has shape {q.shape} and k {k.shape}, whose leading axes differ.")
        shape, heads, options = q.shape, q.trailing[0], {"n_kv_heads": k.trailing[0]}
    else:
        shape = _shape(call, "q", "tokens", "heads", "head_dim")
        heads = shape[1]
        if layout == "cache":
            call.whole("k", "k_cache")
            call.whole("v", "v_cache")
            options = _caches(call, "k")
        else:
            options = {"n_kv_heads": _shape(call, "k", "tokens", "kv_heads", "head_dim")[1]}
    call.result("out", "y", shape, axes=3 if layout == "dense" else 2)
    if lse:
        call.results["lse"] = shape[:-1]
    return "FlashAttention", options | {
        "head_dim": shape[-1],
        "n_heads": heads,
        "dtype": call.dtype("q"),
        "tensor_cores": _has_tensor_cores(call, call["k"].dtype, shape[-1]),
        "batch_size": LARGEST_COUNT,
        "seq_len": LARGEST_COUNT,
        "layout": layout,
        "int64": _int64(call),
        "causal": causal,
        "scale": scale,
        "window": window,
        "soft_cap": soft_cap,
        "lse": lse,
    }


def _choose_decode(
    call: Call,
    scale: float | None,
    window: int,
    soft_cap: float,
    lse: bool,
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
        "int64": _int64(call),
        "splits": splits,
        "append": "k" in call,
        "scale": scale,
        "window": window,
        "soft_cap": soft_cap,
        "lse": lse,
    }


def _choose_write(call: Call, rope: str, rotary: RopeValues, eps: float) -> Choice:
    k = rows_of(call, "k", axes=2)
    call.whole("v", shape=k.shape)
    _need(call, str(rope).lower() != "none", 'with rope="plain" or "neox"', "positions")
    call.whole("slots", shape=k.leading)
    options = _caches(call, "k_cache") | _new_tokens(call, rope, rotary, eps, k.leading)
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
    options["row_axes"] = pass_rows(call, k, arrays, unstrided, stacked=stacked)
    sizes = {"head_dim": k.columns, "dtype": call.dtype("k"), "tokens": LARGEST_COUNT}
    return "CacheWrite", options | sizes | {"int64": _int64(call)}
