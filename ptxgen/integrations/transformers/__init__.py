"""Importing this lets transformers' models take `attn_implementation="ptxgen"`."""

try:
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface
except ImportError as error:
    raise ImportError(
        "this integration needs transformers 5 and PyTorch: pip install 'ptxgen[transformers]'."
    ) from error

import ptxgen.pytorch  # noqa: F401
from ptxgen.integrations.transformers import attention, masks

__all__: list[str] = []

AttentionInterface.register("ptxgen", attention.attend)
AttentionMaskInterface.register("ptxgen", torch.compiler.disable(masks.create_mask))
