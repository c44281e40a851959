"""The quantised GEMMs in numpy. With one matrix, the product and its buffers are the GEMV's."""

from dataclasses import replace
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.epilogue import Epilogue
from ptxgen.formats import FORMATS
from ptxgen.registry.gemv import reference as gemv
from ptxgen.registry.qgemm.problem import QuantizedGemm
from ptxgen.registry.qgemm.repacked import prepare
from ptxgen.samples import random_array

_NO_EXPERT = -1


def reference(p: QuantizedGemm, **inputs: Any) -> dict[str, Array]:
    if p.interleaved:
        inputs["w"] = inputs["w"].swapaxes(0, 1).reshape(p.n, -1)
    return gemv.reference(p.as_gemv, **inputs)


def expert_gemm_reference(p: QuantizedGemm, x: Array, **inputs: Any) -> dict[str, Array]:
    """Rows of no expert, which the kernel leaves as they were, are NaN."""
    if p.routing == "indexed":
        indices = inputs["indices"]
        x = np.vstack([x, np.zeros(p.k)])[np.where((indices >= 0) & (indices < len(x)), indices, -1)]
    rows = np.arange(x.shape[-2])
    if p.is_masked:
        experts = np.where(rows < inputs["counts"][:, None], np.arange(p.experts)[:, None], _NO_EXPERT)
    else:
        experts = np.searchsorted(np.maximum.accumulate(inputs["offsets"]), rows, side="right") - 1
        experts[experts == p.experts] = _NO_EXPERT
    outputs = p.epilogue.reference(_routed(p, x, experts, inputs), inputs, None if p.is_masked else experts)
    return {name: np.where(experts[..., None] == _NO_EXPERT, np.nan, y) for name, y in outputs.items()}


def expert_gemv_reference(p: QuantizedGemm, x: Array, ids: Array, **inputs: Any) -> dict[str, Array]:
    ids = ids.reshape(-1)
    product = _routed(p, x if p.row_per_id else x.repeat(p.top_k, axis=0), ids, inputs)
    return p.epilogue.reference(product, inputs, np.where((ids >= 0) & (ids < p.experts), ids, 0))


def _routed(p: QuantizedGemm, x: Array, experts: Array, inputs: dict[str, Any]) -> Array:
    """Each row with its expert's weights, gate and up taking the columns in turn; or else zeros."""
    plain, product = replace(p.as_gemv, epilogue=Epilogue()), np.zeros((*experts.shape, p.columns))
    for expert in np.intersect1d(experts, range(p.experts)):
        own = experts == expert
        for i, name in enumerate(p.matrices):
            product[own, i :: len(p.matrices)] = gemv.reference(plain, x=x[own], w=inputs[name][expert])["y"]
    return product


def sample(p: QuantizedGemm, rng: "np.random.Generator") -> dict[str, Any]:
    inputs = gemv.sample(replace(p.as_gemv, n=p.n * max(p.experts, 1)), rng)
    return inputs | {name: inputs[name].reshape(*p.expert_axis, p.n, -1) for name in p.matrices}


def sample_repacked(p: QuantizedGemm, rng: "np.random.Generator") -> dict[str, Any]:
    inputs = sample(replace(p, format=FORMATS["q4_k"]), rng)
    return inputs | {"w": prepare(p, inputs["w"])}


def sample_expert_gemm(p: QuantizedGemm, rng: "np.random.Generator") -> dict[str, Any]:
    """Every row has an expert, since a check wants all of its output written."""
    inputs = sample(p, rng)
    if p.is_masked:
        return inputs | {"counts": np.full(p.experts, p.m, np.int32)}
    inputs["offsets"] = np.array([0, *np.sort(rng.integers(0, p.m + 1, p.experts - 1)), p.m], np.int32)
    if p.routing == "indexed":
        inputs["x"] = random_array(rng, p.dtype, (p.m // 2 + 1, p.k))
        inputs["indices"] = rng.integers(0, len(inputs["x"]), p.m, np.int32)
    return inputs


def sample_expert_gemv(p: QuantizedGemm, rng: "np.random.Generator") -> dict[str, Any]:
    inputs, ids = sample(p, rng), rng.integers(0, p.experts, (p.m, p.top_k), np.int32)
    return inputs | {"ids": ids.astype(p.index_dtype.numpy)}


def limit(p: QuantizedGemm) -> dict[str, float]:
    return gemv.limit(p.as_gemv)
