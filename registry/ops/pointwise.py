"""Elementwise maps, SwiGLU and rotary position embedding."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import f32, s32, s64
from ptxgen.epilogue import Epilogue
from ptxgen.epilogue.epilogue import EpilogueLike
from ptxgen.epilogue.gated import of_two_tensors, parse_gated
from ptxgen.errors import UsageError
from ptxgen.options import LARGEST_COUNT, options_of
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.codes import fused_codes_of
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.epilogues import Accumulator, hand_over, result_type, sort_operands, traced, typed_as
from ptxgen.registry.ops.row_axes import last_axis, output, pass_rows, row_layout, rows_of
from ptxgen.registry.rope.parameters import RopeOptions
from ptxgen.runtime.devices import DeviceLike

RopeValues: TypeAlias = tuple[Hashable, ...]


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
        epilogue = typed_as(epilogue, result)
    align = _vector_columns(call, epilogue) * x.dtype.bytes
    return "Elementwise", {
        "n": x.columns,
        "epilogue": epilogue,
        "dtype": x.dtype,
        "strided": True,
        "align": align,
    }


def _vector_columns(call: Call, epilogue: Epilogue) -> int:
    """Find the max columns of x that a thread can take at once, given each array's type and alignment."""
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

    `activation` is any gated epilogue that has no inputs, such as "geglu". With `quantize`, one of e4m3,
    e5m2, int8 and int4, the result is (codes, scales), with a scale for each row or for each `group` of it.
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
    magnitude: float = 1.0,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    out: Any = None,
    device: DeviceLike = "auto",
) -> Any:
    """Rotate the pairs of `x[..., heads, head_dim]` by int32 or int64 `positions[...]`. `out` may be `x`.

    Pair i is (2i, 2i + 1), or with `neox` (i, i + rotary_size / 2). It rotates by
    position * theta^(-2i / rotary_size) / factors[i], and is multiplied by `magnitude` (YaRN). Elements past
    `rotary_size` stay as they are. With `sections` (M-RoPE), `positions` is `[len(sections), ...]`, and that
    many pairs follow each of a token's positions: in runs, or with `interleave_sections` in turn.
    """
    options = (neox, rope_options(theta, rotary_size, magnitude, sections, interleave_sections))
    return run(_choose_rope, options, device, x=x, positions=positions, factors=factors, out=out)


def rope_options(
    theta: float, rotary_size: int | None, magnitude: float, sections: Sequence[int] | None, interleave: bool
) -> RopeValues:
    """The values of `RopeOptions`, in a form that can key a cache. A config's sections are a list."""
    sections = tuple(sections) if isinstance(sections, list) else sections
    return theta, rotary_size or 0, magnitude, () if sections is None else sections, interleave


def rope_parameters(
    call: Call, values: RopeValues, tokens: tuple[int, ...], buffer: str = ""
) -> dict[str, Any]:
    """Turn `rope_options` into the kernel's parameters, and pass any `positions` for these tokens."""
    options = zip(options_of(RopeOptions).values(), values, strict=True)
    parameters = {option.name: option.read(value) for option, value in options}
    if "positions" in call:
        call.whole("positions", buffer, (*RopeOptions(**parameters).section_axis, *tokens))
    return parameters


def _choose_rope(call: Call, neox: bool, values: RopeValues) -> Choice:
    x = rows_of(call, "x", axes=2)
    options = rope_parameters(call, values, x.leading, "position")
    stacked = ["positions"] if options["sections"] else []
    output(call, "out", "y", x.shape)
    if "factors" in call:
        call.dtype("factors", among=(f32,))
    return "BatchedRope", options | {
        "num_heads": x.trailing[0],
        "head_dim": x.columns,
        "factors": "factors" in call,
        "dtype": call.dtype("x"),
        "batch_size": LARGEST_COUNT,
        "neox": neox,
        "position_dtype": call.dtype("positions", among=(s32, s64)),
        "strided": True,
        "row_axes": pass_rows(call, x, ("x", "positions", "out"), ["positions"], stacked=stacked),
    }
