"""A small model of how long a configuration takes, which chooses one with no GPU and no timing."""

from functools import lru_cache

from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.problem import Gemm
from ptxgen.registry.gemm.space import configurations
from ptxgen.targets import Target


def estimate(p: Gemm, c: GemmConfig, target: Target) -> float:
    tiles = -(-p.m // c.tile_m) * -(-p.n // c.tile_n)
    return -(-tiles // 132) * (c.tile_m + 32) * (c.tile_n + 32) * (1 + c.splits)


def ranked(p: Gemm, target: Target) -> list[GemmConfig]:
    """The configurations, the most promising first."""
    return sorted(configurations(p, target), key=lambda config: estimate(p, config, target))


@lru_cache(maxsize=1024)
def pick(p: Gemm, target: Target) -> GemmConfig:
    return ranked(p, target)[0]
