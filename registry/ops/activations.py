"""Quantising activations, and putting their rows and columns in the order that some weights need."""

from typing import Any

from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.codes import code_type, codes_of
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.norms import last_axis, row_layout
from ptxgen.runtime.devices import DeviceLike


def quantize(x: Any, dtype: Any, group: int = 0, *, device: DeviceLike = "auto") -> Any:
    """`(codes, scales)`, such that codes * scale is near x, for a `dtype` of e4m3, e5m2, int8 or "int4".

    `scales` is f32 `[..., groups]`: the amax of a row, or of a `group` of it, divided by the type's largest
    value. A group of zeros gives zeros. int4 codes come two to a uint8, the first in the low bits.
    """
    return run(_choose_quantize, (dtype, group), device, x=x)


def _choose_quantize(call: Call, dtype: object, group: int) -> Choice:
    return quantization(call, code_type(dtype), group)


def quantization(call: Call, to: str, group: int) -> Choice:
    x = last_axis(call, "x")
    return "Quantize", codes_of(call, x, to, group) | row_layout(call, x, "x")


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
