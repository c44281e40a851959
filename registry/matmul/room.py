"""Whether a valid configuration has the shared memory and the registers to run well."""

from dataclasses import replace

from ptxgen.registry.matmul.config import GemmConfig, main_loop
from ptxgen.registry.matmul.cost import footprint
from ptxgen.registry.matmul.mainloops.wgmma import is_in_slabs
from ptxgen.registry.matmul.operands.codes import ScaledCodes
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rules import is_valid
from ptxgen.targets import Target


def fits(p: Matmul, c: GemmConfig, target: Target) -> bool:
    if not is_valid(p, c, target):
        return False
    return main_loop(c) in ("streaming", "simt") or footprint(p, c, target) <= target.shared_bytes_each(
        c.blocks
    )


def with_stages(p: Matmul, c: GemmConfig, target: Target, most: int = 8) -> GemmConfig:
    return next((d for n in range(most, 2, -1) if fits(p, d := replace(c, stages=n), target)), c)


def is_quick(p: Matmul, c: GemmConfig, target: Target) -> bool:
    """FP8 must have room to be promoted in wide slabs, and without ping-pong."""
    if c.engine != "wgmma":
        return True
    is_cramped = not p.promotes_with(c) or c.accumulators > 128 or c.pingpong
    if p.x.is_fp8 and not p.fast_accumulation and is_cramped:
        return False
    if is_in_slabs(p, c) and (c.cluster > 1 or not p.x.is_fp8):
        return False  # Integer MMAs are promoted cheaply enough without slabs.
    if isinstance(p.w, ScaledCodes) and p.w.scale_first and c.tile_m > 192 and c.tile_k > 64:
        return False  # Scaled weights of a deeper k-tile do not fit in registers beside these accumulators.
    return p.stages(c, target).x.takes_tma and not p.w.has_shifts
