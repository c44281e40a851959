"""Norms and softmax along the last axis."""

from collections.abc import Hashable
from typing import Any

from ptxgen.errors import UsageError
from ptxgen.registry.ops.call import Call, FlatRows
from ptxgen.registry.ops.codes import fused_codes_of
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.row_axes import last_axis, output, row_layout
from ptxgen.runtime.devices import DeviceLike


def rms_norm(
    x: Any,
    weight: Any = None,
    eps: float = 1e-5,
    *,
    gate: Any = None,
    residual: Any = None,
    quantize: Any = None,
    group: int = 0,
    out: Any = None,
    residual_out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """x * weight / sqrt(mean(x²) + eps).

    With `residual`, it is the norm of x + residual, and the pair (y, residual_out) comes back: the norm and
    the sum. `residual_out` may be `residual`. With `quantize`, one of e4m3, e5m2, int8 and int4, y is the
    pair (codes, scales), with a scale for each row or for each `group` of it. With `gate`, which goes with
    neither, the result is multiplied by silu(gate).
    """
    if gate is not None:
        if group or any(other is not None for other in (residual, residual_out, quantize)):
            raise UsageError("gate does not go with residual or quantize. Do those in a call of their own.")
        return run(_gated_rms_norm, (eps,), device, x=x, weight=weight, gate=gate, out=out)
    if quantize is not None or group:
        arrays = {"x": x, "weight": weight, "out": out, "residual": residual, "residual_out": residual_out}
        codes, scales, *total = run(_quantized_rms_norm, (eps, quantize, group), device, **arrays)
        return ((codes, scales), *total) if total else (codes, scales)
    if residual is None and residual_out is None:
        return run(_rms_norm, (eps,), device, x=x, weight=weight, out=out)
    return run(
        _fused_rms_norm,
        (eps,),
        device,
        x=x,
        weight=weight,
        out=out,
        residual=residual,
        residual_out=residual_out,
    )


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """(x - mean(x)) * weight / sqrt(variance(x) + eps) + bias, with the biased variance."""
    return run(_layer_norm, (eps,), device, x=x, weight=weight, bias=bias, out=out)


def softmax(x: Any, dim: int = -1, *, out: Any = None, device: DeviceLike = "auto") -> Any:
    """exp(x) / sum(exp(x)). `dim` must be the last axis."""
    return run(_softmax, ("Softmax", dim), device, x=x, out=out)


def log_softmax(x: Any, dim: int = -1, *, out: Any = None, device: DeviceLike = "auto") -> Any:
    """x - log(sum(exp(x))). `dim` must be the last axis."""
    return run(_softmax, ("LogSoftmax", dim), device, x=x, out=out)


def _norm(call: Call, eps: float) -> dict[str, Hashable]:
    x = last_axis(call, "x")
    output(call, "out", "y", x.shape)
    return {"hidden_size": x.columns} | _normalising(call, x, eps)


def _normalising(call: Call, x: FlatRows, eps: float) -> dict[str, Hashable]:
    parameters: dict[str, Hashable] = {"epsilon": eps, "affine": "weight" in call}
    if "weight" in call:
        call.whole("weight", "gamma", x.trailing)
        parameters["gamma_dtype"] = call.dtype("weight")
    return parameters | row_layout(call, x, *call.buffers)


def _pass_residual(call: Call) -> None:
    call.whole("residual", shape=call["x"].shape)
    output(call, "residual_out", "residual_out", call["x"].shape)


def _rms_norm(call: Call, eps: float) -> Choice:
    return "BatchedVectorizedRmsNorm", _norm(call, eps)


def _gated_rms_norm(call: Call, eps: float) -> Choice:
    call.whole("gate", shape=call["x"].shape)
    call.dtype("gate", [call.dtype("x")])
    return "GatedRmsNorm", _norm(call, eps)


def _fused_rms_norm(call: Call, eps: float) -> Choice:
    _pass_residual(call)
    return "BatchedFusedResidualRmsNorm", _norm(call, eps)


def _quantized_rms_norm(call: Call, eps: float, quantize: object, group: int) -> Choice:
    x = last_axis(call, "x")
    if adds := "residual" in call or "residual_out" in call:
        _pass_residual(call)
    codes = fused_codes_of(call, x, quantize, group)
    return "RmsNormQuantize", codes | {"residual": adds} | _normalising(call, x, eps)


def _layer_norm(call: Call, eps: float) -> Choice:
    if "bias" in call:
        if "weight" not in call:
            raise UsageError("a bias needs a weight beside it. Pass ones.")
        call.whole("bias", "beta", call["x"].shape[-1:])
        call.dtype("bias", [call.dtype("weight")])
    return "LayerNorm", _norm(call, eps) | {"bias": "bias" in call or "weight" not in call}


def _softmax(call: Call, kernel: str, dim: int) -> Choice:
    x = last_axis(call, "x", dim)
    output(call, "out", "y", x.shape)
    return kernel, {"dim": x.columns, **row_layout(call, x, "x", "out")}
