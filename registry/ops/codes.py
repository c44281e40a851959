"""The options and the results of the ops that give `(codes, scales)`."""

from collections.abc import Hashable

from ptxgen.dtypes import parse_dtype
from ptxgen.errors import UsageError
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.ops.call import Call, FlatRows
from ptxgen.registry.quantize.activations import CODE_TYPES
from ptxgen.registry.quantize.numbers import NUMBERS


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


def codes_of(call: Call, x: FlatRows, to: str, group: int) -> dict[str, Hashable]:
    """Ask for the codes and scales of rows like `x`, and give the parameters that describe them.

    f16 codes have one scale a row, in the shape that an epilogue's `PerRow` input has.
    """
    if isinstance(group, bool) or not hasattr(group, "__index__") or group < 0:
        raise UsageError(f"group must be a whole number, or 0 for a whole row, not {group!r:.40}.")
    groups = () if to == "f16" else (cdiv(x.columns, group or x.columns),)
    stored_columns = x.columns // 2 if NUMBERS[to].bits == 4 else x.columns
    call.results |= {"codes": (*x.leading, stored_columns), "scales": x.leading + groups}
    return {"k": x.columns, "to": to, "group": group}


def fused_codes_of(call: Call, x: FlatRows, quantize: object, group: int) -> dict[str, Hashable]:
    """Like `codes_of`, for an op that was given the keyword `quantize` or `group`."""
    if quantize is None:
        raise UsageError('group has no effect without quantize. Pass a type, as in quantize="int8".')
    if "out" in call:
        raise UsageError("with quantize the result is a new pair, (codes, scales), so leave `out` out.")
    return codes_of(call, x, code_type(quantize), group)
