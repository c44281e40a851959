"""A layer's Weights as one operator in vLLM's compiled graph.

The graph holds only a handle for each layer: a tensor whose address finds the layer's `Product`. So layers in
different formats share their compiled code, and `Weight`s need not be taken apart at each call.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ptxgen import Weight, ops


class Product:
    """x times `parts` side by side, each of which is a launch. Making one binds it to the handle."""

    def __init__(
        self,
        handle: Any,
        parts: Sequence[Weight],
        padding: tuple[int, int] = (0, 0),
        epilogue: str | None = None,
    ) -> None:
        """`padding` counts the zeros around x that meet the columns of blocks shared with other ranks."""
        self.handle, self.padding, self.epilogue = handle, padding, epilogue
        self.parts = [part.to(handle.device) for part in parts]
        self.width = sum(part.shape[0] for part in parts) // (2 if epilogue else 1)
        _products[handle.data_ptr()] = self

    @property
    def kind(self) -> Hashable:
        """Products of one kind take the same kernels. Act-order shows only in the bytes."""
        return self.epilogue, *((repr(part), part.nbytes) for part in self.parts)

    def multiply(self, x: Any, bias: Any, linear: Callable[..., Any] = ops.linear) -> Any:
        """x is a dense matrix, so that the kernels of `warm_up` serve it."""
        if any(self.padding):
            x = torch.nn.functional.pad(x, self.padding)
        if len(self.parts) == 1:
            return linear(x, self.parts[0], bias, epilogue=self.epilogue, constant_weights=True)
        y, start = x.new_empty((len(x), self.width)), 0
        for part in self.parts:
            own = slice(start, start := start + part.shape[0])
            linear(x, part, None if bias is None else bias[own], out=y[:, own], constant_weights=True)
        return y

    def warm_up(self, dtype: Any, bias: Any, max_rows: int) -> None:
        x = self.handle.new_empty((2, self.parts[0].shape[1] - sum(self.padding)), dtype=dtype)
        self.multiply(x, bias, functools.partial(ops.warm_up, max_rows=max_rows))


_products: weakref.WeakValueDictionary[int, Product] = weakref.WeakValueDictionary()


def _linear(x: Any, handle: Any, bias: Any, width: int) -> Any:
    product = _products[handle.data_ptr()]
    if x.ndim == 2:
        return product.multiply(x.contiguous(), bias)
    return product.multiply(x.reshape(-1, x.shape[-1]).contiguous(), bias).view(*x.shape[:-1], width)


def _embedding(ids: Any, handle: Any, width: int, dtype: Any) -> Any:
    (table,) = _products[handle.data_ptr()].parts
    return ops.embedding(ids.contiguous().view(-1), table, out_dtype=dtype).view(*ids.shape, width)


_LIBRARY = torch.library.Library("ptxgen_vllm", "DEF")


def _define(schema: str, run: Callable[..., Any], result: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ptxgen_vllm::{name}", result, lib=_LIBRARY)
    return getattr(torch.ops.ptxgen_vllm, name).default


linear = _define(
    "linear(Tensor x, Tensor handle, Tensor? bias, int width) -> Tensor",
    _linear,
    lambda x, handle, bias, width: x.new_empty((*x.shape[:-1], width)),
)
embedding = _define(
    "embedding(Tensor ids, Tensor handle, int width, ScalarType dtype) -> Tensor",
    _embedding,
    lambda ids, handle, width, dtype: ids.new_empty((*ids.shape, width), dtype=dtype),
)
