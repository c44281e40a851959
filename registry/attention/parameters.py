"""What the attention kernels can be built for."""

import math
from dataclasses import dataclass
from typing import Any

from ptxgen.dtypes import DType, bf16, e4m3, e5m2, f16, f32
from ptxgen.errors import UsageError
from ptxgen.options import choice, count, element_type, flag, optional_type, options_of, parsed, real
from ptxgen.registry.common.row_axes import row_axes_option
from ptxgen.registry.rope.parameters import RopeOptions
from ptxgen.utils.names import look_up

MAX_HEAD_DIM = 576
MAX_VALUE_DIM = 512
WARP_HEAD_DIM = 256
"""The most elements of a head whose accumulators one warp holds."""
PAGE_MULTIPLE = 16
"""In pages of a multiple of this many keys, the 16 keys of an MMA never straddle two pages."""
MAX_PLANNED_BATCH = 1024
PLAN_BYTES = 9 * 1024
"""The shared memory that tiles leave for the plan of the largest batch, and for barriers."""

INDICES = ("seq_len", "block_table", "q_offsets", "kv_offsets", "slots", "positions", "lengths", "key_start")

CACHE_TYPES = (f32, f16, bf16, e4m3, e5m2)


def _indices(given: object) -> tuple[str, ...]:
    names = given if isinstance(given, tuple | list) else str(given).replace(",", " ").split()
    return tuple(
        sorted({look_up("index buffer", name, {index: index for index in INDICES}) for name in names})
    )


def _optional(field: Any, absent: str) -> Any:
    """The same option, which may also be None or the word `absent`, as it is by default."""
    help, parse, choices = (field.metadata[key] for key in ("help", "parse", "choices"))

    def parse_optional(given: object) -> Any:
        return None if given is None or str(given).lower() in (absent, "none") else parse(given)

    return parsed(None, help, parse_optional, (absent, *choices) if choices else ())


def _layout(default: str) -> Any:
    return choice(
        default,
        "dense: [batch, heads, seq, head_dim]. packed (varlen): [tokens, heads, head_dim] with offsets. "
        "cache: packed queries, and keys from decode's caches. decode: the same, with one query a sequence.",
        ("dense", "packed", "cache", "decode"),
    )


@dataclass(frozen=True)
class Heads:
    head_dim: int = count(128, "Elements in a head.", at_most=MAX_HEAD_DIM)
    n_heads: int = count(32, "Query heads.", at_most=4096)
    n_kv_heads: int = count(8, "Key and value heads. Each serves n_heads / n_kv_heads query heads (GQA).")
    dtype: DType = element_type(f16, "Type of the queries and the result.")
    cache_dtype: DType | None = _optional(
        element_type(f16, "Type of the caches; by default, dtype.", CACHE_TYPES), "same"
    )
    value_dim: int = count(0, "Elements in a head of values; 0 for head_dim.", 0, MAX_VALUE_DIM)
    latent: bool = flag(False, "The values are the first value_dim elements of the keys, as in MLA's cache.")
    device_scales: str = choice(
        "none",
        "An FP8 cache's scales are arrays: of one scale, or of one a KV head.",
        ("none", "one", "per_head"),
    )
    int64: tuple[str, ...] = parsed((), "The index buffers that are int64, as in slots,positions.", _indices)

    def __post_init__(self) -> None:
        if self.n_heads % self.n_kv_heads:
            raise UsageError(
                f"n_kv_heads must divide n_heads, but {self.n_kv_heads} does not divide {self.n_heads}."
            )
        if self.scaled_cache and self.head_dim % 8:
            raise UsageError(f"an FP8 cache needs a head_dim that is a multiple of 8, not {self.head_dim}.")
        if self.latent and self.value_size > self.head_dim:
            raise UsageError(
                f"latent values lie within the keys, but {self.value_dim} is more than head_dim."
            )
        self.refuse_unless(self.scaled_cache, "an FP8 cache", "device_scales")

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def group(self) -> int:
        """The size of a GQA group: how many query heads share a KV head."""
        return self.n_heads // self.n_kv_heads

    @property
    def kv_dtype(self) -> DType:
        return self.cache_dtype or self.dtype

    @property
    def scaled_cache(self) -> bool:
        """An FP8 cache holds k / k_scale and v / v_scale."""
        return self.kv_dtype.bits == 8

    @property
    def operand_dtype(self) -> DType:
        """The type of the MMAs' operands: the queries, keys, values and softmax weights."""
        return bf16 if self.kv_dtype == bf16 else f16

    def refuse_other_indices(self, **present: bool) -> None:
        if absent := [name for name in self.int64 if not present.get(name)]:
            raise UsageError(f"int64 names `{absent[0]}`, which this kernel does not take.")

    def refuse_unless(self, condition: bool, needed: str, *names: str) -> None:
        """Refuse any of these options that is set although it would have no effect."""
        defaults = options_of(type(self))
        for name in names:
            if not condition and getattr(self, name) != defaults[name].default:
                raise UsageError(f"{name} has no effect without {needed}.")


@dataclass(frozen=True)
class Scoring(Heads):
    """What prefill and decode have in common."""

    batch_size: int = count(1, "The maximum number of sequences in a call.")
    scale: float | None = _optional(
        real(1.0, "What multiplies q.k; by default 1 / sqrt(head_dim).", 1e-20, 1e20), "auto"
    )
    window: int = count(0, "Sliding window: the keys a query sees, its own the last; 0 for all.", at_least=0)
    chunk: int = count(0, "A query sees only its own run of so many keys; 0 for all.", 0, 2**29)
    key_start: bool = flag(False, "Hide each sequence's keys before its entry in `key_start`: left padding.")
    sinks: DType | None = optional_type(
        "The type of `sinks`, one more logit for each head, if there are any."
    )
    soft_cap: float = real(0.0, "Scores become soft_cap * tanh(score / soft_cap); 0 for no cap.", at_most=1e6)
    lse: bool = flag(False, "Also give `lse`, each row's log of the sum of exp(score).")
    page_size: int = count(0, "Keys in a page of a paged cache; 0 for a contiguous one.", 0, 1 << 16)
    plain: bool = False
    """Dense buffers with no batch axis and no run-time strides."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.page_size % PAGE_MULTIPLE and PAGE_MULTIPLE % self.page_size:
            raise UsageError(
                f"page_size must be 1, 2, 4, 8 or a multiple of {PAGE_MULTIPLE}, not {self.page_size}."
            )
        if self.value_size > MAX_VALUE_DIM:
            raise UsageError(f"a head of values has at most {MAX_VALUE_DIM} elements, not {self.value_size}.")
        if 0 < self.soft_cap < 1e-6:
            raise UsageError(f"soft_cap must be 0 or at least 1e-6, not {self.soft_cap:g}.")

    @property
    def score_scale(self) -> float:
        return self.scale or 1 / math.sqrt(self.head_dim)

    @property
    def hides_early_keys(self) -> bool:
        return bool(self.window or self.chunk or self.key_start)


@dataclass(frozen=True)
class NewTokens(RopeOptions, Heads):
    """What is done to a new token's query and key heads, in this order, before the key is stored."""

    qk_norm: bool = flag(False, "RMSNorm each query and key head, with `q_gamma` and `k_gamma`.")
    gamma_dtype: DType = element_type(f32, "Type of the gammas.")
    epsilon: float = real(1e-6, "Added to the mean square in qk_norm.")
    rope: str = choice("none", "RoPE's pairs: (2i, 2i+1) or (i, i+rotary_size/2).", ("none", "plain", "neox"))
    rope_factors: bool = flag(False, "Divide each pair's frequency by its entry in `factors`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_unless(self.qk_norm, "qk_norm", "gamma_dtype", "epsilon")
        self.refuse_unless(self.rotates, "rope", "rope_factors", *options_of(RopeOptions))
        if self.rotates and self.head_dim % 2:
            raise UsageError(f"RoPE rotates pairs, so head_dim must be even, not {self.head_dim}.")
        if self.rotates:
            self.rotary(self.head_dim, self.dtype, self.rope == "neox")  # refuses what does not suit the head

    @property
    def rotated_pairs(self) -> int:
        return (self.rotary_size or self.head_dim) // 2

    @property
    def rotates(self) -> bool:
        return self.rope != "none"


@dataclass(frozen=True)
class CacheWrite(NewTokens):
    tokens: int = count(512, "The maximum number of tokens in a call.")
    queries: bool = flag(False, "Also normalise and rotate `q`, into `q_out`.")
    q_out_dtype: DType | None = _optional(element_type(f16, "Type of `q_out`; by default, dtype."), "same")
    row_axes: int = row_axes_option()
    appends: str = choice(
        "none",
        "In place of `slots`, token i is key seq_len[i] - 1 of sequence i, in a cache of this kind.",
        ("none", "contiguous", "paged"),
    )
    ring: bool = flag(
        False, "A slot past the cache's end wraps round to its start, as suits a sliding window."
    )
    own_positions: bool = flag(
        True, "RoPE goes by `positions`. Otherwise it goes by the index that appends gives."
    )

    def __post_init__(self) -> None:
        self.refuse_unless(self.queries, "queries", "n_heads", "q_out_dtype")
        if not self.queries:
            object.__setattr__(self, "n_heads", self.n_kv_heads)
        super().__post_init__()
        appends, paged = self.appends != "none", self.appends == "paged"
        self.refuse_unless(appends, "appends", "own_positions")
        self.refuse_unless(not appends, "slots", "ring", *["row_axes"] * (self.row_axes > 1))
        self.refuse_unless(self.own_positions, "own_positions", "sections")
        self.refuse_other_indices(
            slots=not appends, positions=self.has_positions, seq_len=appends, block_table=paged
        )

    @property
    def has_positions(self) -> bool:
        return self.rotates and self.own_positions


@dataclass(frozen=True)
class Decode(Scoring, NewTokens):
    head_dim: int = count(128, "Elements in a head.", at_most=WARP_HEAD_DIM)
    max_seq_len: int = count(4096, "The maximum number of keys in a sequence.")
    indirect: bool = flag(True, "Read `seq_len` on the device, so that one CUDA graph serves every token.")
    append: bool = flag(False, "Take the new token's `k` and `v`, and store them as key seq_len - 1.")
    positions: bool = flag(False, "Rotate the new token by `positions`, not by seq_len - 1.")
    constant_cache: bool = flag(
        False,
        "Promise that no kernel in flight writes the caches, `seq_len`, the block table, "
        "the gammas, the factors or the positions.",
    )
    warps: int = count(0, "Warps in a CTA, each with its own keys; 0 to choose.", 0, 8)
    splits: int = count(0, "Split-KV: the maximum CTAs that share a head's keys; 0 to fill the GPU.", 0, 64)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_unless(self.append, "append", "qk_norm", "rope")
        self.refuse_unless(self.rotates, "rope", "positions")
        self.refuse_unless(self.positions, "positions", "sections")
        indices = {
            "block_table": self.page_size > 0,
            "positions": self.positions,
            "key_start": self.key_start,
        }
        self.refuse_other_indices(seq_len=True, **indices)
        if self.page_size % PAGE_MULTIPLE:
            raise UsageError(
                f"this kernel's page_size must be a multiple of {PAGE_MULTIPLE}. "
                "BatchAttention with layout=decode takes smaller pages."
            )


@dataclass(frozen=True)
class Prefill(Scoring):
    seq_len: int = count(512, "The maximum number of queries in a sequence, or in all of a packed batch.")
    causal: bool = flag(False, "A query sees no later key. The last query lines up with the last key.")
    layout: str = _layout("dense")
    lengths: bool = flag(False, "Each sequence of a dense batch has only as many keys as `lengths` says.")
    mask: bool = flag(False, "`mask[token, i]` says whether a query sees its sequence's ith new key.")
    tile_q: int = count(0, "Queries in a tile; 0 to choose.", 0, 256)
    tile_k: int = count(0, "Keys in a tile; 0 to choose.", 0, 256)
    tensor_cores: bool = flag(True, "Multiply on tensor cores, which narrows f32 to f16; else all is f32.")
    single_head: bool = False
    """With `plain`, the buffers have no head axis either."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_unless(self.causal, "causal", "window", "chunk")
        self.refuse_unless(self.has_caches, "layout=cache", "cache_dtype", "page_size")
        self.refuse_unless(self.layout == "dense", "layout=dense", "lengths")
        self.refuse_other_indices(
            q_offsets=self.has_offsets,
            kv_offsets=self.layout == "packed",
            seq_len=self.has_caches,
            block_table=self.page_size > 0,
            lengths=self.lengths,
            key_start=self.key_start,
        )
        for name, size in (("head_dim", self.head_dim), ("value_dim", self.value_dim)):
            if self.tensor_cores and size % 8:
                raise UsageError(
                    f"on tensor cores {name} must be a multiple of 8, not {size}. "
                    "Set tensor_cores=false, or pad the heads with zeros."
                )
        if self.tensor_cores and self.value_size > WARP_HEAD_DIM and self.value_size % 128:
            raise UsageError(
                f"on tensor cores, values of more than {WARP_HEAD_DIM} elements have 384 or 512, "
                f"not {self.value_size}."
            )

    @property
    def has_caches(self) -> bool:
        return self.layout in ("cache", "decode")

    @property
    def has_offsets(self) -> bool:
        return self.layout in ("packed", "cache")


@dataclass(frozen=True)
class ServingStep(Prefill):
    batch_size: int = count(256, "The maximum number of sequences in a call.", at_most=MAX_PLANNED_BATCH)
    layout: str = _layout("cache")
    draft: int = count(
        1, "The usual queries of a sequence. A tile takes no more heads than leave rows for them.", at_most=16
    )
