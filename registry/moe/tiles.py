"""The configurations for the experts' products."""

from collections.abc import Iterator
from dataclasses import replace

from ptxgen.errors import UnsupportedError
from ptxgen.registry.matmul import heuristics
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.mainloops import simt
from ptxgen.registry.matmul.mainloops.streaming import blocks
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rules import is_valid
from ptxgen.targets import Target


def configurations(p: Matmul, target: Target) -> list[GemmConfig]:
    """The valid ones that are worth considering, the most promising first."""
    valid = [c for c in _shapes(p, target) if heuristics.fits(p, c, target)]
    if not valid:
        raise UnsupportedError(f"no main loop takes these experts on {target}.")
    return valid


def _shapes(p: Matmul, target: Target) -> Iterator[GemmConfig]:
    rows = p.m if p.rows.is_unsorted else min(2 * p.m // p.rows.matrices, 128)
    height = next(h for h in (8, 16, 32, 64, 128) if h >= rows)
    if isinstance(p.w, BlockWeights) and p.rows.kind == "chosen":
        yield blocks.config(p.m)
    for k in (256, 128, 64):
        for n, ctas in ((64, 3), (128, 1)):
            c = GemmConfig("wgmma", height, n, k, swap=True, blocks=ctas)
            if p.rows.is_ragged:
                c = replace(c, trim=height > 16)
            if p.rows.kind == "summed":
                c = replace(c, split_k=8, scheduler="in_cluster")
            if is_valid(p, c, target):
                yield heuristics.with_stages(p, c, target)
    for k in (256, 128, 64):
        yield GemmConfig("mma", max(min(height, 64), 16), 64, k, 3, max(min(height, 32), 16), 16)
    yield simt.config(p.m if p.rows.is_unsorted else 8)
