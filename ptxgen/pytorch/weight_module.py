"""A `Weight` as a module's buffers: moving, saving and loading it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch

from ptxgen.dtypes import DType, f32, u8
from ptxgen.errors import UsageError
from ptxgen.formats import QuantizedFormat
from ptxgen.formats.base import parse_format
from ptxgen.pytorch.weights import TABLES, is_scheme
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import SCALE_TYPES, ZERO_TYPES
from ptxgen.registry.quantize.placement import moved, placement_of
from ptxgen.registry.quantize.weight import (
    Stored,
    Weight,
    layer_in,
    scheme_of,
    stored_in,
    surveyed,
    weight_of,
)
from ptxgen.runtime import Gpu

_LAYOUT_VERSION = 1
"""The version of the packing of a layer with separate scales. It must rise whenever that changes."""


class WeightModule(torch.nn.Module):  # type: ignore[misc]
    """A `Weight`, of one matrix or of experts, and a bias, as buffers that move and are saved with a model.

    `weight` may also be one matrix's uint8 rows as GGUF stores them, with their `format`.
    """

    def __init__(self, weight: Any, format: str | None = None, bias: Any = None) -> None:
        super().__init__()
        if isinstance(weight, Weight):
            stored, shape = stored_in(weight, format).map(_tensor), weight.shape
        else:
            kind, weight = quantized_format(format), _tensor(weight)
            if weight.dtype != torch.uint8 or weight.ndim != 2 or weight.shape[1] % kind.block_bytes:
                raise UsageError(
                    f"weight must be uint8 rows of {kind} blocks of {kind.block_bytes} bytes, "
                    f"but is {weight.dtype} with shape {tuple(weight.shape)}."
                )
            stored = Stored(kind.name, weight)
            shape = weight_of(stored).shape
        stored = stored if bias is None else stored._replace(bias=_tensor(bias))
        if stored.bias is not None and stored.bias.shape != shape[:-1]:
            raise UsageError(f"bias must have shape {shape[:-1]}, but has {tuple(stored.bias.shape)}.")
        stored = stored.map(torch.Tensor.contiguous)
        self.format, (self.out_features, self.in_features) = stored.scheme, shape[-2:]
        self.register_buffer("weight", stored.w)
        for name in (*self._table_names(), "bias"):
            self.register_buffer(name, getattr(stored, name))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], format: str | None = None) -> Self:
        """The module whose `state_dict` this is. GGUF blocks need their `format`; a scheme names itself."""
        allowed = {"weight", "bias"} if format else {"weight", "bias", "layout", *TABLES}
        if "weight" not in state or state.keys() - allowed:
            raise UsageError(f"{sorted(state)!s:.200} are not the tensors of a {cls.__name__}.")
        if format:
            return cls(Weight(state["weight"], format), bias=state.get("bias"))
        version, _, scheme = _text(state.get("layout")).decode(errors="replace").partition(":")
        if version != str(_LAYOUT_VERSION) or not (layer := layer_in(scheme)):
            raise UsageError(
                f"the weights have the layout {version!r:.20}, and this ptxgen reads {_LAYOUT_VERSION}. "
                "Upgrade ptxgen, or give the format of GGUF blocks."
            )
        stored = Stored(scheme, state["weight"], *map(state.get, (*TABLES, "bias")))
        for name, expected in placeholder(layer).buffers.items():
            if (found := _described(stored.buffers[name])) != _described(expected):
                raise UsageError(f"{name} must be {_described(expected)} for {scheme}, but is {found}.")
        if (stored.order is None) != (stored.places is None):
            raise UsageError("act-order weights need both `order` and `places`.")
        return cls(weight_of(surveyed(stored)))

    def as_weight(self) -> Weight:
        """The buffers as a `Weight`, with no copy and without the bias."""
        tables = [getattr(self, name) for name in self._table_names()]
        return weight_of(Stored(self.format, self.weight, *tables))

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
            found = _text(layout)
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


def _text(layout: Any) -> bytes:
    return b"none" if layout is None else bytes(layout.to(torch.uint8).reshape(-1).tolist())


def _described(tensor: Any) -> str:
    return "absent" if tensor is None else f"{tensor.dtype} {tuple(tensor.shape)}"


def quantized_format(format: str | None) -> QuantizedFormat:
    if format is None:
        raise UsageError('weight must be a Weight, or rows with their format: QuantizedLinear(rows, "q4_k").')
    if not isinstance(kind := parse_format(format), QuantizedFormat):
        raise UsageError(f"{kind} is not quantised. Use torch.nn.Linear, or torch.ops.ptxgen.linear.")
    return kind


def placeholder(layer: Layer) -> Stored:
    """Tensors on the meta device, with the shapes and types that `mixed.pack` gives."""

    def empty(dtype: DType | None, *shape: int) -> Any:
        return dtype and torch.empty(shape, dtype=getattr(torch, dtype.numpy.name), device="meta")

    table = *layer.matrices, layer.groups(layer.group), layer.padded_n
    return Stored(
        scheme_of(layer),
        empty(u8, *layer.matrices, layer.n, layer.padded_k * layer.w.bits // 8),
        empty(SCALE_TYPES.get(layer.scales), *table),
        empty(ZERO_TYPES.get(layer.zeros), *table),
        empty(f32 if layer.tensor_scale else None, layer.experts or 1),
    )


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
