"""The configurations that are worth considering for a problem, in the cost model's order."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from ptxgen.blocks.row_stream import ROWS, RowStream
from ptxgen.errors import UnsupportedError, UsageError
from ptxgen.registry.matmul.config import GemmConfig, main_loop
from ptxgen.registry.matmul.cost import footprint, sort_key
from ptxgen.registry.matmul.mainloops import simt
from ptxgen.registry.matmul.operands.blocks import PLAIN_RULE
from ptxgen.registry.matmul.operands.codes import ScaledCodes
from ptxgen.registry.matmul.operands.narrowed import K_TILE
from ptxgen.registry.matmul.operands.packed import FRAGMENT_BYTES, LOW_TILE
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rows import RowLayout
from ptxgen.registry.matmul.rules import first_broken, instruction_rules, is_valid
from ptxgen.targets import Target

_TILED_LOOPS = ("wgmma", "mma", "sgemm")
"""The faster first. `wgmma` is far ahead of `mma` even for one row."""
_MAX_DEPTHS_AHEAD = 8
"""A longer ring of coded weights is slower."""


def ranked(p: Matmul, target: Target) -> list[GemmConfig]:
    """The valid configurations of the best main loop that has any, the most promising first."""
    if p.w.rescales and not p.w.rounds:
        raise UsageError(f"{PLAIN_RULE}.")
    loops = _TILED_LOOPS if p.w.is_direct else _TILED_LOOPS[:2]
    broken = {loop: first_broken(instruction_rules(p, loop, target)) for loop in loops}
    for loop in (loop for loop in loops if not broken[loop]):
        shapes = [c for c in dict.fromkeys(_shapes(p, loop, target)) if _is_worth_it(p, c, target)]
        if valid := [
            c for shape in shapes for c in _schedules(p, shape) if c is shape or is_valid(p, c, target)
        ]:
            return [*_streaming(p, target), *sorted(valid, key=lambda c: sort_key(p, c, target))]
    if p.rows.gathered and is_valid(p, plain := simt.config(8), target):
        return [plain]
    reasons = "; ".join(f"{loop}: {rule or 'the problem is too large'}" for loop, rule in broken.items())
    raise UnsupportedError(f"no main loop takes this problem on {target}. {reasons}.")


@lru_cache(maxsize=1024)
def pick(p: Matmul, target: Target) -> GemmConfig:
    return ranked(p, target)[0]


def _is_worth_it(p: Matmul, c: GemmConfig, target: Target) -> bool:
    """The cost model knows `wgmma` only where TMA brings everything, and zero points come off for free."""
    if not is_valid(p, c, target) or footprint(p, c, target) > target.shared_bytes:
        return False
    is_plain = not p.w.has_shifts and (p.x.bits == 16 or not p.w.has_zero_points)
    return main_loop(c) != "wgmma" or (p.stages(c, target).takes_tma and is_plain)


def _schedules(p: Matmul, c: GemmConfig) -> Iterator[GemmConfig]:
    yield c
    is_coded = not (p.w.is_direct or p.w.rescales)
    if is_coded and c.tile_m > 192:
        return
    yield replace(c, scheduler="stream_k")
    if p.w.is_direct and c.engine == "wgmma":
        yield replace(c, scheduler="dynamic")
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
        widths, clusters = (32, 48, 64, 96, 112, *range(128, 257, 16)), ((1, 1), (2, 1), (1, 2))
        for m, n, (cluster_m, cluster_n), pingpong in product(heights, widths, clusters, (False, True)):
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
    rows = -(-p.all_rows // max(p.rows.matrices, 1))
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
        depths = (depth,) if p.batch_invariant else (depth, depth // 2)
        for (m, n, part_m, part_n), k, stages in product(shapes, depths, (4, 3, 2)):
            if m // 2 < max(p.m, 16):
                yield GemmConfig("mma", m, n, k, stages, part_m, part_n)
    elif loop == "wgmma" and not p.batch_invariant:
        for m, stages in product((8, 16, 32, 64, 96, 128, 192, 256), (6, 4, 3)):
            for k, cluster_n in (depth, 1), (2 * depth, 1) if m <= LOW_TILE else (depth, 2):
                fits = k * stages <= _MAX_DEPTHS_AHEAD * depth and k <= 4 * (p.x.group or k)
                if fits and m // 2 < max(p.m, 8):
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
