"""`Weight`: a matrix of weights in any format or scheme, with all that the ops need to multiply by it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.formats import FORMATS, WeightFormat
from ptxgen.formats.base import parse_format
from ptxgen.registry.quantize import reference
from ptxgen.registry.quantize.checkpoints import Packed
from ptxgen.registry.quantize.grouping import inverse_order
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.placement import moved, on_host, placement_of
from ptxgen.registry.quantize.quantization_config import declared_activations, from_checkpoint
from ptxgen.registry.quantize.rounding import round_to
from ptxgen.registry.quantize.tensor_names import split_experts
from ptxgen.runtime.plan import inspect

ROW_AXES = {"w": 0, "scales": 1, "zeros": 1, "bias": 0}
"""The arrays that have an entry for each row of a matrix, with the axis of one matrix that runs over rows."""

_MODEST_EXPONENTS = range(127 - 100, 127 + 16 + 1)


class Stored(NamedTuple):
    """What a `Weight` holds. The first four arrays are as `mixed.pack` gives them."""

    scheme: str
    """A format's name, or a `Layer` as text: text is quick to hash, and a torch operator can take it."""
    w: Any
    scales: Any = None
    zeros: Any = None
    tensor_scale: Any = None
    order: Any = None
    """Under act-order, the column of x that each stored column meets, or -1 for padding."""
    places: Any = None
    """The inverse of `order`: where each of the matrix's own columns is stored."""
    bias: Any = None

    @property
    def buffers(self) -> dict[str, Any]:
        """The arrays that a kernel decodes the weights from, by its names for them."""
        return {"w": self.w, "scales": self.scales, "zeros": self.zeros, "tensor_scale": self.tensor_scale}

    def map(self, function: Callable[[Any], Any]) -> Stored:
        return Stored(self.scheme, *(None if array is None else function(array) for array in self[1:]))

    def to_host(self) -> Stored:
        return self.map(lambda array: on_host("the weights", array))


class Weight:
    """A matrix `[n, k]`, or one for each expert, for `ops.linear`, `ops.embedding` and `ops.moe`.

    `rows` are GGUF blocks as stored, `[n, bytes]` or `[experts, n, bytes]`, or floats. They are not copied.
    """

    _stored: Stored

    def __init__(self, rows: Any, format: str | None = None) -> None:
        layout = inspect("rows", rows)[1]
        if format is None and layout.dtype.name not in FORMATS:
            raise UsageError(
                f'rows holds {layout.dtype.numpy.name}, so say how it is quantised: Weight(rows, "q4_k").'
            )
        kind, shape = parse_format(format or layout.dtype.name), layout.shape
        is_whole = len(shape) in (2, 3) and shape[-1] * layout.dtype.bytes % kind.block_bytes == 0
        if layout.dtype != kind.storage or not is_whole or 0 in shape:
            raise UsageError(
                f"rows must be {kind.storage.numpy.name} rows of {kind} blocks of {kind.block_bytes} bytes, "
                f"but is {layout.dtype.numpy.name} with shape {shape}."
            )
        self._stored = Stored(kind.name, rows)

    @staticmethod
    def from_checkpoint(
        tensors: Mapping[str, Any] | Sequence[Mapping[str, Any]], config: Mapping[str, Any], **settings: Any
    ) -> Weight:
        """From one layer's tensors by their own names. Experts come stacked, or as a list of such dicts.

        `config` is the model's `quantization_config`. `settings` overrule what it says of the activations, as
        `activations="f16"` does, or give `v1_zeros`. The result lies where the tensors do.
        """
        experts: list[Any] = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
        if not experts or not all(isinstance(each, Mapping) for each in (*experts, config)):
            raise UsageError(
                "from_checkpoint takes a dict of a layer's tensors, or a list with one for each expert, "
                "and the quantization_config as a dict."
            )
        if "output" in settings or "sort_columns" in settings:
            raise UsageError(
                "a Weight sorts its own columns, and the op's out_dtype gives the output's type."
            )
        if "activations" not in settings:
            settings = declared_activations(config) | settings

        def read(arrays: Mapping[str, Array]) -> Stored:
            # An f32 output keeps the bias from being rounded.
            return _from_packed(from_checkpoint(arrays, config, sort_columns=True, output="f32", **settings))

        if isinstance(tensors, Mapping):
            parts = split_experts(arrays := _on_host(tensors))
            stored = read(arrays) if parts is None else stacked([read(each) for each in parts])
        else:
            stored = stacked([read(_on_host(each)) for each in experts])
        matrix = max(experts[0].values(), key=lambda tensor: len(getattr(tensor, "shape", ())))
        return weight_of(surveyed(stored)).to(placement_of(matrix))

    @staticmethod
    def quantize(matrix: Any, scheme: str | Layer | Mapping[str, Any]) -> Weight:
        """Round `[n, k]` or `[experts, n, k]` to a GGUF format, or to a scheme with separate scales.

        A scheme, such as "weights=int4,group=128", has the settings of a `mixed.Layer`, whose sizes the
        matrix gives. The result lies where the matrix does.
        """
        values, kind = on_host("matrix", matrix).astype(np.float32, copy=False), parse_scheme(scheme)
        if values.ndim not in (2, 3) or not values.size:
            raise UsageError(f"matrix must be [n, k] or [experts, n, k], but has shape {values.shape}.")
        if not np.isfinite(values).all():
            raise UsageError("matrix holds a NaN or an infinity, which no scale can stand for.")
        if isinstance(kind, WeightFormat):
            return Weight(kind.encode(values), kind.name).to(placement_of(matrix))
        layer = replace(kind, n=values.shape[-2], k=values.shape[-1], experts=0)
        if layer.weights == "int1" and layer.zeros == "none" and layer.scales != "none":
            layer = replace(layer, zeros="f16")  # its values are -1 and 0, which cannot keep signs
        layers = [
            _from_packed(Packed(layer, round_to(layer, each)))
            for each in values.reshape(-1, layer.n, layer.k)
        ]
        return weight_of(surveyed(stacked(layers) if values.ndim == 3 else layers[0])).to(
            placement_of(matrix)
        )

    @staticmethod
    def concatenate(parts: Sequence[Weight], *, alternate: bool = False) -> Weight:
        """The rows of several weights of one kind as one, such as Q, K and V. Nothing is quantised again.

        With `alternate` the parts take turns row by row, which is how a gated epilogue wants gate and up.
        The result lies where the first part does.
        """
        if not isinstance(parts, list | tuple) or not parts or any(type(w) is not Weight for w in parts):
            raise UsageError("concatenate takes a list of Weights.")
        shapes = {w.shape if alternate else (*w.shape[:-2], w.shape[-1]) for w in parts}
        if len(shapes) > 1 or len({_kind(w._stored.scheme) for w in parts}) > 1:
            differ = "nothing" if alternate else "their count of rows alone"
            raise UsageError(f"the parts may differ in {differ}, but are {list(parts)!r:.300}.")
        joined = _joined([w._stored.to_host() for w in parts], alternate)
        return weight_of(joined).to(placement_of(parts[0]._stored.w))

    @property
    def shape(self) -> tuple[int, ...]:
        """`(n, k)`, or `(experts, n, k)`."""
        stored = self._stored
        if layer := layer_in(stored.scheme):
            return (*layer.matrices, layer.n, layer.k if stored.places is None else stored.places.shape[-1])
        (*rows, elements), kind = _shape(stored.w), FORMATS[stored.scheme]
        return (*rows, elements * kind.storage.bytes // kind.block_bytes * kind.block)

    @property
    def activations(self) -> tuple[str, int] | None:
        """The type and the group of the `(codes, scales)` that `ops.linear` takes as x, if it takes any."""
        layer = layer_in(self._stored.scheme)
        if layer is None or not layer.scales_x or self._stored.order is not None:
            return None
        return layer.activations, layer.x_group

    @property
    def nbytes(self) -> int:
        """The total size of its arrays."""
        layouts = [inspect("the weights", array)[1] for array in self._stored[1:] if array is not None]
        return sum(math.prod(layout.shape) * layout.dtype.bytes for layout in layouts)

    def dequantize(self) -> Array:
        """The weights as f32 numpy, with the columns in their own order. A checkpoint's bias is left out."""
        stored = self._stored.to_host()
        if (layer := layer_in(stored.scheme)) is None:
            return FORMATS[stored.scheme].decode(stored.w)
        if layer.experts:  # one at a time, since the decoding works in float64
            return np.stack([weight_of(expert).dequantize() for expert in unstacked(stored)])
        values = reference.dequantize(layer, stored.buffers).astype(np.float32, order="C")
        return values if stored.places is None else values.take(stored.places, axis=1)

    def to(self, device: Any) -> Weight:
        """The same weights on "cpu", "cuda", "cuda:N" or "sim", or as tensors on a `torch.device`.

        Tensors stay tensors wherever torch can hold them. Other arrays become numpy's or ptxgen's.
        """
        return weight_of(self._stored.map(lambda array: moved(array, device)))

    def __getitem__(self, index: Any) -> Weight:
        """Some rows of each matrix, with no copy: `w[:, :n]` and `w[:, n:]`, or `w[:, ::2]` and `w[:, 1::2]`.

        These are how `ops.moe` takes the gate and the up of a fused array. For one matrix, write `w[:n]`.
        """
        stored, whole = self._stored, (slice(None),) * (len(self.shape) - 2)
        *matrices, rows = index if isinstance(index, tuple) and index else (index,)
        if not all(isinstance(each, slice) for each in (*matrices, rows)) or tuple(matrices) != whole:
            raise UsageError(
                f"a Weight {self.shape} is sliced only by rows, as in w[{':, ' * len(whole)}:16]."
            )
        picked = range(*rows.indices(self.shape[-2]))
        layer = layer_in(stored.scheme)
        if not picked or picked.step < 0:
            raise UsageError(
                f"a slice of a Weight has at least one row, in their order, but this has {picked}."
            )
        if layer and (len(picked) % 16 or picked.start % 16 >= picked.step):
            raise UsageError(
                f"a slice of these weights takes whole 16s of rows, not {picked}. Use shard_rows."
            )
        rows = slice(picked.start, picked[-1] + 1, picked.step)
        arrays = {name: getattr(stored, name) for name in ROW_AXES}
        views = {
            n: a[(*whole, *[slice(None)] * ROW_AXES[n], rows)] for n, a in arrays.items() if a is not None
        }
        if layer:
            keeps_blocks = picked.step == 1 and picked.start % layer.block == 0
            views["scheme"] = _resized(stored.scheme, len(picked), keeps_blocks)
        return weight_of(stored._replace(**views))

    def __repr__(self) -> str:
        return f"Weight({self._stored.scheme!r}, shape={self.shape})"


def stored_in(weight: Weight, format: str | None = None) -> Stored:
    """Give what a `Weight` holds. `format` is an op's argument of that name, which must be left out."""
    if format is not None:
        raise UsageError("a Weight knows its own format, so leave that argument out.")
    return weight._stored


def weight_of(stored: Stored) -> Weight:
    """Wrap arrays as a `Weight` without checking them. A kernel checks each array that it is given."""
    weight = object.__new__(Weight)
    weight._stored = stored
    return weight


def layer_in(scheme: str) -> Layer | None:
    """The layer that a scheme describes, or None if the scheme is a format's name."""
    return _parse_layer(scheme) if "=" in scheme else None


_parse_layer = lru_cache(maxsize=1024)(Layer.parse)


@lru_cache(maxsize=1024)
def _resized(scheme: str, n: int, keeps_blocks: bool) -> str:
    """Give a scheme `n` rows. The tables have an entry for each row, so `block` can safely become 1."""
    layer = Layer.parse(scheme)
    return scheme_of(replace(layer, n=n, block=layer.block if keeps_blocks else 1))


def parse_scheme(scheme: object) -> WeightFormat | Layer:
    if isinstance(scheme, WeightFormat) or (
        isinstance(scheme, str) and "=" not in scheme and "{" not in scheme
    ):
        return parse_format(scheme)
    layer = Layer.parse(scheme)
    if layer.bias or layer.output != "auto":
        raise UsageError("a scheme has no bias or output. Give the op a bias, or an out_dtype.")
    return layer


def scheme_of(layer: Layer) -> str:
    """Spell a layer as a scheme. f16 and bf16 share one packing, so the op settles x's and y's types."""
    activations = layer.activations if layer.scales_x else "f16"
    return str(replace(layer, activations=activations, output="auto", bias=False))


def stacked(experts: Sequence[Stored]) -> Stored:
    """Stack layers on the host along an axis of experts. Any that lacks zero points or an order gets them."""
    if all(each.order is not None and each.places.shape == experts[0].places.shape for each in experts):
        k = max(len(each.order) for each in experts)
        experts = [_padded(each, k) for each in experts]
    layers = [Layer.parse(expert.scheme) for expert in experts]
    layer = next((each for each in layers if each.zeros != "none"), layers[0])
    if any(each.experts for each in layers):
        raise UsageError("these tensors have an axis of experts already, so pass their dict, not a list.")
    for each in layers:
        if each not in (layer, replace(layer, zeros="none")):
            raise UsageError(f"the experts must be alike, but one is {layer} and another {each}.")
    columns: dict[str, Any] = {}
    for name in Stored._fields[1:]:
        arrays = [getattr(expert, name) for expert in experts]
        if (model := next((array for array in arrays if array is not None), None)) is not None:
            neutral = (
                np.arange(layer.k, dtype=np.int32) if name in ("order", "places") else np.zeros_like(model)
            )
            join = np.concatenate if name == "tensor_scale" else np.stack
            columns[name] = join([neutral if array is None else array for array in arrays])
    return Stored(scheme_of(replace(layer, experts=len(experts))), **columns)


def _kind(scheme: str) -> object:
    """Give what the parts of a concatenation must share. A symmetric part counts as having zeros of 0."""
    layer = layer_in(scheme)
    if layer is None:
        return scheme
    zeros = "none" if layer.zeros == "int8" else layer.zeros
    return replace(layer, n=1, block=1, zeros=zeros, modest_scales=False)


def _joined(parts: Sequence[Stored], alternate: bool) -> Stored:
    """Join weights of one kind, on the host, into one matrix with all their rows."""
    first, counts = parts[0], [part.w.shape[-2] for part in parts]
    for name, what in (("order", "act-order"), ("tensor_scale", "tensor_scale")):
        if not all(np.array_equal(getattr(part, name), getattr(first, name)) for part in parts):
            raise UsageError(f"one matrix has one {what}, but these parts differ in theirs.")

    def join(arrays: Sequence[Array], axis: int) -> Array:
        if not alternate:
            return np.concatenate(arrays, axis)
        shape = list(arrays[0].shape)
        shape[axis] = sum(counts)
        return np.stack(arrays, axis).reshape(shape)

    def table(name: str, length: int) -> Array | None:
        """Join a table along its last axis, and pad that to `length`. A part without one gets zeros."""
        tables = [getattr(part, name) for part in parts]
        if (model := next((each for each in tables if each is not None), None)) is None:
            return None
        filled = [
            np.zeros((*model.shape[:-1], n), model.dtype) if each is None else each[..., :n]
            for each, n in zip(tables, counts, strict=True)
        ]
        return np.pad(join(filled, -1), [*[(0, 0)] * (model.ndim - 1), (0, length - sum(counts))])

    stored = first._replace(w=join([part.w for part in parts], -2))
    if not (layers := [layer for part in parts if (layer := layer_in(part.scheme))]):
        return stored
    layer = next((each for each in layers if each.zeros != "none"), layers[0])
    layer = replace(layer, n=sum(counts), block=1, modest_scales=all(each.modest_scales for each in layers))
    tables = {name: table(name, layer.padded_n) for name in ("scales", "zeros")}
    return stored._replace(scheme=scheme_of(layer), bias=table("bias", layer.n), **tables)


def _padded(stored: Stored, k: int) -> Stored:
    """Pad a layer to `k` stored columns, since the experts' act-order shards differ in length."""
    layer = replace(Layer.parse(stored.scheme), k=k)

    def longer(table: Array | None) -> Array | None:
        return None if table is None else np.pad(table, ((0, layer.groups(layer.group) - len(table)), (0, 0)))

    return stored._replace(
        scheme=scheme_of(layer),
        w=np.pad(stored.w, ((0, 0), (0, layer.padded_k * layer.w.bits // 8 - stored.w.shape[1]))),
        scales=longer(stored.scales),
        zeros=longer(stored.zeros),
        order=np.pad(stored.order, (0, k - len(stored.order)), constant_values=-1),
    )


def unstacked(stored: Stored) -> list[Stored]:
    """Split a layer on the host into views of its experts."""
    layer = Layer.parse(stored.scheme)
    one = stored._replace(scheme=scheme_of(replace(layer, experts=0)))
    return [one.map(itemgetter(expert)).map(np.atleast_1d) for expert in range(layer.experts)]


def surveyed(stored: Stored) -> Stored:
    """Set `modest_scales` if the e8m0 scales are in its range, as trained ones are. That speeds up MXFP4."""
    layer = Layer.parse(stored.scheme)
    if layer.scales != "e8m0":
        return stored
    used = np.flatnonzero(np.bincount(on_host("scales", stored.scales).view(np.uint8).reshape(-1))[1:]) + 1
    is_modest = used.size > 0 and used[0] in _MODEST_EXPONENTS and used[-1] in _MODEST_EXPONENTS
    return stored._replace(scheme=scheme_of(replace(layer, modest_scales=bool(is_modest))))


def _on_host(tensors: Mapping[str, Any]) -> dict[str, Array]:
    return {name: on_host(str(name), tensor) for name, tensor in tensors.items() if tensor is not None}


def _from_packed(packed: Packed) -> Stored:
    stored = Stored(scheme_of(packed.layer), **packed.buffers)
    if packed.order is None:
        return stored
    return stored._replace(order=packed.order.astype(np.int32), places=inverse_order(packed.order))


def _shape(array: Any) -> tuple[int, ...]:
    """An array that is known only through DLPack has no `shape`."""
    return tuple(array.shape) if hasattr(array, "shape") else inspect("rows", array)[1].shape
