"""The two products of a mixture of experts: handing their arrays to `ExpertMatmul`."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from ptxgen.dtypes import DType, bf16, f16, f32, s32, s64
from ptxgen.epilogue import Epilogue, PerColumn, Tensor, Term, even, odd
from ptxgen.epilogue.epilogue import EpilogueLike
from ptxgen.epilogue.gated import applied_to, is_activation, parse_gated
from ptxgen.epilogue.terms import ACCUMULATOR, Input, apply
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS
from ptxgen.registry.matmul.converted import MAX_GROUP
from ptxgen.registry.moe.product import takes_tensor_cores
from ptxgen.registry.ops import layers
from ptxgen.registry.ops.activations import quantization
from ptxgen.registry.ops.call import Call, layout_of, size_class
from ptxgen.registry.ops.configs import ROW_LIMITS, best_config
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.epilogues import Accumulator, hand_over, tensors_of, traced
from ptxgen.registry.ops.weights import stored_weights, suits_scale_first
from ptxgen.registry.quantize.weight import ROW_AXES, Stored, layer_in
from ptxgen.runtime.devices import DeviceLike

_UNSORTED_TOKENS = 8
_TOKEN_CLASSES = (1, 2, 4, _UNSORTED_TOKENS)
_PAIR_CLASSES = tuple(2**power for power in range(5, 17))


class MoeLayer(NamedTuple):
    gate: Stored
    up: Stored | None
    down: Stored
    activation: EpilogueLike
    dtype: DType
    """Of x and y."""
    wide: DType
    """Of what lies between them."""
    arithmetic: str
    device: DeviceLike


def max_unsorted_tokens(layer: MoeLayer) -> int:
    """Under act-order, each expert wants the columns of x in an order of its own, so the rows are sorted."""
    matrices = [w for w in (layer.gate, layer.up, layer.down) if w is not None]
    has_long_groups = any((scheme := layer_in(w.scheme)) and scheme.x_group > MAX_GROUP for w in matrices)
    return -1 if has_long_groups or any(w.order is not None for w in matrices) else _UNSORTED_TOKENS


def hidden_layer(layer: MoeLayer, x: Any, **routing: Any) -> Any:
    """The activation's results: `[experts, tokens, n]` with `ids`, or a row for each of the `indices`."""
    gate, up, _, activation, _, wide, arithmetic, device = layer
    activation, inputs = traced(activation), _with_x(x, gate, device, "w_gate", routing)
    if up is None:
        options = (
            "w_gate",
            gate.scheme,
            _ungated(activation, gate.bias is not None),
            "apart",
            wide,
            arithmetic,
        )
        return run(_product, options, device, **inputs, bias=gate.bias)
    is_fused = _alike(gate.scheme, up.scheme) and gate.order is up.order
    if is_fused and gate.bias is not None and _alternate("bias", gate.bias, up.bias):
        biases = {"bias": gate.bias}
    else:
        biases = {f"{name}_bias": w.bias for name, w in (("gate", gate), ("up", up)) if w.bias is not None}
    epilogue, arrangement = _gated(activation, tuple(biases), is_fused), "apart"
    if not is_fused:
        options = "w_up", up.scheme, Epilogue(), "apart", f32, arithmetic
        inputs["up_product"] = run(_product, options, device, **_with_x(x, up, device, "w_up", routing))
    elif all(
        _alternate(name, own, up.buffers[name]) for name, own in gate.buffers.items() if own is not None
    ):
        arrangement = "alternate"
    else:
        for name, own in up.buffers.items():
            inputs |= {f"{name}_gate": inputs.pop(name), f"{name}_up": own}
    options = "w_gate", gate.scheme, epilogue, arrangement, wide, arithmetic
    return run(_product, options, device, **inputs, **biases)


def down_product(layer: MoeLayer, hidden: Any, **arrays: Any) -> Any:
    """The weighted sum with `ids`, or a row for each of the hidden layer's with `offsets`."""
    down, device = layer.down, layer.device
    if "offsets" in arrays and layer.dtype == f16 and not layer_in(down.scheme) and _takes_f16(down, hidden):
        codes, scales = run(quantization, ("f16", 0), device, x=hidden)
        inputs = {"x": codes, "x_row_scale": scales, **arrays, **down.buffers}
    else:
        inputs = _with_x(hidden, down, device, "w_down", arrays)
    if "ids" in arrays:
        epilogue = traced("acc" if arrays["residual"] is None else "residual")
        options = "w_down", down.scheme, epilogue, "apart", layer.dtype, layer.arithmetic
        return run(_product, options, device, **inputs, matrix_bias=down.bias)
    epilogue = traced("acc" if down.bias is None else "bias")
    options = "w_down", down.scheme, epilogue, "apart", layer.wide, layer.arithmetic
    return run(_product, options, device, **inputs, bias=down.bias)


def _takes_f16(w: Stored, x: Any) -> bool:
    return takes_tensor_cores(FORMATS[w.scheme], f16, layout_of("x", x)[0].shape[-1])


def _with_x(x: Any, w: Stored, device: DeviceLike, name: str, others: dict[str, Any]) -> dict[str, Any]:
    """Unsorted rows are narrowed or quantised by the product itself."""
    if "ids" in others:
        return {"x": x, **others, **w.buffers}
    return others | layers.activations(x, w, device, name, others.get("offsets"), others.get("indices"))


@lru_cache(maxsize=1024)
def _alike(gate: str, up: str) -> bool:
    """Which rows share their scales makes no difference to a product that decodes them in registers."""
    first, second = layer_in(gate), layer_in(up)
    return replace(first, block=second.block) == second if first and second else gate == up


def _alternate(name: str, gate: Any, up: Any) -> bool:
    """Whether two arrays on a device are the even and the odd rows of one. A matrix's one scale is shared."""
    if up is None:
        return False
    (layout, first), (other, second) = layout_of(name, gate), layout_of(name, up)
    if name not in ROW_AXES:
        return first == second
    return (
        layout.device is not None
        and layout == other
        and layout.strides[1 + ROW_AXES[name]] == 2 * (second - first)
    )


@lru_cache(maxsize=256)
def _ungated(activation: Epilogue, has_bias: bool) -> Epilogue:
    if not is_activation(activation, span=1):
        raise UsageError(
            f'without w_up, an activation gives one value from acc alone, as "squared_relu" does. '
            f"`{activation!s:.80}` does not. For gate and up in one array, pass its two slices."
        )
    return activation.after("bias") if has_bias else activation


@lru_cache(maxsize=256)
def _gated(activation: Epilogue, biases: tuple[str, ...], is_fused: bool) -> Epilogue:
    """Unless it `is_fused`, the accumulator is the gate's, and the up's comes from an earlier launch."""

    def plus(term: Term, bias: str) -> Term:
        return term + apply("input", detail=Input(bias, PerColumn)) if bias in biases else term

    acc, earlier = plus(ACCUMULATOR, "bias"), apply("input", detail=Input("up_product", Tensor))
    gate, up = (even(acc), odd(acc)) if is_fused else (acc, earlier)
    return applied_to(parse_gated(activation), plus(gate, "gate_bias"), plus(up, "up_bias"))


def _product(
    call: Call, shown: str, scheme: str, epilogue: Epilogue, arrangement: str, result: DType, arithmetic: str
) -> Choice:
    """`shown` is the caller's name for the weights."""
    name = "w_gate" if "w_gate" in call else "w"
    for fused in [*("w", "scales", "zeros") * (arrangement == "alternate"), *["bias"] * (epilogue.span > 1)]:
        if fused in call:
            _see_both(call, fused)
    experts, rows = call.views[name].shape[:2]
    problem = _x_and_weights(call, shown, scheme, name, result)
    routing = "summed" if "weights" in call else "chosen" if "ids" in call else "contiguous"
    routing = "indexed" if "indices" in call else routing
    columns = rows * (2 if name == "w_gate" else 1)
    if "ids" in call:
        index_dtype, ids = call.dtype("ids", (s32, s64)), call.rows("ids")
        problem |= {"top_k": ids.columns, "index_dtype": index_dtype}
        count, typical = ids.count, size_class(ids.count, _TOKEN_CLASSES)
        acc = (
            Accumulator((count,), columns, batch=(experts,))
            if routing == "chosen"
            else Accumulator(ids.leading, columns)
        )
    else:
        count = call["indices" if "indices" in call else "x"].shape[0]
        typical, acc = size_class(count, _PAIR_CLASSES), Accumulator((count,), columns, groups=experts)
    if routing == "summed":
        call.dtype("weights", (f32,))
        call.rows("weights")
        problem |= {
            "matrix_bias": call.dtype("matrix_bias") if "matrix_bias" in call else None,
        }
    else:
        for each in ("x", "x_scales", "x_row_scale"):
            if each in call:
                call.rows(each, call.buffers[each])
    epilogue = hand_over(call, epilogue, acc, result)
    if result != problem["dtype"]:  # the kernel gives the type of x to every array that states none
        epilogue = epilogue.typed(**dict.fromkeys((*epilogue.inputs, *epilogue.outputs), result))
    if (layer := layer_in(scheme)) and not layer.scales_x:
        each_expert = typical if "ids" in call else typical // experts
        layer = replace(layer, activations="bf16" if call["x"].dtype == bf16 else "f16")
        problem["scale_first"] = suits_scale_first(layer, each_expert, epilogue, problem["dtype"])
    problem |= {
        "n": columns // epilogue.span,
        "experts": experts,
        "routing": routing,
        "arithmetic": arithmetic,
        "settled": shown == "w_down",
        "gate_up": "halves" if name == "w_gate" and layers.are_apart(call, name) else arrangement,
        "epilogue": epilogue,
        "strided": layers.are_apart(call, "x", "ids", "weights", *tensors_of(call, epilogue)),
    }
    config = best_config(
        "ExpertMatmul", (*problem.items(), ("m", typical)), call.target, getattr(call.device, "name", "")
    )
    # Unsorted rows fit in a tile, unless each token has a pass of its own.
    limits = (1, config.tile_m, _UNSORTED_TOKENS) if "ids" in call else ROW_LIMITS
    return "ExpertMatmul", problem | {"config": config, "m": size_class(count, limits)}


def _see_both(call: Call, name: str) -> None:
    """The array that was given is the even rows. Let the kernel see the odd ones between them."""
    view, axis = call[name], 1 + ROW_AXES[name]
    shape, strides = list(view.shape), list(view.strides)
    shape[axis], strides[axis] = 2 * shape[axis], strides[axis] // 2
    call.widen(name, replace(view, shape=tuple(shape), strides=tuple(strides)))


def _x_and_weights(call: Call, shown: str, scheme: str, name: str, result: DType) -> dict[str, Any]:
    layer = layer_in(scheme)
    if layer and "x_scales" in call:
        return {"scheme": layer, "k": layer.k, "dtype": result}
    format, _, k = (layer, 0, layer.k) if layer else stored_weights(call, scheme, name, axes=3)
    dtype = call.dtype("x")
    if call["x"].shape[-1] != k:
        kind = "" if layer else f" {format}"
        raise UsageError(
            f"{shown} has rows of {k}{kind} weights, but its input has rows of {call['x'].shape[-1]}."
        )
    if is_scaled := "x_row_scale" in call:
        view = call.whole("x_row_scale", "x_scales")
        call.widen("x_row_scale", replace(view, shape=(*view.shape, 1), strides=(*view.strides, f32.bytes)))
    if "weights" in call and dtype != result:
        return {"scheme": format, "k": k, "dtype": result, "f32_x": True}
    return {"scheme": format, "k": k, "dtype": dtype, "scaled_x": is_scaled}
