"""Quantising activations, and putting their rows and columns in the order that some weights need."""

from numbers import Real
from typing import Any

from ptxgen.errors import UsageError
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.codes import code_type, codes_of
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.row_axes import last_axis, row_layout
from ptxgen.registry.quantize.numbers import BLOCK_SCALED, NUMBERS
from ptxgen.runtime.devices import DeviceLike


def quantize(
    x: Any, dtype: Any, group: int = 0, *, tensor_scale: float | None = None, device: DeviceLike = "auto"
) -> Any:
    """`(codes, scales)`, such that codes * scale is near x, for a `dtype` of e4m3, e5m2, int8 or "int4".

    `scales` is f32 `[..., groups]`: the amax of a row, or of a `group` of it, divided by the type's largest
    value. A group of zeros gives zeros. 4-bit codes come two to a uint8, the first in the low bits.

    "mxfp8" and "mxfp4" have an e8m0 scale, as uint8, for each 32 values, and "nvfp4" an e4m3 one for each 16.
    With the latter, it is codes * scale * `tensor_scale` that is near x.
    """
    if tensor_scale is None:
        return run(_choose_quantize, (dtype, group), device, x=x)
    if quantized_type(dtype) != "nvfp4":
        raise UsageError("tensor_scale is for nvfp4.")
    if not (isinstance(tensor_scale, Real) and 2.0**-100 <= float(tensor_scale) <= 2.0**100):
        raise UsageError(f"tensor_scale must be a number from 2^-100 to 2^100, not {tensor_scale!r:.40}.")
    return run(_choose_quantize, (dtype, group), device, {"tensor_scale": tensor_scale}, x=x)


def _choose_quantize(call: Call, dtype: object, group: int) -> Choice:
    return quantization(call, quantized_type(dtype), group)


def quantized_type(dtype: object) -> str:
    return name if (name := str(dtype).lower()) in BLOCK_SCALED else code_type(dtype)


def quantization(call: Call, to: str, group: int) -> Choice:
    """Choose the launch that quantises `x` to the type `to`."""
    x = last_axis(call, "x")
    if to == "nvfp4":
        call.scalars["tensor_scale"] = 1.0
    block = NUMBERS[to].block
    codes = codes_of(call, x, to, block if block and group == 0 else group)
    return "Quantize", codes | row_layout(call, x, "x")


def gathering(call: Call) -> Choice:
    """Gather `x` by `order`, `indices` or both. With `offsets`, each expert has an order of its own."""
    dtype, x = call.dtype("x"), call.rows("x")
    k = call["order"].shape[-1] if "order" in call else x.columns
    call.result("out", "y", (*(call["indices"].shape if "indices" in call else x.leading), k))
    return "Gather", {
        "k": k,
        "x_columns": x.columns,
        "dtype": dtype,
        "permuted": "order" in call,
        "indexed": "indices" in call,
        "experts": call["offsets"].shape[0] - 1 if "offsets" in call else 0,
    }
