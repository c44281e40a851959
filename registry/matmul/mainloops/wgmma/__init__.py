"""The main loop for sm_90a: persistent, warp-specialised CTAs, in which a producer feeds a ring of stages.

One or two consumer warpgroups multiply with `wgmma`. Plain weights are read from shared memory, as x is.
Others are decoded into registers, while the tensor cores work on the columns before.

`kernel.py` gives the warps their roles, and `producer.py` fills the ring. `direct.py` and `decoded.py` each
multiply one tile, on what `product.py` shares between them.
"""

from ptxgen.registry.matmul.mainloops.wgmma.kernel import emit
from ptxgen.registry.matmul.mainloops.wgmma.limits import is_in_slabs, rules

__all__ = ["emit", "is_in_slabs", "rules"]
