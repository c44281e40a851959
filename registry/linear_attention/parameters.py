"""The parameters of the gated delta rule's two kernels."""

from dataclasses import dataclass
from typing import Any

from ptxgen import options
from ptxgen.dtypes import DType, bf16, f16, f32, s32, s64
from ptxgen.errors import UsageError
from ptxgen.registry.linear_attention.conv import MAX_WIDTH
from ptxgen.registry.linear_attention.sequences import SequenceOptions

QK_EPSILON = 1e-6
"""What `normalize_qk` adds to the sum of squares, under the root."""
MAX_K_DIM, MAX_V_DIM = 256, 1024

_MAX_NORMED_V_DIM, _MAX_NORMED_STATE = 256, 128 * 256
_MAX_HEADS = 1024


@dataclass(frozen=True)
class DeltaRule(SequenceOptions):
    k_heads: int = options.count(16, "The heads of q and k.", at_most=_MAX_HEADS)
    v_heads: int = options.count(
        32, "The heads of v and of the state: a multiple of k_heads.", at_most=_MAX_HEADS
    )
    tiled_heads: bool = options.flag(
        False, "Value head h uses key head h % k_heads, as in GGUF, and not h // (v_heads / k_heads)."
    )
    k_dim: int = options.count(128, "The elements in a head of q and k.", at_most=MAX_K_DIM)
    v_dim: int = options.count(128, "The elements in a head of v.", at_most=MAX_V_DIM)
    scale: float = options.real(0.0, "Multiplies the result; 0 means 1 / sqrt(k_dim).")
    normalize_qk: bool = options.flag(True, "Divide each head of q and k by its length first.")
    per_channel: bool = options.flag(
        False, "Take a decay for each row of the state (KDA), not for each head."
    )
    g_dtype: DType = options.element_type(f32, "The type of g.")
    beta_dtype: DType | None = options.choice(
        f32,
        "The type of beta. With none, the update is S + k v^T (Mamba-2).",
        {"none": None, **{dtype.name: dtype for dtype in (f32, f16, bf16)}},
    )
    a_log_dtype: DType | None = options.optional_type(
        "The type of a_log, if g stands for -exp(a_log) * softplus(g + dt_bias), and beta for its sigmoid."
    )
    dt_bias_dtype: DType | None = options.optional_type("The type of dt_bias, if there is one.")

    def __post_init__(self) -> None:
        if self.v_heads % self.k_heads:
            raise UsageError(
                f"v_heads must be a multiple of k_heads, not {self.v_heads} with {self.k_heads}."
            )
        if self.dt_bias_dtype and not self.a_log_dtype:
            raise UsageError("dt_bias has no effect without a_log. Pass both, or neither.")

    @property
    def group(self) -> int:
        """The value heads that share a key head."""
        return self.v_heads // self.k_heads

    def key_head(self, v_head: Any) -> Any:
        """For a register, or for numpy."""
        return v_head % self.k_heads if self.tiled_heads else v_head // self.group

    @property
    def result_scale(self) -> float:
        return self.scale or self.k_dim**-0.5

    @property
    def decays(self) -> tuple[int, ...]:
        """The shape of one token's g."""
        return (self.v_heads, self.k_dim) if self.per_channel else (self.v_heads,)


@dataclass(frozen=True)
class RecurrentDeltaRule(DeltaRule):
    conv_width: int = options.count(
        0, "The taps of a causal convolution, with SiLU, of q, k and v; 0 for none.", 0, MAX_WIDTH
    )
    conv_weight_dtype: DType = options.element_type(bf16, "The type of conv_weight.")
    conv_bias_dtype: DType | None = options.optional_type("The type of conv_bias, if there is one.")
    conv_state_dtype: DType = options.element_type(bf16, "The type of conv_state.")
    gate_activation: str = options.choice(
        "none", "Give each head's RMSNorm, times this function of gate.", ("none", "silu", "sigmoid")
    )
    norm_weight_dtype: DType | None = options.optional_type("The type of norm_weight, if there is one.")
    epsilon: float = options.real(1e-6, "Added to the norm's mean square, under the root.")
    tile_v: int = options.choice(
        0, "The state's columns that a CTA takes; 0 chooses, and 128 suits large batches.", (0, 32, 64, 128)
    )
    y_alignment: int = options.choice(16, "The max alignment asked of y's rows, in bytes.", (2, 4, 8, 16))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.conv_width == 1 or (self.conv_bias_dtype and not self.conv_width):
            raise UsageError("a convolution, and so its bias, needs at least 2 taps.")
        if self.conv_width and self.offsets_dtype:
            raise UsageError("the convolution is fused only without offsets. Run causal_conv1d first.")
        if self.norm_weight_dtype and not self.has_norm:
            raise UsageError("norm_weight has no effect without a gate.")
        if self.has_norm and self.tile_v:
            raise UsageError("tile_v has no effect with a gate, whose norm needs a whole head in one CTA.")
        padded_v_dim = 1 << (self.v_dim - 1).bit_length()
        if self.has_norm and (
            self.v_dim > _MAX_NORMED_V_DIM or self.k_dim * padded_v_dim > _MAX_NORMED_STATE
        ):
            raise UsageError(
                "the gated norm is fused only for heads up to 128 x 256 or 256 x 128, "
                f"not {self.k_dim} x {self.v_dim}. Run rms_norm afterwards."
            )

    @property
    def has_norm(self) -> bool:
        return self.gate_activation != "none"

    @property
    def conv_channels(self) -> int:
        """Those of q, then those of k, then those of v."""
        return 2 * self.k_heads * self.k_dim + self.v_heads * self.v_dim


@dataclass(frozen=True)
class ChunkedDeltaRule(DeltaRule):
    dtype: DType = options.element_type(
        bf16, "The type of the activations and the MMAs' operands.", (f16, bf16)
    )
    offsets_dtype: DType = options.element_type(s32, "The type of offsets.", (s32, s64))
    tile_v: int = options.choice(
        64, "The state's columns that a CTA takes with `wgmma`. 128 suits many sequences.", (64, 128)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not suits_chunks(self.k_dim, self.v_dim):
            raise UsageError(
                f"k_dim and v_dim must be multiples of 16, not {self.k_dim} and {self.v_dim}. "
                "GatedDeltaRule takes any."
            )


def suits_chunks(k_dim: int, v_dim: int) -> bool:
    return k_dim % 16 == v_dim % 16 == 0
