"""Quantising activations, and putting their rows and columns in the order that some weights need."""

from typing import Any

from ptxgen.dtypes import parse_dtype
from ptxgen.errors import UsageError
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.registry.ops.norms import last_axis, row_layout
from ptxgen.registry.quantize.activations import CODE_TYPES
from ptxgen.registry.quantize.numbers import NUMBERS
from ptxgen.runtime.devices import DeviceLike


def quantize(x: Any, dtype: Any, group: int = 0, *, device: DeviceLike = "auto") -> Any:
    """`(codes, scales)`, such that codes * scale is near x, for a `dtype` of e4m3, e5m2, int8 or "int4".

    `scales` is f32 `[..., groups]`: the amax of a row, or of a `group` of it, divided by the type's largest
    value. A group of zeros gives zeros. int4 codes come two to a uint8, the first in the low bits.
    """
    return run(_choose_quantize, (dtype, group), device, x=x)


def code_type(dtype: object) -> str:
    """The name that `Quantize` has for a type in any spelling."""
    name = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.").lower()
    if name in ("int4", "s4", "i4"):
        return "int4"
    element = parse_dtype(dtype) if name not in NUMBERS else NUMBERS[name].stored
    for known in ("e4m3", "e5m2", "int8"):
        if NUMBERS[known].stored == element:
            return known
    raise UsageError(f"activations can be quantised to {', '.join(CODE_TYPES)}, not to {name:.40}.")


def _choose_quantize(call: Call, dtype: object, group: int) -> Choice:
    return quantization(call, code_type(dtype), group)


def quantization(call: Call, to: str, group: int) -> Choice:
    """f16 codes have one scale a row, in the shape that an epilogue's `PerRow` input has."""
    x = last_axis(call, "x")
    if isinstance(group, bool) or not hasattr(group, "__index__") or group < 0:
        raise UsageError(f"group must be a whole number, or 0 for a whole row, not {group!r:.40}.")
    groups = () if to == "f16" else (-(-x.columns // (group or x.columns)),)
    call.results = {"codes": (*x.leading, x.columns // (1 + (to == "int4"))), "scales": x.leading + groups}
    return "Quantize", {"k": x.columns, "to": to, "group": group, **row_layout(call, x, "x")}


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
