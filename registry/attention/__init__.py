"""Attention: prefill (FlashAttention), decode (flash-decoding), and the write to the KV cache."""

from dataclasses import replace

from ptxgen.dtypes import DType, f16, f32
from ptxgen.options import options_of
from ptxgen.ptx import Builder
from ptxgen.registry.attention import prefill_wgmma, reference, samples
from ptxgen.registry.attention.balanced_tiles import BalancedTiles
from ptxgen.registry.attention.decode import DecodeKernel
from ptxgen.registry.attention.head_tiles import HeadTiles
from ptxgen.registry.attention.new_tokens import cache_write
from ptxgen.registry.attention.parameters import CacheWrite, Decode, Prefill, ServingStep
from ptxgen.registry.attention.prefill_f32 import F32Prefill
from ptxgen.registry.attention.prefill_mma import MmaPrefill
from ptxgen.variant import Family, Variant


def _prefill(b: Builder, p: Prefill) -> None:
    schedule = BalancedTiles if isinstance(p, ServingStep) else HeadTiles
    if not p.tensor_cores:
        F32Prefill(b, p, schedule).emit()
    elif prefill_wgmma.suits(b, p):
        prefill_wgmma.emit(b, p, schedule)
    else:
        MmaPrefill(b, p, schedule).emit()


def _limit(*dtypes: DType) -> float:
    """The error limit of the coarsest type that values are rounded to. FP8 is multiplied as f16."""
    from ptxgen.checking import limit_for

    return max(limit_for(f16 if dtype.bits == 8 else dtype) for dtype in dtypes)


def _prefill_flops(p: Prefill) -> int:
    """The operations of both matmuls on a dense batch. A causal mask halves them."""
    return 4 * p.batch_size * p.n_heads * p.seq_len**2 * p.head_dim // (1 + p.causal)


PREFILL = Family(
    Prefill,
    _prefill,
    reference.prefill,
    samples.prefill,
    limit=lambda p: _limit(p.dtype, p.operand_dtype) if p.tensor_cores else _limit(p.dtype),
    flops=_prefill_flops,
)
STEP = replace(PREFILL, parameters=ServingStep, flops=None)
DECODE = Family(
    Decode,
    lambda b, p: DecodeKernel(b, p).emit(),
    reference.decode,
    samples.decode,
    limit=lambda p: _limit(p.dtype, p.kv_dtype),
)
CACHE_WRITE = Family(
    CacheWrite,
    cache_write,
    reference.cache_write,
    samples.cache_write,
    limit=lambda p: _limit(p.kv_dtype, (p.q_out_dtype or p.dtype) if p.queries else f32),
)

_MATHS = "y = softmax(q * k^T / sqrt(head_dim)) * v"
_ON_CUDA_CORES = "online softmax over shared tiles, in f32 on CUDA cores"
_FLASH = "online softmax between two tensor-core matmuls: mma.sync, or TMA and wgmma on sm_90a"
_SPLIT = "flash-decoding: split-KV over warps and CTAs, one read of a KV head for its GQA group"

_PLAIN_PREFILL = ("seq_len", "head_dim", "n_heads", "causal", "dtype")
_OWN_KV_HEADS = {"plain": True, "dtype": f32, "n_kv_heads": lambda options: options["n_heads"]}
_PLAIN_DECODE = ("max_seq_len", "head_dim", "n_heads", "n_kv_heads", "indirect", "dtype", "cache_dtype")
_ONE_SEQUENCE = {"plain": True, "dtype": f32, "indirect": False}
_WARPS_PER_HEAD = replace(
    options_of(Decode)["warps"], name="num_warps_per_head", default=4, help="Warps that split a head's keys."
)

VARIANTS = (
    Variant(
        "Attention",
        PREFILL,
        ("seq_len", "head_dim", "causal", "dtype"),
        _MATHS,
        _ON_CUDA_CORES,
        {
            "plain": True,
            "single_head": True,
            "n_heads": 1,
            "n_kv_heads": 1,
            "dtype": f32,
            "tensor_cores": False,
        },
    ),
    Variant(
        "MultiHeadAttention",
        PREFILL,
        _PLAIN_PREFILL,
        f"{_MATHS} for each head",
        _ON_CUDA_CORES,
        {**_OWN_KV_HEADS, "tensor_cores": False},
    ),
    Variant("AttentionTensorCore", PREFILL, _PLAIN_PREFILL, f"{_MATHS} for each head", _FLASH, _OWN_KV_HEADS),
    Variant(
        "FlashAttention",
        PREFILL,
        tuple(options_of(Prefill)),
        f"{_MATHS} for dense or varlen batches, with GQA",
        _FLASH,
    ),
    Variant(
        "BatchAttention",
        STEP,
        tuple(options_of(ServingStep)),
        f"{_MATHS} for any mix of decodes, drafts and prompt chunks",
        "FlashAttention with a KV head's query heads in one tile, and split-KV planned on the device",
    ),
    Variant(
        "IncrementalAttention",
        DECODE,
        _PLAIN_DECODE,
        f"{_MATHS} for one query over the first seq_len cached keys",
        _SPLIT,
        _ONE_SEQUENCE,
    ),
    Variant(
        "MultiWarpAttention",
        DECODE,
        (*_PLAIN_DECODE, _WARPS_PER_HEAD),
        f"{_MATHS} for one query over the first seq_len cached keys",
        _SPLIT,
        {**_ONE_SEQUENCE, "warps": lambda options: options["num_warps_per_head"]},
    ),
    Variant(
        "DecodeAttention",
        DECODE,
        tuple(name for name in options_of(Decode) if name not in ("indirect", "value_dim", "latent")),
        f"{_MATHS} for one query a sequence, over contiguous or paged caches",
        _SPLIT,
    ),
    Variant(
        "CacheWrite",
        CACHE_WRITE,
        tuple(options_of(CacheWrite)),
        "k_cache[slot] = rope(rms(k)), v_cache[slot] = v",
        "a warp to each KV head of each token",
    ),
)
