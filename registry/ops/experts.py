"""A mixture of experts."""

from typing import Any

from ptxgen.dtypes import DType, f16, f32, s32, s64
from ptxgen.epilogue import Epilogue
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS, QuantizedFormat
from ptxgen.formats.base import parse_format
from ptxgen.registry.ops import layers
from ptxgen.registry.ops.call import Call, size_class
from ptxgen.registry.ops.configs import MAX_ROWS
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.epilogues import Accumulator, hand_over
from ptxgen.registry.ops.layers import are_apart
from ptxgen.registry.ops.weights import stored_weights
from ptxgen.registry.quantize.weight import Stored, Weight, layer_in, stored_in
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.layout import Layout
from ptxgen.runtime.plan import inspect

_PAIR_CLASSES = (*(2**power for power in range(4, 17)), MAX_ROWS)
_MATRICES = ("w_gate", "w_up", "w_down")
_SHOWN = {"w": "w_down", "w_gate": "w_gate"}


def moe(
    x: Any,
    ids: Any,
    weights: Any,
    w_gate: Any,
    w_up: Any,
    w_down: Any,
    *,
    format: str | None = None,
    down_format: str | None = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """The sum over each token's experts e of weight · (silu(x · w_gate[e]ᵀ) * (x · w_up[e]ᵀ)) · w_down[e]ᵀ.

    `ids` and `weights` are as `route` gives them, or with int64 ids. An id out of range adds nothing. Each
    matrix is a `Weight` with an axis of experts, or stored rows in `format`, which `down_format` overrides.
    """
    gate, up = _stored("w_gate", w_gate, format), _stored("w_up", w_up, format)
    down = _stored("w_down", w_down, down_format or format)
    x_layout, experts = _check_shapes(x, ids, weights, gate, up, down)
    is_fused = gate.scheme == up.scheme and not layer_in(gate.scheme) and not layer_in(down.scheme)
    is_one_token = all(extent == 1 for extent in x_layout.shape[:-1])
    if is_fused and (is_one_token or _is_float(gate) or _is_float(down)):
        hidden = run(_gemv, (gate.scheme,), device, x=x, ids=ids, w_gate=gate.w, w_up=up.w)
        results, places = run(_gemv, (down.scheme,), device, x=hidden, ids=ids, w=down.w), None
    else:
        offsets, indices, places = run(_sort, (experts,), device, ids=ids)
        routing = {"offsets": offsets, "indices": indices}
        if is_fused:
            hidden = run(_gemm, (gate.scheme,), device, x=x, **routing, w_gate=gate.w, w_up=up.w)
            results = run(_gemm, (down.scheme,), device, x=hidden, offsets=offsets, w=down.w)
        else:
            results = _one_by_one(x, x_layout.dtype, routing, gate, up, down, device)
    return run(_combine, (x_layout.dtype,), device, x=results, weights=weights, places=places, out=out)


def _stored(name: str, w: Any, format: str | None) -> Stored:
    if type(w) is Weight:
        return stored_in(w)
    if format is None and (format := (dtype := layers.type_of(w, name)).name) not in FORMATS:
        raise UsageError(f'{name} holds {dtype.numpy.name}, so say how it is quantised, as in format="q4_k".')
    return Stored(parse_format(format).name, w)


def _is_float(w: Stored) -> bool:
    return not layer_in(w.scheme) and not isinstance(FORMATS[w.scheme], QuantizedFormat)


def _check_shapes(x: Any, ids: Any, weights: Any, *matrices: Stored) -> tuple[Layout, int]:
    """What no single launch of `moe` can see. It gives the layout of x, and the count of experts."""
    layout = inspect("x", x)[1]
    rows, chosen, shares = layout.shape, inspect("ids", ids)[1].shape, inspect("weights", weights)[1].shape
    if not rows or not chosen or chosen[:-1] != rows[:-1] or shares != chosen:
        raise UsageError(f"ids {chosen} and weights {shares} must both be [..., top_k] for x {rows}.")
    gate, up, down = (inspect(name, w.w)[1].shape for name, w in zip(_MATRICES, matrices, strict=True))
    if not len(gate) == len(up) == len(down) == 3 or up[:2] != gate[:2] or down[0] != gate[0]:
        raise UsageError(
            f"w_gate {gate}, w_up {up} and w_down {down} must be [experts, rows, bytes], the first two alike."
        )
    return layout, gate[0]


def _one_by_one(
    x: Any, dtype: DType, routing: dict[str, Any], gate: Stored, up: Stored, down: Stored, device: DeviceLike
) -> Any:
    """Each expert's results in sorted order, from a grouped GEMM for each of the three matrices."""
    if any(map(_is_float, (gate, up, down))):
        raise UsageError(
            "unquantised experts can be mixed only with GGUF blocks, and w_gate and w_up must then be alike."
        )

    def multiply(w: Stored, inputs: dict[str, Any], result: DType, **operands: Any) -> Any:
        return run(_grouped, (w.scheme, result), device, **inputs, bias=w.bias, **operands)

    # The hidden layer, or one expert's result, can overflow f16 where the weighted sum fits.
    wide = f32 if dtype == f16 else dtype
    inputs = layers.activations(x, up, device, "w_up", **routing)
    factor = multiply(up, inputs, f32)
    if gate.scheme == up.scheme and gate.order is up.order:
        inputs |= gate.buffers
    else:
        inputs = layers.activations(x, gate, device, "w_gate", **routing)
    hidden = multiply(gate, inputs, wide, factor=factor)
    return multiply(down, layers.activations(hidden, down, device, "w_down", routing["offsets"]), wide)


def _sort(call: Call, experts: int) -> Choice:
    index_dtype, ids = call.dtype("ids", (s32, s64)), call.rows("ids")
    call.results["places"] = ids.shape
    sizes = {"experts": experts, "top_k": ids.columns}
    return "ExpertSort", sizes | {"index_dtype": index_dtype, "strided": not ids.dense}


def _product(call: Call, named: str) -> dict[str, Any]:
    name, x = "w" if "w" in call else "w_gate", call.rows("x")
    format, n, k = stored_weights(call, named, name, axes=3)
    if k != x.columns:
        raise UsageError(
            f"{_SHOWN[name]} has rows of {k} {format} weights, but its input has rows of {x.columns}."
        )
    sizes = {"n": n, "k": k, "experts": call[name].shape[0]}
    dtype, epilogue = call.dtype("x"), Epilogue("acc" if name == "w" else "swiglu")
    # The hidden layer, or one expert's result, can overflow f16 where the weighted sum fits.
    epilogue = epilogue.typed(y=f32) if dtype == f16 else epilogue
    return sizes | {"format": format, "dtype": dtype, "epilogue": epilogue}


def _gemv(call: Call, named: str) -> Choice:
    problem = _product(call, named)
    index_dtype, ids = call.dtype("ids", (s32, s64)), call.rows("ids")
    return "ExpertGemv", problem | {
        "m": MAX_ROWS,
        "top_k": ids.columns,
        "index_dtype": index_dtype,
        "row_per_id": "w" in call,
        "strided_inputs": are_apart(call, "x", "ids"),
    }


def _gemm(call: Call, named: str) -> Choice:
    problem, indexed = _product(call, named), "indices" in call
    pairs = call["indices" if indexed else "x"].shape[0]
    return "ExpertGemm", problem | {
        "m": size_class(pairs, _PAIR_CLASSES),
        "routing": "indexed" if indexed else "contiguous",
    }


def _grouped(call: Call, scheme: str, result: DType) -> Choice:
    """With a `factor`, the up projection's results, this is the gate projection."""
    epilogue = Epilogue("factor: Tensor; silu(acc) * factor" if "factor" in call else "acc")
    epilogue = epilogue.after("bias") if "bias" in call else epilogue
    form = "indexed" if "indices" in call else "contiguous"
    if layer_in(scheme):
        problem = layers.mixed_gemm(call, scheme, epilogue, result)
        problem["m"] = size_class(problem["m"], _PAIR_CLASSES)
        return "MixedGemm", problem | {"computation": f"form={form}"}
    name, plain = _gemm(call, scheme)
    acc = Accumulator(call["indices" if "indices" in call else "x"].shape[:1], call["w"].shape[1])
    return name, {**plain, "epilogue": hand_over(call, epilogue, acc, call.dtype("x")).typed(y=result)}


def _combine(call: Call, dtype: DType) -> Choice:
    call.dtype("weights", (f32,))
    x, weights = call.rows("x"), call.rows("weights")
    if "places" in call:
        call.rows("places")
    call.result("out", "y", (*weights.leading, x.columns))
    return "ExpertCombine", {
        "n": x.columns,
        "top_k": weights.columns,
        "sorted": "places" in call,
        "dtype": dtype,
        "f32_x": x.dtype != dtype,
        "strided": are_apart(call, "weights", "out"),
    }
