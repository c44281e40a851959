"""The configurations that are worth considering for a problem, in the cost model's order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product

from ptxgen.blocks.row_stream import ROWS, RowStream
from ptxgen.errors import UnsupportedError, UsageError
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul import short_cost
from ptxgen.registry.matmul.config import GemmConfig, workspaces
from ptxgen.registry.matmul.cost import refined_key, sort_key
from ptxgen.registry.matmul.mainloops import simt
from ptxgen.registry.matmul.mainloops.wgmma import is_in_slabs
from ptxgen.registry.matmul.operands.blocks import PLAIN_RULE, BlockWeights
from ptxgen.registry.matmul.operands.codes import ScaledCodes
from ptxgen.registry.matmul.operands.narrowed import K_TILE
from ptxgen.registry.matmul.operands.packed import FRAGMENT_BYTES, LOW_TILE
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.room import fits, is_quick, with_stages
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.rules import first_broken, instruction_rules, is_valid
from ptxgen.registry.matmul.scheduler import SMS_IN_CLUSTERS
from ptxgen.registry.matmul.short_cost import is_small_m
from ptxgen.registry.matmul.short_launches import for_small_m, past_small_m
from ptxgen.targets import Target

_TILED_LOOPS = ("wgmma", "mma", "sgemm")
"""The faster first. `wgmma` is far ahead of `mma` even for one row."""
_MAX_DEPTHS_AHEAD = 8
"""A longer ring of coded weights is slower."""
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_PROVEN_FIRST = 6
"""`tcgen05` has run on no card. It comes after this many others, so it is no default, but `tune` tries it."""


def ranked(p: Matmul, target: Target) -> list[GemmConfig]:
    """The valid configurations that are worth considering, the most promising first."""
    tiled = _tiled(p, target, lambda c: is_quick(p, c, target), _wide_shapes(p, target))
    if not is_small_m(p) and tiled[0].engine == "wgmma":
        splits = [c for shape in tiled for c in _cluster_splits(p, shape, target)]
        tiled = sorted([*tiled, *splits], key=lambda c: refined_key(p, c, target))
        tiled = [*past_small_m(p, tiled, target), *tiled]
    proven = list(dict.fromkeys([*for_small_m(p, target), *tiled]))
    return [*proven[:_PROVEN_FIRST], *_on_tensor_memory(p, target), *proven[_PROVEN_FIRST:]]


def best(p: Matmul, target: Target) -> GemmConfig:
    """The first of `ranked`, found sooner."""
    return (for_small_m(p, target) or ranked(p, target))[0]


def fastest(p: Matmul, configs: Sequence[GemmConfig], target: Target) -> GemmConfig:
    """The best of some configurations that were chosen for other counts of rows."""
    is_short = short_cost.applies(p, target) and all(c.engine == "wgmma" for c in configs)
    return min(configs, key=lambda c: (short_cost.cycles if is_short else refined_key)(p, c, target))


@lru_cache(maxsize=1024)
def pick(p: Matmul, target: Target) -> GemmConfig:
    """A variant's default. It has the workspaces, and so the launch arguments, of the first release's."""
    then = replace(p, fast_accumulation=True)
    first = _tiled(then, target, lambda c: _was_released(then, c, target), ())[0]
    if is_quick(p, first, target):
        return first
    return next((c for c in ranked(p, target) if workspaces(c) == workspaces(first)), first)


def _tiled(
    p: Matmul, target: Target, wanted: Callable[[GemmConfig], bool], more: Iterable[GemmConfig]
) -> list[GemmConfig]:
    """Those of the best tiled loop that has any. W4A16 streams, if one pass serves all its rows."""
    if p.w.rescales and not p.w.rounds:
        raise UsageError(f"{PLAIN_RULE}.")
    loops = _TILED_LOOPS if p.w.is_direct else _TILED_LOOPS[:2]
    broken = {loop: first_broken(instruction_rules(p, loop, target)) for loop in loops}
    for loop in (loop for loop in loops if not broken[loop]):
        shapes = dict.fromkeys([*_shapes(p, loop, target), *(c for c in more if c.engine == loop)])
        fitting = [c for c in shapes if fits(p, c, target) and wanted(c)]
        if valid := [c for shape in fitting for c in _schedules(p, shape) if is_valid(p, c, target)]:
            return [*_streaming(p, target), *sorted(valid, key=lambda c: sort_key(p, c, target))]
    if p.rows.gathered and is_valid(p, plain := simt.config(8), target):
        return [plain]
    reasons = "; ".join(f"{loop}: {rule or 'the problem is too large'}" for loop, rule in broken.items())
    raise UnsupportedError(f"no main loop takes this problem on {target}. {reasons}.")


def _was_released(p: Matmul, c: GemmConfig, target: Target) -> bool:
    """Then, `wgmma` needed everything to come by TMA, and zero points to come off in the decoding."""
    is_plain = not p.w.has_shifts and (p.x.bits == 16 or not p.w.has_zero_points)
    return c.engine != "wgmma" or (p.stages(c, target).takes_tma and is_plain and not is_in_slabs(p, c))


def _wide_shapes(p: Matmul, target: Target) -> list[GemmConfig]:
    """For coded weights beyond small M: FP8 straight from shared memory, and other depths for wide tiles."""
    if p.w.is_direct or p.w.rescales or p.batch_invariant or is_small_m(p) or target.name != "sm_90a":
        return []
    sides = (*((64, n) for n in (32, 64, 96, 128)), *((128, n) for n in range(64, 257, 32)), (256, 128))
    shapes = [
        GemmConfig("wgmma", m, n, 128, cluster_m=i, cluster_n=j) for m, n in sides for i, j in _CLUSTERS[:2]
    ]
    swapped = ((128, 256),) if p.x.bits == 8 else ((192, 64), (256, 64))
    shapes += [GemmConfig("wgmma", m, 128, k, cluster_n=j, swap=True) for m, k in swapped for j in (1, 2)]
    shapes += [GemmConfig("wgmma", 256, 128, 128, swap=True)] * p.x.is_fp8
    useful = (c for c in shapes if (c.cluster_m - 1) * c.tile_m < p.m and c.tile_m // 2 < max(p.m, 64))
    deep = (with_stages(p, c, target, 6 if c.swap else 8) for c in useful if is_valid(p, c, target))
    return [c for c in deep if c.stages > 2]


def _on_tensor_memory(p: Matmul, target: Target) -> list[GemmConfig]:
    """`tcgen05`, for a lone CTA, for a pair, and for two that multicast along either side."""
    if first_broken(instruction_rules(p, "tcgen05", target)) or p.batch_invariant:
        return []
    tiles = [(128, n, False) for n in range(128, 257, 32)]
    tiles += [(m, 128, True) for m in (16, 32, 64, *range(96, 257, 32)) if m // 2 < max(p.m, 16) <= 4 * m]
    shapes = (
        GemmConfig("tcgen05", m, n, 1024 // p.x.bits, cluster_m=i, cluster_n=j, swap=swap, pair=pair)
        for (m, n, swap), (i, j), pair in product(tiles, _CLUSTERS, (True, False))
        if (i - 1) * m < p.m and (j - 1) * n < p.w.n
    )
    deep = [with_stages(p, c, target) for c in shapes if is_valid(p, c, target)]
    valid = (c for shape in deep for c in _schedules(p, shape) if is_valid(p, c, target))
    return sorted(valid, key=lambda c: sort_key(p, c, target))


def _cluster_splits(p: Matmul, c: GemmConfig, target: Target) -> list[GemmConfig]:
    """Beyond small M, the finest split of k within clusters that still runs in one wave."""
    is_plain = (
        c.engine == "wgmma" and not (c.splits or c.pingpong or c.scheduler == "dynamic") and c.cluster == 1
    )
    if not is_plain or p.w.rescales or p.rows != RowLayout() or c.tile_m not in (64, 128):
        return []
    tiles = cdiv(p.m, c.tile_m) * cdiv(p.w.n, c.tile_n)
    splits = next((n for n in (8, 4, 3, 2) if tiles * n <= SMS_IN_CLUSTERS[n]), 1)
    split = replace(c, split_k=splits, scheduler="in_cluster")
    if splits == 1 or not is_valid(p, replace(split, stages=3), target):
        return []
    deep = with_stages(p, split, target)
    return [deep] if fits(p, deep, target) else []


def _schedules(p: Matmul, c: GemmConfig) -> Iterator[GemmConfig]:
    yield c
    is_coded = not (p.w.is_direct or p.w.rescales)
    has_codebook = isinstance(p.w, BlockWeights) and p.w.format.codebook_bytes > 0
    if c.tile_m > 192 and (has_codebook or (is_coded and c.tile_k > 64)):
        return
    yield replace(c, scheduler="stream_k")
    if p.w.is_direct and c.engine == "wgmma":
        yield replace(c, scheduler="dynamic")
    if is_coded and p.is_direct(c):
        return
    if is_coded or (c.cluster == 1 and not c.pingpong):
        yield from (replace(c, split_k=splits) for splits in ((2, 4) if is_coded else (2, 4, 8)))


def _shapes(p: Matmul, loop: str, target: Target) -> Iterator[GemmConfig]:
    if p.w.is_direct:
        return (_with_max_stages(p, c, target) for c in _direct_shapes(p, loop))
    return (_block_shapes if p.w.rescales else _coded_shapes)(p, loop)


def _with_max_stages(p: Matmul, c: GemmConfig, target: Target) -> GemmConfig:
    """`c.stages` is the most that pay."""
    if c.engine == "fma":
        return c
    stages = p.stages(c, target)
    excess = max(stages.shared_bytes - target.shared_bytes, 0)
    return replace(c, stages=max(2, c.stages + -excess // stages.tile_bytes)) if excess else c


def _direct_shapes(p: Matmul, loop: str) -> Iterator[GemmConfig]:
    size = p.x.bits // 8
    if loop == "wgmma":
        heights = [m for m in (64, 128, 256) if m < 2 * max(p.m, 64)]
        widths = (32, 48, 64, 96, 112, *range(128, 257, 16))
        for m, n, (cluster_m, cluster_n), pingpong in product(heights, widths, _CLUSTERS, (False, True)):
            if (cluster_m - 1) * m < p.m and (cluster_n - 1) * n < p.w.n:
                yield GemmConfig("wgmma", m, n, 128 // size, 8, 0, 0, pingpong, cluster_m, cluster_n)
        for m, n, stages in product((8, 16, 32, 48, 64, 96, 128, 192, 256), (64, 128), (8, 4)):
            if m // 2 < max(p.m, 8) <= 4 * m and m >= min(p.m, 32):
                yield GemmConfig("wgmma", m, n, 128 // size, stages, swap=True)
    elif loop == "mma":
        shapes = [(16, 64, 16, 16), (32, 64, 32, 16), (64, 64, 32, 32), (64, 128, 32, 32), (128, 128, 64, 32)]
        shapes += [(128, 128, 64, 64), (128, 256, 64, 64), (256, 128, 64, 64)]
        for (m, n, part_m, part_n), (nbytes, stages) in product(shapes, ((64, 4), (128, 3))):
            yield GemmConfig("mma", m, n, nbytes // size, stages, part_m, part_n)
    else:
        for m, n, part_m, part_n in ((16, 64, 2, 4), (64, 64, 4, 4), (128, 128, 8, 8)):
            yield GemmConfig("fma", m, n, 16, 2, part_m, part_n)


def _block_shapes(p: Matmul, loop: str) -> Iterator[GemmConfig]:
    rows = cdiv(p.all_rows, max(p.rows.matrices, 1))
    if loop == "wgmma":
        for m in (8, 16, 32, 48, 64, 96, 128, 160, 192, 256):
            if m // 2 < max(rows, 8):
                yield GemmConfig("wgmma", m, 128, K_TILE, 4 if m <= 32 else 3 if m <= 64 else 2, swap=True)
    elif loop == "mma":
        shapes = [(16, 64, 16, 16), (32, 64, 32, 16), (32, 128, 32, 16), (64, 64, 64, 16), (64, 128, 64, 16)]
        for m, n, part_m, part_n in (*shapes, (128, 128, 128, 16), (64, 256, 64, 32)):
            if m // 2 < max(rows, 16):
                yield GemmConfig("mma", m, n, K_TILE, 3, part_m, part_n)


def _coded_shapes(p: Matmul, loop: str) -> Iterator[GemmConfig]:
    """Promotion follows the k-tiles, so `batch_invariant` allows one main loop and one depth for every m."""
    depth = max(128, 4 * 8 * FRAGMENT_BYTES // p.x.bits)
    if loop == "mma":
        shapes = [(16, 64, 16, 16), (16, 128, 16, 32), (32, 64, 32, 16), (32, 128, 32, 32), (64, 64, 32, 32)]
        shapes += [(64, 128, 32, 32), (64, 128, 64, 32), (128, 128, 64, 32)]
        shapes += [(128, 128, 64, 64), (128, 256, 64, 64)] * p.x.is_block_scaled
        depths = (depth,) if p.batch_invariant else (depth, depth // 2)
        for (m, n, part_m, part_n), k, stages in product(shapes, depths, (4, 3, 2)):
            if m // 2 < max(p.m, 16):
                yield GemmConfig("mma", m, n, k, stages, part_m, part_n)
    elif loop == "wgmma" and not p.batch_invariant:
        for m, stages in product((8, 16, 32, 64, 96, 128, 192, 256), (6, 4, 3)):
            for k, cluster_n in (depth, 1), (2 * depth, 1) if m <= LOW_TILE else (depth, 2):
                is_short = k * stages <= _MAX_DEPTHS_AHEAD * depth and k <= 4 * (p.x.group or k)
                if is_short and m // 2 < max(p.m, 8):
                    yield GemmConfig("wgmma", m, 128, k, stages, cluster_n=cluster_n, swap=True)


def _streaming(p: Matmul, target: Target) -> list[GemmConfig]:
    """The streaming loop, with as deep a ring as fits, where it is known to win: W4A16 in one pass."""
    w, outputs = p.w, p.epilogue.graph.outputs.values()
    is_w4a16 = isinstance(w, ScaledCodes) and (w.layer.weights, w.mma_bits, w.group) == ("int4", 16, 128)
    is_plain = all(o.span == 1 and not o.reduction and (o.dtype or p.result).bits <= 16 for o in outputs)
    if not (is_w4a16 and is_plain) or p.m > 16 or p.rows != RowLayout() or p.batch_invariant:
        return []
    depths = range(RowStream.kind(target).max_stages, 2, -1)
    configs = (GemmConfig("mma", 8 if p.m <= 8 else 16, ROWS, 2048, stages, swap=True) for stages in depths)
    return [c for c in configs if is_valid(p, c, target)][:1]
