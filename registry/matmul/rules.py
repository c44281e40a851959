"""The one validity check: whether a configuration can run a problem on a target, and if not, why.

Each main loop and each operand states its own rules, beside the code that needs them.
"""

from ptxgen.errors import UnsupportedError, UsageError
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.matmul.choices import MAX_TOKENS
from ptxgen.registry.matmul.config import GemmConfig, main_loop
from ptxgen.registry.matmul.mainloops import mma, sgemm, simt, streaming, tcgen05, wgmma
from ptxgen.registry.matmul.operands.base import Rules
from ptxgen.registry.matmul.operands.blocks import BlockWeights
from ptxgen.registry.matmul.operands.paired import Paired
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.targets import Target

MAIN_LOOPS = {
    "tcgen05": tcgen05,
    "wgmma": wgmma,
    "mma": mma,
    "streaming": streaming,
    "sgemm": sgemm,
    "simt": simt,
}

_OWN_TARGETS = {"wgmma": "sm_90a", "tcgen05": "sm_100a"}
_MAX_STAGES = 16
_MAX_ITEMS = 2**27
_MAX_SPLIT_K_TILES = 2**19
"""This and `_MAX_ITEMS` keep the scheduler's arithmetic within 32 bits."""


def check(p: Matmul, c: GemmConfig, target: Target) -> None:
    """Refuse a configuration with the first rule that it breaks."""
    if rule := first_broken(instruction_rules(p, main_loop(c), target)):
        raise UnsupportedError(f"{c} is impossible on {target}: {rule}.")
    if rule := first_broken(_rules(p, c, target)):
        raise UsageError(f"{c} is impossible: {rule}.")


def is_valid(p: Matmul, c: GemmConfig, target: Target) -> bool:
    return not (
        first_broken(instruction_rules(p, main_loop(c), target)) or first_broken(_rules(p, c, target))
    )


def first_broken(rules: Rules) -> str | None:
    return next((rule for holds, rule in rules if not holds), None)


def instruction_rules(p: Matmul, loop: str, target: Target) -> Rules:
    """Whether the target has the instructions that a main loop would use on these types."""
    x_type = p.w.x_mma_type(p.x)
    if p.x.is_block_scaled:
        yield loop == "mma", "block-scaled activations take mma, without swap"
        yield target.sm >= 80, "block-scaled activations need sm_80 or later"
        return
    if loop in ("sgemm", "simt"):
        yield not p.x.codes or isinstance(p.w, BlockWeights), "CUDA cores take x as it is"
        yield p.x.mma_type in ("f32", "f16", "bf16"), f"CUDA cores take f32, f16 and bf16, not {p.x.mma_type}"
        return
    if loop == "streaming" and isinstance(p.w, BlockWeights):  # It has an engine for every type and target.
        return
    yield x_type != "f32", "tensor cores take f32 only as tf32, which must be asked for"
    if loop not in _OWN_TARGETS:
        yield p.warp_atom(target).exists_on(target), f"{x_type} needs sm_{89 if p.x.is_fp8 else 80} or later"
        return
    yield target.name == _OWN_TARGETS[loop], f"{loop} needs {_OWN_TARGETS[loop]}"
    yield p.x.bits > 4, f"{loop} has no int4"
    is_k_major = p.x.values.k_major and p.w.k_major
    yield x_type in ("f16", "bf16") or is_k_major, f"{loop} takes {x_type} only as a[m, k] and b[n, k]"


def _rules(p: Matmul, c: GemmConfig, target: Target) -> Rules:
    loop = main_loop(c)
    if loop in ("mma", "sgemm"):
        hopper_only = c.pingpong or c.swap or c.cluster > 1 or c.scheduler in ("dynamic", "in_cluster")
        yield (
            not hopper_only,
            "pingpong, cluster, dynamic and in_cluster are for wgmma, and swap is not for fma",
        )
    yield not c.pair or loop == "tcgen05", "pair is for tcgen05"
    if c.trim:
        is_plain = loop == "wgmma" and c.swap and c.cluster == 1 and not c.splits
        yield is_plain and p.rows.is_ragged, "trim is for rows in groups, on wgmma with swap and no splits"
    yield 2 <= c.stages <= _MAX_STAGES, f"there are 2 to {_MAX_STAGES} stages"
    is_whole = p.rows.kind != "batched" or not isinstance(p.w, BlockWeights) or p.w.row_bytes % 16 == 0
    yield is_whole, "a batch of GGUF blocks needs rows of whole 16 bytes"
    if p.rows.is_unsorted:
        has_room = p.m <= c.tile_m or (loop == "streaming" and c.tile_m == 1)
        yield has_room and p.m <= MAX_TOKENS, f"unsorted rows fit in one tile, and are at most {MAX_TOKENS}"
        has_loop = loop != "sgemm" and (loop != "streaming" or isinstance(p.w, BlockWeights))
        yield has_loop, "that loop takes no unsorted rows"
    yield not isinstance(p.w, Paired) or loop != "streaming", "mma with swap takes gate and up only in blocks"
    yield from MAIN_LOOPS[loop].rules(p, c, target)
    if loop in ("streaming", "simt"):
        return
    yield p.rows.kind != "routed", "routed rows take the streaming loop, or fma without a part"
    if c.splits:
        k_tiles = cdiv(p.w.k, c.tile_k)
        yield (
            not p.batch_invariant,
            "splitting k would make a row's bits depend on m, against batch_invariant",
        )
        yield c.split_k == 1 or c.scheduler != "stream_k", "stream_k splits k by itself, without split_k"
        yield c.split_k <= k_tiles or p.rows.kind == "summed", f"k has {k_tiles} k-tiles to split"
        yield k_tiles <= _MAX_SPLIT_K_TILES, "k has too many k-tiles to split"
        is_whole = c.math_threads % 32 == 0 and c.accumulators % 4 == 0
        yield is_whole, "splitting k needs whole warps, and a multiple of 4 accumulators"
        yield c.accumulators <= 128, "splitting k leaves a thread registers for 128 accumulators"
    columns = cdiv(p.w.n, c.tile_n)
    items = max(p.rows.max_tile_rows(p.m, c.tile_m) * c.split_k, c.band) * columns
    yield items <= _MAX_ITEMS, f"there are at most {_MAX_ITEMS} tiles"
