"""Which configurations are valid for a problem on a target, and the list of those worth considering."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.dtypes import f32
from ptxgen.errors import UnsupportedError, UsageError
from ptxgen.registry.gemm.config import GemmConfig
from ptxgen.registry.gemm.cuda_cores import PADDING
from ptxgen.registry.gemm.groups import table_bytes
from ptxgen.registry.gemm.problem import Gemm
from ptxgen.registry.gemm.staging import STAGING_BYTES
from ptxgen.targets import MAX_BLOCK_THREADS, Target

Rules = Iterator[tuple[object, str]]
"""Whether each rule holds, and the rule. A rule may rely on those before it."""

_MOST_STAGES = 16
_MOST_ITEMS = 2**27
"""With the steps of a tile, what the scheduler's 32-bit arithmetic can count."""
BARRIER_BYTES = 1024
"""The barriers, and what aligning the tiles may waste."""


def check(p: Gemm, config: GemmConfig, target: Target) -> None:
    """Refuse a configuration with the first rule that it breaks."""
    if rule := first_broken(_engine_rules(p, config.engine, target)):
        raise UnsupportedError(f"{config} is impossible on {target}: {rule}.")
    if rule := first_broken(_rules(p, config, target)):
        raise UsageError(f"{config} is impossible: {rule}.")


def is_valid(p: Gemm, config: GemmConfig, target: Target) -> bool:
    return not (
        first_broken(_engine_rules(p, config.engine, target)) or first_broken(_rules(p, config, target))
    )


def shared_bytes(p: Gemm, c: GemmConfig) -> int:
    table = table_bytes(p.groups) + 8 if p.groups else 0
    if c.engine == "fma":
        return 2 * c.tile_k * (c.tile_m + c.tile_n + 2 * PADDING) * f32.bytes + 16 + table
    ring = c.stages * (c.tile_m + c.tile_n) * c.tile_k * p.dtype.bytes + BARRIER_BYTES + table
    return ring + (4 * c.consumers * STAGING_BYTES if c.engine == "wgmma" else 0)


def first_broken(rules: Rules) -> str | None:
    return next((rule for holds, rule in rules if not holds), None)


def _engine_rules(p: Gemm, engine: str, target: Target) -> Rules:
    if engine == "fma":
        yield p.dtype.bits >= 16 and not p.tf32, f"CUDA cores take f32, f16 and bf16, not {p.operand_name}"
        yield not p.gather, "only mma gathers rows"
        return
    yield p.dtype != f32 or p.tf32, "tensor cores take f32 only as tf32, which must be asked for"
    if engine == "mma":
        first = {"e4m3": "sm_89", "e5m2": "sm_89"}.get(p.operand_name, "sm_80")
        yield (
            largest_warp_atom(target, p.operand_name).exists_on(target),
            f"{p.operand_name} needs {first} or later",
        )
        return
    yield target.name == "sm_90a", "wgmma needs sm_90a"
    yield not p.gather, "TMA cannot gather rows"
    yield min(p.a_alignment, p.b_alignment) == 16, "TMA needs rows that start at multiples of 16 bytes"
    along_k = p.transpose_b and not p.transpose_a
    yield p.dtype.bits == 16 or along_k, f"wgmma takes {p.operand_name} only as a[m, k] and b[n, k]"


def _rules(p: Gemm, c: GemmConfig, target: Target) -> Rules:
    yield from {"wgmma": _wgmma_rules, "mma": _mma_rules, "fma": _fma_rules}[c.engine](p, c, target)
    if c.engine != "wgmma":
        hopper_only = c.pingpong or c.swap or c.cluster > 1 or c.scheduler == "dynamic"
        yield not hopper_only, "pingpong, swap, cluster and dynamic are for wgmma"
    yield 2 <= c.stages <= _MOST_STAGES, f"there are 2 to {_MOST_STAGES} stages"
    needed = shared_bytes(p, c)
    yield (
        needed <= target.shared_bytes,
        f"it needs {needed} bytes of shared memory, and {target} has {target.shared_bytes}",
    )
    if p.sums_in_runs and c.engine != "fma":
        yield c.sums_per_thread <= 64, "keeping so long a k accurate leaves a thread registers for 64 sums"
    steps = -(-p.k // c.tile_k)
    if c.splits:
        yield (
            not p.batch_invariant,
            "splitting k would make a row's bits depend on m, against batch_invariant",
        )
        yield c.split_k == 1 or c.scheduler != "stream_k", "stream_k splits k by itself, without split_k"
        yield c.split_k <= steps, f"k has {steps} steps to split"
        yield steps <= 2**19, "k has too many steps to split"
        whole = c.summing_threads % 32 == 0 and c.sums_per_thread % 4 == 0
        yield whole, "splitting k needs whole warps, and sums in fours"
        yield c.sums_per_thread <= 128, "splitting k leaves a thread registers for 128 sums"
    columns = -(-p.n // c.tile_n)
    items = (-(-p.m // c.tile_m) * max(p.batch, 1) + p.groups) * columns * c.split_k
    yield max(items, c.band * columns) <= _MOST_ITEMS, f"there are at most {_MOST_ITEMS} tiles"


def _wgmma_rules(p: Gemm, c: GemmConfig, target: Target) -> Rules:
    (side, width), (first, second) = c.sides, ("tile_n", "tile_m") if c.swap else ("tile_m", "tile_n")
    yield c.part_m == c.part_n == 0, "part is for mma and fma"
    yield side in (64, 128, 256), f"{first} is 64, 128 or 256"
    yield width <= 256 and (width % 16 == 0 or width == 8), f"{second} is 8, or a multiple of 16 up to 256"
    yield c.tile_k * p.dtype.bytes in (64, 128, 256), "tile_k spans 64, 128 or 256 bytes"
    yield c.sums_per_thread <= 192, f"a thread has registers for 192 sums, not {c.sums_per_thread}"
    yield (
        max(c.cluster_m, c.cluster_n) in (1, 2, 4) and c.cluster in (1, 2, 4),
        "a cluster has 1, 2 or 4 blocks",
    )
    for name, extent, along_k, sharers in (
        ("a", c.tile_m, not p.transpose_a, c.cluster_n),
        ("b", c.tile_n, p.transpose_b, c.cluster_m),
    ):
        yield along_k or extent % 16 == 0, f"with rows along k, {name}'s tile is a multiple of 16 wide"
        rows = extent if along_k else c.tile_k
        yield (
            rows % (8 * sharers) == 0,
            f"each of {sharers} blocks copies whole eights of {name}'s {rows} rows",
        )


def _mma_rules(p: Gemm, c: GemmConfig, target: Target) -> Rules:
    for axis, tile, part in (("m", c.tile_m, c.part_m), ("n", c.tile_n, c.part_n)):
        yield tile in (16, 32, 64, 128, 256), f"tile_{axis} is a power of two from 16 to 256"
        yield part in (16, 32, 64) and part <= tile, f"part_{axis} is 16, 32 or 64, and within the tile"
    yield c.summing_threads <= 256, "a block has at most 8 warps"
    yield c.tile_k * p.dtype.bytes in (64, 128), "tile_k spans 64 or 128 bytes"
    by_ldmatrix = p.dtype.bits == 16 or (p.transpose_b and not p.transpose_a)
    is_lean = by_ldmatrix and min(p.a_alignment, p.b_alignment) == 16 and not p.gather and target.sm >= 80
    yield (
        is_lean or c.sums_per_thread <= 64,
        "these copies leave registers for a part of 64x32",
    )
    widens = p.dtype.is_float and p.dtype.bits == 8 and target.sm in (90, 100)
    yield (
        not widens or c.sums_per_thread <= 32,
        f"{target} widens FP8 for mma, which leaves registers for 32x32",
    )


def _fma_rules(p: Gemm, c: GemmConfig, target: Target) -> Rules:
    for axis, tile, part in (("m", c.tile_m, c.part_m), ("n", c.tile_n, c.part_n)):
        yield 1 <= part <= 16 and tile % part == 0, f"part_{axis} is 1 to 16, and divides tile_{axis}"
    threads = c.summing_threads
    yield threads <= MAX_BLOCK_THREADS, f"a block has at most {MAX_BLOCK_THREADS} threads, not {threads}"
    yield c.stages == 2, "fma has 2 stages"
    yield c.tile_k <= 32, "tile_k is at most 32"
    loads = -(-(c.tile_m + c.tile_n) * c.tile_k // threads)
    wanted = c.sums_per_thread + 2 * (c.part_m + c.part_n) + loads + 20
    available = min(255, 65536 // (-(-threads // 128) * 128))
    yield wanted <= available, f"a thread would need {wanted} registers, and has {available}"


def configurations(p: Gemm, target: Target) -> list[GemmConfig]:
    """The valid configurations that the cost model and the tuner choose from: those of the best engine."""
    broken = {engine: first_broken(_engine_rules(p, engine, target)) for engine in _SHAPES}
    for engine, shapes in _SHAPES.items():
        if not broken[engine]:
            fitted = dict.fromkeys(_with_most_stages(p, shape, target) for shape in shapes(p))
            if valid := [c for shape in fitted for c in _schedules(shape) if is_valid(p, c, target)]:
                return valid
    reasons = "; ".join(f"{engine}: {rule or 'the problem is too large'}" for engine, rule in broken.items())
    raise UnsupportedError(f"no GEMM engine takes this problem on {target}. {reasons}.")


def _with_most_stages(p: Gemm, c: GemmConfig, target: Target) -> GemmConfig:
    """`c.stages` is the most that pay."""
    stage = (c.tile_m + c.tile_n) * c.tile_k * p.dtype.bytes
    excess = max(shared_bytes(p, c) - target.shared_bytes, 0)
    return replace(c, stages=max(2, c.stages + -excess // stage)) if excess else c


def _schedules(c: GemmConfig) -> Iterator[GemmConfig]:
    yield c
    yield replace(c, scheduler="stream_k")
    if c.engine == "wgmma":
        yield replace(c, scheduler="dynamic")
    if c.cluster == 1 and not c.pingpong:
        yield from (replace(c, split_k=parts) for parts in (2, 4, 8))


def _wgmma_shapes(p: Gemm) -> Iterator[GemmConfig]:
    tile_k, widths = 128 // p.dtype.bytes, (32, 48, 64, 96, 112, *range(128, 257, 16))
    heights = [m for m in (64, 128, 256) if m < 2 * max(p.m, 64)]
    for m, n, (down, across), pingpong in product(heights, widths, ((1, 1), (2, 1), (1, 2)), (False, True)):
        if (down - 1) * m < p.m and (across - 1) * n < p.n:
            yield GemmConfig("wgmma", m, n, tile_k, 8, pingpong=pingpong, cluster_m=down, cluster_n=across)
    for m, n, stages in product((8, 16, 32, 48, 64, 96, 128, 192, 256), (64, 128), (8, 4)):
        if m // 2 < max(p.m, 8) <= 4 * m and m >= min(p.m, 32):
            yield GemmConfig("wgmma", m, n, tile_k, stages, swap=True)


def _mma_shapes(p: Gemm) -> Iterator[GemmConfig]:
    shapes = [(16, 64, 16, 16), (32, 64, 32, 16), (64, 64, 32, 32), (64, 128, 32, 32), (128, 128, 64, 32)]
    shapes += [(128, 128, 64, 64), (128, 256, 64, 64), (256, 128, 64, 64)]
    for (m, n, part_m, part_n), (nbytes, stages) in product(shapes, ((64, 4), (128, 3))):
        yield GemmConfig("mma", m, n, nbytes // p.dtype.bytes, stages, part_m, part_n)


def _fma_shapes(p: Gemm) -> Iterator[GemmConfig]:
    for m, n, k, part_m, part_n in ((16, 64, 16, 2, 4), (64, 64, 16, 4, 4), (128, 128, 16, 8, 8)):
        yield GemmConfig("fma", m, n, k, 2, part_m, part_n)


_SHAPES = {"wgmma": _wgmma_shapes, "mma": _mma_shapes, "fma": _fma_shapes}
