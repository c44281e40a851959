"""SwiGLU and rotary position embedding."""

from typing import Any

from ptxgen.dtypes import f32, s32, s64
from ptxgen.options import LARGEST_COUNT
from ptxgen.registry.elementwise import SWIGLU
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.row_axes import output, pass_rows, rows_of
from ptxgen.runtime.devices import DeviceLike


def swiglu(gate: Any, up: Any, *, out: Any = None, device: DeviceLike = "auto") -> Any:
    """silu(gate) * up. The two may be halves of one array's rows, and `out` may be either."""
    return run(_choose_swiglu, (), device, gate=gate, up=up, out=out)


def _choose_swiglu(call: Call) -> Choice:
    dtype, gate = call.dtype("gate"), rows_of(call, "gate")
    call.whole("up", shape=gate.shape)
    output(call, "out", "y", gate.shape)
    batched = pass_rows(call, gate, ("gate", "up", "out"), max_axes=2) == 2
    align = call.alignment("gate", "up", "out")
    return "Elementwise", {
        "n": gate.columns,
        "epilogue": SWIGLU,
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
