"""The GEMV in numpy, and how near a kernel must come to it."""

from typing import Any

import numpy as np

from ptxgen.blocks import q8
from ptxgen.dtypes import Array
from ptxgen.formats import QuantizedFormat, WeightFormat
from ptxgen.registry.gemv.parameters import Gemv

_WEIGHTS_AT_ONCE = 1 << 20


def reference(p: Gemv, **inputs: Any) -> dict[str, Array]:
    x = q8.dequantise_array(inputs["xq"], inputs["x_scale"]) if p.takes_q8 else inputs["x"]
    if p.norm:
        x = x * inputs["gamma"] / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + p.epsilon)
    if p.arithmetic == "dp4a" and not p.takes_q8:
        x = q8.dequantise_array(*q8.quantise_array(x))
    outputs: dict[str, Array] = {}
    for projection in p.projections:
        products = [_times(x, inputs[name], projection.format) for name in projection.weights]
        paired = np.stack(products, axis=-1).reshape(*x.shape[:-1], projection.n * len(products))
        outputs |= projection.epilogue.reference(paired, inputs)
    return outputs


def _times(x: Array, w: Array, format: WeightFormat) -> Array:
    """A few rows at a time, since a large matrix is many times larger in float64."""
    if w.dtype == np.float64:  # plain weights arrive so
        return np.asarray(x @ w.T)
    step = max(1, _WEIGHTS_AT_ONCE // x.shape[-1])
    parts = [x @ format.decode(w[i : i + step]).astype(np.float64).T for i in range(0, len(w), step)]
    return np.concatenate(parts, axis=-1)


def sample(p: Gemv, rng: "np.random.Generator") -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for projection in p.projections:
        inputs |= {name: projection.format.random(rng, projection.n, p.k) for name in projection.weights}
        inputs |= projection.epilogue.sample(rng)
    return inputs


def limit(p: Gemv) -> dict[str, float]:
    from ptxgen.checking import F16_LIMIT, f32_limit

    limits: dict[str, float] = {}
    for projection in p.projections:
        sums = F16_LIMIT if isinstance(projection.format, QuantizedFormat) else f32_limit(p.k)
        limits |= projection.epilogue.limits(p.dtype, at_least=sums)
    return limits
