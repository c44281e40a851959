"""Elementwise maps, SwiGLU and rotary position embedding."""

from functools import lru_cache
from typing import Any

from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import f32, s32, s64
from ptxgen.epilogue import Epilogue, Scalar
from ptxgen.epilogue.epilogue import EpilogueLike
from ptxgen.errors import UsageError
from ptxgen.options import LARGEST_COUNT
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.codes import fused_codes_of
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.epilogues import Accumulator, hand_over, sort_operands, traced
from ptxgen.registry.ops.layers import result_type
from ptxgen.registry.ops.norms import last_axis, row_layout
from ptxgen.registry.ops.row_axes import output, pass_rows, rows_of
from ptxgen.registry.quantize.fused import of_two_tensors, parse_gated
from ptxgen.runtime.devices import DeviceLike


def elementwise(
    x: Any,
    epilogue: EpilogueLike,
    *,
    out_dtype: Any = None,
    out: Any = None,
    device: DeviceLike = "auto",
    **operands: Any,
) -> Any:
    """An epilogue whose accumulator is `x[..., n]`.

    `operands` are the epilogue's inputs, and any of its outputs, by name. `out` is its first output.
    """
    fused, scalars, arrays = sort_operands(_of_x(traced(epilogue)), {"x": x, **operands})
    return run(_choose_elementwise, (fused, out_dtype), device, scalars, **arrays, out=out)


@lru_cache(maxsize=256)
def _of_x(epilogue: Epilogue) -> Epilogue:
    if not epilogue.graph.reads_accumulator:
        raise UsageError("the epilogue never uses `acc`, which stands for x.")
    return epilogue.reading("x")


def _choose_elementwise(call: Call, epilogue: Epilogue, out_dtype: Any) -> Choice:
    x = last_axis(call, "x")
    result = result_type(call, epilogue, out_dtype, x.dtype)
    epilogue = hand_over(call, epilogue, Accumulator(x.leading, x.columns), result)
    if result != x.dtype:  # the kernel's `dtype` sets the width of its vectors, which should suit x
        arrays = [name for name, source in epilogue.inputs.items() if source.kind is not Scalar]
        epilogue = epilogue.typed(**dict.fromkeys((*arrays, *epilogue.outputs), result))
    align = _vector_columns(call, epilogue) * x.dtype.bytes
    return "Elementwise", {
        "n": x.columns,
        "epilogue": epilogue,
        "dtype": x.dtype,
        "strided": True,
        "align": align,
    }


def _vector_columns(call: Call, epilogue: Epilogue) -> int:
    """The most columns of x that a thread can take at once, given every array's type and alignment."""
    spans = epilogue.graph.spans | {n: o.span for n, o in epilogue.graph.outputs.items() if not o.reduction}
    columns = VECTOR_BYTES // call["x"].dtype.bytes
    for name, buffer in call.buffers.items():
        if buffer in spans and (align := call.alignment(name)) < VECTOR_BYTES:
            columns = min(columns, max(align // call[name].dtype.bytes, 1) * spans[buffer])
    return columns


def swiglu(
    gate: Any,
    up: Any,
    *,
    activation: EpilogueLike = "swiglu",
    quantize: Any = None,
    group: int = 0,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """silu(gate) * up. The two may be halves of one array's rows, and `out` may be either.

    `activation` is any gated epilogue that has no inputs, such as "geglu". With `quantize`, a type that
    `ops.quantize` takes, the result is (codes, scales), with a scale for each row or for each `group` of it.
    """
    if quantize is None and not group:
        return run(_choose_swiglu, (activation,), device, gate=gate, up=up, out=out)
    options = (activation, quantize, group)
    codes, scales = run(_choose_quantized_swiglu, options, device, gate=gate, up=up, out=out)
    return codes, scales


def _choose_quantized_swiglu(call: Call, activation: EpilogueLike, quantize: object, group: int) -> Choice:
    gate = last_axis(call, "gate")
    call.whole("up", shape=gate.shape)
    codes = fused_codes_of(call, gate, quantize, group)
    return "GatedQuantize", codes | {"activation": traced(activation)} | row_layout(call, gate, "gate", "up")


def _choose_swiglu(call: Call, activation: EpilogueLike) -> Choice:
    dtype, gate = call.dtype("gate"), rows_of(call, "gate")
    call.whole("up", shape=gate.shape)
    output(call, "out", "y", gate.shape)
    batched = pass_rows(call, gate, ("gate", "up", "out"), max_axes=2) == 2
    align = call.alignment("gate", "up", "out")
    return "Elementwise", {
        "n": gate.columns,
        "epilogue": of_two_tensors(parse_gated(activation)),
        "dtype": dtype,
        "strided": True,
        "align": align,
        "batched": batched,
    }


def rope(
    x: Any,
    positions: Any,
    theta: float = 10000.0,
    *,
    neox: bool = False,
    rotary_size: int | None = None,
    factors: Any = None,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """Rotate the pairs of `x[..., heads, head_dim]` by int32 or int64 `positions[...]`. `out` may be `x`.

    Pair i is (2i, 2i + 1), or with `neox` (i, i + rotary_size / 2). It rotates by
    position * theta^(-2i / rotary_size) / factors[i]. Elements past `rotary_size` stay as they are.
    """
    options = (theta, neox, rotary_size)
    return run(_choose_rope, options, device, x=x, positions=positions, factors=factors, out=out)


def _choose_rope(call: Call, theta: float, neox: bool, rotary_size: int | None) -> Choice:
    x = rows_of(call, "x", axes=2)
    call.whole("positions", "position", x.leading)
    output(call, "out", "y", x.shape)
    if "factors" in call:
        call.dtype("factors", among=(f32,))
    return "BatchedRope", {
        "num_heads": x.trailing[0],
        "head_dim": x.columns,
        "theta": theta,
        "rotary_size": rotary_size or 0,
        "factors": "factors" in call,
        "dtype": call.dtype("x"),
        "batch_size": LARGEST_COUNT,
        "neox": neox,
        "position_dtype": call.dtype("positions", among=(s32, s64)),
        "strided": True,
        "row_axes": pass_rows(call, x, ("x", "positions", "out"), unstrided=["positions"]),
    }
