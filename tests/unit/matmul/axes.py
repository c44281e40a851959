"""The matmul's axes, and a kernel for any choice on each."""

from dataclasses import dataclass, replace

import ptxgen
from ptxgen.dtypes import f16
from ptxgen.epilogue import Epilogue
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.inputs import Activations, GlobalMatrix
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.variants.family import matmul_family

LAYOUTS = {
    "dense": RowLayout(),
    "gathered": RowLayout(gathered=True),
    "batched": RowLayout("batched", 2),
    "grouped": RowLayout("grouped", 3),
    "gathered groups": RowLayout("grouped", 3, gathered=True),
    "masked": RowLayout("masked", 2),
}
ROUTED = RowLayout("routed", 3, top_k=2)


@dataclass(frozen=True)
class Described:
    matmul: Matmul


def half_rows(k):
    return Activations(GlobalMatrix("x", f16, k), "f16")


def kernel_of(w, config, layout=LAYOUTS["dense"], *, x=None, m=19, epilogue="acc + bias", **more):
    """For sm_90a, which has every main loop, unless `more` names another target."""
    target = more.pop("target", "sm_90a")
    p = Matmul(m=m, x=x or half_rows(w.k), w=w, epilogue=Epilogue(epilogue), result=f16, rows=layout)
    p = replace(p, config=GemmConfig.parse(config), **more)
    variant = ptxgen.Variant("Composed", matmul_family(Described), [], "y = x @ w.T", config, {"matmul": p})
    return ptxgen.build(variant, target=target)
