"""A linear layer whose weights stay in their blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ptxgen.dtypes import DType, f32, u8
from ptxgen.errors import UsageError
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.base import parse_format
from ptxgen.pytorch.operators import OPERATORS
from ptxgen.pytorch.weights import TABLES, is_scheme
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import SCALE_TYPES, ZERO_TYPES
from ptxgen.registry.quantize.placement import moved, placement_of
from ptxgen.registry.quantize.weight import (
    Stored,
    Weight,
    layer_in,
    parse_scheme,
    scheme_of,
    stored_in,
    surveyed,
    weight_of,
)
from ptxgen.runtime import Gpu

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LAYOUT_VERSION = 1
"""The version of the packing of a layer with separate scales. It must rise whenever that changes."""


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """x · weightᵀ + bias, as a frozen `torch.nn.Linear`.

    `weight` is a `Weight`, or uint8 rows as GGUF stores them with their `format`. Its tensors and the bias
    are buffers. `.to(dtype)` changes the bias alone; the result has the type of x, or autocast's.
    """

    def __init__(self, weight: Any, format: str | None = None, bias: Any = None) -> None:
        super().__init__()
        if isinstance(weight, Weight):
            stored, shape = stored_in(weight, format).map(_tensor), weight.shape
            if len(shape) != 2:
                raise UsageError(f"weight must be one matrix, but has shape {shape}. Experts are for `moe`.")
        else:
            kind, weight = _quantized(format), _tensor(weight)
            if weight.dtype != torch.uint8 or weight.ndim != 2 or weight.shape[1] % kind.block_bytes:
                raise UsageError(
                    f"weight must be uint8 rows of {kind} blocks of {kind.block_bytes} bytes, "
                    f"but is {weight.dtype} with shape {tuple(weight.shape)}."
                )
            stored = Stored(kind.name, weight)
            shape = weight_of(stored).shape
        bias = stored.bias if bias is None else _tensor(bias)
        if bias is not None and bias.shape != shape[:1]:
            raise UsageError(f"bias must have shape ({shape[0]},), but has {tuple(bias.shape)}.")
        self.format, (self.out_features, self.in_features) = stored.scheme, shape
        self.register_buffer("weight", stored.w.contiguous())
        for name in self._table_names():
            self.register_buffer(name, getattr(stored, name))
        self.register_buffer("bias", bias)

    @classmethod
    def from_linear(cls, linear: Any, format: str) -> "QuantizedLinear":
        """Quantise a `torch.nn.Linear` by plain rounding, to a GGUF format or to a scheme.

        A GGUF file's own blocks, or a calibrated checkpoint, are more accurate.
        """
        kind, (n, k) = parse_scheme(format), linear.weight.shape
        bias = None if linear.bias is None else linear.bias.detach().clone()
        if not isinstance(kind, Layer):
            _quantized(format)
        if not linear.weight.is_meta:
            return cls(Weight.quantize(linear.weight, format), bias=bias)
        # The model is to get its weights from `load_state_dict`.
        if isinstance(kind, Layer):
            return cls(_placeholder(replace(kind, n=n, k=k, experts=0)), bias=bias)
        return cls(torch.empty(kind.shape(n, k), dtype=torch.uint8, device="meta"), format, bias)

    def forward(self, x: Any, residual: Any = None) -> Any:
        tables = [getattr(self, name) for name in self._table_names()]
        return _linear(x, self.weight, self.bias, self.format, residual, *tables)

    def _table_names(self) -> tuple[str, ...]:
        return TABLES if is_scheme(self.format) else ()

    def _apply(self, fn: Callable[[Any], Any], *arguments: Any, **options: Any) -> Any:
        """Codes and scales keep their types wherever they move. `Module.type` would convert even integers."""
        kept = [getattr(self, name) for name in ("weight", *self._table_names())]

        def convert(tensor: Any) -> Any:
            if any(tensor is own for own in kept) and (probe := fn(tensor[:0])).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(convert, *arguments, **options)

    def _layout(self) -> bytes:
        """Two schemes may pack tensors of one shape differently, so a `state_dict` names its own."""
        layer = layer_in(self.format)
        return f"{_LAYOUT_VERSION}:{replace(layer, modest_scales=False) if layer else self.format}".encode()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if is_scheme(self.format):
            destination[f"{prefix}layout"] = torch.tensor([*self._layout()], dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        *_, errors = more
        layout = state.pop(f"{prefix}layout", None)
        if f"{prefix}weight" in state and (layout is not None or is_scheme(self.format)):
            found = b"none" if layout is None else bytes(layout.to(torch.uint8).reshape(-1).tolist())
            if found != self._layout():
                errors.append(
                    f"{prefix}weight has the layout {found.decode(errors='replace')!r:.200}, "
                    f"but this layer has {self._layout().decode()!r}."
                )
                return
            for name in ("order", "places"):  # act-order belongs to the weights, not to their scheme
                given, own = state.get(prefix + name), getattr(self, name)
                if given is None or own is None:
                    setattr(self, name, None if given is None else given.to(self.weight.device, copy=True))
        if (
            is_scheme(self.format)
            and (scales := state.get(f"{prefix}scales")) is not None
            and not scales.is_meta
        ):
            self.format = surveyed(Stored(self.format, None, scales)).scheme
        super()._load_from_state_dict(state, prefix, *more)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, format={self.format}, bias={self.bias is not None}"


def _linear(x: Any, weight: Any, bias: Any, format: str, residual: Any = None, *tables: Any) -> Any:
    """The operator, on all that `torch.nn.functional.linear` takes."""
    if residual is not None and not _can_fuse(x, residual, weight.shape[0]):
        return _linear(x, weight, bias, format, None, *tables) + residual
    if x.is_nested:
        return _map_nested(lambda rows: _linear(rows, weight, bias, format, None, *tables), x)
    if x.dtype == torch.float64:  # the blocks hold far less precision than even f32 arithmetic keeps
        return _linear(x.float(), weight, bias, format, None, *tables).double()
    if bias is not None and bias.dtype == torch.float64:
        bias = bias.float()
    x = x.to(_result_type(x))
    # torch.jit cannot save a trace that holds a Python function.
    if torch.is_grad_enabled() and not torch.jit.is_tracing() and _any_requires_grad(x, bias, residual):
        return _Product.apply(x, weight, bias, format, residual, *tables)
    return OPERATORS.linear(x, weight, bias, format, residual, **_by_name(tables))


def _by_name(tables: Sequence[Any]) -> dict[str, Any]:
    return {name: table for name, table in zip(TABLES, tables, strict=False) if table is not None}


torch.fx.wrap("_linear")  # a symbolic trace cannot follow its branches


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """The operator, with gradients for all but the weights, so that the layers around it can be trained."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Any, weight: Any, bias: Any, format: str, residual: Any, *tables: Any) -> Any:
        return OPERATORS.linear(x, weight, bias, format, residual, **_by_name(tables))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.format = inputs[3]
        ctx.save_for_backward(inputs[1], *inputs[5:])

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        (weight, *tables), (for_x, _, for_bias, _, for_residual, *_) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = None
        if for_x:
            rows = torch.arange(len(weight), device=weight.device)
            grad_x = grad @ OPERATORS.embedding(rows, weight, ctx.format, grad.dtype, **_by_name(tables))
        grad_bias = grad.reshape(-1, len(weight)).sum(0) if for_bias else None
        return grad_x, None, grad_bias, None, grad if for_residual else None, *[None] * len(tables)


def _any_requires_grad(*tensors: Any) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _map_nested(function: Callable[[Any], Any], x: Any) -> Any:
    if x.layout != torch.jagged:
        return torch.nested.as_nested_tensor([function(part) for part in x.unbind()])
    if not isinstance(x.shape[1], torch.SymInt):
        raise UsageError(f"a jagged x must be ragged in its second axis, but has shape {tuple(x.shape)}.")
    return torch.nested.nested_tensor_from_jagged(function(x.values()), x.offsets(), x.lengths())


def _result_type(x: Any) -> Any:
    """Autocast narrows every float type but f64, on the kinds of device for which it is on."""
    kind = x.device.type
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and x.dtype in _FLOATS:
        return torch.get_autocast_dtype(kind)
    return x.dtype


def _can_fuse(x: Any, residual: Any, columns: int) -> bool:
    """The kernel's epilogue neither broadcasts nor promotes, as torch's addition does."""
    if x.is_nested or x.dtype not in _FLOATS:
        return False
    return bool(residual.dtype == _result_type(x) and residual.shape == (*x.shape[:-1], columns))


def _quantized(format: str | None) -> QuantizedFormat:
    if format is None:
        raise UsageError('weight must be a Weight, or rows with their format: QuantizedLinear(rows, "q4_k").')
    if not isinstance(kind := parse_format(format), QuantizedFormat):
        raise UsageError(f"{kind} is not quantised. Use torch.nn.Linear, or torch.ops.ptxgen.linear.")
    return kind


def _placeholder(layer: Layer) -> Weight:
    """A `Weight` on the meta device, with the shapes and types that `mixed.pack` gives."""

    def empty(dtype: DType | None, *shape: int) -> Any:
        return dtype and torch.empty(shape, dtype=getattr(torch, dtype.numpy.name), device="meta")

    table = layer.groups(layer.group), layer.padded_n
    stored = Stored(
        scheme_of(layer),
        empty(u8, layer.n, layer.padded_k * layer.w.bits // 8),
        empty(SCALE_TYPES.get(layer.scales), *table),
        empty(ZERO_TYPES.get(layer.zeros), *table),
        empty(f32 if layer.tensor_scale else None, 1),
    )
    return weight_of(stored)


def _tensor(array: Any) -> Any:
    """Other arrays are copied, since those of a GGUF file are read-only. Those on a GPU stay on it."""
    if isinstance(array, torch.Tensor):
        return array.detach()
    if isinstance(array, list | tuple):
        return torch.tensor(array)
    placement = placement_of(array)
    return moved(
        array, torch.device(str(placement)) if isinstance(placement, Gpu) else torch.get_default_device()
    )
