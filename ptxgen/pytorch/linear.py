"""A linear layer whose weights stay in their blocks."""

from typing import Any

import torch

from ptxgen.errors import UsageError
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.base import parse_format
from ptxgen.pytorch.operators import OPERATORS


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """x · weightᵀ + bias, for inference. `weight` is uint8 rows as GGUF stores them.

    The weight and the bias are buffers. `.to(dtype)` changes the bias alone; x may be f32, f16 or bf16.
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
        blocks = kind.encode(linear.weight.detach().float().cpu().numpy())
        return cls(torch.tensor(blocks, device=linear.weight.device), format, linear.bias)

    def forward(self, x: Any, residual: Any = None) -> Any:
        return OPERATORS.linear(x, self.weight, self.bias, self.format, residual)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, format={self.format}, bias={self.bias is not None}"


def _quantized(format: str) -> QuantizedFormat:
    if not isinstance(kind := parse_format(format), QuantizedFormat):
        raise UsageError(f"{kind} is not quantised. Use torch.nn.Linear, or torch.ops.ptxgen.linear.")
    return kind


def _tensor(array: Any) -> Any:
    """numpy arrays are copied, since those of a GGUF file are read-only."""
    return array.detach() if isinstance(array, torch.Tensor) else torch.tensor(array)
