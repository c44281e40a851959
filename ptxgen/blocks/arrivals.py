"""Work that the last of several warps finishes, wherever in the grid they are. None of them waits."""

from ptxgen.dtypes import u32
from ptxgen.ptx import Builder, Index, Pointer, Value, shuffle


def is_last_to_arrive(b: Builder, counter: Pointer, arrivals: Index) -> Value:
    """Count this warp in. The last one then sees what all the others wrote before they arrived.

    `counter` starts at zero, and the last arrival takes it back there. The whole warp must take part.
    """
    b.sync_warp()
    before = b.var(u32, 0)
    b.asm("atom.acq_rel.gpu.global.inc.u32", before, counter, arrivals - 1, where=b.lane == 0)
    is_last = shuffle(before, 0) == arrivals - 1
    b.sync_warp()
    return is_last
