"""The GEMV's reference, samples and limits serve, since the product and its buffers are the same."""

from dataclasses import replace
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.formats import FORMATS
from ptxgen.registry.gemv import reference as gemv
from ptxgen.registry.qgemm.problem import QuantizedGemm
from ptxgen.registry.qgemm.repacked import prepare


def reference(p: QuantizedGemm, **inputs: Any) -> dict[str, Array]:
    if p.interleaved:
        inputs["w"] = inputs["w"].swapaxes(0, 1).reshape(p.n, -1)
    return gemv.reference(p.as_gemv, **inputs)


def sample(p: QuantizedGemm, rng: "np.random.Generator") -> dict[str, Any]:
    return gemv.sample(p.as_gemv, rng)


def sample_repacked(p: QuantizedGemm, rng: "np.random.Generator") -> dict[str, Any]:
    inputs = sample(replace(p, format=FORMATS["q4_k"]), rng)
    return {**inputs, "w": prepare(p, inputs["w"])}


def limit(p: QuantizedGemm) -> dict[str, float]:
    return gemv.limit(p.as_gemv)
