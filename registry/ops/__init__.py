"""Functions on arrays that choose their own kernel. `docs/ops.md` describes them."""

from ptxgen.registry.ops.pointwise import rope, swiglu

__all__ = ["rope", "swiglu"]
