"""Ops on weight matrices in any format."""

import math
from functools import lru_cache
from typing import Any

from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import DType, bf16, f32, parse_dtype, s32, s64
from ptxgen.epilogue import Epilogue, Tensor
from ptxgen.epilogue.epilogue import EpilogueLike
from ptxgen.epilogue.graph import TermGraph
from ptxgen.epilogue.terms import Input, apply
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS, QuantizedFormat, WeightFormat
from ptxgen.formats.base import parse_format
from ptxgen.registry.catalog import find_variant
from ptxgen.registry.ops import layers
from ptxgen.registry.ops.activations import gathering
from ptxgen.registry.ops.call import Call, size_class
from ptxgen.registry.ops.configs import MAX_ROWS, with_few_kernels
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.epilogues import (
    Accumulator,
    Operands,
    hand_over,
    result_type,
    sort_operands,
    tensors_of,
    traced,
    typed_as,
)
from ptxgen.registry.ops.layers import are_apart, refuse_experts
from ptxgen.registry.ops.row_axes import output, pass_rows, rows_of
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.weight import Weight, layer_in, stored_in
from ptxgen.runtime.devices import DeviceLike

_SMALL_M = 16
"""The rows of x that the GEMV serves with one pass over the weights."""
_MAX_GEMV_COLUMNS = {4: 16384, 8: 7168, _SMALL_M: 2048}
"""By rows of x. Every CTA of the GEMV stages all of x, so past this k plain weights take Hopper's GEMM."""
_GEMV_ROWS = (1, 2, 4, 8, _SMALL_M, MAX_ROWS)
_DENSE_GEMV_ROWS = (1, 4, 8, _SMALL_M, MAX_ROWS)
_PROMOTING_ROWS = 64
"""Up to this many rows, scaling the accumulators after each group of 128 beats scaling each weight."""


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    format: str | None = None,
    residual: Any = None,
    epilogue: EpilogueLike = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    arithmetic: str = "fastest",
    out: Any = None,
    device: DeviceLike = "auto",
    **operands: Any,
) -> Any:
    """epilogue(x · wᵀ + bias) + residual, for x `[..., k]` and a `Weight`, or `n` stored rows, `w`.

    Quantised rows are uint8 as GGUF stores them, and need their `format`. `operands` are the epilogue's
    inputs and outputs by name; if it names `bias` or `residual`, it alone applies them. `out` may be
    `residual`. With GGUF blocks, one or two rows are rounded to int16 unless `arithmetic` is "f16" or "f32".
    If `w` has 8- or 4-bit activations, x may be `(codes, scales)`; the result is then bf16 by default.
    """
    is_pair = isinstance(x, tuple)
    if type(w) is not Weight and epilogue is None and not (operands or is_pair):  # short, for a decode step
        options = (format, None, out_dtype, batch_invariant, constant_weights, arithmetic)
        if bias is None and residual is None and out is None:
            return run(_choose_linear, options, device, x=x, w=w)
        return run(_choose_linear, options, device, x=x, w=w, bias=bias, residual=residual, out=out)
    if stored := stored_in(w, format) if type(w) is Weight else None:
        format, w, bias = stored.scheme, stored.w, stored.bias if bias is None else bias
    fused, scalars, arrays = None, None, {"bias": bias, "residual": residual}
    if epilogue is not None or operands:
        fused, scalars, arrays = _fuse(epilogue, arrays, operands)
    settings = (format, fused, out_dtype, batch_invariant, constant_weights, arithmetic)
    if is_pair:
        inputs, x_type = layers.quantized_activations(x, stored), "bf16"
    elif stored and layer_in(stored.scheme):
        inputs, x_type = layers.activations(x, stored, device), layers.type_of(x).name
    else:
        return run(_choose_linear, settings, device, scalars, x=x, w=w, **arrays, out=out)
    if operands and (taken := inputs.keys() & operands):
        raise UsageError(f"the kernel has an argument `{min(taken)}` of its own; choose another name.")
    return run(_choose_mixed, (*settings, x_type), device, scalars, **inputs, **arrays, out=out)


def _fuse(source: EpilogueLike, usual: dict[str, Any], operands: dict[str, Any]) -> Operands:
    given = {name: array for name, array in usual.items() if array is not None}
    return sort_operands(_around(traced(source), "bias" in given, "residual" in given), operands | given)


@lru_cache(maxsize=256)
def _around(epilogue: Epilogue, has_bias: bool, has_residual: bool) -> Epilogue:
    """Add the bias before the epilogue and the residual after it, unless it uses them itself."""
    if has_bias and "bias" not in epilogue.inputs:
        epilogue = epilogue.after("bias")
    if has_residual and "residual" not in epilogue.inputs:
        results, first = epilogue.graph.results, epilogue.outputs[0]
        residual = apply("input", detail=Input("residual", Tensor))
        epilogue = Epilogue(TermGraph(results | {first: results[first] + residual}))
    return epilogue


def _choose_mixed(
    call: Call,
    scheme: str,
    epilogue: Epilogue | None,
    out_dtype: Any,
    batch_invariant: bool,
    constant_weights: bool,
    arithmetic: str,
    x_type: str,
) -> Choice:
    """`x_type` names the type that x had before it was quantised."""
    if _read_arithmetic(arithmetic) == "f32":
        raise UsageError('arithmetic="f32" is for GGUF blocks and floats; this Weight needs tensor cores.')
    refuse_experts(call, "w", axes=2)
    epilogue = epilogue or _around(Epilogue(), "bias" in call, "residual" in call)
    result = result_type(call, epilogue, out_dtype, parse_dtype(x_type))
    problem = layers.mixed_gemm(call, scheme, epilogue, result)
    computation = "batch_invariant" if batch_invariant else "form=dense"
    rows, layer = problem["m"], problem["layer"]
    scale_first = not batch_invariant and suits_scale_first(layer, rows, epilogue, result)
    problem |= {"computation": computation, "constant_weights": constant_weights}
    problem |= _flags(scale_first=scale_first)
    return "MixedGemm", with_few_kernels(call, "MixedGemm", problem, rows)


def suits_scale_first(layer: Layer, rows: int, epilogue: Epilogue, result: DType) -> bool:
    """Whether scaling before the MMA is faster, cannot overflow, and rounds no more coarsely than y."""
    if layer.scales_x or not layer.group or (layer.group >= 128 and rows <= _PROMOTING_ROWS):
        return False
    if layer.weights == "e2m1" and layer.scales == "e4m3":
        return True
    is_exact = layer.scales == "e8m0" and layer.zeros == "none"
    types = {output.dtype or result for output in epilogue.graph.outputs.values() if not output.reduction}
    is_coarse = types == {bf16} and len(types) == len(epilogue.outputs)
    return layer.activations == "bf16" and (is_exact or is_coarse)


def _read_arithmetic(given: str) -> str:
    return str(find_variant("QuantizedGemv").options["arithmetic"].read(given))


def _choose_linear(
    call: Call,
    named: str | None,
    epilogue: Epilogue | None,
    out_dtype: Any,
    batch_invariant: bool,
    constant_weights: bool,
    arithmetic: str,
) -> Choice:
    dtype, x, arithmetic = call.dtype("x"), call.rows("x"), _read_arithmetic(arithmetic)
    format, n, k = stored_weights(call, named)
    if k != x.columns:
        raise UsageError(f"w has rows of {k} {format} weights, but x has rows of {x.columns}.")
    epilogue = epilogue or _around(Epilogue(), "bias" in call, "residual" in call)
    result = result_type(call, epilogue, out_dtype, dtype)
    epilogue = hand_over(call, epilogue, Accumulator(x.leading, n), result)
    # Under batch invariance, the count of rows must not choose between kernels that round differently.
    takes_gemm = batch_invariant or (x.count > _SMALL_M and _is_aligned(call))
    is_long = k > _MAX_GEMV_COLUMNS.get(size_class(x.count, _DENSE_GEMV_ROWS), k)
    suits_wgmma = is_long and call.target.name == "sm_90a" and dtype != f32
    if (takes_gemm or (suits_wgmma and _is_aligned(call))) and format.storage == dtype:
        problem: dict[str, Any] = {"m": max(x.count, 1), "n": n, "k": k, "batch_invariant": batch_invariant}
        return _dense_gemm(call, problem, epilogue, result)
    if result != dtype:
        epilogue = typed_as(epilogue, result)
    shared = {"k": k, "n": n // epilogue.span, "format": format, "dtype": dtype, "epilogue": epilogue}
    shared |= {"strided": are_apart(call, *tensors_of(call, epilogue))} | _flags(fused_gate=epilogue.span > 1)
    is_quantized = isinstance(format, QuantizedFormat)
    # With a long k, the GEMM can win even at small M, since each CTA of the GEMV converts all of x.
    may_take_gemm = takes_gemm or (x.count > 2 and call.target.name == "sm_90a" and _is_aligned(call))
    if may_take_gemm and is_quantized and arithmetic != "f32":
        problem = shared | _flags(batch_invariant=batch_invariant)
        problem = with_few_kernels(call, "QuantizedGemm", problem, x.count)
        if takes_gemm or problem["config"].engine == "wgmma":
            return "QuantizedGemm", problem
    shared["m"] = (
        MAX_ROWS if batch_invariant else size_class(x.count, _GEMV_ROWS if is_quantized else _DENSE_GEMV_ROWS)
    )
    return "QuantizedGemv", shared | {"constant_weights": constant_weights, "arithmetic": arithmetic}


def _flags(**flags: bool) -> dict[str, bool]:
    return {name: True for name, is_set in flags.items() if is_set}


def _is_aligned(call: Call) -> bool:
    """Whether every array is aligned to 16 bytes, as a GEMM's vectors need. The GEMV takes any address."""
    starts = [call.address(name) for name in call.views if call[name].device]
    strides = [view.strides[0] for name, view in call.views.items() if are_apart(call, name)]
    return all(nbytes % VECTOR_BYTES == 0 for nbytes in (*starts, *strides))


def _dense_gemm(call: Call, problem: dict[str, Any], epilogue: Epilogue, result: DType) -> Choice:
    renamed = {"x": "a", "w": "b", **({"y": "c"} if epilogue.outputs == ("y",) else {})}
    matrices, dtype = ["x", "w", *tensors_of(call, epilogue)], call.dtype("x")
    call.buffers = {name: renamed.get(buffer, buffer) for name, buffer in call.buffers.items()}
    call.results = {renamed.get(buffer, buffer): shape for buffer, shape in call.results.items()}
    problem |= {"dtype": dtype, "out_dtype": None if result == dtype else result, "epilogue": epilogue}
    problem |= {"transpose_b": True, "batch": 0, "strided": False}
    if are_apart(call, *matrices) or not _is_aligned(call):
        row_bytes = problem["n"] // epilogue.span * result.bytes
        problem |= {"strided": True, "align": math.gcd(call.alignment(*matrices), row_bytes)}
    return "Gemm", with_few_kernels(call, "Gemm", problem, problem["m"])


def embedding(
    ids: Any,
    w: Any,
    *,
    format: str | None = None,
    out_dtype: Any = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """The rows of `w` that int32 or int64 `ids` pick, decoded. An id out of range gives zeros.

    The result's type is `out_dtype`, or else that of `out`, or else that of `w` (f32 if it is quantised).
    """
    if type(w) is not Weight:
        return run(_choose_embedding, (format, out_dtype), device, ids=ids, w=w, out=out)
    stored = stored_in(w, format)
    choose = _choose_layer_embedding if layer_in(stored.scheme) else _choose_embedding
    if stored.places is None:
        return run(choose, (stored.scheme, out_dtype), device, ids=ids, **stored.buffers, out=out)
    out_dtype = layers.type_of(out, "out") if out_dtype is None and out is not None else out_dtype
    rows = run(choose, (stored.scheme, out_dtype), device, ids=ids, **stored.buffers)
    return run(gathering, (), device, x=rows, order=stored.places, out=out)


def _choose_embedding(call: Call, named: str | None, wanted: Any) -> Choice:
    format, n, k = stored_weights(call, named)
    natural = format.storage if format.storage.is_float else f32
    return "Embedding", {"k": k, "n": n, "format": format} | _picked_rows(call, k, natural, wanted)


def _choose_layer_embedding(call: Call, scheme: str, wanted: Any) -> Choice:
    refuse_experts(call, "w", axes=2)
    layer = layer_in(scheme)
    assert layer
    return "Embedding", {"layer": layer} | _picked_rows(call, layer.k, f32, wanted)


def _picked_rows(call: Call, k: int, natural: DType, wanted: Any) -> dict[str, Any]:
    index_dtype, ids = call.dtype("ids", among=(s32, s64)), rows_of(call, "ids", axes=0)
    natural = call.dtype("out") if "out" in call else natural
    output(call, "out", "y", (*ids.leading, k))
    row_axes = pass_rows(call, ids, ("ids", "out"), unstrided=("ids", "out"))
    return {
        "dtype": natural if wanted is None else parse_dtype(wanted),
        "index_dtype": index_dtype,
        "row_axes": row_axes,
        "alignment": call.alignment("out"),
    }


def stored_weights(
    call: Call, named: str | None, name: str = "w", axes: int = 2
) -> tuple[WeightFormat, int, int]:
    """The format of an array of weights, the rows of a matrix, and the weights in each row."""
    w = call.whole(name)
    if named is None and w.dtype.name not in FORMATS:
        raise UsageError(
            f'{name} holds {w.dtype.numpy.name}, so say how it is quantised, as in format="q4_k".'
        )
    format = parse_format(named or w.dtype.name)
    call.dtype(name, among=(format.storage,))
    refuse_experts(call, name, axes)
    if len(w.shape) != axes or w.shape[-1] * w.dtype.bytes % format.block_bytes:
        raise UsageError(
            f"{name} must be rows of {format} blocks of {format.block_bytes} bytes, but has shape {w.shape}."
        )
    return format, w.shape[-2], w.shape[-1] * w.dtype.bytes // format.block_bytes * format.block
