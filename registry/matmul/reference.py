"""Any matmul in numpy, inputs to check it on, and the error to allow."""

from typing import Any

import numpy as np

from ptxgen.blocks import q8
from ptxgen.checking.samples import random_array
from ptxgen.dtypes import Array, s32, u8
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.quantize import activations
from ptxgen.registry.quantize.packing import E2M1, E8M0_BIAS
from ptxgen.registry.quantize.reference import nibbles

_NO_MATRIX = -1
_SPREADS = {"s8": 74.0, "s4": 4.6, "e2m1": 3.0}
"""The root mean square of a type's samples, where it is not 1."""


def reference(p: Matmul, **inputs: Any) -> dict[str, Array]:
    """Multiply in numpy. Rows that the kernel leaves unwritten are NaN, and routed rows of no expert 0."""
    x, layout, outputs = _rows_of_x(p, inputs), p.rows, dict[str, Array]()
    matrices = _matrix_of_each_row(p, x, inputs)
    for w, epilogue in p.projections:
        if layout.kind == "summed":
            product = _weighted_sum(p, x, inputs)
        elif matrices is None:
            product = w.multiply(x, inputs)
        else:
            product = np.zeros((*matrices.shape, w.n))
            for index in np.setdiff1d(matrices, [_NO_MATRIX]):
                own = matrices == index
                product[own] = w.multiply(x[own], {name: inputs[name][index] for name in w.names})
        if p.result == s32:
            return dict.fromkeys(epilogue.outputs, product.astype(np.int64).astype(np.int32))
        groups = None if matrices is None or layout.y_has_leading_axis else matrices.clip(0)
        outputs |= epilogue.reference(product, inputs, groups)
    if matrices is None or not layout.has_unused_tiles:
        return outputs
    for name, y in outputs.items():
        unmet = (matrices if y.ndim == matrices.ndim else matrices[..., None]) < 0
        outputs[name] = np.where(unmet, np.nan, y)
    return outputs


def _weighted_sum(p: Matmul, x: Array, inputs: dict[str, Any]) -> Array:
    ids, total = inputs["ids"], np.zeros((x.shape[1], p.w.n))
    for index in np.intersect1d(ids, range(p.rows.matrices)):
        routing = np.where(ids == index, inputs["weights"], 0).sum(-1)
        product = p.w.multiply(x[index, routing != 0], {name: inputs[name][index] for name in p.w.names})
        product += inputs["matrix_bias"][index] if p.rows.bias_dtype else 0
        total[routing != 0] += product * routing[routing != 0, None]
    return total


def _rows_of_x(p: Matmul, inputs: dict[str, Any]) -> Array:
    """Give x in float64, with scales and any norm applied, and with one row for each row of the product."""
    values, scales, k = p.x.values, p.x.scales, p.w.k
    x: Array = inputs[values.name] if values.k_major else inputs[values.name].swapaxes(-1, -2)
    factors = inputs[scales.name] if scales else None
    if p.x.codes:
        converted = activations.reference(activations.Quantize(k=k, to=p.x.codes, group=p.x.group), x)
        x, factors = converted["codes"], converted["scales"]
    if p.x.bits == 4:
        x = E2M1[nibbles(x)] if p.x.mma_type == "e2m1" else (nibbles(x) ^ 8) - 8.0
    x = x.astype(np.float64, copy=False)
    if scales and scales.dtype == u8:
        factors = np.exp2(inputs[scales.name] - float(E8M0_BIAS))
    if factors is not None:
        x = x * factors[..., np.arange(k) // (p.x.group or k)].astype(np.float64)
    if p.x.norm:
        x = x * inputs["gamma"] / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + p.x.norm.epsilon)
    if p.gemv.arithmetic == "dp4a" and not scales:
        x = q8.dequantise_array(*q8.quantise_array(x))
    if p.rows.gathered:
        indices = inputs["indices"]
        x = np.vstack([x, np.zeros(k)])[np.where((indices >= 0) & (indices < len(x)), indices, -1)]
    if p.rows.kind == "chosen":
        return np.broadcast_to(x, (p.rows.matrices, *x.shape))
    return x.repeat(p.rows.top_k, axis=0) if p.rows.kind == "routed" else x


def _matrix_of_each_row(p: Matmul, x: Array, inputs: dict[str, Any]) -> Array | None:
    kind, count = p.rows.kind, p.rows.matrices
    if kind in ("dense", "summed"):
        return None
    rows = np.arange(x.shape[-2])
    if p.rows.y_has_leading_axis:
        used = inputs["counts"][:, None] if kind == "masked" else len(rows)
        own = np.arange(len(x))[:, None]
        meets = (inputs["ids"] == own[..., None]).any(-1) if kind == "chosen" else rows < used
        return np.where(meets, own, _NO_MATRIX)
    if kind == "routed":
        found = inputs["ids"].reshape(-1)
    else:
        found = np.searchsorted(np.maximum.accumulate(inputs["offsets"]), rows, side="right") - 1
    return np.where((found >= 0) & (found < count), found, _NO_MATRIX)


def sample(p: Matmul, rng: "np.random.Generator") -> dict[str, Any]:
    """Draw inputs in which every row meets a matrix, since a check wants the whole output written."""
    layout, x, inputs = p.rows, p.x, dict[str, Any]()
    for w, epilogue in p.projections:
        inputs |= w.sample(rng, (layout.matrices,) if layout.matrices else ())
        inputs |= epilogue.sample(rng)
    rows, index_type = p.m // 2 + 1 if layout.gathered else p.m, layout.index_dtype.numpy
    if x.scales:
        axes = [*[layout.matrices] * layout.x_has_leading_axis, rows] if layout.size_name else []
        shape = (*axes, x.scales.depth)
        sizes = rng.uniform(0.5, 2, shape) / _SPREADS.get(x.mma_type, 1)
        stored = np.rint(np.log2(sizes)) + E8M0_BIAS if x.scales.dtype == u8 else sizes
        inputs[x.scales.name] = stored.astype(x.scales.dtype.numpy)
    if layout.kind == "grouped":
        inner = np.sort(rng.integers(0, p.m + 1, layout.matrices - 1))
        inputs["offsets"] = np.array([0, *inner, p.m], index_type)
    elif layout.kind == "masked":
        inputs["counts"] = np.full(layout.matrices, p.m, np.int32)
    elif layout.kind == "routed":
        inputs["ids"] = rng.integers(0, layout.matrices, (p.m, layout.top_k), np.int32).astype(index_type)
    elif layout.is_unsorted:
        ids = np.resize(rng.permutation(layout.matrices), (p.m, layout.top_k))
        inputs["ids"] = ids.astype(index_type)
    if layout.kind == "chosen":  # Most rows stay as they were, which the reference marks by NaN.
        for name, output in p.epilogue.graph.outputs.items():
            shape = layout.matrices, p.m, p.w.n // output.span
            inputs[name] = np.full(shape, np.nan, (output.dtype or p.result).numpy)
    if layout.gathered:
        inputs[x.values.name] = random_array(rng, x.values.dtype, (rows, x.values.depth))
        inputs["indices"] = rng.integers(0, rows, p.m, np.int32).astype(index_type)
    return inputs


def limit(p: Matmul) -> dict[str, float]:
    from ptxgen.checking import BF16_LIMIT, EXACT, F16_LIMIT, f32_limit

    if p.result == s32:
        return dict.fromkeys(p.epilogue.outputs, EXACT)
    limits: dict[str, float] = {}
    for w, epilogue in p.projections:
        products = F16_LIMIT if w.rounds or p.x.mma_type == "tf32" else f32_limit(w.k)
        is_coarse = (
            (p.x.is_fp8 and not p.x.is_block_scaled)
            or p.f16_accumulators
            or (w.rounds and w.mma_type == "bf16")
        )
        limits |= epilogue.limits(p.result, BF16_LIMIT if is_coarse else products)
    return limits
