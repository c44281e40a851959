"""A linear layer whose weights stay in their blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ptxgen.errors import UsageError
from ptxgen.pytorch.operators import OPERATORS
from ptxgen.pytorch.weight_module import WeightModule, placeholder, quantized_format
from ptxgen.pytorch.weights import TABLES
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.weight import Weight, parse_scheme, weight_of

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class QuantizedLinear(WeightModule):
    """x · weightᵀ + bias, as a frozen `torch.nn.Linear`.

    `weight` is a `Weight`, or uint8 rows as GGUF stores them with their `format`. Its tensors and the bias
    are buffers. `.to(dtype)` changes the bias alone; the result has the type of x, or autocast's.
    """

    def __init__(self, weight: Any, format: str | None = None, bias: Any = None) -> None:
        if isinstance(weight, Weight) and len(weight.shape) != 2:
            raise UsageError(
                f"weight must be one matrix, but has shape {weight.shape}. Experts are for `moe`."
            )
        super().__init__(weight, format, bias)

    @classmethod
    def from_linear(cls, linear: Any, format: str) -> "QuantizedLinear":
        """Quantise a `torch.nn.Linear` by plain rounding, to a GGUF format or to a scheme.

        A GGUF file's own blocks, or a calibrated checkpoint, are more accurate.
        """
        kind, (n, k) = parse_scheme(format), linear.weight.shape
        bias = None if linear.bias is None else linear.bias.detach().clone()
        if not isinstance(kind, Layer):
            quantized_format(format)
        if not linear.weight.is_meta:
            return cls(Weight.quantize(linear.weight, format), bias=bias)
        # The model is to get its weights from `load_state_dict`.
        if isinstance(kind, Layer):
            return cls(weight_of(placeholder(replace(kind, n=n, k=k, experts=0))), bias=bias)
        return cls(torch.empty(kind.shape(n, k), dtype=torch.uint8, device="meta"), format, bias)

    def forward(self, x: Any, residual: Any = None) -> Any:
        tables = [getattr(self, name) for name in self._table_names()]
        return _linear(x, self.weight, self.bias, self.format, residual, *tables)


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
