"""Where an entry's parameters and variables lie."""

import bisect
from collections.abc import Iterable, Mapping

from ptxgen.sim.heap import PARAMETER_WINDOW, window_middle
from ptxgen.sim.syntax import Variable

RANK_SHIFT = 24
"""A shared address holds its block's rank in the cluster above this bit, as on the GPU."""
SHARED_START = 1024
"""The GPU keeps the first kilobyte of shared memory for itself."""
_SHARED_GAP = 128
"""Left after each shared variable to catch overruns. It keeps every variable in the same banks."""


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Layout:
    def __init__(self, variables: Iterable[Variable], in_global_memory: Mapping[Variable, int]) -> None:
        self.addresses = dict(in_global_memory)
        """Each variable's address in its own state space."""
        self._variables = list(variables)
        self.parameter_bytes = self._place("param", 0)
        self.local_bytes = self._place("local", 0)
        static_end = self._place("shared", SHARED_START, _SHARED_GAP)

        shared = [variable for variable in self._variables if variable.space == "shared"]
        self.static = [variable for variable in shared if variable.nbytes]
        self.static_bytes = sum(variable.nbytes for variable in self.static)
        dynamic = [variable for variable in shared if not variable.nbytes]
        self.dynamic_name = dynamic[0].name if dynamic else "dynamic shared memory"
        self.dynamic_start = round_up(static_end, max([16, *(variable.alignment for variable in dynamic)]))
        self.addresses.update(dict.fromkeys(dynamic, self.dynamic_start))
        self.shared_starts = [*(self.addresses[variable] for variable in self.static), self.dynamic_start]

    def _place(self, space: str, end: int, gap: int = 0) -> int:
        base = window_middle(PARAMETER_WINDOW) if space == "param" else 0
        for variable in self._variables:
            if variable.space == space and (variable.nbytes or space != "shared"):
                start = round_up(end, variable.alignment)
                self.addresses[variable] = base + start
                end = start + variable.nbytes + gap
        return end

    def shared_variable(self, offset: int) -> tuple[str, int]:
        """The name of the variable that an offset is in or just beyond, and the offset from its start."""
        index = max(bisect.bisect_right(self.shared_starts, offset) - 1, 0)
        name = self.static[index].name if index < len(self.static) else self.dynamic_name
        return name, offset - self.shared_starts[index]
