"""The GEMM in numpy, inputs to check it on, and the error to allow."""

from typing import Any

import numpy as np

from ptxgen.dtypes import Array, s8, s32
from ptxgen.registry.gemm.problem import Gemm
from ptxgen.samples import random_array


def reference(p: Gemm, a: Array, b: Array, **inputs: Any) -> dict[str, Array]:
    a = (a.swapaxes(-1, -2) if p.transpose_a else a).astype(np.float64, copy=False)
    b = (b.swapaxes(-1, -2) if p.transpose_b else b).astype(np.float64, copy=False)
    if p.gather:
        indices = inputs["indices"]
        a = np.vstack([a, np.zeros(p.k)])[np.where((indices >= 0) & (indices < len(a)), indices, -1)]
    group_of_row = None
    if p.groups:
        group_of_row = np.searchsorted(inputs["offsets"][1:-1], np.arange(len(a)), side="right")
        product = np.vstack([a[group_of_row == group] @ b[group] for group in range(p.groups)])
    else:
        product = a @ b
    if p.result == s32:
        return dict.fromkeys(p.tail.outputs, product.astype(np.int64).astype(np.int32))
    return p.tail.reference(product, inputs, group_of_row)


def sample(p: Gemm, rng: np.random.Generator) -> dict[str, Any]:
    inputs: dict[str, Any] = dict(p.tail.sample(rng))
    if p.groups:
        inner = np.sort(rng.integers(0, p.m + 1, p.groups - 1))
        inputs["offsets"] = np.array([0, *inner, p.m], p.index_dtype.numpy)
    if p.gather:
        inputs["a"] = random_array(rng, p.dtype, (p.m // 2 + 1, p.k))
        inputs["indices"] = rng.integers(0, len(inputs["a"]), p.m, np.int32).astype(p.index_dtype.numpy)
    return inputs


def limit(p: Gemm) -> dict[str, float]:
    from ptxgen.checking import BF16_LIMIT, EXACT, F16_LIMIT, f32_limit

    if p.result == s32:
        return dict.fromkeys(p.tail.outputs, EXACT)
    is_fp8 = p.dtype.bits == 8 and p.dtype != s8
    return p.tail.limits(p.result, BF16_LIMIT if is_fp8 else F16_LIMIT if p.tf32 else f32_limit(p.k))
