"""A `Weight` in torch's operators, which can take only tensors, numbers and text.

On the way in, torch's `__torch_function__` protocol, which its compiler follows, takes a `Weight` apart into
its scheme and its tensors. The operator's implementation puts them together again.
"""

from typing import Any

import torch

from ptxgen import ops
from ptxgen.epilogue import Epilogue
from ptxgen.errors import UsageError
from ptxgen.formats.base import parse_format
from ptxgen.registry.quantize.weight import Stored, Weight, layer_in, stored_in, weight_of

OPERATORS = torch.ops.ptxgen

TABLES = ("scales", "zeros", "tensor_scale", "order", "places")
"""The tensors that a `Weight` may have beside its codes and its bias."""
TABLES_SCHEMA = ", ".join(f"Tensor? {name}=None" for name in TABLES)

_PER_EXPERT_MATRIX = len(TABLES) + 1
_FLOAT_FORMATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def is_scheme(format: str | None) -> bool:
    return format is not None and "=" in format


def _joined(w: Any, format: str | None, arguments: dict[str, Any]) -> dict[str, Any]:
    if not is_scheme(format):
        return {"w": w, "format": format, **{name: v for name, v in arguments.items() if v is not None}}
    assert format
    tables = [arguments.pop(name, None) for name in TABLES]
    return {"w": weight_of(Stored(format, w, *tables)), **arguments}


def linear(x: Any, w: Any, format: str | None = None, x_scales: Any = None, **arguments: Any) -> Any:
    if arguments.get("epilogue") is not None:
        _simple_epilogue(arguments["epilogue"])
    return ops.linear(x if x_scales is None else (x, x_scales), **_joined(w, format, arguments))


def elementwise(**arguments: Any) -> Any:
    _simple_epilogue(arguments["epilogue"], "elementwise")
    return ops.elementwise(**{name: value for name, value in arguments.items() if value is not None})


def embedding(w: Any, format: str | None = None, **arguments: Any) -> Any:
    return ops.embedding(**_joined(w, format, arguments))


def moe(up_format: str | None = None, tables: list[Any] | None = None, **arguments: Any) -> Any:
    """`tables` holds those of w_gate and its bias, then the same for w_up and for w_down."""
    if tables is None:
        return ops.moe(**arguments)
    if len(tables) != 3 * _PER_EXPERT_MATRIX:
        raise UsageError("`tables` is filled in from three Weights. Pass those, and leave it out.")
    schemes = {"w_gate": arguments.pop("format"), "w_up": up_format, "w_down": arguments.pop("down_format")}
    for i, (name, scheme) in enumerate(schemes.items()):
        own = tables[i * _PER_EXPERT_MATRIX : (i + 1) * _PER_EXPERT_MATRIX]
        if (w := arguments[name]) is not None:
            arguments[name] = weight_of(Stored(scheme, w, *own)) if is_scheme(scheme) else Weight(w, scheme)
    return ops.moe(**arguments)


def linear_result(
    x: Any, w: Any, out_dtype: Any = None, epilogue: str | None = None, x_scales: Any = None, **_: Any
) -> Any:
    usual = x.dtype if x_scales is None else torch.bfloat16
    return _epilogue_result(x, w.shape[0], _simple_epilogue(epilogue), out_dtype or usual)


def elementwise_result(x: Any, epilogue: str, out_dtype: Any = None, **_: Any) -> Any:
    return _epilogue_result(x, x.shape[-1], _simple_epilogue(epilogue, "elementwise"), out_dtype)


def _epilogue_result(x: Any, columns: int, epilogue: Epilogue, dtype: Any) -> Any:
    (output,) = epilogue.graph.outputs.values()
    stated = output.dtype and getattr(torch, output.dtype.numpy.name)
    return x.new_empty((*x.shape[:-1], columns // output.span), dtype=stated or dtype)


def embedding_result(
    ids: Any, w: Any, format: str | None = None, out_dtype: Any = None, places: Any = None, **_: Any
) -> Any:
    if format and is_scheme(format) and (layer := layer_in(format)):
        columns = layer.k if places is None else places.shape[-1]
    else:
        kind = parse_format(format or "f32")
        columns = w.shape[1] * kind.storage.bytes // kind.block_bytes * kind.block
    natural = w.dtype if w.is_floating_point() else torch.float32
    return w.new_empty((*ids.shape, columns), dtype=out_dtype or natural)


def moe_result(x: Any, w_down: Any, **_: Any) -> Any:
    return x.new_empty((*x.shape[:-1], w_down.shape[1]))


def _simple_epilogue(text: str | None, op: str = "linear") -> Epilogue:
    epilogue = Epilogue(text)
    first, *others = epilogue.graph.outputs.values()
    if others or first.reduction or first.adds or epilogue.inputs.keys() - {"bias", "residual"}:
        raise UsageError(
            f"the operator's epilogue gives one matrix from acc, bias and residual. Use ptxgen.ops.{op}."
        )
    return epilogue


def _parts(w: Any, format: str | None) -> Stored:
    if not isinstance(w, Weight):
        if format is None and w.dtype not in _FLOAT_FORMATS:
            raise UsageError('a tensor of blocks needs its format, as in format="q4_k".')
        return Stored(format or _FLOAT_FORMATS[w.dtype], w)
    stored = stored_in(w, format)
    if not isinstance(stored.w, torch.Tensor):
        raise UsageError("an operator needs a Weight that holds tensors. Pass w.to(x.device).")
    return stored


def _split_linear(x: Any, w: Any, bias: Any = None, format: Any = None, *more: Any, **named: Any) -> Any:
    stored = _parts(w, format)
    bias = stored.bias if bias is None else bias
    if isinstance(x, tuple):
        x, named["x_scales"] = x
    return OPERATORS.linear(x, stored.w, bias, stored.scheme, *more, **named, **_tables(stored))


def _split_embedding(ids: Any, w: Any, format: Any = None, out_dtype: Any = None) -> Any:
    stored = _parts(w, format)
    return OPERATORS.embedding(ids, stored.w, stored.scheme, out_dtype, **_tables(stored))


def _split_moe(
    x: Any,
    ids: Any,
    weights: Any,
    w_gate: Any,
    w_up: Any,
    w_down: Any,
    format: Any = None,
    down_format: Any = None,
    **named: Any,
) -> Any:
    given = (w_gate, format), (w_up, format), (w_down, down_format or format)
    gate, up, down = (
        Stored("", None) if w is None else _parts(w, None if isinstance(w, Weight) else own)
        for w, own in given
    )
    tables = [*gate[2:], *up[2:], *down[2:]]
    return OPERATORS.moe(
        x, ids, weights, gate.w, up.w, down.w, gate.scheme, down.scheme, up.scheme, tables, **named
    )


def _tables(stored: Stored) -> dict[str, Any]:
    return {name: getattr(stored, name) for name in TABLES}


def _torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    for name, split in (("linear", _split_linear), ("embedding", _split_embedding), ("moe", _split_moe)):
        operator = getattr(OPERATORS, name)
        if function is operator or function is operator.default:
            return split(*args, **(kwargs or {}))
    return NotImplemented


Weight.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
