"""Which of the dense GEMM's configurations suit a mixed-precision one."""

import math

from ptxgen.blocks.row_stream import ROWS
from ptxgen.dtypes import f32
from ptxgen.errors import UnsupportedError, UsageError
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.groups import table_bytes
from ptxgen.registry.gemm.space import BARRIER_BYTES, Rules, first_broken
from ptxgen.registry.gemm.staging import STAGING_BYTES
from ptxgen.registry.mixed.few_rows import layout as few_rows
from ptxgen.registry.mixed.hopper import BOX_ALIGNMENT, X_GROUPS
from ptxgen.registry.mixed.multistage import atom_for
from ptxgen.registry.mixed.problem import Computation, MixedConfig, MixedGemm, is_for_few_rows
from ptxgen.registry.mixed.tables import table_shape
from ptxgen.registry.quantize.numbers import SCALE_TYPES, ZERO_TYPES
from ptxgen.targets import Target

LOW_TILE = 32
"""A tile of no more has the room for deeper steps, which read longer runs of each row of weights."""
_MOST_ITEMS = 2**27
_REGISTERS = 65536


def check(p: MixedGemm, config: MixedConfig, target: Target) -> None:
    """Refuse a configuration with the first rule that it breaks."""
    check_target(p, target)
    if config.schedule.engine == "wgmma" and target.name != "sm_90a":
        raise UnsupportedError(f"{config} is impossible on {target}: wgmma needs sm_90a.")
    if rule := first_broken(_rules(p, config.schedule, config.blocks, target)):
        raise UsageError(f"{config} is impossible: {rule}.")


def check_target(p: MixedGemm, target: Target) -> None:
    if not atom_for(p, target).exists_on(target):
        first = "sm_80" if p.layer.activations == "bf16" else "sm_89"
        raise UnsupportedError(f"{p.layer.activations} activations need {first} or later, not {target}.")


def is_valid(p: MixedGemm, c: GemmConfig, blocks: int, target: Target) -> bool:
    return not first_broken(_rules(p, c, blocks, target))


def _rules(p: MixedGemm, c: GemmConfig, blocks: int, target: Target) -> Rules:
    layer, steps = p.layer, -(-p.layer.k // c.tile_k)
    yield c.engine != "fma", "the engine is wgmma or mma"
    if is_for_few_rows(c):
        yield from _few_rows_rules(p, c, blocks, target)
        return
    least = max(2 * layer.slice, 256 // layer.w.bits)
    slices = 16 if c.engine == "wgmma" and c.tile_m <= LOW_TILE else 8
    depths = [least << doublings for doublings in range(4) if least << doublings <= slices * layer.slice]
    yield c.tile_k in depths, f"tile_k is one of {depths}"
    yield from (_wgmma_rules if c.engine == "wgmma" else _mma_rules)(p, c, blocks, target)
    yield 2 <= c.stages <= 16, "there are 2 to 16 stages"
    needed = blocks * _shared_bytes(p, c)
    yield (
        needed <= target.shared_bytes,
        f"it needs {needed} bytes of shared memory, and {target} has {target.shared_bytes}",
    )
    if c.splits:
        yield not p.computation.batch_invariant, "splitting k would make a row's bits depend on m"
        yield c.split_k == 1 or c.scheduler != "stream_k", "stream_k splits k by itself, without split_k"
        yield c.split_k <= steps, f"k has {steps} steps to split"
    columns = -(-layer.n // c.tile_n)
    items = (-(-p.m // c.tile_m) * math.prod(p.batch) + p.groups) * columns * c.split_k
    yield max(items, c.band * columns) <= _MOST_ITEMS, f"there are at most {_MOST_ITEMS} tiles"


def _few_rows_rules(p: MixedGemm, c: GemmConfig, blocks: int, target: Target) -> Rules:
    layer, outputs = p.layer, p.tail.graph.outputs.values()
    yield target.sm >= 80, "mma with swap needs sm_80"
    yield (
        (layer.weights, layer.x.bits, layer.group) == ("int4", 16, few_rows.GROUP),
        f"mma with swap takes int4 weights in groups of {few_rows.GROUP}, beside f16 or bf16",
    )
    yield (
        layer.k % few_rows.WARP_COLUMNS == 0,
        f"mma with swap needs a multiple of {few_rows.WARP_COLUMNS} for k",
    )
    yield p.computation == Computation(), "mma with swap takes only the plain, dense computation"
    yield (
        all(o.span == 1 and not o.reduction and (o.dtype or layer.result).bits <= 16 for o in outputs),
        "mma with swap gives results of at most 16 bits, neither gated nor reduced",
    )
    yield (
        c.tile_m in (8, 16) and (c, blocks) == (few_rows_config(c.tile_m, c.stages), 1),
        f"mma with swap has a tile of 8 or 16 x {ROWS} x {few_rows.WINDOW}, and no other setting but stages",
    )
    yield p.m <= c.tile_m, f"all {p.m} rows of x must fit in its tile"
    yield 2 <= c.stages <= 16, "there are 2 to 16 stages"
    needed = few_rows.shared_bytes(layer, c.tile_m, c.stages) + BARRIER_BYTES
    yield needed <= target.shared_bytes, f"it needs more shared memory than {target} has"


def few_rows_config(rows: int, stages: int) -> GemmConfig:
    return GemmConfig("mma", rows, ROWS, few_rows.WINDOW, stages, swap=True)


def _wgmma_rules(p: MixedGemm, c: GemmConfig, blocks: int, target: Target) -> Rules:
    layer = p.layer
    yield target.name == "sm_90a", "wgmma needs sm_90a"
    yield layer.x.bits > 4, "wgmma has no int4"
    yield not p.gathers, "TMA cannot gather rows"
    yield layer.x_bytes % 16 == 0, "TMA needs rows of x that are a multiple of 16 bytes long"
    yield not p.computation.f16_sums, "f16_sums is for mma"
    yield (
        not layer.shifts_weights or (layer.zeros == "int8" and layer.x.bits == 16),
        "only mma takes float zero points, any beside 8-bit activations, and int4 weights beside FP8",
    )
    yield (
        not layer.x_group or layer.groups(layer.x_group) % X_GROUPS == 0,
        f"TMA needs a multiple of {X_GROUPS} scales in a row of x",
    )
    yield (
        not layer.x_group or c.tile_k <= X_GROUPS * layer.x_group,
        f"a step has at most {X_GROUPS} groups of x",
    )
    yield c.swap, "the weights are wgmma's 64-row operand, so say swap"
    yield c.part_m == c.part_n == 0 and blocks == 1, "part and blocks are for mma"
    yield c.tile_n == 64 or (c.tile_n == 128 and not c.pingpong), "tile_n is 64, or 128 without pingpong"
    widest = 128 if p.folds_each_step else 192 if c.splits else 256
    yield (
        c.tile_m == 8 or (c.tile_m % 16 == 0 and c.tile_m <= widest),
        f"tile_m is 8, or up to {widest} in sixteens",
    )
    yield c.cluster_m == 1 and c.cluster_n in (1, 2, 4), "a cluster shares x, and is 1x2 or 1x4"
    yield c.tile_m % (8 * c.cluster_n) == 0, "each block of a cluster copies whole eights of x's rows"


def _mma_rules(p: MixedGemm, c: GemmConfig, blocks: int, target: Target) -> Rules:
    hopper_only = c.pingpong or c.cluster > 1 or c.scheduler == "dynamic"
    yield not hopper_only, "pingpong, cluster and dynamic are for wgmma"
    for axis, tile, part in (("m", c.tile_m, c.part_m), ("n", c.tile_n, c.part_n)):
        yield tile in (16, 32, 64, 128, 256), f"tile_{axis} is a power of two from 16 to 256"
        yield part in (16, 32, 64) and part <= tile, f"part_{axis} is 16, 32 or 64, and within the tile"
    yield c.summing_threads <= 256, "a block has at most 8 warps"
    threads = blocks * c.summing_threads
    yield threads <= target.resident_threads, f"{target} has room for {target.resident_threads} threads"
    wanted, available = _registers(p, c, target), min(255, _REGISTERS // (threads + -threads % 128))
    yield wanted <= available, f"a thread would need about {wanted} registers, and has {available}"


def stage_bytes(p: MixedGemm, c: GemmConfig) -> int:
    return (c.tile_m * p.layer.x.bits + c.tile_n * p.layer.w.bits) * c.tile_k // 8


def resident_blocks(p: MixedGemm, c: GemmConfig, target: Target) -> int:
    if c.engine == "wgmma":
        return 1
    by_registers = _REGISTERS // (_registers(p, c, target) * c.summing_threads)
    return min(target.shared_bytes // _shared_bytes(p, c), by_registers)


def _shared_bytes(p: MixedGemm, c: GemmConfig) -> int:
    layer = p.layer
    each = sum(dtype.bytes for dtype in (SCALE_TYPES.get(layer.scales), ZERO_TYPES.get(layer.zeros)) if dtype)
    common = c.stages * stage_bytes(p, c) + table_bytes(layer.experts) + 2 * BARRIER_BYTES
    common += each * math.prod(table_shape(c, layer.group, c.tile_n))
    if c.engine == "mma":
        return common + f32.bytes * layer.scales_x * math.prod(table_shape(c, layer.x_group, c.tile_m))
    boxes = f32.bytes * X_GROUPS * c.tile_m * bool(layer.x_group) + BOX_ALIGNMENT
    return common + c.stages * boxes + 4 * c.consumers * STAGING_BYTES


def _registers(p: MixedGemm, c: GemmConfig, target: Target) -> int:
    """About what ptxas takes for the `mma` loop. It loads all the scales of a step early."""
    layer = p.layer
    sums = c.sums_per_thread * (1 + p.folds_each_step) + c.part_m // 4 * layer.shifts_weights
    widens = target.sm >= 90 if layer.x.bits == 4 else layer.has_fp8_x and target.sm in (90, 100)
    fragments = (c.part_m + c.part_n) // 2 * (1 + widens)
    scales = (c.tile_k // p.span(c.tile_k) - 1) * c.part_n // 2
    chunks = stage_bytes(p, c) // (16 * c.summing_threads)
    copies = chunks * (4 if target.sm < 80 or layer.x_bytes % 16 or p.gathers else 1)
    return sums + fragments + scales + copies + 56
