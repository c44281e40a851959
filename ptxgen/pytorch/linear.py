"""A linear layer whose weights stay in their blocks."""

from collections.abc import Callable
from typing import Any

import torch

from ptxgen.errors import UsageError
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.base import parse_format
from ptxgen.pytorch.operators import OPERATORS

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """x · weightᵀ + bias, as a frozen `torch.nn.Linear`. `weight` is uint8 rows as GGUF stores them.

    The weight and the bias are buffers. `.to(dtype)` changes the bias alone; the result has the type of x,
    or autocast's.
    """

    def __init__(self, weight: Any, format: str, bias: Any = None) -> None:
        super().__init__()
        kind = _quantized(format)
        weight, bias = _tensor(weight), None if bias is None else _tensor(bias)
        if weight.dtype != torch.uint8 or weight.ndim != 2 or weight.shape[1] % kind.block_bytes:
            raise UsageError(
                f"weight must be uint8 rows of {kind} blocks of {kind.block_bytes} bytes, "
                f"but is {weight.dtype} with shape {tuple(weight.shape)}."
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise UsageError(f"bias must have shape ({len(weight)},), but has {tuple(bias.shape)}.")
        self.format = kind.name
        self.out_features, self.in_features = len(weight), weight.shape[1] // kind.block_bytes * kind.block
        self.register_buffer("weight", weight.contiguous())
        self.register_buffer("bias", bias)

    @classmethod
    def from_linear(cls, linear: Any, format: str) -> "QuantizedLinear":
        """Quantise a `torch.nn.Linear` by plain rounding. A GGUF file's own blocks are more accurate."""
        kind = _quantized(format).for_rows_of(linear.weight.shape[1])
        if linear.weight.is_meta:  # a model that is to get its weights from `load_state_dict`
            blocks = torch.empty(kind.shape(*linear.weight.shape), dtype=torch.uint8, device="meta")
        else:
            encoded = kind.encode(linear.weight.detach().float().cpu().numpy())
            blocks = torch.tensor(encoded, device=linear.weight.device)
        return cls(blocks, format, None if linear.bias is None else linear.bias.detach().clone())

    def forward(self, x: Any, residual: Any = None) -> Any:
        return _linear(x, self.weight, self.bias, self.format, residual)

    def _apply(self, fn: Callable[[Any], Any], *arguments: Any, **options: Any) -> Any:
        """`Module.type` converts integer buffers too, but the blocks must stay bytes wherever they move."""
        blocks = self.weight

        def convert(tensor: Any) -> Any:
            if tensor is blocks and (probe := fn(blocks[:0])).dtype != torch.uint8:
                return blocks.to(probe.device)
            return fn(tensor)

        return super()._apply(convert, *arguments, **options)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, format={self.format}, bias={self.bias is not None}"


def _linear(x: Any, weight: Any, bias: Any, format: str, residual: Any = None) -> Any:
    """The operator, on all that `torch.nn.functional.linear` takes."""
    if residual is not None and not _can_fuse(x, residual, weight.shape[0]):
        return _linear(x, weight, bias, format) + residual
    if x.is_nested:
        return _map_nested(lambda rows: _linear(rows, weight, bias, format), x)
    if x.dtype == torch.float64:  # the blocks hold far less precision than even f32 arithmetic keeps
        return _linear(x.float(), weight, bias, format).double()
    if bias is not None and bias.dtype == torch.float64:
        bias = bias.float()
    x = x.to(_result_type(x))
    # torch.jit cannot save a trace that holds a Python function.
    if torch.is_grad_enabled() and not torch.jit.is_tracing() and _any_requires_grad(x, bias, residual):
        return _Product.apply(x, weight, bias, format, residual)
    return OPERATORS.linear(x, weight, bias, format, residual)


torch.fx.wrap("_linear")  # a symbolic trace cannot follow its branches


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """The operator, with gradients for all but the weights, so that the layers around it can be trained."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Any, weight: Any, bias: Any, format: str, residual: Any) -> Any:
        return OPERATORS.linear(x, weight, bias, format, residual)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.format = inputs[3]
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        (weight,), (for_x, _, for_bias, _, for_residual) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = None
        if for_x:
            rows = torch.arange(len(weight), device=weight.device)
            grad_x = grad @ OPERATORS.embedding(rows, weight, ctx.format, grad.dtype)
        grad_bias = grad.reshape(-1, len(weight)).sum(0) if for_bias else None
        return grad_x, None, grad_bias, None, grad if for_residual else None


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


def _quantized(format: str) -> QuantizedFormat:
    if not isinstance(kind := parse_format(format), QuantizedFormat):
        raise UsageError(f"{kind} is not quantised. Use torch.nn.Linear, or torch.ops.ptxgen.linear.")
    return kind


def _tensor(array: Any) -> Any:
    """numpy arrays are copied, since those of a GGUF file are read-only."""
    return array.detach() if isinstance(array, torch.Tensor) else torch.tensor(array)
