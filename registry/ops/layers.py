"""Multiplying by a `Weight` whose scales are separate tensors: preparing x, and choosing the `MixedGemm`."""

from dataclasses import replace
from typing import Any

from ptxgen.dtypes import DType, f32
from ptxgen.epilogue import Epilogue
from ptxgen.errors import UnsupportedError, UsageError
from ptxgen.registry.ops.activations import gathering, quantization
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.epilogues import Accumulator, hand_over, tensors_of
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import SCALE_TYPES
from ptxgen.registry.quantize.weight import Stored, layer_in
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.plan import inspect

_FIRST_FP8_SM = 89

_types: dict[Any, DType] = {}
"""A cache keyed by each framework's own dtype, which is far quicker to get than an array's layout."""


def type_of(array: Any, name: str = "x") -> DType:
    """Find an array's element type, quickly enough for every call of an op."""
    own = getattr(array, "dtype", None)
    if (dtype := _types.get(own)) is None:
        dtype = inspect(name, array)[1].dtype
        if own is not None:
            _types[own] = dtype
    return dtype


def activations(
    x: Any, w: Stored, device: DeviceLike, name: str = "w", offsets: Any = None, indices: Any = None
) -> dict[str, Any]:
    """Sort and quantise x as `w` needs, and give all the arrays that their product reads.

    Tensor cores take no f32, so such rows go as f16, each with a power of two that keeps it in range.
    """
    if (layer := layer_in(w.scheme)) is None:
        return {"x": x, "indices": indices, **w.buffers}
    narrows = not layer.scales_x and type_of(x) is f32
    if w.order is not None:
        options = (name, w.places.shape[-1])
        x = run(_sorting, options, device, x=x, order=w.order, indices=indices, offsets=offsets)
        indices = None  # That launch has gathered the rows too.
    if not narrows and not layer.scales_x:
        return {"x": x, "indices": indices, **w.buffers}
    codes, scales = run(_quantizing, (name, w.scheme), device, x=x)
    return {"x": codes, "x_row_scale" if narrows else "x_scales": scales, "indices": indices, **w.buffers}


def quantized_activations(pair: tuple[Any, ...], w: Stored | None) -> dict[str, Any]:
    """Like `activations`, for an x that is `(codes, scales)` already."""
    if len(pair) != 2:
        raise UsageError(f"x must be an array or the pair (codes, scales), not a tuple of {len(pair)}.")
    if w is None or (layer := layer_in(w.scheme)) is None or not layer.scales_x:
        raise UsageError("(codes, scales) needs a Weight with 8- or 4-bit activations. Pass x as floats.")
    if w.order is not None:
        raise UsageError("under act-order, x is quantised after its columns are sorted. Pass x as floats.")
    return {"x": pair[0], "x_scales": pair[1], **w.buffers}


def _check_codes(call: Call, layer: Layer) -> None:
    codes, scales, groups = call["x"], call["x_scales"], layer.groups(layer.x_group)
    found = codes.dtype, codes.shape[-1:], scales.dtype, scales.shape
    if found != (layer.x.stored, (layer.x_bytes,), SCALE_TYPES[layer.x.scales], (*codes.shape[:-1], groups)):
        raise UsageError(
            f'w takes what `ops.quantize(x, "{layer.activations}", group={layer.x_group})` gives for rows of '
            f"{layer.k}, not {codes.dtype.numpy.name} codes {codes.shape} "
            f"and {scales.dtype.numpy.name} scales {scales.shape}."
        )


def _check_columns(call: Call, name: str, k: int) -> None:
    call.dtype("x")
    if call["x"].shape[-1:] != (k,):
        raise UsageError(f"{name} has rows of {k} weights, but its input has shape {call['x'].shape}.")


def refuse_experts(call: Call, name: str, axes: int) -> None:
    if len(call[name].shape) == axes + 1 and axes < 3:
        raise UsageError("w must be rows of weights, but has an axis of experts, which only `ops.moe` takes.")


def _sorting(call: Call, name: str, k: int) -> Choice:
    _check_columns(call, name, k)
    refuse_experts(call, "order", axes=1 + ("offsets" in call))
    return gathering(call)


def _quantizing(call: Call, name: str, scheme: str) -> Choice:
    layer = layer_in(scheme)
    assert layer
    _check_columns(call, name, layer.k)
    if layer.has_fp8_x and call.target.sm < _FIRST_FP8_SM:
        raise UnsupportedError(
            f'FP8 activations need sm_89 or later, not {call.target}. Make the Weight with activations="f16".'
        )
    return quantization(call, layer.activations, layer.x_group)


def mixed_gemm(call: Call, scheme: str, epilogue: Epilogue, result: DType) -> dict[str, Any]:
    """Pass the arrays that `activations` gave, and the epilogue's. In the parameters, `m` is exact."""
    layer = layer_in(scheme)
    assert layer
    if layer.scales_x:
        _check_codes(call, layer)
        call.rows("x_scales")
    else:
        _check_columns(call, "w", layer.k)
        layer = replace(layer, activations=call.dtype("x").name)
    if "x_row_scale" in call:
        epilogue = epilogue.after("x_row_scale: PerRow[f32]; acc * x_row_scale")
    x = call.rows("x")
    epilogue = hand_over(call, epilogue, Accumulator(x.leading, layer.n), result)
    problem = {"m": x.count, "layer": replace(layer, output=result.name)}
    strided = {"strided": True} if are_apart(call, "x", *tensors_of(call, epilogue)) else {}
    return problem | {"epilogue": epilogue} | strided


def are_apart(call: Call, *names: str) -> bool:
    """Whether any of these device arrays has gaps between its rows. Host arrays are copied densely."""
    return any(name in call and call[name].device and not call.views[name].dense for name in names)
