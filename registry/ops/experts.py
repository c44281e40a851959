"""A mixture of experts: which launches make a layer."""

import math
from typing import Any

from ptxgen.dtypes import DType, f16, f32, s32, s64
from ptxgen.epilogue.epilogue import EpilogueLike
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS
from ptxgen.formats.base import parse_format
from ptxgen.registry.ops import layers
from ptxgen.registry.ops.call import Call, layout_of
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.expert_products import MoeLayer, down_product, hidden_layer, max_unsorted_tokens
from ptxgen.registry.ops.layers import are_apart
from ptxgen.registry.quantize.weight import Stored, Weight, stored_in
from ptxgen.runtime.devices import DeviceLike
from ptxgen.utils.dynamo import graph_break

_FEW_PAIRS = 2048


@graph_break
def moe(
    x: Any,
    ids: Any,
    weights: Any,
    w_gate: Any,
    w_up: Any,
    w_down: Any,
    activation: EpilogueLike = "swiglu",
    gate_bias: Any = None,
    up_bias: Any = None,
    down_bias: Any = None,
    residual: Any = None,
    *,
    format: str | None = None,
    down_format: str | None = None,
    arithmetic: str = "fastest",
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """`residual` plus the sum over each token's experts e of weight · down[e](activation(gate[e], up[e])).

    `ids` and `weights` are as `route` gives them, or with int64 ids. An id out of range adds nothing. Each
    matrix is a `Weight` with an axis of experts, or stored rows in `format`, which `down_format` overrides.
    Gate and up may be the halves, or the alternate rows, of one array. With no `w_up`, the activation is one
    of `acc` alone, such as "squared_relu". A bias is `[experts, rows]`. `out` may be `residual`.
    With GGUF blocks, a few tokens may be rounded to int16 unless `arithmetic` is "f16".
    """
    if w_up is None and up_bias is not None:
        raise UsageError("up_bias needs w_up.")
    gate, down = (
        _stored("w_gate", w_gate, format, gate_bias),
        _stored("w_down", w_down, down_format or format, down_bias),
    )
    up = None if w_up is None else _stored("w_up", w_up, format, up_bias)
    dtype, tokens, experts = _check_shapes(x, ids, weights, {"w_gate": gate, "w_up": up, "w_down": down})
    # The hidden layer, or one expert's result, can overflow f16 where the weighted sum fits.
    layer = MoeLayer(gate, up, down, activation, dtype, f32 if dtype == f16 else dtype, arithmetic, device)
    if tokens <= max_unsorted_tokens(layer):
        hidden = hidden_layer(layer, x, ids=ids)
        return down_product(layer, hidden, ids=ids, weights=weights, residual=residual, out=out)
    offsets, indices, places = run(_sort, (experts,), device, ids=ids)
    results = down_product(layer, hidden_layer(layer, x, offsets=offsets, indices=indices), offsets=offsets)
    return run(
        _combine, (dtype,), device, x=results, weights=weights, places=places, residual=residual, out=out
    )


def _stored(name: str, w: Any, format: str | None, bias: Any) -> Stored:
    """The caller's bias overrules a checkpoint's."""
    if type(w) is Weight:
        return stored_in(w) if bias is None else stored_in(w)._replace(bias=bias)
    if format is None and (format := (dtype := layers.type_of(w, name)).name) not in FORMATS:
        raise UsageError(f'{name} holds {dtype.numpy.name}, so say how it is quantised, as in format="q4_k".')
    return Stored(parse_format(format).name, w, bias=bias)


def _check_shapes(x: Any, ids: Any, weights: Any, given: dict[str, Stored | None]) -> tuple[DType, int, int]:
    """What no single launch of `moe` can see. It gives the type of x, and counts tokens and experts."""
    layout = layout_of("x", x)[0]
    rows, chosen, shares = (
        layout.shape,
        layout_of("ids", ids)[0].shape,
        layout_of("weights", weights)[0].shape,
    )
    if not rows or not chosen or chosen[:-1] != rows[:-1] or shares != chosen:
        raise UsageError(f"ids {chosen} and weights {shares} must both be [..., top_k] for x {rows}.")
    matrices = {name: w for name, w in given.items() if w is not None}
    shapes = {name: layout_of(name, w.w)[0].shape for name, w in matrices.items()}
    gate = shapes["w_gate"]
    if {(len(s), s[:1]) for s in shapes.values()} != {(3, gate[:1])} or shapes.get("w_up", gate)[1] != gate[
        1
    ]:
        found = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise UsageError(f"{found} must be [experts, rows, bytes], with gate and up alike.")
    for name, w in matrices.items():
        bias, wanted = f"{name.removeprefix('w_')}_bias", shapes[name][:2]
        if w.bias is not None and (shape := layout_of(bias, w.bias)[0].shape) != wanted:
            raise UsageError(f"{bias} must have shape {wanted}, but has {shape}.")
    return layout.dtype, math.prod(rows[:-1]), gate[0]


def _sort(call: Call, experts: int) -> Choice:
    index_dtype, ids = call.dtype("ids", (s32, s64)), call.rows("ids")
    call.results["places"] = ids.shape
    sizes = {
        "experts": experts,
        "top_k": ids.columns,
        "warps": 8 if math.prod(ids.shape) <= _FEW_PAIRS else 32,
    }
    return "ExpertSort", sizes | {"index_dtype": index_dtype, "strided": not ids.dense}


def _combine(call: Call, dtype: DType) -> Choice:
    call.dtype("weights", (f32,))
    x, weights = call.rows("x"), call.rows("weights")
    call.rows("places")
    call.result("out", "y", shape := (*weights.leading, x.columns))
    if "residual" in call:
        call.rows("residual", shape=shape)
    return "ExpertCombine", {
        "n": x.columns,
        "top_k": weights.columns,
        "dtype": dtype,
        "x_dtype": None if x.dtype == dtype else x.dtype,
        "strided": are_apart(call, "weights", "residual", "out"),
        "residual": call.dtype("residual") if "residual" in call else None,
    }
