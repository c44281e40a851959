"""Choosing a matmul's configuration, so that few kernels serve every count of rows."""

from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

from ptxgen.errors import UsageError
from ptxgen.registry.catalog import find_variant
from ptxgen.registry.ops.call import Call, size_class
from ptxgen.targets import Target, opt_in_target_for
from ptxgen.utils import plugins

Parameters: TypeAlias = tuple[tuple[str, Any], ...]

MAX_ROWS = 65535 * 16
"""The max rows of x in one product."""

ROW_LIMITS = (1 << 12, 1 << 16, MAX_ROWS, 1 << 24, (1 << 31) - 1)
"""A kernel is built for the first of these that holds the rows, so that it serves many counts."""

ROW_CLASSES = (
    *(1, 2, 4, 8, 16, 32),
    *range(64, 1024, 64),
    *range(1024, 4096, 256),
    *ROW_LIMITS[:3],
)
"""`ops.linear` changes its matmul kernel only just past these row counts, as `ops.warm_up` assumes."""

_ANCHORS = {
    "Gemm": (16, 32, 64, 128, 256, 512, 1024, 2048, 4096),
    "QuantizedGemm": (4, 8, 16, 32, 64, 128, 192, 256, 512, 2048),
    "MixedGemm": (8, 16, 32, 64, 128, 192, 256, 512, 1024, 2048, 4096),
}
"""The *anchors*: the row counts at which a configuration is chosen. A shape needs at most 12 kernels."""
_NEIGHBOURS = 3


def with_few_kernels(call: Call, name: str, problem: dict[str, Any], rows: int) -> dict[str, Any]:
    """Add `m` and `config` to a problem. Between anchors, take the best of the nearby anchors' configs."""
    gpu, others = getattr(call.device, "name", ""), tuple(item for item in problem.items() if item[0] != "m")
    typical = min(size_class(rows, ROW_CLASSES), ROW_LIMITS[0])
    config = opt_in(call, name, (*others, ("m", size_class(typical, _ANCHORS[name]))))
    config = config or _among_anchors(name, others, typical, call.target, gpu)
    is_one_pass = config.engine == "mma" and config.swap and rows <= config.tile_m
    return problem | {"m": config.tile_m if is_one_pass else size_class(rows, ROW_LIMITS), "config": config}


def opt_in(call: Call, name: str, parameters: Parameters) -> Any:
    """The configuration that `tune` checked and timed for this very card's own target, if there is one.

    The call then takes that target. Nothing else makes an op use instructions that have only been simulated.
    """
    if (target := opt_in_target_for(call.device.capability)) is None:
        return None
    from ptxgen.registry.tuning.winners import usual_tuning

    tuned = usual_tuning().config_on(call.device.name, find_variant(name), dict(parameters), target.name)
    if config := _if_valid(tuned, _matmul(name, parameters), target):
        call.target = target
    return config


@lru_cache(maxsize=1024)
def _among_anchors(name: str, others: Parameters, rows: int, target: Target, gpu: str) -> Any:
    from ptxgen.registry.matmul.heuristics import fastest
    from ptxgen.registry.matmul.short_cost import SMALL_M

    anchors = _ANCHORS[name]
    upper = size_class(min(rows, anchors[-1]), anchors)
    nearby = (
        [m for m in anchors if SMALL_M < m <= upper][-_NEIGHBOURS:] if SMALL_M < rows < upper else [upper]
    )
    configs = [best_config(name, (*others, ("m", m)), target, gpu) for m in reversed(nearby)]
    if len(configs) == 1:
        return configs[0]
    return fastest(_matmul(name, (*others, ("m", rows))), configs, target)


@lru_cache(maxsize=1024)
def best_config(name: str, parameters: Parameters, target: Target, gpu: str) -> Any:
    """Give the tuned configuration if there is a valid one, and else the cost model's favourite."""
    from ptxgen.registry.matmul import heuristics
    from ptxgen.registry.moe import tiles
    from ptxgen.registry.tuning.winners import usual_tuning

    p = _matmul(name, parameters)
    tuned = usual_tuning().config(find_variant(name), dict(parameters), target.name, gpu)
    if config := _if_valid(tuned, p, target):
        return config
    if p.rows.matrices:
        return tiles.configurations(p, target)[0]
    return heuristics.best(p, target)


def _if_valid(tuned: str | None, p: Any, target: Target) -> Any:
    from ptxgen.registry.matmul import rules
    from ptxgen.registry.matmul.config import GemmConfig

    if tuned:
        with suppress(UsageError):
            rules.check(p, config := GemmConfig.parse(tuned), target)
            return config
    return None


def _matmul(name: str, parameters: Parameters) -> Any:
    variant = find_variant(name)
    return variant.parameters(variant.read_options(dict(parameters))).matmul


def forget_configs() -> None:
    best_config.cache_clear()
    _among_anchors.cache_clear()


plugins.on_replace.append(forget_configs)
