"""Linear attention: the short causal convolution, and the gated delta rule with its KDA and Mamba-2 forms."""

from ptxgen.checking import limit_for
from ptxgen.options import options_of
from ptxgen.registry.linear_attention import reference
from ptxgen.registry.linear_attention.conv import CausalConv, ConvKernel
from ptxgen.registry.linear_attention.parameters import ChunkedDeltaRule, RecurrentDeltaRule
from ptxgen.registry.linear_attention.recurrent import RecurrentKernel
from ptxgen.registry.linear_attention.scan import chunked_delta_rule
from ptxgen.variant import Family, Variant

_DELTA_RULE = "for each token, S = exp(g) * S; S += k * beta * (v - S.T @ k); y = scale * S.T @ q"

VARIANTS = (
    Variant(
        "CausalConv1d",
        Family(
            CausalConv,
            lambda b, p: ConvKernel(b, p).emit(),
            reference.conv_reference,
            reference.sample_sequences,
        ),
        tuple(options_of(CausalConv)),
        "y[t] = silu(bias + the sum of weight[:, i] * x[t + i - (width - 1)]); state = the last tokens",
        "a thread for a few channels of up to 16 tokens, with the window in registers",
    ),
    Variant(
        "GatedDeltaRule",
        Family(
            RecurrentDeltaRule,
            lambda b, p: RecurrentKernel(b, p).emit(),
            reference.delta_reference,
            reference.delta_sample,
        ),
        tuple(options_of(RecurrentDeltaRule)),
        _DELTA_RULE,
        "CUDA cores; one pass over the state, which a CTA holds in registers from token to token",
    ),
    Variant(
        "ChunkedGatedDeltaRule",
        Family(
            ChunkedDeltaRule,
            chunked_delta_rule,
            reference.delta_reference,
            reference.delta_sample,
            limit=lambda p: 2 * limit_for(p.dtype),
        ),
        tuple(options_of(ChunkedDeltaRule)),
        _DELTA_RULE,
        "tensor cores; one launch inverts each chunk's triangle, one scans with the state in accumulators",
        {"tokens": 256},
    ),
)
