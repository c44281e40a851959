"""Finds the functions that an entry can reach, and puts their instructions in one list with its own."""

from collections import defaultdict
from dataclasses import replace

from ptxgen.sim.syntax import Identifier, Instruction, ParsedModule, Routine, Variable, Vector

MAX_RECURSION = 100
"""The maximum recursion depth of one function."""

# Each function gets two hidden registers. Their names have a space, so they cannot clash with any in the PTX.
DEPTH = "call depth"
"""The register that holds a recursive function's current depth."""
CALL_SITE = "call site"
"""The register that acts as the return address: the innermost call's index in `CallGraph.call_sites`."""


class CallGraph:
    """The instructions of an entry and of all that it calls, with callees before their callers.

    The scheduler runs the earliest instruction first. So threads that call a function finish it before those
    that skipped the call go on, and the two groups reconverge.
    """

    def __init__(self, module: ParsedModule, entry: Routine) -> None:
        self.entry = entry
        self._module = module
        self._address_taken: list[Routine] | None = None
        callees = self._explore()
        self.recursive = [routine for routine in callees if routine in _reachable(routine, callees)]
        self.starts: dict[Routine, int] = {}
        self.instructions: list[tuple[Routine, Instruction]] = []
        self.call_sites: dict[Routine, list[int]] = defaultdict(list)
        """For each function, the positions in `instructions` of the calls that may reach it."""
        for routine in callees:
            self.starts[routine] = len(self.instructions)
            last = routine.instructions[-1:] or [Instruction("", (), None, routine.line, routine.scope)]
            end = replace(last[0], opcode="exit" if routine is entry else "ret", operands=(), guard=None)
            for instruction in [*routine.instructions, end]:
                for callee in self.callees(instruction):
                    self.call_sites[callee].append(len(self.instructions))
                self.instructions.append((routine, instruction))
            if routine is not entry:
                routine.scope.registers |= {DEPTH: "u32", CALL_SITE: "u32"}

    @property
    def variables(self) -> list[Variable]:
        """The variables in use. Other entries' variables are left out, so they take no shared memory."""
        names = set().union(*(routine.names() for routine in self.starts)) if self._module.variables else ()
        used = [variable for variable in self._module.variables if variable.name in names]
        return used + [variable for routine in reversed(self.starts) for variable in routine.variables]

    def callees(self, instruction: Instruction) -> list[Routine]:
        """The functions of the module that an instruction may call."""
        if not instruction.is_call:
            return []
        results, name, arguments = instruction.operands
        assert isinstance(results, Vector) and isinstance(name, Identifier) and isinstance(arguments, Vector)
        if name.text in self._module.functions:
            return [self._module.functions[name.text]]
        if not any(scope.register_type(name.text) for scope in instruction.scope.chain()):
            return []
        return [
            function
            for function in self._functions_with_addresses()
            if (len(function.results), len(function.parameters)) == (len(results.items), len(arguments.items))
        ]

    def _functions_with_addresses(self) -> list[Routine]:
        """The functions whose address is taken anywhere, since another entry may have stored the pointer."""
        if self._address_taken is None:
            module = self._module
            routines = [*module.entries.values(), *module.functions.values()]
            names = set().union(*(routine.names() for routine in routines))
            for variable in module.variables + [each for routine in routines for each in routine.variables]:
                names.update(value.text for _, value in variable.values if isinstance(value, Identifier))
            taken = (function for name, function in module.functions.items() if name in names)
            self._address_taken = list(dict.fromkeys(taken))
        return self._address_taken

    def _explore(self) -> dict[Routine, list[Routine]]:
        """The callees of each routine that the entry reaches, in post-order."""
        seen: dict[Routine, list[Routine]] = {}
        order: dict[Routine, list[Routine]] = {}
        stack = [self.entry]
        while stack:
            routine = stack[-1]
            if routine.problem:
                raise routine.problem
            if routine not in seen:
                seen[routine] = [callee for each in routine.instructions for callee in self.callees(each)]
            if unseen := [callee for callee in seen[routine] if callee not in seen]:
                stack.append(unseen[0])
            else:
                order[routine] = seen[stack.pop()]
        return order


def _reachable(routine: Routine, callees: dict[Routine, list[Routine]]) -> set[Routine]:
    found, pending = set[Routine](), [routine]
    while pending:
        new = set(callees[pending.pop()]) - found
        found |= new
        pending += new
    return found
