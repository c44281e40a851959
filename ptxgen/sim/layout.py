"""Assigns addresses to an entry's parameters and variables."""

import bisect

from ptxgen.dtypes import Array
from ptxgen.sim.heap import PARAMETER_WINDOW, WINDOW_STARTS, window_middle
from ptxgen.sim.linker import MAX_RECURSION, CallGraph
from ptxgen.sim.syntax import Routine, Variable
from ptxgen.sim.variables import ModuleVariables

RANK_SHIFT = 24
"""A shared address holds its CTA's rank in the cluster above this bit, as on the GPU."""
SHARED_START = 1024
"""The GPU keeps the first kilobyte of shared memory for itself."""
_SHARED_GAP = 128
"""The padding after each shared variable, to catch overruns. A multiple of 128 changes no bank."""
_GENERIC_STARTS = {**WINDOW_STARTS, "param": window_middle(PARAMETER_WINDOW)}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class EntryLayout:
    def __init__(self, graph: CallGraph, module: ModuleVariables) -> None:
        self.module = module
        self.addresses = dict(module.addresses)
        """Each variable's address in its own state space."""
        self._variables = graph.variables
        for variable in self._variables:
            module.require(variable)
        self.stacked: dict[Variable, tuple[Routine, int]] = {
            variable: (function, round_up(variable.nbytes, variable.alignment))
            for function in graph.recursive
            for variable in function.variables
            if variable.space == "local"
        }
        """The function and stride of each recursive function's local variable, which has a copy per depth."""
        self.parameter_bytes = self._allocate("param", 0)
        self.local_bytes = self._allocate("local", 0)
        static_end = self._allocate("shared", SHARED_START, _SHARED_GAP)

        shared = [variable for variable in self._variables if variable.space == "shared"]
        self.static = [variable for variable in shared if variable.nbytes]
        self.static_bytes = sum(variable.nbytes for variable in self.static)
        dynamic = [variable for variable in shared if not variable.nbytes]
        self.dynamic_name = dynamic[0].name if dynamic else "dynamic shared memory"
        self.dynamic_start = round_up(static_end, max([16, *(variable.alignment for variable in dynamic)]))
        self.addresses.update(dict.fromkeys(dynamic, self.dynamic_start))
        self.shared_starts = [*(self.addresses[variable] for variable in self.static), self.dynamic_start]

    def _allocate(self, space: str, end: int, gap: int = 0) -> int:
        for variable in self._variables:
            if variable.space == space and (variable.nbytes or space != "shared"):
                start = round_up(end, variable.alignment)
                self.addresses[variable] = start
                stacked = self.stacked.get(variable)
                end = start + (stacked[1] * MAX_RECURSION if stacked else variable.nbytes) + gap
        return end

    def to_generic(self, space: str, addresses: Array) -> Array:
        if space == "const":
            return self.module.constant_to_generic(addresses)
        return addresses + _GENERIC_STARTS.get(space, 0)

    def from_generic(self, space: str, addresses: Array) -> Array:
        if space == "const":
            return self.module.generic_to_constant(addresses)
        return addresses - _GENERIC_STARTS.get(space, 0)

    def shared_variable(self, offset: int) -> tuple[str, int]:
        """The name of the variable that an offset is in or just beyond, and the offset from its start."""
        index = max(bisect.bisect_right(self.shared_starts, offset) - 1, 0)
        name = self.static[index].name if index < len(self.static) else self.dynamic_name
        return name, offset - self.shared_starts[index]
