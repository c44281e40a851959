"""ptxgen in transformers' models. `docs/guides/transformers.md` is the guide.

Importing this lets them take `attn_implementation="ptxgen"`, and load what an accelerated model has saved.
"""

try:
    import torch  # noqa: F401
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.quantizers import register_quantization_config, register_quantizer
except ImportError as error:
    raise ImportError(
        "this integration needs transformers 5 and PyTorch: pip install 'ptxgen[transformers]'."
    ) from error

import ptxgen.pytorch  # noqa: F401
from ptxgen.integrations.transformers import attention, masks, quantizer
from ptxgen.integrations.transformers.models import accelerate, from_pretrained

__all__ = ["accelerate", "from_pretrained"]

AttentionInterface.register("ptxgen", attention.attend)
AttentionMaskInterface.register("ptxgen", masks.create_mask)
register_quantization_config("ptxgen")(quantizer.PtxgenConfig)
register_quantizer("ptxgen")(quantizer.PtxgenQuantizer)
