"""The GPU architectures that we emit for, and their limits."""

from dataclasses import dataclass

from ptxgen.errors import DeviceError
from ptxgen.utils.names import look_up

MAX_BLOCK_THREADS = 1024
MAX_BLOCK = (MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_CLUSTER_CTAS = 16
PORTABLE_CLUSTER_CTAS = 8
"""A larger cluster needs the launcher to ask for it."""
STATIC_SHARED_BYTES = 48 * 1024
"""More shared memory must be dynamic, and needs the launcher to ask for it."""


@dataclass(frozen=True)
class Target:
    name: str
    sm: int
    ptx_version: tuple[int, int]
    """The first PTX version that knows this target."""
    shared_bytes: int
    """The max shared memory that one CTA may use."""
    resident_threads: int
    """The max threads that one SM holds."""
    opt_in: bool = False
    """Whether it is used only when asked for by name, because its own instructions have run on no card."""

    @property
    def portable(self) -> bool:
        """Whether later GPUs run this text too. The `a` targets run on their own GPU alone."""
        return not self.name.endswith("a")

    def runs_on(self, capability: tuple[int, int]) -> bool:
        sm = 10 * capability[0] + capability[1]
        return sm >= self.sm if self.portable else sm == self.sm

    def shared_bytes_each(self, blocks: int) -> int:
        """The shared memory that a CTA may use if `blocks` of them are to fit on an SM."""
        reserved = 1024 if self.sm >= 80 else 0
        return (self.shared_bytes + reserved) // blocks - reserved

    def __str__(self) -> str:
        return self.name


TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", 75, (6, 3), 65536, 1024),
        Target("sm_80", 80, (7, 0), 166912, 2048),
        Target("sm_86", 86, (7, 1), 101376, 1536),
        Target("sm_89", 89, (7, 8), 101376, 1536),
        Target("sm_90", 90, (7, 8), 232448, 2048),
        Target("sm_90a", 90, (8, 0), 232448, 2048),
        Target("sm_100", 100, (8, 6), 232448, 2048),
        Target("sm_100a", 100, (8, 6), 232448, 2048, opt_in=True),
        Target("sm_120", 120, (8, 7), 101376, 1536),
        Target("sm_120a", 120, (8, 7), 101376, 1536, opt_in=True),
    )
}


def parse_target(name: str | Target) -> Target:
    return name if isinstance(name, Target) else look_up("target", name, TARGETS)


def target_for(capability: tuple[int, int]) -> Target:
    """The best target for a GPU. One that we do not know gets the highest portable target not above it."""
    usable = [target for target in TARGETS.values() if target.runs_on(capability) and not target.opt_in]
    if not usable:
        major, minor = capability
        raise DeviceError(f"this GPU has compute capability {major}.{minor}; ptxgen needs 7.5 or later.")
    return usable[-1]


def opt_in_target_for(capability: tuple[int, int]) -> Target | None:
    """The target with a GPU's own instructions, if `target_for` passes over it."""
    return next((target for target in TARGETS.values() if target.opt_in and target.runs_on(capability)), None)
