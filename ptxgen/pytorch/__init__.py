"""ptxgen for PyTorch. Importing this imports torch, and registers `torch.ops.ptxgen`."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("ptxgen.pytorch needs PyTorch: pip install 'ptxgen[torch]'.") from error

from ptxgen.pytorch.linear import QuantizedLinear

__all__ = ["QuantizedLinear"]
