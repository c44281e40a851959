"""A packed layer in numpy: its exact weights, and random layers to check kernels on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ptxgen.checking.samples import random_array
from ptxgen.dtypes import Array
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.packing import E2M1, E8M0_BIAS

SPREADS = {f"int{bits}": 2**bits / 12**0.5 for bits in range(1, 9)} | {"int8": 74.0, "int4": 4.6, "e2m1": 3.0}
"""The root mean square of a type's samples, where it is not 1."""


def nibbles(pairs: Array) -> Array:
    return np.stack([pairs % 16, pairs // 16], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def along_k(layer: Layer, table: Array, group: int) -> Array:
    return table[..., np.arange(layer.k) // (group or layer.k)].astype(np.float64)


def _codes(layer: Layer, w: Array) -> Array:
    """Unpack each weight's code into a byte of its own."""
    bits, width, run, k = layer.w.bits, layer.x.bits, layer.w.run, np.arange(layer.k)
    elements = nibbles(w) if width == 4 else np.ascontiguousarray(w).view(f"<u{width // 8}")
    field, element = divmod(k % run, 128 // width)
    first, at = (k - k % run) * bits + field * bits // width * 128, (field * bits % width).astype(np.uint8)
    last = first + 128 * (at + bits > width)
    low, high = (elements.take(start // width + element, axis=-1) for start in (first, last))
    return np.asarray((low >> at | high << 1 << width - 1 - at) & (1 << bits) - 1, np.uint8)


def dequantize(layer: Layer, buffers: Mapping[str, Any]) -> Array:
    """The weights `[n, k]`, in float64, from the buffers that `pack` made."""
    codes = _codes(layer, buffers["w"])
    half = 1 << layer.w.bits - 1
    if layer.w.mantissa:
        values = (E2M1[codes] if layer.w.bits == 4 else codes.view(layer.w.stored.numpy)).astype(np.float64)
    else:
        values = (codes if layer.stores_unsigned else codes ^ half) - float(half)

    def table(name: str) -> Array:
        return along_k(layer, buffers[name][..., : layer.n].swapaxes(-1, -2), layer.group)

    if layer.zeros != "none":
        values -= table("zeros")
    if layer.scales != "none":
        values *= np.exp2(table("scales") - E8M0_BIAS) if layer.scales == "e8m0" else table("scales")
    if layer.tensor_scale:
        values *= buffers["tensor_scale"].reshape(*layer.matrices, 1, 1)
    return values


def plain_arrays(layer: Layer, rng: "np.random.Generator") -> dict[str, Any]:
    """Random arguments for `pack`, scaled so that y is of the order of 1 where the layer allows."""
    shape, half = (*layer.matrices, layer.n, layer.k), 1 << layer.w.bits - 1
    table = (*layer.matrices, cdiv(layer.n, layer.block), layer.groups(layer.group))
    size = 1 / (SPREADS.get(layer.weights, 1) * layer.k**0.5)
    arrays: dict[str, Any] = {}
    if layer.weights == "e2m1":
        arrays["weights"] = rng.choice(E2M1, shape)
    elif layer.w.mantissa:
        arrays["weights"] = random_array(rng, layer.w.stored, shape)
    else:
        arrays["weights"] = rng.integers(-half, half, shape, np.int8)
    if layer.scales == "uint8":
        arrays["scales"] = rng.integers(0, 256, table)
    elif layer.scales == "e8m0":
        arrays["scales"] = np.exp2(rng.integers(-2, 3, table) + round(np.log2(size)))
    elif layer.scales == "e4m3":
        arrays["scales"] = rng.integers(8, 16, table) * np.exp2(rng.integers(-9, -5, table))
    elif layer.scales != "none":
        arrays["scales"] = rng.uniform(0.5, 2, table) * size
    if layer.zeros != "none":
        arrays["zeros"] = (rng.integers if layer.zeros == "int8" else rng.uniform)(-half, half, table)
    if layer.tensor_scale:
        left_over = size / np.mean(arrays.get("scales", 1))
        arrays["tensor_scale"] = rng.uniform(0.5, 2, layer.matrices) * left_over
    if layer.bias:
        arrays["bias"] = rng.standard_normal(shape[:-1])
    return arrays
