"""The router of a mixture of experts."""

from collections.abc import Hashable
from typing import Any

from ptxgen.errors import UsageError
from ptxgen.registry.moe.linear_router import MAX_COLUMNS, VECTOR
from ptxgen.registry.ops.call import Call, FlatRows, size_class, split_axes
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.norms import rms_norm
from ptxgen.registry.ops.weights import linear
from ptxgen.registry.quantize.weight import Weight
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.plan import inspect
from ptxgen.utils.dynamo import graph_break

_FUSED_TOKENS = (1, 4)
_SETTINGS = ("top_k", "normalize", "scoring", "groups", "top_groups", "scale")


def route(
    logits: Any,
    top_k: int,
    normalize: bool = True,
    scoring: str = "softmax",
    bias: Any = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    *,
    device: DeviceLike = "auto",
) -> Any:
    """Each token's `top_k` best experts, best first: int32 `ids` and f32 `weights`, both `[..., top_k]`.

    The scores are the logits' "softmax" or "sigmoid". `bias` is added to them for the choice alone. With
    `groups`, a group scores the sum of its best two, and only the `top_groups` best may be chosen from.
    The weights are the chosen scores, divided by their sum under `normalize`, times `scale`.
    """
    settings = top_k, normalize, scoring, groups, top_groups, scale
    return run(_route, settings, device, logits=logits, bias=bias)


@graph_break
def linear_route(
    x: Any,
    w: Any,
    top_k: int,
    normalize: bool = True,
    scoring: str = "softmax",
    bias: Any = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    *,
    w_bias: Any = None,
    gamma: Any = None,
    eps: float = 1e-5,
    device: DeviceLike = "auto",
) -> Any:
    """`route` on the f32 logits x · wᵀ + w_bias. Up to four tokens and plain weights take one launch.

    With `gamma`, x first goes through `rms_norm`, and `(ids, weights, normed)` comes back.
    """
    settings = top_k, normalize, scoring, groups, top_groups, scale
    rows = split_axes("x", inspect("x", x)[1], axes=1)
    fits = rows.count <= _FUSED_TOKENS[-1] and rows.columns <= MAX_COLUMNS and rows.columns % VECTOR == 0
    if fits and type(w) is not Weight:
        return run(_linear_route, (eps, *settings), device, x=x, w=w, w_bias=w_bias, gamma=gamma, bias=bias)
    normed = x if gamma is None else rms_norm(x, gamma, eps, device=device)
    logits = linear(normed, w, w_bias, out_dtype="f32", device=device)
    chosen = run(_route, settings, device, logits=logits, bias=bias)
    return chosen if gamma is None else (*chosen, normed)


def _choice(call: Call, rows: FlatRows, experts: int, settings: tuple[Any, ...]) -> dict[str, Hashable]:
    chosen = dict(zip(_SETTINGS, settings, strict=True))
    call.results = dict.fromkeys(("ids", "weights"), (*rows.leading, chosen["top_k"]))
    if "bias" in call:
        call.whole("bias", shape=(experts,))
        chosen |= {"bias": True, "bias_dtype": call.dtype("bias")}
    return chosen | {"experts": experts, "dtype": rows.dtype, "strided": not rows.dense}


def _route(call: Call, *settings: Any) -> Choice:
    call.dtype("logits")
    logits = call.rows("logits")
    return "TopKRouting", _choice(call, logits, logits.columns, settings)


def _linear_route(call: Call, eps: float, *settings: Any) -> Choice:
    call.dtype("x")
    x, w_dtype, shape = call.rows("x"), call.dtype("w"), call["w"].shape
    if shape[1:] != x.trailing:
        raise UsageError(f"w must be [experts, {x.columns}] for x {x.shape}, but has shape {shape}.")
    chosen = _choice(call, x, shape[0], settings)
    if "w_bias" in call:
        call.whole("w_bias", shape=shape[:1])
        chosen |= {"w_bias": True, "w_bias_dtype": call.dtype("w_bias")}
    if "gamma" in call:
        call.whole("gamma", shape=x.trailing)
        call.results["normed"] = x.shape
        chosen |= {"norm": True, "gamma_dtype": call.dtype("gamma"), "epsilon": eps}
    sizes = {"m": size_class(x.count, _FUSED_TOKENS), "k": x.columns}
    return "LinearRouting", chosen | sizes | {"w_dtype": w_dtype}
