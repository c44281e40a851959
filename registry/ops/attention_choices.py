"""Which kernel serves a call of attention or of the cache write, and with which options."""

import math
from collections.abc import Hashable
from dataclasses import replace

from ptxgen.dtypes import DType, bf16, f32, s32, s64, u8
from ptxgen.errors import UsageError
from ptxgen.options import LARGEST_COUNT
from ptxgen.registry.attention.parameters import CACHE_TYPES, INDICES, MAX_PLANNED_BATCH, WARP_HEAD_DIM
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.dispatch import Choice
from ptxgen.registry.ops.pointwise import RopeValues, rope_parameters
from ptxgen.registry.ops.row_axes import output, pass_rows, rows_of

Options = dict[str, Hashable]

_LONGEST_DRAFT = 8
_MIN_TILE_ROWS = 64
_LARGEST_STATIC_HEAD = 128
"""Up to this size, dense batches are as fast with a static schedule. Larger heads gain up to a tenth."""
_BALANCED_FLOPS = 5e10
"""A plan and a launch for the merge add 3 µs. From here on, drawing tiles from a counter saves more."""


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
    """Keys in f32 never do, so that their arithmetic stays f32."""
    sizes_suit = head_dim % 8 == 0 and value_dim % (8 if value_dim <= WARP_HEAD_DIM else 128) == 0
    return keys != f32 and sizes_suit and (keys != bf16 or call.target.sm >= 80)


def _masks(call: Call, scale: float | None, window: int, soft_cap: float, lse: bool, chunk: int) -> Options:
    sinks = call.dtype("sinks") if "sinks" in call else None
    scoring = {"scale": scale, "window": window, "soft_cap": soft_cap, "lse": lse, "chunk": chunk}
    return {**scoring, "sinks": sinks, "key_start": "key_start" in call, "int64": _int64(call)}


def choose_prefill(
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
    if layout == "dense":
        batch, plan_pays = math.prod(shape[:-3]), causal and _repays_plan(call, value_dim, window or chunk)
    else:
        batch, plan_pays = shape[0] if one_query else math.prod(call["q_offsets"].shape) - 1, True
    is_planned = plan_pays and 0 < batch <= MAX_PLANNED_BATCH and 0 not in (*shape, *call["k"].shape)
    if is_planned and layout != "dense":
        options |= _draft(shape[0], batch, heads // call["k"].shape[1])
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


def _repays_plan(call: Call, value_dim: int, reach: int) -> bool:
    """Whether a dense, causal call is faster with `BatchAttention`'s schedule.

    A query sees half of the keys on average, and no more than `reach` unless that is 0.
    """
    *rows, head_dim = call["q"].shape
    flops = 2 * math.prod(rows) * min(call["k"].shape[-2] / 2, reach or math.inf) * (head_dim + value_dim)
    suits_wgmma = call.target.name == "sm_90a" and call["q"].dtype == call["k"].dtype != f32
    return suits_wgmma and head_dim > _LARGEST_STATIC_HEAD and flops >= _BALANCED_FLOPS


def _draft(tokens: int, batch: int, group: int) -> Options:
    """Drafts of one length show in the shapes. It is only a hint, and few heads have no use for it."""
    each, left_over = divmod(tokens, batch)
    return {} if left_over or each > _LONGEST_DRAFT or each * group <= _MIN_TILE_ROWS else {"draft": each}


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


def choose_decode(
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


def choose_write(call: Call, rope: str, rotary: RopeValues, eps: float) -> Choice:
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
