"""Nothing that the ops pick for the sweep's cases spills. `PTXGEN_SWEEP_SEED` draws other cases."""

import os
from dataclasses import replace

import numpy as np
import pytest

import ptxgen
from benchmarks.sweep.cases import SweepCase
from benchmarks.sweep.matmul import MATMUL_FAMILIES, SCHEMES
from benchmarks.sweep.moe import MOE_FAMILIES, split_kind
from ptxgen import Weight, ops
from ptxgen.dtypes import bf16
from ptxgen.registry.ops import dispatch
from ptxgen.registry.ops.placeholders import Placeholder
from ptxgen.registry.quantize.weight import layer_in, scheme_of, stored_in, weight_of
from ptxgen.runtime.plan import inspect
from tests.ptxas.test_gemm import assembles_cleanly

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("PTXGEN_SWEEP_SEED", 0))
COUNTS = {"gguf": 42, "scaled": 42, "fp8": 14, "bf16": 14}
CASES = [case for family in MATMUL_FAMILIES for case in family.cases(SEED, COUNTS[family.name])]
CASES += [SweepCase(f"int{bits}", (m, 4096, 14336)) for bits, m in ((1, 32), (3, 1), (5, 100), (7, 2048))]
LAYERS = [
    (split_kind(case.kind)[1], case.sizes) for family in MOE_FAMILIES for case in family.cases(SEED, 27)
]
TOKENS = 1, 8, 64, 2048, 4096
LAYERS += [(kind, (tokens, 128, 8, 2048, 768)) for kind in ("q4_k", "q6_k", "mxfp4") for tokens in TOKENS]


def resized(array, *shape):
    """A placeholder, since a case's real arrays take up to gigabytes."""
    return Placeholder.dense(inspect("", array)[1], shape)


def weight_for(kind, n, k, *experts):
    scheme = SCHEMES.get(kind) or (kind if kind in ptxgen.FORMATS else f"weights={kind},group=128")
    if kind in ptxgen.FORMATS:
        row = ptxgen.FORMATS[kind].random(np.random.default_rng(0), 1, k)
        return Weight(resized(row, *experts, n, row.shape[1]), kind)
    row = stored_in(Weight.quantize(np.ones((1, k)), scheme))
    layer = replace(layer_in(row.scheme), n=n, experts=sum(experts))
    table = *experts, len(row.scales), layer.padded_n
    shapes = {
        "w": (*experts, n, row.w.shape[1]),
        "scales": table,
        "zeros": table,
        "tensor_scale": experts or (1,),
    }
    arrays = {name: resized(array, *shapes[name]) for name, array in row.buffers.items() if array is not None}
    return weight_of(row._replace(scheme=scheme_of(layer), **arrays))


@pytest.fixture
def hopper(monkeypatch):
    """A device for dry runs, which note their kernels in `dispatch._pinned`."""
    monkeypatch.setattr(dispatch, "_pinned", {})
    return ptxgen.Simulator(capability=(9, 0))


def require_clean_picks():
    assert dispatch._pinned
    for name, parameters, target in dispatch._pinned:
        assert target.name == "sm_90a"
        assembles_cleanly(ptxgen.build(name, target=target, **dict(parameters)))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_product_spills(case, hopper):
    m, n, k = case.sizes
    dtype = np.float32 if case.kind in ptxgen.FORMATS and case.kind != "bf16" else bf16.numpy
    x = resized(np.zeros(1, dtype), m, k)
    ops.linear(x, weight_for(case.kind, n, k), constant_weights=m % 4 > 0, device=hopper)
    require_clean_picks()


@pytest.mark.parametrize("kind, sizes", LAYERS, ids=str)
def test_no_layer_of_experts_spills(kind, sizes, hopper):
    tokens, experts, top_k, hidden, ffn = sizes
    x = resized(np.zeros(1, bf16.numpy), tokens, hidden)
    routing = [resized(np.zeros(1, dtype), tokens, top_k) for dtype in (np.int32, np.float32)]
    up, down = weight_for(kind, ffn, hidden, experts), weight_for(kind, hidden, ffn, experts)
    ops.moe(x, *routing, up, up, down, device=hopper)
    require_clean_picks()
