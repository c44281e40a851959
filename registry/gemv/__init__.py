"""GEMV, and the projections that are fused with it."""

from ptxgen.registry.gemv.variants import VARIANTS

__all__ = ["VARIANTS"]
