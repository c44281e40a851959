"""The mixed-precision GEMM in numpy, inputs to check it on, and the error to allow."""

from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.registry.mixed.problem import MixedGemm
from ptxgen.registry.quantize.packing import pack
from ptxgen.registry.quantize.reference import SPREADS, along_k, dequantize, nibbles, plain_arrays
from ptxgen.samples import random_array


def reference(p: MixedGemm, x: Array, w: Array, **inputs: Any) -> dict[str, Array]:
    """Rows of no expert, which the kernel leaves as they were, are NaN."""
    layer = p.layer
    if layer.activations == "int4":
        x = (nibbles(x) ^ 8) - 8.0
    if layer.scales_x:
        x = x * along_k(layer, inputs["x_scales"], layer.x_group)
    if p.gathers:
        indices = inputs["indices"]
        x = np.vstack([x, np.zeros(layer.k)])[np.where((indices >= 0) & (indices < len(x)), indices, -1)]
    weights, rows = dequantize(layer, inputs | {"w": w}).swapaxes(-1, -2), np.arange(x.shape[-2])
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


def sample(p: MixedGemm, rng: "np.random.Generator") -> dict[str, Any]:
    """Every row has an expert, since a check wants all of its output written."""
    layer = p.layer
    inputs: dict[str, Any] = {**p.tail.sample(rng), **pack(layer, **plain_arrays(layer, rng))}
    rows = (*p.batch, p.m // 2 + 1 if p.gathers else p.m)
    if layer.scales_x:
        scales = rng.uniform(0.5, 2, (*rows, layer.groups(layer.x_group))) / SPREADS.get(layer.activations, 1)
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
