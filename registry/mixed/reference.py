"""The mixed-precision GEMM in numpy, inputs to check it on, and the error to allow."""

from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.registry.mixed.packing import E2M1, E8M0_BIAS, pack
from ptxgen.registry.mixed.problem import Layer, MixedGemm
from ptxgen.samples import random_array

_SPREADS = {"int8": 74.0, "int4": 4.6, "e2m1": 3.0}
"""The root mean square of a type's samples, where it is not 1."""


def reference(p: MixedGemm, x: Array, w: Array, **inputs: Any) -> dict[str, Array]:
    """Rows of no expert, which the kernel leaves as they were, are NaN."""
    layer = p.layer
    if layer.activations == "int4":
        x = (_nibbles(x) ^ 8) - 8.0
    if layer.scales_x:
        x = x * _along_k(layer, inputs["x_scales"], layer.x_group)
    if p.gathers:
        indices = inputs["indices"]
        x = np.vstack([x, np.zeros(layer.k)])[np.where((indices >= 0) & (indices < len(x)), indices, -1)]
    weights, rows = _weights(layer, w, inputs).swapaxes(-1, -2), np.arange(x.shape[-2])
    if not layer.experts:
        return p.tail.reference(x @ weights, inputs)
    if p.groups:
        found = np.searchsorted(np.maximum.accumulate(inputs["offsets"]), rows, side="right") - 1
        experts = found.clip(0, p.groups - 1)
        product = np.vstack([x[experts == expert] @ weights[expert] for expert in range(p.groups)])
        results, is_written = p.tail.reference(product, inputs, experts), found == experts
    else:
        results, is_written = p.tail.reference(x @ weights, inputs), rows < inputs["counts"][:, None]
    return {name: np.where(is_written[..., None], y, np.nan) for name, y in results.items()}


def _nibbles(pairs: Array) -> Array:
    return np.stack([pairs % 16, pairs // 16], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def _along_k(layer: Layer, table: Array, group: int) -> Array:
    return table[..., np.arange(layer.k) // (group or layer.k)].astype(np.float64)


def _weights(layer: Layer, w: Array, inputs: dict[str, Any]) -> Array:
    fields, chunk, k = layer.x.bits // layer.w.bits, 128 // layer.w.bits, np.arange(layer.k)
    field, element = divmod(k % chunk, chunk // fields)
    codes = (_nibbles(w) if layer.w.bits == 4 else w)[..., k - k % chunk + element * fields + field]
    half = 1 << layer.w.bits - 1
    if layer.w.mantissa:
        values = (E2M1[codes] if layer.w.bits == 4 else codes.view(layer.w.stored.numpy)).astype(np.float64)
    else:
        values = (codes if layer.stores_unsigned else codes ^ half) - float(half)

    def table(name: str) -> Array:
        return _along_k(layer, inputs[name][..., : layer.n].swapaxes(-1, -2), layer.group)

    if layer.zeros != "none":
        values -= table("zeros")
    if layer.scales != "none":
        values *= np.exp2(table("scales") - E8M0_BIAS) if layer.scales == "e8m0" else table("scales")
    if layer.tensor_scale:
        values *= inputs["tensor_scale"].reshape(*layer.matrices, 1, 1)
    return values


def plain_arrays(layer: Layer, rng: "np.random.Generator") -> dict[str, Any]:
    """Random arguments for `pack`, scaled so that y is of the order of 1 where the layer allows."""
    shape, half = (*layer.matrices, layer.n, layer.k), 1 << layer.w.bits - 1
    table = (*layer.matrices, -(-layer.n // layer.block), layer.groups(layer.group))
    size = 1 / (_SPREADS.get(layer.weights, 1) * layer.k**0.5)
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


def sample(p: MixedGemm, rng: "np.random.Generator") -> dict[str, Any]:
    """Every row has an expert, since a check wants all of its output written."""
    layer = p.layer
    inputs: dict[str, Any] = {**p.tail.sample(rng), **pack(layer, **plain_arrays(layer, rng))}
    rows = (*p.batch, p.m // 2 + 1 if p.gathers else p.m)
    if layer.scales_x:
        scales = rng.uniform(0.5, 2, (*rows, layer.groups(layer.x_group))) / _SPREADS.get(
            layer.activations, 1
        )
        inputs["x_scales"] = scales.astype(np.float32)
    if p.gathers:
        inputs["x"] = random_array(rng, layer.x.stored, (*rows, layer.x_bytes // layer.x.stored.bytes))
        inputs["indices"] = rng.integers(0, rows[0], p.m, np.int32)
    if p.groups:
        inputs["offsets"] = np.array([0, *np.sort(rng.integers(0, p.m + 1, p.groups - 1)), p.m], np.int32)
    if p.is_masked:
        inputs["counts"] = np.full(p.batch, p.m, np.int32)
    return inputs


def limit(p: MixedGemm) -> dict[str, float]:
    from ptxgen.checking import BF16_LIMIT, f32_limit

    is_rough = p.computation.f16_sums or p.layer.has_fp8_x
    return p.tail.limits(p.layer.result, BF16_LIMIT if is_rough else f32_limit(p.layer.k))
