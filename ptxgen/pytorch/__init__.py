"""ptxgen for PyTorch. Importing this imports torch, and registers `torch.ops.ptxgen`."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("ptxgen.pytorch needs PyTorch: pip install 'ptxgen[torch]'.") from error

from ptxgen.pytorch.linear import QuantizedLinear
from ptxgen.pytorch.weight_module import WeightModule

__all__ = ["QuantizedLinear", "WeightModule"]
