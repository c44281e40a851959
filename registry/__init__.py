"""The kernels: one subpackage for each family, and the names by which users ask for them."""

from ptxgen.registry.catalog import build, find_variant, register, variants
from ptxgen.registry.kernel_type import KernelType

__all__ = ["KernelType", "build", "find_variant", "register", "variants"]
